"""An eye recording from any source. It is read lazily, in chunks, so that a long one fits in memory."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emospike.errors import SampleError

# The pixel values of an event frame.
ON, OFF, NONE = 255, 0, 127
# The interval between frames that have no timestamps.
FRAME_MICROSECONDS = 33_000
MAX_EVENTS = 20_000_000_000
MAX_HOURS = 6
MAX_SENSOR_SIDE = 4096
# A sensor's noise alone gives events more often than this, so a longer pause in a clip means a wrong timestamp.
MAX_PAUSE_SECONDS = 60

# A sensor's width and height, in pixels.
Size = tuple[int, int]
# A time in microseconds, and a greyscale uint8 image.
TimedFrame = tuple[int, np.ndarray]


class Events(NamedTuple):
    """A chunk of events: microseconds, column, row, and polarity, which is on where it is over 0."""

    t: np.ndarray
    x: np.ndarray
    y: np.ndarray
    p: np.ndarray


def assign_frame_times(images: Iterable[np.ndarray]) -> Iterator[TimedFrame]:
    """Pair `images`, which have no timestamps, with times `FRAME_MICROSECONDS` apart."""
    return ((index * FRAME_MICROSECONDS, image) for index, image in enumerate(images))


@dataclass(frozen=True)
class EyeRecording:
    """Raw `events`, or `event_frames` already accumulated, or neither (a video), and optional intensity `frames`.

    Each of the three is a function that returns a new iterator. `size` is the sensor's (width, height), if known.
    `background` is the rate of noise to add, in events per pixel and second, and `seed` is that noise's random seed.
    """

    events: Callable[[], Iterable[Events]] | None = None
    event_frames: Callable[[], Iterable[np.ndarray]] | None = None
    frames: Callable[[], Iterable[TimedFrame]] | None = None
    size: Size | None = None
    # Returns the frames' times alone, for formats where that is faster than reading `frames`.
    frame_times: Callable[[], list[int]] | None = None
    background: float = 0.0
    seed: int = 0
    # The limit on the total size of its frames, if they are all to be held in memory.
    max_bytes: int | None = None

    def require_no_long_pause(self) -> None:
        """Raise `SampleError` if the events pause for over `MAX_PAUSE_SECONDS`. They need not be in order."""
        if self.events is None:
            return
        active_seconds = [np.zeros(0, np.int64)]
        for chunk in self.events():
            if not len(chunk.t):
                continue
            bounds = np.array([chunk.t.min(), chunk.t.max()], np.int64) // 10**6
            if bounds[1] - bounds[0] <= MAX_PAUSE_SECONDS:  # no long pause fits within this chunk
                active_seconds.append(bounds)
            else:
                active_seconds.append(np.unique(chunk.t.astype(np.int64) // 10**6))
        pause = np.diff(np.unique(np.concatenate(active_seconds))).max(initial=0)
        if pause > MAX_PAUSE_SECONDS:
            raise SampleError(
                f"has no event for {pause:,} s, over the limit of {MAX_PAUSE_SECONDS} s for one clip; "
                "remove the events with stray timestamps, or cut it into clips"
            )

    def compute_digest(self, timed: bool = True) -> str:
        """Return the SHA-256 of the content. All of it is read, so damage raises `SampleError`.

        If `timed` is false, the frames' times and shapes are left out, as in the digests of model format 1.
        """
        is_empty = True
        column_hashes = [hashlib.sha256() for _ in Events._fields]
        if self.events:
            for t, x, y, p in self.events():
                is_empty &= len(t) == 0
                columns = t.astype("i8"), x.astype("i2"), y.astype("i2"), p > 0
                for column_hash, column in zip(column_hashes, columns, strict=True):
                    column_hash.update(column.data)
        image_hash = hashlib.sha256()
        for time, image in self._iterate_images():
            is_empty = False
            image_hash.update(image.tobytes())
            if timed:
                image_hash.update(f"{image.shape}{time}".encode())
        if is_empty:
            raise SampleError("holds no events")
        return hashlib.sha256(b"".join(part.digest() for part in (*column_hashes, image_hash))).hexdigest()

    def _iterate_images(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the event frames with their indices, then the intensity frames with their times."""
        if self.event_frames:
            yield from enumerate(self.event_frames())
        if self.frames:
            yield from self.frames()
