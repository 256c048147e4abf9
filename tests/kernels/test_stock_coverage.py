"""Every class in BindsNET's `nodes`, `topology` and `learning` modules compiles, except those listed here."""

import copy
import inspect
import warnings

import pytest
import torch
from bindsnet import learning
from bindsnet.conversion import ann_to_snn
from bindsnet.learning import MCC_learning
from bindsnet.network import Network, nodes, topology
from bindsnet.network import topology_features as features
from networks import add_monitors, assert_networks_close, create_fused_copy, run_both

import emospike

pytestmark = pytest.mark.filterwarnings("error::emospike.FusionWarning")
# For each kind of connection: the shapes of its source and its target, and its arguments.
GEOMETRIES = {
    "Connection": ([6], [4], {}),
    "SparseConnection": ([6], [4], {}),
    "MeanFieldConnection": ([6], [4], {"w": torch.tensor(4.0)}),
    "LocalConnection": ([16], [8], {"kernel_size": 2, "stride": 2, "n_filters": 2}),
    **{
        name: ([1, *[4] * rank], [channels, *[3] * rank], {"kernel_size": 2, "stride": 1} | options)
        for rank in (1, 2, 3)
        for name, channels, options in [
            (f"Conv{rank}dConnection", 2, {}),
            (f"LocalConnection{rank}D", 2, {"n_filters": 2}),
            (f"MaxPool{rank}dConnection".replace("Pool3", "Poo3"), 1, {"decay": 0.25}),
        ]
    },
}


def list_classes(module, base):
    members = inspect.getmembers(module, inspect.isclass)
    return {name: cls for name, cls in members if issubclass(cls, base) and cls is not base and "Abstract" not in name}


def build_pair(source, target, create_connection):
    network = Network()
    network.add_layer(source, "X")
    network.add_layer(target, "Y")
    network.add_connection(create_connection(source, target), "X", "Y")
    return network


def build_stock(connection_name, rule=None, channel_count=1, neuron_class=nodes.LIFNodes, **options):
    torch.manual_seed(0)
    source_shape, target_shape, arguments = GEOMETRIES[connection_name]
    source_shape = [source_shape[0] * channel_count, *source_shape[1:]]
    if "Poo" in connection_name:
        target_shape = [channel_count, *target_shape[1:]]
    if rule:
        options |= {"update_rule": rule, "nu": (0.01, 0.02), "wmin": 0.0, "wmax": 9.0, "reduction": torch.sum}
    source = nodes.Input(shape=source_shape, traces=True, traces_additive=True)
    target = neuron_class(shape=target_shape, traces=True, thresh=-64.0)
    return build_pair(source, target, lambda *ends: getattr(topology, connection_name)(*ends, **arguments | options))


def build_pipeline(*pipeline):
    layers = nodes.Input(n=6, traces=True), nodes.LIFNodes(n=4, traces=True, thresh=-64.0)
    return build_pair(*layers, lambda *ends: topology.MulticompartmentConnection(*ends, "cpu", list(pipeline)))


def is_compiled(network):
    try:
        return bool(emospike.fuse(network).kernel_source())
    except emospike.FusionError:
        return False


def test_all_neurons_compile_but_one():
    def build_layer(cls):
        layers = nodes.Input(n=6), cls(n=4)
        return build_pair(*layers, topology.Connection)

    classes = list_classes(nodes, nodes.Nodes)
    assert len(classes) >= 11
    assert [name for name, cls in classes.items() if not is_compiled(build_layer(cls))] == ["CSRMNodes"]


def test_all_connections_compile():
    assert list_classes(topology, topology.AbstractConnection).keys() == GEOMETRIES.keys()
    assert [name for name in GEOMETRIES if not is_compiled(build_stock(name))] == []
    assert [name for name in GEOMETRIES if name[-1] == "D" and not is_compiled(build_stock(name, None, 2))] == []


@pytest.mark.parametrize("rule_name", list_classes(learning, learning.LearningRule))
def test_all_rules_compile_on_the_connections_that_they_support(rule_name):
    fallbacks = []
    neuron_class = nodes.SRM0Nodes if rule_name == "Rmax" else nodes.LIFNodes
    for name in GEOMETRIES:
        if "Poo" in name or name in ("SparseConnection", "MeanFieldConnection"):
            continue
        try:
            channel_count = 1 if name in ("Connection", "LocalConnection") or "MSTDP" in rule_name else 2
            network = build_stock(name, getattr(learning, rule_name), channel_count, neuron_class)
        except NotImplementedError:
            continue
        if not is_compiled(network):
            fallbacks.append(name)
    assert fallbacks == []


@pytest.mark.parametrize("rule_name", list_classes(MCC_learning, MCC_learning.MCC_LearningRule))
def test_all_multicompartment_rules_compile(rule_name):
    rule = getattr(MCC_learning, rule_name)
    assert is_compiled(build_pipeline(features.Weight("w", torch.rand(6, 4), range=[0, 1], learning_rule=rule)))


def build_masked_pipeline():
    torch.manual_seed(0)
    return build_pipeline(
        features.Weight("w", torch.rand(6, 4), range=[0, 1], norm=3.0, learning_rule=MCC_learning.PostPre),
        features.Mask("mask", torch.rand(6, 4) < 0.7),
        features.Bias("bias", 0.05 * torch.rand(6, 4)),
        features.Intensity("intensity", torch.rand(6, 4)),
    )


def build_converted_network():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(1, 2, 3), torch.nn.ReLU(), torch.nn.MaxPool2d(2), torch.nn.Linear(8, 3)
    with warnings.catch_warnings(action="ignore"):
        network = ann_to_snn(torch.nn.Sequential(*layers).requires_grad_(False), (1, 6, 6))
    network.layers = {"X" if name == "Input" else name: layer for name, layer in network.layers.items()}
    network.X = network.Input
    network.reset_state_variables()
    return network


NETWORKS = {
    "conv1d": lambda: build_stock("Conv1dConnection", learning.MSTDP, channel_count=2, norm=1.0),
    "conv3d": lambda: build_stock("Conv3dConnection", learning.Hebbian, norm=3.0),
    "local1d": lambda: build_stock("LocalConnection1D", learning.WeightDependentPostPre),
    "local2d with channels": lambda: build_stock("LocalConnection2D", channel_count=2, norm=2.0),
    "local2d with rewards": lambda: build_stock("LocalConnection2D", learning.MSTDPET),
    "local2d learning with channels": lambda: build_stock("LocalConnection2D", learning.PostPre, 2, norm=9.0),
    "conv1d learning with channels": lambda: build_stock("Conv1dConnection", learning.Hebbian, 2, norm=2.0),
    "local3d": lambda: build_stock("LocalConnection3D", learning.Hebbian),
    "pool1d": lambda: build_stock("MaxPool1dConnection", channel_count=2),
    "pool3d": lambda: build_stock("MaxPoo3dConnection", channel_count=2),
    "mean field": lambda: build_stock("MeanFieldConnection"),
    "Dale's rule": lambda: build_stock(
        "Connection", learning.PostPre, b=torch.ones(4), Dales_rule=torch.rand(6, 4) < 0.8
    ),
    "pipeline": build_masked_pipeline,
    "converted": build_converted_network,
}


@pytest.mark.parametrize("name", NETWORKS)
def test_stock_parts_match_the_step_loop(backend, name):
    expected = add_monitors(NETWORKS[name]())
    actual = create_fused_copy(expected, backend)
    for _ in range(2):
        run_both(
            actual, expected, torch.rand(4 if backend == "interpreter" else 15, 1, *expected.X.shape) < 0.7, reward=0.5
        )
    assert assert_networks_close(actual, expected) > 0


def test_rmax_learns_as_the_step_loop_does_with_the_same_random_numbers(monkeypatch, tmp_path):
    """First-use verification makes that comparison, and `strict` turns a mismatch into an error."""
    monkeypatch.setattr("emospike.snn.fusion.verification.verifier.get_verdict_path", lambda _: tmp_path / "verdict")
    network = emospike.fuse(build_stock("Connection", learning.Rmax, neuron_class=nodes.SRM0Nodes), strict=True)
    before = copy.deepcopy(network.X_to_Y.w)
    network.run({"X": torch.rand(30, 1, 6) < 0.5}, 30, reward=1.0)
    assert not torch.allclose(network.X_to_Y.w, before)
    assert (tmp_path / "verdict").exists()
