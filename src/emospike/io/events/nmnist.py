"""Read the `.bin` files of N-MNIST and N-Caltech101. An event is 5 bytes: x, y, a polarity bit and a 23-bit time."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from emospike.errors import SampleError
from emospike.io.events.recording import Events, EyeRecording
from emospike.io.events.records import read_records

RECORD_DTYPE = np.dtype([("x", "u1"), ("y", "u1"), ("high", "u1"), ("low", ">u2")])
# A record with this y is not an event: it adds `OVERFLOW_MICROSECONDS` to all later times.
OVERFLOW_Y = 240
OVERFLOW_MICROSECONDS = 2**13


def read_nmnist(path: str) -> EyeRecording:
    """Read the file at `path`. Its times must increase, since it has no header and `.bin` is a common suffix."""
    first_chunk = next(_read_events(path), None)
    time_steps = np.diff(first_chunk.t) if first_chunk else np.zeros(0)
    if not time_steps.any() or np.mean(time_steps < 0) > 0.05:
        raise SampleError("not events in N-MNIST's format of 5 bytes each, the only kind of .bin that emospike reads")
    return EyeRecording(partial(_read_events, path))


def _read_events(path: str) -> Iterator[Events]:
    previous_overflow_count = 0
    for records in read_records(path, RECORD_DTYPE):
        is_event = records["y"] != OVERFLOW_Y
        overflow_counts = previous_overflow_count + np.cumsum(~is_event)
        previous_overflow_count = overflow_counts[-1]
        stored_times = ((records["high"] & 127).astype(np.int64) << 16) | records["low"]
        times = stored_times + OVERFLOW_MICROSECONDS * overflow_counts
        yield Events(times[is_event], records["x"][is_event], records["y"][is_event], records["high"][is_event] > 127)
