"""`sigmadice nnunet predict` on models with hand-set weights, compared with nnU-Net's own predictor."""

import json
import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch

from sigmadice.data.loading import create_image_source, load_image
from sigmadice.runs.maps import QUANTIZATION_STEP

PERMUTED_AFFINE = np.array([[0, 0, -2.0, 9], [1.2, 0, 0, -4], [0, -0.8, 0, 7], [0, 0, 0, 1]])
REGIONS = {"labels": {"background": 0, "whole": [1, 2], "core": 2}, "regions_class_order": [1, 2]}
SHAPE = (22, 27, 12)
SETUPS = {
    "resampled": (SHAPE, PERMUTED_AFFINE, {"spacing": (1.3, 0.6, 0.9)}),
    "transposed": (SHAPE, PERMUTED_AFFINE, {"transpose": (2, 0, 1), "spacing": (0.9, 1.3, 0.6), "reader": "NibabelIO"}),
    "reoriented by nibabel": (SHAPE, PERMUTED_AFFINE, {"reader": "NibabelIOWithReorient", "spacing": (0.8, 1.2, 2)}),
    "reoriented by ITK": (SHAPE, PERMUTED_AFFINE, {"reader": "SimpleITKIOWithReorient", "spacing": (0.8, 1.2, 2)}),
    "slices": (SHAPE, PERMUTED_AFFINE, {"patch_size": (16, 32), "spacing": (0.6, 0.9)}),
    "PNG": (
        (22, 27),
        None,
        {"patch_size": (16, 16), "spacing": (1, 1), "reader": "NaturalImage2DIO", "file_ending": ".png"},
    ),
    "2D NIfTI": ((22, 27), np.diag([2.0, 1, 1, 1]), {"patch_size": (16, 16), "spacing": (1, 1)}),
    "regions": (SHAPE, np.eye(4), REGIONS),
    "cascade": (SHAPE, np.eye(4), {"previous_stage": "3d_lowres"}),
}


def read_pixels(path):
    return load_image(create_image_source(path)).array[0]


def create_nnunet_predictor(model, folds=(0, 1), **options):
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False, **options)
    predictor.initialize_from_trained_model_folder(str(model), folds)
    return predictor


@pytest.fixture
def raw_directory(write_raw):
    return write_raw(4, SHAPE, np.eye(4))


@pytest.mark.parametrize("setup", SETUPS)
def test_masks_equal_nnunets_and_maps_align_with_them(setup, write_model, write_raw, predict, tmp_path):
    shape, affine, options = SETUPS[setup]
    model = write_model(**options)
    raw_directory = write_raw(1, shape, affine)
    actual_directory = tmp_path / "actual"
    expected_directory = tmp_path / "expected"
    cascade_options = ["-prev_stage_predictions", raw_directory / "labelsTr"] if setup == "cascade" else []
    results = predict(
        model,
        raw_directory / "imagesTr",
        actual_directory,
        "--labels",
        raw_directory / "labelsTr",
        "--save_probabilities",
        *cascade_options,
    )
    (image,) = (raw_directory / "imagesTr").iterdir()
    (label,) = (raw_directory / "labelsTr").iterdir()
    previous_stage = str(raw_directory / "labelsTr") if cascade_options else None
    expected_directory.mkdir()
    create_nnunet_predictor(model).predict_from_files_sequential(
        [[str(image)]], str(expected_directory), True, True, previous_stage
    )
    mask = read_pixels(expected_directory / label.name)
    truth = read_pixels(label)
    assert np.array_equal(read_pixels(actual_directory / label.name), mask)
    saved, expected = (
        np.load(directory / "case00.npz")["probabilities"] for directory in (actual_directory, expected_directory)
    )
    assert saved == pytest.approx(expected, abs=2**-22)  # The last bit of a softmax depends on the number of threads.
    assert np.array_equal(read_pixels(next(actual_directory.glob("maps/case00/mask.*"))), mask)
    values = {"whole": [1, 2], "core": [2], "dim": [1], "bright": [2]}
    for row in results.to_dict("records"):
        predicted_mask = np.isin(mask, values[row["class"]])
        label_mask = np.isin(truth, values[row["class"]])
        assert row["dice"] == pytest.approx(
            2 * (predicted_mask & label_mask).sum() / (predicted_mask.sum() + label_mask.sum())
        )
        probable_mask = read_pixels(actual_directory / f"maps/case00/probability_{row['class']}.nii.gz") > 0.5
        # One voxel's shift would leave a box of six a Dice of at most 5/6.
        assert 2 * (predicted_mask & probable_mask).sum() / (predicted_mask.sum() + probable_mask.sum()) > 0.9


@pytest.mark.parametrize("max_memory_bytes", [2**32, 0])
def test_draws_are_each_fold_on_each_mirrored_image(
    max_memory_bytes, write_model, raw_directory, predict, tmp_path, monkeypatch
):
    monkeypatch.setattr("sigmadice.nnunet.windows.MAX_MEMORY_BYTES", max_memory_bytes)
    model = write_model(patch_size=(16, 32, 32))
    image = nibabel.load(raw_directory / "imagesTr/case00_0000.nii.gz").get_fdata(dtype=np.float32)[2:, :-3]
    draws = []
    for fold in (0, 1):
        weights = torch.load(model / f"fold_{fold}/checkpoint_final.pth")["network_weights"].values()
        for axes in ([], [1], [2], [3], [1, 2], [1, 3], [2, 3], [1, 2, 3]):
            logits = torch.conv3d(torch.tensor(image.T.copy())[None].flip(axes), *weights, padding=1).flip(axes)
            draws.append(logits.softmax(0).numpy()[1].T)
    results = predict(model, raw_directory / "imagesTr", tmp_path / "out")
    for name, expected in (("probability", np.mean(draws, 0)), ("variance", np.var(draws, 0, ddof=1))):
        assert read_pixels(tmp_path / f"out/maps/case00/{name}_dim.nii.gz")[2:, :-3] == pytest.approx(
            expected, abs=QUANTIZATION_STEP
        )
    assert set(results["sampler"]) == {"ensemble+mirror"}
    assert (results["epistemic"] > 0).all()


def test_single_fold_has_blank_epistemic_and_nonzero_spread(write_model, raw_directory, predict, tmp_path):
    model = write_model()
    for options, sampler in (([], "mirror"), (["--disable_tta", "--passes", 3], "tta")):
        results = predict(model, raw_directory / "imagesTr", tmp_path / sampler, "-f", 1, *options)
        assert set(results["sampler"]) == {sampler}
        assert results["epistemic"].isna().all()
        assert results["agreement"].between(0.3, 1).all() and results["agreement"].min() < 1


def test_partitioned_and_resumed_run_equals_the_full_run(write_model, raw_directory, predict, tmp_path):
    model = write_model()
    labels = ["--labels", raw_directory / "labelsTr"]
    (raw_directory / "patients.csv").write_text(
        "case,patient,site,birth date\n" + "".join(f"case0{index},p{index // 2},s,1\n" for index in range(4))
    )
    full_results = predict(model, raw_directory / "imagesTr", tmp_path / "whole", *labels, "-npp", 0, "-nps", 0)
    assert set(full_results["patient"]) == {"p0", "p1"} and "site" in full_results and "birth_date" not in full_results
    output_directory = tmp_path / "parts"
    partition_results = predict(
        model, raw_directory / "imagesTr", output_directory, *labels, "-num_parts", 2, "-part_id", 1
    )
    assert set(partition_results["case"]) == {"case01", "case03"}
    modification_time = (output_directory / "case01.nii.gz").stat().st_mtime_ns
    predict(model, raw_directory / "imagesTr", output_directory, *labels, "--continue_prediction")
    assert (output_directory / "case01.nii.gz").stat().st_mtime_ns == modification_time
    for table in ("results", "passes", "lesions", "slices", "reliability"):
        pd.testing.assert_frame_equal(
            *(pd.read_csv(directory / f"{table}.csv") for directory in (output_directory, tmp_path / "whole"))
        )
    assert set(
        predict(model, raw_directory / "imagesTr", output_directory, "--continue_prediction", "-f", 0)["sampler"]
    ) == {"mirror"}


def test_invalid_cases_fail_and_the_others_finish(write_model, raw_directory, predict, tmp_path):
    (raw_directory / "imagesTr/case01_0000.nii.gz").write_bytes(b"not an image")
    shutil.copy(raw_directory / "imagesTr/case02_0000.nii.gz", raw_directory / "imagesTr/case02_0001.nii.gz")
    with pytest.raises(SystemExit, match=r"(?s)2 case\(s\) failed.*case02_0000.nii.gz: the model takes the channels"):
        predict(write_model(), raw_directory / "imagesTr", tmp_path / "out")
    assert set(pd.read_csv(tmp_path / "out/results.csv")["case"]) == {"case00", "case03"}
    assert [path.name for path in sorted(tmp_path.glob("out/*.nii.gz"))] == ["case00.nii.gz", "case03.nii.gz"]


def test_rerun_keeps_foreign_masks_and_removes_its_own(write_model, raw_directory, predict, tmp_path):
    model = write_model()
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    (output_directory / "case03.nii.gz").write_bytes(b"foreign")
    with pytest.raises(SystemExit, match=r"case03\.nii\.gz: already exists"):
        predict(model, raw_directory / "imagesTr", output_directory)
    for name in ("case02", "case03"):
        (raw_directory / f"imagesTr/{name}_0000.nii.gz").unlink()
    predict(model, raw_directory / "imagesTr", output_directory, "--no-maps")
    (raw_directory / "imagesTr/case01_0000.nii.gz").unlink()
    predict(model, raw_directory / "imagesTr", output_directory, "--no-maps", "--continue_prediction")
    assert sorted(path.name for path in output_directory.glob("*.nii.gz")) == ["case00.nii.gz", "case03.nii.gz"]
    assert (output_directory / "case03.nii.gz").read_bytes() == b"foreign"


def test_rerun_with_only_failures_keeps_the_earlier_run(write_model, raw_directory, predict, tmp_path):
    model = write_model()
    output_directory = tmp_path / "out"
    predict(model, raw_directory / "imagesTr", output_directory, "--no-maps")
    paths = [output_directory / name for name in ("results.csv", "case00.nii.gz", "dataset.json")]
    expected = [path.read_bytes() for path in paths]
    (tmp_path / "corrupt").mkdir()
    (tmp_path / "corrupt/case00_0000.nii.gz").write_bytes(b"not an image")
    with pytest.raises(SystemExit, match="none succeeded"):
        predict(model, tmp_path / "corrupt", output_directory, "--no-maps")
    assert [path.read_bytes() for path in paths] == expected


def test_label_with_ignored_voxels_is_not_scored(write_model, raw_directory, predict, tmp_path):
    label = nibabel.load(raw_directory / "labelsTr/case00.nii.gz")
    array = label.get_fdata().astype("uint8")
    array[..., 0] = 3
    nibabel.Nifti1Image(array, label.affine).to_filename(label.get_filename())
    model = write_model(labels={"background": 0, "dim": 1, "bright": 2, "ignore": 3})
    results = predict(model, raw_directory / "imagesTr", tmp_path / "out", "--labels", raw_directory / "labelsTr")
    assert set(results.loc[results["dice"].isna(), "case"]) == {"case00"}
    assert "to be ignored: 1." in json.loads((tmp_path / "out/run.json").read_text())["notes"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-f", 0, 3], "fold_3/checkpoint_final.pth: no such file"),
        (["-f", 0, 0], "listed twice"),
        (["-chk", "checkpoint_best.pth"], "no fold has a checkpoint_best.pth"),
        (["--sampler", "dropout"], "has no dropout"),
        (["-f", 0, "--disable_tta", "--sampler", "folds"], "shows no uncertainty"),
        (["--acceptable", 0.8], "needs a calibration"),
        (["-prev_stage_predictions", "."], "is no cascade"),
        (["-m", "."], "not a trained nnU-Net model"),
        (["--labels", "out"], "out: no such directory"),
        (["-o", "raw/imagesTr"], "would be overwritten"),
    ],
)
def test_invalid_options_give_one_line_and_no_output(
    options, message, write_model, raw_directory, predict, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message) as error:
        predict(write_model(), raw_directory / "imagesTr", tmp_path / "out", *options)
    assert "\n" not in str(error.value)
    assert not (tmp_path / "out").exists()
