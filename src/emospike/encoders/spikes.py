"""Spike codes, which convert intensities to spike trains. The fused kernels generate identical trains for both."""

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from emospike.encoders.registry import Encoder, register
from emospike.errors import SampleError
from emospike.utils.randomness import (
    advance_stream,
    count_silent_steps,
    create_presentation_keys,
    get_gap_scale,
    scramble,
    unit_interval,
)

# The phase of a regular train is a fixed-point number, in which this value is one period.
PHASE_PERIOD = 2**23


class SpikeCode(Encoder):
    """Converts intensities on 0..1 to (steps, *shape) spikes. A subclass implements `trains`."""

    max_rate: NonNegativeFloat = 63.75
    """The rate of an intensity of 1. In Hz."""
    time: PositiveFloat = 350.0
    """The duration of the spike trains. In ms."""
    dt: PositiveFloat = 1.0
    """The length of a step. In ms."""
    seed: NonNegativeInt = 0
    """The seed of any random spikes."""

    def __call__(self, sample: np.ndarray) -> np.ndarray:
        intensities = np.asarray(sample, np.float32)
        if not (intensities >= 0).all():
            raise SampleError(f"a spike code needs non-negative intensities, but the minimum is {intensities.min():g}")
        rates = intensities.reshape(1, -1) * np.float32(self.max_rate)
        probabilities = np.minimum(rates * np.float32(self.dt / 1000), 1)
        key = int(create_presentation_keys(self.seed, 0, np.zeros(1))[0])
        return self.trains(probabilities, int(self.time / self.dt), key).reshape(-1, *intensities.shape)

    def trains(self, probabilities: np.ndarray, steps: int, key: int) -> np.ndarray:
        """Return (steps, samples, inputs) boolean spikes for (samples, inputs) spike `probabilities` per step.

        All random numbers must be derived from `key`, and be the same for every sample.
        """
        raise NotImplementedError


@register("poisson")
class Poisson(SpikeCode):
    """An input fires in each step with probability p, so it skips ⌊log u / log(1 − p)⌋ steps before each spike."""

    def trains(self, probabilities: np.ndarray, steps: int, key: int) -> np.ndarray:
        spikes = np.zeros((steps, probabilities.size), bool)
        flat_probabilities = probabilities.ravel()
        # These four arrays have one element for each input that may still fire.
        inputs = np.flatnonzero(flat_probabilities >= 1e-7)
        rng_states = scramble(scramble((inputs % probabilities.shape[1]).astype(np.uint32)) + np.uint32(key))
        gap_scales = get_gap_scale(flat_probabilities[inputs])
        spike_steps = np.full_like(gap_scales, -1)
        while len(inputs):
            rng_states = advance_stream(rng_states)
            uniform = unit_interval((scramble(rng_states) >> 9).astype(np.float32))
            spike_steps += 1 + count_silent_steps(uniform, gap_scales)
            active = np.flatnonzero(spike_steps < steps)
            inputs = inputs[active]
            rng_states = rng_states[active]
            gap_scales = gap_scales[active]
            spike_steps = spike_steps[active]
            spikes[spike_steps.astype(np.intp), inputs] = True
        return spikes.reshape(steps, *probabilities.shape)


@register("regular")
class Regular(SpikeCode):
    """An input fires every 1 / p steps, starting after half a period. The integer phase has no rounding error."""

    def trains(self, probabilities: np.ndarray, steps: int, key: int) -> np.ndarray:
        increment = (probabilities * PHASE_PERIOD).astype(np.int32)
        phase = np.full(probabilities.shape, PHASE_PERIOD // 2 - 1, np.int32)
        spikes = np.empty((steps, *probabilities.shape), bool)
        for step_spikes in spikes:
            phase = (phase & (PHASE_PERIOD - 1)) + increment
            np.greater_equal(phase, PHASE_PERIOD, out=step_spikes)
        return spikes
