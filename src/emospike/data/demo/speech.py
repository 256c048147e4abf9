"""Synthesised vowels. People differ in pitch and vocal tract; classes differ in intonation, rate and voice quality."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from scipy.signal import iirpeak, lfilter

from emospike.io.audio import SAMPLE_RATE

SUFFIX = ".wav"
TAKE_COUNT = 5
# Pitch factor, pitch glide within a syllable (octaves), syllables per second, low-pass filter pole, breathiness.
CLASSES = {
    "anger": (1.3, -0.5, 5.5, 0.5, 0.05),
    "happiness": (1.4, 0.5, 4.5, 0.85, 0.02),
    "neutral": (1.0, 0.0, 4.0, 0.93, 0.02),
    "sadness": (0.88, -0.12, 2.6, 0.98, 0.12),
}
VOWEL_FORMANTS = np.array([(730, 1090, 2440), (530, 1840, 2480), (300, 2200, 3000), (570, 840, 2410), (330, 900, 2240)])


class Person(NamedTuple):
    """A speaker's `pitch` in Hz, and the factor by which the vocal tract scales `VOWEL_FORMANTS`."""

    pitch: float
    formant_scale: float


def draw_person(rng: np.random.Generator) -> Person:
    """Return a person with parameters drawn from `rng`."""
    return Person(rng.uniform(100, 220), rng.uniform(0.9, 1.15))


def write(path: Path, person: Person, label: str, rng: np.random.Generator) -> None:
    """Write one 16 kHz utterance of four to six syllables by `person` in the class `label` to `path`."""
    syllables = [_synthesise_syllable(person, label, rng) for _ in range(rng.integers(4, 7))]
    waveform = np.pad(np.concatenate(syllables), SAMPLE_RATE // 10)
    gain = rng.uniform(0.3, 0.8)
    noise = rng.normal(0, 3e-4, len(waveform))
    soundfile.write(path, waveform / np.abs(waveform).max() * gain + noise, SAMPLE_RATE)


def _synthesise_syllable(person: Person, label: str, rng: np.random.Generator) -> np.ndarray:
    pitch_factor, glide, syllable_rate, pole, breathiness = CLASSES[label]
    progress = np.linspace(0, 1, int(SAMPLE_RATE / syllable_rate * rng.uniform(0.85, 1.15)))
    pitch = person.pitch * pitch_factor * 2 ** (glide * (progress - 0.5) + rng.normal(0, 0.06))
    pulses = np.diff(np.floor(np.cumsum(pitch / SAMPLE_RATE)), prepend=0)
    source = lfilter([1], [1, -pole], pulses + breathiness * rng.normal(0, 0.5, len(pulses)))
    formants = rng.choice(VOWEL_FORMANTS) * person.formant_scale
    vowel = np.sum([lfilter(*iirpeak(frequency, 6, SAMPLE_RATE), source) for frequency in formants], axis=0)
    return vowel * np.sin(np.pi * progress) ** 2
