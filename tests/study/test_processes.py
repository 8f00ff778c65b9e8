"""Studies and bundles in real processes: killed, on Slurm, and under torchrun."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest

from sigmadice.bundle.running import run_config
from sigmadice.bundle.template import write_bundle

pytestmark = pytest.mark.slow

SLURM_SCRIPT = Path(__file__).parents[2] / ".ci" / "slurm"
LONGER_STUDY_SETTINGS = {"levels": [50, 100], "train": {"steps": 60}}


@contextmanager
def start_study(project, output_name, **settings):
    command = [
        sys.executable,
        "-m",
        "sigmadice",
        "study",
        project.write_study_file(**settings),
        "--out",
        project.directory / output_name,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_until(predicate, process):
    while not predicate():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)


def wait_for_success(process):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    return output


def test_killed_and_rerun_with_two_workers_equals_one_uninterrupted_process(project, pool):
    project.run_study(**LONGER_STUDY_SETTINGS)
    with start_study(project, "killed", workers=1, **LONGER_STUDY_SETTINGS) as process:
        output_directory = project.directory / "killed"
        wait_until(
            lambda: any(output_directory.glob("bundles/*")) and any(output_directory.glob("runs/*/.partial-*-trained")),
            process,
        )
        process.kill()
    with start_study(project, "killed", workers=2, **LONGER_STUDY_SETTINGS) as process:
        output = wait_for_success(process)
    assert re.search("[12] finished", output) and "Warning" not in output
    assert (project.read_tables("killed"), project.read_weights("killed")) == (
        project.read_tables(),
        project.read_weights(),
    )


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    pytest.importorskip("submitit")
    if not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip("needs the packages slurmctld, slurmd, slurm-client and munge")
    cluster_directory = tmp_path_factory.mktemp("slurm")
    subprocess.run([SLURM_SCRIPT, "start", cluster_directory], check=True)
    monkeypatch.setenv("SLURM_CONF", str(cluster_directory / "slurm.conf"))
    yield
    subprocess.run([SLURM_SCRIPT, "stop", cluster_directory], check=True)


def list_queued_job_ids():
    return subprocess.check_output(["squeue", "--noheader", "--format=%A"], text=True).split()


def test_slurm_gives_the_local_tables_though_a_job_is_cancelled(project, pool, cluster):
    settings = {"train": {"steps": 150, "checkpoint_minutes": 0}}
    project.run_study(**settings)
    with start_study(project, "cluster", compute="slurm", workers=1, slurm={"time": "10:00"}, **settings) as process:
        wait_until(lambda: any((project.directory / "cluster").glob("runs/*/checkpoints/[0-9a-f]*.pt")), process)
        subprocess.run(["scancel", *list_queued_job_ids()], check=True)
        output = wait_for_success(process)
    assert output.count("Retrying") == 1
    logs = "".join(path.read_text() for path in project.directory.glob("cluster/runs/*/log.txt"))
    assert re.search(r"stopped by SIGTERM after step (\d+);.*Resuming after step \1 ", logs, re.DOTALL)
    assert (project.read_tables("cluster"), project.read_weights("cluster")) == (
        project.read_tables(),
        project.read_weights(),
    )


def test_sbatch_error_is_reported_and_stopping_a_study_cancels_its_jobs(project, cluster):
    with start_study(project, "out", compute="slurm", slurm={"partition": "absent"}) as process:
        output = process.communicate()[0]
    assert process.returncode == 1 and "invalid partition" in output.lower() and "Traceback" not in output
    with start_study(project, "out", compute="slurm", slurm={"hold": True}) as process:
        wait_until(lambda: len(list_queued_job_ids()) == 2, process)
        time.sleep(1)
    assert list_queued_job_ids() == []


def test_two_processes_under_torchrun_count_each_case_once(project):
    bundle = project.directory / "bundle"
    patient_directory = project.directory / "patient"
    write_bundle("unet", bundle, {"steps": 20, "crop": 16, "passes": 3, "threads": 1})
    project.simulate_dataset("unseen", seed=3, cases=7)

    def run_distributed(config_name, dataset_directory, output_name):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
        command += [f"--master_port={port}", "-m", "monai.bundle", "run", "--bundle_root", bundle, "--device", "cpu"]
        command += ["--config_file", bundle / "configs" / f"{config_name}.json", "--report", "False", "--threads", "1"]
        command += ["--dataset_dir", dataset_directory, "--output_dir", project.directory / output_name]
        completed = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        )
        assert completed.returncode == 0, completed.stderr
        return pd.read_csv(project.directory / output_name / "results.csv")

    validation = run_distributed("train", patient_directory, "validation")
    assert len(validation) == validation.case.nunique() == 2
    assert pd.read_csv(bundle / "docs" / "curves.csv").step.is_unique

    # Seven cases do not divide between two processes, which is when a distributed sampler repeats one.
    results = run_distributed("evaluate", project.directory / "unseen", "shared")
    assert len(results) == results.case.nunique() == 7
    single_process_directory = project.directory / "alone"
    run_config(
        bundle,
        "evaluate",
        dataset_dir=project.directory / "unseen",
        output_dir=single_process_directory,
        threads=1,
        device="cpu",
        report=False,
    )
    for table in "results.csv", "passes.csv", "reliability.csv":
        assert (project.directory / "shared" / table).read_text() == (single_process_directory / table).read_text()
