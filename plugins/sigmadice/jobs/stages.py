"""The context in which a worker runs a job: its lock and log, its atomic stages, and its progress reports."""

import gc
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from filelock import FileLock

from sigmadice.bundle.checkpoint_files import JOB_CHECKPOINTS, redirect_checkpoints
from sigmadice.bundle.template import read_train_settings
from sigmadice.data.samples import DataSetIndex, index_dataset
from sigmadice.errors import InputError, describe_root_cause
from sigmadice.io.files import write_atomically, write_json
from sigmadice.jobs.fingerprints import compute_training_digest
from sigmadice.jobs.job import Job
from sigmadice.jobs.settings import JobSettings
from sigmadice.jobs.store import STAGE_RECORD_FILENAME, remove_partial_files

CHECKPOINT_DIRECTORY_NAME = "checkpoints"
STATUS_INTERVAL_SECONDS = 2
# The fraction of a job's progress that the optimiser steps represent. Evaluation is the remainder.
TRAINING_PROGRESS_FRACTION = 0.7


def index_job_dataset(settings: JobSettings, dataset_path: Path) -> DataSetIndex:
    """Read a data set as the jobs will.

    Args:
        settings: gives `crop`, `negatives` and `structures`.
        dataset_path: a labelled data set.

    Returns:
        The index of its samples.

    Raises:
        InputError: if a case is unreadable or unlabelled.
    """
    return index_dataset(dataset_path, settings.crop, settings.negatives, tuple(settings.structures))


@contextmanager
def supervise_job(job: Job) -> Iterator[None]:
    """Lock a job's directory, and redirect stdout and stderr to its log.

    Args:
        job: the job that the block runs.

    Raises:
        SystemExit: if the block fails. The cause is then in the job's status file.
    """
    # A Slurm job outlives a study that was killed, and may still be working on this model.
    with (
        FileLock(job.model_directory.path / "model.lock"),
        job.log_path.open("a", buffering=1, encoding="utf-8") as log_file,
    ):
        remove_partial_files(job.model_directory.path)
        try:
            with redirect_stdout(log_file), redirect_stderr(log_file):
                _check_dataset_digests(job)
                yield
        except (Exception, SystemExit) as error:
            traceback.print_exc(file=log_file)
            job.write_status(error=f"{describe_root_cause(error, include_type=True)} (see {job.log_path})")
            raise SystemExit(1) from None
    gc.collect()


@contextmanager
def run_stage(job: Job, stage_directory: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Time one stage of a job, and create its directory atomically.

    Its trainings keep their checkpoints beside that directory until it exists, so that a retry resumes them.

    Args:
        job: the running job.
        stage_directory: the directory that appears when the block succeeds.

    Yields:
        The temporary directory to write into, and a record that is saved there with the elapsed seconds, which
        include those of the steps that were restored from checkpoints.

    Raises:
        InputError: if a data set changed during the stage.
    """
    record: dict[str, Any] = {"name": job.name}
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    with (
        redirect_checkpoints(stage_directory.with_name(CHECKPOINT_DIRECTORY_NAME)) as checkpoints,
        write_atomically(stage_directory) as partial_directory,
    ):
        partial_directory.mkdir()
        yield partial_directory, record
        _check_dataset_digests(job)
        record["seconds"] = round(time.perf_counter() - wall_start + checkpoints.restored_total.seconds, 2)
        record["cpu_seconds"] = round(time.process_time() - cpu_start + checkpoints.restored_total.cpu_seconds, 2)
        write_json(partial_directory / STAGE_RECORD_FILENAME, record)


@contextmanager
def register_step_callback(callback: Callable[[], None]) -> Iterator[None]:
    """Observe any bundle's training through torch's global optimiser hook.

    Args:
        callback: called after each optimiser step in the block.
    """
    from torch.optim.optimizer import register_optimizer_step_post_hook

    with register_optimizer_step_post_hook(lambda *_: callback()):
        yield


def create_progress_callback(job: Job) -> Callable[[], None]:
    """Create a step callback that writes the training's progress to the job's status file.

    Args:
        job: the running job, inside `run_stage`.

    Returns:
        A callback for `register_step_callback`.
    """
    step_count = read_train_settings(job.template_directory)["steps"]
    checkpoints = JOB_CHECKPOINTS.get()
    new_step_count = 0
    last_report_time = time.monotonic()

    def count_step() -> None:
        nonlocal new_step_count, last_report_time
        new_step_count += 1
        completed_step_count = checkpoints.restored_total.step_count + new_step_count
        if completed_step_count == step_count or time.monotonic() - last_report_time > STATUS_INTERVAL_SECONDS:
            job.write_status(progress=TRAINING_PROGRESS_FRACTION * min(1, completed_step_count / step_count))
            last_report_time = time.monotonic()

    return count_step


def _check_dataset_digests(job: Job) -> None:
    for dataset_path, expected_digest in job.dataset_digests.items():
        if compute_training_digest(index_job_dataset(job.settings, dataset_path)) != expected_digest:
            raise InputError(f"{dataset_path}: the data changed while the study was running; run the study again")
