"""A new kernel is compared with the step loop on first use."""

import copy
import random

import numpy as np
import pytest
import torch
from bindsnet import models
from bindsnet.network import Network, nodes
from networks import add_monitors, assert_networks_close, build_network, run_both

import emospike
from emospike import EmospikeError
from emospike.kernels.ir.expressions import apply, create_constant
from emospike.kernels.spec import Presentation
from emospike.snn.fusion import compiled
from emospike.snn.fusion.network import FusionWarning
from emospike.snn.fusion.verification import probes, verdicts, verifier
from emospike.snn.fusion.verification.comparison import find_differences
from emospike.snn.state import get_tensors, iterate_parts

pytestmark = pytest.mark.filterwarnings("error::emospike.snn.fusion.network.FusionWarning")
PRESENTATION = Presentation(time=20, min_spikes=0)
RATES = np.full((2, 25), 300.0)


@pytest.fixture(autouse=True)
def verdict_directory(tmp_path, monkeypatch):
    """No verdict of an earlier test counts."""
    monkeypatch.setattr(verifier, "get_verdict_path", lambda *args: tmp_path / verdicts.get_verdict_path(*args).name)
    return tmp_path


def build_learning_network():
    return build_network([("dense", "LIF", "PostPre")], seed=2)


def draw_spikes(batch_size=1, shape=(1, 5, 5)):
    return torch.rand(20, batch_size, *shape) < 0.3


def corrupt_kernels(monkeypatch, corrupt_plan):
    create_kernel = compiled.CpuKernel

    def create_corrupt_kernel(plan, *args, **kwargs):
        corrupt_plan(plan)
        return create_kernel(plan, *args, **kwargs)

    monkeypatch.setattr(compiled, "CpuKernel", create_corrupt_kernel)


def scale_potentiation(plan):
    rule = plan.synapses[0].rule
    if rule:
        rule.on_post = apply("mul", rule.on_post, create_constant(1.05))


def shift_voltages(plan):
    writes = plan.layers[-1].step.writes
    voltages = next(array for array in writes if array.name.endswith("_v"))
    writes[voltages] = apply("add", writes[voltages], create_constant(2.0))


@pytest.mark.parametrize(("corrupt_plan", "name"), [(scale_potentiation, r"layer 0\.w"), (shift_voltages, r"layer 0")])
def test_a_corrupt_run_kernel_falls_back_and_names_the_difference(monkeypatch, verdict_directory, corrupt_plan, name):
    corrupt_kernels(monkeypatch, corrupt_plan)
    expected = add_monitors(build_learning_network())
    actual = emospike.fuse(copy.deepcopy(expected))
    with pytest.warns(FusionWarning, match=rf"failed verification.*{name}.* differs in \d+ of \d+ elements"):
        run_both(actual, expected, draw_spikes())
    assert assert_networks_close(actual, expected) > 0
    assert not list(verdict_directory.iterdir())
    actual.strict = True
    with pytest.raises(EmospikeError, match="failed verification"):
        actual.run({"X": draw_spikes()}, 20)


@pytest.mark.parametrize(("method", "corrupt_plan"), [("learn", scale_potentiation), ("count_spikes", shift_voltages)])
def test_a_corrupt_presentation_kernel_falls_back(monkeypatch, method, corrupt_plan):
    corrupt_kernels(monkeypatch, lambda plan: plan.task == "run" or corrupt_plan(plan))
    actual, expected = (emospike.fuse(build_learning_network()) for _ in range(2))
    expected.backend = "reference"
    with pytest.warns(FusionWarning, match="failed verification"):
        result = getattr(actual, method)(RATES, PRESENTATION)
    np.testing.assert_array_equal(result, getattr(expected, method)(RATES, PRESENTATION))
    assert_networks_close(actual, expected)


def build_stochastic_network():
    network = Network()
    network.add_layer(nodes.SRM0Nodes(n=25), "X")
    return network


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize(
    "build_network",
    [build_stochastic_network, lambda: models.DiehlAndCook2015(25, n_neurons=70, batch_size=3, norm=60.0)],
)
def test_random_choices_are_verified_exactly(build_network, batch_size, verdict_directory, monkeypatch):
    monkeypatch.setattr(verifier, "is_within_sensitivity", lambda *args: False)
    emospike.fuse(build_network()).run({"X": draw_spikes(batch_size, [25]).float()}, 20)
    assert len(list(verdict_directory.iterdir())) == 1


def test_verification_leaves_state_and_random_streams_untouched():
    def run_seeded():
        torch.manual_seed(0)
        random.seed(0)
        network = emospike.fuse(add_monitors(models.DiehlAndCook2015(25, n_neurons=70, norm=60.0)))
        weights = network.X_to_Ae.pipeline[0].value
        network.run({"X": draw_spikes(shape=[25])}, 20)
        recording = network.monitors["Ae"].get("v")
        network.monitors.clear()
        network.learn(RATES, PRESENTATION)
        counts = network.count_spikes(torch.from_numpy(RATES), PRESENTATION)
        assert network.X_to_Ae.pipeline[0].value is weights
        state = [x for _, part in iterate_parts(network) for x in get_tensors(part).values()]
        return [*state, recording, counts, torch.rand(3), torch.tensor(random.random())]

    torch.testing.assert_close(run_seeded(), run_seeded(), rtol=0, atol=0)  # only the first call verifies


def test_a_cached_verdict_skips_the_step_loop(monkeypatch, verdict_directory):
    emospike.fuse(build_learning_network()).run({"X": draw_spikes()}, 20)
    monkeypatch.setattr(probes, "run_step_loop", None)
    emospike.fuse(build_learning_network(), strict=True).run({"X": draw_spikes()}, 20)
    assert len(list(verdict_directory.iterdir())) == 1


class RoundingProbe:
    """A network with one voltage at its threshold in every trial. The kernel flips `flipped_count` spikes."""

    def __init__(self, flipped_count):
        self.flipped_count = flipped_count
        self.initial = {}
        self.has_spiked = {"Y": True}

    def run_kernel(self):
        return {"Y.s": torch.arange(100) < self.flipped_count}

    def run_step_loop(self, input_gain=1):
        return {"Y.s": torch.arange(100) < int(input_gain > 1)}


@pytest.mark.parametrize(("flipped_count", "is_fault"), [(1, False), (10, True)])
def test_only_differences_within_the_step_loops_own_sensitivity_pass(flipped_count, is_fault):
    mismatch, _ = verifier._run_trials(lambda seed, level: RoundingProbe(flipped_count))
    assert bool(mismatch) == is_fault


def test_a_missing_small_weight_update_is_a_difference():
    initial = {"w": torch.full((4,), 0.2)}
    assert find_differences({}, {"w": initial["w"] + 2e-5}, initial)
    assert not find_differences({"w": initial["w"] + 2.01e-5}, {"w": initial["w"] + 2e-5}, initial)
