"""Evaluate torch functions on the contents of traced tensors: on the host if all are invariant, else symbolically."""

import operator
from functools import partial
from typing import Any

import torch

from emospike.errors import FusionError
from emospike.snn.fusion.tracing import selections
from emospike.snn.fusion.tracing.contractions import CONTRACTIONS
from emospike.snn.fusion.tracing.elementwise import ELEMENTWISE, SUPPORTED_DTYPES
from emospike.snn.fusion.tracing.invariants import (
    Invariant,
    SymbolicNumber,
    ValueGuards,
    derive_invariant,
    iterate_nested,
    map_nested,
)
from emospike.snn.fusion.tracing.memory import Memory, get_symbolic
from emospike.snn.fusion.tracing.operands import (
    apply_elementwise,
    call_handler,
    call_with_examples,
    convert_dtype,
    create_example,
)
from emospike.snn.fusion.tracing.selections import Selection
from emospike.snn.fusion.tracing.symbolic import SymbolicTensor

CASTS = {
    "to", "type", "type_as", "float", "double", "half", "bool", "byte", "int", "long", "cpu", "cuda", "as_tensor",
    "tensor",
}  # fmt: skip
FACTORIES = {
    "zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_empty", "new_full",
}  # fmt: skip
# Functions whose result's shape follows from their operands' shapes.
_STATIC_SHAPES = frozenset([*ELEMENTWISE, *CONTRACTIONS, *CASTS, *FACTORIES, "all", "max", "min", "std", "norm"])


class Evaluator:
    """Evaluates calls on the tensors of `memory`. Each Python value that a result depends on goes to `value_guards`."""

    def __init__(self, memory: Memory, value_guards: ValueGuards) -> None:
        self.memory = memory
        self.value_guards = value_guards
        # Paths that make the same call must get the same source, or their outcomes would never compare equal.
        self._sources: dict[Any, Any] = {}

    def require_static_shape(self, tensor: torch.Tensor) -> None:
        """Raise a `FusionError` if the shape of `tensor` depends on the data."""
        if not isinstance(self.memory.read(tensor), Invariant | SymbolicTensor):
            raise FusionError("it uses a tensor whose size depends on the data")

    def get_content(self, value: Any) -> Any:
        """Return what a traced tensor or number holds, and any other `value` unchanged."""
        if isinstance(value, torch.Tensor):
            return self.memory.read(value)
        return value.invariant if type(value) is SymbolicNumber else value

    def is_varying(self, value: Any) -> bool:
        """Return whether any tensor nested in `value` changes from step to step."""
        tensors = (item for item in iterate_nested(value) if isinstance(item, torch.Tensor))
        return not all(isinstance(self.memory.get_view(tensor).buffer.content, Invariant) for tensor in tensors)

    def call(
        self, function: Any, name: str, is_in_place: bool, is_reflected: bool, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Return the traced result of `function`. `parse_name` gives `name`, `is_in_place` and `is_reflected`."""
        contents = map_nested(self.get_content, (args, kwargs))

        def evaluate_symbolically() -> tuple[Any, Any]:
            operands, keywords = contents
            if is_reflected:
                operands = operands[::-1]
            elif function is torch.Tensor.where:
                operands = (operands[1], operands[0], *operands[2:])
            if name in ELEMENTWISE or name == "copy":
                example = call_with_examples(function, args, kwargs)
                return apply_elementwise(name, operands, keywords, example.dtype), example
            return self._evaluate_contraction(name, operands, keywords, args)

        if self.is_varying((args, kwargs)):
            result, example = evaluate_symbolically()
        else:
            result = self.derive_invariant(function, name, is_in_place, contents, lambda: evaluate_symbolically()[0])
            if not is_in_place:
                return self._wrap_invariant(result, name, args)
            example = result.value
        if not is_in_place:
            return map_nested(partial(self.wrap_content, example=example), result)
        if not isinstance(result, Selection) and result.shape != tuple(args[0].shape):
            raise FusionError(f"`{name}_` turns a tensor of shape {tuple(args[0].shape)} into one of {result.shape}")
        self.memory.write(args[0], result)
        return args[0]

    def wrap_content(self, content: Any, example: torch.Tensor) -> torch.Tensor | None:
        """Return a traced tensor that holds `content`, with the dtype and device of `example`."""
        if content is None:
            return None
        shape = getattr(content.values if isinstance(content, Selection) else content, "shape", ())
        return self.memory.create_tensor(content, shape, example.dtype, example.device)

    def derive_invariant(self, function: Any, name: str, is_in_place: bool, contents: Any, evaluate: Any) -> Invariant:
        """Return the result of `function` on invariant `contents`, which are its (args, kwargs).

        `evaluate` computes the same result symbolically, for a kernel that needs it as an expression.
        """

        def expand() -> SymbolicTensor | None:
            try:
                return evaluate()
            except FusionError:  # the host computes what a kernel can't
                return None

        def call_on_copy(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            return function(tensor.clone(), *args, **kwargs)

        key = function, map_nested(_make_hashable, contents).__repr__()
        if key not in self._sources or not isinstance(self._sources[key][0].value, torch.Tensor):
            is_expandable = name in ELEMENTWISE or name == "copy"
            callee = call_on_copy if is_in_place else function
            result = derive_invariant(callee, contents[0], contents[1], expand if is_expandable else None)
            result.expand_predicate = expand if name == "any" else None
            self._sources[key] = result, contents
        return self._sources[key][0]

    def _wrap_invariant(self, result: Invariant, name: str, args: Any) -> Any:
        value = result.value
        if isinstance(value, tuple | list) and any(isinstance(item, torch.Tensor) for item in value):
            items = (derive_invariant(operator.getitem, (result, index), {}) for index in range(len(value)))
            return type(value)([self._wrap_invariant(item, name, args) for item in items])
        if not isinstance(value, torch.Tensor):
            return self.value_guards.get_value(result, _get_itself)
        if value.layout != torch.strided:
            raise FusionError(f"`{result.label}` is a sparse tensor")
        if name not in _STATIC_SHAPES:
            self.value_guards.get_value(result, torch.Tensor.size)
        tensor = self.memory.create_tensor(result, result.shape, value.dtype, value.device)
        for operand in iterate_nested(args):
            content = self.memory.read(operand) if isinstance(operand, torch.Tensor) else None
            if isinstance(content, Invariant) and _shares_storage(content.value, value):
                self.memory.get_view(operand).buffer.is_read_only = True
                self.memory.get_view(tensor).buffer.is_read_only = True
        return tensor

    def _evaluate_contraction(
        self, name: str, operands: Any, keywords: dict[str, Any], args: Any
    ) -> tuple[Any, torch.Tensor]:
        """Return the result of a function that is not element-wise, and a tensor of its type."""
        tensors = [item for item in iterate_nested(args) if isinstance(item, torch.Tensor)]
        if not tensors:
            raise FusionError(f"it passes the tensors of `{name}` by keyword")
        dtype = tensors[0].dtype
        first = operands[0]
        if name == "nonzero" and len(operands) == 1 and not keywords and isinstance(first, SymbolicTensor):
            return selections.NonzeroIndices(first), tensors[0].new_empty((), dtype=torch.int64)
        if name == "sum" and isinstance(first, Selection):
            result = call_handler(name, Selection.sum, operands, keywords)
        elif name in CONTRACTIONS:

            def convert(value: Any) -> Any:
                if isinstance(value, Invariant) and type(value.value) is int:
                    return self.value_guards.get_value(value, int)
                is_content = isinstance(value, Invariant | Selection | selections.NonzeroIndices | selections.Winners)
                return get_symbolic(value) if is_content else value

            result = call_handler(name, CONTRACTIONS[name], *map_nested(convert, (operands, keywords)))
        else:
            raise FusionError(f"it uses `{name}`, which is not element-wise arithmetic, a sum or a product")
        if name == "any":
            dtype = torch.bool
        elif name == "count_nonzero" or (name == "sum" and not dtype.is_floating_point):
            dtype = torch.int64
        elif name not in ("gather", "pad", "cat", "stack"):
            if any(tensor.dtype != torch.float32 for tensor in tensors):
                raise FusionError(f"it applies `{name}` to tensors that are not all float32")
        elif name != "gather" and any(tensor.dtype != dtype for tensor in tensors):
            raise FusionError(f"it applies `{name}` to tensors of different types")
        return result, tensors[0].new_empty((), dtype=dtype)

    def convert_type(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the traced result of one of `CASTS`."""
        tensor = args[0]
        if tensor.is_sparse:
            raise FusionError("it converts a sparse tensor")
        source = create_example(tensor)
        example = call_with_examples(function, (source, *args[1:]), kwargs, keep=source)
        if example is source or not isinstance(example, torch.Tensor):
            return tensor if example is source else example
        content = self.memory.read(tensor)

        def convert(values: SymbolicTensor) -> SymbolicTensor:
            if example.dtype not in SUPPORTED_DTYPES:
                raise FusionError(f"it computes in {example.dtype}")
            return convert_dtype(values, tensor.dtype, example.dtype)

        if isinstance(content, Invariant):
            contents = (content, example.device, example.dtype), {"copy": True}
            result = self.derive_invariant(torch.Tensor.to, "copy", False, contents, lambda: convert(content.symbolic))
        elif isinstance(content, Selection):
            result = content.with_values(convert(content.values))  # type: ignore[assignment]
        else:
            result = convert(get_symbolic(content))  # type: ignore[assignment]
        return self.wrap_content(result, example)


def _get_itself(value: Any) -> Any:
    return value


def _make_hashable(value: Any) -> Any:
    is_plain = value is None or isinstance(value, int | float | str | torch.dtype | torch.device | torch.Size)
    return value if is_plain else f"<{id(value)}>"


def _shares_storage(tensor: Any, other: torch.Tensor) -> bool:
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and tensor.numel() > 0
    return is_dense and tensor.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
