"""CUDA graphs. Each test runs on a GPU where there is one, and otherwise on an emulated graph."""

import copy

import numpy as np
import pytest
import torch
from bindsnet.network.monitors import Monitor
from hypothesis import given
from hypothesis import strategies as st

import emospike
from emospike.data.modalities import as_modality
from emospike.models.base import TrainingSet
from emospike.models.gradient import sample_store, training_step
from emospike.models.gradient.training_step import TrainingStep
from emospike.snn.modules import cuda_graphs
from emospike.snn.modules.conv_model import ConvModel
from emospike.snn.modules.gpu_verification import GpuFallbackWarning
from emospike.snn.seen.model import SeenModel
from emospike.snn.seen.network import SeenNetwork
from emospike.snn.surrogate import ConvLIFNetwork
from emospike.utils.devices import count_gpus, use_deterministic_algorithms
from emospike.utils.progress import use_progress_listener
from emospike.utils.threads import limit_blas_threads

pytestmark = pytest.mark.filterwarnings("error::emospike.snn.modules.gpu_verification.GpuFallbackWarning")
needs_gpu = pytest.mark.skipif(not count_gpus(), reason="needs a CUDA GPU")
without_gpu = pytest.mark.skipif(bool(count_gpus()), reason="emulates a GPU where there is none")
LIF_SETTINGS = {
    "encoder": (),
    "channels": (8,),
    "pooling": (2,),
    "noisy_copies": 0,
    "calibrate": False,
    "batch_size": 4,
}
SPEECH_SETTINGS = LIF_SETTINGS | {"steps": 3, "channels": (8, 8), "pooling": (2, 2)}
# The model's class, modality and settings, and the shape of an encoded sample, where None is its length.
MODELS = {
    "adamw": ("LIFClassifier", "faces", LIF_SETTINGS | {"preset": "binary"}, (8, 8)),
    "muon": ("LIFClassifier", "speech", SPEECH_SETTINGS, (8, None)),
    "muon-binary": ("LIFClassifier", "speech", SPEECH_SETTINGS | {"preset": "binary"}, (8, None)),
    "muon-faces": ("LIFClassifier", "faces", LIF_SETTINGS, (8, 8)),
    "sgd": ("SEENClassifier", "eyes", {"clip": "E2-S0", "batch_size": 4, "augment": 1}, (None, 2, 16, 16)),
}


@pytest.fixture(params=[pytest.param("cuda:0", marks=needs_gpu), pytest.param("cpu", marks=without_gpu)])
def device(request, gpu, monkeypatch):
    if request.param == "cpu":
        from graph_emulator import emulate_gpu

        emulate_gpu(monkeypatch)
    with use_deterministic_algorithms(request.param), limit_blas_threads():
        yield request.param


@pytest.fixture
def replays(device, monkeypatch):
    """Gains an element at each replay."""
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(None) or replay(graph))
    return calls


def fit_on_arrays(name, device, monkeypatch, checkpoint=None, **changes):
    """Fit on 8 synthetic encoded samples, in 2 steps an epoch."""
    class_name, modality, settings, shape = MODELS[name]
    rng = np.random.default_rng(0)
    samples = [rng.random([side or rng.integers(5, 30) for side in shape], np.float32) for _ in range(8)]
    samples = [(255 * x).astype(np.uint8) for x in samples] if modality == "eyes" else samples
    monkeypatch.setattr("emospike.encoders.front_end.FrontEnd.encode_batches", lambda self, samples, *_: [samples])
    model = getattr(emospike, class_name)(device=device, **settings | {"epochs": 2} | changes)
    model.classes_, model.modality_, model.seed_ = np.arange(3), as_modality(modality), 0
    model.settings_, model.front_end_ = model.resolve(modality)
    with model._computation_context():
        model._fit(TrainingSet(samples, np.arange(8) % 3, np.full(8, -1), checkpoint))
    return model


@pytest.mark.parametrize("name", MODELS)
def test_graphed_training_equals_eager_training(name, device, replays, monkeypatch):
    graphed = fit_on_arrays(name, device, monkeypatch)
    assert graphed.settings_.optimiser == name.partition("-")[0]
    assert len(replays) >= 4  # the verification, and every step but the first
    replays.clear()
    monkeypatch.setattr(cuda_graphs, "is_capturable", lambda module: False)
    monkeypatch.setattr(sample_store, "fits_on_gpu", lambda byte_count, device: False)
    eager = fit_on_arrays(name, device, monkeypatch)
    assert not replays
    torch.testing.assert_close(graphed.module_.state_dict(), eager.module_.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["muon", pytest.param("sgd", marks=needs_gpu)])
def test_an_interrupted_graphed_fit_resumes_to_the_same_weights(name, device, monkeypatch, tmp_path):
    def interrupt(stage, done, total):
        if stage == "Training" and done == 3:
            raise KeyboardInterrupt

    with use_progress_listener(interrupt), pytest.raises(KeyboardInterrupt):
        fit_on_arrays(name, device, monkeypatch, tmp_path / "checkpoint")
    resumed = fit_on_arrays(name, device, monkeypatch, tmp_path / "checkpoint")
    uninterrupted = fit_on_arrays(name, device, monkeypatch)
    torch.testing.assert_close(resumed.module_.state_dict(), uninterrupted.module_.state_dict(), rtol=0, atol=0)


def test_training_falls_back_unharmed_when_replay_does_nothing(device, monkeypatch):
    expected = fit_on_arrays("adamw", device, monkeypatch)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    with pytest.warns(GpuFallbackWarning, match="training step .* the output differs"):
        actual = fit_on_arrays("adamw", device, monkeypatch)
    torch.testing.assert_close(actual.module_.state_dict(), expected.module_.state_dict(), rtol=0, atol=0)


def test_a_monitor_records_every_training_step(device, replays, monkeypatch):
    create_network, recorded_steps = emospike.LIFClassifier._create_network, []

    def create_monitored_network(model):
        network = create_network(model)
        network.add_monitor(monitor := Monitor(network.lif1, ["s"]), "lif1")
        monitor.record = lambda: recorded_steps.append(network.lif1.s.shape)
        return network

    monkeypatch.setattr(emospike.LIFClassifier, "_create_network", create_monitored_network)
    fit_on_arrays("adamw", device, monkeypatch)
    assert recorded_steps == [(4, 8, 4, 4)] * 8
    assert not replays


@needs_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_never_synchronises(name, monkeypatch):
    run, checked_steps = TrainingStep.run, []

    def run_checked(step, *arguments):
        checked_steps.append(step.graph is not None)
        torch.cuda.set_sync_debug_mode("error" if step.graph else "default")
        try:
            return run(step, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(TrainingStep, "run", run_checked)
    fit_on_arrays(name, "cuda:0", monkeypatch)
    assert checked_steps == [False, False, True, True]


def test_verification_names_the_state_that_differs_and_restores_it(device):
    total, increments = torch.zeros(3, device=device), iter([1.0, 2.0])

    def add_host_value(x):
        total.add_(next(increments))
        return x + torch.rand_like(x)

    torch.manual_seed(0)
    expected_draw = torch.rand(3, device=device)
    torch.manual_seed(0)
    with pytest.warns(GpuFallbackWarning, match="total differs in 3 of 3 values, by up to 1 "):
        assert (
            cuda_graphs.capture_graph(add_host_value, [torch.ones(3, device=device)], {"total": total}, "a sum") is None
        )
    assert not total.any()
    assert torch.equal(torch.rand(3, device=device), expected_draw)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_function_that_synchronises_is_not_captured_and_later_captures_work(device):
    x = torch.ones(3, device=device)
    with pytest.warns(GpuFallbackWarning, match="the capture raised RuntimeError"):
        assert cuda_graphs.capture_graph(lambda x: x * x.sum().item(), [x], {}, "a product") is None
    graph = cuda_graphs.capture_graph(lambda x: x * x.sum(), [x], {}, "a product")
    assert graph(torch.full_like(x, 2)).tolist() == [12, 12, 12]


@torch.no_grad()
def test_inference_graphs_follow_new_inputs_shapes_and_weights(device, replays):
    torch.manual_seed(0)
    network, replay_counts = SeenNetwork(SeenModel(size=16).to(device)).eval(), []
    for batch_size in (2, 2, 2, 1, 2):
        inputs = [3 * torch.randn(batch_size, 2, 16, 16).to(device) for _ in range(2)]
        torch.testing.assert_close(network(*inputs), network.model(*inputs))
        replay_counts.append(len(replays))
        network.model.fc2.bias.data += 0.1
    # A shape is captured, and replayed once for verification, when it comes for the second time.
    assert replay_counts == [0, 1, 2, 2, 3]


@torch.no_grad()
def test_inference_follows_edits_that_come_after_its_graph_and_so_does_a_copy(device, replays):
    torch.manual_seed(0)
    network = ConvLIFNetwork(ConvModel((6, 6), (8, 8), 3, False, 0, (2, 2)).to(device).double()).eval()
    x, totals = 3 * torch.randn(2, 2, 6, 6).to(device).double(), set()

    def check_network(network):
        expected = copy.deepcopy(network).record_step_loop({"X": x[:, :, None]})[1]
        for _ in range(3):
            replays.clear()
            torch.testing.assert_close(network(x), expected)
        assert len(replays) == 1
        assert float(expected.sum()) not in totals
        totals.add(float(expected.sum()))

    check_network(network)
    network.lif1.lif = network.lif1.lif._replace(threshold=0.1)
    check_network(network)
    network.model.blocks[0][2].eps = 2.0
    check_network(network)
    network.model.blocks[1][1] = torch.nn.AvgPool2d(2, ceil_mode=True).eval()
    check_network(network)
    network.model.head[-1].bias.data = network.model.head[-1].bias + 1
    check_network(network)
    duplicate = copy.deepcopy(network)
    duplicate.model.blocks[0][0].weight *= 2
    check_network(duplicate)

    hook_calls = []
    network.model.head.register_forward_hook(lambda *_: hook_calls.append(None))
    duplicate.add_monitor(monitor := Monitor(duplicate.lif1, ["s"]), "lif1")
    for _ in range(3):
        network(x)
        duplicate(x)
    assert len(hook_calls) == 3
    assert len(monitor.get("s")) == 6


@given(st.integers(0, 1000), st.integers(1, 3), st.sampled_from([0, 0.1, 0.5]))
def test_the_graphs_loss_is_cross_entropy(seed, view_count, smoothing):
    rng = np.random.default_rng(seed)
    targets, class_weights = rng.integers(4, size=5), rng.uniform(0.2, 3, 4)
    logits = torch.from_numpy(rng.normal(0, 3, (view_count * 5, 4)))
    target_weights = torch.from_numpy(training_step.compute_target_weights(targets, class_weights, smoothing))
    expected = torch.nn.functional.cross_entropy(
        logits, torch.from_numpy(targets).repeat(view_count), torch.from_numpy(class_weights), label_smoothing=smoothing
    )
    actual = training_step.compute_weighted_loss(logits, {"target_weights": target_weights})
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)
