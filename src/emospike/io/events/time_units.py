"""Determine the unit of a recording's timestamps, from what the file declares or else from their values."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from emospike.errors import SampleError
from emospike.utils.spelling import index_by_spelling

MICROSECONDS_PER_UNIT = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
UNITS_BY_SPELLING = index_by_spelling(
    {
        "s": "sec secs second seconds",
        "ms": "msec millis millisec millisecond milliseconds",
        "us": "µs μs usec micros microsec microsecond microseconds",
        "ns": "nsec nanos nanosec nanosecond nanoseconds",
    }
)
# Unix times from 2001 to 2096, in seconds.
MIN_UNIX_TIME = 1e9
MAX_UNIX_TIME = 4e9
# A shorter clip, or an event rate outside this range, suggests a wrong unit.
MIN_CLIP_SECONDS = 0.1
MIN_EVENTS_PER_SECOND = 10
MAX_EVENTS_PER_SECOND = 2e7
# `MIN_CLIP_SECONDS` does not apply to fewer events, which can fall within any short time.
MIN_EVENT_COUNT = 100
# A word that does not follow a number (`33 ms`), an apostrophe (`Anna's`) or a slash (`events/s`).
_STANDALONE_WORD = re.compile(r"(?<![\d.])(?<!\d )(?<![^\W_])(?<!['\u2019/])[^\W\d_]+")


class _TimeSummary(NamedTuple):
    minimum: float
    maximum: float
    event_count: int
    has_fractions: bool
    # True of a camera's times in nanoseconds.
    are_multiples_of_1000: bool

    @property
    def span(self) -> float:
        return self.maximum - self.minimum

    @property
    def is_too_short_for_microseconds(self) -> bool:
        return self.span / 1e6 < MIN_CLIP_SECONDS and self.event_count >= MIN_EVENT_COUNT


def parse_time_unit(comment: str) -> str | None:
    """Return the time unit that `comment` declares, or None if it declares none or several."""
    text = comment.lower()
    mentions_time = re.search(r"time|unit|\bts?\b", text)
    units = set()
    for word in _STANDALONE_WORD.findall(text):
        if word in UNITS_BY_SPELLING and (mentions_time or word.endswith("seconds")):
            units.add(UNITS_BY_SPELLING[word])
    return units.pop() if len(units) == 1 else None


def infer_unit(time_chunks: Iterable[np.ndarray]) -> str:
    """Return the unit of the timestamps in `time_chunks`, or raise `SampleError` if it is ambiguous.

    Unix times are recognised by their magnitude. Otherwise integers are microseconds and fractions are seconds.
    """
    times = _summarise_times(time_chunks)
    if not 0 < times.span < np.inf:
        return "us"
    unix_unit = _find_unix_time_unit(times.minimum)
    if unix_unit == "us" or unix_unit == "ns" or (unix_unit == "s" and times.has_fractions):
        return unix_unit
    # After 12 days a camera's microseconds look like a Unix time in milliseconds, so the span has to rule them out.
    if unix_unit == "ms" and times.is_too_short_for_microseconds:
        return "ms"
    if times.has_fractions:
        if times.span / 1000 < MIN_CLIP_SECONDS:  # too short for milliseconds
            return "s"
    elif unix_unit != "ms" and _is_plausible_as_microseconds(times):
        return "us"
    seconds = times.span if times.has_fractions else times.span / 1e6
    duration = f"{seconds / 3600:,.1f} hours" if seconds > 3600 else f"{seconds:.4g} s"
    raise SampleError(
        f"can't tell the unit of its times, {times.minimum:.16g} to {times.maximum:.16g}, which in the usual one span "
        f"{duration}; name their column t_s, t_ms, t_us or t_ns"
    )


def _summarise_times(time_chunks: Iterable[np.ndarray]) -> _TimeSummary:
    minimum, maximum = np.inf, -np.inf
    event_count = 0
    has_fractions = False
    are_multiples_of_1000 = True
    for times in time_chunks:
        if not len(times):
            continue
        minimum = min(minimum, float(times.min()))
        maximum = max(maximum, float(times.max()))
        event_count += len(times)
        has_fractions |= times.dtype.kind == "f" and bool((times % 1 > 0).any())
        are_multiples_of_1000 = are_multiples_of_1000 and not (times % np.int64(1000)).any()
    return _TimeSummary(minimum, maximum, event_count, has_fractions, are_multiples_of_1000)


def _find_unix_time_unit(timestamp: float) -> str | None:
    for unit, microseconds in MICROSECONDS_PER_UNIT.items():
        if MIN_UNIX_TIME < timestamp * microseconds / 1e6 < MAX_UNIX_TIME:
            return unit
    return None


def _is_plausible_as_microseconds(times: _TimeSummary) -> bool:
    seconds = times.span / 1e6
    is_too_dense = seconds < 10 and times.event_count > MAX_EVENTS_PER_SECOND * seconds
    is_too_long = seconds > 60 and (times.are_multiples_of_1000 or times.event_count < MIN_EVENTS_PER_SECOND * seconds)
    return not (times.is_too_short_for_microseconds or is_too_dense or is_too_long)


def convert_to_microseconds(times: np.ndarray, unit: str) -> np.ndarray:
    """Return `times`, which are in `unit` ("s", "ms", "us" or "ns"), as integer microseconds."""
    factor = MICROSECONDS_PER_UNIT[unit]
    if times.dtype.kind == "f":
        return np.rint(times.astype(float) * factor).astype(np.int64)
    if unit == "us":
        return times
    if unit == "ns":
        return times // 1000
    return times.astype(np.int64) * int(factor)
