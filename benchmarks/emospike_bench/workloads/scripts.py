"""What a BindsNET script does besides a long `run` of stock parts: encoding, monitors, its own rule, single steps."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from bindsnet import encoding as bindsnet_encoding
from bindsnet import learning
from bindsnet.network import Network, nodes
from bindsnet.network.monitors import Monitor

import emospike
from emospike.snn import encoding
from emospike_bench.inputs import load_digit_images
from emospike_bench.timing import Case, Run, Scope, require_agreement
from emospike_bench.workloads import diehl_cook, fused_networks
from emospike_bench.workloads.fused_networks import PEAK_HZ, STEPS

NEURON_COUNT = 400
ENGINES = ("emospike", "bindsnet")
# The layer and variable of each monitor in the loop.
MONITORED = (("Ae", "s"), ("Ae", "v"), ("Ai", "v"))
# The stock loop is timed on this many samples or one batch, and the fused one on all the images.
STOCK_LOOP_SAMPLES = 4


class UserPostPre(learning.LearningRule):
    """What a user might write: the arithmetic of `PostPre`, with outer products."""

    def update(self, **kwargs: Any) -> None:
        self.connection.w -= self.nu[0] * torch.outer(self.source.s.view(-1).float(), self.target.x.view(-1))
        self.connection.w += self.nu[1] * torch.outer(self.source.x.view(-1), self.target.s.view(-1).float())
        super().update()


def generate_loop_cases(scope: Scope) -> Iterator[Case]:
    """`DiehlAndCook2015`'s whole training loop: encode, `run`, `get` three monitors, reset."""
    images = torch.from_numpy(load_digit_images(64, scope.corpora))[:, None]
    for device, batch_size, engine in product(scope.devices, (1, 32), ENGINES):
        sample_count = len(images) if engine == "emospike" else max(batch_size, STOCK_LOOP_SAMPLES)
        prepare = partial(_prepare_loop, images, sample_count, batch_size, engine, device)
        yield Case(engine, device, sample_count, prepare, f"batch {batch_size}")


def generate_rule_cases(scope: Scope) -> Iterator[Case]:
    """A user's `LearningRule`, fused and on the step loop, beside the fused stock rule that it imitates."""
    rules = {"emospike": UserPostPre, "bindsnet": UserPostPre, "emospike with PostPre": learning.PostPre}
    for device, (engine, rule) in product(scope.devices, rules.items()):
        simulator = engine.split()[0]
        prepare = partial(fused_networks.prepare_network, partial(_build_rule_network, rule), simulator, device)
        yield Case(engine, device, fused_networks.SAMPLE_COUNTS[simulator], prepare, f"{NEURON_COUNT} neurons")


def generate_step_cases(scope: Scope) -> Iterator[Case]:
    """A user's neuron, driven by `run(time=1)`. A sample here is one step."""
    for device, engine in product(scope.devices, ENGINES):
        yield Case(engine, device, STEPS, partial(_prepare_steps, engine, device), f"{NEURON_COUNT} neurons")


def _build_rule_network(rule: type) -> Network:
    layer = nodes.DiehlAndCookNodes(n=NEURON_COUNT, traces=True)
    return fused_networks.build_chain((layer, fused_networks.connect_densely(rule, 78.4)))


def _prepare_loop(images: torch.Tensor, sample_count: int, batch_size: int, engine: str, device: str) -> Run:
    if engine == "emospike":
        checked = images[: max(batch_size, STOCK_LOOP_SAMPLES)]
        actual, expected = (_create_loop(checked, batch_size, name, device)()["spikes_per_sample"] for name in ENGINES)
        require_agreement(
            "The fused loop's spike count", actual, expected, rtol=0.3, atol=3, reference="the stock loop's"
        )
    return _create_loop(images[:sample_count], batch_size, engine, device)


def _create_loop(images: torch.Tensor, batch_size: int, engine: str, device: str) -> Any:
    network = diehl_cook.build_network(NEURON_COUNT, device)
    encode = bindsnet_encoding.poisson
    if engine == "emospike":
        emospike.fuse(network, strict=True)
        encode = encoding.poisson
    monitors = {}
    for layer, variable in MONITORED:
        monitors[layer, variable] = Monitor(network.layers[layer], [variable], STEPS, device=device)
        network.add_monitor(monitors[layer, variable], f"{layer}.{variable}")
    restore_learned_state = diehl_cook.save_learned_state(network)

    def run() -> dict[str, float]:
        spike_count = 0
        for batch in images.split(batch_size):
            network.run({"X": encode(PEAK_HZ * batch, STEPS, device=device)}, STEPS)
            recordings = {key: monitor.get(key[1]) for key, monitor in monitors.items()}
            spike_count += int(recordings["Ae", "s"].count_nonzero())
            network.reset_state_variables()
        restore_learned_state()
        return {"spikes_per_sample": spike_count / len(images)}

    return run


def _prepare_steps(engine: str, device: str) -> Run:
    run = _create_step_loop(engine, device)
    if engine == "emospike":
        expected = _create_step_loop("bindsnet", device)()["mean_adaptation"]
        require_agreement(
            "The fused adaptation", run()["mean_adaptation"], expected, rtol=0.02, reference="the step loop's"
        )
    return run


def _create_step_loop(engine: str, device: str) -> Any:
    torch.manual_seed(0)
    layer = fused_networks.AdaptingNodes(n=NEURON_COUNT, traces=True)
    network = fused_networks.build_chain((layer, fused_networks.connect_densely(learning.NoOp, None))).to(device)
    network.train(False)
    if engine == "emospike":
        emospike.fuse(network, strict=True)
    steps = fused_networks.encode_digits()[:, :1].contiguous().to(device).split(1)

    def run() -> dict[str, float]:
        network.reset_state_variables()
        for spikes in steps:
            network.run({"X": spikes}, time=1)
        return {"mean_adaptation": float(layer.adaptation.mean())}

    return run
