"""Predict from a camera, a microphone or a pipe in real time. Input that arrives too fast to process is dropped."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from emospike.data.modalities import FACES, SPEECH
from emospike.errors import EmospikeError
from emospike.inference.multimodal import combine_predictions, sort_by_modality
from emospike.inference.predictions import Prediction, try_predict_samples
from emospike.inference.predictor import Predictor
from emospike.inference.speech import predict_latest_utterance
from emospike.inference.timelines import check_hop
from emospike.inference.video import WINDOW_SECONDS, VideoPredictor, get_next_multiple
from emospike.io.audio import SAMPLE_RATE
from emospike.io.live_capture import LiveCapture, Source
from emospike.io.video import create_evenly_timed_frames


def predict_live(
    model: Predictor, sources: Sequence[Source], hop: int | None = None, second_model: Predictor | None = None
) -> Iterator[Prediction]:
    """Yield a timeline row for each window and face of `sources`. A window is `hop` frames, or half a second.

    With a `second_model`, a face model and a speech model are combined, and each may have a separate source.
    """
    model.require_classes()
    if second_model is None:
        models = [model]
    else:
        model, second_model = sort_by_modality(model, second_model)
        models = [model, second_model]
    if model.modality_ not in (FACES, SPEECH):
        raise EmospikeError(f"live input is for face and speech models, but this one is for {model.modality_}")
    if len(sources) > len(models):
        raise EmospikeError(f"got {len(sources)} live sources, but each model takes at most one source")
    check_hop(model, hop)
    stream_kinds = {"video" if predictor.modality_.is_visual else "audio" for predictor in models}
    with model.prediction_context():
        for predictor in models:
            _warm_up_model(predictor)
        with closing(LiveCapture(sources, stream_kinds)) as capture:
            capture.skip_backlog()
            if model.modality_ == SPEECH:
                yield from _predict_live_audio(model, capture)
            else:
                yield from _predict_live_video(model, second_model, capture, hop)


def _predict_live_video(
    face_model: Predictor, speech_model: Predictor | None, capture: LiveCapture, hop: int | None
) -> Iterator[Prediction]:
    for rows in VideoPredictor(face_model).predict_windows(capture.frames(), hop):
        if speech_model is None:
            yield from rows
        else:
            _, waveform = capture.read_audio()
            yield from combine_predictions(rows, predict_latest_utterance(speech_model, waveform))


def _predict_live_audio(model: Predictor, capture: LiveCapture) -> Iterator[Prediction]:
    previous_end = 0.0
    while True:
        end, waveform = capture.read_audio(until=get_next_multiple(previous_end, WINDOW_SECONDS))
        if end <= previous_end:
            return
        start = max(previous_end, end - 2 * WINDOW_SECONDS)
        yield {"start": round(start, 3), "end": round(end, 3)} | predict_latest_utterance(model, waveform)
        previous_end = end


def _warm_up_model(model: Predictor) -> None:
    """Predict a synthetic sample, since loading kernels and weights on first use would take many windows."""
    sample = model.modality_.create_synthetic_sample()
    if model.modality_ == SPEECH:
        predict_latest_utterance(model, sample)
        try_predict_samples(model, [(sample, SAMPLE_RATE)])
    else:
        try_predict_samples(model, [sample])
        frames = create_evenly_timed_frames([lambda: np.tile(sample, (4, 4))])
        list(VideoPredictor(model).predict_windows(frames))
