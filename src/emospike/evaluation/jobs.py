"""A job is one fit and its predictions: the unit of work that is distributed to workers and cached on disk."""

import copy
import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel
from sklearn.base import clone

import emospike
from emospike.data.dataset import Dataset
from emospike.data.modalities import Modality
from emospike.data.samples import NoisySample
from emospike.data.votes import get_votes
from emospike.errors import EmospikeError
from emospike.evaluation.conditions import Condition, parse_lesion
from emospike.evaluation.leakage import PERSON_COLUMN, SAMPLE_COLUMN
from emospike.evaluation.metrics import REFUSED_LABEL
from emospike.models import user_code, warm_start
from emospike.models.base import EmotionClassifier
from emospike.models.persistence import UnsavableError
from emospike.models.study_context import StudyContext
from emospike.preprocessing.noise.registry import Noise
from emospike.serialization.training_record import TrainingRecord
from emospike.utils.cache import hash_json
from emospike.utils.code_digest import hash_source_files
from emospike.utils.user_errors import wrap_user_errors

COST_SAMPLE_COUNT = 9


@dataclass(frozen=True)
class Partition:
    """Samples that any worker can open, with the digests of their contents.

    A test partition has no `labels` or `votes`, so that they can't leak to the model.
    """

    samples: list[Any]
    digests: list[str]
    labels: list[str] | None
    people: Sequence[str] = ()
    # For each sample, the votes for each class.
    votes: list[list[float]] | None = None

    @classmethod
    def from_dataset(cls, data: Dataset, *, with_labels: bool) -> Self:
        """Create a partition of all the samples of `data`, with their paths made absolute."""
        working_directory = str(Path.cwd())
        samples = [
            os.path.join(working_directory, sample) if isinstance(sample, str) else sample  # noqa: PTH118 (faster)
            for sample in data.samples
        ]
        table = data.table
        people = table.get(PERSON_COLUMN, table.get(SAMPLE_COLUMN, table["digest"]))
        labels = data.labels.tolist() if with_labels else None
        votes = get_votes(table) if with_labels else None
        vote_lists = None if votes is None else votes.tolist()
        return cls(samples, table["digest"].tolist(), labels, people.tolist(), vote_lists)


class Predictions(BaseModel):
    """A model's labels for one test partition under one condition."""

    labels: list[str]
    # For each class, its calibrated probability for each sample, or None for a refused sample. It is empty if the model
    # gives no probabilities.
    probabilities: dict[str, list[float | None]]


class JobResult(BaseModel):
    """The output of a job, which is cached as JSON."""

    # Indexed by test partition, then by condition. An entry is None if its condition doesn't apply to the model.
    predictions: list[list[Predictions | None]]
    cost: dict[str, float] | None
    # The reason why the model could not be saved.
    save_error: str | None = None


@dataclass(frozen=True)
class Job:
    """Fit `model` on `train`, and predict each of `tests` under each of `conditions`.

    If `train` is None, `model` is already fitted. `seed` fixes the noise. A job that saves its model in
    `model_directory` also has a `record`.
    """

    model: EmotionClassifier
    modality: Modality
    train: Partition | None
    tests: Sequence[Partition]
    conditions: Sequence[Condition]
    seed: int
    measure_cost: bool = False
    record: TrainingRecord | None = None
    model_directory: Path | None = None
    checkpoint_directory: Path | None = None

    @cached_property
    def key(self) -> str | None:
        """The digest of everything that determines the result, or None if the job can't be cached."""
        if self.train is None:
            return None
        model_digest = compute_model_digest(self.model, self.modality)
        if model_digest is None:
            return None
        device_type = self.model.get_compute_device().partition(":")[0]
        partitions = [(part.digests, part.labels, part.people, part.votes) for part in (self.train, *self.tests)]
        recorded_people = self.record.people if self.record else None
        options = self.conditions, self.seed, self.measure_cost, recorded_people
        return hash_json(model_digest, device_type, partitions, options)

    @property
    def checkpoint_path(self) -> Path | None:
        """The file in which the fit saves its progress, or None if it saves none."""
        if not self.checkpoint_directory or not self.key:
            return None
        return self.checkpoint_directory / f"{self.key}.checkpoint.safetensors"

    def matches_result(self, result: JobResult) -> bool:
        """Return whether `result` has the label counts and the cost that this job would produce."""
        expected_counts = [
            [len(test.samples) if _is_applicable(condition, self.model) else None for condition in self.conditions]
            for test in self.tests
        ]
        actual_counts = [
            [None if predictions is None else len(predictions.labels) for predictions in by_condition]
            for by_condition in result.predictions
        ]
        has_cost = "latency_ms" in (result.cost or {})
        return actual_counts == expected_counts and has_cost == self.measure_cost


def describe_model(model: EmotionClassifier, modality: Modality) -> dict[str, Any]:
    """Return the entry for `model` under `models` in results.json. An unfitted model is resolved for `modality`."""
    if hasattr(model, "front_end_"):
        settings, front_end = model.settings_, model.front_end_
    else:
        settings, front_end = model.resolve(modality)
    description: dict[str, Any] = {
        "model": model.model_name,
        "preset": model.preset,
        "seed": int(model.seed),
        "settings": settings.model_dump(mode="json"),
        "encoders": front_end.describe(),
    }
    if code_description := user_code.describe_user_code(model):
        description["own_code"] = code_description
    if weights_name := warm_start.get_start_weights_name(model):
        description["start"] = weights_name
    return description


def compute_model_digest(model: EmotionClassifier, modality: Modality) -> str | None:
    """Return a digest of the settings and code of `model`, or None if it has user code, which may read anything."""
    if user_code.get_user_parts(model):
        return None
    _, front_end = model.resolve(modality)
    front_end_identity = front_end.compute_digest()
    if front_end_identity is None:
        return None
    return hash_json(compute_package_digest(), front_end_identity, describe_model(model, modality))


@cache
def compute_package_digest() -> str:
    """Return the SHA-256 digest of emospike's Python source files."""
    return hash_source_files(Path(emospike.__file__).parent)


def run_job(job: Job, device: str | None = None) -> JobResult:
    """Fit, save and test the model of `job`. If `device` is given, it replaces the model's device for the fit."""
    if job.train is None:
        model = copy.copy(job.model).set_study_context(StudyContext(job.modality, job.record))
    else:
        model = _fit_model(job, job.train, device)
    return _save_and_test_model(model, job)


def _fit_model(job: Job, train: Partition, device: str | None) -> EmotionClassifier:
    samples = _to_object_array(train.samples)
    model = clone(job.model).set_study_context(StudyContext(job.modality, job.record, samples, train.people))
    model.device = device or model.device
    votes = train.votes if model.supports_votes else None
    options = {"modality": job.modality, "checkpoint": job.checkpoint_path, "votes": votes}
    # The `fit` of a user's subclass may not declare these keywords.
    parameters = inspect.signature(model.fit).parameters
    model.fit(samples, np.array(train.labels), **{name: value for name, value in options.items() if name in parameters})
    return model


def _save_and_test_model(model: EmotionClassifier, job: Job) -> JobResult:
    save_error = None
    if job.model_directory:
        try:
            model.save(job.model_directory, overwrite=True)
        except UnsavableError as error:
            save_error = str(error)
    predictions = [
        [_predict_partition(model, test, condition, job.seed) for condition in job.conditions] for test in job.tests
    ]
    cost = _measure_cost(model, job.tests[0].samples) if job.measure_cost else None
    return JobResult(predictions=predictions, cost=cost, save_error=save_error)


def _to_object_array(samples: list[Any]) -> np.ndarray:
    """Return an array like `Dataset.samples`. It is a copy, so user code may modify it."""
    return np.fromiter(samples, object, len(samples))


def _measure_cost(model: EmotionClassifier, samples: list[Any]) -> dict[str, float] | None:
    """Return None if a subclass overrides fitting or prediction but not `cost`, which would measure the base class."""
    is_customised = user_code.overrides_any(model, "fit", *user_code.PREDICTION_METHODS)
    if is_customised and not user_code.overrides_any(model, "cost"):
        return None
    indices = np.unique(np.linspace(0, len(samples) - 1, COST_SAMPLE_COUNT).astype(int))
    return model.cost([samples[index] for index in indices])


def _is_applicable(condition: Condition, model: EmotionClassifier) -> bool:
    return not condition.lesion or model.spiking


def _predict_partition(
    model: EmotionClassifier, test: Partition, condition: Condition, noise_seed: int
) -> Predictions | None:
    if not _is_applicable(condition, model):
        return None
    if condition.lesion:
        part, fraction = parse_lesion(condition.lesion)
        model = model.lesioned(part, fraction, model.seed)
    samples = test.samples
    if condition.noise:
        noise = Noise.parse(condition.noise)
        samples = [NoisySample.create_for_row(samples, index, noise, noise_seed) for index in range(len(samples))]

    if type(model).predict is EmotionClassifier.predict and not model.overrides_prediction():
        scores = model.class_scores(_to_object_array(samples))
        labels = model.scores_to_labels(scores)
        matrix = model.scores_to_probabilities(scores).round(4)
        columns = np.where(np.isnan(matrix), None, matrix).T.tolist()  # type: ignore[call-overload]
        probabilities = dict(zip(map(str, model.classes_), columns, strict=True))
    else:
        labels = _call_custom_predict(model, samples, is_noisy=bool(condition.noise))
        probabilities = {}
    return Predictions(
        labels=[REFUSED_LABEL if label is None else str(label) for label in labels],
        probabilities=probabilities,
    )


def _call_custom_predict(model: EmotionClassifier, samples: list[Any], is_noisy: bool) -> np.ndarray:
    """Call a `predict` that may be user code, and check the shape of its output."""
    method_name = f"{type(model).__name__}.predict"
    if is_noisy:
        error_types = (TypeError, AttributeError) if model.overrides_prediction() else ()
        advice = ". Samples with noise are not files, so it must pass them on unread"
        with wrap_user_errors(method_name, *error_types, advice=advice):
            labels = model.predict(_to_object_array(samples))
    else:
        labels = model.predict(_to_object_array(samples))
    if np.shape(labels) != (len(samples),):
        raise EmospikeError(
            f"{method_name}: returned shape {np.shape(labels)}, not a label for each of {len(samples)} samples"
        )
    return labels
