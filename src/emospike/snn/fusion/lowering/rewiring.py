"""Rules that pair a weight with other neurons than the connection does.

With several input channels, BindsNET's stock rules reshape their patches in another order than `compute` does. The
step loop defines what is correct, so such a rule gets synapses of its own, over the same weights.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch

from emospike.errors import FusionError
from emospike.kernels.ir.expressions import Node, create_leaf
from emospike.kernels.ir.sparse import SynapseList
from emospike.snn.fusion.lowering.indices import FEATURE_AXIS, INPUT_AXIS, expand_terms, get_frame_shape, to_frame
from emospike.snn.fusion.lowering.projections import Projection, ProjectionBuilder
from emospike.snn.fusion.lowering.sparse import bind_ring
from emospike.snn.fusion.lowering.synapse_frame import SUMS, SynapseFrame
from emospike.snn.fusion.tracing.memory import State, Version
from emospike.snn.fusion.tracing.step import Phase
from emospike.snn.fusion.tracing.symbolic import Access, Reduction, list_accesses
from emospike.snn.wiring import Wiring


def rewire_for_rule(builder: ProjectionBuilder, projection: Projection, phase: Phase) -> Projection:
    """Return the projection whose synapses the rule of `phase` updates: `projection`, or a new one."""
    frame = projection.frame
    assert frame
    version = next((version for version in phase.versions if version.state in frame.arrays), None)
    if not version or projection.weights is not create_leaf("array", frame.arrays[version.state]):
        return projection
    wiring = _find_rule_wiring(frame, version)
    if wiring is None:
        return projection
    source, target = frame.sides.values()
    rule_frame = frame.with_wiring(wiring)
    rule_frame.arrays = dict(frame.arrays)
    synapses = builder.create_synapses(frame.context.bindings.create_name(frame.name, "rule"), source, target, wiring)
    synapses.weights = projection.synapses.weights
    if wiring.view is not frame.wiring.view:
        _propagate_by_list(projection, version.state, frame, rule_frame)
    return Projection(projection.key, synapses, source, rule_frame, projection.weights)


def _find_rule_wiring(frame: SynapseFrame, version: Version) -> Wiring | None:
    """Return the wiring that the new weights `version` read their source by, if it isn't that of `frame`."""
    own = frame.wiring
    if own.fields is None or not version.definition:
        return None

    def view_by_neuron(weights: torch.Tensor) -> torch.Tensor:
        return weights.reshape(own.features, own.banks, own.inputs).permute(1, 2, 0)

    views = [own.view, view_by_neuron] if own.features_first and own.banks > 1 else [own.view]
    for view in views:
        candidate = frame.with_wiring(own._replace(view=view))
        for access in _iterate_source_accesses(candidate, candidate.to_frame(version.definition)):
            shape = get_frame_shape(access)
            if shape[FEATURE_AXIS] == 1 and shape[INPUT_AXIS] > 1:
                index = np.broadcast_to(to_frame(access.get_flat_index())[0], (*frame.shape[1:FEATURE_AXIS], 1))
                fields = torch.tensor(index).reshape(own.fields.shape)
                is_own = view is own.view and fields.equal(own.fields.cpu())
                return None if is_own else own._replace(view=view, fields=fields)
    return None


def _iterate_source_accesses(frame: SynapseFrame, node: Node) -> Iterator[Access]:
    """Yield the reads of the source layer's state in `node`, also inside sums over samples and positions."""
    source_name = frame.sides["pre"].name
    lengths = {axis: frame.shape[axis] for axis in SUMS.values()}
    for access in list_accesses([node]):
        source = access.source
        if isinstance(source, Reduction) and (terms := expand_terms(access, lengths)):
            yield from _iterate_source_accesses(frame, terms)
        elif isinstance(source, Version) and source.size == frame.sides["pre"].neuron_index.size:
            home = frame.context.neuron_states.get(source.state)
            if home and home.layer_name == source_name:
                yield access


def _propagate_by_list(projection: Projection, state: State, frame: SynapseFrame, rule_frame: SynapseFrame) -> None:
    """Store the weights in the rule's order. Only a list of synapses can propagate spikes through them then."""
    context, synapses = frame.context, projection.synapses
    # Only contiguous weights have a view in that order, through which the results are written back.
    is_contiguous = context.bindings.guards.add_check(lambda: state.slots[0].get().is_contiguous())
    if context.is_from_rest or synapses.amounts or not synapses.source or not is_contiguous:
        raise FusionError("its rule orders the weights differently from its `compute`")
    elements = torch.arange(math.prod(state.shape), device="cpu").view(state.shape)
    # For each weight in the rule's order, its position in the connection's order.
    positions = frame.arrange(elements).flatten().argsort()[rule_frame.arrange(elements).flatten()]
    sources, targets = (
        torch.tensor(np.broadcast_to(neurons, frame.weight_shape)).flatten()[positions].to(context.bindings.device)
        for neurons in frame.neurons.values()
    )
    synapses.sparse = SynapseList(sources, targets, torch.zeros_like(sources), 0)
    synapses.positions = synapses.banks = 1
    synapses.inputs, synapses.features = synapses.source.size, synapses.target.size
    synapses.fields = synapses.spread = None
    synapses.features_first = False
    bind_ring(context, None, synapses)
    context.bindings.states[state] = context.bindings.states[state]._replace(arrange=rule_frame.arrange)
    projection.frame = None
