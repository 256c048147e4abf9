"""A convolutional block and its LIF neurons, with the block's batch norm fused into the neurons' kernel."""

from typing import Any

import numpy as np
import torch
from torch import nn

from emospike.kernels.cpu import normed_lif
from emospike.kernels.equations import compute_norm_gradient_terms, update_running_average
from emospike.kernels.spec import Lif
from emospike.snn.modules import gpu_verification
from emospike.snn.modules.cuda_graphs import has_hooks
from emospike.snn.modules.scan import lif_scan

# The GPU kernels unroll a pooling window, so a larger one is left to torch.
MAX_FUSED_POOL = 4


def ends_in_plain_norm(block: Any) -> bool:
    """Return whether `block` ends in a standard batch norm without hooks, which `run_normed_scan` can replace."""
    if not _is_plain(block, nn.Sequential) or not _is_plain(block[-1], nn.BatchNorm2d):
        return False
    norm = block[-1]
    is_standard = norm.affine and norm.track_running_stats and norm.momentum is not None
    return is_standard and norm.weight.dtype in (torch.float32, torch.float64)


def run_normed_scan(block: nn.Sequential, inputs: torch.Tensor, step_count: int, lif: Lif) -> torch.Tensor:
    """Return (steps, batch, height, width, channels) spikes for the block's (steps × batch, channels, ...) `inputs`."""
    modules: list[Any] = list(block)
    norm = modules.pop()

    def split_steps(x: torch.Tensor) -> torch.Tensor:
        return x.movedim(1, -1).unflatten(0, (step_count, -1))

    if not gpu_verification.uses_triton(inputs):
        x = split_steps(_apply_modules(modules, inputs)).to(norm.weight.dtype)
        return _NormedScan.apply(x.contiguous(), norm.weight, norm.bias, norm, lif)
    from emospike.snn.modules.gpu_normed_scan import try_fused_scan

    pooling = [modules.pop()] if modules and _is_fusable_pool(modules[-1]) else []
    x = _apply_modules(modules, inputs)
    spikes = try_fused_scan(split_steps(x), pooling[0].kernel_size if pooling else 1, norm, lif)
    if spikes is None:
        spikes, _ = lif_scan(split_steps(_apply_modules([*pooling, norm], x)), lif)
    return spikes


def _apply_modules(modules: list[nn.Module], x: torch.Tensor) -> torch.Tensor:
    for module in modules:
        x = module(x)
    return x


def _is_plain(module: nn.Module, module_type: type[nn.Module]) -> bool:
    return type(module) is module_type and not has_hooks(module) and "forward" not in vars(module)


def _is_fusable_pool(module: Any) -> bool:
    if not _is_plain(module, nn.MaxPool2d) or module.kernel_size not in range(2, MAX_FUSED_POOL + 1):
        return False
    return (module.stride, module.padding, module.dilation, module.ceil_mode) == (module.kernel_size, 0, 1, True)


class _NormedScan(torch.autograd.Function):
    """The CPU's version, which makes two passes over memory in each direction."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, norm: nn.BatchNorm2d, lif: Lif
    ) -> torch.Tensor:
        inputs = _flatten_neurons(x)
        values_per_channel = x.numel() // len(weight)
        mean, variance = _update_statistics(norm, inputs, values_per_channel)
        inverse_deviation = (variance + norm.eps) ** -0.5
        scale = weight.detach().numpy() * inverse_deviation
        shift = bias.detach().numpy() - mean * scale
        affine = _tile_over_positions([scale, shift], inputs)
        lif_constants = tuple(map(inputs.dtype.type, lif))
        spikes = torch.empty_like(x)
        normed_lif.forward(inputs, affine, _allocate_workspace(inputs), spikes.flatten(2).numpy(), lif_constants)
        ctx.save_for_backward(x)
        ctx.affine = affine
        ctx.lif_constants = lif_constants
        ctx.mean = mean.copy()
        ctx.inverse_deviation = inverse_deviation
        ctx.scale = scale
        # One value's weight in the statistics. The running statistics do not depend on the batch.
        ctx.statistics_weight = 1 / values_per_channel if norm.training else 0.0
        return spikes

    @staticmethod
    def backward(ctx: Any, grad_spikes: torch.Tensor) -> Any:
        (x,) = ctx.saved_tensors
        grad_input = torch.empty_like(x)
        inputs = _flatten_neurons(x)
        gradient = _flatten_neurons(grad_input)
        sums = np.zeros_like(ctx.affine)
        workspace = _allocate_workspace(inputs)
        # `gradient` first gets the gradient of the currents, and is then turned into that of `x` in place.
        normed_lif.backward(
            inputs, ctx.affine, workspace, _flatten_neurons(grad_spikes), gradient, sums, ctx.lif_constants
        )
        grad_bias, moment = _sum_over_positions(sums, len(ctx.mean))
        grad_weight = (moment - ctx.mean * grad_bias) * ctx.inverse_deviation
        slope, offset = compute_norm_gradient_terms(
            grad_weight, grad_bias, ctx.scale, ctx.inverse_deviation, ctx.statistics_weight
        )
        terms = _tile_over_positions([ctx.scale, slope, offset - slope * ctx.mean], inputs)
        neuron_count = inputs.shape[2]
        normed_lif.backpropagate_norm(inputs.reshape(-1, neuron_count), terms, gradient.reshape(-1, neuron_count))
        parameter_gradients = [torch.from_numpy(array).to(x.dtype) for array in (grad_weight, grad_bias)]
        return grad_input, *parameter_gradients, None, None


def _update_statistics(norm: Any, inputs: np.ndarray, values_per_channel: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and variance that normalise `inputs`. In training, also update the running ones of `norm`."""
    running_mean = norm.running_mean.numpy()
    running_variance = norm.running_var.numpy()
    if not norm.training:
        return running_mean, running_variance
    neuron_count = inputs.shape[2]
    rows = inputs.reshape(-1, neuron_count)
    sums = np.zeros((2, neuron_count), inputs.dtype)
    normed_lif.add_moments(rows, rows, sums)
    mean, mean_square = _sum_over_positions(sums, len(running_mean)) / values_per_channel
    variance = np.maximum(mean_square - mean**2, 0)
    unbiased_variance = variance * values_per_channel / max(values_per_channel - 1, 1)
    running_mean[:] = update_running_average(running_mean, mean, norm.momentum)
    running_variance[:] = update_running_average(running_variance, unbiased_variance, norm.momentum)
    norm.num_batches_tracked += 1
    return mean, variance


def _flatten_neurons(x: torch.Tensor) -> np.ndarray:
    """Return `x` as a (steps, batch, neurons) array, which shares its memory if it is contiguous."""
    return x.detach().contiguous().flatten(2).numpy()


def _sum_over_positions(sums: np.ndarray, channel_count: int) -> np.ndarray:
    """Reduce (2, neurons) `sums` to (2, channels)."""
    return sums.reshape(2, -1, channel_count).sum(axis=1, dtype=np.float64)


def _tile_over_positions(rows: list[np.ndarray], inputs: np.ndarray) -> np.ndarray:
    """Expand `rows`, which have a value for each channel, to (rows, neurons) in the dtype of `inputs`."""
    return np.tile(np.array(rows, inputs.dtype), inputs.shape[2] // len(rows[0]))


def _allocate_workspace(inputs: np.ndarray) -> np.ndarray:
    step_count, _, neuron_count = inputs.shape
    return np.empty((5, step_count + 1, neuron_count), inputs.dtype)
