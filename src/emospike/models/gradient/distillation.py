"""Distillation: a second loss, under which the readout's inputs must predict a pretrained encoder's features."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from emospike.encoders.front_end import FrontEnd
from emospike.models.backbones import extract_layer_features
from emospike.models.gradient.head_inputs import pop_mean_inputs, record_inputs

MAX_COMPONENTS = 192
# The teacher's layers that are predicted, as fractions of its depth. Later layers specialise in its own task.
LAYER_DEPTHS = (1 / 2, 2 / 3)
# The encoders that crop or clean a sample, and whose output is still a waveform or an image.
CROP_ENCODERS = ("speech-crop", "despeckle", "face-crop")


def compute_teacher_targets(teacher: str, front_end: FrontEnd, samples: Sequence[Any], device: str) -> np.ndarray:
    """Return the (samples, components) whitened principal components of the backbone `teacher`'s features."""
    steps = dict(takewhile(lambda item: item[0] in CROP_ENCODERS, front_end.steps.items()))
    inputs = replace(front_end, steps=steps).encode(samples)
    layers = extract_layer_features(teacher, inputs, front_end.modality, device)
    features = torch.from_numpy(np.hstack([layers[round(depth * (len(layers) - 1))] for depth in LAYER_DEPTHS]))
    standardised = (features - features.mean(dim=0)) / (features.std(dim=0) + 1e-6)
    left_vectors = torch.linalg.svd(standardised, full_matrices=False).U
    # Centring leaves a rank of at most one less than the sample count.
    component_count = min(MAX_COMPONENTS, len(samples) - 1)
    return (left_vectors[:, :component_count] * len(samples) ** 0.5).numpy()


class Distillation(nn.Module):
    """A linear regression from the inputs of `head_layers` to the (samples, components) `targets`.

    `weight` multiplies its mean squared error. It is used only in training, and is not saved with the model.
    """

    def __init__(self, head_layers: Sequence[nn.Linear], targets: np.ndarray, weight: float) -> None:
        super().__init__()
        self.head_layers = tuple(head_layers)  # a tuple is not registered, so their weights are not this module's
        self.targets = targets
        self.loss_weight = weight
        self.regression = nn.Linear(sum(layer.in_features for layer in head_layers), targets.shape[1])
        nn.init.zeros_(self.regression.weight)
        nn.init.zeros_(self.regression.bias)
        self._head_inputs: dict[nn.Module, list[torch.Tensor]] = {}

    @contextmanager
    def record_head_inputs(self) -> Iterator[None]:
        """Record the inputs of the head layers, for `compute_loss`."""
        with record_inputs(self.head_layers) as self._head_inputs:
            yield

    def compute_loss(self, targets: torch.Tensor) -> torch.Tensor:
        """Return the loss for the (batch, components) `targets` of the recorded batch, whose steps are averaged."""
        features = pop_mean_inputs(self._head_inputs, row_count=len(targets))
        return self.loss_weight * functional.mse_loss(self.regression(features).float(), targets)
