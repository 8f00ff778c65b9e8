"""Run the overlay on the model zoo's own configs, with untrained weights, and print the table of docs/attach.md.

The arguments are the `models` directory of a checkout of Project-MONAI/model-zoo, which is only read, and optionally
bundle names. It runs the bundles' own scripts. Some of them need `einops` and `itk`.
"""

import contextlib
import json
import multiprocessing
import shutil
import sys
import tempfile
from pathlib import Path

import monai.bundle
import nibabel
import numpy as np
import pandas as pd
import PIL.Image
import torch
from monai.networks.nets import TopologyInstance
from scipy import ndimage

from sigmadice.bundle.template import find_config_file, read_config
from sigmadice.errors import InputError
from sigmadice.overlay.attachment import attach_overlay

# The bundles need these without the overlay too, to run on a CPU and on this version of MONAI.
DINTS_CPU_OVERRIDES = {"arch_ckpt": "$torch.load(@arch_ckpt_path)", "dints_space#device": "cpu"}
NO_WORKER_OVERRIDES = {"dataloader#num_workers": 0}  # Only the overlay lets MONAI invert what a worker transformed.
OVERRIDES_BY_BUNDLE = {
    "multi_organ_segmentation": DINTS_CPU_OVERRIDES,
    "pancreas_ct_dints_segmentation": DINTS_CPU_OVERRIDES,
    "swin_unetr_btcv_segmentation": {"network_def": "$monai.networks.nets.SwinUNETR(1, 14, feature_size=48)"},
}


def write_input(directory: Path, name: str) -> dict[str, str | list[str]]:
    """Write smooth noise that fits one window, and return it as an item of the bundle's file list."""

    def write_noise(filename: str, shape: tuple[int, ...], spacing: tuple[float, ...] = (1.1, 1.1, 1.4)) -> str:
        noise = ndimage.gaussian_filter(np.random.default_rng(len(list(directory.iterdir()))).normal(size=shape), 2)
        pixels = (100 + 40 * noise / noise.std()).clip(0, 255)
        pixels = pixels > 120 if filename.startswith("label") else pixels
        if filename.endswith(".jpg"):
            PIL.Image.fromarray(pixels.astype(np.uint8)).save(directory / filename)
        else:
            nibabel.save(
                nibabel.Nifti1Image(pixels.astype(np.float32), np.diag([*spacing, 1]) * [-1, 1, 1, 1]),
                directory / filename,
            )
        return str(directory / filename)

    directory.mkdir()
    if name.startswith("endoscopic"):
        return {"image": write_noise("frame.jpg", (120, 160, 3))}
    if name.startswith("brats"):
        return {
            "image": [
                write_noise(f"scan_{sequence}.nii.gz", (40, 48, 32)) for sequence in ("t1ce", "t1", "t2", "flair")
            ]
        }
    if "CECT" in name:
        return {key: write_noise(f"{key}.nii.gz", (40, 48, 32)) for key in ("artery", "vein", "excret", "label")}
    return {"image": write_noise("scan.nii.gz", (256, 256, 3) if name.startswith("ventricular") else (40, 40, 32))}


def write_weights(bundle_root: Path, config_files: list[str], overrides: dict) -> None:
    """Write untrained weights for the bundle's network, and add to `overrides` what that network needs."""
    (bundle_root / "models").mkdir(exist_ok=True)
    if (
        "arch_ckpt" in overrides
    ):  # The searched architecture comes with the weights. This one keeps a single resolution.
        topology = TopologyInstance(num_blocks=12, num_depths=4, arch_code=[np.ones((12, 10)), np.zeros((12, 10))])
        is_top_resolution = torch.tensor(topology.arch_code2out).eq(0) & torch.tensor(topology.arch_code2in).eq(0)
        architecture = {
            "arch_code_a": is_top_resolution.int().expand(12, -1),
            "arch_code_c": torch.ones(12, 10, dtype=torch.int),
        }
        torch.save(
            architecture | {"node_a": torch.eye(4, dtype=torch.int)[[0] * 13]},
            bundle_root / "models/search_code_18590.pt",
        )
        overrides["network_def#node_a"] = "$@arch_ckpt['node_a']"
    workflow = monai.bundle.ConfigWorkflow(config_files, workflow_type=None, logging_file=False, **overrides)
    workflow.parser.parse()
    torch.manual_seed(0)
    network = workflow.parser.get_parsed_content("network_def")
    if bundle_root.name.startswith("endoscopic"):  # With fresh batch norm, so deep a network gives a constant.
        torch.optim.swa_utils.update_bn([torch.rand(4, 3, 96, 96)], network)
    for name in ("model.pt", "dynunet_FT.pt"):
        torch.save(network.state_dict(), bundle_root / "models" / name)


def check_bundle(source: Path, temporary_directory: Path) -> str:
    """Check that the overlay samples a copy of a bundle and leaves its outputs unchanged, and return table cells."""
    bundle_root = shutil.copytree(source, temporary_directory / source.name)
    host_config_path = find_config_file(bundle_root, "inference")
    try:
        command = attach_overlay(bundle_root, "auto", 2, [], [], "inference")
    except InputError as error:
        return f"refused | {str(error).partition('cannot add uncertainty: ')[2]}"
    sys.path.insert(0, str(bundle_root))
    config = read_config(host_config_path)
    item = write_input(temporary_directory / "in", source.name)
    overrides = {"bundle_root": str(bundle_root), "dataset_dir": str(temporary_directory / "in"), "device": "cpu"}
    overrides |= {"dataset#data": [item]} | OVERRIDES_BY_BUNDLE.get(source.name, {})
    write_weights(bundle_root, [str(host_config_path)], overrides)
    run_id = command.partition("--run_id ")[2] or "run"
    for name, config_files in (
        ("plain", [host_config_path]),
        ("overlay", [host_config_path, bundle_root / "configs/uncertainty.json"]),
    ):
        settings = (
            overrides
            | {"output_dir": str(temporary_directory / name)}
            | ({"progress": False} if name == "overlay" else NO_WORKER_OVERRIDES)
        )
        settings = {key: value for key, value in settings.items() if key != "dataset_dir" or key in config}
        monai.bundle.run(run_id, config_file=list(map(str, config_files)), **settings)
    host_outputs = [
        path.relative_to(temporary_directory / "plain")
        for path in (temporary_directory / "plain").rglob("*")
        if path.is_file()
    ]
    assert host_outputs and all(
        (temporary_directory / "plain" / path).read_bytes() == (temporary_directory / "overlay" / path).read_bytes()
        for path in host_outputs
    )
    results = pd.read_csv(temporary_directory / "overlay/results.csv")
    run_settings = json.loads((temporary_directory / "overlay/run.json").read_text())
    assert (results["volume_sd"] > 0).any()
    return f"`{run_settings['sampler']}` | {len(results)} class(es)"


def print_bundle_row(source: Path) -> None:
    """Print the table row of one bundle."""
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.redirect_stdout(sys.stderr):
        row = check_bundle(source, Path(temporary_directory))
    print(f"| {source.name} | {row} |", flush=True)


def main(models_directory: str, *names: str) -> int:
    """Check the named bundles, or all, and return the number that failed."""
    failure_count = 0
    for source in sorted(Path(models_directory).iterdir()):
        if any(source.glob("configs/inference.*")) and (source.name in names or not names):
            # Each bundle has a package named `scripts`, so each needs a process of its own.
            process = multiprocessing.get_context("fork").Process(target=print_bundle_row, args=(source,))
            process.start()
            process.join()
            failure_count += bool(process.exitcode)
            if process.exitcode:
                print(f"| {source.name} | FAILED | |", flush=True)
    return failure_count


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
