"""Run SEEN's convolutions on the Triton kernels. Each function returns None if its kernel failed verification."""

from collections.abc import Callable, Sequence
from functools import cache
from math import isqrt
from typing import Any

import torch
from torch.nn import functional

from emospike.kernels.gpu import lif, seen
from emospike.snn.modules import gpu_verification
from emospike.snn.modules.scan import LIF, find_stable_neurons, scan_with_tensor_ops
from emospike.snn.seen.layers import (
    CONV2_CHANNELS,
    CONV3_CHANNELS,
    STEM_CHANNELS,
    compute_layer_sizes,
    create_tap_tables,
    gather_patches,
)

# The input and output channels of conv2 and conv3, whose layer indices are 0 and 1.
CHANNELS = (STEM_CHANNELS, CONV2_CHANNELS), (CONV2_CHANNELS, CONV3_CHANNELS)


def try_temporal_path(
    events: torch.Tensor, kernels: torch.Tensor, weights: Sequence[torch.Tensor]
) -> torch.Tensor | None:
    """Return the last layer's (steps, batch, positions, channels) spikes.

    `events` is (batch, steps, size, size), and `kernels` is each clip's stem: (batch, outputs, taps). `weights` are
    those of conv2 and conv3.
    """
    batch_size, step_count, size, _ = events.shape
    geometries = get_geometries(size)
    tilings = [
        seen.choose_tiling(batch_size * step_count, geometry, len(weight))
        for geometry, weight in zip(geometries, weights, strict=True)
    ]
    if not gpu_verification.verify_kernel(_compare_stem, "SEEN stem", events.device, size, isqrt(kernels.shape[2])):
        return None
    for index, tiling in enumerate(tilings):
        name = f"SEEN conv{index + 2}"
        if not gpu_verification.verify_kernel(_compare_layer, name, events.device, size, index, tiling):
            return None
    spikes = seen.run_stem(events.contiguous(), kernels.float().contiguous(), LIF.decay, LIF.threshold)
    for weight, geometry, tiling in zip(weights, geometries, tilings, strict=True):
        spikes = _run_layer(spikes, weight, geometry, tiling)[1]
    return spikes


def try_gather_patches(x: torch.Tensor, size: int, layer_index: int) -> torch.Tensor | None:
    """Return what `gather_patches` does, with a backward pass that is deterministic without sorting."""
    if not gpu_verification.verify_kernel(_compare_patches, "SEEN patch", x.device, x.dtype, size, layer_index):
        return None
    return _GatherPatches.apply(x, get_geometries(size)[layer_index])


@cache
def get_geometries(size: int) -> tuple[seen.Geometry, seen.Geometry]:
    """Return the geometries of conv2 and conv3. Without conv2's skipped outputs, conv3's stride is 3 and not 4."""
    stem_size, _, conv3_size = compute_layer_sizes(size)
    conv2_size = isqrt(len(create_tap_tables(size)[0]))
    return seen.Geometry(stem_size, conv2_size, 2, True), seen.Geometry(conv2_size, conv3_size, 3, False)


class _GatherPatches(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, geometry: seen.Geometry) -> torch.Tensor:
        ctx.geometry = geometry
        return seen.unfold_patches(x.contiguous(), geometry)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_patches: torch.Tensor) -> Any:
        return seen.fold_patches(grad_patches.contiguous(), ctx.geometry), None


def _run_layer(
    spikes: torch.Tensor, weight: torch.Tensor, geometry: seen.Geometry, tiling: seen.Tiling
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a layer's currents and spikes."""
    currents = seen.convolve_spikes(spikes, seen.split_weight(weight), geometry, tiling)
    return currents, lif.compute_spikes(currents, spikes.dtype, LIF.decay, LIF.threshold)


def _compare_stem(device: torch.device, size: int, kernel_size: int) -> str | None:
    generator = torch.Generator().manual_seed(0)
    events = torch.randn(2, 3, size, size, generator=generator)
    kernels = torch.randn(2, STEM_CHANNELS, kernel_size**2, generator=generator) / kernel_size
    weight = kernels.double().view(-1, 1, kernel_size, kernel_size)
    currents = functional.conv2d(events.double().transpose(0, 1), weight, None, 2, kernel_size // 2, groups=2)
    spikes = seen.run_stem(events.to(device), kernels.to(device), LIF.decay, LIF.threshold)
    return _compare_spikes(spikes, currents.unflatten(1, (2, STEM_CHANNELS)).flatten(3).mT)


def _compare_layer(device: torch.device, size: int, layer_index: int, tiling: seen.Tiling) -> str | None:
    generator = torch.Generator().manual_seed(0)
    geometry = get_geometries(size)[layer_index]
    input_count, output_count = CHANNELS[layer_index]
    inputs = torch.rand(2, 2, geometry.input_side**2, input_count, generator=generator) < 0.3
    weight = torch.randn(output_count, input_count, 3, 3, generator=generator) / (3 * input_count**0.5)
    patches = gather_patches(inputs.double(), torch.from_numpy(create_tap_tables(size)[layer_index]))
    expected = patches @ weight.double().permute(0, 2, 3, 1).flatten(1).T
    currents, spikes = _run_layer(inputs.to(device, seen.SPIKE_DTYPE), weight.to(device), geometry, tiling)
    mismatch = gpu_verification.find_kernel_mismatch({"currents": currents}, {"currents": expected})
    return mismatch or _compare_spikes(spikes, expected)


def _compare_spikes(actual: torch.Tensor, currents: torch.Tensor) -> str | None:
    spikes, potentials = scan_with_tensor_ops(currents)
    is_stable = find_stable_neurons(potentials, LIF)
    return gpu_verification.find_kernel_mismatch({"spikes": actual.cpu() * is_stable}, {"spikes": spikes * is_stable})


def _compare_patches(device: torch.device, dtype: torch.dtype, size: int, layer_index: int) -> str | None:
    generator = torch.Generator().manual_seed(0)
    geometry = get_geometries(size)[layer_index]
    channel_count, _ = CHANNELS[layer_index]
    inputs = torch.randn(2, geometry.input_side**2, channel_count, generator=generator).to(dtype)
    grad_patches = torch.randn(2, geometry.output_side**2, 9 * channel_count, generator=generator).to(dtype)

    def evaluate(
        gather: Callable[..., torch.Tensor], x: torch.Tensor, layout: seen.Geometry | torch.Tensor
    ) -> gpu_verification.Tensors:
        patches = gather(x.requires_grad_(), layout)
        return {"patches": patches, "input gradient": torch.autograd.grad(patches, x, grad_patches.to(x))[0]}

    actual = evaluate(_GatherPatches.apply, inputs.to(device, copy=True), geometry)
    expected = evaluate(gather_patches, inputs.double(), torch.from_numpy(create_tap_tables(size)[layer_index]))
    return gpu_verification.find_kernel_mismatch(actual, expected)
