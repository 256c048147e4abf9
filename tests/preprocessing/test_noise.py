import numpy as np
import pytest
import soundfile
from scipy.signal import welch

from emospike.data import samples as samples_module
from emospike.data.samples import NoisySample, WaveformCache, compute_content_key, decode_sample
from emospike.preprocessing.noise.registry import NOISE_KINDS, Noise, list_noise_kinds

RATE = 16_000
WHITE_NOISE = np.random.default_rng(0).standard_normal(3 * RATE).astype("f")


def add_noise(wave, text):
    return Noise.parse(text).apply(wave, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("text", "pass_hz", "stop_hz"),
    [("lowpass:4000", 3500, 5000), ("highpass:500", 800, 200), ("telephone:3400", 1000, 150), ("mp3:8", 1000, 7500)],
)
def test_band_limits_attenuate_the_stop_band(text, pass_hz, stop_hz):
    frequencies, power = welch(add_noise(WHITE_NOISE, text), RATE, nperseg=512)
    assert np.interp(stop_hz, frequencies, power) < 1e-3 * np.interp(pass_hz, frequencies, power)


def test_reverberation_falls_by_60_db_in_the_requested_time():
    response = add_noise(np.eye(1, RATE, dtype="f")[0], "reverb:0.5")
    assert 20 * np.log10(response[4000:4800].std() / response[1:800].std()) == pytest.approx(-30, abs=1.5)


@pytest.mark.parametrize("kind", list_noise_kinds("audio"))
def test_each_audio_noise_is_repeatable_and_changes_the_waveform(clips, kind):
    level = float(np.clip(10, NOISE_KINDS[kind].min_level, NOISE_KINDS[kind].max_level))
    if kind == "clipping":
        level *= 0.2
    samples = [(clip, RATE) for clip in clips]
    first, second = (
        decode_sample(NoisySample.create_for_row(samples, 0, Noise(kind, level), 0), "speech") for _ in range(2)
    )
    assert first.dtype == np.float32
    assert np.array_equal(first, second)
    assert not np.array_equal(first, clips[0])


def test_babble_mixes_the_other_clips_at_the_requested_snr(clips):
    samples = [(clip, RATE) for clip in clips[:3]]
    noisy = NoisySample.create_for_row(samples, 1, Noise("babble", 10), 0)
    assert sorted(map(id, noisy.voices)) == sorted(map(id, samples[::2]))
    assert (decode_sample(noisy, "speech") - clips[1]).var() == pytest.approx(clips[1].var() / 10, rel=1e-3)
    assert compute_content_key(noisy) != compute_content_key(NoisySample.create_for_row(samples[:2], 1, noisy.noise, 0))


@pytest.mark.parametrize(("max_bytes", "cached_count"), [(2**30, 3), (4 * RATE, 1)])
def test_cached_waveforms_are_bounded_and_change_no_noisy_copy(max_bytes, cached_count, tmp_path, monkeypatch):
    monkeypatch.setattr(samples_module, "MAX_CACHED_WAVEFORM_BYTES", max_bytes)
    paths = [str(tmp_path / f"{index}.wav") for index in range(3)]
    for path, waveform in zip(paths, WHITE_NOISE.reshape(3, RATE), strict=True):
        soundfile.write(path, 0.1 * waveform, RATE)
    waveforms = WaveformCache()
    for seed in range(12):
        noisy = NoisySample.create_for_row(paths, seed % 3, Noise("rough", 0.5 * (seed % 3)), seed)
        actual = decode_sample(noisy, "speech", waveforms)
        np.testing.assert_array_equal(actual, decode_sample(noisy, "speech"))
        actual[:] = 0  # as an encoder that works in place would
    assert len(waveforms.waveforms) == cached_count
