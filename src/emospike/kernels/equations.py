"""SEEN's neuron and batch norm, written once.

Each function is branch-free arithmetic, so it runs unchanged on torch tensors and inside Numba and Triton kernels.
A comparison times a value selects that value or zero.
"""

from typing import Any


def lif_charge(v: Any, spiked: Any, x: Any, decay: Any) -> Any:
    """SEEN's neuron: V ← decay · V · (1 − P) + X, where P is the last step's spike."""
    return (v - spiked * v) * decay + x


def lif_slope(v: Any, threshold: Any, width: Any) -> Any:
    """The surrogate for dP/dV: true (1) where |V − threshold| < width."""
    return (v - threshold < width) & (threshold - v < width)


def lif_gradient(
    v: Any, spiked: Any, slope: Any, spike_gradient: Any, v_gradient: Any, next_v_gradient: Any, decay: Any
) -> Any:
    """Return V's total gradient, from those of this step's outputs and of the next step's V, reset included."""
    carried = next_v_gradient * decay
    return v_gradient + slope * (spike_gradient - carried * v) + (carried - spiked * carried)


def update_running_average(average: Any, value: Any, momentum: Any) -> Any:
    """Return batch norm's next running mean or variance."""
    return average + momentum * (value - average)


def compute_norm_gradient_terms(
    weight_gradient: Any, bias_gradient: Any, scale: Any, inverse_deviation: Any, share: Any
) -> Any:
    """Return `slope` and `offset`: the gradient of batch norm's input x is scale · g + slope · (x − mean) + offset.

    g is the output's gradient. `share` is one input's weight in the batch statistics, or 0 in evaluation mode.
    """
    return -share * scale * inverse_deviation * weight_gradient, -share * scale * bias_gradient
