"""Listing nnU-Net's directories, which needs no nnU-Net installation."""

import json

import pytest

from sigmadice.errors import InputError
from sigmadice.nnunet.listing import list_cases


def test_label_regions_must_have_the_values_of_the_models_regions(tmp_path):
    for path in (tmp_path / "images/a_0000.nii.gz", tmp_path / "labels/a.nii.gz"):
        path.parent.mkdir()
        path.touch()
    description = {"file_ending": ".nii.gz", "channel_names": {"0": "MR"}, "labels": {"whole": [1, 2], "core": 2}}
    arguments = (tmp_path / "images", tmp_path / "labels", None, description)
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"core": 2, "whole": [2, 1]}}))
    assert [case.name for case in list_cases(*arguments).cases] == ["a"]
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"whole": [1, 2], "core": 1}}))
    with pytest.raises(InputError, match=r"region 'core' has the values \[1\], but the model's has \[2\]"):
        list_cases(*arguments)
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"Whole": 1, "Core": 2}}))
    assert [case.name for case in list_cases(*arguments).cases] == ["a"]
    for labels in ({"spleen": 1, "kidney": 2}, {"liver": [1, 2], "core": 2}):
        (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
        with pytest.raises(InputError, match="has no region 'whole'"):
            list_cases(*arguments)
