"""Our Diehl–Cook network's kernels, and `learn` and `count_spikes`, against BindsNET's own step loop."""

import copy

import numpy as np
import pytest
import torch
from bindsnet import learning, models
from bindsnet.network import nodes, topology
from bindsnet.network.monitors import Monitor
from hypothesis import example, given, settings
from hypothesis import strategies as st
from networks import Oja, add_monitors, assert_networks_close, build_network, create_fused_copy, run_both

from emospike.kernels.spec import Dynamics, Geometry, Presentation
from emospike.snn.diehl_cook import DiehlCookNetwork
from emospike.snn.fusion.presentation import _find_kernel, get_output_layers

ACTIVE_DYNAMICS = {"tau": 10, "refractory": 2, "inhibition": 3, "tau_theta": 500, "learning_rate": 0.03}


def create_network(geometry, seed=0, dynamics=None, **options):
    torch.manual_seed(seed)
    dynamics = Dynamics(**ACTIVE_DYNAMICS | {"weight_mean": 4 / geometry.patch_inputs, "w_max": 1.5} | (dynamics or {}))
    return DiehlCookNetwork(geometry, dynamics, **options)


@st.composite
def draw_geometry(draw, small):
    patch = draw(st.tuples(st.integers(2, 4), st.integers(2, 9)))
    stride = draw(st.tuples(st.integers(1, 4), st.integers(1, 4)))
    spare = [draw(st.integers(0, step * (1 if small else 3))) for step in stride]
    shape = draw(st.integers(1, 2)), patch[0] + spare[0], patch[1] + spare[1]
    features = draw(st.sampled_from([1, 3, 17, 64, 65, 130][: 3 if small else None]))
    return Geometry(shape, patch, stride, features, draw(st.sampled_from(["none", "rows", "all"])))


def test_run_matches_the_step_loop(schedule_backend):
    backend = schedule_backend
    is_interpreted, fired = backend == "interpreter", []

    @settings(max_examples=2 if is_interpreted else 8)
    @given(draw_geometry(is_interpreted), st.integers(1, 2), st.sampled_from([1, 0.5]), st.booleans())
    @example(Geometry((1, 3, 6), (3, 4), (1, 2), 17, "none"), 2, 1, True)  # fires, whatever else is drawn
    def check(geometry, batch_size, mu, learns):
        reference = add_monitors(create_network(geometry, dynamics={"mu": mu})).train(learns)
        fused = create_fused_copy(reference, backend)
        for _ in range(2):
            run_both(fused, reference, torch.rand(3 if is_interpreted else 30, batch_size, *geometry.input_shape) < 0.4)
        fired.append(assert_networks_close(fused, reference))

    check()
    assert sum(fired) > 10


def create_two_layer_network():
    network = create_network(Geometry((1, 3, 5), (3, 3), (1, 2), 5))
    network.add_layer(layer := nodes.AdaptiveLIFNodes(n=3, traces=True), "top")
    options = {"update_rule": learning.PostPre, "nu": 0.05, "wmin": 0.0, "wmax": 9.0, "norm": 40.0}
    network.add_connection(topology.Connection(network.Ae, layer, **options), "Ae", "top")
    return network


def create_stock_network():
    torch.manual_seed(0)
    network = models.DiehlAndCook2015(15, n_neurons=5, wmax=9.0, norm=50.0)
    network.Ae.one_spike = False
    return network


PATCHES = Geometry((1, 3, 5), (3, 3), (1, 2), 5)
# The other networks get Poisson input.
REGULAR_CODE_NETWORKS = [
    "own kernels",
    "wide, with weights at their bound",
    "short steps",
    "stock model",
    "convolution and pooling",
]
NETWORKS = {
    "own kernels": lambda: create_network(PATCHES),
    "shared kernels": lambda: create_network(Geometry((1, 3, 5), (3, 3), (1, 2), 5, "all")),
    "wide, with weights at their bound": lambda: create_network(
        Geometry((1, 3, 5), (3, 3), (1, 2), 70), dynamics={"w_max": 0.6}
    ),
    "short steps": lambda: create_network(PATCHES, dynamics={"dt": 0.05}),
    "stock rule": lambda: create_network(PATCHES, update_rule=learning.PostPre),
    "own rule": lambda: create_network(PATCHES, update_rule=Oja),
    "stock neuron": lambda: create_network(
        PATCHES, dynamics={"weight_mean": 3, "w_max": 9}, neurons=nodes.AdaptiveLIFNodes
    ),
    "two layers": create_two_layer_network,
    "stock model": create_stock_network,
    "convolution and pooling": lambda: build_network(
        [("conv", "Exponential", "PostPre"), ("pool", "IF", "NoOp")], size=4
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_many_samples_match_the_step_loop_with_repeats(schedule_backend, name):
    backend = schedule_backend
    if backend == "interpreter" and name in ("short steps", "wide, with weights at their bound"):
        pytest.skip("too slow under the interpreter")
    reference = NETWORKS[name]()
    fused = create_fused_copy(reference, backend)
    code = "regular" if name in REGULAR_CODE_NETWORKS else "poisson"
    reference = create_fused_copy(reference)
    reference.backend, presentation = "reference", Presentation(time=8, code=code, min_spikes=4, retries=2, brighten=2)
    rates = np.random.default_rng(1).random((3, reference.X.n)) * np.array([[900], [90], [0]])
    assert _find_kernel(fused, "learn", presentation, get_output_layers(fused)).kernel
    fired = fused.learn(rates, presentation, seed=7)
    assert fired.tolist() == reference.learn(rates, presentation, seed=7).tolist()
    assert fired[0] >= 4
    assert_networks_close(fused, reference)
    counts, unrepeated = (
        fused.count_spikes(rates, presentation.model_copy(update={"retries": n}), seed=7) for n in (2, 0)
    )
    np.testing.assert_array_equal(counts, reference.count_spikes(rates, presentation, seed=7))
    assert counts[1].sum() > unrepeated[1].sum() or unrepeated[1].sum() >= 4
    assert fused.learning
    assert reference.learning


def test_negative_weights_inhibit_in_the_kernel_too():
    fused, rates = create_network(PATCHES).train(False), np.full((1, 15), 400)
    before = fused.count_spikes(rates)
    fused.X_to_Ae.w[:, :4] *= -1
    reference = copy.deepcopy(fused)
    reference.backend = "reference"
    after = fused.count_spikes(rates)
    assert 0 < after.sum() < before.sum()
    np.testing.assert_array_equal(after, reference.count_spikes(rates))


GRID = Geometry((1, 12, 12), (4, 4), (4, 4), 20)
# The first samples' rates are so low that they are presented again.
GRID_RATES = np.random.default_rng(0).random((40, 1, 12, 12)) * np.linspace(0, 150, 40)[:, None, None, None]
GRID_PRESENTATION = Presentation(time=50, min_spikes=30)


def test_thread_count_does_not_change_results(monkeypatch):
    monkeypatch.setattr("emospike.kernels.cpu.kernel.THREADED_WORK", 0)

    def compute_results(thread_count):
        monkeypatch.setenv("NUMBA_NUM_THREADS", str(thread_count))
        network = create_network(GRID)
        totals = network.learn(GRID_RATES, GRID_PRESENTATION)
        return totals, network.X_to_Ae.w.numpy(), network.count_spikes(GRID_RATES, GRID_PRESENTATION)

    expected = compute_results(1)
    for thread_count in (2, 5):
        np.testing.assert_equal(compute_results(thread_count), expected)


def test_learning_in_chunks_equals_learning_at_once():
    reference, network = create_network(GRID), create_network(GRID)
    expected = reference.learn(GRID_RATES, GRID_PRESENTATION)
    first = network.learn(GRID_RATES[:25], GRID_PRESENTATION)
    second = network.learn(GRID_RATES[25:], GRID_PRESENTATION, shown=25)
    np.testing.assert_array_equal(np.concatenate([first, second]), expected)
    np.testing.assert_allclose(network.X_to_Ae.w, reference.X_to_Ae.w, rtol=0, atol=1e-5)


def test_a_monitor_records_the_spikes_that_are_counted_without_it():
    network = create_network(GRID)
    network.learn(GRID_RATES, GRID_PRESENTATION)
    expected = network.count_spikes(GRID_RATES, GRID_PRESENTATION)[30:]
    network.add_monitor(monitor := Monitor(network.Ae, ["s"]), "Ae")
    np.testing.assert_array_equal(network.count_spikes(GRID_RATES[30:], GRID_PRESENTATION), expected)
    np.testing.assert_array_equal(monitor.get("s").sum(dim=0), expected)


@pytest.mark.parametrize(("inhibition", "rate"), [(17, 15), (17, 40), (0, 25)])
def test_spike_count_is_nearly_independent_of_dt(inhibition, rate):
    rates, fired = 2 * rate * np.random.default_rng(0).random((20, 1, 30, 30)), []
    for dt in (1, 0.1):
        torch.manual_seed(0)
        network = DiehlCookNetwork(
            Geometry((1, 30, 30), (15, 15), (15, 15), 50), Dynamics(dt=dt, inhibition=inhibition)
        )
        fired.append(network.count_spikes(rates, Presentation(min_spikes=0)).sum())
    assert fired[0] == pytest.approx(fired[1], rel=0.1)
    assert fired[1] > 200
