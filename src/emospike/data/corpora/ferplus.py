"""FER+: ten votes for each FER2013 image, whose label is the one with the most votes.

The votes are in `fer2013new.csv`, or in a `label.csv` in each of `FER2013Train/`, `FER2013Valid/` and `FER2013Test/`.
A table of votes can also be loaded directly, if it is beside `fer2013.csv` or the images that its `path` column lists.
"""

import csv
import io
import posixpath
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from emospike.data.corpora import fer2013
from emospike.data.corpora.rows import Row, match_paths
from emospike.data.labels import parse_split_name
from emospike.data.modalities import Modality
from emospike.data.votes import COLUMN_PREFIX
from emospike.errors import EmospikeError
from emospike.io.files import list_directory, list_files, open_file
from emospike.io.tables import read_table

NAME = "FER+"
VOTE_COLUMNS = ["neutral", "happiness", "surprise", "sadness", "anger", "disgust", "fear", "contempt", "unknown", "nf"]
SKIP_REASONS = {"unknown": "most votes are for an unknown emotion", "nf": "most votes say that it is not a face"}
COLUMN_ALIASES = {"imagename": "path"}

# One row of a table of votes, by column name.
Record = dict[str, str]


def scan(files: list[str], modality: Modality | None) -> Iterator[Row]:
    """Yield a row for each FER+ image in `files`, if they include its table of votes."""
    images = list(match_paths(files, r"(fer\d{7})"))
    if not images:
        return
    tables = [path for path, _ in match_paths(files, r"(fer2013new|FER2013[a-z]+/label)\.csv")]
    if not tables:
        if all(PurePosixPath(path).parent.name.lower().startswith("fer2013") for path, _ in images):
            example = images[0][0]
            raise EmospikeError(f"{example}: {NAME}'s labels are in fer2013new.csv; put it beside these directories")
        return
    records = {PurePosixPath(record["path"]).stem.lower(): record for table in tables for record in _read_votes(table)}
    for path, match in images:
        split = parse_split_name(PurePosixPath(path).parent.name)
        record = records.get(match[1].lower())
        columns = _tally_votes(record, split) if record else {"reason": "has no votes"}
        yield {"path": path, "uses": tables, "split": split} | columns


def scan_votes(table_path: str) -> Iterator[Row]:
    """Yield a row for each image that the table of votes at `table_path` lists, or nothing for another table."""
    records = [record for _, record in read_table(table_path, ["path", *VOTE_COLUMNS], COLUMN_ALIASES) or ()]
    if not records:
        return
    directory = posixpath.dirname(table_path) or "."
    siblings = {posixpath.basename(path).lower(): path for path in list_directory(directory)}
    if "usage" not in records[0]:
        candidate_roots = [siblings.get("fer2013.zip"), f"{directory}/fer2013", directory]
        yield from _scan_listed_images(table_path, records, list(filter(None, candidate_roots)))
        return
    pixel_tables = [siblings[name] for name in fer2013.COMPLETE_TABLE_NAMES if name in siblings]
    if pixel_tables:
        yield from _relabel_pixel_table(table_path, records, pixel_tables[0])
        return
    rows = list(scan(list_files(Path(directory)), None))
    if not rows:
        raise EmospikeError(
            f"{table_path}: holds only votes; put fer2013.csv, or FER2013Train/ and the rest, beside it"
        )
    yield from rows


def _scan_listed_images(table_path: str, records: list[Record], candidate_roots: list[str]) -> Iterator[Row]:
    """Yield a row for each of `records`, whose paths are relative to one of `candidate_roots`."""
    paths = [record["path"].replace("\\", "/") for record in records]
    root = next((root for root in candidate_roots if list_directory(posixpath.dirname(f"{root}/{paths[0]}"))), None)
    if root is None:
        raise EmospikeError(f"{table_path}: holds only votes; put fer2013.zip, with the images, beside it")
    for path, record in zip(paths, records, strict=True):
        split = parse_split_name(path.partition("/")[0])
        yield {"path": posixpath.normpath(f"{root}/{path}")} | _tally_votes(record, split)


def _relabel_pixel_table(table_path: str, records: list[Record], pixel_table_path: str) -> Iterator[Row]:
    """Yield the rows of a FER2013 table, each with the label of the record at the same index."""
    rows = list(fer2013.scan([pixel_table_path], None))
    if len(rows) != len(records):
        raise EmospikeError(f"{table_path}: has {len(records):,} rows, but {pixel_table_path} has {len(rows):,}")
    for row, record in zip(rows, records, strict=True):
        yield row | _tally_votes(record, None)


def _read_votes(table_path: str) -> Iterator[Record]:
    if numbered_records := read_table(table_path, ["path", *VOTE_COLUMNS], COLUMN_ALIASES):
        yield from (record for _, record in numbered_records)
        return
    columns = ["path", "box", *VOTE_COLUMNS]  # `label.csv` has no header
    with io.TextIOWrapper(open_file(table_path), "utf-8-sig", errors="replace") as file:
        yield from (dict(zip(columns, cells, strict=False)) for cells in csv.reader(file) if cells)


def _tally_votes(record: Record, split: str | None) -> Row:
    """Return the `label`, `split`, `tied` and vote columns for `record`, or a `reason` to skip its image."""
    try:
        votes = [float(record[column]) for column in VOTE_COLUMNS]
    except (KeyError, ValueError):
        return {"reason": "its votes are not ten numbers"}
    if not sum(votes) > 0:  # also true for NaN
        return {"reason": "has no votes"}
    max_votes = max(votes)
    label = VOTE_COLUMNS[votes.index(max_votes)]
    if label in SKIP_REASONS:
        return {"reason": SKIP_REASONS[label]}
    return {
        "label": label,
        "split": split or record.get("usage"),
        "tied": "yes" if votes.count(max_votes) > 1 else "no",
        **{COLUMN_PREFIX + column: record[column] for column in VOTE_COLUMNS if column not in SKIP_REASONS},
    }
