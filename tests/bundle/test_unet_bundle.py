"""The `unet` bundle, from training to inference."""

import json
import re
import shutil
import subprocess
import sys

import monai.bundle
import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image

from sigmadice.bundle.running import run_config
from sigmadice.bundle.template import write_bundle
from sigmadice.bundle.training_data import TrainingData
from sigmadice.cli import main

QUIET_SETTINGS = {"progress": False, "threads": 1, "previews": False, "report": False}
SMALL_SETTINGS = {"steps": 60, "features": [4, 8, 8], "batch_size": 8, "learning_rate": 0.03, "passes": 4, "amp": False}


def train_bundle(directory, data_directory, **settings):
    write_bundle("unet", directory, SMALL_SETTINGS | settings)
    run_config(directory, "train", dataset_dir=data_directory, **QUIET_SETTINGS)
    return directory


def run_bundle(bundle, name, data_directory, output_directory, **settings):
    run_config(
        bundle,
        name,
        dataset_dir=data_directory,
        output_dir=output_directory,
        **QUIET_SETTINGS | {"passes": 4} | settings,
    )
    return pd.read_csv(output_directory / "results.csv").sort_values(["case", "class"], ignore_index=True)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory, write_blobs):
    return write_blobs(tmp_path_factory.mktemp("data"), 24, (24, 32), empty=[3, 10])


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, data_directory):
    return train_bundle(tmp_path_factory.mktemp("bundles") / "unet", data_directory)


def test_trained_bundle_is_accurate_and_evaluates_only_unseen_patients(bundle, data_directory, tmp_path):
    results = run_bundle(bundle, "evaluate", data_directory, tmp_path, report=True, previews=True)
    parts = TrainingData(str(data_directory)).parts
    assert set(results["case"]) == {sample.name for sample in parts.validation + parts.test}
    assert results["dice"].mean() > 0.8
    assert "trained or calibrated on" in (tmp_path / "report.html").read_text()
    pass_dice_sd = pd.read_csv(tmp_path / "passes.csv").groupby("case")["dice"].std()
    assert results["sigma_dice"].to_numpy() == pytest.approx(pass_dice_sd.to_numpy(), abs=1e-6)
    assert len(pd.read_csv(bundle / "docs/curves.csv")) == 60


def test_seed_override_is_accepted(bundle, data_directory, tmp_path):
    run_bundle(bundle, "inference", data_directory, tmp_path, seed=3, limit=1)
    assert json.loads((tmp_path / "run.json").read_text())["seed"] == 3


def test_bundle_contains_no_ids_or_paths(bundle, data_directory):
    for file in filter(lambda path: path.is_file(), bundle.rglob("*")):
        assert not any(
            text.encode() in file.read_bytes()
            for text in ("person0", "person1", "case0", str(data_directory), str(bundle))
        ), file


def test_training_is_reproducible_and_depends_on_the_seed(bundle, data_directory, tmp_path):
    retrained = shutil.copytree(bundle, tmp_path / "again")
    for seed, is_same in ((0, True), (1, False)):
        run_config(
            retrained, "train", dataset_dir=data_directory, seed=seed, calibrate=False, overwrite=True, **QUIET_SETTINGS
        )
        assert ((retrained / "models/model.pt").read_bytes() == (bundle / "models/model.pt").read_bytes()) == is_same
        assert (retrained / "models/digests.json").read_bytes() == (bundle / "models/digests.json").read_bytes()


def test_synthetic_images_are_only_trained_on(data_directory, tmp_path, write_blobs):
    synthetic = write_blobs(tmp_path / "synthetic", 20, (24, 32), seed=1)
    mixed = TrainingData(str(data_directory), str(synthetic), p=50, q=100)
    patient_only = TrainingData(str(data_directory))
    assert (mixed.parts, mixed.plan) == (patient_only.parts, patient_only.plan)
    assert len(mixed.mix.synthetic) == len(patient_only.samples)
    held_out_digests = {sample.digest for sample in mixed.parts.validation + mixed.parts.test}
    assert not {sample.digest for sample in mixed.samples} & held_out_digests
    with pytest.raises(SystemExit, match="this synthetic image is the patient image"):
        TrainingData(str(data_directory), str(data_directory), q=25)


def test_corrupt_file_fails_alone_and_equal_filenames_stay_distinct(bundle, data_directory, tmp_path):
    for directory, case in (("a", "case00"), ("b", "case01")):
        (tmp_path / "in" / directory).mkdir(parents=True)
        shutil.copy(data_directory / f"images/{case}.png", tmp_path / "in" / directory / "scan.png")
    (tmp_path / "in/bad.png").write_bytes(b"broken")
    with pytest.raises(SystemExit, match=r"1 case\(s\) failed(?s:.*)bad.png"):
        run_bundle(bundle, "inference", tmp_path / "in", tmp_path / "out")
    results = pd.read_csv(tmp_path / "out/results.csv").set_index("case")
    assert pd.read_csv(tmp_path / "out/failures.csv")["case"].tolist() == ["bad"]
    for name, case in (("a_scan", "case00"), ("b_scan", "case01")):
        mask = np.array(Image.open(tmp_path / f"out/maps/{name}/mask.png")) > 0
        label = np.array(Image.open(data_directory / f"labels/{case}.png")) > 0
        assert mask.sum() == results["volume"][name]
        assert (mask & label).sum() > 0.7 * label.sum()


@pytest.mark.parametrize("spatial_dims", [3, 2])
def test_maps_have_the_input_grid_and_class_values(tmp_path, write_blobs, spatial_dims):
    affine = np.array([[0, -1.0, 0, 9], [1, 0, 0, -4], [0, 0, 1.5, 2], [0, 0, 0, 1]])
    data_directory = write_blobs(tmp_path / "data", 10, (14, 18, 12), values=(2, 4), affine=affine)
    settings = {
        "spatial_dims": spatial_dims,
        "spacing": [0.9] * spatial_dims,
        "batch_size": 2 if spatial_dims == 3 else 16,
    }
    bundle = train_bundle(
        tmp_path / "bundle",
        data_directory,
        steps=80 if spatial_dims == 3 else 200,
        features=[8, 8],
        calibrate=False,
        **settings,
    )
    row = run_bundle(bundle, "evaluate", data_directory, tmp_path / "out", maps=True).iloc[1]
    maps = {path.name.split(".")[0]: nibabel.load(path) for path in (tmp_path / "out/maps" / row["case"]).iterdir()}
    assert all(np.allclose(image.affine, affine) and image.shape == (14, 18, 12) for image in maps.values())
    mask = maps["mask"].get_fdata() == 4
    label = nibabel.load(data_directory / f"labels/{row['case']}.nii.gz").get_fdata() == 4
    assert (row["class"], row["volume"]) == (4, pytest.approx(1.5 * mask.sum()))
    assert row["dice"] == pytest.approx(2 * (mask & label).sum() / (mask.sum() + label.sum()))
    assert row["dice"] > 0.6
    assert (maps["inner_4"].get_fdata() <= maps["outer_4"].get_fdata()).all()


def test_crop_bundle_needs_the_lesion_location(data_directory, tmp_path):
    bundle = train_bundle(tmp_path / "bundle", data_directory, crop=16, calibrate=False)
    with pytest.raises(SystemExit, match="needs the lesion's location"):
        run_bundle(bundle, "inference", data_directory / "images", tmp_path / "out", limit=1)
    label = np.array(Image.open(data_directory / "labels/case00.png")) > 0
    y, x = np.argwhere(label).mean(0)
    (tmp_path / "located.csv").write_text(f"image,x,y\n{data_directory}/images/case00.png,{x},{y}\n")
    assert (
        run_bundle(bundle, "inference", tmp_path / "located.csv", tmp_path / "out")["setting"][0]
        == "lesion location given"
    )
    assert ((np.array(Image.open(tmp_path / "out/maps/case00/mask.png")) > 0) & label).sum() > 0.7 * label.sum()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stpes": 3}, "unknown setting 'stpes'; did you mean 'steps'"),
        ({"steps": "many"}, "setting 'steps' is 'many'"),
        ({"dataset_dir": None}, "--dataset_dir is needed"),
        ({"dataset_dir": "nowhere"}, "nowhere: no such file"),
        ({"q": 50}, "needs --synthetic_dir"),
        ({"device": "abacus"}, "device 'abacus'"),
    ],
)
def test_invalid_settings_fail_before_training(settings, message, data_directory, tmp_path):
    main(["new", "unet", str(tmp_path / "bundle")])
    with pytest.raises(SystemExit, match=message):
        run_config(tmp_path / "bundle", "train", **{"dataset_dir": data_directory} | settings)
    with pytest.raises(SystemExit, match="not trained yet"):
        run_bundle(tmp_path / "bundle", "inference", data_directory, tmp_path / "out")


def test_newer_format_is_refused(bundle, data_directory, tmp_path):
    path = shutil.copytree(bundle, tmp_path / "bundle") / "configs/metadata.json"
    path.write_text(re.sub(r'"format": \d+', '"format": 99', path.read_text()))
    with pytest.raises(SystemExit, match="newer sigmadice"):
        run_bundle(tmp_path / "bundle", "inference", data_directory, tmp_path / "out")


@pytest.mark.filterwarnings("ignore")
def test_monai_loads_the_weights(bundle):
    loaded = monai.bundle.load(bundle.name, bundle_dir=bundle.parent).state_dict()
    torch.testing.assert_close(dict(loaded), torch.load(bundle / "models/model.pt", weights_only=True), atol=0, rtol=0)


@pytest.mark.slow
def test_command_line_trains_and_infers_from_yaml(bundle, data_directory, tmp_path):
    write_bundle("unet", tmp_path / "b", SMALL_SETTINGS)
    for name in ("train", "evaluate", "inference"):
        path = tmp_path / f"b/configs/{name}.json"
        path.with_suffix(".yaml").write_text(yaml.safe_dump(json.loads(path.read_text()), sort_keys=False))
        path.unlink()
    shutil.copytree(data_directory, tmp_path / "2024_01")
    for name, options in (
        ("train", ["--tensorboard", "true"]),
        ("inference", ["--output_dir", "run#2", "--maps", "false"]),
    ):
        command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", f"b/configs/{name}.yaml"]
        command += ["--threads", "1"]
        subprocess.run([*command, "--bundle_root", "b", "--dataset_dir", "2024_01", *options], cwd=tmp_path, check=True)
    assert (tmp_path / "b/models/model.pt").read_bytes() == (bundle / "models/model.pt").read_bytes()
    assert len(pd.read_csv(tmp_path / "run#2/results.csv")) == 24
    assert not (tmp_path / "run#2/maps").exists()
    assert list((tmp_path / "b/eval/tensorboard").iterdir())
