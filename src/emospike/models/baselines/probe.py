"""The linear probe baseline: ridge regression on one layer of a frozen pretrained encoder."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, field_validator, model_validator
from scipy.special import log_softmax

from emospike.data.modalities import FACES, SPEECH
from emospike.errors import EmospikeError
from emospike.models.augmentation import add_noisy_copies
from emospike.models.backbones import Backbone, load_backbone
from emospike.models.base import Arrays, EmotionClassifier, TrainingSet
from emospike.models.calibration import ValidationScores, fit_temperature
from emospike.models.presets import ModelSettings, Presets
from emospike.models.readouts.linear import Linear, fit_ridge
from emospike.models.readouts.weighting import compute_class_weights
from emospike.utils.devices import resolve_device
from emospike.utils.progress import track_progress

# The relative change in a backbone's fingerprint that another machine's rounding may cause.
FINGERPRINT_TOLERANCE = 2e-3


class ProbeSettings(ModelSettings):
    backbone: str = Field("openai/whisper-base", min_length=1)
    """The frozen encoder: a model on the Hugging Face hub, or a directory that holds one."""
    layer: NonNegativeInt | None = None
    """The layer that is read, where 0 is the first block's input. With `null`, the best on held-out training people."""
    penalty: tuple[PositiveFloat, ...] = Field((0.1, 0.3, 1.0, 3.0), min_length=1)
    """The ridge readout's regularisation. Of several values, the best on held-out training people is used."""

    @field_validator("backbone", mode="before")
    @classmethod
    def _resolve_directory(cls, backbone: object) -> object:
        """Make a directory absolute, so that a saved model finds it from any working directory."""
        if backbone and isinstance(backbone, str | Path) and Path(backbone).expanduser().is_dir():
            return str(Path(backbone).expanduser().resolve())
        return backbone

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not self.calibrate and (self.layer is None or len(self.penalty) > 1):
            raise ValueError("calibrate=false holds nobody out for validation, so set layer and one penalty")
        if self.augment:
            raise ValueError(f"augment={self.augment:g} doesn't apply to a frozen backbone; use noisy_copies")
        return self


PRESETS: Presets = {
    "default": {
        FACES: {"encoder": ["face-crop"], "face-crop.size": 112, "backbone": "facebook/dinov2-small", "balance": 0.5},
        SPEECH: {"encoder": ["speech-crop"], "speech-crop.anchor": True},
    },
}


class _Candidate(NamedTuple):
    """A readout of `layer`, and its `loss` on held-out people."""

    layer: int
    penalty: float
    readout: Linear
    validation: ValidationScores
    loss: float


class ProbeClassifier(EmotionClassifier):
    """A frozen Hugging Face encoder with a ridge readout. `layer_` and `penalty_` are chosen on held-out people.

    A saved model holds the readout and the backbone's name, but not the backbone's weights.
    """

    model_name = "probe"
    settings_class = ProbeSettings
    presets = PRESETS
    spiking = False
    settings_: ProbeSettings

    layer_: int
    penalty_: float
    readout_: Linear
    # The backbone's fingerprint at `layer_`, when the readout was fitted.
    fingerprint_: np.ndarray

    def _fit(self, training_set: TrainingSet) -> ValidationScores | None:
        settings = self.settings_
        clean_count = len(training_set.samples)
        training_set = add_noisy_copies(training_set, settings.noisy_copies, self.modality_, self.seed_)
        backbone = self._load_backbone(len(training_set.samples))
        grid = self._create_grid(len(backbone.fingerprint), has_validation=training_set.folds.max() >= 0)
        chunks = self.front_end_.encode_batches(training_set.samples, "Running the backbone")
        chunk_features = [backbone.extract_features(chunk) for chunk in chunks]

        candidates = []
        for layer, penalty in track_progress(grid, "Choosing the layer", len(grid)):
            features = np.concatenate([layers[layer] for layers in chunk_features])
            readout, validation = self._fit_readout(features, training_set, clean_count, penalty)
            loss = _compute_validation_loss(validation, settings.balance)
            candidates.append(_Candidate(layer, penalty, readout, validation, loss))

        best = min(candidates, key=lambda candidate: candidate.loss)
        self.layer_ = best.layer
        self.penalty_ = best.penalty
        self.readout_ = best.readout
        self.fingerprint_ = backbone.fingerprint[best.layer]
        return best.validation if settings.calibrate else None

    def _create_grid(self, layer_count: int, has_validation: bool) -> list[tuple[int, float]]:
        """Return the (layer, penalty) pairs to fit. Without held-out samples, that is the middle value of each."""
        settings = self.settings_
        if settings.layer is not None and settings.layer >= layer_count:
            raise EmospikeError(
                f"probe setting layer={settings.layer}: '{settings.backbone}' has layers 0 to {layer_count - 1}"
            )
        layers = range(layer_count) if settings.layer is None else [settings.layer]
        penalties = settings.penalty
        if not has_validation:
            return [(layers[len(layers) // 2], penalties[len(penalties) // 2])]
        return [(layer, penalty) for layer in layers for penalty in penalties]

    def _fit_readout(
        self, features: np.ndarray, training_set: TrainingSet, clean_count: int, penalty: float
    ) -> tuple[Linear, ValidationScores]:
        """Return the readout of all `features`, and the held-out scores of those among the first `clean_count`."""
        targets = training_set.targets
        class_weights = torch.from_numpy(compute_class_weights(targets, self.settings_.balance))
        batch = torch.from_numpy(features), torch.from_numpy(targets)
        readout, held_out_scores = fit_ridge([batch], training_set.folds, class_weights, penalty)
        scores = held_out_scores[:clean_count].numpy()
        rows = np.flatnonzero(~np.isnan(scores[:, 0]))
        return readout, ValidationScores(scores[rows], targets[rows])

    def _load_backbone(self, sample_count: int) -> Backbone:
        return load_backbone(self.settings_.backbone, self.modality_, resolve_device(self.device, sample_count))

    def transform_encoded(self, encoded: list[np.ndarray]) -> np.ndarray:
        backbone = self._load_backbone(len(encoded))
        if not self._matches_fingerprint(backbone):
            raise EmospikeError(
                f"backbone '{self.settings_.backbone}' is not the one that this model was trained with: its output has "
                "changed; restore the earlier backbone, or train again"
            )
        # A single sample bypasses the cache, so that `cost` measures the backbone's latency.
        use_cache = len(encoded) > 1
        layers = backbone.extract_features(encoded, use_cache, read_only=not self.front_end_.writes_cache)
        return layers[self.layer_]

    def _matches_fingerprint(self, backbone: Backbone) -> bool:
        expected = self.fingerprint_
        if self.layer_ >= len(backbone.fingerprint) or backbone.fingerprint[self.layer_].shape != expected.shape:
            return False
        error = np.linalg.norm(backbone.fingerprint[self.layer_] - expected)
        return bool(error <= FINGERPRINT_TOLERANCE * np.linalg.norm(expected))

    def score_encoded(self, encoded: list[np.ndarray]) -> np.ndarray:
        return self.readout_(torch.from_numpy(self.transform_encoded(encoded))).numpy()

    def get_arrays(self) -> Arrays:
        return {
            "layer": np.array([self.layer_]),
            "penalty": np.array([self.penalty_]),
            "weights": self.readout_.weights.numpy(),
            "bias": self.readout_.bias.numpy(),
            "fingerprint": self.fingerprint_,
        }

    def set_arrays(self, arrays: Arrays) -> None:
        self.layer_ = arrays["layer"].item()
        self.penalty_ = arrays["penalty"].item()
        self.readout_ = Linear(weights=torch.tensor(arrays["weights"]), bias=torch.tensor(arrays["bias"]))
        self.fingerprint_ = arrays["fingerprint"]


def _compute_validation_loss(validation: ValidationScores, balance: float) -> float:
    """Return the class-weighted cross-entropy of `validation` at its best temperature. It is less noisy than UAR."""
    scores, targets = validation
    log_probabilities = log_softmax(scores / fit_temperature(validation), axis=1)
    sample_weights = np.bincount(targets)[targets] ** -float(balance)
    return float(-log_probabilities[np.arange(len(targets)), targets] @ sample_weights)
