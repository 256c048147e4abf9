"""Expand a parameter grid to its points, and format their values."""

import json
from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np

from emospike.data.modalities import Modality
from emospike.errors import EmospikeError
from emospike.models.base import EmotionClassifier
from emospike.models.user_code import get_user_parts, is_json_value

MAX_POINTS = 10_000
Point = dict[str, Any]


def expand_grid(grid: Mapping[str, Sequence[Any]]) -> list[Point]:
    """Return every combination of the values in `grid`, which maps each setting to a list of distinct values."""
    for key, values in grid.items():
        if isinstance(values, str) or not hasattr(values, "__len__"):
            raise EmospikeError(f"the grid's {key} must be a list of values, not {values!r}")
    point_count = prod(map(len, grid.values()))
    if not 0 < point_count <= MAX_POINTS:
        raise EmospikeError(f"a grid must have 1 to {MAX_POINTS:,} points, but this one has {point_count:,}")
    for key, values in grid.items():
        texts = [format_value(value) for value in values if is_json_value(_to_builtin(value))]
        if len(set(texts)) < len(texts):
            raise EmospikeError(
                f"the grid lists {key}={max(texts, key=texts.count)} twice; "
                f"a value that is itself a list goes in brackets, as in {key}=[3,5],[3,5,7]"
            )
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def require_distinct(points: Sequence[Point], models: Sequence[EmotionClassifier], modality: Modality) -> None:
    """Raise `EmospikeError` if two `points`, such as `3` and `[3]`, give `models` with the same resolved settings.

    A model with user code is not compared, since that code may interpret the values differently.
    """
    points_by_configuration: dict[str, Point] = {}
    for point, model in zip(points, models, strict=True):
        if get_user_parts(model):
            continue
        settings, front_end = model.resolve(modality)
        configuration = repr((settings, front_end.describe(), model.seed, model.device))
        first_point = points_by_configuration.setdefault(configuration, point)
        if first_point is not point:
            raise EmospikeError(
                f"the grid's points {format_point(first_point)} and {format_point(point)} give the same model"
            )


def format_point(point: Point) -> str:
    """Return `point` as comma-separated `key=value` pairs."""
    return ", ".join(f"{key}={format_value(value)}" for key, value in point.items())


def format_value(value: Any) -> str:
    """Return `value` as it is written on the command line: a string without quotes, and anything else as JSON."""
    json_value = to_json_value(value)
    return json_value if isinstance(json_value, str) else json.dumps(json_value, separators=(",", ":"))


def to_json_value(value: Any) -> Any:
    """Return `value` in JSON's types, or its name or `repr` if JSON can't represent it."""
    builtin_value = _to_builtin(value)
    if is_json_value(builtin_value):
        return builtin_value
    return getattr(value, "__name__", repr(value))


def _to_builtin(value: Any) -> Any:
    """Return `value` with NumPy scalars converted to Python's, and arrays and tuples to lists."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, tuple | list):
        return [_to_builtin(item) for item in value]
    return value
