"""`DelayConnection` and sparse weights: their definition on the step loop, and their kernels."""

import numpy as np
import pytest
import torch
from bindsnet import learning
from bindsnet.network import Network, nodes, topology
from bindsnet.network.monitors import Monitor
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import assert_networks_close, create_fused_copy, run_both

import emospike
from emospike import EmospikeError
from emospike.snn.connections import DelayConnection
from emospike.snn.fusion.network import FusionWarning

pytestmark = pytest.mark.filterwarnings("error::emospike.snn.fusion.network.FusionWarning")
WEIGHTS = torch.tensor([[1.0, 0.0, 2.0], [0.0, 4.0, 0.0]])
DELAYS = torch.tensor([[0.0, 9.0, 1.5], [9.0, 1.0, 9.0]])


def create_pair(dt=0.5, connection_class=DelayConnection, **options):
    """Return a network whose layer Y holds its input in `v`."""
    network = Network(dt=dt)
    network.add_layer(nodes.Input(n=2, traces=True), "X")
    network.add_layer(nodes.McCullochPitts(n=3, traces=True), "Y")
    network.add_connection(connection_class(network.X, network.Y, **options), "X", "Y")
    network.add_monitor(Monitor(network.Y, ["v"]), "Y")
    return network


def find_arrivals(network, step_count=6):
    """Fire both inputs in step 0, and return each (step, target, current) that follows."""
    spikes = torch.zeros(step_count, 1, 2, dtype=torch.bool)
    spikes[0] = True
    network.run({"X": spikes.to(network.X.s.device)}, step_count * network.dt)
    currents = network.monitors["Y"].get("v")[:, 0]
    return [(step, target, float(currents[step, target])) for step, target in currents.nonzero().tolist()]


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    ("weights", "delay"),
    [
        (WEIGHTS, DELAYS),
        (WEIGHTS.to_sparse(), DELAYS),
        (WEIGHTS.to_sparse(), (DELAYS * (WEIGHTS != 0)).to_sparse()),
        (WEIGHTS.to_sparse(), np.array([0, 1.5, 1])),
        (torch.sparse_coo_tensor([[1, 0, 0], [1, 2, 0]], [4.0, 2.0, 1.0], (2, 3), check_invariants=True), [1, 1.5, 0]),
    ],
)
def test_each_spike_arrives_after_its_delay_in_ms(weights, delay, is_compiled):
    network = create_pair(w=weights, delay=delay)
    assert find_arrivals(emospike.fuse(network) if is_compiled else network) == [(1, 0, 1.0), (3, 1, 4.0), (4, 2, 2.0)]


def test_edited_delays_and_weights_take_effect_and_a_reset_drops_spikes_in_transit():
    network = create_fused_copy(create_pair(w=WEIGHTS.to_sparse(), delay=5.0))
    assert find_arrivals(network) == []
    network.reset_state_variables()
    network.X_to_Y.delay.data.fill_(1.0)
    network.X_to_Y.w.values().mul_(2)
    assert find_arrivals(network, 14) == [(3, 0, 2.0), (3, 1, 8.0), (3, 2, 4.0)]
    network.X_to_Y.w = torch.nn.Parameter(WEIGHTS.flip(1).to_sparse(), requires_grad=False)
    assert find_arrivals(network) == [(3, 0, 2.0), (3, 1, 4.0), (3, 2, 1.0)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delay": -1.0}, "at least 0 ms, but holds -1"),
        ({"delay": float("nan")}, "must be finite"),
        ({"delay": torch.ones(3, 2)}, r"shape \(3, 2\), expected a number or \(2, 3\)"),
        ({"w": torch.ones(3, 2)}, r"w has shape \(3, 2\), expected \(2, 3\)"),
        ({"delay": 1e12}, "exceeds the limit"),
    ],
)
def test_bad_delays_and_weights_are_errors(options, message):
    with pytest.raises(EmospikeError, match=message):
        find_arrivals(create_pair(**options))


def test_delayed_weights_that_learn_run_on_the_step_loop():
    network = emospike.fuse(create_pair(w=WEIGHTS.clone(), delay=1.0, update_rule=learning.Hebbian, nu=0.5))
    with pytest.warns(FusionWarning, match="delayed, and learn"):
        find_arrivals(network)
    assert network.X_to_Y.w.sum() > WEIGHTS.sum()


def create_subclass_pair(compute):
    network = create_pair(
        connection_class=type("Subclass", (DelayConnection,), {"compute": compute}), w=WEIGHTS, delay=1.0
    )
    network.X_to_Y.register_buffer("current", torch.zeros(1, 3))
    return network


def test_arithmetic_after_delayed_weights_compiles(schedule_backend):
    def compute(self, s):
        self.current = 0.5 * self.current + DelayConnection.compute(self, s)
        return self.current

    arrivals = find_arrivals(create_fused_copy(create_subclass_pair(compute), schedule_backend), 5)
    assert [current for _, target, current in arrivals if target == 1] == [4.0, 2.0]


@pytest.mark.parametrize(
    "compute",
    [
        lambda self, s: DelayConnection.compute(self, 2 * s.float()),
        lambda self, s: DelayConnection.compute(self, s) + DelayConnection.compute(self, s),
        lambda self, s: DelayConnection.compute(self, s) + self.spikes_in_transit.sum(),
        lambda self, s: DelayConnection.compute(self, s).flip(1),
    ],
)
def test_other_uses_of_delayed_weights_run_on_the_step_loop(compute):
    with pytest.warns(FusionWarning, match=r"connection X → Y \(Subclass\)"):
        assert find_arrivals(emospike.fuse(create_subclass_pair(compute))) == find_arrivals(
            create_subclass_pair(compute)
        )


class CurrentConnection(DelayConnection):
    def compute(self, s):
        self.current = 0.5 * self.current + super().compute(s)
        return self.current


def test_a_recurrent_sparse_network_compiles_whose_dense_weights_would_not_fit_in_memory():
    neuron_count = 300_000
    network = Network()
    network.add_layer(nodes.McCullochPitts(n=neuron_count, thresh=0.9), "X")
    sources = torch.arange(neuron_count)
    ring = torch.sparse_coo_tensor(
        torch.stack([sources, sources.roll(-1)]), torch.ones(neuron_count), check_invariants=True
    )
    network.add_connection(CurrentConnection(network.X, network.X, w=ring, delay=1.0), "X", "X")
    network.X_to_X.register_buffer("current", torch.zeros(1, neuron_count))
    network.X.s[0, -1] = True
    emospike.fuse(network, strict=True).run({}, 6)
    assert network.X.s.nonzero()[:, 1].tolist() == [2]


def create_recurrent_network(seed, kinds):
    torch.manual_seed(seed)
    network = Network()
    network.add_layer(nodes.Input(n=9), "X")
    network.add_layer(nodes.LIFNodes(n=40, refrac=0), "Y")
    network.add_layer(nodes.IFNodes(n=5, refrac=0), "Z")
    for (source, target), kind in zip([("X", "Y"), ("Y", "Y"), ("Y", "Z")], kinds, strict=True):
        layers = network.layers[source], network.layers[target]
        weights = (torch.rand(layers[0].n, layers[1].n) - 0.2) * 150 / layers[0].n
        weights *= torch.rand(weights.shape) < 0.6
        if kind == "stock sparse":
            connection = topology.SparseConnection(*layers, w=weights, b=torch.rand(layers[1].n))
        elif kind == "one delay":
            connection = DelayConnection(*layers, w=weights, delay=1)
        else:
            connection = DelayConnection(*layers, w=weights.to_sparse(), delay=torch.randint(4, weights.shape))
        network.add_connection(connection, source, target)
    for name in "YZ":
        network.add_monitor(Monitor(network.layers[name], ["s", "v"]), name)
    return network


def test_random_sparse_networks_match_the_step_loop(schedule_backend):
    spike_counts = []
    kinds = st.lists(st.sampled_from(["own delays", "one delay", "stock sparse"]), min_size=3, max_size=3)

    @settings(max_examples=4)
    @given(st.integers(0, 100), kinds, st.integers(1, 2), st.booleans(), st.sampled_from([torch.bool, torch.float32]))
    def check(seed, kinds, batch_size, one_step, dtype):
        expected = create_recurrent_network(seed, kinds)
        actual = emospike.fuse(create_recurrent_network(seed, kinds), strict=True)  # torch can't copy a stock one
        if schedule_backend == "interpreter":
            actual.backend = schedule_backend
        else:
            actual.to(schedule_backend)
        for step_count in (2, 6):  # spikes are in transit between the runs
            spikes = (torch.rand(step_count, batch_size, 9) * 2).floor() * 1.5
            run_both(actual, expected, spikes.to(dtype), one_step=one_step)
        spike_counts.append(assert_networks_close(actual, expected))

    check()
    assert min(spike_counts) > 10
