import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import emospike
from emospike.preprocessing.frame_alignment import align_to_peak


@given(st.integers(0, 999), st.integers(1, 4000), st.sampled_from([160, 256]))
def test_frame_grid_does_not_depend_on_the_leading_silence(clips, clip_index, trim_length, hop):
    wave = clips[clip_index % len(clips)]
    aligned = align_to_peak(wave, hop)
    assert len(wave) - len(aligned) < hop
    assert (len(aligned) - len(align_to_peak(wave[trim_length:], hop))) % hop == 0


def test_short_waveform_is_unchanged():
    assert len(align_to_peak(np.arange(600, dtype="f"), 160)) == 600


@pytest.mark.parametrize("class_name", ["STDPClassifier", "SVMClassifier", "LIFClassifier"])
def test_default_encoding_does_not_change_when_silence_is_trimmed(class_name, clips):
    _, front_end = getattr(emospike, class_name)().resolve("speech")
    for trim_ms, wave in enumerate(clips[:10], 1):
        expected = front_end.encode_one((wave, 16_000))
        actual = front_end.encode_one((wave[16 * trim_ms :], 16_000))
        np.testing.assert_allclose(actual, expected, atol=0.02)
