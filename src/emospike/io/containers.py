"""Open video files and other FFmpeg containers, and render their frames as a player would."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal, overload

import numpy as np
from PIL import Image

from emospike.errors import SampleError
from emospike.io.files import open_file

if TYPE_CHECKING:
    from av import AudioStream, VideoFrame, VideoStream
    from av.container import InputContainer

# A pixel aspect ratio beyond this, or its inverse, is treated as a damaged header.
MAX_PIXEL_ASPECT = 4


@contextmanager
def open_container(path: str) -> "Iterator[InputContainer]":
    """Open the file or zip member at `path` with FFmpeg. Decoding errors within the block become `SampleError`."""
    import av

    # With no protocols, a playlist with a media suffix can't make FFmpeg open other files or addresses.
    options = {"protocol_whitelist": "none"}
    try:
        with open_file(path) as file:
            # A WAV header names its codec, but FFmpeg would search many packets for another, which takes 16 ms.
            if file.read(12)[8:] == b"WAVE":
                options["max_probe_packets"] = "1"
            file.seek(0)
            with av.open(file, "r", container_options=options) as container:
                yield container
    except (av.FFmpegError, OSError) as error:
        # A damaged index makes FFmpeg seek the Python file to an invalid offset.
        if not isinstance(error, av.FFmpegError) and error.errno != errno.EINVAL:
            raise
        raise SampleError(f"not a recording, or a damaged one ({error.strerror})") from None


@overload
def get_stream(container: "InputContainer", kind: Literal["audio"]) -> "AudioStream": ...
@overload
def get_stream(container: "InputContainer", kind: Literal["video"]) -> "VideoStream": ...
def get_stream(container: "InputContainer", kind: str) -> "AudioStream | VideoStream":
    """Return the first stream in `container` of `kind`, which is "audio" or "video"."""
    streams = getattr(container.streams, kind)
    if not streams:
        raise SampleError("has no sound" if kind == "audio" else "has no video frames")
    if streams[0].codec_context is None:
        raise SampleError(f"its {kind} codec is unknown, or its header is damaged")
    return streams[0]


def get_pixel_aspect(stream: "VideoStream") -> float:
    """Return the width of a pixel of `stream` divided by its height."""
    aspect = float(stream.sample_aspect_ratio or 1)
    return aspect if 1 / MAX_PIXEL_ASPECT <= aspect <= MAX_PIXEL_ASPECT else 1.0


def render_frame(frame: "VideoFrame", pixel_format: str, pixel_aspect: float) -> np.ndarray:
    """Return `frame` in `pixel_format`, with square pixels, rotated and flipped by its display matrix."""
    matrix = _read_display_matrix(frame)
    x_scale, y_scale = np.linalg.norm(matrix, axis=1)
    # FFmpeg may already have reported the matrix's scales as the pixel aspect.
    if pixel_aspect == 1:
        pixel_aspect = np.clip(x_scale / y_scale, 1 / MAX_PIXEL_ASPECT, MAX_PIXEL_ASPECT)
    pixels: np.ndarray = frame.to_ndarray(format=pixel_format, width=round(frame.width * pixel_aspect))
    matrix = matrix / [[x_scale], [y_scale]]
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels = pixels.swapaxes(0, 1)
        matrix = matrix[::-1]
    x_step, y_step = np.where(matrix.diagonal() < 0, -1, 1)
    pixels = np.ascontiguousarray(pixels[::y_step, ::x_step])
    clockwise_degrees = np.degrees(np.arctan2(matrix[0, 1] * x_step, matrix[0, 0] * x_step))
    if abs(clockwise_degrees) < 1:
        return pixels
    return np.array(Image.fromarray(pixels).rotate(-clockwise_degrees, Image.Resampling.BILINEAR))


def _read_display_matrix(frame: "VideoFrame") -> np.ndarray:
    """Return the 2 × 2 matrix by which the row vector (x, y) of a stored pixel is multiplied to show it."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return np.eye(2)
    matrix = np.frombuffer(side_data, np.int32).reshape(3, 3)[:2, :2].astype(float)
    return matrix if np.linalg.det(matrix) else np.eye(2)
