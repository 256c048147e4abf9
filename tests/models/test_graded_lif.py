"""The default `lif`: graded spikes, temporal taps, mixup and distillation."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from bindsnet.network.monitors import Monitor
from hypothesis import given
from hypothesis import strategies as st

import emospike
from emospike.kernels.spec import Lif
from emospike.models.gradient import lif
from emospike.models.gradient.distillation import Distillation
from emospike.models.gradient.samplers import FeatureSampler, MixupSampler
from emospike.models.gradient.training_step import compute_weighted_loss
from emospike.models.operation_counts import count_operations
from emospike.snn.graded import GradedLIFNodes
from emospike.snn.modules.temporal_model import VARIANCE_FLOOR, TemporalModel
from emospike.snn.surrogate import LeakyReluNodes, SurrogateLIFNodes
from emospike.snn.temporal import TemporalLIFNetwork
from tiny import tiny


@pytest.fixture(scope="module")
def speech_model(demo):
    data = demo("speech")
    return tiny("lif", "speech").fit(data.samples[:60], data.labels[:60])


@pytest.fixture(scope="module")
def sample(demo):
    return demo("speech").samples[-1]


def run_binary_sub_steps(currents, threshold, sub_step_count):
    """Return the (sub-steps, ...) spikes of integrate-and-fire neurons that are reset by subtraction."""
    potentials = currents + threshold / 2
    spikes = []
    for _ in range(sub_step_count):
        spikes.append((potentials >= threshold).to(currents.dtype))
        potentials = potentials - threshold * spikes[-1]
    return torch.stack(spikes)


@given(st.integers(0, 1000), st.floats(0.2, 2), st.integers(1, 6))
def test_a_count_of_n_equals_n_binary_steps_in_spikes_current_and_accumulates(seed, threshold, max_count):
    generator = torch.Generator().manual_seed(seed)
    currents = 3 * torch.randn(1, 3, 6, 6, generator=generator, dtype=torch.float64)
    weights = torch.randn(5, 3, 3, 3, generator=generator, dtype=torch.float64)
    (counts,), _ = GradedLIFNodes((3, 6, 6), Lif(0, threshold), max_count).scan(currents[None])
    binary_spikes = run_binary_sub_steps(currents, threshold, max_count)
    graded_operations = Counter()
    binary_operations = Counter()
    with count_operations(graded_operations):
        graded_current = torch.conv2d(counts, weights)
    with count_operations(binary_operations):
        binary_current = sum(torch.conv2d(spikes, weights) for spikes in binary_spikes)
    assert torch.equal(counts, binary_spikes.sum(dim=0))
    torch.testing.assert_close(graded_current, binary_current)
    assert graded_operations == binary_operations
    assert graded_operations["acs"] > 0


def test_the_gradient_passes_only_where_the_count_is_not_clamped():
    currents = torch.tensor([[-0.1, 0.1, 1.2, 1.6]], requires_grad=True)
    counts, _ = GradedLIFNodes((4,), Lif(0, 0.5), max_count=3).scan(currents)
    counts.sum().backward()
    assert counts.tolist() == [[0, 0, 2, 3]]
    assert currents.grad.tolist() == [[0, 2, 2, 0]]


def test_a_leaky_graded_neuron_keeps_what_its_spikes_did_not_subtract():
    counts, potentials = GradedLIFNodes((1,), Lif(0.5, 1), max_count=2).scan(torch.tensor([[6.0], [0], [0]]))
    assert counts.flatten().tolist() == [2, 2, 0]
    assert potentials.flatten().tolist() == [6, 2, 0]


def create_network(window=8, pooling=(1, 1, 1), strides=(2, 2, 2), decay=0, nodes_class=GradedLIFNodes):
    torch.manual_seed(0)
    model = TemporalModel((window, 10), (4, 16, 6), 3, 0, pooling, strides, read_all=True).double().eval()
    for *_, norm in model.blocks:
        norm.weight.data *= 2
        norm.bias.data += 0.5
    return TemporalLIFNetwork(model, [Lif(decay, 0.5)] * 3, nodes_class).eval()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"decay": 0.5},
        {"decay": 0.5, "nodes_class": SurrogateLIFNodes},
        {"nodes_class": LeakyReluNodes},
        {"window": 6, "pooling": (2, 3, 1), "strides": (1, 1, 2)},
        {"window": 4, "strides": (1, 4, 2)},
        {"window": 1},
    ],
)
def test_the_fast_path_matches_the_step_loop_in_scores_and_gradients(options):
    network = create_network(**options)
    views = torch.randn(5, 2, *network.X.shape[1:]).double()

    def compute_results(scores):
        return scores, *torch.autograd.grad(scores.square().sum(), list(network.model.parameters()))

    actual = compute_results(network(views))
    assert all(tensor.any() for tensor in actual)
    torch.testing.assert_close(actual, compute_results(network.record_step_loop({"X": views[:, :, None]})[1]))


def test_training_mode_returns_the_mean_of_the_steps():
    network = create_network().train()
    views = torch.randn(5, 2, 8, 10).double()
    mean_scores = network(views)
    network.add_monitor(Monitor(network.output, ["v"]), "scores")
    torch.testing.assert_close(mean_scores, network(views).mean(dim=0, keepdim=True))


@torch.no_grad()
def test_a_stream_may_be_run_in_parts_until_it_is_reset():
    network = create_network()
    views = torch.randn(6, 1, 8, 10).double()
    expected = network(views)[-1]
    for _ in range(2):
        for part in views.split(2):
            network.run({"X": part[:, :, None]}, time=2)
        torch.testing.assert_close(network.output.v, expected)
        network.reset_state_variables()


def test_features_are_the_statistics_of_the_monitored_counts(speech_model, sample):
    network = speech_model.network_
    monitors = {name: Monitor(network.layers[name], ["s"]) for name in ("lif1", "lif2")}
    network.monitors = monitors
    try:
        (actual,) = speech_model.transform([sample])
    finally:
        network.monitors = {}
    expected = []
    for monitor in monitors.values():
        # (steps × rows, bands × channels)
        counts = monitor.get("s")[:, 0].movedim(1, -1).flatten(0, 1).flatten(1)
        assert counts.max() > 1
        assert torch.equal(counts, counts.round())
        expected += [counts.mean(dim=0), (counts.var(dim=0, correction=0) + VARIANCE_FLOOR).sqrt()]
    np.testing.assert_allclose(actual, torch.cat(expected), atol=1e-4)


@torch.no_grad()
def test_scores_are_causal_and_average_to_the_class_scores(speech_model, sample):
    views = torch.from_numpy(speech_model.export_inputs(sample)["X"])[:, None]
    scores = speech_model.network_(views)
    torch.testing.assert_close(scores[:2], speech_model.network_(views[:2]))
    np.testing.assert_allclose(scores.mean(dim=0), speech_model.class_scores([sample]), atol=1e-5)


@pytest.mark.parametrize(("frame_count", "step_count"), [(3, 1), (39, 2), (40, 3), (48, 3)])
def test_a_last_step_is_kept_if_frames_fill_half_of_it(speech_model, frame_count, step_count):
    views = speech_model.generate_views(np.ones((64, frame_count), np.float32))
    assert len(views["X"]) == step_count


def test_max_count_limits_the_spikes_and_is_saved(demo, sample, tmp_path):
    data = demo("speech")
    tiny("lif", "speech", max_count=2, threshold=0.1).fit(data.samples[:30], data.labels[:30]).save(tmp_path / "run")
    model = emospike.load(tmp_path / "run")
    monitor = Monitor(model.network_.lif1, ["s"])
    model.network_.add_monitor(monitor, "spikes")
    cost = model.cost([sample])
    assert monitor.get("s").max() == 2
    assert cost["acs"] > 0


def test_mixup_blends_inputs_and_targets_alike():
    sampler = MixupSampler(FeatureSampler(list(np.eye(3, dtype=np.float32)[:, None]), torch.device("cpu")), 5, 0)
    draws = sampler.draw_batch(np.arange(3), np.random.default_rng(0))
    tensors = {name: torch.from_numpy(array) for name, array in draws.items()} | {"target_weights": torch.eye(3)}
    (blended,) = sampler.build_inputs(tensors)
    logits = torch.randn(3, 3)
    assert (blended > 0).sum(dim=1).tolist() == [2, 2, 2]
    expected = torch.nn.functional.cross_entropy(logits, blended, reduction="sum")
    torch.testing.assert_close(compute_weighted_loss(logits, tensors), expected)


def test_distillation_trains_the_features_to_predict_the_targets_of_each_copys_original(demo, monkeypatch, tmp_path):
    data = demo("speech").select(np.arange(48))
    one_hot_labels = (np.array(data.labels)[:, None] == np.unique(data.labels)).astype(np.float32)
    monkeypatch.setattr(lif, "compute_teacher_targets", lambda *_: 3 * one_hot_labels)
    losses = []
    compute_loss = Distillation.compute_loss

    def record_loss(distillation, targets):
        loss = compute_loss(distillation, targets)
        losses.append(loss.item())
        return loss

    monkeypatch.setattr(Distillation, "compute_loss", record_loss)
    create_model = partial(tiny, "lif", "speech", epochs=12, batch_size=16, noisy_copies=1, mixup=0, calibrate=False)
    student = create_model(teacher="a-teacher").fit(data.samples, data.labels, checkpoint=tmp_path / "checkpoint")
    control = create_model().fit(data.samples, data.labels)
    assert np.mean(losses[-6:]) < 0.85 * losses[0]
    assert not np.array_equal(student.kernels(), control.kernels())
    assert student.get_arrays().keys() == control.get_arrays().keys()

    student.save(tmp_path / "run")
    settings, _ = emospike.LIFClassifier(start=tmp_path / "run").resolve("speech")
    assert settings.teacher is None
