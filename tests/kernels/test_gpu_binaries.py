"""The launches and the compiled binaries of the generated GPU kernels. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("architecture", [80, 90])
def test_gpu_kernels_are_wide_and_keep_their_state_in_registers(gpu, architecture):
    """One test, since compiling takes half a minute and each worker would repeat a fixture."""
    command = [sys.executable, Path(__file__).with_name("compile_for_gpus.py"), str(architecture)]
    workloads = json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))

    def get_step_launches(name):
        launches = {launch["kernel"]: launch for launch in workloads[name]}
        return [launch for kernel, launch in launches.items() if kernel == "simulate" or "_step_" in kernel]

    for name, launches in workloads.items():
        assert [launch["kernel"] for launch in launches if launch["spilled_bytes"]] == [], name
        assert 1 <= len(get_step_launches(name)) <= 2, name
        assert sum(launch["step_barriers"] for launch in get_step_launches(name)) <= 8, name

    (single,) = get_step_launches("stock 400 batch 1 learn")
    assert single["kernel"] == "simulate"
    assert single["warps"] >= 8
    assert single["step_barriers"] > 0
    assert all(launch["warps"] >= 128 for launch in get_step_launches("stock 400 batch 16 learn"))
    (large,) = get_step_launches("stock 1600 batch 1 learn")
    assert large["warps"] >= 32

    # A resident time loop reads only weights and input spikes, and writes only weights.
    assert single["step_global_stores"] > 0
    assert get_step_launches("stock 400 batch 1 infer")[0]["step_global_stores"] == 0
    resident = [launch for launches in workloads.values() for launch in launches if launch["kernel"] == "simulate"]
    assert len(resident) >= 12
    for launch in resident:
        assert any(name.endswith("_w") for name in launch["step_arrays"])
        assert [
            name
            for name in launch["step_arrays"]
            if not name.endswith(("_w", "_given")) and not name.startswith("spike_")
        ] == []
