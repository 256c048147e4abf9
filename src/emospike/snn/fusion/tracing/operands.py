"""Read a call of a torch function: its canonical name, its operands, and the type of its result."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from emospike.errors import FusionError
from emospike.snn.fusion.tracing import selections
from emospike.snn.fusion.tracing.elementwise import ALIASES, ELEMENTWISE, SUPPORTED_DTYPES, cast, truncate
from emospike.snn.fusion.tracing.invariants import (
    Invariant,
    SymbolicNumber,
    map_nested,
)
from emospike.snn.fusion.tracing.memory import get_symbolic
from emospike.snn.fusion.tracing.selections import Selection
from emospike.snn.fusion.tracing.symbolic import (
    SymbolicTensor,
    call_torch,
    combine,
    to_symbolic,
)

_OPERATORS = {
    "add", "sub", "mul", "div", "truediv", "pow", "matmul", "and", "or", "xor",
}  # fmt: skip
_WRAPPING = {
    "add", "sub", "mul", "neg", "square", "pow", "addcmul",
}  # fmt: skip


@cache
def parse_name(function: Any) -> tuple[str, bool, bool]:
    """Return a function's canonical name, whether it works in place, and whether its operands are swapped."""
    if function is functional.unfold:
        return "im2col", False, False
    spelling = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    name = spelling.strip("_")
    is_in_place = spelling.endswith("_") and not spelling.endswith("__")
    is_reflected = False
    if spelling.startswith("__") and name[1:] in _OPERATORS and name[0] in "ir":
        is_in_place, is_reflected, name = name[0] == "i", name[0] == "r", name[1:]
    return ALIASES.get(name, name), is_in_place, is_reflected


def create_example(value: Any) -> Any:
    """Return an operand with one element that takes the same part in type promotion as `value`."""
    if isinstance(value, torch.Tensor):
        return torch.ones([1] * value.ndim, dtype=value.dtype, device=value.device)
    return value.invariant.value if type(value) is SymbolicNumber else value


def call_with_examples(function: Any, args: Any, kwargs: dict[str, Any], keep: Any = None) -> Any:
    """Return a result of the type that torch gives, or raise the error that torch has for these types."""
    args, kwargs = map_nested(lambda value: value if value is keep else create_example(value), (args, kwargs))
    return call_torch(function, *args, **kwargs)


def call_handler(name: str, handler: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        inspect.signature(handler).bind(*args, **kwargs)
    except TypeError as error:
        raise FusionError(f"it calls `{name}` in an unsupported form ({error})") from None
    return handler(*args, **kwargs)


def to_operand(value: Any) -> Any:
    if value is None or isinstance(value, Selection):
        return value
    if isinstance(value, int | float | np.number | np.bool_):
        return to_symbolic(value)
    if not isinstance(value, Invariant | SymbolicTensor):
        raise FusionError(f"it uses a {type(value).__name__} in element-wise arithmetic")
    return get_symbolic(value)


def convert_dtype(values: SymbolicTensor, old_dtype: torch.dtype, dtype: torch.dtype) -> SymbolicTensor:
    """Return `values` as torch converts them from `old_dtype` to `dtype`."""
    is_binary = cast(cast(values, torch.bool), torch.float32) == cast(values, torch.float32)
    if dtype != torch.bool and not dtype.is_floating_point and not is_binary:
        values = truncate(values) if old_dtype.is_floating_point else values
        if dtype == torch.uint8 and old_dtype != torch.uint8:
            values = values - 256 * combine("floor", values * (1 / 256))
    return cast(values, dtype)


def apply_elementwise(name: str, args: Any, kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
    if dtype not in SUPPORTED_DTYPES:
        raise FusionError(f"it computes in {dtype}")
    if name == "copy":
        name, args, kwargs = "fill", args[:2], {}

    def evaluate(*operands: Any, **keywords: Any) -> SymbolicTensor:
        result = call_handler(name, ELEMENTWISE[name], operands, keywords)
        if name == "fill" and dtype != torch.bool:
            return convert_dtype(result, torch.float32, dtype)
        is_masking = name == "mul" and any(operand.node.is_mask for operand in operands)
        return convert_dtype(result, torch.int64 if name in _WRAPPING and not is_masking else dtype, dtype)

    operands = tuple(map(to_operand, args))
    keywords = {key: to_operand(value) for key, value in kwargs.items()}
    if any(isinstance(operand, Selection) for operand in (*operands, *keywords.values())):
        return selections.map_selection(evaluate, operands, keywords)
    return evaluate(*operands, **keywords)
