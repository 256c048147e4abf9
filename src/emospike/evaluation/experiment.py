"""The steps that all studies share: fit each model on each trial, predict under each condition, and score."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import numpy as np
import pandas as pd
from sklearn.base import clone

from emospike.data.dataset import Dataset
from emospike.data.loading import load_dataset
from emospike.data.modalities import Modality
from emospike.encoders.front_end import FrontEnd
from emospike.errors import EmospikeError, NoDetectionError
from emospike.evaluation.conditions import Condition
from emospike.evaluation.jobs import Job, JobResult, Partition, Predictions, describe_model
from emospike.evaluation.leakage import PERSON_COLUMN, SAMPLE_COLUMN, find_overlap, merge_shares_subjects
from emospike.evaluation.protocols import SplitPlan
from emospike.evaluation.results import ResultKey, Study, compare_models, concatenate_predictions, create_result
from emospike.evaluation.results_schema import Cost, Example
from emospike.evaluation.runner import run_jobs
from emospike.models.base import EmotionClassifier
from emospike.models.warm_start import get_start_record
from emospike.serialization.training_record import TrainingRecord
from emospike.utils.settings import suggest_choice

DataSource = Dataset | str | os.PathLike[str]


@dataclass(frozen=True)
class Trial:
    """One training set and the test sets that its models are scored on.

    `train` is None if the models are already fitted. Each of `tests` has the columns of `add_group_columns`, and an
    entry in `shares_subjects`.
    """

    train: Dataset | None
    tests: Sequence[Dataset]
    shares_subjects: Sequence[bool | None]
    repeat: int = 0


class _Task(NamedTuple):
    """A job, with the model name and the trial that it was created for."""

    model_name: str
    trial: Trial
    job: Job


@dataclass(frozen=True)
class Experiment:
    """Every model on every trial, with `seed_count` model seeds each. `seed` fixes the noise."""

    models: Mapping[str, EmotionClassifier]
    trials: Sequence[Trial]
    protocol: str
    notes: Sequence[str] = ()
    conditions: Sequence[Condition] = (Condition(),)
    # The columns to group the scores by.
    by: Sequence[str] = ()
    seed: int = 0
    seed_count: int = 1
    measure_cost: bool = True
    # Whether to run a paired test on each pair of models.
    compare: bool = True
    # Whether to save one fitted copy of each spiking model in the run directory, for the report to draw.
    save_examples: bool = True
    # The subdirectory of the run directory in which to save the only model, spiking or not.
    model_subdirectory: str | None = None
    # The name of the training data, for models that are already fitted.
    trained_on: str = ""

    @classmethod
    def from_plan(cls, models: Mapping[str, EmotionClassifier], plan: SplitPlan, **options: Any) -> Self:
        """Create an experiment with one trial for each split of `plan`. `options` are further fields."""
        trials = []
        for split in plan.splits:
            tests = [plan.data.select(split.test)] if len(split.test) else []
            shares_subjects = [plan.shares_subjects] * len(tests)
            trials.append(Trial(plan.data.select(split.train), tests, shares_subjects, split.repeat))
        return cls(models, trials, plan.protocol, plan.notes, **options)

    def __post_init__(self) -> None:
        if self.seed_count < 1:
            raise EmospikeError(f"seeds {self.seed_count}: must be at least 1")
        has_lesion = any(condition.lesion for condition in self.conditions)
        if has_lesion and not any(model.spiking for model in self.models.values()):
            raise EmospikeError(f"{', '.join(self.models)}: no spiking neurons to lesion")
        if any(condition.noise for condition in self.conditions):
            for model in self.models.values():
                model.check_noise()

    def run(self, output_directory: Path | None, scheduler: str | None = None) -> Study:
        """Run the jobs, locally or on the Dask `scheduler`, and score them. `output_directory` caches their results."""
        return self._exclude_warm_start_overlap()._run_trials(output_directory, scheduler)

    def _exclude_warm_start_overlap(self) -> Self:
        """Return a copy without the test samples that a `start` model was trained on, or whose people it was."""
        trials = list(self.trials)
        excluded_count = 0
        for model in self.models.values():
            record = get_start_record(model)
            if record is None:
                continue
            for index, trial in enumerate(trials):
                trials[index], count = _exclude_overlap(trial, record)
                excluded_count += count
        if not excluded_count:
            return replace(self, trials=trials)
        trials = [trial for trial in trials if trial.tests]
        if not trials:
            raise EmospikeError(
                "the model to start from was trained on all the test samples or their people; "
                "to train with no score, use --holdout 0"
            )
        note = (
            f"Left {excluded_count} samples out of the test, "
            "since the model to start from has met them or their people."
        )
        return replace(self, trials=trials, notes=[*self.notes, note])

    def _run_trials(self, output_directory: Path | None, scheduler: str | None) -> Study:
        datasets = self._get_datasets()
        modality = next(iter(datasets.values())).modality
        tests = [test for trial in self.trials for test in trial.tests]
        group_columns = {name: _resolve_group_column(name, tests) for name in self.by}

        tasks = self._create_tasks(modality, output_directory)
        cache_directory = output_directory / "jobs" if output_directory else None
        job_results = run_jobs([task.job for task in tasks], cache_directory, scheduler)
        finished = list(zip(tasks, job_results, strict=True))

        predictions = self._collect_predictions(finished, group_columns.values())
        shares_subjects = self._get_shares_subjects()
        synthetic_names = [name for name, data in datasets.items() if data.synthetic]
        prediction_columns = {name: _get_prediction_column(column) for name, column in group_columns.items()}
        results = [
            create_result(key, table, prediction_columns, shares_subjects[key.train, key.test], bool(synthetic_names))
            for key, table in predictions.items()
        ]

        notes = list(self.notes)
        notes += [f"{result.save_error}." for result in job_results if result.save_error]
        notes += [f"{name} is synthetic: its scores say nothing about recognising emotion." for name in synthetic_names]
        return Study(
            results=results,
            comparisons=compare_models(predictions) if self.compare else [],
            costs=self._collect_costs(finished),
            notes=notes,
            skipped=[entry for data in datasets.values() for entry in data.skipped],
            models={name: describe_model(model, modality) for name, model in self.models.items()},
            examples=_collect_examples(finished, output_directory) if output_directory else {},
            unscored=not predictions,
            predictions=concatenate_predictions(predictions),
        )

    def _get_datasets(self) -> dict[str, Dataset]:
        """Return one training or test set of each corpus, by name."""
        datasets = {}
        for trial in self.trials:
            for data in (trial.train, *trial.tests):
                if data is not None:
                    datasets[data.name] = data
        return datasets

    def _get_train_name(self, trial: Trial) -> str:
        return self.trained_on if trial.train is None else trial.train.name

    def _get_shares_subjects(self) -> dict[tuple[str, str], bool | None]:
        """Return whether training and test share subjects, by the names of the two corpora."""
        by_names = {}
        for trial in self.trials:
            for test, shares_subjects in zip(trial.tests, trial.shares_subjects, strict=True):
                by_names[self._get_train_name(trial), test.name] = shares_subjects
        return by_names

    def _create_tasks(self, modality: Modality, output_directory: Path | None) -> list[_Task]:
        """Create a job for each model, seed and trial. Cost is measured once for each model and training corpus."""
        partitions = [_create_partitions(trial) for trial in self.trials]
        tasks = []
        measured = set()
        for name, seed_offset, trial_index in product(self.models, range(self.seed_count), range(len(self.trials))):
            trial = self.trials[trial_index]
            train, tests = partitions[trial_index]
            model = self.models[name]
            if train is not None:
                model = clone(model).set_params(seed=(model.seed + seed_offset) % 2**32)
            cost_key = name, self._get_train_name(trial)
            measure_cost = self.measure_cost and cost_key not in measured
            measured.add(cost_key)
            job = Job(model, modality, train, tests, self.conditions, self.seed, measure_cost)
            if output_directory and trial.train is not None:
                job = replace(job, checkpoint_directory=output_directory.absolute() / "jobs")
                if seed_offset == 0 and trial_index == 0:
                    job = self._enable_saving(job, trial.train, output_directory.absolute())
            tasks.append(_Task(name, trial, job))
        return tasks

    def _enable_saving(self, job: Job, train: Dataset, output_directory: Path) -> Job:
        """Return a copy of `job` that saves its model, or `job` itself if that model is not to be saved."""
        recorded_job = replace(job, record=TrainingRecord.from_dataset(train, self.protocol))
        if self.model_subdirectory and job.model.savable:
            return replace(recorded_job, model_directory=output_directory / self.model_subdirectory)
        # The directory is named by the key, so that a cached job never refers to another job's model.
        # A job with user code has no key, and a report could not load its model anyway.
        if self.save_examples and job.model.spiking and recorded_job.key:
            return replace(recorded_job, model_directory=output_directory / "models" / recorded_job.key)
        return job

    def _collect_predictions(
        self, finished: Sequence[tuple[_Task, JobResult]], group_columns: Collection[str]
    ) -> dict[ResultKey, pd.DataFrame]:
        """Return one table for each result, with the predictions of all its trials and seeds."""
        tables = defaultdict(list)
        fold_counts = Counter[tuple[ResultKey, int, int]]()
        for (model_name, trial, job), result in finished:
            train_name = self._get_train_name(trial)
            for test, by_condition in zip(trial.tests, result.predictions, strict=True):
                samples = _describe_samples(test, group_columns).assign(seed=int(job.model.seed), repeat=trial.repeat)
                for condition, predictions in zip(self.conditions, by_condition, strict=True):
                    if predictions is None:
                        continue
                    key = ResultKey(model_name, train_name, test.name, self.protocol, *condition)
                    repeat_key = key, int(job.model.seed), trial.repeat
                    tables[key].append(_add_predictions(samples, predictions, fold=fold_counts[repeat_key]))
                    fold_counts[repeat_key] += 1
        return {key: pd.concat(parts, ignore_index=True) for key, parts in tables.items()}

    def _collect_costs(self, finished: Sequence[tuple[_Task, JobResult]]) -> list[Cost]:
        return [
            cast(Cost, {"model": task.model_name, "train": self._get_train_name(task.trial), **result.cost})
            for task, result in finished
            if result.cost
        ]


def as_dataset(source: DataSource, subjects: str | None) -> Dataset:
    """Return `source` if it is a dataset, and otherwise load it with the `subjects` rule."""
    if not isinstance(source, Dataset):
        return load_dataset(source, subjects=subjects)
    if subjects is not None:
        raise EmospikeError(f"{source.name}: is loaded already; give `subjects` to `load_dataset`")
    return source


def adapt_models(models: Mapping[str, EmotionClassifier], *datasets: Dataset) -> dict[str, EmotionClassifier]:
    """Return `models` with the settings that `datasets` imply, so that every fold has the same settings."""
    samples = [sample for data in datasets for sample in data.samples]
    return {name: model.adapt_to(samples, datasets[0].modality) for name, model in models.items()}


def filter_usable_samples(data: Dataset, models: Iterable[EmotionClassifier]) -> Dataset:
    """Skip the samples of `data` that any of `models` can't encode, so that all are scored on the same samples."""
    checked_front_ends = []
    for model in models:
        _, front_end = model.resolve(data.modality)
        if front_end not in checked_front_ends:
            checked_front_ends.append(front_end)
            data = filter_encodable_samples(data, front_end.adapt_to(list(data.samples)))
    return data


def filter_encodable_samples(data: Dataset, front_end: FrontEnd) -> Dataset:
    """Skip the samples of `data` that `front_end` can't encode.

    Samples with no face or speech are kept and count as errors, unless no sample at all can be encoded.
    """
    errors = front_end.find_encoding_errors(list(data.samples)) if front_end.steps else {}
    if len(errors) < len(data):
        errors = {row: error for row, error in errors.items() if not isinstance(error, NoDetectionError)}
    return data.skip_rows(errors).require_samples()


def require_classes(data: Dataset) -> Dataset:
    """Return `data`, or raise if it has fewer than two classes."""
    if len(data.classes) < 2:
        raise EmospikeError(f"{data.name}: has only one class, {data.classes[0]}; training needs at least two")
    return data


def _exclude_overlap(trial: Trial, record: TrainingRecord) -> tuple[Trial, int]:
    """Return `trial` without the test samples that overlap `record`, and their count. Empty test sets are dropped."""
    tests = []
    shares_subjects = []
    excluded_count = 0
    for test, shared_with_train in zip(trial.tests, trial.shares_subjects, strict=True):
        overlap = find_overlap(test, record)
        excluded_count += int(overlap.mask.sum())
        remaining = test.select(np.flatnonzero(~overlap.mask))
        if len(remaining):
            tests.append(remaining)
            shares_subjects.append(merge_shares_subjects([shared_with_train, overlap.shares_subjects(~overlap.mask)]))
    return replace(trial, tests=tests, shares_subjects=shares_subjects), excluded_count


def _create_partitions(trial: Trial) -> tuple[Partition | None, list[Partition]]:
    train = None if trial.train is None else Partition.from_dataset(trial.train, with_labels=True)
    return train, [Partition.from_dataset(test, with_labels=False) for test in trial.tests]


def _collect_examples(finished: Sequence[tuple[_Task, JobResult]], output_directory: Path) -> dict[str, Example]:
    """Return the directory of each model that was saved, and the path of a sample to draw its spikes for."""
    examples: dict[str, Example] = {}
    for (model_name, trial, job), result in finished:
        if result.save_error or not job.model_directory:
            continue
        data = next(data for data in (*trial.tests, trial.train) if data is not None)
        sample = data.samples[0]
        examples[model_name] = {
            "folder": str(job.model_directory.relative_to(output_directory.absolute())),
            "sample": sample if isinstance(sample, str) else None,
        }
    return examples


def _resolve_group_column(name: str, tests: Sequence[Dataset]) -> str:
    """Return the column that the `--by` value `name` refers to. All of `tests` must have it."""
    columns = set.intersection(*(set(test.table) for test in tests)) - {"digest", PERSON_COLUMN, SAMPLE_COLUMN}
    if name.lower() not in columns:
        raise EmospikeError(f"{tests[0].name}: has no column '{name}' to group by; {suggest_choice(name, columns)}")
    return name.lower()


def _get_prediction_column(group_column: str) -> str:
    """Return the name that a dataset's `group_column` has in the table of predictions."""
    return f"by {group_column}"


def _add_predictions(samples: pd.DataFrame, predictions: Predictions, fold: int) -> pd.DataFrame:
    """Return `samples` with the columns `predicted`, `confidence` and `fold`, and each class's probability."""
    probabilities = pd.DataFrame(predictions.probabilities, index=samples.index, dtype=float)
    table = samples.assign(predicted=predictions.labels, confidence=probabilities.max(axis=1), fold=fold)
    return pd.concat([table, probabilities.add_prefix("probability ")], axis=1)


def _describe_samples(test: Dataset, group_columns: Collection[str]) -> pd.DataFrame:
    """Return the columns of the predictions table that come from the dataset. `metrics` defines `unit` and `sample`."""
    table = test.table
    groups = {_get_prediction_column(column): np.asarray(table[column]) for column in group_columns}
    unit = table.get(PERSON_COLUMN, table[SAMPLE_COLUMN])
    return table.filter(["path", "subject", "label"]).assign(unit=unit, sample=table[SAMPLE_COLUMN], **groups)
