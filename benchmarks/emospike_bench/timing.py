"""A benchmark case, and the measurement of its time and memory."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import psutil

from emospike.errors import EmospikeError
from emospike.utils.progress import use_progress_listener

# A run may return metrics to report. Under `seconds` it may give its own time, to exclude a peer's start-up.
Run = Callable[[], dict[str, float] | None]
# The sizes on the curves.
NEURON_COUNTS = (100, 400, 1600, 6400, 25_600)
BATCH_SIZES = (1, 4, 16, 64, 256, 1024, 4096)
# A call that takes longer than this is timed only once.
SLOW_CALL_SECONDS = 1


class Point(NamedTuple):
    """A case's position on a curve. `axis` is `neurons` or `batch`."""

    axis: str
    value: int

    def __str__(self) -> str:
        return f"batch {self.value:,}" if self.axis == "batch" else f"{self.value:,} neurons"


class Scope(NamedTuple):
    """The options that select a workload's cases. `devices` starts with `cpu`, and `corpora` are paths or names."""

    devices: list[str]
    peers: bool
    quick: bool
    threads: int = 1
    corpora: tuple[str, ...] = ()


@dataclass(frozen=True)
class Case:
    """One call of `engine` on `device` that processes `samples` samples.

    `prepare` builds the engine, checks its output and returns the call. Of the variants of one case, only the fastest
    is reported. A case is skipped without the package `needs`, or with less free memory than `memory_bytes`.
    A case with a `point` lies on a curve. Its `work` is in proportion to the time that a call is expected to take.
    """

    engine: str
    device: str
    samples: int
    prepare: Callable[[], Run]
    size: str = ""
    variant: str = ""
    needs: str | None = field(default=None, kw_only=True)
    point: Point | None = field(default=None, kw_only=True)
    work: float = field(default=1, kw_only=True)
    memory_bytes: int = field(default=0, kw_only=True)


class DisagreementError(EmospikeError):
    """An engine computes something else, so timing it would mean nothing."""


def require_agreement(
    quantity: str, actual: Any, expected: Any, rtol: float, atol: float = 0, reference: str = "emospike's on the CPU"
) -> None:
    """Raise a `DisagreementError` unless `np.allclose` holds. Its message names the `quantity` and the `reference`."""
    if not np.allclose(actual, expected, rtol, atol):
        max_difference = np.abs(np.subtract(actual, expected)).max()
        raise DisagreementError(f"{quantity} differs from {reference} by up to {max_difference:.3g}")


def measure_case(case: Case, quick: bool) -> dict[str, Any]:
    """Return the median `ms_per_sample` of at least 3 calls (1 if `quick` or slow), and the last call's metrics.

    Building, compiling and one warm-up call give `setup_seconds` and `peak_mb`.
    """
    start_time = time.perf_counter()
    with use_progress_listener(None), _track_peak_memory(case.device) as memory:
        run = case.prepare()
        _time_call(run, case.device)
    setup_seconds = time.perf_counter() - start_time
    deadline = time.perf_counter() + (0.2 if quick else 1)
    timings = [_time_call(run, case.device)]
    min_call_count = 1 if quick or timings[0]["seconds"] > SLOW_CALL_SECONDS else 3
    while len(timings) < min_call_count or time.perf_counter() < deadline:
        timings.append(_time_call(run, case.device))
    metrics = {key: value for key, value in timings[-1].items() if key != "seconds"}
    return {
        "ms_per_sample": float(np.median([1000 * timing["seconds"] / case.samples for timing in timings])),
        "repeats": len(timings),
        "setup_seconds": setup_seconds,
        "peak_mb": memory.peak_bytes / 2**20,
        **metrics,
    }


def _time_call(run: Run, device: str) -> dict[str, float]:
    start_time = time.perf_counter()
    with use_progress_listener(None):
        metrics = run() or {}
    if device != "cpu":
        import torch

        torch.cuda.synchronize(device)
    return {"seconds": time.perf_counter() - start_time} | metrics


@dataclass
class _MemoryUsage:
    peak_bytes: int = 0


@contextmanager
def _track_peak_memory(device: str) -> Iterator[_MemoryUsage]:
    """Track a GPU's peak allocation, or on the CPU the growth of this process and its children, every 10 ms."""
    usage = _MemoryUsage()
    if device != "cpu":
        import torch

        torch.cuda.reset_peak_memory_stats(device)
        yield usage
        usage.peak_bytes = torch.cuda.max_memory_allocated(device)
        return
    process = psutil.Process()
    finished = threading.Event()
    initial_bytes = process.memory_info().rss

    def poll_memory() -> None:
        while not finished.wait(0.01):
            try:
                processes = [process, *process.children(recursive=True)]
                resident_bytes = sum(member.memory_info().rss for member in processes)
            except psutil.NoSuchProcess:
                continue
            usage.peak_bytes = max(usage.peak_bytes, resident_bytes - initial_bytes)

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        yield usage
    finally:
        finished.set()
        thread.join()
