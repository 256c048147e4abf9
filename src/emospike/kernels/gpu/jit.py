"""Compile the equations that all devices share with Triton, and launch Triton kernels."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from types import FunctionType
from typing import Any

import torch
import triton
import triton.language as tl

TRITON_GLOBALS = {"tl": tl, "Any": tl.tensor}
# Triton's interpreter keeps the running program's index in a global.
_launch_lock = threading.Lock()


def compile_equation(equation: Callable[..., Any]) -> Any:
    """Return `equation` as a Triton function.

    It gets its own globals: the interpreter needs `tl` among them, and the compiler accepts only its own types.
    """
    return triton.jit(FunctionType(equation.__code__, TRITON_GLOBALS | {"__name__": equation.__module__}))


def get_thread_options(warps: int) -> dict[str, int]:
    """Return the launch options for `warps` warps.

    Without a register limit, the assembler aims for a round number, and spills to reach it.
    """
    return {"num_warps": warps, "maxnreg": min(255, 2048 // warps)}


def launch_kernel(kernel: Any, device: torch.device, program_count: int, *arguments: Any, **constants: Any) -> None:
    """Launch `program_count` programs of `kernel`. Multiplies and adds are fused as on the CPU, in any release."""
    with _launch_lock, torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel[(program_count,)](*arguments, enable_fp_fusion=True, **constants)
