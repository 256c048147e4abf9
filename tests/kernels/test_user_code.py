"""A user's own neurons, rules and connections give the step loop's results: compiled, or else with a warning."""

import copy
import dataclasses
import functools
import itertools
import math
import pickle
import random
import threading
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from bindsnet.learning import MSTDP, LearningRule, PostPre
from bindsnet.network import Network
from bindsnet.network.monitors import Monitor
from bindsnet.network.nodes import DiehlAndCookNodes, Input, LIFNodes
from bindsnet.network.topology import Connection
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import assert_networks_close

import emospike
from emospike import FusionError, FusionWarning
from emospike.snn.fusion import compiled
from emospike.snn.fusion.tracing.operands import parse_name
from emospike.snn.fusion.tracing.random_functions import is_random_function

INPUT_COUNT, NEURON_COUNT = 6, 4


@pytest.fixture(autouse=True)
def skip_verification(monkeypatch):
    """These tests check the tracer's analysis, whose mistakes verification would hide."""
    monkeypatch.setattr("emospike.snn.fusion.verification.verifier._is_compile_only", lambda *_: True)


def define_method(body, parameters, namespace):
    scope = {"torch": torch, "math": math, "random": random, "np": np, "time": time, "__name__": "user"} | namespace
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    exec(f"def method(self, {parameters}):\n{lines}", scope)
    return scope["method"]


def build_network(forward="", compute="", update="", batch_size=1, neuron_class=LIFNodes, **namespace):
    """Return X → Y and a one-neuron layer D. `forward` changes `x`, `compute` sets `post`, and `update` changes `w`."""
    torch.manual_seed(0)
    namespace |= {"Base": neuron_class, "Connection": Connection, "LearningRule": LearningRule}
    forward = forward if "Base.forward" in forward else f"{forward}\nBase.forward(self, x)"
    compute = f"{compute or 'post = Connection.compute(self, s)'}\nreturn post"
    prologue = "w, pre, post, n = self.connection.w, self.source, self.target, self.source.batch_size"
    update = f"{prologue}\n{update}\nLearningRule.update(self)"
    neurons = type("Neurons", (neuron_class,), {"forward": define_method(forward, "x", namespace)})
    synapses = type("Synapses", (Connection,), {"compute": define_method(compute, "s", namespace)})
    rule = type("Rule", (LearningRule,), {"update": define_method(update, "**kwargs", namespace)})
    network = Network(batch_size=batch_size)
    network.add_layer(Input(1, traces=True), "D")
    network.add_layer(Input(INPUT_COUNT, traces=True), "X")
    network.add_layer(layer := neurons(NEURON_COUNT, traces=True, refrac=1), "Y")
    weights = 9 * torch.rand(INPUT_COUNT, NEURON_COUNT)
    options = {"update_rule": rule, "nu": (0.1, 0.2), "wmin": 0.0, "wmax": 9.0, "reduction": torch.sum}
    network.add_connection(connection := synapses(network.X, layer, w=weights, **options), "X", "Y")
    network.add_monitor(Monitor(layer, ["s", "v"]), "Y")
    layer.a, layer.b = torch.zeros(2, batch_size, NEURON_COUNT).unbind()
    layer.gains, layer.clock, layer._count = torch.linspace(0.5, 2, NEURON_COUNT), torch.tensor(0.0), 0
    connection.resources = torch.ones(batch_size, INPUT_COUNT)
    connection.current = torch.zeros(batch_size, NEURON_COUNT)
    connection.mask = torch.rand(INPUT_COUNT, NEURON_COUNT) < 0.7
    connection.update_rule.tag = torch.zeros(INPUT_COUNT, NEURON_COUNT)
    connection.update_rule.slow = torch.zeros(batch_size, NEURON_COUNT)
    vars(layer)["modulator"] = connection.update_rule.modulator = network.D
    return network


def compare_with_step_loop(create_network, backend="cpu", between=None, **options):
    """Run twice on the step loop and fused, assert equal results, and return the reasons for falling back."""
    networks, step_count = [], 4 if backend == "interpreter" else 12
    for is_fused in (False, True):
        network = create_network()
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002 (user code draws from it)
        device = backend if is_fused and backend.startswith("cuda") else "cpu"
        if is_fused:
            network = emospike.fuse(move_tensors(network, device))
            network.backend = "interpreter" if backend == "interpreter" else "auto"
        with warnings.catch_warnings(record=True, action="always", category=FusionWarning) as caught:
            for run in range(2):
                generator = torch.Generator().manual_seed(run)
                shapes = {name: (step_count, network.batch_size, network.layers[name].n) for name in "XD"}
                inputs = {
                    name: (torch.rand(shape, generator=generator) < 0.6).to(device) for name, shape in shapes.items()
                }
                network.run(inputs, step_count, **options)
                if between and not run:
                    between(network)
        networks.append(network)
    assert assert_networks_close(*reversed(networks)) > 0
    return [str(warning.message) for warning in caught if warning.category is FusionWarning]


def move_tensors(network, device):
    for part in (network.Y, network.X_to_Y, network.X_to_Y.update_rule):
        vars(part).update({name: x.to(device) for name, x in vars(part).items() if torch.is_tensor(x) and name != "nu"})
    network.to(device)
    network.X_to_Y.update_rule.wmin, network.X_to_Y.update_rule.wmax = network.X_to_Y.wmin, network.X_to_Y.wmax
    return network


FORWARDS = [
    "self.a = 0.9 * self.a + self.s\nx = x - self.a",
    "self.a.view(-1).mul_(0.5).add_(x.reshape(-1))\nx = x + 0.1 * self.a",
    "self.b, self.a = self.a, x.clone()\nx = x + 0.3 * self.b",
    "self.clock += self.dt\nx = x * (1.5 + torch.sin(self.clock))",
    "x = x * self.gains.flip(0) if isinstance(self.gains, torch.Tensor) else x",
    "x = x + 0.01 * (self.v - self.thresh) ** (self.gains * 2)[3].sqrt()",
    "x = x * (1 + self.modulator.x)",
    "x = x - 0.3 * self.s.sum(1, keepdim=True) + 0.1 * self.x.mean(1, keepdim=True)",
    "if self.s.any():\n    self.v[self.s] -= 2.0",
    "if not hasattr(self, 'lazy'):\n    self.lazy = torch.ones_like(x)\nself.lazy *= 0.95\nx = x + self.lazy",
    "x = x + (3.7 * self.x).long() + (1 - self.s.byte())",
    "self.input = torch.log1p(self.x) + torch.nn.functional.softplus(self.v + 60)\nx = self.input + (x / 2).round()",
]
COMPUTES = [
    "self.current = 0.5 * self.current + 0.5 * Connection.compute(self, s)\npost = self.current",
    "self.resources += 0.1 * (1 - self.resources)\nused = 0.8 * self.resources * s\n"
    "self.resources -= 0.5 * used\npost = used @ self.w",
    "post = s.float() @ (self.w * self.mask)",
    "post = torch.einsum('bi,ij->bj', s.float(), self.w) * (0 - self.target.v) / 60",
    "post = torch.nn.functional.linear(s.float(), self.w.t())",
    "post = (s.unsqueeze(2) * self.w).sum(1).clamp(max=15)",
]
UPDATES = [
    "w += self.nu[1] * pre.x.t() @ post.s.float() - self.nu[0] * pre.s.float().t() @ post.x",
    "w.addmm_(pre.x.t() - 0.5, post.s.float(), alpha=0.1)\nw *= 0.99",
    "w += 0.1 * (9 - w) * torch.bmm(pre.x.view(n, -1, 1), post.s.float().view(n, 1, -1)).mean(0)",
    "w.data += 0.02 * torch.einsum('bi,bj->ij', pre.x, post.x - 0.3)",
    "self.slow = 0.9 * self.slow + post.s\nw -= 0.05 * pre.s.float().t() @ self.slow",
    "self.tag = 0.9 * self.tag + pre.x.t() @ post.s.float()\nw += kwargs['reward'] * 0.1 * self.tag",
    "w -= 0.1 * pre.s.float().t() @ post.x\nw += torch.exp(-w) * (pre.x.t() @ post.s.float())",
    "w += 0.1 * pre.x.t() @ (post.s * self.modulator.x)",
    "if post.s.sum().item() > 0:\n    w += 0.1 * pre.x.t() @ post.s.float()\nw.fill_diagonal_(2)",
    "w[w < 3] = 0\nw.fill_diagonal_(1)",
]
# These index by one sample's spikes.
SINGLE_UPDATES = [
    "w[:, post.s.view(-1)] += 0.1 * pre.x.view(-1, 1)",
    "self.connection.w.data = torch.where(post.s.view(1, -1), w + 0.1 * (pre.x.view(-1, 1) - 0.3), w)",
    "w.t().add_(torch.outer(post.s[0].float(), pre.x[0]))",
]


def test_generated_code_compiles_and_matches(schedule_backend):
    @settings(max_examples=6)
    @given(
        st.sampled_from(FORWARDS), st.sampled_from(COMPUTES), st.sampled_from(UPDATES), st.integers(1, 2), st.booleans()
    )
    def check(forward, compute, update, batch_size, one_step):
        create_network = functools.partial(build_network, forward, compute, update, batch_size)
        assert compare_with_step_loop(create_network, schedule_backend, reward=0.5, one_step=one_step) == []

    check()


@pytest.mark.parametrize("index", range(len(UPDATES + SINGLE_UPDATES)))
def test_each_form_compiles_and_matches(index):
    forward, compute = FORWARDS[index % len(FORWARDS)], COMPUTES[index % len(COMPUTES)]
    update, batch_size = (UPDATES + SINGLE_UPDATES)[index], 1 + (index < len(UPDATES) and index % 2)
    assert compare_with_step_loop(lambda: build_network(forward, compute, update, batch_size), reward=0.5) == []


@pytest.mark.parametrize("update", [UPDATES[0], UPDATES[4], UPDATES[6], *SINGLE_UPDATES[:2]])
def test_a_rule_whose_terms_all_need_a_spike_is_event_driven(update):
    network = emospike.fuse(build_network(update=update))
    (synapses,) = network._compile_example({}).kernel.plan.synapses
    assert not synapses.rule.everywhere
    assert synapses.rule.on_step is None


def test_a_subclass_keeps_its_choice_of_one_spike():
    forward = "Base.forward(self, 3 * x)\nself.a = self.v * self.s"
    network = emospike.fuse(build_network(forward, neuron_class=DiehlAndCookNodes), strict=True)
    network.run({"X": torch.ones(9, 1, INPUT_COUNT, dtype=torch.bool)}, 9)
    assert network.monitors["Y"].get("s").sum(dim=2).max() == 1
    assert network.Y.a.equal(network.Y.v * network.Y.s)


def test_no_random_function_of_torch_is_taken_for_a_constant():
    names = {schema.name.removeprefix("aten::") for schema in torch._C._jit_get_all_schemas()}
    functions = [
        getattr(owner, name)
        for owner in (torch, torch.Tensor, torch.nn.functional)
        for name in sorted(names.intersection(dir(owner)))
        if name[0] != "_" and is_seeded(getattr(torch.ops.aten, name))
    ]
    assert len(functions) > 30
    assert [function for function in functions if not is_random_function(parse_name(function)[0])] == []


def is_seeded(operation):
    return any(torch.Tag.nondeterministic_seeded in getattr(operation, name).tags for name in operation.overloads())


@pytest.mark.parametrize(
    "draw", ["torch.rand(x.shape)", "torch.normal(x * 0, 2.0)", "torch.empty_like(x).uniform_(0, 2)"]
)
def test_noise_is_drawn_anew_in_every_step(draw):
    network = emospike.fuse(build_network(f"self.a = {draw}"), strict=True)
    network.add_monitor(monitor := Monitor(network.Y, ["a"]), "noise")
    network.run(draw_inputs(9), 9)
    assert len(monitor.get("a").unique()) == 9 * NEURON_COUNT


HIDDEN_STATE = {
    "private counter": "self._count += 1\nx = x * (self._count % 3)",
    "late counter": "self._count += 1\nx = x * (self._count < 20)",
    "class counter": "type(self).calls = getattr(type(self), 'calls', 0) + 1\nx = x * (self.calls % 3)",
    "global counter": "global total\ntotal += 1\nx = x * (total % 3)",
    "counter in a dict": "box['n'] += 1\nx = x * (box['n'] % 3)",
    "counter in an object": "config.n += 1\nx = x * (config.n % 3)",
    "counter in an array": "array[0] += 1\nx = x * float(array[0] % 3)",
    "iterator": "x = x * (next(ticks) % 3)",
    "Python's random": "x = x * 3 if random.random() < 0.1 else x",
    "NumPy's random": "x = x * 3 if np.random.rand() < 0.1 else x",
    "own generator": "x = x * 3 if generator.random() < 0.1 else x",
    "clock": "x = x + 0 * time.time()",
    "count in a rare branch": "if not self.s.any():\n    self._count += 1\nx = x + self._count",
    "swallowed error": "try:\n    x = x * float(self.x.max())\nexcept Exception:\n    pass\nx = x + 5",
    "rare branch": "if (self.v < -64.5).all():\n    x = x + 1",
    "alias of a view": "self.a = self.v[:, :1]\nx = x + 0.01 * self.a",
    "neighbours": "x = x + self.x.flip(1)",
}


@pytest.mark.parametrize("name", HIDDEN_STATE)
def test_what_no_kernel_can_reproduce_falls_back_without_side_effects(name):
    def create_network():
        state = {"total": 0, "box": {"n": 0}, "config": types.SimpleNamespace(n=0), "array": np.zeros(1)}
        return build_network(HIDDEN_STATE[name], ticks=itertools.count(), generator=np.random.default_rng(0), **state)

    (reason,) = compare_with_step_loop(create_network)
    assert "layer Y (Neurons)" in reason


@dataclasses.dataclass(slots=True)
class Settings:
    gain: float = 1.0


def set_global(network, name, value):
    type(network.Y).forward.__globals__[name] = value


def get_global(network, name):
    return type(network.Y).forward.__globals__[name]


# An expression for the gain, and a change that makes it 3.
EDITS = {
    "private attribute": ("(1 + self._count)", lambda network: setattr(network.Y, "_count", 2)),
    "new attribute": ("getattr(self, 'ga' + str('in'), 1)", lambda network: setattr(network.Y, "gain", 3)),
    "class attribute": ("getattr(self, 'gain', 1)", lambda network: setattr(type(network.Y), "gain", 3)),
    "global": ("gain", lambda network: set_global(network, "gain", 3)),
    "list": ("gains[0]", lambda network: get_global(network, "gains").insert(0, 3)),
    "slots": ("settings.gain", lambda network: setattr(get_global(network, "settings"), "gain", 3)),
    "array": ("float(array[0])", lambda network: get_global(network, "array").fill(3)),
    "closure": (
        "get_gain()",
        lambda network: setattr(get_global(network, "get_gain").__closure__[0], "cell_contents", 3),
    ),
    "function": ("get_gain()", lambda network: set_global(network, "get_gain", lambda: 3)),
    "tensor's data": ("(3 if self.clock > 0 else 1)", lambda network: network.Y.clock.data.fill_(1)),
    "tensor's item": ("(1 + self.clock.item())", lambda network: network.Y.clock.numpy().fill(2)),
    "submodule": (
        "-module(-self.gains[0] * 2)",
        lambda network: setattr(get_global(network, "module"), "negative_slope", 3),
    ),
    "hook": (
        "module(self.gains[0] * 2)",
        lambda network: get_global(network, "module").register_forward_hook(lambda *_: 3),
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_between_runs_takes_effect(name):
    def create_network():
        gain = 1
        namespace = {"gain": 1, "gains": [1], "settings": Settings(), "array": np.ones(1), "get_gain": lambda: gain}
        return build_network(f"x = x * {EDITS[name][0]}", module=torch.nn.LeakyReLU(1.0), **namespace)

    assert compare_with_step_loop(create_network, between=EDITS[name][1]) == []


def test_sharing_memory_between_runs_is_noticed():
    def share_weights(network):
        network.Y.gains.data = network.X_to_Y.w.data[0]

    (reason,) = compare_with_step_loop(
        lambda: build_network("x = x + self.gains", update=UPDATES[0]), between=share_weights
    )
    assert "share memory" in reason


def build_stock_network(**options):
    torch.manual_seed(0)
    network = Network()
    network.add_layer(Input(INPUT_COUNT, traces=True), "X")
    network.add_layer(LIFNodes(NEURON_COUNT, traces=True, thresh=-63.0), "Y")
    network.add_connection(Connection(network.X, network.Y, **options), "X", "Y")
    return network


def draw_inputs(step_count=5, batch_size=1):
    return {"X": torch.rand(step_count, batch_size, INPUT_COUNT) < 0.5}


@pytest.mark.parametrize("number_type", [float, np.float32, torch.tensor])
def test_a_later_call_is_not_traced_again(monkeypatch, number_type):
    network = emospike.fuse(build_stock_network(update_rule=MSTDP, nu=0.01, wmin=0.0, wmax=1.0), strict=True)
    network.run(draw_inputs(), 5, reward=number_type(0.1))
    monkeypatch.setattr(compiled, "compile_network", None)
    for reward in (-1.0, 0.0, 2.0):
        network.X_to_Y.update_rule.nu *= 2
        network.Y.thresh += 0.1
        network.reset_state_variables()
        network.run(draw_inputs(1), 1, reward=number_type(reward))
    assert network.X_to_Y.update_rule.p_plus.any()


@pytest.mark.parametrize("keep", [lambda s: s, lambda s: s[0], torch.Tensor.detach, torch.Tensor.numpy])
def test_spikes_that_the_caller_keeps_are_not_overwritten(keep):
    network, kept = emospike.fuse(build_stock_network(), strict=True), []
    for step in range(20):
        inputs = draw_inputs(1)
        network.run(inputs, 1)
        if step % 3 == 0:
            kept.append((keep(network.X.s), inputs["X"]))
    for spikes, expected in kept:
        assert torch.as_tensor(spikes).flatten().equal(expected.flatten())


def test_gpu_guards_do_not_read_bounds_or_rates(gpu):
    """Reading them would make the host wait for the GPU."""
    network = emospike.fuse(build_stock_network(update_rule=PostPre, nu=0.01))
    network.backend = gpu if gpu == "interpreter" else "auto"
    source = network.to("cpu" if gpu == "interpreter" else gpu).kernel_source()
    network.X_to_Y.wmax.data.fill_(0.5)
    assert network.kernel_source() is source


def test_a_network_that_keeps_falling_back_is_rarely_traced_again(monkeypatch):
    network, traced = emospike.fuse(build_network(HIDDEN_STATE["private counter"])), []
    compile_network = compiled.compile_network
    monkeypatch.setattr(compiled, "compile_network", lambda *a, **k: traced.append(1) or compile_network(*a, **k))
    with pytest.warns(FusionWarning):
        for _ in range(100):
            network.run(draw_inputs(1), 1)
    assert network.Y._count == 100
    assert len(traced) < 20


def test_threads_may_run_one_network_with_different_batch_sizes():
    network, barrier = emospike.fuse(build_stock_network(), strict=True), threading.Barrier(2)

    def run_repeatedly(batch_size):
        barrier.wait()
        for _ in range(30):
            network.run(draw_inputs(batch_size=batch_size), 5)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_repeatedly, (1, 64)))
    assert network.Y.v.shape == (network.batch_size, NEURON_COUNT)


def test_transposed_weights_raise_the_stock_error():
    network = emospike.fuse(build_stock_network(w=torch.rand(NEURON_COUNT, INPUT_COUNT)))
    with pytest.raises(RuntimeError, match="cannot be multiplied"), pytest.warns(FusionWarning):
        network.run(draw_inputs(), 5)


def test_a_run_that_bypasses_the_kernel_is_reported():
    class OwnLoop(Network):
        def run(self, inputs, time):
            Network.run(self, inputs, time)

    with pytest.raises(FusionError, match="super"):
        emospike.fuse(OwnLoop(), strict=True)
    with pytest.warns(FusionWarning, match="super"):
        emospike.fuse(OwnLoop()).run({}, 1)


@pytest.mark.parametrize("function", ["tracing.evaluation.apply_elementwise", "lowering.projections._separate_factors"])
def test_a_bug_in_the_compiler_is_not_a_fallback(monkeypatch, function):
    def raise_name_error(*args):
        raise NameError("a bug")

    monkeypatch.setattr(f"emospike.snn.fusion.{function}", raise_name_error)
    network = emospike.fuse(build_network("try:\n    x = x * 2\nexcept Exception:\n    pass"))
    with pytest.raises(NameError, match="a bug"):
        network.run(draw_inputs(), 5)
    assert not network.Y.s.any()
    assert network.Y.v.eq(-65).all()


def test_an_unfused_network_is_plain_bindsnet():
    network = build_stock_network(update_rule=PostPre, nu=0.01)
    network.add_monitor(monitor := Monitor(network.Y, ["v"], time=7), "Y")
    emospike.fuse(network, strict=True).run(draw_inputs(), 5)
    recorded = monitor.get("v")
    assert emospike.unfuse(network) is network
    assert type(network) is Network
    assert type(monitor) is Monitor
    assert b"emospike" not in pickle.dumps(network)
    assert monitor.get("v").equal(recorded)
    assert len(monitor.recording["v"]) == 7


@given(
    st.sampled_from([None, 3]),
    st.lists(st.sampled_from([1, 2, 5, "get", "read", "reset", "loop", "copy"]), max_size=12),
)
def test_monitors_behave_as_stock_ones(length, actions):
    expected = build_stock_network()
    expected.add_monitor(Monitor(expected.Y, ["v"], time=length), "Y")
    actual = emospike.fuse(copy.deepcopy(expected), strict=True)
    for action in [*actions, "get"]:
        inputs, results = draw_inputs(), []
        actual = copy.deepcopy(actual) if action == "copy" else actual
        for network in (actual, expected):
            monitor = network.monitors["Y"]
            if action == "get":
                results.append(monitor.get("v"))
            elif action == "read":
                results.append([torch.as_tensor(record) for record in monitor.recording["v"]])
            elif action == "reset":
                monitor.reset_state_variables()
            elif action == "loop":
                Network.run(network, dict(inputs), 2)
            elif action != "copy":
                network.run(dict(inputs), action)
        if results:
            torch.testing.assert_close(*results)
