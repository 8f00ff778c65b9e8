"""`network_name` and `capacity`: plans that each network accepts, with dropout that gives uncertainty."""

import json
import zipfile
from types import SimpleNamespace

import monai.bundle
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.networks import nets

from sigmadice.bundle.running import resolve_capacity, run_config
from sigmadice.bundle.template import write_bundle
from sigmadice.cli import main
from sigmadice.data.plan import create_plan
from sigmadice.data.samples import Sample
from sigmadice.errors import InputError
from sigmadice.jobs.train_settings import pin_train_settings
from sigmadice.networks import create_network

pytestmark = pytest.mark.filterwarnings("ignore")

MONAI_CLASSES = {"segresnet": nets.SegResNet, "dynunet": nets.DynUNet, "swinunetr": nets.SwinUNETR}
QUIET_SETTINGS = {"progress": False, "threads": 1, "previews": False, "report": False, "device": "cpu"}


def plan_network(name, shape, spacing=None, **options):
    spacing = spacing or (1.0,) * len(shape)
    sample = Sample("a", "a", None, "", "", (1,), shape, spacing, True, "", np.zeros((1, 64)), channel_modalities=("",))
    return create_plan([sample], {"lesion": 1}, network_name=name, **options)


def build_planned_network(name, plan, dropout=0.4):
    arguments = (plan.spatial_dims, plan.in_channels, plan.out_channels, plan.features, plan.strides)
    return create_network(name, *arguments, dropout)


@pytest.mark.slow
@pytest.mark.parametrize("name", MONAI_CLASSES)
@settings(max_examples=4)
@given(
    axes=st.lists(st.tuples(st.integers(3, 600), st.sampled_from([0.5, 1.0, 5.0])), min_size=2, max_size=3),
    capacity=st.sampled_from(["small", "medium", "large"]),
)
def test_network_accepts_its_planned_patch(name, axes, capacity):
    plan = plan_network(name, *zip(*axes, strict=True), capacity=capacity)
    deepest_shape = np.array(plan.patch_size) / np.prod(plan.strides, axis=0)
    assert name == "segresnet" or deepest_shape.prod() > 1  # Instance norm needs two voxels.
    with torch.device("meta" if name != "swinunetr" else "cpu"):  # SwinUNETR's constructor reads tensor values.
        network = build_planned_network(name, plan)
    assert network.to("meta")(torch.zeros(1, 1, *plan.patch_size, device="meta")).shape == (1, 1, *plan.patch_size)


def test_dynunet_keeps_thick_slices_until_the_other_axes_catch_up():
    assert plan_network("dynunet", (96, 96, 16), (1.0, 1.0, 5.0)).strides[:2] == ((2, 2, 1), (2, 2, 1))


@pytest.mark.parametrize(
    ("name", "features", "message"),
    [
        ("segresnet", [8, 8, 8], r"nearest that segresnet has is \[8, 16, 32\]"),
        ("dynunet", [8, 16], "at least 3 levels"),
        ("swinunetr", [20, 40], r"\[24, 24, 48, 96, 192, 384\]"),
    ],
)
def test_impossible_features_are_refused(name, features, message):
    with pytest.raises(InputError, match=message):
        plan_network(name, (64, 64), features=features)


def test_weights_load_into_monai_class_without_our_dropout():
    network = build_planned_network("segresnet", plan_network("segresnet", (32, 32))).eval()
    reference = nets.SegResNet(2, 8, 1, 1).eval()
    reference.load_state_dict(network.state_dict())
    image = torch.randn(1, 1, 32, 32)
    assert torch.equal(network(image), reference(image))


@pytest.mark.slow
@pytest.mark.parametrize("name", MONAI_CLASSES)
def test_network_trains_gives_uncertainty_and_is_packaged(name, tmp_path, write_blobs):
    bundle = tmp_path / "bundle"
    data_directory = write_blobs(tmp_path / "data", 12, (24, 20))
    write_bundle("unet", bundle, {"steps": 24, "batch_size": 4, "postprocess": False, "amp": False, "calibrate": False})
    run_config(bundle, "train", dataset_dir=data_directory, network_name=name, **QUIET_SETTINGS)
    run_config(bundle, "evaluate", dataset_dir=data_directory, output_dir=tmp_path / "run", passes=8, **QUIET_SETTINGS)
    results = pd.read_csv(tmp_path / "run/results.csv")
    assert set(results["sampler"]) == {"dropout"}
    assert results["dice"].mean() > 0.5 and results["epistemic"].max() > 0
    network = monai.bundle.load("bundle", bundle_dir=tmp_path, workflow_type="train", device="cpu")
    assert type(network) is MONAI_CLASSES[name]
    assert json.loads((bundle / "configs/metadata.json").read_text())["sigmadice"]["capacity"] == "small"

    main(["package", str(bundle), "--out", str(tmp_path / "packages"), "--name", "model"])
    with zipfile.ZipFile(next(tmp_path.glob("packages/*.zip"))) as archive:
        card = archive.read("model/docs/README.md").decode()
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    assert f"MONAI's {type(network).__name__} in 2D" in card and f"{parameter_count / 1e6:.3g} M parameters" in card
    assert "| Dropout | rate 0.4 " in card
    assert ("traced" in card) == (name == "swinunetr")


@pytest.mark.parametrize(
    ("memory_gib", "expected"), [(4, "small"), (7.6, "medium"), (15.8, "medium"), (23.6, "large"), (79.2, "large")]
)
def test_auto_capacity_follows_the_memory_of_a_gpu(memory_gib, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=memory_gib * 2**30))
    assert resolve_capacity("auto", torch.device("cuda:0")) == expected
    assert resolve_capacity("auto", torch.device("cpu")) == "small"
    assert resolve_capacity("small", torch.device("cuda:0")) == "small"


def test_jobs_do_not_depend_on_their_worker():
    defaults = {"capacity": "auto", "minutes": None}
    assert pin_train_settings(defaults, {"steps": 5}) == {"steps": 5, "capacity": "small"}
    assert pin_train_settings(defaults, {"capacity": "large"}) == {"capacity": "large"}
    assert pin_train_settings({"steps": 5}, {}) == {}
    with pytest.raises(InputError, match="cannot use 'minutes'"):
        pin_train_settings(defaults, {"minutes": 5})
    with pytest.raises(InputError, match="cannot use 'pretrained'"):
        pin_train_settings({"pretrained": "model"}, {})
