"""Read events from a text file that has one event in each row, below any comments and header."""

import csv
import io
import itertools
import re
import tempfile
import weakref
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from emospike.errors import SampleError
from emospike.io.events.columns import (
    CHUNK_SIZE,
    convert_event_units,
    find_event_columns,
    infer_column_order,
    parse_column_unit,
)
from emospike.io.events.recording import Events, EyeRecording, Size
from emospike.io.events.time_units import infer_unit, parse_time_unit
from emospike.io.files import open_file
from emospike.io.tables import MAX_HEADER_LINES, SEPARATORS

if TYPE_CHECKING:
    import pandas as pd

# Parsed events beyond this size are kept in a temporary file.
MAX_IN_MEMORY_BYTES = 2**24
_SIZE_PATTERNS = (
    r"\bx@(?P<width>\d+).*?\by@(?P<height>\d+)",
    r"\by@(?P<height>\d+).*?\bx@(?P<width>\d+)",
    r"(?:geometry|resolution|sensor|size|dimensions)\D{0,12}?(?P<width>\d+)\s*[x×,; ]\s*(?P<height>\d+)",
    r"width\W+(?P<width>\d+).*?height\W+(?P<height>\d+)",
    r"height\W+(?P<height>\d+).*?width\W+(?P<width>\d+)",
    r"\A(?P<width>\d+) (?P<height>\d+)\s*$",  # a first line of just the size, as E2VID's files have
)
# A spreadsheet's `#N/A` or `#REF!` is a damaged cell, not a comment.
_COMMENT = re.compile(r"%|#(?!N/A|[A-Z/0]+[!?])")


class _TextLayout(NamedTuple):
    # The lines before the first event.
    preamble: list[str]
    separator: str
    decimal_mark: str
    # Empty if there is no header.
    column_names: list[str]
    # The order in which the preamble mentions t, x, y and p. It is used if there is no header.
    suggested_order: str | None
    # Whether points may be thousands separators, as in a spreadsheet's export with semicolons.
    may_group_thousands: bool


class _ChunkCache:
    """Stores the chunks of `parse()` in binary, since parsing is most of the work. Each call iterates over them."""

    def __init__(self, parse: Callable[[], Iterator[Events]]) -> None:
        self._parse = parse
        self._remaining_chunks = parse()
        self._file = tempfile.SpooledTemporaryFile(MAX_IN_MEMORY_BYTES)  # noqa: SIM115
        self._chunk_offsets: list[int] = []
        weakref.finalize(self, self._file.close)

    def __call__(self) -> Iterator[Events]:
        for index in itertools.count():
            chunk = self._load_chunk(index) if index < len(self._chunk_offsets) else self._parse_next_chunk()
            if chunk is None:
                return
            yield chunk

    def _load_chunk(self, index: int) -> Events:
        self._file.seek(self._chunk_offsets[index])
        return Events._make(np.load(self._file) for _ in Events._fields)

    def _parse_next_chunk(self) -> Events | None:
        try:
            chunk = next(self._remaining_chunks, None)
        except SampleError:
            # The exception has ended the generator. Restart it, so that every iteration raises the error.
            self._remaining_chunks = itertools.islice(self._parse(), len(self._chunk_offsets), None)
            raise
        if chunk is not None:
            self._chunk_offsets.append(self._file.seek(0, io.SEEK_END))
            for column in chunk:
                np.save(self._file, column)
        return chunk


def read_text_events(path: str) -> EyeRecording:
    """Read the text file at `path`, detecting its separator, column order, time unit and sensor size."""
    layout = _detect_layout(path)
    declared_unit = _find_declared_unit(layout)
    if layout.may_group_thousands and declared_unit not in ("s", "ms"):
        raise SampleError("in times such as 1.000, the point may mark thousands; remove it, or name the column t_s")
    read_chunks = _ChunkCache(partial(_parse_events, path, layout))

    @cache
    def get_unit() -> str:
        return declared_unit or infer_unit(chunk.t for chunk in read_chunks())

    def read_events() -> Iterator[Events]:
        return (convert_event_units(chunk, get_unit()) for chunk in read_chunks())

    return EyeRecording(read_events, size=_find_sensor_size("".join(layout.preamble)))


def _find_declared_unit(layout: _TextLayout) -> str | None:
    """Return the unit in the time column's name, or else the only unit that the preamble gives."""
    column_indices = find_event_columns(layout.column_names)
    column_unit = parse_column_unit(layout.column_names[column_indices[0]]) if column_indices else None
    if column_unit:
        return column_unit
    preamble_units = {parse_time_unit(line) for line in layout.preamble} - {None}
    return preamble_units.pop() if len(preamble_units) == 1 else None


def _find_sensor_size(preamble: str) -> Size | None:
    for pattern in _SIZE_PATTERNS:
        match = re.search(pattern, preamble, re.IGNORECASE | re.DOTALL)
        if match:
            return int(match["width"]), int(match["height"])
    return None


def _parse_events(path: str, layout: _TextLayout) -> Iterator[Events]:
    """Yield chunks of events, with their times in the file's unit."""
    import pandas as pd

    column_indices = find_event_columns(layout.column_names)
    with _open_text(path) as file:
        for _ in layout.preamble:
            file.readline()
        try:
            tables = pd.read_csv(
                file,
                chunksize=CHUNK_SIZE,
                sep=r"\s+" if layout.separator == " " else layout.separator,
                header=None,
                decimal=layout.decimal_mark,
                skipinitialspace=True,
                low_memory=False,
            )
            for table in tables:
                table = table.dropna(how="all")
                if column_indices is None:
                    order = infer_column_order(table.to_numpy(float), layout.suggested_order)
                    column_indices = [order.index(field) for field in Events._fields]
                yield _extract_events(table, column_indices)
        except ValueError as error:
            raise SampleError(str(error).strip()) from None


def _extract_events(table: "pd.DataFrame", column_indices: list[int]) -> Events:
    import pandas as pd

    if max(column_indices) >= table.shape[1]:
        raise SampleError(f"its rows have {table.shape[1]} cells, which is fewer than its header has")
    columns = []
    for field, index in zip(Events._fields, column_indices, strict=True):
        values = pd.to_numeric(table[index], errors="coerce")
        invalid_cells = table[index][values.isna()]
        if len(invalid_cells):
            event_number = invalid_cells.index[0] + 1
            raise SampleError(f"event {event_number}: its {field} is '{invalid_cells.iat[0]}', not a number")
        columns.append(values.to_numpy())
    return Events._make(columns)


def _open_text(path: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(open_file(path), "utf-8-sig", errors="replace")


def _detect_layout(path: str) -> _TextLayout:
    with _open_text(path) as file:
        lines = list(itertools.islice(iter(lambda: file.readline(4096), ""), MAX_HEADER_LINES))
    # The comma is tried after the other separators, since it may be a decimal mark.
    for separator in [*sorted(SEPARATORS, reverse=True), " "]:
        layout = _try_separator(lines, separator)
        if layout:
            return layout
    raise SampleError("found no rows of events, with columns t, x, y and p, in UTF-8 text")


def _try_separator(lines: list[str], separator: str) -> _TextLayout | None:
    """Return the layout of `lines`, or None if `separator` splits none of them into an event."""
    column_names: list[str] = []
    is_header_commented = False
    for index, line in enumerate(lines):
        cells = next(csv.reader([line.rstrip().lstrip("#% ")], delimiter=separator, skipinitialspace=True))
        is_comment = bool(_COMMENT.match(line))
        if find_event_columns(cells):
            column_names = cells
            is_header_commented = is_comment
            continue
        # Below a header, a row with one damaged cell still counts as an event, so that the error can name that cell.
        min_numeric_cells = 3 if column_names else 4
        if is_comment or sum(map(_is_number, cells)) < min_numeric_cells:
            continue
        if is_header_commented and sum(map(bool, column_names)) != sum(map(bool, cells)):
            column_names = []  # the comment is a sentence about the columns, not their header
        preamble = lines[:index]
        body = "".join(lines[index:])
        return _TextLayout(
            preamble=preamble,
            separator=separator,
            decimal_mark="," if separator != "," and "," in body else ".",
            column_names=column_names,
            suggested_order=_find_suggested_order(preamble),
            may_group_thousands=separator == ";" and _could_points_group_thousands(body),
        )
    return None


def _could_points_group_thousands(text: str) -> bool:
    """Return whether `text` has numbers with points, and all of them look like `1.000` or `12.345.678`."""
    numbers = re.findall(r"\d*\.[\d.]+", text)
    return bool(numbers) and all(re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", number) for number in numbers)


def _find_suggested_order(preamble: list[str]) -> str | None:
    for line in reversed(preamble):
        word_indices = find_event_columns(re.findall(r"\w+", line))
        if word_indices:
            return "".join(field for _, field in sorted(zip(word_indices, Events._fields, strict=True)))
    return None


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True
