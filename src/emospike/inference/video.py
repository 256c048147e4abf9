"""Predict each face in an image, and each face in each window of a video."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from emospike.data.modalities import ARRAYS
from emospike.encoders import Encoder
from emospike.encoders.faces import Crop, FaceCrop
from emospike.errors import NoDetectionError
from emospike.inference.predictions import Prediction, average_predictions, create_refusal, predict_samples
from emospike.inference.predictor import Predictor
from emospike.io.video import Frame
from emospike.preprocessing.faces.cascade import NO_FACE, THUMBNAIL_SIZE
from emospike.preprocessing.faces.geometry import ImagePyramid
from emospike.preprocessing.faces.tracking import Tracker

WINDOW_SECONDS = 0.5
# The time between two frames whose faces are scored.
SAMPLING_INTERVAL_SECONDS = 0.1
# The rounding error of a frame's timestamp, which some containers store in whole milliseconds.
TIME_TOLERANCE_SECONDS = 0.002


class _SampledFrame(NamedTuple):
    time: float
    crops_by_face: dict[int, Crop]


@dataclass
class _Window:
    start: float
    frames: list[_SampledFrame] = field(default_factory=list)
    # One prediction for each crop scored so far, in the order of `frames`.
    predictions: list[Prediction] = field(default_factory=list)


class VideoPredictor:
    """Splits a model at its `face-crop` encoder, so that every face is scored as `predict` scores the largest."""

    def __init__(self, model: Predictor) -> None:
        self._model = copy.copy(model)
        self._steps_before_crop: list[Encoder] = []
        self._face_crop: FaceCrop | None = None
        steps = list(model.front_end_.steps.items())
        for index, (_, step) in enumerate(steps):
            if isinstance(step, FaceCrop):
                self._steps_before_crop = [earlier_step for _, earlier_step in steps[:index]]
                self._face_crop = step
                self._model.front_end_ = replace(model.front_end_, modality=ARRAYS, steps=dict(steps[index + 1 :]))
                break

    def crop_faces(self, image: np.ndarray) -> list[Crop]:
        """Return the faces in a greyscale `image`, the largest first. Raise `NoDetectionError` if there are none."""
        if self._face_crop is None:
            return [Crop([0, 0, *image.shape[::-1]], image)]
        return list(self._face_crop.iterate_crops(self._preprocess_image(image)))

    def predict_crops(self, crops: Sequence[Crop]) -> list[Prediction]:
        """Return a prediction with `box` for each of `crops`."""
        predictions = predict_samples(self._model, [crop.pixels for crop in crops])
        return [{"box": crop.box} | prediction for crop, prediction in zip(crops, predictions, strict=True)]

    def predict_windows(self, frames: Iterable[Frame], hop: int | None = None) -> Iterator[list[Prediction]]:
        """Yield each window's timeline rows as soon as its last frame arrives.

        A window is `hop` frames long, or `WINDOW_SECONDS` if `hop` is None.
        """
        tracker = Tracker()
        window = _Window(0.0)
        for frame_count, frame in enumerate(frames, 1):
            if frame_count == 1:
                window.start = frame.start
            elif not hop and window.frames and frame.start >= get_next_multiple(window.start, WINDOW_SECONDS):
                # The window's last frames were dropped.
                yield self._finish_window(window, frame.start)
                window = _Window(frame.start)
            self._sample_frame_if_due(window, frame, tracker)
            deadline = get_next_multiple(window.start, WINDOW_SECONDS) - TIME_TOLERANCE_SECONDS
            is_complete = frame_count % hop == 0 if hop else frame.end >= deadline
            if is_complete:
                yield self._finish_window(window, frame.end)
                window = _Window(frame.end)
            elif not hop and window.frames[-1].time + SAMPLING_INTERVAL_SECONDS >= deadline:
                # A window's faces are scored in one batch, as soon as no further frame is due to be sampled.
                self._score_pending_crops(window)
        if window.frames:
            yield self._finish_window(window, frame.end)

    def _sample_frame_if_due(self, window: _Window, frame: Frame, tracker: Tracker) -> None:
        if not window.frames:
            # Searches for new faces run at the start of a window, where they delay no prediction.
            search_sizes = tracker.get_due_searches(frame.start + TIME_TOLERANCE_SECONDS)
            window.frames.append(_SampledFrame(window.start, self._track_faces(tracker, frame.grey(), search_sizes)))
        elif frame.start >= window.frames[-1].time + SAMPLING_INTERVAL_SECONDS - TIME_TOLERANCE_SECONDS:
            window.frames.append(_SampledFrame(frame.start, self._track_faces(tracker, frame.grey(), ())))

    def _score_pending_crops(self, window: _Window) -> None:
        crops = [crop for frame in window.frames for crop in frame.crops_by_face.values()]
        pending_crops = crops[len(window.predictions) :]
        if pending_crops:
            window.predictions += self.predict_crops(pending_crops)

    def _finish_window(self, window: _Window, end: float) -> list[Prediction]:
        self._score_pending_crops(window)
        return _create_window_rows(window, end)

    def _preprocess_image(self, image: np.ndarray) -> np.ndarray:
        for step in self._steps_before_crop:
            image = step(image)
        return image

    def _track_faces(self, tracker: Tracker, image: np.ndarray, search_sizes: tuple[range, ...]) -> dict[int, Crop]:
        """Return the crops of `image` by face ID."""
        # A video of an already cropped face needs no tracking.
        if self._face_crop is None or max(image.shape) <= 2 * THUMBNAIL_SIZE:
            try:
                return dict(enumerate(self.crop_faces(image), 1))
            except NoDetectionError:
                return {}
        pyramid = ImagePyramid(self._preprocess_image(image))
        faces = tracker.track_faces(pyramid, search_sizes)
        if not faces:
            return dict(enumerate(self._face_crop.get_fallback_crops(pyramid), 1))
        return {face_id: self._face_crop.crop(pyramid, face) for face_id, face in faces.items()}


def get_next_multiple(time: float, step: float) -> float:
    """Return the first multiple of `step` that is more than `TIME_TOLERANCE_SECONDS` after `time`, in seconds."""
    return ((time + TIME_TOLERANCE_SECONDS) // step + 1) * step


def _create_window_rows(window: _Window, end: float) -> list[Prediction]:
    """Return a row for each run of sampled frames that have the same face, and for each run that has no face."""
    times = [round(frame.time, 3) for frame in window.frames] + [round(end, 3)]
    tracks = _group_predictions_by_face(window)
    rows = []
    for face_id, track in tracks.items():
        for run in _split_consecutive(track):
            predictions = [track[index] for index in run]
            mean_box = np.mean([prediction["box"] for prediction in predictions], axis=0)
            box = mean_box.round().astype(int).tolist()
            row = {"start": times[run[0]], "end": times[run[-1] + 1], "face": face_id, "box": box}
            rows.append(row | average_predictions(predictions))
    empty_indices = set(range(len(window.frames))).difference(*tracks.values())
    for run in _split_consecutive(sorted(empty_indices)):
        rows.append({"start": times[run[0]], "end": times[run[-1] + 1]} | create_refusal(NO_FACE))
    return sorted(rows, key=lambda row: (row["start"], row.get("face", 0)))


def _group_predictions_by_face(window: _Window) -> dict[int, dict[int, Prediction]]:
    """Return the predictions that have a label, by face ID and then by index in `window.frames`."""
    predictions = iter(window.predictions)
    tracks: dict[int, dict[int, Prediction]] = defaultdict(dict)
    for index, frame in enumerate(window.frames):
        for face_id in frame.crops_by_face:
            prediction = next(predictions)
            if prediction["label"] is not None:
                tracks[face_id][index] = prediction
    return tracks


def _split_consecutive(indices: Iterable[int]) -> Iterator[list[int]]:
    """Yield each run of consecutive integers in ascending `indices`."""
    for _, run in groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0]):
        yield [index for _, index in run]
