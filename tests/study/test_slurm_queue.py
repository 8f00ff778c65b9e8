"""Which Slurm jobs count as ended, against shell scripts that filter as Slurm's clients do."""

import os
import signal

import pytest
import torch

from sigmadice.errors import InputError
from sigmadice.jobs import slurm

# Job 7 runs on the cluster $JOB_CLUSTER. Any default filter, or a query of another cluster, hides it.
JOB_IS_SELECTED = """
cluster=local
for argument; do case $argument in --clusters=*) cluster=${argument#*=};; esac; done
[ "$cluster" = "$JOB_CLUSTER" ] && ! env | grep -q "^$(basename "$0" | tr a-z A-Z)_" || exit 0
"""
CLIENT_SCRIPTS = {
    "sbatch": 'echo "Submitted batch job 7"; echo 7 > "$QUEUE_FILE"',
    "srun": "",
    "squeue": JOB_IS_SELECTED + 'cat "$QUEUE_FILE"',
    "scancel": JOB_IS_SELECTED + ': > "$QUEUE_FILE"',
}


@pytest.fixture(autouse=True)
def mock_clients(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    for name, script in CLIENT_SCRIPTS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("QUEUE_FILE", str(tmp_path / "queue"))
    monkeypatch.setattr(slurm, "POLL_SECONDS", 0)


@pytest.mark.parametrize(
    ("options", "environment"),
    [
        ({}, {"JOB_CLUSTER": "local", "SQUEUE_PARTITION": "other", "SCANCEL_PARTITION": "other"}),
        ({}, {"JOB_CLUSTER": "local", "SQUEUE_STATES": "PENDING", "SQUEUE_NAMES": "other"}),
        ({"clusters": "remote"}, {"JOB_CLUSTER": "remote"}),
        ({}, {"JOB_CLUSTER": "remote", "SBATCH_CLUSTERS": "remote"}),
    ],
)
def test_job_is_live_until_it_is_cancelled(tmp_path, monkeypatch, options, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    pool = slurm.SlurmPool(print, tmp_path / "logs", options, 1, 1)
    pool.submit_job("model")
    assert pool.poll_finished_jobs() == []
    pool.close()
    assert [job for job, _ in pool.poll_finished_jobs()] == ["model"]


@pytest.mark.parametrize("clusters", ["a,b", "all", ["a", "b"]])
def test_several_clusters_are_refused(clusters):
    with pytest.raises(InputError, match="within one cluster"):
        slurm.check_slurm({"clusters": clusters})


def test_job_receives_a_device_that_torch_accepts(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    devices = []
    slurm._run_job_on_node(lambda _, device: devices.append(torch.device(device).type), "model")
    assert devices == ["cuda" if torch.cuda.is_available() else "cpu"]
