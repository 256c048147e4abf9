"""Remember on disk which kernels have passed verification, so that a warm start does not repeat it."""

import contextlib
import hashlib
import platform
from functools import cache
from importlib import metadata
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from emospike.kernels.codegen.modules import get_kernel_directory
from emospike.snn.fusion.compiled import Compiled
from emospike.utils.code_digest import hash_source_files

_LIBRARIES = ("bindsnet", "torch", "triton", "numba", "llvmlite", "numpy")


def get_verdict_path(compiled: Compiled) -> Path:
    """Return the file that exists once a kernel has passed, on this device and with these libraries.

    Two networks can give one kernel and differ on the step loop, so a verdict holds only for the same code.
    """
    assert compiled.kernel
    fields: list[Any] = [compiled.kernel.source, compiled.kernel.digest]
    fields += [_describe_device(compiled.bindings.device), _describe_libraries()]
    fields += sorted({_describe_code(code) for code in compiled.reachable.code})
    return get_kernel_directory() / f"{hashlib.sha256(repr(fields).encode()).hexdigest()[:32]}.verified"


def save_verdict(path: Path) -> None:
    with contextlib.suppress(OSError):  # a full disk only costs another verification
        path.touch()


@cache
def _describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} CUDA {torch.version.cuda}"
    from llvmlite.binding import get_host_cpu_name

    return f"{platform.machine()} {get_host_cpu_name()}"


@cache
def _describe_libraries() -> str:
    versions = [platform.python_version(), hash_source_files(Path(__file__).parents[1])]
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return " ".join(versions)


def _describe_code(code: CodeType) -> tuple[Any, ...]:
    return code.co_qualname, code.co_code, code.co_names
