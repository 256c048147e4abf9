"""Format tables as CSV that is safe to open in a spreadsheet."""

import pandas as pd

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def format_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV, with an apostrophe before any text that a spreadsheet would evaluate as a formula."""
    text_columns = {name: table[name].map(_escape_formula) for name in table.select_dtypes(exclude="number")}
    escaped_table = table.assign(**text_columns).rename(columns=_escape_formula)
    return escaped_table.to_csv(index=False, lineterminator="\n")


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES):
        return f"'{cell}"
    return cell
