"""What a plan needs to show samples' rates, each from rest: drawn inputs, the reset, and spike counts."""

from typing import Any

from emospike.errors import FusionError
from emospike.kernels.ir import pruning
from emospike.kernels.ir.expressions import (
    ONE,
    ZERO,
    Node,
    apply,
    as_mask,
    as_number,
    collect_details,
    create_leaf,
    replace_nodes,
    substitute,
    walk,
)
from emospike.kernels.ir.plan import Array, Layer, Plan, Scope, Synapses
from emospike.snn.fusion.lowering.context import RESET_TIME, Context, DrawnTrace
from emospike.snn.fusion.lowering.neuron_frame import NeuronFrame
from emospike.snn.fusion.lowering.neurons import replace_in_stage
from emospike.snn.fusion.tracing.step import attribute_errors, describe_layer


def find_drawn_trace(context: Context, name: str) -> DrawnTrace | None:
    """Return the trace of the input layer `name`, which must do nothing but repeat its input and keep that trace."""
    layer = context.layers[name]
    writes = dict(layer.step.writes)
    fired = writes.pop(context.get_spike_array(name), ZERO)
    given = next((node for node in walk([fired]) if node.operation == "array"), ZERO)
    is_connected = any(target == name for _, target in context.network.connections)
    if given is ZERO or fired is not as_number(as_mask(given)) or given.detail.scope is not Scope.STEP or is_connected:
        raise FusionError(f"{describe_layer(context.network, name)}: it doesn't repeat its input")
    if any(array.scope is not Scope.PRIVATE for array in writes):
        raise FusionError(f"{describe_layer(context.network, name)}: a reset doesn't bring it to rest")
    for array, node in writes.items():
        previous = create_leaf("array", array)
        decayed, after_spike = (substitute(node, given, value) for value in (ZERO, ONE))
        decay = substitute(decayed, previous, ONE)
        height = substitute(after_spike, previous, ZERO)
        is_additive = after_spike is not height
        expected = apply("add", decayed, height) if is_additive else height
        are_scalars = all(each.operation in ("scalar", "number") for each in (decay, height))
        is_trace = are_scalars and decayed is apply("mul", previous, decay) and after_spike is expected
        if is_trace and layer.start.writes.get(array) is ZERO:
            return DrawnTrace(previous, (decay, height, is_additive))
    return None


def lower_reset(context: Context) -> None:
    """Private arrays start each presentation at their reset values. Shared ones are reset at its end."""
    reset = context.trace.phases[-1]
    frames = {name: NeuronFrame(context, name, RESET_TIME, reset.description) for name in context.layers}
    with attribute_errors(reset.description):
        for version in reset.versions:
            if version.state not in context.neuron_states:
                raise FusionError(f"it changes `{version.label}`")
            name, array = context.neuron_states[version.state]
            layer = context.layers[name]
            stage = layer.start if array.scope is Scope.PRIVATE else layer.end
            stage.writes[array] = frames[name].lower_version(version)
        state_arrays = {array for _, array in context.neuron_states.values()}
        for name, layer in context.layers.items():
            spikes = layer.start.writes.get(context.get_spike_array(name))
            if spikes is None or (name == context.drawn_layer and spikes is not ZERO):
                raise FusionError(f"it doesn't bring layer {name} to rest")
            layer.start.spikes = as_mask(spikes)
            # The step loop resets both before and after a presentation.
            once = {create_leaf("array", array): node for array, node in layer.end.writes.items()}
            is_idempotent = all(replace_nodes(node, once) is node for node in once.values())
            is_private = [
                array.scope is Scope.PRIVATE for array in collect_details(layer.end.get_nodes(), "array", "total")
            ]
            reads_state = not state_arrays.isdisjoint(collect_details(layer.start.get_nodes(), "array", "total"))
            if not is_idempotent or any(is_private) or reads_state:
                raise FusionError(f"it doesn't bring layer {name} to rest")


def finish_presentations(context: Context, plan: Plan) -> None:
    """Simplify `plan`, and add the spike counts. The drawn layer is not among its layers."""
    task = context.task
    for name, layer in context.layers.items():
        if name == context.drawn_layer:
            continue
        _mark_excitation(context, layer, [each for each in plan.synapses if each.target is layer])
        _inline_steady_arrays(layer, plan, context.get_spike_array(name))
        layer.counted = name in task.counted
        if layer.counted and task.kind == "count":
            counts = Array(f"counts{task.counted.index(name)}", Scope.SAMPLE)
            last = layer.after_one_spike or layer.step
            spikes = as_number(last.spikes or create_leaf("spiked", layer.name))
            layer.start.writes[counts] = ZERO
            last.writes[counts] = apply("add", create_leaf("array", counts), spikes)
        pruning.hoist_step_counters(layer, task.steps)
    pruning.prune_plan(plan)
    drawn: set[Any] = {array for name, array in context.neuron_states.values() if name == context.drawn_layer}
    drawn.add(context.layers[context.drawn_layer or ""].name)
    reads = collect_details(plan.get_neuron_nodes(), "array", "total", "spiked", "spikes_in_row")
    if not drawn.isdisjoint(reads) or any(each.before and not each.source for each in plan.synapses):
        raise FusionError("the network needs the input layer's own state")
    if task.kind == "count" and any(array.scope is Scope.BANK for stage in plan.get_stages() for array in stage.writes):
        raise FusionError("a layer changes its shared state though it isn't learning")
    plan.groups = pruning.count_groups(plan)


def _inline_steady_arrays(layer: Layer, plan: Plan, spike_array: Array) -> None:
    """Replace each private array that every step leaves at its constant reset value by that value."""
    foreign = {array for each in plan.synapses for stage in each.get_stages() for array in stage.writes}
    steady = {
        create_leaf("array", array): node
        for array, node in layer.start.writes.items()
        if node.is_constant and array != spike_array and array not in foreign
    }
    stages = [stage for stage in (layer.step, layer.after_one_spike) if stage]
    writes = {create_leaf("array", array): node for stage in stages for array, node in stage.writes.items()}
    while moving := [key for key, value in steady.items() if replace_nodes(writes.get(key, key), steady) is not value]:
        steady = {key: value for key, value in steady.items() if key not in moving}
    for stage in stages:
        replace_in_stage(stage, steady)
        stage.writes = {
            array: node for array, node in stage.writes.items() if create_leaf("array", array) not in steady
        }


def _mark_excitation(context: Context, layer: Layer, incoming: list[Synapses]) -> None:
    """Tell the kernel if no weight into `layer` is negative or can become so. A GPU would have to stop to tell."""
    bindings = context.bindings
    currents = {each.destination for each in incoming}
    if len(currents) != 1 or bindings.device.type != "cpu" or any(each.source for each in incoming):
        return
    current = create_leaf("array", currents.pop())
    if apply("minimum", current, ZERO) not in walk(layer.step.get_nodes()):
        return
    limits: list[Node] = []
    for each in incoming:
        limits += [each.rescaling.total] if each.rescaling else []
        node = each.rule.settled if each.rule else None
        while node and node.operation == "minimum":
            node, limit = node.arguments
            limits.append(limit)
        limits += [node.arguments[1] if node.operation == "maximum" else node] if node else []
    if any(limit.operation != "scalar" for limit in limits):
        return
    weight_readers = [bindings.get_reader(each.weights) for each in incoming if each.weights]
    limit_readers = [bindings.scalars[limit.detail] for limit in limits]

    def is_excitatory() -> bool:
        return all(read().numpy().min() >= 0 for read in weight_readers) and all(read() >= 0 for read in limit_readers)

    if bindings.guards.add_check(is_excitatory):
        replace_in_stage(layer.step, {current: apply("excitation", current)})
