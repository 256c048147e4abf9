"""Decode a video file. Both `video.read_frames` and `events.reading.read_recording` take their frames from here."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from emospike.io.containers import get_stream, open_container
from emospike.io.images import check_image_size

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer


class Video(NamedTuple):
    """A video stream and its decoded `frames`. `duration_seconds` is 0 if the container does not declare it."""

    stream: "VideoStream"
    duration_seconds: float
    frames: "Iterator[VideoFrame]"


@contextmanager
def open_video(path: str, *, use_frame_threads: bool) -> Iterator[Video]:
    """Yield the first video stream of the file at `path`. `use_frame_threads` decodes several frames at once."""
    with open_container(path) as container:
        stream = get_stream(container, "video")
        if use_frame_threads:
            stream.codec_context.thread_type = "AUTO"
        yield Video(stream, (container.duration or 0) / 1e6, _decode_frames(container, stream))


def _decode_frames(container: "InputContainer", stream: "VideoStream") -> "Iterator[VideoFrame]":
    for frame in container.decode(stream):
        check_image_size(frame.width, frame.height)
        yield frame
