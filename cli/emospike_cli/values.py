"""Parse `KEY=VALUE` settings from the command line."""

import tomllib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from emospike.errors import EmospikeError

_KEYWORD_VALUES = {"true": True, "false": False, "null": None}


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Return `KEY=VALUE` `assignments` as a dict, in which several comma-separated values are a list."""
    return {key: values[0] if len(values) == 1 else values for key, values in map(parse_assignment, assignments)}


def parse_assignment(assignment: str) -> tuple[str, list[Any]]:
    """Return the lower-case key and the values of `assignment`: `patch=5,[16,8]` gives ("patch", [5, [16, 8]]).

    Strings need no quotes.
    """
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip() or not text.strip():
        raise EmospikeError(f"'{assignment}': write KEY=VALUE")
    toml_text = text.replace("(", "[").replace(")", "]")
    try:
        values = tomllib.loads(f"values = [{toml_text}]")["values"]
    except tomllib.TOMLDecodeError:
        values = [_parse_scalar(item.strip()) for item in text.split(",")]
    return key.strip().lower(), values


def _parse_scalar(text: str) -> int | float | bool | str | None:
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        return float(text)
    return _KEYWORD_VALUES.get(text.lower(), text)
