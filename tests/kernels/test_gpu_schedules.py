"""Both GPU schedules against BindsNET's step loop. Under the interpreter, the hazard checker watches every access."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from bindsnet import models
from bindsnet.network import Network, nodes
from bindsnet.network.monitors import Monitor
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import add_monitors, assert_networks_close, build_network, create_fused_copy, run_both
from test_fusion import draw_design

import emospike
from emospike import EmospikeError
from emospike.kernels.gpu import shared_launch
from emospike.kernels.spec import Dynamics, Geometry, Presentation
from emospike.snn.diehl_cook import DiehlCookNetwork
from emospike.snn.fusion.verification import verifier
from emospike.snn.state import get_tensors, iterate_parts
from emospike.utils.devices import count_gpus

SCHEDULES = pytest.mark.parametrize("schedule_backend", ["gpu-resident", "gpu-stepped"], indirect=True)


@SCHEDULES
def test_random_networks_match_the_step_loop(schedule_backend):
    spike_counts = []

    @settings(max_examples=8)
    @given(
        draw_design(), st.booleans(), st.sampled_from([True, True, False]), st.sampled_from([torch.bool, torch.uint8])
    )
    def check(design, one_step, is_learning, dtype):
        expected = add_monitors(build_network(*design, size=8, side=4)).train(is_learning)
        actual = create_fused_copy(expected, schedule_backend)
        for _ in range(2):  # the second run starts from the first one's state
            spikes = torch.rand(3, design[2], *expected.X.shape) < 0.6
            run_both(actual, expected, spikes.to(dtype), one_step=one_step, reward=0.5, a_minus=-0.7)
        spike_counts.append(assert_networks_close(actual, expected))

    check()
    assert np.mean(np.array(spike_counts) > 0) > 0.6


def create_stock_network(neuron_count=70, batch_size=1):
    """Stock `DiehlAndCook2015`, driven so that several neurons cross their threshold in the second step."""
    torch.manual_seed(0)
    network = models.DiehlAndCook2015(
        40, n_neurons=neuron_count, batch_size=batch_size, reduction=torch.sum, norm=30.0, wmax=2.0
    )
    network.connections["X", "Ae"].pipeline[0].value.mul_(5)
    return network


def run_on(backend, network, spikes, seed=0):
    """Run a compiled copy of `network`, and return its tensors and recordings on the CPU."""
    network = create_fused_copy(network, backend)
    torch.manual_seed(seed)
    for train in spikes:
        network.run({"X": train.to(network.X.s.device)}, len(train))
    results = {(name, key): value for name, part in iterate_parts(network) for key, value in get_tensors(part).items()}
    for name, monitor in network.monitors.items():
        results |= {("monitor", name, key): monitor.get(key) for key in monitor.state_vars}
    return {name: value.cpu() for name, value in results.items()}


@SCHEDULES
@pytest.mark.parametrize(("batch_size", "is_learning"), [(1, True), (3, True), (3, False)])
def test_winners_are_those_of_the_cpu(schedule_backend, batch_size, is_learning):
    network = create_stock_network(batch_size=batch_size).train(is_learning)
    network.add_monitor(Monitor(network.Ae, ["s"]), "Ae")
    spikes = (torch.rand(2, 3, batch_size, 40) < 0.5).byte()
    expected = run_on("cpu", network, spikes)
    assert expected["monitor", "Ae", "s"].sum() >= batch_size
    assert (expected["Ae", "refrac_count"] > 0).sum() > 3 * batch_size  # the candidates
    torch.testing.assert_close(run_on(schedule_backend, network, spikes), expected, rtol=1e-4, atol=1e-4)


@SCHEDULES
def test_several_initial_spikes_of_a_one_spike_layer_all_propagate(schedule_backend):
    network = create_stock_network()
    network.Ae.s[0, [3, 40, 69]] = True
    results = run_on(schedule_backend, network, torch.zeros(1, 1, 1, 40, dtype=torch.bool))
    assert results["Ai", "s"].nonzero()[:, 1].tolist() == [3, 40, 69]


@SCHEDULES
def test_random_neurons_draw_the_numbers_of_the_cpu(schedule_backend):
    network = Network()
    network.add_layer(nodes.SRM0Nodes(n=70, thresh=-69.0, refrac=0), "X")
    network.add_monitor(Monitor(network.X, ["s"]), "X")
    currents = torch.ones(1, 3, 2, 70)
    expected = run_on("cpu", network, currents)["monitor", "X", "s"]
    assert 0.1 < expected.float().mean() < 0.9
    assert run_on(schedule_backend, network, currents)["monitor", "X", "s"].equal(expected)


@pytest.mark.parametrize("schedule_backend", ["gpu-stepped"], indirect=True)
def test_a_run_longer_than_one_graph_continues(schedule_backend, monkeypatch):
    monkeypatch.setattr("emospike.kernels.gpu.launcher.MAX_GRAPH_STEPS", 2)
    network, spikes = create_stock_network(), (torch.rand(1, 4, 1, 40) < 0.5).byte()
    expected = run_on("cpu", network, spikes)
    torch.testing.assert_close(run_on(schedule_backend, network, spikes), expected, rtol=1e-4, atol=1e-4)


def create_patch_network(seed=0):
    torch.manual_seed(seed)
    dynamics = Dynamics(tau=10, weight_mean=0.1, learning_rate=0.01 * (1 + seed))
    return DiehlCookNetwork(Geometry((1, 2, 70), (1, 70), (1, 1), 5), dynamics)


@pytest.mark.parametrize("code", ["poisson", "regular"])
def test_gpu_spike_lists_grow_and_samples_are_split_without_changing_counts(gpu, hazard_checker, monkeypatch, code):
    monkeypatch.setattr("emospike.kernels.gpu.input_spikes.MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr("emospike.kernels.gpu.kernel.WORKSPACE_BYTES", 2000)
    rates = np.random.default_rng(0).random((3, 140)) * np.array([[300], [1000], [100]])
    presentation = Presentation(time=5, code=code, min_spikes=0)
    expected = create_patch_network().count_spikes(rates, presentation)
    assert len(np.unique(expected.sum(axis=(1, 2)))) > 1
    np.testing.assert_array_equal(
        create_fused_copy(create_patch_network(), gpu).count_spikes(rates, presentation), expected
    )


def test_concurrent_gpu_networks_share_a_launch_and_learn_as_they_do_alone(gpu, hazard_checker, monkeypatch):
    from emospike.kernels.gpu import launcher

    rates, presentation = np.full((2, 140), 400.0), Presentation(time=5, min_spikes=0)
    expected = [create_fused_copy(create_patch_network(seed), gpu) for seed in range(3)]
    actual = [create_fused_copy(network, gpu) for network in expected]
    for seed, network in enumerate(expected):
        assert network.learn(rates, presentation, seed).all()
    member_counts, upload_tables = [], launcher.upload_tables
    monkeypatch.setattr(
        launcher, "upload_tables", lambda tables, out: member_counts.append(len(tables)) or upload_tables(tables, out)
    )
    monkeypatch.setattr(shared_launch, "TIMEOUT", 60)
    all_entered = threading.Barrier(3)

    def learn(seed):
        with shared_launch.share_launches():
            all_entered.wait()
            actual[seed].learn(rates, presentation, seed)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(learn, range(3)))
    assert member_counts == [3]
    for network, alone in zip(actual, expected, strict=True):
        assert network.X_to_Ae.w.equal(alone.X_to_Ae.w)
        assert network.Ae.theta.equal(alone.Ae.theta)


def test_a_shared_launch_raises_in_every_thread_and_does_not_wait_for_an_idle_one():
    def fail(members):
        raise ValueError(f"{len(members)} member")

    with shared_launch.share_launches(), ThreadPoolExecutor(1) as pool:

        def submit():
            with shared_launch.share_launches():
                shared_launch.submit_launch("key", None, fail)

        with pytest.raises(ValueError, match="1 member"):
            pool.submit(submit).result(timeout=10)


@pytest.mark.skipif(not count_gpus(), reason="CUDA graphs need a GPU")
@pytest.mark.parametrize("schedule_backend", ["gpu-stepped"], indirect=True)
def test_a_broken_graph_replay_is_detected(schedule_backend, monkeypatch, tmp_path):
    monkeypatch.setattr(verifier, "get_verdict_path", lambda *_: tmp_path / "verdict")
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    with pytest.raises(EmospikeError, match="failed verification"):
        run_on(schedule_backend, create_stock_network(), (torch.rand(1, 4, 1, 40) < 0.5).byte())


@pytest.mark.parametrize(
    ("corpus", "preset", "sample_count"), [("ravdess", "default", 2), ("mnist.npz", "diehl-cook", 2)]
)
def test_real_samples_give_the_spike_counts_of_the_cpu_on_the_gpu(gpu, real, corpus, preset, sample_count):
    dataset = emospike.load_dataset(real / corpus)
    rows = np.random.default_rng(0).permutation(len(dataset))[:8]
    settings = {"patches": 200, "noisy_copies": 0} if preset == "default" else {"epochs": 1, "time": 100}
    model = emospike.STDPClassifier(preset=preset, device="cpu", **settings).fit(
        dataset.samples[rows], modality=dataset.modality
    )
    features = model._get_feature_extractor()
    encoded = model.front_end_.encode(list(dataset.samples[rows[:sample_count]]))
    # A clip is many presentations, and the interpreter has time for the middle one.
    rates = torch.stack([(presentations := next(features.rates(array)))[len(presentations) // 2] for array in encoded])
    presentation = features.presentation.model_copy(
        update={"time": 10 if preset == "default" else 100, "min_spikes": 0}
    )
    expected = model.network_.count_spikes(rates, presentation)
    assert expected.flatten(1).sum(dim=1).all()
    assert create_fused_copy(model.network_, gpu).count_spikes(rates, presentation).cpu().equal(expected)
