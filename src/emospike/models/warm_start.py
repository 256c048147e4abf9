"""Continue training from the saved model that an estimator's `start` parameter names."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from emospike.data.labels import get_label_key
from emospike.errors import EmospikeError
from emospike.models.persistence import load_model
from emospike.models.presets import flatten_encoder_settings
from emospike.models.protocols import SerializableModel
from emospike.models.registry import resolve_run_directory
from emospike.serialization.documents import read_document
from emospike.serialization.migrations import has_outdated_digests
from emospike.serialization.model_files import MODEL_FILE
from emospike.serialization.training_record import TrainingRecord


def get_start_weights_name(model: SerializableModel) -> str | None:
    """Return the name of the weights file of `model.start`, which identifies it, or None if `start` is unset."""
    start = getattr(model, "start", None)
    if not start:
        return None
    description = read_document(resolve_run_directory(start) / MODEL_FILE)
    return description.get("weights", "")


def load_start_model(model: SerializableModel) -> Any:
    """Return the fitted model that `model.start` names, or None if `start` is unset.

    The result is of the built-in class that `model` is or derives from. It is cached, so it must not be modified.
    """
    start = getattr(model, "start", None)
    if not start:
        return None
    if not model.supports_warm_start:
        raise EmospikeError(f"{model.model_name} can't start from a saved model")

    start_model = _load_cached(resolve_run_directory(start).absolute(), get_start_weights_name(model))
    if start_model.model_name != model.model_name or model.preset not in ("default", start_model.preset):
        raise EmospikeError(
            f"{start}: holds {start_model.model_name}:{start_model.preset}, not {model.model_name}:{model.preset}"
        )
    record = start_model.training_
    if record is None or has_outdated_digests(record, start_model.modality_):
        raise EmospikeError(f"{start}: has no record of its training to carry over, so later scores could leak")
    return start_model


def get_start_record(model: SerializableModel) -> TrainingRecord | None:
    """Return the training record of `model.start`, or None if `start` is unset."""
    start_model = load_start_model(model)
    return start_model.training_ if start_model else None


def create_start_preset(start_model: SerializableModel, modality: str) -> dict[str, Any]:
    """Return the model and encoder settings of `start_model` as a preset for data of `modality`.

    Its `teacher` is left out, since that needs a download and an optional dependency.
    """
    if modality != start_model.modality_:
        raise EmospikeError(f"the model to start from is for {start_model.modality_}, but the data is {modality}")
    encoder_settings = flatten_encoder_settings(start_model.front_end_.describe())
    return start_model.settings_.model_dump(mode="json", exclude={"teacher"}) | encoder_settings


def match_classes(start_model: SerializableModel, classes: np.ndarray) -> tuple[list[int], list[int]]:
    """Return the indices of the shared classes in `start_model.classes_`, and those in `classes`."""
    start_index_by_key = {get_label_key(str(label)): index for index, label in enumerate(start_model.classes_)}
    start_indices = []
    indices = []
    for index, label in enumerate(classes):
        key = get_label_key(str(label))
        if key in start_index_by_key:
            start_indices.append(start_index_by_key[key])
            indices.append(index)
    return start_indices, indices


@lru_cache(maxsize=1)
def _load_cached(directory: Path, weights_name: str | None) -> SerializableModel:
    """`weights_name` is only part of the cache key, so that a replaced model is loaded again."""
    return load_model(directory, "cpu")
