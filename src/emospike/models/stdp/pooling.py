"""Pool maps of spike counts into a fixed number of features."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import torch

from emospike.models.batches import send_array


def pool_counts(
    count_maps: Iterable[tuple[slice, torch.Tensor]],
    column_counts: Sequence[int],
    regions: tuple[int, int] | None,
    include_variance: bool,
) -> torch.Tensor:
    """Return each neuron's mean count in a (rows, columns) grid of overlapping `regions`, as (samples, features).

    `count_maps` yields slices of the columns, each with its (samples, rows, columns, neurons) counts. `column_counts`
    has each sample's number of columns without padding. With `include_variance`, the variances follow the means. Square
    roots are returned, which equalises the noise of the features. With no `regions`, every count is a feature as it is.
    """
    if regions is None:
        return torch.cat([counts for _, counts in count_maps], dim=2).flatten(1)
    region_rows, region_columns = regions
    column_weights = np.zeros((len(column_counts), 1, region_columns, max(column_counts)), np.float32)
    for sample_weights, column_count in zip(column_weights, column_counts, strict=True):
        sample_weights[..., :column_count] = _create_windows(region_columns, column_count)

    mean = None
    mean_square = None
    for span, counts in count_maps:
        span_weights = column_weights[..., span]
        mean = _accumulate(mean, _apply_windows(counts, region_rows, span_weights))
        if include_variance:
            mean_square = _accumulate(mean_square, _apply_windows(counts * counts, region_rows, span_weights))
    assert mean is not None
    if mean_square is None:
        return mean.sqrt_()
    variance = (mean_square - mean * mean).clamp_(min=0)
    return torch.cat([mean, variance], dim=1).sqrt_()


def _accumulate(total: torch.Tensor | None, term: torch.Tensor) -> torch.Tensor:
    return term if total is None else total + term


def _apply_windows(values: torch.Tensor, region_rows: int, column_weights: np.ndarray) -> torch.Tensor:
    """Return the weighted sums of (samples, rows, columns, neurons) `values`, as (samples, regions × neurons)."""
    sample_count, row_count, column_count, neuron_count = values.shape
    if row_count > 1:
        row_weights = send_array(_create_windows(region_rows, row_count), values.device).expand(sample_count, -1, -1)
        values = torch.bmm(row_weights, values.flatten(2)).view(sample_count, -1, column_count, neuron_count)
    return (send_array(column_weights, values.device) @ values).flatten(1)


@lru_cache(maxsize=1024)
def _create_windows(region_count: int, length: int) -> np.ndarray:
    """Return (`region_count`, `length`) triangular windows that each sum to 1. A single window is uniform."""
    positions = (np.arange(length) + 0.5) * region_count / length
    centres = np.arange(region_count)[:, None] + 0.5
    weights = np.full((region_count, length), 1e-6)
    if region_count > 1:
        weights += np.maximum(1 - np.abs(positions - centres), 0)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
