"""Encoded training samples, kept in a GPU's memory when they fit."""

from collections.abc import Sequence

import numpy as np
import torch

from emospike.utils.threads import split_range

# The fraction of a GPU's free memory that the samples may take.
MAX_MEMORY_FRACTION = 0.5
# Samples per transfer, which bounds the extra memory on the host.
UPLOAD_SAMPLE_COUNT = 256


class SampleStore:
    """Holds arrays that differ only in length, and gathers items along their first axis.

    A gather has two halves, `select` on the host and `load` on the device. If the samples are on the device, only
    indices pass from one to the other; otherwise the items do.
    """

    def __init__(self, samples: Sequence[np.ndarray], device: torch.device) -> None:
        self.samples = samples
        self.lengths = np.array([len(sample) for sample in samples])
        self.offsets = np.cumsum(self.lengths) - self.lengths
        byte_count = sum(sample.nbytes for sample in samples)
        self.device_items = self._upload(device) if fits_on_gpu(byte_count, device) else None

    def select(self, rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Return the argument of `load` for the items `indices[i]` of each sample `rows[i]`."""
        if self.device_items is not None:
            return self.offsets[rows, None] + indices
        return np.stack([self.samples[row][row_indices] for row, row_indices in zip(rows, indices, strict=True)])

    def load(self, selection: torch.Tensor) -> torch.Tensor:
        """Return the (rows, indices, ...) items as float32."""
        return (selection if self.device_items is None else self.device_items[selection]).float()

    def _upload(self, device: torch.device) -> torch.Tensor:
        first_sample = self.samples[0]
        dtype = getattr(torch, np.result_type(*{sample.dtype for sample in self.samples}).name)
        items = torch.empty(int(self.lengths.sum()), *first_sample.shape[1:], dtype=dtype, device=device)
        for span in split_range(len(self.samples), UPLOAD_SAMPLE_COUNT):
            chunk = torch.from_numpy(np.concatenate(self.samples[span]))
            items.narrow(0, int(self.offsets[span.start]), len(chunk)).copy_(chunk)
        return items


def fits_on_gpu(byte_count: int, device: torch.device) -> bool:
    """Return whether `device` is a GPU with enough free memory for `byte_count` bytes of samples."""
    return device.type == "cuda" and byte_count <= MAX_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
