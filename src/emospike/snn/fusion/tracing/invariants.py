"""Values that no step changes. Any torch function may be applied to them: it is repeated before each launch."""

import operator
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from emospike.errors import FusionError
from emospike.snn.fusion.guards import Guards
from emospike.snn.fusion.tracing.namespaces import Slot
from emospike.snn.fusion.tracing.symbolic import Source, SymbolicTensor, call_torch, to_symbolic

# Comparing the contents of a tensor up to this size is cheaper than repeating the torch functions of a guard.
MAX_COMPARED_SIZE = 16


class Invariant(Source):
    """A tensor or number that is `value` now, and that `read` returns at a later launch.

    `roots` are the slots that it is computed from. `expand` returns it as arithmetic on other invariants, which the
    kernel can do itself.
    """

    def __init__(
        self,
        value: Any,
        read: Callable[[], Any],
        roots: frozenset[Slot],
        label: str,
        expand: Callable[[], SymbolicTensor | None] | None = None,
    ) -> None:
        self.value = value
        self.read = read
        self.roots = roots
        self.label = label
        self.shape = tuple(getattr(value, "shape", ()))
        self.dtype = value.dtype if isinstance(value, torch.Tensor) else torch.float32
        self._expand = expand
        # For the result of `any`, the same test as a symbolic tensor.
        self.expand_predicate: Callable[[], SymbolicTensor | None] | None = None

    @classmethod
    def from_slot(cls, slot: Slot) -> "Invariant":
        return cls(slot.get(), slot.create_reader(), frozenset([slot]), slot.label)

    @classmethod
    def from_constant(cls, value: Any) -> "Invariant":
        return cls(value, lambda: value, frozenset(), "constant")

    @cached_property
    def symbolic(self) -> SymbolicTensor:
        if isinstance(self.value, torch.Tensor) and self.value.layout != torch.strided:
            raise FusionError(f"`{self.label}` is a sparse tensor")
        if self.dtype.is_complex or not self.size:
            raise FusionError(f"`{self.label}` is empty or complex")
        if not self.roots:
            first = self.value[(0,) * len(self.shape)]
            if (self.value == first).all():
                return to_symbolic(first.item()).expand(self.shape)
        return (self._expand and self._expand()) or self.read_all()


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each item of nested tuples, lists, dicts and slices."""
    if type(value) in (tuple, list):
        return type(value)(map_nested(function, item) for item in value)
    if type(value) is dict:
        return {key: map_nested(function, item) for key, item in value.items()}
    if type(value) is slice:
        return slice(*map_nested(function, (value.start, value.stop, value.step)))
    return function(value)


def iterate_nested(value: Any) -> Iterator[Any]:
    items: list[Any] = []
    map_nested(items.append, value)
    return iter(items)


def derive_invariant(
    function: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    expand: Callable[[], SymbolicTensor | None] | None = None,
) -> Invariant:
    """Return `function(*args, **kwargs)`, where invariants among the arguments stand for their values."""
    operands = [item for item in iterate_nested((args, kwargs)) if isinstance(item, Invariant)]
    roots = frozenset().union(*(operand.roots for operand in operands))
    value_args, value_kwargs = map_nested(lambda x: x.value if isinstance(x, Invariant) else x, (args, kwargs))
    value = call_torch(function, *value_args, **value_kwargs)
    if not roots:
        return Invariant.from_constant(value)

    def read() -> Any:
        new_args, new_kwargs = map_nested(lambda x: x.read() if isinstance(x, Invariant) else x, (args, kwargs))
        return function(*new_args, **new_kwargs)

    return Invariant(value, read, roots, next(operand.label for operand in operands if operand.roots), expand)


class ValueGuards:
    """Guards the Python values that traced code has computed from invariants."""

    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self._guarded: set[tuple[Invariant, Any]] = set()
        # Checks whose roots are all small tensors on the CPU are skipped while those keep their contents.
        self._small_checks = Guards()
        self._small_roots: dict[Slot, Callable[[], torch.Tensor]] = {}
        self._contents: list[Any] | None = None

    def get_value(self, invariant: Invariant, convert: Callable[[Any], Any]) -> Any:
        """Return `convert(invariant.value)`, and guard it."""
        value = call_torch(convert, invariant.value)
        if invariant.roots and (invariant, convert) not in self._guarded:
            self._guarded.add((invariant, convert))
            guards = self._guards
            if all(_is_small(slot.get()) for slot in invariant.roots):
                if not self._small_roots:
                    self._guards.add_check(self._hold_for_small_roots, True)
                self._small_roots |= {slot: slot.create_reader() for slot in invariant.roots}
                guards = self._small_checks
            guards.add_check(lambda: convert(invariant.read()), value)
        return value

    def get_index(self, invariant: Invariant) -> torch.Tensor:
        """Return a tensor of indices on the CPU, and guard it. On a GPU, its version stands for its contents."""
        index = invariant.value.to("cpu", copy=True)
        if invariant.value.is_cuda:
            for slot in invariant.roots:
                self._guards.add_check(partial(_describe_version, slot))
        elif invariant.roots:
            self._guards.add_check(lambda: invariant.read().equal(index), True)
        return index

    def _hold_for_small_roots(self) -> bool:
        contents = list(map(torch.Tensor.tolist, map(operator.call, self._small_roots.values())))
        if contents != self._contents:
            if not self._small_checks.hold():
                return False
            self._contents = contents
        return True


def _is_small(value: Any) -> bool:
    is_dense_tensor = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_dense_tensor and value.is_cpu and value.numel() <= MAX_COMPARED_SIZE


def _describe_version(slot: Slot) -> Any:
    value = slot.get()
    return (id(value), value.data_ptr(), value._version) if isinstance(value, torch.Tensor) else value


class SymbolicNumber:
    """A numeric option of `run`. Arithmetic keeps it a kernel argument, and any other use guards it."""

    __array_ufunc__ = None

    def __init__(self, invariant: Invariant, value_guards: ValueGuards) -> None:
        self.invariant = invariant
        self._value_guards = value_guards

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.invariant.value)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Its presence makes torch accept the number as an argument. The tracing mode handles the call."""
        return NotImplemented

    def get_value(self) -> Any:
        return self._value_guards.get_value(self.invariant, operator.pos)

    def __getattr__(self, name: str) -> Any:
        getattr(self.invariant.value, name)  # an attribute that numbers lack must not guard the value
        return getattr(self.get_value(), name)

    def __bool__(self) -> bool:
        return self._value_guards.get_value(self.invariant, bool)

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not all(isinstance(operand, int | float | np.floating | np.integer) for operand in operands):
            return NotImplemented
        args = tuple(operand.invariant if type(operand) is SymbolicNumber else operand for operand in operands)
        result = derive_invariant(function, args, {})
        if isinstance(result.value, bool | np.bool_):
            return self._value_guards.get_value(result, bool)
        return SymbolicNumber(result, self._value_guards)


def _define_number_methods() -> None:
    def define(name: str, method: Callable[..., Any]) -> None:
        setattr(SymbolicNumber, f"__{name}__", method)

    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
        function = getattr(operator, name)
        define(name, lambda x, other, function=function: x.apply(function, x, other))
        define(f"r{name}", lambda x, other, function=function: x.apply(function, other, x))
    for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs"):
        function = getattr(operator, name)
        define(name, lambda x, *others, function=function: x.apply(function, x, *others))
    for name in ("float", "int", "index", "hash", "round", "floor", "ceil", "trunc", "format", "repr", "str"):
        define(name, lambda x, *args, name=name: getattr(x.get_value(), f"__{name}__")(*args))


_define_number_methods()
