"""Convert a batch of encoded images or spectrograms to the firing rates of the input neurons, on the batch's device.

A sample becomes a (rows, columns) grid of presentations, whose spike counts form a (rows, columns, neurons) map.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch

from emospike.encoders.contrast import Contrast, PatchExtractor, PatchSettings, split_on_off
from emospike.errors import EmospikeError
from emospike.kernels.spec import Geometry
from emospike.models.batches import Batch, FittedModule, send_array
from emospike.models.stdp.settings import StdpSettings
from emospike.utils.threads import split_range

WHITENING_PATCHES = 20_000
# A long clip is processed this many grid columns at a time.
MAX_TIME_POSITIONS = 512


class Coding(FittedModule):
    """Maps encodings to input rates. `shape` is a training sample's (height, width), and `buffers` are saved arrays."""

    def __init__(self, settings: StdpSettings, along_time: bool, shape: tuple[int, int], **buffers: np.ndarray) -> None:
        super().__init__(**buffers)
        self.settings = settings
        self.along_time = along_time
        self.shape = shape

    @cached_property
    def geometry(self) -> Geometry:
        """The geometry of the network that takes these rates."""
        raise NotImplementedError

    def get_grid_shape(self, width: int) -> tuple[int, int]:
        """Return the (rows, columns) of the grid of presentations for a sample of this `width`."""
        return 1, 1

    def rates(self, batch: Batch) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield slices of the grid's columns, each with its (samples × rows × columns, inputs) rates in Hz."""
        raise NotImplementedError

    def check_shape(self, array: np.ndarray) -> None:
        """Raise an error unless `array` has `shape`. Pooled contrast coding along time accepts any width."""
        accepts_any_width = self.along_time and self.settings.regions and self.settings.coding == "contrast"
        fixed_axis_count = 1 if accepts_any_width else 2
        if array.ndim != 2 or array.shape[:fixed_axis_count] != self.shape[:fixed_axis_count]:
            raise EmospikeError(f"stdp needs 2-D encodings of one size, but got {self.shape} and {array.shape}")


class IntensityCoding(Coding):
    """The paper's coding: one presentation of the whole sample, with its values scaled to between 0 and `rate` Hz."""

    @cached_property
    def geometry(self) -> Geometry:
        settings = self.settings
        patch_height, patch_width = settings.patch or self.shape
        if self.along_time:
            patch_height = self.shape[0]
        patch = patch_height, patch_width
        return Geometry((1, *self.shape), patch, settings.stride, settings.features, settings.sharing)

    def rates(self, batch: Batch) -> Iterator[tuple[slice, torch.Tensor]]:
        values = batch.columns.mT.flatten(1)
        minimum, maximum = values.aminmax(dim=1, keepdim=True)
        yield slice(0, 1), (values - minimum) * (self.settings.rate / (maximum - minimum + 1e-12))


class ContrastCoding(Coding):
    """One presentation for each position in an image or a clip: the `contrast` encoder's patches, whitened.

    A position has a patch for each scale and, in a clip, for each range of bands. Each of these is one row of the
    network's input, with a separate bank of kernels.
    """

    mean: torch.Tensor  # (banks, 1, patch size)
    whitening: torch.Tensor  # (banks, patch size, patch size)
    # Only the k-means control has these two.
    centroids: torch.Tensor  # (banks, patch size, features)
    cuts: torch.Tensor  # (banks, 1, features): the threshold of each centroid's ReLU

    def __init__(self, settings: StdpSettings, along_time: bool, shape: tuple[int, int], **buffers: np.ndarray) -> None:
        super().__init__(settings, along_time, shape, **buffers)
        options = {key: getattr(settings, key) for key in PatchSettings.model_fields}
        options["patch"] = settings.patch or shape
        options["along_time"] = along_time
        self.extractor = PatchExtractor(Contrast.from_values("contrast", options), shape[0])

    @cached_property
    def geometry(self) -> Geometry:
        row_size = 2 * self.extractor.tall * self.extractor.wide  # an on input and an off input for each value
        return Geometry((1, self.extractor.rows, row_size), (1, row_size), (1, 1), self.settings.features, "rows")

    def get_grid_shape(self, width: int) -> tuple[int, int]:
        return self.extractor.grid(width)

    def rates(self, batch: Batch) -> Iterator[tuple[slice, torch.Tensor]]:
        _, column_count = self.get_grid_shape(max(batch.widths))
        for span in split_range(column_count, MAX_TIME_POSITIONS):
            yield span, self.convert_patches_to_rates(self.extractor.patches(*batch, span).mT)

    def convert_patches_to_rates(self, patches: torch.Tensor) -> torch.Tensor:
        """Return (samples × positions, inputs) rates, overwriting the (samples, banks, positions, size) `patches`."""
        rates = split_on_off(patches.sub_(self.mean) @ self.whitening)
        return rates.view(-1, rates.shape[2:].numel())

    def draw_patches(self, batch: Batch, uniforms: np.ndarray) -> torch.Tensor:
        """Return (samples × draws, banks, size) patches, at positions set by (samples, draws) `uniforms` in [0, 1)."""
        device = batch.columns.device
        row_count, max_column_count = self.get_grid_shape(max(batch.widths))
        column_counts = np.array([self.get_grid_shape(width)[1] for width in batch.widths])[:, None]
        rows, columns = np.divmod((uniforms * row_count * column_counts).astype(int), column_counts)
        sample_indices = torch.arange(len(uniforms), device=device)[:, None]
        selected = torch.zeros(())
        for span in split_range(max_column_count, MAX_TIME_POSITIONS):
            patches = self.extractor.patches(*batch, span)
            span_width = span.stop - span.start
            positions = send_array(rows * span_width + np.clip(columns - span.start, 0, span_width - 1), device)
            # A draw that lies beyond this span is overwritten in a later one.
            is_reached = send_array(columns >= span.start, device)[..., None, None]
            selected = torch.where(is_reached, patches[sample_indices, :, :, positions], selected)
        return selected.flatten(0, 1)

    def fit_whitening(self, patches: torch.Tensor) -> None:
        """Fit ZCA whitening to each bank of (banks, patches, size) `patches`, scaled to an RMS of `rate` Hz."""
        mean = patches.mean(dim=1, keepdim=True)
        centred = patches - mean
        variances, axes = torch.linalg.eigh((centred.mT @ centred / patches.shape[1]).double())
        damped_variances = variances + self.settings.damping * variances.mean(dim=1, keepdim=True) + 1e-12
        whitened_power = (variances / damped_variances).mean(dim=1, keepdim=True) + 1e-6
        gains = self.settings.rate / (damped_variances * whitened_power).sqrt()
        self.register_buffer("mean", mean)
        self.register_buffer("whitening", ((axes * gains[:, None]) @ axes.mT).float())
