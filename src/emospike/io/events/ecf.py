"""Decode ECF, the compression of Prophesee's HDF5 files, whose HDF5 plugin comes only with their SDK.

A chunk starts with its event count and two flags (32 bits), and its first timestamp (64 bits). Run-length encoded
times follow. The flags then select one of three layouts:

- y, x and p packed together;
- runs of y, then x and p packed together;
- runs of y, groups of nearby x, then runs of p.
"""

import numpy as np
from numba import njit

from emospike.errors import SampleError

HDF5_FILTER_ID = 0x8ECF
MAX_CHUNK_EVENTS = 2**16 - 1
EVENT_DTYPE = np.dtype([("t", "i8"), ("x", "i2"), ("y", "i2"), ("p", "i2")])
_HEADER_BYTES = 12
_YXP_PACKED_FLAG = 2
_XP_PACKED_FLAG = 1
# With bounds checks, damaged input raises IndexError instead of reading or writing out of bounds.
_jit_with_bounds_checks = njit(nogil=True, cache=True, boundscheck=True)


def decode_chunk(chunk: bytes) -> np.ndarray:
    """Return the events of the compressed `chunk`, as an array of `EVENT_DTYPE`."""
    header = int.from_bytes(chunk[:4], "little")
    first_time = int.from_bytes(chunk[4:_HEADER_BYTES], "little", signed=True)
    data = np.frombuffer(chunk, np.uint8)
    events = np.zeros(min(header >> 2, MAX_CHUNK_EVENTS), EVENT_DTYPE)
    t, x, y, p = (events[name] for name in "txyp")
    try:
        offset = _decode_times(data, first_time, t)
        if header & _YXP_PACKED_FLAG:
            values = _unpack_values(chunk, offset, len(events), 32)
            y[:] = (values >> 12) & 2047
        elif header & _XP_PACKED_FLAG:
            offset = _decode_runs(data, offset, 2, 5, y)
            values = _unpack_values(chunk, offset, len(events), 16)
        else:
            offset = _decode_runs(data, offset, 2, 5, y)
            offset = _decode_column_groups(data, offset, x)
            _decode_runs(data, offset, 1, 7, p)
            return events
    except (IndexError, ValueError):
        raise SampleError("damaged: a chunk of its compressed events can't be decoded") from None
    x[:] = (values >> 1) & 2047
    p[:] = values & 1
    return events


def _unpack_values(chunk: bytes, offset: int, value_count: int, word_bits: int) -> np.ndarray:
    """Return `value_count` values from `offset`, where every three words of `word_bits` bits hold four values."""
    quarter = word_bits // 4
    word_count = 3 * ((value_count + 3) // 4)
    first, second, third = np.frombuffer(chunk, f"<u{word_bits // 8}", word_count, offset).reshape(-1, 3).T
    values = [
        first >> quarter,
        (first % 2**quarter) | ((second >> 2 * quarter) << quarter),
        (second % 2 ** (2 * quarter)) | ((third >> 3 * quarter) << 2 * quarter),
        third % 2 ** (3 * quarter),
    ]
    return np.stack(values, axis=1).ravel()[:value_count]


@_jit_with_bounds_checks
def _read_word(data: np.ndarray, offset: int, byte_count: int) -> int:
    """Return the little-endian unsigned integer of 1 or 2 bytes at `offset`."""
    word = np.int64(data[offset])
    if byte_count == 2:
        word += np.int64(data[offset + 1]) * 256
    return int(word)


@_jit_with_bounds_checks
def _decode_times(data: np.ndarray, time: int, times: np.ndarray) -> int:
    """Fill `times`, starting from `time`, and return the next offset.

    Each byte holds a time increment and an event count, of 4 bits each. An increment of 15 means that the count is
    the next 4 bits of a longer increment. A count of 15 means that a 16-bit count follows.
    """
    offset = _HEADER_BYTES
    index = 0
    shift = 0
    while index < len(times):
        increment, count = divmod(_read_word(data, offset, 1), 16)
        offset += 1
        if increment == 15:
            time += count << shift
            shift += 4
            continue
        if count == 15:
            count = _read_word(data, offset, 2)
            offset += 2
        time += increment
        shift = 0
        times[index : index + count] = time
        index += count
    return offset


@_jit_with_bounds_checks
def _decode_runs(data: np.ndarray, offset: int, word_bytes: int, count_bits: int, values: np.ndarray) -> int:
    """Fill `values`, and return the next offset.

    Each word holds a value and, in its low `count_bits`, a run length. If those are all set, a 16-bit length follows.
    """
    index = 0
    while index < len(values):
        value, count = divmod(_read_word(data, offset, word_bytes), 1 << count_bits)
        offset += word_bytes
        if count == (1 << count_bits) - 1:
            count = _read_word(data, offset, 2)
            offset += 2
        values[index : index + count] = value
        index += count
    return offset


@_jit_with_bounds_checks
def _decode_column_groups(data: np.ndarray, offset: int, x: np.ndarray) -> int:
    """Fill `x`, and return the next offset. Each word holds a column, and a 5-bit mask of the next five columns."""
    index = 0
    while index < len(x):
        column, mask = divmod(_read_word(data, offset, 2), 32)
        offset += 2
        mask |= 32  # the column itself
        for step in range(6):
            if mask & (32 >> step) and index < len(x):
                x[index] = column + step
                index += 1
    return offset
