"""A small host bundle for the tests of the overlay."""

import json

import monai.bundle
import numpy as np
import pytest
import torch
from torch import nn

from sigmadice.cli import main

AFFINE = np.array([[0, -1.0, 0, 9], [1, 0, 0, -4], [0, 0, 2, 2], [0, 0, 0, 1]])


def create_step(target, keys="pred", **settings):
    return {"_target_": target, "keys": keys, **settings}


INVERT_STEP = create_step("Invertd", transform="@preprocessing", orig_keys="image", nearest_interp=False)
SOFTMAX_STEPS = [create_step("Activationsd", softmax=True), INVERT_STEP, create_step("AsDiscreted", argmax=True)]


class HostBundle:
    """A bundle in the style of MONAI's model zoo, whose network segments the boxes of `write_blobs` by intensity."""

    create_step = staticmethod(create_step)
    invert_step = INVERT_STEP

    def __init__(self, directory, data_directory):
        self.directory = directory
        self.data_directory = data_directory

    def write_files(
        self,
        postprocessing=SOFTMAX_STEPS,
        dropout=0.02,
        channel_names=("background", "dim", "bright"),
        thresholds=(None, 90, 150),
        **config_overrides,
    ):
        layers = [
            {"_target_": "torch.nn.Dropout", "p": dropout},
            {"_target_": "torch.nn.Conv3d", "in_channels": 1, "out_channels": 3, "kernel_size": 1},
        ]
        preprocessing = [
            create_step("LoadImaged", "image", ensure_channel_first=True),
            create_step("Orientationd", "image", axcodes="RAS", labels=None),
            create_step("Spacingd", "image", pixdim=[0.8, 0.8, 1.6]),
        ]
        save_step = create_step("SaveImaged", output_dir="@output_dir", print_log=False)
        config = {
            "imports": ["$import glob", "$import torch"],
            "bundle_root": ".",
            "output_dir": "$@bundle_root + '/eval'",
            "dataset_dir": str(self.data_directory / "images"),
            "layers": layers,
            "network_def": "$torch.nn.Sequential(*@layers)",
            "preprocessing": {"_target_": "Compose", "transforms": preprocessing},
            "datalist": "$sorted(glob.glob(@dataset_dir + '/**/*.nii.gz', recursive=True))",
            "dataset": {
                "_target_": "Dataset",
                "data": "$[{'image': i} for i in @datalist]",
                "transform": "@preprocessing",
            },
            "dataloader": {"_target_": "DataLoader", "dataset": "@dataset", "batch_size": 2},
            "postprocessing": {"_target_": "Compose", "transforms": [*postprocessing, save_step]},
            "handlers": [
                {
                    "_target_": "CheckpointLoader",
                    "load_path": "$@bundle_root + '/model.pt'",
                    "load_dict": {"model": "@network_def"},
                }
            ],
            "evaluator": {
                "_target_": "SupervisedEvaluator",
                "device": "cpu",
                "val_data_loader": "@dataloader",
                "network": "@network_def",
                "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [16] * 3, "sw_batch_size": 2},
                "postprocessing": "@postprocessing",
                "val_handlers": "@handlers",
            },
            "run": ["$@evaluator.run()"],
        }
        outputs = {"pred": {"format": "segmentation", "channel_def": dict(enumerate(channel_names))}}
        (self.directory / "configs").mkdir(parents=True)
        (self.directory / "configs/inference.json").write_text(json.dumps(config | config_overrides))
        (self.directory / "configs/metadata.json").write_text(json.dumps({"network_data_format": {"outputs": outputs}}))
        self.save_weights(self.directory / "model.pt", thresholds)
        return self

    def save_weights(self, path, thresholds):
        """At its threshold a logit exceeds the previous one (softmax, if the first is None) or zero (sigmoid)."""
        network = nn.Sequential(nn.Dropout(), nn.Conv3d(1, 3, 1))
        if thresholds[0] is None:
            gains = [0, 1, 2]
            biases = [0, -thresholds[1], -sum(thresholds[1:])]
        else:
            gains = [1, 1, 1]
            biases = np.negative(thresholds)
        network[1].weight.data.view(3)[:] = torch.tensor(gains) / 10
        network[1].bias.data[:] = torch.tensor(biases) / 10
        torch.save(network.state_dict(), path)

    def attach_overlay(self, *arguments):
        main(["attach", str(self.directory), "--passes", "4", *map(str, arguments)])

    def run(self, output_name, with_overlay=True, **settings):
        """Run the bundle, and return its output directory."""
        config_files = [str(self.directory / "configs/inference.json")]
        if with_overlay:
            config_files.append(str(self.directory / "configs/uncertainty.json"))
            settings = {"report": False, "previews": False, "progress": False} | settings
        output_directory = self.directory.parent / output_name
        monai.bundle.run(
            config_file=config_files, bundle_root=str(self.directory), output_dir=str(output_directory), **settings
        )
        return output_directory


@pytest.fixture
def host(tmp_path, write_blobs):
    return HostBundle(tmp_path / "host", write_blobs(tmp_path / "data", 3, (14, 18, 12), values=(1, 2), affine=AFFINE))
