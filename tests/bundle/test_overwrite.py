"""Training replaces a trained bundle only under `overwrite`, and never leaves a mixture of two."""

import itertools
import json
import logging
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pandas as pd
import pytest

from sigmadice.bundle import replacement
from sigmadice.bundle.running import run_config
from sigmadice.errors import InputError

TRAINED_FILES = (replacement.METADATA_PATH, replacement.DIGESTS_PATH, replacement.WEIGHTS_PATH)
CALIBRATION = Path("models/review_calibration.json")


@pytest.fixture
def format1_directory(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "golden/format1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def save_version(bundle, version, overwrite=True):
    with replacement.replace_trained_files(bundle, overwrite) as pending:
        for path in TRAINED_FILES:
            (pending / path.name).write_text(version)


def test_format1_config_needs_overwrite_and_archives_calibration(format1_directory, write_blobs):
    bundle = format1_directory / "unet"
    weights = (bundle / replacement.WEIGHTS_PATH).read_bytes()
    calibration = (bundle / CALIBRATION).read_bytes()
    logger = logging.getLogger("monai.bundle.workflows")
    logger_state = (logger.level, list(logger.filters))
    for settings in ({}, {"overwrite": "false"}):
        with pytest.raises(SystemExit, match=r"^sigmadice: .*already trained.*--overwrite true"):
            run_config(bundle, "train", dataset_dir="not read", **settings)
    assert (bundle / replacement.WEIGHTS_PATH).read_bytes() == weights
    settings = {"steps": 2, "features": [4, 8], "calibrate": False, "progress": False, "amp": False, "threads": 1}
    run_config(bundle, "train", dataset_dir=write_blobs(format1_directory / "blobs", 12), overwrite="true", **settings)
    assert (bundle / replacement.WEIGHTS_PATH).read_bytes() != weights
    assert not (bundle / CALIBRATION).exists() and not (bundle / replacement.MEASUREMENTS_PATH).exists()
    assert [path.read_bytes() for path in bundle.glob("models/replaced_calibrations/*")] == [calibration]
    assert (logger.level, logger.filters) == logger_state


def test_overwrite_is_checked_again_at_saving(tmp_path):
    save_version(tmp_path, "old", overwrite=False)
    with pytest.raises(InputError, match="already trained"):
        save_version(tmp_path, "new", overwrite=False)
    assert {(tmp_path / path).read_text() for path in TRAINED_FILES} == {"old"}


def test_kill_before_any_rename_leaves_old_or_new_bundle(tmp_path, monkeypatch):
    bundle = tmp_path / "bundle"
    bundle.mkdir()
    save_version(bundle, "old")
    (bundle / CALIBRATION).write_text("old")
    snapshots = []
    indices = itertools.count()
    replace = Path.replace

    def copy_and_replace(source, destination):
        snapshots.append(shutil.copytree(bundle, tmp_path / str(next(indices))))
        return replace(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_and_replace)
        save_version(bundle, "new")
    versions = []
    for snapshot in snapshots:
        versions.append((snapshot / replacement.METADATA_PATH).read_text())
        replacement.complete_interrupted_save(snapshot)
        assert {(snapshot / path).read_text() for path in TRAINED_FILES} == {versions[-1]}
        assert (snapshot / CALIBRATION).exists() == (versions[-1] == "old")
        save_version(snapshot, "third")
        assert {path.read_text() for path in snapshot.glob("models/replaced_calibrations/*.json")} == {"old"}
    assert set(versions) == {"old", "new"}


def test_rerun_into_format1_run_directory_keeps_its_files(format1_directory):
    output_directory = format1_directory / "runs/unet"
    files = [path.relative_to(output_directory) for path in output_directory.rglob("*") if path.is_file()]
    expected = {file: (output_directory / file).read_bytes() for file in files}
    paths = {"dataset_dir": format1_directory / "data/ct_test", "output_dir": output_directory}
    run_config(format1_directory / "unet", "inference", limit=1, passes=4, report=False, progress=False, **paths)
    assert {file: (output_directory / "earlier_run" / file).read_bytes() for file in files} == expected
    assert pd.read_csv(output_directory / "results.csv")["case"].nunique() == 1


@pytest.mark.slow
def test_torchrun_replaces_earlier_run_when_first_process_has_no_case(format1_directory):
    bundle = format1_directory / "unet"
    data_directory = format1_directory / "images"
    data_directory.mkdir()
    for path in sorted((format1_directory / "data/ct_test/images").iterdir())[:2]:
        shutil.copy(path, data_directory)
    settings = {"dataset_dir": data_directory, "output_dir": format1_directory / "output", "passes": 4, "report": False}
    run_config(bundle, "inference", **settings)
    expected = pd.read_csv(format1_directory / "output/results.csv").sort_values(["case", "class"])
    expected = expected[expected["case"] == expected["case"].max()]
    min(data_directory.iterdir()).write_bytes(b"corrupt")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", "--max-restarts=0", "-m", "monai.bundle", "run", "--device=cpu"]
    command += [f"--config_file={bundle}/configs/inference.json", f"--bundle_root={bundle}"]
    process = subprocess.run([*command, *(f"--{key}={value}" for key, value in settings.items())], capture_output=True)
    assert b"1 case(s) failed" in process.stderr, process.stderr.decode()
    results = pd.read_csv(format1_directory / "output/results.csv").sort_values(["case", "class"])
    assert results["volume"].tolist() == expected["volume"].tolist()
    assert [path.name for path in (format1_directory / "output/maps").iterdir()] == [expected["case"].max()]
    assert json.loads((format1_directory / "output/run.json").read_text())["passes"] == 4
