"""Write the golden fixtures of a release: `python tests/golden/write_fixtures.py tests/golden/format1.tar.xz`.

Run it once for each new format, with that release of sigmadice installed. It uses only documented commands, and all
of its data is simulated. An existing archive is never rewritten: it records what users have on disk.
"""

import contextlib
import json
import sys
import tarfile
import tempfile
from pathlib import Path

import monai.bundle
import nibabel
import numpy as np
import PIL.Image
import torch

from sigmadice.cli import main

TRAIN_SETTINGS = {"steps": 120, "batch_size": 4, "features": [8, 8], "learning_rate": 0.03, "amp": False}
RUN_SETTINGS = {"passes": 4, "progress": False, "previews": False, "report": False, "maps": False}
STUDY_SETTINGS = {
    "patient": "data/png_train",
    "synthetic": "data/png_calibration",
    "scenarios": ["addition"],
    "levels": [100],
    "splits": [0, 1],
    "seeds": [0, 1],
    "passes": 3,
    "compute": "cpu",
    "workers": 1,
    "train": TRAIN_SETTINGS | {"steps": 60},
}


def write_dataset(directory, case_count, shape, seed):
    """Write noisy images of one bright ellipsoid: 8-bit PNG in 2D, and NIfTI in Hounsfield units in 3D."""
    generator = np.random.default_rng(seed)
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True)
    for index in range(case_count):
        centre = np.multiply(shape, generator.uniform(0.35, 0.65, len(shape)))
        radii = np.multiply(shape, generator.uniform(0.15, 0.3, len(shape)))
        label = np.linalg.norm((np.moveaxis(np.indices(shape), 0, -1) - centre) / radii, axis=-1) < 1
        image = 60 + generator.uniform(70, 120) * label + generator.normal(0, 15, shape)
        if len(shape) == 2:
            PIL.Image.fromarray(image.clip(0, 255).astype(np.uint8)).save(directory / f"images/case{index:02}.png")
            PIL.Image.fromarray(label.astype(np.uint8) * 255).save(directory / f"labels/case{index:02}.png")
            continue
        image[0] = -1000
        for name, array in (("images", image.astype(np.int16)), ("labels", label.astype(np.uint8))):
            nibabel.save(nibabel.Nifti1Image(array, np.diag([1, 1, 2, 1])), directory / name / f"case{index:02}.nii.gz")


def write_host_bundle(bundle_root):
    """Write a stock MONAI bundle that segments the voxels above 105.5, where no integer ties on any processor."""
    network = torch.nn.Sequential(torch.nn.Dropout(0.05), torch.nn.Conv3d(1, 2, 1))
    network[1].load_state_dict(
        {"weight": torch.tensor([0, 0.1]).view(2, 1, 1, 1, 1), "bias": torch.tensor([0, -10.55])}
    )
    config = {
        "imports": ["$import glob", "$import torch"],
        "bundle_root": ".",
        "output_dir": "$@bundle_root + '/eval'",
        "dataset_dir": "images",
        "network_def": "$torch.nn.Sequential(torch.nn.Dropout(0.05), torch.nn.Conv3d(1, 2, 1))",
        "preprocessing": {
            "_target_": "Compose",
            "transforms": [{"_target_": "LoadImaged", "keys": "image", "ensure_channel_first": True}],
        },
        "dataset": {
            "_target_": "Dataset",
            "data": "$[{'image': path} for path in sorted(glob.glob(@dataset_dir + '/*.nii.gz'))]",
            "transform": "@preprocessing",
        },
        "dataloader": {"_target_": "DataLoader", "dataset": "@dataset"},
        "inferer": {"_target_": "SimpleInferer"},
        "postprocessing": {
            "_target_": "Compose",
            "transforms": [
                {"_target_": "Activationsd", "keys": "pred", "softmax": True},
                {"_target_": "AsDiscreted", "keys": "pred", "argmax": True},
            ],
        },
        "handlers": [
            {
                "_target_": "CheckpointLoader",
                "load_path": "$@bundle_root + '/models/model.pt'",
                "load_dict": {"model": "@network_def"},
            }
        ],
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": "cpu",
            "val_data_loader": "@dataloader",
            "network": "@network_def",
            "inferer": "@inferer",
            "postprocessing": "@postprocessing",
            "val_handlers": "@handlers",
        },
        "run": ["$@evaluator.run()"],
    }
    outputs = {"pred": {"format": "segmentation", "channel_def": {"0": "background", "1": "lesion"}}}
    for name in ("configs", "models"):
        (bundle_root / name).mkdir(parents=True)
    (bundle_root / "configs/inference.json").write_text(json.dumps(config, indent=2))
    (bundle_root / "configs/metadata.json").write_text(json.dumps({"network_data_format": {"outputs": outputs}}))
    torch.save(network.state_dict(), bundle_root / "models/model.pt")


def run_configs(bundle_root, config_names, **settings):
    config_files = [f"{bundle_root}/configs/{name}.json" for name in config_names]
    monai.bundle.run(config_file=config_files, bundle_root=bundle_root, **settings)


def write_calibrated_run(bundle_root, config_names, data_setting, data_prefix):
    """Calibrate a bundle, and run it on other cases into `runs/<bundle_root>`."""
    with tempfile.TemporaryDirectory() as calibration_run:
        settings = RUN_SETTINGS | {data_setting: f"data/{data_prefix}_calibration", "output_dir": calibration_run}
        run_configs(bundle_root, config_names, **settings)
        main(["calibrate", calibration_run, "--bundle", bundle_root, "--acceptable", "0.7"])
    settings = RUN_SETTINGS | {data_setting: f"data/{data_prefix}_test", "output_dir": f"runs/{bundle_root}"}
    if bundle_root == "unet":
        settings |= {"previews": True, "report": True, "maps": True}
    run_configs(bundle_root, config_names, **settings)


def write_fixtures():
    """Write the data, both bundles, an overlay, their runs and a study into the working directory."""
    for prefix, shape in (("png", (24, 24)), ("ct", (12, 12, 8))):
        for seed, (part, case_count) in enumerate({"train": 16, "calibration": 24, "test": 4}.items()):
            write_dataset(Path(f"data/{prefix}_{part}"), case_count, shape, seed)
    for name, prefix in (("unet", "ct"), ("sde_unet", "png")):
        main(["new", name, name])
        run_configs(name, ["train"], dataset_dir=f"data/{prefix}_train", progress=False, threads=1, **TRAIN_SETTINGS)
        write_calibrated_run(name, ["evaluate"], "dataset_dir", prefix)
    write_host_bundle(Path("host"))
    main(["attach", "host"])
    write_calibrated_run("host", ["inference", "uncertainty"], "cases", "ct")
    Path("study.yaml").write_text(json.dumps(STUDY_SETTINGS))
    main(["study", "study.yaml", "--out", "study"])


def filter_member(member):
    """Leave out the logs and the owner, which describe the machine."""
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return None if member.name.endswith("log.txt") else member


if __name__ == "__main__":
    with (
        tarfile.open(sys.argv[1], "x:xz") as archive,
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
    ):
        write_fixtures()
        archive.add(".", filter=filter_member)
