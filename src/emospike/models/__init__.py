"""The estimators. Each is imported only on request, since some take seconds to import."""

import os
from typing import TYPE_CHECKING, Any, cast

from emospike.models.registry import (
    MODELS,
    PRETRAINED_MODELS,
    get_default_model_name,
    import_model_class,
    resolve_run_directory,
)

if TYPE_CHECKING:
    from emospike.models.base import EmotionClassifier

__all__ = ["MODELS", "PRETRAINED_MODELS", "get_default_model_name", "get_model_class", "load", "resolve_run_directory"]


def get_model_class(name: str) -> type["EmotionClassifier"]:
    """Import and return the estimator class for `name`, which is a key of `MODELS`."""
    return cast("type[EmotionClassifier]", import_model_class(name))


def load(path: str | os.PathLike[str], device: str = "auto", *, model: Any = None) -> Any:
    """Load the fitted estimator in `path` onto `device`. Its class is the one that was saved.

    `path` is a run directory, a directory written by `save`, or the name of a pretrained model. No code is imported
    from it, so a model that was trained with user code needs `model`: an estimator, or its class, with the same code.
    """
    from emospike.models.persistence import load_model

    return load_model(path, device, model)
