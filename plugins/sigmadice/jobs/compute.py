"""The choice of a worker pool: local CPU cores, local GPUs or a Slurm cluster."""

import os
from pathlib import Path

from sigmadice.errors import InputError
from sigmadice.jobs.job import JobFunction
from sigmadice.jobs.local_workers import LocalPool
from sigmadice.jobs.settings import JobSettings
from sigmadice.jobs.slurm import DEFAULT_QUEUE_CAPACITY, SlurmPool, check_slurm

WorkerPool = LocalPool | SlurmPool


def assign_devices(settings: JobSettings, core_count: int, gpu_count: int) -> list[str]:
    """Assign a device to each concurrent worker. More workers than GPUs share them evenly.

    Args:
        settings: gives `compute`, `workers` and `threads_per_model`.
        core_count: the number of usable CPU cores.
        gpu_count: the number of visible GPUs.

    Returns:
        One torch device name per worker.

    Raises:
        InputError: if `compute` is "gpu" and `gpu_count` is 0.
    """
    if settings.compute == "gpu" and not gpu_count:
        raise InputError("compute is gpu, but torch finds no GPU on this machine")
    if settings.compute != "cpu" and gpu_count:
        return [f"cuda:{index % gpu_count}" for index in range(settings.workers or gpu_count)]
    return ["cpu"] * (settings.workers or max(1, core_count // settings.threads_per_model))


def list_local_devices(settings: JobSettings) -> list[str]:
    """Apply `assign_devices` to this machine.

    Args:
        settings: gives `compute`, `workers` and `threads_per_model`.

    Returns:
        One torch device name per worker.

    Raises:
        InputError: if `compute` is "gpu" and there is none.
    """
    # A container or a batch allocation may allow fewer cores than the machine has. Only Linux reports that.
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if settings.compute == "cpu":
        return assign_devices(settings, core_count, gpu_count=0)
    import torch

    return assign_devices(settings, core_count, torch.cuda.device_count())


def check_compute(settings: JobSettings) -> None:
    """Check that the requested hardware or scheduler is available.

    Args:
        settings: gives `compute` and `slurm`.

    Raises:
        InputError: if it is not.
    """
    if settings.compute == "slurm":
        check_slurm(settings.slurm)
    elif settings.compute == "gpu":
        list_local_devices(settings)


def create_worker_pool(settings: JobSettings, log_directory: Path, job_function: JobFunction) -> WorkerPool:
    """Create the pool that `settings.compute` names.

    Args:
        settings: the content of the study or comparison file.
        log_directory: receives Slurm's own output.
        job_function: what a worker calls for each job.

    Returns:
        A pool with no running job.
    """
    if settings.compute == "slurm":
        capacity = settings.workers or DEFAULT_QUEUE_CAPACITY
        return SlurmPool(job_function, log_directory, settings.slurm, settings.threads_per_model, capacity)
    return LocalPool(job_function, list_local_devices(settings), settings.threads_per_model)
