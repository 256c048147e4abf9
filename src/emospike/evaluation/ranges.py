"""Group scores by ranges of a numeric column, as in `age:19-23,24-28`."""

import re
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from emospike.data.dataset import Dataset
from emospike.errors import EmospikeError

_RANGE_PATTERN = r" *(?P<low>-?\d+(?:\.\d+)?) *[-–] *(?P<high>-?\d+(?:\.\d+)?) *"
OUT_OF_RANGE_GROUP = "other"


def add_range_columns(data: Dataset, by: Sequence[str]) -> Dataset:
    """Return `data` with a column of range names for each entry of `by` that has the form `COLUMN:LOW-HIGH,…`.

    The new column's name is that entry in lower case. A range includes both of its bounds.
    """
    new_columns = {}
    for spec in map(str.lower, by):
        if ":" in spec and spec not in data.table:
            new_columns[spec] = _assign_ranges(data, spec)
    if not new_columns:
        return data
    return replace(data, table=data.table.assign(**new_columns))


def _assign_ranges(data: Dataset, spec: str) -> pd.Series:
    column, _, ranges = spec.rpartition(":")
    if column not in data.table:
        raise EmospikeError(f"{data.name}: has no column '{column}' to group by")
    values = pd.to_numeric(data.table[column], errors="coerce")
    if values.isna().all():
        raise EmospikeError(f"{data.name}: its column '{column}' holds no numbers to put in ranges")
    groups = pd.Series(OUT_OF_RANGE_GROUP, data.table.index)
    previous_high = float("-inf")
    for text in ranges.split(","):
        match = re.fullmatch(_RANGE_PATTERN, text)
        if not match or not previous_high < float(match["low"]) <= float(match["high"]):
            raise EmospikeError(f"by '{spec}': write rising ranges that don't overlap, as in age:19-23,24-28")
        groups[values.between(float(match["low"]), float(match["high"]))] = f"{match['low']}–{match['high']}"
        previous_high = float(match["high"])
    return groups
