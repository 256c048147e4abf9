"""The step-level IR: a plan as flat lists of operations, in the order of BindsNET's step loop.

Every back end generates its code from these lists. An operation declares the arrays that it accesses, from which a
parallel schedule derives its barriers and launch boundaries.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from emospike.kernels.ir.expressions import Node, collect_details
from emospike.kernels.ir.plan import Array, Layer, Plan, Stage, Synapses


class Accesses(NamedTuple):
    """The arrays that an operation accesses.

    `reads` and `writes` are at the neuron or synapse that is being computed. `gathers` are read at other neurons.
    """

    reads: frozenset[Array] = frozenset()
    gathers: frozenset[Array] = frozenset()
    writes: frozenset[Array] = frozenset()


def create_accesses(
    reads: Iterable[Array | None] = (), gathers: Iterable[Array | None] = (), writes: Iterable[Array | None] = ()
) -> Accesses:
    """Return `Accesses` of the arrays that are not None."""
    return Accesses(*(frozenset(filter(None, arrays)) for arrays in (reads, gathers, writes)))


class Operation:
    """One part of a step."""

    def get_accesses(self) -> Accesses:
        """Return the arrays that it reads, gathers and writes."""
        raise NotImplementedError


@dataclass(eq=False)
class GenerateInputSpikes(Operation):
    """Draw and list the input spikes of `synapses` from rates, for all steps of a presentation."""

    synapses: Synapses

    def get_accesses(self) -> Accesses:
        return Accesses()


@dataclass(eq=False)
class PropagateSpikes(Operation):
    """Add the weights of the source's sent spikes to the target's current, or with `overwrite` replace it."""

    synapses: Synapses
    overwrite: bool

    def get_accesses(self) -> Accesses:
        synapses, source = self.synapses, self.synapses.source
        if synapses.sparse:
            reads = [synapses.weights, synapses.ring, None if self.overwrite else synapses.destination]
            return create_accesses(reads, writes=[synapses.destination])
        gathers = [source.sent, synapses.amounts or source.amounts] if source else []
        if synapses.pooling:
            gathers.append(synapses.pooling[0])
        reads = [synapses.weights, None if self.overwrite else synapses.destination]
        return create_accesses(reads, gathers, [synapses.destination])


@dataclass(eq=False)
class UpdateNeurons(Operation):
    """Evaluate `stage` for every neuron of `layer`.

    `spike_arrays` maps a layer's name to the array that its `spiked` and `spikes_in_row` leaves read. With
    `only_after_spike`, the stage changes nothing in a step without spikes, so a back end may skip it there.
    """

    layer: Layer
    stage: Stage
    spike_arrays: dict[str, Array]
    only_after_spike: bool = False

    def get_accesses(self) -> Accesses:
        nodes = self.stage.get_nodes()
        reads = collect_details(nodes, "array") | {self.spike_arrays[name] for name in collect_details(nodes, "spiked")}
        gathers = [self.spike_arrays[name] for name in collect_details(nodes, "spikes_in_row")]
        gathers += collect_details(nodes, "total")
        return create_accesses(reads, gathers, [*self.stage.writes, self.layer.fired if self.stage.spikes else None])


@dataclass(eq=False)
class SelectWinner(Operation):
    """Keep one of each sample's spikes in `layer`, chosen at random."""

    layer: Layer

    def get_accesses(self) -> Accesses:
        return create_accesses(gathers=[self.layer.fired], writes=[self.layer.fired])


@dataclass(eq=False)
class SendSpikes(Operation):
    """Make the spikes that `layer` has just fired visible to the other layers."""

    layer: Layer

    def get_accesses(self) -> Accesses:
        return create_accesses(reads=[self.layer.fired], writes=[self.layer.sent])


@dataclass(eq=False)
class EnqueueSpikes(Operation):
    """Store the source's sent spikes in the ring of sparse `synapses`. Without delay, they arrive `lead` steps on."""

    synapses: Synapses
    lead: int

    def get_accesses(self) -> Accesses:
        source = self.synapses.source
        assert source
        return create_accesses(reads=[source.amounts or source.sent], writes=[self.synapses.ring])


@dataclass(eq=False)
class CountSpikes(Operation):
    """Add the spikes of `layer` to the presentation's total, which decides whether the sample is repeated."""

    layer: Layer

    def get_accesses(self) -> Accesses:
        return create_accesses(reads=[self.layer.fired])


@dataclass(eq=False)
class UpdateWeights(Operation):
    """Apply one step of the learning rule of `synapses`."""

    synapses: Synapses

    def get_accesses(self) -> Accesses:
        synapses, rule = self.synapses, self.synapses.rule
        assert rule
        nodes: list[Node | None] = [*rule.get_terms(), rule.settled, rule.gain, *rule.memory.values()]
        writes = [synapses.weights, *rule.memory, None if rule.timing == "now" else rule.change]
        gathers = [*collect_details(nodes, "pre", "post")]
        if rule.on_pre and synapses.source:
            gathers += [synapses.source.sent, synapses.source.amounts]
        if rule.on_post:
            gathers += [synapses.target.fired, synapses.target.amounts]
        return create_accesses([*collect_details(nodes, "array"), *writes], gathers, writes)


@dataclass(eq=False)
class NormalizeWeights(Operation):
    """Scale each neuron's incoming weights to the sum that `synapses.rescaling` gives."""

    synapses: Synapses

    def get_accesses(self) -> Accesses:
        return create_accesses(reads=[self.synapses.weights], writes=[self.synapses.weights])


@dataclass(eq=False)
class Record(Operation):
    """Copy `array` into this step's row of `recording`. `size` is its element count, per sample if it has samples."""

    array: Array
    size: int
    recording: Array

    def get_accesses(self) -> Accesses:
        return create_accesses(reads=[self.array])


class Phases(NamedTuple):
    """The operations before the first step, in each step, and after the last step."""

    start: list[Operation]
    step: list[Operation]
    end: list[Operation]


def lower_plan(plan: Plan) -> Phases:
    """Return the operations of one run of `plan`, or of one presentation of a sample."""
    start: list[Operation] = [GenerateInputSpikes(synapses) for synapses in plan.synapses if not synapses.source]
    for layer in plan.layers:
        start += [*_lower_stage(plan, layer, layer.start), SendSpikes(layer)]
        start += [operation for operation in _lower_enqueueing(plan, layer) if operation.lead]
    end: list[Operation] = [NormalizeWeights(synapses) for synapses in plan.synapses if synapses.rescaling]
    for layer in plan.layers:
        end += _lower_stage(plan, layer, layer.end)
    return Phases(start, _lower_step(plan), end)


def _lower_step(plan: Plan) -> list[Operation]:
    operations: list[Operation] = []
    # In `one_step` mode, each layer receives the spikes that earlier layers fired in the same step.
    for layers in [[layer] for layer in plan.layers] if plan.one_step else [plan.layers]:
        for layer in layers:
            operations += _lower_propagation(plan, layer)
        for layer in layers:
            operations += _lower_layer_step(plan, layer)
        for layer in layers:
            operations += [SendSpikes(layer), *_lower_enqueueing(plan, layer)]
    if plan.task == "learn":
        operations += [CountSpikes(layer) for layer in plan.layers if layer.counted]
    for synapses in plan.synapses:
        if synapses.rule and synapses.rule.tracing and synapses.source:
            operations += _lower_stage(plan, synapses.source, synapses.rule.tracing[0])
            operations += _lower_stage(plan, synapses.target, synapses.rule.tracing[1])
        if synapses.rule:
            operations.append(UpdateWeights(synapses))
    return [*operations, *(Record(*recorded) for recorded in plan.recorded)]


def receives_current_step(plan: Plan, synapses: Synapses) -> bool:
    """Return whether the target receives the spikes of the step that it is in, and not those of the previous one."""
    return plan.one_step and synapses.source in plan.layers[: plan.layers.index(synapses.target)]


def _lower_enqueueing(plan: Plan, source: Layer) -> list[EnqueueSpikes]:
    outgoing = [synapses for synapses in plan.synapses if synapses.sparse and synapses.source is source]
    return [EnqueueSpikes(synapses, lead=0 if receives_current_step(plan, synapses) else 1) for synapses in outgoing]


def _lower_propagation(plan: Plan, target: Layer) -> list[Operation]:
    operations: list[Operation] = []
    written: set[Array] = set()
    for synapses in plan.synapses:
        if synapses.target is not target:
            continue
        if synapses.source and synapses.before:
            operations += _lower_stage(plan, synapses.source, synapses.before)
        if synapses.source and synapses.pooling:
            operations += _lower_stage(plan, synapses.source, synapses.pooling[1])
        operations.append(PropagateSpikes(synapses, overwrite=synapses.destination not in written))
        written.add(synapses.destination)
    return operations


def _lower_layer_step(plan: Plan, layer: Layer) -> list[Operation]:
    operations = _lower_stage(plan, layer, layer.step)
    own_spikes = {layer.name: layer.fired}
    if layer.on_spike.writes:
        operations.append(UpdateNeurons(layer, layer.on_spike, own_spikes, only_after_spike=True))
    if layer.after_one_spike:
        operations += [SelectWinner(layer), UpdateNeurons(layer, layer.after_one_spike, own_spikes)]
    return operations


def _lower_stage(plan: Plan, layer: Layer, stage: Stage) -> list[Operation]:
    if not any(stage.get_nodes()):
        return []
    return [UpdateNeurons(layer, stage, {other.name: other.sent for other in plan.layers})]
