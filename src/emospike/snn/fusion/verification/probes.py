"""Synthetic inputs that make a network spike and learn, for a kernel and for the step loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from bindsnet.network.nodes import AbstractInput

from emospike.kernels.spec import Presentation
from emospike.snn.fusion.calls import Call
from emospike.snn.fusion.compiled import Compiled
from emospike.snn.fusion.scratch import use_scratch_state
from emospike.snn.fusion.step_loop import KernelRandomness, run_step_loop
from emospike.snn.fusion.tracing.namespaces import is_number
from emospike.snn.fusion.tracing.substitutions import TEMPORARIES
from emospike.snn.fusion.verification.comparison import Results, share_indices
from emospike.snn.state import get_persistent_tensors, get_tensors, iterate_parts, reset_network

STEP_COUNT = 12
INTERPRETER_STEP_COUNT = 3
# The distance from rest to threshold, in mV, of a layer that has no `thresh`.
DEFAULT_THRESHOLD_GAP = 13.0


class Probe(ABC):
    """One input. `seed` selects it, and each increment of `level` makes it stronger."""

    def __init__(self, network: Any, compiled: Compiled, seed: int, level: int) -> None:
        assert compiled.kernel
        self.network = network
        self.compiled = compiled
        self.kernel = compiled.kernel
        self.level = level
        self.generator = np.random.default_rng(seed)
        self.device = compiled.bindings.device
        self.is_interpreted = network.backend == "interpreter"
        self.initial = self.get_state()
        # Whether each layer spiked in the last run of the step loop.
        self.has_spiked: dict[str, bool] = {}

    @abstractmethod
    def get_state(self) -> Results:
        """The network's tensors that the kernel must leave as the step loop does."""

    @abstractmethod
    def run_kernel(self) -> Results: ...

    @abstractmethod
    def run_step_loop(self, input_gain: float = 1.0) -> Results: ...

    def get_changed_state(self) -> Results:
        """Unchanged tensors are left out, so that their copies can be freed."""
        return {name: x for name, x in self.get_state().items() if not _is_equal(x, self.initial.get(name))}

    def create_randomness(self, key: int) -> KernelRandomness:
        return KernelRandomness(key, self.compiled.layer_indices or {})

    def use_scratch_state(self) -> Any:
        return use_scratch_state(self.network, self.compiled.reachable)

    def draw_uniform(self, shape: Any) -> torch.Tensor:
        return torch.from_numpy(self.generator.random(tuple(shape), np.float32)).to(self.device)


class RunProbe(Probe):
    """A few steps of `run` with the caller's options, from voltages that are spread around the threshold."""

    def __init__(self, network: Any, compiled: Compiled, seed: int, level: int) -> None:
        super().__init__(network, compiled, seed, level)
        step_count = INTERPRETER_STEP_COUNT if self.is_interpreted else STEP_COUNT
        self.key = int(self.generator.integers(2**62))
        self.call = Call(compiled.call.task, step_count, options=dict(compiled.call.options))
        steps = torch.arange(step_count, device=self.device) % compiled.call.step_count
        for key, feed in compiled.call.feeds.items():
            self.call.feeds[key] = self._add_spikes(feed[steps]) if key[0] == "input" else feed[steps]
        self._use_nonzero_reward()
        self.voltages = {
            name: self._spread_voltages(layer)
            for name, layer in network.layers.items()
            if not isinstance(layer, AbstractInput) and _has_voltage(layer)
        }

    def get_state(self) -> Results:
        return {
            f"{part_name}.{name}": tensor
            for part_name, part in iterate_parts(self.network)
            for name, tensor in get_tensors(part).items()
            if name not in TEMPORARIES
        }

    def run_kernel(self) -> Results:
        bindings = self.compiled.bindings
        with self._load_call(self.call), self._prepare_state():
            arguments = bindings.create_arguments() | {"key": self.key}
            self.kernel.run(arguments, self.call.step_count, self.network.batch_size)
            bindings.finish(arguments)
            return self._get_results()

    def run_step_loop(self, input_gain: float = 1.0) -> Results:
        with self._prepare_state():
            counts = run_step_loop(self.network, self.call, self.create_randomness(self.key), input_gain)
            self.has_spiked = {name: bool(count.any()) for name, count in counts.items()}
            return self._get_results()

    @contextmanager
    def _prepare_state(self) -> Iterator[None]:
        with self.use_scratch_state():
            for name, voltages in self.voltages.items():
                self.network.layers[name].v.copy_(voltages)
            yield

    def _get_results(self) -> Results:
        results = self.get_changed_state()
        for name, monitor in self.network.monitors.items():
            for variable in monitor.state_vars:
                results[f"monitor {name}'s {variable}"] = monitor.get(variable)
        return results

    @contextmanager
    def _load_call(self, call: Call) -> Iterator[None]:
        user_call = self.compiled.call.copy()
        self.compiled.call.load(call)
        try:
            yield
        finally:
            self.compiled.call.load(user_call)

    def _use_nonzero_reward(self) -> None:
        """Without a reward nothing is learned. A kernel that is specialised on its absence keeps it."""
        reward = self.call.options.get("reward")
        if is_number(reward) and reward == 0:
            rewarded = self.call.copy()
            rewarded.options["reward"] += 1
            with self._load_call(rewarded):
                if self.compiled.bindings.guards.hold():
                    self.call = rewarded

    def _add_spikes(self, inputs: torch.Tensor) -> torch.Tensor:
        probability = min(0.8, 2**self.level * max(0.1, 3 / inputs[0, 0].numel()))
        is_added = (self.draw_uniform(inputs.shape) < probability) & (inputs == 0)
        amounts = 0.5 + self.draw_uniform(inputs.shape) if inputs.is_floating_point() else torch.ones_like(inputs)
        return torch.where(is_added, amounts, inputs)

    def _spread_voltages(self, layer: Any) -> torch.Tensor:
        threshold = getattr(layer, "thresh", None)
        is_usable = isinstance(threshold, torch.Tensor) and threshold.shape in ((), layer.v.shape[1:])
        gap = (threshold - layer.v).abs().nan_to_num(0, 0, 0) if is_usable else DEFAULT_THRESHOLD_GAP
        return layer.v + gap * 1.3 * 3**self.level * self.draw_uniform(layer.v.shape)


class PresentationProbe(Probe):
    """Whole presentations of random rates, since the number of steps is part of a `learn` or `count` kernel."""

    def __init__(self, network: Any, compiled: Compiled, seed: int, level: int, presentation: Presentation) -> None:
        super().__init__(network, compiled, seed, level)
        task = compiled.call.task
        self.is_learning = task.kind == "learn"
        self.create_spike_code = presentation.create_spike_code()
        self.input_name = task.feeds[0][1]
        sample_count = 1 if self.is_interpreted else 2
        has_retries = self.is_learning and presentation.min_spikes and presentation.retries and sample_count > 1
        self.gains = [presentation.compute_gain(network.dt, attempt) for attempt in range(2 if has_retries else 1)]
        self.keys = self.generator.integers(2**32, size=(sample_count, len(self.gains)))
        if not self.is_learning:
            self.keys[:] = self.keys[0]
        self.rates = self._draw_rates(sample_count)
        if has_retries:  # it draws no spike, so it is presented again
            self.rates[0] = 0

    def get_state(self) -> Results:
        return get_persistent_tensors(self.network)

    def run_kernel(self) -> Results:
        rates = torch.from_numpy(self.rates).to(self.device)
        with self.use_scratch_state():
            tensors = self.compiled.bindings.create_arguments()
            if self.is_learning:
                totals = self.kernel.learn(tensors, rates, self.keys, self.gains, 1)
                self.compiled.bindings.finish(tensors)
                return {"the spike count of each sample": totals} | self.get_changed_state()
            counts = {name: rates.new_empty(len(rates), self.network.layers[name].n) for name in self._counted_layers}
            tensors |= {f"counts{index}": count for index, count in enumerate(counts.values())}
            self.kernel.count(tensors, rates, int(self.keys[0, 0]), self.gains[0])
            return {f"the spike count of {name}": count for name, count in counts.items()}

    def run_step_loop(self, input_gain: float = 1.0) -> Results:
        counts = []
        if self.is_learning:
            with self.use_scratch_state():
                for sample in range(len(self.rates)):
                    for attempt in range(len(self.gains)):
                        sample_counts = self._present(sample, attempt, input_gain)
                        if self._sum_counts(sample_counts):
                            break
                    counts.append(sample_counts)
                totals = torch.stack([self._sum_counts(sample_counts) for sample_counts in counts])
                results = {"the spike count of each sample": totals} | self.get_changed_state()
        else:
            for sample in range(len(self.rates)):
                with self.use_scratch_state():  # stock connections normalise their weights after every run
                    counts.append(self._present(sample, 0, input_gain))
            results = {
                f"the spike count of {name}": torch.cat([sample_counts[name] for sample_counts in counts])
                for name in self._counted_layers
            }
        self.has_spiked = {name: bool(counts[-1][name].any()) for name in self._counted_layers}
        return results

    @property
    def _counted_layers(self) -> tuple[str, ...]:
        return self.compiled.call.task.counted

    def _sum_counts(self, counts: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return torch.stack([counts[name].sum() for name in self._counted_layers]).sum()

    def _present(self, sample: int, attempt: int, input_gain: float) -> dict[str, torch.Tensor]:
        network = self.network
        reset_network(network)
        trains = torch.from_numpy(self._create_trains(self.rates[sample], sample, attempt))
        feeds = {("input", self.input_name): trains.view(-1, 1, *network.layers[self.input_name].shape).to(self.device)}
        randomness = self.create_randomness(int(self.keys[sample, attempt]))
        counts = run_step_loop(network, Call(self.compiled.call.task, len(trains), feeds), randomness, input_gain)
        reset_network(network)
        return counts

    def _create_trains(self, rates: np.ndarray, sample: int, attempt: int) -> np.ndarray:
        probabilities = np.clip(rates[None] * np.float32(self.gains[attempt]), 0, 1)
        return self.create_spike_code.trains(
            probabilities, self.compiled.call.task.steps, int(self.keys[sample, attempt])
        )

    def _draw_rates(self, sample_count: int) -> np.ndarray:
        """Half of the inputs are active, except those with a spike time that rounding could change."""
        shape = sample_count, self.network.layers[self.input_name].n
        peak_probability = min(0.9, 3**self.level * max(0.06 * self.network.dt, 4 / self.compiled.call.task.steps))
        is_active = self.generator.random(shape) < 0.5 + 0.15 * self.level
        rates = is_active * self.generator.uniform(0.5, 1, shape) * peak_probability / self.gains[0]
        rates = rates.astype(np.float32)
        for sample, attempt in np.ndindex(self.keys.shape):
            lower, upper = (self._create_trains(rates[sample] * gain, sample, attempt) for gain in (0.99995, 1.00005))
            rates[sample, (lower != upper).any(axis=(0, 1))] = 0
        return rates


def _has_voltage(layer: Any) -> bool:
    voltages = getattr(layer, "v", None)
    return isinstance(voltages, torch.Tensor) and voltages.is_floating_point() and voltages.shape == layer.s.shape


def _is_equal(tensor: torch.Tensor, other: torch.Tensor | None) -> bool:
    if other is None or tensor.dtype != other.dtype or tensor.device != other.device:
        return False
    if share_indices(tensor, other):
        return tensor._values().equal(other._values())
    return tensor.to_dense().equal(other.to_dense())
