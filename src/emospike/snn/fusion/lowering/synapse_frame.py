"""Lower symbolic tensors to arithmetic on one synapse."""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from emospike.errors import FusionError
from emospike.kernels.codegen.printer import FUNCTIONS, OPERATORS
from emospike.kernels.ir.expressions import Node, apply, as_number, create_leaf, walk
from emospike.kernels.ir.plan import Array, Scope
from emospike.snn.fusion.bindings import KernelBindings
from emospike.snn.fusion.lowering.context import Context
from emospike.snn.fusion.lowering.indices import (
    FEATURE_AXIS,
    INPUT_AXIS,
    POSITION_AXIS,
    SAMPLE_AXIS,
    create_reader,
    expand_terms,
    get_frame_shape,
    is_same_index,
    to_frame,
)
from emospike.snn.fusion.lowering.neuron_frame import NeuronFrame, resolve_scalar
from emospike.snn.fusion.tracing.invariants import Invariant
from emospike.snn.fusion.tracing.memory import State, Version
from emospike.snn.fusion.tracing.symbolic import (
    PADDING,
    Access,
    Reduction,
    SymbolicTensor,
    create_flat_access,
    get_bare_access,
    map_accesses,
)
from emospike.snn.wiring import Wiring, identity

# The operations that sum over an axis of the frame.
SUMS = {"sum_samples": SAMPLE_AXIS, "sum_positions": POSITION_AXIS}
_TORCH_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name, None) or operator.invert for name in FUNCTIONS},
    **{name: getattr(operator, name) for name in OPERATORS},
}


class SynapseFrame:
    """The synapses of `wiring`, with the axes (sample, bank, position in the bank, input, feature).

    A value of the source or the target becomes a `pre` or `post` leaf, whose detail is its node in that neuron frame.
    `arrays` has the array of each per-synapse state.
    """

    def __init__(
        self, context: Context, name: str, wiring: Wiring, weight_rank: int, source: NeuronFrame, target: NeuronFrame
    ) -> None:
        self.context = context
        self.name = name
        self.wiring = wiring
        self.sides = {"pre": source, "post": target}
        self.arrays: dict[State, Array] = {}
        self._weight_rank = weight_rank
        self._invariants: dict[Access, Node] = {}
        self.shape = context.batch_size, wiring.banks, wiring.positions // wiring.banks, wiring.inputs, wiring.features
        self.weight_shape = 1, wiring.banks, 1, wiring.inputs, wiring.features
        fields = np.arange(wiring.inputs) if wiring.fields is None else wiring.fields.cpu().numpy()
        targets: np.ndarray = np.arange(target.layer.size)
        targets = targets.reshape(wiring.features, -1).T if wiring.features_first else targets
        self.neurons = {
            "pre": fields.reshape(1, wiring.banks, -1, wiring.inputs, 1),
            "post": targets.reshape(1, wiring.banks, -1, 1, wiring.features),
        }

    @property
    def has_stock_wiring(self) -> bool:
        return self.wiring.view is not torch.t

    def with_wiring(self, wiring: Wiring) -> "SynapseFrame":
        return SynapseFrame(self.context, self.name, wiring, self._weight_rank, *self.sides.values())

    def from_target_frame(self, access: Access) -> Access:
        """Return the access of the target's neurons, in this frame."""
        target, wiring = self.sides["post"], self.wiring
        tensor = SymbolicTensor(create_leaf("element", access), target.shape)
        if wiring.features_first:
            tensor = tensor.reshape(self.shape[SAMPLE_AXIS], wiring.features, -1).rearrange(lambda x: x.mT)
        return tensor.reshape(*self.shape[:INPUT_AXIS], 1, wiring.features).node.detail

    def arrange(self, tensor: torch.Tensor) -> torch.Tensor:
        """Show a tensor that has the shape of the weights in the order (banks, inputs, features)."""
        return self.wiring.view(tensor[0] if tensor.ndim > self._weight_rank else tensor)

    def to_frame(self, tensor: SymbolicTensor) -> Node:
        """Return the node of a tensor that has an element for each synapse, or for each sample and synapse."""
        synapse_count = math.prod(self.weight_shape)
        if self.wiring.view is identity and tensor.size in (synapse_count, self.context.batch_size * synapse_count):
            return tensor.reshape(-1, *self.weight_shape[1:]).node
        if tensor.size != synapse_count:
            raise FusionError(f"it changes a tensor of shape {tensor.shape}, which fits no neurons or synapses")
        return tensor.rearrange(self.arrange).reshape(*self.weight_shape).node

    def get_array(self, state: State) -> Array:
        if state not in self.arrays:
            if state.dtype != torch.float32 or state.device != self.context.bindings.device:
                raise FusionError(f"`{state.label}` is not float32 on {self.context.bindings.device}")
            scope = Scope.SYNAPSE if state.size == math.prod(self.weight_shape) else Scope.SAMPLE_SYNAPSE
            self.arrays[state] = Array(self.context.bindings.create_name(self._get_label(state.label)), scope)
        return self.arrays[state]

    def bind_states(self) -> None:
        bindings = self.context.bindings
        for state, array in self.arrays.items():
            if state not in bindings.states:
                bindings.add_state(state, array, None if self.wiring.view is identity else self.arrange)
            elif bindings.states[state].array != array:
                raise FusionError(f"it shares `{state.label}`, which changes, with another projection")

    def lower(self, node: Node, is_projection: bool = False) -> Node:
        return map_accesses(node, lambda access: self._resolve(access, is_projection))

    def _get_label(self, label: str) -> str:
        """The first per-synapse array is the weights."""
        return f"{self.name}_{label.rpartition('.')[2] if self.arrays or self._invariants else 'w'}"

    def _resolve(self, access: Access, is_projection: bool) -> Node:
        source = access.source
        shape = get_frame_shape(access)
        if isinstance(source, Invariant):
            if access.is_uniform:
                return resolve_scalar(self.context, access, source)
            is_shared = shape[SAMPLE_AXIS] == shape[POSITION_AXIS] == 1
            if is_shared and not (is_projection and shape[FEATURE_AXIS] < self.wiring.features):
                return self._resolve_invariant(access, source)
        elif isinstance(source, Version) and source.state not in self.context.neuron_states:
            if source is not source.state.versions[0] or self.to_frame(source.read_all()).detail is not access:
                raise FusionError(f"it reads `{source.label}` at other synapses, or after another part has changed it")
            return create_leaf("array", self.get_array(source.state))
        elif isinstance(source, Reduction) and not is_projection and (node := self._resolve_sum(access)):
            return node
        for side in self._order_sides(source, is_projection):
            if neuron_access := self._to_neuron_access(access, side):
                with suppress(FusionError):
                    return create_leaf(side, self.sides[side].resolve(neuron_access))
        if isinstance(source, Invariant) and shape[SAMPLE_AXIS] == shape[POSITION_AXIS] == 1:
            return self._resolve_invariant(access, source)
        if isinstance(source, Reduction):
            raise FusionError("it sums over neurons or synapses, other than over samples and shared positions")
        raise FusionError(f"it pairs a synapse with elements of `{source.label}` that are not its own two neurons'")

    def _order_sides(self, source: Any, is_projection: bool) -> list[str]:
        home = self.context.neuron_states.get(source.state) if isinstance(source, Version) else None
        is_pre = home.layer_name == self.sides["pre"].name if home else is_projection
        return ["pre", "post"] if is_pre else ["post", "pre"]

    def _resolve_invariant(self, access: Access, invariant: Invariant) -> Node:
        if access not in self._invariants:
            bindings = self.context.bindings
            read = create_reader(invariant.read, access, self.weight_shape, bindings.device, torch.float32)
            if not invariant.roots and invariant.value.device != bindings.device:
                read = cache(read)
            self._invariants[access] = create_leaf(
                "array", bindings.add_array(self._get_label(invariant.label), Scope.SYNAPSE, read)
            )
        return self._invariants[access]

    def _resolve_sum(self, access: Access) -> Node | None:
        """Return a sum over samples, over shared positions or over both, or None if it is none of those."""
        long_sums = [name for name, axis in SUMS.items() if self.shape[axis] > 1]
        problem = None
        for names in [long_sums, *([name] for name in long_sums if len(long_sums) > 1)]:
            terms = expand_terms(access, {SUMS[name]: self.shape[SUMS[name]] for name in names}) if names else None
            if terms is None:
                continue
            try:
                node = as_number(self.lower(terms))
            except FusionError as error:
                problem = problem or error
                continue
            for name in reversed(names):
                node = apply(name, node)
            return node
        assert isinstance(access.source, Reduction)
        if problem and not get_bare_access(access.source.body.node):
            raise problem
        return None

    def _to_neuron_access(self, access: Access, side: str) -> Access | None:
        """Return the access in the frame of one side's neurons that gives the same elements, if there is one."""
        frame, neurons = self.sides[side], self.neurons[side]
        if get_frame_shape(access)[FEATURE_AXIS if side == "pre" else INPUT_AXIS] > 1:
            return None
        index = to_frame(access.get_flat_index())
        sample_count = len(index)
        index = np.broadcast_to(index, (sample_count, *neurons.shape[1:])).reshape(sample_count, -1)
        neurons = neurons.ravel()
        is_connected = neurons != PADDING
        # A neuron that no synapse reads keeps its own element.
        table = np.arange(sample_count * frame.layer.size).reshape(sample_count, -1) % access.source.size
        table[:, neurons[is_connected]] = index[:, is_connected]
        if not is_same_index(index, np.where(is_connected, table[:, neurons], PADDING)) or table.min() == PADDING:
            return None
        return create_flat_access(access.source, table.reshape(sample_count, *frame.shape[1:])).detail


def create_evaluator(node: Node, bindings: KernelBindings) -> Callable[[], torch.Tensor]:
    """Return a function that computes `node`, an expression of per-synapse arrays and scalars, on the host."""
    nodes = list(walk([node]))
    readers = {each: bindings.get_reader(each.detail) for each in nodes if each.operation == "array"}

    def evaluate() -> torch.Tensor:
        values = {each: read().reshape(-1) for each, read in readers.items()}
        for each in nodes:
            if each.arguments:
                values[each] = _TORCH_FUNCTIONS[each.operation](*(values[argument] for argument in each.arguments))
            elif each not in values:
                number = each.detail if each.is_constant else bindings.scalars[each.detail]()
                dtype = torch.bool if each.is_mask else torch.float32
                values[each] = torch.as_tensor(number).to(bindings.device, dtype, non_blocking=True).reshape(())
        return values[node]

    return evaluate
