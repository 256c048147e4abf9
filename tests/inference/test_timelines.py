import io
import tracemalloc
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage.data import coffee

from emospike import EmospikeError
from emospike.inference.files import predict_files
from emospike.inference.multimodal import combine_predictions
from emospike.inference.predictions import create_prediction, create_refusal
from emospike.io import audio
from media import create_portrait, create_scene, write_lossless_video, write_sound

FACE = create_portrait(140)
EMPTY_FRAME = create_scene()
FACE_ROW = {"start": 0, "end": 1, "face": 1, "box": [0, 0, 9, 9]}


def get_intervals(rows):
    return [(row["start"], row["end"], row.get("face")) for row in rows]


def get_labels(rows):
    return [row["label"] for row in rows]


def test_each_face_in_an_image_gets_the_same_label_as_alone(face_model, saved_models, cli):
    faces = [create_portrait(200), create_portrait(160, 25)[:, ::-1]]
    Image.fromarray(create_scene((faces[0], 0, 0), (faces[1], 230, 40))).save("=two.png")
    Image.fromarray(coffee()).resize((128, 85)).save("cup.png")
    two_faces, no_face = cli("predict", "faces", "=two.png", "cup.png", "--json")["predictions"]
    assert get_labels(two_faces["faces"]) == face_model.predict(faces).tolist()
    assert list(two_faces["scores"].values()) == pytest.approx(face_model.predict_proba(["=two.png"])[0], abs=1e-6)
    assert no_face == {"path": "cup.png", "label": None, "scores": {}, "reason": "no face found", "faces": []}

    table = pd.read_csv(io.StringIO(cli("predict", "faces", "=two.png", "cup.png", "--csv")), dtype=str)
    assert table.path.tolist() == ["'=two.png", "'=two.png", "cup.png"]
    assert table.reason[2] == "no face found"
    assert table.loc[1, ["left", "top", "width", "height"]].tolist() == list(map(str, two_faces["faces"][1]["box"]))
    assert "no face found" in cli("predict", "faces", "cup.png")


def test_faces_keep_their_ids_as_they_move_leave_and_return(face_model):
    moving_frames = [create_scene((FACE, 8 * step, 20)) for step in range(10)]
    two_face_frame = create_scene((FACE, 72, 20), (FACE[:, ::-1], 250, 80))
    frames = moving_frames + [EMPTY_FRAME] * 20 + [moving_frames[-1]] * 15 + [two_face_frame] * 15
    rows = list(face_model.timeline(frames))
    assert get_intervals(rows) == [(0, 0.4, 1), (0.4, 1, None), (1, 1.5, 1), (1.5, 2, 1), (1.5, 2, 2)]
    assert rows[1]["label"] is None
    assert rows[1]["reason"] == "no face found"
    assert rows[-1]["box"][0] > 250
    assert rows[-2]["label"] == face_model.predict([two_face_frame[:, :240]])[0]


def test_hop_sets_the_window_length(face_model, tmp_path):
    video = write_lossless_video(tmp_path / "a.mkv", [create_scene((FACE, 20, 20))] * 7)
    assert get_intervals(face_model.timeline(video, hop=3)) == [(0, 0.3, 1), (0.3, 0.6, 1), (0.6, 0.7, 1)]


def test_inapplicable_options_are_rejected(recording, saved_models, cli):
    write_lossless_video(Path("a.mkv"), [create_scene((FACE, 20, 20))] * 7)
    Image.fromarray(FACE).save("a.png")
    write_sound(Path("a.wav"), recording.waveform, 16_000)
    for arguments, message in [
        ("speech a.wav --hop 2", "doesn't apply to speech"),
        ("faces a.png --hop 2", "none of the files is a video"),
        ("faces a.png --timeline", "these are images"),
        ("faces a.png --with speech", "not a video"),
        ("faces a.mkv --with speech", "has no sound"),
        ("faces a.mkv --with faces", "only a face model and a speech model"),
        ("faces a.png --json --csv", "choose one"),
    ]:
        assert message in cli("predict", *arguments.split(), fails=True)


def test_single_image_has_no_timeline(face_model, tmp_path):
    path = str(tmp_path / "a.png")
    Image.fromarray(FACE).save(path)
    with pytest.raises(EmospikeError, match="single image"):
        list(face_model.timeline(path))


def test_rotated_video_is_read_upright(face_model, tmp_path):
    path = str(tmp_path / "phone.mp4")
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", 10, width=240, height=400, bit_rate=4_000_000)
        stream.set_display_rotation(-90)
        for _ in range(3):
            frame = np.ascontiguousarray(np.rot90(create_scene((FACE, 250, 20))))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray")))
        container.mux(stream.encode())
    (row,) = face_model.timeline(path)
    assert row["box"][0] > 250


def test_each_utterance_gets_the_same_label_as_alone(speech_model, recording, saved_models, cli):
    waveforms = {
        "long.wav": recording.waveform,
        "short.wav": recording.utterances[0],
        "noise.wav": np.random.default_rng(0).normal(0, 0.1, 32_000),
        "silent.wav": np.zeros(12 * 16_000),
    }
    for name, waveform in waveforms.items():
        write_sound(Path(name), waveform, 16_000)
    long_entry, short_entry, *refused_entries = cli("predict", "speech", *waveforms, "--json")["predictions"]

    expected_labels = speech_model.predict([(utterance, 16_000) for utterance in recording.utterances]).tolist()
    assert len(set(expected_labels)) > 1
    assert get_labels(long_entry["timeline"]) == expected_labels
    assert [row["start"] for row in long_entry["timeline"]] == pytest.approx([1.1, 5.1, 9.1], abs=0.2)
    assert get_labels(speech_model.timeline((recording.waveform, 16_000))) == expected_labels

    expected_scores = speech_model.predict_proba(["short.wav"])[0].tolist()
    assert list(short_entry["scores"].values()) == expected_scores
    assert list(short_entry["timeline"][0]["scores"].values()) == expected_scores

    for entry in refused_entries:
        assert entry["label"] is None
        assert entry["reason"]
        assert not entry["timeline"]


@pytest.mark.parametrize("seconds", [9, 12])
def test_speakers_on_separate_channels_are_labelled_separately(seconds, speech_model, recording, saved_models, cli):
    waveform = recording.waveform
    # The speaker changes every 4 s.
    is_left = np.arange(len(waveform)) // (4 * 16_000) % 2 == 0
    left = np.where(is_left, waveform, 0)[: seconds * 16_000]
    right = np.where(is_left, 0, waveform)[: seconds * 16_000]
    write_sound(Path("call.wav"), np.c_[left + 0.03 * right, 0.5 * right], 16_000, "FLOAT")
    write_sound(Path("room.wav"), np.c_[waveform, 0.3 * np.roll(waveform, 20)], 16_000)

    def predict_channels(*arguments):
        (entry,) = cli("predict", "speech", *arguments, "--json")["predictions"]
        return [(round(row["start"]), row.get("channel")) for row in entry["timeline"]]

    expected = [(1, 1), (5, 2), (9, 1)][: seconds // 4]
    assert predict_channels("call.wav") == expected
    assert predict_channels("call.wav", "--channel", "each") == expected
    assert predict_channels("call.wav", "--channel", "2") == [(5, 2)]
    mixed_rows = predict_channels("room.wav") + predict_channels("call.wav", "--channel", "mix")
    assert {channel for _, channel in mixed_rows} == {None}
    (row,) = speech_model.timeline((np.c_[left, right], 16_000), channel=2)
    assert row["label"] == speech_model.predict([(recording.utterances[1], 16_000)])[0]


@pytest.mark.parametrize("seconds", [9, 12])
def test_invalid_channel_is_rejected(seconds, recording, saved_models, cli):
    waveform = recording.waveform[: seconds * 16_000]
    write_sound(Path("stereo.wav"), np.c_[waveform, waveform], 16_000)
    assert "no channel 3" in cli("predict", "speech", "stereo.wav", "--channel", "3", fails=True)
    assert "from 1" in cli("predict", "speech", "stereo.wav", "--channel", "0", fails=True)
    assert "doesn't apply to faces" in cli("predict", "faces", "stereo.wav", "--channel", "1", fails=True)


def test_audio_has_no_length_limit_and_constant_memory_use(speech_model, recording, tmp_path, monkeypatch):
    monkeypatch.setattr(audio, "MAX_SECONDS", 30)
    path = tmp_path / "long.wav"
    peak_bytes = []
    for repeats in (6, 24):
        write_sound(path, np.tile(recording.waveform, repeats), 16_000)
        tracemalloc.start()
        (entry,), _ = predict_files(speech_model, [str(path)])
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(entry["timeline"]) == 3 * repeats
    # The longer waveform is 14 MB larger.
    assert peak_bytes[1] < peak_bytes[0] + 5e6


def test_face_and_speech_are_combined_where_they_overlap(recording, saved_models, cli):
    frames = [create_scene((FACE, 20, 20))] * 8 + [EMPTY_FRAME] * 6
    write_lossless_video(Path("a.mkv"), frames, rate=2, wave=recording.waveform)
    (entry,) = cli("predict", "faces", "a.mkv", "--with", "speech", "--json")["predictions"]
    (swapped_entry,) = cli("predict", "speech", "a.mkv", "--with", "faces", "--json")["predictions"]
    assert entry == swapped_entry
    rows_by_start = {row["start"]: row for row in entry["timeline"]}
    expected_parts = {0: ["faces"], 1.5: ["faces", "speech"], 4: [], 5.5: ["speech"]}
    assert {start: list(rows_by_start[start]["parts"]) for start in expected_parts} == expected_parts
    assert rows_by_start[4]["label"] is None
    assert rows_by_start[1.5]["scores"] != rows_by_start[1.5]["parts"]["faces"]["scores"]


@st.composite
def draw_prediction(draw, classes):
    weights = draw(st.lists(st.floats(0.01, 1), min_size=len(classes), max_size=len(classes)))
    return create_prediction({label: weight / sum(weights) for label, weight in zip(classes, weights, strict=True)})


@given(draw_prediction("abcd"), draw_prediction("cde"))
def test_combined_scores_over_different_classes_are_probabilities(face, speech):
    (row,) = combine_predictions([FACE_ROW | face], speech)
    assert sum(row["scores"].values()) == pytest.approx(1)
    assert min(row["scores"].values()) > 0


@given(draw_prediction("abcd"), draw_prediction("abcd"))
def test_combined_scores_over_the_same_classes_are_the_mean(face, speech):
    (row,) = combine_predictions([FACE_ROW | face], speech)
    expected = {label: (face["scores"][label] + speech["scores"][label]) / 2 for label in "abcd"}
    assert row["scores"] == pytest.approx(expected)


@given(draw_prediction("abcd"))
def test_face_without_speech_keeps_its_scores(face):
    (row,) = combine_predictions([FACE_ROW | face], create_refusal("silence"))
    assert row["scores"] == face["scores"]


@given(draw_prediction("abcd"), draw_prediction("cde"))
def test_speech_gets_a_separate_row_with_several_faces(face, speech):
    rows = combine_predictions([FACE_ROW | face, FACE_ROW | face | {"face": 2}], speech)
    assert [row["scores"] for row in rows] == [speech["scores"], face["scores"], face["scores"]]


def test_annotations_show_the_boxes_and_replace_no_file(recording, saved_models, cli):
    odd_sized_frame = create_scene((FACE, 20, 20), shape=(201, 301))
    Image.fromarray(odd_sized_frame).save("a.png")
    frames = [odd_sized_frame] * 10 + [np.full_like(odd_sized_frame, 150)] * 10
    write_lossless_video(Path("a.mkv"), frames, wave=recording.waveform)
    Path("a-labelled.png").write_text("existing")
    image_entry, video_entry = cli("predict", "faces", "a.png", "a.mkv", "--annotate", ".", "--json")["predictions"]
    assert Path("a-labelled.png").read_text() == "existing"
    assert image_entry["annotated"] == ["a-labelled-2.png"]
    assert video_entry["annotated"] == ["a-timeline.png", "a-labelled.mp4"]
    with av.open("a-labelled.mp4") as container:
        assert float(container.duration) / 1e6 == pytest.approx(2, abs=0.1)
        assert container.streams.audio
        annotated_frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    left, top, _, height = image_entry["faces"][0]["box"]

    def has_coloured_left_edge(image):
        edge_pixels = np.asarray(image)[top + height // 2, left - 2 : left + 3]
        return bool((np.ptp(edge_pixels, axis=1) > 30).any())

    assert has_coloured_left_edge(Image.open("a-labelled-2.png"))
    assert [has_coloured_left_edge(frame) for frame in annotated_frames] == [True] * 10 + [False] * 10
