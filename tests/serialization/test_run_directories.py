"""No file in a run directory is lost, and a damaged run is repaired or reported."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import emospike
from emospike.utils.progress import use_progress_listener

TRAIN_ARGUMENTS = ["train", "--model", "svm", "--classes", "angry,happy", "--out", "run"]


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*.*")}


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-9])


def test_second_run_is_rejected_while_the_first_holds_the_lock(cli, demo):
    from emospike.evaluation.training import train_model

    processes = []

    def start_concurrent_runs(stage, done, total):
        if stage == "Fitting the SVM" and not processes:
            for flag in ("--force", "--resume"):
                command = [sys.executable, "-m", "emospike_cli", *TRAIN_ARGUMENTS, flag]
                processes.append(subprocess.run(command, capture_output=True, text=True))

    with use_progress_listener(start_concurrent_runs):
        train_model(demo("faces").with_classes(["angry", "happy"]), "svm", emospike.SVMClassifier(), Path("run"))
    assert [process.returncode for process in processes] == [1, 1]
    assert all("another run is writing" in process.stderr for process in processes)
    assert emospike.load("run").classes_.tolist() == ["anger", "happiness"]


def test_run_that_finishes_while_another_is_planned_is_kept(cli, monkeypatch):
    from emospike.evaluation import training

    plan_holdout = training.plan_holdout

    def plan_after_another_run(*args):
        monkeypatch.setattr(training, "plan_holdout", plan_holdout)
        cli(*TRAIN_ARGUMENTS, "--seed", 1)
        return plan_holdout(*args)

    monkeypatch.setattr(training, "plan_holdout", plan_after_another_run)
    assert "already holds a run" in cli(*TRAIN_ARGUMENTS, fails=True)
    assert emospike.load("run").seed == 1


@pytest.mark.parametrize("pattern", ["weights*", "sketches*", "model.json", "training.json"])
@pytest.mark.parametrize("damage_file", [Path.unlink, truncate_file])
def test_resume_repairs_a_damaged_model(pattern, damage_file, cli):
    cli(*TRAIN_ARGUMENTS)
    expected = read_files("run")
    damage_file(next(Path("run").glob(pattern)))
    cli(*TRAIN_ARGUMENTS, "--resume")
    ignored = {"results.json": None}
    assert read_files("run") | ignored == expected | ignored


def test_results_are_not_attributed_to_a_model_that_replaced_the_trained_one(cli, demo):
    cli(*TRAIN_ARGUMENTS)
    data = demo("faces")
    emospike.SVMClassifier().fit(data.samples[:30], data.labels[:30]).save("run", overwrite=True)
    assert "has been replaced" in cli(*TRAIN_ARGUMENTS, "--resume", fails=True)
    report_path = Path(cli("report", "run").strip())
    assert "not its own" in report_path.read_text()


@pytest.mark.parametrize("change", [{"results": []}, {"results": [{"uar": 1}]}, {"notes": 3}, {"examples": {"a": 1}}])
def test_results_that_violate_the_schema_are_reported_as_damaged(change, cli):
    cli(*TRAIN_ARGUMENTS)
    results_path = Path("run/results.json")
    results_path.write_text(json.dumps(json.loads(results_path.read_text()) | change))
    assert "results.json: damaged" in cli(*TRAIN_ARGUMENTS, "--resume", fails=True)
    assert "results.json: damaged" in cli("report", "run", fails=True)


@pytest.mark.parametrize(
    ("user_file", "output_path"),
    [("index.html", "index.html"), ("site/report.html", "site"), ("a-files/results.csv", "a.html"), ("notes", "notes")],
)
def test_report_overwrites_only_an_earlier_report(user_file, output_path, cli):
    cli(*TRAIN_ARGUMENTS)
    report_arguments = ["report", "run", "--out", output_path]
    user_path = Path(user_file)
    content = "<title>emospike report</title> written by the user"
    user_path.parent.mkdir(exist_ok=True)
    user_path.write_text(content)
    assert "--out" in cli(*report_arguments, fails=True)
    assert user_path.read_text() == content

    user_path.unlink()
    first_output = cli(*report_arguments)
    assert cli(*report_arguments) == first_output
