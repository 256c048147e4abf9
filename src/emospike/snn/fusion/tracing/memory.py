"""The tensors that traced code holds, and the symbolic contents behind them.

The code runs on the network's own objects, but no torch function touches their tensors. Each result is a placeholder
tensor of the right shape and type, and `Memory` maps real tensors and placeholders alike to their contents.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from emospike.errors import FusionError
from emospike.snn.fusion.tracing.invariants import Invariant, derive_invariant
from emospike.snn.fusion.tracing.namespaces import Namespace, Slot
from emospike.snn.fusion.tracing.symbolic import Shape, Source, SymbolicTensor, call_torch

STATE_DTYPES = (torch.float32, torch.bool, torch.uint8)
Rearrangement = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class Writes:
    """The slots that traced code has assigned a new tensor to, and those whose tensor it has modified in place."""

    rebound: set[Slot] = field(default_factory=set)
    modified: set[Slot] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.rebound) + len(self.modified)


@dataclass(eq=False)
class State:
    """A tensor that steps change, and the `slots` that hold it."""

    slots: list[Slot]
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    is_rebound: bool
    is_modified: bool
    versions: list["Version"] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.slots[0].label

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def add_version(self, definition: SymbolicTensor | None, phase: Any) -> "Version":
        self.versions.append(Version(self, definition, phase))
        return self.versions[-1]


class Version(Source):
    """The value that `phase` gives `state`, or without one its value when the step begins."""

    def __init__(self, state: State, definition: SymbolicTensor | None, phase: Any) -> None:
        self.state = state
        self.definition = definition
        self.phase = phase
        self.shape = state.shape
        self.dtype = state.dtype
        self.label = state.label


@dataclass(eq=False)
class Buffer:
    """The storage that views share. `slots` hold it when the step begins."""

    content: Any
    shape: Shape
    slots: list[Slot] = field(default_factory=list)
    # Set if another tensor shares it in a way that isn't tracked.
    is_read_only: bool = False


class View(NamedTuple):
    """`tensor` is `buffer` after `rearrangements`. `layout` is an uninitialised CPU tensor with the real strides."""

    tensor: torch.Tensor
    buffer: Buffer
    rearrangements: tuple[Rearrangement, ...] = ()
    layout: torch.Tensor | None = None


def get_memory_key(tensor: torch.Tensor) -> Any:
    """Return a key that is equal for the same view of the same memory."""
    if tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def get_symbolic(content: Any) -> SymbolicTensor:
    if isinstance(content, Invariant):
        return content.symbolic
    if not isinstance(content, SymbolicTensor):
        raise FusionError("it uses a tensor whose size depends on the data")
    return content


def rearrange(content: Any, function: Rearrangement) -> Any:
    if not isinstance(content, Invariant):
        return get_symbolic(content).rearrange(function)
    return derive_invariant(function, (content,), {}, lambda: content.symbolic.rearrange(function))


class Memory:
    """`states` are the tensors in `writes`. `used_groups` has the slots of each other tensor that the code has used."""

    def __init__(self, tensor_slots: Iterable[Slot], writes: Writes) -> None:
        self.writes = writes
        self.states: list[State] = []
        self.used_groups: list[list[Slot]] = []
        self.buffers: list[Buffer] = []
        self._views_by_id: dict[int, View] = {}
        self._placeholders: dict[int, View] = {}
        self._groups: dict[Any, list[Slot]] = defaultdict(list)
        self._group_buffers: dict[Any, Buffer] = {}
        self._state_slots: list[list[Slot]] = []
        for slot in tensor_slots:
            self._groups[get_memory_key(slot.get())].append(slot)
        for slots in self._groups.values():
            if writes.modified.isdisjoint(slots):  # without a change in place, sharing a tensor has no effect
                self._state_slots += [[slot] for slot in slots if slot in writes.rebound]
                slots[:] = [slot for slot in slots if slot not in writes.rebound]
            else:
                self._state_slots.append(slots.copy())

    def create_states(self) -> None:
        """Give each written tensor a symbolic first version. A slot that shares no writes gets a placeholder."""
        for slots in self._state_slots:
            tensor = slots[0].get()
            is_rebound = not self.writes.rebound.isdisjoint(slots)
            is_modified = not self.writes.modified.isdisjoint(slots)
            state = State(slots, tuple(tensor.shape), tensor.dtype, tensor.device, is_rebound, is_modified)
            self.states.append(state)
            _require_supported(state, tensor)
            buffer = self._add_buffer(state.add_version(None, None).read_all(), state.shape, slots)
            if is_modified:
                self._group_buffers[get_memory_key(tensor)] = buffer
                continue
            placeholder = self._add_placeholder(buffer, state.shape, state.dtype, state.device)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            slots[0].namespace.write(
                slots[0].key, torch.nn.Parameter(placeholder, False) if is_parameter else placeholder
            )

    def create_tensor(self, content: Any, shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return self._add_placeholder(self._add_buffer(content, shape), shape, dtype, device)

    def create_rearranged(self, tensor: torch.Tensor, original: Rearrangement, function: Rearrangement) -> torch.Tensor:
        """Return `original(tensor)`, which shares its buffer if it does in torch. `function` takes any strides."""
        view = self.get_view(tensor)
        content = view.buffer.content
        layout = view.layout if view.layout is not None else _create_layout(view)
        new_layout = call_torch(original, layout)
        shape = tuple(new_layout.shape)
        if new_layout.untyped_storage().data_ptr() != layout.untyped_storage().data_ptr():
            return self.create_tensor(rearrange(self.read(tensor), function), shape, tensor.dtype, tensor.device)
        if not isinstance(content, Invariant):
            get_symbolic(content)
        is_identity = new_layout.shape == layout.shape and new_layout.stride() == layout.stride()
        rearrangements = view.rearrangements if is_identity else (*view.rearrangements, function)
        return self._add_placeholder(view.buffer, shape, tensor.dtype, tensor.device, rearrangements, new_layout)

    def replace_content(self, view: View, content: SymbolicTensor) -> None:
        """Set what `view` shows, which must be all of its buffer."""
        view.buffer.content = _restore_layout(content, view) if view.rearrangements else content

    def get_view(self, tensor: torch.Tensor) -> View:
        if id(tensor) not in self._views_by_id:
            key = get_memory_key(tensor)
            if isinstance(key, tuple) and key[0] in self._placeholders:  # `Parameter` wraps a placeholder unseen
                self._views_by_id[id(tensor)] = self._placeholders[key[0]]._replace(tensor=tensor)
            else:
                self._views_by_id[id(tensor)] = View(tensor, self._get_real_buffer(tensor, key))
        return self._views_by_id[id(tensor)]

    def read(self, tensor: torch.Tensor) -> Any:
        view = self.get_view(tensor)
        content = view.buffer.content
        for function in view.rearrangements:
            content = rearrange(content, function)
        return content

    def write(self, tensor: torch.Tensor, content: Any) -> None:
        """Modify `tensor` in place."""
        view = self.get_view(tensor)
        buffer = view.buffer
        self.writes.modified.update(buffer.slots)
        if buffer.is_read_only:
            raise FusionError("it modifies a tensor whose memory is shared with another tensor")
        if not view.rearrangements:
            buffer.content = content
        elif isinstance(content, Invariant) and isinstance(buffer.content, Invariant):
            buffer.content = derive_invariant(_write_through, (buffer.content, view.rearrangements, content), {})
        else:
            self.replace_content(view, get_symbolic(content))

    def _get_real_buffer(self, tensor: torch.Tensor, key: Any) -> Buffer:
        if key not in self._group_buffers:
            slots = self._groups.get(key)
            if slots:
                buffer = self._add_buffer(Invariant.from_slot(slots[0]), tuple(tensor.shape), slots)
            else:  # made by a function that torch doesn't report, such as `from_numpy`
                slots = [Slot(Namespace({"tensor": tensor}, "", "a"), "tensor")]
                buffer = self._add_buffer(Invariant.from_constant(tensor), tuple(tensor.shape))
                buffer.is_read_only = True
            self.used_groups.append(slots)
            self._group_buffers[key] = buffer
            if tensor.requires_grad:
                raise FusionError(f"`{slots[0].label}` requires a gradient")
        return self._group_buffers[key]

    def _add_buffer(self, content: Any, shape: Shape, slots: Iterable[Slot] = ()) -> Buffer:
        self.buffers.append(Buffer(content, shape, list(slots)))
        return self.buffers[-1]

    def _add_placeholder(
        self, buffer: Buffer, shape: Shape, dtype: torch.dtype, device: torch.device, *view_fields: Any
    ) -> torch.Tensor:
        placeholder = torch.empty((), dtype=dtype, device=device).expand(shape)
        view = self._views_by_id[id(placeholder)] = View(placeholder, buffer, *view_fields)
        self._placeholders[placeholder.data_ptr()] = view
        return placeholder


def _require_supported(state: State, tensor: torch.Tensor) -> None:
    problem = None
    if tensor.layout != torch.strided:
        problem = "is a sparse tensor"
    elif tensor.dtype not in STATE_DTYPES:
        problem = f"changes and is {tensor.dtype}, not float32, bool or uint8"
    elif tensor.requires_grad:
        problem = "requires a gradient"
    elif not tensor.numel() or not all(slot.namespace.is_mutable for slot in state.slots):
        problem = "changes, and is empty or in a tuple"
    if problem:
        raise FusionError(f"{state.slots[0].namespace.owner}: `{state.label}` {problem}")


def _create_layout(view: View) -> torch.Tensor:
    tensor = view.tensor
    is_real = view.buffer.slots and tensor.layout == torch.strided and any(tensor.stride())
    if is_real:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=torch.bool, device="cpu")
    return torch.empty(tensor.shape, dtype=torch.bool, device="cpu")


def _write_through(base: torch.Tensor, rearrangements: tuple[Rearrangement, ...], values: torch.Tensor) -> torch.Tensor:
    result = view = base.clone()
    for function in rearrangements:
        view = function(view)
    if view.untyped_storage().data_ptr() != result.untyped_storage().data_ptr():
        raise FusionError("it modifies a view of a tensor that is not contiguous")
    view.copy_(values)
    return result


def _restore_layout(content: SymbolicTensor, view: View) -> SymbolicTensor:
    """Return the buffer's content, given that of `view`, which must show each element once."""
    size = math.prod(view.buffer.shape)
    if content.size == size:
        positions = torch.arange(size, device="cpu").view(view.buffer.shape)
        for function in view.rearrangements:
            positions = function(positions)
        if positions.is_contiguous():
            return content.reshape(*view.buffer.shape)
        inverse = np.full(size, -1)
        inverse[positions.numpy().ravel()] = np.arange(size)
        if inverse.min() >= 0:
            return content.reshape(size).take(inverse.reshape(view.buffer.shape))
    raise FusionError("it assigns to part of a tensor")
