"""`--device auto`: time a short trial of a workload on the CPU and the GPU, and choose the faster device."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from emospike.utils import devices
from emospike.utils.atomic import write_file
from emospike.utils.cache import get_cache_directory, hash_json
from emospike.utils.job_groups import get_job_group
from emospike.utils.progress import use_progress_listener
from emospike.utils.threads import get_thread_count

log = logging.getLogger(__name__)

# Work that the CPU finishes in less time than this does not start CUDA.
GPU_STARTUP_SECONDS = 3.0
# No larger trial follows one that takes this long.
MIN_TRIAL_SECONDS = 0.05
# A trial is at most this fraction of its workload.
MAX_TRIAL_FRACTION = 0.25

# Processes as many units as its argument says.
Trial = Callable[[int], object]

_timing_lock = threading.Lock()
_seconds_by_path: dict[Path, float] = {}


@dataclass(frozen=True)
class Workload:
    """Work that consists of `unit_count` similar units, such as samples or optimiser steps.

    `name` is shown to the user. `signature` holds JSON values that determine the cost of a unit: the network's
    structure and sizes. `prepare_trial(device)` returns a `Trial` that works on copies, and is called only when no
    timing is cached. `trial_sizes` are the unit counts to try, in ascending order.
    """

    name: str
    signature: object
    unit_count: int
    prepare_trial: Callable[[str], Trial]
    trial_sizes: tuple[int, ...] = (1, 4, 16)


def choose_device(requested: str, workload: Workload) -> str:
    """Return `cpu` or `cuda:N`: the `requested` device or, for `auto`, the one that runs `workload` faster.

    Without a GPU nothing is timed. Timings are cached on disk, and the choice is logged at level INFO. A job in a
    `JobGroup` chooses for the whole group.
    """
    if not devices.is_auto(requested):
        return devices.resolve_device(requested)
    if not devices.count_gpus():
        return "cpu"
    with _timing_lock:
        device, reason = _compare_devices(workload)
    _log_once(f"{workload.name} runs on {device}: {reason}")
    return device


def _compare_devices(workload: Workload) -> tuple[str, str]:
    """Return the faster device, and the reason for the choice."""
    import torch

    group = get_job_group()
    job_count = group.job_count if group else 1
    total_units = job_count * workload.unit_count
    trial_sizes = [size for size in workload.trial_sizes if size <= MAX_TRIAL_FRACTION * workload.unit_count]
    too_small = "cpu", "it is too small to be worth starting a GPU"
    if not trial_sizes:
        return too_small
    cpu_unit_seconds = _get_unit_seconds(workload, "cpu", trial_sizes, 1)
    if total_units * cpu_unit_seconds < GPU_STARTUP_SECONDS:
        return too_small
    gpu = devices.resolve_device("auto")
    if gpu == "cpu":
        return "cpu", "no GPU is usable"
    try:
        gpu_unit_seconds = _get_unit_seconds(workload, gpu, trial_sizes, min(job_count, devices.MAX_CONCURRENT_FITS))
    except torch.OutOfMemoryError:
        return "cpu", f"its trial exceeded the memory of {gpu}"
    if gpu_unit_seconds < cpu_unit_seconds:
        return gpu, f"its trial was {cpu_unit_seconds / gpu_unit_seconds:.1f} times as fast as on the CPU"
    return "cpu", f"its trial was {gpu_unit_seconds / cpu_unit_seconds:.1f} times as fast as on {gpu}"


def _get_unit_seconds(workload: Workload, device: str, trial_sizes: list[int], concurrency: int) -> float:
    """Return the seconds that one unit takes, from memory, from disk or from a new measurement."""
    import torch

    hardware = devices.get_device_name(device), get_thread_count(), torch.get_num_threads()
    software = torch.__version__, [distribution.version for distribution in distributions(name="emospike")]
    key = hash_json(workload.name, workload.signature, trial_sizes, concurrency, hardware, software)
    path = get_cache_directory() / "kernels" / "timings" / f"{key}.txt"
    if path in _seconds_by_path:
        return _seconds_by_path[path]
    seconds = _read_seconds(path)
    if seconds is None:
        seconds = _measure_unit_seconds(workload, device, trial_sizes, concurrency)
        group = get_job_group()
        if not (group and group.is_concurrent):  # concurrent jobs distort a measurement, so theirs is not stored
            with suppress(OSError):
                write_file(path, repr(seconds))
    _seconds_by_path[path] = seconds
    return seconds


def _read_seconds(path: Path) -> float | None:
    """Return None if the file is missing or damaged."""
    try:
        seconds = float(path.read_text())
    except (OSError, ValueError):
        return None
    return seconds if 0 < seconds < math.inf else None


def _measure_unit_seconds(workload: Workload, device: str, trial_sizes: list[int], concurrency: int) -> float:
    """Run `concurrency` trials at once. torch's random state is restored afterwards."""
    import torch

    with use_progress_listener(None), torch.random.fork_rng([] if device == "cpu" else [torch.device(device)]):
        trials = [workload.prepare_trial(device) for _ in range(concurrency)]
        for size in trial_sizes:
            _time_trials(trials, size, device)  # compiles kernels and captures graphs
            seconds = min(_time_trials(trials, size, device) for _ in range(2))
            if seconds >= MIN_TRIAL_SECONDS:
                break
    return seconds / (size * concurrency)


def _time_trials(trials: list[Trial], size: int, device: str) -> float:
    start = time.perf_counter()
    if len(trials) == 1:
        trials[0](size)
    else:
        list(devices.map_on_cuda_streams(lambda trial: trial(size), trials, device))
    if device != "cpu":
        devices.wait_for_stream(device)
    return time.perf_counter() - start


@cache
def _log_once(message: str) -> None:
    log.info("%s", message)
