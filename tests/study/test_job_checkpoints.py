"""A preempted job's retry resumes its trainings, and records the time of both attempts."""

import json
import signal
from types import SimpleNamespace

import pytest
import yaml

from sigmadice.bundle import resumable_training
from sigmadice.compare import planning, worker
from sigmadice.compare.runner import run_comparison
from sigmadice.jobs.stages import register_step_callback

TRAIN_SETTINGS = {"steps": 6, "features": [4, 8], "batch_size": 2, "amp": False}
SIMULATED_STEP_SECONDS = 1000


@pytest.fixture
def preempt_at_step(monkeypatch):
    """Yield a namespace that counts the steps, and sends SIGTERM at `step`. Each step takes a simulated time."""
    state = SimpleNamespace(step=None, step_count=0)

    def count_step():
        state.step_count += 1
        if state.step_count == state.step:
            signal.raise_signal(signal.SIGTERM)

    def read_clock():
        return state.step_count * SIMULATED_STEP_SECONDS

    monkeypatch.setattr(resumable_training, "time", SimpleNamespace(monotonic=read_clock, process_time=read_clock))
    monkeypatch.setattr("sigmadice.jobs.stages.gc.collect", lambda: 0)
    with register_step_callback(count_step):
        yield state


@pytest.mark.slow
def test_study_job_resumes_to_the_same_weights(project, pool, preempt_at_step, monkeypatch):
    monkeypatch.setattr("sigmadice.report.study.write_study_report", lambda directory: directory / "report.html")
    project.run_study("expected", train=TRAIN_SETTINGS)
    expected_step_count = preempt_at_step.step_count
    preempt_at_step.step = expected_step_count + 4
    project.run_study(train=TRAIN_SETTINGS)
    assert preempt_at_step.step_count == 2 * expected_step_count
    assert project.read_weights() == project.read_weights("expected")
    assert not any(project.output_directory.rglob("*checkpoint*"))
    paths = project.output_directory.glob("runs/*/trained/stage.json")
    assert max(json.loads(path.read_text())["seconds"] for path in paths) // SIMULATED_STEP_SECONDS == 4


@pytest.mark.slow
def test_ensemble_job_keeps_its_finished_member(project, pool, preempt_at_step, monkeypatch):
    def poll_finished_jobs():
        try:
            worker.run_comparison_job(pool.job, "cpu")
        except SystemExit:
            return [(pool.job, "exited")]
        return [(pool.job, "")]

    monkeypatch.setattr(pool, "poll_finished_jobs", poll_finished_jobs)
    monkeypatch.setattr(planning, "create_worker_pool", lambda *_: pool)
    settings = {"data": "patient", "methods": ["ensemble"], "members": 2, "seeds": [0], "budget": "steps", "crop": 16}
    path = project.directory / "comparison.yaml"
    path.write_text(yaml.safe_dump(settings | {"passes": 2, "train": TRAIN_SETTINGS}))
    preempt_at_step.step = 5
    run_comparison(path, project.output_directory)
    assert (len(pool.submitted_names), preempt_at_step.step_count) == (2, 6)
    record = pool.job.model_directory.training_record
    assert record["training_seconds"] // SIMULATED_STEP_SECONDS == 5
