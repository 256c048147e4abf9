"""Read the text headers and fixed-size records of binary event files."""

import re
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from emospike.io.events.columns import CHUNK_SIZE
from emospike.io.files import open_file

MAX_LINE_BYTES = 2**16


def read_header(path: str, prefix: bytes, end_pattern: bytes) -> bytes:
    """Return the leading text lines of the file at `path` that start with `prefix`.

    A line that matches `end_pattern` is the last one. Older files have no such line.
    """
    # The first event may also start with `prefix`, but is unlikely to be text up to a newline.
    line_pattern = re.compile(re.escape(prefix) + rb"[^\0-\x08]*\n")
    lines = []
    with open_file(path) as file:
        while line_pattern.fullmatch(line := file.readline(MAX_LINE_BYTES)):
            lines.append(line)
            if re.match(end_pattern, line):
                break
    return b"".join(lines)


def read_records(path: str, dtype: DTypeLike, offset: int = 0) -> Iterator[np.ndarray]:
    """Yield chunks of `dtype` records from byte `offset` of the file at `path`. A truncated last record is dropped."""
    with open_file(path) as file:
        file.seek(offset)
        while len(records := read_array(file, np.dtype(dtype), CHUNK_SIZE)):
            yield records


def read_array(file: IO[bytes], dtype: np.dtype, count: int) -> np.ndarray:
    """Read up to `count` complete elements of `dtype` from `file`."""
    content = file.read(count * dtype.itemsize)
    return np.frombuffer(content, dtype, len(content) // dtype.itemsize)


class CounterUnwrapper:
    """Converts successive chunks of a counter of `bit_count` bits to int64 values that keep increasing on overflow."""

    def __init__(self, bit_count: int) -> None:
        self._period = 2**bit_count
        self._last_value: np.ndarray = np.zeros(0, np.int64)

    def __call__(self, counter_values: np.ndarray) -> np.ndarray:
        values: np.ndarray = np.concatenate([self._last_value, counter_values], dtype=np.int64)
        if len(values) and np.ptp(values) > self._period // 2:
            values = np.unwrap(values, period=self._period)
        self._last_value = values[-1:]
        return values[len(values) - len(counter_values) :]
