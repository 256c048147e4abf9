"""The ONNX graph from a `waveform` or a cropped `face` to its `encoding`. Tests compare it with the encoders."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import scipy.fft

from emospike.data.modalities import FACES, SPEECH
from emospike.encoders import faces, speech
from emospike.encoders.front_end import FrontEnd
from emospike.exporters.onnx_graph import FLOAT, Graph, Shape, Tensor
from emospike.exporters.onnx_speech_crop import crop_speech
from emospike.exporters.onnx_waveforms import align_to_peak, compute_power_spectra
from emospike.preprocessing import voice_activity

ENCODING_NAME = "encoding"
# The defaults of `librosa.power_to_db`.
MIN_POWER = 1e-10
DYNAMIC_RANGE_DB = 80.0


def create_front_end_model(front_end: FrontEnd, encoding_shape: Shape) -> onnx.ModelProto | None:
    """Return `front_end` as a model with the output `encoding`, or None if one of its encoders has no ONNX form."""
    steps = list(front_end.steps.values())
    if not steps or not all(type(step) in _CONVERTERS for step in steps):
        return None
    graph = Graph("front_end")
    if front_end.modality == SPEECH:
        value = graph.add_input("waveform", ["samples"])
    elif front_end.modality == FACES:
        value = graph.add_input("face", ["height", "width"])
    else:
        return None
    for step in steps:
        value = _CONVERTERS[type(step)](step, value)
    graph.add_output(ENCODING_NAME, value, encoding_shape)
    return graph.create_model()


def _convert_face_crop(step: faces.FaceCrop, face: Tensor) -> Tensor:
    """Only resize, since the input is already cropped."""
    return face.apply("Resize", None, None, [step.size, step.size], mode="linear", antialias=1, exclude_outside=1)


def _convert_speech_crop(step: speech.SpeechCrop, wave: Tensor) -> Tensor:
    """Only crop, since a graph can't refuse a sound."""
    if step.anchor:
        wave = align_to_peak(wave, voice_activity.HOP_LENGTH)
    return crop_speech(wave)


def _convert_log_mel(step: speech.LogMel, wave: Tensor) -> Tensor:
    if step.anchor:
        wave = align_to_peak(wave, speech.HOP_LENGTH)
    noisy_mel = _compute_mel_spectrogram(wave, step.bands)
    mel = _subtract_background(noisy_mel, step.bands, step.denoise)

    energy = mel.sum(axis=1)
    min_energy = energy.max() * 10 ** (-step.trim / 10)
    is_loud = energy >= min_energy
    is_foreground = is_loud & _find_foreground_frames(noisy_mel.sum(axis=1), step.crowd, min_energy)
    frame_mask = is_foreground.any().select(is_foreground.cast(FLOAT), is_loud.cast(FLOAT))

    mel = mel.slice(frame_mask.argmax(), frame_mask.argmax(last=True) + 1)
    floor_power = mel.mean() * 10 ** (-step.floor / 10)
    return (mel / floor_power + 1.0).log10().transpose(1, 0)


def _convert_mfcc(step: speech.Mfcc, wave: Tensor) -> Tensor:
    band_count = speech.MFCC_BAND_COUNT
    mel = _subtract_background(_compute_mel_spectrogram(wave, band_count), band_count, step.denoise)
    if step.frames:
        mel = mel.pad(0, step.frames).slice(0, step.frames)
    decibels = 10.0 * mel.maximum(MIN_POWER).log10()
    decibels = decibels.maximum(decibels.max() - DYNAMIC_RANGE_DB)
    cosine_transform = scipy.fft.dct(np.eye(band_count), norm="ortho")[:, : step.coefficients]
    return (decibels @ cosine_transform).transpose(1, 0)


def _compute_mel_spectrogram(wave: Tensor, band_count: int) -> Tensor:
    """Return the (frames, bands) mel spectrogram."""
    return compute_power_spectra(wave, speech.HOP_LENGTH) @ speech.create_mel_filters(band_count).T


def _subtract_background(mel: Tensor, band_count: int, factor: float) -> Tensor:
    kernel = speech.SMOOTHING_KERNEL
    band_indices = (np.arange(band_count)[:, None] + np.arange(len(kernel)) - len(kernel) // 2).clip(0, band_count - 1)
    # (frames, kernel frames, bands, kernel bands)
    neighbourhoods = mel.extract_windows(kernel.shape[1], "nearest").take(band_indices, axis=2)
    local_power = (neighbourhoods * kernel.T[:, None]).sum(axis=1).sum(axis=2) + 1e-20
    background = local_power.select_rank(mel.get_length() // 10)
    return mel * (1.0 - float(factor) * background / local_power).maximum(1e-6) + 1e-20


def _find_foreground_frames(energy: Tensor, ratio: float, min_energy: Tensor) -> Tensor:
    """Return the mask of the frames in the interval that `log-mel`'s `crowd` keeps."""
    length = energy.get_length()
    smoothed = energy.extract_windows(15).mean(axis=1) + 1e-20
    threshold = (float(ratio) * smoothed.select_rank(length // 5)).minimum(0.15 * smoothed.max())
    cumulative = (smoothed / threshold).apply("Log").clip(-0.5, 2.0).cumsum().pad(1, 0)
    stop = (cumulative - _compute_running_minimum(cumulative)).argmax()
    start = cumulative.slice(0, stop + 1).apply("ArgMin", keepdims=0)
    frame_indices = length.arange()
    return (threshold <= min_energy) | ((frame_indices >= start - 3) & (frame_indices < stop + 3))


def _compute_running_minimum(values: Tensor) -> Tensor:
    """Return `numpy.minimum.accumulate(values)` by doubling a window, up to 2²⁰ frames, which is almost 3 hours."""
    indices = values.get_length().arange()
    for exponent in range(20):
        values = values.minimum(values.take((indices - 2**exponent).maximum(0)))
    return values


# For each encoder class, a function of the encoder and its input. A user's subclass may differ, so it has none.
_CONVERTERS: dict[type, Callable[[Any, Tensor], Tensor]] = {
    faces.Despeckle: lambda _step, face: face,
    faces.FaceCrop: _convert_face_crop,
    speech.SpeechCrop: _convert_speech_crop,
    speech.LogMel: _convert_log_mel,
    speech.Mfcc: _convert_mfcc,
}
