"""`emospike.fuse` against BindsNET's own step loop, on the same input spikes."""

import copy
import io
import itertools
import pickle
import warnings

import numpy as np
import pytest
import torch
from bindsnet import learning, models
from bindsnet.learning.reward import AbstractReward
from bindsnet.network import Network, nodes, topology
from bindsnet.network.monitors import Monitor, NetworkMonitor
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import (
    CONNECTIONS,
    NEURONS,
    RULES,
    add_monitors,
    assert_networks_close,
    build_network,
    create_fused_copy,
    is_supported,
    run_both,
)

import emospike
from emospike import EmospikeError
from emospike.snn.fusion.network import FusionWarning

pytestmark = pytest.mark.filterwarnings("error::emospike.snn.fusion.network.FusionWarning")
DENSE_STDP = [("dense", "LIF", "PostPre")]


def draw_spikes(steps=20, batch_size=1, shape=(1, 5, 5), probability=0.3):
    return torch.rand(steps, batch_size, *shape) < probability


@st.composite
def draw_design(draw):
    batch_size = draw(st.sampled_from([1, 1, 3]))

    def draw_layer(kinds):
        layers = itertools.product(kinds, NEURONS, RULES)
        supported = [
            (kind, neuron, rule) for kind, neuron, rule in layers if is_supported(kind, rule, neuron, batch_size)
        ]
        return draw(st.sampled_from(supported))

    first_kinds = [kind for kind in CONNECTIONS if kind != "pool" and is_supported(kind, "NoOp", batch_size=batch_size)]
    layers = [draw_layer([draw(st.sampled_from(first_kinds))])]
    if draw(st.booleans()):
        layers.append(draw_layer(["pool"] if layers[0][0] == "conv" and draw(st.booleans()) else ["dense", "multi"]))
    return layers, draw(st.integers(0, 1000)), batch_size, draw(st.booleans())


@pytest.mark.parametrize("batch_size", [1, 3])
def test_stdp_matches_where_most_postsynaptic_traces_are_zero(batch_size):
    torch.manual_seed(0)
    source, target = nodes.Input(shape=[1, 5, 5], traces=True), nodes.LIFNodes(n=70, traces=True)
    weights = torch.full((25, 70), 0.01)
    weights[:, [3, 69]] = 1.0
    options = {"update_rule": learning.PostPre, "nu": (0.02, 0.01), "wmin": 0.0, "wmax": 2.0, "reduction": torch.sum}
    reference = Network(batch_size=batch_size)
    reference.add_layer(source, "X")
    reference.add_layer(target, "Y")
    reference.add_connection(topology.Connection(source, target, w=weights, **options), "X", "Y")
    fused = create_fused_copy(add_monitors(reference))
    run_both(fused, reference, draw_spikes(40, batch_size))
    assert_networks_close(fused, reference)
    assert target.x.any(dim=0).nonzero().flatten().tolist() == [3, 69]


def test_random_networks_match_the_step_loop(backend):
    is_interpreted, fired = backend == "interpreter", []

    @settings(max_examples=5 if is_interpreted else 25)
    @given(
        draw_design(), st.booleans(), st.sampled_from([True, True, False]), st.sampled_from([torch.bool, torch.uint8])
    )
    def check(design, one_step, learns, dtype):
        reference = add_monitors(
            build_network(*design, size=3 if is_interpreted else 9, side=3 if is_interpreted else 5)
        ).train(learns)
        fused = create_fused_copy(reference, backend)
        for _ in range(2):  # the second run starts from the first one's state
            input_spikes = draw_spikes(
                3 if is_interpreted else 15, design[2], reference.X.shape, 0.6 if is_interpreted else 0.3
            ).to(dtype)
            run_both(fused, reference, input_spikes, one_step=one_step, reward=0.5, a_minus=-0.7)
        fired.append(assert_networks_close(fused, reference))

    check()
    assert np.mean(np.array(fired) > 0) > 0.7


@pytest.mark.parametrize(
    "layers",
    [
        [("dense", "LIF", "MSTDP"), ("multi", "Izhikevich", "MSTDPET")],
        [("conv", "BoostedLIF", "MSTDPET"), ("multi", "CurrentLIF", "MSTDP")],
        [("conv", "AdaptiveLIF", "WeightDependentPostPre"), ("pool", "IF", "NoOp")],
        [("local2d", "Exponential", "Oja"), ("dense", "McCullochPitts", "ThreeFactor")],
        [("local", "DiehlAndCook", "Hebbian"), ("multi", "LIF", "DiehlAndCook")],
    ],
    ids=lambda layers: "-".join(layers[0]),
)
def test_every_part_learns_as_on_the_step_loop(layers):
    reference = add_monitors(build_network(layers, seed=1))
    fused, before = create_fused_copy(reference), reference.connections["X", "layer 0"].w.clone()
    for reward in (0.5, -1.0):
        run_both(fused, reference, draw_spikes(25), reward=reward)
        assert assert_networks_close(fused, reference) > 5
        for network in (fused, reference):
            network.reset_state_variables()
    assert not torch.allclose(before, reference.connections["X", "layer 0"].w)


STOCK_MODELS = {
    "TwoLayerNetwork": lambda: models.TwoLayerNetwork(64, 9, norm=20.0),
    "DiehlAndCook2015": lambda: models.DiehlAndCook2015(64, n_neurons=70, norm=20.0),
    "DiehlAndCook2015v2": lambda: models.DiehlAndCook2015v2(64, 9, norm=20.0),
    "IncreasingInhibitionNetwork": lambda: models.IncreasingInhibitionNetwork(64, 9, -1.0, -20.0, norm=20.0),
    "LocallyConnectedNetwork": lambda: models.LocallyConnectedNetwork(64, [8, 8], 4, 4, 3, norm=0.6),
}


@pytest.mark.parametrize("name", STOCK_MODELS)
def test_stock_models_match_given_the_same_choices_of_one_spike(name, monkeypatch):
    torch.manual_seed(0)
    reference = add_monitors(STOCK_MODELS[name]())
    fused, layer, input_spikes = (
        create_fused_copy(reference),
        list(reference.layers)[1],
        draw_spikes(60, shape=[64]).byte(),
    )
    fused.add_monitor(winners := Monitor(fused.layers[layer], ["s"]), "winners")
    fused.run({"X": input_spikes}, 60)
    chosen = iter(winners.get("s").flatten(1).nonzero()[:, 1])

    def replay_winner(candidates, count):
        winner = next(chosen)
        assert candidates[0, winner] == 1
        return winner.view(1, 1)

    monkeypatch.setattr(torch, "multinomial", replay_winner)
    reference.run({"X": input_spikes}, 60)
    assert assert_networks_close(fused, reference) > 0


def build_single_layer(layer):
    network = Network()
    network.add_layer(layer, "X")
    network.add_monitor(Monitor(layer, ["s"]), "s")
    return network


DRIVEN_NEURONS = [3, 40, 69]


def record_winners(backend, seed):
    """Return the (steps, neurons) spikes of a `one_spike` layer whose `DRIVEN_NEURONS` are candidates in every step."""
    steps = 6 if backend == "interpreter" else 3000
    network = create_fused_copy(build_single_layer(nodes.DiehlAndCookNodes(n=70, refrac=0)).train(False), backend)
    current = torch.zeros(70)
    current[DRIVEN_NEURONS] = 99
    torch.manual_seed(seed)
    network.run({"X": current.expand(steps, 1, 70).to(network.X.s.device)}, steps)
    return network.monitors["s"].get("s")[:, 0]


def test_one_spike_keeps_one_candidate_in_each_step(backend):
    winners = record_winners(backend, seed=1)
    assert winners.sum(dim=1).eq(1).all()
    assert winners[:, DRIVEN_NEURONS].sum() == len(winners)


def test_one_spike_follows_the_torch_seed(backend):
    winners = record_winners(backend, seed=1)
    assert winners.equal(record_winners(backend, seed=1))
    assert not winners.equal(record_winners(backend, seed=2))


def test_one_spike_winners_are_uniform_and_independent_between_steps(backend):
    if backend == "interpreter":
        pytest.skip("too slow under the interpreter")
    winners = record_winners(backend, seed=1)
    assert winners.sum(dim=0)[DRIVEN_NEURONS].tolist() == pytest.approx([1000] * 3, abs=90)
    assert (winners[1:] & winners[:-1]).sum() == pytest.approx(1000, abs=90)


def test_stochastic_neurons_have_the_spike_statistics_of_the_step_loop():
    torch.manual_seed(0)
    reference = build_single_layer(nodes.SRM0Nodes(n=300))
    fused = create_fused_copy(reference)
    run_both(fused, reference, torch.full((300, 2, 300), 1.0))
    actual, expected = (network.monitors["s"].get("s").float() for network in (fused, reference))
    assert float(actual.mean()) == pytest.approx(float(expected.mean()), rel=0.02)
    assert float(actual.sum(dim=0).var()) == pytest.approx(float(expected.sum(dim=0).var()), rel=0.25)
    assert not actual[:, 0].equal(actual[:, 1])


@pytest.mark.parametrize("per_step", [False, True])
def test_clamps_masks_and_injected_voltages_match_the_step_loop(backend, per_step):
    steps, reference = 3 if backend == "interpreter" else 12, add_monitors(build_network(DENSE_STDP, size=5, side=3))
    size = reference.layers["layer 0"].n
    shape = (steps, size) if per_step else (size,)
    options = {
        "clamp": {"layer 0": torch.rand(shape) < 0.2 if per_step else torch.tensor([0, 2])},
        "unclamp": {"layer 0": torch.rand(shape) < 0.3},
        "injects_v": {"layer 0": torch.rand(shape)},
        "masks": {("X", "layer 0"): torch.rand(9, size) < 0.3},
    }
    run_both(
        fused := create_fused_copy(reference, backend), reference, 2 * torch.rand(steps, 1, 1, 3, 3) - 0.5, **options
    )
    assert assert_networks_close(fused, reference) > 0


class TripledReward(AbstractReward):
    def compute(self, **options):
        return options["reward"] * 3

    def update(self, **options):
        pass


def add_layer(network):
    network.add_layer(layer := nodes.IFNodes(n=3), "more")
    source = network.layers["layer 0"]
    network.add_connection(topology.Connection(source, layer, w=torch.ones(source.n, 3)), "layer 0", "more")
    network.add_monitor(Monitor(layer, ["v"]), "more")


def change_rule(network):
    connection = network.connections["X", "layer 0"]
    connection.update_rule, network.reward_fn = learning.MSTDP(connection, 0.01, zero_lag=True), TripledReward()


def test_later_changes_take_effect_and_only_a_new_structure_compiles():
    reference = add_monitors(build_network(DENSE_STDP))
    fused, key = create_fused_copy(reference), ("X", "layer 0")
    numbers = [
        lambda network: network.connections[key].w.mul_(0.9),
        lambda network: setattr(
            network.connections[key], "w", torch.nn.Parameter(network.connections[key].w / 0.9, False)
        ),
        lambda network: network.layers["layer 0"].thresh.fill_(-55),
        lambda network: setattr(network.layers["layer 0"], "reset", torch.tensor(-61.0)),
        lambda network: network.connections[key].update_rule.nu.mul_(3),
    ]
    structures = [
        lambda network: setattr(network.layers["layer 0"], "lbound", None),
        lambda network: network.train(False),
        add_layer,
        lambda network: network.train(True),
        change_rule,
    ]
    run_both(fused, reference, draw_spikes())
    for change in numbers + structures:
        source = fused.kernel_source()
        for network in (fused, reference):
            change(network)
        run_both(fused, reference, draw_spikes(), reward=0.5)
        assert assert_networks_close(fused, reference) > 0
        assert change in structures or fused.kernel_source() == source


GAIN, KEPT = [1.0], []


def create_neuron_class(forward):
    return type(
        "UserNodes", (nodes.LIFNodes,), {"forward": lambda self, x: nodes.LIFNodes.forward(self, forward(self, x))}
    )


def test_a_neuron_that_reads_a_global_follows_it(monkeypatch):
    reference = add_monitors(build_single_layer(create_neuron_class(lambda self, x: x * GAIN[0])(n=5)))
    fused = create_fused_copy(reference)
    for gain in (2.0, 5.0):
        monkeypatch.setitem(globals(), "GAIN", [gain])
        run_both(fused, reference, torch.rand(30, 1, 5))
        assert assert_networks_close(fused, reference) > 0


def scale_by_step_count(self, x):
    self.steps = getattr(self, "steps", 0) + 1
    return x * (self.steps % 3)


UNSUPPORTED_FORWARDS = {
    "branches on its data": lambda self, x: x * 2 if (self.v > -60).any() else x,
    "sums over neurons": lambda self, x: x - (self.v * x).sum(1) / 900,
    "not element-wise": lambda self, x: x + (self.v.roll(1, 1) - self.v) / 9,
    "changes `X.steps`": scale_by_step_count,
    "changes `global.KEPT": lambda self, x: KEPT.append(x) or x,
    "other than one for each sample and neuron": lambda self, x: x + torch.rand(1) * 1e-9,
}


@pytest.mark.parametrize("reason", UNSUPPORTED_FORWARDS)
def test_other_neurons_run_on_the_step_loop_with_one_warning(reason):
    size = 2
    reference = add_monitors(build_single_layer(create_neuron_class(UNSUPPORTED_FORWARDS[reason])(n=size)))
    with pytest.raises(EmospikeError, match=rf"layer X \(UserNodes\).*{reason}"):
        create_fused_copy(reference)
    fused = emospike.fuse(copy.deepcopy(reference))
    with pytest.warns(FusionWarning, match=r"layer X \(UserNodes\)") as warned:
        for _ in range(3):
            run_both(fused, reference, 4 * torch.rand(30, 1, size))
    assert len(warned) == 1
    assert assert_networks_close(fused, reference) > 0


class DecayingRule(learning.PostPre):
    def _connection_update(self, **options):
        self.connection.w *= 0.99


OVERRIDES = {
    "rule": lambda connection: setattr(connection, "update_rule", DecayingRule(connection, 0.1)),
    "normalize": lambda connection: setattr(connection, "normalize", lambda: connection.w.mul_(0.5)),
    "compute": lambda connection: setattr(connection, "compute", lambda s: s.flatten(1).float() @ connection.w * 2),
    "forward": lambda connection: setattr(
        connection.target, "forward", lambda x: type(connection.target).forward(connection.target, 2 * x)
    ),
}


@pytest.mark.parametrize("name", OVERRIDES)
def test_an_override_added_after_fusing_is_compiled(name):
    reference = add_monitors(build_network(DENSE_STDP))
    fused = create_fused_copy(reference)
    run_both(fused, reference, draw_spikes())
    for network in (fused, reference):
        OVERRIDES[name](network.connections["X", "layer 0"])
    run_both(fused, reference, draw_spikes())
    assert assert_networks_close(fused, reference) > 0


def test_a_network_monitor_added_after_fusing_falls_back():
    network = emospike.fuse(build_network(DENSE_STDP))
    network.run({"X": draw_spikes()}, 20)
    network.add_monitor(monitor := NetworkMonitor(network, connections=[], state_vars=["s"]), "all")
    with pytest.warns(FusionWarning, match="monitor all"):
        network.run({"X": draw_spikes()}, 20)
    assert len(monitor.get()["X"]["s"]) == 20
    network.strict = True
    with pytest.raises(EmospikeError, match="monitor all"):
        network.run({"X": draw_spikes()}, 20)


class InputDoublingNetwork(models.TwoLayerNetwork):
    def run(self, inputs, time, **options):
        super().run({"X": inputs["X"] * 2.0}, time, **options)


def test_fuse_returns_the_same_object_with_its_class():
    network = InputDoublingNetwork(25, 4)
    assert emospike.fuse(network, strict=True) is network
    assert isinstance(network, InputDoublingNetwork)


def copy_through_torch_save(network):
    buffer = io.BytesIO()
    torch.save(network, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


COPY_FUNCTIONS = {
    "original": lambda network: network,
    "deepcopy": copy.deepcopy,
    "pickle": lambda network: pickle.loads(pickle.dumps(network)),
    "torch.save": copy_through_torch_save,
    "clone": lambda network: network.clone(),
}


@pytest.mark.parametrize("name", COPY_FUNCTIONS)
def test_a_fused_network_and_its_copies_compile_and_keep_an_overridden_run(name):
    torch.manual_seed(0)
    reference = InputDoublingNetwork(25, 4)
    fused = COPY_FUNCTIONS[name](create_fused_copy(reference))
    input_spikes = draw_spikes(shape=[25])
    reference.run({"X": input_spikes}, 20)
    fused.run({"X": input_spikes}, 20)
    assert_networks_close(fused, reference)
    assert "def simulate" in fused.kernel_source()


def test_run_and_reset_do_not_modify_the_input():
    network = emospike.fuse(build_network(DENSE_STDP))
    input_spikes = draw_spikes().byte()
    expected = input_spikes.clone()
    for step_spikes in input_spikes.split(1):
        network.run({"X": step_spikes}, 1)
    network.reset_state_variables()
    assert input_spikes.equal(expected)


def test_a_run_does_not_overwrite_the_spike_tensor_of_an_earlier_run():
    network = emospike.fuse(build_network(DENSE_STDP))
    tensors, snapshots = [], []
    for step_spikes in draw_spikes().byte().split(1):
        network.run({"X": step_spikes}, 1)
        tensors.append(network.layers["layer 0"].s)
        snapshots.append(tensors[-1].clone())
    assert torch.stack(snapshots).any()
    assert torch.stack(tensors).equal(torch.stack(snapshots))


def test_layer_names_do_not_enter_the_kernel_source():
    network = Network()
    for name in ("x)\nimport os #", "x-import os", "step", "ZERO", "7"):
        network.add_layer(nodes.IFNodes(n=2), name)
    with warnings.catch_warnings(action="error"):
        emospike.fuse(network).run({name: torch.full((1, 1, 2), float(n)) for n, name in enumerate(network.layers)}, 1)
    assert [float(layer.v[0, 0]) for layer in network.layers.values()] == [-65, -64, -63, -62, -61]
    assert "import os" not in network.kernel_source()
