"""Identify the t, x, y and p columns of a table of events, by their names or by their values."""

import re
from collections.abc import Sequence

import numpy as np

from emospike.errors import SampleError
from emospike.io.events.recording import Events
from emospike.io.events.time_units import UNITS_BY_SPELLING, convert_to_microseconds
from emospike.io.tables import normalise_column_names
from emospike.utils.spelling import index_by_spelling

# Events are read this many at a time.
CHUNK_SIZE = 2**18
_TIME_NAMES = ("t", "ts", "time", "times", "timestamp", "timestamps")
# The keys are only the letters of names such as `t_ms`, `Time (s)` and `time in ms`.
_UNITS_BY_TIME_NAME = {
    f"{name}{preposition}{spelling}": unit
    for name in _TIME_NAMES
    for preposition in ("", "in")
    for spelling, unit in UNITS_BY_SPELLING.items()
}
ALIASES = index_by_spelling(
    {"t": " ".join([*_TIME_NAMES, *_UNITS_BY_TIME_NAME]), "x": "x xs", "y": "y ys", "p": "p ps on pol polarity"}
)
_COMMON_ORDERS = ("txyp", "xytp", "xypt", "tpxy")


def parse_column_unit(name: str) -> str | None:
    """Return the unit in a time column's `name`, such as "ms" for `t_ms`, or None if it has none."""
    if name.strip().lower() in _TIME_NAMES:  # `ts` and `times` are plurals, not seconds
        return None
    return _UNITS_BY_TIME_NAME.get("".join(filter(str.isalnum, name.lower())))


def find_event_columns(names: Sequence[str]) -> list[int] | None:
    """Return the indices of t, x, y and p in `names`, or None if one is missing."""
    # faery appends the sensor's size to a name, as in `x@320`.
    bare_names = [re.sub(r"@\d+\s*$", "", name) for name in names]
    canonical_names = normalise_column_names(bare_names, ALIASES)
    if not set(Events._fields) <= set(canonical_names):
        return None
    return [canonical_names.index(field) for field in Events._fields]


def require_columns(names: Sequence[str]) -> list[str]:
    """Return the elements of `names` that mean t, x, y and p, or raise `SampleError`."""
    indices = find_event_columns(names)
    if indices is None:
        raise SampleError(f"needs columns t, x, y and p, but has {', '.join(names)}")
    return [names[index] for index in indices]


def infer_column_order(rows: np.ndarray, suggested_order: str | None = None) -> str:
    """Return the column order of `rows`, such as "txyp": time increases, polarity has two values, and x precedes y.

    `suggested_order`, which comes from a comment in the file, is returned if `rows` are consistent with it.
    """
    column_count = rows.shape[1]
    if suggested_order and column_count == 4 and _matches_order(rows, suggested_order):
        return suggested_order
    orders = [order for order in _COMMON_ORDERS if column_count >= 4 and _matches_order(rows, order)]
    if len(orders) != 1:
        raise SampleError("can't tell the columns apart; name them t, x, y and p")
    return orders[0]


def _matches_order(rows: np.ndarray, order: str) -> bool:
    times = rows[:, order.index("t")].astype(float)
    polarities = rows[:, order.index("p")]
    is_increasing = np.ptp(times) > 0 and np.mean(np.diff(times) >= 0) > 0.9
    return bool(is_increasing and len(np.unique(polarities)) <= 2)


def convert_event_units(events: Events, unit: str) -> Events:
    """Return `events`, whose times are in `unit`, in integer microseconds and pixels, and in native byte order."""
    columns = [column.astype(column.dtype.newbyteorder("="), copy=False) for column in events]
    if any(column.dtype.kind == "f" and not np.isfinite(column).all() for column in columns):
        raise SampleError("an event has a missing or infinite value")
    x, y, p = (column.astype(np.int64) if column.dtype.kind == "f" else column for column in columns[1:])
    return Events(convert_to_microseconds(columns[0], unit), x, y, p)
