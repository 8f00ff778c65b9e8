"""The loop that submits jobs to a worker pool, retries failures and shows one progress bar."""

import sys
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing

from tqdm import tqdm

from sigmadice.errors import InputError, raise_problems
from sigmadice.jobs.compute import WorkerPool
from sigmadice.jobs.job import Job

# If this many jobs fail before any succeeds, the cause is in the settings, and the other jobs would fail too.
MAX_INITIAL_FAILURES = 3
PROGRESS_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} remaining"
TERMINAL_REFRESH_SECONDS = 0.5
LOG_FILE_REFRESH_SECONDS = 60  # A log file keeps every refresh of the progress bar.


def run_jobs(
    jobs: Sequence[Job], pool: WorkerPool, retry_count: int, on_success: Callable[[Job], None], reused_count: int
) -> dict[str, str]:
    """Run jobs until each has succeeded or used all its retries, and close the pool.

    Args:
        jobs: the jobs, in the order of submission.
        pool: the workers.
        retry_count: the number of further attempts after a job's first failure.
        on_success: called with each job that succeeds.
        reused_count: the number of models that an earlier run finished.

    Returns:
        The cause of each failed job, by job name.

    Raises:
        InputError: if the first `MAX_INITIAL_FAILURES` jobs fail and there is no finished model.
    """
    pending_jobs = deque(jobs)
    running_jobs: dict[str, Job] = {}
    attempt_counts = Counter[str]()
    failures: dict[str, str] = {}
    success_count = 0
    with closing(pool), _create_progress_bar(len(jobs)) as progress_bar:
        while pending_jobs or running_jobs:
            while pending_jobs and len(running_jobs) < pool.capacity:
                job = pending_jobs.popleft()
                job.write_status()
                attempt_counts[job.name] += 1
                running_jobs[job.name] = job
                pool.submit_job(job)
            for job, exit_description in pool.poll_finished_jobs():
                del running_jobs[job.name]
                if job.is_finished:
                    on_success(job)
                    success_count += 1
                    continue
                cause = job.read_status()["error"] or exit_description
                if attempt_counts[job.name] <= retry_count:
                    progress_bar.write(f"Retrying {job.name}: {cause}", file=sys.stderr)
                    pending_jobs.appendleft(job)
                    continue
                failures[job.name] = cause
                if reused_count + success_count == 0 and len(failures) >= min(MAX_INITIAL_FAILURES, len(jobs)):
                    raise InputError(f"no model could be trained. {job.name}: {cause}")
            description = f"{reused_count + success_count}/{reused_count + len(jobs)} models"
            progress_bar.set_description_str(description, refresh=False)
            running_progress = sum(job.read_status()["progress"] for job in running_jobs.values())
            progress_bar.update(success_count + len(failures) + running_progress - progress_bar.n)
    return failures


def raise_job_failures(failures: Mapping[str, str], job_count: int) -> None:
    """Report the failed jobs, if there are any.

    Args:
        failures: the result of `run_jobs`.
        job_count: the number of planned jobs.

    Raises:
        InputError: if `failures` is not empty.
    """
    if failures:
        summary = f"{len(failures)} of {job_count} models failed, and the tables omit them. Rerun to retry them."
        raise_problems([summary, *(f"{name}: {cause}" for name, cause in failures.items())])


def _create_progress_bar(job_count: int) -> tqdm:
    interval = TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else LOG_FILE_REFRESH_SECONDS
    return tqdm(
        total=job_count,
        bar_format=PROGRESS_BAR_FORMAT,
        smoothing=0,
        mininterval=interval,
        maxinterval=interval,
        miniters=0,
    )
