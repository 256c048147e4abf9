"""Read jAER's AEDAT 2.0, from a DVS or a DAVIS. Each record is an address and a timestamp, both big-endian uint32.

Images are oriented as jAER displays them. It counts rows from the bottom and events' columns from the right, but
frames' columns from the left. It treats a DVS128's polarity bit of 0 as on, though the format's description says 1.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from emospike.errors import SampleError
from emospike.io.events.inivation import CHIP_FILE, find_chip
from emospike.io.events.recording import Events, EyeRecording, Size, TimedFrame
from emospike.io.events.records import CounterUnwrapper, read_records

# A DAVIS address, from bit 31 down: a flag for the intensity and motion sensors (1 bit), y (9), x (10), a subtype (2)
# and an intensity level (10). The flag and the subtype together give the record's type.
_TYPE_MASK = 1 << 31 | 3 << 10
_POLARITY_BIT = 2 << 10
_RESET_READ = 1 << 31
_SIGNAL_READ = 1 << 31 | 1 << 10
_LEVEL_MASK = 1023


def read_aedat2(path: str, header: bytes, chip_name: str | None) -> EyeRecording:
    """Read the records that follow `header` in the file at `path`, in the address layout of the camera `chip_name`."""
    offset = len(header)
    if not chip_name and (b"v2e" in header or not _has_16_bit_addresses(path, offset)):
        raise SampleError(
            f"its header names no camera, which decides how addresses are read; put a file {CHIP_FILE} in its "
            "directory or one above, holding DVS128, DAVIS240, DAVIS346, DAVIS640 or, for v2e's 640 × 480, DVS640"
        )
    chip = find_chip(chip_name or "DVS128")
    if chip is None:
        raise SampleError(f"recorded with a {chip_name}; in AEDAT 2.0, emospike reads only DVS and DAVIS cameras")
    if chip.layout == "dvs128":
        return EyeRecording(partial(_read_dvs128_events, path, offset), size=chip.size)
    if chip.layout == "dvs640":
        return EyeRecording(partial(_read_dvs640_events, path, offset), size=chip.size)
    events = partial(_read_davis_events, path, offset, chip.size)
    frames = partial(_read_davis_frames, path, offset, chip.size)
    return EyeRecording(events, frames=frames if any(frames()) else None, size=chip.size)


def _read_times_and_addresses(path: str, offset: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    unwrap = CounterUnwrapper(32)
    for records in read_records(path, (">u4", 2), offset):
        yield unwrap(records[:, 1]), records[:, 0].astype(np.uint32)


def _has_16_bit_addresses(path: str, offset: int) -> bool:
    """Return whether every address fits in 16 bits, which among jAER's cameras identifies a DVS128."""
    return all(addresses.max() < 2**16 for _, addresses in _read_times_and_addresses(path, offset))


def _read_dvs640_events(path: str, offset: int) -> Iterator[Events]:
    for times, addresses in _read_times_and_addresses(path, offset):
        x = ((addresses >> 1) & 1023).astype(np.int32)
        y = (addresses >> 11).astype(np.int32)
        yield Events(times, 639 - x, 479 - y, (addresses & 1) > 0)


def _read_dvs128_events(path: str, offset: int) -> Iterator[Events]:
    for times, addresses in _read_times_and_addresses(path, offset):
        is_event = addresses < 2**15  # the other records are external triggers
        event_addresses = addresses[is_event]
        x = (event_addresses >> 1) & 127
        y = event_addresses >> 8
        yield Events(times[is_event], 127 - x, 127 - y, (event_addresses & 1) == 0)


def _decode_davis_coordinates(addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    x = ((addresses >> 12) & 1023).astype(np.int16)
    y = ((addresses >> 22) & 511).astype(np.int16)
    return x, y


def _read_davis_events(path: str, offset: int, size: Size) -> Iterator[Events]:
    width, height = size
    for times, addresses in _read_times_and_addresses(path, offset):
        is_event = (addresses & (_TYPE_MASK ^ _POLARITY_BIT)) == 0
        event_addresses = addresses[is_event]
        x, y = _decode_davis_coordinates(event_addresses)
        yield Events(times[is_event], width - 1 - x, height - 1 - y, (event_addresses & _POLARITY_BIT) > 0)


def _read_davis_frames(path: str, offset: int, size: Size) -> Iterator[TimedFrame]:
    """Yield the frames. A pixel's brightness is the drop in its 10-bit level from its reset read to its signal read."""
    resets = _read_readouts(path, offset, size, _RESET_READ)
    next_reset = next(resets, None)
    if next_reset is None:
        return
    reset_levels = None
    for time, signal_levels in _read_readouts(path, offset, size, _SIGNAL_READ):
        while next_reset and next_reset[0] <= time:
            reset_levels = next_reset[1]
            next_reset = next(resets, None)
        if reset_levels is not None:
            yield time, (np.maximum(reset_levels - signal_levels, 0) >> 2).astype(np.uint8)


def _read_readouts(path: str, offset: int, size: Size, record_type: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the start time and the (height, width) levels of each complete sensor readout of `record_type`.

    A readout runs from one corner to the opposite one, so both x and y jump between consecutive readouts.
    """
    width, height = size
    pixel_count = width * height
    pending_times: np.ndarray = np.zeros(0, np.int64)
    pending_addresses: np.ndarray = np.zeros(0, np.uint32)
    for times, addresses in _read_times_and_addresses(path, offset):
        has_type = (addresses & _TYPE_MASK) == record_type
        pending_times = np.append(pending_times, times[has_type])
        pending_addresses = np.append(pending_addresses, addresses[has_type])
        x, y = _decode_davis_coordinates(pending_addresses)
        if x.max(initial=0) >= width or y.max(initial=0) >= height:
            raise SampleError(f"a frame's pixel lies outside the sensor, {width} × {height}")
        is_jump = (np.abs(np.diff(x)) > 1) & (np.abs(np.diff(y)) > 1)
        starts = np.append(0, np.flatnonzero(is_jump) + 1)
        lengths = np.diff(starts, append=len(pending_addresses))
        for start in starts[lengths == pixel_count]:
            span = slice(start, start + pixel_count)
            levels = np.zeros((height, width), np.int16)
            levels[y[span], x[span]] = pending_addresses[span] & _LEVEL_MASK
            yield int(pending_times[start]), levels[::-1]
        # An incomplete last readout may continue in the next chunk.
        consumed_count = starts[-1] if lengths[-1] < pixel_count else len(pending_addresses)
        pending_times = pending_times[consumed_count:]
        pending_addresses = pending_addresses[consumed_count:]
