"""Choose the workloads and devices, and collect the report."""

import os
import platform
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

import torch
from threadpoolctl import threadpool_limits

from emospike.errors import EmospikeError
from emospike.utils.devices import get_device_name, resolve_device
from emospike.utils.settings import suggest_choice
from emospike.utils.threads import get_thread_count
from emospike_bench.runner import CaseRunner, Row
from emospike_bench.timing import Scope
from emospike_bench.workloads.registry import QUICK_WORKLOADS, WORKLOADS, generate_cases

PACKAGES = [
    "emospike",
    "torch",
    "numba",
    "numpy",
    "triton",
    "bindsnet",
    "brian2",
    "brian2cuda",
    "spikingjelly",
    "snntorch",
]


def run_suite(
    names: Sequence[str] = (),
    peers: bool = False,
    quick: bool = False,
    device: str = "auto",
    threads: int = 1,
    runs: int = 3,
    corpora: Sequence[str] = (),
    timeout: float | None = None,
) -> Row:
    """Time the workloads `names`, by default all, and return their results, notes and machine as one JSON document.

    The CPU is always timed, and the GPU too unless `device` is `cpu`. Every engine gets `threads`, or with 0 all.
    Each of the `runs` times a workload's engines one after another, and gives one ratio for each. No case starts
    after `timeout` seconds. The result's `errors` are the cases in which emospike itself failed.
    """
    runner = CaseRunner(quick, timeout)
    for name in names:
        if name not in WORKLOADS:
            raise EmospikeError(f"no workload is called '{name}'; {suggest_choice(name, WORKLOADS)}")
    devices = list(dict.fromkeys(["cpu", resolve_device(device)]))
    scope = Scope(devices, peers, quick, threads or get_thread_count(), tuple(corpora))
    machine = _describe_machine(scope)
    notes = []
    if devices == ["cpu"] and device != "cpu":
        notes.append("No GPU was found, so only the CPU was timed.")
    names = list(dict.fromkeys(names or (QUICK_WORKLOADS if quick else WORKLOADS)))
    cases = [(name, case) for name in names for case in generate_cases(name, scope)]
    missing = _find_missing_peers({case.needs for _, case in cases if case.needs})
    cases = [(name, case) for name, case in cases if case.needs not in missing]
    with _limit_threads(scope.threads):
        results = runner.time_cases(cases, 1 if quick else runs)
    notes += [*missing.values(), *runner.notes]
    crossovers = find_gpu_crossovers(results)
    notes += [f"{name}: the GPU overtakes the CPU at {size or 'no size timed'}." for name, size in crossovers.items()]
    return {
        "results": results,
        "gpu_overtakes": crossovers,
        "notes": notes,
        "errors": runner.errors,
        "machine": machine,
    }


def _find_missing_peers(packages: set[str]) -> dict[str, str]:
    """Return a note for each of the `packages` that can't run here."""
    notes = {}
    for package in sorted(packages):
        if not find_spec(package):
            advice = "it pins its own version of Brian2" if package == "brian2cuda" else "the `peers` extra has it"
            notes[package] = f"{package} is not installed, so it was not timed; {advice}."
        elif package == "brian2" and not (shutil.which("make") and shutil.which("c++")):
            notes[package] = "Brian2's C++ mode needs make and a C++ compiler, so it was not timed."
    return notes


@contextmanager
def _limit_threads(count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    previous_variable = os.environ.get("NUMBA_NUM_THREADS")
    os.environ["NUMBA_NUM_THREADS"] = str(count)
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count, "blas"):
            yield
    finally:
        torch.set_num_threads(previous_count)
        if previous_variable is None:
            del os.environ["NUMBA_NUM_THREADS"]
        else:
            os.environ["NUMBA_NUM_THREADS"] = previous_variable


def find_gpu_crossovers(results: Sequence[Row]) -> dict[str, str | None]:
    """Return, for each workload timed on both devices, the smallest size at which the GPU is faster, or None."""
    crossovers: dict[str, str | None] = {}
    for row in sorted(results, key=lambda row: row.get("axis_value") or row["samples"]):
        if row["engine"] == "emospike" and "cpu_over_gpu" in row and not crossovers.get(row["workload"]):
            size = row["size"] or f"{row['samples']} samples"
            crossovers[row["workload"]] = size if row["cpu_over_gpu"] > 1 else None
    return crossovers


def _describe_machine(scope: Scope) -> Row:
    device = scope.devices[-1]
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    if device != "cpu":
        versions["cuda"] = str(torch.version.cuda)
    return {
        "cpu": get_device_name("cpu"),
        "threads": scope.threads,
        "gpu": None if device == "cpu" else get_device_name(device),
        "system": platform.system(),
        "versions": versions,
    }
