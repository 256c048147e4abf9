"""The paper's Diehl–Cook networks, through `learn` and `count_spikes`: from rates in Hz to new weights or counts."""

import threading
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch

from emospike.data.modalities import FACES, Modality
from emospike.kernels.gpu.shared_launch import share_launches
from emospike.utils.devices import MAX_CONCURRENT_FITS, map_on_cuda_streams
from emospike_bench.inputs import SAMPLE_COUNT, find_corpus
from emospike_bench.peers import stock_bindsnet
from emospike_bench.stdp_setup import StdpSetup, create_digit_setup, create_setup
from emospike_bench.timing import BATCH_SIZES, NEURON_COUNTS, Case, Point, Run, Scope, require_agreement

CONCURRENT_NETWORK_COUNT = 2 * MAX_CONCURRENT_FITS
# The samples in one call on the curves over neurons.
LEARNING_SAMPLES = 32
INFERENCE_SAMPLES = 256


def generate_cases(modality: Modality, learning: bool, scope: Scope) -> Iterator[Case]:
    """Yield the `paper` preset's network on emospike, on the step loop (`reference`) and, for faces, on the peers."""

    def get_setup() -> StdpSetup:
        return create_setup(modality, find_corpus(modality, scope.corpora))

    def create_case(engine: str, device: str, samples: int, variant: str = "", size: str = "", **options: int) -> Case:
        def prepare() -> Run:
            return _prepare_run(engine, get_setup(), device, samples, learning, **options)

        package = engine if engine.startswith("brian2") else None
        return Case(engine, device, samples, prepare, size, variant, needs=package)

    for device in scope.devices:
        if not learning and not scope.quick:
            for samples in (1, 16) if device == "cpu" else (1, 16, 16_384):
                yield create_case("emospike", device, samples, size=f"batch {samples}")
        yield create_case("emospike", device, SAMPLE_COUNT)
        yield create_case("reference", device, 1 if learning or scope.quick else 16)
        if scope.peers and not modality.along_time:
            for batch_size in _list_bindsnet_batch_sizes(device, learning, scope.quick):
                yield create_case("bindsnet", device, batch_size, f"batch {batch_size}")
            samples = 16 if scope.quick else SAMPLE_COUNT
            if device == "cpu":
                for threads in sorted({1, scope.threads}):
                    variant = "1 thread" if threads == 1 else f"{threads} threads"
                    yield create_case("brian2", device, samples, variant, threads=threads)
            else:
                yield create_case("brian2cuda", device, samples)


def _list_bindsnet_batch_sizes(device: str, learning: bool, quick: bool) -> list[int]:
    if learning:
        return [1]
    if quick:
        return [8]
    return [2, 4, 8, 16] if device == "cpu" else [16, 256]


def generate_neuron_cases(learning: bool, scope: Scope) -> Iterator[Case]:
    """The `diehl-cook` preset's network on digits, over its number of neurons."""
    sample_count = LEARNING_SAMPLES if learning else INFERENCE_SAMPLES

    def prepare(neuron_count: int, device: str) -> Run:
        return _prepare_run("emospike", create_digit_setup(neuron_count), device, sample_count, learning)

    for neuron_count, device in product(NEURON_COUNTS[: 2 if scope.quick else None], scope.devices):
        point = Point("neurons", neuron_count)
        prepare_case = partial(prepare, neuron_count, device)
        yield Case("emospike", device, sample_count, prepare_case, str(point), point=point, work=neuron_count)


def generate_batch_cases(scope: Scope) -> Iterator[Case]:
    """The paper's face network counting spikes, over the batch size."""

    def prepare(batch_size: int, device: str) -> Run:
        return _prepare_run(
            "emospike", create_setup(FACES, find_corpus(FACES, scope.corpora)), device, batch_size, False
        )

    for batch_size, device in product(BATCH_SIZES[: 2 if scope.quick else None], scope.devices):
        point = Point("batch", batch_size)
        prepare_case = partial(prepare, batch_size, device)
        yield Case("emospike", device, batch_size, prepare_case, str(point), point=point, work=batch_size)


def generate_concurrent_cases(scope: Scope) -> Iterator[Case]:
    """A sample here is one presentation to all the networks."""

    def prepare(device: str, count: int) -> Run:
        setup = create_setup(FACES, find_corpus(FACES, scope.corpora))
        networks = [setup.copy_network(device, learning=True) for _ in range(count)]
        rates = torch.from_numpy(setup.get_rates(64)).to(device)

        # Only threads that are inside `share_launches` at the same time share a launch.
        barrier = threading.Barrier(1 if device == "cpu" else min(count, MAX_CONCURRENT_FITS), timeout=600)

        def learn_network(seed: int) -> None:
            with share_launches():
                barrier.wait()
                networks[seed].learn(rates, setup.settings, seed)

        def run() -> None:
            list(map_on_cuda_streams(learn_network, range(count), device))

        return run

    for device, count in product(scope.devices, (1, CONCURRENT_NETWORK_COUNT)):
        yield Case("emospike", device, 64, partial(prepare, device, count), f"{count} together")


def _prepare_run(engine: str, setup: StdpSetup, device: str, samples: int, learning: bool, **options: int) -> Run:
    if engine in ("emospike", "reference"):
        run = _prepare_emospike(setup, device, samples, learning, engine)
        tolerance = 0.1 if learning else 0.05  # the same spike trains, but learning amplifies rounding
    elif engine.startswith("brian2"):
        from emospike_bench.peers import brian

        run = brian.build_standalone(setup, device, samples, learning, **options)
        tolerance = 0.3  # its own random numbers
    else:
        run = stock_bindsnet.prepare_local_network(setup, device, samples, learning)
        tolerance = 0.6  # another neuron model
    if (engine, device) == ("emospike", "cpu"):
        return run
    # In inference the samples repeat with a period that divides SAMPLE_COUNT, or nearly so.
    checked_count = samples if learning else min(samples, SAMPLE_COUNT)
    expected = setup.describe_activity(setup.count_total_spikes("cpu", checked_count, learning), checked_count)
    require_agreement(f"{engine}'s firing rate", (run() or {})["firing_hz"], expected["firing_hz"], tolerance)
    return run


def _prepare_emospike(setup: StdpSetup, device: str, samples: int, learning: bool, engine: str) -> Run:
    network: Any = setup.copy_network(device, learning)
    network.backend = "auto" if engine == "emospike" else engine
    rates = torch.from_numpy(setup.get_rates(samples)).to(device)

    def run() -> dict[str, float]:
        if learning:
            network.X_to_Ae.w.copy_(setup.network.X_to_Ae.w)
            network.Ae.theta.copy_(setup.network.Ae.theta)
        present = network.learn if learning else network.count_spikes
        return setup.describe_activity(present(rates, setup.settings).sum(), samples)

    return run
