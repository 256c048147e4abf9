"""Report progress to a listener, such as the command line's. Without a listener the library prints nothing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, int, int], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def use_progress_listener(listener: Listener | None) -> Iterator[None]:
    """Within this block, call `listener(stage, done, total)` at each progress report."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report_progress(stage: str, done: int, total: int) -> None:
    """Tell the current listener, if any, that `done` of the `total` units of `stage` are complete."""
    listener = _listener.get()
    if listener:
        listener(stage, done, total)


def track_progress[Item](items: Iterable[Item], stage: str, total: int) -> Iterator[Item]:
    """Yield `items`, of which there are `total`, and report the progress of `stage` after each."""
    report_progress(stage, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        report_progress(stage, done, total)
