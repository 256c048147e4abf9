"""Concatenate several datasets into one."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from emospike.data.connected_components import find_connected_components
from emospike.data.dataset import ANONYMOUS_PREFIX, Dataset
from emospike.data.labels import choose_class_names
from emospike.data.subjects import join_names_by_component, match_people
from emospike.errors import EmospikeError


def require_one_modality(datasets: Sequence[Dataset], verb: str) -> None:
    """Raise `EmospikeError` if `datasets` differ in modality. `verb` names the operation in the message."""
    if len({data.modality for data in datasets}) > 1:
        modalities = ", ".join(f"{data.name} is {data.modality}" for data in datasets)
        raise EmospikeError(f"can't {verb} modalities: {modalities}")


def concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Return one dataset with all the samples and classes of `datasets`, and the columns that they all have.

    People who may be the same in two datasets get one `person` key.
    """
    if len(datasets) == 1:
        return datasets[0]
    require_one_modality(datasets, "pool")
    if len({data.name for data in datasets}) < len(datasets):
        raise EmospikeError("a corpus is named twice, which would count each of its samples twice")
    people_sources = dict.fromkeys(data.people_source for data in datasets if data.people_source)
    return Dataset(
        name=" + ".join(data.name for data in datasets),
        layout="pooled",
        modality=datasets[0].modality,
        table=_concatenate_tables(datasets),
        samples=np.concatenate([data.samples for data in datasets]),
        skipped=[entry for data in datasets for entry in data.skipped],
        synthetic=any(data.synthetic for data in datasets),
        perceptual_hashes=np.concatenate([data.perceptual_hashes for data in datasets]),
        people_source="; ".join(people_sources) or None,
    )


def _concatenate_tables(datasets: Sequence[Dataset]) -> pd.DataFrame:
    tables = [data.table.assign(corpus=data.name) for data in datasets]
    for table in tables:
        table["person"] = table.get("person", table.get("subject", ANONYMOUS_PREFIX + table["digest"]))
    pooled = pd.concat(tables, join="inner", ignore_index=True)
    pooled["label"] = pooled["label"].map(choose_class_names(pooled["label"]))
    if any(data.has_people for data in datasets):
        keys_by_dataset = [table["person"].unique().tolist() for table in tables]
        pooled["person"] = pooled["person"].map(_merge_person_keys(keys_by_dataset))
    if "subject" in pooled:  # two corpora may each have a subject 03
        qualified_subjects = pooled["corpus"] + "/" + pooled["subject"]
        pooled["subject"] = qualified_subjects.groupby(pooled["person"]).transform("first")
    return pooled


def _merge_person_keys(keys_by_dataset: list[list[str]]) -> dict[str, str]:
    """Map each person key to one that also has the names of everyone who may be that person in another dataset."""
    indices: dict[str, int] = {}
    edges = []
    for keys in keys_by_dataset:
        earlier_keys = list(indices)
        for key in keys:
            indices.setdefault(key, len(indices))
        candidates = np.array(earlier_keys)[match_people(earlier_keys, keys)]
        for key in np.array(keys)[match_people(keys, earlier_keys)]:
            matches = candidates[match_people(candidates, [key])]
            edges += [(indices[key], indices[match]) for match in matches]
    components = find_connected_components(len(indices), edges).tolist()
    merged_keys = join_names_by_component([key.split("|") for key in indices], components)
    return dict(zip(indices, merged_keys, strict=True))
