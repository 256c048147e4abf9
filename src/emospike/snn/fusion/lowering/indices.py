"""Index arithmetic on frames: the five axes (sample, bank, position in the bank, input, feature) of a kernel's pass."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from emospike.errors import FusionError
from emospike.kernels.ir.expressions import Node
from emospike.snn.fusion.tracing.symbolic import PADDING, Access, Reduction, Shape, inline_access

SAMPLE_AXIS, BANK_AXIS, POSITION_AXIS, INPUT_AXIS, FEATURE_AXIS = range(5)


def to_frame(index: np.ndarray) -> np.ndarray:
    return index.reshape((1,) * (5 - index.ndim) + index.shape)


def get_frame_shape(access: Access) -> Shape:
    """Return the shape of `access` in a frame: 1 along each axis that it doesn't depend on."""
    return np.broadcast_shapes((1,) * 5, access.rows.shape, access.columns.shape)


def is_same_index(index: np.ndarray, expected: np.ndarray) -> bool:
    return bool((index == expected).all())


def expand_terms(access: Access, lengths: Mapping[int, int]) -> Node | None:
    """Return the terms of the sum that `access` reads, along the frame axes in `lengths`, or None if they don't fit."""
    reduction = access.source
    assert isinstance(reduction, Reduction)
    shape = get_frame_shape(access)
    if reduction.term_count != math.prod(lengths.values()) or any(shape[axis] > 1 for axis in lengths):
        return None
    terms = inline_access(access, reduction.body, reduction.axis_count, shape).reshape(*lengths.values(), *shape)

    def move_terms(index: torch.Tensor) -> torch.Tensor:
        for position, axis in enumerate(lengths):
            index = index.transpose(position, len(lengths) + axis)
        return index

    return terms.rearrange(move_terms).node


def create_reader(
    read: Callable[[], torch.Tensor], access: Access, shape: Shape, device: torch.device, dtype: torch.dtype
) -> Callable[[], torch.Tensor]:
    """Return a function that gives the elements of `read()` at `access` as a contiguous tensor of `shape`."""
    if (access.columns == PADDING).any():
        raise FusionError(f"it pads `{access.source.label}`")
    row_steps, column_steps = (_find_strides(to_frame(index)) for index in (access.rows, access.columns))
    if row_steps is None or column_steps is None:
        index = torch.from_numpy(to_frame(access.get_flat_index())).to(device)
        return lambda: read().to(device, dtype).reshape(-1)[index].expand(shape).contiguous()
    offset, *strides = (row_steps * access.source.column_count + column_steps).tolist()
    natural_strides = [math.prod(shape[axis + 1 :]) if length > 1 else 0 for axis, length in enumerate(shape)]
    if strides == natural_strides and math.prod(shape) == access.source.size:
        return lambda: read().to(device, dtype).contiguous()

    def read_strided() -> torch.Tensor:
        return read().to(device, dtype).contiguous().view(-1)[offset:].as_strided(shape, strides).contiguous()

    return read_strided


def _find_strides(index: np.ndarray) -> Any:
    """Return the offset and the strides that generate `index`, as one array, or None if there are none."""
    offset = index.flat[0]
    strides = [np.take(index, 1, axis).flat[0] - offset if length > 1 else 0 for axis, length in enumerate(index.shape)]
    grids: Any = np.indices(index.shape, sparse=True)
    generated = offset + sum(grid * stride for grid, stride in zip(grids, strides, strict=True))
    return np.array([offset, *strides]) if min(strides) >= 0 and is_same_index(index, generated) else None
