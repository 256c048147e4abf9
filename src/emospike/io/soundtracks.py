"""Decode a file's audio to its end with FFmpeg, and fill the gaps between its timestamps with silence."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, groupby
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from emospike.errors import SampleError
from emospike.io.containers import get_stream, open_container
from emospike.io.files import open_file
from emospike.utils.threads import split_range

if TYPE_CHECKING:
    from av import AudioFrame, AudioLayout, AudioStream
    from av.container import InputContainer

BLOCK_SAMPLES = 2**17
# Containers round their timestamps, so a smaller drift is ignored.
MAX_DRIFT_SECONDS = 0.1
# A longer gap is treated as damage.
MAX_GAP_SECONDS = 6 * 3600
# Tags between or after an MP3's frames reach the decoder as invalid packets.
MAX_INVALID_MP3_PACKETS = 16


class Soundtrack(NamedTuple):
    """A stream of audio at `rate` hertz. Each of `blocks` is float32, of shape (samples, `channel_count`)."""

    rate: float
    channel_count: int
    blocks: Iterator[np.ndarray]


class _FrameFormat(NamedTuple):
    rate: int
    channel_count: int
    sample_format: str


@contextmanager
def open_soundtrack(path: str) -> Iterator[Soundtrack]:
    """Yield the first audio stream of the file at `path`, at the rate and in the channel layout of its first frame."""
    with open_container(path) as container:
        stream = get_stream(container, "audio")
        if container.format.name in ("wav", "aiff"):
            _require_declared_size(path)
        frames = _decode_frames(container, stream)
        first_frame = next(frames, None)
        if first_frame is None:
            raise SampleError("holds no audio samples")
        frames_and_gaps = _insert_gaps(chain([first_frame], frames))
        blocks = _convert_frames(frames_and_gaps, first_frame.sample_rate, first_frame.layout)
        yield Soundtrack(first_frame.sample_rate, first_frame.layout.nb_channels, blocks)


def _decode_frames(container: "InputContainer", stream: "AudioStream") -> "Iterator[AudioFrame]":
    import av

    invalid_count = 0
    sample_count = 0
    for packet in container.demux(stream):
        try:
            frames = cast("list[AudioFrame]", packet.decode())
        except av.InvalidDataError:
            invalid_count += 1
            if container.format.name != "mp3" or invalid_count > MAX_INVALID_MP3_PACKETS:
                raise SampleError(f"a damaged or truncated recording, at byte {packet.pos}") from None
            continue
        sample_count += sum(frame.samples for frame in frames)
        yield from frames
    if container.format.name == "flac" and sample_count < (stream.duration or 0):
        raise SampleError(f"truncated: it holds {sample_count:,} of {stream.duration:,} samples")


def _insert_gaps(frames: "Iterable[AudioFrame]") -> "Iterator[AudioFrame | float]":
    """Yield `frames`, and before each one that starts later than the previous one ends, the gap in seconds."""
    expected_time: float | None = None
    for frame in frames:
        drift = 0.0 if frame.time is None or expected_time is None else frame.time - expected_time
        if drift > MAX_GAP_SECONDS:
            raise SampleError(f"damaged: its timestamps jump by {drift:,.0f} s")
        if drift > MAX_DRIFT_SECONDS:
            yield drift
        if expected_time is None or abs(drift) > MAX_DRIFT_SECONDS:
            expected_time = frame.time
        if expected_time is not None:
            expected_time += frame.samples / frame.sample_rate
        yield frame


def _convert_frames(
    frames_and_gaps: "Iterable[AudioFrame | float]", rate: int, layout: "AudioLayout"
) -> Iterator[np.ndarray]:
    """Yield (samples, channels) blocks at `rate` and in `layout`, either of which can change within a stream."""
    import av

    for frame_format, group in groupby(frames_and_gaps, _get_frame_format):
        if frame_format is None:
            gap_seconds = sum(cast("Iterator[float]", group))
            for span in split_range(round(gap_seconds * rate), BLOCK_SAMPLES):
                yield np.zeros((span.stop - span.start, layout.nb_channels), np.float32)
            continue
        frames = cast("Iterator[AudioFrame]", group)
        if frame_format.rate != rate or frame_format.channel_count != layout.nb_channels:
            resampler = av.AudioResampler("flt", layout, rate)
            frames = chain.from_iterable(map(resampler.resample, chain(frames, [None])))  # None flushes it
        yield from _join_frames(frames)


def _get_frame_format(frame: "AudioFrame | float") -> _FrameFormat | None:
    if isinstance(frame, float):
        return None
    return _FrameFormat(frame.sample_rate, frame.layout.nb_channels, frame.format.name)


def _join_frames(frames: "Iterable[AudioFrame]") -> Iterator[np.ndarray]:
    """Yield blocks of about `BLOCK_SAMPLES` from frames of one format."""
    pending_frames = []
    sample_count = 0
    for frame in frames:
        pending_frames.append(frame)
        sample_count += frame.samples
        if sample_count >= BLOCK_SAMPLES:
            yield _convert_samples(pending_frames)
            pending_frames = []
            sample_count = 0
    if sample_count:
        yield _convert_samples(pending_frames)


def _convert_samples(frames: "list[AudioFrame]") -> np.ndarray:
    """Return float32 (samples, channels) with full scale at 1. This is faster than a filter graph for each file."""
    arrays = [frame.to_ndarray() for frame in frames]
    dtype = arrays[0].dtype
    samples = np.concatenate(arrays, axis=1, dtype=np.float32)
    if dtype.kind != "f":
        samples *= np.float32(2.0 ** (1 - 8 * dtype.itemsize))
    if dtype.kind == "u":
        samples -= 1
    return samples.T if frames[0].format.is_planar else samples.reshape(-1, frames[0].layout.nb_channels)


def _require_declared_size(path: str) -> None:
    """Raise `SampleError` for a truncated WAV or AIFF file, which FFmpeg would read without an error."""
    with open_file(path) as file:
        header = file.read(8)
        actual_size = file.seek(0, io.SEEK_END)
    is_little_endian = header.startswith((b"RIFF", b"RF64", b"BW64"))
    declared_size = int.from_bytes(header[4:], "little" if is_little_endian else "big")
    # Some programs miscount the header, and those that stream declare a size near 2 or 4 GB.
    if actual_size + 64 < declared_size < 0x7FFF0000:
        raise SampleError(f"truncated: it holds {actual_size:,} of {declared_size + 8:,} bytes")
