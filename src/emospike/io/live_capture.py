"""Capture from cameras, microphones and pipes. A thread reads each source, and keeps only its newest data."""

import os
import re
import sys
import sysconfig
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, cast

import numpy as np

from emospike.errors import EmospikeError
from emospike.io.audio import SAMPLE_RATE, iterate_mono_blocks
from emospike.io.video import Frame, FrameClock

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.stream import Stream

# A device name, a path, or the file descriptor of a pipe.
Source = str | int
AUDIO_BUFFER_SECONDS = 6
# Probe only the first few packets, to start quickly. With no protocols, a playlist can't make FFmpeg open other files.
CONTAINER_OPTIONS = {"protocol_whitelist": "none", "analyzeduration": "200000", "fpsprobesize": "2"}
# What error messages call each stream type.
STREAM_DESCRIPTIONS = {"video": "video frames", "audio": "sound"}


class CaptureDriver(NamedTuple):
    ffmpeg_format: str
    name_template: str
    default_name: str | None


# By device kind and `sys.platform`.
CAPTURE_DRIVERS = {
    "camera": {
        "linux": CaptureDriver("video4linux2", "/dev/video{}", "0"),
        "darwin": CaptureDriver("avfoundation", "{}:none", "default"),
        "win32": CaptureDriver("dshow", "video={}", None),
    },
    "microphone": {
        "linux": CaptureDriver("alsa", "{}", "default"),
        "darwin": CaptureDriver("avfoundation", "none:{}", "default"),
        "win32": CaptureDriver("dshow", "audio={}", None),
    },
}


class LiveCapture:
    """The newest video frame and the last `AUDIO_BUFFER_SECONDS` of audio from `sources`.

    `stream_types` holds "video", "audio" or both. One source may supply both, or each may have its own source.
    """

    def __init__(self, sources: Sequence[Source], stream_types: set[str]) -> None:
        self._condition = threading.Condition()
        self._latest_frame: Frame | None = None
        self._audio_blocks: deque[np.ndarray] = deque()
        self._total_sample_count = 0
        self._buffered_sample_count = 0
        self._unclaimed_types = set(stream_types)
        self._unopened_source_count = len(sources)
        self._active_reader_count = len(sources)
        self._error: BaseException | None = None
        self._is_closed = False
        for source in sources:
            threading.Thread(target=self._run_reader, args=[source], daemon=True).start()

    def close(self) -> None:
        """Make each reader thread stop at its next frame."""
        self._is_closed = True

    def skip_backlog(self) -> None:
        """Wait for the first data, then up to a second while the readers consume the stale backlog of a pipe."""
        with self._condition:
            self._condition.wait_for(lambda: self._latest_frame or self._total_sample_count or self._has_ended())
        for _ in range(20):
            previous_seconds = self._get_stream_seconds()
            time.sleep(0.05)
            if self._get_stream_seconds() - previous_seconds < 0.2:
                return

    def frames(self) -> Iterator[Frame]:
        """Yield the newest frame each time. Frames that are superseded while the caller is busy are dropped."""
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._latest_frame or self._has_ended())
                frame = self._latest_frame
                self._latest_frame = None
            if frame is None:
                return
            yield frame

    def read_audio(self, until: float = 0) -> tuple[float, np.ndarray]:
        """Wait until `until` seconds of audio have been captured, or the sources have ended.

        Return the seconds captured so far, and the buffered mono waveform at `SAMPLE_RATE`.
        """
        with self._condition:
            self._condition.wait_for(lambda: self._has_ended() or self._total_sample_count >= until * SAMPLE_RATE)
            seconds = self._total_sample_count / SAMPLE_RATE
            blocks = list(self._audio_blocks)
        if not blocks:
            return seconds, np.zeros(0, np.float32)
        return seconds, next(iterate_mono_blocks([np.concatenate(blocks)], SAMPLE_RATE))

    def _get_stream_seconds(self) -> float:
        frame = self._latest_frame
        return max(frame.end if frame else 0, self._total_sample_count / SAMPLE_RATE)

    def _has_ended(self) -> bool:
        """Return whether every reader has finished. If one has failed, raise its error."""
        if self._error:
            raise self._error
        return self._active_reader_count == 0

    def _run_reader(self, source: Source) -> None:
        import av

        try:
            with _open_source(source) as (container, is_file):
                streams = self._claim_streams(source, container)
                self._decode_streams(container, streams, is_file)
        except (av.FFmpegError, OSError) as error:
            self._error = EmospikeError(f"{source}: can't be read live ({error.strerror or error})")
        except Exception as error:  # `_has_ended` raises it in the waiting thread
            self._error = error
        with self._condition:
            self._active_reader_count -= 1
            self._condition.notify_all()

    def _claim_streams(self, source: Source, container: "InputContainer") -> "list[Stream]":
        """Return the first stream in `container` of each type that no other source supplies yet."""
        with self._condition:
            streams: list[Stream] = []
            for stream_type in self._unclaimed_types:
                streams += getattr(container.streams, stream_type)[:1]
            self._unclaimed_types -= {stream.type for stream in streams}
            self._unopened_source_count -= 1
            if self._unclaimed_types and (not streams or self._unopened_source_count == 0):
                missing = " or ".join(STREAM_DESCRIPTIONS[name] for name in sorted(self._unclaimed_types))
                raise EmospikeError(f"{source}: has no {missing}")
            if not streams:
                raise EmospikeError(f"{source}: not needed, since another source supplies every required stream")
        return streams

    def _decode_streams(self, container: "InputContainer", streams: "list[Stream]", is_file: bool) -> None:
        """Decode `streams` into the buffers until they end. A file is slowed down to real time."""
        import av

        clock = next((FrameClock(stream) for stream in streams if isinstance(stream, av.VideoStream)), None)
        resampler = av.AudioResampler("fltp", rate=SAMPLE_RATE)
        start_time = time.monotonic()
        for decoded_frame in container.decode(*streams):
            if self._is_closed:
                return
            video_frame = (
                clock.add_timestamps(decoded_frame) if clock and isinstance(decoded_frame, av.VideoFrame) else None
            )
            if is_file:
                stream_seconds = video_frame.end if video_frame else self._total_sample_count / SAMPLE_RATE
                time.sleep(max(0, start_time + stream_seconds - time.monotonic()))
            with self._condition:
                if video_frame:
                    self._latest_frame = video_frame
                elif isinstance(decoded_frame, av.AudioFrame):
                    for resampled_frame in resampler.resample(decoded_frame):
                        self._append_audio(resampled_frame.to_ndarray().T)
                self._condition.notify_all()

    def _append_audio(self, block: np.ndarray) -> None:
        self._audio_blocks.append(block)
        self._total_sample_count += len(block)
        self._buffered_sample_count += len(block)
        while self._buffered_sample_count - len(self._audio_blocks[0]) >= AUDIO_BUFFER_SECONDS * SAMPLE_RATE:
            self._buffered_sample_count -= len(self._audio_blocks.popleft())


class _UnbufferedReader:
    """Returns the bytes that are available, whereas a file object would block until its buffer is full."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read(self, size: int) -> bytes:
        return os.read(self._descriptor, size)


@contextmanager
def _open_source(source: Source) -> "Iterator[tuple[InputContainer, bool]]":
    """Yield the container of `source`, and whether `source` is a regular file."""
    import av

    device = resolve_capture_device(source) if isinstance(source, str) else None
    if device:
        with _open_device(*device) as container:
            yield container, False
        return
    with ExitStack() as stack:
        reader: BinaryIO | _UnbufferedReader
        if isinstance(source, int):
            reader = _UnbufferedReader(source)
        elif source == "-":
            reader = _UnbufferedReader(sys.stdin.fileno())
        else:
            file = stack.enter_context(Path(source).open("rb"))
            reader = file if Path(source).is_file() else _UnbufferedReader(file.fileno())
        container = stack.enter_context(av.open(cast(BinaryIO, reader), "r", container_options=CONTAINER_OPTIONS))
        yield container, not isinstance(reader, _UnbufferedReader)


def _open_device(ffmpeg_format: str, name: str) -> "InputContainer":
    import av

    # Built-in cameras reject AVFoundation's default frame rate, 29.97.
    options = {"framerate": "30"} if ffmpeg_format == "avfoundation" else {}
    if ffmpeg_format == "alsa":
        _set_alsa_directories()
    return av.open(name, "r", format=ffmpeg_format, options=options)


def _set_alsa_directories() -> None:
    """Point the ALSA library in PyAV's wheels at the system's files. By default it uses its build directories."""
    multiarch = sysconfig.get_config_var("MULTIARCH")
    candidates = {
        "ALSA_CONFIG_DIR": ["/usr/share/alsa"],
        "ALSA_PLUGIN_DIR": [f"/usr/lib/{multiarch}/alsa-lib", "/usr/lib64/alsa-lib", "/usr/lib/alsa-lib"],
    }
    for variable, directories in candidates.items():
        for directory in directories:
            if Path(directory).is_dir():
                os.environ.setdefault(variable, directory)
                break


def resolve_capture_device(source: str, system: str = sys.platform) -> tuple[str, str] | None:
    """Return FFmpeg's format and device name on `system` for a `source` such as `camera` or `microphone:NAME`.

    The result is None for a pipe or a file.
    """
    kind, _, name = re.sub(r"^/dev/video(?=\d+$)", "camera:", source).partition(":")
    if kind not in CAPTURE_DRIVERS:
        return None
    if system not in CAPTURE_DRIVERS[kind]:
        raise EmospikeError(f"{source}: no {kind} is known on {system}; pipe it in from ffmpeg")
    driver = CAPTURE_DRIVERS[kind][system]
    if not (name or driver.default_name):
        raise EmospikeError(f"name the {kind}, as {kind}:NAME; `ffmpeg -list_devices true -f dshow -i x` lists them")
    if name.startswith("/"):
        return driver.ffmpeg_format, name
    return driver.ffmpeg_format, driver.name_template.format(name or driver.default_name)
