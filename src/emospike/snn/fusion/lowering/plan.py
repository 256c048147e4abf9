"""Lower the trace of a whole step to a plan."""

from functools import partial
from typing import Any

from emospike.errors import FusionError
from emospike.kernels.ir import pruning
from emospike.kernels.ir.expressions import collect_details, create_leaf
from emospike.kernels.ir.plan import Plan, Rescaling, Scope, Synapses
from emospike.snn.fusion.lowering import normalization, presentations
from emospike.snn.fusion.lowering.context import Context
from emospike.snn.fusion.lowering.neurons import lower_layer
from emospike.snn.fusion.lowering.projections import Projection, ProjectionBuilder
from emospike.snn.fusion.lowering.rewiring import rewire_for_rule
from emospike.snn.fusion.lowering.rules import RuleBuilder
from emospike.snn.fusion.tracing.step import Phase, attribute_errors, describe_connection


def lower_trace(context: Context) -> Plan:
    task, network = context.task, context.network
    builder = ProjectionBuilder(context)
    for phase in context.trace.phases:
        if phase.kind == "forward":
            lower_layer(context, builder, phase)
    if context.drawn_layer is not None:
        presentations.lower_reset(context)
        context.drawn_trace = presentations.find_drawn_trace(context, context.drawn_layer)
    layers = [layer for name, layer in context.layers.items() if name != context.drawn_layer]
    plan = Plan(task.kind, layers, [], one_step=task.one_step, steps=task.steps, regular=task.regular)
    plan.batch_size = context.batch_size
    for phase in context.trace.phases:
        if phase.kind == "update":
            with attribute_errors(phase.description):
                plan.synapses += _lower_update(context, builder, phase)
    plan.synapses += [each.synapses for each in builder.projections if each.key is None]
    context.check_reads()
    shares_state = any(array.scope is Scope.BANK for stage in plan.get_stages() for array in stage.writes)
    plan.together = context.batch_size > 1 and (shares_state or any(each.rule for each in plan.synapses))
    if task.kind != "count":
        for key in network.connections:
            with attribute_errors(describe_connection(network, key)):
                _lower_normalization(context, plan, key, [x for x in builder.projections if x.key == key])
    if context.is_from_rest:
        presentations.finish_presentations(context, plan)
    else:
        pruning.prune_plan(plan)
    totals = collect_details(plan.get_neuron_nodes(), "total")
    plan.summed_layers = {
        array: context.layers[name] for name, array in context.neuron_states.values() if array in totals
    }
    _drop_unused_arguments(context, plan)
    return plan


def _lower_update(context: Context, builder: ProjectionBuilder, phase: Phase) -> list[Synapses]:
    """Return the synapses of the connection that `phase` updates."""
    projections = [each for each in builder.projections if each.key == phase.key]
    synapses = [each.synapses for each in projections]
    if not phase.versions:
        return synapses
    if any(each.sparse for each in synapses):
        raise FusionError("its weights are sparse or delayed, and learn, decay or have a mask")
    states = {version.state for version in phase.versions}
    weighted = [each for each in projections if each.frame]
    learning = [each for each in weighted if each.frame and not states.isdisjoint(each.frame.arrays)] or weighted[:1]
    if len(learning) != 1:
        raise FusionError(f"it changes `{phase.versions[0].label}`, and has {len(learning)} projections with weights")
    projection = rewire_for_rule(builder, learning[0], phase)
    rule_builder = RuleBuilder(context, phase, projection)
    rule_builder.build()
    if projection is not learning[0]:
        synapses.append(projection.synapses)
    index = synapses.index(projection.synapses)
    return [*synapses[:index], *rule_builder.extra_passes, *synapses[index:]]


def _lower_normalization(context: Context, plan: Plan, key: Any, projections: list[Projection]) -> None:
    connection = context.network.connections[key]
    if normalization.is_idle(connection):
        return
    found = normalization.find_normalization(connection)
    frame = projections[0].frame if len(projections) == 1 else None
    is_serial = context.batch_size == 1 or plan.together  # samples that run apart can't do it for all
    if found and frame and is_serial and frame.has_stock_wiring:
        weights = getattr(found.owner, found.attribute)
        state = next((state for state in frame.arrays if any(slot.get() is weights for slot in state.slots)), None)
        if state and projections[0].weights is create_leaf("array", frame.arrays[state]):
            total = context.bindings.add_scalar(f"{frame.name}_norm", partial(getattr, found.owner, "norm"))
            projections[0].synapses.rescaling = Rescaling(total, found.is_absolute, found.parts)
            return
    if context.is_from_rest:
        raise FusionError("its `normalize` can't run inside a kernel")
    context.bindings.finalizers.append(lambda _: connection.normalize())


def _drop_unused_arguments(context: Context, plan: Plan) -> None:
    nodes = plan.get_neuron_nodes()
    arrays: list[Any] = []
    for each in plan.synapses:
        arrays += [each.weights, each.fields, each.ring, *(each.spread or ())]
        if each.rule:
            arrays.append(each.rule.change)
            nodes += [*each.rule.get_terms(), each.rule.settled, each.rule.gain, *each.rule.memory.values()]
    used = {array.name for array in (*arrays, *collect_details(nodes, "array")) if array}
    tensors = context.bindings.tensors
    for name in tensors.keys() - used:
        del tensors[name]
