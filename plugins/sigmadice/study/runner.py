"""Running or resuming a study."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sigmadice.data.near_duplicates import NearDuplicateError, write_near_duplicates
from sigmadice.errors import InputError
from sigmadice.io.files import write_atomically
from sigmadice.jobs.compute import create_worker_pool
from sigmadice.jobs.job import Job
from sigmadice.jobs.scheduler import raise_job_failures, run_jobs
from sigmadice.jobs.store import lock_output_directory, remove_directory_atomically
from sigmadice.study.added_seeds import add_seeds
from sigmadice.study.audit import AUDIT_PAGE_FILENAME, audit_study, write_copy_page
from sigmadice.study.collection import collect_study_tables
from sigmadice.study.preparation import PreparedStudy, prepare_study
from sigmadice.study.published_bundles import publish_bundle, synchronize_published_bundles
from sigmadice.study.training import train_and_evaluate


def run_study(study_path: Path, output_directory: Path) -> Path:
    """Train the models that are not finished, and write the tables and the report.

    Args:
        study_path: the study file.
        output_directory: a new directory, or that of an earlier run of the study.

    Returns:
        The path of the report.

    Raises:
        InputError: if the input is invalid, or a model fails. The other models then still get their tables and report.
    """
    from sigmadice.report.study import write_study_report

    output_directory = output_directory.resolve()
    with (
        _record_near_duplicates(output_directory),
        prepare_study(study_path, output_directory) as prepared_study,
        lock_output_directory(output_directory),
    ):
        study = add_seeds(prepared_study)
        _withdraw_earlier_models(study, output_directory)
        audit = audit_study(study, output_directory)
        print(f"Audit of the synthetic data: {output_directory / AUDIT_PAGE_FILENAME}", file=sys.stderr)
        failures = _train_unfinished_models(study, output_directory)
        while not failures and len((extended_study := add_seeds(study)).jobs) > len(study.jobs):
            print("A scenario has no verdict yet, and another seed may bring one.", file=sys.stderr)
            study = extended_study
            _withdraw_earlier_models(study, output_directory)
            failures = _train_unfinished_models(study, output_directory)
        try:
            collect_study_tables(study, audit, output_directory, failures)
            report_path = write_study_report(output_directory)
        finally:
            raise_job_failures(failures, len(study.jobs))
        remove_directory_atomically(study.jobs[0].cache_directory)
    return report_path


@contextmanager
def _record_near_duplicates(output_directory: Path) -> Iterator[None]:
    """Write near_duplicates.csv and audit.html if near duplicates stop the study."""
    try:
        yield
    except NearDuplicateError as error:
        with lock_output_directory(output_directory):
            table_path = write_near_duplicates(output_directory, error.pairs)
            page_path = write_copy_page(output_directory, error)
        raise InputError(f"{error} {table_path} lists them, and {page_path} shows them.") from None


def _withdraw_earlier_models(study: PreparedStudy, output_directory: Path) -> None:
    """Withdraw the models that are not planned, and the tables that include them."""
    runs_directory = output_directory / "runs"
    if withdrawn_count := synchronize_published_bundles(output_directory, study.fingerprint_by_name):
        message = f"{withdrawn_count} earlier models are not part of this study now; they stay in {runs_directory}"
        print(message, file=sys.stderr)


def _train_unfinished_models(study: PreparedStudy, output_directory: Path) -> dict[str, str]:
    """Return the cause of each failure, by job name."""
    pending_jobs = [job for job in study.jobs if not job.is_finished]
    reused_count = len(study.jobs) - len(pending_jobs)
    print(f"{len(study.jobs)} models: {reused_count} finished, {len(pending_jobs)} to train", file=sys.stderr)
    if not pending_jobs:
        return {}
    # Workers read this copy, so editing the bundle during the study cannot change some of its models.
    template_directory = pending_jobs[0].template_directory
    if not template_directory.exists():
        with write_atomically(template_directory) as partial_directory:
            shutil.copytree(study.template_directory, partial_directory)

    def publish_job(job: Job) -> None:
        if job.model_directory.bundle_directory.is_dir():  # Otherwise only a new test set was scored.
            publish_bundle(output_directory, job.name, job.model_directory)

    pool = create_worker_pool(study.settings, output_directory / "runs" / "slurm", train_and_evaluate)
    return run_jobs(pending_jobs, pool, study.settings.retries, publish_job, reused_count)
