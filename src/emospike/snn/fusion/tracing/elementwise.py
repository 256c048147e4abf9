"""torch's element-wise functions on symbolic tensors, by name."""

import math
import operator
from collections.abc import Callable
from functools import lru_cache, partial, reduce
from typing import Any

import torch

from emospike.errors import FusionError
from emospike.kernels.ir.expressions import as_mask, as_number
from emospike.snn.fusion.tracing.invariants import Invariant
from emospike.snn.fusion.tracing.symbolic import SymbolicTensor, combine, to_symbolic

MAX_UNROLLED_POWER = 16
INTEGER_DTYPES = (torch.uint8, torch.int32, torch.int64)
SUPPORTED_DTYPES = (torch.bool, torch.float32, *INTEGER_DTYPES)
Tensor = SymbolicTensor


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x` as a mask if `dtype` is `bool`, and otherwise as numbers."""
    return Tensor(as_mask(x.node) if dtype == torch.bool else as_number(x.node), x.shape)


def select(condition: Any, x: Any, other: Any) -> Tensor:
    return combine("where", condition, x, other)


def truncate(x: Tensor) -> Tensor:
    return select(x < 0, 0 - combine("floor", 0 - x), combine("floor", x))


def _clamp(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    raised = x if min is None else combine("maximum", x, min)
    return raised if max is None else combine("minimum", raised, max)


def _multiply(x: Tensor, other: Tensor) -> Tensor:
    return combine("and_", x, other) if x.node.is_mask and other.node.is_mask else x * other


def _raise_to_power(x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.node.is_constant:
        power = float(exponent.node.detail)
        if power.is_integer() and abs(power) <= MAX_UNROLLED_POWER:
            product = reduce(operator.mul, [x] * abs(int(power)), Tensor(to_symbolic(1.0).node, x.shape))
            return product if power >= 0 else 1 / product
        if not power.is_integer():
            return x.sqrt() if power == 0.5 else (x.log() * exponent).exp()
    # A negative base has a real power only if the exponent is an integer.
    is_integer = combine("eq", combine("floor", exponent), exponent)
    is_even = combine("eq", 2 * combine("floor", 0.5 * exponent), exponent)
    magnitude = (select(is_integer, combine("absolute", x), x).log() * exponent).exp()
    signed = select(combine("or_", is_even, combine("le", 0, x)), magnitude, 0 - magnitude)
    return select(combine("eq", exponent, 0), 1, signed)


def _apply_bitwise(operation: str, *operands: Tensor) -> Tensor:
    if not all(operand.node.is_mask for operand in operands):
        raise FusionError("it applies a bitwise operation to integers")
    return combine(operation, *operands)


def _compute_sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + (0 - x).exp())


def _compute_tanh(x: Tensor) -> Tensor:
    """The series avoids the cancellation of the closed form near zero."""
    square = x * x
    series = x * (1 + square * (square * (2 / 15) - 1 / 3))
    return select(square < 0.01, series, 2 * _compute_sigmoid(2 * x) - 1)


def _compute_expm1(x: Tensor) -> Tensor:
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return select(x * x < 0.01, series, x.exp() - 1)


def _compute_log1p(x: Tensor) -> Tensor:
    """The quotient cancels the rounding error of `1 + x`."""
    total = 1 + x
    return select(combine("eq", total, 1), x, total.log() * (x / (total - 1)))


def _compute_softplus(x: Tensor, beta: Any = 1.0, threshold: Any = 20.0) -> Tensor:
    return select(x * beta > threshold, x, _compute_log1p((x * beta).exp()) / beta)


def _round_to_even(x: Tensor) -> Tensor:
    lower = combine("floor", x)
    is_odd = combine("ne", 2 * combine("floor", 0.5 * lower), lower)
    return lower + select(combine("eq", x - lower, 0.5), is_odd, x - lower > 0.5)


def _fill_diagonal(x: Tensor, fill_value: Tensor) -> Tensor:
    if len(x.shape) != 2:
        raise FusionError(f"it fills the diagonal of a tensor of shape {x.shape}")
    return select(_create_diagonal(*x.shape), fill_value, x)


@lru_cache(maxsize=8)
def _create_diagonal(row_count: int, column_count: int) -> Tensor:
    """Cached, so that both sides of a branch read the same source."""
    return Invariant.from_constant(torch.eye(row_count, column_count, dtype=torch.bool, device="cpu")).symbolic


_PRIMITIVES = ("floor", "sqrt", "exp", "log", "sin", "cos")
_COMPARISONS = ("lt", "le", "eq", "ne", "minimum", "maximum")
_LOGICAL = {"and": "and_", "or": "or_", "xor": "xor", "not": "invert"}
ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    **{name: lambda x, name=name: combine(name, x) for name in _PRIMITIVES},
    **{name: lambda x, other, *, name=name: combine(name, x, other) for name in _COMPARISONS},
    **{f"logical_{name}": partial(combine, operation) for name, operation in _LOGICAL.items()},
    **{f"bitwise_{name}": partial(_apply_bitwise, operation) for name, operation in _LOGICAL.items()},
    "gt": lambda x, other: other < x,
    "ge": lambda x, other: combine("le", other, x),
    "add": lambda x, other, *, alpha=1: x + other * alpha,
    "sub": lambda x, other, *, alpha=1: x - other * alpha,
    "mul": _multiply,
    "div": lambda x, other: x / other,
    "pow": _raise_to_power,
    "addcmul": lambda x, tensor1, tensor2, *, value=1: x + value * tensor1 * tensor2,
    "addcdiv": lambda x, tensor1, tensor2, *, value=1: x + value * tensor1 / tensor2,
    "neg": lambda x: 0 - x,
    "abs": lambda x: combine("absolute", x),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "ceil": lambda x: 0 - combine("floor", 0 - x),
    "trunc": truncate,
    "sign": lambda x: (x > 0) - (x < 0),
    "heaviside": lambda x, values: select(combine("eq", x, 0), values, x > 0),
    "relu": lambda x: _clamp(x, to_symbolic(0)),
    "leaky_relu": lambda x, negative_slope=0.01: select(x > 0, x, x * negative_slope),
    "sigmoid": _compute_sigmoid,
    "tanh": _compute_tanh,
    "expm1": _compute_expm1,
    "log1p": _compute_log1p,
    "softplus": _compute_softplus,
    "round": _round_to_even,
    "fill_diagonal": _fill_diagonal,
    "log2": lambda x: x.log() * (1 / math.log(2)),
    "log10": lambda x: x.log() * (1 / math.log(10)),
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "clamp": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min),
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "where": lambda condition, input, other: select(condition, input, other),
    "masked_fill": lambda x, mask, value: select(mask, value, x),
    "fill": lambda x, value: value.expand(x.shape),
    "zero": lambda x: to_symbolic(0).expand(x.shape),
    "clone": lambda x: x,
}
# Other spellings of torch's functions. Operators appear without their underscores.
ALIASES = {
    "absolute": "abs",
    "and": "bitwise_and",
    "clip": "clamp",
    "concat": "cat",
    "divide": "div",
    "ger": "outer",
    "greater": "gt",
    "greater_equal": "ge",
    "invert": "bitwise_not",
    "less": "lt",
    "less_equal": "le",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "or": "bitwise_or",
    "subtract": "sub",
    "true_divide": "div",
    "truediv": "div",
    "xor": "bitwise_xor",
}
