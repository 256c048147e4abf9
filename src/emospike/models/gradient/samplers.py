"""Training batches in two halves: random draws on the host, and tensor operations on the device.

The draws of every batch have the same shapes, and the device's half never synchronises, so a CUDA graph can hold it.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch

from emospike.models import warping
from emospike.models.gradient import views
from emospike.models.gradient.sample_store import SampleStore

if TYPE_CHECKING:
    from emospike.models.gradient.convolutional import ConvSettings
    from emospike.models.gradient.seen import SeenSettings

Draws = dict[str, np.ndarray]
DeviceDraws = Mapping[str, torch.Tensor]
Inputs = tuple[torch.Tensor, ...]


class Sampler(Protocol):
    def draw_batch(self, rows: np.ndarray, rng: np.random.Generator) -> Draws:
        """Return the random choices for the samples at `rows`."""

    def build_inputs(self, draws: DeviceDraws) -> Inputs:
        """Return the network's inputs. `draws` is the result of `draw_batch`, on the device."""


class FaceSampler:
    """Gives (steps, batch, height, width) views, each transformed at random, and every other one masked."""

    def __init__(self, faces: Sequence[np.ndarray], settings: "ConvSettings", device: torch.device) -> None:
        views.require_equal_sizes(faces)
        self.store = SampleStore([face[None] for face in faces], device)
        self.size = faces[0].shape
        self.settings = settings

    def draw_batch(self, rows: np.ndarray, rng: np.random.Generator) -> Draws:
        selection = self.store.select(rows, np.zeros((len(rows), 1), int))
        view_count = self.settings.steps * len(rows)
        view_draws = views.draw_face_views(view_count, self.size, self.settings.augment, self.settings.mirror, rng)
        return {"faces": selection} | view_draws

    def build_inputs(self, draws: DeviceDraws) -> Inputs:
        faces = views.standardise_faces(self.store.load(draws["faces"])[:, 0])
        return (views.build_face_views(faces, self.settings.steps, draws),)


class WindowSampler:
    """Gives (steps, batch, bands, window): consecutive windows of each warped clip, with bands and frames masked.

    With `stream`, one long window is masked and then cut into (steps, batch, window, bands).
    """

    def __init__(
        self, clips: Sequence[np.ndarray], settings: "ConvSettings", device: torch.device, stream: bool = False
    ) -> None:
        self.store = SampleStore([clip.T for clip in clips], device)
        self.band_count = len(clips[0])
        self.settings = settings
        self.stream = stream
        self.window_count = 1 if stream else settings.steps
        self.window_width = settings.steps * settings.window // self.window_count

    def draw_batch(self, rows: np.ndarray, rng: np.random.Generator) -> Draws:
        strength = self.settings.augment
        margin = self.window_width // 4
        frame_count = self.window_count * self.window_width
        widths = self.store.lengths[rows, None]
        warps = warping.draw_warps(len(rows), strength, rng)
        warped_widths = warping.compute_warped_widths(widths, warps)
        starts = rng.integers(-margin, np.maximum(warped_widths[:, 0] - frame_count, 0) + margin + 1)
        warped_frames = (starts[:, None] + np.arange(frame_count)) % warped_widths  # a clip loops
        draws = {"frames": self.store.select(rows, warping.locate_source_frames(warped_frames, widths, warps))}
        if strength:
            draws["source_bands"], draws["band_gains"] = warping.compute_band_warps(self.band_count, warps)
        mask_shape = self.window_count, len(rows)
        for name, size in (("band_mask", self.band_count), ("frame_mask", self.window_width)):
            mask_starts = rng.integers(size, size=mask_shape)
            mask_lengths = np.rint(rng.uniform(0, 0.15 * strength, mask_shape) * size)
            draws[name] = views.create_interval_masks(mask_starts, mask_lengths[..., None], size)
        return draws

    def build_inputs(self, draws: DeviceDraws) -> Inputs:
        frames = self.store.load(draws["frames"])
        if self.settings.augment:
            frames = warping.warp_bands(frames, draws["source_bands"], draws["band_gains"])
        windows = frames.unflatten(1, (self.window_count, -1)).transpose(0, 1)
        windows = windows.masked_fill(draws["frame_mask"][..., None] | draws["band_mask"][..., None, :], 0)
        if self.stream:
            return (windows[0].unflatten(1, (self.settings.steps, -1)).transpose(0, 1).contiguous(),)
        return (windows.mT.contiguous(),)


class ClipSampler:
    """Gives SEEN's two inputs, from a random window of each (frames, channels, size, size) clip."""

    def __init__(
        self, clips: Sequence[np.ndarray], settings: "SeenSettings", scaling: np.ndarray, device: torch.device
    ) -> None:
        self.store = SampleStore([clip.reshape(-1, *clip.shape[2:]) for clip in clips], device)
        self.channel_count = clips[0].shape[1]
        self.sources = dict(zip(("spatial", "temporal"), settings.get_input_sources(), strict=True))
        self.settings = settings
        self.scaling = scaling

    def draw_batch(self, rows: np.ndarray, rng: np.random.Generator) -> Draws:
        frame_counts = self.store.lengths[rows] // self.channel_count
        starts = rng.integers(self.settings.count_windows(frame_counts))
        draws = {}
        for name, (offsets, channel) in self.sources.items():
            frames = (starts[:, None] + offsets) % frame_counts[:, None]
            draws[name] = self.store.select(rows, frames * self.channel_count + channel)
        if self.settings.augment:
            # Never mirrored, which would swap left and right eyes.
            draws["transforms"] = views.draw_transforms(len(rows), self.settings.augment, False, rng)
        return draws

    def build_inputs(self, draws: DeviceDraws) -> Inputs:
        inputs = tuple(
            standardise_channel(self.store.load(draws[name]), self.scaling, channel)
            for name, (_, channel) in self.sources.items()
        )
        if not self.settings.augment:
            return inputs
        images = views.transform_images(torch.cat(inputs, dim=1), draws["transforms"])
        return images.split([x.shape[1] for x in inputs], dim=1)


class FeatureSampler:
    """Gives (batch, features): one row, chosen at random, of each sample's precomputed (views, features)."""

    def __init__(self, samples: Sequence[np.ndarray], device: torch.device) -> None:
        self.store = SampleStore(samples, device)

    def draw_batch(self, rows: np.ndarray, rng: np.random.Generator) -> Draws:
        view_indices = np.array([[rng.integers(view_count)] for view_count in self.store.lengths[rows]])
        return {"features": self.store.select(rows, view_indices)}

    def build_inputs(self, draws: DeviceDraws) -> Inputs:
        return (self.store.load(draws["features"])[:, 0],)


class MixupSampler:
    """Blends each sample of a batch of `sampler` with the one before it (Zhang et al. 2018).

    The blend's weight is drawn for each batch from a symmetric beta distribution with `concentration`.
    """

    def __init__(self, sampler: Sampler, concentration: float, batch_axis: int) -> None:
        self.sampler = sampler
        self.concentration = concentration
        self.batch_axis = batch_axis

    def draw_batch(self, rows: np.ndarray, rng: np.random.Generator) -> Draws:
        draws = self.sampler.draw_batch(rows, rng)
        return draws | {"mixup_weight": rng.beta(self.concentration, self.concentration, 1).astype(np.float32)}

    def build_inputs(self, draws: DeviceDraws) -> Inputs:
        return tuple(mix_rows(x, draws, self.batch_axis) for x in self.sampler.build_inputs(draws))


def mix_rows(values: torch.Tensor, draws: DeviceDraws, batch_axis: int = 0) -> torch.Tensor:
    """Blend `values` along `batch_axis` as a `MixupSampler` does for `draws`. Other samplers' draws change nothing."""
    if "mixup_weight" not in draws:
        return values
    return values.lerp(values.roll(1, batch_axis), draws["mixup_weight"])


def standardise_channel(images: torch.Tensor, scaling: np.ndarray, channel: int) -> torch.Tensor:
    """Standardise `images` of `channel`. `scaling` is (2, channels): the means and the standard deviations."""
    mean, deviation = scaling[:, channel].tolist()
    return (images - mean) / deviation
