"""Lower symbolic tensors to arithmetic on one neuron of a layer."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from emospike.errors import FusionError
from emospike.kernels.ir.expressions import Node, apply, as_number, create_leaf
from emospike.kernels.ir.plan import Scope
from emospike.snn.fusion.lowering.context import Context, Time
from emospike.snn.fusion.lowering.indices import (
    FEATURE_AXIS,
    INPUT_AXIS,
    POSITION_AXIS,
    SAMPLE_AXIS,
    create_reader,
    expand_terms,
    get_frame_shape,
    is_same_index,
)
from emospike.snn.fusion.tracing.invariants import Invariant
from emospike.snn.fusion.tracing.memory import Version
from emospike.snn.fusion.tracing.symbolic import (
    PADDING,
    Access,
    RandomDraw,
    Reduction,
    StepInput,
    SymbolicTensor,
    get_bare_access,
    inline_access,
    map_accesses,
)

PER_SAMPLE = (Scope.SAMPLE, Scope.PRIVATE)


@dataclass(eq=False)
class NeuronFrame:
    """A pass at `time` over the layer `name`, with the axes (sample, bank, row in the bank, 1, neuron in the row).

    `inlined` versions are not stored by then. A layer's own step also has `project`, which lowers a projection into it.
    """

    context: Context
    name: str
    time: Time
    description: str
    inlined: set[Version] = field(default_factory=set)
    project: Callable[["NeuronFrame", Access], Node] | None = None

    def __post_init__(self) -> None:
        layer = self.layer = self.context.layers[self.name]
        batch_size = self.context.batch_size
        self.shape = batch_size, layer.rows // layer.bank_rows, layer.bank_rows, 1, layer.width
        self.bank_shape = 1, layer.rows // layer.bank_rows, 1, 1, layer.width
        self.neuron_index = np.arange(batch_size * layer.size).reshape(self.shape)
        self._sample_indices = np.arange(batch_size).reshape(-1, 1, 1, 1, 1)
        self._resolved: dict[tuple[Access, bool], Node] = {}

    def lower_version(self, version: Version) -> Node:
        """Return the number that is stored for `version`, and record the write."""
        assert version.definition
        self.context.add_write(self.time, version)
        is_shared = self.context.neuron_states[version.state].array.scope is Scope.BANK
        shape = (1,) * 5 if version.size == 1 else self.bank_shape if is_shared else self.shape
        return as_number(self.lower(version.definition.reshape(*shape).node, is_shared))

    def lower(self, node: Node, is_shared: bool = False) -> Node:
        """`is_shared` says that the result is for a whole bank, so that it may sum over samples and rows."""
        return map_accesses(node, lambda access: self.resolve(access, is_shared))

    def resolve(self, access: Access, is_shared: bool = False) -> Node:
        if (access, is_shared) not in self._resolved:
            self._resolved[access, is_shared] = self._resolve(access, is_shared)
        return self._resolved[access, is_shared]

    def _resolve(self, access: Access, is_shared: bool) -> Node:
        source = access.source
        if isinstance(source, Invariant):
            return self._resolve_invariant(access, source)
        if isinstance(source, Version) and source in self.inlined:
            assert source.definition
            definition = inline_access(access, source.definition, 0, get_frame_shape(access))
            return as_number(self.lower(definition.node, is_shared))
        if isinstance(source, Version):
            return self._resolve_version(access, source)
        if isinstance(source, Reduction) and (node := self._resolve_sum(access, is_shared)):
            return node
        if is_shared and self.shape != self.bank_shape:
            raise FusionError(f"a value that samples share depends on {source.label}")
        if isinstance(source, StepInput):
            return self._resolve_input(access, source)
        if isinstance(source, RandomDraw):
            if source.layer_name != self.name or not self.is_per_neuron(access):
                raise FusionError("it draws random numbers other than one for each sample and neuron")
            return create_leaf("random", source.index)
        if self.project is None:
            raise FusionError("it sums over neurons")
        return self.resolve(access) if is_shared else self.project(self, access)

    def is_per_neuron(self, access: Access) -> bool:
        return access.source.size == self.neuron_index.size and is_same_index(
            access.get_flat_index(), self.neuron_index
        )

    def _resolve_invariant(self, access: Access, invariant: Invariant) -> Node:
        if access.is_uniform:
            return resolve_scalar(self.context, access, invariant)
        shape = get_frame_shape(access)
        if shape[SAMPLE_AXIS] > 1:
            scope, shape = Scope.SAMPLE, self.shape
        elif shape[POSITION_AXIS] > 1:
            scope, shape = Scope.NEURON, (1, *self.shape[1:])
        else:
            scope, shape = Scope.BANK, self.bank_shape
        bindings = self.context.bindings
        read = create_reader(invariant.read, access, shape, bindings.device, torch.float32)
        return create_leaf("array", bindings.add_array(invariant.label, scope, read))

    def _resolve_version(self, access: Access, version: Version) -> Node:
        context = self.context
        if version.state not in context.neuron_states:
            raise FusionError(f"it reads `{version.label}`, which changes, outside a projection")
        name, array = context.neuron_states[version.state]
        index = access.get_flat_index()
        if array.scope in PER_SAMPLE and self.is_per_neuron(access):
            if name != self.name and self._is_sent(version, name):
                return as_number(create_leaf("spiked", context.layers[name].name))
            node = create_leaf("array", array)
        elif (
            array.scope in PER_SAMPLE and context.layers[name].size == 1 and is_same_index(index, self._sample_indices)
        ):
            node = create_leaf("total", array)
        elif array.scope is Scope.BANK and name == self.name and is_same_index(index, self._get_bank_index(version)):
            node = create_leaf("array", array)
        else:
            raise FusionError(f"it reads `{version.label}` at other neurons than its own, which is not element-wise")
        context.reads.append((self.time, version, self.description))
        return node

    def _get_bank_index(self, version: Version) -> np.ndarray:
        return np.arange(version.size).reshape(self.bank_shape if version.size > 1 else ())

    def _is_sent(self, version: Version, name: str) -> bool:
        """Return whether `version` is the bits that the layer `name` sends, in rows like this layer's."""
        other = self.context.layers[name]
        is_compatible = version.dtype == torch.bool and (other.rows, other.width) == (self.layer.rows, self.layer.width)
        return self.project is not None and is_compatible and version is self.context.get_sent_version(name, self.name)

    def _resolve_input(self, access: Access, source: StepInput) -> Node:
        bindings = self.context.bindings
        label = f"{self.layer.name}_{source.label}"
        if self.is_per_neuron(access) and source.dtype in (torch.bool, torch.uint8, torch.float32):
            kind = "floats" if source.dtype.is_floating_point else "bytes"
            return create_leaf("array", bindings.add_array(label, Scope.STEP, lambda: source.read().contiguous(), kind))
        is_per_sample = get_frame_shape(access)[SAMPLE_AXIS] > 1
        index = np.broadcast_to(access.get_flat_index(), self.shape if is_per_sample else (1, *self.shape[1:]))
        if (index == PADDING).any():
            raise FusionError("it pads its input")
        elements = torch.from_numpy(index.flatten()).to(bindings.device)

        def read() -> torch.Tensor:
            steps = source.read()
            return steps.reshape(len(steps), -1)[:, elements].float().contiguous()

        return create_leaf("array", bindings.add_array(label, Scope.STEP if is_per_sample else Scope.TIMED, read))

    def _resolve_sum(self, access: Access, is_shared: bool) -> Node | None:
        """Return a sum over a bank, over a row's spikes or over a layer, or None if it is none of those."""
        lengths = {SAMPLE_AXIS: self.shape[SAMPLE_AXIS], POSITION_AXIS: self.shape[POSITION_AXIS]}
        if is_shared and (terms := expand_terms(access, lengths)):
            return apply("sum", as_number(self.lower(terms)))
        assert isinstance(access.source, Reduction)
        term_count = access.source.term_count
        if not get_bare_access(access.source.body.node) or (is_shared and self.shape != self.bank_shape):
            return None
        terms = expand_terms(access, {INPUT_AXIS: term_count})
        term = get_bare_access(terms) if terms else None
        if (
            not term
            or not isinstance(version := term.source, Version)
            or version.state not in self.context.neuron_states
        ):
            return None
        name, array = self.context.neuron_states[version.state]
        index = term.get_flat_index()
        is_row = term_count == self.layer.width and self._is_sent(version, name)
        if is_row and is_same_index(index, self.neuron_index.swapaxes(INPUT_AXIS, FEATURE_AXIS)):
            return create_leaf("spikes_in_row", self.context.layers[name].name)
        is_overwritten = (
            self.project and name != self.name and version is self.context.get_sent_version(name, self.name)
        )
        is_whole_layer = term_count == self.context.layers[name].size and array.scope in PER_SAMPLE
        if is_overwritten or version in self.inlined or not is_whole_layer:
            return None
        if not is_same_index(index, self._sample_indices * term_count + np.arange(term_count)[:, None]):
            return None
        self.context.reads.append((self.time, version, self.description))
        return create_leaf("total", array)


def resolve_scalar(context: Context, access: Access, invariant: Invariant) -> Node:
    """Return the kernel argument for one element of `invariant`."""
    index = int(access.get_flat_index())
    if (invariant, index) not in context.scalars:
        read = invariant.read
        if index == PADDING:
            raise FusionError(f"it pads `{invariant.label}`")
        if invariant.size == 1:
            node = context.bindings.add_scalar(invariant.label, read)
        elif len(invariant.shape) == 1 and invariant.value.is_cpu and invariant.size <= 16:
            node = context.bindings.add_scalar(f"{invariant.label}{index}", lambda: read().tolist()[index])
        else:
            node = context.bindings.add_scalar(f"{invariant.label}{index}", lambda: read().reshape(-1)[index])
        context.scalars[invariant, index] = node
    return context.scalars[invariant, index]


def read_per_neuron(frame: NeuronFrame, tensor: SymbolicTensor) -> Node:
    """Lower a tensor that has one element for each sample and neuron."""
    if tensor.size != frame.neuron_index.size:
        raise FusionError(f"it pools a tensor of shape {tensor.shape}, not its source's neurons")
    return as_number(frame.lower(tensor.reshape(*frame.shape).node))
