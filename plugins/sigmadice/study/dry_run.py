"""The list of a study's models, with its time and disk usage estimated from a short trial of one model."""

import io
import math
import shutil
import statistics
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from tqdm import tqdm

from sigmadice.bundle.sample_cache import MAX_MEMORY_BYTES
from sigmadice.errors import InputError, describe_root_cause
from sigmadice.jobs.compute import list_local_devices
from sigmadice.jobs.job import Job
from sigmadice.jobs.slurm import DEFAULT_QUEUE_CAPACITY
from sigmadice.jobs.stages import register_step_callback
from sigmadice.study.added_seeds import add_seeds
from sigmadice.study.preparation import PreparedStudy, prepare_study
from sigmadice.study.published_bundles import find_reusable_models, list_published_bundles
from sigmadice.study.training import evaluate_model, train_model

# Enough that the median step is not one of the ten that include validation.
TRIAL_STEP_COUNT = 40
# The trial evaluates more cases until they take this long, so that the evaluator's start-up does not dominate.
MIN_TRIAL_SECONDS = 2.0
IMAGE_BYTES_PER_VOXEL = 4
LABEL_BYTES_PER_VOXEL = 1


@dataclass(frozen=True)
class _ModelCost:
    """The time and disk usage of one model: a fixed part, and a part for each held-out case."""

    fixed_seconds: float
    seconds_per_case: float
    fixed_bytes: float
    bytes_per_case: float


@dataclass(frozen=True)
class _EvaluationCost:
    seconds: float
    table_bytes: int
    case_count: int


def print_dry_run(study_path: Path, output_directory: Path) -> None:
    """Check a study, and print its models and estimated costs. Nothing is written to `output_directory`.

    Args:
        study_path: the study file.
        output_directory: the study's directory, whose finished models are not counted.

    Raises:
        InputError: if the study is invalid, or the trial fails.
    """
    output_directory = output_directory.resolve()
    with prepare_study(study_path, output_directory) as prepared_study:
        study = add_seeds(prepared_study)
        published = list_published_bundles(output_directory)
        trained_names = find_reusable_models(output_directory, study.fingerprint_by_name, published)
        finished_names = {job.name for job in study.jobs if job.name in trained_names and job.is_finished}
        states = dict.fromkeys(trained_names, "to test") | dict.fromkeys(finished_names, "finished")
        unit = "windows" if study.settings.crop else "images"
        rows = [
            {
                "model": job.name,
                f"patient {unit}": study.mix_sizes[job.model].patient_sample_count,
                f"synthetic {unit}": study.mix_sizes[job.model].synthetic_sample_count,
                "state": states.get(job.name, "to train"),
            }
            for job in study.jobs
        ]
        print(pd.DataFrame(rows).to_string(index=False))
        pending_jobs = [job for job in study.jobs if job.name not in finished_names]
        print(f"\n{len(study.jobs)} models: {len(finished_names)} finished, {len(pending_jobs)} to train", flush=True)
        if pending_jobs:
            print(_format_estimate(study, pending_jobs, output_directory))
            if reserve_count := len(study.possible_jobs) - len(study.jobs):
                print(f"If scenarios are then inconclusive, max_seeds adds up to {reserve_count} more models.")


def _format_estimate(study: PreparedStudy, pending_jobs: list[Job], output_directory: Path) -> str:
    settings = study.settings
    devices = list_local_devices(settings)
    largest_job = max(pending_jobs, key=lambda job: job.model.p + job.model.q)
    cost = _measure_model_cost(study, largest_job, devices[0])
    case_count = statistics.mean(study.mix_sizes[job.model].held_out_sample_count for job in pending_jobs)
    case_count += sum(len(test_set.index.samples) for test_set in study.test_sets.values())

    uses_slurm = settings.compute == "slurm"
    capacity = (settings.workers or DEFAULT_QUEUE_CAPACITY) if uses_slurm else len(devices)
    concurrency = min(len(pending_jobs), capacity)
    model_seconds = cost.fixed_seconds + case_count * cost.seconds_per_case
    total_seconds = math.ceil(len(pending_jobs) / concurrency) * model_seconds
    queue_note = ", without time in Slurm's queue" if uses_slurm else ""

    model_bytes = cost.fixed_bytes + case_count * cost.bytes_per_case
    total_bytes = len(pending_jobs) * model_bytes + _estimate_cache_bytes(study)
    existing_directory = next(path for path in (output_directory, *output_directory.parents) if path.exists())
    free_bytes = shutil.disk_usage(existing_directory).free
    return (
        f"Time: about {_format_duration(total_seconds)}{queue_note} "
        f"({_format_duration(model_seconds)} a model on this machine's {devices[0]}, {concurrency} at a time)\n"
        f"Disk: about {tqdm.format_sizeof(total_bytes, 'B')}, with {tqdm.format_sizeof(free_bytes, 'B')} free"
    )


def _estimate_cache_bytes(study: PreparedStudy) -> int:
    """Return the size of the preprocessed samples that do not fit in memory, and stay in `runs/` until the end."""
    sample_bytes = sum(
        math.prod(sample.shape) * (IMAGE_BYTES_PER_VOXEL * sample.channel_count + LABEL_BYTES_PER_VOXEL)
        for source in study.sources.values()
        for sample in source.index.samples
    )
    return max(sample_bytes - MAX_MEMORY_BYTES, 0)


def _measure_model_cost(study: PreparedStudy, job: Job, device: str) -> _ModelCost:
    with (
        TemporaryDirectory(prefix="sigmadice-") as temporary_directory,
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        trial_directory = Path(temporary_directory)
        trial_job = replace(job, template_directory=study.template_directory, cache_directory=trial_directory / "cache")
        try:
            return _run_trial(trial_job, study.train_settings["steps"], trial_directory, device)
        except Exception as error:
            raise InputError(f"a trial of {job.name} failed: {describe_root_cause(error, include_type=True)}") from None


def _run_trial(job: Job, step_count: int, trial_directory: Path, device: str) -> _ModelCost:
    # The first training also imports the libraries and preprocesses the images, which a worker does only once.
    _time_training(job, trial_directory / "cold", device)
    training_directory = trial_directory / "warm"
    training_seconds, step_seconds = _time_training(job, training_directory, device)

    def time_evaluation(case_limit: int) -> _EvaluationCost:
        run_directory = trial_directory / f"test{case_limit}"
        start_time = time.perf_counter()
        evaluate_model(job, training_directory / "bundle", run_directory, device, limit=case_limit)
        seconds = time.perf_counter() - start_time
        case_count = pd.read_csv(run_directory / "results.csv", dtype=str, na_filter=False)["case"].nunique()
        return _EvaluationCost(seconds, _sum_file_sizes(run_directory, "*.csv"), case_count)

    single_case = time_evaluation(1)
    case_limit = 3
    several_cases = time_evaluation(case_limit)
    while several_cases.seconds - single_case.seconds < MIN_TRIAL_SECONDS and several_cases.case_count == case_limit:
        case_limit *= 4
        several_cases = time_evaluation(case_limit)
    additional_case_count = max(several_cases.case_count - 1, 1)
    seconds_per_case = max(several_cases.seconds - single_case.seconds, 0) / additional_case_count
    full_training_seconds = training_seconds + (step_count - TRIAL_STEP_COUNT) * step_seconds
    return _ModelCost(
        # The training and the evaluation each included one held-out case.
        fixed_seconds=max(full_training_seconds + single_case.seconds - 2 * seconds_per_case, 0),
        seconds_per_case=seconds_per_case,
        fixed_bytes=_sum_file_sizes(training_directory, "*"),
        # Each row is stored twice: in its model's table and in the study's.
        bytes_per_case=2 * (several_cases.table_bytes - single_case.table_bytes) / additional_case_count,
    )


def _time_training(job: Job, output_directory: Path, device: str) -> tuple[float, float]:
    """Return the total seconds of a short training, and the median seconds of one step."""
    step_times = []
    start_time = time.perf_counter()
    with register_step_callback(lambda: step_times.append(time.perf_counter())):
        train_model(job, output_directory, device, steps=TRIAL_STEP_COUNT, limit=1)
    total_seconds = time.perf_counter() - start_time
    return total_seconds, statistics.median(later - earlier for earlier, later in pairwise(step_times))


def _sum_file_sizes(directory: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in directory.rglob(pattern) if path.is_file())


def _format_duration(seconds: float) -> str:
    if seconds < 2 * 60:
        return f"{seconds:.0f} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
