"""Principal components under a separable covariance: one factor for regions, and one for the channels in each.

Ordinary principal components span their training samples, which allows membership inference from a saved model.
Each factor here is also averaged over the other factor's axis, so a single sample has very little weight in it.
"""

import math
from functools import reduce
from typing import NamedTuple

import torch

from emospike.utils.threads import map_threads

BLOCK_ROWS = 512
# Ordinary principal components are taken within a subspace that has at least this many samples for each dimension.
SAMPLES_PER_DIMENSION = 3
MAX_DIMENSIONS = 2048


class Components(NamedTuple):
    axes: torch.Tensor  # (components, features), orthonormal
    deviations: torch.Tensor  # the samples' standard deviation along each axis, ascending


def find_components(samples: torch.Tensor, region_count: int, component_count: int) -> Components:
    """Return the leading components of centred (samples, regions × channels) `samples`.

    They are separable ones or, with enough samples, the principal components within a larger separable subspace. Those
    are more accurate, and reveal more of the samples, though far less than the principal components of all features.
    """
    dimension_count = min(len(samples) // SAMPLES_PER_DIMENSION, MAX_DIMENSIONS, samples.shape[1])
    subspace = find_separable_components(samples, region_count, max(component_count, dimension_count))
    if dimension_count <= component_count:
        return subspace
    projected = list(map_threads(lambda block: (block @ subspace.axes.T)[None], samples.split(BLOCK_ROWS)))
    rotation = _find_last_axis_basis(projected)[-component_count:]
    squares = torch.stack([(block[0] @ rotation.T).square_().sum(dim=0) for block in projected])
    return Components(rotation @ subspace.axes, (squares.sum(dim=0) / len(samples)).sqrt())


def find_separable_components(samples: torch.Tensor, region_count: int, component_count: int) -> Components:
    """Return the leading components of centred (samples, regions × channels) `samples`.

    If the features do not divide into more than two regions, they are reshaped to the most nearly square grid.
    """
    feature_count = samples.shape[1]
    if region_count <= 2 or feature_count % region_count:
        region_count = max(size for size in range(1, math.isqrt(feature_count) + 1) if not feature_count % size)
    # Fixed blocks make rounding independent of the thread count.
    blocks = samples.unflatten(1, (region_count, -1)).split(BLOCK_ROWS)
    region_axes = _find_last_axis_basis([block.mT for block in blocks])
    channel_axes = _find_last_axis_basis(list(blocks))

    def sum_squares(block: torch.Tensor) -> torch.Tensor:
        return (region_axes @ block @ channel_axes.T).square_().sum(dim=0)

    variances = torch.stack(list(map_threads(sum_squares, blocks))).sum(dim=0) / len(samples)
    indices = variances.flatten().argsort(stable=True)[-component_count:]
    regions = indices // len(channel_axes)
    channels = indices % len(channel_axes)
    axes = (region_axes[regions, :, None] * channel_axes[channels, None, :]).flatten(1)
    return Components(axes, variances.flatten()[indices].sqrt())


def _find_last_axis_basis(blocks: list[torch.Tensor]) -> torch.Tensor:
    """Return, as rows, the eigenvectors of the second moments along the last axis of `blocks`."""

    def sum_products(block: torch.Tensor) -> torch.Tensor:
        rows = block.flatten(0, 1)
        return rows.T @ rows

    moments = reduce(torch.add, map_threads(sum_products, blocks))
    return torch.linalg.eigh(moments.double()).eigenvectors.T.float()
