"""Compile Triton kernels for a GPU that is absent, exactly as they are launched, and read their binaries.

Import it in a process of its own, without TRITON_INTERPRET.
"""

import re
import subprocess
import tempfile
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from emospike.kernels.gpu import jit


def compile_instead_of_launching(architecture):
    """Return a list that receives the description of each later launch. Nothing runs, and outputs are zero."""
    target = GPUTarget("cuda", architecture, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    launches, binaries = [], {}

    def launch(kernel, device, program_count, *arguments, **constants):
        compiled = kernel.warmup(*arguments, grid=(program_count,), enable_fp_fusion=True, **constants)
        if compiled.hash not in binaries:
            binaries[compiled.hash] = _describe_binary(kernel, compiled)
        launches.append(
            {"kernel": kernel.__name__, "warps": program_count * compiled.metadata.num_warps} | binaries[compiled.hash]
        )
        if kernel.__name__ == "list_set_bits":  # the host reads its counts
            torch.zero_(arguments[1])

    jit.launch_kernel = launch
    return launches


def _describe_binary(kernel, compiled):
    with tempfile.TemporaryDirectory() as directory:
        cubin = Path(directory, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    resources = {key: int(value) for key, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
    step_lines = _get_step_lines(kernel)
    step_ptx = _select_ptx(kernel, compiled.asm["ptx"], step_lines)
    barrier_lines = [number for number, line in step_lines.items() if "debug_barrier" in line]
    return {
        "registers": resources["REG"],
        "spilled_bytes": resources["STACK"] + resources["LOCAL"],
        "step_barriers": len(re.findall(r"\bbar(?:rier)?\.", _select_ptx(kernel, compiled.asm["ptx"], barrier_lines))),
        "step_global_stores": step_ptx.count("st.global"),
        "step_arrays": sorted(set(re.findall(r"(?<=\bpointer_)\w+|\btable\b", " ".join(step_lines.values())))),
    }


def _get_step_lines(kernel):
    """Return the source lines of a step by their numbers: those of the time loop, or without one all of the file."""
    lines = dict(enumerate(Path(kernel.fn.__code__.co_filename).read_text().splitlines(), 1))
    for header_number, header in lines.items():
        if match := re.fullmatch(r"( +)for \w+ in range\(steps\):", header):
            following = list(lines.items())[header_number:]
            return dict(takewhile(lambda item: item[1].startswith(f"{match[1]} "), following))
    return lines


def _select_ptx(kernel, ptx, line_numbers):
    """Return the instructions that `ptx` attributes to the source lines `line_numbers`."""
    # Triton's cache may hold the same kernel from a file with another digest in its name.
    file_name = re.sub(r"[0-9a-f]{24}", "[0-9a-f]+", Path(kernel.fn.__code__.co_filename).name)
    file_index = re.search(rf'\.file\s+(\d+) "[^"]*{file_name}"', ptx)[1]
    sections = re.findall(r"\.loc\s+(\d+) (\d+) [^\n]*\n(.*?)(?=\.loc\s|\Z)", ptx, re.DOTALL)
    return "".join(text for index, number, text in sections if index == file_index and int(number) in line_numbers)
