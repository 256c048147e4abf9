"""Noise, reverberation, filters and codecs for mono 16 kHz waveforms.

`snr_db` is the ratio of the waveform's power to the added noise's, in dB. docs/evaluation.md lists each kind's level.
"""

import io
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import scipy.fft

from emospike.errors import SampleError
from emospike.io.audio import SAMPLE_RATE
from emospike.preprocessing.noise.registry import register_noise

TELEPHONE_LOW_HZ = 300


@register_noise("white", "audio", min_level=-60, max_level=200)
def add_white_noise(wave: np.ndarray, snr_db: float, rng: np.random.Generator) -> np.ndarray:
    """Add noise with a flat power spectrum to `wave`, at `snr_db`."""
    return _add_coloured_noise(wave, snr_db, rng, exponent=0)


@register_noise("pink", "audio", min_level=-60, max_level=200)
def add_pink_noise(wave: np.ndarray, snr_db: float, rng: np.random.Generator) -> np.ndarray:
    """Add noise with a 1 / f power spectrum to `wave`, at `snr_db`."""
    return _add_coloured_noise(wave, snr_db, rng, exponent=1)


@register_noise("brown", "audio", min_level=-60, max_level=200)
def add_brown_noise(wave: np.ndarray, snr_db: float, rng: np.random.Generator) -> np.ndarray:
    """Add noise with a 1 / f² power spectrum to `wave`, at `snr_db`."""
    return _add_coloured_noise(wave, snr_db, rng, exponent=2)


@register_noise("babble", "audio", min_level=-60, max_level=200, needs_voices=True)
def add_babble(wave: np.ndarray, snr_db: float, rng: np.random.Generator, voices: Iterable[np.ndarray]) -> np.ndarray:
    """Add the sum of `voices` to `wave`, at `snr_db`. Each voice has equal power, and loops from a random offset."""
    looped_voices = []
    for voice in voices:
        shifted = np.roll(voice, rng.integers(len(voice)))
        looped_voices.append(np.resize(shifted, len(wave)) / voice.std())
    babble = np.sum(looped_voices, axis=0)
    if not babble.any():
        raise SampleError("babble is made of the other clips, and there are none")
    return _mix_at_snr(wave, babble, snr_db)


@register_noise("hum", "audio", min_level=-60, max_level=200)
def add_mains_hum(wave: np.ndarray, snr_db: float, rng: np.random.Generator) -> np.ndarray:
    """Add eight harmonics of 50 or 60 Hz to `wave`, at `snr_db`."""
    harmonics = np.arange(1, 9)[:, None]
    # A tenth of a second holds a whole number of cycles of both frequencies, so it can be tiled.
    sample_indices = np.arange(SAMPLE_RATE // 10)
    fundamental_hz = rng.choice([50, 60])
    cycles = fundamental_hz * harmonics * sample_indices / SAMPLE_RATE + rng.random((8, 1))
    hum = (np.sin(2 * np.pi * cycles) / harmonics).sum(axis=0)
    return _mix_at_snr(wave, np.resize(hum, len(wave)), snr_db)


@register_noise("reverb", "audio", min_level=0.01, max_level=10)
def add_reverb(wave: np.ndarray, rt60_seconds: float, rng: np.random.Generator, direct_db: float = 0.0) -> np.ndarray:
    """Convolve `wave` with a random impulse response that decays by 60 dB in `rt60_seconds`.

    `direct_db` is the direct-to-reverberant energy ratio. The result is longer than `wave` by half of `rt60_seconds`.
    """
    length = round(rt60_seconds * SAMPLE_RATE)
    response = rng.standard_normal(length, np.float32) * np.geomspace(1, 1e-3, length, dtype=np.float32)
    response *= 10 ** (-direct_db / 20) / np.linalg.norm(response)
    response[0] = 1
    fft_size = scipy.fft.next_fast_len(len(wave) + length, real=True)
    spectrum = scipy.fft.rfft(wave, fft_size) * scipy.fft.rfft(response, fft_size)
    return scipy.fft.irfft(spectrum, fft_size)[: len(wave) + length // 2]


@register_noise("lowpass", "audio", min_level=200, max_level=8000)
def apply_lowpass(wave: np.ndarray, cutoff_hz: float, _rng: np.random.Generator) -> np.ndarray:
    """Attenuate the frequencies of `wave` above `cutoff_hz`."""
    return _apply_bandpass(wave, 0, cutoff_hz)


@register_noise("highpass", "audio", min_level=20, max_level=4000)
def apply_highpass(wave: np.ndarray, cutoff_hz: float, _rng: np.random.Generator) -> np.ndarray:
    """Attenuate the frequencies of `wave` below `cutoff_hz`."""
    return _apply_bandpass(wave, cutoff_hz, math.inf)


@register_noise("telephone", "audio", min_level=1000, max_level=8000)
def apply_telephone_band(wave: np.ndarray, cutoff_hz: float, _rng: np.random.Generator) -> np.ndarray:
    """Limit `wave` to the band from `TELEPHONE_LOW_HZ` to `cutoff_hz`."""
    return _apply_bandpass(wave, TELEPHONE_LOW_HZ, cutoff_hz)


@register_noise("mp3", "audio", min_level=8, max_level=160)
def apply_mp3_codec(wave: np.ndarray, kbps: float, _rng: np.random.Generator) -> np.ndarray:
    """Encode `wave` as MP3 at `kbps` kilobits a second, and decode it."""
    return _apply_codec(wave, "libmp3lame", "mp3", kbps)


@register_noise("opus", "audio", min_level=6, max_level=256)
def apply_opus_codec(wave: np.ndarray, kbps: float, _rng: np.random.Generator) -> np.ndarray:
    """Encode `wave` as Opus at `kbps` kilobits a second, and decode it."""
    return _apply_codec(wave, "libopus", "ogg", kbps)


@register_noise("clipping", "audio", min_level=0.001, max_level=1)
def apply_clipping(wave: np.ndarray, peak_fraction: float, _rng: np.random.Generator) -> np.ndarray:
    """Clip `wave` at `peak_fraction` of its peak amplitude."""
    limit = peak_fraction * np.abs(wave).max()
    return wave.clip(-limit, limit)


@register_noise("clicks", "audio", min_level=-60, max_level=60)
def add_clicks(wave: np.ndarray, peak_db: float, rng: np.random.Generator) -> np.ndarray:
    """Add a click before and after `wave`, with peaks `peak_db` above its own."""
    return _pad_with_sound(wave, _generate_click, peak_db, rng)


@register_noise("beeps", "audio", min_level=-60, max_level=60)
def add_beeps(wave: np.ndarray, peak_db: float, rng: np.random.Generator) -> np.ndarray:
    """Add a beep before and after `wave`, with peaks `peak_db` above its own."""
    return _pad_with_sound(wave, _generate_beep, peak_db, rng)


@register_noise("knocks", "audio", min_level=-60, max_level=60)
def add_knocks(wave: np.ndarray, peak_db: float, rng: np.random.Generator) -> np.ndarray:
    """Add a knock before and after `wave`, with peaks `peak_db` above its own."""
    return _pad_with_sound(wave, _generate_knock, peak_db, rng)


@register_noise("silence", "audio", min_level=0, max_level=120)
def add_silence(wave: np.ndarray, seconds: float, _rng: np.random.Generator) -> np.ndarray:
    """Add `seconds` of zeros before and after `wave`."""
    return np.pad(wave, round(seconds * SAMPLE_RATE))


@register_noise("rough", "audio", min_level=0, max_level=1, needs_voices=True)
def apply_random_degradations(
    wave: np.ndarray, probability: float, rng: np.random.Generator, voices: Iterable[np.ndarray]
) -> np.ndarray:
    """Apply random reverberation, background noise and a band-pass filter to `wave`, each with `probability`."""
    has_reverb, has_background, has_bandpass = rng.random(3) < probability
    if has_reverb:
        wave = add_reverb(wave, rng.uniform(0.15, 0.8), rng, direct_db=rng.uniform(-16, 6))
    if has_background:
        if voices and rng.random() < 0.5:
            wave = add_babble(wave, rng.uniform(5, 20), rng, voices)
        else:
            exponent = rng.uniform(0, 2)
            wave = _add_coloured_noise(wave, rng.uniform(5, 25) - 2.5 * exponent, rng, exponent)
    if has_bandpass:
        low_hz = rng.uniform(220, 400) if rng.random() < 0.8 else 0
        high_hz = rng.uniform(3100, 4200)
        wave = _apply_bandpass(wave, low_hz, high_hz, low_order=rng.uniform(2, 10), high_order=rng.uniform(6, 32))
    return wave


def _mix_at_snr(wave: np.ndarray, noise: np.ndarray, snr_db: float) -> np.ndarray:
    gain = math.sqrt(wave.var(dtype=float) / noise.var(dtype=float) / 10 ** (snr_db / 10))
    return wave + (noise * gain).astype(np.float32)


def _apply_filter(wave: np.ndarray, compute_gains: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Filter `wave` with zero phase. `compute_gains` maps frequencies in Hz to amplitude gains."""
    fft_size = scipy.fft.next_fast_len(len(wave), real=True)
    frequencies = scipy.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE).astype(np.float32)
    spectrum = scipy.fft.rfft(wave, fft_size) * compute_gains(frequencies)
    return scipy.fft.irfft(spectrum, fft_size)[: len(wave)]


def _add_coloured_noise(wave: np.ndarray, snr_db: float, rng: np.random.Generator, exponent: float) -> np.ndarray:
    """Add noise whose power is proportional to 1 / f^`exponent`."""

    def compute_gains(frequencies: np.ndarray) -> np.ndarray:
        # Power below 20 Hz would count towards the SNR without being audible.
        return (frequencies >= 20) / np.maximum(frequencies, 20) ** (exponent / 2)

    noise = rng.standard_normal(len(wave), np.float32)
    if exponent:
        noise = _apply_filter(noise, compute_gains)
    return _mix_at_snr(wave, noise, snr_db)


def _apply_bandpass(
    wave: np.ndarray, low_hz: float, high_hz: float, low_order: float = 8, high_order: float = 32
) -> np.ndarray:
    """Apply a Butterworth magnitude response, with `low_order` at `low_hz` and `high_order` at `high_hz`."""

    def compute_gains(frequencies: np.ndarray) -> np.ndarray:
        low_term = np.minimum(low_hz / (frequencies + 1), 50) ** low_order
        high_ratio = np.minimum(frequencies / high_hz, 2)
        return (1 + low_term * low_term + high_ratio ** (2 * high_order)) ** -0.5

    return _apply_filter(wave, compute_gains)


def _apply_codec(wave: np.ndarray, codec: str, container_format: str, kbps: float) -> np.ndarray:
    import av

    normalised = (wave * (0.9 / np.abs(wave).max())).astype(np.float32)
    buffer = io.BytesIO()
    with av.open(buffer, "w", container_format) as output:
        stream: Any = output.add_stream(codec, SAMPLE_RATE, layout="mono")
        stream.codec_context.bit_rate = round(1000 * kbps)
        frame = av.AudioFrame.from_ndarray(normalised[None], "flt", "mono")
        frame.sample_rate = SAMPLE_RATE
        output.mux([*stream.encode(frame), *stream.encode(None)])

    resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
    blocks = []
    with av.open(io.BytesIO(buffer.getvalue()), "r") as encoded:
        for decoded in [*encoded.decode(audio=0), None]:  # None flushes the resampler
            blocks += [resampled.to_ndarray()[0] for resampled in resampler.resample(decoded)]
    return np.concatenate(blocks)


def _generate_click(time: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    noise = rng.uniform(-1, 1, len(time))
    return noise * (time < rng.uniform(0.002, 0.03))


def _generate_beep(time: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    tone = np.sin(2 * np.pi * rng.uniform(400, 2500) * time)
    if rng.random() >= 0.5:
        tone = np.tanh(4 * tone)
    return tone * (time < rng.uniform(0.08, 0.4))


def _generate_knock(time: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    mode_frequencies = np.exp(rng.uniform(np.log(70), np.log(900), (3, 1)))
    modes = np.sin(2 * np.pi * mode_frequencies * time).sum(axis=0)
    noise = rng.normal(0, 0.3, len(time))
    return (modes + noise) * np.exp(-time / rng.uniform(0.01, 0.05))


def _pad_with_sound(
    wave: np.ndarray,
    generate_sound: Callable[[np.ndarray, np.random.Generator], np.ndarray],
    peak_db: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Add half a second of `generate_sound(time, rng)` at each end of `wave`, with peaks `peak_db` above its own."""
    time = np.arange(SAMPLE_RATE // 2) / SAMPLE_RATE
    prefix = generate_sound(time, rng)
    suffix = generate_sound(time, rng)
    peak = np.abs(wave).max() * 10 ** (peak_db / 20)
    prefix = prefix * peak / np.abs(prefix).max()
    suffix = suffix * peak / np.abs(suffix).max()
    return np.concatenate([prefix, wave, suffix], dtype=np.float32)


# The range of levels of each kind that training copies get. Hum, codecs, clipping, clicks, beeps, knocks and silence
# are never trained on, so that they test generalisation.
AUDIO_TRAINING_NOISE = {"rough": (0.5, 0.5)}
