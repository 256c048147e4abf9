"""Present many samples' input rates to a network, to learn from them or to count spikes.

The loops over `run` in this module define the result. Where possible, a single kernel computes it instead.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from bindsnet.network import Network
from bindsnet.network.monitors import Monitor
from bindsnet.network.nodes import AbstractInput
from numpy.typing import ArrayLike

from emospike.encoders.spikes import Poisson, Regular
from emospike.errors import EmospikeError
from emospike.kernels.spec import Presentation
from emospike.snn.conductance import RelayNodes
from emospike.snn.fusion.calls import Call, Task
from emospike.snn.fusion.compiled import Compiled, get_network_device
from emospike.snn.fusion.step_loop import warm_up
from emospike.snn.fusion.tracing.reachability import is_library_function
from emospike.snn.fusion.verification.verifier import verify_kernel
from emospike.snn.state import get_persistent_tensors, reset_network
from emospike.utils.randomness import create_presentation_keys
from emospike.utils.threads import split_range

if TYPE_CHECKING:
    from emospike.snn.fusion.network import FusedNetwork

# The most neuron-steps in one `run`, which holds them all in memory.
MAX_RUN_NEURON_STEPS = 2**26
# The most neuron-steps in one kernel launch, which Ctrl-C cannot interrupt.
MAX_LAUNCH_NEURON_STEPS = 2**30
# The spike codes that a kernel can generate itself.
_KERNEL_SPIKE_CODES = (Poisson.trains, Regular.trains)


def get_input_layers(network: Network) -> list[str]:
    """Return the names of the input layers of `network`."""
    return [name for name, layer in network.layers.items() if isinstance(layer, AbstractInput)]


def get_output_layers(network: Network, requested: Sequence[str] = ()) -> tuple[str, ...]:
    """Return the names of the layers whose spikes are counted.

    They are the `requested` names without duplicates or, if there are none, all but the input and inhibitory layers.
    """
    names = (requested,) if isinstance(requested, str) else tuple(dict.fromkeys(requested))
    for name in names:
        if name not in network.layers:
            raise EmospikeError(f"the network has no layer '{name}'; it has {', '.join(network.layers)}")
    if not names:
        names = tuple(
            name
            for name, layer in network.layers.items()
            if name != "Ai" and not isinstance(layer, AbstractInput | RelayNodes)
        )
    if not names:
        raise EmospikeError("the network has no layer whose spikes could be counted")
    return names


def create_spike_trains(
    network: Network, rates: torch.Tensor, presentation: Presentation, attempt: int, key: int
) -> dict[str, torch.Tensor]:
    """Return the inputs of `run`, (steps, samples, *input shape) spikes, for (samples, inputs) `rates` in Hz.

    `attempt` counts the earlier presentations of these samples, and `key` determines the random numbers.
    """
    input_name = _get_single_input_layer(network)
    step_count = presentation.count_steps(network.dt)
    gain = np.float32(presentation.compute_gain(network.dt, attempt))
    probabilities = np.clip(rates.numpy(force=True) * gain, 0, 1)
    trains = torch.from_numpy(presentation.create_spike_code().trains(probabilities, step_count, int(key)))
    return {input_name: trains.reshape(step_count, len(rates), *network.layers[input_name].shape).to(rates.device)}


def count_sample_spikes(
    network: "FusedNetwork",
    input_rates: torch.Tensor | ArrayLike,
    presentation: Presentation,
    seed: int,
    layers: Sequence[str],
) -> torch.Tensor | np.ndarray:
    """Implement `FusedNetwork.count_spikes`. The result is a tensor if `input_rates` is one, and otherwise an array."""
    rates = _flatten_rates(network, input_rates, presentation)
    layer_names = get_output_layers(network, layers)
    keys = _create_keys(presentation, seed, np.zeros(1))[0]
    counts = _count_attempt(network, rates, presentation, 0, keys[0], layer_names)
    for attempt in range(1, len(keys)):
        retry_rows = (counts.sum(dim=1) < presentation.min_spikes).nonzero()[:, 0]
        if not len(retry_rows):
            break
        retry_rates = rates[retry_rows]
        counts[retry_rows] = _count_attempt(network, retry_rates, presentation, attempt, keys[attempt], layer_names)
    if len(layer_names) == 1:
        counts = counts.view(len(rates), *network.layers[layer_names[0]].shape)
    return counts if isinstance(input_rates, torch.Tensor) else counts.numpy(force=True)


def learn_samples(
    network: "FusedNetwork",
    input_rates: torch.Tensor | ArrayLike,
    presentation: Presentation,
    seed: int,
    first_index: int,
    options: dict[str, Any],
) -> torch.Tensor | np.ndarray:
    """Implement `FusedNetwork.learn`. The result is a tensor if `input_rates` is one, and otherwise an array."""
    rates = _flatten_rates(network, input_rates, presentation)
    layer_names = get_output_layers(network)
    keys = _create_keys(presentation, seed, first_index + np.arange(len(rates)))
    with network._kernels.lock, _use_learning_mode(network, True):
        reset_network(network)
        compiled = None if options else _find_kernel(network, "learn", presentation, layer_names)
        if compiled and compiled.kernel:
            counts = _learn_with_kernel(network, compiled, rates, presentation, keys)
        else:
            counts = _learn_with_runs(network, rates, presentation, keys, layer_names, options)
    return counts if isinstance(input_rates, torch.Tensor) else counts.numpy(force=True)


def _learn_with_kernel(
    network: Network, compiled: Compiled, rates: torch.Tensor, presentation: Presentation, keys: np.ndarray
) -> torch.Tensor:
    assert compiled.kernel
    counts = rates.new_zeros(len(rates), dtype=torch.int64)
    gains = [presentation.compute_gain(network.dt, attempt) for attempt in range(keys.shape[1])]
    for span in _split_samples(network, presentation, len(rates), MAX_LAUNCH_NEURON_STEPS):
        arguments = compiled.bindings.create_arguments()
        counts[span] = compiled.kernel.learn(arguments, rates[span], keys[span], gains, presentation.min_spikes)
        compiled.bindings.finish(arguments)
    return counts


def _learn_with_runs(
    network: "FusedNetwork",
    rates: torch.Tensor,
    presentation: Presentation,
    keys: np.ndarray,
    layer_names: Sequence[str],
    options: dict[str, Any],
) -> torch.Tensor:
    counts = rates.new_zeros(len(rates), dtype=torch.int64)
    with _add_spike_monitors(network, layer_names, presentation) as monitors:
        for row, sample_keys in enumerate(keys.tolist()):
            for attempt, key in enumerate(sample_keys):
                if attempt > 0 and counts[row] >= presentation.min_spikes:
                    break
                neuron_counts = _run_once(network, rates[row, None], presentation, attempt, key, monitors, options)
                counts[row] = neuron_counts.sum()
    return counts


def _count_attempt(
    network: "FusedNetwork",
    rates: torch.Tensor,
    presentation: Presentation,
    attempt: int,
    key: int,
    layer_names: tuple[str, ...],
) -> torch.Tensor:
    """Present each row of `rates` once without learning, and return the (samples, neurons) spike counts."""
    with network._kernels.lock, _use_learning_mode(network, False):
        compiled = _find_kernel(network, "count", presentation, layer_names)
        if compiled is None or compiled.kernel is None:
            return _count_with_runs(network, rates, presentation, attempt, key, layer_names)
        arguments = compiled.bindings.create_arguments()
    # The kernel only reads the network, so several threads may run it without the lock.
    counts = [rates.new_empty(len(rates), network.layers[name].n) for name in layer_names]
    arguments |= {f"counts{index}": layer_counts for index, layer_counts in enumerate(counts)}
    compiled.kernel.count(arguments, rates, int(key), presentation.compute_gain(network.dt, attempt))
    return torch.cat(counts, dim=1) if len(counts) > 1 else counts[0]


def _count_with_runs(
    network: "FusedNetwork",
    rates: torch.Tensor,
    presentation: Presentation,
    attempt: int,
    key: int,
    layer_names: Sequence[str],
) -> torch.Tensor:
    counts = rates.new_empty(len(rates), sum(network.layers[name].n for name in layer_names))
    originals = {name: tensor.clone() for name, tensor in get_persistent_tensors(network).items()}
    with _add_spike_monitors(network, layer_names, presentation) as monitors:
        for span in _split_samples(network, presentation, len(rates), MAX_RUN_NEURON_STEPS):
            counts[span] = _run_once(network, rates[span], presentation, attempt, key, monitors, {})
            # Stock connections normalise their weights after every run, even without learning.
            for name, tensor in get_persistent_tensors(network).items():
                tensor.copy_(originals.get(name, tensor))
    return counts


@torch.no_grad()
def _run_once(
    network: "FusedNetwork",
    rates: torch.Tensor,
    presentation: Presentation,
    attempt: int,
    key: int,
    monitors: list[Monitor],
    options: dict[str, Any],
) -> torch.Tensor:
    """Run the network from rest on one batch of `rates`, and return the (samples, neurons) counts of `monitors`."""
    inputs = create_spike_trains(network, rates, presentation, attempt, key)
    step_count = presentation.count_steps(network.dt)
    network._prepare_inputs(inputs, step_count)
    reset_network(network)
    with torch.random.fork_rng([rates.device] if rates.is_cuda else []):
        torch.manual_seed(key)
        # The half step keeps `int(time / dt)` from rounding down to one step fewer.
        network.run(inputs, (step_count + 0.5) * network.dt, **options)
    counts = [monitor.get("s").flatten(2).ne(0).sum(dim=0, dtype=torch.float32) for monitor in monitors]
    reset_network(network)
    return torch.cat(counts, dim=1)


def _find_kernel(
    network: "FusedNetwork", kind: Literal["count", "learn"], presentation: Presentation, layer_names: tuple[str, ...]
) -> Compiled | None:
    """Return the compiled and verified presentation loop, or None if the samples must go through `run`."""
    spike_code = type(presentation.create_spike_code()).trains
    input_name = _get_single_input_layer(network)
    if (
        _is_overridden(network, "run")
        or _is_overridden(network, "reset_state_variables")
        or network.monitors
        or network.backend == "reference"
        or input_name in layer_names
        or spike_code not in _KERNEL_SPIKE_CODES
    ):
        return None
    if network.batch_size != 1:  # the kernel is traced for one sample
        network._set_batch_size(1)
        reset_network(network)

    input_layer = network.layers[input_name]
    no_spikes = input_layer.s.new_zeros(1, 1, *input_layer.shape, dtype=torch.bool)
    feed_key = "input", input_name
    step_count = presentation.count_steps(network.dt)
    task = Task(kind, (feed_key,), steps=step_count, regular=spike_code is Regular.trains, counted=layer_names)
    call = Call(task, 1, {feed_key: no_spikes})
    compiled = network._kernels.find(network, call)
    if compiled.needs_warm_up:
        warm_up(network, call, key=0)
        compiled = network._kernels.find(network, call)
    if compiled.needs_warm_up:
        return None
    if compiled.kernel and not compiled.is_verified:
        verify_kernel(network, compiled, presentation)
    if compiled.is_verified and compiled.kernel is None:
        network._fall_back(compiled.error)
    return compiled


def _is_overridden(network: Network, method_name: str) -> bool:
    method = getattr(network, method_name)
    stock_names = f"Network.{method_name}", f"FusedNetwork.{method_name}"
    return not is_library_function(method) or method.__code__.co_qualname not in stock_names


def _get_single_input_layer(network: Network) -> str:
    names = get_input_layers(network)
    if len(names) != 1:
        raise EmospikeError(f"rates need a network with one Input layer, but it has {len(names)}")
    return names[0]


def _flatten_rates(network: Network, input_rates: torch.Tensor | ArrayLike, presentation: Presentation) -> torch.Tensor:
    """Validate the arguments, and return a contiguous (samples, inputs) float32 tensor on the network's device."""
    layer = network.layers[_get_single_input_layer(network)]
    if isinstance(input_rates, torch.Tensor):
        rates = input_rates.detach()
    else:
        rates = torch.from_numpy(np.array(input_rates, np.float32))
    if rates.ndim < 2 or rates.shape[1:].numel() != layer.n:
        raise EmospikeError(f"rates are {tuple(rates.shape)}, but must be (samples, *{tuple(layer.shape)})")
    if not presentation.count_steps(network.dt):
        raise EmospikeError(f"a presentation of {presentation.time} ms is shorter than one step of {network.dt} ms")
    return rates.to(get_network_device(network), torch.float32).reshape(len(rates), layer.n).contiguous()


def _create_keys(presentation: Presentation, seed: int, sample_indices: np.ndarray) -> np.ndarray:
    """Return the (samples, attempts) keys of the random numbers."""
    attempt_count = 1 + presentation.retries if presentation.min_spikes else 1
    keys = [create_presentation_keys(seed, attempt, sample_indices) for attempt in range(attempt_count)]
    return np.stack(keys, axis=1)


def _split_samples(
    network: Network, presentation: Presentation, sample_count: int, max_neuron_steps: int
) -> list[slice]:
    """Return slices of the samples that each take at most `max_neuron_steps`, or have a single sample."""
    sample_neuron_steps = presentation.count_steps(network.dt) * sum(layer.n for layer in network.layers.values())
    return split_range(sample_count, max(1, max_neuron_steps // sample_neuron_steps))


@contextmanager
def _use_learning_mode(network: Network, learning: bool) -> Iterator[None]:
    """Set the mode of `network`, and restore each module's flags afterwards.

    A network that is already in this mode is not changed, so that the parts that a user has frozen stay frozen.
    """
    if network.learning == learning:
        yield
        return
    previous_flags = []
    for module in network.modules():
        flags = {name: vars(module)[name] for name in ("training", "learning") if name in vars(module)}
        previous_flags.append((module, flags))
    network.train(learning)
    try:
        yield
    finally:
        for module, flags in previous_flags:
            vars(module).update(flags)


@contextmanager
def _add_spike_monitors(
    network: Network, layer_names: Sequence[str], presentation: Presentation
) -> Iterator[list[Monitor]]:
    step_count = presentation.count_steps(network.dt)
    device = get_network_device(network)
    monitors = {
        f"counting {name}": Monitor(network.layers[name], ["s"], step_count, device=device) for name in layer_names
    }
    network.monitors.update(monitors)
    try:
        yield list(monitors.values())
    finally:
        for name in monitors:
            del network.monitors[name]
