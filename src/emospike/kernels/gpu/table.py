"""The table of 64-bit slots through which a generated kernel gets its addresses, integers and floats.

Launches differ only in their tables, so a captured graph can be replayed with new tensors, and networks with the same
structure can share a launch, one row each.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from emospike.kernels.gpu import jit

# A float's slot may hold the address of a one-element tensor on the GPU, with the tag of its type in the top bits.
TAG_SHIFT = tl.constexpr(60)
FLOAT32_TAG, INT64_TAG = tl.constexpr(1), tl.constexpr(2)
_TAGS = {torch.float32: FLOAT32_TAG.value << TAG_SHIFT.value, torch.int64: INT64_TAG.value << TAG_SHIFT.value}
BLOCK = tl.constexpr(128)


class Table:
    """One row on the host. It keeps its tensors alive until it is deleted."""

    def __init__(
        self, slots: Mapping[str, int], number_readers: Mapping[str, Callable[[], Any]], device: torch.device
    ) -> None:
        self._slots = slots
        self._tensors: dict[str, torch.Tensor] = {}
        self.row = [0] * len(slots)
        self.scratch: torch.Tensor | None = None
        for name, read in number_readers.items():
            value = read()
            if isinstance(value, torch.Tensor) and value.is_cuda:  # reading it here would wait for the GPU
                is_usable = value.dtype in _TAGS and value.device == device
                value = self._tensors[name] = value if is_usable else value.to(device, torch.float32)
                self.row[slots[name]] = value.data_ptr() | _TAGS[value.dtype]
            else:
                self.row[slots[name]] = int(np.float32(float(value)).view(np.uint32))

    def update(self, arguments: Mapping[str, torch.Tensor | int]) -> None:
        """Fill the slots of those `arguments` that the kernel reads. Integers must be below 2⁶⁰."""
        for name, value in arguments.items():
            index = self._slots.get(name)
            if index is None:
                continue
            if isinstance(value, torch.Tensor):
                self._tensors[name] = value
                value = value.data_ptr()
            self.row[index] = value


def upload_tables(tables: list[Table], destination: torch.Tensor) -> torch.Tensor:
    """Copy the rows of `tables` into `destination` without waiting for the GPU, and return it."""
    rows = np.array([table.row for table in tables], np.int64).ravel()
    destination.copy_(torch.from_numpy(rows), non_blocking=True)
    if rows.max() >> TAG_SHIFT.value:
        program_count = triton.cdiv(len(rows), BLOCK.value)
        jit.launch_kernel(resolve_numbers, destination.device, program_count, destination, len(rows))
    return destination


@triton.jit(do_not_specialize=["slot_count"])
def resolve_numbers(table: tl.tensor, slot_count: tl.tensor) -> None:
    """Replace each tagged address in `table` by the float32 bits of the number there."""
    indices = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pointers = table + indices
    slots = tl.load(pointers, indices < slot_count, 0)
    tags = slots >> TAG_SHIFT
    addresses = slots ^ (tags << TAG_SHIFT)
    floats = tl.load(addresses.to(tl.pointer_type(tl.float32)), tags == FLOAT32_TAG, 0.0)
    integers = tl.load(addresses.to(tl.pointer_type(tl.int64)), tags == INT64_TAG, 0)
    values = tl.where(tags == INT64_TAG, integers.to(tl.float32), floats)
    tl.store(pointers, values.to(tl.uint32, bitcast=True).to(tl.int64), tags != 0)
