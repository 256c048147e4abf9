"""Run jobs locally or on a cluster, and cache each result so that an interrupted study can resume."""

from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from pathlib import Path

from pydantic import ValidationError

from emospike.evaluation.jobs import Job, JobResult, run_job
from emospike.serialization.model_files import is_model_intact
from emospike.utils import devices
from emospike.utils.atomic import write_file
from emospike.utils.job_groups import JobGroup
from emospike.utils.progress import report_progress
from emospike.utils.threads import limit_blas_threads


def run_jobs(jobs: Sequence[Job], cache_directory: Path | None, scheduler: str | None) -> list[JobResult]:
    """Return the result of each of `jobs`, in order.

    Results are read from and written to `cache_directory`, if there is one. The remaining jobs run on the Dask
    `scheduler` or, if that is None, in this process.
    """
    cache_paths = [cache_directory / f"{job.key}.json" if cache_directory and job.key else None for job in jobs]
    results = {}
    pending = {}
    for index, job in enumerate(jobs):
        cached_result = _read_cached_result(job, cache_paths[index])
        if cached_result is None:
            pending[index] = job
        else:
            results[index] = cached_result

    if scheduler:
        from emospike.evaluation.cluster import run_on_cluster

        new_results = run_on_cluster(pending, scheduler)
    else:
        new_results = _run_locally(pending, jobs)
    _report_job_progress(len(results), len(jobs))
    with closing(new_results):
        for index, result in new_results:
            results[index] = result
            if cache_path := cache_paths[index]:
                write_file(cache_path, result.model_dump_json())
            if checkpoint_path := jobs[index].checkpoint_path:
                checkpoint_path.unlink(missing_ok=True)
            _report_job_progress(len(results), len(jobs))
    return [results[index] for index in range(len(jobs))]


def _report_job_progress(finished_count: int, job_count: int) -> None:
    if job_count > 1:
        report_progress("Jobs", finished_count, job_count)


def _read_cached_result(job: Job, path: Path | None) -> JobResult | None:
    """Return None if the result or the job's saved model is missing or damaged, so that the job runs again."""
    if path is None or not path.is_file():
        return None
    if job.model_directory and not is_model_intact(job.model_directory):
        return None
    try:
        result = JobResult.model_validate_json(path.read_bytes())
    except ValidationError:
        return None
    return result if job.matches_result(result) else None


def _run_locally(jobs: dict[int, Job], study_jobs: Sequence[Job]) -> Generator[tuple[int, JobResult]]:
    """Yield each job's index and result. `jobs` are those of the `study_jobs` that have no result yet, by index."""
    groups: defaultdict[str | None, dict[int, Job]] = defaultdict(dict)
    for index, job in jobs.items():
        groups[_get_shared_device(job)][index] = job
    for device, group in groups.items():
        if device is None:
            yield from zip(group, map(run_job, group.values()), strict=True)
            continue
        # Finished jobs count too, so that a resumed study makes the same choices.
        job_count = sum(_get_shared_device(job) == device for job in study_jobs)
        with _fix_process_state():
            yield from _run_job_group(group, job_count, device)


def _get_shared_device(job: Job) -> str | None:
    """Return the GPU that `job` may share with other jobs, `auto` if it has yet to choose, or None if it runs alone."""
    if not job.model.shares_gpu or job.train is None:
        return None
    if devices.is_auto(job.model.device):
        return "auto" if devices.count_gpus() else None
    device = job.model.get_compute_device()
    return None if device == "cpu" else device


def _run_job_group(jobs: dict[int, Job], job_count: int, device: str) -> Iterator[tuple[int, JobResult]]:
    """Run the jobs concurrently on `device` or, if that is `auto`, one at a time until one chooses a GPU."""
    pending = deque(jobs)
    futures: dict[Future[JobResult], int] = {}
    pool = ThreadPoolExecutor(devices.MAX_CONCURRENT_FITS)

    def run_concurrent_job(index: int, gpu: str) -> JobResult:
        with group.enter_job(), devices.use_new_cuda_stream(gpu):
            return run_job(jobs[index])

    def start_jobs(gpu: str) -> None:
        while pending:
            index = pending.popleft()
            futures[pool.submit(run_concurrent_job, index, gpu)] = index

    group = JobGroup(job_count, start_jobs)
    try:
        if device != "auto" and len(jobs) > 1:
            group.start_on_gpu(device)
        while pending:
            index = pending.popleft()
            with group.enter_job():
                result = run_job(jobs[index])
            yield index, result
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _fix_process_state() -> Iterator[None]:
    """Each fit sets and restores the thread counts and torch's random state, in any order if fits are concurrent.

    Within this block the thread counts are already those of a fit. All are restored at its end.
    """
    import torch

    torch_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with limit_blas_threads(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(torch_thread_count)
