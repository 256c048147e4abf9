"""All steps of a layer of SEEN's LIF neurons, forward and backward, on (steps, neurons) arrays."""

from typing import Any

import numpy as np

from emospike.kernels import equations
from emospike.kernels.cpu.jit import inlined, kernel

lif_charge = inlined(equations.lif_charge)
lif_slope = inlined(equations.lif_slope)
lif_gradient = inlined(equations.lif_gradient)


@kernel
def forward(x: np.ndarray, spikes: np.ndarray, v: np.ndarray, decay: float, threshold: float) -> None:
    """Fill `spikes` and the potentials `v` from the input currents `x`, starting from rest."""
    for neuron in range(x.shape[1]):
        v[0, neuron] = x[0, neuron]
        spikes[0, neuron] = x[0, neuron] >= threshold
    for step in range(1, len(x)):
        for neuron in range(x.shape[1]):
            charge = lif_charge(v[step - 1, neuron], spikes[step - 1, neuron], x[step, neuron], decay)
            v[step, neuron] = charge
            spikes[step, neuron] = charge >= threshold


@kernel
def backward(v: np.ndarray, spike_gradient: np.ndarray, v_gradient: np.ndarray, *neuron: Any) -> None:
    """Turn `v_gradient` into the input's gradient, in place. It has one step more than `v`, of zeros.

    `neuron` is the decay, the threshold and the width of the surrogate gradient.
    """
    for step in range(len(v) - 1, -1, -1):
        _backpropagate_step(v[step], spike_gradient[step], v_gradient[step], v_gradient[step + 1], neuron)


@kernel
def _backpropagate_step(
    v: np.ndarray, spike_gradient: np.ndarray, v_gradient: np.ndarray, next_gradient: np.ndarray, neuron: Any
) -> None:
    """A kernel of its own: inlined, its rows seem to overlap, and LLVM takes the scalar loop."""
    decay, threshold, width = neuron
    for index in range(len(v)):
        slope = lif_slope(v[index], threshold, width)
        v_gradient[index] = lif_gradient(
            v[index],
            v[index] >= threshold,
            slope,
            spike_gradient[index],
            v_gradient[index],
            next_gradient[index],
            decay,
        )
