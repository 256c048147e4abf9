"""Encode events as each binary format's description specifies. `events` is a list of [t, x, y, p] integers."""

import struct
from itertools import groupby

import h5py
import numpy as np

ECF_YXP_PACKED = 2
ECF_XP_PACKED = 1


def encode_nmnist(events):
    return b"".join(bytes([x, y]) + (p << 23 | t).to_bytes(3, "big") for t, x, y, p in events)


def encode_aedat2(records, chip_name):
    """Return a file of the (time, address) `records`. The header omits `chip_name` if it is None."""
    header = "#!AER-DAT2.0\r\n# This is a raw AE data file - do not edit\r\n"
    if chip_name:
        header += f"# AEChip: {chip_name}\r\n"
    return header.encode() + b"".join(struct.pack(">II", address, t % 2**32) for t, address in records)


def create_dvs128_records(events):
    return [(t, (127 - y) << 8 | (127 - x) << 1 | 1 - p) for t, x, y, p in events]


def create_davis_records(events, width=240, height=180):
    return [(t, (height - 1 - y) << 22 | (width - 1 - x) << 12 | p << 11) for t, x, y, p in events]


def create_davis_frame_records(time, image):
    """Return all the reset reads of `image`, then all its signal reads. Unlike an event's, x counts from the left."""
    return [
        (time + is_signal, 1 << 31 | y << 22 | x << 12 | is_signal << 10 | 1023 - is_signal * 4 * int(level))
        for is_signal in (0, 1)
        for (x, y), level in np.ndenumerate(image[::-1].T)
    ]


def encode_aedat3_header(chip_name):
    return f"#!AER-DAT3.1\r\n#Format: RAW\r\n#Source 1: {chip_name}\r\n#!END-HEADER\r\n".encode()


def encode_aedat3_packet(event_type, rows, overflow_count=0, source=1):
    header = struct.pack("<2h6i", event_type, source, len(rows[0]), 4, overflow_count, *[len(rows)] * 3)
    return header + b"".join(rows)


def encode_aedat3_events(events, valid=1, source=1):
    """Return packets of up to seven events."""
    packets = []
    for overflow_count, group in groupby(events, lambda event: event[0] >> 31):
        rows = [struct.pack("<Ii", x << 17 | y << 2 | p << 1 | valid, t % 2**31) for t, x, y, p in group]
        for start in range(0, len(rows), 7):
            packets.append(encode_aedat3_packet(1, rows[start : start + 7], overflow_count, source))
    return b"".join(packets)


def encode_aedat3_frame(time, image):
    fields = struct.pack("<9i", 1 << 1 | 1, time - 5, time + 9, time, time + 4, *image.shape[::-1], 0, 0)
    return encode_aedat3_packet(2, [fields + (image.astype("<u2") * 257).tobytes()])


def encode_evt21(events, legacy=False):
    words = []  # (upper half, lower half)
    for t, x, y, p in events:
        words.append((8 << 28 | t >> 6 & 2**28 - 1, 0))
        words.append((p << 28 | t % 64 << 22 | x // 32 * 32 << 11 | y, 1 << x % 32))
    header = f"% endianness {'legacy' if legacy else 'little'}\n% format EVT21;height=128;width=128\n% end\n"
    return header.encode() + b"".join(struct.pack("<II", *(word if legacy else word[::-1])) for word in words)


def encode_ecf_chunk(events, flags):
    """`flags` is 0, `ECF_XP_PACKED` or `ECF_YXP_PACKED`."""
    times, columns, rows, polarities = zip(*events, strict=True)
    content = struct.pack("<Iq", len(events) << 2 | flags, times[0]) + _encode_times(times)
    if flags == ECF_YXP_PACKED:
        return content + _pack_values([y << 12 | x << 1 | p for _, x, y, p in events], 32)
    content += _encode_runs(rows, count_bits=5, word_bytes=2)
    if flags == ECF_XP_PACKED:
        return content + _pack_values([x << 1 | p for _, x, _, p in events], 16)
    return content + _encode_column_groups(columns) + _encode_runs(polarities, count_bits=7, word_bytes=1)


def _encode_times(times):
    content = b""
    previous_time = times[0]
    for time, run in groupby(times):
        increment = time - previous_time
        previous_time = time
        if increment >= 15:
            content += bytes(0xF0 | int(digit, 16) for digit in reversed(f"{increment:x}"))
            increment = 0
        content += _encode_run(increment, len(list(run)), count_bits=4, word_bytes=1)
    return content


def _encode_column_groups(columns):
    groups = []
    for x, previous_x in zip(columns, (None, *columns), strict=False):
        if groups and previous_x < x <= (groups[-1] >> 5) + 5:
            groups[-1] |= 32 >> (x - (groups[-1] >> 5))
        else:
            groups.append(x << 5)
    return struct.pack(f"<{len(groups)}H", *groups)


def _encode_runs(values, count_bits, word_bytes):
    return b"".join(_encode_run(value, len(list(run)), count_bits, word_bytes) for value, run in groupby(values))


def _encode_run(value, count, count_bits, word_bytes):
    max_count = 2**count_bits - 1
    word = (value << count_bits | min(count, max_count)).to_bytes(word_bytes, "little")
    return word + count.to_bytes(2, "little") if count >= max_count else word


def _pack_values(values, word_bits):
    quarter = word_bits // 4
    words = []
    for first, second, third, fourth in np.pad(values, (0, -len(values) % 4)).reshape(-1, 4).tolist():
        words += [
            first << quarter | second % 2**quarter,
            second >> quarter << 2 * quarter | third % 4**quarter,
            third >> 2 * quarter << 3 * quarter | fourth,
        ]
    return np.array(words, f"<u{word_bits // 8}").tobytes()


def write_prophesee_hdf5(path, events, flags, chunk_size=400):
    dtype = np.dtype([("x", "<u2"), ("y", "<u2"), ("p", "<i2"), ("t", "<i8")], align=True)
    with h5py.File(path, "w") as file:
        file.attrs["geometry"] = "128x128"
        table = file.create_dataset(
            "CD/events",
            len(events),
            dtype,
            chunks=chunk_size,
            maxshape=[None],
            compression=0x8ECF,
            allow_unknown_filter=True,
        )
        for start in range(0, len(events), chunk_size):
            table.id.write_direct_chunk((start,), encode_ecf_chunk(events[start : start + chunk_size], flags))
        file["CD/indexes"] = np.zeros(2, [("id", "<u8"), ("ts", "<i8")])
        file["EXT_TRIGGER/events"] = np.zeros(0, [("p", "<i2"), ("t", "<i8"), ("id", "<i2")])
