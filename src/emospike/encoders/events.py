"""Encoders that accumulate event-camera events into frames."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from emospike.data.sensor_size import infer_sensor_size
from emospike.encoders.event_kernels import accumulate_events, summarise_events
from emospike.encoders.registry import Encoder, register
from emospike.errors import SampleError
from emospike.io.events.arrays import convert_event_array
from emospike.io.events.recording import (
    FRAME_MICROSECONDS,
    MAX_EVENTS,
    MAX_HOURS,
    MAX_SENSOR_SIDE,
    NONE,
    OFF,
    ON,
    Events,
    EyeRecording,
)
from emospike.io.images import resize_image
from emospike.preprocessing.event_simulation import DEFAULT_THRESHOLD, Crop, gather_frames, simulate_events

MAX_STACK_BYTES = 2**30
# Training clips may have no events at the sensor's edge, so an inferred size can be too small. Events within this
# multiple of it are cropped, and events beyond that are an error.
SENSOR_MARGIN = 1.5
# Below this ratio of sensor width to `EyeClip.size`, frames are scaled as in SEEN's paper, so that raw events of a
# DAVIS346 encode like the event frames that corpora ship.
MIN_BINNING_FACTOR = 4

# Each window's start time in microseconds, and its frame.
FrameStream = Iterator[tuple[int, np.ndarray]]


class RecordingSummary(NamedTuple):
    """The result of one pass over a recording's events. Times are in microseconds."""

    start_time: int
    end_time: int
    # The sensor's (width, height), and the extent that also contains the events in its margin.
    sensor_size: tuple[int, int]
    extent: tuple[int, int]
    # These have one element for each non-empty chunk.
    min_times: np.ndarray
    max_times: np.ndarray
    is_sorted: np.ndarray


@register("event-frame")
class EventFrame(Encoder):
    """Each pixel's latest polarity in each window of `window` ms: 255 for on, 0 for off, and 127 for no event.

    Of two events with the same time, the later in the file is used. A call returns (windows, height, width). `stream`
    yields one frame at a time, for a recording of any length.

    `width` and `height` override the sensor size that a file states. `sensor` is the size for a file that states none.
    Training infers it for the whole corpus, and a larger sensor's events are binned to it.
    """

    modality = "eyes"
    window: float = Field(FRAME_MICROSECONDS / 1000, ge=0.001)
    """The duration of the events that one frame accumulates. In ms."""
    width: PositiveInt | None = None
    """The sensor's width, which overrides the file's. In pixels."""
    height: PositiveInt | None = None
    """The sensor's height, which overrides the file's. In pixels."""
    sensor: tuple[PositiveInt, PositiveInt] | None = None
    """The width and then height of a sensor that its file doesn't state. With `null`, `fit` finds one for the corpus.
    In pixels."""

    def adapt_to(self, samples: Sequence[Any]) -> Self:
        if self.sensor or (self.width and self.height):
            return self
        return self.model_copy(update={"sensor": infer_sensor_size(samples)})

    def __call__(self, sample: EyeRecording | np.ndarray) -> np.ndarray:
        recording = replace(_as_recording(sample), max_bytes=MAX_STACK_BYTES)
        return _stack_frames(frame for _, frame in self.stream(recording))

    def stream(self, sample: EyeRecording | np.ndarray) -> FrameStream:
        """Yield the start time, in microseconds, and the uint8 frame of each window of `sample`."""
        recording = _as_recording(sample)
        frames: FrameStream
        pixels_per_bin = 1.0
        if recording.event_frames:
            frames = ((index * FRAME_MICROSECONDS, frame) for index, frame in enumerate(recording.event_frames()))
        elif recording.events:
            summary = self._summarise_recording(recording, recording.events)
            bins = self._count_bins(summary.sensor_size)
            pixels_per_bin = math.prod(summary.sensor_size) / math.prod(bins)
            self._check_memory_limit(summary, bins, recording.max_bytes)
            frames = self._accumulate_frames(recording.events(), summary, bins)
        else:
            raise SampleError("a video holds no events; the eye-clip encoder simulates them")

        rng = np.random.default_rng(recording.seed)
        noise_probability = -np.expm1(-recording.background * pixels_per_bin * self.window / 1000)
        for start_time, frame in frames:
            if noise_probability:
                frame = _add_background_events(frame, noise_probability, rng)
            yield start_time, frame

    @property
    def _window_microseconds(self) -> int:
        return round(self.window * 1000)

    def _count_bins(self, sensor_size: tuple[int, int]) -> tuple[int, int]:
        """Return the columns and rows in which the events of a sensor of `sensor_size` are accumulated."""
        if self.sensor is None or self.width or self.height:
            return sensor_size
        return min(sensor_size[0], self.sensor[0]), min(sensor_size[1], self.sensor[1])

    def _count_window_bytes(self, bins: tuple[int, int]) -> int:
        return math.prod(bins)

    def _check_memory_limit(self, summary: RecordingSummary, bins: tuple[int, int], max_bytes: int | None) -> None:
        window_count = (summary.end_time - summary.start_time) // self._window_microseconds + 1
        window_bytes = self._count_window_bytes(bins)
        if max_bytes and window_count * window_bytes > max_bytes:
            raise _make_length_error(max_bytes // window_bytes)

    def _summarise_recording(
        self, recording: EyeRecording, read_chunks: Callable[[], Iterable[Events]]
    ) -> RecordingSummary:
        frame_times = _read_frame_times(recording)
        chunk_summaries = _summarise_chunks(read_chunks())
        if not len(chunk_summaries) and not frame_times:
            raise SampleError("holds no events")
        min_times, max_times, min_coordinates, max_x, max_y, is_sorted = chunk_summaries.T

        start_time = int(min([*min_times, *frame_times]))
        end_time = int(max([*max_times, *frame_times]))
        if end_time - start_time > MAX_HOURS * 3600e6:
            raise SampleError(f"spans more than the limit of {MAX_HOURS} hours")

        event_extent = int(max_x.max(initial=0)) + 1, int(max_y.max(initial=0)) + 1
        sensor_size, extent = self._resolve_sensor_size(recording.size, event_extent)
        is_outside = min_coordinates.min(initial=0) < 0 or event_extent[0] > extent[0] or event_extent[1] > extent[1]
        if is_outside or max(extent) > MAX_SENSOR_SIDE:
            width, height = (min(length, MAX_SENSOR_SIDE) for length in extent)
            hint = "" if recording.size else "; state its size in the file, as in '# geometry 346x260'"
            raise SampleError(f"an event lies outside the sensor, {width} × {height}{hint}")
        return RecordingSummary(start_time, end_time, sensor_size, extent, min_times, max_times, is_sorted)

    def _resolve_sensor_size(
        self, stated_size: tuple[int, int] | None, event_extent: tuple[int, int]
    ) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the sensor's (width, height), and that size extended to any events within `SENSOR_MARGIN`."""
        default_width, default_height = stated_size or self.sensor or event_extent
        width = int(self.width or default_width)
        height = int(self.height or default_height)
        event_width, event_height = event_extent
        if stated_size or event_width > SENSOR_MARGIN * width or event_height > SENSOR_MARGIN * height:
            return (width, height), (width, height)
        extent = self.width or max(width, event_width), self.height or max(height, event_height)
        return (width, height), extent

    def _accumulate_frames(
        self, chunks: Iterable[Events], summary: RecordingSummary, bins: tuple[int, int]
    ) -> FrameStream:
        columns = (np.arange(summary.extent[0]) * bins[0] // summary.sensor_size[0]).astype(np.uint32)
        rows = (np.arange(summary.extent[1]) * bins[1] // summary.sensor_size[1]).astype(np.uint32)
        sensor_region = np.s_[: bins[1], : bins[0]]
        duration = self._window_microseconds
        start_time = summary.start_time
        frame = np.full((rows[-1] + 1, columns[-1] + 1), NONE, np.uint8)
        for chunk in _sort_chunks(chunks, summary):
            index = accumulate_events(frame, columns, rows, *chunk, 0, start_time + duration)
            while index < len(chunk.t):
                yield start_time, frame[sensor_region]
                start_time += duration
                frame = np.full_like(frame, NONE)
                index = accumulate_events(frame, columns, rows, *chunk, index, start_time + duration)
        for time in range(start_time, summary.end_time + 1, duration):
            yield time, frame[sensor_region]
            frame = np.full_like(frame, NONE)


@register("eye-clip")
class EyeClip(EventFrame):
    """Returns (windows, 2, size, size): each event frame, and the intensity frame nearest to its start.

    With `frames=False`, there is one channel. A video is cropped to one eye (see `crop`), and its events are simulated
    at `threshold`.
    """

    size: int = Field(90, ge=16, le=512)
    """The side to which frames are scaled. In pixels."""
    frames: bool = True
    """Whether intensity frames are needed and given. `seen` sets this from its `inputs`."""
    crop: Crop = "auto"
    """Whether a video is cut to one `eye`, to `none`, or (`auto`) to one if it shows a face."""
    threshold: PositiveFloat = DEFAULT_THRESHOLD
    """How far a video's log intensity must move for a simulated event."""
    binning: bool = True
    """Whether the events of a sensor at least 4 times `size` wide are binned to near `size` before they are
    accumulated. Otherwise whole frames are scaled down, which averages a large sensor's sparse events away."""

    def stream(self, sample: EyeRecording | np.ndarray) -> FrameStream:
        return self._stream_resized(sample, lambda *_: True)

    def stream_selected(self, sample: EyeRecording | np.ndarray, is_needed: Callable[[int, int], bool]) -> FrameStream:
        """Like `stream`, but an image may be all zeros unless `is_needed(window, channel)`.

        This skips resizing, which is most of the work. A subclass's override of `stream` is used unchanged.
        """
        if type(self).stream is not EyeClip.stream:
            return self.stream(sample)
        return self._stream_resized(sample, is_needed)

    def _count_bins(self, sensor_size: tuple[int, int]) -> tuple[int, int]:
        width, height = super()._count_bins(sensor_size)
        if not self.binning or width < MIN_BINNING_FACTOR * self.size:
            return width, height
        # Integer factors give equal bins. Resizing the frame does the rest, which is under a factor of 2.
        return width // max(1, width // self.size), height // max(1, height // self.size)

    def _count_window_bytes(self, bins: tuple[int, int]) -> int:
        channel_count = 2 if self.frames else 1
        return self.size**2 * channel_count

    def _stream_resized(self, sample: EyeRecording | np.ndarray, is_needed: Callable[[int, int], bool]) -> FrameStream:
        recording = self._simulate_missing_events(_as_recording(sample))
        intensity_frames = None
        if self.frames:
            if not recording.frames:
                raise SampleError("has no intensity frames, which this model needs; train one with --set inputs=events")
            intensity_frames = _FrameCursor(recording.frames())

        for window, (start_time, event_frame) in enumerate(super().stream(recording)):
            images = [event_frame]
            if intensity_frames is not None and intensity_frames.has_frames():
                images.append(intensity_frames.seek_nearest(start_time))
            resized = np.zeros((len(images), self.size, self.size), np.uint8)
            for channel, image in enumerate(images):
                if is_needed(window, channel):
                    resized[channel] = resize_image(image, self.size, self.size)
            yield start_time, resized

    def _simulate_missing_events(self, recording: EyeRecording) -> EyeRecording:
        """Return a video `recording` cropped, resized and with simulated events, and any other one unchanged."""
        if not recording.frames or recording.events or recording.event_frames:
            return recording
        times, video = gather_frames(recording.frames(), self.crop, self.size)
        events = simulate_events(times, video, self.threshold)
        return replace(
            recording,
            events=lambda: [events],
            frames=lambda: zip(times, video, strict=True),
            size=(self.size, self.size),
        )


class _FrameCursor:
    """Moves forwards through (time, image) pairs, holding only the current one and the next."""

    def __init__(self, frames: Iterable[tuple[int, np.ndarray]]) -> None:
        self._frames = iter(frames)
        self._buffer = list(islice(self._frames, 2))

    def has_frames(self) -> bool:
        return bool(self._buffer)

    def seek_nearest(self, time: int) -> np.ndarray:
        """Return the image nearest to `time`, which must not decrease between calls. A tie selects the later image."""
        while len(self._buffer) == 2:
            (current_time, _), (next_time, _) = self._buffer
            if next_time - time > time - current_time:
                break
            self._buffer = [self._buffer[1], *islice(self._frames, 1)]
        _, image = self._buffer[0]
        return image


def _as_recording(sample: EyeRecording | np.ndarray) -> EyeRecording:
    return sample if isinstance(sample, EyeRecording) else convert_event_array(np.asarray(sample))


def _read_frame_times(recording: EyeRecording) -> list[int]:
    if recording.frame_times:
        return recording.frame_times()
    if recording.frames:
        return [time for time, _ in recording.frames()]
    return []


def _summarise_chunks(chunks: Iterable[Events]) -> np.ndarray:
    """Return the six results of `summarise_events` for each non-empty chunk, as a (chunks, 6) array."""
    summaries = []
    event_count = 0
    for t, x, y, _ in chunks:
        if not len(t):
            continue
        summaries.append(summarise_events(t, x, y))
        event_count += len(t)
        if event_count > MAX_EVENTS:
            raise SampleError(f"holds more than the limit of {MAX_EVENTS:,} events")
    return np.array(summaries, np.int64).reshape(-1, 6)


def _sort_chunks(chunks: Iterable[Events], summary: RecordingSummary) -> Iterator[Events]:
    """Yield the events in time order, buffering only those that an event in a later chunk could precede."""
    min_times = summary.min_times
    max_times = summary.max_times
    # A chunk's watermark is the minimum time of all later chunks. Events up to that time can be yielded.
    watermarks = np.minimum.accumulate(np.append(min_times[1:], np.iinfo(np.int64).max)[::-1])[::-1]
    buffered: list[Events] = []
    for index, chunk in enumerate(chunk for chunk in chunks if len(chunk.t)):
        if not buffered and summary.is_sorted[index] and max_times[index] <= watermarks[index]:
            yield chunk
            continue
        buffered.append(chunk._replace(t=chunk.t.astype(np.int64)))
        midpoint = min_times[index] + (max_times[index] - min_times[index]) // 2
        if index + 1 < len(min_times) and min_times[index + 1] < midpoint:
            continue  # few events could be yielded, and sorting the buffer for every chunk would take quadratic time
        ready, remainder = _sort_and_split(buffered, watermarks[index])
        buffered = [remainder] if len(remainder.t) else []
        yield ready


def _sort_and_split(chunks: list[Events], max_time: int) -> tuple[Events, Events]:
    """Sort the events of `chunks` stably, and return those up to `max_time` and those after it."""
    merged = Events(*map(np.concatenate, zip(*chunks, strict=True)))
    order = np.argsort(merged.t, kind="stable")
    split = np.count_nonzero(merged.t <= max_time)
    earlier = Events(*(column[order[:split]] for column in merged))
    later = Events(*(column[order[split:]] for column in merged))
    return earlier, later


def _add_background_events(frame: np.ndarray, probability: float, rng: np.random.Generator) -> np.ndarray:
    """Give each pixel of `frame` an event of random polarity with `probability`."""
    # Where a pixel has a real event, the noise event is the later one half of the time.
    is_empty = np.abs(frame - np.float32(NONE)) < 64
    scaled_uniform = rng.random(frame.shape, np.float32) / np.where(is_empty, probability, probability / 2)
    noise = np.where(scaled_uniform < 0.5, ON, OFF)
    return np.where(scaled_uniform < 1, noise, frame).astype(np.uint8)


def _stack_frames(frames: Iterator[np.ndarray]) -> np.ndarray:
    first = next(frames)
    max_frames = MAX_STACK_BYTES // first.size
    stack = np.stack([*islice(chain([first], frames), max_frames)])
    if next(frames, None) is not None:
        raise _make_length_error(max_frames)
    return stack


def _make_length_error(max_frames: int) -> SampleError:
    return SampleError(f"over the limit of {max_frames:,} frames for one clip; `stream` and `timeline` take any length")
