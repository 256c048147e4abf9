"""BindsNET's step loop, with the random numbers that a kernel draws."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from bindsnet.network import Network
from bindsnet.network.nodes import AbstractInput
from torch.overrides import TorchFunctionMode

from emospike.kernels.codegen.printer import WINNER_DRAW
from emospike.snn.fusion.calls import Call
from emospike.snn.fusion.tracing.random_functions import RANDOM_FUNCTIONS
from emospike.snn.fusion.tracing.substitutions import override_attributes
from emospike.snn.state import reset_network
from emospike.utils.randomness import scramble, select_rank, unit_interval

# A kernel's stream is its key plus these multiples of the sample, the step and the layer, plus the draw's index.
SAMPLE_STRIDE = 2_147_001_325
STEP_STRIDE = 715_136_305
LAYER_STRIDE = 1009


class StepLoopError(Exception):
    """The network's own code raised an exception on the step loop."""


class KernelRandomness(TorchFunctionMode):
    """Answers torch's random functions with a kernel's counter-based numbers, and leaves torch's generator alone.

    `layer_indices` maps a layer's name in the network to its index in the plan.
    """

    def __init__(self, key: int, layer_indices: Mapping[str, int]) -> None:
        super().__init__()
        self._key = key
        self._layer_indices = layer_indices
        self._layer: Any = None
        self._first_stream = 0
        self._draw_count = 0

    def begin_forward(self, name: str, layer: Any, step: int) -> None:
        self._layer = layer
        self._first_stream = self._key + step * STEP_STRIDE + self._layer_indices.get(name, 0) * LAYER_STRIDE
        self._draw_count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if self._layer is not None and name == "multinomial":
            return self._choose_winners(args[0])
        if self._layer is None or name not in RANDOM_FUNCTIONS:
            return function(*args, **(kwargs or {}))
        keywords = {key: value for key, value in (kwargs or {}).items() if key not in ("dtype", "device")}
        result = RANDOM_FUNCTIONS[name](self._draw_uniform, *args, **keywords)
        return args[0].copy_(result) if name.endswith("_") else result

    def _get_stream(self, sample: int, draw: int) -> int:
        return (self._first_stream + sample * SAMPLE_STRIDE + draw) % 2**32

    def _draw_uniform(self, shape: tuple[int, ...]) -> torch.Tensor:
        size, neuron_count = math.prod(shape), self._layer.n
        samples = range(math.ceil(size / neuron_count))
        streams = np.array([self._get_stream(sample, self._draw_count) for sample in samples], np.uint32)
        self._draw_count += 1
        hashes = scramble(scramble(streams)[:, None] + np.arange(neuron_count, dtype=np.uint32)).ravel()[:size]
        return torch.from_numpy(unit_interval((hashes >> 9).astype(np.float32))).view(shape).to(self._layer.s.device)

    def _choose_winners(self, candidates: torch.Tensor) -> torch.Tensor:
        """`candidates` has a row for each sample with a spike. Returns the column that a kernel keeps in each."""
        samples = self._layer.s.flatten(1).any(dim=1).nonzero()[:, 0].tolist()
        counts = candidates.sum(dim=1).long().tolist()
        streams = [self._get_stream(sample, WINNER_DRAW) for sample in samples]
        ranks = list(map(select_rank, streams, counts))
        skipped = candidates.cumsum(dim=1) <= torch.tensor(ranks, device=candidates.device)[:, None]
        return skipped.sum(dim=1, keepdim=True)


def run_step_loop(
    network: Network, call: Call, randomness: KernelRandomness, input_gain: float = 1.0, normalizes: bool = True
) -> dict[str, torch.Tensor]:
    """Run `call` with every neuron's input multiplied by `input_gain`. Its options already hold the reward.

    Returns the (batch, neurons) spike counts of each layer but the input layers.
    """
    counts: dict[str, Any] = dict.fromkeys(network.layers, 0.0)
    step_counts = dict.fromkeys(network.layers, 0)

    def run_forward(name: str, layer: Any, forward: Callable[..., None], x: torch.Tensor) -> None:
        is_input = isinstance(layer, AbstractInput)
        randomness.begin_forward(name, layer, step_counts[name])
        forward(x=x * input_gain if input_gain != 1 and not is_input and x.is_floating_point() else x)
        step_counts[name] += 1
        if not is_input:
            counts[name] = counts[name] + (layer.s != 0)

    inputs, keywords = call.get_run_arguments()
    with ExitStack() as stack:
        stack.enter_context(override_attributes(network, {"reward_fn": None}))
        for name, layer in network.layers.items():
            stack.enter_context(
                override_attributes(layer, {"forward": partial(run_forward, name, layer, layer.forward)})
            )
        for connection in () if normalizes else network.connections.values():
            stack.enter_context(override_attributes(connection, {"normalize": lambda: None}))
        try:
            with torch.no_grad(), randomness:
                Network.run(network, inputs, (call.step_count + 0.5) * network.dt, **keywords)
        except Exception as error:
            raise StepLoopError(f"the step loop raises {type(error).__name__}: {error}") from error
    return {name: count.flatten(1) for name, count in counts.items() if isinstance(count, torch.Tensor)}


def warm_up(network: Network, call: Call, key: int) -> None:
    """Run the step that initialises a network's state: a run's first, or for presentations one that leaves no trace."""
    randomness = KernelRandomness(key, {name: index for index, name in enumerate(network.layers)})
    if call.task.kind == "run":
        run_step_loop(network, call.select_steps(0, 1), randomness, normalizes=call.step_count == 1)
        return
    with ExitStack() as stack:
        for part in (network, *network.layers.values()):
            stack.enter_context(override_attributes(part, {"learning": False}))
        run_step_loop(network, call.select_steps(0, 1), randomness, normalizes=False)
        reset_network(network)
