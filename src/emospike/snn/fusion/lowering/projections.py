"""Recognise a sum as spikes times weights, or a pooling, and plan the synapses that compute it."""

import math
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from emospike.errors import FusionError
from emospike.kernels.ir.expressions import (
    ONE,
    ZERO,
    Node,
    apply,
    as_mask,
    as_number,
    create_leaf,
    map_leaves,
    substitute,
    walk,
)
from emospike.kernels.ir.plan import Array, Scope, Stage, Synapses
from emospike.snn.fusion.lowering.context import Context, list_phase_sources
from emospike.snn.fusion.lowering.indices import INPUT_AXIS, expand_terms
from emospike.snn.fusion.lowering.neuron_frame import NeuronFrame, read_per_neuron
from emospike.snn.fusion.lowering.sparse import create_sparse_synapses
from emospike.snn.fusion.lowering.synapse_frame import SynapseFrame, create_evaluator
from emospike.snn.fusion.tracing.memory import Version
from emospike.snn.fusion.tracing.step import Phase, attribute_errors
from emospike.snn.fusion.tracing.symbolic import (
    PADDING,
    Access,
    Pooling,
    Source,
    SparseProduct,
    iterate_sources,
    list_operands,
)
from emospike.snn.wiring import Wiring, get_wiring, identity


@dataclass(eq=False)
class Projection:
    """`key` is the connection's, or None inside a layer. `weights` is the factor that the spikes are multiplied by."""

    key: Any
    synapses: Synapses
    source_frame: NeuronFrame
    frame: SynapseFrame | None = None
    weights: Node | None = None


class ProjectionBuilder:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.projections: list[Projection] = []
        # The `compute` that made each sum or pooling.
        self._phases: dict[Source, Phase] = {}
        for phase in context.trace.phases:
            if phase.kind == "compute":
                self._phases = dict.fromkeys(list_phase_sources(phase), phase) | self._phases

    def project(self, target: NeuronFrame, access: Access) -> Node:
        """Return the input that a sum or a pooling gives the neurons of `target`."""
        phase = self._phases.get(access.source)
        if phase is None:
            return self._project(target, access, None, target.description)
        with attribute_errors(phase.description):
            return self._project(target, access, phase.key, phase.description)

    def _project(self, target: NeuronFrame, access: Access, key: Any, description: str) -> Node:
        context = self.context
        time = context.get_propagation_time(target.name, key)
        source = NeuronFrame(context, self._find_source(access.source, key), time, description)
        name = context.bindings.create_name(source.name, "to", target.name)
        if isinstance(access.source, Pooling):
            return self._pool(name, key, source, target, access)
        if isinstance(access.source, SparseProduct):
            if not target.is_per_neuron(access):
                raise FusionError("it rearranges the output of its sparse or delayed weights")
            synapses = create_sparse_synapses(context, access.source.connection, name, source.layer, target.layer)
            self._set_amounts(synapses, source, read_per_neuron(source, access.source.spikes))
            if synapses.amounts:
                raise FusionError("it scales spikes before its sparse or delayed weights")
            self.projections.append(Projection(key, synapses, source))
            return create_leaf("array", synapses.destination)
        problem = FusionError("it sums over neurons")
        for wiring, weight_rank in reversed(self._list_wirings(key, source, target)):
            frame = SynapseFrame(context, name, wiring, weight_rank, source, target)
            terms = expand_terms(frame.from_target_frame(access), {INPUT_AXIS: wiring.inputs})
            read_count = len(context.reads)
            try:
                product = terms and frame.lower(terms, is_projection=True)
            except FusionError as error:
                problem = error
                del context.reads[read_count:]
                source = NeuronFrame(context, source.name, time, description)
                continue
            if product:
                return self._multiply(key, frame, product)
        raise problem

    def _find_source(self, total: Source, key: Any) -> str:
        states = self.context.neuron_states
        versions = [x for x in iterate_sources(list_operands(total)) if isinstance(x, Version) and x.state in states]
        names = [states[version.state].layer_name for version in versions]
        spiking = [name for name, x in zip(names, versions, strict=True) if x.state is self.context.spike_states[name]]
        if not spiking:
            raise FusionError("it sums over neurons, other than spikes times weights")
        own = self.context.get_layer_name(self.context.network.connections[key].source) if key else None
        return own if own in spiking else spiking[0]  # type: ignore[return-value]

    def _list_wirings(self, key: Any, source: NeuronFrame, target: NeuronFrame) -> list[tuple[Wiring, int]]:
        """Return the wirings to try, each with the rank of its weights, the likeliest last."""
        sizes = source.layer.size, target.layer.size
        wirings = [(Wiring(*sizes, torch.t), 2), (Wiring(*sizes, identity), 2)]
        connection = self.context.network.connections.get(key)
        wiring = get_wiring(connection) if hasattr(connection, "w") else None
        if wiring and wiring.fields is not None:
            fits = wiring.positions * wiring.features == target.layer.size and wiring.fields.max() < source.layer.size
            return [(wiring, connection.w.ndim)] if fits else []
        return wirings

    def _multiply(self, key: Any, frame: SynapseFrame, product: Node) -> Node:
        bindings = self.context.bindings
        factors = _separate_factors(product)
        source, target = frame.sides.values()
        synapses = self.create_synapses(frame.name, source, target, frame.wiring)
        self._set_amounts(synapses, source, _unwrap(factors["pre"]))
        frame.bind_states()
        weights = factors["array"]
        if weights.operation == "array":
            synapses.weights = weights.detail
        elif weights is ONE:
            synapses.weights = bindings.add_constant(f"{frame.name}_w", torch.ones(frame.weight_shape), Scope.SYNAPSE)
        else:
            evaluate = create_evaluator(weights, bindings)
            synapses.weights = bindings.add_array(f"{frame.name}_effective", Scope.SYNAPSE, evaluate)
        self.projections.append(Projection(key, synapses, source, frame, weights))
        return apply("mul", create_leaf("array", synapses.destination), _unwrap(factors["post"]))

    def _set_amounts(self, synapses: Synapses, source: NeuronFrame, amounts: Node) -> None:
        spikes = create_leaf("array", self.context.get_spike_array(source.name))
        is_binary = self.context.spike_states[source.name].dtype == torch.bool
        if amounts is spikes or (is_binary and amounts is as_number(as_mask(spikes))):
            return
        if substitute(amounts, spikes, ZERO) is not ZERO:
            raise FusionError("it projects values that are not zero where its source is silent")
        synapses.amounts = self.context.create_private_array(synapses.name, "amounts")
        synapses.before = Stage({synapses.amounts: amounts})

    def _pool(self, name: str, key: Any, source: NeuronFrame, target: NeuronFrame, access: Access) -> Node:
        pooling = access.source
        assert isinstance(pooling, Pooling)
        if not pooling.values or not target.is_per_neuron(access):
            raise FusionError("its pooling doesn't give one value to each neuron of its target")
        channel_starts = np.arange(pooling.rates.shape[1])[:, None, None] * math.prod(pooling.rates.shape[2:])
        windows = pooling.windows.T
        fields = np.where(windows == PADDING, PADDING, channel_starts + windows).reshape(-1, windows.shape[1])
        wiring = Wiring(fields.shape[1], 1, identity, 1, torch.from_numpy(fields))
        synapses = self.create_synapses(name, source, target, wiring)
        self._set_amounts(synapses, source, read_per_neuron(source, pooling.values))
        rates = self.context.create_private_array(name, "rates")
        synapses.before = synapses.before or Stage()
        synapses.before.writes[rates] = read_per_neuron(source, pooling.rates)
        synapses.pooling = rates, Stage()
        self.projections.append(Projection(key, synapses, source))
        return create_leaf("array", synapses.destination)

    def create_synapses(self, name: str, source: NeuronFrame, target: NeuronFrame, wiring: Wiring) -> Synapses:
        bindings = self.context.bindings
        is_drawn = source.name == self.context.drawn_layer
        synapses = Synapses(
            name,
            None if is_drawn else source.layer,
            target.layer,
            wiring.positions,
            wiring.inputs,
            wiring.features,
            wiring.banks,
            features_first=wiring.features_first and wiring.positions > 1 < wiring.features,
            current=Array(f"current_{name}", Scope.PRIVATE),
        )
        fields = torch.arange(wiring.inputs)[None] if wiring.fields is None else wiring.fields.cpu()
        padded = torch.nn.functional.pad(fields, (0, synapses.field_stride - wiring.inputs), value=PADDING)
        synapses.fields = bindings.add_constant(f"{name}_fields", padded.int())
        if not is_drawn and wiring.fields is not None:
            entries = (fields >= 0).nonzero()
            inputs, order = fields[fields >= 0].sort(stable=True)
            starts = torch.searchsorted(inputs, torch.arange(source.layer.size + 1))
            synapses.spread = (
                bindings.add_constant(f"{name}_starts", starts.int()),
                bindings.add_constant(f"{name}_entries", entries[order].int()),
            )
        return synapses


def _separate_factors(product: Node) -> dict[str, Node]:
    """Return the factor of the source, of the synapse and of the target. Scalars go with the last."""
    factors: dict[str, list[Node]] = {"pre": [], "array": [], "post": []}
    pending = [product]
    while pending:
        node = pending.pop()
        kinds = {each.operation for each in walk([node])} & factors.keys()
        if len(kinds) <= 1:
            factors[kinds.pop() if kinds else "post"].append(node)
        elif node.operation == "mul":
            pending += node.arguments
        elif node.operation == "truediv" and node.arguments[0] is not ONE:
            pending += [node.arguments[0], apply("truediv", ONE, node.arguments[1])]
        elif node.operation == "where" and node.arguments[2] is ZERO and node.arguments[1] is not ONE:
            pending += [as_number(node.arguments[0]), node.arguments[1]]
        else:
            raise FusionError("it sums over neurons, other than spikes times weights")
    return {kind: reduce(partial(apply, "mul"), nodes, ONE) for kind, nodes in factors.items()}


def _unwrap(node: Node) -> Node:
    """Return an expression of one side's leaves in that side's neuron frame."""
    return map_leaves(node, lambda each: each.detail if each.operation in ("pre", "post") else each)
