"""One step of training, from a batch's random draws to the optimiser's update. On a GPU it is one CUDA graph."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from emospike.models.batches import send_arrays
from emospike.models.gradient.distillation import Distillation
from emospike.models.gradient.muon import Muon
from emospike.models.gradient.samplers import DeviceDraws, Draws, Sampler, mix_rows
from emospike.models.gradient.settings import GradientSettings
from emospike.snn.modules import cuda_graphs

# Each array starts at a multiple of this many bytes in the staging buffer.
ALIGNMENT = 16


class TrainingStep:
    """Updates the weights of `module` from one batch of `sampler` at each `run`.

    `select_logits` maps the module's output to the (views × batch, classes) logits that count in the loss. With
    `distillation`, the draws must include `teacher_targets`.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        sampler: Sampler,
        select_logits: Callable[[torch.Tensor], torch.Tensor],
        class_weights: np.ndarray,
        settings: GradientSettings,
        bfloat16: bool,
        distillation: Distillation | None = None,
    ) -> None:
        self.module = module
        self.sampler = sampler
        self.select_logits = select_logits
        self.class_weights = class_weights
        self.label_smoothing = settings.label_smoothing
        self.bfloat16 = bfloat16
        self.device = next(module.parameters()).device
        self.distillation = distillation
        trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if distillation:
            trainable += distillation.parameters()
        self.optimiser = create_optimiser(trainable, settings)
        self.graph: cuda_graphs.Graph | None = None
        self._staging: StagingBuffer | None = None
        # A distillation records with hooks, which a replay would omit.
        self.needs_capture = cuda_graphs.is_capturable(module) and not distillation

    @torch.enable_grad()
    def run(
        self, draws: Draws, targets: np.ndarray, learning_rate: float, vote_fractions: np.ndarray | None = None
    ) -> torch.Tensor:
        """Update the weights, and return the loss without waiting for it. The next step may overwrite that tensor."""
        target_weights = compute_target_weights(targets, self.class_weights, self.label_smoothing, vote_fractions)
        arrays = draws | {"target_weights": target_weights, "learning_rate": np.array(learning_rate, np.float32)}
        if not cuda_graphs.supports_graphs(self.device):
            return self._update_weights(send_arrays(arrays, self.device), learning_rate)
        is_first_step = self._staging is None
        self._staging = self._staging or StagingBuffer(arrays, self.device)
        self._staging.upload(arrays)
        # The first step creates the optimiser's state, which a graph must find in place.
        if self.needs_capture and not is_first_step:
            self._capture(self._staging)
        if self.graph:
            return self.graph.replay()
        with cuda_graphs.use_capture_stream(self.device):
            return self._run_staged(self._staging)

    def _capture(self, staging: "StagingBuffer") -> None:
        state: dict[str, torch.Tensor] = dict(self.module.named_buffers())
        for name, parameter in self.module.named_parameters():
            state[name] = parameter
            for key, tensor in self.optimiser.state.get(parameter, {}).items():
                state[f"{key} of {name}"] = tensor
        name = f"{type(self.module).__name__}'s training step"
        self.graph = cuda_graphs.capture_graph(lambda _: self._run_staged(staging), [staging.buffer], state, name)
        self.needs_capture = False
        self.optimiser.zero_grad()  # these gradients would keep the graph's memory allocated after training

    def _run_staged(self, staging: "StagingBuffer") -> torch.Tensor:
        # The fused optimisers ignore this flag, but AdamW raises or warns unless it says whether a capture is active.
        self.optimiser.param_groups[0]["capturable"] = cuda_graphs.is_capturing()
        return self._update_weights(staging.tensors, staging.tensors["learning_rate"])

    def _update_weights(self, tensors: DeviceDraws, learning_rate: float | torch.Tensor) -> torch.Tensor:
        self.optimiser.param_groups[0]["lr"] = learning_rate
        inputs = self.sampler.build_inputs(tensors)
        recording = self.distillation.record_head_inputs() if self.distillation else nullcontext()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16), recording:
            logits = self.module(*inputs)
            teacher_loss = None
            if self.distillation:
                teacher_loss = self.distillation.compute_loss(mix_rows(tensors["teacher_targets"], tensors))
        loss = compute_weighted_loss(self.select_logits(logits.float()), tensors)
        if teacher_loss is not None:
            loss = loss + teacher_loss
        self.optimiser.zero_grad()
        loss.backward()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
            self.optimiser.step()
        return loss.detach()


class StagingBuffer:
    """Device tensors at fixed addresses, all filled by one asynchronous transfer."""

    def __init__(self, arrays: Draws, device: torch.device) -> None:
        self.spans: dict[str, slice] = {}
        byte_count = 0
        for name, array in arrays.items():
            self.spans[name] = slice(byte_count, byte_count + array.nbytes)
            byte_count += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
        self.dtypes = {name: array.dtype for name, array in arrays.items()}
        self.buffer = torch.empty(byte_count, dtype=torch.uint8, device=device)
        self.tensors = {
            name: self.buffer[self.spans[name]].view(getattr(torch, array.dtype.name)).view(array.shape)
            for name, array in arrays.items()
        }

    def upload(self, arrays: Draws) -> None:
        # torch's pinned allocator reuses a block only after its transfer has finished.
        host_buffer = torch.empty(len(self.buffer), dtype=torch.uint8, pin_memory=self.buffer.is_cuda)
        host_bytes = host_buffer.numpy()
        for name, span in self.spans.items():
            host_bytes[span].view(self.dtypes[name])[:] = arrays[name].ravel()
        self.buffer.copy_(host_buffer, non_blocking=True)


def create_optimiser(parameters: list[torch.nn.Parameter], settings: GradientSettings) -> torch.optim.Optimizer:
    """Return the fused optimiser that `settings.optimiser` names."""
    options: dict[str, Any] = {"weight_decay": settings.weight_decay, "fused": True}
    if settings.optimiser == "sgd":
        return torch.optim.SGD(parameters, settings.learning_rate, settings.momentum, **options)
    optimiser_class = Muon if settings.optimiser == "muon" else torch.optim.AdamW
    return optimiser_class(parameters, settings.learning_rate, (settings.momentum, 0.99), **options)


def compute_target_weights(
    targets: np.ndarray, class_weights: np.ndarray, label_smoothing: float, vote_fractions: np.ndarray | None = None
) -> np.ndarray:
    """Return the (batch, classes) weights of the log-probabilities in `cross_entropy`.

    `vote_fractions` are (batch, classes) soft labels, which replace the one-hot `targets`.
    With both class weights and label smoothing, `cross_entropy` itself synchronises, so a graph cannot hold it.
    """
    class_count = len(class_weights)
    fractions = np.eye(class_count)[targets] if vote_fractions is None else vote_fractions
    smoothed = (1 - label_smoothing) * fractions + label_smoothing / class_count
    return (smoothed * class_weights / class_weights[targets].sum()).astype(np.float32)


def compute_weighted_loss(logits: torch.Tensor, tensors: DeviceDraws) -> torch.Tensor:
    """Return the cross-entropy of (views × batch, classes) `logits`, given `tensors["target_weights"]`."""
    target_weights = mix_rows(tensors["target_weights"], tensors)
    log_probabilities = logits.log_softmax(dim=1).view(-1, *target_weights.shape)
    return (log_probabilities * target_weights).sum() / -len(log_probabilities)
