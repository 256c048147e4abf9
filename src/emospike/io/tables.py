"""Read a table from a CSV, TSV or xlsx file, detecting its separator and skipping any lines above its header."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from emospike.errors import EmospikeError
from emospike.io.files import get_suffix, open_file

SEPARATORS = ",;\t|"
# The header must be among this many first lines.
MAX_HEADER_LINES = 50

# A line number and its cells.
Row = tuple[int, list[str]]
# A line number and its cells by column name.
Record = tuple[int, dict[str, str]]


def read_table(path: str, required: list[str], aliases: Mapping[str, str] = {}) -> Iterator[Record] | None:
    """Return the records of the table at `path`, or None if no header has all the `required` column names.

    Column names are normalised with `aliases`, as by `normalise_column_names`.
    """
    for rows in _iterate_candidate_tables(path):
        for _, cells in islice(rows, MAX_HEADER_LINES):
            header = normalise_column_names(cells, aliases)
            if set(required) <= set(header):
                _require_unique_names(path, header)
                return _iterate_records(path, header, rows, aliases)
    return None


def normalise_column_names(cells: Iterable[str], aliases: Mapping[str, str]) -> list[str]:
    """Return the header `cells` in lower case, with each key of `aliases` replaced by its canonical name.

    Only letters and digits are compared with the keys. An alias is not replaced if a column has the canonical name.
    """
    names = [cell.strip().lower() for cell in cells]
    for index, name in enumerate(names):
        canonical_name = aliases.get("".join(filter(str.isalnum, name)), name)
        if canonical_name not in names:
            names[index] = canonical_name
    return names


def _require_unique_names(path: str, header: list[str]) -> None:
    for name in header:
        if name and header.count(name) > 1:
            raise EmospikeError(f"{path}: more than one column is named '{name}'")


def _iterate_records(path: str, header: list[str], rows: Iterator[Row], aliases: Mapping[str, str]) -> Iterator[Record]:
    """Yield a record for each row that is neither blank nor a repetition of the header."""
    for line_number, raw_cells in rows:
        cells = [cell.strip() for cell in raw_cells]
        if any(cells[len(header) :]):
            raise EmospikeError(
                f"{path}, line {line_number}: more cells than the header has; quote any that hold the separator"
            )
        if any(cells) and normalise_column_names(cells, aliases) != header:
            cells += [""] * (len(header) - len(cells))
            yield line_number, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _iterate_candidate_tables(path: str) -> Iterator[Iterator[Row]]:
    """Yield each sheet of a workbook, or a text file parsed with each of `SEPARATORS`."""
    with open_file(path) as file:
        content = file.read()
    if get_suffix(path) == ".xlsx":
        yield from _parse_workbook(path, content)
        return
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise EmospikeError(f"{path}: not UTF-8 text; save it as 'CSV UTF-8' or xlsx") from None
    for separator in SEPARATORS:
        yield _parse_csv(path, text, separator)


def _parse_workbook(path: str, content: bytes) -> Iterator[Iterator[Row]]:
    import pandas as pd

    try:
        sheets = pd.read_excel(io.BytesIO(content), None, header=None, dtype=str, na_filter=False, engine="openpyxl")
    except Exception:  # openpyxl propagates whatever its zip, zlib and XML parsers raise
        raise EmospikeError(f"{path}: not an xlsx workbook, or a damaged one") from None
    for sheet in sheets.values():
        yield enumerate(sheet.fillna("#N/A").to_numpy().tolist(), 1)


def _parse_csv(path: str, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise EmospikeError(f"{path}, line {reader.line_num}: {error}") from None
