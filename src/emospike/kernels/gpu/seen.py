"""SEEN's convolutions, on (images, positions, channels) tensors.

Spikes are exact in bfloat16, and a float32 weight is exactly the sum of three bfloat16 terms. So the temporal path
runs on tensor cores with exact products, which are summed in float32.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from emospike.kernels.gpu import jit
from emospike.kernels.gpu.lif import lif_charge

STEM_POSITION_BLOCK = tl.constexpr(64)
STEM_TAP_BLOCK = tl.constexpr(32)
COPY_BLOCK = tl.constexpr(1024)
# Triton's interpreter cannot multiply bfloat16 matrices.
SPIKE_DTYPE = torch.float32 if triton.knobs.runtime.interpret else torch.bfloat16
# With fewer large tiles than this, small ones keep more of the GPU busy.
MIN_LARGE_TILE_COUNT = 64


class Geometry(NamedTuple):
    """A 3 × 3 convolution with a padding of 1. With `skips`, every fourth output row and column, from 2, is omitted."""

    input_side: int
    output_side: int
    stride: int
    skips: bool


class Tiling(NamedTuple):
    """`terms` is how many of a weight's 3 terms one iteration takes: 1 saves registers, and 3 saves iterations."""

    rows: int
    outputs: int
    depth: int
    terms: int
    warps: int
    stages: int


# Each needs under 99 KB of shared memory, the least that an Ampere or later GPU has.
LARGE_TILING = Tiling(rows=128, outputs=128, depth=64, terms=1, warps=8, stages=3)
SMALL_TILING = Tiling(rows=64, outputs=32, depth=64, terms=3, warps=4, stages=4)


def run_stem(events: torch.Tensor, kernels: torch.Tensor, decay: float, threshold: float) -> torch.Tensor:
    """Return (steps, batch, positions, outputs) spikes.

    Both inputs are contiguous float32: (batch, steps, size, size) `events` and (batch, outputs, taps) `kernels`.
    """
    batch_size, step_count, size, _ = events.shape
    _, output_count, tap_count = kernels.shape
    position_count = triton.cdiv(size, 2) ** 2
    spikes = events.new_empty(step_count, batch_size, position_count, output_count, dtype=SPIKE_DTYPE)
    program_count = batch_size * triton.cdiv(position_count, STEM_POSITION_BLOCK.value)
    constants = size, round(tap_count**0.5), output_count, decay, threshold
    arguments = events, kernels, spikes, batch_size, step_count, *constants
    jit.launch_kernel(stem, events.device, program_count, *arguments, num_stages=1, **jit.get_thread_options(4))
    return spikes


def choose_tiling(image_count: int, geometry: Geometry, output_count: int) -> Tiling:
    """Return the tiling for a convolution of `image_count` images into `output_count` channels."""
    tile_count = _count_tiles(image_count * geometry.output_side**2, output_count, LARGE_TILING)
    return LARGE_TILING if tile_count >= MIN_LARGE_TILE_COUNT else SMALL_TILING


def split_weight(weight: torch.Tensor) -> torch.Tensor:
    """Return (3, outputs, taps × channels) terms that sum to the float32 (outputs, channels, 3, 3) `weight`."""
    matrix = weight.permute(0, 2, 3, 1).contiguous().flatten(1)
    terms = matrix.new_empty(3, *matrix.shape, dtype=SPIKE_DTYPE)
    _launch_copy(split_float32, matrix, terms, matrix.numel())
    return terms


def convolve_spikes(spikes: torch.Tensor, terms: torch.Tensor, geometry: Geometry, tiling: Tiling) -> torch.Tensor:
    """Return float32 (..., positions, outputs) currents. `terms` is the result of `split_weight`."""
    output_count = terms.shape[1]
    currents = spikes.new_empty(*spikes.shape[:-2], geometry.output_side**2, output_count, dtype=torch.float32)
    row_count = currents.numel() // output_count
    program_count = _count_tiles(row_count, output_count, tiling)
    constants = *geometry, spikes.shape[-1], output_count, tiling.rows, tiling.outputs, tiling.depth, tiling.terms
    options = jit.get_thread_options(tiling.warps) | {"num_stages": tiling.stages}
    jit.launch_kernel(convolve, spikes.device, program_count, spikes, terms, currents, row_count, *constants, **options)
    return currents


def unfold_patches(x: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Return the (..., output positions, 9 × channels) inputs of each output position."""
    patches = x.new_empty(*x.shape[:-2], geometry.output_side**2, 9 * x.shape[-1])
    _launch_copy(unfold, x, patches, patches.numel(), *geometry, x.shape[-1])
    return patches


def fold_patches(patches: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """The transpose of `unfold_patches`. Each input gathers its terms, so no atomic addition is needed."""
    x = patches.new_empty(*patches.shape[:-2], geometry.input_side**2, patches.shape[-1] // 9)
    _launch_copy(fold, patches, x, x.numel(), *geometry, x.shape[-1])
    return x


def _count_tiles(row_count: int, output_count: int, tiling: Tiling) -> int:
    return triton.cdiv(row_count, tiling.rows) * (output_count // tiling.outputs)


def _launch_copy(kernel: object, source: torch.Tensor, target: torch.Tensor, count: int, *constants: int) -> None:
    program_count = triton.cdiv(count, COPY_BLOCK.value)
    options = jit.get_thread_options(4)
    jit.launch_kernel(kernel, source.device, program_count, source, target, count, *constants, **options)


@triton.jit(do_not_specialize=["batch_size", "steps"])
def stem(
    events: tl.tensor,
    kernels: tl.tensor,
    spikes: tl.tensor,
    batch_size: tl.tensor,
    steps: tl.tensor,
    SIZE: tl.constexpr,
    KERNEL_SIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DECAY: tl.constexpr,
    THRESHOLD: tl.constexpr,
) -> None:
    """Convolve one clip with its own kernel, at a stride of 2, and run one tile of its neurons through all steps."""
    side: tl.constexpr = (SIZE + 1) // 2
    tap_count: tl.constexpr = KERNEL_SIDE * KERNEL_SIDE
    tile_count: tl.constexpr = (side * side + STEM_POSITION_BLOCK - 1) // STEM_POSITION_BLOCK
    clip = (tl.program_id(0) // tile_count).to(tl.int64)
    positions = (tl.program_id(0) % tile_count * STEM_POSITION_BLOCK + tl.arange(0, STEM_POSITION_BLOCK))[:, None]
    outputs = tl.arange(0, OUTPUTS)[None, :]
    kernel = kernels + clip * (OUTPUTS * tap_count)
    potential = tl.zeros([STEM_POSITION_BLOCK, OUTPUTS], tl.float32)
    for step in range(steps):
        image = events + (clip * steps + step) * (SIZE * SIZE)
        current = tl.zeros([STEM_POSITION_BLOCK, OUTPUTS], tl.float32)
        for first_tap in range(0, tap_count, STEM_TAP_BLOCK):
            taps = first_tap + tl.arange(0, STEM_TAP_BLOCK)
            y = positions // side * 2 + taps[None, :] // KERNEL_SIDE - KERNEL_SIDE // 2
            x = positions % side * 2 + taps[None, :] % KERNEL_SIDE - KERNEL_SIDE // 2
            is_inside = (taps[None, :] < tap_count) & (y >= 0) & (y < SIZE) & (x >= 0) & (x < SIZE)
            patches = tl.load(image + (y * SIZE + x), is_inside, 0)
            weights = tl.load(kernel + (outputs * tap_count + taps[:, None]), taps[:, None] < tap_count, 0)
            current = tl.dot(patches, weights, current, input_precision="tf32x3")
        potential = lif_charge(potential, (potential >= THRESHOLD).to(tl.float32), current, DECAY)
        target = spikes + (step * batch_size + clip) * (side * side * OUTPUTS)
        pointers = target + (positions * OUTPUTS + outputs)
        tl.store(pointers, (potential >= THRESHOLD).to(tl.float32), positions < side * side)


@triton.jit
def split_float32(values: tl.tensor, terms: tl.tensor, count: tl.tensor) -> None:
    """Cut each 24-bit significand into three parts of 8 bits."""
    offsets = tl.program_id(0) * COPY_BLOCK + tl.arange(0, COPY_BLOCK)
    remainder = tl.load(values + offsets, offsets < count, 0)
    for index in tl.static_range(3):
        term = (remainder.to(tl.int32, bitcast=True) >> 16 << 16).to(tl.float32, bitcast=True)
        tl.store(terms + index * count + offsets, term, offsets < count)
        remainder -= term


@triton.jit(do_not_specialize=["row_count"])
def convolve(
    spikes: tl.tensor,
    terms: tl.tensor,
    currents: tl.tensor,
    row_count: tl.tensor,
    INPUT_SIDE: tl.constexpr,
    OUTPUT_SIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    SKIPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
    TERM_BLOCK: tl.constexpr,
) -> None:
    """An implicit matrix product, with a row for each output position of each image."""
    depth: tl.constexpr = 9 * CHANNELS
    block_count: tl.constexpr = OUTPUTS // OUTPUT_BLOCK
    rows = (tl.program_id(0) // block_count * ROW_BLOCK + tl.arange(0, ROW_BLOCK))[:, None]
    outputs = (tl.program_id(0) % block_count * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK))[None, :]
    lanes = tl.arange(0, DEPTH_BLOCK)
    total = tl.zeros([ROW_BLOCK, OUTPUT_BLOCK], tl.float32)
    depth_block_count: tl.constexpr = depth // DEPTH_BLOCK
    for iteration in range(3 // TERM_BLOCK * depth_block_count):
        block = iteration % depth_block_count
        tap = block // (CHANNELS // DEPTH_BLOCK)
        channels = block % (CHANNELS // DEPTH_BLOCK) * DEPTH_BLOCK + lanes[None, :]
        input_rows, is_inside = locate_input(rows, tap, INPUT_SIDE, OUTPUT_SIDE, STRIDE, SKIPS)
        inputs = tl.load(spikes + input_rows * CHANNELS + channels, is_inside & (rows < row_count), 0)
        weights = terms + (outputs * depth + block * DEPTH_BLOCK + lanes[:, None])
        for index in tl.static_range(TERM_BLOCK):
            term = 2 - index - iteration // depth_block_count  # the smallest first
            total = tl.dot(inputs, tl.load(weights + term * (OUTPUTS * depth)), total)
    tl.store(currents + rows.to(tl.int64) * OUTPUTS + outputs, total, rows < row_count)


@triton.jit
def unfold(
    x: tl.tensor,
    patches: tl.tensor,
    count: tl.tensor,
    INPUT_SIDE: tl.constexpr,
    OUTPUT_SIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    SKIPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The kernel of `unfold_patches`. `count` is the number of elements of `patches`."""
    vectors, channels, offsets = locate_vectors(CHANNELS)
    input_rows, is_inside = locate_input(vectors // 9, vectors % 9, INPUT_SIDE, OUTPUT_SIDE, STRIDE, SKIPS)
    values = tl.load(x + input_rows * CHANNELS + channels, is_inside & (offsets < count), 0)
    tl.store(patches + offsets, values, offsets < count)


@triton.jit
def fold(
    patches: tl.tensor,
    x: tl.tensor,
    count: tl.tensor,
    INPUT_SIDE: tl.constexpr,
    OUTPUT_SIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    SKIPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The kernel of `fold_patches`. `count` is the number of elements of `x`."""
    input_rows, channels, offsets = locate_vectors(CHANNELS)
    image = (input_rows // (INPUT_SIDE * INPUT_SIDE)).to(tl.int64)
    total = tl.zeros(offsets.shape, tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32)
    for tap in tl.static_range(9):
        row, has_row = locate_reader(input_rows // INPUT_SIDE % INPUT_SIDE, tap // 3, OUTPUT_SIDE, STRIDE, SKIPS)
        column, has_column = locate_reader(input_rows % INPUT_SIDE, tap % 3, OUTPUT_SIDE, STRIDE, SKIPS)
        vectors = ((image * OUTPUT_SIDE + row) * OUTPUT_SIDE + column) * 9 + tap
        mask = has_row & has_column & (offsets < count)
        total += tl.load(patches + vectors * CHANNELS + channels, mask, 0).to(total.dtype)
    tl.store(x + offsets, total, offsets < count)


@triton.jit
def locate_vectors(CHANNELS: tl.constexpr) -> tl.tuple:
    """Return the indices of this program's vectors of channels, the channels, and their offsets."""
    vector_count: tl.constexpr = COPY_BLOCK // CHANNELS
    vectors = (tl.program_id(0) * vector_count + tl.arange(0, vector_count))[:, None]
    channels = tl.arange(0, CHANNELS)[None, :]
    return vectors, channels, vectors.to(tl.int64) * CHANNELS + channels


@triton.jit
def locate_input(
    rows: tl.tensor,
    tap: tl.tensor,
    INPUT_SIDE: tl.constexpr,
    OUTPUT_SIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    SKIPS: tl.constexpr,
) -> tl.tuple:
    """Return the input row that each output row reads through `tap`, and whether it is inside the image."""
    image = (rows // (OUTPUT_SIDE * OUTPUT_SIDE)).to(tl.int64)
    row, column = rows // OUTPUT_SIDE % OUTPUT_SIDE, rows % OUTPUT_SIDE
    if SKIPS:
        row += (row + 1) // 3
        column += (column + 1) // 3
    top, left = row * STRIDE - 1, column * STRIDE - 1
    y, x = top + tap // 3, left + tap % 3
    is_inside = (y >= 0) & (y < INPUT_SIDE) & (x >= 0) & (x < INPUT_SIDE)
    # The corner does not depend on `tap`, so a loop over taps keeps one address for each row.
    corner = image * (INPUT_SIDE * INPUT_SIDE) + (top * INPUT_SIDE + left)
    return corner + (tap // 3 * INPUT_SIDE + tap % 3), is_inside


@triton.jit
def locate_reader(
    coordinate: tl.tensor, TAP: tl.constexpr, OUTPUT_SIDE: tl.constexpr, STRIDE: tl.constexpr, SKIPS: tl.constexpr
) -> tl.tuple:
    """Along one axis, return the output that reads the input at `coordinate` through `TAP`, and whether one does."""
    centre = coordinate + 1 - TAP
    output = centre // STRIDE
    exists = (centre >= 0) & (centre % STRIDE == 0)
    if SKIPS:
        exists &= output % 4 != 2
        output -= (output + 1) // 4
    return output, exists & (output < OUTPUT_SIDE)
