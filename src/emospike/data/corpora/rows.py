"""The rows that every layout yields, and helpers for creating them."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

# A row has a `path`, and either a `label` (with `subject`, `split` and any other columns) or a `reason` to skip it.
# `sample` holds the sample if that is not the file at `path`, and `uses` lists other files that the row covers.
Row = dict[str, Any]


def match_paths(files: list[str], pattern: str) -> Iterator[tuple[str, re.Match[str]]]:
    """Yield `(path, match)` for each of `files` that ends in `pattern`, ignoring case and any extension."""
    compiled = re.compile(rf"(?:^|/){pattern}(?:\.\w+)?$", re.IGNORECASE)
    return ((path, match) for path in files if (match := compiled.search(path)))


def deduplicate_takes(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield `rows`, marking as skipped each that differs from an earlier one only in `path`.

    Such rows are one take in several formats, such as audio and video.
    """
    first_paths: dict[tuple[Any, ...], str] = {}
    for row in rows:
        take = tuple(value for column, value in row.items() if column != "path")
        first_path = first_paths.setdefault(take, row["path"])
        if first_path == row["path"]:
            yield row
        else:
            yield {"path": row["path"], "reason": f"the same take as {first_path}"}
