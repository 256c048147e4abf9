"""Device selection. A simulated GPU and a simulated clock replace real ones, except in the tests that need a GPU."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import emospike
from emospike import EmospikeError
from emospike.evaluation import runner
from emospike.models.stdp import device_trials
from emospike.snn.diehl_cook import DiehlCookNetwork
from emospike.utils import device_selection, devices
from emospike.utils.cache import hash_json
from emospike.utils.device_selection import Workload, choose_device
from emospike.utils.job_groups import JobGroup, start_concurrent_jobs
from emospike_bench.inputs import load_enlarged_digits
from tiny import tiny

needs_gpu = pytest.mark.skipif(not devices.count_gpus(), reason="needs a CUDA GPU")


@pytest.fixture
def machine(monkeypatch, tmp_path, caplog):
    """A machine with one simulated GPU. `prepared` lists the devices on which a trial was prepared."""
    state = SimpleNamespace(now=0.0, prepared=[], gpu_name="GPU A", cuda_started=False)

    def start_cuda():
        state.cuda_started = True
        return "cuda:0"

    def create_workload(cpu_seconds, gpu_seconds, unit_count=1000, signature="network"):
        def prepare_trial(device):
            state.prepared.append(device)

            def run_trial(size):
                state.now += size * (cpu_seconds if device == "cpu" else gpu_seconds)

            return run_trial

        return Workload("Training", signature, unit_count, prepare_trial)

    state.create_workload = create_workload
    monkeypatch.setenv("EMOSPIKE_CACHE", str(tmp_path))
    monkeypatch.setattr(devices, "count_gpus", lambda: 1)
    monkeypatch.setattr(devices, "_find_default_device", start_cuda)
    monkeypatch.setattr(devices, "get_device_name", lambda device: "CPU" if device == "cpu" else state.gpu_name)
    monkeypatch.setattr(devices, "map_on_cuda_streams", lambda function, items, device: [function(items[0])])
    monkeypatch.setattr(device_selection, "time", SimpleNamespace(perf_counter=lambda: state.now))
    monkeypatch.setattr(devices, "wait_for_stream", lambda device: None)
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices: nullcontext())
    device_selection._log_once.cache_clear()
    caplog.set_level(logging.INFO, "emospike.utils.device_selection")
    return state


@pytest.mark.parametrize(("gpu_seconds", "expected"), [(0.0025, "cuda:0"), (0.04, "cpu")])
def test_auto_chooses_the_faster_device_and_logs_it(machine, caplog, gpu_seconds, expected):
    assert choose_device("auto", machine.create_workload(0.01, gpu_seconds)) == expected
    assert f"Training runs on {expected}: its trial was 4.0 times as fast" in caplog.text


def test_timings_are_cached_on_disk_by_signature_and_gpu(machine, tmp_path):
    def choose_in_new_process(signature):
        machine.prepared.clear()
        device_selection._seconds_by_path.clear()
        assert choose_device("auto", machine.create_workload(0.01, 0.001, signature=signature)) == "cuda:0"
        return machine.prepared

    assert choose_in_new_process("small") == ["cpu", "cuda:0"]
    assert choose_in_new_process("small") == []
    assert choose_in_new_process("large") == ["cpu", "cuda:0"]
    machine.gpu_name = "GPU B"
    assert choose_in_new_process("small") == ["cuda:0"]
    for path in tmp_path.rglob("*.txt"):
        path.write_text("nan")
    assert choose_in_new_process("small") == ["cpu", "cuda:0"]


@pytest.mark.parametrize(("unit_count", "expected_trials"), [(3, []), (100, ["cpu"])])
def test_a_small_job_does_not_start_cuda(machine, unit_count, expected_trials):
    assert choose_device("auto", machine.create_workload(0.01, 0.001, unit_count)) == "cpu"
    assert machine.prepared == expected_trials
    assert not machine.cuda_started


def test_nothing_is_timed_without_a_gpu_or_with_a_named_device(machine, monkeypatch):
    workload = machine.create_workload(0.01, 0.001)
    assert choose_device("cpu", workload) == "cpu"
    monkeypatch.setattr(devices, "count_gpus", lambda: 0)
    assert choose_device("auto", workload) == "cpu"
    with pytest.raises(EmospikeError, match="found no CUDA GPU"):
        choose_device("cuda", workload)
    assert machine.prepared == []


def test_concurrent_jobs_can_be_faster_on_a_gpu_where_one_job_is_not(machine):
    workload = machine.create_workload(0.01, 0.02)
    assert choose_device("auto", workload) == "cpu"
    with JobGroup(8, start_jobs=print).enter_job():
        assert choose_device("auto", workload) == "cuda:0"


def test_a_trial_that_exceeds_gpu_memory_selects_the_cpu(machine, caplog):
    prepare_cpu_trial = machine.create_workload(0.01, 0.001).prepare_trial

    def prepare_trial(device):
        if device != "cpu":
            raise torch.OutOfMemoryError
        return prepare_cpu_trial(device)

    assert choose_device("auto", Workload("Training", "network", 1000, prepare_trial)) == "cpu"
    assert "exceeded the memory of cuda:0" in caplog.text


def test_a_trial_leaves_the_random_state_unchanged(monkeypatch, tmp_path):
    monkeypatch.setenv("EMOSPIKE_CACHE", str(tmp_path))
    monkeypatch.setattr(devices, "count_gpus", lambda: 1)
    draws = []
    expected = torch.get_rng_state()
    choose_device("auto", Workload("Drawing", None, 64, lambda device: lambda size: draws.append(torch.rand(size))))
    assert draws
    assert torch.equal(torch.get_rng_state(), expected)


@pytest.fixture
def trial_names(monkeypatch):
    """Makes `stdp` run each of its trials once on the CPU, as it would on a machine with a GPU."""
    names = []

    def run_trial(requested, workload):
        names.append(workload.name)
        workload.prepare_trial("cpu")(workload.trial_sizes[0])
        hash_json(workload.signature)  # raises unless it is JSON
        return "cpu"

    monkeypatch.setattr(devices, "count_gpus", lambda: 1)
    monkeypatch.setattr(devices, "_find_default_device", lambda: pytest.fail("CUDA was started"))
    monkeypatch.setattr(device_trials, "choose_device", run_trial)
    return names


@pytest.mark.parametrize(
    ("name", "modality", "settings", "expected_trials"),
    [
        ("stdp", "speech", {}, ["STDP learning", "Spike counting"]),
        ("stdp", "speech", {"k_means": True}, ["Spike counting"]),
        ("stdp:paper", "faces", {}, ["STDP learning", "Spike counting"]),
    ],
)
def test_stdp_trials_change_no_result(name, modality, settings, expected_trials, demo, trial_names, tmp_path):
    samples = demo(modality).samples[:28]
    labels = demo(modality).labels[:28]
    expected = tiny(name, modality, **settings).fit(samples, labels).class_scores(samples)
    model = tiny(name, modality, device="auto", **settings).fit(samples, labels)
    assert trial_names == expected_trials
    model.save(tmp_path)
    trial_names.clear()
    loaded = emospike.load(tmp_path)
    np.testing.assert_array_equal(loaded.class_scores(samples[:2]), expected[:2])
    assert trial_names == []
    np.testing.assert_array_equal(loaded.class_scores(samples), expected)
    assert trial_names == ["Spike counting"]


def create_network(geometry, dynamics):
    return DiehlCookNetwork(geometry, dynamics)


@pytest.mark.parametrize(
    ("chosen_device", "network", "expected_thread_count"),
    [("cuda:0", None, 3), ("cpu", None, 1), ("cuda:0", create_network, 1)],
)
def test_a_study_under_auto_is_concurrent_only_on_a_gpu(
    chosen_device, network, expected_thread_count, demo, trial_names, monkeypatch
):
    data = demo("faces").select(np.arange(126))
    expected = emospike.evaluate(data, tiny("stdp:paper", "faces", network=network), folds=3)
    barrier = threading.Barrier(expected_thread_count, timeout=60)
    thread_ids = set()

    def start_on_chosen_device(device):
        start_concurrent_jobs(chosen_device)
        thread_ids.add(threading.get_ident())
        barrier.wait()

    monkeypatch.setattr("emospike.models.stdp.classifier.start_concurrent_jobs", start_on_chosen_device)
    monkeypatch.setattr(devices, "use_new_cuda_stream", nullcontext)
    torch_thread_count = torch.get_num_threads()
    random_state = torch.get_rng_state()
    actual = emospike.evaluate(data, tiny("stdp:paper", "faces", network=network, device="auto"), folds=3)
    assert len(thread_ids) == expected_thread_count
    assert actual.results == expected.results
    assert torch.get_num_threads() == torch_thread_count
    assert torch.equal(torch.get_rng_state(), random_state)


def test_only_models_that_can_share_a_named_gpu_run_concurrently(demo, monkeypatch):
    class SharingClassifier(emospike.SVMClassifier):
        shares_gpu = True

    concurrent_models = []
    run_job = runner.run_job

    def record_job(job):
        if threading.current_thread() is not threading.main_thread():
            concurrent_models.append((type(job.model), job.model.device))
        return run_job(job)

    monkeypatch.setattr(emospike.SVMClassifier, "get_compute_device", lambda self: self.device)
    monkeypatch.setattr(devices, "use_new_cuda_stream", nullcontext)
    monkeypatch.setattr(runner, "run_job", record_job)
    models = {
        "gpu": SharingClassifier(device="cuda:0"),
        "cpu": SharingClassifier(device="cpu"),
        "exclusive": emospike.SVMClassifier(device="cuda:0"),
    }
    study = emospike.evaluate(demo("faces").select(np.arange(84)), models, folds=2)
    assert concurrent_models == [(SharingClassifier, "cuda:0")] * 2
    assert study.table.uar.nunique() == 1


def test_an_exclusive_block_overlaps_no_other_job():
    group = JobGroup(12, start_jobs=print)
    working = set()
    overlaps = []

    def run_job(index):
        with group.enter_job():
            working.add(index)
            time.sleep(0.002 * (index % 5))
            working.remove(index)
            if index % 3 == 0:
                with group.run_exclusively():
                    overlaps.append(len(working))
                    time.sleep(0.005)
                    overlaps.append(len(working))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_job, range(12), timeout=30))
    assert overlaps == [0] * 8


def test_a_missing_gpu_is_an_error(cli):
    assert "CUDA GPU" in cli("train", "--device", f"cuda:{devices.count_gpus()}", fails=True)


@pytest.mark.skipif(devices.count_gpus(), reason="needs a torch that finds no GPU")
def test_a_gpu_that_torch_cannot_use_leaves_auto_on_the_cpu_with_the_reason(monkeypatch, caplog, request):
    monkeypatch.setattr(devices, "count_gpus", lambda: 1)
    devices._find_default_device.cache_clear()
    request.addfinalizer(devices._find_default_device.cache_clear)
    assert devices.resolve_device("auto") == "cpu"
    assert "Using the CPU: this build of torch can't" in caplog.text
    with pytest.raises(EmospikeError, match="can't use the GPU"):
        devices.resolve_device("cuda")


def test_auto_resolves_to_the_cpu_for_few_samples(monkeypatch):
    monkeypatch.setattr(devices, "_find_default_device", lambda: "cuda:0")
    assert [devices.resolve_device("auto", samples) for samples in (1, 5000, None)] == ["cpu", "cuda:0", "cuda:0"]


def test_auto_tries_the_preferred_gpu_first(monkeypatch, request):
    monkeypatch.setattr(devices, "count_gpus", lambda: 3)
    monkeypatch.setattr(devices, "get_gpu_error", lambda index: None)
    request.addfinalizer(lambda: devices.set_preferred_gpu(0))
    devices.set_preferred_gpu(2)
    assert devices.resolve_device("auto") == "cuda:2"


def test_deterministic_settings_hold_until_the_outermost_block_exits(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    cudnn = torch.backends.cudnn

    def get_flags():
        return torch.are_deterministic_algorithms_enabled(), cudnn.conv.fp32_precision, cudnn.allow_tf32

    before = get_flags()
    with devices.use_deterministic_algorithms("cuda:0"):
        with devices.use_deterministic_algorithms("cuda:0"):
            pass
        assert get_flags() == (True, "ieee", False) != before
    assert get_flags() == before


@needs_gpu
def test_a_study_under_auto_times_the_gpu_and_scores_as_on_the_cpu(monkeypatch, caplog, tmp_path):
    images = load_enlarged_digits(400)
    labels = load_digits().target[:400]
    np.savez(
        tmp_path / "digits.npz", x_train=images[:300], y_train=labels[:300], x_test=images[300:], y_test=labels[300:]
    )
    data = emospike.load_dataset(tmp_path / "digits.npz")
    model = emospike.STDPClassifier(preset="diehl-cook", features=50, epochs=1)
    monkeypatch.setattr(device_selection, "GPU_STARTUP_SECONDS", 0)
    caplog.set_level(logging.INFO, "emospike.utils.device_selection")
    actual = emospike.evaluate(data, model, protocol="stratified", folds=3)
    expected = emospike.evaluate(data, model.set_params(device="cpu"), protocol="stratified", folds=3)
    assert caplog.text.count("times as fast") >= 2
    assert actual.table.uar[0] == pytest.approx(expected.table.uar[0], abs=0.15)
