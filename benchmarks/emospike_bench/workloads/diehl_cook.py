"""BindsNET's own `DiehlAndCook2015` learning digits through `run`, stock and fused, over its size and batch size."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from bindsnet.network.monitors import Monitor

import emospike
from emospike_bench.timing import BATCH_SIZES, Case, Point, Run, Scope, require_agreement
from emospike_bench.workloads.fused_networks import STEPS, build_diehl_and_cook, encode_digits

NEURON_COUNTS = (400, 1600, 6400)
BATCH_CURVE_NEURONS = 400
# The fused network is timed on at least this many samples, and the stock one on a single batch.
MIN_FUSED_SAMPLES = 16

# The stock network's spikes a sample, by neuron count and batch size, where it has been timed.
_stock_spike_counts: dict[tuple[int, int], float] = {}


def generate_neuron_cases(batch_size: int, scope: Scope) -> Iterator[Case]:
    for neuron_count in NEURON_COUNTS[: 1 if scope.quick else None]:
        yield from _generate_cases(neuron_count, batch_size, Point("neurons", neuron_count), True, scope)


def generate_batch_cases(scope: Scope) -> Iterator[Case]:
    for batch_size in BATCH_SIZES[: 2 if scope.quick else None]:
        yield from _generate_cases(BATCH_CURVE_NEURONS, batch_size, Point("batch", batch_size), scope.peers, scope)


def _generate_cases(neuron_count: int, batch_size: int, point: Point, with_stock: bool, scope: Scope) -> Iterator[Case]:
    """With a GPU, stock BindsNET runs only there."""
    stock_device = scope.devices[-1]
    # Two dense (neurons, neurons) matrices with their temporary copies, and the input spikes.
    memory_bytes = 20 * neuron_count**2 + 2 * STEPS * 784 * batch_size
    create_case = partial(Case, size=str(point), point=point, memory_bytes=memory_bytes)
    if with_stock:
        prepare = partial(_prepare_stock, neuron_count, batch_size, stock_device)
        # On a CPU its time grows with the lateral synapses. On a GPU it is mostly that of the launches.
        work = batch_size * neuron_count ** (2 if stock_device == "cpu" else 1)
        yield create_case("bindsnet", stock_device, batch_size, prepare, work=work)
    run_count = max(1, MIN_FUSED_SAMPLES // batch_size)
    sample_count = run_count * batch_size
    for device in scope.devices:
        prepare = partial(_prepare_fused, neuron_count, batch_size, device, run_count)
        yield create_case("emospike", device, sample_count, prepare, work=sample_count * neuron_count)


def _prepare_stock(neuron_count: int, batch_size: int, device: str) -> Run:
    network = build_network(neuron_count, device)
    _stock_spike_counts[neuron_count, batch_size] = _count_spikes(network, batch_size, device)
    return _create_run(network, batch_size, device, 1)


def _prepare_fused(neuron_count: int, batch_size: int, device: str, run_count: int) -> Run:
    network = emospike.fuse(build_network(neuron_count, device), strict=True)
    expected = _stock_spike_counts.get((neuron_count, batch_size))
    if expected is not None:
        # The random choice among simultaneous spikes keeps the counts from being equal.
        actual = _count_spikes(network, batch_size, device)
        require_agreement(
            "The fused network's spike count", actual, expected, rtol=0.3, atol=3, reference="the stock network's"
        )
    return _create_run(network, batch_size, device, run_count)


def build_network(neuron_count: int, device: str) -> Any:
    """`to` moves the weights in place, so the learning rule's reference to them stays valid."""
    torch.manual_seed(0)
    return build_diehl_and_cook(neuron_count).to(device)


def save_learned_state(network: Any) -> Callable[[], None]:
    """Return a function that restores the weights and thresholds, so that repeated calls do the same work."""
    tensors = [network.connections["X", "Ae"].pipeline[0].value, network.layers["Ae"].theta]
    saved_values = [tensor.clone() for tensor in tensors]

    def restore_learned_state() -> None:
        for tensor, saved_value in zip(tensors, saved_values, strict=True):
            tensor.copy_(saved_value)

    return restore_learned_state


def _count_spikes(network: Any, batch_size: int, device: str) -> float:
    """The mean number of excitatory spikes that a sample of the first batch draws."""
    monitor = Monitor(network.layers["Ae"], ["s"], STEPS, device=device)
    network.add_monitor(monitor, "count")
    _create_run(network, batch_size, device, 1)()
    del network.monitors["count"]
    return int(monitor.get("s").sum()) / batch_size


def _create_run(network: Any, batch_size: int, device: str, run_count: int) -> Run:
    spikes = encode_digits().to(device)
    indices = torch.arange(run_count * batch_size, device=device) % spikes.shape[1]
    batches = [spikes[:, batch_indices] for batch_indices in indices.split(batch_size)]
    restore_learned_state = save_learned_state(network)

    def run() -> None:
        for batch in batches:
            network.reset_state_variables()
            network.run({"X": batch}, STEPS)
        restore_learned_state()

    return run
