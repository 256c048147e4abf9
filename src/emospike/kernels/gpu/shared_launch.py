"""Merge the learning kernels of concurrent threads into one launch, with a network for each row of its grid.

One network's learning is serial and needs only a few programs. A study's folds, seeds and grid points differ only in
their arguments, so together they fill the GPU.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

# How long a thread waits for the others to submit their launches. In seconds.
TIMEOUT = 0.05


class _Request(NamedTuple):
    key: Hashable
    member: Any
    launch_all: Callable[[list[Any]], None]
    completion: Future[None]


class _Rendezvous:
    def __init__(self) -> None:
        self.condition = threading.Condition()
        self.threads: set[int] = set()
        self.requests: list[_Request] = []


_rendezvous = _Rendezvous()


@contextmanager
def share_launches() -> Iterator[None]:
    """Merge this thread's `learn` launches with those of the other threads in this context. Results don't change."""
    thread = threading.get_ident()
    if is_sharing_launches():
        yield
        return
    with _rendezvous.condition:
        _rendezvous.threads.add(thread)
    try:
        yield
    finally:
        with _rendezvous.condition:
            _rendezvous.threads.remove(thread)
            _rendezvous.condition.notify_all()


def is_sharing_launches() -> bool:
    """Return whether this thread is inside `share_launches`."""
    return threading.get_ident() in _rendezvous.threads


def submit_launch(key: Hashable, member: Any, launch_all: Callable[[list[Any]], None]) -> None:
    """Return once some thread has called `launch_all` on `member` and the other members with an equal `key`."""
    request = _Request(key, member, launch_all, Future())
    requests: list[_Request] = []
    with _rendezvous.condition:
        _rendezvous.requests.append(request)
        if len(_rendezvous.requests) >= len(_rendezvous.threads):
            _rendezvous.condition.notify_all()
        if len(_rendezvous.requests) == 1:  # the first to arrive launches for all
            try:
                _rendezvous.condition.wait_for(lambda: len(_rendezvous.requests) >= len(_rendezvous.threads), TIMEOUT)
            finally:
                requests, _rendezvous.requests = _rendezvous.requests, []
    _launch_groups(requests)
    request.completion.result()


def _launch_groups(requests: list[_Request]) -> None:
    groups: dict[Hashable, list[_Request]] = defaultdict(list)
    for request in requests:
        groups[request.key].append(request)
    for group in groups.values():
        try:
            group[0].launch_all([request.member for request in group])
        except BaseException as error:  # every member's thread raises it
            for request in group:
                request.completion.set_exception(error)
        else:
            for request in group:
                request.completion.set_result(None)
