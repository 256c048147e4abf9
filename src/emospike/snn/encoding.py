"""Fast replacements for BindsNET's `poisson` and `bernoulli` encoders, with the same signatures and spike statistics.

They follow `torch.manual_seed`, but do not draw the same spikes as BindsNET's do from the same seed.
"""

import math
from typing import Any

import numpy as np
import torch
from bindsnet import encoding as bindsnet_encoding

from emospike.errors import EmospikeError
from emospike.kernels.cpu import spike_trains

__all__ = ["BernoulliEncoder", "PoissonEncoder", "bernoulli", "poisson"]

# Below this mean probability, a random number for each spike is faster than one for each trial.
MAX_SPARSE_PROBABILITY = 0.025


def poisson(
    datum: torch.Tensor,
    time: float,
    dt: float = 1.0,
    device: torch.device | str = "cpu",
    approx: bool = False,
    **kwargs: Any,
) -> torch.Tensor:
    """Encode rates in Hz as uint8 spikes of shape (`time` / `dt`, *`datum`.shape) on `device`.

    As in BindsNET, the intervals between spikes are Poisson-distributed numbers of steps, and at least 1. The trains
    are therefore more regular than a Poisson process. `approx` gives independent trials, as BindsNET's does.
    """
    step_count = _count_steps(time, dt)
    rates, max_rate = _flatten_intensities(datum, device)
    if approx:
        # BindsNET fires where |x| ** exponent < 0.6, for a standard normal x.
        exponents = (rates * 0.11 + 5) / 50
        spikes = _draw_bernoulli(torch.erf(0.6 ** (1 / exponents) / math.sqrt(2)), step_count)
    elif rates.is_cpu:
        spikes = _draw_intervals_with_kernel(rates, step_count, 1000 / dt)
    else:
        spikes = _draw_intervals_with_torch(rates, step_count, 1000 / dt, max_rate)
    return spikes.view(step_count, *datum.shape)


def bernoulli(
    datum: torch.Tensor, time: float | None = None, dt: float = 1.0, device: torch.device | str = "cpu", **kwargs: Any
) -> torch.Tensor:
    """Encode intensities as uint8 spikes of shape (`time` / `dt`, *`datum`.shape) on `device`.

    An input fires in each step with probability `max_prob` (a keyword, by default 1) times its intensity. Intensities
    are first divided by their maximum if that exceeds 1; unlike BindsNET's, this leaves `datum` unchanged. Without
    `time` there is one step, and no time axis.
    """
    max_probability = kwargs.get("max_prob", 1.0)
    if not 0 <= max_probability <= 1:
        raise EmospikeError(f"max_prob must be between 0 and 1, but is {max_probability}")
    step_count = 1 if time is None else _count_steps(time, dt)
    intensities, max_intensity = _flatten_intensities(datum, device)
    if max_intensity == math.inf:
        raise EmospikeError("datum must be finite, but its maximum is inf")
    spikes = _draw_bernoulli(intensities / max(max_intensity, 1) * max_probability, step_count)
    return spikes.view(datum.shape if time is None else (step_count, *datum.shape))


class PoissonEncoder(bindsnet_encoding.PoissonEncoder):
    """A callable that applies `poisson` with these arguments."""

    def __init__(self, time: float, dt: float = 1.0, approx: bool = False, **kwargs: Any) -> None:
        super().__init__(time, dt=dt, approx=approx, **kwargs)
        self.enc = poisson


class BernoulliEncoder(bindsnet_encoding.BernoulliEncoder):
    """A callable that applies `bernoulli` with these arguments."""

    def __init__(self, time: float, dt: float = 1.0, **kwargs: Any) -> None:
        super().__init__(time, dt=dt, **kwargs)
        self.enc = bernoulli


def _count_steps(time: float, dt: float) -> int:
    if not (dt > 0 and 0 <= time < math.inf):
        raise EmospikeError(f"time must be finite and non-negative, and dt positive, but time={time} and dt={dt}")
    return int(time / dt)


def _flatten_intensities(datum: torch.Tensor, device: torch.device | str) -> tuple[torch.Tensor, float]:
    """Return `datum` as a contiguous float32 vector on `device`, and its maximum."""
    if not isinstance(datum, torch.Tensor):
        raise EmospikeError(f"datum must be a torch.Tensor, but is a {type(datum).__name__}")
    values = datum.detach().reshape(-1).float().contiguous()
    minimum, maximum = map(float, values.aminmax()) if len(values) else (0.0, 0.0)
    if not minimum >= 0:
        raise EmospikeError(f"datum must be non-negative, but its minimum is {minimum:g}")
    return values.to(device), maximum


def _draw_key() -> int:
    return int(torch.randint(2**32, (), device="cpu"))


def _draw_bernoulli(probabilities: torch.Tensor, step_count: int) -> torch.Tensor:
    shape = step_count, len(probabilities)
    if not probabilities.is_cpu:
        return (torch.rand(shape, device=probabilities.device) < probabilities).view(torch.uint8)
    values = probabilities.numpy()
    spikes = np.zeros(shape, np.uint8)
    if values.sum() < MAX_SPARSE_PROBABILITY * len(values):
        spike_trains.draw_sparse_bernoulli(spikes, values, _draw_key())
    else:
        spike_trains.draw_dense_bernoulli(spikes, values, _draw_key(), np.empty(len(values), np.uint32))
    return torch.from_numpy(spikes)


def _draw_intervals_with_kernel(rates: torch.Tensor, step_count: int, steps_per_second: float) -> torch.Tensor:
    spikes = np.zeros((step_count, len(rates)), np.uint8)
    table = np.empty(step_count + 1 + spike_trains.TABLE_BLOCK, np.int32)
    spike_trains.draw_poisson_intervals(spikes, rates.numpy(), float(steps_per_second), _draw_key(), table)
    return torch.from_numpy(spikes)


def _draw_intervals_with_torch(
    rates: torch.Tensor, step_count: int, steps_per_second: float, max_rate: float
) -> torch.Tensor:
    """For any device. It draws only as many intervals as an input at `max_rate` can need."""
    # Intervals whose means add up to this end after the last step, with a probability above 1 − 1e-12.
    horizon = step_count + 8 * math.sqrt(step_count) + 32
    interval_count = math.ceil(min(step_count, horizon * max_rate / steps_per_second))
    means = (steps_per_second / rates.abs()).clamp_(max=2 * horizon)  # `abs` is for a rate of −0
    intervals = torch.poisson(means.expand(interval_count, -1)).long().clamp_(min=1)
    # Row t + 1 is step t, and the last row takes the spikes that come too late.
    rows = intervals.cumsum_(0).clamp_(max=step_count + 1)
    spikes = torch.zeros(step_count + 2, len(rates), dtype=torch.uint8, device=rates.device)
    return spikes.scatter_(0, rows, 1)[1:-1]
