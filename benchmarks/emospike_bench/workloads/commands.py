"""Whole commands, each in a new process."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from tempfile import TemporaryDirectory

from emospike.data.demo import get_demo_directory
from emospike.errors import EmospikeError
from emospike_bench.timing import Case, Run, Scope


def generate_command_cases(name: str, scope: Scope) -> Iterator[Case]:
    size, devices = ("", ["cpu"]) if name == "help" else ("demo-faces", scope.devices)
    for device in devices:
        yield Case("emospike", device, 1, partial(_prepare_command, name, device), size)


def _prepare_command(name: str, device: str) -> Run:
    """Return a run of the command `name` on every core, with an empty feature cache each time."""
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_NUM_THREADS"}
    directory, data = TemporaryDirectory(), str(get_demo_directory("demo-faces").absolute())

    def run_command(*arguments: str) -> None:
        with TemporaryDirectory() as cache:
            command = [sys.executable, "-m", "emospike_cli", *arguments]
            process = subprocess.run(
                command, cwd=directory.name, env=environment | {"EMOSPIKE_CACHE": cache}, capture_output=True, text=True
            )
        if process.returncode:
            raise EmospikeError(f"emospike {name} failed: {process.stderr.strip()}")

    train = partial(run_command, "train", data, "--out", "run", "--force", "--device", device)
    if name == "predict":
        train()
    return {
        "help": partial(run_command, "--help"),
        "train": train,
        "predict": partial(run_command, "predict", "run", data, "--device", device),
    }[name]
