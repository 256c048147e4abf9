"""Find the people and copies that two splits share. Every protocol, and every test of a saved model, uses this.

Samples that may be of one person stay in one split, and no copy of a test sample is trained on. Copies never merge
two subjects into one.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from emospike.data.connected_components import find_connected_components
from emospike.data.dataset import Dataset
from emospike.data.duplicates import find_copy_groups, match_hashes
from emospike.data.loading import compute_format1_digests
from emospike.data.subjects import match_people
from emospike.serialization.training_record import TrainingRecord

# The columns that `add_group_columns` adds. Rows with the same value may be of one person, or are copies of one sample.
PERSON_COLUMN = "_person"
SAMPLE_COLUMN = "_sample"

SHARED_SUBJECTS_NOTE = "Training and test share subjects, so these scores overstate those on new people."
UNKNOWN_SUBJECTS_NOTE = "Who is who is not known for certain, so the same people may be in training and test."


class Overlap(NamedTuple):
    """Boolean masks over a dataset's samples, which compare it with another dataset.

    `copies` marks those with a copy in the other dataset, and `people` those whose person may be in it.
    """

    copies: np.ndarray
    people: np.ndarray
    # Whether both datasets name their people in a way that can be compared.
    is_certain: bool

    @property
    def mask(self) -> np.ndarray:
        """The samples that are marked in `copies` or in `people`."""
        return self.copies | self.people

    def shares_subjects(self, rows: np.ndarray) -> bool | None:
        """Return whether any of `rows` is of a person in the other dataset, or None if that is unknown."""
        if self.people[rows].any():
            return True
        return False if self.is_certain else None


def add_group_columns(data: Dataset) -> Dataset:
    """Return `data` with `SAMPLE_COLUMN`, and with `PERSON_COLUMN` if it has people to tell apart."""
    table = data.table.drop(columns=[PERSON_COLUMN, SAMPLE_COLUMN], errors="ignore")
    table[SAMPLE_COLUMN] = table["digest"].groupby(find_copy_groups(data)).transform("first")
    if data.has_people:
        name_columns = [table[column] for column in ("person", "subject") if column in table]
        components = _label_connected_rows([column.to_numpy() for column in name_columns])
        if "subject" in table or components.any():
            table[PERSON_COLUMN] = name_columns[0].groupby(components).transform("min")
    return replace(data, table=table)


def get_people(data: Dataset) -> np.ndarray | None:
    """Return the person of each sample of `data`, or None if it has no `PERSON_COLUMN`."""
    return data.table[PERSON_COLUMN].to_numpy(str) if PERSON_COLUMN in data.table else None


def exclude_duplicates(data: Dataset, train: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Return the row indices in `train` that are not copies of a row in `test`."""
    copy_groups, _ = pd.factorize(data.table[SAMPLE_COLUMN])
    return train[~np.isin(copy_groups[train], copy_groups[test])]


def shares_subjects(data: Dataset, train: np.ndarray, test: np.ndarray) -> bool | None:
    """Return whether the rows `train` and `test` of `data` share a person, or None if that is unknown."""
    people = get_people(data)
    if people is not None and set(people[train]) & set(people[test]):
        return True
    return False if "subject" in data.table else None


def find_overlap(data: Dataset, other: Dataset | TrainingRecord) -> Overlap:
    """Find the samples of `data` that have a copy or their person in `other`. `data` must have the group columns."""
    table = data.table
    other_record = other if isinstance(other, TrainingRecord) else TrainingRecord.from_dataset(other)
    copies = _expand_to_groups(_find_copies(data, other), table[SAMPLE_COLUMN])
    if PERSON_COLUMN not in table:
        return Overlap(copies, np.zeros(len(data), bool), is_certain=False)

    person_keys = TrainingRecord.from_dataset(data).people
    matching_keys = np.array(person_keys)[match_people(person_keys, other_record.people)]
    name_matches = table.get("person", table.get("subject")).isin(matching_keys).to_numpy()
    both_name_subjects = "subject" in table and bool(other_record.subjects)
    # Without stated names, a copy is the only evidence of who is in the other dataset.
    evidence = name_matches if both_name_subjects else name_matches | copies
    people = _expand_to_groups(evidence, table[PERSON_COLUMN])

    # Unless some names match, a corpus's actor 7 may be anyone in a manifest, and so may a subject who has copies.
    same_key_kinds = _get_key_kinds(person_keys) == _get_key_kinds(other_record.people)
    names_are_comparable = name_matches.any() or (same_key_kinds and not copies.any())
    return Overlap(copies, people, is_certain=bool(both_name_subjects and names_are_comparable))


def merge_shares_subjects(values: Sequence[bool | None]) -> bool | None:
    """Combine the `shares_subjects` values of several splits: True if any is, else None if any is, else False."""
    if True in values:
        return True
    return None if None in values else False


def get_subject_notes(shares_subjects: bool | None) -> list[str]:
    """Return the warning that scores with this `shares_subjects` value need, if any."""
    if shares_subjects is None:
        return [UNKNOWN_SUBJECTS_NOTE]
    return [SHARED_SUBJECTS_NOTE] if shares_subjects else []


def _expand_to_groups(mask: np.ndarray, groups: pd.Series) -> np.ndarray:
    """Return a mask of the rows that are in the same group as any row in `mask`."""
    return groups.isin(groups[mask]).to_numpy()


def _find_copies(data: Dataset, other: Dataset | TrainingRecord) -> np.ndarray:
    if isinstance(other, Dataset):
        combined = replace(
            data,
            table=pd.concat([data.table[["digest"]], other.table[["digest"]]], ignore_index=True),
            samples=np.concatenate([data.samples, other.samples]),
            perceptual_hashes=np.concatenate([data.perceptual_hashes, other.perceptual_hashes]),
        )
        copy_groups = find_copy_groups(combined)
        return np.isin(copy_groups[: len(data)], copy_groups[len(data) :])
    digests = data.table["digest"] if other.digest_format > 1 else pd.Series(compute_format1_digests(data))
    is_identical = digests.isin(other.digests).to_numpy()
    copy_groups, _ = pd.factorize(data.table[SAMPLE_COLUMN])
    return is_identical | match_hashes(data.perceptual_hashes, copy_groups, other.perceptual_hashes, data.modality)


def _get_key_kinds(person_keys: list[str]) -> set[str]:
    """Return which kinds of key occur. The key of a known corpus's person has a `corpus:` prefix."""
    return {"prefixed" if ":" in key else "plain" for key in person_keys}


def _label_connected_rows(key_columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return each row's connected component, where two rows are connected if they are equal in any key column."""
    rows = pd.Series(range(len(key_columns[0])))
    first_rows = [rows.groupby(keys).transform("first").tolist() for keys in key_columns]
    # A row links the first row that has its first key to the first row that has each of its other keys.
    edges = {(first_rows[0][row], other[row]) for other in first_rows[1:] for row in rows}
    return find_connected_components(len(rows), edges)[first_rows[0]]
