"""Combine a face model's and a speech model's predictions for one video.

No corpus has shown that the combination is more accurate than either model alone.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from emospike.data.modalities import FACES, SPEECH, Modality
from emospike.errors import EmospikeError
from emospike.inference.predictions import Prediction, Probabilities, create_prediction, create_refusal
from emospike.inference.predictor import Predictor
from emospike.preprocessing.faces.cascade import NO_FACE

NO_FACE_OR_SPEECH = f"{NO_FACE}, and no speech"
# An utterance labels a window only if it covers more than this fraction of the window.
MIN_OVERLAP_FRACTION = 0.25
# An utterance gets a row after the last window if it ends more than this many seconds later.
MIN_TRAILING_SECONDS = 0.1


def sort_by_modality(first: Predictor, second: Predictor) -> tuple[Predictor, Predictor]:
    """Return `first` and `second` as (face model, speech model), or raise `EmospikeError` if they can't be combined."""
    models = {model.modality_: model for model in (first, second)}
    if set(models) != {FACES, SPEECH}:
        raise EmospikeError(
            f"only a face model and a speech model combine, but these are for {first.modality_} and {second.modality_}"
        )
    if len(set(first.classes_.tolist()) & set(second.classes_.tolist())) < 2:
        class_lists = "; ".join(", ".join(map(str, model.classes_)) for model in (first, second))
        raise EmospikeError(f"the two models must share two classes or more, but their classes are {class_lists}")
    return models[FACES], models[SPEECH]


def combine_windows(
    windows: Iterable[list[Prediction]], utterances: Iterable[Prediction]
) -> Iterator[list[Prediction]]:
    """Yield the rows of each of `windows`, combined with the one of `utterances` that overlaps the window most.

    Both must be in order of time, and both are read incrementally.
    """
    remaining = (utterance for utterance in utterances if utterance["label"] is not None)
    buffered = deque[Prediction]()
    end = 0.0
    for rows in windows:
        start = rows[0]["start"]
        end = max(row["end"] for row in rows)
        while not buffered or buffered[-1]["start"] < end:
            utterance = next(remaining, None)
            if utterance is None:
                break
            buffered.append(utterance)
        while buffered and buffered[0]["end"] <= start:
            buffered.popleft()
        yield combine_predictions(rows, _find_overlapping_utterance(buffered, start, end))
    # The audio may continue after the last video frame.
    for utterance in (*buffered, *remaining):
        if utterance["end"] > end + MIN_TRAILING_SECONDS:
            empty_row = {"start": max(end, utterance["start"]), "end": utterance["end"]} | create_refusal(NO_FACE)
            yield combine_predictions([empty_row], utterance)


def combine_predictions(rows: list[Prediction], speech: Prediction | None) -> list[Prediction]:
    """Return one window's face `rows` combined with its `speech` prediction, with each model's result in `parts`.

    With several faces the speaker is unknown, so the speech gets a separate row.
    """
    speech_parts = _create_parts(SPEECH, speech)
    face_count = len({row["face"] for row in rows if "face" in row})
    if face_count <= 1:
        return [_create_combined_row(row, _create_parts(FACES, row) | speech_parts) for row in rows]
    face_rows = [_create_combined_row(row, _create_parts(FACES, row)) for row in rows]
    if not speech_parts:
        return face_rows
    interval = {"start": rows[0]["start"], "end": max(row["end"] for row in rows)}
    return [_create_combined_row(interval, speech_parts), *face_rows]


def _find_overlapping_utterance(utterances: Sequence[Prediction], start: float, end: float) -> Prediction | None:
    overlaps = [min(end, utterance["end"]) - max(start, utterance["start"]) for utterance in utterances]
    if max(overlaps, default=0) > (end - start) * MIN_OVERLAP_FRACTION:
        return utterances[overlaps.index(max(overlaps))]
    return None


def _create_parts(modality: Modality, prediction: Prediction | None) -> dict[Modality, Prediction]:
    """Return one model's contribution to a row's `parts`, which is empty if `prediction` has no label."""
    if prediction is None or prediction["label"] is None:
        return {}
    return {modality: {"label": prediction["label"], "scores": prediction["scores"]}}


def _create_combined_row(row: Prediction, parts: dict[Modality, Prediction]) -> Prediction:
    if len(parts) == 2:
        prediction = create_prediction(_average_probabilities(parts[FACES]["scores"], parts[SPEECH]["scores"]))
    elif parts:
        (prediction,) = parts.values()
    else:
        prediction = create_refusal(NO_FACE_OR_SPEECH)
    location = {key: row[key] for key in ("start", "end", "face", "box") if key in row}
    return location | prediction | {"parts": parts}


def _average_probabilities(first: Probabilities, second: Probabilities) -> Probabilities:
    """Return the mean of two distributions, over the union of their classes.

    A model that lacks a class takes the other model's probability for it, so that it doesn't count as a zero.
    """
    first_filled = _fill_missing_classes(first, second)
    second_filled = _fill_missing_classes(second, first)
    return {label: (first_filled[label] + second_filled[label]) / 2 for label in sorted(first_filled, key=str)}


def _fill_missing_classes(probabilities: Probabilities, fallback: Probabilities) -> Probabilities:
    """Return `probabilities` with the classes that only `fallback` has, rescaled so that the sum stays 1."""
    missing = {label: probability for label, probability in fallback.items() if label not in probabilities}
    scale = max(0, 1 - sum(missing.values()))
    return {label: probability * scale for label, probability in probabilities.items()} | missing
