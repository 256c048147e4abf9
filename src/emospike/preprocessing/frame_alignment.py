"""Align a grid of frames to a waveform's content, so that it does not depend on where the recording starts."""

import numpy as np

# The energy is smoothed by two moving sums of this many samples, which make a triangular window of 32 ms.
SMOOTHING_LENGTH = 256


def align_to_peak(wave: np.ndarray, hop: int) -> np.ndarray:
    """Remove under `hop` leading samples of `wave`, so that its energy peaks at a multiple of `hop`."""
    if len(wave) <= 2 * SMOOTHING_LENGTH + hop:
        return wave
    # The first difference removes any DC offset without a mean, which would depend on the silence.
    energy = np.diff(wave).astype(float) ** 2
    for _ in range(2):
        cumulative = energy.cumsum()
        energy = cumulative[SMOOTHING_LENGTH:] - cumulative[:-SMOOTHING_LENGTH]
    peak_index = int(energy.argmax()) + SMOOTHING_LENGTH + 1
    return wave[peak_index % hop :]
