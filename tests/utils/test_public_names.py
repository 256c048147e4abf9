"""The lazily imported names of the `emospike` package."""

import subprocess
import sys

import emospike


def test_importing_the_package_imports_no_submodule_or_numpy():
    program = "import sys, emospike; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert [name for name in modules if name.startswith(("emospike.", "numpy"))] == []


def test_every_public_name_resolves():
    assert {"encoders", "snn", "load", "EmospikeError"} <= set(dir(emospike))
    assert [name for name in emospike.__all__ if not hasattr(emospike, name)] == []
