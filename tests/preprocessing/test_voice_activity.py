import shutil
from operator import length_hint
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import chirp, sawtooth

import emospike
from emospike import encoders
from emospike.data.samples import decode_sample
from emospike.errors import NoDetectionError
from emospike.inference.files import predict_files
from emospike.preprocessing.noise.registry import Noise
from emospike.preprocessing.utterances import split_utterances
from emospike.preprocessing.voice_activity import crop_speech
from media import write_sound
from tiny import tiny

RATE = 16_000
TIME = np.arange(3 * RATE) / RATE
WHITE_NOISE = np.random.default_rng(0).standard_normal(len(TIME))


def add_noise(wave, text, seed=0):
    return Noise.parse(text).apply(wave, np.random.default_rng(seed))


@given(st.sampled_from(["clicks:12", "beeps:6", "beeps:-10", "knocks:10", "silence:20"]), st.integers(0, 999))
def test_sounds_before_and_after_the_speech_are_removed(clips, kind, seed):
    wave = clips[seed % len(clips)]
    expected = crop_speech(wave)
    actual = crop_speech(add_noise(wave, kind, seed))
    assert abs(len(actual) - len(expected)) < 0.1 * RATE
    assert np.abs(actual).max() == np.abs(wave).max()


def test_a_loud_transient_within_the_speech_is_attenuated(clips):
    wave = clips[0].copy()
    wave[len(wave) // 2 :][:160] += 30 * WHITE_NOISE[:160]
    assert np.abs(crop_speech(wave)).max() < 0.2 * np.abs(wave).max()


NOT_SPEECH = {
    "hiss": WHITE_NOISE,
    "rumble": add_noise(WHITE_NOISE.astype("f"), "brown:-60"),
    "gusts": WHITE_NOISE * np.sin(5 * TIME) ** 2,
    "hum": add_noise(WHITE_NOISE.astype("f"), "hum:-30"),
    "tone": np.sin(2 * np.pi * 440 * TIME),
    "buzzer": sawtooth(2 * np.pi * 150 * TIME) * (TIME % 1 < 0.6),
    "sweep": chirp(TIME, 200, 3, 3000),
    "dialling": (np.sin(2 * np.pi * 697 * TIME) + np.sin(2 * np.pi * 1209 * TIME)) * (TIME % 0.2 < 0.1),
    "knocking": np.sin(2 * np.pi * 180 * TIME) * np.exp(-(TIME % 0.4) / 0.03) + 1e-3 * WHITE_NOISE,
    "silence": np.zeros(RATE),
}


@pytest.mark.parametrize("name", NOT_SPEECH)
def test_other_sounds_are_not_speech(name):
    wave = NOT_SPEECH[name].astype("f")
    assert crop_speech(wave) is None
    assert not list(split_utterances([wave]))


@settings(max_examples=6)
@given(st.sampled_from([2000, 9001, 10**6]), st.integers(0, 99))
def test_a_stream_is_split_at_its_pauses_for_any_block_size(clips, block_size, seed):
    selected = [clips[index] for index in np.random.default_rng(seed).integers(len(clips), size=5)]
    stream = np.concatenate(selected)
    clip_ends = np.cumsum(list(map(len, selected))) / RATE
    clip_starts = np.append(0, clip_ends[:-1])
    blocks = (stream[start : start + block_size] for start in range(0, len(stream), block_size))
    utterances = list(split_utterances(blocks))
    np.testing.assert_allclose([utterance.start for utterance in utterances], clip_starts + 0.6, atol=0.15)
    np.testing.assert_allclose([utterance.end for utterance in utterances], clip_ends - 0.6, atol=0.15)


def test_speech_without_pauses_is_split_before_the_stream_ends(clips):
    speech = np.concatenate([clip[RATE // 2 : -RATE // 2] for clip in clips] * 4)
    blocks = iter(np.array_split(speech, 100))
    utterances = split_utterances(blocks)
    first = next(utterances)
    assert length_hint(blocks) > 50
    durations = [utterance.end - utterance.start for utterance in [first, *utterances]]
    assert max(durations) <= 10.2
    assert sum(durations) == pytest.approx(len(speech) / RATE, rel=0.02)


def is_refused(wave, **settings):
    try:
        encoders.create("speech-crop", **settings)(wave)
    except NoDetectionError:
        return True
    return False


def make_melody(note_count):
    """Return plucked notes, which the rule-based detector classifies as syllables."""
    wave = np.zeros((note_count + 5) * 6400, "f")
    time = TIME[: 2 * RATE]
    for index, semitone in enumerate(np.random.default_rng(1).choice([-9, -7, -5, -2, 0, 3], note_count)):
        pitch = 440 * 2 ** (semitone / 12)
        tone = sum(np.sin(2 * np.pi * pitch * k * time) * np.exp(-time * (2 + k)) / k for k in range(1, 9))
        wave[index * 6400 :][: len(time)] += 0.1 * tone * np.minimum(time / 0.005, 1)
    return wave


@pytest.fixture(scope="module")
def music():
    return make_melody(30)


def test_only_the_silero_detector_rejects_music(music):
    assert is_refused(music)
    assert not is_refused(music, detector="rules")


def test_a_new_model_gives_music_no_label(music, demo, tmp_path):
    write_sound(tmp_path / "music.wav", music, RATE)
    model = tiny("svm:matched", "speech", noisy_copies=0).fit(demo("speech").samples[::9], demo("speech").labels[::9])
    ((entry,), _) = predict_files(model, [f"{tmp_path}/music.wav"])
    assert (entry["label"], entry["timeline"]) == (None, [])


def test_a_format_2_model_keeps_the_rule_based_detector(music, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "saved/format2-svm-matched-speech.zip", tmp_path / "saved")
    assert emospike.load(tmp_path / "saved").predict([(music, RATE)])[0] is not None


def test_no_synthetic_demo_clip_is_refused(demo):
    assert not any(is_refused(decode_sample(path, "speech")) for path in demo("speech").samples)


def test_real_speech_is_seldom_refused_even_as_a_short_fragment(real):
    for corpus in ("ravdess", "emodb"):
        waves = [decode_sample(path, "speech") for path in emospike.load_dataset(real / corpus).samples[::3]]
        assert np.mean(list(map(is_refused, waves))) < 0.01
        excerpts = [(speech[len(speech) // 3 :][: int(0.3 * RATE)], speech) for speech in map(crop_speech, waves[::2])]
        fragments = [
            excerpt for excerpt, speech in excerpts if excerpt.std() > 0.5 * speech.std()
        ]  # the others are mostly a pause
        assert len(fragments) > 0.7 * len(excerpts)
        assert np.mean(list(map(is_refused, fragments))) < 0.03
