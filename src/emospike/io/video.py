"""Read the timed frames of a video file, or of a directory of images, one at a time."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from emospike.io.containers import get_pixel_aspect, get_stream, open_container, render_frame
from emospike.io.events.reading import list_sequence_files
from emospike.io.files import get_file_kind
from emospike.io.images import check_image_size, read_image
from emospike.io.video_decoder import open_video
from emospike.utils.progress import report_progress

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.stream import Stream

# In frames a second, for sources that declare no rate.
DEFAULT_FRAME_RATE = 30
# Progress is reported only for longer videos.
MIN_PROGRESS_SECONDS = 30
PROGRESS_STAGE = "Seconds of video"


class Frame(NamedTuple):
    """A frame that is displayed from `start` to `end`, in seconds from the first frame.

    `grey()` returns its (height, width) float32 pixels in 0..1. It converts on demand, since most frames are skipped.
    """

    start: float
    end: float
    grey: Callable[[], np.ndarray]


def is_video_or_sequence(path: str) -> bool:
    """Return whether `path` is a video file or a directory of images."""
    kind = get_file_kind(path)
    return kind == "video" or (kind is None and bool(list_sequence_files(path)))


def read_frames(path: str) -> Iterator[Frame]:
    """Yield the frames of the video file or the directory of images at `path`."""
    image_paths = list_sequence_files(path) if get_file_kind(path) is None else []
    if image_paths:
        yield from create_evenly_timed_frames(partial(read_image, image_path) for image_path in image_paths)
        return
    with open_video(path, use_frame_threads=True) as video:
        clock = FrameClock(video.stream)
        total_seconds = int(video.duration_seconds)
        reports_progress = total_seconds > MIN_PROGRESS_SECONDS
        for frame in map(clock.add_timestamps, video.frames):
            if reports_progress and int(frame.start) < int(frame.end) < total_seconds:
                report_progress(PROGRESS_STAGE, int(frame.end), total_seconds)
            yield frame
        if reports_progress:
            report_progress(PROGRESS_STAGE, total_seconds, total_seconds)


def get_audio_delay(path: str) -> float:
    """Return how many seconds after its first frame the audio of the video at `path` starts."""
    with open_container(path) as container:
        audio_start = _get_start_seconds(get_stream(container, "audio"))
        video_start = _get_start_seconds(get_stream(container, "video"))
    return round(audio_start - video_start, 3)


def _get_start_seconds(stream: "Stream") -> float:
    return float((stream.start_time or 0) * (stream.time_base or 0))


def create_evenly_timed_frames(image_loaders: Iterable[Callable[[], np.ndarray]]) -> Iterator[Frame]:
    """Yield a frame at `DEFAULT_FRAME_RATE` for each of `image_loaders`, which return greyscale images."""
    for index, load_image in enumerate(image_loaders):
        yield Frame(index / DEFAULT_FRAME_RATE, (index + 1) / DEFAULT_FRAME_RATE, load_image)


class FrameClock:
    """Assigns increasing times from 0 to the frames of `stream`, even where timestamps are missing or decrease.

    `step` is the nominal duration of a frame, in seconds.
    """

    def __init__(self, stream: "VideoStream") -> None:
        self.step = 1 / float(stream.guessed_rate or stream.average_rate or DEFAULT_FRAME_RATE)
        self._pixel_aspect = get_pixel_aspect(stream)
        self._time_offset: float | None = None
        self._last_start = -self.step

    def add_timestamps(self, frame: "VideoFrame") -> Frame:
        """Return `frame`, which must be the next one of the stream, with its start and end times."""
        check_image_size(frame.width, frame.height)
        if frame.time is None:
            start = self._last_start + self.step
        else:
            if self._time_offset is None or frame.time - self._time_offset <= self._last_start:
                self._time_offset = frame.time - (self._last_start + self.step)
            start = frame.time - self._time_offset
        self._last_start = start
        return Frame(start, start + self.step, lambda: self.render(frame, "gray") / np.float32(255))

    def render(self, frame: "VideoFrame", pixel_format: str) -> np.ndarray:
        """Return the pixels of `frame` in FFmpeg's `pixel_format`, as a player would display them."""
        return render_frame(frame, pixel_format, self._pixel_aspect)
