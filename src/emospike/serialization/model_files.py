"""Read and write a saved model: `model.json`, `training.json`, and the safetensors files that they name.

The name of a safetensors file contains its checksum. Nothing is pickled.
"""

import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.numpy

from emospike.errors import EmospikeError
from emospike.serialization import migrations
from emospike.serialization.documents import RESULTS_FILE, read_document, serialize_document, validate_document
from emospike.serialization.training_record import TrainingRecord
from emospike.utils.atomic import lock_directory, write_files
from emospike.utils.cache import Arrays, make_contiguous

MODEL_FILE = "model.json"
TRAINING_FILE = "training.json"
# Each is the prefix of a safetensors file's name, and the key under which a document stores that name.
_WEIGHTS_KEY = "weights"
_HASHES_KEY = "sketches"
_CHECKSUM_LENGTH = 16


class SavedModel(NamedTuple):
    """The content of `model.json`, the arrays of the weights file, and the training record if there is one."""

    description: dict[str, Any]
    arrays: Arrays
    record: TrainingRecord | None


def write_model(directory: Path, saved: SavedModel, overwrite: bool) -> str:
    """Write `saved` to `directory`, and return the name of the weights file, which identifies the model."""
    weights_name, weights_content = _serialize_arrays(_WEIGHTS_KEY, saved.arrays)
    files: dict[str, bytes | str] = {weights_name: weights_content}
    if saved.record:
        hashes_name, hashes_content = _serialize_arrays(_HASHES_KEY, {_HASHES_KEY: saved.record.perceptual_hashes})
        files[hashes_name] = hashes_content
        file_names = {_WEIGHTS_KEY: weights_name, _HASHES_KEY: hashes_name}
        files[TRAINING_FILE] = serialize_document(saved.record.model_dump() | file_names)
    files[MODEL_FILE] = serialize_document(saved.description | {_WEIGHTS_KEY: weights_name})

    with lock_directory(directory):
        if not overwrite and any((directory / name).exists() for name in (MODEL_FILE, TRAINING_FILE)):
            raise EmospikeError(f"{directory}: already holds a model; choose another directory, or pass overwrite=True")
        # The old arrays are removed only after the new `model.json` is written, so a crash leaves one complete model.
        write_files({directory / name: content for name, content in files.items()})
        remove_model(directory, keep=files.keys())
    return weights_name


def remove_model(directory: Path, keep: Collection[str] = ()) -> None:
    """Delete the model files in `directory`, except those named in `keep`."""
    checksum_pattern = "[0-9a-f]" * _CHECKSUM_LENGTH
    paths = [directory / MODEL_FILE, directory / TRAINING_FILE]
    for key in (_WEIGHTS_KEY, _HASHES_KEY):
        paths.extend(directory.glob(f"{key}-{checksum_pattern}.safetensors"))
    for path in paths:
        if path.name not in keep:
            path.unlink(missing_ok=True)


def read_model(directory: Path) -> SavedModel:
    """Read the model in `directory` and verify its checksums.

    The description and arrays are in the format that they were saved in: see `migrations.migrate_model`.
    """
    if not (directory / MODEL_FILE).exists() and (directory / RESULTS_FILE).exists():
        raise EmospikeError(f"{directory}: holds scores but no model; `train` saves one, unless only a pickle could")
    description = read_document(directory / MODEL_FILE)
    arrays = _read_arrays(directory, _WEIGHTS_KEY, description)
    record = _read_training_record(directory, description[_WEIGHTS_KEY])
    return SavedModel(description, arrays, record)


def is_model_intact(directory: Path) -> bool:
    """Return whether `directory` holds a readable model and its training record."""
    try:
        return read_model(directory).record is not None
    except EmospikeError:
        return False


def _read_training_record(directory: Path, weights_name: str) -> TrainingRecord | None:
    path = directory / TRAINING_FILE
    if not path.exists():
        return None
    document = read_document(path)
    # A crash while a model is being replaced can leave the record of other weights.
    if document.get(_WEIGHTS_KEY, weights_name) != weights_name:
        return None
    if migrations.is_format_1(document):
        return migrations.convert_format_1_record(document, path)
    hashes = _read_arrays(directory, _HASHES_KEY, document)
    fields = {key: value for key, value in document.items() if key != _HASHES_KEY}
    if _HASHES_KEY in hashes:
        fields["perceptual_hashes"] = hashes[_HASHES_KEY]
    return validate_document(TrainingRecord, fields, path)


def _serialize_arrays(key: str, arrays: Arrays) -> tuple[str, bytes]:
    """Return the name and the content of a safetensors file."""
    content = safetensors.numpy.save(make_contiguous(arrays))
    return _compute_file_name(key, content), content


def _read_arrays(directory: Path, key: str, document: Mapping[str, Any]) -> Arrays:
    # Only the last component is used, so that a document can't refer to a file outside `directory`.
    path = directory / Path(str(document.get(key, key))).name
    if not path.is_file():
        raise EmospikeError(f"{path}: missing, so the run directory is damaged")
    content = path.read_bytes()
    if _compute_file_name(key, content) != path.name:
        raise EmospikeError(f"{path}: damaged; it doesn't match its checksum")
    return {name: array.copy() for name, array in safetensors.numpy.load(content).items()}


def _compute_file_name(key: str, content: bytes) -> str:
    checksum = hashlib.sha256(content).hexdigest()[:_CHECKSUM_LENGTH]
    return f"{key}-{checksum}.safetensors"
