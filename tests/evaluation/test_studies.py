import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import emospike
from emospike import EmospikeError
from emospike.evaluation import runner
from emospike.utils.progress import use_progress_listener
from tiny import tiny


@pytest.fixture
def faces(demo):
    return demo("faces").select(np.arange(168))


@pytest.fixture
def executed_jobs(monkeypatch):
    """The jobs that were run, as opposed to read from the cache."""
    jobs = []
    run_job = runner.run_job

    def record_job(job):
        jobs.append(job)
        return run_job(job)

    monkeypatch.setattr(runner, "run_job", record_job)
    return jobs


def test_an_interrupted_study_resumes_and_nothing_stale_is_reused(faces, executed_jobs, tmp_path):
    def interrupt(stage, finished_count, total):
        if (stage, finished_count) == ("Jobs", 2):
            raise KeyboardInterrupt

    model = tiny("svm", "faces")
    with use_progress_listener(interrupt), pytest.raises(KeyboardInterrupt):
        emospike.evaluate(faces, model, out=tmp_path)
    resumed = emospike.evaluate(faces, model, out=tmp_path)
    assert len(executed_jobs) == 4
    assert resumed.results == emospike.evaluate(faces, model).results
    relabelled = replace(faces, table=faces.table.assign(label=np.roll(faces.labels, 1)))
    for data, changed_model in [(relabelled, model), (faces, tiny("svm", "faces", **{"hog.cell": 16}))]:
        executed_jobs.clear()
        emospike.evaluate(data, changed_model, out=tmp_path)
        assert len(executed_jobs) == 4
    assert (tmp_path / "earlier/1/results.json").exists()


@pytest.mark.parametrize(
    "content",
    ["[]", "7", "{", '{"predictions": []}', '{"predictions": [[["fear"]]], "cost": null}', '{"predictions": [[null]]}'],
)
def test_a_job_with_an_invalid_cache_file_runs_again(content, faces, executed_jobs, tmp_path):
    first = emospike.evaluate(faces, tiny("svm", "faces"), folds=2, out=tmp_path)
    next((tmp_path / "jobs").glob("*.json")).write_text(content)
    assert emospike.evaluate(faces, tiny("svm", "faces"), folds=2, out=tmp_path).results == first.results
    assert len(executed_jobs) == 3


def test_a_fitted_model_is_evaluated_with_its_current_settings(faces):
    model = tiny("svm", "faces").fit(faces.samples, faces.labels).set_params(c=0.001)
    study = emospike.evaluate(faces, model, folds=2)
    expected = emospike.evaluate(faces, tiny("svm", "faces", c=0.001), folds=2)
    assert study.results == expected.results
    assert study.models["svm"]["settings"]["c"] == 0.001


@pytest.fixture
def two_corpora(faces):
    first = replace(faces.select(np.arange(84)), name="first")
    second = replace(faces.select(np.arange(84, 168)).with_classes(["angry", "Happy", "sad"]), name="second")
    return first, second


def test_cross_evaluation_uses_shared_classes_and_fits_on_the_source_alone(two_corpora, executed_jobs):
    first, second = two_corpora
    study = emospike.cross_evaluate([first, second], tiny("svm", "faces"), noise=["gaussian:0.1,0.2"])
    assert study.table.noise.fillna("").tolist() == ["", "gaussian:0.1", "gaussian:0.2"] * 2
    assert study.table.n_test.tolist() == [36] * 6
    assert "first: disgust, fear, neutral, surprise" in study.notes[1]
    assert set(executed_jobs[0].train.digests) <= set(first.table.digest)
    assert executed_jobs[0].tests[0].labels is None


def test_cross_evaluation_rejects_incompatible_corpora(two_corpora, demo):
    first, second = two_corpora
    for corpora, message in [
        ([first, demo("speech")], "modalities"),
        ([first.with_classes(["fear", "neutral"]), second], "no shared class"),
        ([first, replace(first, name="copy")], "all its samples"),
    ]:
        with pytest.raises(EmospikeError, match=message):
            emospike.cross_evaluate(corpora, "svm")


def test_a_sweep_chooses_without_the_test_subjects(faces, executed_jobs, tmp_path):
    study = emospike.sweep(faces, {"features": [1, 16]}, tiny("stdp", "faces"), out=tmp_path)
    *inner, final = executed_jobs
    assert len(inner) == 6
    assert [point["chosen"] for point in study.grid] == [False, True]
    inner_digests = {digest for job in inner for part in (job.train, *job.tests) for digest in part.digests}
    assert inner_digests.isdisjoint(final.tests[0].digests)
    assert emospike.load(tmp_path).settings_.features == 16


def test_a_cluster_gives_the_local_results_though_a_worker_is_killed(faces, tmp_path):
    distributed = pytest.importorskip("distributed")
    (tmp_path / "label_config.py").write_text("LABEL = 'fear'")
    (tmp_path / "custom.py").write_text(
        "import emospike, label_config\n"
        "class Custom(emospike.SVMClassifier):\n"
        "    def predict(self, X): return [label_config.LABEL] * len(X)\n"
    )
    custom_model = f"{tmp_path}/custom.py:Custom"
    models = [tiny("stdp", "faces"), tiny("svm", "faces"), custom_model]
    options = {"noise": ["salt-pepper:0.3"], "seeds": 2}
    killed_names = []
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None, scheduler_port=0) as cluster:
        address = cluster.scheduler_address
        command = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            address,
            "--host",
            "127.0.0.1",
            "--nthreads",
            "1",
        ]
        workers = [
            subprocess.Popen(
                [*command, "--no-nanny", "--no-dashboard", "--name", f"w{index}"], stderr=subprocess.DEVNULL
            )
            for index in range(2)
        ]

        def kill_busy_worker(stage, finished_count, total):
            busy_names = [worker.name for worker in list(cluster.scheduler.workers.values()) if worker.processing]
            if stage == "Jobs" and finished_count >= 2 and busy_names and not killed_names:
                workers[int(busy_names[0].removeprefix("w"))].kill()
                killed_names.append(busy_names[0])

        try:
            with distributed.Client(address, set_as_default=False) as client:
                client.wait_for_workers(2, timeout=120)
            with use_progress_listener(kill_busy_worker):
                remote = emospike.evaluate(faces, models, scheduler=address, **options)
            local = emospike.evaluate(faces, models, **options)
            (tmp_path / "label_config.py").write_text("LABEL = 'anger'")
            edited = emospike.evaluate(faces, custom_model, folds=2, scheduler=address)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert set(edited.predictions.predicted) == {"anger"}
    assert killed_names
    assert remote.results == local.results
    assert remote.predictions.equals(local.predictions)
