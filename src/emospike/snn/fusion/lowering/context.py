"""What all parts of the lowering share: the layers, the array of each state, and the order of reads and writes."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

from emospike.errors import FusionError
from emospike.kernels.ir.expressions import Node
from emospike.kernels.ir.plan import Array, Layer, Scope
from emospike.snn.conductance import ConductanceNodes, LateralInhibition, OneToOneConnection
from emospike.snn.fusion.bindings import KernelBindings
from emospike.snn.fusion.calls import Call
from emospike.snn.fusion.tracing.memory import State, Version
from emospike.snn.fusion.tracing.step import Phase, StepTrace, describe_layer
from emospike.snn.fusion.tracing.symbolic import (
    Pooling,
    Reduction,
    Source,
    SparseProduct,
    iterate_sources,
    list_operands,
)

# When a kernel runs something within a step. Tuples compare in the order of `kernels.ir.operations`.
Time = tuple[float, ...]
RESET_TIME: Time = (math.inf, math.inf)


class NeuronState(NamedTuple):
    """A state that has a number for each neuron of the layer `layer_name`, for each bank, or for the whole layer."""

    layer_name: str
    array: Array


class DrawnTrace(NamedTuple):
    """The trace of drawn inputs: its leaf, and its decay a step, a spike's height and whether spikes add up."""

    leaf: Node
    parameters: tuple[Node, Node, bool]


class Context:
    def __init__(self, network: Any, call: Call, trace: StepTrace, bindings: KernelBindings) -> None:
        self.network = network
        self.call = call
        self.task = task = call.task
        self.trace = trace
        self.bindings = bindings
        self.batch_size = network.batch_size
        self.is_from_rest = task.kind != "run"
        self.layers = {name: _create_layer(network, name, bindings) for name in network.layers}
        # With rates in place of spikes, the input layer needs no simulating.
        self.drawn_layer = task.feeds[0][1] if self.is_from_rest else None
        self.drawn_trace: DrawnTrace | None = None
        self.spike_states = {name: self._find_spike_state(name) for name in network.layers}
        self.neuron_states: dict[State, NeuronState] = {}
        self.scalars: dict[Any, Node] = {}
        self.reads: list[tuple[Time, Version, str]] = []
        self._writes: dict[State, list[tuple[Time, Version]]] = defaultdict(list)
        for state in trace.states:
            if (name := self._find_layer(state)) is not None:
                self.neuron_states[state] = NeuronState(name, self._create_array(state, name))

    def get_propagation_time(self, target_name: str, connection_key: Any) -> Time:
        index = list(self.layers).index(target_name)
        keys = [*self.network.connections, None]
        return index if self.task.one_step else 0, 0, index, keys.index(connection_key)

    def get_step_time(self, name: str) -> Time:
        index = list(self.layers).index(name)
        return index if self.task.one_step else 0, 1, index

    def get_update_time(self, connection_key: Any, position: int) -> Time:
        return math.inf, list(self.network.connections).index(connection_key), position

    def get_sent_version(self, name: str, receiver_name: str) -> Version:
        """Return the spikes of the layer `name` that the layer `receiver_name` sees in its step."""
        names = list(self.layers)
        has_stepped = self.task.one_step and names.index(name) < names.index(receiver_name)
        versions = self.spike_states[name].versions
        return [x for x in versions if not x.phase or (has_stepped and x.phase.kind == "forward")][-1]

    def get_spike_array(self, name: str) -> Array:
        return self.neuron_states[self.spike_states[name]].array

    def create_private_array(self, *words: str) -> Array:
        return Array(self.bindings.create_name(*words), Scope.PRIVATE)

    def add_write(self, time: Time, version: Version) -> None:
        self._writes[version.state].append((time, version))

    def check_reads(self) -> None:
        """Each read must find, at its time in the kernel, the value that it found on the step loop."""
        for time, version, description in self.reads:
            earlier = [write for write in self._writes[version.state] if write[0] < time]
            stored = max(earlier, key=lambda write: write[0])[1] if earlier else version.state.versions[0]
            if stored is not version:
                raise FusionError(f"{description}: it reads a value of `{version.label}` that a kernel doesn't keep")

    def _find_spike_state(self, name: str) -> State:
        layer = self.network.layers[name]
        for state in self.trace.states:
            is_spikes = any(slot.namespace.part is layer and slot.key == "s" for slot in state.slots)
            if is_spikes and state.size == self.batch_size * layer.n:
                return state
        expected_shape = self.batch_size, *layer.shape
        raise FusionError(f"{describe_layer(self.network, name)}: its `s` doesn't have the shape {expected_shape}")

    def _fits(self, state: State, name: str | None) -> bool:
        if name is None:
            return False
        layer = self.layers[name]
        return state.size in (self.batch_size * layer.size, layer.size // layer.bank_rows, 1)

    def get_layer_name(self, layer: Any) -> str | None:
        return next((name for name, each in self.network.layers.items() if each is layer), None)

    def _find_layer(self, state: State) -> str | None:
        """Return the layer over whose neurons `state` is updated, or None if it belongs to synapses."""
        for slot in state.slots:
            if (name := self.get_layer_name(slot.namespace.part)) is not None:
                return name
        if len(state.versions) == 1:
            return None
        version = state.versions[1]
        phase = version.phase
        if phase.kind == "forward":
            return phase.key
        part = state.slots[0].namespace.part if phase.kind == "reset" else self.network.connections[phase.key]
        source, target = (self.get_layer_name(getattr(part, side, None)) for side in ("source", "target"))
        candidates = [name for name in (target, source) if self._fits(state, name)]
        if not candidates:
            return None
        if phase.kind == "compute":
            return source if source in candidates and feeds_projection(version) else candidates[0]
        # Sizes can coincide. A wrong choice fails the comparison of indices, so it only costs a fallback.
        read_layers = self._list_read_layers(version)
        weights = getattr(part, "w", None)
        is_weights = any(slot.get() is weights or slot.key == "value" for slot in state.slots)
        shapes = [tuple(getattr(weights, "shape", ())), (part.source.n, part.target.n)]
        has_synapse_shape = any(shape and state.shape[-len(shape) :] == shape for shape in shapes)
        if is_weights or (has_synapse_shape and (len(read_layers) != 1 or source == target)):
            return None
        return next((name for name in candidates if name in read_layers), candidates[0])

    def _list_read_layers(self, version: Version) -> set[str | None]:
        """Return the names of the layers whose own state `version` is computed from."""
        assert version.definition
        states = [x.state for x in iterate_sources([version.definition.node]) if isinstance(x, Version)]
        return {self.get_layer_name(slot.namespace.part) for state in states for slot in state.slots} - {None}

    def _create_array(self, state: State, name: str) -> Array:
        layer = self.layers[name]
        is_spikes = state is self.spike_states[name]
        bank_size = layer.size // layer.bank_rows
        is_per_sample = state.size == self.batch_size * layer.size
        if self.is_from_rest:
            is_per_sample &= is_spikes or self._is_transient(state)
        elif self.batch_size == 1 and state.size == bank_size and not is_spikes:
            is_per_sample = len(state.shape) > len(self.network.layers[name].shape)
        description = describe_layer(self.network, name)
        if state.device != self.bindings.device:
            raise FusionError(f"{description}: `{state.label}` is on {state.device}, not {self.bindings.device}")
        if not is_per_sample and state.size not in (bank_size, 1):
            problem = "isn't reset" if self._fits(state, name) else f"has the shape {state.shape}"
            raise FusionError(f"{description}: `{state.label}` changes, and {problem}")
        scope = (Scope.PRIVATE if self.is_from_rest else Scope.SAMPLE) if is_per_sample else Scope.BANK
        words = layer.name, state.slots[0].label.removeprefix(f"{name}.")
        array = Array(self.bindings.create_name(*words), scope, "floats" if state.dtype.is_floating_point else "bytes")
        if scope is Scope.BANK and state.size < bank_size:
            self.bindings.add_state(state, array, lambda number: number.view(1).expand(bank_size))
        elif scope is not Scope.PRIVATE:
            self.bindings.add_state(state, array)
        return array

    def _is_transient(self, state: State) -> bool:
        """Return whether nothing of `state` passes from one presentation to the next, so that it can be private."""
        reset = self.trace.phases[-1]
        if any(isinstance(x, Version) and x.state is state for x in list_phase_sources(reset)):
            return False
        if state.versions[-1].phase is reset:
            return True
        return all(state.versions[0] not in list_phase_sources(phase) for phase in self.trace.phases)


def list_phase_sources(phase: Phase) -> set[Source]:
    tensors = [phase.result, *(version.definition for version in phase.versions)]
    return set(iterate_sources(tensor.node for tensor in tensors if tensor))


def feeds_projection(version: Version) -> bool:
    """Return whether a value that `compute` writes belongs before the projection."""
    assert version.definition
    sources = set(iterate_sources([version.definition.node]))
    if any(isinstance(source, Reduction | Pooling | SparseProduct) for source in sources):
        return False
    operands = [node for source in list_phase_sources(version.phase) for node in list_operands(source)]
    projected = {source.state for source in iterate_sources(operands) if isinstance(source, Version)}
    return version.state in projected or any(isinstance(x, Version) and x.state in projected for x in sources)


def _create_layer(network: Any, name: str, bindings: KernelBindings) -> Layer:
    """Rows are the groups within which neurons inhibit each other."""
    nodes = network.layers[name]
    identifier = bindings.create_name(name)
    if isinstance(nodes, ConductanceNodes):
        return Layer(identifier, nodes.shape[0], nodes.shape[1], nodes.geometry.bank_positions)
    for connection in network.connections.values():
        is_by_row = isinstance(connection, OneToOneConnection | LateralInhibition)
        if is_by_row and nodes in (connection.source, connection.target):
            return Layer(identifier, math.prod(nodes.shape[:-1]), nodes.shape[-1])
    return Layer(identifier, 1, nodes.n)
