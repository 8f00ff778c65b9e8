"""The job function of a comparison."""

from itertools import pairwise
from pathlib import Path
from statistics import quantiles
from typing import Any

from sigmadice.bundle.checkpoint_files import JOB_CHECKPOINTS
from sigmadice.bundle.template import read_train_settings, write_bundle
from sigmadice.compare.jobs import MethodJob, StepTimingJob
from sigmadice.compare.timing import measure_inference_cost, read_clock
from sigmadice.jobs.job import Job
from sigmadice.jobs.stages import (
    TRAINING_PROGRESS_FRACTION,
    create_progress_callback,
    register_step_callback,
    run_stage,
    supervise_job,
)
from sigmadice.jobs.store import WEIGHTS_PATH
from sigmadice.stats.methods import METHODS

TIMING_ROUND_COUNT = 4
TIMED_STEP_COUNT = 10
WARM_UP_STEP_COUNT = 2
# Long enough that no timed step includes a validation or the weight average.
TIMING_SCHEDULE_STEP_COUNT = 1000


class _StopTraining(Exception):
    """Ends a training that is only timed."""


def run_comparison_job(job: MethodJob | StepTimingJob, device: str) -> None:
    """Run the stages of a job that are not complete.

    Args:
        job: the job.
        device: a torch device name.

    Raises:
        SystemExit: if a stage fails. The cause is then in the job's status file.
    """
    with supervise_job(job):
        if isinstance(job, StepTimingJob):
            _time_networks(job, device)
            return
        if not job.model_directory.training_directory.is_dir():
            _train_members(job, device)
        if not job.model_directory.is_finished:
            _evaluate_methods(job, device)


def _time_networks(job: StepTimingJob, device: str) -> None:
    """Alternate between the networks, and record each one's first quintile: other programs only slow a step down."""
    durations: dict[str, list[float]] = {network: [] for network in job.template_directories}
    with run_stage(job, job.model_directory.evaluation_directory) as (_, record):
        for _ in range(TIMING_ROUND_COUNT):
            for network, template_directory in job.template_directories.items():
                durations[network] += _time_steps(job, template_directory, device)
        record["step_seconds"] = {network: quantiles(seconds, n=5)[0] for network, seconds in durations.items()}


def _time_steps(job: Job, bundle_root: Path, device: str) -> list[float]:
    """Return the seconds of `TIMED_STEP_COUNT` training steps after the warm-up."""
    step_times: list[float] = []
    last_step = WARM_UP_STEP_COUNT + TIMED_STEP_COUNT

    def record_step() -> None:
        step_times.append(read_clock(device))
        if len(step_times) > last_step:
            raise _StopTraining

    try:
        with register_step_callback(record_step):
            _run_train_config(job, bundle_root, device, steps=TIMING_SCHEDULE_STEP_COUNT)
    except RuntimeError:  # MONAI wraps every exception in one.
        if len(step_times) <= last_step:
            raise
    return [later - earlier for earlier, later in pairwise(step_times[WARM_UP_STEP_COUNT:])]


def _train_members(job: MethodJob, device: str) -> None:
    step_times: list[float] = []
    with (
        run_stage(job, job.model_directory.training_directory) as (stage_directory, record),
        register_step_callback(create_progress_callback(job)),
        register_step_callback(lambda: step_times.append(read_clock(device))),
    ):
        record["steps"] = read_train_settings(job.template_directory)["steps"]
        record["training_seconds"] = 0.0
        for member_index, seed in enumerate(job.member_seeds):
            bundle_root = stage_directory / job.get_bundle_directory(member_index).name
            write_bundle(job.template_directory, bundle_root, {"seed": seed})
            step_times.clear()
            _run_train_config(job, bundle_root, device)
            if step_times:  # A member that an earlier attempt finished takes no step.
                record["training_seconds"] += step_times[-1] - step_times[0]
        restored = JOB_CHECKPOINTS.get().restored_total
        record["training_seconds"] += restored.cpu_seconds if device == "cpu" else restored.seconds


def _run_train_config(job: Job, bundle_root: Path, device: str, **overrides: Any) -> None:
    from sigmadice.bundle.running import run_config

    run_config(
        bundle_root,
        "train",
        dataset_dir=job.patient_path,
        cache_dir=job.cache_directory,
        device=device,
        calibrate=False,
        progress=False,
        **overrides,
    )


def _evaluate_methods(job: MethodJob, device: str) -> None:
    from sigmadice.bundle.running import run_config

    checkpoints = [str(job.get_bundle_directory(index) / WEIGHTS_PATH) for index in range(len(job.member_seeds))]
    with run_stage(job, job.model_directory.evaluation_directory) as (stage_directory, record):
        for index, (method, pass_count) in enumerate(job.evaluations):
            evaluation_progress = (1 - TRAINING_PROGRESS_FRACTION) * index / len(job.evaluations)
            job.write_status(progress=TRAINING_PROGRESS_FRACTION + evaluation_progress)
            run_config(
                job.get_bundle_directory(),
                "evaluate",
                dataset_dir=job.patient_path,
                output_dir=stage_directory / job.get_run_directory(method, pass_count).name,
                part=job.part,
                sampler=METHODS[method].sampler,
                passes=pass_count,
                seed=job.model.seed,
                checkpoints=checkpoints if len(checkpoints) > 1 else [],
                device=device,
                threads=job.settings.threads_per_model,
                progress=False,
                previews=False,
                report=False,
            )
        record["costs"] = {method: measure_inference_cost(job, method, device) for method in dict(job.evaluations)}
