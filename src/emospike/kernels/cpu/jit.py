"""How Numba compiles our kernels, and when it may reuse one from disk."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import njit

from emospike.kernels.codegen.modules import get_library_digest

# Kernels allocate nothing, so they need no reference counts, whose atomic updates would slow every call.
_njit: Callable[..., Any] = partial(njit, error_model="numpy", _nrt=False, no_cfunc_wrapper=True)
inlined = partial(_njit, forceinline=True, no_cpython_wrapper=True)


def kernel(function: Callable[..., Any]) -> Any:
    """Decorate a Numba function that Python calls. It releases the GIL, and is cached on disk."""
    compiled = _njit(function, nogil=True, cache=True)
    # Left to itself, Numba would notice only edits to the kernel's own file.
    compiled._cache._cache_file._source_stamp = get_library_digest()
    return compiled
