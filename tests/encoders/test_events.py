import tracemalloc
from pathlib import Path

import faery
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emospike import EmospikeError, encoders
from emospike.data.samples import NoisySample, decode_sample
from emospike.io.events.recording import Events, EyeRecording
from emospike.preprocessing.event_simulation import INTENSITY_OFFSET, simulate_events
from emospike.preprocessing.noise.registry import Noise

EVENT = st.tuples(st.integers(0, 40), st.integers(0, 2), st.integers(0, 1), st.booleans())


@given(
    st.lists(EVENT, min_size=1, max_size=60),
    st.integers(1, 20),
    st.sampled_from([0, 1_700_000_000_000_000]),
    st.sampled_from([0, -1]),
)
def test_event_frames_hold_each_pixels_latest_polarity(events, chunk_size, epoch, off_value):
    start = min(event[0] for event in events)
    expected = np.full(((max(event[0] for event in events) - start) // 5 + 1, 2, 3), 127)
    for t, x, y, on in sorted(events, key=lambda event: event[0]):
        expected[(t - start) // 5, y, x] = 255 * on
    t, x, y, on = np.array(events, np.int64).T
    columns = t + epoch, x, y, np.where(on, 1, off_value)
    recording = EyeRecording(
        lambda: (Events(*(column[n : n + chunk_size] for column in columns)) for n in range(0, len(t), chunk_size))
    )
    np.testing.assert_array_equal(encoders.create("event-frame", window=0.005, width=3, height=2)(recording), expected)


def test_a_long_recording_streams_in_little_memory():
    def generate_chunks():
        for first in range(0, 20_000_000, 100_000):
            yield Events(np.arange(first, first + 100_000) * 180, *np.ones((3, 100_000), np.uint16))

    encoder = encoders.create("event-frame", window=1000)
    next(encoder.stream(EyeRecording(generate_chunks)))
    tracemalloc.start()
    frame_count = sum(1 for _ in encoder.stream(EyeRecording(generate_chunks)))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert frame_count == 3600
    assert peak_bytes < 10e6


@pytest.mark.parametrize(
    ("name", "event_count", "on_count"),
    [("sample.aedat4", 111_954, 55_023), ("evt3_sample.raw", 219_596, 115_532), ("evt2.raw", 521_252, 185_861)],
)
def test_camera_files_have_their_known_counts(real, name, event_count, on_count):
    polarities = np.concatenate([chunk.p for chunk in decode_sample(str(real / "samples" / name), "eyes").events()])
    assert (len(polarities), polarities.sum()) == (event_count, on_count)


def test_every_text_and_array_form_gives_the_same_frames(tmp_path):
    rows = np.array([(1000 + 9000 * n, n % 5, n * 7 % 4, n % 2) for n in range(30)])
    tonic = np.rec.fromarrays(rows.T[[1, 2, 0, 3]], names="x,y,t,p")
    np.save(tmp_path / "a.npy", tonic)
    np.savez(tmp_path / "b.npz", **dict(zip(["Timestamp", "X", "Y", "polarity"], rows.T, strict=True)))
    np.savetxt(tmp_path / "c.csv", rows, "%d", ";", header="Recording 7\n\nT;X;Y;P", comments="", encoding="utf-8-sig")
    np.savetxt(tmp_path / "d.csv", rows * [1e-6, 1, 1, 1], "%g", " ")
    np.savetxt(tmp_path / "e.tsv", rows[:, [1, 2, 3, 0]], "%d", "\t", "\r\n\r\n", "x\ty\tp\tt")
    encoder = encoders.create("event-frame")
    for sample in [tonic, *map(str, tmp_path.iterdir())]:
        np.testing.assert_array_equal(encoder(decode_sample(sample, "eyes")), encoder(rows), err_msg=str(sample))


def test_pickles_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(EmospikeError, match="plain arrays"):
        decode_sample(str(tmp_path / "a.npy"), "eyes")


@pytest.mark.parametrize(("event", "message"), [((5, -1, 0, 1), "outside the sensor"), ((10**13, 0, 0, 1), "hours")])
def test_out_of_range_events_are_refused(event, message):
    with pytest.raises(EmospikeError, match=message):
        encoders.create("event-frame")(np.rec.fromrecords([(0, 0, 0, 0), event], names="t,x,y,p"))


@given(st.integers(0, 1000), st.floats(0.05, 0.5))
def test_simulated_events_add_up_to_the_change_in_log_intensity(seed, threshold):
    frames = np.random.default_rng(seed).integers(0, 256, (5, 4, 3), np.uint8)
    t, x, y, on = simulate_events(range(0, 5000, 1000), frames, threshold)
    total_change = np.zeros((4, 3))
    np.add.at(total_change, (y, x), np.where(on, threshold, -threshold))
    assert (np.diff(t) >= 0).all()
    np.testing.assert_allclose(
        total_change, np.log((frames[-1] + INTENSITY_OFFSET) / (frames[0] + INTENSITY_OFFSET)), atol=threshold * 1.001
    )


def test_background_events_occur_at_the_requested_rate():
    sample = NoisySample(np.full((30, 1, 100, 100), 127, np.uint8), Noise.parse("events:1"))
    frames = encoders.create("event-frame")(decode_sample(sample, "eyes"))
    assert np.mean(frames != 127) == pytest.approx(0.0325, abs=0.001)


def test_aedat4_intensity_frames_pair_with_their_windows():
    # Synthetic, written by iniVation's dv-processing: frame n is all 40 (n + 1), and has one event, at (n, 2n).
    recording = decode_sample(str(Path(__file__).parents[1] / "with_frames.aedat4"), "eyes")
    assert encoders.create("eye-clip")(recording)[:, 1, 0, 0].tolist() == [40, 80, 120, 160]
    frames = encoders.create("event-frame")(recording)
    assert frames.shape == (4, 24, 32)
    assert [frames[n, 2 * n, n] for n in range(4)] == [0, 255, 0, 255]


@pytest.mark.parametrize("suffix", [".dat", ".raw", ".es", ".aedat4"])
def test_camera_formats_give_the_arrays_frames(suffix, tmp_path):
    events = np.array([(5000 * n, n % 7, n % 5, n % 3 == 0) for n in range(40)], faery.EVENTS_DTYPE)
    path = tmp_path / f"a{suffix}"
    faery.events_stream_from_array(events, (7, 5)).to_file(path)
    encoder = encoders.create("event-frame")
    np.testing.assert_array_equal(encoder(decode_sample(str(path), "eyes")), encoder(events))
