"""The conventional network baseline: a frozen pretrained backbone for faces, and three ReLU blocks for speech."""

from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import nn
from torch.nn import functional

from emospike.data.modalities import FACES, SPEECH
from emospike.errors import EmospikeError
from emospike.models.base import TrainingSet
from emospike.models.gradient import device_trials, views
from emospike.models.gradient.classifier import GradientClassifier
from emospike.models.gradient.convolutional import ConvSettings, get_view_shape
from emospike.models.gradient.samplers import FeatureSampler, Sampler
from emospike.models.gradient.view_samplers import FaceViewSampler, ViewSampler, WindowViewSampler
from emospike.models.presets import SPEECH_FRONT_END, Presets
from emospike.snn.modules.conv_model import ConvModel
from emospike.utils.progress import track_progress
from emospike.utils.threads import split_range

HEAD_WIDTH = 256
BACKBONE_BATCH_SIZE = 32


class CnnSettings(ConvSettings):
    # A bare name, because timm would fetch or open whatever a prefixed one in a saved model pointed to.
    backbone: str = Field("resnet18.a1_in1k", pattern=r"^[\w.]+$")
    """For faces, the frozen timm model that replaces the convolutional blocks."""
    backbone_size: int = Field(112, ge=32, le=512)
    """The side to which a face is enlarged for it. In pixels."""
    pretrained: bool = True
    """Whether its weights are fetched from the Hugging Face hub, or left random."""
    views: PositiveInt = 2
    """How many versions of each training face go through it. The first is unaltered."""


_FACES = {
    "encoder": ["face-crop"],
    "augment": 0.7,
    "test_steps": 2,
    "batch_size": 64,
    "presentations": 400_000,
    "dropout": 0.4,
    "learning_rate": 0.002,
    "balance": 0.2,
}
_BLOCKS = {"channels": (32, 64, 128), "pooling": (2, 2, 2)}
_SPEECH = {"label_smoothing": 0.1, "bfloat16": True, "augment": 1, "presentations": 70_000, "noisy_copies": 3}
PRESETS: Presets = {
    "default": {FACES: _FACES, SPEECH: SPEECH_FRONT_END | _SPEECH | _BLOCKS},
    "paper": {
        FACES: _FACES | {"backbone": "vgg16.tv_in1k", "backbone_size": 224, "face-crop.size": 224},
        SPEECH: _BLOCKS | {"encoder": ["mfcc"], "presentations": 30_000, "steps": 1, "window": 388},
    },
}


class FrozenBackbone(nn.Module):
    """A timm model with fixed weights, and a trainable two-layer head."""

    def __init__(self, settings: CnnSettings, class_count: int) -> None:
        super().__init__()
        self.size = settings.backbone_size
        self.backbone = _create_timm_model(settings.backbone, pretrained=False).requires_grad_(False).eval()
        self.backbone.to(memory_format=torch.channels_last)
        feature_count = self.extract_features(torch.zeros(1, self.size, self.size)).shape[1]
        self.head = nn.Sequential(
            nn.BatchNorm1d(feature_count),
            nn.Linear(feature_count, HEAD_WIDTH),
            nn.ReLU(),
            nn.Dropout(settings.dropout),
            nn.Linear(HEAD_WIDTH, class_count),
        )

    @torch.no_grad()
    def extract_features(self, faces: torch.Tensor) -> torch.Tensor:
        """Map standardised (batch, height, width) `faces` to the last feature maps, pooled to 2 × 2 and flattened."""
        images = functional.interpolate(faces[:, None], self.size, mode="bilinear").expand(-1, 3, -1, -1)
        features = self.backbone.eval().forward_features(images.contiguous(memory_format=torch.channels_last))
        if features.ndim == 4:
            features = functional.adaptive_avg_pool2d(features, 2)
        return features.flatten(1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Return the logits for precomputed (batch, features), or for (steps, batch, height, width) views."""
        return self.head(x if x.ndim == 2 else self.extract_features(x.flatten(0, 1)))


class BackboneViewSampler(FaceViewSampler):
    """Tests on views of a face, but trains on precomputed backbone features."""

    def create_sampler(self, encoded: list[np.ndarray], device: torch.device) -> Sampler:
        return self._add_mixup(FeatureSampler(encoded, device), batch_axis=0)


class CNNClassifier(GradientClassifier):
    """A frozen backbone gives the same features in every epoch, so each face's `views` pass through it only once."""

    model_name = "cnn"
    settings_class = CnnSettings
    presets = PRESETS
    spiking = False
    settings_: CnnSettings

    def _uses_backbone(self) -> bool:
        return not self.modality_.along_time

    def _create_module(self, shape: tuple[int, ...]) -> nn.Module:
        settings = self.settings_
        if self._uses_backbone():
            return FrozenBackbone(settings, len(self.classes_))
        return ConvModel(
            shape=get_view_shape(self.model_name, shape, settings, self.modality_),
            channels=settings.channels,
            class_count=len(self.classes_),
            along_time=True,
            dropout=settings.dropout,
            pooling=settings.pooling,
            strides=settings.strides,
        )

    def create_view_sampler(self) -> ViewSampler:
        return BackboneViewSampler(self.settings_) if self._uses_backbone() else WindowViewSampler(self.settings_)

    def _get_head_layers(self) -> list[nn.Linear]:
        return [self.module_.head[-1]]

    def _train(
        self, training_set: TrainingSet, clean_count: int, validation_samples: list[np.ndarray]
    ) -> np.ndarray | None:
        if self._uses_backbone():
            if self.settings_.pretrained and not self.start:
                self._load_pretrained_backbone()
            training_set = training_set._replace(samples=self._precompute_features(training_set.samples))
        return super()._train(training_set, clean_count, validation_samples)

    def _load_pretrained_backbone(self) -> None:
        pretrained = _create_timm_model(self.settings_.backbone, pretrained=True)
        self.module_.backbone.load_state_dict(pretrained.state_dict())

    def _precompute_features(self, faces: list[np.ndarray]) -> list[np.ndarray]:
        """Return each face's (views, features). Every view but the first is augmented."""
        settings = self.settings_
        rng = np.random.default_rng([self.seed_, 4])
        strengths = [0.0] + [settings.augment] * (settings.views - 1)
        spans = split_range(len(faces), BACKBONE_BATCH_SIZE)
        features: list[np.ndarray] = []
        for span in track_progress(spans, "Running the backbone", len(spans)):
            batch = views.upload_standardised_faces(faces[span], self.get_module_device())
            view_features = []
            for strength in strengths:
                (view,) = views.create_random_face_views(batch, 1, strength, settings.mirror, rng)
                view_features.append(self.module_.extract_features(view))
            features.extend(torch.stack(view_features, dim=1).half().numpy(force=True))
        return features

    def _choose_training_device(self, encoded: list[np.ndarray], clean_count: int) -> str:
        if not self._uses_backbone():
            return super()._choose_training_device(encoded, clean_count)
        # Nearly all the time goes to the backbone, as in prediction.
        sample_count = len(encoded) * self.settings_.views // self.settings_.test_steps
        return device_trials.choose_prediction_device(self, encoded[: device_trials.TRIAL_SAMPLE_COUNT], sample_count)


def _create_timm_model(name: str, pretrained: bool) -> Any:
    try:
        import timm
    except ModuleNotFoundError:
        raise EmospikeError("cnn needs timm for faces: pip install timm") from None
    if not timm.is_model(name):
        raise EmospikeError(f"cnn setting backbone='{name}': timm has no such model")
    try:
        return timm.create_model(name, pretrained=pretrained, num_classes=0)
    except (OSError, RuntimeError) as error:
        raise EmospikeError(f"cnn: can't get {name} from the Hugging Face hub ({type(error).__name__})") from None
