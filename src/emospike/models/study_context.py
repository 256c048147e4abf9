"""What a study knows about a fold's training data, beyond the `X` and `y` that it passes to `fit`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from emospike.data.modalities import Modality
from emospike.serialization.training_record import TrainingRecord


@dataclass(frozen=True)
class StudyContext:
    """The argument of `EmotionClassifier.set_study_context`.

    `samples` are the fold's training samples, and `people` has the person of each. Both are empty for a model that is
    already fitted. `record` is None unless the model is to be saved.
    """

    modality: Modality
    record: TrainingRecord | None
    samples: Sequence[Any] | np.ndarray = ()
    people: Sequence[str] = ()

    def get_modality(self, X: Any) -> Modality | None:
        """Return the study's modality, or None if user code has converted the study's samples to make `X`."""
        first_sample = next(iter(X), None)
        if isinstance(first_sample, str) or any(first_sample is sample for sample in self.samples):
            return self.modality
        return None

    def get_people(self, samples: list[Any]) -> np.ndarray:
        """Return the person of each of `samples`. A sample whose person is unknown gets a unique value."""
        # User code may have passed only some of the study's samples, or converted samples instead of them.
        person_by_key = dict(zip(map(_get_sample_key, self.samples), self.people, strict=True))
        defaults = self.people if len(samples) == len(self.people) else range(len(samples))
        keys = map(_get_sample_key, samples)
        return np.array([person_by_key.get(key, str(default)) for key, default in zip(keys, defaults, strict=True)])


def _get_sample_key(sample: object) -> str | int:
    return sample if isinstance(sample, str) else id(sample)
