"""Convert between a fitted model and a `SavedModel`, and load a model from a directory."""

import os
from typing import Any, cast

import numpy as np

from emospike.data.modalities import as_modality
from emospike.encoders.front_end import FrontEnd
from emospike.errors import EmospikeError
from emospike.models import user_code
from emospike.models.estimator import Estimator
from emospike.models.presets import InputSettings, flatten_encoder_settings
from emospike.models.protocols import SerializableModel
from emospike.models.registry import import_model_class, resolve_run_directory
from emospike.serialization.migrations import migrate_model
from emospike.serialization.model_files import SavedModel, read_model
from emospike.utils.cache import Arrays
from emospike.utils.devices import resolve_device

# The prefix of the keys under which the arrays of a user's subclass are saved.
SUBCLASS_ARRAY_PREFIX = "own."


class UnsavableError(EmospikeError):
    """A user's subclass has fitted state that can't be saved without pickling it."""


def serialize_model(model: SerializableModel) -> SavedModel:
    """Return the description, arrays and training record of the fitted `model`."""
    if not hasattr(model, "front_end_"):
        raise UnsavableError(f"{type(model).__name__} can't be saved, since its `fit` never calls its parent's")
    description = {
        "model": model.model_name,
        "preset": model.preset,
        "seed": model.seed_,
        "modality": model.modality_,
        "classes": model.classes_.tolist(),
        "temperature": model.temperature_,
        "encoding": model.encoding_,
        "settings": model.settings_.model_dump(mode="json"),
        "encoders": model.front_end_.describe(),
        "encoder_versions": model.front_end_.describe_versions(),
    }
    arrays = model.get_arrays()
    code_description = user_code.describe_user_code(model)
    if code_description:
        subclass_values, subclass_arrays = _serialize_subclass_state(model)
        description["own_code"] = code_description | {"state": subclass_values}
        arrays = arrays | subclass_arrays
    return SavedModel(description, arrays, model.training_)


def load_model(path: str | os.PathLike[str], device: str, template: object = None) -> SerializableModel:
    """Load the model in `path` onto `device`. `template` is the `model` argument of `emospike.load`."""
    resolve_device(device, samples=0)  # validates `device`, without initialising a GPU for `auto`
    saved = read_model(resolve_run_directory(path))
    try:
        model = create_unfitted_model(saved.description, template)
        if device != "auto":
            model = model.set_params(device=device)
        restore_model(model, saved)
    except EmospikeError as error:
        raise EmospikeError(f"{path}: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        source = "damaged; model.json" if template is None else "the model given"
        raise EmospikeError(f"{path}: {source} doesn't describe these weights ({error!r:.100})") from None
    return model


def create_unfitted_model(description: dict[str, Any], template: object) -> SerializableModel:
    """Return a new, unfitted model into which the model that `description` describes can be restored.

    `template` is an estimator or an estimator class to copy, or None for a model without user code.
    """
    saved_code = description.get("own_code")
    if template is None and not saved_code:
        return import_model_class(description["model"])()

    saved_summary = user_code.summarize_saved_model(description)
    if template is None:
        raise EmospikeError(
            f"holds {saved_summary}, and a run directory's code is never imported; name it with --model FILE.py:NAME, "
            "or in Python with load(directory, model=estimator)"
        )
    if isinstance(template, type):
        template = template()
    if not isinstance(template, Estimator):
        raise EmospikeError(f"holds {saved_summary}, not a {type(template).__name__}")

    model = cast(SerializableModel, template)
    user_code.require_same_code(model, description)
    subclass_params = saved_code["parameters"] if saved_code else {}
    return model.__sklearn_clone__().set_params(**subclass_params)


def restore_model(model: SerializableModel, saved: SavedModel) -> None:
    """Set the parameters and fitted state of the unfitted `model` from `saved`, which is modified too."""
    description, arrays, record = saved
    subclass_arrays = _pop_subclass_arrays(arrays)
    migrate_model(description, arrays)

    # Not through `resolve`: a saved model does not depend on the current presets, even when it is refitted.
    settings = model.settings_class.from_values(model.model_name, description["settings"])
    _restore_params(model, description, settings)
    subclass_values = description.get("own_code", {}).get("state", {})
    vars(model).update(subclass_arrays | subclass_values)

    with model.fit_context() as fitted:
        fitted.classes_ = np.array(description["classes"])
        fitted.modality_ = as_modality(description["modality"])
        fitted.seed_ = description["seed"]
        fitted.training_ = record
        fitted.temperature_ = float(description.get("temperature", 1))
        fitted.settings_ = settings
        fitted.encoding_ = description.get("encoding")
        encoder_settings = {name: description["encoders"][name] for name in settings.encoder}
        fitted.front_end_ = FrontEnd.build(fitted.modality_, encoder_settings).with_cache_writes(False)
        if description.get("encoder_versions"):
            fitted.front_end_.require_versions(description["encoder_versions"])
        fitted.set_arrays(arrays)


def _restore_params(model: SerializableModel, description: dict[str, Any], settings: InputSettings) -> None:
    """Set every setting as a parameter of `model`, so that a clone has the same settings."""
    params = settings.model_dump(mode="json") | description["settings"]
    # A rate on the caller's estimator is that of the arrays to be predicted, so it overrides the saved rate.
    sample_rate = getattr(model, "sample_rate", None)
    if sample_rate:
        params["sample_rate"] = sample_rate
    encoder_params = flatten_encoder_settings(description["encoders"])
    model.set_params(preset=description["preset"], seed=description["seed"], **params, **encoder_params)


def _serialize_subclass_state(model: SerializableModel) -> tuple[dict[str, Any], Arrays]:
    """Return the fitted attributes that a user's subclass has set, split into JSON values and arrays."""
    values = {}
    arrays = {}
    for name, value in model.get_subclass_state().items():
        if not name.endswith("_"):
            continue
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, np.ndarray) and value.dtype.kind in "buif":
            arrays[SUBCLASS_ARRAY_PREFIX + name] = value
        elif user_code.is_json_value(value):
            values[name] = value
        else:
            raise UnsavableError(
                f"{type(model).__name__} can't be saved, since its `{name}` is neither an array of numbers nor JSON, "
                "and emospike pickles nothing"
            )
    return values, arrays


def _pop_subclass_arrays(arrays: Arrays) -> Arrays:
    keys = [key for key in arrays if key.startswith(SUBCLASS_ARRAY_PREFIX)]
    return {key.removeprefix(SUBCLASS_ARRAY_PREFIX): arrays.pop(key) for key in keys}
