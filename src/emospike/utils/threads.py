"""Run work that releases the GIL on all cores.

Python threads, unlike Numba's thread pools, survive `fork` and can be started from several threads at once.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import TYPE_CHECKING

from numba import config

from emospike.utils.shared_context import SharedContext

if TYPE_CHECKING:
    from threadpoolctl import LibController

_thread_state = threading.local()


def get_thread_count() -> int:
    """Return `NUMBA_NUM_THREADS`, which joblib sets in its workers, or else the number of usable cores.

    Inside a worker thread of `map_threads` the result is 1.
    """
    if getattr(_thread_state, "is_worker", False):
        return 1
    return int(os.environ.get("NUMBA_NUM_THREADS") or config.NUMBA_DEFAULT_NUM_THREADS)  # type: ignore[attr-defined]


def map_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order, computed in a thread pool.

    Nested calls run serially, so the cores are never oversubscribed.
    """
    items = list(items)
    thread_count = min(get_thread_count(), len(items))
    if thread_count <= 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count, initializer=_mark_worker_thread) as pool:
        yield from pool.map(function, items)


def _mark_worker_thread() -> None:
    _thread_state.is_worker = True


def split_range(length: int, size: int) -> list[slice]:
    """Split `range(length)` into consecutive slices of at most `size` indices."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread within this block, even if an overlapping block in another thread exits first.

    Its rounding is then independent of the core count, and it does not compete with `map_threads` for the cores.
    """
    with _limit_process_wide_blas(), _limit_libraries(_find_blas_libraries(is_thread_local=True)):
        yield


@SharedContext
def _limit_process_wide_blas() -> AbstractContextManager[None]:
    return _limit_libraries(_find_blas_libraries(is_thread_local=False))


@contextmanager
def _limit_libraries(libraries: "list[LibController]") -> Iterator[None]:
    original_counts = [library.num_threads for library in libraries]
    try:
        for library in libraries:
            _set_thread_count(library, 1)
        yield
    finally:
        for library, thread_count in zip(libraries, original_counts, strict=True):
            _set_thread_count(library, thread_count)


def _set_thread_count(library: "LibController", thread_count: int) -> None:
    library.set_num_threads(thread_count)
    # threadpoolctl ignores other threads' changes to OpenBLAS until this thread releases it, and the last block to
    # exit may be in another thread.
    if library.internal_api == "openblas":
        library.clear_controlling_thread()


@cache
def _find_blas_libraries(*, is_thread_local: bool) -> "list[LibController]":
    """Return the loaded BLAS libraries whose limit applies to the calling thread, or those where it is process-wide."""
    import scipy.linalg  # noqa: F401  (threadpoolctl finds SciPy's BLAS only once it is loaded)
    from threadpoolctl import ThreadpoolController

    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return [library for library in libraries if _has_thread_local_limit(library) == is_thread_local]


def _has_thread_local_limit(library: "LibController") -> bool:
    return library.internal_api == "mkl" or (library.internal_api == "openblas" and library.threading_layer == "openmp")
