"""Load a directory, zip archive, manifest or named corpus as a validated `Dataset`."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from emospike.data import demo, download
from emospike.data.corpora import class_directories, keras, manifest
from emospike.data.corpora.rows import Row
from emospike.data.dataset import Dataset
from emospike.data.labels import choose_class_names, find_fractional_label, get_label_key, resolve_split_names
from emospike.data.layouts import require_few_omitted, scan_directory, scan_file
from emospike.data.modalities import ARRAYS, FACES, Modality, as_modality
from emospike.data.perceptual_hashes import HASH_LENGTH
from emospike.data.samples import (
    DecodedSample,
    NoisySample,
    as_samples,
    compute_sample_digest,
    get_sample_name,
    infer_modality,
    measure_samples,
)
from emospike.data.subject_assignment import assign_people, assign_subjects_by_rule, compile_subject_rule
from emospike.data.subject_inference import AmbiguousPeopleError
from emospike.errors import EmospikeError, SampleError
from emospike.io.events.recording import EyeRecording
from emospike.io.files import get_suffix
from emospike.utils.cache import Arrays


def load_dataset(
    source: str | os.PathLike[str],
    classes: Iterable[str] | None = None,
    modality: str | None = None,
    subjects: str | None = None,
) -> Dataset:
    """Load `source`: a directory, a zip archive, a manifest, a downloadable corpus (`ravdess`) or a demo corpus
    (`demo-faces`, `demo-speech`, `demo-eyes`).

    Every file is decoded once, and those that can't be used are listed in `skipped`. `classes` restricts the dataset
    to those labels. The layout and modality are detected from the content; `modality` chooses if several are possible.
    `subjects` is a regular expression that captures the subject in each path, or "none" to infer no people.
    """
    classes = None if classes is None else list(map(str, classes))
    data = inspect_dataset(source, modality, subjects, classes or ())
    if not len(data) and not modality and any(entry["reason"] == "has no sound" for entry in data.skipped):
        raise EmospikeError(f"{data.name}: its videos have no sound; give --modality faces or --modality eyes")
    data = data.require_samples()
    return data if classes is None else data.with_classes(classes)


def inspect_dataset(
    source: str | os.PathLike[str],
    modality: str | None = None,
    subjects: str | None = None,
    classes: Iterable[str] = (),
) -> Dataset:
    """Load `source` as `load_dataset` does, even if no sample is usable.

    Here `classes` only identifies the part of each path that holds the label, and removes no samples.
    """
    name = os.fspath(source)
    modality = as_modality(modality) if modality else None
    subject_rule = compile_subject_rule(subjects)
    path = _resolve_source(name)
    class_keys = set(map(get_label_key, classes))
    is_single_file = path.is_file() and get_suffix(path.name) != ".zip"
    try:
        layout, rows = scan_file(path.as_posix()) if is_single_file else scan_directory(path, modality, class_keys)
    except SampleError as error:
        raise EmospikeError(f"{name}: {error}") from None
    if not modality and layout == keras.NAME:
        modality = ARRAYS
    data = _build_dataset(name, layout, rows, modality)
    if not class_keys:
        _require_discrete_labels(data)

    root = (path.parent if is_single_file else path).as_posix()
    if subject_rule:
        data = assign_subjects_by_rule(data, subject_rule, root)
    data = _skip_incomplete_rows(data)
    data, errors = _add_digests_and_hashes(data, validate=True)
    should_guess = subjects is None and layout in (manifest.NAME, class_directories.NAME)
    return assign_people(data.skip_rows(errors), root, ruled=bool(subject_rule), guess=should_guess)


def create_dataset(
    samples: Sequence[Any], modality: str, subjects: str | None = None, labels: Sequence[str] | None = None
) -> Dataset:
    """Return a dataset with the digest, perceptual hash and person of each of the `samples` passed to `fit`.

    `subjects` is as in `load_dataset`. `labels` prevent a class name in a path from being inferred as a person. If the
    paths are ambiguous, no people are inferred.
    """
    samples = [sample.sample if isinstance(sample, NoisySample) else sample for sample in as_samples(samples)]
    names = [get_sample_name(sample, index) for index, sample in enumerate(samples)]
    table = pd.DataFrame({"path": names}, dtype=str)
    if labels is not None:
        table["label"] = labels
    data = Dataset("samples", "samples", as_modality(modality), table, np.fromiter(samples, object, len(samples)), [])
    data, errors = _add_digests_and_hashes(data, validate=False)
    subject_rule = compile_subject_rule(subjects)
    if subject_rule:
        data = assign_subjects_by_rule(data, subject_rule, None)
        unmatched_rows = np.flatnonzero(data.table["subject"] == "").tolist()
        errors |= dict.fromkeys(unmatched_rows, SampleError(f"the rule {subjects} finds no subject in it"))
    if errors:
        row, error = next(iter(errors.items()))
        raise EmospikeError(f"{names[row]}: {error}")
    try:
        return assign_people(data, None, ruled=bool(subject_rule), guess=subjects is None)
    except AmbiguousPeopleError:
        return assign_people(data, None, ruled=False, guess=False)


def compute_format1_digests(data: Dataset) -> list[str]:
    """Return the digest of each sample of `data` as a format 1 training record holds it, or "" if it is unreadable.

    Only eye recordings differ: format 1 did not hash their frame times.
    """
    if not data.modality.is_image_sequence:
        return data.table["digest"].tolist()

    def compute_untimed_digest(recording: EyeRecording) -> Arrays:
        return {"digest": _pack_digest(recording.compute_digest(timed=False))}

    results = measure_samples(compute_untimed_digest, list(data.samples), data.modality, "Checking files")
    return ["" if isinstance(result, SampleError) else _unpack_digest(result["digest"]) for result in results]


def _resolve_source(name: str) -> Path:
    """Return the path that `name` refers to, after generating or downloading the corpus if necessary."""
    path = Path(name).expanduser()
    if name and path.exists():
        return path
    if name in demo.DEMO_NAMES:
        return demo.get_demo_directory(name)
    if name.lower() in download.CORPUS_NAMES:
        return download.download(name)
    known_names = ", ".join([*demo.DEMO_NAMES, *download.ARCHIVES])
    raise EmospikeError(f"{name}: no such file or directory, and not one of {known_names}")


def _build_dataset(name: str, layout: str, rows: list[Row], modality: Modality | None) -> Dataset:
    rows = sorted(rows, key=lambda row: row["path"])
    skipped = [{"path": row["path"], "reason": row["reason"]} for row in rows if "reason" in row]
    rows = [row for row in rows if "reason" not in row]
    samples = np.fromiter((row.get("sample", row["path"]) for row in rows), object, len(rows))
    table = _build_table(name, rows)
    modality = modality or _infer_dominant_modality(name, samples)
    is_synthetic = "synthetic" in table and bool((table["synthetic"] == "yes").all())
    people_source = None
    if "subject" in table:
        people_source = "the manifest's subject column" if layout == manifest.NAME else f"{layout} file names"
    return Dataset(name, layout, modality, table, samples, skipped, is_synthetic, people_source=people_source)


def _build_table(name: str, rows: list[Row]) -> pd.DataFrame:
    """Return `rows` as a table of strings, with canonical labels and splits and without empty columns."""
    table = pd.DataFrame(rows or {"path": [], "label": []}).drop(columns=["sample", "uses"], errors="ignore")
    table = table.fillna("").astype(str)
    table = table.loc[:, (table != "").any() | table.columns.isin(["path", "label"])]
    table["label"] = table["label"].map(choose_class_names(table["label"]))
    if "split" in table:
        split_names = set(table["split"])
        splits = resolve_split_names(split_names) | {"": ""}
        unknown_names = split_names - set(splits)
        if unknown_names:
            raise EmospikeError(f"{name}: the split '{min(unknown_names)}' is not train, validation or test")
        table["split"] = table["split"].map(splits)
    return table


def _infer_dominant_modality(name: str, samples: np.ndarray) -> Modality:
    """Return the most common modality. Raise if another has over a quarter as many samples."""
    counts = Counter(filter(None, map(infer_modality, samples))).most_common(2)
    if not counts:
        return FACES
    modality, count = counts[0]
    for other_modality, other_count in counts[1:]:
        if other_count > count / 4:
            raise EmospikeError(
                f"{name}: mixes {modality} ({count} files) with {other_modality} ({other_count}); separate them"
            )
    return modality


def _require_discrete_labels(data: Dataset) -> None:
    rating = find_fractional_label(data.table["label"].unique())
    if rating:
        raise EmospikeError(
            f"{data.name}: labels such as {rating} are continuous ratings, and emospike classifies; bin them or, if "
            f"their {len(data.classes)} values are classes, list those with --classes"
        )


def _skip_incomplete_rows(data: Dataset) -> Dataset:
    """Skip the rows with an empty `subject` or `split`. Raise if there are too many."""
    for column in data.table.columns.intersection(["subject", "split"]):
        rows = np.flatnonzero(data.table[column] == "")
        problem = f"have no {column}, though the others do; give each one, or leave them out of a manifest"
        require_few_omitted(data.name, data.table["path"].iloc[rows].tolist(), len(data), problem)
        data = data.skip_rows(dict.fromkeys(rows.tolist(), f"has no {column}, though other samples do"))
    return data


def _add_digests_and_hashes(data: Dataset, validate: bool) -> tuple[Dataset, dict[int, SampleError]]:
    """Return `data` with each sample's digest and perceptual hash, and the error of each row that can't be decoded.

    With `validate`, a failure of `Modality.validate_sample` is an error too.
    """
    modality = data.modality

    # This validates regardless of `validate`, so that `load_dataset` and `fit` share their cache entries.
    def measure_sample(decoded: DecodedSample) -> Arrays:
        return {
            "digest": _pack_digest(compute_sample_digest(decoded)),
            "hash": modality.compute_hash(decoded),
            "validation_error": _encode_validation_error(modality, decoded),
        }

    digests = [""] * len(data)
    hashes = np.zeros((len(data), HASH_LENGTH), np.int8)
    errors = {}
    for row, result in enumerate(measure_samples(measure_sample, list(data.samples), modality, "Checking files")):
        if isinstance(result, SampleError):
            errors[row] = result
        elif validate and result["validation_error"].size:
            errors[row] = SampleError(result["validation_error"].tobytes().decode())
        else:
            digests[row] = _unpack_digest(result["digest"])
            hashes[row] = result["hash"]
    return replace(data, table=data.table.assign(digest=digests), perceptual_hashes=hashes), errors


def _encode_validation_error(modality: Modality, decoded: DecodedSample) -> np.ndarray:
    """Return the validation error's message as UTF-8 bytes, which the cache can store. It is empty if there is none."""
    try:
        modality.validate_sample(decoded)
    except SampleError as error:
        return np.frombuffer(str(error).encode(), np.uint8)
    return np.zeros(0, np.uint8)


def _pack_digest(digest: str) -> np.ndarray:
    """Return the first 16 bytes of the hexadecimal `digest`."""
    return np.frombuffer(bytes.fromhex(digest[:32]), np.uint8)


def _unpack_digest(packed: np.ndarray) -> str:
    return packed.tobytes().hex()
