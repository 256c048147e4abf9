import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from emospike import EmospikeError
from emospike.inference.live import predict_live
from emospike.inference.video import VideoPredictor
from emospike.io import live_capture
from emospike.io.live_capture import resolve_capture_device
from emospike_bench.workloads.recordings import measure_live_rows
from media import create_portrait, create_scene, write_lossless_video, write_sound

FACE_FRAME = create_scene((create_portrait(140), 20, 20))
EMPTY_FRAME = create_scene()


def test_real_time_pipe_gets_each_prediction_during_playback(face_model, speech_model, recording, tmp_path):
    path = tmp_path / "a.mkv"
    write_lossless_video(path, [FACE_FRAME] * 25 + [EMPTY_FRAME] * 15, wave=recording.waveform)
    predict = partial(predict_live, face_model, second_model=speech_model)
    list(predict([write_lossless_video(tmp_path / "warm-up.mkv", [FACE_FRAME], wave=recording.waveform)]))
    rows = measure_live_rows(predict, path)
    assert any(len(row["parts"]) == 2 for row in rows)
    assert rows[-1]["label"] is None
    assert rows[-1]["end"] == 4
    assert np.median([row["wait"] for row in rows]) < 0.5


def test_live_speech_has_a_row_for_each_window(speech_model, recording, tmp_path):
    path = tmp_path / "a.wav"
    write_sound(path, recording.waveform[: 4 * 16_000], 16_000)
    rows = measure_live_rows(partial(predict_live, speech_model), path)
    assert len(rows) >= 5
    assert rows[-1]["end"] == 4
    assert rows[-1]["reason"] == "no speech found"
    labels = [row["label"] for row in rows if row["label"]]
    assert labels[-1] == speech_model.predict([(recording.utterances[0], 16_000)])[0]


def test_slow_model_drops_frames_and_does_not_lag(face_model, tmp_path, monkeypatch):
    track_faces = VideoPredictor._track_faces
    call_count = 0

    def track_faces_slowly(*arguments):
        nonlocal call_count
        call_count += 1
        time.sleep(0.4)
        return track_faces(*arguments)

    monkeypatch.setattr(VideoPredictor, "_track_faces", track_faces_slowly)
    path = tmp_path / "a.mkv"
    write_lossless_video(path, [FACE_FRAME] * 90, rate=30)
    rows = measure_live_rows(partial(predict_live, face_model), path)
    # Sampling every third frame would take 30 calls, or 12 s.
    assert call_count < 12
    assert rows[-1]["end"] == pytest.approx(3, abs=0.01)
    assert rows[-1]["wait"] < 2


def test_live_command_reads_stdin_and_prints_json_lines(speech_model, recording, saved_models):
    write_sound(Path("a.wav"), recording.utterances[0], 16_000)
    command = [sys.executable, "-m", "emospike_cli", "predict", "speech", "--live", "-", "--json"]
    stdout = subprocess.check_output(command, input=Path("a.wav").read_bytes())
    assert json.loads(stdout.splitlines()[-1])["label"] == speech_model.predict(["a.wav"])[0]


def test_live_command_prints_csv(saved_models, cli):
    write_lossless_video(Path("a.mkv"), [FACE_FRAME] * 10)
    header, *lines = cli("predict", "faces", "--live", "a.mkv", "--csv").splitlines()
    assert header.startswith("path,start,end,face")
    assert lines
    assert all(line.startswith("a.mkv,") for line in lines)


def test_live_command_rejects_invalid_sources(recording, saved_models, cli):
    write_sound(Path("a.wav"), recording.utterances[0], 16_000)
    write_lossless_video(Path("a.mkv"), [FACE_FRAME] * 10)
    Path("junk").write_bytes(bytes(range(256)) * 9)
    for arguments, message in [
        ("faces --live a.wav", "a.wav: has no video frames"),
        ("speech --live a.mkv", "a.mkv: has no sound"),
        ("faces --live junk", "junk: can't be read live"),
        ("faces --live nowhere", "nowhere: can't be read live (No such file"),
        ("faces --live a.mkv a.mkv", "one source"),
        ("faces --live a.mkv --annotate out", "--annotate is for files"),
    ]:
        assert message in cli("predict", *arguments.split(), fails=True)


@pytest.mark.parametrize(
    ("source", "platform", "expected"),
    [
        ("camera", "linux", ("video4linux2", "/dev/video0")),
        ("/dev/video0", "linux", ("video4linux2", "/dev/video0")),
        ("microphone:hw:1", "linux", ("alsa", "hw:1")),
        ("microphone:1", "darwin", ("avfoundation", "none:1")),
        ("camera:USB Camera", "win32", ("dshow", "video=USB Camera")),
        ("camera.mkv", "linux", None),
    ],
)
def test_capture_device_resolves_for_each_platform(source, platform, expected):
    assert resolve_capture_device(source, platform) == expected


def test_windows_camera_needs_a_name():
    with pytest.raises(EmospikeError, match="name the camera"):
        resolve_capture_device("camera", "win32")


@pytest.mark.skipif(not Path("/usr/share/alsa/alsa.conf").exists(), reason="needs ALSA's configuration")
def test_alsa_null_microphone_opens(monkeypatch):
    monkeypatch.delenv("ALSA_CONFIG_DIR", raising=False)
    with live_capture._open_source("microphone:null") as (container, _):
        assert next(container.decode(audio=0)).samples > 0
