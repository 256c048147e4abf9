"""Coordinate the jobs of a study, which may run concurrently on a GPU."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_current_group: ContextVar["JobGroup | None"] = ContextVar("job_group", default=None)


class JobGroup:
    """`job_count` similar jobs, which run one at a time until `start_jobs(device)` starts all the remaining ones."""

    def __init__(self, job_count: int, start_jobs: Callable[[str], None]) -> None:
        self.job_count = job_count
        self.is_concurrent = False
        self._start_jobs = start_jobs
        self._condition = threading.Condition()
        self._running_count = 0
        self._paused_count = 0

    def start_on_gpu(self, device: str) -> None:
        """Start the remaining jobs on `device`, unless they have been started."""
        if not self.is_concurrent:
            self.is_concurrent = True
            self._start_jobs(device)

    @contextmanager
    def enter_job(self) -> Iterator[None]:
        """Run this block as one of the group's jobs. It does not begin while another job is in `run_exclusively`."""
        with self._condition:
            self._condition.wait_for(lambda: not self._paused_count)
            self._running_count += 1
        token = _current_group.set(self)
        try:
            yield
        finally:
            _current_group.reset(token)
            with self._condition:
                self._running_count -= 1
                self._condition.notify_all()

    @contextmanager
    def run_exclusively(self) -> Iterator[None]:
        """Within a job: wait until the other jobs have finished or are waiting here too, and keep them waiting."""
        with self._condition:
            self._paused_count += 1
            try:
                self._condition.wait_for(lambda: self._paused_count == self._running_count)
                yield
            finally:
                self._paused_count -= 1
                self._condition.notify_all()


def get_job_group() -> JobGroup | None:
    """Return the group of the job that this thread is running, if any."""
    return _current_group.get()


def start_concurrent_jobs(device: str) -> None:
    """Start the rest of the calling job's group if `device` is a GPU. A job calls this once its devices are chosen."""
    group = get_job_group()
    if group and device != "cpu":
        group.start_on_gpu(device)
