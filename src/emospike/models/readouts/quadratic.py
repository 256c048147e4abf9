"""Ridge regression with the kernel (x · y + a)², on the leading components of the features.

The solution is one symmetric matrix for each class. It therefore stores no training sample, and its cost does not
depend on the size of the training set.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch.nn import functional

from emospike.models.batches import is_gpu, send_array
from emospike.models.readouts.components import find_components
from emospike.models.readouts.linear import (
    RIDGE_GAIN,
    TILE_SIZE,
    LabelledBatch,
    Readout,
    compute_standardising_scale,
    concatenate_batches,
    create_empty_scores,
    encode_one_hot,
    get_row_indices,
)
from emospike.utils.threads import map_threads, split_range

COMPONENT_COUNT = 896
# The components are estimated from about this many samples.
COMPONENT_SAMPLES = 12_000
# Components are partly whitened, so that the largest ones (lighting and pose) do not dominate every inner product.
WHITENING_EXPONENT = 0.65
# Half the kernel matrix of this many samples takes 1.8 GB. More are split into shards, whose solutions are averaged.
SHARD_SIZE = 30_000
PROJECTION_BLOCK_SIZE = 256
MAX_ITERATIONS = 1000
# Conjugate gradients stop at this ratio of the squared residual norm to its initial value.
TOLERANCE = 1e-4
# Each convergence check synchronises a GPU, so there is only one in this many iterations.
CONVERGENCE_CHECK_INTERVAL = 8


class Quadratic(Readout):
    """A quadratic form for each class. It is saved with `axes` as int8, and one triangle of each form as float16."""

    block_size = 32
    class_buffers = ("forms", "bias")
    axes: torch.Tensor  # (components, features), quantised to integers
    lengths: torch.Tensor  # (components,): each axis's quantisation step, times its whitening factor
    mean: torch.Tensor
    scale: torch.Tensor
    offset: torch.Tensor  # √a
    forms: torch.Tensor  # (classes, components + 1, components + 1)
    bias: torch.Tensor

    def project_features(self, features: torch.Tensor) -> torch.Tensor:
        """Return (components + 1, samples) points: the projections of `features` at unit length, and then `offset`."""
        projected = (self.axes @ ((features - self.mean) * self.scale).T) * self.lengths[:, None]
        return torch.cat([functional.normalize(projected, dim=0), self.offset.expand(1, len(features))])

    def compute_scores(self, features: torch.Tensor) -> torch.Tensor:
        return self.score_points(self.project_features(features))

    def score_points(self, points: torch.Tensor) -> torch.Tensor:
        """Return the (samples, classes) scores of the (components + 1, samples) `points`."""
        transformed = (self.forms.flatten(0, 1) @ points).view(len(self.forms), *points.shape)
        return (transformed * points).sum(dim=1).T + self.bias

    def get_arrays(self) -> dict[str, np.ndarray]:
        arrays = super().get_arrays()
        forms = arrays.pop("forms")
        lower_triangle = np.tri(forms.shape[1], dtype=bool)
        arrays["axes"] = arrays["axes"].astype(np.int8)
        arrays["halves"] = forms[:, lower_triangle].astype(np.float16)
        return arrays

    @classmethod
    def from_arrays(cls, halves: np.ndarray, **arrays: np.ndarray) -> Self:
        """Create a readout from the result of `get_arrays`. `halves` has the lower triangle of each form."""
        lower_triangle = np.tri(len(arrays["axes"]) + 1, dtype=bool)
        forms = np.zeros((len(halves), *lower_triangle.shape), np.float32)
        forms[:, lower_triangle] = halves
        forms.swapaxes(1, 2)[:, lower_triangle] = halves
        return cls(forms=forms, **arrays)


def fit_quadratic(
    batches: Iterable[LabelledBatch],
    folds: np.ndarray,
    class_weights: torch.Tensor,
    penalty: float,
    gamma: float,
    start_readout: Quadratic | None = None,
    region_count: int = 1,
) -> tuple[Quadratic, torch.Tensor]:
    """Fit kernel ridge regression with a = 0.15 / `gamma`, and return the readout and fold 0's held-out scores.

    `batches` must be in random order, since the first ones determine the components. Their features are those of
    `region_count` regions, one region after another. With a `start_readout`, its components are kept, and a correction
    is fitted and added to it in place.
    """
    stream = iter(batches)
    if start_readout:
        readout = start_readout
        forms, bias = start_readout.forms, start_readout.bias
    else:
        first_batches = _take_batches(stream, COMPONENT_SAMPLES)
        readout = _fit_projection(first_batches, (0.15 / gamma) ** 0.5, region_count)
        stream = chain(_drain_batches(first_batches), stream)
        forms, bias = torch.zeros(()), torch.zeros(())

    sample_count = len(folds)
    shard_count = math.ceil(sample_count / SHARD_SIZE)
    shards = _rebatch(_project_batches(readout, stream), math.ceil(sample_count / shard_count))
    held_out_scores = create_empty_scores(folds, len(class_weights), class_weights.device)
    start = 0
    for points, targets in shards:
        one_hot = encode_one_hot(targets, len(class_weights))
        sample_weights = class_weights[targets, None]
        if start_readout:
            start_scores = torch.cat([start_readout.score_points(tile.T) for tile in points.split(TILE_SIZE)])
        else:
            start_scores = torch.zeros_like(one_hot)
        residuals = one_hot - start_scores / RIDGE_GAIN
        target_mean = (residuals * sample_weights).sum(dim=0) / sample_weights.sum()

        is_held_out = folds[start : start + len(targets)] == 0
        duals, predictions = _solve_shard(points, residuals - target_mean, penalty / sample_weights, is_held_out)
        rows = get_row_indices(is_held_out, class_weights.device)
        held_out_scores[start + rows] = RIDGE_GAIN * (predictions[rows] + target_mean) + start_scores[rows]
        start += len(targets)

        shard_weight = RIDGE_GAIN * len(targets) / sample_count
        forms = forms + shard_weight * _compute_forms(points, duals)
        bias = bias + shard_weight * target_mean

    readout.register_buffer("forms", ((forms + forms.mT) / 2).half().float())
    readout.register_buffer("bias", bias)
    return readout, held_out_scores


def _fit_projection(batches: list[LabelledBatch], offset: float, region_count: int) -> Quadratic:
    """Return a readout that can project features, but has no `forms` or `bias` yet."""
    samples = torch.cat([features for features, _ in batches])
    mean = samples.mean(dim=0)
    scale = compute_standardising_scale(samples.var(dim=0, correction=0))
    samples.sub_(mean).mul_(scale)
    # With more components than samples, each class's matrix would span exactly the training samples.
    axes, deviations = find_components(samples, region_count, min(COMPONENT_COUNT, len(samples)))
    quantisation_steps = axes.abs().amax(dim=1) / 127
    lengths = quantisation_steps / (deviations + 1e-3 * deviations[-1] + 1e-12) ** WHITENING_EXPONENT
    quantised_axes = (axes / quantisation_steps[:, None]).round().contiguous()
    return Quadratic(axes=quantised_axes, lengths=lengths, mean=mean, scale=scale, offset=samples.new_full((), offset))


def _count_samples(batches: list[LabelledBatch]) -> int:
    return sum(len(targets) for _, targets in batches)


def _take_batches(stream: Iterator[LabelledBatch], min_sample_count: int) -> list[LabelledBatch]:
    batches = []
    for batch in stream:
        batches.append(batch)
        if _count_samples(batches) >= min_sample_count:
            break
    return batches


def _drain_batches(batches: list[LabelledBatch]) -> Iterator[LabelledBatch]:
    """Yield each batch and remove it from `batches`, so that its memory is released after use."""
    while batches:
        yield batches.pop(0)


def _project_batches(readout: Quadratic, batches: Iterable[LabelledBatch]) -> Iterator[LabelledBatch]:
    for features, targets in batches:
        blocks = map_threads(readout.project_features, features.split(PROJECTION_BLOCK_SIZE))
        yield torch.cat(list(blocks), dim=1).T, targets


def _rebatch(batches: Iterable[LabelledBatch], size: int) -> Iterator[LabelledBatch]:
    """Yield the samples of `batches` in batches of `size`. The last may be smaller."""
    pending: list[LabelledBatch] = []
    for batch in batches:
        pending.append(batch)
        while _count_samples(pending) >= size:
            points, targets = concatenate_batches(pending)
            pending = [(points[size:].clone(), targets[size:])]
            yield points[:size], targets[:size]
    if _count_samples(pending):
        yield concatenate_batches(pending)


def _compute_forms(points: torch.Tensor, duals: torch.Tensor) -> torch.Tensor:
    """Return pointsᵀ diag(duals) points for each class's column of `duals`."""
    forms = map_threads(lambda class_duals: (points.T * class_duals) @ points, duals.T)
    return torch.stack(list(forms))


def _solve_shard(
    points: torch.Tensor, targets: torch.Tensor, penalties: torch.Tensor, is_held_out: np.ndarray
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the (samples, classes) duals of the full fit, and the predictions of the fit without the held-out rows.

    The predictions are valid only where `is_held_out`. The second fit takes further columns of the same system, so that
    both share each pass over the kernel matrix.
    """
    class_count = targets.shape[1]
    mask = np.ones((len(points), 2 * class_count))
    mask[is_held_out, class_count:] = 0
    matrix = _KernelMatrix(points, penalties)
    duals = _solve_conjugate_gradients(matrix, targets.repeat(1, 2), send_array(mask, points.device))
    return duals[:, :class_count], matrix.multiply(duals)[:, class_count:]


class _KernelMatrix:
    """The matrix (points pointsᵀ)² + diag(penalties). Only its lower triangle is stored, in strips of rows."""

    def __init__(self, points: torch.Tensor, penalties: torch.Tensor) -> None:
        self._penalties = penalties
        self._spans = split_range(len(points), TILE_SIZE)
        self._map = map if is_gpu(points.device) else map_threads
        self._strips = list(self._map(lambda span: (points[span] @ points[: span.stop].T).square_(), self._spans))

    def multiply(self, vectors: torch.Tensor) -> torch.Tensor:
        """Return the product with (samples, columns) `vectors`."""

        def multiply_strip(index: int) -> tuple[torch.Tensor, torch.Tensor]:
            span, strip = self._spans[index], self._strips[index]
            return strip @ vectors[: span.stop], vectors[span].T @ strip[:, : span.start]

        result = self._penalties * vectors
        products = self._map(multiply_strip, range(len(self._spans)))
        for span, (lower_product, upper_product) in zip(self._spans, products, strict=True):
            result[span] += lower_product
            result[: span.start] += upper_product.T
        return result


def _solve_conjugate_gradients(matrix: _KernelMatrix, targets: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Solve for each column of `targets`, using only the rows where that column of `mask` is 1."""
    residual = targets * mask
    direction = residual
    solution = torch.zeros_like(residual)
    initial_squared_norm = residual.square().sum(dim=0)
    squared_norm = initial_squared_norm
    for iteration in range(1, MAX_ITERATIONS):
        product = matrix.multiply(direction) * mask
        step_size = squared_norm / ((direction * product).sum(dim=0) + 1e-30)
        solution = solution + step_size * direction
        residual = residual - step_size * product
        previous_squared_norm = squared_norm
        squared_norm = residual.square().sum(dim=0)
        direction = residual + squared_norm / (previous_squared_norm + 1e-30) * direction
        if iteration % CONVERGENCE_CHECK_INTERVAL == 0 and (squared_norm <= TOLERANCE * initial_squared_norm).all():
            break
    return solution
