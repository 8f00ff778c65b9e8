"""Running or resuming a comparison."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from sigmadice.bundle.template import write_bundle
from sigmadice.compare.collection import collect_comparison_tables
from sigmadice.compare.networks import NETWORK_TEMPLATES
from sigmadice.compare.planning import ComparisonPlanner
from sigmadice.compare.settings import ComparisonSettings, read_comparison_settings
from sigmadice.data.splits import split_patients
from sigmadice.errors import InputError
from sigmadice.io.yaml_files import resolve_path
from sigmadice.jobs.compute import check_compute
from sigmadice.jobs.scheduler import raise_job_failures
from sigmadice.jobs.stages import index_job_dataset
from sigmadice.jobs.store import check_output_directory, lock_output_directory, remove_directory_atomically

DIRECTORY_KIND = "comparison"


def run_comparison(comparison_path: Path, output_directory: Path) -> Path:
    """Train and evaluate the networks that are not finished, and write the tables and the report.

    Args:
        comparison_path: the comparison file.
        output_directory: a new directory, or that of an earlier run of the comparison.

    Returns:
        The path of the report.

    Raises:
        InputError: if the input is invalid, or a network fails. The others then still get their tables and report.
    """
    from sigmadice.report.comparison import write_comparison_report

    settings = read_comparison_settings(comparison_path)
    output_directory = output_directory.resolve()
    check_output_directory(output_directory, DIRECTORY_KIND)
    check_compute(settings)
    _check_train_settings(settings, comparison_path)
    dataset_path = resolve_path(comparison_path.parent, settings.data).resolve()
    if not dataset_path.exists():
        raise InputError(f"{comparison_path}: data: {dataset_path} does not exist")
    dataset_index = index_job_dataset(settings, dataset_path)
    if not dataset_index.classes:
        raise InputError(f"{dataset_path}: every label is empty")
    split_patients(dataset_index.samples, settings.split)  # Raises now if there are too few patients.

    with lock_output_directory(output_directory, DIRECTORY_KIND):
        planner = ComparisonPlanner(settings, dataset_path, dataset_index, output_directory)
        jobs = planner.create_method_jobs()
        pending_jobs = [job for job in jobs if not job.model_directory.is_finished]
        reused_count = len(jobs) - len(pending_jobs)
        print(f"{len(jobs)} trainings: {reused_count} finished, {len(pending_jobs)} to do", file=sys.stderr)
        failures = planner.run_jobs(pending_jobs, reused_count)
        finished_jobs = [job for job in jobs if job.name not in failures]
        try:
            collect_comparison_tables(settings, dataset_index.notes, finished_jobs, sorted(failures), output_directory)
            report_path = write_comparison_report(output_directory)
        finally:
            raise_job_failures(failures, len(jobs))
        remove_directory_atomically(output_directory / "runs" / "cache")
    return report_path


def _check_train_settings(settings: ComparisonSettings, comparison_path: Path) -> None:
    """Validate each network's settings by writing its bundle to a temporary directory."""
    with TemporaryDirectory(prefix="sigmadice-") as temporary_directory:
        for network in settings.networks:
            bundle_name = NETWORK_TEMPLATES[network].bundle_name
            try:
                write_bundle(bundle_name, Path(temporary_directory, network), settings.get_train_settings(network))
            except InputError as error:
                raise InputError(f"{comparison_path}: {error}") from None
