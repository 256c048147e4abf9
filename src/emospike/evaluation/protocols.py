"""Protocols that split a dataset into training and test rows. None of them trains on a copy of a test sample."""

import re
import warnings
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import PredefinedSplit, RepeatedKFold, RepeatedStratifiedKFold

from emospike.data.dataset import Dataset
from emospike.errors import EmospikeError
from emospike.evaluation import leakage

DEFAULT_FOLD_COUNT = 5
DEFAULT_HOLDOUT_COUNT = 10
# A `random` holdout tests one of this many folds, which gives an 80/20 split.
_FOLDS_PER_HOLDOUT = 5

# A number of folds, "loso" to leave one subject out, or None for the protocol's default.
Folds = int | str | None


class Split(NamedTuple):
    """The row indices to train and test on. The splits of one `repeat` test each sample at most once."""

    train: np.ndarray
    test: np.ndarray
    repeat: int = 0


@dataclass(frozen=True)
class SplitPlan:
    """The `splits` of `data`, which has the columns of `add_group_columns`. The first of `notes` describes them."""

    data: Dataset
    protocol: str
    splits: list[Split]
    # None if it is unknown.
    shares_subjects: bool | None
    notes: list[str]


def plan_splits(data: Dataset, protocol: str | None = None, folds: Folds = None, seed: int = 0) -> SplitPlan:
    """Plan the cross-validation of `data`.

    By default, whole people are held out. If no subjects are named, the corpus's official split is preferred, and
    with neither people nor such a split the folds are stratified.
    """
    data = leakage.add_group_columns(data)
    if protocol is None:
        use_official = "subject" not in data.table and _has_leak_free_split(data)
        protocol = "official" if use_official else _choose_fold_protocol(data)
    splits, description = _create_splits(data, protocol, folds, seed)
    plan = _create_plan(data, protocol, splits, description)
    if folds is None:
        _require_training_majority(plan, "--folds")
    return plan


def plan_holdout(data: Dataset, protocol: str | None = None, seed: int = 0, fraction: float | None = None) -> SplitPlan:
    """Plan a single split of `data`.

    By default it is the corpus's official split, unless that shares people. Otherwise a fifth, or `fraction`, of the
    people or samples is tested. With a `fraction` of 0 nothing is tested.
    """
    data = leakage.add_group_columns(data)
    if fraction == 0 and not protocol:
        split = Split(np.arange(len(data)), np.arange(0))
        return SplitPlan(data, "none", [split], None, ["Trained on every sample, so there is no score."])
    if not protocol:
        use_official = _has_leak_free_split(data) and fraction is None
        protocol = "official" if use_official else _choose_fold_protocol(data)
    if fraction is not None and (protocol == "official" or not 0 < fraction < 1):
        raise EmospikeError(f"holdout {fraction}: doesn't go with the protocol {protocol}")

    # This also checks that the protocol suits the data, so it runs even when `fraction` defines the split.
    splits, description = _create_splits(data, protocol, None, seed)
    if fraction is None:
        split = next((split for split in splits if len(split.train) >= len(split.test)), splits[0])
    else:
        is_test = _draw_holdout_mask(data, fraction, seed, by_person=protocol == "subjects")
        split = Split(np.flatnonzero(~is_test), np.flatnonzero(is_test))

    if protocol == "subjects":
        people = data.table[leakage.PERSON_COLUMN]
        tested_count = people[split.test].nunique()
        description = f"Tested on {tested_count} of {people.nunique()} {_describe_people(data)}, unseen in training."
    elif protocol != "official":
        amount = f"{fraction:.0%}" if fraction else "fifth"
        description = f"Tested on a stratified {amount} of the samples."
    plan = _create_plan(data, protocol, [split], description)
    if fraction is None:
        _require_training_majority(plan, "--holdout")
    return plan


def has_official_split(data: Dataset) -> bool:
    """Return whether the `split` column of `data` has a training part and at least one other part."""
    parts = set(data.table.get("split", ()))
    return "train" in parts and len(parts) > 1


def get_official_split(data: Dataset) -> tuple[Split, str]:
    """Return the official split of `data`, and the name of its tested part: `test` or `validation`."""
    if not has_official_split(data):
        raise EmospikeError(f"{data.name}: has no official split into train and test or validation")
    parts = data.table["split"].to_numpy(str)
    test_part = "test" if "test" in parts else "validation"
    return Split(np.flatnonzero(parts == "train"), np.flatnonzero(parts == test_part)), test_part


def assign_people_to_folds(people: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return a fold index for each entry of `people`, which names each sample's person.

    The folds depend neither on labels nor on the zero padding of names, so changing those moves no sample.
    """
    names = sorted(set(people), key=_get_natural_sort_key)
    # Not GroupKFold, whose shuffle would move the actors on whom the published figures were measured.
    fold_indices = np.random.default_rng(seed).permutation(len(names)) % fold_count
    fold_by_name = dict(zip(names, fold_indices, strict=True))
    return np.array([fold_by_name[name] for name in people], int)


def _get_natural_sort_key(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


def _require_training_majority(plan: SplitPlan, option: str) -> None:
    """Raise if a default split trains on under half of the samples. `option` is the flag that overrides this."""
    data = plan.data
    min_train_size = min(len(split.train) for split in plan.splits)
    if plan.protocol == "official" or 2 * min_train_size >= len(data):
        return
    if plan.protocol == "subjects":
        sample_counts = data.table[leakage.PERSON_COLUMN].value_counts()
        cause = f"the largest of its {len(sample_counts)} {_describe_people(data)} has {sample_counts.iat[0]}"
    else:
        cause = "the others are tested, or are copies of test samples"
    raise EmospikeError(
        f"{data.name}: a split would train on only {min_train_size} of {len(data)} samples; {cause}. "
        f"Correct the people with --subjects, or give {option} to accept such a split"
    )


def _draw_holdout_mask(data: Dataset, fraction: float, seed: int, *, by_person: bool) -> np.ndarray:
    """Return a mask of the samples of `fraction` of the people, or of `fraction` of each class's distinct samples."""
    units = data.table[leakage.PERSON_COLUMN if by_person else leakage.SAMPLE_COLUMN]
    # With as many folds as units, the fold indices are a random order of the units.
    order = pd.Series(assign_people_to_folds(units.to_numpy(str), units.nunique(), seed))
    strata = np.zeros(len(data)) if by_person else data.table["label"].groupby(units).transform("first")
    order_by_stratum = order.groupby(strata)
    unit_counts = order_by_stratum.transform("nunique")
    test_counts = (fraction * unit_counts).round().clip(1, None).clip(None, unit_counts - 1)
    return (order_by_stratum.rank("dense") <= test_counts).to_numpy()


def _has_leak_free_split(data: Dataset) -> bool:
    """Return whether `data` has an official split that is not known to share people."""
    if not has_official_split(data):
        return False
    split, _ = get_official_split(data)
    return not leakage.shares_subjects(data, split.train, split.test)


def _choose_fold_protocol(data: Dataset) -> str:
    return "stratified" if leakage.get_people(data) is None else "subjects"


def _describe_people(data: Dataset) -> str:
    return "subjects" if "subject" in data.table else f"possible people (going by {data.people_source})"


def _create_splits(data: Dataset, protocol: str, folds: Folds, seed: int) -> tuple[list[Split], str]:
    """Return the splits of `protocol`, and a sentence that describes them."""
    splitters = {
        "subjects": _create_subject_splits,
        "official": _create_official_splits,
        "stratified": _create_stratified_splits,
        "random": _create_random_splits,
    }
    if protocol not in splitters:
        raise EmospikeError(f"protocol '{protocol}': choose from {', '.join(splitters)}")
    if folds == "loso" and protocol != "subjects":
        raise EmospikeError(f"{data.name}: --folds loso needs subjects, and the protocol subjects")
    if folds not in (None, "loso") and (not str(folds).isdecimal() or int(str(folds)) < 2):
        raise EmospikeError(f"folds '{folds}': write a number from 2 up, or loso")
    return splitters[protocol](data, folds, seed)


def _create_plan(data: Dataset, protocol: str, raw_splits: list[Split], description: str) -> SplitPlan:
    """Remove copies of test samples from the training rows, check the splits, and add the notes that they need."""
    splits = [split._replace(train=leakage.exclude_duplicates(data, split.train, split.test)) for split in raw_splits]
    notes = [description]
    dropped_count = sum(len(split.train) for split in raw_splits) - sum(len(split.train) for split in splits)
    if dropped_count:
        notes.append(f"Dropped {dropped_count} training samples that are copies of test samples.")
    copies_description = data.describe_copies_between_subjects(data.table[leakage.SAMPLE_COLUMN].to_numpy())
    if copies_description:
        notes.append(f"{copies_description}. If two names are one person's, give them the same subject.")

    shares_subjects = leakage.merge_shares_subjects(
        [leakage.shares_subjects(data, split.train, split.test) for split in splits]
    )
    notes += leakage.get_subject_notes(shares_subjects)

    labels = data.labels
    missing_classes = set()
    for split in splits:
        train_classes = set(labels[split.train])
        if len(train_classes) < 2 or not len(split.test):
            raise EmospikeError(
                f"{data.name}: too small to split; a part has no samples, or only one class to train on "
                f"(training classes: {len(train_classes)}, test samples: {len(split.test)})"
            )
        missing_classes |= set(labels[split.test]) - train_classes
    if missing_classes:
        notes.append(f"A test part has classes that its training part lacks: {', '.join(sorted(missing_classes))}.")
    return SplitPlan(data, protocol, splits, shares_subjects, notes)


def _folds_to_splits(fold_indices: np.ndarray, repeat: int = 0) -> list[Split]:
    return [Split(train, test, repeat) for train, test in PredefinedSplit(fold_indices).split()]


def _create_subject_splits(data: Dataset, folds: Folds, seed: int) -> tuple[list[Split], str]:
    people = leakage.get_people(data)
    if people is None:
        raise EmospikeError(f"{data.name}: names no subjects; add a subject column or --subjects, or change --protocol")
    person_count = len(set(people))
    if person_count < 2:
        raise EmospikeError(f"{data.name}: has only one subject, so none can be held out; --protocol random shares it")
    fold_count = person_count if folds == "loso" else int(folds or min(DEFAULT_FOLD_COUNT, person_count))
    if fold_count > person_count:
        raise EmospikeError(f"{data.name}: has {person_count} {_describe_people(data)}, too few for {fold_count} folds")
    splits = _folds_to_splits(assign_people_to_folds(people, fold_count, seed))
    return splits, f"{fold_count} folds of whole {_describe_people(data)}, {person_count} in all."


def _create_official_splits(data: Dataset, folds: Folds, seed: int) -> tuple[list[Split], str]:
    split, test_part = get_official_split(data)
    if folds:
        raise EmospikeError(f"{data.name}: its official split has no folds; for folds, use --protocol stratified")
    return [split], f"The corpus's own split: trained on its train part, and tested on its {test_part} part."


def _create_stratified_splits(data: Dataset, folds: Folds, seed: int) -> tuple[list[Split], str]:
    fold_count = int(folds or DEFAULT_FOLD_COUNT)
    (fold_indices,) = _assign_samples_to_folds(data, fold_count, repeat_count=1, seed=seed)
    return _folds_to_splits(fold_indices), f"{fold_count} stratified folds of samples."


def _create_random_splits(data: Dataset, folds: Folds, seed: int) -> tuple[list[Split], str]:
    repeat_count = int(folds or DEFAULT_HOLDOUT_COUNT)
    folds_by_repeat = _assign_samples_to_folds(data, _FOLDS_PER_HOLDOUT, repeat_count, seed)
    splits = [_folds_to_splits(fold_indices, repeat)[0] for repeat, fold_indices in enumerate(folds_by_repeat)]
    return splits, f"{repeat_count} stratified 80/20 holdouts."


def _assign_samples_to_folds(data: Dataset, fold_count: int, repeat_count: int, seed: int) -> np.ndarray:
    """Return fold indices with shape (repeats, samples).

    Distinct samples are stratified by class, and each copy gets the fold of its original.
    """
    sample_ids = data.table[leakage.SAMPLE_COLUMN].to_numpy(str)
    _, distinct_rows, distinct_indices = np.unique(sample_ids, return_index=True, return_inverse=True)
    if fold_count > len(distinct_rows):
        raise EmospikeError(f"{data.name}: has {len(distinct_rows)} distinct samples, too few for {fold_count} folds")
    labels = data.labels[distinct_rows]
    _, class_sizes = np.unique(labels, return_counts=True)
    splitter_class = RepeatedStratifiedKFold if class_sizes.max() >= fold_count else RepeatedKFold
    splitter = splitter_class(n_splits=fold_count, n_repeats=repeat_count, random_state=seed)
    splits = splitter.split(distinct_rows, labels)
    fold_indices = np.zeros((repeat_count, len(distinct_rows)), int)
    with warnings.catch_warnings():
        # `_create_plan` adds a note if a small class is missing from a training part.
        warnings.filterwarnings("ignore", "The least populated class")
        for repeat in range(repeat_count):
            for fold, (_, test) in enumerate(islice(splits, fold_count)):
                fold_indices[repeat, test] = fold
    return fold_indices[:, distinct_indices]
