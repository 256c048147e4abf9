"""Vectors of 64 lanes over the last axis of an array, for kernels that keep a spike in each bit of a word."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from emospike.kernels.cpu.simd import WORD, Vector, broadcast, define_primitive, intrinsic

LANES = 64
MASK = Vector(types.boolean, LANES)

to_bits = define_primitive(types.uint64, MASK)(lambda builder, x: builder.bitcast(x, WORD))
from_bits = define_primitive(MASK, types.uint64)(lambda builder, x: builder.bitcast(x, MASK.llvm))


def create_aligned_zeros(shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + size].view(dtype).reshape(shape)


def _get_vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array_type, index_type = signature.args[:2]
    indices = [
        context.cast(builder, index, value_type, types.intp)
        for index, value_type in zip(cgutils.unpack_tuple(builder, arguments[1]), index_type, strict=True)
    ]
    array = context.make_array(array_type)(context, builder, arguments[0])
    start = cgutils.get_item_pointer(
        context, builder, array_type, array, [*indices, context.get_constant(types.intp, 0)]
    )
    return builder.bitcast(start, Vector(array_type.dtype, LANES).llvm.as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """`array[index]`, for a C array whose last axis has `LANES` entries."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, signature, arguments), align=4)

    return Vector(array.dtype, LANES)(array, index), generate


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """`array[index] = value`, for a vector or a number."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = broadcast(context, builder, arguments[2], value, Vector(array.dtype, LANES))
        builder.store(vector, _get_vector_pointer(context, builder, signature, arguments), align=4)

    return types.void(array, index, value), generate


@intrinsic
def zeros(_: Any, array: Any) -> Any:
    """A vector of the array's type."""
    vector = Vector(array.dtype, LANES)
    return vector(array), lambda *_: vector.llvm(None)
