"""Process-wide settings that stay in effect until the last of several overlapping `with` blocks exits."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


class SharedContext:
    """A decorator that makes a context manager reference-counted across threads.

    The first block to enter calls `create_context` and enters the result. The last block to exit leaves it.
    """

    def __init__(self, create_context: Callable[[], AbstractContextManager[object]]) -> None:
        # `compute_code_digest` follows `__wrapped__`, so the state below does not enter cache keys.
        functools.update_wrapper(self, create_context)
        self._create_context = create_context
        self._lock = threading.Lock()
        self._exit_stack = ExitStack()
        self._reference_count = 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if self._reference_count == 0:
                self._exit_stack.enter_context(self._create_context())
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if self._reference_count == 0:
                    self._exit_stack.close()
