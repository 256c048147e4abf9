"""Run jobs on a Dask cluster.

Every worker needs the same emospike, and the data, run directory and model files at the same paths.
"""

import os
import socket
import threading
import uuid
from collections.abc import Generator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from emospike.configuration import module_loader
from emospike.errors import EmospikeError
from emospike.evaluation.jobs import Job, JobResult, compute_package_digest, run_job
from emospike.utils.cache import get_cache_directory, hash_json
from emospike.utils.devices import count_gpus, set_preferred_gpu

# A fit uses all its worker's cores and torch's global generator, so a worker runs one job at a time.
_job_lock = threading.Lock()
# These references keep the locks acquired until the process exits.
_gpu_locks: list[BaseFileLock] = []

UserFiles = tuple[tuple[Path, module_loader.ImportRecord], ...]


def run_on_cluster(jobs: dict[int, Job], scheduler: str) -> Generator[tuple[int, JobResult]]:
    """Submit `jobs` to the Dask `scheduler` address, and yield each job's index and result as it finishes.

    Dask reschedules the job of a worker that dies.
    """
    try:
        import cloudpickle
        from distributed import Client, KilledWorker, as_completed
    except ModuleNotFoundError:
        raise EmospikeError("--scheduler needs Dask: pip install distributed") from None
    try:
        client = Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise EmospikeError(f"scheduler {scheduler}: can't connect ({error})") from None
    with client:
        study_id = uuid.uuid4().hex
        model_paths = {job.model.get_source_file() for job in jobs.values()}
        user_files = tuple((path, module) for path, module in module_loader.imported.items() if path in model_paths)
        index_by_future = {}
        for index, job in jobs.items():
            # Sent as bytes, so that a worker can import the user's files before it unpickles a job that needs them.
            pickled_job = cloudpickle.dumps(job)
            future = client.submit(
                _run_pickled_job, pickled_job, compute_package_digest(), study_id, user_files, pure=False
            )
            index_by_future[future] = index
        try:
            for future in as_completed(index_by_future, loop=client.loop):
                yield index_by_future[future], future.result()
        except KilledWorker:
            raise EmospikeError(
                f"scheduler {scheduler}: a job killed several workers in a row; check that they have enough memory"
            ) from None


def _run_pickled_job(pickled_job: bytes, package_digest: str, study_id: str, user_files: UserFiles) -> JobResult:
    import cloudpickle

    if package_digest != compute_package_digest():
        raise EmospikeError(
            f"worker {socket.gethostname()} runs another version of emospike; install the same one everywhere"
        )
    with _job_lock:
        _import_user_files(study_id, user_files)
        job = cloudpickle.loads(pickled_job)
        requested_device = str(job.model.device).lower()
        if requested_device == "auto" and count_gpus():
            set_preferred_gpu(claim_gpu())
        if requested_device == "cuda" and count_gpus():
            return run_job(job, f"cuda:{claim_gpu()}")
        return run_job(job)


@lru_cache(1)
def _import_user_files(study_id: str, user_files: UserFiles) -> None:
    """Import the files once for each `study_id`, since a user may edit them while a worker keeps running."""
    for path, expected in user_files:
        if path.is_file():
            module_loader.import_file(path, expected.module)
        if not path.is_file() or module_loader.imported[path].digest != expected.digest:
            raise EmospikeError(f"{path}: is missing or has other contents on worker {socket.gethostname()}")


@cache
def claim_gpu() -> int:
    """Lock the first GPU that no other worker on this machine has locked, and return its index.

    The lock is released when the process exits. If every GPU is locked, the process ID selects one.
    """
    visible_gpus_digest = hash_json(socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    for index in range(count_gpus()):
        lock = FileLock(get_cache_directory() / "gpus" / f"{visible_gpus_digest}-{index}.lock", thread_local=False)
        with suppress(Timeout):
            lock.acquire(blocking=False)
            _gpu_locks.append(lock)
            return index
    return os.getpid() % count_gpus()
