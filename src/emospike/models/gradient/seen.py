"""The estimator for SEEN, the Spiking Eye Emotion Network."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import PositiveInt, field_validator

from emospike.data.modalities import EYES, Modality
from emospike.data.samples import decode_sample, get_sample_name
from emospike.data.sensor_size import lacks_intensity_frames
from emospike.encoders.events import EyeClip
from emospike.encoders.front_end import FrontEnd
from emospike.errors import EmospikeError, SampleError
from emospike.inference.predictions import scores_to_predictions
from emospike.inference.timelines import check_channel
from emospike.models.base import Arrays
from emospike.models.gradient.settings import GradientSettings
from emospike.models.gradient.spiking import SurrogateClassifier
from emospike.models.gradient.view_samplers import ClipViewSampler
from emospike.models.presets import Presets
from emospike.snn.seen.conventional import ConventionalSeen
from emospike.snn.seen.design import SeenDesign
from emospike.snn.seen.model import SeenModel
from emospike.snn.seen.network import SeenNetwork, SpikelessNetwork

# The channels of an encoded clip.
EVENT_CHANNEL = 0
INTENSITY_CHANNEL = 1
# How many windows of a timeline are scored together, so that the weights are read from memory once for them all.
TIMELINE_BATCH_SIZE = 8


class SeenSettings(GradientSettings, SeenDesign):
    clip: str = "E4-S3"
    """`En-Sk`: a window takes n event frames, and skips k between each two."""
    inputs: Literal["both", "events", "frames"] = "both"
    """`both` gives the spatial path intensity frames and the temporal one events; `events` or `frames` gives those to
    both. Unless it is set, it is `events` where no training sample has frames."""
    frames: Literal["first", "first+second", "first+last", "all"] = "first+last"
    """Which of a window's steps the spatial path sees."""
    test_windows: PositiveInt = 20
    """The most windows of a clip whose scores are averaged in a test."""

    @field_validator("clip")
    @classmethod
    def _normalize_clip(cls, clip: str) -> str:
        if not re.fullmatch(r"E[1-9]\d?-S\d\d?", clip.upper()):
            raise ValueError("write En-Sk, as in E4-S3: n event frames, skipping k between each two")
        return clip.upper()

    def get_frame_offsets(self) -> np.ndarray:
        """Return the frame of each step of a window, relative to the window's first frame."""
        step_count, skip_count = map(int, self.clip[1:].split("-S"))
        return np.arange(step_count) * (skip_count + 1)

    def count_windows(self, frame_counts: np.ndarray) -> np.ndarray:
        """Return how many windows clips of `frame_counts` have. A clip shorter than a window loops, and has one."""
        return np.maximum(1, frame_counts - self.get_frame_offsets()[-1])

    def get_spatial_steps(self) -> list[int]:
        """Return the indices of the steps that the spatial path reads."""
        step_count = len(self.get_frame_offsets())
        return {
            "first": [0],
            "first+second": [0, min(1, step_count - 1)],
            "first+last": [0, step_count - 1],
            "all": list(range(step_count)),
        }[self.frames]

    def get_input_sources(self) -> list[tuple[np.ndarray, int]]:
        """Return the frame offsets and the channel that the spatial path reads, and then the temporal path's."""
        offsets = self.get_frame_offsets()
        spatial_channel = EVENT_CHANNEL if self.inputs == "events" else INTENSITY_CHANNEL
        temporal_channel = INTENSITY_CHANNEL if self.inputs == "frames" else EVENT_CHANNEL
        return [(offsets[self.get_spatial_steps()], spatial_channel), (offsets, temporal_channel)]


_PAPER = {
    "encoder": ["eye-clip"],
    "epochs": 180,
    "optimiser": "sgd",
    "learning_rate": 0.015,
    "rate_decay": 0.94,
    "weight_decay": 1e-3,
    "balance": 0,
    # The learning rate is almost zero by the epoch at which the validation fold would join the training set.
    "calibrate": False,
}
PRESETS: Presets = {"default": {EYES: _PAPER}, "paper": {EYES: _PAPER}}


class SEENClassifier(SurrogateClassifier):
    """Trains on a random window of each clip. A clip's scores are the mean over evenly spread windows."""

    model_name = "seen"
    settings_class = SeenSettings
    presets = PRESETS
    settings_: SeenSettings
    # (2, channels): the mean and the standard deviation of each channel of the training clips.
    scaling_: np.ndarray
    gpu_batch_size = 8

    @property
    def spiking(self) -> bool:  # type: ignore[override]
        return self.get_setting("temporal") == "snn"

    def resolve(self, modality: str) -> tuple[Any, FrontEnd]:
        """Return the settings and the front end, which decodes intensity frames only if `inputs` needs them."""
        settings, front_end = super().resolve(modality)
        steps = dict(front_end.steps)
        for name, encoder in front_end.steps.items():
            if isinstance(encoder, EyeClip):
                steps[name] = encoder.model_copy(update={"frames": settings.inputs != "events"})
        return settings, replace(front_end, steps=steps)

    def adapt_to(self, samples: Sequence[Any], modality: Modality) -> Self:
        """Return a copy with `inputs="events"` if `inputs` is unset and `samples` have no intensity frames."""
        is_unset = "inputs" not in self.get_setting_overrides() and not self.start
        if is_unset and modality == EYES and lacks_intensity_frames(samples):
            return self.__sklearn_clone__().set_params(inputs="events")
        return self

    def timeline(
        self, sample: Any, hop: int | None = None, channel: int | str | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield `start` and `end` (in seconds), `label` and `scores` for windows of `sample`, `hop` frames apart.

        `hop` defaults to half a window. The recording is streamed, so it can be of any length.
        """
        self.require_fitted()
        check_channel(self, channel)
        (sample,) = self.convert_samples([sample])
        encoder, *later_encoders = self.front_end_.steps.values()
        if later_encoders or not isinstance(encoder, EyeClip):
            names = ", ".join(self.front_end_.steps)
            raise EmospikeError(f"a timeline needs eye-clip as the model's only encoder, but it has {names}")
        try:
            window_stream = self._stream_windows(sample, encoder, hop)
            while windows := list(islice(window_stream, TIMELINE_BATCH_SIZE)):
                predictions = scores_to_predictions(self, self._score_windows([frames for _, frames in windows]))
                for (first_frame, frames), prediction in zip(windows, predictions, strict=True):
                    yield {
                        "start": round(first_frame * encoder.window / 1000, 6),
                        "end": round((first_frame + len(frames)) * encoder.window / 1000, 6),
                        **prediction,
                    }
        except SampleError as error:
            raise EmospikeError(f"{get_sample_name(sample, 0)}: {error}") from None

    def _stream_windows(self, sample: Any, encoder: EyeClip, hop: int | None) -> Iterator[tuple[int, np.ndarray]]:
        """Return the sliding windows of `sample`. Only the frames and channels that the network reads are encoded."""
        window_length = int(self.settings_.get_frame_offsets()[-1]) + 1
        hop = hop or max(1, window_length // 2)
        sources = self.settings_.get_input_sources()
        used_phases = {(offset % hop, channel) for offsets, channel in sources for offset in offsets}

        def is_used(frame_index: int, channel: int) -> bool:
            return frame_index < window_length or (frame_index % hop, channel) in used_phases

        frames = (frame for _, frame in encoder.stream_selected(decode_sample(sample, self.modality_), is_used))
        return _iterate_sliding_windows(frames, window_length, hop)

    def _score_windows(self, windows: list[np.ndarray]) -> np.ndarray:
        """Return the (windows, classes) raw scores."""
        with self._computation_context():
            inputs = self.create_view_sampler().extract_windows(windows, [0] * len(windows), self.get_module_device())
            logits = self.network_.eval()(*inputs)
        return logits.numpy(force=True)

    def kernels(self) -> np.ndarray:
        """Return the weights of the last scale's convolution, as (kernels, height, width) images."""
        return self.module_.trunk.scales[-1].weight.sum(dim=1).numpy(force=True)

    def _create_module(self, shape: tuple[int, ...]) -> SeenModel:
        settings = self.settings_
        min_channel_count = 1 if settings.inputs == "events" else 2
        if len(shape) != 4 or shape[2] != shape[3] or shape[1] < min_channel_count:
            raise EmospikeError(f"seen needs clips of (steps, channels, size, size), but its encoders give {shape}")
        model_class = SeenModel if settings.temporal == "snn" else ConventionalSeen
        frame_count = len(settings.get_spatial_steps())
        return model_class(len(self.classes_), SeenDesign.from_settings(settings), frame_count, size=shape[2])

    def _create_network(self) -> SeenNetwork | SpikelessNetwork:
        return SeenNetwork(self.module_) if self.spiking else SpikelessNetwork(self.module_)

    def create_view_sampler(self) -> ClipViewSampler:
        return ClipViewSampler(self.settings_, self.scaling_)

    def _get_head_layers(self) -> list[torch.nn.Linear]:
        return [self.module_.fc2]

    def _get_layer_inputs(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        if not self.spiking:
            raise EmospikeError(f"seen with temporal={self.settings_.temporal} has no spiking neurons")
        return self.network_.create_layer_inputs(*inputs)

    def _can_lesion(self, weight_name: str) -> bool:
        return weight_name.endswith(("merge.weight", "conv2.weight", "conv3.weight", "fc1.weight"))

    def _fit_input_scaling(self, encoded: list[np.ndarray]) -> None:
        levels = np.arange(256)
        histograms = np.zeros((self.shape_[1], len(levels)), int)
        for clip in encoded:
            for channel, histogram in enumerate(histograms):
                histogram += np.bincount(clip[:, channel].ravel(), minlength=len(levels))
        frequencies = histograms / histograms.sum(axis=1, keepdims=True)
        mean = frequencies @ levels
        variance = frequencies @ levels**2 - mean**2
        self.scaling_ = np.array([mean, np.sqrt(np.maximum(variance, 1))], np.float32)

    def _initialize_from_start(self, start_model: Self) -> None:
        super()._initialize_from_start(start_model)
        self.scaling_ = start_model.scaling_

    def get_arrays(self) -> Arrays:
        return super().get_arrays() | {"scaling": self.scaling_}

    def set_arrays(self, arrays: Arrays) -> None:
        self.scaling_ = arrays["scaling"]
        super().set_arrays({name: array for name, array in arrays.items() if name != "scaling"})


def _iterate_sliding_windows(frames: Iterable[np.ndarray], length: int, hop: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each window's first frame index and its frames. Fewer than `length` frames make one short window."""
    window = deque[np.ndarray](maxlen=length)
    for frame_count, frame in enumerate(frames, start=1):
        window.append(frame)
        first_frame = frame_count - length
        if first_frame >= 0 and first_frame % hop == 0:
            yield first_frame, np.stack(window)
    if len(window) < length:
        yield 0, np.stack(window)
