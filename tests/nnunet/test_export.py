"""`sigmadice nnunet export`, which needs no nnU-Net installation."""

import json
import sys

import nibabel
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sigmadice.bundle.training_data import TrainingData
from sigmadice.cli import main


@pytest.fixture(scope="module")
def data_directories(tmp_path_factory, write_blobs):
    """The patient data set and the synthetic one."""
    return [write_blobs(tmp_path_factory.mktemp("data"), 24, (20, 24), (2, 5), seed) for seed in (0, 1)]


def run_export(data_directories, output_directory, *options):
    main(
        [
            "nnunet",
            "export",
            *map(str, [data_directories[0], "--synthetic", data_directories[1], "--out", output_directory, *options]),
        ]
    )
    return json.loads((output_directory / "splits_final.json").read_text())


def test_every_fold_trains_on_the_mix(data_directories, tmp_path):
    output_directory = tmp_path / "Dataset501_Mix"
    splits = run_export(data_directories, output_directory, "--p", 50, "--q", 100, "--split", 1)
    data = TrainingData(*map(str, data_directories), p=50, q=100, split=1)
    training_cases = [sample.name for sample in data.mix.patient] + [
        f"synthetic_{sample.name}" for sample in data.mix.synthetic
    ]
    assert splits == [{"train": training_cases, "val": [sample.name for sample in data.parts.validation]}] * 5
    assert {path.name for path in (output_directory / "labelsTs").iterdir()} == {
        f"{sample.name}.nii.gz" for sample in data.parts.test
    }
    description = json.loads((output_directory / "dataset.json").read_text())
    assert description["labels"] == {"background": 0, "2": 1, "5": 2}
    assert (
        description["numTraining"]
        == len(list((output_directory / "imagesTr").iterdir()))
        == len(training_cases + splits[0]["val"])
    )
    name = data.mix.synthetic[0].name
    image, label = (np.array(Image.open(data_directories[1] / part / f"{name}.png")).T for part in ("images", "labels"))
    assert np.array_equal(nibabel.load(output_directory / f"imagesTr/synthetic_{name}_0000.nii.gz").dataobj, image)
    assert np.array_equal(
        nibabel.load(output_directory / f"labelsTr/synthetic_{name}.nii.gz").dataobj, (label == 2) + 2 * (label == 5)
    )


def test_cross_validation_is_by_patient_and_never_on_synthetic_images(data_directories, tmp_path):
    splits = run_export(data_directories, tmp_path / "Dataset502_Folds", "--q", 100, "--cross-validate")
    patient = pd.read_csv(tmp_path / "Dataset502_Folds/patients.csv", index_col="case")["patient"]
    validation_cases = sorted(name for split in splits for name in split["val"])
    assert validation_cases == [sample.name for sample in TrainingData(str(data_directories[0])).parts.train]
    for split in splits:
        assert split["val"] and not set(patient[split["val"]]) & set(patient[split["train"]])
        assert sum(name.startswith("synthetic_") for name in split["train"]) == len(validation_cases)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Mix", [], "named like Dataset501_Name"),
        ("Dataset501_Mix", ["--p", 150], "setting 'p' is 150"),
        ("Dataset501_Mix", ["--p", 0, "--q", 100, "--cross-validate"], "needs 5 patients"),
    ],
)
def test_invalid_export_writes_nothing(name, options, message, data_directories, tmp_path):
    with pytest.raises(SystemExit, match=message):
        run_export(data_directories, tmp_path / name, *options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", [["predict", "-i", "images", "-o", "out"], ["calibrate"]])
def test_missing_nnunet_gives_the_install_command(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "nnunetv2", None)
    with pytest.raises(SystemExit, match=r"^sigmadice: [^\n]*pip install 'sigmadice\[nnunet\]'$"):
        main(["nnunet", *command, "-m", "model"])
