"""The ONNX front ends give the encodings that the encoders give."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import emospike
from emospike.data.samples import decode_sample
from emospike.encoders.front_end import FrontEnd
from emospike.io.images import resize_image
from emospike.preprocessing.noise.registry import Noise

pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

ENCODER_SETTINGS = {
    "default": emospike.LIFClassifier().resolve("speech")[1].describe(),
    "unanchored": {"speech-crop": {}, "log-mel": {"bands": 40}},
    "mfcc": {"mfcc": {"frames": 150, "denoise": 1, "coefficients": 13}},
}
NOISES = ["white:60", "pink:5", "clicks:12", "beeps:6", "knocks:10", "silence:2", "reverb:0.5", "hum:0"]


def create_session(front_end):
    from emospike.exporters.onnx_front_end import create_front_end_model

    return onnxruntime.InferenceSession(create_front_end_model(front_end, ["rows", "columns"]).SerializeToString())


@cache
def create_speech_session(name):
    front_end = FrontEnd.build("speech", ENCODER_SETTINGS[name])
    return front_end, create_session(front_end)


def check_encodings_match(name, wave):
    front_end, session = create_speech_session(name)
    expected = wave
    for step in front_end.steps.values():
        expected = step.make_lenient()(expected)
    (actual,) = session.run(None, {"waveform": wave})
    np.testing.assert_allclose(actual, expected, atol=1e-3 * np.ptp(expected))


@pytest.mark.parametrize("name", ENCODER_SETTINGS)
@given(noises=st.lists(st.sampled_from(NOISES), min_size=1, max_size=2), seed=st.integers(0, 99))
def test_speech_encodings_match(name, demo, noises, seed):
    rng = np.random.default_rng(seed)
    first, second = (decode_sample(path, "speech") for path in rng.choice(demo("speech").samples, 2))
    wave = np.concatenate([first, np.zeros(rng.integers(16_000), "f"), rng.uniform(0.01, 1) * second])
    wave = Noise.parse("white:50").apply(wave, rng)
    for noise in noises:
        wave = Noise.parse(noise).apply(wave, rng)
    check_encodings_match(name, wave.astype("f"))


@pytest.mark.parametrize("sample_count", [1600, 1601, 30_000])
def test_sound_without_speech_is_encoded_whole(sample_count):
    check_encodings_match("default", np.random.default_rng(0).normal(5, 1000, sample_count).astype("f"))


def test_real_speech_encodings_match(real):
    for path in sorted((real / "ravdess").rglob("*.flac"))[::48] + sorted((real / "emodb").glob("*.flac"))[::12]:
        check_encodings_match("default", decode_sample(str(path), "speech"))


@pytest.mark.parametrize("shape", [(48, 48), (30, 40), (200, 170)])
def test_face_is_resized_as_a_cropped_image_is(shape):
    face = np.random.default_rng(0).random(shape, np.float32)
    (actual,) = create_session(FrontEnd.build("faces", {"face-crop": {}})).run(None, {"face": face})
    np.testing.assert_allclose(actual, resize_image(face, 48, 48), atol=1e-4)
