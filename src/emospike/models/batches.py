"""Padded batches of 2-D encodings, transfers to a device, and torch's settings for reproducible computation."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from emospike.utils.devices import use_deterministic_algorithms
from emospike.utils.threads import limit_blas_threads


class Batch(NamedTuple):
    """Encodings of one height. `columns` is (samples, max width, height), zero-padded beyond each of `widths`."""

    columns: torch.Tensor
    widths: tuple[int, ...]


def upload_batch(arrays: Sequence[np.ndarray], device: torch.device | str) -> Batch:
    """Pad the (height, width) `arrays` to one width, and copy them to `device` in one transfer."""
    widths = tuple(array.shape[1] for array in arrays)
    columns = np.zeros((len(arrays), max(widths), len(arrays[0])), np.float32)
    for padded, array in zip(columns, arrays, strict=True):
        padded[: array.shape[1]] = array.T
    return Batch(send_array(columns, device), widths)


def send_array(array: np.ndarray, device: torch.device | str) -> torch.Tensor:
    """Return `array` as a contiguous tensor on `device`. Floating-point values become float32."""
    dtype = np.float32 if array.dtype.kind == "f" else None
    return torch.from_numpy(np.ascontiguousarray(array, dtype)).to(device)


def send_arrays(arrays: Mapping[str, np.ndarray], device: torch.device | str) -> dict[str, torch.Tensor]:
    """Return `arrays` as contiguous tensors on `device`. Unlike `send_array`, this keeps every dtype."""
    return {name: torch.from_numpy(np.ascontiguousarray(array)).to(device) for name, array in arrays.items()}


def is_gpu(device: torch.device | str) -> bool:
    """Return whether `device` is a GPU, which needs large batches.

    A CPU gets small batches, which fit in its cache and make a sample's rounding independent of the other samples.
    """
    return torch.device(device).type != "cpu"


def has_bfloat16(device: torch.device | str) -> bool:
    """Return whether `device` has native bfloat16 arithmetic."""
    return is_gpu(device) or bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def split_by_padded_size(sizes: Sequence[int], max_padded_size: int) -> list[slice]:
    """Split `sizes` into slices whose length × largest size is at most `max_padded_size`, or whose length is 1."""
    spans = []
    start = 0
    max_size = 0
    for index, size in enumerate(sizes):
        max_size = max(max_size, size)
        if index > start and max_size * (index - start + 1) > max_padded_size:
            spans.append(slice(start, index))
            start = index
            max_size = size
    spans.append(slice(start, len(sizes)))
    return spans


@contextmanager
def use_torch_settings(device: str, thread_count: int) -> Iterator[None]:
    """Compute on `device` deterministically, without gradients, on `thread_count` torch threads and one BLAS thread."""
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        with limit_blas_threads(), use_deterministic_algorithms(device), torch.no_grad():
            yield
    finally:
        torch.set_num_threads(previous_thread_count)


class FittedModule(torch.nn.Module):
    """A module whose `tensors` are fitted without gradients, and held as float32 buffers."""

    def __init__(self, **tensors: torch.Tensor | np.ndarray) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, torch.as_tensor(tensor).float().contiguous())

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return the buffers by name, as they are saved."""
        return {name: tensor.numpy(force=True) for name, tensor in self.named_buffers()}
