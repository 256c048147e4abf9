import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import emospike
from emospike.inference.files import predict_files
from emospike.inference.predictions import create_prediction
from emospike.models import resolve_run_directory
from emospike.preprocessing.faces import key_frames
from emospike_cli.commands import predict as predict_command
from tiny import tiny


@pytest.fixture
def model(demo):
    return tiny("svm", "faces").fit(demo("faces").samples[:30], demo("faces").labels[:30])


def record_calls(monkeypatch, owner, name):
    """Return a list that receives the arguments of each call of `owner.name`."""
    calls = []
    function = getattr(owner, name)

    def call_and_record(*arguments):
        calls.append(arguments)
        return function(*arguments)

    monkeypatch.setattr(owner, name, call_and_record)
    return calls


def test_only_studies_write_to_the_feature_cache(model, cli, demo, monkeypatch):
    data = demo("faces").select(np.arange(84))
    model.save("run")
    monkeypatch.setenv("EMOSPIKE_CACHE", "fresh")
    cli("predict", "run", data.samples[0])
    for method in (model.predict, model.predict_proba, model.transform, model.cost):
        method(data.samples[:2])
    assert not Path("fresh/features.sqlite").exists()
    emospike.evaluate(data, model, noise="gaussian:0.1")
    cache_bytes = Path("fresh/features.sqlite").stat().st_size
    assert cache_bytes > 2 * model.front_end_.encode_one(data.samples[0]).nbytes * len(data)


def test_each_file_is_read_once_when_one_is_truncated(model, cli, demo, monkeypatch):
    paths = [shutil.copy(path, f"{index}.png") for index, path in enumerate(demo("faces").samples[-4:])]
    expected = model.predict_proba(paths[:-1])
    Path(paths[-1]).write_bytes(Path(paths[-1]).read_bytes()[:60])
    calls = record_calls(monkeypatch, key_frames, "read_image")
    predictions, skipped = predict_files(model, paths)
    assert len(calls) == 4
    assert [entry["path"] for entry in skipped] == paths[-1:]
    np.testing.assert_array_equal([list(entry["scores"].values()) for entry in predictions], expected)


def test_short_eye_clip_is_scored_as_in_a_study(demo):
    data = demo("eyes")
    model = tiny("seen", "eyes", epochs=1).fit(data.samples[:14], data.labels[:14])
    path = data.samples[-1]
    expected = model.predict_proba([path])[0]
    timeline = list(model.timeline(path))
    (entry,), _ = predict_files(model, [path])
    assert entry["timeline"] == timeline
    assert list(entry["scores"].values()) == expected.tolist()


def test_predict_imports_no_slow_package(model, demo, tmp_path):
    model.save(tmp_path)
    script = "import sys; from emospike_cli.main import main; main(standalone_mode=False); print(*sys.modules)"
    command = [sys.executable, "-c", script, "predict", os.fspath(tmp_path), demo("faces").samples[0]]
    imported = set(subprocess.check_output(command, text=True).split())
    assert "emospike.inference.files" in imported
    assert not imported & {"sklearn.svm", "sklearn.metrics", "pandas", "scipy.stats", "matplotlib", "librosa"}


def test_pretrained_model_labels_speech(cli, demo):
    (entry,) = cli("predict", "pretrained-speech", demo("speech").samples[0], "--json")["predictions"]
    assert entry["label"] in entry["scores"]
    assert sum(entry["scores"].values()) == pytest.approx(1)


def test_pretrained_model_is_under_two_megabytes():
    assert sum(path.stat().st_size for path in resolve_run_directory("pretrained-speech").iterdir()) < 2e6


def test_training_can_start_from_the_pretrained_model(cli, demo):
    flags = ["--set", "epochs=0", "--set", "noisy_copies=0"]
    cli("train", "demo-speech", "--from", "pretrained-speech", "--holdout", 0, *flags, "--out", "run")
    model = emospike.load("run")
    assert model.classes_.tolist() == demo("speech").classes
    assert "1001" in model.training_.subjects


@pytest.mark.parametrize(("scores", "expected"), [([0.45, 0.15, 0.4], "c 40.0%"), ([0.6, 0.1, 0.3], "")])
def test_runner_up_is_shown_only_when_the_margin_is_small(scores, expected):
    row = {"start": 0, "end": 1} | create_prediction(dict(zip("abc", scores, strict=True)))
    assert predict_command._format_cells(row)["Runner-up"] == expected
    assert (f"or {expected}" in predict_command._format_live_line(row)) == bool(expected)
