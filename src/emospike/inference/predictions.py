"""Convert samples and scores to predictions: a label with its probabilities, or no label and the reason."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from emospike.errors import EmospikeError, NoDetectionError, SampleError
from emospike.inference.predictor import Predictor

Label = Hashable
Probabilities = dict[Label, float]
# A JSON object with `label` and `scores`, and with `reason` if `label` is None. A face adds `box`, a timeline row adds
# `start` and `end`, and a file's entry adds `path`.
Prediction = dict[str, Any]
# A recording of up to this duration is one clip, and gets the same label as from `predict` and in a study.
CLIP_SECONDS = 10
# The second most probable class is shown if its probability is within this of the label's.
RUNNER_UP_MARGIN = 0.15


def create_prediction(probabilities: Probabilities) -> Prediction:
    """Return the prediction whose label is the most probable class in `probabilities`, the first one in a tie."""
    return {"label": max(probabilities, key=probabilities.__getitem__), "scores": probabilities}


def create_refusal(reason: str | EmospikeError) -> Prediction:
    """Return a prediction with no label, and with the `reason` for that."""
    return {"label": None, "scores": {}, "reason": str(reason)}


def find_close_runner_up(prediction: Prediction) -> Label | None:
    """Return the most probable class besides the label of `prediction`, or None if it is `RUNNER_UP_MARGIN` behind."""
    other_scores = dict(prediction["scores"])
    label_score = other_scores.pop(prediction["label"], 0)
    if not other_scores:
        return None
    runner_up = max(other_scores, key=other_scores.__getitem__)
    return runner_up if label_score - other_scores[runner_up] < RUNNER_UP_MARGIN else None


def scores_to_predictions(model: Predictor, scores: np.ndarray) -> list[Prediction]:
    """Return a prediction for each row of the (samples, classes) raw `scores` of `model`."""
    return [_probabilities_to_prediction(model, row) for row in model.scores_to_probabilities(scores)]


def average_predictions(predictions: Sequence[Prediction], weights: Sequence[float] | None = None) -> Prediction:
    """Return the prediction for the mean of the probabilities in `predictions`, weighted by `weights` if given."""
    probabilities = [list(prediction["scores"].values()) for prediction in predictions]
    mean_probabilities = np.average(probabilities, axis=0, weights=weights)
    average = create_prediction(dict(zip(predictions[0]["scores"], mean_probabilities.tolist(), strict=True)))
    # A unanimous label is kept, since an overridden `predict` need not return the most probable class.
    if len({prediction["label"] for prediction in predictions}) == 1:
        average["label"] = predictions[0]["label"]
    return average


def predict_samples(model: Predictor, samples: Sequence[Any]) -> list[Prediction]:
    """Return a prediction for each of `samples`, or raise the error of the first one that can't be read."""
    predictions = []
    for result in try_predict_samples(model, samples):
        if isinstance(result, EmospikeError):
            raise result
        predictions.append(result)
    return predictions


def try_predict_samples(model: Predictor, samples: Sequence[Any]) -> list[Prediction | EmospikeError]:
    """Return a prediction for each of `samples`, or its error if it can't be read. Each sample is encoded once."""
    with model.prediction_context():
        if model.overrides_prediction():
            return [_predict_with_overrides(model, sample) for sample in samples]
        return list(_predict_in_batches(model, samples))


def _predict_in_batches(model: Predictor, samples: Sequence[Any]) -> Iterator[Prediction | EmospikeError]:
    # Segments of a recording are never in the cache, and a lookup costs as much as encoding a batch.
    has_paths = any(isinstance(sample, str) for sample in samples)
    for results in model.front_end_.try_encode_batches(samples, use_cache=has_paths):
        encoded = [result for result in results if isinstance(result, np.ndarray)]
        predictions = iter(scores_to_predictions(model, model.score_encoded(encoded).astype(float)) if encoded else ())
        for result in results:
            if isinstance(result, np.ndarray):
                yield next(predictions)
            elif isinstance(result, NoDetectionError):
                yield create_refusal(result)
            else:
                yield result


def _predict_with_overrides(model: Predictor, sample: Any) -> Prediction | EmospikeError:
    """Predict through `predict` and `predict_proba`, since a subclass overrides a prediction method."""
    try:
        label = np.asarray(model.predict([sample])).item()
        if label is None:
            return create_refusal(model.front_end_.find_encoding_errors([sample]).get(0, "the model gives it no label"))
        return _probabilities_to_prediction(model, model.predict_proba([sample])[0]) | {"label": label}
    except EmospikeError as error:
        sample_name = sample if isinstance(sample, str) else "sample 0"
        return SampleError(str(error).removeprefix(f"{sample_name}: "))


def _probabilities_to_prediction(model: Predictor, probabilities: np.ndarray) -> Prediction:
    return create_prediction(dict(zip(model.classes_.tolist(), probabilities.tolist(), strict=True)))
