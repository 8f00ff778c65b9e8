"""Which labelled cases the evaluate config runs on."""

import json

import pytest

from sigmadice.bundle import loading
from sigmadice.bundle.record import save_trained_bundle
from sigmadice.bundle.template import write_bundle
from sigmadice.bundle.training_data import TrainingData
from sigmadice.networks import UNet


@pytest.fixture(scope="module")
def data(tmp_path_factory, write_blobs):
    return TrainingData(str(write_blobs(tmp_path_factory.mktemp("data"), 24)))


@pytest.fixture
def bundle(tmp_path, data):
    """A bundle with the record of a training on `data`."""
    write_bundle("unet", tmp_path / "bundle", {})
    network = UNet(2, 1, 1, data.plan.features, data.plan.strides)
    save_trained_bundle(tmp_path / "bundle", network, data.plan, data.training_metadata, data.get_split_digests())
    return tmp_path / "bundle"


@pytest.mark.parametrize(
    ("calibration_parts", "part", "expected_parts", "expected_note"),
    [
        ([], None, ["validation", "test"], "trained or calibrated on"),
        (["validation"], None, ["test"], "--part untrained"),
        (["validation"], "untrained", ["validation", "test"], "that the bundle trained on"),
        (["validation"], "validation", ["validation"], ""),
        (["validation", "test"], None, ["validation", "test"], "none tests the calibration"),
        (["test"], "test", ["test"], "none tests the calibration"),
    ],
)
def test_labelled_run_can_be_repeated_after_calibration(
    bundle, data, monkeypatch, calibration_parts, part, expected_parts, expected_note
):
    digests = {digest for name in calibration_parts for digest in data.get_split_digests()[name]}
    monkeypatch.setattr(loading, "read_calibration_digests", lambda _: digests)
    listing = loading.labelled_cases(data.dataset_dir, str(bundle), data.plan, part, (), None)
    expected = {sample.name for name in expected_parts for sample in getattr(data.parts, name)}
    assert {entry.name for entry in listing.entries} == expected
    assert expected_note in " ".join(listing.notes)


@pytest.mark.parametrize("part", [None, "untrained"])
def test_training_cases_are_never_evaluated(bundle, data, part):
    digests = [digest for part_digests in data.get_split_digests().values() for digest in part_digests]
    (bundle / "models/digests.json").write_text(json.dumps({"train": digests, "validation": [], "test": []}))
    with pytest.raises(SystemExit, match="has no case that the bundle did not train on"):
        loading.labelled_cases(data.dataset_dir, str(bundle), data.plan, part, (), None)
