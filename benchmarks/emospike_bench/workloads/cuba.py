"""The CUBA network of Brette et al. (2007), with sparse weights and a delay for each synapse, beside Brian2.

Four fifths of the neurons are excitatory. Each neuron receives 80 synapses on average, at either size. A sample is
`DURATION` ms of activity, which continues from the previous one.
"""

import math
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from bindsnet.network import Network
from bindsnet.network.nodes import Nodes

import emospike
from emospike.snn.connections import DelayConnection
from emospike_bench.timing import Case, Run, Scope, require_agreement

NEURON_COUNTS = (4000, 40_000)
SYNAPSES_PER_NEURON = 80
# In ms.
DT = 0.1
DURATION = 1000.0
MAX_DELAY = 2.0
MEMBRANE_TAU = 20.0
REFRACTORY_PERIOD = 5.0
# In mV.
REST = -49.0
THRESHOLD = -50.0
RESET = -60.0


class Population(NamedTuple):
    """The synapses of the excitatory or of the inhibitory neurons. `weight` is in mV, `tau` and `delays` in ms."""

    weight: float
    tau: float
    sources: np.ndarray
    targets: np.ndarray
    delays: np.ndarray


class Model(NamedTuple):
    """What both engines simulate."""

    voltages: np.ndarray
    excitatory: Population
    inhibitory: Population


class CubaNodes(Nodes):
    """LIF neurons whose input is a voltage, held over each step. `spike_count` sums their spikes."""

    def set_batch_size(self, batch_size: int) -> None:
        super().set_batch_size(batch_size)
        for name in ("v", "refractory_steps", "spike_count"):
            self.register_buffer(name, torch.zeros_like(self.s, dtype=torch.float32))

    def forward(self, x: torch.Tensor) -> None:
        integrated = self.v + (x + REST - self.v) * -math.expm1(-DT / MEMBRANE_TAU)
        voltages = torch.where(self.refractory_steps > 0, self.v, integrated)
        self.s = voltages > THRESHOLD
        self.v: torch.Tensor = torch.where(self.s, RESET, voltages)
        remaining_steps = (self.refractory_steps - 1).clamp(min=0)
        self.refractory_steps: torch.Tensor = torch.where(self.s, REFRACTORY_PERIOD / DT - 1, remaining_steps)
        self.spike_count += self.s


class CurrentConnection(DelayConnection):
    """Its spikes add to a current that decays with the time constant `tau`, in ms."""

    def __init__(self, source: Nodes, target: Nodes, tau: float, **options: torch.Tensor) -> None:
        super().__init__(source, target, **options)
        self.decay = math.exp(-DT / tau)
        self.register_buffer("current", torch.zeros(1, target.n))

    def compute(self, s: torch.Tensor) -> torch.Tensor:
        self.current: torch.Tensor = self.current * self.decay + super().compute(s)
        return self.current


def generate_cases(scope: Scope) -> Iterator[Case]:
    for neuron_count in NEURON_COUNTS[: 1 if scope.quick else None]:
        size = f"{neuron_count:,} neurons"
        for device in scope.devices:
            yield Case("emospike", device, 1, partial(_prepare_compiled, neuron_count, device), size)
        if scope.peers:
            prepare = partial(_prepare_brian2, neuron_count, scope.threads)
            yield Case("brian2", "cpu", 1, prepare, size, needs="brian2")


@cache
def create_model(neuron_count: int) -> Model:
    """Return the seeded initial voltages and synapses of `neuron_count` neurons."""
    generator = np.random.default_rng(0)

    def create_population(first: int, stop: int, weight: float, tau: float) -> Population:
        synapse_count = (stop - first) * SYNAPSES_PER_NEURON
        sources = np.sort(generator.integers(first, stop, synapse_count))
        targets = generator.integers(neuron_count, size=synapse_count)
        delays = DT * generator.integers(round(MAX_DELAY / DT), size=synapse_count, endpoint=True)
        return Population(weight, tau, sources, targets, delays)

    excitatory_count = neuron_count * 4 // 5
    return Model(
        generator.uniform(RESET, THRESHOLD, neuron_count),
        create_population(0, excitatory_count, 1.62, 5.0),
        create_population(excitatory_count, neuron_count, -9.0, 10.0),
    )


def build_network(model: Model) -> Network:
    """Return `model` as a BindsNET network with one layer, `neurons`."""
    neuron_count = len(model.voltages)
    network = Network(dt=DT, learning=False)
    layer = CubaNodes(n=neuron_count)
    network.add_layer(layer, "neurons")
    layer.v.copy_(torch.from_numpy(model.voltages))
    for name, population in [("excitatory", model.excitatory), ("inhibitory", model.inhibitory)]:
        indices = torch.from_numpy(np.stack([population.sources, population.targets]))
        values = torch.full([indices.shape[1]], population.weight)
        weights = torch.sparse_coo_tensor(indices, values, (neuron_count, neuron_count), check_invariants=True)
        connection = CurrentConnection(
            layer, layer, population.tau, w=weights, delay=torch.from_numpy(population.delays)
        )
        # BindsNET keeps one connection for each pair of names, and reads only the target's.
        network.add_connection(connection, name, "neurons")
    return network


def _prepare_compiled(neuron_count: int, device: str) -> Run:
    network = emospike.fuse(build_network(create_model(neuron_count)).to(device), strict=True)

    def run() -> dict[str, float]:
        network.neurons.spike_count.zero_()
        network.run({}, DURATION + DT / 2)
        return {"firing_hz": float(network.neurons.spike_count.mean()) * 1000 / DURATION}

    return run


def _prepare_brian2(neuron_count: int, threads: int) -> Run:
    from emospike_bench.peers import brian_cuba

    run = brian_cuba.build_standalone(create_model(neuron_count), threads)
    actual, expected = (engine() or {} for engine in (run, _prepare_compiled(neuron_count, "cpu")))
    require_agreement("Brian2's firing rate", actual["firing_hz"], expected["firing_hz"], 0.1)
    return run
