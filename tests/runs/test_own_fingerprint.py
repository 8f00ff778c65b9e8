"""Calibrations store the fingerprint, so that of sigmadice's own bundles must survive any refactoring of its classes.

If a test here fails, every stored calibration has become stale, or has lost its binding to a setting. Fix the code,
usually a `get_fingerprint_settings` method, and not the expected values. New keys are harmless.
"""

import json
import tarfile
from pathlib import Path

import monai.bundle
import pytest
from monai.inferers import SlidingWindowInferer
from torch import nn

from sigmadice.inferers import UncertaintyInferer
from sigmadice.networks import SDEUNet, UNet
from sigmadice.runs.introspection import describe_network, describe_object

ARCHIVE_PATH = Path(__file__).parents[1] / "golden/format1.tar.xz"
DATASET_BY_BUNDLE = {"unet": "data/ct_test", "sde_unet": "data/png_test"}
COMMON_ENTRIES = {
    "deliver": "mean",
    "activation": "sigmoid",
    "class_name.channel_0": "#6b86b273ff34",
    "network.hooks": "None",
    "preprocessing": "[Preprocessd]",
    "preprocessing.Preprocessd.keys": "image",
    "preprocessing.Preprocessd.plan": "Plan",
    "dataset": "[]",
    "collate_fn": "default",
    "prepare_batch": "default_prepare_batch",
    "inferer": "PatchInferer",
    "inferer.overlap": "0.25",
    "inferer.plan": "Plan",
    "postprocessing": "[Activationsd, AsDiscreted]",
    "evaluator_postprocessing": "[]",
}
ENTRIES_BY_BUNDLE = {
    "unet": {
        "weights": "83b1b83d2bdb898b725d372a64434a80605f52c66ba408f1241dcedcbce155a7",
        "threshold": "0.5",
        "network.layers": "#0bfeffd397c6",
        "network.Conv3d.stride": "[1, 1, 1], [2, 2, 1]",
        "network.Conv3d.padding": "[0, 0, 0], [1, 1, 1]",
        "network.BatchNorm3d.eps": "1e-05",
        "network.Dropout.p": "0.4",
    },
    "sde_unet": {
        "weights": "10338ebf1b774301f4a17d06a307ea429cacddf803dea8367856a123998d169f",
        "threshold": "0.4",
        "network.layers": "#bd3c2f3e986e",
        "network.SDEUNet.draws": "32",
        "network.Conv2d.stride": "[1, 1], [2, 2]",
        "network.Conv2d.padding": "[0, 0], [1, 1]",
        "network.BatchNorm2d.eps": "1e-05",
    },
}
COMMON_PLAN = {
    "in_channels": "1",
    "classes": "[[#6b86b273ff34, 1]]",
    "activation": "sigmoid",
    "features": "[8, 8]",
    "crop": "None",
    "find_breast": "False",
    "channel_windows": "None",
}
PLAN_BY_BUNDLE = {
    "unet": {
        "image_dims": "3",
        "spatial_dims": "3",
        "threshold": "0.5",
        "spacing": "[1, 1, 2]",
        "window": "[63.79544, 235.3996, 153.0672, 19.69978]",
        "patch_size": "[12, 12, 8]",
        "strides": "[[2, 2, 1]]",
    },
    "sde_unet": {
        "image_dims": "2",
        "spatial_dims": "2",
        "threshold": "0.4",
        "spacing": "None",
        "window": "None",
        "patch_size": "[24, 24]",
        "strides": "[[2, 2]]",
    },
}


@pytest.mark.parametrize("bundle_name", DATASET_BY_BUNDLE)
def test_own_bundle_has_the_pinned_fingerprint(bundle_name, tmp_path):
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(tmp_path, filter="data")
    monai.bundle.run(
        config_file=str(tmp_path / bundle_name / "configs/inference.json"),
        bundle_root=str(tmp_path / bundle_name),
        dataset_dir=str(tmp_path / DATASET_BY_BUNDLE[bundle_name]),
        output_dir=str(tmp_path / "output"),
        limit=1,
        passes=4,
        **dict.fromkeys(("maps", "previews", "report", "progress"), False),
    )
    fingerprint = json.loads((tmp_path / "output/run.json").read_text())["fingerprint"]
    expected = COMMON_ENTRIES | ENTRIES_BY_BUNDLE[bundle_name]
    for name, text in (COMMON_PLAN | PLAN_BY_BUNDLE[bundle_name]).items():
        expected[f"preprocessing.Preprocessd.plan.{name}"] = text
        expected[f"inferer.plan.{name}"] = text
    assert {key: fingerprint.get(key) for key in expected} == expected


@pytest.mark.parametrize("network_class", [UNet, SDEUNet])
def test_internal_attributes_and_class_names_change_nothing(network_class):
    network = network_class(2, 1, 1, [4, 8], [[2, 2]])
    expected = dict(describe_network("network", network))
    network.new_attribute = 3
    network.new_container = nn.ModuleList([nn.Identity()])
    block = network.decoder[0]
    block.__class__ = type("RenamedBlock", (type(block),), {"__module__": type(block).__module__})
    assert dict(describe_network("network", network)) == expected


def test_uncertainty_inferer_is_described_by_the_inferer_that_it_wraps():
    inferer = UncertaintyInferer(SlidingWindowInferer(8, overlap=0.5))
    assert dict(describe_object("inferer", inferer))["inferer.inferer.overlap"] == "0.5"
