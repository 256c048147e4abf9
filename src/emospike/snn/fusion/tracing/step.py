"""Trace one step of a network, in the order of BindsNET's step loop."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from bindsnet.network.nodes import CSRMNodes

from emospike.errors import FusionError
from emospike.snn.fusion.calls import Call
from emospike.snn.fusion.guards import Guards
from emospike.snn.fusion.tracing import substitutions
from emospike.snn.fusion.tracing.aliasing import guard_tensors
from emospike.snn.fusion.tracing.invariants import Invariant, SymbolicNumber, ValueGuards, map_nested
from emospike.snn.fusion.tracing.memory import Memory, State, Version, Writes, get_symbolic
from emospike.snn.fusion.tracing.mode import CompilerError, TracingMode
from emospike.snn.fusion.tracing.namespaces import (
    MISSING,
    Namespace,
    Slot,
    Snapshot,
    find_changed_slots,
    is_number,
    restore_snapshot,
    take_snapshot,
)
from emospike.snn.fusion.tracing.reachability import ReachableState
from emospike.snn.fusion.tracing.symbolic import StepInput, SymbolicTensor


class UserCodeError(FusionError):
    """Traced code raised an exception of its own. The step loop will raise it again if it is real."""


class InitializationError(FusionError):
    """The step changes Python state, or a tensor's shape or type. Later steps compile if only the first does that."""


@dataclass(eq=False)
class Phase:
    """One call of a part's method. `key` is the part's in the network, and `versions` are the values it writes."""

    kind: Literal["compute", "forward", "update", "reset"]
    key: Any
    description: str
    versions: list[Version] = field(default_factory=list)
    # For `compute`: the target's input, with this connection's added.
    result: SymbolicTensor | None = None


@dataclass
class StepTrace:
    phases: list[Phase]
    states: list[State]


def describe_layer(network: Any, name: str) -> str:
    return f"layer {name} ({type(network.layers[name]).__name__})"


def describe_connection(network: Any, key: tuple[str, str]) -> str:
    return f"connection {key[0]} → {key[1]} ({type(network.connections[key]).__name__})"


@contextmanager
def attribute_errors(description: str) -> Iterator[None]:
    """Put the description of a part before the message of a `FusionError` that names no part yet."""
    try:
        yield
    except FusionError as error:
        if not getattr(error, "is_attributed", False):
            error.args = (f"{description}: {error}",)
            error.is_attributed = True  # type: ignore[attr-defined]
        raise


def trace_step(
    network: Any, call: Call, reachable: ReachableState, options: Namespace, writes: Writes, guards: Guards
) -> StepTrace:
    """Trace a step and, for presentations from rest, a reset. The network is left as it was.

    A tensor is assumed to be invariant until a pass writes it, so passes are repeated until `writes` stops growing.
    """
    initial = take_snapshot(reachable.namespaces)
    may_speculate = True
    while True:
        write_count = len(writes)
        tracer = _StepTracer(network, call, reachable, options, writes, may_speculate)
        failure = None
        try:
            tracer.trace()
        except FusionError as error:
            failure = error
        finally:
            restore_snapshot(initial)
        if len(writes) > write_count:
            continue
        if failure and tracer.mode.has_speculated:
            may_speculate = False
            continue
        overlap = guard_tensors(guards, tracer.memory)
        guards.add_check(tracer.value_checks.hold, True)
        if overlap or failure:
            raise failure or FusionError(overlap)
        return StepTrace(tracer.phases, tracer.memory.states)


class _StepTracer:
    """One pass."""

    def __init__(
        self, network: Any, call: Call, reachable: ReachableState, options: Namespace, writes: Writes, speculates: bool
    ) -> None:
        self.network = network
        self.call = call
        self.phases: list[Phase] = []
        self.memory = Memory(reachable.tensor_slots, writes)
        self.value_checks = Guards()
        self._value_guards = ValueGuards(self.value_checks)
        is_interpreted = network.backend == "interpreter"
        self.mode = TracingMode(
            self.memory, self._value_guards, lambda x: speculates and (is_interpreted or x.value.is_cuda)
        )
        self._namespaces = reachable.namespaces
        self._options = {key: self._get_option(Slot(options, key)) for key in options.mapping}
        self._inputs: dict[str, torch.Tensor] = {}
        self._committed: dict[State, SymbolicTensor] = {}
        self._entry: Snapshot = {}

    def trace(self) -> None:
        network = self.network
        self.memory.create_states()
        self._entry = take_snapshot(self._namespaces)
        self._committed = {state: state.versions[0].read_all() for state in self.memory.states}
        one_step = self.call.task.one_step
        if not one_step:
            self._trace_computes(list(network.connections))
        for name in network.layers:
            if one_step:
                self._trace_computes([key for key in network.connections if key[1] == name])
            self._trace_forward(name)
        for key in network.connections:
            self._trace_update(key)
        self._check_step_end()
        if self.call.task.kind != "run":
            self._trace_reset()
            self._check_step_end()

    def _get_option(self, slot: Slot) -> Any:
        value = slot.get()
        return SymbolicNumber(Invariant.from_slot(slot), self._value_guards) if is_number(value) else value

    def _get_feed(self, kind: str, name: str) -> Any:
        """Return this step's input, clamp or injected voltage for the layer `name`, or None."""
        feeds = self.call.feeds
        if (kind, name) not in feeds:
            return self._options.get((kind, name))
        tensor = feeds[kind, name]
        if tensor.device != self.network.layers[name].s.device:
            raise FusionError(f"the {kind} of layer {name}: it is on {tensor.device}, and the layer is not")
        source = StepInput(
            tuple(tensor.shape[1:]),
            tensor.dtype,
            "given" if kind == "input" else kind,
            lambda: feeds[kind, name],
        )
        return self.memory.create_tensor(source.read_all(), source.shape, tensor.dtype, tensor.device)

    def _trace_computes(self, keys: list[tuple[str, str]]) -> None:
        for key in keys:
            connection = self.network.connections[key]
            phase = Phase("compute", key, describe_connection(self.network, key))
            if isinstance(connection.target, CSRMNodes) or key[1] not in self.network.layers:
                raise FusionError(f"{phase.description}: its target reads a window of steps, or is not in the network")
            overrides = {connection: substitutions.get_connection_overrides(connection, self.mode)}
            self._inputs[key[1]] = self._run_phase(phase, partial(self._compute, connection, key[1]), overrides)
            phase.result = get_symbolic(self.memory.read(self._inputs[key[1]]))

    def _compute(self, connection: Any, target_name: str) -> torch.Tensor:
        target = connection.target
        total = self._inputs.get(target_name)
        if total is None:
            total = torch.zeros(self.network.batch_size, *target.shape, device=target.s.device)
        total += connection.compute(connection.source.s)
        return total

    def _trace_forward(self, name: str) -> None:
        layer = self.network.layers[name]
        given, injection, clamp, unclamp = (
            self._get_feed(kind, name) for kind in ("input", "injects_v", "clamp", "unclamp")
        )

        def forward() -> None:
            x = self._inputs.get(name)
            if x is None:
                x = torch.zeros(layer.s.shape, device=layer.s.device) if given is None else given
            elif given is not None and not self.call.task.one_step:  # in one step, connections replace the input
                x += given
            if injection is not None:
                layer.v += injection
            layer.forward(x=x)

        clamps = {key: mask for key, mask in (("_clamp", clamp), ("_unclamp", unclamp)) if mask is not None}
        self._run_phase(Phase("forward", name, describe_layer(self.network, name)), forward, {layer: clamps})

    def _trace_update(self, key: tuple[str, str]) -> None:
        connection = self.network.connections[key]
        options = {name: value for name, value in self._options.items() if isinstance(name, str)}
        options |= {name: self._options[name, key] for name in ("a_plus", "a_minus") if (name, key) in self._options}
        mask = self._options.get(("mask", key))
        overrides = {connection: substitutions.get_connection_overrides(connection, self.mode)}
        description = describe_connection(self.network, key)
        if (rule := getattr(connection, "update_rule", None)) is not None:
            overrides[rule] = substitutions.get_rule_overrides(rule, self.mode)
            description += f" with the rule {type(rule).__name__}"

        def update() -> None:
            connection.update(mask=mask, learning=self.network.learning, **options)

        self._run_phase(Phase("update", key, description), update, overrides)

    def _trace_reset(self) -> None:
        connections = self.network.connections.values()

        def reset() -> None:
            for part in (*self.network.layers.values(), *connections):
                part.reset_state_variables()

        overrides = {
            connection: substitutions.get_connection_overrides(connection, self.mode) for connection in connections
        }
        self._run_phase(Phase("reset", None, "the network's reset"), reset, overrides)

    def _run_phase(self, phase: Phase, action: Callable[[], Any], overrides: dict[Any, dict[str, Any]]) -> Any:
        """Run `action` along each of its paths, and record the versions that it writes. Returns its result."""
        snapshot = take_snapshot(self._namespaces)
        contents = [(buffer, buffer.content) for buffer in self.memory.buffers]
        results = []

        def run_path() -> Any:
            restore_snapshot(snapshot)
            for buffer, content in contents:
                buffer.content = content
            self.mode.begin_phase(phase.key if phase.kind == "forward" else None)
            with ExitStack() as stack:
                for instance, values in overrides.items():
                    if values:
                        stack.enter_context(substitutions.override_attributes(instance, values))
                results.append(self._call_user_code(action))
            changes = find_changed_slots(snapshot)
            self._note_rebindings(changes)
            states = {slot: slot.get() for state in self.memory.states for slot in state.slots if slot not in changes}
            return map_nested(self._describe_value, (results[-1], changes | states))

        with attribute_errors(phase.description):
            self.mode.branches.explore(run_path)
            self._commit(phase)
        self.phases.append(phase)
        return results[-1]

    def _call_user_code(self, action: Callable[[], Any]) -> Any:
        try:
            with self.mode:
                result = action()
        except CompilerError as error:
            raise error.__cause__ from None  # type: ignore[misc]
        except FusionError:
            raise
        except Exception as error:
            raise self.mode.error or UserCodeError(f"it raises {type(error).__name__}: {error}") from None
        if self.mode.error:
            raise self.mode.error
        return result

    def _describe_value(self, value: Any) -> Any:
        """Return what two paths must agree on."""
        if isinstance(value, torch.Tensor):
            return get_symbolic(self.memory.read(value)), value.dtype
        return value if isinstance(value, int | float | str | bytes) else id(value)

    def _note_rebindings(self, changes: dict[Slot, Any]) -> None:
        for slot, value in changes.items():
            before = self._entry[slot.namespace].get(slot.key)
            if isinstance(value, torch.Tensor) and isinstance(before, torch.Tensor):
                self.memory.writes.rebound.add(slot)

    def _commit(self, phase: Phase) -> None:
        """Make a version of each state that `phase` has changed, so that later phases read that."""
        changed = {}
        for state in self.memory.states:
            tensors = [slot.namespace.read().get(slot.key, MISSING) for slot in state.slots]
            if any(_get_form(tensor) != (state.shape, state.dtype, state.device) for tensor in tensors):
                raise InitializationError(f"it changes the shape or type of `{state.label}`")
            values = {get_symbolic(self.memory.read(tensor)) for tensor in tensors}
            if len(values) > 1:
                raise InitializationError(f"it modifies `{state.label}` in place while another attribute shares it")
            if (value := values.pop()) != self._committed[state]:
                changed[state] = tensors[0], state.add_version(value, phase)
        for tensor, version in changed.values():
            phase.versions.append(version)
            view = self.memory.get_view(tensor)
            if view.buffer.slots and isinstance(view.buffer.content, Invariant):
                continue  # the state now holds a constant tensor of the network, which stays one
            if math.prod(view.buffer.shape) == version.size:
                self.memory.replace_content(view, version.read_all())
        for state in self.memory.states:
            self._committed[state] = get_symbolic(self.memory.read(state.slots[0].get()))

    def _check_step_end(self) -> None:
        """The next step must start from the same Python state, with the same tensors sharing memory."""
        state_slots = {slot for state in self.memory.states for slot in state.slots}
        for slot in (slot for slot in find_changed_slots(self._entry) if slot not in state_slots):
            raise InitializationError(f"{slot.namespace.owner}: it changes `{slot.variable}`, which is Python state")
        buffers = {state: self.memory.get_view(state.slots[0].get()).buffer for state in self.memory.states}
        holder_counts = Counter(buffers.values())
        for state, buffer in buffers.items():
            is_shared = holder_counts[buffer] > 1 or not state_slots.issuperset(buffer.slots)
            is_split = any(self.memory.get_view(slot.get()).buffer is not buffer for slot in state.slots)
            if state.is_modified and (is_shared or is_split):
                message = f"it modifies `{state.label}` in place while another attribute shares it"
                raise InitializationError(f"{state.slots[0].namespace.owner}: {message}")


def _get_form(tensor: Any) -> Any:
    return (tuple(tensor.shape), tensor.dtype, tensor.device) if isinstance(tensor, torch.Tensor) else None
