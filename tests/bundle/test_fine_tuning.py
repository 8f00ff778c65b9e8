"""`pretrained`: which tensors are loaded, how classes are matched, and which patients stay held out."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from sigmadice.bundle.record import read_digests, read_plan, read_record
from sigmadice.bundle.running import run_config
from sigmadice.bundle.template import write_bundle
from sigmadice.data.plan import create_plan
from sigmadice.data.samples import Sample, index_dataset
from sigmadice.errors import InputError
from sigmadice.networks import SDEUNet, create_network
from sigmadice.networks.weight_transfer import transfer_weights

QUIET_SETTINGS = {"progress": False, "threads": 1, "previews": False, "report": False, "device": "cpu"}
TRAIN_SETTINGS = {"steps": 2, "batch_size": 2, "amp": False, "calibrate": False, "average": 0} | QUIET_SETTINGS
SAMPLE = Sample("a", "a", None, "", "", (1,), (16, 16), (1.0, 1.0), True, "CT", np.linspace(0, 100, 64)[None])
SAMPLE = replace(SAMPLE, channel_modalities=("CT",))


def build_network(name, class_names):
    plan = create_plan([SAMPLE], {name: value for value, name in enumerate(class_names, 1)}, features=[4, 8, 16])
    arguments = (2, 1, plan.out_channels, plan.features, plan.strides)
    network = SDEUNet(*arguments, rank=2) if name == "sde" else create_network(name, *arguments, 0.4)
    return network.eval(), plan


def compute_log_odds(network, plan, class_name, image):
    """Return a class's logit relative to the background."""
    logits = network(image)
    if plan.activation == "softmax":
        logits = logits[:, 1:] - logits[:, :1]
    return logits[:, list(plan.classes).index(class_name)]


def train_bundle(directory, data_directory, template="unet", **settings):
    write_bundle(template, directory, TRAIN_SETTINGS)
    run_config(directory, "train", dataset_dir=data_directory, **settings)
    return directory


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory, write_blobs):
    return write_blobs(tmp_path_factory.mktemp("data"), 24, (16, 16))


@pytest.fixture(scope="module")
def source_bundle(tmp_path_factory, data_directory):
    return train_bundle(tmp_path_factory.mktemp("source") / "bundle", data_directory, features=[4, 6])


@pytest.mark.parametrize("name", ["unet", "segresnet", "dynunet", "sde"])
@pytest.mark.parametrize(
    ("source_classes", "classes"),
    [
        (["Left_Lung", "heart"], ["heart", "left lung"]),
        (["heart", "Left_Lung"], ["left lung"]),
        (["Left_Lung"], ["cord", "left lung", "heart"]),
    ],
)
def test_class_keeps_its_logits_at_any_index(name, source_classes, classes):
    torch.manual_seed(0)
    source, source_plan = build_network(name, source_classes)
    network, plan = build_network(name, classes)
    report = transfer_weights(network, plan, source.state_dict(), source_plan)
    image = torch.randn(2, 1, 16, 16)
    expected = compute_log_odds(source, source_plan, "Left_Lung", image)
    torch.testing.assert_close(compute_log_odds(network, plan, "left lung", image), expected, atol=1e-5, rtol=1e-4)
    assert "left lung" in report.classes and "cord" not in report.classes
    assert sorted(report.loaded + report.loaded_by_class) == sorted(network.state_dict())
    if name == "sde":
        diffusion_maps = [
            model.outlines.maps.weight[len(names) :].unflatten(0, (2, -1))[:, index]
            for model, names, index in (
                (source, source_classes, source_classes.index("Left_Lung")),
                (network, classes, classes.index("left lung")),
            )
        ]
        assert torch.equal(*diffusion_maps)


def test_output_layer_of_another_class_is_not_loaded_though_its_shape_fits():
    source, source_plan = build_network("unet", ["liver"])
    network, plan = build_network("unet", ["spleen"])
    expected = network.head.weight.clone()
    report = transfer_weights(network, plan, source.state_dict() | {"extra": torch.zeros(1)}, source_plan)
    assert (report.initialized, report.unused, report.classes) == (["head.weight", "head.bias"], ["extra"], [])
    assert torch.equal(network.head.weight, expected)


def test_plan_keeps_the_pretrained_network_spacing_and_scale():
    source_plan = create_plan([SAMPLE], {"liver": 1}, features=[4, 6])
    bone_sample = replace(SAMPLE, shape=(90, 90), spacing=(0.5, 0.5), intensities=np.linspace(400, 900, 64)[None])
    plan = create_plan([bone_sample], {"bone": 1}, capacity="large", pretrained_plan=source_plan)
    assert (plan.features, plan.strides, plan.spacing, plan.patch_size) == ((4, 6), ((2, 2),), (1, 1), (46, 46))
    assert plan.window[2:] == source_plan.window[2:] and plan.window[0] < 0 and plan.window[1] > 900
    with pytest.raises(InputError, match=r"features is \[8, 8\], but that of the pretrained model is \[4, 6\]"):
        create_plan([SAMPLE], {"bone": 1}, features=[8, 8], pretrained_plan=source_plan)
    with pytest.raises(InputError, match="the channel count is 2"):
        create_plan([replace(SAMPLE, intensities=np.zeros((2, 64)))], {"bone": 1}, pretrained_plan=source_plan)


def test_patients_of_the_pretrained_model_are_not_evaluated(source_bundle, data_directory, tmp_path):
    bundle = train_bundle(tmp_path / "bundle", data_directory, pretrained=source_bundle, split=4, learning_rate=1e-9)
    source_weights, weights = (torch.load(path / "models/model.pt") for path in (source_bundle, bundle))
    torch.testing.assert_close(weights["head.weight"], source_weights["head.weight"])
    assert read_plan(bundle).features == (4, 6)
    entry = read_record(bundle)["pretrained"]
    assert entry["loaded"] == list(weights) and entry["has_patient_record"]
    assert source_bundle.parent.name not in (bundle / "configs/metadata.json").read_text()

    samples = index_dataset(data_directory, None, "include").samples
    reference = train_bundle(tmp_path / "reference", data_directory, split=4, features=[4, 6])
    source_patients, own_patients = (
        {sample.patient for sample in samples if sample.digest in read_digests(path)["train"]}
        for path in (source_bundle, reference)
    )
    assert source_patients - own_patients
    expected = {sample.name for sample in samples if sample.patient not in source_patients | own_patients}
    run_config(bundle, "evaluate", dataset_dir=data_directory, output_dir=tmp_path / "run", passes=2, **QUIET_SETTINGS)
    assert set(pd.read_csv(tmp_path / "run/results.csv")["case"]) == expected
    digests = read_digests(bundle)
    assert not digests["train"] & (digests["validation"] | digests["test"])


def test_weights_file_has_no_classes_and_no_patient_record(source_bundle, data_directory, tmp_path):
    weights = torch.load(source_bundle / "models/model.pt")
    path = tmp_path / "weights.pt"
    torch.save({"state_dict": {f"module.{name}": tensor for name, tensor in weights.items()}}, path)
    with pytest.raises(SystemExit, match=r"weights.pt: encoder.0.0.weight has shape \[4, 1, 3, 3\], but .*\[8, 1, 3"):
        train_bundle(tmp_path / "refused", data_directory, pretrained=path)
    bundle = train_bundle(tmp_path / "bundle", data_directory, pretrained=path, features=[4, 6])
    assert read_record(bundle)["pretrained"]["initialized"] == ["head.weight", "head.bias"]

    descendant = train_bundle(tmp_path / "descendant", data_directory, pretrained=bundle / "models/model.pt")
    entry = read_record(descendant)["pretrained"]
    assert not entry["initialized"] and not entry["has_patient_record"]
    run_config(
        descendant, "evaluate", dataset_dir=data_directory, output_dir=tmp_path / "run", limit=1, **QUIET_SETTINGS
    )
    assert any(
        "pretrained model are unknown" in note for note in json.loads((tmp_path / "run/run.json").read_text())["notes"]
    )


@pytest.mark.slow
def test_sde_bundle_is_fine_tuned_only_from_an_sde_bundle(source_bundle, data_directory, tmp_path):
    with pytest.raises(SystemExit, match=r"no tensor encoder.0.entry.0.weight.* network_name unet"):
        train_bundle(tmp_path / "refused", data_directory, "sde_unet", pretrained=source_bundle)
    with pytest.raises(SystemExit, match=r"model\.pt: no such file"):
        train_bundle(tmp_path / "missing", data_directory, "sde_unet", pretrained=tmp_path / "refused")
    source = train_bundle(tmp_path / "source", data_directory, "sde_unet", features=[4, 6])
    bundle = train_bundle(tmp_path / "bundle", data_directory, "sde_unet", pretrained=source)
    assert read_record(bundle)["pretrained"]["loaded"] == list(torch.load(source / "models/model.pt"))
