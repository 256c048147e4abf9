"""Load generated source as a module. Its file is named by its digest, so Numba's and Triton's caches stay valid."""

import hashlib
import os
import sys
import tempfile
import threading
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import platformdirs

from emospike.utils import randomness
from emospike.utils.atomic import write_file
from emospike.utils.code_digest import hash_source_files

_loading_lock = threading.Lock()


@cache
def get_library_digest() -> str:
    """Return the digest of all the code that a kernel can call."""
    return hash_source_files(Path(__file__).parents[1], Path(randomness.__file__))


def get_source_digest(source: str) -> str:
    """Return the digest of `source` and of all the code that it can call."""
    return hashlib.sha256((get_library_digest() + source).encode()).hexdigest()[:24]


def load_module(source: str, namespace: Mapping[str, Any]) -> ModuleType:
    """Execute `source` once in each process, in a module whose globals start as `namespace`."""
    name = f"emospike_kernel_{get_source_digest(source)}"
    with _loading_lock:
        if name in sys.modules:
            return sys.modules[name]
        path = get_kernel_directory() / f"{name}.py"
        # Both compilers need a file. What runs is `source`, whatever the file held.
        if not path.is_file() or path.read_bytes() != source.encode():
            write_file(path, source)
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(namespace, __name__=name, __file__=str(path))
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        return module


@cache
def get_kernel_directory() -> Path:
    """Return the writable directory of generated source files, which is created if necessary."""
    directory = Path(os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("emospike")) / "kernels"
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:  # with a read-only home directory, each process compiles again
        return Path(tempfile.mkdtemp(prefix="emospike-kernels-"))
    return directory
