"""The memory of a host bundle on a CT, alone and under the overlay at 10 and 100 passes, with 2 and 105 channels."""

import argparse
import shutil
from pathlib import Path

from benchmarks.datasets import CT_SHAPE, write_volumes
from benchmarks.measurement import MarkdownTable, measure_bundle
from sigmadice.io.files import write_json
from sigmadice.overlay.attachment import attach_overlay

# As in the zoo's spleen and whole-body bundles, in millimetres.
SPACING_BY_CHANNEL_COUNT = {2: [1.5, 1.5, 2.0], 105: [3.0, 3.0, 3.0]}


def run_benchmark(options: argparse.Namespace) -> None:
    """Print a row for each channel count."""
    table = MarkdownTable("The overlay on a CT of 512 x 512 x 99")
    image_path = options.ct or write_volumes(options, 1, CT_SHAPE) / "images/case0.nii.gz"
    for channel_count, spacing in SPACING_BY_CHANNEL_COUNT.items():
        bundle_root = options.directory / f"host_{channel_count}"
        shutil.rmtree(bundle_root, ignore_errors=True)
        write_json(
            bundle_root / "configs/inference.json",
            _create_host_config(image_path, channel_count, spacing, options.device),
        )
        attach_overlay(bundle_root, "auto", 20, [], [], "inference")
        costs = {"plain": measure_bundle(bundle_root, "inference")}
        costs |= {
            f"{pass_count} passes": measure_bundle(bundle_root, "inference+uncertainty", passes=pass_count)
            for pass_count in (10, 100)
        }
        row = {"channels": channel_count} | {f"{name}, MB": cost.megabytes for name, cost in costs.items()}
        table.add_row(row | {f"{name}, s": cost.seconds for name, cost in costs.items()})


def _create_host_config(image_path: Path, channel_count: int, spacing: list[float], device: str) -> dict:
    """Use a small untrained network, so the overlay dominates the memory. Its noisy masks compress worst."""

    def create_compose(key: str, **arguments_by_transform: dict) -> dict:
        return {
            "_target_": "Compose",
            "transforms": [
                {"_target_": name, "keys": key} | arguments for name, arguments in arguments_by_transform.items()
            ],
        }

    return {
        "bundle_root": ".",
        "output_dir": "$@bundle_root + '/eval'",
        "network": f"$monai.networks.nets.SegResNet(3, 8, 1, {channel_count}, 0.2, blocks_down=[1], blocks_up=[])"
        f".to('{device}')",
        "preprocessing": create_compose(
            "image", LoadImaged={"ensure_channel_first": True}, Spacingd={"pixdim": spacing}, NormalizeIntensityd={}
        ),
        "dataset": {"_target_": "Dataset", "data": [{"image": str(image_path)}], "transform": "@preprocessing"},
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": device,
            "amp": device != "cpu",
            "val_data_loader": {"_target_": "DataLoader", "dataset": "@dataset"},
            "network": "@network",
            "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [64] * 3, "overlap": 0.1},
            "postprocessing": create_compose(
                "pred",
                Activationsd={"softmax": True},
                AsDiscreted={"argmax": True},
                Invertd={"transform": "@preprocessing", "orig_keys": "image"},
                SaveImaged={"output_dir": "@output_dir", "output_dtype": "uint8"},
            ),
        },
        "run": ["$monai.utils.set_determinism(0)", "$@evaluator.run()"],
    }
