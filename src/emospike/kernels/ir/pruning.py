"""Remove from a plan what no result depends on, and find the groups of rows that don't interact."""

from emospike.kernels.ir.expressions import (
    FALSE,
    Node,
    apply,
    collect_details,
    create_constant,
    create_leaf,
    substitute,
    walk,
)
from emospike.kernels.ir.plan import Array, Layer, Plan, Scope, Stage, Synapses


def prune_plan(plan: Plan) -> None:
    """Remove, in place, the private arrays, spikes, synapses and layers on which no result depends."""
    liveness = _Liveness(plan)
    plan.synapses = liveness.list_synapses()
    for stage in plan.get_stages():
        stage.writes = liveness.select_writes(stage)
    for layer in plan.layers:
        if layer.name not in liveness.spiking_layers:
            for stage in layer.get_stages():
                stage.spikes = None
    targets = {synapses.target for synapses in plan.synapses}
    plan.layers = [layer for layer in plan.layers if layer in targets or _has_computation(layer)]


def hoist_step_counters(layer: Layer, steps: int) -> None:
    """Move two kinds of write to `BANK` arrays out of `layer.step`, for a presentation of `steps` steps.

    One that has an effect only at a spike moves to `on_spike`. An unread count of the steps moves to `end`.
    """
    spikes = layer.step.spikes
    if not spikes or layer.after_one_spike:
        return
    for array, node in list(layer.step.writes.items()):
        if array.scope is not Scope.BANK:
            continue
        deferred = substitute(node, spikes, create_leaf("spiked", layer.name))
        if collect_details([deferred], "array", "random", "spikes_in_row", "total") != {array}:
            continue
        old_value = create_leaf("array", array)
        other_nodes = [other for other in layer.step.get_nodes() if other is not node]
        is_constant_without_spike = substitute(node, spikes, FALSE) is old_value
        is_counter = node.operation == "add" and node.arguments[0] is old_value and node.arguments[1].is_constant
        if is_constant_without_spike and collect_details([deferred], "spiked") == {layer.name}:
            layer.on_spike.writes[array] = deferred
            del layer.step.writes[array]
        elif is_counter and old_value not in walk(other_nodes):
            total = apply("add", old_value, create_constant(steps * node.arguments[1].detail))
            end_writes = {written: substitute(value, old_value, total) for written, value in layer.end.writes.items()}
            layer.end.writes = {array: total} | end_writes
            del layer.step.writes[array]


def count_groups(plan: Plan) -> int:
    """Return the number of groups of rows that can be simulated independently.

    Rows are independent if each is fed only by a patch of drawn inputs. Those that learn one bank form a group.
    """
    row_counts = {layer.rows for layer in plan.layers} | {synapses.positions for synapses in plan.synapses}
    if len(row_counts) != 1 or any(layer.after_one_spike for layer in plan.layers):
        return 1
    if any(synapses.source or synapses.features_first for synapses in plan.synapses):
        return 1
    if collect_details(plan.get_neuron_nodes(), "total"):
        return 1
    if plan.task == "count":
        return row_counts.pop()
    bank_counts = {synapses.banks for synapses in plan.synapses}
    bank_counts |= {layer.rows // layer.bank_rows for layer in plan.layers if layer.bank_rows > 1}
    return bank_counts.pop() if len(bank_counts) == 1 else 1


class _Liveness:
    """The `arrays` that a result of `plan` depends on, and the names of the `spiking_layers` whose spikes it does."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.arrays: set[Array] = set()
        self.spiking_layers = {
            layer.name for layer in plan.layers if layer.after_one_spike or (layer.counted and plan.task == "learn")
        }
        previous_size = -1
        while (size := len(self.arrays) + len(self.spiking_layers)) != previous_size:
            previous_size = size
            self._add_dependencies()

    def list_synapses(self) -> list[Synapses]:
        return [each for each in self._plan.synapses if _has_effect(each) or each.destination in self.arrays]

    def select_writes(self, stage: Stage) -> dict[Array, Node]:
        writes = stage.writes.items()
        return {array: node for array, node in writes if array.scope is not Scope.PRIVATE or array in self.arrays}

    def _add_dependencies(self) -> None:
        nodes: list[Node | None] = []
        for synapses in self.list_synapses():
            self._add_spikes(synapses.source)
            self._add_array(synapses.amounts)
            if synapses.pooling:
                self._add_array(synapses.pooling[0])
            if synapses.rule:
                self._add_spikes(synapses.target)
                self._add_array(synapses.rule.post_spikes)
                nodes += synapses.rule.get_terms()
            for stage in synapses.get_stages():
                nodes += self.select_writes(stage).values()
        for layer in self._plan.layers:
            for stage in layer.get_stages():
                nodes += self.select_writes(stage).values()
                if layer.name in self.spiking_layers:
                    nodes.append(stage.spikes)
        self.arrays |= collect_details(nodes, "array", "total", "pre", "post")
        self.spiking_layers |= collect_details(nodes, "spiked", "spikes_in_row")

    def _add_spikes(self, layer: Layer | None) -> None:
        if layer:
            self.spiking_layers.add(layer.name)
            self._add_array(layer.amounts)

    def _add_array(self, array: Array | None) -> None:
        if array:
            self.arrays.add(array)


def _has_effect(synapses: Synapses) -> bool:
    """Return whether `synapses` change anything that outlasts a launch, apart from their target's input."""
    writes = [array for stage in synapses.get_stages() for array in stage.writes]
    return bool(synapses.rule or synapses.rescaling) or any(array.scope is not Scope.PRIVATE for array in writes)


def _has_computation(layer: Layer) -> bool:
    return any(node for stage in layer.get_stages() for node in stage.get_nodes())
