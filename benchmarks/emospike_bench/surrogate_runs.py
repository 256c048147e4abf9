"""The timed calls of `lif` and SEEN. On a GPU, every engine trains through the `TrainingStep` that `fit` uses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from emospike.errors import EmospikeError
from emospike.models.gradient.samplers import DeviceDraws, Draws, Inputs
from emospike.models.gradient.training_step import TrainingStep
from emospike.snn.modules.cuda_graphs import capture_graph
from emospike.snn.surrogate import FeedforwardNetwork
from emospike.utils.devices import use_deterministic_algorithms
from emospike_bench.timing import Run

LAYOUTS = {"channels last": torch.channels_last, "contiguous": torch.contiguous_format}
# A rate this low keeps the spikes, and so the work, the same in every repeat.
LEARNING_RATE = 1e-7
WARM_UP_CALLS = 3


class FixedSampler:
    """Gives one batch, which is already on the device."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        self.inputs = tuple(inputs)

    def draw_batch(self, rows: np.ndarray, rng: np.random.Generator) -> Draws:
        return {}

    def build_inputs(self, draws: DeviceDraws) -> Inputs:
        return self.inputs


def create_training_run(
    module: torch.nn.Module,
    inputs: Sequence[torch.Tensor],
    select_logits: Callable[[torch.Tensor], torch.Tensor],
    targets: np.ndarray,
    class_count: int,
    settings: Any,
    bfloat16: bool,
    uses_graph: bool,
) -> Run:
    """Return a forward pass, the loss, a backward pass and the optimiser's step."""
    class_weights = np.ones(class_count, np.float32)
    step = TrainingStep(module, FixedSampler(inputs), select_logits, class_weights, settings, bfloat16)
    step.needs_capture = uses_graph

    def run() -> None:
        step.run({}, targets, LEARNING_RATE)

    if step.device.type == "cuda":
        # emospike is captured with the deterministic float32 kernels of `fit`.
        is_peer = not isinstance(module, FeedforwardNetwork)
        with _autotune_cudnn() if is_peer else use_deterministic_algorithms(str(step.device)):
            for _ in range(WARM_UP_CALLS):
                run()
        if uses_graph and not step.graph:
            raise EmospikeError(f"the training step of {type(module).__name__} could not be captured")
    return run


def create_inference_run(module: torch.nn.Module, inputs: Sequence[torch.Tensor], uses_graph: bool) -> Run:
    """Return a call of `module`. emospike's networks capture their own graphs."""
    call: Any = module

    @torch.no_grad()
    def run() -> None:
        call(*inputs)

    if not inputs[0].is_cuda:
        return run
    is_peer = not isinstance(module, FeedforwardNetwork)
    with _autotune_cudnn(is_peer), torch.no_grad():
        if uses_graph and is_peer:
            call = capture_graph(module, [x.clone() for x in inputs], {}, type(module).__name__)
            if call is None:
                raise EmospikeError(f"{type(module).__name__} could not be captured")
        for _ in range(WARM_UP_CALLS):
            run()
    return run


@contextmanager
def _autotune_cudnn(enabled: bool = True) -> Iterator[None]:
    """Peers get cuDNN's fastest kernels, TF32 and non-deterministic ones included. cuDNN remembers its choices."""
    was_enabled = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled
