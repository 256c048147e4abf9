"""A compact convolutional network of LIF neurons, for faces or speech."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from emospike.errors import EmospikeError
from emospike.models import warm_start
from emospike.models.base import SMALL_DATASET_SIZE, TrainingSet
from emospike.models.batches import send_array, upload_batch
from emospike.models.calibration import ValidationScores
from emospike.models.gradient.convolutional import get_view_shape
from emospike.models.gradient.distillation import Distillation, compute_teacher_targets
from emospike.models.gradient.lif_settings import PRESETS, LifSettings
from emospike.models.gradient.spiking import SurrogateClassifier
from emospike.models.gradient.trainer import VALIDATION_FOLD
from emospike.models.gradient.view_samplers import FaceViewSampler, StreamViewSampler, ViewSampler, WindowViewSampler
from emospike.models.readouts.linear import LabelledBatch, Linear, fit_ridge
from emospike.models.readouts.weighting import compute_class_weights
from emospike.models.warping import draw_warps, warp_clips
from emospike.snn.graded import GradedLIFNodes
from emospike.snn.modules.conv_model import ConvModel
from emospike.snn.modules.temporal_model import TemporalModel
from emospike.snn.surrogate import ConvLIFNetwork, LeakyReluNodes, NodesFactory, SurrogateLIFNodes
from emospike.snn.temporal import TemporalLIFNetwork
from emospike.utils.progress import track_progress
from emospike.utils.threads import split_range

# A network with taps is reset after this many frames, a minute, which bounds memory.
MAX_STREAM_FRAMES = 6000


def create_network(module: ConvModel | TemporalModel, settings: LifSettings) -> ConvLIFNetwork:
    """Return the BindsNET network that has the weights of `module`, and the neurons that `settings` describes."""
    nodes_classes: dict[str, NodesFactory] = {
        "lif": SurrogateLIFNodes,
        "graded": partial(GradedLIFNodes, max_count=settings.max_count),
        "relu": LeakyReluNodes,
    }
    network_class = TemporalLIFNetwork if isinstance(module, TemporalModel) else ConvLIFNetwork
    return network_class(module, settings.create_neuron_configs(), nodes_classes[settings.neuron])


class LIFClassifier(SurrogateClassifier):
    """A convolutional network of LIF neurons, trained with surrogate gradients.

    Each step shows the network one view: a shifted or mirrored face, or the next window of a spectrogram. The scores
    are the output layer's potentials, averaged over the steps.
    """

    model_name = "lif"
    settings_class = LifSettings
    presets = PRESETS
    settings_: LifSettings

    @property
    def spiking(self) -> bool:  # type: ignore[override]
        return self.get_setting("neuron") != "relu"

    def kernels(self) -> np.ndarray:
        """Return the first layer's weights, as (kernels, height, width) images."""
        weights = self.module_.blocks[0][0].weight[:, 0]
        return (weights.mT if self.settings_.stream else weights).numpy(force=True)

    def _create_module(self, shape: tuple[int, ...]) -> ConvModel | TemporalModel:
        settings = self.settings_
        view_shape = get_view_shape(self.model_name, shape, settings, self.modality_)
        if settings.stream and not self.modality_.along_time:
            raise EmospikeError(f"setting stream: is for speech, not {self.modality_}")
        pooling, strides = settings.resolve_reductions()
        if settings.stream == "taps":
            return TemporalModel(
                shape=view_shape[::-1],
                channels=settings.channels,
                class_count=len(self.classes_),
                dropout=settings.dropout,
                pooling=pooling,
                strides=strides,
                read_all=settings.readout == "ridge",
            )
        return ConvModel(
            shape=view_shape[::-1] if settings.stream else view_shape,
            channels=settings.channels,
            class_count=len(self.classes_),
            along_time=self.modality_.along_time and not settings.stream,
            dropout=settings.dropout,
            pooling=pooling,
            strides=strides,
            stream=bool(settings.stream),
            read_all=settings.readout == "ridge",
        )

    def _create_network(self) -> ConvLIFNetwork:
        for *_, norm in self.module_.blocks:
            norm.requires_grad_(not self.settings_.fixed_norm)
        return create_network(self.module_, self.settings_)

    def create_view_sampler(self) -> ViewSampler:
        window = self.settings_.window
        if self.settings_.stream == "taps":
            return StreamViewSampler(self.settings_, window // 2, math.ceil(MAX_STREAM_FRAMES / window))
        if self.settings_.stream:
            return StreamViewSampler(self.settings_)
        if self.modality_.along_time:
            return WindowViewSampler(self.settings_)
        return FaceViewSampler(self.settings_)

    def _get_head_layers(self) -> list[torch.nn.Linear]:
        return [head[-1] for head in self.module_.get_heads()]

    def _get_layer_inputs(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"X": inputs[0][:, :, None]}

    def _can_lesion(self, weight_name: str) -> bool:
        return weight_name.startswith("blocks.")

    def select_loss_logits(self, logits: torch.Tensor) -> torch.Tensor:
        if self.settings_.stream:
            return logits.mean(dim=0)  # one step of a stream is too short to show an emotion
        return super().select_loss_logits(logits)

    def _count_epochs(self, clean_count: int) -> int:
        return 0 if self._freezes_start_network(clean_count) else super()._count_epochs(clean_count)

    def _fit(self, training_set: TrainingSet) -> ValidationScores | None:
        teacher = self.settings_.teacher
        if teacher:
            targets = compute_teacher_targets(teacher, self.front_end_, training_set.samples, self.get_compute_device())
            training_set = training_set._replace(teacher_targets=targets)
        return super()._fit(training_set)

    def _create_distillation(self, training_set: TrainingSet) -> Distillation | None:
        if training_set.teacher_targets is None:
            return None
        distillation = Distillation(
            self._get_head_layers(), training_set.teacher_targets, self.settings_.teacher_weight
        )
        return distillation.to(self.get_module_device())

    def _train(
        self, training_set: TrainingSet, clean_count: int, validation_samples: list[np.ndarray]
    ) -> np.ndarray | None:
        validation_scores = None
        if not self._freezes_start_network(clean_count):
            validation_scores = super()._train(training_set, clean_count, validation_samples)
        if self.settings_.readout == "ridge":
            no_folds = np.full(len(training_set.folds), -1)
            readout, _ = self._fit_ridge_readout(training_set._replace(folds=no_folds), clean_count)
            self._set_readout(readout)
        return validation_scores

    def _compute_validation_scores(
        self, training_set: TrainingSet, clean_count: int, validation_samples: list[np.ndarray]
    ) -> np.ndarray:
        if self.settings_.readout != "ridge":
            return super()._compute_validation_scores(training_set, clean_count, validation_samples)
        is_validation = training_set.folds == VALIDATION_FOLD
        _, scores = self._fit_ridge_readout(training_set._replace(folds=np.where(is_validation, 0, -1)), clean_count)
        return scores.numpy(force=True)[np.flatnonzero(is_validation[:clean_count])]

    def _adapts_start_readout(self, clean_count: int) -> bool:
        """Return whether the samples are too few to replace the start model's ridge readout, and only adjust it."""
        if self.settings_.readout != "ridge" or clean_count >= SMALL_DATASET_SIZE:
            return False
        return bool(warm_start.load_start_model(self))

    def _freezes_start_network(self, clean_count: int) -> bool:
        """Return whether only the readout is fitted, because a few clips would degrade the start model's network."""
        if not self._adapts_start_readout(clean_count):
            return False
        return self.get_setting_overrides().keys().isdisjoint({"epochs", "presentations", "teacher"})

    def _fit_ridge_readout(self, training_set: TrainingSet, clean_count: int) -> tuple[Linear, torch.Tensor]:
        """Return a readout of every neuron's mean rate, and the held-out scores of the samples that have a fold."""
        class_weights = compute_class_weights(training_set.targets, self.settings_.balance)
        prior = self._get_start_readout() if self._adapts_start_readout(clean_count) else None
        return fit_ridge(
            self._iterate_rate_batches(training_set, clean_count),
            training_set.folds,
            send_array(class_weights, self.get_module_device()),
            self.settings_.penalty,
            prior,
        )

    def _iterate_rate_batches(self, training_set: TrainingSet, clean_count: int) -> Iterator[LabelledBatch]:
        device = self.get_module_device()
        samples = training_set.samples
        # The network has overfitted its training clips, so their noisy copies are warped.
        strength = self.settings_.augment if self.modality_.along_time else 0.0
        warps = draw_warps(len(samples), strength, np.random.default_rng([self.seed_, 3]))
        warps[:clean_count] = 0
        spans = split_range(len(samples), self.gpu_batch_size)
        for span in track_progress(spans, "Counting spikes", len(spans)):
            padded_clips, widths = warp_clips(upload_batch(samples[span], "cpu"), warps[span])
            clips = [clip[:width].T for clip, width in zip(padded_clips.numpy(), widths, strict=True)]
            yield send_array(self.transform_encoded(clips), device), send_array(training_set.targets[span], device)

    def _set_readout(self, readout: Linear) -> None:
        """Split `readout` among the head layers, whose outputs are summed."""
        layers = self._get_head_layers()
        weights = readout.weights.split([layer.in_features for layer in layers], dim=1)
        for layer, weight in zip(layers, weights, strict=True):
            layer.weight.copy_(weight)
            layer.bias.copy_(readout.bias / len(layers))

    def _get_start_readout(self) -> Linear | None:
        """Return the start model's head layers as one readout of this model's classes."""
        start_model = warm_start.load_start_model(self)
        layers = start_model._get_head_layers()
        weights = torch.hstack([layer.weight for layer in layers])
        bias = torch.stack([layer.bias for layer in layers]).sum(dim=0)
        readout = Linear(weights=weights.detach(), bias=bias.detach()).to(self.get_module_device())
        return readout.remap_classes(*warm_start.match_classes(start_model, self.classes_), len(self.classes_))
