"""End-to-end runs of `python -m monai.bundle run`, from DICOM input to DICOM output that other programs accept."""

import json
import plistlib
import shlex
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pydicom
import pytest
import yaml

from sigmadice.cli import main
from sigmadice.dicom.write.contours import trace_polygons

pytestmark = pytest.mark.slow
STRUCTURE_NAME = "Vertebra_c40"
THIRD_PARTY_CONFIG = {
    "imports": ["$import glob"],
    "bundle_root": ".",
    "dataset_dir": "/workspace/data",
    "output_dir": "$@bundle_root + '/eval'",
    "datalist": "$sorted(glob.glob(@dataset_dir + '/imagesTs/*.nii.gz'))",
    "device": "cpu",
    "network_def": {"_target_": "Convolution", "spatial_dims": 3, "in_channels": 1, "out_channels": 2}
    | {"kernel_size": 1, "norm": None, "act": None, "dropout": 0.02},
    "network": "$@network_def.to(@device)",
    "preprocessing": {
        "_target_": "Compose",
        "transforms": [
            {"_target_": "LoadImaged", "keys": "image", "ensure_channel_first": True},
            {"_target_": "Orientationd", "keys": "image", "axcodes": "RAS"},
            {"_target_": "Spacingd", "keys": "image", "pixdim": [4, 4, 6]},
        ],
    },
    "dataset": {"_target_": "Dataset", "data": "$[{'image': i} for i in @datalist]", "transform": "@preprocessing"},
    "dataloader": {"_target_": "DataLoader", "dataset": "@dataset", "batch_size": 1},
    "inferer": {"_target_": "SimpleInferer"},
    "postprocessing": {
        "_target_": "Compose",
        "transforms": [
            {"_target_": "Activationsd", "keys": "pred", "softmax": True},
            {"_target_": "Invertd", "keys": "pred", "transform": "@preprocessing", "orig_keys": "image"},
            {"_target_": "AsDiscreted", "keys": "pred", "argmax": True},
            {"_target_": "SaveImaged", "keys": "pred", "output_dir": "@output_dir"},
        ],
    },
    "handlers": [
        {"_target_": "CheckpointLoader", "load_path": "$@bundle_root + '/models/model.pt'"}
        | {"load_dict": {"model": "@network"}}
    ],
    "evaluator": {"_target_": "SupervisedEvaluator", "val_data_loader": "@dataloader", "val_handlers": "@handlers"}
    | {name: f"@{name}" for name in ("device", "network", "inferer", "postprocessing")},
    "run": ["$@evaluator.run()"],
}


def run_python(*arguments, **settings):
    """Run Python with `settings` as options, and assert that it succeeds and prints no patient's name."""
    options = [argument for name, value in settings.items() for argument in (f"--{name}", str(value))]
    process = subprocess.run([sys.executable, *arguments, *options], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    assert "P113" not in process.stdout + process.stderr and "Müller" not in process.stdout + process.stderr


def run_bundle_config(bundle, config, **settings):
    run_python(
        "-m", "monai.bundle", "run", config_file=bundle / f"configs/{config}.json", bundle_root=bundle, **settings
    )


@pytest.fixture
def lung_dataset(real_data):
    return real_data / "lung4d_dicom"


def assert_valid_outputs(run_directory, lung_dataset, external_programs):
    """Validate the objects of the run's only case, and return that case's directory."""
    (case_directory,) = (run_directory / "maps").iterdir()
    series = next(lung_dataset.glob("*/*29543"))
    external_programs.assert_accepted(next(series.iterdir()), case_directory, object_count=5)
    name = pydicom.dcmread(case_directory / "rtstruct.dcm").StructureSetROISequence[0].ROIName
    plastimatch_mask = external_programs.rasterize_roi(case_directory / "rtstruct.dcm", series, name)
    mask = np.asarray(nibabel.load(case_directory / "mask.nii.gz").dataobj) > 0
    dice = 2 * (mask & plastimatch_mask).sum() / (mask.sum() + plastimatch_mask.sum())
    print(f"plastimatch Dice {dice:.5f} on {mask.sum()} voxels")
    assert dice >= 0.99
    return case_directory


@pytest.mark.parametrize("kind", ["unet", "sde_unet"])
def test_trained_bundle_writes_valid_dicom(tmp_path, lung_dataset, external_programs, kind):
    bundle = tmp_path / "bundle"
    main(["new", kind, str(bundle)])
    small_settings = {
        "spacing": [6, 6, 6],
        "features": [8, 16],
        "patch_size": [24, 24, 24],
        "batch_size": 2,
        "steps": 80,
    }
    run_bundle_config(
        bundle, "train", dataset_dir=lung_dataset, structures="Tumor_c40", holdout=False, **small_settings
    )
    run_bundle_config(bundle, "inference", dataset_dir=lung_dataset, output_dir=tmp_path / "out", passes=3)
    assert (
        assert_valid_outputs(tmp_path / "out", lung_dataset, external_programs) / "probability_Tumor_c40.dcm"
    ).exists()


def test_third_party_bundle_calibrated_on_rtstruct_writes_valid_dicom(
    tmp_path, lung_dataset, external_programs, dicom_factory, capsys
):
    import torch

    bundle = tmp_path / "bundle"
    for name in ("configs", "models"):
        (bundle / name).mkdir(parents=True)
    (bundle / "configs/inference.json").write_text(json.dumps(THIRD_PARTY_CONFIG))
    bone_threshold_weights = {
        "conv.weight": torch.tensor([0, 0.02]).reshape(2, 1, 1, 1, 1),
        "conv.bias": torch.tensor([1.0, -5]),
    }
    torch.save(bone_threshold_weights, bundle / "models/model.pt")
    rng = np.random.default_rng(0)
    for patient in range(16):
        volume = rng.integers(-50, 50, (20, 20, 6))
        high = 12 + patient % 5
        volume[4:high, 4:high, 1:5] += 700
        series = dicom_factory.write_series(
            tmp_path / "labelled" / str(patient), volume, np.diag([3, 3, 6]), str(patient)
        )
        corners = [(3.5, 3.5), (high - 0.5, 3.5), (high - 0.5, high - 0.5), (3.5, high - 0.5)]
        contours = [[(*corner, z) for corner in corners] for z in range(1, 5)]
        series.write_rtstruct(series.paths[0].with_name("rs"), {"Couch": [], STRUCTURE_NAME: contours})
    main(["attach", str(bundle), "--passes", "3"])
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])[1:]
    run_python(
        *command,
        cases=tmp_path / "labelled",
        structures=STRUCTURE_NAME,
        output_dir=tmp_path / "calibration",
        maps=False,
    )
    assert pd.read_csv(tmp_path / "calibration/results.csv")["dice"].min() > 0.7
    main(["calibrate", str(tmp_path / "calibration"), "--bundle", str(bundle), "--acceptable", "0.5"])
    run_python(*command, cases=lung_dataset, structures=STRUCTURE_NAME, output_dir=tmp_path / "out")
    (row,) = pd.read_csv(tmp_path / "out/results.csv").itertuples()
    assert row.label_volume == pytest.approx(3448 * 0.9766**2 * 3) and 0 < row.dice < 1
    report = pydicom.dcmread(
        assert_valid_outputs(tmp_path / "out", lung_dataset, external_programs) / "measurements.dcm"
    )
    assert "Lower bound of Dice" in {element.value for element in report.iterall() if element.keyword == "CodeMeaning"}


def simulate_mammogram(rng):
    """Return a 12-bit image with its chest wall at x = 0, and the mask of a bright square mass."""
    x, y = np.ogrid[:320, :400]
    pixels = np.sqrt(np.clip(1 - (x / 250) ** 2 - ((y - 200) / 180) ** 2, 0, 1)) * rng.uniform(1500, 2000, (320, 400))
    x_start = rng.integers(30, 90)
    y_start = rng.integers(130, 210)
    mass = (x_start <= x) & (x < x_start + 64) & (y_start <= y) & (y < y_start + 64)
    return pixels + 1500 * mass, mass


def test_example_study_trains_on_inbreast_and_msynth_and_segments_dicom(tmp_path, dicom_factory):
    rng = np.random.default_rng(0)
    data = tmp_path / "data"
    (data / "inbreast/AllXML").mkdir(parents=True)
    for number in range(10):
        pixels, mass = simulate_mammogram(rng)
        laterality = "L" if number % 2 else "R"
        if laterality == "R":
            pixels = pixels[::-1]
            mass = mass[::-1]
        dicom_factory.write_mammogram(
            data / f"inbreast/AllDICOMs/{number}_{number:016}_MG_{laterality}_CC_ANON.dcm", pixels
        )
        regions = [{"Name": "Mass", "Point_px": [str(tuple(point)) for point in next(trace_polygons(mass)).tolist()]}]
        (data / f"inbreast/AllXML/{number}.xml").write_bytes(plistlib.dumps({"Images": [{"ROIs": regions}]}))
        pixels, mass = simulate_mammogram(rng)
        relative_path = (
            f"device_data_VICTREPhantoms_spic_1.0/2.22e10/fatty/2/5.0/SIM/{number}/projection_DM{number}.mhd"
        )
        for path, plane in (
            (data / "msynth/segmentation_masks" / relative_path, 50 * mass),
            (data / "msynth" / relative_path, pixels / 90),
        ):
            path.parent.mkdir(parents=True)
            path.write_text("DimSize = 400 320\nElementSpacing = 0.085 0.085\n")
            np.array([plane, plane], np.float32).tofile(path.with_suffix(".raw"))
        path.with_suffix(".loc").write_text("{} {} 2".format(*np.argwhere(mass)[0]))
    study = yaml.safe_load((Path(__file__).parents[2] / "examples/inbreast_msynth.yaml").read_text())
    study |= {"scenarios": ["replacement"], "levels": [100], "splits": [0], "seeds": [0], "passes": 3}
    study["train"] |= {"capacity": "small", "steps": 80, "batch_size": 4}
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/study.yaml").write_text(yaml.safe_dump(study))
    run_python("-m", "sigmadice", "study", tmp_path / "examples/study.yaml", out=tmp_path / "study")
    assert pd.read_csv(tmp_path / "study/models.csv")["dice_mean"].min() > 0.7

    pixels, mass = simulate_mammogram(rng)
    dicom_factory.write_mammogram(tmp_path / "new/left.dcm", pixels.astype(int), ImagerPixelSpacing=[0.07, 0.07])
    dicom_factory.write_mammogram(
        tmp_path / "new/right.dcm", 4095 - pixels.astype(int)[::-1], "MONOCHROME1", ImagerPixelSpacing=[0.07, 0.07]
    )
    run_bundle_config(
        next((tmp_path / "study/bundles").glob("*p0_*")),
        "inference",
        dataset_dir=tmp_path / "new",
        output_dir=tmp_path / "out",
    )
    for name, expected in (("left", mass), ("right", mass[::-1])):
        mask = pydicom.dcmread(tmp_path / "out/maps" / name / "seg.dcm").pixel_array.T > 0
        assert 2 * (mask & expected).sum() / (mask.sum() + expected.sum()) > 0.7
