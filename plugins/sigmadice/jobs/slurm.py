"""One Slurm job per model, submitted through submitit."""

import logging
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sigmadice.errors import InputError
from sigmadice.jobs.job import JobFunction

DEFAULT_QUEUE_CAPACITY = 100
POLL_SECONDS = 5
# Each model is one task in one job, and the pool decides where its output goes.
RESERVED_SBATCH_OPTIONS = ("array", "nodes", "ntasks", "ntasks_per_node", "output", "error", "wrap", "wait")
CLUSTER_OPTIONS = ("clusters", "cluster")
CLUSTER_VARIABLES = ("SLURM_CLUSTERS", "SBATCH_CLUSTERS")

logger = logging.getLogger(__name__)


def check_slurm(options: Mapping[str, Any]) -> None:
    """Check that jobs can be submitted from this machine.

    Args:
        options: the long options of sbatch.

    Raises:
        InputError: if submitit or a Slurm client is missing, an option is reserved, or several clusters are named.
    """
    if find_spec("submitit") is None:
        raise InputError("compute: slurm needs submitit; install it with: pip install 'sigmadice[slurm]'")
    for program in ("sbatch", "srun", "squeue", "scancel"):
        if not shutil.which(program):
            raise InputError(f"compute: slurm needs the program '{program}'; run the study on the cluster's login node")
    for name in options:
        if name.replace("-", "_") in RESERVED_SBATCH_OPTIONS:
            raise InputError(f"slurm: the study sets '{name}' itself, as each model is one task")
    _get_cluster_name(options)


class SlurmPool:
    """Runs each job as a Slurm job, on a GPU if it is allocated one.

    Args:
        job_function: called on the compute node with a job and a torch device name.
        log_directory: receives Slurm's output and submitit's files.
        options: the long options of sbatch, and `setup`, a list of shell lines that run first.
        thread_count: the number of CPU cores of each job.
        capacity: the number of jobs that may be queued or running.
    """

    def __init__(
        self,
        job_function: JobFunction,
        log_directory: Path,
        options: Mapping[str, Any],
        thread_count: int,
        capacity: int,
    ) -> None:
        import submitit

        sbatch_options = {name.replace("-", "_"): value for name, value in options.items() if value not in (None, "")}
        setup_lines = sbatch_options.pop("setup", [])
        if not isinstance(setup_lines, list):
            setup_lines = [setup_lines]
        self._executor = submitit.SlurmExecutor(log_directory)
        self._executor.update_parameters(
            job_name="sigmadice",
            cpus_per_task=thread_count,
            # submitit's defaults are a five-minute limit, and a wckey that many clusters refuse.
            time=None,
            wckey=None,
            stderr_to_stdout=True,
            use_srun=False,
            # Without the trap, SIGTERM would end the batch script, and Slurm would kill the training as it checkpoints.
            setup=[f"export OMP_NUM_THREADS={thread_count}", "trap : TERM", *map(str, setup_lines)],
            additional_parameters={name: value for name, value in sbatch_options.items() if value is not False},
        )
        self.capacity = capacity
        self._job_function = job_function
        self._log_directory = log_directory
        self._cluster_name = _get_cluster_name(options)
        self._jobs_by_id: dict[str, Any] = {}
        self._last_query_error = ""

    def submit_job(self, job: Any) -> None:
        """Queue a job.

        Args:
            job: a picklable job.

        Raises:
            InputError: if sbatch refuses it.
        """
        from submitit.core.utils import FailedJobError

        try:
            job_id = self._executor.submit(_run_job_on_node, self._job_function, job).job_id
        except FailedJobError as error:
            raise InputError(f"Slurm refused a job: {str(error).strip()}") from None
        self._jobs_by_id[job_id] = job

    def poll_finished_jobs(self) -> list[tuple[Any, str]]:
        """Wait `POLL_SECONDS`, and query squeue. submitit would query sacct, which needs accounting and lags.

        Returns:
            Each job that has left the queue, with the message to show if it has no result.
        """
        time.sleep(POLL_SECONDS)
        query = self._run_client("squeue", "--all", "--noheader", "--format=%A", "--me")
        if query.returncode:  # A busy or restarting controller has not lost the jobs.
            if query.stderr != self._last_query_error:
                logger.warning("squeue failed, and is retried every %s s: %s", POLL_SECONDS, query.stderr.strip())
            self._last_query_error = query.stderr
            return []
        finished_jobs = []
        for job_id in sorted(self._jobs_by_id.keys() - set(query.stdout.split())):
            log_path = self._log_directory / f"{job_id}_0_log.out"
            finished_jobs.append((self._jobs_by_id.pop(job_id), f"Slurm job {job_id} ended early; see {log_path}"))
        return finished_jobs

    def close(self) -> None:
        """Cancel all jobs that are queued or running."""
        if self._jobs_by_id:
            self._run_client("scancel", *self._jobs_by_id)

    def _run_client(self, program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Run squeue or scancel on the jobs' cluster, without default filters that would hide live jobs."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith(f"{program.upper()}_")}
        cluster_arguments = [f"--clusters={self._cluster_name}"] if self._cluster_name else []
        command = [program, *cluster_arguments, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False, env=environment)


def _get_cluster_name(options: Mapping[str, Any]) -> str:
    """Return the cluster that sbatch submits to, or "" for the local one. The environment overrides `options`."""
    candidates = [*map(os.environ.get, CLUSTER_VARIABLES), *map(options.get, CLUSTER_OPTIONS)]
    cluster_name = next(filter(None, candidates), "")
    if isinstance(cluster_name, list) or "," in str(cluster_name) or cluster_name == "all":
        raise InputError(
            f"slurm: clusters is {cluster_name!r}, but job ids are unique only within one cluster; name one"
        )
    return str(cluster_name)


def _run_job_on_node(job_function: JobFunction, job: Any) -> None:
    from sigmadice.bundle.running import choose_device

    # submitit ignores SIGTERM. A training handles it by writing a checkpoint, and any other stage ends at once.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    job_function(job, str(choose_device("auto")))
