"""A table with `path` and `label`, and optionally `subject`, `split` and any other columns."""

import posixpath
from collections.abc import Iterator
from pathlib import PureWindowsPath

from emospike.data.corpora.rows import Row
from emospike.data.labels import get_label_key, is_missing
from emospike.errors import EmospikeError
from emospike.io.tables import read_table
from emospike.utils.spelling import index_by_spelling

NAME = "manifest"
_COLUMN_SPELLINGS = {
    "path": "path file filename filepath",
    "label": "label emotion class",
    "subject": "subject subjects subjectid speaker speakerid actor actorid participant participantid person personid",
    "split": "split",
}
COLUMN_ALIASES = index_by_spelling(_COLUMN_SPELLINGS)
# A manifest's column with one of these names gets an underscore appended.
RESERVED_COLUMNS = ("reason", "sample", "uses", "digest", "person")


def scan(manifest_path: str) -> Iterator[Row]:
    """Yield a row for each line of the manifest at `manifest_path`, whose paths are relative to its directory."""
    records = read_table(manifest_path, ["path", "label"], COLUMN_ALIASES)
    if records is None:
        raise EmospikeError(f"{manifest_path}: found no header row with 'path' and 'label' columns")
    first_occurrences: dict[str, tuple[int, str]] = {}
    for line_number, cells in records:
        if "\n" in cells["path"] + cells["label"] + cells.get("subject", ""):
            raise EmospikeError(
                f"{manifest_path}, line {line_number}: a cell runs over several lines; is a closing quote missing?"
            )
        if not cells["path"]:
            yield {"path": f"{manifest_path}:{line_number}", "reason": "the row has no path"}
            continue
        path = _resolve_path(cells["path"], manifest_path)
        if is_missing(cells["label"]):
            yield {"path": path, "reason": f"line {line_number} of {manifest_path} gives it no label"}
        elif path in first_occurrences:
            first_line_number, first_label = first_occurrences[path]
            if get_label_key(first_label) != get_label_key(cells["label"]):
                lines = f"lines {first_line_number} and {line_number}"
                raise EmospikeError(f"{manifest_path}: {lines} give {cells['path']} different labels")
            yield {"path": path, "reason": f"line {line_number} of {manifest_path} repeats line {first_line_number}"}
        else:
            first_occurrences[path] = line_number, cells["label"]
            yield _create_row(path, cells)


def _resolve_path(cell: str, manifest_path: str) -> str:
    path = cell.replace("\\", "/")
    if PureWindowsPath(path).drive:
        return path
    return posixpath.normpath(posixpath.join(posixpath.dirname(manifest_path), path))


def _create_row(path: str, cells: dict[str, str]) -> Row:
    row = {f"{column}_" if column in RESERVED_COLUMNS else column: cell for column, cell in cells.items()}
    row["path"] = path
    subject = row.get("subject", "")
    # JAFFE has a subject NA, and Nan is a name.
    if subject not in ("NA", "Nan") and is_missing(subject):
        row["subject"] = ""
    if is_missing(row.get("split", "")):
        row["split"] = ""
    return row
