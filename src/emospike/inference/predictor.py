"""The interface that a fitted model must have for this package to run it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

import numpy as np

from emospike.data.modalities import Modality
from emospike.encoders.front_end import FrontEnd


class Predictor(Protocol):
    """A fitted classifier. `EmotionClassifier` satisfies this protocol without inheriting from it.

    A sample goes through `front_end_`, `score_encoded` and `scores_to_probabilities`, inside `prediction_context`.
    A shallow copy with another `front_end_` must be a valid predictor too.
    """

    model_name: ClassVar[str]
    classes_: np.ndarray
    modality_: Modality
    front_end_: FrontEnd

    def require_classes(self) -> None:
        """Raise `EmospikeError` unless the model was fitted with labels."""

    def convert_samples(self, X: Any) -> list[Any]:
        """Return the paths or arrays in `X` as a list of samples that `front_end_` accepts."""

    def prediction_context(self) -> AbstractContextManager[None]:
        """Return the context in which predictions are repeatable."""

    def score_encoded(self, encoded: list[np.ndarray]) -> np.ndarray:
        """Return the (samples, classes) raw scores of the `encoded` samples."""

    def scores_to_probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Return the calibrated probabilities for (samples, classes) raw `scores`."""

    def overrides_prediction(self) -> bool:
        """Return whether a subclass overrides a prediction method, so that `score_encoded` would bypass its code."""

    def predict(self, X: Any) -> np.ndarray:
        """Return the label of each sample in `X`, or None for a sample with no face or speech."""

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the (samples, classes) probabilities of the samples in `X`."""

    def timeline(
        self, sample: Any, hop: int | None = None, channel: int | str | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield a row with `start`, `end`, `label` and `scores` for each utterance or window of `sample`."""
