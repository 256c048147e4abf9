"""The ONNX form of `models.gradient.views`: the test views of one encoding, with a row for each view."""

import math

import numpy as np
import torch

from emospike.exporters.onnx_graph import Tensor
from emospike.models.gradient import views
from emospike.models.gradient.convolutional import ConvSettings


def extract_face_views(face: Tensor, shape: tuple[int, ...], settings: ConvSettings) -> Tensor:
    """Return the (views, height, width) views of an encoded `face` of `shape`."""
    centred = face - face.mean()
    standardised = centred / (centred.square().mean().sqrt() + 0.02)
    # A view only moves pixels, so the views of an image of indices say where each pixel comes from.
    index_image = torch.arange(math.prod(shape), dtype=torch.float64).reshape(1, *shape)
    pixel_indices = views.create_fixed_face_views(index_image, settings.test_steps, settings.mirror)[:, 0]
    return standardised.apply("Reshape", [-1]).take(pixel_indices.long().numpy())


def extract_overlapping_windows(spectrogram: Tensor, width: int) -> Tensor:
    """Return the (windows, bands, width) views of a (bands, frames) `spectrogram`."""
    columns = spectrogram.transpose(1, 0)
    hop = views.compute_hop(width)
    window_count = (columns.get_length().maximum(width) + (2 * hop - width)) // hop + 1
    return _extract_windows(columns, (window_count.arange() - 1) * hop, width).transpose(0, 2, 1)


def extract_stream_windows(spectrogram: Tensor, width: int, max_padding: int) -> Tensor:
    """Return the consecutive (windows, width, bands) views of a (bands, frames) `spectrogram`."""
    columns = spectrogram.transpose(1, 0)
    window_count = ((columns.get_length() + max_padding) // width).maximum(1)
    return _extract_windows(columns, window_count.arange() * width, width)


def _extract_windows(columns: Tensor, starts: Tensor, width: int) -> Tensor:
    """Return (windows, width, bands) windows of (frames, bands) `columns`. Frame indices wrap around the clip."""
    return columns.take((starts.unsqueeze(1) + np.arange(width)) % columns.get_length())
