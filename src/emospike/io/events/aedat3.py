"""Read cAER's AEDAT 3.1, as in DVS Gesture: little-endian packets, each of one event type from one camera."""

import io
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from emospike.errors import SampleError
from emospike.io.events.columns import CHUNK_SIZE
from emospike.io.events.inivation import find_chip
from emospike.io.events.recording import Events, EyeRecording, TimedFrame
from emospike.io.events.records import read_array
from emospike.io.files import MAX_MEMBER_BYTES, open_file
from emospike.io.images import convert_image_array, to_uint8

POLARITY_TYPE = 1
FRAME_TYPE = 2
_PACKET_HEADER = np.dtype(
    [("type", "<i2"), ("source", "<i2")]
    + [(name, "<i4") for name in ("size", "time_offset", "overflows", "capacity", "count", "valid")]
)
_POLARITY_EVENT_BYTES = 8
# Nine int32 fields precede a frame's pixels.
_FRAME_HEADER_BYTES = 36
# Each packet counts as this many extra events towards `CHUNK_SIZE`, which bounds the number of packets in a chunk.
_PACKET_OVERHEAD = 64


class _Packet(NamedTuple):
    time_base: int  # microseconds to add to its 31-bit timestamps
    rows: np.ndarray  # uint8, one row for each valid event


def read_aedat3(path: str, offset: int, chip_name: str | None) -> EyeRecording:
    """Read the packets from byte `offset` of the file at `path`. `chip_name` determines the sensor size."""
    frames = partial(_read_frames, path, offset)
    chip = find_chip(chip_name) if chip_name else None
    size = chip.size if chip else None
    return EyeRecording(partial(_read_events, path, offset), frames=frames if any(frames()) else None, size=size)


def _read_packets(path: str, offset: int, event_type: int) -> Iterator[_Packet]:
    sources: set[int] = set()
    with open_file(path) as file:
        file.seek(offset)
        while len(headers := read_array(file, _PACKET_HEADER, 1)):
            packet_type, source, event_bytes, _, overflow_count, capacity, event_count, _ = headers[0].item()
            if (
                packet_type < 0
                or event_bytes < 8
                or not 0 <= event_count <= capacity <= MAX_MEMBER_BYTES // event_bytes
            ):
                position = file.tell() - _PACKET_HEADER.itemsize
                raise SampleError(f"damaged: no AEDAT 3.1 packet starts at byte {position:,}")
            if packet_type != event_type:
                file.seek(event_bytes * capacity, io.SEEK_CUR)
                continue
            sources.add(source)
            if len(sources) > 1:
                raise SampleError("holds several cameras' events; save one camera's in a file of its own")
            if not _is_valid_event_size(event_type, event_bytes):
                raise SampleError(f"damaged: its events of type {event_type} have {event_bytes} bytes")
            rows = read_array(file, np.dtype((np.uint8, event_bytes)), capacity)[:event_count]
            is_valid = (rows[:, 0] & 1) > 0
            yield _Packet(overflow_count << 31, rows[is_valid])


def _is_valid_event_size(event_type: int, byte_count: int) -> bool:
    if event_type == POLARITY_TYPE:
        return byte_count == _POLARITY_EVENT_BYTES
    return byte_count >= _FRAME_HEADER_BYTES


def _read_events(path: str, offset: int) -> Iterator[Events]:
    """Yield the events. A packet may hold only a few, so many packets are decoded together."""
    pending_packets = []
    pending_size = 0
    for packet in _read_packets(path, offset, POLARITY_TYPE):
        pending_packets.append(packet)
        pending_size += len(packet.rows) + _PACKET_OVERHEAD
        if pending_size >= CHUNK_SIZE:
            yield _decode_events(pending_packets)
            pending_packets = []
            pending_size = 0
    if pending_packets:
        yield _decode_events(pending_packets)


def _decode_events(packets: list[_Packet]) -> Events:
    time_bases = np.repeat([packet.time_base for packet in packets], [len(packet.rows) for packet in packets])
    addresses, times = np.concatenate([packet.rows for packet in packets]).view("<u4").T
    return Events(time_bases + times, addresses >> 17, (addresses >> 2) & 0x7FFF, (addresses & 2) > 0)


def _read_frames(path: str, offset: int) -> Iterator[TimedFrame]:
    for packet in _read_packets(path, offset, FRAME_TYPE):
        for row in packet.rows:
            info, _, _, exposure_start, _, width, height, left, top = row[:_FRAME_HEADER_BYTES].view("<i4").tolist()
            channel_count = (info >> 1) & 7
            byte_count = 2 * height * width * channel_count
            data = row[_FRAME_HEADER_BYTES:][:byte_count]
            if min(height, width, channel_count) < 1 or len(data) != byte_count:
                raise SampleError(
                    f"damaged: a frame declares {width} × {height} × {channel_count} values, but has {len(data)} bytes"
                )
            if left or top:
                raise SampleError(
                    f"its frames cover only a region of the sensor, from ({left}, {top}), so they don't align with "
                    "its events"
                )
            pixels = data.view("<u2").reshape(height, width, channel_count)
            yield packet.time_base + exposure_start, to_uint8(convert_image_array(pixels, 2**16 - 1))
