"""Max pooling, batch norm and LIF neurons together, on (steps, batch, height, width, channels) tensors.

A row is the channels of one position after pooling, and a program takes one tile of rows and channels. Each reduction
stores a partial sum per tile, which a second kernel adds in a fixed order, so results are deterministic. Activations
keep the input's dtype in memory; the arithmetic is in the dtype of the norm's weight.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from emospike.kernels import equations
from emospike.kernels.gpu import jit
from emospike.kernels.gpu.lif import backpropagate_step, load_steps, scan_steps
from emospike.kernels.spec import Lif

update_running_average = jit.compile_equation(equations.update_running_average)
compute_norm_gradient_terms = jit.compile_equation(equations.compute_norm_gradient_terms)
CHANNEL_BLOCK = tl.constexpr(32)
# A tile's rows, times the steps that it loads at once.
ROW_BLOCK = tl.constexpr(64)
PARTIAL_BLOCK = tl.constexpr(1024)
MAX_UNROLL = 8
OPTIONS = jit.get_thread_options(4)


class Config(NamedTuple):
    """The compile-time constants of a block's kernels. `height` and `width` matter only with pooling."""

    height: int
    width: int
    channels: int
    pool: int
    unroll: int
    training: bool
    momentum: float
    eps: float
    lif: Lif


class Saved(NamedTuple):
    """The results of the forward pass that the backward pass reads."""

    pooled: torch.Tensor
    argmax: torch.Tensor | None
    potentials: torch.Tensor | None
    mean: torch.Tensor
    variance: torch.Tensor


def choose_unroll(step_count: int) -> int:
    """Return the number of steps that a program loads at once."""
    return min(MAX_UNROLL, triton.next_power_of_2(step_count))


def run_forward(x: torch.Tensor, norm: Any, config: Config, needs_gradient: bool) -> tuple[torch.Tensor, Saved]:
    """Return the spikes. In training mode, also update the running statistics of `norm`."""
    step_count, batch_size = x.shape[:2]
    pooled, argmax, partials = x, None, None
    if config.pool > 1:
        sides = triton.cdiv(config.height, config.pool), triton.cdiv(config.width, config.pool)
        pooled = x.new_empty(step_count, batch_size, *sides, config.channels)
        argmax = torch.empty_like(pooled, dtype=torch.uint8) if needs_gradient else None
    row_count = pooled.numel() // config.channels
    tile_count = triton.cdiv(row_count, ROW_BLOCK.value)
    mean, variance = norm.running_mean, norm.running_var
    if config.training:
        partials = mean.new_empty(2, config.channels, tile_count)
    if config.training or config.pool > 1:
        _launch_tiles(pool_and_sum, tile_count, config, x, pooled, argmax, partials, row_count, *_get_geometry(config))
    if config.training:
        running = mean, variance, norm.num_batches_tracked
        mean, variance = torch.empty_like(mean), torch.empty_like(variance)
        arguments = x, partials, mean, variance, *running, tile_count, row_count, config.momentum, config.channels
        jit.launch_kernel(finish_statistics, x.device, config.channels, *arguments, **OPTIONS)
    elif needs_gradient:
        mean, variance = mean.clone(), variance.clone()

    spikes = torch.empty_like(pooled)
    potentials = torch.empty_like(pooled, dtype=mean.dtype) if needs_gradient else None
    step_rows = row_count // step_count
    tensors = pooled, mean, variance, norm.weight, norm.bias, spikes, potentials
    constants = config.eps, config.lif.decay, config.lif.threshold, config.unroll
    tile_count = triton.cdiv(step_rows, ROW_BLOCK.value // config.unroll)
    _launch_tiles(forward, tile_count, config, *tensors, step_rows, step_count, *constants)
    return spikes, Saved(pooled, argmax, potentials, mean, variance)


def run_backward(
    grad_spike: torch.Tensor, saved: Saved, weight: torch.Tensor, config: Config
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the gradients of the input, the norm's weight and its bias."""
    pooled, argmax, potentials, mean, variance = saved
    step_count, batch_size = pooled.shape[:2]
    row_count = pooled.numel() // config.channels
    step_rows = row_count // step_count
    tile_count = triton.cdiv(step_rows, ROW_BLOCK.value // config.unroll)
    grad_current = torch.empty_like(pooled)
    partials = weight.new_empty(2, config.channels, tile_count)
    tensors = pooled, potentials, mean, grad_spike, grad_current, partials
    _launch_tiles(backward, tile_count, config, *tensors, step_rows, step_count, *config.lif, config.unroll)

    grad_weight, grad_bias = torch.empty_like(weight), torch.empty_like(weight)
    arguments = partials, variance, grad_weight, grad_bias, tile_count, config.eps, config.channels
    jit.launch_kernel(finish_gradients, weight.device, config.channels, *arguments, **OPTIONS)

    sides = (config.height, config.width) if config.pool > 1 else pooled.shape[2:4]
    grad_x = pooled.new_empty(step_count, batch_size, *sides, config.channels)
    inputs = pooled, argmax, mean, variance, weight, grad_weight, grad_bias, grad_current
    constants = config.training, config.eps, *_get_geometry(config)
    tile_count = triton.cdiv(row_count, ROW_BLOCK.value)
    _launch_tiles(backpropagate_norm, tile_count, config, *inputs, grad_x, row_count, *constants)
    return grad_x, grad_weight, grad_bias


def _get_geometry(config: Config) -> tuple[int, int, int]:
    """Without pooling the sides are unused, and leaving them out lets layers share a compiled kernel."""
    return (config.height, config.width, config.pool) if config.pool > 1 else (1, 1, 1)


def _launch_tiles(kernel: Any, tile_count: int, config: Config, *arguments: Any) -> None:
    program_count = tile_count * triton.cdiv(config.channels, CHANNEL_BLOCK.value)
    jit.launch_kernel(kernel, arguments[0].device, program_count, *arguments, config.channels, **OPTIONS)


@triton.jit(do_not_specialize=["row_count"])
def pool_and_sum(
    x: tl.tensor,
    pooled: tl.tensor,
    argmax: tl.tensor,
    partials: tl.tensor,
    row_count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    POOL: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Store each window's maximum and its index, and the tile's first two moments. The last two may be None."""
    rows, channels, offsets, mask = locate_tile(row_count, ROW_BLOCK, CHANNELS)
    dtype: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    maximum = tl.full(offsets.shape, float("-inf"), dtype)
    maximum_index = tl.zeros(offsets.shape, tl.int32)
    for index in tl.static_range(POOL * POOL):
        input_rows, is_inside = locate_window_element(rows, index, HEIGHT, WIDTH, POOL)
        value = tl.load(x + input_rows * CHANNELS + channels, mask & is_inside, 0).to(dtype)
        is_greater = is_inside & ((value > maximum) | (value != value))
        maximum = tl.where(is_greater, value, maximum)
        maximum_index = tl.where(is_greater, index, maximum_index)
    if POOL > 1:
        tl.store(pooled + offsets, maximum, mask)
    if argmax is not None:
        tl.store(argmax + offsets, maximum_index, mask)
    if partials is not None:
        # Moments about the channel's first input, so that a large mean does not cancel the variance.
        origin = tl.load(x + channels, channels < CHANNELS, 0).to(dtype)
        deviation = tl.where(mask, maximum - origin, 0)
        store_partials(partials, deviation, deviation * deviation, CHANNELS)


@triton.jit(do_not_specialize=["tile_count", "row_count"])
def finish_statistics(
    x: tl.tensor,
    partials: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    batch_count: tl.tensor,
    tile_count: tl.tensor,
    row_count: tl.tensor,
    MOMENTUM: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Store one channel's batch statistics, and update its running statistics."""
    channel = tl.program_id(0)
    first_sum, second_sum = sum_partials(partials, tile_count, CHANNELS)
    count = row_count.to(first_sum.dtype)
    first_moment = first_sum / count
    batch_mean = tl.load(x + channel).to(count.dtype) + first_moment
    batch_variance = second_sum / count - first_moment * first_moment
    batch_variance = tl.where(batch_variance < 0, 0, batch_variance)
    unbiased_variance = batch_variance * count / tl.maximum(count - 1, 1)
    tl.store(mean + channel, batch_mean)
    tl.store(variance + channel, batch_variance)
    running_mean += channel
    running_variance += channel
    tl.store(running_mean, update_running_average(tl.load(running_mean), batch_mean, MOMENTUM))
    tl.store(running_variance, update_running_average(tl.load(running_variance), unbiased_variance, MOMENTUM))
    if channel == 0:
        tl.store(batch_count, tl.load(batch_count) + 1)


@triton.jit(do_not_specialize=["row_count", "steps"])
def forward(
    pooled: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    spikes: tl.tensor,
    potentials: tl.tensor,
    row_count: tl.tensor,
    steps: tl.tensor,
    EPS: tl.constexpr,
    DECAY: tl.constexpr,
    THRESHOLD: tl.constexpr,
    UNROLL: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Normalise the input, and run the neurons through all steps. `row_count` is one step's."""
    _, channels, offsets, mask = locate_tile(row_count, ROW_BLOCK // UNROLL, CHANNELS)
    is_channel = channels < CHANNELS
    scale = tl.load(weight + channels, is_channel, 0) / tl.sqrt(tl.load(variance + channels, is_channel, 1) + EPS)
    shift = tl.load(bias + channels, is_channel, 0) - tl.load(mean + channels, is_channel, 0) * scale
    stride = row_count.to(tl.int64) * CHANNELS
    scan_steps(pooled, spikes, potentials, offsets, mask, stride, steps, scale, shift, DECAY, THRESHOLD, UNROLL)


@triton.jit(do_not_specialize=["row_count", "steps"])
def backward(
    pooled: tl.tensor,
    potentials: tl.tensor,
    mean: tl.tensor,
    grad_spike: tl.tensor,
    grad_current: tl.tensor,
    partials: tl.tensor,
    row_count: tl.tensor,
    steps: tl.tensor,
    DECAY: tl.constexpr,
    THRESHOLD: tl.constexpr,
    WIDTH: tl.constexpr,
    UNROLL: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Store the gradient g of the norm's output, and the tile's sums of g and of g · (x − mean)."""
    _, channels, offsets, mask = locate_tile(row_count, ROW_BLOCK // UNROLL, CHANNELS)
    channel_mean = tl.load(mean + channels, channels < CHANNELS, 0)
    stride = row_count.to(tl.int64) * CHANNELS
    gradient = tl.zeros(offsets.shape, channel_mean.dtype)
    gradient_sum, product_sum = gradient, gradient
    offsets += stride * (steps - 1)
    for first_step in range(0, steps, UNROLL):
        remaining = tl.full(offsets.shape, steps - first_step, tl.int32)
        inputs = load_steps(pooled, offsets, mask, -stride, remaining, UNROLL)
        step_potentials = load_steps(potentials, offsets, mask, -stride, remaining, UNROLL)
        grad_spikes = load_steps(grad_spike, offsets, mask, -stride, remaining, UNROLL)
        for index in tl.static_range(UNROLL):
            step_mask = mask & (index < remaining)
            gradient = backpropagate_step(
                step_potentials[index], grad_spikes[index], 0, gradient, DECAY, THRESHOLD, WIDTH
            )
            gradient = tl.where(step_mask, gradient, 0)
            tl.store(grad_current + offsets, gradient, step_mask)
            gradient_sum += gradient
            product_sum += gradient * (inputs[index].to(gradient.dtype) - channel_mean)
            offsets -= stride
    store_partials(partials, gradient_sum, product_sum, CHANNELS)


@triton.jit(do_not_specialize=["tile_count"])
def finish_gradients(
    partials: tl.tensor,
    variance: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    tile_count: tl.tensor,
    EPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Store the gradients of one channel's weight and bias."""
    channel = tl.program_id(0)
    gradient_sum, product_sum = sum_partials(partials, tile_count, CHANNELS)
    tl.store(grad_bias + channel, gradient_sum)
    tl.store(grad_weight + channel, product_sum / tl.sqrt(tl.load(variance + channel) + EPS))


@triton.jit(do_not_specialize=["row_count"])
def backpropagate_norm(
    pooled: tl.tensor,
    argmax: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    weight: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    grad_current: tl.tensor,
    grad_x: tl.tensor,
    row_count: tl.tensor,
    TRAINING: tl.constexpr,
    EPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    POOL: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Store the gradient of the input."""
    rows, channels, offsets, mask = locate_tile(row_count, ROW_BLOCK, CHANNELS)
    is_channel = channels < CHANNELS
    inverse_deviation = 1 / tl.sqrt(tl.load(variance + channels, is_channel, 1) + EPS)
    scale = tl.load(weight + channels, is_channel, 0) * inverse_deviation
    gradient = scale * tl.load(grad_current + offsets, mask, 0).to(scale.dtype)
    if TRAINING:
        channel_grad_weight = tl.load(grad_weight + channels, is_channel, 0)
        channel_grad_bias = tl.load(grad_bias + channels, is_channel, 0)
        share = 1 / row_count.to(scale.dtype)
        slope, offset = compute_norm_gradient_terms(
            channel_grad_weight, channel_grad_bias, scale, inverse_deviation, share
        )
        centred = tl.load(pooled + offsets, mask, 0).to(scale.dtype) - tl.load(mean + channels, is_channel, 0)
        gradient += slope * centred + offset
    if POOL == 1:
        tl.store(grad_x + offsets, gradient, mask)
    else:
        maximum_index = tl.load(argmax + offsets, mask, 0)
        for index in tl.static_range(POOL * POOL):
            input_rows, is_inside = locate_window_element(rows, index, HEIGHT, WIDTH, POOL)
            routed = tl.where(maximum_index == index, gradient, 0)
            tl.store(grad_x + input_rows * CHANNELS + channels, routed, mask & is_inside)


@triton.jit
def locate_tile(row_count: tl.tensor, ROWS: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    """Return this program's (ROWS, 1) rows and (1, CHANNEL_BLOCK) channels, and their offsets and mask."""
    tile, channels = locate_program(CHANNELS)
    rows = (tile * ROWS + tl.arange(0, ROWS))[:, None]
    mask = (rows < row_count) & (channels[None, :] < CHANNELS)
    return rows, channels[None, :], rows.to(tl.int64) * CHANNELS + channels[None, :], mask


@triton.jit
def locate_program(CHANNELS: tl.constexpr) -> tl.tuple:
    """Return the index of this program's tile of rows, and its channels."""
    block_count: tl.constexpr = (CHANNELS + CHANNEL_BLOCK - 1) // CHANNEL_BLOCK
    program = tl.program_id(0)
    return program // block_count, program % block_count * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)


@triton.jit
def locate_window_element(
    rows: tl.tensor, INDEX: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, POOL: tl.constexpr
) -> tl.tuple:
    """Return the input row of element `INDEX` of each row's pooling window, and whether it is inside the image."""
    pooled_height: tl.constexpr = (HEIGHT + POOL - 1) // POOL
    pooled_width: tl.constexpr = (WIDTH + POOL - 1) // POOL
    image = rows // (pooled_height * pooled_width)
    y = rows // pooled_width % pooled_height * POOL + INDEX // POOL
    x = rows % pooled_width * POOL + INDEX % POOL
    return (image.to(tl.int64) * HEIGHT + y) * WIDTH + x, (y < HEIGHT) & (x < WIDTH)


@triton.jit
def store_partials(partials: tl.tensor, first: tl.tensor, second: tl.tensor, CHANNELS: tl.constexpr) -> None:
    """Sum two tiles over their rows, into this program's column of the (2, channels, tiles) `partials`."""
    tile, channels = locate_program(CHANNELS)
    tile_count = tl.num_programs(0) // ((CHANNELS + CHANNEL_BLOCK - 1) // CHANNEL_BLOCK)
    tl.store(partials + channels * tile_count + tile, tl.sum(first, 0), channels < CHANNELS)
    tl.store(partials + (CHANNELS + channels) * tile_count + tile, tl.sum(second, 0), channels < CHANNELS)


@triton.jit
def sum_partials(partials: tl.tensor, tile_count: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """Return both totals of the channel whose index is this program's."""
    channel = tl.program_id(0)
    first = tl.zeros([PARTIAL_BLOCK], partials.dtype.element_ty)
    second = first
    for first_tile in range(0, tile_count, PARTIAL_BLOCK):
        tiles = first_tile + tl.arange(0, PARTIAL_BLOCK)
        first += tl.load(partials + channel * tile_count + tiles, tiles < tile_count, 0)
        second += tl.load(partials + (CHANNELS + channel) * tile_count + tiles, tiles < tile_count, 0)
    return tl.sum(first, 0), tl.sum(second, 0)
