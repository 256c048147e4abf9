"""Estimate the multiply-accumulate operations (MACs) of the built-in encoders from their input and output sizes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from emospike.data.samples import decode_sample
from emospike.encoders import faces, speech
from emospike.encoders.front_end import FrontEnd
from emospike.io.audio import WINDOW
from emospike.preprocessing import hum, voice_activity

# For each frame: the window function, the real FFT and the powers.
SPECTRUM_MACS = WINDOW * (2 + math.log2(WINDOW))
# Each FFT bin contributes to two mel bands.
MEL_FRAME_MACS = SPECTRUM_MACS + WINDOW
# Each cell of a mel spectrogram is denoised from its neighbourhood.
MEL_CELL_MACS = speech.SMOOTHING_KERNEL.size + 5
# Silero VAD takes 425,000 MACs a step, and stops once it has detected speech, which mostly takes up to 16 steps.
SILERO_MACS = 16 * 425_000


def _count_mel_macs(wave: np.ndarray, band_count: int) -> float:
    return len(wave) / speech.HOP_LENGTH * (MEL_FRAME_MACS + band_count * MEL_CELL_MACS)


def _count_dehum_macs(_step: speech.Dehum, wave: np.ndarray, output: np.ndarray) -> float:
    """Count each block's FFT and search for the frequency, and the synthesis of any hum that was found."""
    search_macs = 4 * len(hum.MAINS_FREQUENCIES_HZ) * len(hum.DEVIATIONS_HZ) * len(hum.HARMONICS)
    synthesis_macs = 0 if np.array_equal(wave, output) else 2 * len(hum.HARMONICS)
    return len(wave) * (math.log2(hum.BLOCK_LENGTH) + search_macs / hum.BLOCK_LENGTH + synthesis_macs)


def _count_speech_crop_macs(step: speech.SpeechCrop, wave: np.ndarray, _output: np.ndarray) -> float:
    detector_macs = SILERO_MACS if step.detector == "silero" and step.missing != "whole" else 0
    frame_macs = SPECTRUM_MACS + 10 * voice_activity.SPEECH_BINS.stop
    return len(wave) / voice_activity.HOP_LENGTH * frame_macs + detector_macs


def _count_log_mel_macs(step: speech.LogMel, wave: np.ndarray, _output: np.ndarray) -> float:
    return _count_mel_macs(wave, step.bands)


def _count_mfcc_macs(_step: speech.Mfcc, wave: np.ndarray, output: np.ndarray) -> float:
    return _count_mel_macs(wave, speech.MFCC_BAND_COUNT) + speech.MFCC_BAND_COUNT * output.size


def _count_face_crop_macs(_step: faces.FaceCrop, image: np.ndarray, output: np.ndarray) -> float:
    """Count resizing, as two passes of four taps. Face detection in a larger image is not counted."""
    if image.shape == output.shape:
        return 0
    return 8 * max(image.size, output.size)


def _count_laplacian_macs(step: faces.LaplacianOfGaussian, image: np.ndarray, _output: np.ndarray) -> float:
    return 4 * (8 * step.sigma + 1) * image.size


def _count_hog_macs(step: faces.Hog, image: np.ndarray, output: np.ndarray) -> float:
    view_count = 2 if step.mirror else 1
    return (6 * image.size + 3 * output.size) * view_count


# For each encoder name, a function of the encoder, its input and its output.
MAC_COUNTERS: dict[str, Callable[[Any, Any, np.ndarray], float]] = {
    "dehum": _count_dehum_macs,
    "speech-crop": _count_speech_crop_macs,
    "log-mel": _count_log_mel_macs,
    "mfcc": _count_mfcc_macs,
    "despeckle": lambda *_: 0,
    "face-crop": _count_face_crop_macs,
    "log": _count_laplacian_macs,
    "hog": _count_hog_macs,
    "event-frame": lambda *_: 0,
    "eye-clip": lambda _step, _recording, output: 8 * output.size,
}


def count_front_end_macs(front_end: FrontEnd, sample: Any) -> float | None:
    """Return the MACs that `front_end` needs to encode `sample`, or None if an encoder is not in `MAC_COUNTERS`."""
    if not front_end.steps.keys() <= MAC_COUNTERS.keys():
        return None
    value = decode_sample(sample, front_end.modality)
    total_macs = 0.0
    for name, step in front_end.steps.items():
        output = step(value)
        total_macs += MAC_COUNTERS[name](step, value, output)
        value = output
    return total_macs
