"""Lower the IR's operations to GPU tasks, and decide how each connection finds its source's spikes."""

from dataclasses import replace

from emospike.kernels.gpu.layout import Layout, has_event_driven_updates
from emospike.kernels.gpu.operations import AssignNeurons, StoreSpikeTotal, Task, UpdateSharedState, create_task
from emospike.kernels.ir import operations as ir
from emospike.kernels.ir.expressions import (
    ZERO,
    Node,
    apply,
    as_mask,
    as_number,
    collect_details,
    create_leaf,
    substitute,
    walk,
)
from emospike.kernels.ir.plan import TRACE, Array, Layer, Plan, Scope, Synapses

_REGISTER_SCOPES = (Scope.PRIVATE, Scope.SAMPLE, Scope.NEURON, Scope.BANK)


class LoweredPlan:
    """The tasks of a plan's `start`, `step` and `end`.

    `owners` has the layer of each per-neuron array. `shared_arrays` change, and are shared by samples or rows, so they
    stay in memory. `input_layers` simulate drawn inputs for the rules that need their traces, by synapses' name.
    """

    def __init__(self, plan: Plan, layout: Layout) -> None:
        self.layout = layout
        self.owners: dict[Array, Layer] = dict(plan.summed_layers)
        self.shared_arrays: set[Array] = set()
        self.input_layers: dict[str, Layer] = {}
        self._input_traces: dict[str, dict[Array, Node]] = {}
        self._spike_counts: list[Array] = []
        self._summand_count = 0
        self.plan = replace(plan, synapses=[self._resolve_traces(synapses) for synapses in plan.synapses])
        self.start, self.step, self.end = (
            [task for operation in phase for task in self._lower_operation(operation)]
            for phase in ir.lower_plan(self.plan)
        )
        self._add_spike_total()
        self._remove_dead_writes()
        self.written_registers = {
            array for task in self.get_tasks() for array in task.accesses.writes if self.is_register(array)
        }
        for task in self.step:
            if isinstance(task.operation, ir.Record):
                task.per_neuron = task.operation.array in self.written_registers

    def get_tasks(self) -> list[Task]:
        return [*self.start, *self.step, *self.end]

    def is_register(self, array: Array) -> bool:
        """Return whether the program that owns a neuron holds its value of `array` in a register."""
        return array.scope in _REGISTER_SCOPES and array in self.owners and array not in self.shared_arrays

    def is_spike_array(self, array: Array) -> bool:
        layer = self.owners[array]
        return array in (layer.fired, layer.sent, get_candidates(layer))

    def get_source_layer(self, synapses: Synapses) -> Layer:
        return synapses.source or self.input_layers[synapses.name]

    def has_event_driven_updates(self, synapses: Synapses) -> bool:
        return has_event_driven_updates(self.plan, synapses, self.layout.groups)

    def _resolve_traces(self, synapses: Synapses) -> Synapses:
        """Return a copy of `synapses` whose rule reads its drawn inputs' trace through a `pre` leaf."""
        rule = synapses.rule
        if not rule or synapses.source:
            return synapses
        layer = Layer(f"inputs_{synapses.name}", synapses.positions, synapses.inputs)
        self.input_layers[synapses.name] = layer
        self._input_traces[synapses.name] = {}
        if not rule.pre_trace or not rule.on_post:
            return synapses
        decay, height, is_additive = rule.pre_trace
        trace = Array(f"trace_{layer.name}", Scope.PRIVATE)
        decayed = apply("mul", create_leaf("array", trace), decay)
        after_spike = apply("add", decayed, height) if is_additive else height
        spike = as_mask(create_leaf("input_spike", synapses.name))
        self._input_traces[synapses.name] = {trace: apply("where", spike, after_spike, decayed)}
        on_post = substitute(rule.on_post, TRACE, create_leaf("pre", trace))
        return replace(synapses, rule=replace(rule, on_post=on_post, pre_trace=None))

    def _lower_operation(self, operation: ir.Operation) -> list[Task]:
        match operation:
            case ir.GenerateInputSpikes(synapses):  # a kernel of its own lists the spikes
                traces = self._input_traces.get(synapses.name)
                if not traces:
                    return []
                return [self._create_assignment(self.input_layers[synapses.name], dict.fromkeys(traces, ZERO))]
            case ir.UpdateNeurons():
                return self._lower_neuron_update(operation)
            case ir.SelectWinner(layer):
                return [Task(operation, ir.create_accesses(gathers=[get_candidates(layer)], writes=[layer.fired]))]
            case ir.SendSpikes(layer):
                return [self._create_assignment(layer, {layer.sent: create_leaf("array", layer.fired)})]
            case ir.EnqueueSpikes():
                return [create_task(operation)]
            case ir.CountSpikes(layer):
                counts = Array(f"counts_{layer.name}", Scope.PRIVATE)
                self._spike_counts.append(counts)
                new_counts = apply("add", create_leaf("array", counts), create_leaf("array", layer.fired))
                return [self._create_assignment(layer, {counts: new_counts})]
            case ir.PropagateSpikes():
                return [self._lower_propagation(operation)]
            case ir.UpdateWeights():
                return self._lower_weight_update(operation)
        return [create_task(operation, per_neuron=False)]

    def _create_assignment(self, layer: Layer, writes: dict[Array, Node]) -> Task:
        task = create_task(AssignNeurons(layer, writes))
        self._set_owner(layer, *task.accesses.writes)
        for array in task.accesses.reads:
            self.owners.setdefault(array, layer)
        return task

    def _set_owner(self, layer: Layer, *arrays: Array | None) -> None:
        self.owners.update({array: layer for array in arrays if array})

    def _lower_neuron_update(self, operation: ir.UpdateNeurons) -> list[Task]:
        layer, stage = operation.layer, operation.stage
        writes = dict(stage.writes)
        if stage.spikes:
            writes[layer.fired] = as_number(stage.spikes)
            if layer.after_one_spike and stage is not layer.after_one_spike:
                writes[get_candidates(layer)] = writes[layer.fired]
        for name, spikes in operation.spike_arrays.items():
            for array, node in writes.items():
                node = substitute(node, create_leaf("spiked", name), as_mask(create_leaf("array", spikes)))
                writes[array] = substitute(node, create_leaf("spikes_in_row", name), create_leaf("row_sum", spikes))
        is_shared = self.plan.together or min(layer.bank_rows, layer.rows // self.layout.groups) > 1
        shared_writes = {array: node for array, node in writes.items() if is_shared and array.scope is Scope.BANK}
        if not shared_writes:
            return [self._create_assignment(layer, writes)]
        self.shared_arrays.update(shared_writes)
        own_writes = {array: node for array, node in writes.items() if array not in shared_writes}
        summands = {}
        for node in walk(shared_writes.values(), stop="sum"):
            if node.operation == "sum":
                self._summand_count += 1
                summands[node] = Array(f"summand{self._summand_count}_{layer.name}", Scope.PRIVATE)
                own_writes[summands[node]] = node.arguments[0]
        update = create_task(UpdateSharedState(layer, shared_writes, summands), per_neuron=False)
        self._set_owner(layer, *update.accesses.reads, *shared_writes)
        return [self._create_assignment(layer, own_writes), update]

    def _lower_propagation(self, operation: ir.PropagateSpikes) -> Task:
        synapses, accesses = operation.synapses, operation.get_accesses()
        self._set_owner(synapses.target, synapses.destination)
        if synapses.source and not synapses.spread and not synapses.sparse:
            gathers = _get_iteration_gathers(synapses, synapses.amounts)
            accesses = ir.create_accesses(accesses.reads, gathers, accesses.writes)
        return Task(operation, accesses)

    def _lower_weight_update(self, operation: ir.UpdateWeights) -> list[Task]:
        synapses, rule = operation.synapses, operation.synapses.rule
        assert rule
        source, target = self.get_source_layer(synapses), synapses.target
        tasks = []
        if not synapses.source:
            spikes = {source.sent: create_leaf("input_spike", synapses.name)}
            tasks.append(self._create_assignment(source, spikes | self._input_traces[synapses.name]))
        pre_arrays = collect_details(rule.get_terms(), "pre")
        post_arrays = collect_details(rule.get_terms(), "post")
        self._set_owner(source, *pre_arrays)
        self._set_owner(target, *post_arrays)
        if rule.on_post:
            post_arrays |= {target.fired, target.amounts}
        is_event_driven = self.has_event_driven_updates(synapses)
        if rule.on_pre and (rule.on_post or not is_event_driven):
            pre_arrays.add(get_spike_values(source))
        reads, _, writes = operation.get_accesses()
        if not is_event_driven:
            accesses = ir.create_accesses(reads, pre_arrays | post_arrays, writes)
            return [*tasks, Task(operation, accesses, per_neuron=False)]
        if rule.on_pre:
            pre_arrays.update(_get_iteration_gathers(synapses, None))
        return [*tasks, Task(operation, ir.create_accesses(reads | post_arrays, pre_arrays, writes))]

    def _add_spike_total(self) -> None:
        if self.plan.task == "learn":
            for counts in self._spike_counts:
                self.start.append(self._create_assignment(self.owners[counts], {counts: ZERO}))
            self.end.append(create_task(StoreSpikeTotal(self._spike_counts)))

    def _remove_dead_writes(self) -> None:
        """Remove assignments to private arrays that no task reads, until there are none."""
        is_changed = True
        while is_changed:
            is_changed = False
            live = {array for task in self.get_tasks() for array in task.accesses.reads | task.accesses.gathers}
            for task in self.get_tasks():
                dead = {array for array in task.accesses.writes if array.scope is Scope.PRIVATE} - live
                if dead and isinstance(task.operation, AssignNeurons):
                    writes = task.operation.writes
                    task.operation.writes = {array: node for array, node in writes.items() if array not in dead}
                    task.accesses = task.operation.get_accesses()
                    is_changed = True
        for phase in (self.start, self.step, self.end):
            phase[:] = [task for task in phase if task.accesses.writes or type(task.operation) is not AssignNeurons]


def get_candidates(layer: Layer) -> Array:
    """Return the array of the spikes of `layer` before its winner is selected."""
    return Array(f"candidates_{layer.name}", Scope.PRIVATE, "bytes")


def get_spike_values(layer: Layer) -> Array:
    """Return the array that holds the size of each sent spike of `layer`, and zero elsewhere."""
    return layer.amounts or layer.sent


def sends_winner(layer: Layer) -> bool:
    """Return whether `layer` sends only its selected winner.

    A receiver then repeats the selection among the candidates, and need not wait for the program that owns the winner.
    """
    return layer.after_one_spike is not None and layer.after_one_spike.spikes is None


def get_given_input(synapses: Synapses) -> tuple[Array, Array] | None:
    """Return the given input and the initial spikes, if a dense connection's source only repeats its given input."""
    layer = synapses.source
    if not layer or synapses.spread or synapses.sparse or layer.after_one_spike:
        return None
    given, initial = _get_tested_array(layer.step.spikes), _get_tested_array(layer.start.spikes)
    if not given or not initial or given.scope is not Scope.STEP or initial.scope is not Scope.SAMPLE:
        return None
    if layer.amounts and layer.step.writes.get(layer.amounts) is not create_leaf("array", given):
        return None
    return given, initial


def is_precomputed(synapses: Synapses) -> bool:
    """Return whether the source's spikes are listed for all steps before the simulation starts."""
    return not synapses.source or get_given_input(synapses) is not None


def _get_tested_array(spikes: Node | None) -> Array | None:
    """Return the array of which `spikes` is the non-zero mask, if there is one."""
    for array in collect_details([spikes], "array"):
        if spikes is as_mask(create_leaf("array", array)):
            return array
    return None


def _get_iteration_gathers(synapses: Synapses, amounts: Array | None) -> list[Array | None]:
    """Return what iterating over a dense connection's spikes gathers. `amounts` replaces the source's own."""
    source = synapses.source
    if not source or is_precomputed(synapses):
        return [amounts]
    return [get_candidates(source) if sends_winner(source) else source.sent, amounts or source.amounts]
