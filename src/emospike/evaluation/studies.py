"""Evaluate models within one corpus and across corpora."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from emospike.configuration.model_factory import Models, create_named_models
from emospike.data.dataset import Dataset
from emospike.data.pooling import require_one_modality
from emospike.errors import EmospikeError
from emospike.evaluation import leakage
from emospike.evaluation.conditions import list_conditions
from emospike.evaluation.experiment import (
    DataSource,
    Experiment,
    Trial,
    adapt_models,
    as_dataset,
    filter_usable_samples,
    require_classes,
)
from emospike.evaluation.protocols import DEFAULT_FOLD_COUNT, Folds, assign_people_to_folds, plan_splits
from emospike.evaluation.ranges import add_range_columns
from emospike.evaluation.results import Study
from emospike.serialization.run_directory import DirectoryPath, lock_study_directory


def evaluate(
    data: DataSource,
    models: Models = None,
    *,
    subjects: str | None = None,
    protocol: str | None = None,
    folds: Folds = None,
    noise: Iterable[str] = (),
    lesion: Iterable[str] = (),
    by: Sequence[str] = (),
    seed: int = 0,
    seeds: int = 1,
    out: DirectoryPath = None,
    scheduler: str | None = None,
    command: str | None = None,
) -> Study:
    """Cross-validate `models` on `data`, all with the same folds and the same noisy inputs.

    `noise` and `lesion` list further test conditions as `KIND:LEVEL`, and `by` lists columns to group the scores by.
    `seed` fixes the folds and the noise, and each model is fitted with `seeds` consecutive seeds. Jobs run on the Dask
    `scheduler` if one is given. With `out`, finished jobs are cached in that directory, and the results are written
    there along with `command`.
    """
    data = add_range_columns(require_classes(as_dataset(data, subjects)), by)
    named_models = adapt_models(create_named_models(models, data.modality), data)
    conditions = list_conditions(noise, lesion, data.modality)
    plan = plan_splits(filter_usable_samples(data, named_models.values()), protocol, folds, seed)
    experiment = Experiment.from_plan(named_models, plan, conditions=conditions, by=by, seed=seed, seed_count=seeds)
    return run_study(experiment, out, scheduler, command)


def cross_evaluate(
    corpora: Sequence[DataSource],
    models: Models = None,
    *,
    subjects: str | None = None,
    noise: Iterable[str] = (),
    lesion: Iterable[str] = (),
    by: Sequence[str] = (),
    seed: int = 0,
    seeds: int = 1,
    out: DirectoryPath = None,
    scheduler: str | None = None,
    command: str | None = None,
) -> Study:
    """Train `models` on each of `corpora` and test on each other one, over the classes that all of them have.

    The keyword parameters are those of `evaluate`.
    """
    datasets = [add_range_columns(as_dataset(corpus, subjects), by) for corpus in corpora]
    names = [data.name for data in datasets]
    if len(names) < 2 or len(set(names)) < len(names):
        raise EmospikeError(f"cross-eval needs two or more different corpora, but got {names}")
    require_one_modality(datasets, "cross")
    modality = datasets[0].modality
    classes, notes = _find_shared_classes(datasets)
    named_models = adapt_models(create_named_models(models, modality), *datasets)
    conditions = list_conditions(noise, lesion, modality)
    datasets = [
        leakage.add_group_columns(filter_usable_samples(data.with_classes(classes), named_models.values()))
        for data in datasets
    ]

    trials = []
    for source in datasets:
        targets = [data for data in datasets if data is not source]
        source_trials, source_notes = _create_cross_corpus_trials(source, targets, seed)
        trials += source_trials
        notes += source_notes
    shares_subjects = leakage.merge_shares_subjects([value for trial in trials for value in trial.shares_subjects])
    notes += leakage.get_subject_notes(shares_subjects)
    experiment = Experiment(named_models, trials, "cross-corpus", notes, conditions, by, seed=seed, seed_count=seeds)
    return run_study(experiment, out, scheduler, command)


def run_study(
    experiment: Experiment, output_directory: DirectoryPath, scheduler: str | None, command: str | None
) -> Study:
    """Run `experiment`. If there is an `output_directory`, lock it and save the results there with `command`."""
    with lock_study_directory(output_directory) as directory:
        study = experiment.run(directory, scheduler)
        study.command = command
        if directory:
            study.save(directory)
    return study


def _find_shared_classes(datasets: Sequence[Dataset]) -> tuple[list[str], list[str]]:
    """Return the classes that all `datasets` have, and notes that list them and the dropped classes."""
    shared_classes = sorted(set.intersection(*(set(data.classes) for data in datasets)))
    if len(shared_classes) < 2:
        amount = "only one" if shared_classes else "no"
        listing = "; ".join(f"{data.name} has {', '.join(data.classes)}" for data in datasets)
        raise EmospikeError(f"the corpora have {amount} shared class, and need two: {listing}")
    notes = [f"Shared classes: {', '.join(shared_classes)}."]
    for data in datasets:
        dropped_classes = sorted(set(data.classes) - set(shared_classes))
        if dropped_classes:
            notes.append(f"Dropped from {data.name}: {', '.join(dropped_classes)}.")
    return shared_classes, notes


def _create_cross_corpus_trials(source: Dataset, targets: list[Dataset], seed: int) -> tuple[list[Trial], list[str]]:
    """Return the trials that train on `source`, and their notes.

    The targets that don't overlap `source` share one trial. Each other target gets trials of its own.
    """
    trials = []
    notes = []
    overlaps = [(target, leakage.find_overlap(source, target)) for target in targets]
    disjoint = [(target, overlap) for target, overlap in overlaps if not overlap.mask.any()]
    if disjoint:
        tests = [target for target, _ in disjoint]
        shares_subjects = [overlap.shares_subjects(~overlap.mask) for _, overlap in disjoint]
        trials.append(Trial(require_classes(source), tests, shares_subjects))

    for target, overlap in overlaps:
        if overlap.copies.all() and leakage.find_overlap(target, source).copies.all():
            raise EmospikeError(f"{source.name}: all its samples are in {target.name} too")
        if not overlap.mask.any():
            continue
        folds = _split_overlapping_target(target, source, overlap.mask.mean(), seed)
        for fold in folds:
            train_rows = np.flatnonzero(~leakage.find_overlap(source, fold).mask)
            if len(set(source.labels[train_rows])) < 2:
                raise EmospikeError(
                    f"{source.name}: too little is left without the people and samples of {target.name}; "
                    f"the remaining {len(train_rows)} samples have fewer than two classes"
                )
            # Every person known to be in the fold has been removed from training.
            trials.append(Trial(source.select(train_rows), [fold], [False if overlap.is_certain else None]))
        fold_description = f", in {len(folds)} folds of people" if len(folds) > 1 else ""
        notes.append(
            f"{overlap.mask.sum()} samples of {source.name} have their person or a copy in {target.name}. "
            f"They were kept out of training for its test{fold_description}."
        )
    return trials, notes


def _split_overlapping_target(target: Dataset, source: Dataset, overlap_fraction: float, seed: int) -> list[Dataset]:
    """Split `target` into the fewest folds that each leave about as much of `source` to train on as `evaluate` would.

    `overlap_fraction` is the fraction of `source` that overlaps `target`.
    """
    people = leakage.get_people(target)
    is_shared = leakage.find_overlap(target, source).people
    if people is None or not is_shared.any():
        return [target]
    fold_count = min(math.ceil(overlap_fraction * DEFAULT_FOLD_COUNT), len(set(people[is_shared])))
    fold_indices = np.zeros(len(target), int)
    fold_indices[is_shared] = assign_people_to_folds(people[is_shared], fold_count, seed)
    return [target.select(np.flatnonzero(fold_indices == fold)) for fold in range(fold_count)]
