from typing import NamedTuple

import numpy as np
import pytest

from emospike.data.samples import decode_sample
from tiny import tiny


class SpeechRecording(NamedTuple):
    utterances: list[np.ndarray]
    waveform: np.ndarray


@pytest.fixture(scope="session")
def face_model(demo):
    return tiny("svm", "faces").fit(demo("faces").samples[::5], demo("faces").labels[::5])


@pytest.fixture(scope="session")
def speech_model(demo):
    return tiny("svm:matched", "speech", noisy_copies=0).fit(demo("speech").samples[::4], demo("speech").labels[::4])


@pytest.fixture
def saved_models(face_model, speech_model, cli):
    """Saves the two models as `faces` and `speech` in the working directory of `cli`."""
    face_model.save("faces")
    speech_model.save("speech")


@pytest.fixture(scope="session")
def recording(demo):
    """Three synthetic utterances of different classes, and a 12 s waveform in which they start at 1, 5 and 9 s."""
    utterances = [decode_sample(path, "speech") for path in demo("speech").samples[[1, 51, 101]]]
    waveform = np.random.default_rng(0).normal(0, 3e-4, 12 * 16_000).astype(np.float32)
    for utterance, start_seconds in zip(utterances, (1, 5, 9), strict=True):
        start = start_seconds * 16_000
        waveform[start : start + len(utterance)] = utterance
    return SpeechRecording(utterances, waveform)
