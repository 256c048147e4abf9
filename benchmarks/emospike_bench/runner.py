"""Time a list of cases repeatedly, and compute their ratios."""

import gc
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil
import torch

from emospike.errors import FusionError
from emospike.utils.progress import track_progress
from emospike_bench.timing import Case, DisagreementError, measure_case

log = logging.getLogger(__name__)

Row = dict[str, Any]
# A point on a curve is skipped if, by extrapolation from the previous one, a single call would take longer than this.
MAX_CALL_SECONDS = 10


class CaseRunner:
    """Times cases. One that is skipped or fails gets a note or an error, and the others still run."""

    def __init__(self, quick: bool, timeout: float | None = None) -> None:
        self.quick = quick
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.notes: list[str] = []
        self.errors: list[str] = []
        # At the latest point of each curve, by workload, engine and device.
        self._seconds_per_work: dict[tuple[str, str, str], float] = {}

    def time_cases(self, cases: list[tuple[str, Case]], run_count: int) -> list[Row]:
        """Return a row for each of the (workload, case) pairs `cases`, timed `run_count` times.

        The first run finds each case's fastest variant, and the others repeat only that.
        """
        fastest: dict[tuple[str, str, str, str], tuple[Case, Row]] = {}
        for name, case in track_progress(cases, "Timing", len(cases)):
            key = name, case.size, case.engine, case.device
            row = self._time_case(name, case)
            if row and (key not in fastest or row["ms_per_sample"] < fastest[key][1]["ms_per_sample"]):
                fastest[key] = case, row
        times = {key: [row["ms_per_sample"]] for key, (_, row) in fastest.items()}
        self._seconds_per_work.clear()
        for key in track_progress([*fastest] * (run_count - 1), "Timing again", len(fastest) * (run_count - 1)):
            if row := self._time_case(key[0], fastest[key][0]):
                times[key].append(row["ms_per_sample"])
        for key, (_, row) in fastest.items():
            name, size, engine, device = key
            row["ms_per_sample"], row["ms_range"] = _summarize_values(times[key])
            row["samples_per_second"] = 1000 / row["ms_per_sample"]
            if emospike_times := times.get((name, size, "emospike", device)):
                row["times_emospike"], row["times_range"] = _summarize_ratios(times[key], emospike_times)
            if device != "cpu" and (cpu_times := times.get((name, size, engine, "cpu"))):
                row["cpu_over_gpu"] = _summarize_ratios(cpu_times, times[key])[0]
        return [row for _, row in fastest.values()]

    def _time_case(self, name: str, case: Case) -> Row | None:
        label = ", ".join(filter(None, [name, case.size, case.engine, case.variant, case.device]))
        try:
            if reason := self._find_skip_reason(name, case):
                self._add_note(f"{label}: skipped, since {reason}.")
                return None
            measurement = measure_case(case, self.quick)
        except (DisagreementError, FusionError, torch.OutOfMemoryError, MemoryError) as error:
            self._add_note(f"{label}: not timed: {_get_first_line(error)}")
            return None
        except Exception as error:  # a failure must not lose the other cases' results
            message = f"{label}: failed: {_get_first_line(error)}"
            if case.engine == "emospike":
                log.exception("%s", message)
                self.errors.append(message)
            else:
                self._add_note(message)
            return None
        row: Row = {"workload": name, "size": case.size, "engine": case.engine, "device": case.device}
        row |= {"variant": case.variant, "samples": case.samples}
        if case.point:
            row |= {"axis": case.point.axis, "axis_value": case.point.value}
            call_seconds = measurement["ms_per_sample"] * case.samples / 1000
            self._seconds_per_work[name, case.engine, case.device] = call_seconds / case.work
        return row | measurement

    def _find_skip_reason(self, name: str, case: Case) -> str | None:
        if time.monotonic() > self.deadline:
            return "the timeout had passed"
        expected_seconds = case.work * self._seconds_per_work.get((name, case.engine, case.device), 0)
        if expected_seconds > MAX_CALL_SECONDS:
            return f"one call would take about {expected_seconds:.0f} s"
        if case.memory_bytes and case.memory_bytes > (free_bytes := _get_free_memory(case.device)):
            return f"it needs about {case.memory_bytes / 2**30:.1f} GiB, and {free_bytes / 2**30:.1f} GiB are free"
        return None

    def _add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def _get_free_memory(device: str) -> int:
    """Return free bytes. Networks are built on the CPU, so its memory is a limit for a GPU too."""
    gc.collect()
    free_bytes = int(psutil.virtual_memory().available)
    if device == "cpu":
        return free_bytes
    torch.cuda.empty_cache()
    return min(free_bytes, torch.cuda.mem_get_info(device)[0])


def _get_first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _summarize_values(values: Sequence[float]) -> tuple[float, list[float]]:
    """Return the median and the range."""
    return float(np.median(values)), [float(min(values)), float(max(values))]


def _summarize_ratios(numerators: list[float], denominators: list[float]) -> tuple[float, list[float]]:
    """Summarise the ratios of the runs that both completed."""
    pairs = zip(numerators, denominators, strict=False)
    return _summarize_values([numerator / denominator for numerator, denominator in pairs])
