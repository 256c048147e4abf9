"""How a model turns encoded samples into its network's inputs: random views to train on, and fixed ones to test on."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from emospike.models.batches import send_array, upload_batch
from emospike.models.gradient import views
from emospike.models.gradient.samplers import (
    ClipSampler,
    FaceSampler,
    Inputs,
    MixupSampler,
    Sampler,
    WindowSampler,
    standardise_channel,
)

if TYPE_CHECKING:
    from emospike.models.gradient.convolutional import ConvSettings
    from emospike.models.gradient.seen import SeenSettings

# Chunks of bounded size. Each has the network's inputs, and a (samples, views) matrix of each view's weight in each
# sample's mean.
WeightedViews = Iterator[tuple[Inputs, torch.Tensor]]


class ViewSampler(ABC):
    @abstractmethod
    def create_sampler(self, encoded: list[np.ndarray], device: torch.device) -> Sampler:
        """Return a source of random training batches from `encoded`."""

    @abstractmethod
    def iterate_test_views(self, encoded: list[np.ndarray], device: torch.device) -> WeightedViews:
        """Yield the fixed views of `encoded`, over which each sample's scores are averaged."""

    @abstractmethod
    def export_views(self, encoded: np.ndarray, device: torch.device) -> dict[str, np.ndarray]:
        """Return one sample's test views, under the input names of an exported network, with a row for each view."""

    @abstractmethod
    def describe(self) -> str:
        """Return how the test views are made from an encoding."""


@dataclass(frozen=True)
class ConvViewSampler(ViewSampler):
    """Gives a `ConvModel` its (steps, batch, height, width) input, which has one view for each step."""

    settings: "ConvSettings"

    @abstractmethod
    def _iterate_chunks(self, encoded: list[np.ndarray], device: torch.device) -> views.ViewChunks: ...

    def _add_mixup(self, sampler: Sampler, batch_axis: int = 1) -> Sampler:
        return MixupSampler(sampler, self.settings.mixup, batch_axis) if self.settings.mixup else sampler

    def iterate_test_views(self, encoded: list[np.ndarray], device: torch.device) -> WeightedViews:
        sample_count = len(encoded)
        for chunk, step_weights in self._iterate_chunks(encoded, device):
            # (samples, steps, samples), with zeros for the views of other samples.
            view_weights = np.eye(sample_count)[:, None] * step_weights
            yield (chunk,), send_array(view_weights.reshape(sample_count, -1), device)

    def export_views(self, encoded: np.ndarray, device: torch.device) -> dict[str, np.ndarray]:
        chunks = [chunk for chunk, _ in self._iterate_chunks([encoded], device)]
        return {"X": torch.cat(chunks).numpy(force=True)[:, 0]}


class FaceViewSampler(ConvViewSampler):
    """Each view is a whole image, shifted or mirrored."""

    def create_sampler(self, encoded: list[np.ndarray], device: torch.device) -> Sampler:
        return self._add_mixup(FaceSampler(encoded, self.settings, device))

    def _iterate_chunks(self, encoded: list[np.ndarray], device: torch.device) -> views.ViewChunks:
        faces = views.upload_standardised_faces(encoded, device)
        face_views = views.create_fixed_face_views(faces, self.settings.test_steps, self.settings.mirror)
        yield face_views, np.full(face_views.shape[:2], 1 / len(face_views))

    def describe(self) -> str:
        return views.describe_face_views(self.settings.test_steps, self.settings.mirror)


class WindowViewSampler(ConvViewSampler):
    """Each view is a (bands, window) part of a spectrogram. Test views overlap."""

    def create_sampler(self, encoded: list[np.ndarray], device: torch.device) -> Sampler:
        return self._add_mixup(WindowSampler(encoded, self.settings, device))

    def _iterate_chunks(self, encoded: list[np.ndarray], device: torch.device) -> views.ViewChunks:
        return views.iterate_fixed_windows(upload_batch(encoded, device), self.settings.window)

    def describe(self) -> str:
        return views.describe_windows(self.settings.window)


@dataclass(frozen=True)
class StreamViewSampler(ConvViewSampler):
    """Each view is the next (window, bands) part of a spectrogram, so no frame is seen twice.

    A last window is filled by looping if it lacks at most `max_padding` frames, and is dropped otherwise. The network
    is reset after every `max_steps` windows.
    """

    max_padding: int = 0
    max_steps: int = views.MAX_STREAM_STEPS

    def create_sampler(self, encoded: list[np.ndarray], device: torch.device) -> Sampler:
        return self._add_mixup(WindowSampler(encoded, self.settings, device, stream=True))

    def _iterate_chunks(self, encoded: list[np.ndarray], device: torch.device) -> views.ViewChunks:
        clips = upload_batch(encoded, device)
        return views.iterate_stream_windows(clips, self.settings.window, self.max_padding, self.max_steps)

    def describe(self) -> str:
        return views.describe_stream(self.settings.window, self.max_padding, self.max_steps)


@dataclass(frozen=True)
class ClipViewSampler(ViewSampler):
    """Each view is a window of a (frames, channels, size, size) clip, as SEEN's spatial and temporal inputs.

    `scaling` is (2, channels): each channel's mean and standard deviation.
    """

    settings: "SeenSettings"
    scaling: np.ndarray

    def create_sampler(self, encoded: list[np.ndarray], device: torch.device) -> Sampler:
        return ClipSampler(encoded, self.settings, self.scaling, device)

    def iterate_test_views(self, encoded: list[np.ndarray], device: torch.device) -> WeightedViews:
        available_counts = self.settings.count_windows(np.array([len(clip) for clip in encoded]))
        window_counts = np.minimum(available_counts, self.settings.test_windows)
        clip_indices, window_indices = np.nonzero(np.arange(window_counts.max()) < window_counts[:, None])
        # A clip's possible starts are split into equal intervals, and each window starts at the centre of one.
        starts = (2 * window_indices + 1) * available_counts[clip_indices] // (2 * window_counts[clip_indices])
        inputs = self.extract_windows([encoded[index] for index in clip_indices], starts, device)
        view_weights = np.eye(len(encoded))[:, clip_indices] / window_counts[clip_indices]
        yield inputs, send_array(view_weights, device)

    def extract_windows(self, clips: list[np.ndarray], starts: Iterable[int], device: torch.device) -> Inputs:
        """Return the standardised inputs for the window of each of `clips` that begins at its frame in `starts`."""
        windows = list(zip(clips, starts, strict=True))
        inputs = []
        for offsets, channel in self.settings.get_input_sources():
            images = np.stack([clip[(start + offsets) % len(clip), channel] for clip, start in windows])
            inputs.append(standardise_channel(send_array(images, device).float(), self.scaling, channel))
        return tuple(inputs)

    def export_views(self, encoded: np.ndarray, device: torch.device) -> dict[str, np.ndarray]:
        (frames, events), _ = next(self.iterate_test_views([encoded], device))
        return {"frames": frames.numpy(force=True), "events": events.numpy(force=True)}

    def describe(self) -> str:
        return "Evenly spread windows of the clip's frames and events, standardised as in training."
