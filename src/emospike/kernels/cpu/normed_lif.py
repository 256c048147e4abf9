"""Batch norm and LIF neurons together, a sample at a time, so that what lies between them never leaves the cache.

`x` is (steps, samples, neurons). `affine` is (2, neurons): each neuron's scale and shift. `scratch` holds five
(steps + 1, neurons) arrays. `neuron` is the decay, the threshold and the width of the surrogate gradient.
"""

from typing import Any

import numpy as np

from emospike.kernels.cpu import lif
from emospike.kernels.cpu.jit import kernel

# The arrays of `scratch`.
CURRENTS, SPIKES, POTENTIALS, SPIKE_GRADIENT, POTENTIAL_GRADIENT = range(5)


@kernel
def add_moments(x: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    """Add to `sums` each neuron's sum of `weights` and of `weights * x`, which are (rows, neurons)."""
    for row in range(len(x)):
        for index in range(x.shape[1]):
            sums[0, index] += weights[row, index]
            sums[1, index] += weights[row, index] * x[row, index]


@kernel
def forward(x: np.ndarray, affine: np.ndarray, scratch: np.ndarray, spikes: np.ndarray, neuron: Any) -> None:
    """Fill `spikes`, which has the shape of `x`."""
    for sample in range(x.shape[1]):
        _run_sample(x, sample, affine, scratch, neuron)
        for step in range(len(x)):
            _copy_row(scratch[SPIKES, step], spikes[step, sample])


@kernel
def backward(
    x: np.ndarray,
    affine: np.ndarray,
    scratch: np.ndarray,
    spike_gradient: Any,
    current_gradient: Any,
    sums: Any,
    neuron: Any,
) -> None:
    """Fill `current_gradient` from `spike_gradient`, and add its moments with `x` to the (2, neurons) `sums`.

    The potentials are recomputed, which is quicker than loading them.
    """
    steps = len(x)
    for sample in range(x.shape[1]):
        _run_sample(x, sample, affine, scratch, neuron)
        scratch[POTENTIAL_GRADIENT] = 0
        for step in range(steps):
            _copy_row(spike_gradient[step, sample], scratch[SPIKE_GRADIENT, step])
        lif.backward(scratch[POTENTIALS, :steps], scratch[SPIKE_GRADIENT, :steps], scratch[POTENTIAL_GRADIENT], *neuron)
        for step in range(steps):
            _copy_row(scratch[POTENTIAL_GRADIENT, step], current_gradient[step, sample])
            add_moments(x[step, sample : sample + 1], scratch[POTENTIAL_GRADIENT, step : step + 1], sums)


@kernel
def backpropagate_norm(x: np.ndarray, terms: np.ndarray, gradient: np.ndarray) -> None:
    """Turn the current's `gradient` into that of `x`, in which it is linear. Both are (rows, neurons)."""
    for row in range(len(x)):
        for index in range(x.shape[1]):
            gradient[row, index] = (
                terms[0, index] * gradient[row, index] + terms[1, index] * x[row, index] + terms[2, index]
            )


@kernel
def _run_sample(x: np.ndarray, sample: int, affine: np.ndarray, scratch: np.ndarray, neuron: Any) -> None:
    for step in range(len(x)):
        for index in range(x.shape[2]):
            scratch[CURRENTS, step, index] = x[step, sample, index] * affine[0, index] + affine[1, index]
    lif.forward(scratch[CURRENTS, : len(x)], scratch[SPIKES], scratch[POTENTIALS], neuron[0], neuron[1])


@kernel
def _copy_row(source: np.ndarray, target: np.ndarray) -> None:
    for index in range(len(source)):
        target[index] = source[index]
