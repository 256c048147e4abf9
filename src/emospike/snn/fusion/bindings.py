"""Where a kernel's arrays and numbers come from at each launch, and where its results go."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from emospike.kernels.ir.expressions import Node, create_leaf
from emospike.kernels.ir.plan import Array, Scope
from emospike.snn.fusion.guards import Guards
from emospike.snn.fusion.renewal import Renewal
from emospike.snn.fusion.tracing.memory import State
from emospike.snn.wiring import View

# The generated code's own names that begin with a capital, as every name from the network does.
_RESERVED = ("ZERO", "ONE", "SPIKE", "LANES")
Arguments = dict[str, Any]


class StateBinding(NamedTuple):
    """`arrange` shows the tensor that `read` returns in the order of `array`, which may repeat a single number."""

    array: Array
    read: Callable[[], torch.Tensor]
    arrange: View | None


class KernelBindings:
    """`tensors` and `scalars` read a kernel's read-only arguments. `finalizers` get its arguments after a launch."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.guards = Guards()
        self.tensors: dict[str, Callable[[], torch.Tensor]] = {}
        self.scalars: dict[str, Callable[[], Any]] = {}
        self.states: dict[State, StateBinding] = {}
        self.finalizers: list[Callable[[Arguments], Any]] = []
        self._names: set[str] = set()
        self._renewals: list[Renewal] = []
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def create_name(self, *words: str) -> str:
        """Return a new identifier for the kernel's source, into which a user's text must not go."""
        name = re.sub(r"[^A-Za-z0-9_]", "", "_".join(words).replace(".", "_"))
        name = name if re.match(r"[A-Z]", name) and not name.startswith(_RESERVED) else f"L{name}"
        while name in self._names:
            name += "0"
        self._names.add(name)
        return name

    def add_scalar(self, label: str, read: Callable[[], Any]) -> Node:
        name = self.create_name(label)
        self.scalars[name] = read
        return create_leaf("scalar", name)

    def add_array(self, label: str, scope: Scope, read: Callable[[], torch.Tensor], kind: Any = "floats") -> Array:
        """`read` returns a contiguous tensor of that kind on the kernel's device."""
        array = Array(self.create_name(label), scope, kind)
        self.tensors[array.name] = read
        return array

    def add_constant(self, label: str, tensor: torch.Tensor, scope: Scope = Scope.TABLE) -> Array:
        stored = tensor.to(self.device).contiguous()
        return self.add_array(label, scope, lambda: stored, "ints" if tensor.dtype == torch.int32 else "floats")

    def add_state(self, state: State, array: Array, arrange: View | None = None) -> None:
        slot = state.slots[0]
        self.states[state] = StateBinding(array, slot.create_reader(), arrange)
        if state.is_rebound:
            self._renewals.append(Renewal(state.slots))

    def get_reader(self, array: Array) -> Callable[[], torch.Tensor]:
        """Return the function that gives the present contents of `array`."""
        if array.name in self.tensors:
            return self.tensors[array.name]
        _, read, arrange = next(binding for binding in self.states.values() if binding.array == array)
        return (lambda: arrange(read())) if arrange else read

    def create_arguments(self) -> Arguments:
        """A state is its own argument if its memory is in the kernel's order. `finish` writes other states back."""
        for renewal in self._renewals:
            renewal.renew()
        arguments = {name: read() for name, read in self.tensors.items()}
        self._copies = []
        for array, read, arrange in self.states.values():
            stored = arrange(read()) if arrange else read()
            arguments[array.name] = argument = stored.contiguous()
            if argument is not stored:
                self._copies.append((stored, argument))
        return arguments

    def finish(self, arguments: Arguments) -> None:
        for stored, argument in self._copies:
            if any(stored.stride()):
                stored.copy_(argument)
            else:
                stored[0] = argument[0]
        self._copies = []
        for finalize in self.finalizers:
            finalize(arguments)
