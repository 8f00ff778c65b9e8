"""Thread pools that run passes in parallel. That uses a CPU's cores better than parallelism within each layer."""

import functools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import torch


def create_thread_pool(worker_count: int) -> ThreadPoolExecutor:
    """Create or reuse a pool whose threads divide the caller's torch threads among them.

    Args:
        worker_count: The number of threads.

    Returns:
        The pool. It is cached, so the caller must not shut it down.
    """
    return _create_cached_pool(worker_count, torch.get_num_threads(), os.getpid())


@functools.cache
def _create_cached_pool(worker_count: int, torch_thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """`process_id` is in the cache key because a forked child inherits the pool without its threads."""
    executor = ThreadPoolExecutor(worker_count, thread_name_prefix="sigmadice-pass")
    barrier = threading.Barrier(worker_count)

    def initialize_worker(_: int) -> None:
        torch.get_num_threads()  # Torch initializes a thread at its first use, which would undo the next line.
        torch.set_num_threads(torch_thread_count // worker_count)
        torch.set_grad_enabled(False)
        barrier.wait()  # Makes each call run in a different thread.

    list(executor.map(initialize_worker, range(worker_count)))
    torch.set_num_threads(torch_thread_count)  # New threads start with the last value that any thread has set.
    return executor
