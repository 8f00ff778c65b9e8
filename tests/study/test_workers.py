import importlib
import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from sigmadice.jobs.local_workers import LocalPool

JOB_MODULE_SOURCE = """
import os, pathlib, signal, time

def run_job(job, device):
    if job == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    elif job == "hang":
        print("working", flush=True)
        time.sleep(60)
        print("outlived its parent", flush=True)
    else:
        pathlib.Path(job).write_text(f"{device} {os.getpid()} {os.environ['OMP_NUM_THREADS']}")
"""


@pytest.fixture
def job_function(tmp_path, monkeypatch):
    (tmp_path / "trivial_work.py").write_text(JOB_MODULE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("trivial_work").run_job


def run_until_finished(pool, *jobs):
    for job in jobs:
        pool.submit_job(job)
    exit_descriptions = {}
    while len(exit_descriptions) < len(jobs):
        exit_descriptions.update(pool.poll_finished_jobs())
    return exit_descriptions


def test_each_worker_keeps_its_device_and_its_process(job_function, tmp_path):
    with closing(LocalPool(job_function, ["cuda:0", "cuda:1"], thread_count=3)) as pool:
        assert run_until_finished(pool, "a", "b") | run_until_finished(pool, "c", "d") == dict.fromkeys("abcd", "")
    # Each job recorded its device, process id and thread count.
    first, second, third, fourth = ((tmp_path / name).read_text().split() for name in "abcd")
    assert (first[0], second[0], first[2]) == ("cuda:0", "cuda:1", "3")
    assert (first, second) == (third, fourth) and first[1] != second[1]


def test_a_killed_worker_is_replaced_on_its_device_and_the_other_continues(job_function, tmp_path):
    with closing(LocalPool(job_function, ["cuda:0", "cuda:1"], thread_count=1)) as pool:
        exit_descriptions = run_until_finished(pool, "die", "a")
        assert "killed" in exit_descriptions["die"] and exit_descriptions["a"] == ""
        run_until_finished(pool, "b", "c")
    assert {(tmp_path / name).read_text().split()[0] for name in "bc"} == {"cuda:0", "cuda:1"}


def test_workers_die_with_their_parent(job_function):
    script = (
        "import time, trivial_work; from sigmadice.jobs.local_workers import LocalPool; "
        "pool = LocalPool(trivial_work.run_job, ['cpu'], 1); pool.submit_job('hang'); time.sleep(60)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "working\n"
        os.kill(parent.pid, signal.SIGKILL)
        # The pipe ends when the last process that holds it does.
        assert parent.stdout.read() == ""
