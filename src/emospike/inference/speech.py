"""Predict each utterance of a recording, or the latest utterance of live audio."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

import numpy as np

from emospike.encoders.speech import SpeechCrop
from emospike.errors import NoDetectionError
from emospike.inference.predictions import Prediction, create_refusal, predict_samples
from emospike.inference.predictor import Predictor
from emospike.io.audio import SAMPLE_RATE
from emospike.preprocessing.utterances import Utterance, split_utterances

NO_SPEECH = "no speech found"
UTTERANCE_BATCH_SIZE = 16
# An utterance that ended this many seconds ago no longer labels a live window.
STALE_SECONDS = 0.75


def predict_utterances(model: Predictor, blocks: Iterable[np.ndarray]) -> Iterator[Prediction]:
    """Yield a timeline row for each utterance in `blocks`, which are consecutive mono waveforms at 16 kHz."""
    utterances = _iterate_utterances(blocks)
    while batch := list(islice(utterances, UTTERANCE_BATCH_SIZE)):
        yield from _predict_batch(model, batch)


def predict_clip_utterances(model: Predictor, waveform: np.ndarray, clip_prediction: Prediction) -> list[Prediction]:
    """Return the timeline rows of a short `waveform`. A single utterance gets the whole clip's `clip_prediction`."""
    utterances = list(split_utterances([waveform]))
    if len(utterances) > 1:
        return _predict_batch(model, utterances)
    if clip_prediction["label"] is None:
        return []
    if utterances:
        return [{"start": utterances[0].start, "end": utterances[0].end} | clip_prediction]
    # The model's speech detector takes precedence over `split_utterances`, and it accepted the clip.
    if any(isinstance(step, SpeechCrop) for step in model.front_end_.steps.values()):
        return [{"start": 0.0, "end": round(len(waveform) / SAMPLE_RATE, 3)} | clip_prediction]
    return []


def predict_latest_utterance(model: Predictor, waveform: np.ndarray) -> Prediction:
    """Return the prediction for the utterance that is in progress, or has just ended, at the end of `waveform`."""
    stale_time = len(waveform) / SAMPLE_RATE - STALE_SECONDS
    recent = [utterance for utterance in split_utterances([waveform]) if utterance.end > stale_time]
    if not recent:
        return create_refusal(NO_SPEECH)
    return predict_samples(model, [(recent[-1].wave, SAMPLE_RATE)])[0]


def _iterate_utterances(blocks: Iterable[np.ndarray]) -> Iterator[Utterance]:
    with suppress(NoDetectionError):  # The whole recording is silent.
        yield from split_utterances(blocks)


def _predict_batch(model: Predictor, utterances: list[Utterance]) -> list[Prediction]:
    """Return the timeline rows of `utterances`, without those that the model's detector rejects, such as music."""
    predictions = predict_samples(model, [(utterance.wave, SAMPLE_RATE) for utterance in utterances])
    return [
        {"start": utterance.start, "end": utterance.end} | prediction
        for utterance, prediction in zip(utterances, predictions, strict=True)
        if prediction["label"] is not None
    ]
