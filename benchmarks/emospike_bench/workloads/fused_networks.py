"""Networks of BindsNET's own parts, learning digits through `run`: as they are, and after `emospike.fuse`."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from bindsnet import learning, models
from bindsnet.encoding import poisson
from bindsnet.network import Network, nodes, topology
from bindsnet.network.monitors import Monitor

import emospike
from emospike_bench.inputs import load_enlarged_digits
from emospike_bench.timing import Case, Run, Scope, require_agreement

STEPS, PEAK_HZ = 250, 128
SAMPLE_COUNTS = {"emospike": 64, "bindsnet": 4}


class AdaptingNodes(nodes.LIFNodes):
    """What a user might write: LIF neurons with an adaptation current."""

    adaptation: torch.Tensor

    def set_batch_size(self, batch_size: int) -> None:
        super().set_batch_size(batch_size)
        self.register_buffer("adaptation", torch.zeros_like(self.v))

    def forward(self, x: torch.Tensor) -> None:
        super().forward(x - self.adaptation)
        self.adaptation = 0.98 * self.adaptation + 0.5 * self.s

    def reset_state_variables(self) -> None:
        super().reset_state_variables()
        self.adaptation.zero_()


def build_chain(*links: tuple[Any, Callable[..., Any]]) -> Network:
    """Return a 28 × 28 input and a chain of layers. Each link is a layer and the factory of its connection."""
    network, source = Network(), "X"
    network.add_layer(nodes.Input(shape=[1, 28, 28], traces=True), source)
    for index, (layer, connect) in enumerate(links):
        network.add_layer(layer, f"L{index}")
        network.add_connection(connect(network.layers[source], layer), source, f"L{index}")
        source = f"L{index}"
    return network


def connect_densely(rule: type, norm: float | None, nu: Any = (1e-4, 1e-2), wmax: float = 1.0) -> Callable[..., Any]:
    """Return the factory of a `Connection` that learns with `rule`."""
    return partial(topology.Connection, update_rule=rule, nu=nu, wmin=0.0, wmax=wmax, norm=norm)


def build_diehl_and_cook(size: int) -> Network:
    return models.DiehlAndCook2015(784, n_neurons=size, inh=120, inpt_shape=(1, 28, 28))


def build_adapting_layers(size: int) -> Network:
    """Return two layers of `size` and `size` // 4 `AdaptingNodes`."""
    first, second = (AdaptingNodes(n=count, traces=True) for count in (size, size // 4))
    connect = connect_densely(learning.PostPre, norm=40.0)
    return build_chain((first, connect), (second, connect))


def build_convolutional(size: int) -> Network:
    """The sizes of BindsNET's convolutional example."""
    options = {"update_rule": learning.PostPre, "nu": (1e-4, 1e-2), "wmin": 0.0, "wmax": 1.0, "norm": 0.4 * 16**2}
    layer = nodes.DiehlAndCookNodes(shape=[size, 4, 4], traces=True)
    return build_chain((layer, partial(topology.Conv2dConnection, kernel_size=16, stride=4, **options)))


def build_reward_modulated(rule: type, size: int) -> Network:
    return build_chain((nodes.LIFNodes(n=size, traces=True), connect_densely(rule, None, 1e-4, 0.1)))


# Each workload's network, its sizes, and what those count.
NETWORKS: dict[str, tuple[Callable[[int], Network], tuple[int, ...], str]] = {
    "fuse-diehl-cook": (build_diehl_and_cook, (100, 400, 1600), "neurons"),
    "fuse-own-neuron": (build_adapting_layers, (400,), "neurons"),
    "fuse-conv": (build_convolutional, (25,), "filters"),
    "fuse-mstdp": (partial(build_reward_modulated, learning.MSTDP), (100,), "neurons"),
    "fuse-mstdpet": (partial(build_reward_modulated, learning.MSTDPET), (100,), "neurons"),
}


def generate_cases(name: str, scope: Scope) -> Iterator[Case]:
    build, sizes, unit = NETWORKS[name]
    for device in scope.devices:
        for size in sizes[: 1 if scope.quick else None]:
            for engine, samples in SAMPLE_COUNTS.items():
                prepare = partial(prepare_network, partial(build, size), engine, device)
                yield Case(engine, device, samples, prepare, f"{size} {unit}")


@cache
def encode_digits() -> torch.Tensor:
    """(steps, 64 samples, 1, 28, 28) spikes. Copy it before use: BindsNET's reset zeroes an input's last step."""
    torch.manual_seed(0)
    digits = torch.from_numpy(load_enlarged_digits(64))
    return torch.stack([poisson(PEAK_HZ * digit[None], STEPS) for digit in digits], dim=1)


def prepare_network(build: Callable[[], Network], engine: str, device: str) -> Run:
    """Return a run of `build()` learning digits. For the `engine` emospike it is compiled, and first checked."""
    trains = [spikes.contiguous().to(device) for spikes in encode_digits().split(1, dim=1)]

    def create_network(fused: bool) -> Any:
        torch.manual_seed(0)
        return emospike.fuse(build().to(device), strict=True) if fused else build().to(device)

    def present_digits(network: Any, count: int, reset: Callable[[], Any]) -> None:
        for index, spikes in enumerate(trains[:count]):
            network.run({"X": spikes}, STEPS, reward=(-1.0) ** index)
            reset()

    def count_spikes(network: Any) -> float:
        layer, counts = list(network.layers.values())[1], []
        network.add_monitor(monitor := Monitor(layer, ["s"]), "spikes")

        def count_and_reset() -> None:
            counts.append(int(monitor.get("s").sum()))
            network.reset_state_variables()

        present_digits(network, 4, count_and_reset)
        return sum(counts)

    if engine == "emospike":  # random choices among simultaneous spikes keep them from being equal
        actual = count_spikes(create_network(fused=True))
        expected = count_spikes(create_network(fused=False))
        require_agreement("The fused network's spike count", actual, expected, rtol=0.2, reference="stock's")
    network = create_network(engine == "emospike")
    return lambda: present_digits(network, SAMPLE_COUNTS[engine], network.reset_state_variables)
