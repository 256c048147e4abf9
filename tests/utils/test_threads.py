"""Process-wide settings that overlapping blocks share."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that `threadpool_limits` covers it)
from threadpoolctl import ThreadpoolController, threadpool_limits

from emospike.utils.code_digest import compute_code_digest
from emospike.utils.shared_context import SharedContext
from emospike.utils.threads import limit_blas_threads


def get_blas_thread_counts():
    return {library["num_threads"] for library in ThreadpoolController().select(user_api="blas").info()}


needs_blas = pytest.mark.skipif(not get_blas_thread_counts(), reason="threadpoolctl can't control this BLAS")


@needs_blas
def test_the_blas_limit_holds_until_the_last_overlapping_block_exits():
    worker_entered = threading.Event()
    main_exited = threading.Event()

    def run_overlapping_block():
        with limit_blas_threads():
            worker_entered.set()
            assert main_exited.wait(30)
            return get_blas_thread_counts()

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        with limit_blas_threads():
            future = pool.submit(run_overlapping_block)
            assert worker_entered.wait(30)
        main_exited.set()
        assert future.result() == {1}
        assert get_blas_thread_counts() == {2}


@needs_blas
def test_an_exception_lifts_the_blas_limit():
    with threadpool_limits(2, "blas"):
        with pytest.raises(KeyError), limit_blas_threads():
            raise KeyError
        assert get_blas_thread_counts() == {2}


def test_a_context_that_fails_to_open_is_retried_by_the_next_block():
    attempts = []

    @SharedContext
    def use_setting():
        attempts.append(None)
        if len(attempts) == 1:
            raise OSError
        return nullcontext()

    with pytest.raises(OSError), use_setting():
        pass
    with use_setting(), use_setting():
        assert len(attempts) == 2


def test_an_open_block_does_not_change_cache_keys():
    expected = compute_code_digest(limit_blas_threads)
    with limit_blas_threads():
        assert compute_code_digest(limit_blas_threads) == expected
