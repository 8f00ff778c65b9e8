"""`sigmadice nnunet calibrate`, on models with hand-set weights."""

import json

import numpy as np
import pandas as pd
import pytest

from sigmadice.cli import main

CASE_NAMES = [f"case{number:02}" for number in range(20)]


@pytest.fixture
def raw_directory(write_raw):
    raw_directory = write_raw(len(CASE_NAMES), (14, 15, 10), np.eye(4))
    pd.DataFrame({"case": CASE_NAMES, "patient": [f"p{index // 2}" for index in range(20)]}).to_csv(
        raw_directory / "patients.csv", index=False
    )
    return raw_directory


@pytest.fixture
def model_directory(write_model):
    return write_model()


def write_validation_masks(model_directory, *folds):
    for fold, names in enumerate(folds):
        (model_directory / f"fold_{fold}/validation").mkdir()
        for name in names:
            (model_directory / f"fold_{fold}/validation/{name}.nii.gz").touch()


def run_calibrate(model_directory, *options):
    main(["nnunet", "calibrate", "-m", str(model_directory), "-device", "cpu", "--level", "0.7", *map(str, options)])
    return json.loads((model_directory / "models/review_calibration.json").read_text())


def test_each_case_uses_only_folds_that_held_out_its_patient(model_directory, raw_directory, predict, tmp_path):
    write_validation_masks(model_directory, CASE_NAMES[:9], CASE_NAMES[9:])
    stored = run_calibrate(
        model_directory, "--raw", raw_directory, "--out", tmp_path / "cross_validation", "--acceptable", 0.5
    )
    cross_validated = pd.read_csv(tmp_path / "cross_validation/results.csv").set_index(["case", "class"]).sort_index()
    assert (stored["cases"], stored["patients"]) == (18, 9)  # The images of p4 are in different folds.
    for fold, names in enumerate((CASE_NAMES[:8], CASE_NAMES[10:])):
        options = ["--labels", raw_directory / "labelsTr", "-f", fold, "--no-maps"]
        single_fold = predict(model_directory, raw_directory / "imagesTr", tmp_path / str(fold), *options).set_index(
            ["case", "class"]
        )
        columns = ["dice", "agreement", "sigma_dice"]
        pd.testing.assert_frame_equal(cross_validated.loc[names, columns], single_fold.loc[names, columns])
        assert "dice_lower" not in single_fold
    all_folds = predict(model_directory, raw_directory / "imagesTr", tmp_path / "both", "-f", 1, 0, "--no-maps")
    assert all_folds[["dice_predicted", "dice_lower"]].notna().all(axis=None)
    report = (tmp_path / "both/report.html").read_text()
    assert "no guarantee" in report and "trained on the same patient: 2." in report and "too good: 20." in report
    recalibrated = run_calibrate(model_directory, "--run", tmp_path / "cross_validation", "--acceptable", 0.5)
    assert recalibrated == stored


def test_patients_held_out_by_all_folds_calibrate_the_full_ensemble(
    model_directory, raw_directory, predict, tmp_path, capsys
):
    write_validation_masks(model_directory, CASE_NAMES[:16], CASE_NAMES[:16])
    run_calibrate(model_directory, "--raw", raw_directory, "--out", tmp_path / "cross_validation")
    assert set(pd.read_csv(tmp_path / "cross_validation/results.csv")["sampler"]) == {"ensemble+mirror"}
    assert "no guarantee" not in capsys.readouterr().out


def test_run_must_have_new_cases_and_the_same_folds(model_directory, raw_directory, predict, tmp_path):
    predict(
        model_directory,
        raw_directory / "imagesTr",
        tmp_path / "run",
        "--labels",
        raw_directory / "labelsTr",
        "--no-maps",
    )
    assert run_calibrate(model_directory, "--run", tmp_path / "run")["patients"] == 10
    with pytest.raises(SystemExit, match="other folds or weights"):
        run_calibrate(model_directory, "--run", tmp_path / "run", "-f", 0)
    write_validation_masks(model_directory, CASE_NAMES[:2], CASE_NAMES[2:4])
    with pytest.raises(SystemExit, match="a fold trained on 'case00'"):
        run_calibrate(model_directory, "--run", tmp_path / "run")


def test_validation_cases_in_the_training_split_are_excluded(model_directory, raw_directory, tmp_path, monkeypatch):
    write_validation_masks(model_directory, CASE_NAMES, CASE_NAMES)
    (tmp_path / "Dataset900_Boxes").mkdir()
    (tmp_path / "Dataset900_Boxes/splits_final.json").write_text(
        json.dumps([{"train": CASE_NAMES, "val": CASE_NAMES}] * 2)
    )
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path))
    with pytest.raises(SystemExit, match="no fold has validation results"):
        run_calibrate(model_directory, "--raw", raw_directory)
    assert not (model_directory / "models").exists()


@pytest.mark.slow
def test_calibration_is_bound_to_the_step_size(model_directory, raw_directory, predict, tmp_path):
    labels = ["--labels", raw_directory / "labelsTr", "--no-maps"]
    predict(model_directory, raw_directory / "imagesTr", tmp_path / "default", *labels)
    stored = run_calibrate(model_directory, "--run", tmp_path / "default")
    assert "dice_lower" not in predict(
        model_directory, raw_directory / "imagesTr", tmp_path / "other", *labels, "-step_size", 1
    )
    assert "step_size was 0.5 and is 1" in (tmp_path / "other/run.json").read_text()
    assert run_calibrate(model_directory, "--run", tmp_path / "other", "-step_size", 1) == stored
    assert len(list(model_directory.glob("models/calibration_variants/*.json"))) == 1
