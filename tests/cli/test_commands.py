import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import emospike
from emospike_cli.values import parse_assignment
from tiny import STDP_FLAGS

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_python(*arguments):
    return subprocess.check_output([sys.executable, *map(str, arguments)], text=True)


def test_help_imports_no_slow_package():
    imported = run_python("-c", "import sys, emospike_cli.main; print(*sys.modules)").split()
    assert "click" in imported
    assert not {"numpy", "torch", "numba", "pandas", "bindsnet"} & set(imported)


def test_train_then_predict_and_score_the_saved_model(cli):
    (result,) = cli("train", *STDP_FLAGS, "--out", "run", "--json")["results"]
    expected = {"model": "stdp", "train": "demo-faces", "protocol": "subjects", "noise": None, "synthetic": True}
    assert result.items() >= expected.items()
    test_rows = pd.read_csv("run/predictions.csv")
    stdout = run_python("-m", "emospike_cli", "predict", "run", *test_rows.path, "--json")
    assert [entry["label"] for entry in json.loads(stdout)["predictions"]] == test_rows.predicted.tolist()
    (saved_model_result,) = cli("eval", "demo-faces", "--run", "run", "--json")["results"]
    assert saved_model_result["uar"] == result["uar"]
    assert saved_model_result["n_test"] == 84


def test_run_is_overwritten_only_with_force(cli):
    train = ["train", "--model", "svm", "--classes", "angry,happy"]
    cli(*train, "--out", "run")
    original_files = {path: path.read_bytes() for path in Path("run").glob("*.*")}
    assert "already holds a run" in cli(*train, "--out", "run", fails=True)
    assert "other data or settings" in cli(*train, "--out", "run", "--resume", "--seed", 1, fails=True)
    assert "holds a trained model" in cli("eval", "demo-faces", "--model", "svm", "--out", "run", fails=True)
    assert "synthetic" in cli(*train, "--out", "run", "--resume")
    assert original_files == {path: path.read_bytes() for path in Path("run").glob("*.*")}
    cli(*train, "--out", "run", "--force", "--seed", 1)
    assert emospike.load("run").seed == 1


def test_repeated_command_gets_a_numbered_run_directory(cli):
    train = ["train", "--model", "svm", "--classes", "angry,happy", "--json"]
    first_directory = cli(*train)["run"]
    assert cli(*train)["run"] == f"{first_directory}-2"


def test_full_disk_leaves_the_earlier_run_intact_and_can_be_resumed(cli, monkeypatch):
    train = ["train", "--model", "svm", "--classes", "angry,happy", "--out", "run"]
    cli(*train)
    results = Path("run/results.json").read_bytes()

    def raise_disk_full(descriptor):
        if Path("run/started.json").exists():
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", raise_disk_full)
        assert "No space left" in cli(*train, "--seed", 1, "--force", fails=True)
    assert emospike.load("run").seed == 0
    assert Path("run/results.json").read_bytes() == results
    cli(*train, "--seed", 1, "--resume")
    assert emospike.load("run").seed == 1


def test_flags_override_the_config_file(cli):
    Path("settings.toml").write_text('\ufeffmodel = ["svm", "stdp"]\nseed = 3\n[svm]\nc = 2\n[face-crop]\nsize = 24\n')
    flags = ["--config", "settings.toml", *STDP_FLAGS, "--set", "svm.c=4", "--folds", 2, "--classes", "sad,fear"]
    svm, stdp = cli("eval", "demo-faces", *flags, "--json")["models"].values()
    assert svm["settings"]["c"] == 4
    assert svm["seed"] == 3
    assert stdp["settings"]["features"] == 8
    assert stdp["encoders"]["face-crop"]["size"] == 24


def test_assignments_parse_to_lists_of_values():
    assert parse_assignment("patch=5,(16,8)") == ("patch", [5, [16, 8]])
    assert parse_assignment("Mirror=True,.5,vote") == ("mirror", [True, 0.5, "vote"])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train nowhere", "nowhere: no such file"),
        ("train jaffe", "request access"),
        ("train --set featurs=3", "did you mean 'features'"),
        ("train --set features=many", "features='many'"),
        ("train --set patch=99", "doesn't fit"),
        ("train --set log-mel.bands=9", "encoders are despeckle, face-crop"),
        ("train --set lif.epochs=3", "none of the models"),
        ("train --config missing.toml", "missing.toml: No such file"),
        ("train --model rnn", "no model is called 'rnn'"),
        ("train --preset papr", "did you mean 'paper'"),
        ("train --classes anger", "only one class"),
        ("train --noise white:10", "doesn't apply to faces"),
        ("eval demo-faces --by height", "no column 'height'"),
        ("eval demo-faces --folds 11", "10 subjects"),
        ("eval demo-faces --protocol official", "no official split"),
        ("eval demo-faces --model svm --lesion neurons:0.1", "no spiking neurons"),
        ("sweep demo-faces --grid stide=1,2", "did you mean 'stride'"),
        ("cross-eval demo-faces", "two or more"),
        ("predict nowhere x.png", "not a finished run"),
        ("bench --workload stdp", "no workload"),
    ],
)
def test_invalid_command_prints_an_error_message(cli, command, message):
    assert message in cli(*command.split(), fails=True)


def test_predict_reports_unreadable_files(cli, demo):
    cli("train", "--model", "svm", "--classes", "angry,happy", "--out", "run")
    assert "holds audio data" in cli("predict", "run", demo("speech").samples[0], fails=True)
    Path("faces").mkdir()
    shutil.copy(demo("faces").samples[0], "faces/good")
    Path("faces/bad.png").write_bytes(b"")
    document = cli("predict", "run", "faces", "--json")
    assert [entry["path"] for entry in document["predictions"]] == ["faces/good"]
    assert document["skipped"] == [{"path": "faces/bad.png", "reason": "the file is empty"}]


def test_report_has_every_section_and_escapes_labels(cli, demo):
    table = demo("faces").table[:168].drop(columns="digest")
    table["label"] = table.label.replace({"anger": "<script>$\\x$", "fear": "=1+1"})
    table[:84].to_csv("a.csv")
    table[84:].to_csv("b.csv")
    conditions = ["--noise", "gaussian:0.1,0.3", "--lesion", "neurons:0.5", "--by", "Label"]
    cli("cross-eval", "a.csv", "b.csv", *STDP_FLAGS, "--model", "stdp,svm", *conditions, "--out", "run")
    page = Path(cli("report", "run").strip()).read_text()
    for text in [
        "emospike cross-eval a.csv",
        "Paired tests",
        "Cost per",
        "across corpora",
        "gaussian noise",
        "neurons removed",
        "kernels",
        "Monitor",
        "synthetic",
    ]:
        assert text in page
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert 'src="http' not in page
    assert "'=1+1" in set(pd.read_csv("run/predictions.csv").label)
    latex = "".join(path.read_text() for path in Path("run/report/report-files").rglob("*.tex"))
    assert r"\textless{}script\textgreater{}\$" in latex
    assert len(pd.read_csv("run/report/report-files/results.csv")) == 14


def test_simulated_events_are_equal_in_npz_and_csv(cli, demo):
    Path("frames").mkdir()
    for index, path in enumerate(demo("faces").samples[:4]):
        shutil.copy(path, f"frames/{8 + index}.png")
    summary = cli("data", "simulate-events", "frames", "out.npz", "--json")
    cli("data", "simulate-events", "frames", "out.csv")
    arrays = np.load("out.npz")
    table = pd.read_csv("out.csv").rename(columns={"t_us": "t"})
    assert summary["events"] == len(table) > 100
    assert len(arrays["frames"]) == 4
    assert all((table[column] == arrays[column]).all() for column in "txyp")
    assert "already exists" in cli("data", "simulate-events", "frames", "out.npz", fails=True)


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_examples_run(example, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")
    stdout = capsys.readouterr().out
    assert stdout
    assert not stdout.startswith("0 spikes")


def test_command_that_imported_triton_exits_without_warnings():
    pytest.importorskip("triton")
    program = "import triton; from emospike_cli.main import main; main(['train', '--help'])"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr == b""


@pytest.mark.parametrize("name", ["stdp", "lif", "seen"])
def test_spiking_model_imports_without_the_slow_parts_of_bindsnet(name):
    program = f"import sys; from emospike.models import get_model_class; get_model_class('{name}'); print(*sys.modules)"
    assert not {"cv2", "torchvision", "matplotlib", "triton"} & set(run_python("-c", program).split())
