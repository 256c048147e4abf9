"""The Numba intrinsics that generated CPU kernels are written in.

A vector has `LANES` numbers, and fills one register. Integers have 64 bits. Bytes are read and written as floats.
Where a function takes `lanes`, only so many are read or written; it must be a literal.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from emospike.kernels.cpu import simd
from emospike.kernels.cpu.jit import inlined, kernel
from emospike.kernels.cpu.simd import INT, WORD, Vector, define_primitive

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2]
LANES = 16 if "+avx512f" in _FEATURES else 8
FLOATS, UINTS, MASK = (Vector(dtype, LANES) for dtype in (types.float32, types.uint32, types.boolean))
BYTE, FLOAT = ir.IntType(8), ir.FloatType()
# (256, 8): the bits of each byte, lowest first.
_BITS = np.arange(256)[:, None] >> np.arange(8) & 1
INT64, INTS = types.int64, types.CPointer(types.int32)
intrinsic = simd.intrinsic(prefer_literal=True)


def entry(function: Callable[..., None]) -> Any:
    """Compile a generated kernel, whose arguments are its table's address and the program's index."""
    return kernel(function).compile((INT64, INT64))


def _define_pointer_cast(dtype: Any, element: ir.Type) -> Any:
    return define_primitive(types.CPointer(dtype), INT64)(lambda builder, x: builder.inttoptr(x, element.as_pointer()))


as_floats = _define_pointer_cast(types.float32, FLOAT)
as_bytes = _define_pointer_cast(types.uint8, BYTE)
as_ints = _define_pointer_cast(types.int32, INT)
as_words = _define_pointer_cast(types.int64, WORD)
to_int64 = define_primitive(INT64, INT64)(lambda builder, x: x)


def _get_scalar_type(pointer: Any) -> Any:
    return types.float32 if pointer.dtype in (types.float32, types.uint8) else INT64


@intrinsic
def get(_: Any, pointer: Any, index: Any) -> Any:
    """Return the scalar `pointer[index]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = builder.load(builder.gep(values[0], [values[1]]))
        return context.cast(builder, value, pointer.dtype, _get_scalar_type(pointer))

    return _get_scalar_type(pointer)(pointer, INT64), generate


@intrinsic
def put(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    """Set the scalar `pointer[index]` to `value`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], builder.gep(values[0], [values[1]]))

    return types.void(pointer, INT64, pointer.dtype), generate


def _get_vector_pointer(builder: Any, pointer: Any, index: Any, lanes: int, element: ir.Type) -> Any:
    """One lane is a plain number: LLVM 22's vector combiner aborts on some shuffles into a vector of one."""
    value_type = ir.VectorType(element, lanes) if lanes > 1 else element
    return builder.bitcast(builder.gep(pointer, [index]), value_type.as_pointer())


def _resize_vector(builder: Any, value: Any, lanes: int) -> Any:
    """Return `value` truncated or zero-padded to `lanes` elements."""
    if lanes == 1:
        return builder.extract_element(value, INT(0))
    if not isinstance(value.type, ir.VectorType):
        return builder.insert_element(ir.VectorType(value.type, lanes)(None), value, INT(0))
    order = [min(lane, value.type.count) for lane in range(lanes)]
    return builder.shuffle_vector(value, value.type(None), ir.VectorType(INT, lanes)(order))


_ELEMENT_TYPES = {types.float32: FLOAT, types.uint8: BYTE, types.int32: INT}


@intrinsic
def load(_: Any, pointer: Any, index: Any, lanes: Any) -> Any:
    """Return the vector of `lanes` elements from `pointer[index]` on, padded with zeros."""
    element = _ELEMENT_TYPES[pointer.dtype]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _get_vector_pointer(builder, values[0], values[1], lanes.literal_value, element)
        vector = builder.load(address, align=1)
        vector = _resize_vector(builder, vector, LANES)
        return builder.uitofp(vector, FLOATS.llvm) if element == BYTE else vector

    return (UINTS if element == INT else FLOATS)(pointer, INT64, lanes), generate


@intrinsic
def store(_: Any, pointer: Any, index: Any, value: Any, lanes: Any) -> Any:
    """Store the first `lanes` elements of `value` from `pointer[index]` on."""
    element = _ELEMENT_TYPES[pointer.dtype]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = builder.fptoui(values[2], ir.VectorType(BYTE, LANES)) if element == BYTE else values[2]
        count = lanes.literal_value
        vector = _resize_vector(builder, vector, count)
        builder.store(vector, _get_vector_pointer(builder, values[0], values[1], count, element), align=1)

    return types.void(pointer, INT64, value, lanes), generate


def _assemble_vector(builder: Any, lanes: int, read_lane: Callable[[int], Any]) -> Any:
    vector = FLOATS.llvm(None)
    for lane in range(lanes):
        vector = builder.insert_element(vector, read_lane(lane), INT(lane))
    return vector


def _get_strided_pointer(builder: Any, values: Any, lane: int) -> Any:
    return builder.gep(values[0], [builder.add(values[1], builder.mul(values[2], WORD(lane)))])


@intrinsic
def gather(_: Any, pointer: Any, index: Any, stride: Any, lanes: Any) -> Any:
    """As `load`, for elements that are `stride` apart."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def read_lane(lane: int) -> Any:
            value = builder.load(_get_strided_pointer(builder, values, lane))
            return context.cast(builder, value, pointer.dtype, types.float32)

        return _assemble_vector(builder, lanes.literal_value, read_lane)

    return FLOATS(pointer, INT64, INT64, lanes), generate


@intrinsic
def scatter(_: Any, pointer: Any, index: Any, stride: Any, value: Any, lanes: Any) -> Any:
    """As `store`, for elements that are `stride` apart."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for lane in range(lanes.literal_value):
            builder.store(builder.extract_element(values[3], INT(lane)), _get_strided_pointer(builder, values, lane))

    return types.void(pointer, INT64, INT64, FLOATS, lanes), generate


@define_primitive(FLOATS, types.CPointer(types.float32), INT64, UINTS)
def gather_indexed(builder: Any, pointer: Any, first: Any, indices: Any) -> Any:
    """`pointer[first + indices]`, and 0 where an index is −1."""
    is_valid = builder.icmp_signed(">=", indices, UINTS.llvm(None))
    start = builder.gep(pointer, [first])
    safe_indices = builder.select(is_valid, indices, UINTS.llvm(None))

    def read_lane(lane: int) -> Any:
        return builder.load(builder.gep(start, [builder.extract_element(safe_indices, INT(lane))]))

    return builder.select(is_valid, _assemble_vector(builder, LANES, read_lane), FLOATS.llvm(None))


def _lookup_byte_row(builder: Any, name: str, table: np.ndarray, bits: Any) -> Any:
    """The row of a (256, 8) table for the lowest eight `bits`."""
    content = table.astype(np.int32).tobytes()
    stored = builder.module.globals.get(name) or cgutils.global_constant(
        builder.module, name, ir.ArrayType(BYTE, len(content))(bytearray(content))
    )
    stored.align = 64
    byte = builder.and_(bits, WORD(255))
    return builder.load(builder.gep(builder.bitcast(stored, ir.VectorType(INT, 8).as_pointer()), [byte]))


def _permute_lanes(builder: Any, values: Any, order: Any) -> Any:
    if "+avx2" in _FEATURES:
        function_type = ir.FunctionType(values.type, [values.type] * 2)
        permute = cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.avx2.permd")
        return builder.call(permute, [values, order])
    result = values
    for lane in map(INT, range(8)):
        value = builder.extract_element(values, builder.extract_element(order, lane))
        result = builder.insert_element(result, value, lane)
    return result


@define_primitive(MASK, INT64)
def from_bits(builder: Any, bits: Any) -> Any:
    """Return the mask whose lanes are the lowest `LANES` of `bits`."""
    if LANES > 8:  # AVX-512 has registers for masks
        return builder.bitcast(builder.trunc(bits, ir.IntType(LANES)), MASK.llvm)
    return builder.icmp_signed("<", _lookup_byte_row(builder, "masks", -_BITS, bits), UINTS.llvm(None))


@define_primitive(INT64, INTS, INT64, MASK, UINTS)
def append(builder: Any, pointer: Any, index: Any, mask: Any, values: Any) -> Any:
    """Write the values of the true lanes from `index` on, without a branch. Returns how many.

    It may overwrite `LANES` entries.
    """
    bits = builder.zext(builder.bitcast(mask, ir.IntType(LANES)), WORD)
    if LANES > 8:  # into a register, since AVX-512's compressing store is slow on AMD's processors
        function_type = ir.FunctionType(UINTS.llvm, [UINTS.llvm, UINTS.llvm, MASK.llvm])
        compress = cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.avx512.mask.compress.v16i32")
        packed = builder.call(compress, [values, values, mask])
    else:
        order = _lookup_byte_row(builder, "true_lanes", np.argsort(-_BITS, stable=True), bits)
        packed = _permute_lanes(builder, values, order)
    builder.store(packed, _get_vector_pointer(builder, pointer, index, LANES, INT), align=1)
    return builder.ctpop(bits)


@define_primitive(INT64, INT64)
def increment_opaquely(builder: Any, x: Any) -> Any:
    """x + 1, hidden from LLVM. It would unroll a loop that it can count, which then mispredicts two exits for one."""
    return builder.asm(ir.FunctionType(WORD, [WORD]), "", "=r,0", [builder.add(x, WORD(1))], side_effect=False)


@define_primitive(INT64, types.CPointer(types.int64), INT64, INT64)
def add_atomic(builder: Any, pointer: Any, index: Any, value: Any) -> Any:
    """Add `value` to `pointer[index]` atomically, and return its previous value."""
    return builder.atomic_rmw("add", builder.gep(pointer, [index]), value, "seq_cst")


def _define_llvm_function(name: str) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        function_type = ir.FunctionType(FLOATS.llvm, [FLOATS.llvm])
        function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v{LANES}f32")
        return builder.call(function, [x])

    return define_primitive(FLOATS, FLOATS)(emit)


floor, sqrt, log, sin, cos, absolute = map(_define_llvm_function, ("floor", "sqrt", "log", "sin", "cos", "fabs"))
splat = define_primitive(FLOATS, FLOATS)(lambda builder, x: x)
splat_uints = define_primitive(UINTS, UINTS)(lambda builder, x: x)
arange_from = define_primitive(UINTS, UINTS)(lambda builder, x: builder.add(x, UINTS.llvm(list(range(LANES)))))
where = define_primitive(FLOATS, MASK, FLOATS, FLOATS)(lambda builder, mask, a, b: builder.select(mask, a, b))
invert = define_primitive(MASK, MASK)(lambda builder, x: builder.not_(x))
# Signed conversions, because AVX2 has no unsigned ones: the values must fit in 31 bits.
to_floats = define_primitive(FLOATS, UINTS)(lambda builder, x: builder.sitofp(x, FLOATS.llvm))
to_uints = define_primitive(UINTS, FLOATS)(lambda builder, x: builder.fptosi(x, UINTS.llvm))
to_bits = define_primitive(INT64, MASK)(lambda builder, x: builder.zext(builder.bitcast(x, ir.IntType(LANES)), WORD))
count_bits = define_primitive(INT64, INT64)(lambda builder, x: builder.ctpop(x))
lowest_bit = define_primitive(INT64, INT64)(lambda builder, x: builder.cttz(x, ir.IntType(1)(1)))
_view_uints = define_primitive(UINTS, FLOATS)(lambda builder, x: builder.bitcast(x, UINTS.llvm))
_view_floats = define_primitive(FLOATS, UINTS)(lambda builder, x: builder.bitcast(x, FLOATS.llvm))


@define_primitive(FLOATS, FLOATS, FLOATS)
def minimum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), b, a)


@define_primitive(FLOATS, FLOATS, FLOATS)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


@inlined
def log2(x: Any) -> Any:
    """log₂ of positive floats, to float32 precision: the exponent, plus a series for the mantissa in √½..√2."""
    shifted = _view_uints(x) + (0x3F800000 - 0x3F3504F3)
    mantissa = _view_floats((shifted & 0x007FFFFF) + 0x3F3504F3)
    z = (mantissa - 1) / (mantissa + 1)
    square = z * z
    series = 2.88539008 + square * (0.96179669 + square * (0.57707802 + square * 0.41219858))
    return (to_floats(shifted >> 23) - 127) + z * series


@inlined
def exp(x: Any) -> Any:
    """eˣ = 2ⁿ eʳ, with Taylor's series for |r| ≤ ½ ln 2. LLVM's own would call the C library once a lane."""
    x = minimum(maximum(x, -88), 89)
    n = floor(x * 1.44269504 + 0.5)
    r = (x - n * 0.693359375) + n * 2.12194440e-4
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))))
    return series * _view_floats(to_uints(n + 127) * 0x800000)
