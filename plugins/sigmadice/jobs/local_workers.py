"""Worker processes on this machine. Each keeps its imports and its data set index from one job to the next.

A worker imports this module before it limits its thread count, so the module must not import NumPy or torch.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, cast

from tqdm import tqdm

THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
KILLED_EXIT_CODE = -9  # After SIGKILL, a name that the signal module lacks on Windows.
POLL_TIMEOUT_SECONDS = 1


@dataclass
class _Worker:
    device: str
    process: BaseProcess
    connection: Connection
    job: Any = None


class LocalPool:
    """Runs jobs in one process per device, and replaces a process that dies.

    Args:
        job_function: called in a worker with a job and the worker's device.
        devices: one torch device name per worker.
        thread_count: the number of CPU threads of each worker.

    Attributes:
        capacity: the number of jobs that can run concurrently.
    """

    def __init__(self, job_function: Callable[[Any, str], None], devices: Sequence[str], thread_count: int) -> None:
        self.capacity = len(devices)
        self._job_function = job_function
        self._thread_count = thread_count
        self._free_devices = list(devices)
        self._workers: list[_Worker] = []

    def submit_job(self, job: Any) -> None:
        """Send a job to an idle worker, or to a new one.

        Args:
            job: a picklable job. Fewer than `capacity` jobs must be running.
        """
        idle_workers = [worker for worker in self._workers if worker.job is None]
        worker = idle_workers[0] if idle_workers else self._spawn_worker()
        worker.job = job
        # If the worker died while idle, `poll_finished_jobs` finds its closed connection.
        with suppress(ConnectionError):
            worker.connection.send((self._job_function, job, worker.device))

    def poll_finished_jobs(self) -> list[tuple[Any, str]]:
        """Wait up to `POLL_TIMEOUT_SECONDS` for jobs to end.

        Returns:
            Each job that ended, with a description of its process's exit, or "" if the process is alive.
        """
        busy_workers = [worker for worker in self._workers if worker.job is not None]
        ready_connections = wait([worker.connection for worker in busy_workers], timeout=POLL_TIMEOUT_SECONDS)
        return [self._release_worker(worker) for worker in busy_workers if worker.connection in ready_connections]

    def close(self) -> None:
        """Kill all workers."""
        for worker in self._workers:
            worker.process.kill()
            worker.process.join()

    def _spawn_worker(self) -> _Worker:
        context = multiprocessing.get_context("spawn")
        parent_connection, child_connection = context.Pipe()
        process = context.Process(target=_serve_jobs, args=(child_connection, self._thread_count))
        process.start()
        child_connection.close()
        self._workers.append(_Worker(self._free_devices.pop(0), process, parent_connection))
        return self._workers[-1]

    def _release_worker(self, worker: _Worker) -> tuple[Any, str]:
        job = worker.job
        worker.job = None
        try:
            worker.connection.recv()
        except (EOFError, ConnectionError):
            worker.process.join()
            self._workers.remove(worker)
            self._free_devices.append(worker.device)
            if worker.process.exitcode == KILLED_EXIT_CODE:
                return job, "its process was killed; if memory ran out, lower 'workers'"
            return job, f"its process ended with exit code {worker.process.exitcode}"
        return job, ""


def _serve_jobs(connection: Connection, thread_count: int) -> None:
    """Run jobs until an exception ends the process, so that no retry inherits a state such as a failed CUDA context."""
    os.environ.update(dict.fromkeys(THREAD_COUNT_VARIABLES, str(thread_count)))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # tqdm's default lock is a system semaphore, which a killed worker would leak with a warning.
    tqdm.set_lock(threading.RLock())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError):
        while True:
            job_function, job, device = connection.recv()
            job_function(job, device)
            connection.send(None)


def _exit_with_parent() -> None:
    cast(BaseProcess, multiprocessing.parent_process()).join()
    os._exit(1)
