"""Units, sizes and column orders, as cameras and their tools write them."""

import numpy as np
import pytest

import emospike
from emospike import EmospikeError, encoders
from emospike.data.loading import compute_format1_digests, create_dataset
from emospike.data.samples import decode_sample
from emospike.encoders.front_end import FrontEnd
from emospike.io.events.native_readers import prepare_native_read
from tiny import tiny

T = np.arange(2001) * 1000
X, Y, P = np.random.default_rng(0).integers(0, [64, 48, 2], (len(T), 3)).T
EVENTS = np.rec.fromarrays([T, X, Y, P], names="t,x,y,p")
UNIX_TIME = 1_700_000_000


def read_event_frames(path):
    return encoders.create("event-frame")(decode_sample(str(path), "eyes"))


def write_table(path, header, columns, separator=","):
    path.parent.mkdir(exist_ok=True)
    path.write_text(header + "\n".join(separator.join(map(str, row)) for row in zip(*columns, strict=True)))
    return path


@pytest.mark.parametrize(
    ("name", "header", "columns", "separator"),
    [
        ("a.csv", "t_ms,x,y,p\n", [T // 1000, X, Y, P], ","),
        ("a.csv", "x;y;Time [ns];polarity\n", [X, Y, T * 1000, P], ";"),
        ("a.csv", "Timestamp (µs),x,y,p\n", [T, X, Y, P], ","),
        ("a.csv", "# time unit: ms\nt,x,y,p\n", [T / 1000 + 0.5, X, Y, P], ","),
        ("a.csv", "Anna's time trial, 2 s\nt,x,y,p\n", [T, X, Y, P], ","),
        ("a.csv", "t,x,y,p\n", [T * 1000 + UNIX_TIME * 10**9, X, Y, P], ","),
        ("a.csv", "t,x,y,p\n", [T / 1e6 + UNIX_TIME, X, Y, P], ","),
        ("a.csv", "t,x,y,p\n", [T // 1000 + UNIX_TIME * 1000, X, Y, P], ","),
        ("a.csv", "%geometry:64,48\n", [X, Y, P, T], ","),
        ("a.txt", "# simulated\n# seconds, column, row, polarity\n", [T / 1e6, X, Y, P], " "),
        ("a.txt", "# Format is time (float s), x, y, polarity (0=off, 1=on), one a line\n", [T / 1e6, X, Y, P], " "),
        ("a.txt", "# columns: t y x p\n", [T, Y, X, P], " "),
        ("a.csv", "y@48,x@64,t,on\n", [Y, X, T, P], ","),
        ("a.txt", "64 48\n", [T / 1e6, X, Y, 2 * P - 1], " "),
    ],
)
def test_declared_and_inferred_units_give_the_same_frames(name, header, columns, separator, tmp_path):
    expected = encoders.create("event-frame")(EVENTS)
    assert expected.shape == (61, 48, 64)
    np.testing.assert_array_equal(read_event_frames(write_table(tmp_path / name, header, columns, separator)), expected)


@pytest.mark.parametrize("times", [T // 1000, T * 10 + UNIX_TIME * 1000, T / 1000 + 0.25, T * 1000])
def test_an_ambiguous_unit_is_an_error(times, tmp_path):
    np.savez(tmp_path / "a.npz", t=times, x=X, y=Y, p=P)
    for path in (write_table(tmp_path / "a.csv", "t,x,y,p\n", [times, X, Y, P]), tmp_path / "a.npz"):
        with pytest.raises(EmospikeError, match="t_ms"):
            read_event_frames(path)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("#N/A;1;1;1\n9;1;1;0", "event 1: its t"),
        ("1;1;1;1\n#REF!;1;1;0", "event 2: its t"),
        ("1.000;1;1;1", "thousands"),
    ],
)
def test_times_corrupted_by_a_spreadsheet_are_reported(rows, message, tmp_path):
    (tmp_path / "a.csv").write_text(f"t;x;y;p\n{rows}")
    with pytest.raises(EmospikeError, match=message):
        read_event_frames(tmp_path / "a.csv")


def test_a_declared_sensor_size_is_read(tmp_path):
    np.savez(tmp_path / "a.npz", t=T // 1000, x=X, y=Y, p=P, time_unit="ms", sensor_size=(80, 60, 2))
    for index, header in enumerate(
        ["%geometry:80,60", "# Height: 60\n# Width: 80", "# sensor size 80 x 60", "t,x@80,y@60,on"]
    ):
        write_table(tmp_path / f"{index}.csv", f"{header}\n", [T, X, Y, P])
    assert {read_event_frames(path).shape for path in tmp_path.iterdir()} == {(61, 60, 80)}


def test_a_corpus_has_one_sensor_size():
    small, wider, other = (np.rec.fromarrays([T, x, Y, P], names="t,x,y,p") for x in (X // 2, X + 3, X * 5))
    saved = FrontEnd.build("eyes", {"event-frame": {}}).adapt_to([small, EVENTS]).describe()
    front_end = FrontEnd.build("eyes", saved)
    assert {clip.shape for clip in front_end.encode([small, EVENTS, wider])} == {(61, 48, 64)}
    with pytest.raises(EmospikeError, match="outside the sensor"):
        front_end.encode([other])


@pytest.mark.parametrize("encoder", [{"event-frame": {}}, {"eye-clip": {"frames": False, "size": 32}}])
def test_the_same_events_on_a_larger_sensor_encode_alike(encoder, tmp_path):
    front_end = FrontEnd.build("eyes", encoder).adapt_to([EVENTS])
    np.savez(tmp_path / "a.npz", t=T, x=10 * X + 3, y=10 * Y + 3, p=P, width=640, height=480)
    np.testing.assert_array_equal(*front_end.encode([str(tmp_path / "a.npz"), EVENTS]))


def test_sparse_events_of_a_large_sensor_are_not_averaged_away():
    events = np.rec.fromarrays([T, 20 * X, 15 * Y, P], names="t,x,y,p")
    clip = encoders.create("eye-clip", frames=False, width=1280, height=720)(events)
    assert clip.min() < 20
    assert clip.max() > 235


def test_an_outlying_timestamp_is_rejected_before_any_frame_is_computed(tmp_path, monkeypatch):
    late_path = write_table(tmp_path / "sad/1.csv", "t_us,x,y,p\n", [np.r_[T[:-1], 7200 * 10**6], X, Y, P])
    for index in range(3):
        write_table(tmp_path / f"happy/{index}.csv", "t_us,x,y,p\n", [T + index, X, Y, P])
    (skipped,) = emospike.load_dataset(tmp_path).skipped
    assert skipped["path"] == late_path.as_posix()
    assert "no event for 7,199 s" in skipped["reason"]
    monkeypatch.setattr("emospike.encoders.events.accumulate_events", None)
    with pytest.raises(EmospikeError, match="frames for one clip"):
        encoders.create("eye-clip", frames=False)(decode_sample(str(late_path), "eyes"))


def test_seen_uses_only_events_if_no_sample_has_frames():
    samples = [
        np.rec.fromarrays([T[:300], np.roll(X, shift)[:300], Y[:300], P[:300]], names="t,x,y,p") for shift in range(4)
    ]
    model = tiny("seen", "eyes", epochs=1).fit(samples, [0, 1, 0, 1])
    assert model.settings_.inputs == "events"
    assert "inputs" not in model.get_setting_overrides()
    with pytest.raises(EmospikeError, match="no intensity frames"):
        tiny("seen", "eyes", epochs=1, inputs="both").fit(samples, [0, 1, 0, 1])


def test_text_files_of_events_make_a_corpus(tmp_path):
    for index, label in enumerate(["sad", "happy"] * 2):
        write_table(tmp_path / label / f"{index}.txt", "", [T + index, X, Y, P], " ")
    data = emospike.load_dataset(tmp_path)
    assert (data.modality, len(data)) == ("eyes", 4)


def test_the_older_dat_event_type_is_read(tmp_path):
    words = np.stack([T, X + (Y << 14) + (P << 28)], axis=1).astype("<u4")
    (tmp_path / "a.dat").write_bytes(b"% Version 2\n% Height 48\n% Width 64\n\x00\x08" + words.tobytes())
    np.testing.assert_array_equal(read_event_frames(tmp_path / "a.dat"), encoders.create("event-frame")(EVENTS))


def test_evt4_is_reported_as_unsupported(tmp_path):
    (tmp_path / "a.raw").write_bytes(b"% evt 4.0\n% geometry 64x48\n% end\n" + bytes(16))
    with pytest.raises(EmospikeError, match="EVT 4"):
        read_event_frames(tmp_path / "a.raw")


def test_a_panic_in_a_reader_is_reported_as_a_damaged_file(tmp_path):
    import faery

    path = tmp_path / "a.raw"
    path.write_bytes(b"% evt 2.1\n% geometry 64x48\n% end\n" + bytes(16))
    with pytest.raises(EmospikeError, match="damaged"), prepare_native_read(str(path)) as local_path:
        list(faery.events_stream_from_file(local_path))


@pytest.mark.parametrize("dtype", [np.int16, np.uint8, np.float32])
def test_event_counts_are_rejected_as_event_frames(dtype):
    counts = np.zeros((61, 2, 48, 64), dtype)
    np.add.at(counts, (T // 33_000, P, Y, X), 1)
    with pytest.raises(EmospikeError, match="counts of events"):
        decode_sample(counts, "eyes")


def test_the_digest_covers_frame_times_which_format_1_left_out(tmp_path):
    frames = np.arange(2 * 48 * 64, dtype=np.uint8).reshape(2, 48, 64)
    for name, times in [("a", [0, 2_000_000]), ("b", [0, 1_000_000]), ("c", [0.0, 2.0])]:
        np.savez(tmp_path / name, t=T, x=T % 64, y=T % 48, p=T % 3, frames=frames, frame_times=times)
    data = create_dataset(sorted(tmp_path.iterdir()), "eyes")
    first, second, in_seconds = data.table["digest"]
    assert first == in_seconds != second
    assert compute_format1_digests(data) == ["eb60869e93b69dbf8abb0c6188c0473a"] * 3


def test_time_unit_applies_to_frames_when_the_event_column_names_another_unit(tmp_path):
    frames = np.zeros((2, 48, 64), np.uint8)
    np.savez(tmp_path / "a.npz", t_s=T / 1e6, x=X, y=Y, p=P, frames=frames, frame_times=[0, 1500], time_unit="ms")
    assert [time for time, _ in decode_sample(str(tmp_path / "a.npz"), "eyes").frames()] == [0, 1_500_000]
