"""Random networks of BindsNET's parts and ours, and their comparison with the step loop."""

import copy

import numpy as np
import torch
from bindsnet import learning
from bindsnet.learning import MCC_learning
from bindsnet.network import Network, nodes, topology
from bindsnet.network.monitors import Monitor
from bindsnet.network.topology_features import Weight

import emospike
from emospike.snn.rules import SpikeRule
from emospike.snn.state import get_tensors, iterate_parts


class Exponential(nodes.LIFNodes):
    """A user's neuron, with a variable of its own."""

    def set_batch_size(self, batch_size):
        super().set_batch_size(batch_size)
        self.adaptation = torch.zeros_like(self.v)

    def forward(self, x):
        upswing = torch.exp((self.v - self.thresh) / 4).clamp(max=3)
        super().forward(x + upswing - torch.tanh(self.adaptation))
        self.adaptation = torch.where(self.s, self.adaptation + 0.5, self.adaptation * 0.9)

    def reset_state_variables(self):
        super().reset_state_variables()
        self.adaptation.zero_()


class Oja(SpikeRule):
    def on_pre(self, w, post_trace):
        return -self.nu[0] * post_trace**2 * w

    def on_post(self, w, pre_trace):
        return self.nu[1] * (pre_trace - 0.1 * w)


class ThreeFactor(Oja):
    tc_eligibility = 5.0


NEURONS = {
    "McCullochPitts": lambda **shape: nodes.McCullochPitts(thresh=6.0, **shape),
    "IF": lambda **shape: nodes.IFNodes(lbound=-70.0, refrac=2, **shape),
    "LIF": lambda **shape: nodes.LIFNodes(lbound=-70.0, sum_input=True, **shape),
    "BoostedLIF": nodes.BoostedLIFNodes,
    "CurrentLIF": nodes.CurrentLIFNodes,
    "AdaptiveLIF": lambda **shape: nodes.AdaptiveLIFNodes(traces_additive=True, tc_theta_decay=50.0, **shape),
    "DiehlAndCook": lambda **shape: nodes.DiehlAndCookNodes(one_spike=False, **shape),
    "Izhikevich": lambda shape, **options: nodes.IzhikevichNodes(n=shape[0], excitatory=0.7, **options),
    "Exponential": Exponential,
}
RULES = {
    **{name: getattr(learning, name) for name in learning.__all__ if name not in ("LearningRule", "Rmax")},
    "Oja": Oja,
    "ThreeFactor": ThreeFactor,
}
CONNECTIONS = ("dense", "multi", "local", "local2d", "conv", "pool")


def is_supported(kind, rule, neuron="LIF", batch_size=1):
    """Return whether BindsNET itself can run a connection of `kind` with `rule` into `neuron`s."""
    is_unsupported = {
        "multi": not hasattr(MCC_learning, rule) or (rule == "MSTDPET" and batch_size > 1),
        "local": batch_size > 1,
        "local2d": rule in ("DiehlAndCook", "MSTDP", "MSTDPET"),
        "conv": rule == "DiehlAndCook",
        "pool": rule != "NoOp",
    }
    return not is_unsupported.get(kind) and (neuron != "Izhikevich" or kind in ("dense", "multi", "local"))


def _draw_target_shape(kind, source, filter_count, size, rng):
    side = source.shape[-1]
    if kind in ("conv", "local2d"):
        return [filter_count, side - 1, side - 1]
    if kind == "local":
        return [filter_count * (side - 1) ** 2]
    if kind == "pool":
        return [source.shape[0], side // 2, side // 2]
    return [int(rng.integers(2, size**2))]


def _add_layer(network, source_name, name, kind, neuron, rule, rng, size):
    """Add a layer of `neuron`s, and its connection of `kind`. Unless that is dense, the source must be square."""
    source = network.layers[source_name]
    filter_count = int(rng.integers(2, size))
    target = NEURONS[neuron](shape=_draw_target_shape(kind, source, filter_count, size, rng), traces=True)
    network.add_layer(target, name)
    fan_in = {"conv": 16 * source.shape[0], "local2d": 4, "local": 4}.get(kind, source.n)
    wmax = 50 / fan_in
    mu = float(rng.choice([1, 0.5, 1.3]))
    rule_options = {"nu": (0.002 * wmax, 0.004 * wmax), "reduction": torch.sum, "x_tar": 0.3, "mu": mu}
    options = {"update_rule": RULES[rule], "wmin": 0.0, "wmax": wmax} | rule_options
    if rng.random() < 0.25:
        options["weight_decay"] = 0.003
    norm = None
    if rng.random() < 0.5:
        norm = {"dense": 25.0, "multi": 25.0, "local": 6.0, "local2d": 25.0}.get(kind, 8 * wmax)
    if kind == "multi":
        values = wmax * torch.rand(source.n, target.n)
        rule_class = getattr(MCC_learning, rule)
        weight = Weight("w", values, range=[0, wmax], norm=norm, learning_rule=rule_class, **rule_options)
        connection = topology.MulticompartmentConnection(source, target, "cpu", [weight])
    elif kind == "dense":
        bias = torch.rand(target.n) if rng.random() < 0.5 else None
        connection = topology.Connection(source, target, norm=norm, b=bias, **options)
    elif kind == "local":
        connection = topology.LocalConnection(source, target, 2, 1, filter_count, norm=norm, **options)
    elif kind == "local2d":
        connection = topology.LocalConnection2D(source, target, 2, 1, filter_count, norm=norm, **options)
    elif kind == "conv":
        bias = torch.rand(filter_count)
        connection = topology.Conv2dConnection(source, target, 4, padding=1, norm=norm, b=bias, **options)
    else:
        connection = topology.MaxPool2dConnection(source, target, 2, 2, decay=0.25)
        if hasattr(target, "thresh"):
            resting_voltage = getattr(target, "rest", getattr(target, "reset", 0))
            target.thresh.fill_(float(resting_voltage) + 0.9)
    network.add_connection(connection, source_name, name)


def build_network(layers, seed=0, batch_size=1, recurrent=False, size=9, side=5):
    """Return a chain of `layers`, each a (connection, neuron, rule) of names, after a `side` × `side` input `X`.

    A layer has fewer than `size` filters, or `size`² neurons. With `recurrent`, the last one inhibits itself.
    """
    torch.manual_seed(seed)
    np.random.seed(seed)  # noqa: NPY002 (LocalConnection draws from it)
    rng = np.random.default_rng(seed)
    network = Network(batch_size=batch_size)
    network.add_layer(nodes.Input(shape=[1, side, side], traces=True, traces_additive=bool(seed % 2)), "X")
    last_name = "X"
    for index, parts in enumerate(layers):
        name = f"layer {index}"
        _add_layer(network, last_name, name, *parts, rng, size)
        last_name = name
    if recurrent:
        last = network.layers[last_name]
        weights = -torch.rand(last.n, last.n) * 9 / last.n
        network.add_connection(topology.Connection(last, last, w=weights), last_name, last_name)
    return network


def add_monitors(network):
    """Monitor all the steps of the neurons, and the last 7 steps of inputs, connections and rules."""
    for name, part in list(iterate_parts(network)):
        is_neuron_layer = isinstance(part, nodes.Nodes) and not isinstance(part, nodes.Input)
        variables = [key for key in ("s", "v", "x", "theta", "w", "value") if key in get_tensors(part)]
        network.add_monitor(Monitor(part, variables, time=None if is_neuron_layer else 7), name)
    return network


def create_fused_copy(network, backend="cpu"):
    network_copy = copy.deepcopy(network)
    if backend == "interpreter":
        network_copy.backend = backend
    return emospike.fuse(network_copy.to(backend) if backend.startswith("cuda") else network_copy, strict=True)


def _move_to_device(value, device):
    if isinstance(value, dict):
        return {key: _move_to_device(item, device) for key, item in value.items()}
    return value.to(device) if torch.is_tensor(value) else value


def run_both(fused, reference, spikes, **options):
    """Run `fused` through its kernel, and `reference` on the step loop, on the same (steps, batch, ...) `spikes`."""
    device = fused.X.s.device
    fused.run({"X": spikes.to(device, copy=True)}, len(spikes), **_move_to_device(options, device))
    Network.run(reference, {"X": spikes.clone()}, len(spikes), **options)


def assert_networks_close(fused, reference):
    """Assert equal spikes, and state and recordings within float32 rounding. Returns the monitors' spike count."""

    def assert_close(actual, expected, part_name, variable, kind):
        if variable in ("u", "v") and isinstance(reference.layers.get(part_name), nodes.IzhikevichNodes):
            rtol, atol = 0.02, 0.2  # the upswing multiplies rounding errors
        else:
            rtol, atol = 2e-4, 2e-3 if variable == "v" else 1e-4
        label = f"{kind} {variable} of {part_name}"
        torch.testing.assert_close(actual.cpu(), expected, rtol=rtol, atol=atol, msg=lambda text: f"{label}: {text}")

    for (name, fused_part), (_, reference_part) in zip(iterate_parts(fused), iterate_parts(reference), strict=True):
        for variable, expected in get_tensors(reference_part).items():
            if variable != "s_unfold" and "decay" not in variable and "default" not in variable:
                assert_close(getattr(fused_part, variable), expected, name, variable, "final")
    spike_count = 0
    for name, monitor in reference.monitors.items():
        for variable in monitor.state_vars:
            expected = monitor.get(variable)
            assert_close(fused.monitors[name].get(variable), expected, name, variable, "recorded")
            if variable == "s" and name != "X":
                spike_count += int(expected.sum())
    return spike_count
