"""`minutes` becomes a step count, under a simulated clock that only optimiser steps advance."""

import signal
from types import SimpleNamespace

import pandas as pd
import pytest

from sigmadice.bundle import time_budget
from sigmadice.bundle.record import read_record
from sigmadice.bundle.running import run_config
from sigmadice.bundle.template import write_bundle
from sigmadice.jobs.stages import register_step_callback

SETTINGS = {"features": [4, 8], "batch_size": 2, "amp": False, "calibrate": False, "progress": False, "threads": 1}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0, step_seconds=4, sigterm_seconds=None)

    def advance_clock():
        clock.seconds += clock.step_seconds
        if clock.seconds == clock.sigterm_seconds:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(time_budget, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    with register_step_callback(advance_clock):
        yield clock


@pytest.fixture(scope="module")
def train_bundle(tmp_path_factory, write_blobs):
    data_directory = write_blobs(tmp_path_factory.mktemp("data"), 12, (16, 16))

    def run_training(bundle, template="unet", **settings):
        if not bundle.exists():
            write_bundle(template, bundle, SETTINGS)
        run_config(bundle, "train", dataset_dir=data_directory, device="cpu", **settings)
        return (bundle / "models/model.pt").read_bytes()

    return run_training


@pytest.mark.parametrize("template", ["unet", pytest.param("sde_unet", marks=pytest.mark.slow)])
def test_budget_is_filled_and_steps_reproduce_the_weights(template, train_bundle, clock, tmp_path):
    weights = train_bundle(tmp_path / "timed", template, minutes=1, steps=3)
    assert clock.seconds == 60
    step_count = read_record(tmp_path / "timed")["steps"]
    assert len(pd.read_csv(tmp_path / "timed/docs/curves.csv")) == step_count
    assert train_bundle(tmp_path / "counted", template, steps=step_count) == weights


def test_resumed_training_keeps_its_step_count_on_a_slower_machine(train_bundle, clock, tmp_path):
    clock.sigterm_seconds = 40
    with pytest.raises(SystemExit, match="SIGTERM"):
        train_bundle(tmp_path / "bundle", minutes=1)
    clock.step_seconds = 100
    train_bundle(tmp_path / "bundle", minutes=1)
    assert clock.seconds == 40 + 100 * (60 - 40) / 4


def test_budget_without_time_for_a_step_is_refused(train_bundle, clock, tmp_path):
    with pytest.raises(SystemExit, match=r"minutes is 0\.1, but .* a step takes 4 s"):
        train_bundle(tmp_path / "bundle", minutes=0.1)
