"""The `Dataset` class, which every corpus is loaded into."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from emospike.data.duplicates import find_copy_groups
from emospike.data.labels import get_label_key
from emospike.data.modalities import Modality, as_modality
from emospike.data.votes import list_vote_columns
from emospike.errors import EmospikeError
from emospike.utils.cache import hash_json

# The `person` of a sample with no known or inferred person is this prefix followed by the sample's digest.
ANONYMOUS_PREFIX = "sample"


@dataclass(frozen=True, eq=False)
class Dataset:
    """Labelled samples of one modality.

    `table` has one row per sample, with the columns `path`, `label`, `digest` (of the decoded content) and `person`,
    and `subject`, `split` and other columns if the corpus has them. `samples` holds each row's path or array, and
    `perceptual_hashes` its perceptual hash, for finding near copies. `skipped` lists each omitted file as
    `{"path", "reason"}`.

    A `subject` is known to be a person. `person` is a key for whatever may be one, known or inferred, and
    `people_source` says where those keys came from. A sample with neither has a key derived from its digest.
    """

    name: str
    layout: str
    modality: Modality
    table: pd.DataFrame = field(repr=False)
    samples: np.ndarray = field(repr=False)
    skipped: list[dict[str, str]] = field(repr=False)
    synthetic: bool = False
    perceptual_hashes: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.int8), repr=False)
    people_source: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "modality", as_modality(self.modality))
        if len(self.perceptual_hashes) != len(self):
            object.__setattr__(self, "perceptual_hashes", np.zeros((len(self), 0), np.int8))

    def __len__(self) -> int:
        return len(self.table)

    @property
    def labels(self) -> np.ndarray:
        """The label of each sample."""
        return self.table["label"].to_numpy(str)

    @property
    def subjects(self) -> np.ndarray | None:
        """The subject of each sample, or None if `table` has no `subject` column."""
        return self.table["subject"].to_numpy(str) if "subject" in self.table else None

    @property
    def has_people(self) -> bool:
        """Whether any sample has a known or inferred person."""
        if "subject" in self.table:
            return True
        return "person" in self.table and bool((self.table["person"] != ANONYMOUS_PREFIX + self.table["digest"]).any())

    @property
    def classes(self) -> list[str]:
        """The distinct labels, sorted."""
        return sorted(self.table["label"].unique())

    def compute_digest(self) -> str:
        """Return a hash of every sample's content, label, subject, person, split and votes."""
        columns = ["digest", "label", "subject", "person", "split", *list_vote_columns(self.table)]
        return hash_json(self.table.filter(columns).to_dict("list"))

    def select(self, rows: np.ndarray) -> "Dataset":
        """Return a dataset of the samples that `rows` indexes."""
        table = self.table.iloc[rows].reset_index(drop=True)
        return replace(self, table=table, samples=self.samples[rows], perceptual_hashes=self.perceptual_hashes[rows])

    def skip_rows(self, reasons: Mapping[int, str | Exception]) -> "Dataset":
        """Return a dataset in which the rows that are keys of `reasons` have moved to `skipped`."""
        if not reasons:
            return self
        skipped = [{"path": self.table["path"].iat[row], "reason": str(reason)} for row, reason in reasons.items()]
        remaining = self.select(np.setdiff1d(np.arange(len(self)), list(reasons)))
        return replace(remaining, skipped=self.skipped + skipped)

    def with_classes(self, classes: Iterable[str]) -> "Dataset":
        """Return a dataset of the samples in `classes`, which may have any spelling of the labels."""
        labels_by_key = {get_label_key(label): label for label in self.classes}
        requested = list(map(str, classes))
        missing = [label for label in requested if get_label_key(label) not in labels_by_key]
        if missing:
            raise EmospikeError(f"{self.name}: has no class '{min(missing)}'; it has {', '.join(self.classes)}")
        selected_labels = [labels_by_key[get_label_key(label)] for label in requested]
        return self.select(np.flatnonzero(np.isin(self.labels, selected_labels)))

    def require_samples(self) -> "Dataset":
        """Return this dataset, or raise `EmospikeError` if it is empty."""
        if not len(self):
            cause = "; {path}: {reason}".format(**self.skipped[0]) if self.skipped else ""
            raise EmospikeError(f"{self.name}: no usable samples{cause}")
        return self

    def describe(self) -> dict[str, Any]:
        """Return the counts, duplicates and problems that `emospike data inspect --json` prints."""
        table = self.table if self.has_people else self.table.drop(columns="person", errors="ignore")
        duplicates = self._list_duplicate_groups(table["digest"].to_numpy())
        duplicate_paths = {tuple(group["paths"]) for group in duplicates}
        copy_groups = find_copy_groups(self)
        copies = self._list_duplicate_groups(copy_groups)
        people = table.get("subject", table.get("person", pd.Series()))
        class_counts = table["label"].value_counts().sort_index()

        problems = []
        if len(class_counts) < 2:
            problems.append("there are fewer than two classes")
        problems += _list_subject_problems(table)
        conflict_count = sum(len(group["labels"]) > 1 for group in duplicates)
        if conflict_count:
            problems.append(f"{conflict_count} sets of identical samples have differing labels")
        if shared_copies := self.describe_copies_between_subjects(copy_groups):
            problems.append(shared_copies)
        if len(class_counts) and class_counts.max() >= 2 * class_counts.min():
            largest = f"{class_counts.max()} {class_counts.idxmax()}"
            smallest = f"{class_counts.min()} {class_counts.idxmin()}"
            problems.append(f"imbalanced: {largest} against {smallest}")

        return {
            "name": self.name,
            "layout": self.layout,
            "modality": self.modality,
            "synthetic": self.synthetic,
            "samples": len(self),
            "subjects": _count_subjects(table),
            "people": people.value_counts().sort_index().to_dict(),
            "people_source": self.people_source,
            "classes": class_counts.to_dict(),
            "splits": table["split"].value_counts().to_dict() if "split" in table else {},
            "duplicates": duplicates,
            "near_copies": [group for group in copies if tuple(group["paths"]) not in duplicate_paths],
            "problems": problems,
            "skipped": self.skipped,
        }

    def describe_copies_between_subjects(self, copy_groups: np.ndarray) -> str | None:
        """Return a message about the `copy_groups` that span several subjects, or None if none does."""
        if "subject" not in self.table:
            return None
        subjects = self.table["subject"].groupby(copy_groups)
        rows = np.flatnonzero(subjects.transform("nunique") > 1)
        if not len(rows):
            return None
        example = " and ".join(subjects.get_group(copy_groups[rows[0]]).unique()[:2])
        return f"{len(rows)} samples have a copy under another subject, as with {example}"

    def _list_duplicate_groups(self, keys: np.ndarray) -> list[dict[str, list[str]]]:
        """Return the `paths` and `labels` of each group of two or more samples with equal `keys`."""
        is_repeated = pd.Series(keys).duplicated(keep=False).to_numpy()
        groups = self.table[is_repeated].groupby(keys[is_repeated], sort=False)
        return [{"paths": list(rows["path"]), "labels": sorted(set(rows["label"]))} for _, rows in groups]


def _count_subjects(table: pd.DataFrame) -> int:
    return table["subject"].nunique() if "subject" in table else 0


def _list_subject_problems(table: pd.DataFrame) -> list[str]:
    subject_count = _count_subjects(table)
    person_count = table["person"].nunique() if "person" in table else subject_count
    problems = []
    if person_count == 1:
        problems.append("there is only one subject, so none can be held out")
    if not subject_count:
        problems.append("no subjects are named, so a score may share people between training and test")
    if "person" in table and "split" in table:
        shared_count = (table.groupby("person")["split"].nunique() > 1).sum()
        if shared_count:
            noun = "subjects" if subject_count else "possible people"
            problems.append(f"{shared_count} {noun} are in more than one part of the split")
    return problems
