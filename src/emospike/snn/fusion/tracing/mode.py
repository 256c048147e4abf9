"""Intercept every torch function that traced code calls, and dispatch it by its kind."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from emospike.errors import FusionError
from emospike.kernels.ir.expressions import ZERO
from emospike.snn.fusion.tracing import indexing
from emospike.snn.fusion.tracing.branches import BranchExplorer, find_fact
from emospike.snn.fusion.tracing.elementwise import ELEMENTWISE
from emospike.snn.fusion.tracing.evaluation import CASTS, FACTORIES, Evaluator
from emospike.snn.fusion.tracing.invariants import (
    Invariant,
    ValueGuards,
)
from emospike.snn.fusion.tracing.memory import Memory, get_symbolic
from emospike.snn.fusion.tracing.operands import (
    parse_name,
)
from emospike.snn.fusion.tracing.random_draws import RandomTracer
from emospike.snn.fusion.tracing.random_functions import is_random_function
from emospike.snn.fusion.tracing.symbolic import call_torch

_TYPE_QUERIES = {
    "dtype", "device", "is_cuda", "is_cpu", "is_sparse", "layout", "requires_grad", "grad_fn", "is_leaf",
    "is_floating_point", "is_complex", "get_device", "element_size",
}  # fmt: skip
_SHAPE_QUERIES = {
    "shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "len",
}  # fmt: skip
_REARRANGEMENTS = {
    "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze", "t", "T", "mT",
    "transpose", "swapaxes", "permute", "movedim", "expand", "expand_as", "broadcast_to", "unfold", "narrow", "select",
    "contiguous", "detach", "data", "repeat", "tile", "repeat_interleave", "roll", "flip", "index_select",
}  # fmt: skip
_PYTHON_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "__float__": float,
    "__int__": int,
    "__index__": operator.index,
    "tolist": torch.Tensor.tolist,
}


class CompilerError(BaseException):
    """Carries an exception of the tracer's own past the handlers in the user's code. Its cause is the exception."""


class TracingMode(TorchFunctionMode):
    """`error` is the first `FusionError`, even if the user's code has caught it.

    Reading a GPU tensor makes the host wait. With `speculates`, a branch on one is explored on both sides instead.
    """

    def __init__(self, memory: Memory, value_guards: ValueGuards, speculates: Callable[[Invariant], bool]) -> None:
        super().__init__()
        self.memory = memory
        self.branches = BranchExplorer()
        self.error: FusionError | None = None
        self.has_speculated = False
        self._value_guards = value_guards
        self._speculates = speculates
        self._evaluator = Evaluator(memory, value_guards)
        self._random_tracer = RandomTracer(self._evaluator)
        self._is_elementwise_only = False

    def begin_phase(self, layer_name: str | None) -> None:
        """Start a phase of the step: the `forward` of `layer_name`, or with None any other."""
        self._random_tracer.begin_phase(layer_name)

    @contextmanager
    def require_elementwise(self) -> Iterator[None]:
        """Inside this context, only element-wise functions of varying tensors compile."""
        self._is_elementwise_only = True
        try:
            yield
        finally:
            self._is_elementwise_only = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._dispatch_call(function, tuple(args), dict(kwargs or {}))
        except FusionError as error:
            self.error = self.error or error
            raise
        except Exception as error:
            raise CompilerError from error

    def _dispatch_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        spelling = function.__name__
        if spelling == "__set__":
            return indexing.set_attribute(self._evaluator, function.__self__.__name__, *args)
        if spelling == "__bool__":
            return self._decide_branch(args[0])
        if spelling in (*_PYTHON_CONVERSIONS, "item", "numpy", "__array__"):
            return self._convert_to_python(spelling, args[0])
        name, is_in_place, is_reflected = parse_name(function)
        is_in_place |= bool(kwargs.pop("inplace", False))
        if name in _TYPE_QUERIES:
            self.memory.get_view(args[0])
            return function(*args, **kwargs)
        is_elementwise = name in ELEMENTWISE or name in CASTS or name in FACTORIES
        if self._is_elementwise_only and not is_elementwise and self._evaluator.is_varying(args):
            raise FusionError(f"it uses `{name}`, which is not element-wise arithmetic")
        if name in _SHAPE_QUERIES:
            self._evaluator.require_static_shape(args[0])
            return call_torch(function, *args, **kwargs)
        if kwargs.pop("out", None) is not None:
            raise FusionError(f"it calls `{name}` with `out`")
        if name == "getitem":
            return indexing.get_item(self._evaluator, *args)
        if name == "setitem":
            return indexing.set_item(self._evaluator, *args)
        if name in _REARRANGEMENTS and not is_in_place and not args[0].is_sparse:
            return indexing.rearrange_tensor(self._evaluator, function, args, kwargs)
        if is_random_function(name):
            return self._random_tracer.trace_call(name, is_in_place, args, kwargs)
        if name in CASTS and isinstance(args[0], torch.Tensor):
            return self._evaluator.convert_type(function, args, kwargs)
        if name in FACTORIES:  # only the operand's shape and type matter
            self._dispatch_call(torch.Tensor.size, args[:1], {})
            args = (Invariant.from_constant(args[0]), *args[1:])
        if name in ("max", "min") and len(args) == 2 and isinstance(args[1], torch.Tensor):
            name = f"{name}imum"
        return self._evaluator.call(function, name, is_in_place, is_reflected, args, kwargs)

    def _decide_branch(self, tensor: torch.Tensor) -> bool:
        content = self.memory.read(tensor)
        if isinstance(content, Invariant):
            if content.size == 1 and content.roots and self._speculates(content):
                predicate = content.expand_predicate() if content.expand_predicate else content.symbolic
                fact = find_fact(predicate.node) if predicate else None
                equality = fact and fact.get_equality()
                # A learning rate of zero is worth a kernel of its own.
                if fact and equality and (equality[1] is not ZERO or bool(content.value) != fact.predicate_value):
                    self.has_speculated = True
                    return self.branches.decide(fact)
            return self._value_guards.get_value(content, bool)
        predicate = get_symbolic(content)
        if predicate.size != 1:
            raise FusionError(f"it branches on its data, a tensor of shape {predicate.shape}")
        if predicate.node.is_constant:
            return bool(predicate.node.detail)
        return self.branches.decide(find_fact(predicate.node))

    def _convert_to_python(self, spelling: str, tensor: torch.Tensor) -> Any:
        content = self.memory.read(tensor)
        if not isinstance(content, Invariant):
            if spelling == "item" and get_symbolic(content).size == 1:  # a copy with no axes acts as a number does
                return self._evaluator.wrap_content(content.reshape(), tensor)
            raise FusionError(f"it converts a tensor that changes from step to step with `{spelling}`")
        if spelling in ("numpy", "__array__"):
            values = self._value_guards.get_value(content, torch.Tensor.tolist)
            array = np.array(values, content.value.cpu().numpy().dtype)
            array.flags.writeable = False
            return array
        return self._value_guards.get_value(content, _PYTHON_CONVERSIONS.get(spelling, torch.Tensor.item))
