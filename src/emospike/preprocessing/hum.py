"""Find mains hum in a mono 16 kHz waveform, and subtract it.

Hum is a set of sinusoids at the multiples of about 50 or 60 Hz, whose phases advance steadily for the whole clip.
Speech has no such component, so subtracting them leaves the speech at the same frequencies intact.
"""

import math
from functools import cache

import numpy as np
import scipy.fft

from emospike.io.audio import SAMPLE_RATE

# A block of 0.1 s holds whole cycles of both mains frequencies, so each harmonic is one bin of its FFT.
BLOCK_LENGTH = SAMPLE_RATE // 10
BIN_HZ = SAMPLE_RATE // BLOCK_LENGTH
MAINS_FREQUENCIES_HZ = (50, 60)
HARMONICS = np.arange(1, 21)
# The deviations from the nominal frequency that are searched.
DEVIATIONS_HZ = np.linspace(-0.2, 0.2, 81)
# The mains frequency drifts, so a longer waveform is processed in equal segments of at most this many samples.
MAX_SEGMENT_LENGTH = 6 * SAMPLE_RATE
# With fewer blocks, a sustained vowel can't be distinguished from hum.
MIN_BLOCK_COUNT = 10
# A harmonic is present if its squared phase coherence exceeds this value divided by the block count. For noise, the
# probability of that is about exp(-value).
MIN_COHERENCE_STATISTIC = 6
MIN_HARMONIC_COUNT = 2


def remove_hum(wave: np.ndarray, min_power_ratio: float) -> np.ndarray:
    """Return `wave` without its mains hum. Hum with under `min_power_ratio` times the power of `wave` remains."""
    segments = np.array_split(wave, math.ceil(len(wave) / MAX_SEGMENT_LENGTH))
    return np.concatenate([_remove_segment_hum(segment, min_power_ratio) for segment in segments])


def _remove_segment_hum(wave: np.ndarray, min_power_ratio: float) -> np.ndarray:
    block_count = len(wave) // BLOCK_LENGTH
    if block_count < MIN_BLOCK_COUNT:
        return wave
    blocks = wave[: block_count * BLOCK_LENGTH].reshape(block_count, BLOCK_LENGTH)
    spectra = scipy.fft.rfft(blocks) * (2 / BLOCK_LENGTH)
    estimates = [_estimate_sinusoids(spectra, nominal_hz) for nominal_hz in MAINS_FREQUENCIES_HZ]
    frequencies, amplitudes = max(estimates, key=lambda estimate: np.linalg.norm(estimate[1]))
    hum_power = np.linalg.norm(amplitudes) ** 2 / 2
    if len(frequencies) < MIN_HARMONIC_COUNT or hum_power <= min_power_ratio * wave.var(dtype=float):
        return wave

    # Each sinusoid is the product of its phase at the start of a block and its waveform within a block.
    block_phasors = _compute_phasors(np.arange(block_count + 1) * BLOCK_LENGTH, frequencies)
    sample_phasors = _compute_phasors(np.arange(BLOCK_LENGTH), frequencies)
    hum = ((block_phasors * amplitudes) @ sample_phasors.T).real.ravel()[: len(wave)]
    return wave - hum.astype(np.float32)


def _estimate_sinusoids(spectra: np.ndarray, nominal_hz: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the frequencies and complex amplitudes of `nominal_hz`'s harmonics in (blocks, bins) `spectra`."""
    values = spectra[:, HARMONICS * nominal_hz // BIN_HZ]
    phases = values / (np.abs(values) + 1e-30)
    corrections = _create_phase_corrections()[: len(values)]
    coherence = np.abs((phases[:, None] * corrections).mean(axis=0)) ** 2
    best = coherence.sum(axis=1).argmax()

    # The median ignores the blocks in which speech dominates a harmonic, and the weighted mean then refines it.
    derotated = values * corrections[:, best]
    median = np.median(derotated.real, axis=0) + 1j * np.median(derotated.imag, axis=0)
    errors = np.abs(derotated - median) ** 2
    weights = 1 / (errors + np.quantile(errors, 0.25, axis=0) + 1e-30)
    # A sinusoid between two bins is attenuated in its bin.
    gains = np.sinc(DEVIATIONS_HZ[best] * HARMONICS / BIN_HZ)
    amplitudes = np.average(derotated, axis=0, weights=weights) / gains
    is_present = coherence[best] * len(values) > MIN_COHERENCE_STATISTIC
    return ((nominal_hz + DEVIATIONS_HZ[best]) * HARMONICS)[is_present], amplitudes[is_present]


@cache
def _create_phase_corrections() -> np.ndarray:
    """Return the (blocks, deviations, harmonics) phasors that undo the rotation which a deviation causes."""
    block_centres = np.arange(0, MAX_SEGMENT_LENGTH, BLOCK_LENGTH) + (BLOCK_LENGTH - 1) / 2
    return _compute_phasors(block_centres, -np.outer(DEVIATIONS_HZ, HARMONICS)).astype(np.complex64)


def _compute_phasors(sample_indices: np.ndarray, frequencies_hz: np.ndarray) -> np.ndarray:
    """Return exp(2πi f t), with the axis of `sample_indices` followed by the axes of `frequencies_hz`."""
    return np.exp(2j * np.pi / SAMPLE_RATE * np.multiply.outer(sample_indices, frequencies_hz))
