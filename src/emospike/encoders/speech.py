"""Encoders for mono 16 kHz waveforms. The spectrograms have shape (bands, frames), and do not depend on loudness."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal, Self

import numpy as np
import scipy.fft
import scipy.ndimage
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from emospike.data.modalities import SPEECH
from emospike.data.samples import decode_sample
from emospike.encoders.registry import Encoder, register
from emospike.errors import NoDetectionError, SampleError
from emospike.io.audio import SAMPLE_RATE, WINDOW, iterate_power_spectra
from emospike.preprocessing import voice_activity
from emospike.preprocessing.frame_alignment import align_to_peak
from emospike.preprocessing.hum import remove_hum
from emospike.preprocessing.silero import contains_speech
from emospike.preprocessing.voice_activity import crop_speech

# The samples from one frame to the next: 10 ms.
HOP_LENGTH = 160
# At most this many training samples are checked to decide whether a corpus is speech.
MAX_CHECKED_SAMPLES = 24
MAX_FRAGMENT_SECONDS = 1
MIN_FREQUENCY_HZ = 50
MAX_FREQUENCY_HZ = 7600
MFCC_BAND_COUNT = 64
# Averages each cell of a mel spectrogram over 3 bands and 5 frames.
SMOOTHING_KERNEL = np.outer([1, 2, 1], [1, 2, 2, 2, 1]) / 32


@register("dehum")
class Dehum(Encoder):
    """Subtracts mains hum: steady harmonics of 50 or 60 Hz, within 0.2 Hz. A waveform without hum is unchanged."""

    modality = "speech"
    floor: PositiveFloat = 25.0
    """Hum that lies this far under the clip's power is not removed. In dB."""

    def __call__(self, sample: np.ndarray) -> np.ndarray:
        return remove_hum(sample, 10 ** (-self.floor / 10))


@register("speech-crop")
class SpeechCrop(Encoder):
    """Crops a waveform to its speech, removing the silence, clicks, beeps and knocks before and after it."""

    modality = "speech"
    missing: Literal["refuse", "whole"] | None = None
    """What to do with a sound that holds no speech. By default it is refused, unless many training samples are such."""
    detector: Literal["silero", "rules"] = "silero"
    """What decides whether a sound holds speech: the trained `silero` network, or the `rules` that find its ends."""
    anchor: bool = False
    """Whether frames are aligned to the peak of the energy, and not to the first sample, which trimming moves."""

    def __call__(self, sample: np.ndarray) -> np.ndarray:
        wave = align_to_peak(sample, voice_activity.HOP_LENGTH) if self.anchor else sample
        speech = crop_speech(wave)
        is_accepted = self.missing == "whole" or self._is_speech(wave, speech)
        if not is_accepted and len(wave) < len(sample):
            # A borderline clip passes the detector on some frame grids only, so it gets a second one.
            is_accepted = self._is_speech(sample, crop_speech(sample))
        if not is_accepted:
            raise NoDetectionError("no speech found; to label other sounds, train with speech-crop.missing=whole")
        return wave if speech is None else speech

    def _is_speech(self, wave: np.ndarray, cropped: np.ndarray | None) -> bool:
        """Return whether `wave` is speech. `cropped` is the result of `crop_speech(wave)`."""
        if self.detector == "rules":
            return cropped is not None
        if cropped is not None and contains_speech(cropped):
            return True
        # `crop_speech` needs a pause to estimate the background, and a short fragment has none.
        return len(wave) <= MAX_FRAGMENT_SECONDS * SAMPLE_RATE and contains_speech(wave, is_fragment=True)

    def make_lenient(self) -> Self:
        return self.model_copy(update={"missing": "whole"})

    def adapt_to(self, samples: Sequence[Any]) -> Self:
        if self.missing:
            return self
        detections = []
        for sample in samples[:: len(samples) // MAX_CHECKED_SAMPLES + 1]:
            with suppress(SampleError):
                wave = decode_sample(sample, SPEECH)
                detections.append(self._is_speech(wave, crop_speech(wave)))
        is_speech_corpus = sum(detections) >= 0.7 * len(detections)
        return self.model_copy(update={"missing": "refuse" if is_speech_corpus else "whole"})


@register("log-mel")
class LogMel(Encoder):
    """A mel spectrogram that is robust to background noise, in bels above a floor.

    `denoise` times each band's background is subtracted, and values `floor` dB below the mean are compressed to near 0.
    Leading and trailing frames that are `trim` dB below the loudest are removed. With `crowd`, so are those that are
    not `crowd` times as loud as the clip's quiet frames, such as other people's speech.
    """

    modality = "speech"
    bands: int = Field(64, ge=8, le=96)
    """How many mel bands lie between 50 and 7,600 Hz."""
    denoise: NonNegativeFloat = 4.0
    """How many times each band's background is subtracted."""
    floor: PositiveFloat = 18.0
    """Values that are more than this below the mean are clipped. In dB."""
    trim: PositiveFloat = 22.0
    """Frames at either end that are more than this below the loudest are removed. In dB."""
    crowd: NonNegativeFloat = 0.0
    """Ends that are not this many times as loud as the clip's quiet moments are cut; 0 keeps them."""
    anchor: bool = False
    """Whether frames are aligned to the peak of the energy, and not to the first sample, which trimming moves."""

    def __call__(self, sample: np.ndarray) -> np.ndarray:
        if self.anchor:
            sample = align_to_peak(sample, HOP_LENGTH)
        noisy_mel = _compute_mel_spectrogram(sample, self.bands)
        mel = _subtract_background(noisy_mel, self.denoise)

        energy = mel.sum(axis=0)
        min_energy = energy.max() * 10 ** (-self.trim / 10)
        frames = np.flatnonzero(energy >= min_energy)
        start, stop = _find_foreground_interval(noisy_mel.sum(axis=0), self.crowd, min_energy)
        foreground_frames = frames[(start <= frames) & (frames < stop)]
        if len(foreground_frames):
            frames = foreground_frames

        mel = mel[:, frames[0] : frames[-1] + 1]
        floor_power = mel.mean() * 10 ** (-self.floor / 10)
        return np.log10(1 + mel / floor_power)


@register("mfcc")
class Mfcc(Encoder):
    """librosa's MFCCs, every 10 ms. With `frames`, the clip is truncated or padded with silence to that length."""

    modality = "speech"
    coefficients: int = Field(40, ge=1, le=64)
    """How many coefficients a frame has."""
    frames: PositiveInt | None = None
    """The length to which a clip is cut or padded; `null` keeps its own. In frames of 10 ms."""
    denoise: NonNegativeFloat = 0.0
    """How many times each band's background is subtracted."""

    def __call__(self, sample: np.ndarray) -> np.ndarray:
        import librosa

        mel = _subtract_background(_compute_mel_spectrogram(sample, MFCC_BAND_COUNT), self.denoise)
        if self.frames:
            mel = librosa.util.fix_length(mel, size=self.frames)
        return librosa.feature.mfcc(S=librosa.power_to_db(mel), n_mfcc=self.coefficients)


def _compute_mel_spectrogram(wave: np.ndarray, band_count: int) -> np.ndarray:
    filters = create_mel_filters(band_count)
    return np.concatenate([filters @ block.T for block in iterate_power_spectra(wave, HOP_LENGTH)], axis=1)


@cache
def create_mel_filters(band_count: int) -> np.ndarray:
    """Return triangular filters evenly spaced on the HTK mel scale. librosa has them, but takes seconds to import."""
    edges = np.geomspace(MIN_FREQUENCY_HZ + 700, MAX_FREQUENCY_HZ + 700, band_count + 2) - 700
    frequencies = scipy.fft.rfftfreq(WINDOW, 1 / SAMPLE_RATE)
    filters = [np.interp(frequencies, edges[band : band + 3], [0, 1, 0]) for band in range(band_count)]
    return np.array(filters, np.float32)


def _find_foreground_interval(energy: np.ndarray, ratio: float, min_energy: float) -> tuple[int, int]:
    """Return the start and stop of the frames whose `energy` most exceeds `ratio` times that of the quiet frames.

    Returns all frames if that threshold is at most `min_energy`.
    """
    smoothed = scipy.ndimage.uniform_filter1d(energy, 15).clip(0) + 1e-20
    quiet_energy = np.sort(smoothed)[len(smoothed) // 5]
    threshold = min(ratio * quiet_energy, 0.15 * smoothed.max())
    if threshold <= min_energy:
        return 0, len(energy)
    # The maximum subarray of the scores, which are clipped so that a pause costs less than a syllable gains.
    scores = np.log(smoothed / threshold).clip(-0.5, 2)
    cumulative = np.append(0, scores.cumsum())
    stop = int((cumulative - np.minimum.accumulate(cumulative)).argmax())
    start = int(cumulative[: stop + 1].argmin())
    return start - 3, stop + 3


def _subtract_background(mel: np.ndarray, factor: float) -> np.ndarray:
    """Attenuate each cell of `mel` by the fraction of its local power that `factor` times the background explains.

    The background is each band's 10th percentile. The gain has a lower bound, so that a stationary sound remains.
    """
    local_power = scipy.ndimage.correlate(mel, SMOOTHING_KERNEL, mode="nearest") + 1e-20
    rank = mel.shape[1] // 10
    background = np.partition(local_power, rank, axis=1)[:, rank, None]
    return mel * np.maximum(1 - factor * background / local_power, 1e-6) + 1e-20
