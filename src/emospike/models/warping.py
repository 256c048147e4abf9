"""Augment log-mel spectrograms.

A warp is five parameters: the logarithm of the tempo, a frequency scaling (pitch and vocal tract length), a gain, and
the tilt and curvature of the microphone's frequency response. A warp of zeros changes nothing.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from emospike.data.samples import NoisySample
from emospike.encoders.front_end import FrontEnd
from emospike.errors import EmospikeError
from emospike.models.batches import Batch, send_array

# The largest magnitude of each warp parameter, at a strength of 1.
WARP_RANGES = np.array([0.15, 0.1, 0.25, 0.35, 0.2])


def draw_warps(count: int, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Return (`count`, 5) warps, uniform within ±`strength` × `WARP_RANGES`."""
    return rng.uniform(-1, 1, (count, len(WARP_RANGES))) * strength * WARP_RANGES


def draw_copy_warps(front_end: FrontEnd, samples: Sequence[Any], strength: float, seed: int) -> np.ndarray:
    """Return (samples, 5) warps: a random one for each noisy copy in `samples`, and zeros for the others."""
    if strength and "log-mel" not in front_end.steps:
        raise EmospikeError(
            f"setting augment={strength:g}: in this model it warps speech, and needs the log-mel encoder"
        )
    is_copy = [isinstance(sample, NoisySample) for sample in samples]
    warps = np.zeros((len(samples), len(WARP_RANGES)))
    warps[is_copy] = draw_warps(sum(is_copy), strength, np.random.default_rng([seed, 3]))
    return warps


def warp_clips(clips: Batch, warps: np.ndarray) -> Batch:
    """Apply one row of the (clips, 5) `warps` to each of `clips`, on their device."""
    if not warps.any():
        return clips
    batch_size, _, band_count = clips.columns.shape
    device = clips.columns.device
    widths = np.array(clips.widths)[:, None]
    warped_widths = compute_warped_widths(widths, warps)
    frames = locate_source_frames(np.arange(warped_widths.max()), widths, warps)
    columns = clips.columns[torch.arange(batch_size, device=device)[:, None], send_array(frames, device)]
    source_bands, band_gains = compute_band_warps(band_count, warps)
    columns = warp_bands(columns, torch.from_numpy(source_bands).to(device), torch.from_numpy(band_gains).to(device))
    return Batch(columns, tuple(warped_widths[:, 0].tolist()))


def compute_warped_widths(widths: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """Return the (clips, 1) frame counts after the change of tempo."""
    return np.ceil((widths - 0.5) / np.exp(warps[:, :1])).astype(int)


def locate_source_frames(warped_frames: np.ndarray, widths: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """Return the (clips, frames) indices, in the original clips, of `warped_frames`."""
    return np.minimum((warped_frames * np.exp(warps[:, :1])).astype(int), widths - 1)


def compute_band_warps(band_count: int, warps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two (clips, bands) arrays: the fractional band that each band reads, and its gain."""
    _, frequency_scaling, gain, tilt, curvature = warps.T[..., None]
    bands = np.arange(band_count)
    # On the mel scale, a frequency scaling shifts low bands in proportion to their index, and high bands by a constant.
    source_bands = np.clip(bands + frequency_scaling * np.minimum(bands + 4, band_count / 3), 0, band_count - 1)
    positions = np.linspace(-1, 1, band_count)
    band_gains = gain + tilt * positions + curvature * np.cos(np.pi * positions)
    return source_bands, band_gains.astype(np.float32)


def warp_bands(columns: torch.Tensor, source_bands: torch.Tensor, band_gains: torch.Tensor) -> torch.Tensor:
    """Interpolate (clips, frames, bands) `columns` linearly at `source_bands`, and apply `band_gains`."""
    bands = torch.arange(columns.shape[2], dtype=source_bands.dtype, device=columns.device)
    interpolation = (1 - (source_bands[:, None] - bands[:, None]).abs_()).clamp_min_(0)
    warped = columns @ interpolation.float()
    return warped + warped.clamp(0, 1) * band_gains[:, None]
