"""A bundle defines its network only in the train config."""

import json
import shutil

import monai.bundle
import pandas as pd
import pytest
import torch
from monai.networks.nets import SegResNet

from sigmadice.bundle.network_definition import serialize_network_definition
from sigmadice.bundle.record import build_network
from sigmadice.bundle.running import run_config
from sigmadice.bundle.template import write_bundle

pytestmark = pytest.mark.filterwarnings("ignore")

QUIET_SETTINGS = {"progress": False, "threads": 1, "previews": False, "report": False}
CUSTOM_NETWORK = {
    "_target_": "SegResNet",
    "spatial_dims": "$@plan.spatial_dims",
    "in_channels": "$@plan.in_channels",
    "out_channels": "$@plan.out_channels",
    "init_filters": "@widths#0",
    "blocks_down": [1, 1],
    "blocks_up": [1],
    "dropout_prob": "@dropout",
}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory, write_blobs):
    return write_blobs(tmp_path_factory.mktemp("data"), 12, (24, 32))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, data_directory):
    """A SegResNet that was trained with an override, and then moved."""
    directory = tmp_path_factory.mktemp("bundles")
    write_bundle("unet", directory / "original", {"steps": 2, "batch_size": 2, "amp": False, "calibrate": False})
    config_path = directory / "original/configs/train.json"
    config = json.loads(config_path.read_text()) | {"widths": [16], "network_def": CUSTOM_NETWORK}
    config_path.write_text(json.dumps(config))
    run_config(directory / "original", "train", dataset_dir=data_directory, dropout=0.25, **QUIET_SETTINGS)
    return shutil.move(directory / "original", directory / "moved")


@pytest.mark.parametrize("config_name", ["evaluate", "inference"])
def test_other_configs_run_the_custom_network(bundle, data_directory, tmp_path, config_name):
    run_config(
        bundle, config_name, dataset_dir=data_directory, output_dir=tmp_path, passes=2, limit=1, **QUIET_SETTINGS
    )
    assert pd.read_csv(tmp_path / "results.csv")["sampler"].tolist() == ["dropout"]


def test_record_keeps_overrides_of_the_training(bundle):
    network = build_network(str(bundle))
    assert isinstance(network, SegResNet)
    assert (network.init_filters, network.dropout_prob) == (16, 0.25)
    assert build_network(str(bundle), dropout_prob=0.5).dropout_prob == 0.5


def test_monai_tools_build_the_network_without_bundle_root(bundle):
    files = {"meta_file": str(bundle / "configs/metadata.json"), "config_file": str(bundle / "configs/inference.json")}
    monai.bundle.verify_net_in_out("network_def", device="cpu", **files)
    expected = torch.load(bundle / "models/model.pt", weights_only=True)
    for workflow_type in ("train", "inference"):
        network = monai.bundle.load(bundle.name, bundle_dir=bundle.parent, workflow_type=workflow_type, device="cpu")
        torch.testing.assert_close(dict(network.state_dict()), expected, atol=0, rtol=0)


def test_definition_has_only_dependencies_and_no_data_paths():
    config = {
        "network_def": "$build(@width, @plan, @data, @dataset_dir)",
        "width": "$2 * @base_width",
        "base_width": 4,
        "steps": 10,
        "plan": "$@data.plan",
        "data": {"structures": ["GTV Smith"]},
        "dataset_dir": "/patients",
    }
    expected = {name: config[name] for name in ("network_def", "width", "base_width")}
    assert json.loads(serialize_network_definition(config)) == expected | {"data": None, "dataset_dir": None}
