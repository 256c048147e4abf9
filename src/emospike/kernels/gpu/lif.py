"""All steps of a layer of SEEN's LIF neurons, forward and backward, on (steps, neurons) tensors."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from emospike.kernels import equations
from emospike.kernels.gpu import jit

lif_charge = jit.compile_equation(equations.lif_charge)
lif_slope = jit.compile_equation(equations.lif_slope)
lif_gradient = jit.compile_equation(equations.lif_gradient)
BLOCK = tl.constexpr(512)
STEP_UNROLL = tl.constexpr(4)
OPTIONS = jit.get_thread_options(4)


def launch(name: str, tensors: Sequence[Any], constants: Sequence[float]) -> None:
    """Run the kernel `name`, `forward` or `backward`, on its (steps, neurons) `tensors` and its `constants`."""
    steps, neurons = tensors[0].shape
    kernel = {"forward": forward, "backward": backward}[name]
    # The constants are compiled in, where they take the tensors' type; arguments would be rounded to float32.
    program_count = triton.cdiv(neurons, BLOCK.value)
    jit.launch_kernel(kernel, tensors[0].device, program_count, *tensors, neurons, steps, *constants, **OPTIONS)


def compute_spikes(currents: torch.Tensor, dtype: torch.dtype, decay: float, threshold: float) -> torch.Tensor:
    """Return the spikes, as `dtype`, for contiguous (steps, ...) `currents`. No potential is stored."""
    spikes = torch.empty_like(currents, dtype=dtype)
    launch("forward", [currents.flatten(1), spikes, None], (decay, threshold))
    return spikes


@triton.jit(do_not_specialize=["steps"])
def forward(
    x: tl.tensor,
    spikes: tl.tensor,
    v: tl.tensor,
    neurons: tl.tensor,
    steps: tl.tensor,
    DECAY: tl.constexpr,
    THRESHOLD: tl.constexpr,
) -> None:
    """Store the `spikes` and, unless `v` is None, the potentials for the input currents `x`."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    zeros = tl.zeros([BLOCK], x.dtype.element_ty)
    stride = tl.cast(neurons, tl.int64)
    scan_steps(x, spikes, v, offsets, offsets < neurons, stride, steps, zeros + 1, zeros, DECAY, THRESHOLD, STEP_UNROLL)


@triton.jit(do_not_specialize=["steps"])
def backward(
    v: tl.tensor,
    grad_spike: tl.tensor,
    grad_v: tl.tensor,
    neurons: tl.tensor,
    steps: tl.tensor,
    DECAY: tl.constexpr,
    THRESHOLD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`grad_v` becomes the gradient of the input."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < neurons
    stride = tl.cast(neurons, tl.int64)
    gradient = tl.zeros([BLOCK], v.dtype.element_ty)
    offsets += stride * (steps - 1)
    for first_step in range(0, steps, STEP_UNROLL):
        remaining = tl.full(offsets.shape, steps - first_step, tl.int32)
        potentials = load_steps(v, offsets, mask, -stride, remaining, STEP_UNROLL)
        grad_spikes = load_steps(grad_spike, offsets, mask, -stride, remaining, STEP_UNROLL)
        grad_potentials = load_steps(grad_v, offsets, mask, -stride, remaining, STEP_UNROLL)
        for index in tl.static_range(STEP_UNROLL):
            gradient = backpropagate_step(
                potentials[index], grad_spikes[index], grad_potentials[index], gradient, DECAY, THRESHOLD, WIDTH
            )
            tl.store(grad_v + offsets, gradient, mask & (index < remaining))
            offsets -= stride


@triton.jit
def load_steps(
    source: tl.tensor, offsets: tl.tensor, mask: tl.tensor, stride: tl.tensor, count: tl.tensor, UNROLL: tl.constexpr
) -> tl.tuple:
    """Load `UNROLL` steps before any store, so that their latencies overlap. Steps from `count` on are zeros."""
    values = ()
    for index in tl.static_range(UNROLL):
        values += (tl.load(source + offsets + index * stride, mask & (index < count), 0),)  # type: ignore[assignment]
    return values


@triton.jit
def scan_steps(
    x: tl.tensor,
    spikes: tl.tensor,
    v: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    stride: tl.tensor,
    steps: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    DECAY: tl.constexpr,
    THRESHOLD: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Run the neurons at `offsets` from rest on the input x · scale + shift. `v` may be None."""
    potential = tl.zeros(offsets.shape, scale.dtype)
    spiked = potential
    decay, threshold = potential + DECAY, potential + THRESHOLD
    for first_step in range(0, steps, UNROLL):
        remaining = tl.full(offsets.shape, steps - first_step, tl.int32)
        inputs = load_steps(x, offsets, mask, stride, remaining, UNROLL)
        for index in tl.static_range(UNROLL):
            potential = lif_charge(potential, spiked, inputs[index].to(scale.dtype) * scale + shift, decay)
            spiked = (potential >= threshold).to(potential.dtype)
            step_mask = mask & (index < remaining)
            tl.store(spikes + offsets, spiked, step_mask)
            if v is not None:
                tl.store(v + offsets, potential, step_mask)
            offsets += stride


@triton.jit
def backpropagate_step(
    potential: tl.tensor,
    grad_spike: tl.tensor,
    grad_v: tl.tensor,
    grad_next_v: tl.tensor,
    DECAY: tl.constexpr,
    THRESHOLD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return the gradient of one step's potential."""
    zeros = tl.zeros(potential.shape, potential.dtype)
    decay, threshold, width = zeros + DECAY, zeros + THRESHOLD, zeros + WIDTH
    slope = lif_slope(potential, threshold, width)
    spiked = potential >= threshold
    return lif_gradient(potential, spiked, slope, grad_spike.to(potential.dtype), grad_v, grad_next_v, decay)
