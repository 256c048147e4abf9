"""The Triton kernels for max pooling, batch norm and LIF neurons, as a verified autograd function."""

import copy
from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from emospike.kernels.gpu import normed_lif
from emospike.kernels.gpu.normed_lif import Config
from emospike.kernels.spec import Lif
from emospike.snn.modules import gpu_verification
from emospike.snn.modules.scan import find_stable_neurons, scan_with_tensor_ops


def try_fused_scan(x: torch.Tensor, pool: int, norm: Any, lif: Lif) -> torch.Tensor | None:
    """Return the spikes for (steps, batch, height, width, channels) `x`, in its dtype.

    Return None if the kernels cannot take these tensors, or failed verification.
    """
    step_count, _, height, width, channels = x.shape
    if norm.weight.shape != (channels,) or norm.weight.dtype != torch.promote_types(x.dtype, torch.float32):
        return None
    # Without pooling the kernels ignore the height and width, so one verification serves images of every size.
    image_size = (height, width) if pool > 1 else (5, 7)
    unroll = normed_lif.choose_unroll(step_count)
    config = Config(*image_size, channels, pool, unroll, norm.training, norm.momentum, norm.eps, lif)
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, norm.weight, norm.bias))
    variant = x.dtype, config, needs_gradient
    if not gpu_verification.verify_kernel(_compare_fused_scan, "batch norm and LIF", x.device, *variant):
        return None
    return FusedScan.apply(x.contiguous(), norm.weight, norm.bias, norm, config, needs_gradient)


class FusedScan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        norm: Any,
        config: Config,
        needs_gradient: bool,
    ) -> torch.Tensor:
        spikes, saved = normed_lif.run_forward(x, norm, config, needs_gradient)
        if needs_gradient:
            ctx.save_for_backward(weight, *saved)
            ctx.config = config
        return spikes

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_spikes: torch.Tensor) -> Any:
        weight, *saved = ctx.saved_tensors
        gradients = normed_lif.run_backward(grad_spikes.contiguous(), normed_lif.Saved(*saved), weight, ctx.config)
        return *gradients, None, None, None


def _compare_fused_scan(device: torch.device, dtype: torch.dtype, config: Config, needs_gradient: bool) -> str | None:
    """Compare the kernels with torch's layers, which run on the CPU in float64."""
    generator = torch.Generator().manual_seed(0)
    shape = config.unroll + 1, 2, config.height, config.width, config.channels
    inputs = (torch.randn(shape, generator=generator) + 0.5).to(dtype)
    norm: Any = nn.BatchNorm2d(config.channels, config.eps, config.momentum).train(config.training)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.3, 1, generator=generator)
    device_norm = copy.deepcopy(norm).to(device, torch.promote_types(dtype, torch.float32))

    x = inputs.to(torch.float64, copy=True).requires_grad_()
    pooled = functional.max_pool2d(x.flatten(0, 1).movedim(-1, 1), config.pool, ceil_mode=True)
    currents = norm.double()(pooled).movedim(1, -1).unflatten(0, shape[:2])
    spikes, potentials = scan_with_tensor_ops(currents, config.lif)
    is_stable = find_stable_neurons(potentials, config.lif)
    grad_spikes = (torch.randn(spikes.shape, generator=generator) * is_stable).to(dtype)

    def collect_results(spikes: torch.Tensor, x: torch.Tensor, norm: Any) -> gpu_verification.Tensors:
        results = {"spikes": spikes.cpu() * is_stable} | dict(norm.named_buffers())
        if needs_gradient:
            gradients = torch.autograd.grad(spikes, (x, norm.weight, norm.bias), grad_spikes.to(spikes))
            results |= zip(("input gradient", "weight gradient", "bias gradient"), gradients, strict=True)
        return results

    expected = collect_results(spikes, x, norm)
    x = inputs.to(device).requires_grad_()
    spikes = FusedScan.apply(x, device_norm.weight, device_norm.bias, device_norm, config, needs_gradient)
    return gpu_verification.find_kernel_mismatch(collect_results(spikes, x, device_norm), expected)
