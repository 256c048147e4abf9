"""SEEN's temporal path, event by event: a convolution of spikes is a sum of the weights of those that fired.

Spikes are bits, (steps, positions + 1, blocks) of uint64. The last position is the padding, which never fires.
"""

from typing import Any

import numpy as np

from emospike.kernels import equations
from emospike.kernels.cpu.blocks import LANES, from_bits, load, store, to_bits, zeros
from emospike.kernels.cpu.intrinsics import lowest_bit
from emospike.kernels.cpu.jit import inlined, kernel

lif_charge = inlined(equations.lif_charge)


@kernel
def interleave_weights(weights: np.ndarray, packed: np.ndarray) -> None:
    """(blocks, LANES, inputs) → (blocks, inputs, LANES). Eight rows at a time is twice as fast as torch's copy."""
    for block in range(len(weights)):
        for first in range(0, LANES, 8):
            for column in range(weights.shape[2]):
                for row in range(8):
                    packed[block, column, np.uint64(first + row)] = weights[block, np.uint64(first + row), column]


@kernel
def run_stem(padded: np.ndarray, weights: np.ndarray, decay: float, threshold: float, fired: np.ndarray) -> None:
    """(steps, height, width) frames through a (size, size, LANES) kernel at stride 2, into LIF neurons."""
    kernel_size = len(weights)
    output_width = (padded.shape[2] - kernel_size) // 2 + 1
    for position in range(fired.shape[1] - 1):
        top, left = np.uint64(position // output_width * 2), np.uint64(position % output_width * 2)
        v, spiked = zeros(weights), from_bits(np.uint64(0))
        for step in range(len(padded)):
            x = zeros(weights)
            for kernel_row in range(kernel_size):
                row, line = zeros(weights), padded[step, top + np.uint64(kernel_row)]
                for kernel_column in range(kernel_size):
                    row = row + load(weights, (kernel_row, kernel_column)) * line[left + np.uint64(kernel_column)]
                x = x + row
            v = lif_charge(v, spiked, x, decay)
            spiked = v >= threshold
            fired[step, position, 0] = to_bits(spiked)


@inlined
def _add_weight_rows(total: Any, weights: np.ndarray, block: int, first: int, bits: np.uint64) -> Any:
    while bits:
        total = total + load(weights, (block, np.uint64(first + lowest_bit(bits))))
        bits &= bits - np.uint64(1)
    return total


@kernel
def run_layer(
    spikes: np.ndarray,
    taps: np.ndarray,
    weights: np.ndarray,
    decay: float,
    threshold: float,
    sums: np.ndarray,
    fired: np.ndarray,
) -> None:
    """Spikes through (blocks, taps × channels, LANES) weights, into LIF neurons. `taps` lists each position's inputs.

    64 rows of weights at a time serve every position and step, from the first-level cache.
    """
    steps, _, word_count = spikes.shape
    for block in range(len(weights)):
        for position in range(len(taps)):
            for step in range(steps):
                store(sums, (position, step), 0)
        for tap in range(taps.shape[1]):
            for word in range(word_count):
                for position in range(len(taps)):
                    for step in range(steps):
                        bits = spikes[step, taps[position, tap], word]
                        if bits:
                            first_row = (tap * word_count + word) * LANES
                            total = _add_weight_rows(load(sums, (position, step)), weights, block, first_row, bits)
                            store(sums, (position, step), total)
        for position in range(len(taps)):
            v, spiked = zeros(weights), from_bits(np.uint64(0))
            for step in range(steps):
                v = lif_charge(v, spiked, load(sums, (position, step)), decay)
                spiked = v >= threshold
                fired[step, position, block] = to_bits(spiked)
