"""The record of a model's training data: enough to recognise its samples, their copies and their people."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from emospike.data.modalities import Modality
from emospike.errors import EmospikeError
from emospike.serialization.documents import FORMAT

if TYPE_CHECKING:
    from emospike.data.dataset import Dataset


class TrainingRecord(BaseModel):
    """Names and hashes of the training data. It holds no sample. The field names are the keys of `training.json`."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True, defer_build=True)

    # The name of the dataset.
    data: str = ""
    protocol: str | None = None
    # The names of the known subjects.
    subjects: list[str]
    # The keys of all people, whether known or inferred.
    people: list[str]
    # The content digest of each sample.
    digests: list[str] = Field(repr=False)
    # The digests of eye recordings differ between formats.
    digest_format: int = FORMAT
    # The perceptual hash of each sample. They are saved in a separate safetensors file.
    perceptual_hashes: np.ndarray = Field(default=np.zeros((0, 0), np.int8), exclude=True, repr=False)
    # Each sample's person, or its digest if the dataset has no people. Only `fit` needs it, so it is not saved.
    sample_groups: list[str] = Field(default=[], exclude=True, repr=False)

    @classmethod
    def from_dataset(cls, dataset: "Dataset", protocol: str | None = None) -> "TrainingRecord":
        """Create the record of training on all of `dataset`, which was selected by `protocol`."""
        table = dataset.table
        subjects = table.get("subject", ())
        people = table.get("person", subjects) if dataset.has_people else ()
        groups = table.get("person", table.get("subject", table["digest"]))
        return cls(
            data=dataset.name,
            protocol=protocol,
            subjects=sorted(set(subjects)),
            people=sorted(set(people)),
            digests=table["digest"].tolist(),
            perceptual_hashes=dataset.perceptual_hashes,
            sample_groups=groups.tolist(),
        )

    @classmethod
    def from_samples(
        cls, samples: list[Any], modality: Modality, subjects: Any, labels: list[str] | None = None
    ) -> "TrainingRecord":
        """Create the record of training on `samples`, which are paths or arrays.

        `subjects` is a sequence with one name per sample, a rule that extracts the name from each path, or None.
        """
        from emospike.data.loading import create_dataset

        if subjects is None or isinstance(subjects, str):
            dataset = create_dataset(samples, modality, subjects, labels)
        else:
            dataset = _create_dataset_with_subjects(samples, modality, subjects)
        return cls.from_dataset(dataset).model_copy(update={"data": ""})

    def merge(self, other: "TrainingRecord") -> "TrainingRecord":
        """Return a copy of this record that also has the subjects, people and samples of `other`."""
        hash_arrays = [array for array in (self.perceptual_hashes, other.perceptual_hashes) if array.size]
        merged_fields = {
            "subjects": sorted({*self.subjects, *other.subjects}),
            "people": sorted({*self.people, *other.people}),
            "digests": sorted({*self.digests, *other.digests}),
            "perceptual_hashes": np.unique(np.concatenate(hash_arrays), axis=0)
            if hash_arrays
            else self.perceptual_hashes,
        }
        return self.model_copy(update=merged_fields)


def _create_dataset_with_subjects(samples: list[Any], modality: Modality, subjects: Any) -> "Dataset":
    import pandas as pd

    from emospike.data.loading import create_dataset
    from emospike.data.subject_assignment import NO_GUESS, assign_people

    if np.shape(subjects) != (len(samples),):
        raise EmospikeError(f"got {len(samples)} samples, but subjects of shape {np.shape(subjects)}")
    for index, subject in enumerate(subjects):
        if pd.isna(subject) or not str(subject).strip():
            raise EmospikeError(f"a subject is missing (None, NaN or empty): subjects[{index}] is {subject!r}")
    dataset = create_dataset(samples, modality, NO_GUESS)
    dataset = replace(dataset, table=dataset.table.assign(subject=list(map(str, subjects))))
    return assign_people(dataset, None, ruled=False, guess=False)
