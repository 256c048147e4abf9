"""Contrast coding: small patches at several scales, each divided by its contrast and split into on and off inputs."""

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from emospike.encoders.registry import Encoder, register
from emospike.errors import EmospikeError
from emospike.utils.settings import Settings

if TYPE_CHECKING:
    import torch

Pair = tuple[PositiveInt, PositiveInt]


class PatchSettings(Settings):
    patch: Pair = (5, 5)
    """A patch's size. In pixels or bands × frames."""
    stride: Pair = (2, 2)
    """The step from one patch to the next. In pixels or bands × frames."""
    scales: tuple[Pair, ...] = Field(((1, 1),), min_length=1)
    """A pair for each size of patch: how many pixels are averaged into one, down and across."""
    contrast_floor: PositiveFloat = 0.01
    """What is added to a patch's power before it is divided by the root of that."""
    centre: bool = True
    """Whether a patch's mean is subtracted."""

    @field_validator("patch", "stride", mode="before")
    @classmethod
    def _expand_to_pair(cls, size: object) -> object:
        return (size, size) if isinstance(size, int) else size


@register("contrast")
class Contrast(Encoder, PatchSettings):
    """Returns (positions, inputs). Each position has one row for each scale: on inputs, and then off inputs.

    With `along_time`, the positions are the time steps of a spectrogram, and each range of bands has separate rows.
    """

    along_time: bool = False
    """Whether the input is a spectrogram, whose ranges of bands each get their own rows."""

    def __call__(self, sample: np.ndarray) -> np.ndarray:
        import torch

        extractor = PatchExtractor(self, len(sample))
        columns = torch.tensor(sample, dtype=torch.float32).T[None]
        width = sample.shape[1]
        _, grid_width = extractor.grid(width)
        patches = extractor.patches(columns, (width,), slice(0, grid_width))
        return split_on_off(patches.mT)[0].flatten(1).numpy()


class PatchExtractor:
    """Extracts the patches that `code` describes from batches of samples of one `height`, on any device.

    `tall` and `wide` are a patch's height and width, and `rows` is the number of patches at each position.
    """

    def __init__(self, code: Contrast, height: int) -> None:
        self.code = code
        self.tall, self.wide = code.patch
        vertical_stride, self._horizontal_stride = code.stride
        self._grid_height = 1 if code.along_time else max(height - self.tall, 0) // vertical_stride + 1
        self._horizontal_scales = tuple(horizontal for _, horizontal in code.scales)
        # Dividing the matrices by the horizontal scale converts the sums of adjacent columns to means.
        self._matrices = [
            _create_sampling_matrix(code, height, vertical) / horizontal for vertical, horizontal in code.scales
        ]
        self._device_matrices: dict[torch.device, list[torch.Tensor]] = {}
        self.rows = sum(map(len, self._matrices)) // (self.tall * self._grid_height)

    def grid(self, width: int) -> tuple[int, int]:
        """Return the number of patch positions, vertically and horizontally, in a sample of `width`."""
        return self._grid_height, max(width - self.wide, 0) // self._horizontal_stride + 1

    def patches(self, columns: "torch.Tensor", widths: tuple[int, ...], span: slice) -> "torch.Tensor":
        """Return the normalised patches in `span` of the grid's columns, as (batch, rows, patch size, positions).

        `columns` is a padded batch of shape (batch, max width, height), and `widths` holds each sample's width.
        """
        patches = self._extract_patches(columns, widths, span)
        patch_size = patches.shape[2]
        if self.code.centre:
            patches.sub_(patches.sum(dim=2, keepdim=True), alpha=1 / patch_size)
        power = (patches * patches).sum(dim=2, keepdim=True).div_(patch_size)
        return patches.mul_(power.add_(self.code.contrast_floor).rsqrt_())

    def _extract_patches(self, columns: "torch.Tensor", widths: tuple[int, ...], span: slice) -> "torch.Tensor":
        import torch

        batch_size, max_width, height = columns.shape
        first_column = span.start * self._horizontal_stride
        last_column = (span.stop - 1) * self._horizontal_stride
        indices, index_counts = _compute_column_indices(
            widths, max_width, first_column, last_column, self.wide, self._horizontal_scales
        )
        matrices = self._get_matrices(columns.device)
        gathered = columns.reshape(-1, height).index_select(0, torch.from_numpy(indices).to(columns.device))
        columns_by_scale = gathered.split_with_sizes(index_counts)

        grid_width = span.stop - span.start
        patches = columns.new_empty(batch_size, self.rows, self.tall, self.wide, self._grid_height, grid_width)
        lines_per_row = self.tall * self._grid_height
        first_row = 0
        for scale_columns, matrix, scale in zip(columns_by_scale, matrices, self._horizontal_scales, strict=True):
            if scale > 1:
                summed = scale_columns.view(scale, batch_size, -1, height).sum(dim=0)
            else:
                summed = scale_columns.view(batch_size, -1, height)
            lines = torch.bmm(matrix.expand(batch_size, -1, -1), summed.mT)
            line_length = lines.shape[2]
            # The strides of `lines` along each axis of `patches`.
            strides = (
                lines.stride(0),
                lines_per_row * line_length,
                self._grid_height * line_length,
                scale,
                line_length,
                self._horizontal_stride,
            )
            row_count = len(matrix) // lines_per_row
            destination = patches.narrow(1, first_row, row_count)
            destination.copy_(lines.as_strided(destination.shape, strides))
            first_row += row_count
        return patches.view(batch_size, self.rows, self.tall * self.wide, self._grid_height * grid_width)

    def _get_matrices(self, device: "torch.device") -> "list[torch.Tensor]":
        import torch

        if device not in self._device_matrices:
            self._device_matrices[device] = [torch.from_numpy(matrix).to(device) for matrix in self._matrices]
        return self._device_matrices[device]


def split_on_off(patches: "torch.Tensor") -> "torch.Tensor":
    """Split (batch, rows, positions, size) `patches` by sign into (batch, positions, rows, 2 × size) magnitudes."""
    import torch

    signed = patches.transpose(1, 2)
    output = signed.new_empty(*signed.shape[:3], 2, signed.shape[3])
    positive = torch.clamp(signed, min=0, out=output[..., 0, :])
    torch.sub(positive, signed, out=output[..., 1, :])
    return output.flatten(3)


@lru_cache(maxsize=256)
def _compute_column_indices(
    widths: tuple[int, ...],
    max_width: int,
    first_column: int,
    last_column: int,
    patch_width: int,
    scales: tuple[int, ...],
) -> tuple[np.ndarray, list[int]]:
    """Return indices into the flattened batch for the patches that start from `first_column` to `last_column`.

    Each scale has (neighbours, batch, columns) indices, whose neighbours are to be summed. Returns the concatenation
    of all scales' indices, and the number for each scale.
    """
    sample_widths = np.array(widths)[:, None]
    sample_offsets = max_width * np.arange(len(widths))[:, None]
    indices = []
    for scale in scales:
        extent = (patch_width - 1) * scale + 1
        padding = (extent - np.minimum(patch_width, sample_widths)) // 2
        centres = np.arange(first_column, last_column + extent) - padding
        neighbours = _compute_neighbour_indices(centres, scale, sample_widths - 1)
        indices.append((neighbours + sample_offsets).ravel())
    return np.concatenate(indices, dtype=np.int32), list(map(len, indices))


def _compute_neighbour_indices(centres: np.ndarray, count: int, max_index: int | np.ndarray) -> np.ndarray:
    """Return the `count` indices around each of `centres` on a new first axis, clamped to 0..`max_index`."""
    offsets = np.arange(-(count // 2), count - count // 2).reshape(-1, *[1] * centres.ndim)
    clamped_centres = np.minimum(np.maximum(centres, 0), max_index)
    return np.minimum(np.maximum(clamped_centres + offsets, 0), max_index)


def _create_sampling_matrix(code: Contrast, height: int, scale: int) -> np.ndarray:
    """Return the matrix that averages a column over `scale` pixels and selects each patch's lines from it.

    Its shape is (rows × patch height × grid height, `height`).
    """
    patch_height = code.patch[0]
    stride = code.stride[0]
    extent = (patch_height - 1) * scale + 1
    line_offsets = np.arange(patch_height) * scale
    if code.along_time:
        centres = np.arange(scale // 2, height - extent + 1, stride * scale)[:, None] + line_offsets
    else:
        # Larger scales are padded, so that every scale has the same positions.
        padding = (extent - patch_height) // 2
        centres = line_offsets[:, None] + np.arange(0, height - patch_height + 1, stride) - padding
    if not centres.size:
        raise EmospikeError(f"patch {code.patch} at scale {scale} doesn't fit an input {height} high")
    neighbours = _compute_neighbour_indices(centres.ravel(), scale, height - 1)
    return np.eye(height, dtype=np.float32)[neighbours].mean(axis=0)
