"""Running a bundle's config in this process, and setting up the process: device, threads, seed and process group."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigWorkflow
from torch import distributed, nn

from sigmadice.bundle.error_reporting import suppress_log_records
from sigmadice.bundle.template import find_config_file
from sigmadice.data.capacity import find_largest_capacity
from sigmadice.errors import InputError, exit_on_input_error
from sigmadice.sampling.optimization.fused_layers import CHANNELS_LAST

__all__ = ["choose_device", "for_training", "resolve_capacity", "start"]

RANK_SEED_STRIDE = 2**16


def run_config(bundle: Path, config_name: str, **overrides: Any) -> None:
    """Do what `python -m monai.bundle run` does, without a new interpreter.

    Args:
        bundle: the bundle's directory.
        config_name: the config's filename without its suffix, such as "train".
        overrides: settings that replace the config's.

    Raises:
        InputError: if the bundle has no such config.
        SystemExit: if the config rejects a setting or its data.
    """
    # A relative path that starts with $, @ or % would be read as an expression.
    overrides = {"bundle_root": bundle} | overrides
    overrides = {key: str(value.resolve()) if isinstance(value, Path) else value for key, value in overrides.items()}
    original_search_path = list(sys.path)
    try:
        config_file = str(find_config_file(bundle, config_name))
        with suppress_log_records(logging.getLogger("monai.bundle.workflows"), range(logging.ERROR)):
            workflow = ConfigWorkflow(config_file, logging_file=False, workflow_type=None, **overrides)
        workflow.initialize()
        workflow.run()
        workflow.finalize()
    finally:
        sys.path[:] = original_search_path


@exit_on_input_error()
def choose_device(name: object) -> torch.device:
    """Resolve the `device` setting.

    Args:
        name: a torch device, or "auto" for this process's GPU if there is one, else the CPU.

    Returns:
        The device.

    Raises:
        SystemExit: if no tensor can be created on it.
    """
    if name == "auto":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=str(name)).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"the device '{name}' cannot be used: {str(error).splitlines()[0]}") from None


def resolve_capacity(capacity: str, device: torch.device) -> str:
    """Resolve the `capacity` setting.

    Args:
        capacity: "auto", or a capacity, which is returned unchanged.
        device: the training device.

    Returns:
        For "auto", "small" unless `device` is a CUDA GPU. That one's total memory decides, not its free memory, so
        that a rerun has the same plan. In a distributed run, the smallest GPU decides.
    """
    if capacity != "auto":
        return capacity
    memory_bytes = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    return find_largest_capacity(-reduce_maximum([-memory_bytes], device)[0])


def start(device: object, threads: int | None, seed: int) -> None:
    """Set up this process, and join the process group under torchrun.

    Args:
        device: the argument of `choose_device`.
        threads: torch's thread count, or None for its default.
        seed: torch's seed in rank 0. Each rank has a different one.
    """
    torch_device = choose_device(device)
    if threads:
        torch.set_num_threads(threads)
    if torch_device.type == "cuda":
        torch.cuda.set_device(torch_device)
    if "TORCHELASTIC_RUN_ID" in os.environ and not distributed.is_initialized():
        distributed.init_process_group("nccl" if torch_device.type == "cuda" else "gloo")
    rank, _ = get_rank_and_world_size()
    torch.manual_seed(seed + RANK_SEED_STRIDE * rank)


def get_rank_and_world_size() -> tuple[int, int]:
    """Get this process's rank in a distributed run.

    Returns:
        (rank, process count), or (0, 1) without a process group.
    """
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


def reduce_maximum(values: Sequence[float], device: torch.device) -> list[float]:
    """Agree on values between the processes of a distributed run. Every process must call this.

    Args:
        values: this process's values.
        device: its training device.

    Returns:
        The maximum of each value over the processes.
    """
    if not distributed.is_initialized():
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64, device=device)
    distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
    return tensor.tolist()


def for_training(network: nn.Module, device: torch.device, spatial_dims: int) -> nn.Module:
    """Prepare a network for training.

    Args:
        network: the network, which is moved to `device` in channels-last memory format.
        device: the training device.
        spatial_dims: 2 or 3.

    Returns:
        `network`, wrapped in `DistributedDataParallel` under torchrun.
    """
    network = network.to(device, memory_format=CHANNELS_LAST[spatial_dims + 2])  # type: ignore[call-overload]
    return nn.parallel.DistributedDataParallel(network) if distributed.is_initialized() else network
