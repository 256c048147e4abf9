import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emospike import encoders

RATE = 16_000
DEHUM = encoders.create("dehum")


def create_hum(sample_count, fundamental_hz, seed):
    harmonics = np.arange(1, 9)[:, None]
    phases = np.random.default_rng(seed).random(harmonics.shape)
    cycles = fundamental_hz * harmonics * np.arange(sample_count) / RATE + phases
    hum = (np.sin(2 * np.pi * cycles) / harmonics).sum(axis=0)
    return (hum / hum.std()).astype("f")


@given(st.integers(0, 999), st.sampled_from([50, 60]), st.floats(-0.15, 0.15), st.sampled_from([1, 5]))
def test_hum_as_loud_as_the_speech_is_attenuated_by_15_db(clips, seed, nominal_hz, deviation_hz, repeat_count):
    wave = np.tile(clips[seed % len(clips)], repeat_count)
    noisy = wave + wave.std() * create_hum(len(wave), nominal_hz + deviation_hz, seed)
    assert (DEHUM(noisy) - wave).var() < 10**-1.5 * wave.var()


def test_speech_without_hum_is_unchanged(clips):
    for wave in clips:
        np.testing.assert_array_equal(DEHUM(wave), wave)


@pytest.mark.parametrize(("floor", "is_unchanged"), [(25, True), (45, False)])
def test_floor_sets_the_faintest_hum_that_is_removed(clips, floor, is_unchanged):
    wave = clips[0] + 10 ** (-35 / 20) * clips[0].std() * create_hum(len(clips[0]), 50, 0)
    assert np.array_equal(encoders.create("dehum", floor=floor)(wave), wave) == is_unchanged


@pytest.mark.parametrize("wave", [np.zeros(2 * RATE, "f"), create_hum(RATE // 10, 50, 0)], ids=["silent", "short"])
def test_silent_or_short_waveform_is_unchanged(wave):
    np.testing.assert_array_equal(DEHUM(wave), wave)
