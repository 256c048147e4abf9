"""Guard the shape and type of every tensor that a trace used, and which of them share memory."""

from collections.abc import Callable
from operator import call
from typing import NamedTuple

import torch

from emospike.snn.fusion.guards import Guards
from emospike.snn.fusion.tracing.memory import Memory, get_memory_key
from emospike.snn.fusion.tracing.namespaces import Slot


class _Group(NamedTuple):
    """The slots that hold one tensor, and what steps do to it."""

    slots: list[Slot]
    is_modified: bool = False
    is_rebound: bool = False


def guard_tensors(guards: Guards, memory: Memory) -> str | None:
    """Add the guards. Returns a description if a tensor that is modified in place overlaps another one."""
    groups = [_Group(state.slots, state.is_modified, state.is_rebound) for state in memory.states]
    groups += map(_Group, memory.used_groups)
    for group in groups:
        for slot in group.slots:
            guards.add_form(slot.namespace.mapping, slot.key)
        if group.slots[0].get().layout != torch.strided:
            guards.add_check(lambda slot=group.slots[0]: (slot.get().layout, slot.get().device))  # type: ignore[misc]
    dense_groups = [group for group in groups if group.slots[0].get().layout == torch.strided]
    return guards.add_check(_AliasCheck(dense_groups).find_problem)


class _AliasCheck:
    """Compares the tensors' devices and memory only when their addresses have changed."""

    def __init__(self, groups: list[_Group]) -> None:
        self._groups = groups
        self._devices = [group.slots[0].get().device for group in groups]
        self._readers: list[Callable[[], torch.Tensor]] = []
        # A tensor that is only replaced may have a new address at every run. It matters only in modified storage.
        self._replaced_readers: list[Callable[[], torch.Tensor]] = []
        for group in groups:
            readers = self._replaced_readers if group.is_rebound and not group.is_modified else self._readers
            readers += [slot.create_reader() for slot in group.slots]
        self._addresses: list[int] | None = None
        self._modified_storages: set[int] = set()

    def find_problem(self) -> str | None:
        addresses = list(map(torch.Tensor.data_ptr, map(call, self._readers)))
        storages = map(torch.Tensor.untyped_storage, map(call, self._replaced_readers))
        if addresses == self._addresses and self._modified_storages.isdisjoint(map(_get_address, storages)):
            return None
        problem = self._compare_memory()
        self._addresses = None if problem else addresses
        modified = (group.slots[0].get() for group in self._groups if group.is_modified)
        self._modified_storages = {tensor.untyped_storage().data_ptr() for tensor in modified}
        return problem

    def _compare_memory(self) -> str | None:
        if [group.slots[0].get().device for group in self._groups] != self._devices:
            return "a tensor has moved to another device"
        spans = []
        for slots, is_modified, _ in self._groups:
            tensor = slots[0].get()
            if any(other.get() is not tensor and not _is_same_memory(other.get(), tensor) for other in slots[1:]):
                return f"`{slots[0].label}` is no longer the same tensor as `{slots[-1].label}`"
            extent = _get_extent(tensor)
            if is_modified and extent < tensor.nbytes:
                return f"{slots[0].namespace.owner}: elements of `{slots[0].label}` share their memory"
            spans.append((tensor.data_ptr(), tensor.data_ptr() + extent, is_modified, slots[0]))
        spans.sort(key=lambda span: span[0])
        for index, (_, stop, is_modified, slot) in enumerate(spans):
            for other_start, _, is_other_modified, other in spans[index + 1 :]:
                if other_start >= stop:
                    break
                if is_modified or is_other_modified:
                    return f"{slot.namespace.owner}: `{slot.label}` and `{other.label}` share memory that changes"
        return None


_get_address = torch.UntypedStorage.data_ptr


def _is_same_memory(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return get_memory_key(tensor) == get_memory_key(other)


def _get_extent(tensor: torch.Tensor) -> int:
    """Return the bytes from the first element of `tensor` to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last_offset + 1) * tensor.element_size()
