"""Give a state that steps replace a new tensor before each launch, since someone may be keeping the old one."""

import sys
import weakref
from collections.abc import Callable

import torch

from emospike.snn.fusion.tracing.namespaces import Namespace, Slot


def _count_owners(read: Callable[[], torch.Tensor]) -> tuple[int, int]:
    """Return the number of references to the tensor that `read` returns, and to its storage."""
    return sys.getrefcount(read()), torch._C._storage_Use_Count(read().untyped_storage()._cdata)


# The counts for a tensor that one slot holds and nothing else does. They depend on the versions of Python and torch.
_SOLE_OWNER = _count_owners(Slot(Namespace({"tensor": torch.empty(1)}, "", ""), "tensor").create_reader())


class Renewal:
    """The tensor from the previous launch is reused if nothing else refers to it, which saves a copy."""

    def __init__(self, slots: list[Slot]) -> None:
        self._slots = slots
        self._read = slots[0].create_reader()
        self._previous: Callable[[], torch.Tensor | None] = lambda: None
        self._address = 0

    def renew(self) -> None:
        read = self._read
        is_previous = read() is self._previous() and read().data_ptr() == self._address
        if is_previous and _count_owners(read) == _SOLE_OWNER:
            return
        tensor = read().clone()
        if type(read()) is torch.nn.Parameter:
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        for namespace, key in self._slots:
            namespace.mapping[key] = tensor
        self._previous = weakref.ref(tensor)
        self._address = tensor.data_ptr()
