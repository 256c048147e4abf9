"""Lower what a layer and its incoming connections write into the layer's stages."""

from collections import Counter

import torch

from emospike.errors import FusionError
from emospike.kernels.ir.expressions import Node, as_mask, as_number, create_leaf, replace_nodes, walk
from emospike.kernels.ir.plan import Array, Layer, Stage, Synapses
from emospike.snn.fusion.lowering.context import Context, feeds_projection
from emospike.snn.fusion.lowering.neuron_frame import NeuronFrame
from emospike.snn.fusion.lowering.projections import ProjectionBuilder
from emospike.snn.fusion.tracing.memory import Version
from emospike.snn.fusion.tracing.step import Phase, attribute_errors


def lower_layer(context: Context, builder: ProjectionBuilder, forward: Phase) -> None:
    """Fill in the step of the layer that `forward` belongs to, and plan the projections into it."""
    name = forward.key
    layer = context.layers[name]
    computes = [phase for phase in context.trace.phases if phase.kind == "compute" and phase.key[1] == name]
    # Arithmetic after a projection becomes part of the target's step.
    after_projection = [x for phase in computes for x in phase.versions if _runs_in_target(context, x)]
    frame = NeuronFrame(
        context, name, context.get_step_time(name), forward.description, set(after_projection), builder.project
    )
    writes = {}
    for version in {version.state: version for version in (*after_projection, *forward.versions)}.values():
        with attribute_errors(version.phase.description):
            home = context.neuron_states.get(version.state)
            if home is None or home.layer_name != name:
                raise FusionError(f"it changes `{version.label}`, which belongs to another part")
            writes[home.array] = frame.lower_version(version)
    for phase in computes:
        with attribute_errors(phase.description):
            _lower_source_writes(context, builder, phase, [x for x in phase.versions if x not in after_projection])
    spike_array = context.get_spike_array(name)
    layer.step = Stage(writes, as_mask(writes.get(spike_array) or create_leaf("array", spike_array)))
    layer.start.spikes = as_mask(create_leaf("array", spike_array))
    layer.amounts = None if context.spike_states[name].dtype == torch.bool else spike_array
    _merge_currents(layer, [each.synapses for each in builder.projections if each.synapses.target is layer])
    with attribute_errors(forward.description):
        _split_at_winner(context, layer, spike_array)


def _runs_in_target(context: Context, version: Version) -> bool:
    home = context.neuron_states.get(version.state)
    if home is None or home.layer_name != version.phase.key[1]:
        return False
    connection = context.network.connections[version.phase.key]
    return connection.source is not connection.target or not feeds_projection(version)


def _lower_source_writes(context: Context, builder: ProjectionBuilder, phase: Phase, versions: list[Version]) -> None:
    """Put what `compute` writes for its source's neurons in the pass before its last projection."""
    projections = [each for each in builder.projections if each.key == phase.key]
    for version in versions:
        home = context.neuron_states.get(version.state)
        is_spikes = version.state in context.spike_states.values()
        if not projections or not home or home.layer_name != projections[-1].source_frame.name or is_spikes:
            raise FusionError(f"it changes `{version.label}`, which is not a value for each neuron of its layers")
        synapses = projections[-1].synapses
        synapses.before = synapses.before or Stage()
        synapses.before.writes[home.array] = projections[-1].source_frame.lower_version(version)


def _merge_currents(layer: Layer, incoming: list[Synapses]) -> None:
    """Let projections whose results are only added to each other share one destination."""
    stage = layer.step
    while True:
        uses = Counter(stage.get_nodes())
        uses.update(argument for node in walk(stage.get_nodes()) for argument in node.arguments)
        currents = {create_leaf("array", each.destination) for each in incoming}
        sums = (
            node
            for node in walk(stage.get_nodes())
            if node.operation == "add" and all(x in currents and uses[x] == 1 for x in node.arguments)
        )
        if (total := next(sums, None)) is None:
            return
        kept, merged = total.arguments
        for each in incoming:
            each.current = kept.detail if each.destination == merged.detail else each.current
        replace_in_stage(stage, {total: kept})


def replace_in_stage(stage: Stage, replacements: dict[Node, Node]) -> None:
    stage.writes = {array: replace_nodes(node, replacements) for array, node in stage.writes.items()}
    stage.spikes = stage.spikes and replace_nodes(stage.spikes, replacements)


def _split_at_winner(context: Context, layer: Layer, spike_array: Array) -> None:
    """Move what depends on the choice of one spike into the stage that follows that choice."""
    step = layer.step
    winners = [node for node in walk(step.get_nodes()) if node.operation == "winner"]
    if not winners:
        return
    if len(winners) > 1:
        raise FusionError("it chooses one spike more than once in a step")
    chosen = create_leaf("spiked", layer.name)
    dependent = set(winners)
    for node in walk(step.get_nodes()):
        if not dependent.isdisjoint(node.arguments):
            dependent.add(node)
    later = {array: node for array, node in step.writes.items() if node in dependent or array == spike_array}
    step.writes = {array: node for array, node in step.writes.items() if array not in later}
    overwritten = set(step.writes)
    replacements = {winners[0]: as_number(chosen)}
    operands = [argument for node in dependent - set(winners) for argument in node.arguments]
    for node in walk(later.values()):
        if node in dependent or (node not in operands and node not in later.values()):
            continue
        if any(_is_stale(each, overwritten) for each in walk([node])):
            if any(each.operation == "sum" for each in walk([node])):
                raise FusionError("it sums over samples both before and after it chooses one spike")
            saved = context.create_private_array(layer.name, "saved")
            step.writes[saved] = as_number(node)
            replacements[node] = as_mask(create_leaf("array", saved)) if node.is_mask else create_leaf("array", saved)
    after = Stage(later, step.spikes)
    replace_in_stage(after, replacements)
    after.spikes = None if after.spikes is chosen else after.spikes
    step.spikes = as_mask(winners[0].arguments[0])
    layer.after_one_spike = after


def _is_stale(node: Node, overwritten: set[Array]) -> bool:
    """Return whether a leaf has another value after the layer's step than in it."""
    return node.operation in ("spiked", "spikes_in_row", "total") or (
        node.operation == "array" and node.detail in overwritten
    )
