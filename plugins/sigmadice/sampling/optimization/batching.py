"""How many windows and passes share one call of a network, and how many calls run in parallel."""

import math

import torch

# Voxels in one call of the network, by device type. Larger batches are no faster.
MAX_BATCH_VOXEL_COUNTS = {"cpu": 2**17, "cuda": 2**23}
# Voxels in all concurrent calls. It bounds the memory that worker threads add.
MAX_PARALLEL_VOXEL_COUNT = 2**22


def get_max_batch_size(device: torch.device, voxel_count: int) -> int:
    """Limit a batch to `MAX_BATCH_VOXEL_COUNTS`.

    Args:
        device: The device of the inputs.
        voxel_count: The number of voxels of one input.

    Returns:
        The number of inputs per call of the network: at least 1.
    """
    return max(MAX_BATCH_VOXEL_COUNTS.get(device.type, 0) // voxel_count, 1)


def get_worker_count(pass_count: int, voxel_count: int) -> int:
    """Limit the worker threads to torch's thread count, the passes and `MAX_PARALLEL_VOXEL_COUNT`.

    Args:
        pass_count: The number of passes.
        voxel_count: The number of voxels of one input.

    Returns:
        The number of threads: at least 1.
    """
    return max(min(torch.get_num_threads(), pass_count, MAX_PARALLEL_VOXEL_COUNT // voxel_count), 1)


def balance_batch_size(pass_count: int, max_batch_size: int, worker_count: int) -> int:
    """Divide passes evenly among worker threads.

    Args:
        pass_count: The number of passes.
        max_batch_size: The largest number of passes in one call.
        worker_count: The number of threads.

    Returns:
        The number of passes in one call.
    """
    round_count = math.ceil(pass_count / (max_batch_size * worker_count))
    return math.ceil(pass_count / (round_count * worker_count))
