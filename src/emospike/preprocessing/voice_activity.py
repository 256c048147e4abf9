"""Rule-based voice activity detection for mono 16 kHz waveforms.

Syllables last longer than a knock and are less stationary than a beep. Unlike bursts of noise, they have a pitch or,
when whispered or reverberant, a spectrum whose shape keeps changing.

`exporters.onnx_speech_crop` has the same rules as an ONNX graph.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import scipy.fft
from scipy import ndimage

from emospike.io.audio import SAMPLE_RATE, WINDOW, iterate_power_spectra

# The samples from one frame to the next: 16 ms.
HOP_LENGTH = 256
# The FFT bins from 60 to 4,000 Hz, a range that every recording of speech has energy in.
SPEECH_BINS = slice(2, 128)
# Indices into `SPEECH_BINS` of bands that are about as wide as formants.
BAND_EDGES = [0, 7, 14, 22, 32, 44, 60, 80, 102]
CANDIDATE_PITCHES_HZ = np.geomspace(70, 700, 80)

# Noise seldom exceeds these values of `_compute_harmonicity` and `_compute_spectral_variation`.
HARMONICITY_THRESHOLD = 0.33
VARIATION_THRESHOLD = 0.033

MIN_SYLLABLE_FRAMES = 3
MIN_PHRASE_FRAMES = 5
MAX_SYLLABLE_GAP_FRAMES = 19
# A sound with less than this fraction of the energy of the loudest syllable within the radius is another speaker's.
MIN_RELATIVE_ENERGY = 10**-2.5
CONTEXT_RADIUS_FRAMES = 90
# How far consonants and echoes may extend before the first syllable and after the last, and the longest gap in them.
MAX_LEAD_FRAMES = 25
MAX_TAIL_FRAMES = 35
MAX_MARGIN_GAP_FRAMES = 8


class Voicing(NamedTuple):
    """The analysis of a waveform, with one row for each frame."""

    # (frames,): the energy above the background, and whether the frame is part of a syllable.
    energy: np.ndarray
    is_speech: np.ndarray
    # (frames, bins): the magnitude spectrum, and the power above the background.
    magnitude: np.ndarray
    foreground_power: np.ndarray

    def is_pitched(self, frames: np.ndarray) -> bool:
        """Return whether at least three of the sorted indices `frames` have a harmonic spectrum."""
        span = slice(frames[0], frames[-1] + 1)
        harmonicity = _compute_harmonicity(self.magnitude[span], self.foreground_power[span])
        return (harmonicity[frames - frames[0]] > HARMONICITY_THRESHOLD).sum() > 2


def detect_voicing(wave: np.ndarray) -> Voicing:
    """Return the `Voicing` of `wave`, with one frame every `HOP_LENGTH` samples."""
    if not np.ptp(wave):
        zeros = np.zeros(len(wave) // HOP_LENGTH + 1)
        return Voicing(zeros, np.zeros(len(zeros), bool), zeros, zeros)

    power = np.concatenate([block[:, SPEECH_BINS].copy() for block in iterate_power_spectra(wave, HOP_LENGTH)])
    total_power = power.sum(axis=1)
    magnitude = np.sqrt(power)
    background = _estimate_background(power)
    foreground_power = np.maximum(power - background, 0)
    energy = foreground_power.sum(axis=1)

    bin_thresholds = np.maximum(3e-4 * foreground_power.max(axis=1, keepdims=True), background)
    is_broadband = (foreground_power > bin_thresholds).sum(axis=1) >= 10
    later_energy = np.pad(energy[3:], (0, min(3, len(energy))))
    is_sustained = later_energy > 0.4 * energy
    is_audible = energy > 0.3 * total_power
    is_candidate = is_broadband & is_sustained & is_audible & ~_detect_stationary_frames(magnitude, total_power)
    is_syllable = ndimage.binary_opening(is_candidate, np.ones(MIN_SYLLABLE_FRAMES))
    is_syllable &= energy > compute_energy_floor(energy, is_syllable)

    voicing = Voicing(energy, np.zeros(len(energy), bool), magnitude, foreground_power)
    for phrase in find_runs(is_syllable, MAX_SYLLABLE_GAP_FRAMES):
        if len(phrase) >= MIN_PHRASE_FRAMES:
            variation = _compute_spectral_variation(foreground_power[phrase[0] : phrase[-1] + 1])
            voicing.is_speech[phrase] = variation > VARIATION_THRESHOLD or voicing.is_pitched(phrase)
    return voicing


def compute_energy_floor(energy: np.ndarray, is_speech: np.ndarray) -> np.ndarray:
    """Return, for each frame, the `energy` below which a sound is not part of the nearby `is_speech` frames."""
    speech_energy = _remove_transients(energy) * is_speech
    return MIN_RELATIVE_ENERGY * ndimage.maximum_filter1d(speech_energy, 2 * CONTEXT_RADIUS_FRAMES + 1)


def find_runs(mask: np.ndarray, max_gap: int) -> list[np.ndarray]:
    """Return the indices where `mask` is true, split wherever two consecutive indices differ by over `max_gap`."""
    indices = np.flatnonzero(mask)
    if not len(indices):
        return []
    return np.split(indices, np.flatnonzero(np.diff(indices) > max_gap) + 1)


def crop_speech(wave: np.ndarray) -> np.ndarray | None:
    """Return `wave` from just before its first syllable to just after its last, or None if it has no speech.

    Sounds that are louder than the speech are attenuated.
    """
    energy, is_speech, *_ = detect_voicing(wave)
    if not is_speech.any():
        return None
    peak_energy = 2 * ndimage.maximum_filter1d(_remove_transients(energy), 7)[is_speech].max()
    min_energy = min(MIN_RELATIVE_ENERGY * peak_energy, energy[is_speech].max())
    frames = np.flatnonzero(is_speech & (energy >= min_energy))

    lead_energy = energy[: frames[0]][::-1][:MAX_LEAD_FRAMES]
    tail_energy = energy[frames[-1] + 1 :][:MAX_TAIL_FRAMES]
    first = frames[0] - _count_margin_frames(lead_energy / peak_energy)
    last = frames[-1] + _count_margin_frames(tail_energy / peak_energy)
    speech = wave[first * HOP_LENGTH : (last + 1) * HOP_LENGTH]
    return _limit_energy(speech, energy[first : last + 1], 2 * peak_energy)


def _limit_energy(wave: np.ndarray, energy: np.ndarray, max_energy: float) -> np.ndarray:
    """Attenuate `wave` around the frames whose `energy` exceeds `max_energy`."""
    gains = np.sqrt(max_energy / np.maximum(ndimage.maximum_filter1d(energy, 3), max_energy))
    if gains.min() < 1:
        sample_gains = np.interp(np.arange(len(wave)) / HOP_LENGTH, np.arange(len(gains)), gains)
        return wave * sample_gains.astype(np.float32)
    return wave


def _remove_transients(energy: np.ndarray) -> np.ndarray:
    """Remove the peaks that last under five frames."""
    return ndimage.grey_opening(energy, 5)


def _count_margin_frames(relative_energy: np.ndarray) -> int:
    """Count the frames before the first sound that is louder than the speech or separated from it by a gap.

    `relative_energy` is relative to the speech's peak, and ordered away from the speech.
    """
    gap_length = 0
    for index, energy in enumerate(relative_energy.tolist()):
        is_audible = energy > MIN_RELATIVE_ENERGY
        if energy > 2 or (is_audible and gap_length >= MAX_MARGIN_GAP_FRAMES):
            return max(index - 2, 0)
        gap_length = 0 if is_audible else gap_length + 1
    return len(relative_energy)


def _estimate_background(power: np.ndarray) -> np.ndarray:
    """Return, for each bin, a power that stationary noise seldom exceeds. Digital silence is ignored."""
    total_power = power.sum(axis=1)
    smoothed = ndimage.uniform_filter1d(power, 3, axis=0)[total_power >= 1e-9 * total_power.max()]
    rank = len(smoothed) // 7
    background = 4 * np.partition(smoothed, rank, axis=0)[rank] + 1e-12
    # In speech with few pauses, that quantile measures the voice. The quietest frames then give an upper bound.
    quiet_power = np.sort(smoothed.sum(axis=1))[len(smoothed) // 50]
    return background * min(1, 6 * quiet_power / background.sum())


def _detect_stationary_frames(magnitude: np.ndarray, total_power: np.ndarray) -> np.ndarray:
    """Return a mask of the frames in or next to an interval whose power and spectrum are almost constant."""
    unit_spectra = magnitude / np.sqrt(total_power + 1e-20)[:, None]
    similarity = (unit_spectra[2:] * unit_spectra[:-2]).sum(axis=1)
    cosine_distance = np.pad(1 - similarity, 1, constant_values=1)[: len(total_power)]
    has_constant_power = ndimage.maximum_filter1d(total_power, 3) < 1.06 * ndimage.minimum_filter1d(total_power, 3)
    is_stationary = (cosine_distance < 3e-4) | (has_constant_power & (cosine_distance < 4e-3))
    return ndimage.maximum_filter1d(is_stationary, 3)


def _compute_spectral_variation(foreground_power: np.ndarray) -> float:
    """Return how much the spectrum's shape deviates from its mean over time, on 0..1."""
    band_power = np.add.reduceat(foreground_power, BAND_EDGES, axis=1)
    band_power = ndimage.uniform_filter1d(band_power, 5, axis=0).clip(0)
    # Weak bands are amplified, or the lowest band would dominate.
    shapes = np.sqrt(band_power / np.sqrt(band_power.mean(axis=0) + 1e-4 * band_power.mean()))
    return float(1 - np.linalg.norm(shapes.sum(axis=0)) ** 2 / np.linalg.norm(shapes, axis=1).sum() ** 2)


def _compute_harmonicity(magnitude: np.ndarray, foreground_power: np.ndarray) -> np.ndarray:
    """Return, for each frame, how well the spectrum's ripple above the background fits one pitch for three frames."""
    smoothing, emphasis, combs = create_harmonicity_tables()
    weights = np.sqrt(np.sqrt(foreground_power) @ smoothing) * emphasis
    ripple = np.minimum(magnitude / (magnitude @ smoothing + 1e-9), 3) - 1
    scores = (ripple * weights) @ combs / (weights.sum(axis=1, keepdims=True) + 1e-12)
    # In the previous and next frame, the pitch may differ by one candidate.
    adjacent_scores = np.maximum(np.maximum(scores[:, :-2], scores[:, 2:]), scores[:, 1:-1])
    adjacent_scores = np.pad(adjacent_scores, ((1, 1), (0, 0)))
    return (adjacent_scores[:-2] + scores[:, 1:-1] + adjacent_scores[2:]).max(axis=1) / 3


@cache
def create_harmonicity_tables() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a (bins, bins) smoothing matrix, (bins,) weights, and a (bins, pitches) matrix of comb filters."""
    frequencies = scipy.fft.rfftfreq(WINDOW, 1 / SAMPLE_RATE)[SPEECH_BINS]
    triangles = np.maximum(1 - np.abs(frequencies - frequencies[:, None]) / 400, 0)
    smoothing = triangles / triangles.sum(axis=0)
    # Low harmonics count most, because a changing pitch blurs them least.
    emphasis = 1 / (1 + (frequencies / 1200) ** 2)
    combs = np.cos(2 * np.pi * frequencies[:, None] / CANDIDATE_PITCHES_HZ)
    return smoothing.astype(np.float32), emphasis.astype(np.float32), combs.astype(np.float32)
