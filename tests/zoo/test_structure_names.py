"""Exclusion of patient-specific structure names from a package."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from sigmadice.data.per_patient_classes import find_per_patient_classes
from sigmadice.errors import InputError
from sigmadice.zoo.contents import copy_package_files
from sigmadice.zoo.structure_names import check_class_names


def test_classes_of_one_patient_are_found():
    samples = [
        SimpleNamespace(patient="HN001", classes=(1, 2, 4, 5)),
        SimpleNamespace(patient="HN002", classes=(1, 4)),
    ]
    assert find_per_patient_classes(samples, {"GTV": 1, "GTV_Lee": 2, "cord_hn002": 4, "5": 5}) == [2, 4]


@pytest.mark.parametrize(
    ("class_name", "training_record"), [("GTV_Lee|GTV_Li", {}), ("GTV_Lee", {"per_patient_classes": [1]})]
)
def test_per_patient_class_name_is_refused_without_being_printed(class_name, training_record):
    with pytest.raises(InputError, match="name of class 1") as raised:
        check_class_names(Path("bundle"), SimpleNamespace(classes={class_name: 1}), training_record)
    assert "Lee" not in str(raised.value)


def test_patterns_and_archived_calibrations_are_not_packaged(tmp_path):
    files = {
        "LICENSE": {},
        "configs/train.json": {"structures": ["GTV=GTV_Lee|GTV_Li?", "Cord"]},
        "models/digests.json": {"format": 1, "train": []},
        "models/replaced_calibrations/1.json": {},
    }
    for name, content in files.items():
        (tmp_path / "bundle" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "bundle" / name).write_text(json.dumps(content))
    copy_package_files(tmp_path / "bundle", tmp_path / "package", {})
    assert json.loads((tmp_path / "package/configs/train.json").read_text()) == {"structures": ["GTV?", "Cord"]}
    assert [path.name for path in (tmp_path / "package/models").iterdir()] == ["digests.json"]
