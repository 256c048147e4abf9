"""Read an event file, a text table, a video or a directory of images as an `EyeRecording`."""

import io
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from emospike.errors import SampleError
from emospike.io.audio import MAX_SECONDS
from emospike.io.containers import get_pixel_aspect, render_frame
from emospike.io.events.formats import read_event_file
from emospike.io.events.recording import FRAME_MICROSECONDS, Events, EyeRecording, TimedFrame, assign_frame_times
from emospike.io.events.text import read_text_events
from emospike.io.files import get_file_kind, get_suffix, list_directory
from emospike.io.images import read_image, to_uint8
from emospike.io.video_decoder import open_video
from emospike.utils.atomic import write_file

# Matches the name of a directory of event frames. SEE's authors call it `event_30`.
EVENT_DIRECTORY_PATTERN = r"events?(?:_\d+)?"


def read_recording(path: str) -> EyeRecording:
    """Return the recording at `path`, which is a file or a directory of images, on disk or in a zip."""
    kind = get_file_kind(path)
    if kind == "video":
        return EyeRecording(frames=partial(_read_video_frames, path))
    if kind == "table" or get_suffix(path) == ".txt":
        return read_text_events(path)
    image_paths = _list_images(path)
    if not image_paths:
        return read_event_file(path)
    intensity_paths = _list_intensity_images(path)
    if intensity_paths is None:
        return EyeRecording(frames=partial(_read_timed_images, image_paths))
    return EyeRecording(
        event_frames=partial(_read_images, image_paths),
        frames=partial(_read_timed_images, intensity_paths) if intensity_paths else None,
    )


def list_sequence_files(directory: str) -> list[str]:
    """Return the paths of all the images that `read_recording(directory)` reads. Empty if it is not a sequence."""
    image_paths = _list_images(directory)
    if not image_paths:
        return []
    return image_paths + (_list_intensity_images(directory) or [])


def write_recording(path: Path, events: Events, frames: np.ndarray, frame_times: Sequence[int]) -> None:
    """Write `events`, `frames` of shape (count, height, width) and `frame_times` in microseconds to an `.npz` file."""
    content = io.BytesIO()
    np.savez_compressed(content, **events._asdict(), frames=frames, frame_times=frame_times, time_unit="us")
    write_file(path, content.getvalue())


def _list_images(directory: str) -> list[str]:
    return [path for path in list_directory(directory) if get_file_kind(path) == "image"]


def _list_intensity_images(directory: str) -> list[str] | None:
    """Return the images in `frame/CLASS/SEQUENCE` for SEE's `event/CLASS/SEQUENCE`, or None for any other layout."""
    absolute_path = Path(directory).absolute().as_posix()
    match = re.fullmatch(rf"(.*/){EVENT_DIRECTORY_PATTERN}(/[^/]+/[^/]+)", absolute_path, re.IGNORECASE)
    if not match:
        return None
    root, sequence = match.groups()
    for name in ("frame", "Frame", "FRAME"):
        image_paths = _list_images(root + name + sequence)
        if image_paths:
            return image_paths
    return []


def _read_images(paths: list[str]) -> Iterator[np.ndarray]:
    return (to_uint8(read_image(path)) for path in paths)


def _read_timed_images(paths: list[str]) -> Iterator[TimedFrame]:
    return assign_frame_times(_read_images(paths))


def _read_video_frames(path: str) -> Iterator[TimedFrame]:
    """Yield the frames with the container's own timestamps, which are part of the recording's digest."""
    with open_video(path, use_frame_threads=False) as video:
        if video.duration_seconds > MAX_SECONDS:
            raise SampleError(f"longer than the limit of {MAX_SECONDS} s for a video")
        for index, frame in enumerate(video.frames):
            time = index * FRAME_MICROSECONDS if frame.time is None else round(frame.time * 1e6)
            yield time, render_frame(frame, "gray", get_pixel_aspect(video.stream))
