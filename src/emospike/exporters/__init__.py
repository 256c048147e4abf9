"""Write a model's network in a format that other programs and neuromorphic chips can run."""

import importlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from emospike.errors import EmospikeError
from emospike.utils.atomic import write_file

if TYPE_CHECKING:
    from emospike.models.base import EmotionClassifier

# Each module has a `serialize_model` function. It is imported on first use, since its dependencies are optional.
MODULE_BY_SUFFIX = {".nir": "nir_format", ".onnx": "onnx_format"}


def export(
    model: "EmotionClassifier", path: str | os.PathLike[str], *, bits: int = 32, overwrite: bool = False
) -> None:
    """Write the network of a fitted `model` to `path`, whose suffix (`.nir` or `.onnx`) selects the format.

    With `bits=8`, each weight is rounded to one of 255 values. An existing file is replaced only if `overwrite`.
    """
    from emospike.exporters.metadata import create_export_copy, describe_model

    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in MODULE_BY_SUFFIX:
        raise EmospikeError(f"{path}: end its name in {' or '.join(MODULE_BY_SUFFIX)}")
    if path.exists() and not overwrite:
        raise EmospikeError(f"{path}: exists already; choose another name, or replace it with --force (overwrite=True)")
    export_copy = create_export_copy(model, bits)
    try:
        format_module = importlib.import_module(f"{__name__}.{MODULE_BY_SUFFIX[suffix]}")
    except ModuleNotFoundError as error:
        raise EmospikeError(f"export needs {error.name}; emospike's `export` extra has it") from None
    metadata = {key: json.dumps(value) for key, value in describe_model(export_copy, bits).items()}
    write_file(path, format_module.serialize_model(export_copy, metadata))
