"""Cameras' binary formats, HDF5, and long recordings."""

import shutil
import tracemalloc
import zipfile
from contextlib import suppress
from pathlib import Path

import faery
import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import emospike
import event_writers as writers
from emospike import EmospikeError, encoders
from emospike.data.samples import compute_content_key, decode_sample
from emospike.io.events import aedat4, ecf, isolation, lazy_arrays, records
from emospike.io.events.prophesee import read_prophesee_header

T = np.arange(600) * 1000
X, Y, P = np.random.default_rng(0).integers(0, [128, 128, 2], (len(T), 3)).T
EVENTS = np.stack([T, X, Y, P], axis=1).tolist()
IMAGES = np.random.default_rng(1).integers(0, 256, (2, 180, 240), np.uint8)
DAVIS = "eu.seebetter.ini.chips.davis.DAVIS240C"
WRITERS = {
    "dvs128.aedat": lambda events: writers.encode_aedat2(
        writers.create_dvs128_records(events), "ch.unizh.ini.jaer.chip.retina.DVS128"
    ),
    "davis.aedat": lambda events: writers.encode_aedat2(writers.create_davis_records(events), DAVIS),
    "unnamed-dvs128.aedat": lambda events: writers.encode_aedat2(writers.create_dvs128_records(events), None),
    "dvs240.aedat2": lambda events: writers.encode_aedat2(
        writers.create_davis_records(events), "eu.seebetter.ini.chips.davis.DVS240"
    ),
    "davis128.aedat": lambda events: writers.encode_aedat2(writers.create_davis_records(events, 128, 128), "Davis128"),
    "davi346.aedat": lambda events: writers.encode_aedat2(writers.create_davis_records(events, 346, 260), "DAVI346"),
    "jaer.dat": lambda events: writers.encode_aedat2(writers.create_dvs128_records(events), "DVS128"),
    "old-system.raw": lambda events: writers.encode_evt21(events, True).replace(b"endianness legacy", b"system_ID 49"),
    "new-system.raw": lambda events: writers.encode_evt21(events).replace(b"endianness little", b"system_ID 64"),
    "caer.aedat": lambda events: writers.encode_aedat3_header("DVS128") + writers.encode_aedat3_events(events),
    "little.raw": writers.encode_evt21,
    "legacy.raw": lambda events: writers.encode_evt21(events, legacy=True),
    "digit.bin": writers.encode_nmnist,
}
PIXELS = st.integers(0, 127)
BURSTS = st.tuples(st.sampled_from([0, 1, 14, 15, 16, 5000]), PIXELS, PIXELS, st.integers(0, 1), st.integers(1, 150))


def read_events(path):
    chunks = decode_sample(str(path), "eyes").events()
    return np.concatenate([np.stack([t, x, y, p > 0], axis=1) for t, x, y, p in chunks])


def expand_bursts(bursts, start=0):
    """Expand each (delay, x, y, p, count) into a run of events along a row, as a sensor reads them out."""
    times = start + np.cumsum([burst[0] for burst in bursts])
    events = []
    for time, (_, x, y, p, count) in zip(times, bursts, strict=True):
        events += [[int(time), (x + offset) % 128, y, p] for offset in range(count)]
    return events


@pytest.fixture
def small_chunks(monkeypatch):
    for module in ("records", "aedat3", "arrays", "text"):
        monkeypatch.setattr(f"emospike.io.events.{module}.CHUNK_SIZE", 97)
    monkeypatch.setattr(lazy_arrays, "MIN_STREAMED_BYTES", 0)


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=6)
@given(st.lists(BURSTS, max_size=6))
def test_every_event_is_read_back(name, small_chunks, tmp_path, bursts):
    events = EVENTS[:50] + expand_bursts(bursts, 50_000)
    (tmp_path / name).write_bytes(WRITERS[name](events))
    assert read_events(tmp_path / name).tolist() == events


@pytest.mark.parametrize(("name", "bits"), [("davis.aedat", 32), ("caer.aedat", 31), ("little.raw", 34)])
def test_times_keep_increasing_when_the_counter_overflows(name, bits, small_chunks, tmp_path):
    events = [[t + 2**bits - 300_000, *rest] for t, *rest in EVENTS]
    (tmp_path / name).write_bytes(WRITERS[name](events))
    assert read_events(tmp_path / name).tolist() == events


def test_literal_bytes_decode_as_the_format_descriptions_specify(tmp_path):
    cases = {
        "a.bin": (bytes.fromhex("0102800003 00f0000000 0405010000"), [[3, 1, 2, 1], [65536 + 8192, 4, 5, 0]]),
        # Its first byte is a `#`, and its last a line's end.
        "a.aedat": (
            f"#!AER-DAT2.0\r\n# AEChip: {DAVIS}\r\n".encode() + bytes.fromhex("230018000000000a"),
            [[10, 238, 39, 1]],
        ),
        "a.raw": (
            b"% evt 2.1\n% end\n"
            + np.array([8 << 60 | 1 << 32, 1 << 60 | 5 << 54 | 32 << 43 | 20 << 32 | 5], "<u8").tobytes(),
            [[69, 32, 20, 1], [69, 34, 20, 1]],
        ),
    }
    for name, (content, events) in cases.items():
        (tmp_path / name).write_bytes(content)
        assert read_events(tmp_path / name).tolist() == events


def test_a_header_without_a_camera_requires_a_chip_file(tmp_path):
    (tmp_path / "sad").mkdir()
    recordings = {
        "DVS640": [(t, (479 - y) << 11 | (639 - x) << 1 | p) for t, x, y, p in EVENTS],
        "DAVIS346": writers.create_davis_records(EVENTS, 346, 260),
    }
    for chip_name, addresses in recordings.items():
        (tmp_path / "aechip.txt").unlink(missing_ok=True)
        path = tmp_path / "sad/a.aedat"
        path.write_bytes(writers.encode_aedat2(addresses, None))
        with pytest.raises(EmospikeError, match=r"names no camera.*aechip\.txt"):
            read_events(path)
        unnamed_key = compute_content_key(str(path))
        (tmp_path / "aechip.txt").write_text(f"{chip_name}\n")
        assert read_events(path).tolist() == EVENTS
        assert compute_content_key(str(path)) != unnamed_key


@pytest.mark.parametrize(("version", "system_id", "size"), [("evt2", 21, (640, 480)), ("evt3", 48, (1280, 720))])
def test_a_system_id_implies_the_format_and_size(version, system_id, size, tmp_path):
    events = np.array([tuple(event) for event in EVENTS], faery.EVENTS_DTYPE)
    path = tmp_path / "a.raw"
    faery.events_stream_from_array(events, size).to_file(path, version=version)
    body = path.read_bytes()[read_prophesee_header(str(path)).byte_count :]
    path.write_bytes(f"% Date 2020-09-14\n% system_ID {system_id}\n% end\n".encode() + body)
    assert read_events(path).tolist() == EVENTS
    assert decode_sample(str(path), "eyes").size == size


def test_a_reader_that_aborts_fails_only_its_file(tmp_path, monkeypatch):
    child_source = "import os, sys\nfor line in sys.stdin:\n    os._exit(134)"
    monkeypatch.setattr(isolation, "_CHILD_SOURCE", child_source)
    monkeypatch.setattr(isolation, "_get_checker", lambda _: isolation._AbortChecker())
    path = shutil.copy(Path(__file__).parents[1] / "with_frames.aedat4", tmp_path)
    with pytest.raises(EmospikeError, match="crashed with status 134"):
        read_events(path)
    monkeypatch.undo()
    assert len(read_events(path)) == 4


def test_16_bit_aedat4_frames_share_one_white_level(monkeypatch):
    packets = [{"frame": {"t": level, "pixels": np.full((8, 8), level, np.uint16)}} for level in (180, 260, 1000)]
    monkeypatch.setattr(aedat4, "_read_packets", lambda *_: iter(packets))
    assert [frame[0, 0] for _, frame in aedat4._read_frames("a.aedat4", 0)] == [45, 65, 249]


def test_aedat2_has_its_frames_and_no_other_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "CHUNK_SIZE", 30_000)
    ignored_records = [(5, 1 << 10), (6, 1 << 31 | 3 << 10 | 999 << 12)]  # a trigger and a motion sample
    partial_frame, first, second = (
        writers.create_davis_frame_records(time, IMAGES[index]) for time, index in [(0, 1), (10, 0), (40_000, 1)]
    )
    content = writers.encode_aedat2(
        [*partial_frame[-50_000:-45_000], *ignored_records, *first, *writers.create_davis_records(EVENTS), *second],
        DAVIS,
    )
    path = tmp_path / "a.aedat"
    path.write_bytes(content + b"cut")
    times, images = zip(*decode_sample(str(path), "eyes").frames(), strict=True)
    assert times == (11, 40_001)
    assert (np.array(images) == IMAGES).all()
    assert read_events(path).tolist() == EVENTS


def test_aedat3_has_its_frames_and_only_valid_events(tmp_path):
    ignored_records = writers.encode_aedat3_events(EVENTS[:9], valid=0) + writers.encode_aedat3_packet(3, [b"\1" * 36])
    content = (
        writers.encode_aedat3_header("DAVIS240C")
        + ignored_records
        + writers.encode_aedat3_frame(7, IMAGES[0])
        + writers.encode_aedat3_events(EVENTS)
    )
    path = tmp_path / "a.aedat"
    path.write_bytes(content)
    recording = decode_sample(str(path), "eyes")
    ((time, image),) = recording.frames()
    assert (time, recording.size) == (7, (240, 180))
    assert (image == IMAGES[0]).all()
    assert read_events(path).tolist() == EVENTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.aedat", b"#!AER-DAT3.0\r\n", r"AEDAT 3\.0"),
        ("a.aedat", writers.encode_aedat2([], "CochleaAMS1c"), "CochleaAMS1c"),
        ("a.aedat", WRITERS["caer.aedat"](EVENTS) + writers.encode_aedat3_events(EVENTS, source=2), "several cameras"),
        ("a.aedat", writers.encode_aedat3_header("DVS128") + b"\xff" * 99, "damaged"),
        ("a.aedat", b"unrelated content", "not an event recording"),
        ("weights.bin", np.random.default_rng(0).bytes(5000), "N-MNIST"),
        ("a.h5", b"unrelated content", "not an HDF5 file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_raises_an_error_with_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(EmospikeError, match=message):
        read_events(tmp_path / name)


@pytest.mark.parametrize("flags", [0, 1, 2])
@given(st.lists(BURSTS, min_size=1, max_size=12))
def test_prophesee_hdf5_needs_no_plugin(flags, small_chunks, tmp_path, bursts):
    events = expand_bursts(bursts)
    writers.write_prophesee_hdf5(tmp_path / "a.hdf5", events, flags)
    assert read_events(tmp_path / "a.hdf5").tolist() == events
    assert decode_sample(f"{tmp_path}/a.hdf5", "eyes").size == (128, 128)


@settings(max_examples=200)
@given(st.sampled_from([0, 1, 2]), st.integers(0, 300), st.binary(max_size=4), st.booleans())
def test_a_damaged_ecf_chunk_is_at_worst_an_error(flags, offset, corrupt_bytes, is_truncated):
    chunk = writers.encode_ecf_chunk(EVENTS[:40], flags)
    remainder = b"" if is_truncated else chunk[offset + len(corrupt_bytes) :]
    with suppress(EmospikeError):
        assert len(ecf.decode_chunk(chunk[:offset] + corrupt_bytes + remainder)) <= ecf.MAX_CHUNK_EVENTS


@pytest.mark.parametrize(
    "arrays",
    [
        {"events/t": T, "events/x": X, "events/y": Y, "events/p": P, "ms_to_idx": T[:5]},
        {"ts": T / 1e6, "xs": X.astype(">u2"), "ys": Y, "ps": P > 0},
        {"davis/left/events": np.stack([X, Y, T / 1e6, 2 * P - 1], axis=1), "davis/left/imu": np.zeros((9, 4))},
        {"events": np.rec.fromarrays([T // 1000, X, Y, P], names="t_ms,x,y,p")},
    ],
)
def test_plain_hdf5_arrays_are_found_also_in_a_zip(arrays, small_chunks, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **hdf5plugin.Blosc())
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(tmp_path / "a.h5", "a.h5")
    assert read_events(tmp_path / "a.h5").tolist() == read_events(tmp_path / "a.zip/a.h5").tolist() == EVENTS


def test_hdf5_and_npz_of_the_same_arrays_encode_equally(small_chunks, tmp_path):
    arrays = {"t": T // 1000, "x": X, "y": Y, "p": P, "frames": IMAGES, "frame_times": [0, 500], "time_unit": "ms"}
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(arrays)
    first, second = (
        encoders.create("eye-clip")(decode_sample(f"{tmp_path}/a.{suffix}", "eyes")) for suffix in ("npz", "h5")
    )
    assert first.shape == (19, 2, 90, 90)
    assert (first == second).all()


def test_ambiguous_or_externally_linked_hdf5_is_rejected(tmp_path):
    with h5py.File(tmp_path / "stereo.h5", "w") as file:
        file.update({"left/events": EVENTS, "right/events": EVENTS})
    with h5py.File(tmp_path / "linked.h5", "w") as file:
        file["events"] = h5py.ExternalLink(tmp_path / "stereo.h5", "left/events")
    for name, message in [("stereo.h5", "/left/events and /right/events"), ("linked.h5", "found no events")]:
        with pytest.raises(EmospikeError, match=message):
            read_events(tmp_path / name)


@pytest.mark.parametrize("suffix", ["npz", "npy", "h5", "csv"])
def test_memory_does_not_grow_with_a_recordings_length(suffix, tmp_path, monkeypatch):
    for module in ("arrays", "text"):
        monkeypatch.setattr(f"emospike.io.events.{module}.CHUNK_SIZE", 2000)
    monkeypatch.setattr(lazy_arrays, "MIN_STREAMED_BYTES", 0)
    monkeypatch.setattr("emospike.io.events.text.MAX_IN_MEMORY_BYTES", 1)
    peaks = []
    for count in (40_000, 40_000, 200_000):
        path = tmp_path / f"{count}.{suffix}"
        table = np.arange(count)[:, None] * [10, 17, 15, 1] % [2**40, 33, 31, 2]
        if suffix == "h5":
            with h5py.File(path, "w") as file:
                file["events"] = table
        elif suffix == "csv":
            np.savetxt(path, table, "%d")
        elif suffix == "npz":
            np.savez(path, table)
        else:
            np.save(path, table)
        tracemalloc.start()
        frames = encoders.create("event-frame").stream(decode_sample(str(path), "eyes"))
        assert sum(1 for _ in frames) == count // 3300 + 1
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_real_digits_load_as_a_corpus(real):
    data = emospike.load_dataset(real / "nmnist.zip")
    assert (len(data), len(data.classes), data.modality, data.skipped) == (1100, 10, "eyes", [])
    assert encoders.create("event-frame").adapt_to(data.samples[:20]).sensor == (34, 34)
