"""Identify the user code in a model. A saved model records the names and a hash of that code, but never the code."""

import inspect
import json
import logging
from functools import partial
from pathlib import Path
from typing import Any

from emospike.errors import EmospikeError
from emospike.models.estimator import is_emospike_code
from emospike.models.protocols import CustomizableModel
from emospike.serialization.migrations import records_user_code
from emospike.utils.cache import hash_json

PREDICTION_METHODS = ("predict", "predict_proba", "class_scores")

logger = logging.getLogger(__name__)


def get_user_parts(model: CustomizableModel) -> dict[str, Any]:
    """Return the user's classes and functions in `model`, by the name of the parameter that holds each.

    The class of a user's subclass has the key `class`.
    """
    parts = {}
    if not is_emospike_code(type(model)):
        parts["class"] = type(model)
    for name in model.user_code_params:
        value = getattr(model, name, None)
        if value is not None:
            parts[name] = _get_definition(value)
    return parts


def get_user_part_names(model: CustomizableModel) -> dict[str, str]:
    """Return the `__name__` of each value of `get_user_parts(model)`."""
    return {key: part.__name__ for key, part in get_user_parts(model).items()}


def overrides_any(model: object, *method_names: str) -> bool:
    """Return whether user code overrides any of `method_names` in the class of `model`."""
    return any(not is_emospike_code(getattr(type(model), name)) for name in method_names)


def describe_user_code(model: CustomizableModel) -> dict[str, Any] | None:
    """Return the `names`, `files`, `source` hash and `parameters` of the user code in `model`, or None without any."""
    parts = get_user_parts(model)
    if not parts:
        return None
    parameters = {name: value for name, value in model.get_subclass_params().items() if is_json_value(value)}
    file_names, sources = zip(*map(_read_source, parts.values()), strict=True)
    return {
        "names": get_user_part_names(model),
        "files": list(file_names),
        "source": hash_json(sources),
        "parameters": parameters,
    }


def summarize_saved_model(description: dict[str, Any]) -> str:
    """Return a phrase that names the saved model and its user code, such as "svm with the class `Rotating`"."""
    saved_code = description.get("own_code")
    return _summarize_model(description["model"], saved_code["names"] if saved_code else {})


def require_same_code(model: CustomizableModel, description: dict[str, Any]) -> None:
    """Raise `EmospikeError` unless `model` has the type and the user code that a saved `description` records.

    Code that has the same names and file names but a different source only causes a warning.
    """
    expected = summarize_saved_model(description)
    actual = _summarize_model(model.model_name, get_user_part_names(model))
    # If the format does not record user code, any subclass of the saved model may be the right one.
    may_be_unrecorded_subclass = not records_user_code(description) and model.model_name == description["model"]
    if actual != expected and not may_be_unrecorded_subclass:
        raise EmospikeError(f"holds {expected}, but the model given is {actual}")

    saved_code = description.get("own_code")
    current_code = describe_user_code(model)
    if not saved_code or not current_code or current_code["source"] == saved_code["source"]:
        return
    are_files_known = all(current_code["files"]) and all(saved_code["files"])
    if are_files_known and current_code["files"] != saved_code["files"]:
        raise EmospikeError(
            f"holds {expected} from {', '.join(saved_code['files'])}, but the code given is from "
            f"{', '.join(current_code['files'])}"
        )
    logger.warning("The code of %s has been edited since it was trained.", actual)


def is_json_value(value: object) -> bool:
    """Return whether `value` is unchanged by a round trip through JSON."""
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError):
        return False


def _summarize_model(model_name: str, part_names: dict[str, str]) -> str:
    if not part_names:
        return f"the stock {model_name}"
    parts = " and ".join(f"the {key} `{name}`" for key, name in part_names.items())
    return f"{model_name} with {parts}"


def _get_definition(value: object) -> Any:
    """Return the class or function that defines `value`."""
    if isinstance(value, partial):
        return _get_definition(value.func)
    if inspect.isclass(value) or inspect.isroutine(value):
        return value
    return type(value)


def _read_source(definition: Any) -> tuple[str, str]:
    """Return the file name and the source text of a class or function, or empty strings if it has no source."""
    try:
        return Path(inspect.getfile(definition)).name, inspect.getsource(definition)
    except (OSError, TypeError):  # defined interactively, or compiled
        return "", ""
