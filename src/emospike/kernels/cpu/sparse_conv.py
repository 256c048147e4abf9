"""A convolution that visits only the inputs that are not zero.

A sample is flat, with its channels last. `runs` has, for each output position and kernel row, the first input
position, the one after the last, and what to subtract from an input's index to get its row of weights.
"""

import numpy as np

from emospike.kernels.cpu.blocks import load, store, zeros
from emospike.kernels.cpu.jit import kernel


@kernel
def list_nonzero_inputs(x: np.ndarray, indices: np.ndarray, starts: np.ndarray) -> int:
    """Fill `indices` with the nonzero inputs, and `starts` with each position's offset there. Return their count."""
    count, position_count = np.uint64(0), starts.shape[1] - 1
    channels = x.shape[1] // position_count
    for sample in range(len(x)):
        for position in range(position_count):
            starts[sample, position] = count
            for index in range(np.uint64(position * channels), np.uint64((position + 1) * channels)):
                indices[count] = index
                count += np.uint64(x[sample, index] != 0)
        starts[sample, position_count] = count
    return int(count)


@kernel
def convolve(
    x: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    runs: np.ndarray,
    weights: np.ndarray,
    y: np.ndarray,
    is_backward: bool,
) -> None:
    """Compute (samples, positions, blocks, LANES) `y` from (rows, blocks, LANES) `weights`.

    With `is_backward`, `y` holds the output's gradient, and the weights' gradient is added to `weights`.
    """
    for sample in range(len(x)):
        for position in range(len(runs)):
            for block in range(weights.shape[1]):
                total = load(y, (sample, position, block)) if is_backward else zeros(weights)
                for run in range(runs.shape[1]):
                    first, last, offset = runs[position, run, 0], runs[position, run, 1], runs[position, run, 2]
                    for entry in range(np.uint64(starts[sample, first]), np.uint64(starts[sample, last])):
                        value, row = x[sample, indices[entry]], np.uint64(np.int64(indices[entry]) - offset)
                        if is_backward:
                            store(weights, (row, block), load(weights, (row, block)) + total * value)
                        else:
                            total = total + load(weights, (row, block)) * value
                if not is_backward:
                    store(y, (sample, position, block), total)
