"""A training that is interrupted at any step resumes to the weights and curves of an uninterrupted one."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import pytest

from sigmadice.bundle import checkpoint, finishing
from sigmadice.bundle.checkpoint_files import CHECKPOINT_DIRECTORY
from sigmadice.bundle.running import run_config
from sigmadice.bundle.template import write_bundle
from sigmadice.jobs.stages import register_step_callback

STEP_COUNT = 6
SETTINGS = {"steps": STEP_COUNT, "average": 0.5, "features": [4, 8], "batch_size": 2, "amp": False}
QUIET_SETTINGS = {"postprocess": False, "calibrate": False, "progress": False, "threads": 1, "device": "cpu"}


class SimulatedKill(BaseException):
    """Ends a training without any handler of ours running."""


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory, write_blobs):
    return write_blobs(tmp_path_factory.mktemp("data"), 12, (16, 16))


@pytest.fixture(scope="module")
def expected_files(tmp_path_factory, data_directory):
    """The files of an uninterrupted training, by template."""
    files = {}
    for template in ("unet", "sde_unet"):
        bundle = create_bundle(tmp_path_factory.mktemp(template), template)
        train_bundle(bundle, data_directory)
        files[template] = read_files(bundle)
    return files


def create_bundle(directory, template="unet"):
    write_bundle(template, directory / "bundle", SETTINGS | QUIET_SETTINGS)
    return directory / "bundle"


def train_bundle(bundle, data_directory, **settings):
    """Return the number of optimiser steps that were taken."""
    steps = []
    with register_step_callback(lambda: steps.append(None)):
        run_config(bundle, "train", dataset_dir=data_directory, **settings)
    return len(steps)


def read_files(bundle):
    return {path.relative_to(bundle): path.read_bytes() for path in bundle.rglob("*") if path.is_file()}


def raise_kill(*_, **__):
    raise SimulatedKill


def send_sigterm():
    signal.raise_signal(signal.SIGTERM)


@contextmanager
def interrupt_in_step(step, interrupt, expected_error):
    """Call `interrupt` after the optimiser's `step`-th update in the block, before that step's handlers."""
    steps = []

    def count_step():
        steps.append(None)
        if len(steps) == step:
            interrupt()

    with register_step_callback(count_step), pytest.raises(expected_error) as error:
        yield error


@pytest.mark.parametrize("template", ["unet", pytest.param("sde_unet", marks=pytest.mark.slow)])
def test_kill_after_every_step_gives_the_same_files(template, tmp_path, data_directory, expected_files):
    bundle = create_bundle(tmp_path, template)
    for _ in range(STEP_COUNT - 1):
        with interrupt_in_step(2, raise_kill, SimulatedKill):
            train_bundle(bundle, data_directory, checkpoint_minutes=0)
    assert train_bundle(bundle, data_directory) == 1
    assert read_files(bundle) == expected_files[template]
    assert not (bundle / CHECKPOINT_DIRECTORY).exists()


@pytest.mark.parametrize(("template", "step"), [("unet", STEP_COUNT), ("sde_unet", 4)])
def test_sigterm_loses_no_step(template, step, tmp_path, data_directory, expected_files):
    bundle = create_bundle(tmp_path, template)
    original_handler = signal.getsignal(signal.SIGTERM)
    with interrupt_in_step(step, send_sigterm, SystemExit) as error:
        train_bundle(bundle, data_directory)
    assert error.value.code == 143
    assert signal.getsignal(signal.SIGTERM) == original_handler
    assert train_bundle(bundle, data_directory) == STEP_COUNT - step
    assert read_files(bundle) == expected_files[template]


def test_full_disk_keeps_the_previous_checkpoint(tmp_path, data_directory, expected_files, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    bundle = create_bundle(tmp_path)
    with interrupt_in_step(3, lambda: monkeypatch.setattr(os, "fsync", raise_disk_full), SystemExit) as error:
        train_bundle(bundle, data_directory, checkpoint_minutes=0)
    error.match("cannot write a checkpoint.*No space left.*resumes from the previous checkpoint")
    monkeypatch.undo()
    assert train_bundle(bundle, data_directory) == STEP_COUNT - 2
    assert read_files(bundle) == expected_files["unet"]


@pytest.mark.parametrize(("checkpoint_minutes", "repeated_step_count"), [(0, 0), (2, STEP_COUNT)])
def test_kill_in_validation_is_resumed_only_by_the_same_training(
    checkpoint_minutes, repeated_step_count, tmp_path, data_directory, expected_files, monkeypatch
):
    bundle = create_bundle(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        patch.setattr(finishing, "validate", raise_kill)
        train_bundle(bundle, data_directory, checkpoint_minutes=checkpoint_minutes)
    with pytest.raises(SystemExit, match="already trained"):
        train_bundle(bundle, data_directory, seed=1)
    assert train_bundle(bundle, data_directory) == repeated_step_count
    assert read_files(bundle) == expected_files["unet"]
    with pytest.raises(SystemExit, match="already trained"):
        train_bundle(bundle, data_directory)


def test_checkpoint_of_other_inputs_is_refused(tmp_path, data_directory, write_blobs):
    bundle = create_bundle(tmp_path)
    with interrupt_in_step(2, send_sigterm, SystemExit):
        train_bundle(bundle, data_directory)
    with pytest.raises(SystemExit, match="differs in learning_rate, seed; .*delete this directory"):
        train_bundle(bundle, data_directory, seed=1, learning_rate=0.1, overwrite=True)
    with pytest.raises(SystemExit, match="differs in the images or labels;"):
        train_bundle(bundle, write_blobs(tmp_path / "other", 12, (16, 16), seed=1))

    (path,) = (bundle / CHECKPOINT_DIRECTORY).iterdir()
    content = path.read_bytes()
    assert b"person" not in content and data_directory.name.encode() + b"/" not in content
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(SystemExit, match="damaged checkpoint"):
        train_bundle(bundle, data_directory)
    path.write_bytes(content)
    moved_data_directory = shutil.copytree(data_directory, tmp_path / "moved_data")
    assert train_bundle(bundle.rename(tmp_path / "moved_bundle"), moved_data_directory, passes=3) == STEP_COUNT - 2


def test_short_training_writes_no_checkpoint(tmp_path, data_directory, monkeypatch):
    monkeypatch.setattr(checkpoint.TrainingCheckpoint, "write_state", raise_kill)
    assert train_bundle(create_bundle(tmp_path), data_directory) == STEP_COUNT


def test_unwritable_bundle_is_refused_before_the_data_is_read(tmp_path, monkeypatch):
    def raise_read_only(**_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    bundle = create_bundle(tmp_path)
    (bundle / "models").touch()
    with pytest.raises(SystemExit, match=r"models: is not writable \(Not a directory\)"):
        train_bundle(bundle, "not read")
    (bundle / "models").unlink()
    monkeypatch.setattr(tempfile, "TemporaryFile", raise_read_only)  # Permissions would not restrict root.
    with pytest.raises(SystemExit, match=r"bundle: is not writable \(Read-only file system\)"):
        train_bundle(bundle, "not read")


@pytest.mark.slow
def test_torchrun_resumes_after_sigterm(tmp_path, data_directory):
    def start_training(bundle, *arguments):
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command += ["--nproc-per-node=2", "-m", "monai.bundle", "run", f"--config_file={bundle}/configs/train.json"]
        command += [f"--bundle_root={bundle}", f"--dataset_dir={data_directory}", "--steps=80", *arguments]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)

    bundles = [create_bundle(tmp_path / name) for name in ("interrupted", "uninterrupted")]
    with start_training(bundles[0], "--checkpoint_minutes=0") as process:
        while not any((bundles[0] / CHECKPOINT_DIRECTORY).glob("[0-9a-f]*.pt")):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.01)
        process.terminate()
        assert "stopped by SIGTERM" in process.communicate()[0]
    for bundle in bundles:
        with start_training(bundle) as process:
            output = process.communicate()[0]
        assert process.returncode == 0, output
        assert ("Resuming after step" in output) == (bundle == bundles[0])
    assert read_files(bundles[0]) == read_files(bundles[1])
