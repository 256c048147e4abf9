"""Vector types for Numba, and their operators.

LLVM's loop vectoriser won't keep a sum in registers across a list of spikes, nor turn comparisons into bit masks.
With these types the kernels state both, and LLVM maps each vector onto the CPU's own (AVX-512, AVX2 or NEON).
A scalar operand takes the vector's type, so Python's float64 literals widen nothing.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.extending import lower_builtin, models, register_model, type_callable

intrinsic: Any = extending.intrinsic  # its annotations count the typing context as an argument
INT, WORD = ir.IntType(32), ir.IntType(64)
_ELEMENTS = {
    types.float32: ir.FloatType(),
    types.float64: ir.DoubleType(),
    types.uint32: INT,
    types.boolean: ir.IntType(1),
}


class Vector(types.Type):
    """The Numba type of `lanes` elements of `dtype` in one LLVM vector."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")

    @property
    def llvm(self) -> ir.VectorType:
        return ir.VectorType(_ELEMENTS[self.dtype], self.lanes)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def broadcast(context: Any, builder: Any, value: Any, source_type: Any, target_type: Vector) -> Any:
    """Return `value` as a vector of `target_type`. A scalar of `source_type` is cast, and copied to every lane."""
    if source_type == target_type:
        return value
    scalar = context.cast(builder, value, source_type, target_type.dtype)
    first = builder.insert_element(target_type.llvm(None), scalar, INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT, target_type.lanes)(None))


def define_primitive(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into a function that kernels can call. Numbers are widened to vectors."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            typed = zip(values, signature.args, arguments, strict=True)
            return emit(builder, *(_convert_value(context, builder, *each) for each in typed))

        def function(*values: Any) -> Any:
            raise NotImplementedError("only a kernel can call this")

        typers: dict[int, Any] = {
            1: lambda a: result,
            2: lambda a, b: result,
            3: lambda a, b, c: result,
            4: lambda a, b, c, d: result,
        }
        type_callable(function)(lambda _: typers[len(arguments)])
        lower_builtin(function, types.VarArg(types.Any))(generate)
        return function

    return define


def _convert_value(context: Any, builder: Any, value: Any, source_type: Any, target_type: Any) -> Any:
    if isinstance(target_type, Vector):
        return broadcast(context, builder, value, source_type, target_type)
    return context.cast(builder, value, source_type, target_type)


def _define_operator(
    operation: Any, is_comparison: bool, on_floats: Callable[..., Any] | None, on_integers: str | None
) -> None:
    """Overload `operation` for vectors. `on_floats` emits it, and `on_integers` names the builder's method for it.

    A mask times a value selects that value or zero.
    """

    def get_vector_type(left: Any, right: Any) -> Vector | None:
        vectors = [value_type for value_type in (left, right) if isinstance(value_type, Vector)]
        return min(vectors, key=lambda value_type: value_type.dtype == types.boolean, default=None)

    def typer(left: Any, right: Any) -> Any:
        if (value_type := get_vector_type(left, right)) is None:
            return None
        if value_type.dtype == types.boolean and operation is operator.mul:
            return Vector(types.float32, value_type.lanes)
        return Vector(types.boolean, value_type.lanes) if is_comparison else value_type

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value_type = get_vector_type(*signature.args) if is_comparison else signature.return_type
        assert value_type is not None
        if operation is operator.mul and signature.args[0] == Vector(types.boolean, value_type.lanes):
            selected = broadcast(context, builder, values[1], signature.args[1], value_type)
            return builder.select(values[0], selected, value_type.llvm(None))
        left, right = (
            broadcast(context, builder, *pair, value_type) for pair in zip(values, signature.args, strict=True)
        )
        if on_floats and isinstance(value_type.dtype, types.Float):
            return on_floats(builder, left, right)
        return getattr(builder, str(on_integers))(left, right)

    type_callable(operation)(lambda _: typer)
    for pair in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(operation, *pair)(generate)


def _create_emitter(method: str, *leading: str, **options: Any) -> Callable[..., Any]:
    return lambda builder, left, right: getattr(builder, method)(*leading, left, right, **options)


for _name, _method in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), False, _create_emitter(_method, flags=("contract", "nsz")), _name)
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define_operator(getattr(operator, _name), True, _create_emitter("fcmp_ordered", _symbol), None)
_define_operator(operator.ne, True, _create_emitter("fcmp_unordered", "!="), None)
for _name, _method in {"xor": "xor", "and_": "and_", "or_": "or_", "rshift": "lshr"}.items():
    _define_operator(getattr(operator, _name), False, None, _method)
