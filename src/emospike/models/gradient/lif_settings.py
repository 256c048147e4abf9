"""The settings and presets of `lif`."""

from typing import Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from emospike.data.modalities import ARRAYS, FACES, SPEECH
from emospike.kernels.spec import Lif
from emospike.models.gradient.convolutional import ConvSettings
from emospike.models.presets import SPEECH_FRONT_END, Presets


class LifSettings(ConvSettings):
    pool: Literal["max", "stride", "mixed"] = "max"
    """What `pooling` keeps of each square: its `max`, or one position, as a `stride` does. NIR has only the latter.
    With `mixed`, the first block strides and the others take the maximum."""
    stream: bool | Literal["taps"] = False
    """For speech, whether each step takes the next `window` frames, so that no frame is seen twice. With `taps`, the
    blocks also convolve along time, and the readout takes each neuron's standard deviation as well as its mean."""
    neuron: Literal["lif", "graded", "relu"] = "lif"
    """`lif` emits at most one spike a step, and `graded` up to `max_count`. `relu` has no spikes or resets."""
    max_count: PositiveInt = 4
    """The most spikes that a `graded` neuron emits in one step."""
    decay: float = Field(0.2, ge=0, lt=1)
    """The share of its potential that a neuron keeps from one step to the next."""
    last_decay: float | None = Field(None, ge=0, lt=1)
    """The last block's `decay`, towards which time constants grow evenly on a log scale. `null` is `decay`."""
    threshold: PositiveFloat = 0.3
    """The potential at which a neuron fires."""
    fixed_norm: bool = False
    """Whether batch norm keeps a scale of 1 and a shift of 0, so that `threshold` sets how often neurons fire."""
    readout: Literal["gradient", "ridge"] = "gradient"
    """With `ridge`, the output layer gets every block's spikes, and is refitted at the end by ridge regression."""
    penalty: PositiveFloat = 1.5
    """The `ridge` readout's regularisation."""
    teacher: str | None = Field(None, min_length=1)
    """A pretrained encoder, named as `probe`'s `backbone` is, whose features the network also learns to predict."""
    teacher_weight: PositiveFloat = 2.0
    """The weight in the loss of the mean squared error on the `teacher`'s whitened features."""

    def resolve_reductions(self) -> tuple[list[int], list[int]]:
        """Return each block's side of max pooling, and each block's stride, as `pool` assigns them."""
        pooling = list(self.pooling)
        strides = list(self.strides or [1] * len(pooling))
        strided_block_count = {"max": 0, "mixed": 1, "stride": len(pooling)}[self.pool]
        for index in range(strided_block_count):
            strides[index] *= pooling[index]
            pooling[index] = 1
        return pooling, strides

    def create_neuron_configs(self) -> list[Lif]:
        """Return the neuron parameters of each block."""
        last_decay = self.decay if self.last_decay is None else self.last_decay
        decays = 1 - np.geomspace(1 - self.decay, 1 - last_decay, len(self.channels))
        return [Lif(round(decay, 6), self.threshold) for decay in decays.tolist()]


_COMMON: dict[str, Any] = {"label_smoothing": 0.1, "bfloat16": True}
# Without `fixed_norm`, the batch norms' scales shrink under Muon until almost no neuron fires.
_MUON: dict[str, Any] = {"fixed_norm": True, "optimiser": "muon", "learning_rate": 0.002, "momentum": 0.85}
# An architecture that NIR can represent.
_STRIDED: dict[str, Any] = _MUON | {"pool": "stride", "threshold": 0.9}
# A unit-variance current gives counts from 0 to 4, of which 63% are 0.
_GRADED: dict[str, Any] = _MUON | {"neuron": "graded", "decay": 0, "threshold": 2 / 3}
_FACES: dict[str, Any] = _COMMON | {
    "encoder": ["despeckle", "face-crop"],
    "augment": 1,
    "presentations": 800_000,
    "batch_size": 64,
    "noisy_copies": 0.4,
    "balance": 0.2,
}
_GRADED_FACES: dict[str, Any] = {
    **_FACES,
    **_GRADED,
    "face-crop.align": True,
    "pool": "mixed",
    "channels": (32, 64, 128, 192, 192),
    "pooling": (2, 2, 2, 1, 2),
    "steps": 1,
    "test_steps": 2,
    "batch_size": 128,
    # With more augmentation and larger steps, the network fits only 72% of FER2013's training faces.
    "augment": 0.7,
    "learning_rate": 0.001,
    "presentations": 600_000,
}
_SPEECH: dict[str, Any] = {
    **_COMMON,
    **SPEECH_FRONT_END,
    "channels": (32, 64, 128, 256),
    "pooling": (2, 2, 2, 2),
    "noisy_copies": 3,
}
_STREAM: dict[str, Any] = _SPEECH | {"readout": "ridge", "dropout": 0, "augment": 1.25, "clean_draws": 3}
_BINARY_SPEECH: dict[str, Any] = {
    **_STREAM,
    **_STRIDED,
    "stream": True,
    "window": 4,
    "steps": 32,
    "decay": 0.5,
    "last_decay": 0.9,
    "presentations": 30_000,
}
_GRADED_SPEECH: dict[str, Any] = {
    **_STREAM,
    **_GRADED,
    "stream": "taps",
    "pool": "stride",
    "window": 16,
    "steps": 8,
    "mixup": 0.4,
    "momentum": 0.9,
    "penalty": 1,
    "presentations": 60_000,
}
# No augmentation is known to preserve the class of a plain array.
_ARRAYS: dict[str, Any] = _COMMON | {"mirror": False, "test_steps": 2}
_DEFAULT = {FACES: _GRADED_FACES, SPEECH: _GRADED_SPEECH, ARRAYS: _ARRAYS}
PRESETS: Presets = {
    "default": _DEFAULT,
    "twin": {modality: settings | {"neuron": "relu"} for modality, settings in _DEFAULT.items()},
    "binary": {FACES: _FACES, SPEECH: _BINARY_SPEECH},
    "strided": {FACES: _FACES | _STRIDED | {"face-crop.align": True, "presentations": 500_000}},
    "windows": {SPEECH: _SPEECH | {"augment": 1, "presentations": 70_000}},
}
