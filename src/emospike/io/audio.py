"""Read audio as mono float32 at 16 kHz."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import scipy.fft
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from emospike.errors import NoDetectionError, SampleError
from emospike.io.soundtracks import Soundtrack, open_soundtrack
from emospike.utils.threads import split_range

SAMPLE_RATE = 16_000
MAX_SECONDS = 600
MIN_SECONDS = 0.1
MAX_CHANNELS = 8
MIN_SAMPLE_RATE = 1000
MAX_SAMPLE_RATE = 768_000
# The length of an FFT window, in samples.
WINDOW = 512
# Arrays are converted this many samples at a time, and spectra are computed this many windows at a time.
BLOCK_SAMPLES = 2**19
BLOCK_WINDOWS = 2**11


def read_audio(path: str) -> np.ndarray:
    """Return the audio of the file at `path` as a mono float32 waveform at `SAMPLE_RATE`."""
    with open_soundtrack(path) as soundtrack:
        return _read_mono_waveform(soundtrack)


def convert_audio_array(samples: np.ndarray, rate: float) -> np.ndarray:
    """Return `samples`, recorded at `rate` hertz, as a mono float32 waveform at `SAMPLE_RATE`."""
    return _read_mono_waveform(create_soundtrack(samples, rate))


def create_soundtrack(samples: np.ndarray, rate: float) -> Soundtrack:
    """Return `samples`, recorded at `rate` hertz, as a `Soundtrack`.

    The shape is (samples,), (samples, channels) or (channels, samples), and the values may have any scale.
    """
    if not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
        raise SampleError(
            f"a sample rate of {rate} is outside {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE}; give it in hertz, as in 44100"
        )
    if samples.ndim > 2 or (samples.ndim == 2 and min(samples.shape) > MAX_CHANNELS) or samples.dtype.names:
        raise SampleError(f"an array of shape {samples.shape} is not a waveform")
    if samples.ndim == 1:
        samples = samples[:, None]
    elif len(samples) <= MAX_CHANNELS:
        samples = samples.T
    blocks = (np.asarray(samples[span], np.float32) for span in split_range(len(samples), BLOCK_SAMPLES))
    return Soundtrack(rate, samples.shape[1], blocks)


def iterate_power_spectra(waveform: np.ndarray, hop: int) -> Iterator[np.ndarray]:
    """Yield the power spectrogram of the peak-normalised `waveform`, in blocks of shape (windows, frequencies).

    The Hann windows have `WINDOW` samples, and are centred on the multiples of `hop`.
    """
    hann_window = np.hanning(WINDOW).astype(np.float32)
    mean = waveform.mean()
    peak = max(waveform.max() - mean, mean - waveform.min())
    for span in split_range(len(waveform) // hop + 1, BLOCK_WINDOWS):
        start = span.start * hop - WINDOW // 2
        stop = (span.stop - 1) * hop + WINDOW // 2
        padding = max(-start, 0), max(stop - len(waveform), 0)
        segment = np.pad((waveform[max(start, 0) : stop] - mean) / peak, padding)
        spectrum = scipy.fft.rfft(sliding_window_view(segment, WINDOW)[::hop] * hann_window)
        yield spectrum.real**2 + spectrum.imag**2


def iterate_mono_blocks(
    blocks: Iterable[np.ndarray], rate: float, max_seconds: float = math.inf
) -> Iterator[np.ndarray]:
    """Downmix float32 `blocks` of shape (samples, channels) at `rate` hertz, and yield them at `SAMPLE_RATE`.

    Raise `SampleError` if the audio is silent, not finite, shorter than `MIN_SECONDS` or longer than `max_seconds`.
    """
    resampler = None if rate == SAMPLE_RATE else soxr.ResampleStream(rate, SAMPLE_RATE, 1)
    sample_count = 0
    covariance = np.zeros((1, 1))
    minimum, maximum = np.inf, -np.inf
    for block in blocks:
        sample_count += len(block)
        if sample_count / rate > max_seconds:
            raise SampleError(f"longer than the limit of {max_seconds} s; cut it into utterances")
        if not np.isfinite(block).all():
            raise SampleError("holds NaN or infinite samples")
        if block.shape[1] > 1:
            covariance = covariance + len(block) * np.cov(block.T, ddof=0)
            mono = block @ _compute_downmix_weights(covariance)
        else:
            mono = block[:, 0]
        minimum = min(minimum, mono.min())
        maximum = max(maximum, mono.max())
        yield resampler.resample_chunk(np.ascontiguousarray(mono)) if resampler else mono
    if sample_count < MIN_SECONDS * rate:
        raise SampleError(f"holds {sample_count / rate:.3f} s of audio; the minimum is {MIN_SECONDS} s")
    if maximum - minimum < 1e-9:
        raise NoDetectionError("the recording is silent")
    if resampler:
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _compute_downmix_weights(covariance: np.ndarray) -> np.ndarray:
    """Return weights that average the channels, and invert any whose opposite phase would cancel the others."""
    levels = np.sqrt(np.maximum(np.diag(covariance), 0))
    reference_channel = np.argmax(levels >= levels.max() / 2)
    is_inverted = covariance[reference_channel] < -0.5 * levels[reference_channel] * levels
    return (np.where(is_inverted, -1, 1) / len(covariance)).astype(np.float32)


def _read_mono_waveform(soundtrack: Soundtrack) -> np.ndarray:
    return np.concatenate(list(iterate_mono_blocks(soundtrack.blocks, soundtrack.rate, MAX_SECONDS)))
