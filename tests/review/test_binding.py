"""A calibration applies only to its own pipeline, is never lost, and is never fitted on the model's own masks."""

import json
import shutil
from dataclasses import replace

import monai.bundle
import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from sigmadice.cli import main
from sigmadice.errors import InputError
from sigmadice.review.calibration import StaleCalibrationError, fit_calibration, load_calibration, store_calibration
from sigmadice.review.calibration_files import ARCHIVE_DIRECTORY, DEFAULT_CALIBRATION_PATH, archive_calibrations
from sigmadice.review.flags import flag_cases
from sigmadice.review.label_independence import TIED_VOXELS_COLUMN, check_run_labels

CONFIG = {
    "bundle_root": ".",
    "output_dir": "output",
    "window": 200,
    "network_def": "$torch.nn.Sequential(torch.nn.Conv3d(1, 8, 1), torch.nn.Dropout(0.1), torch.nn.Conv3d(8, 1, 1))",
    "imports": ["$import torch"],
    "preprocessing": {
        "_target_": "Compose",
        "transforms": [
            {"_target_": "LoadImaged", "keys": "image", "ensure_channel_first": True},
            {"_target_": "ScaleIntensityRanged", "keys": "image", "a_min": 0, "a_max": "@window"},
        ],
    },
    "dataset": {"_target_": "Dataset", "data": [], "transform": "@preprocessing"},
    "evaluator": {
        "_target_": "SupervisedEvaluator",
        "device": "cpu",
        "val_data_loader": {"_target_": "DataLoader", "dataset": "@dataset"},
        "network": "@network_def",
        "postprocessing": {"_target_": "AsDiscreted", "keys": "pred", "threshold": 0},
        "val_handlers": [
            {
                "_target_": "CheckpointLoader",
                "load_path": "$@bundle_root + '/models/model.pt'",
                "load_dict": {"model": "@network_def"},
            }
        ],
    },
    "run": ["$@evaluator.run()"],
}


def save_weights(bundle, level):
    """The logit is 8 * (intensity / window - level)."""
    weights = {
        "0.weight": torch.ones(8, 1, 1, 1, 1),
        "0.bias": torch.full([8], -level),
        "2.weight": torch.ones(1, 8, 1, 1, 1),
        "2.bias": torch.zeros(1),
    }
    torch.save(weights, bundle / "models/model.pt")


def run_host(bundle, cases, output_directory, config="inference.json", **settings):
    """Return results.csv and the notes of the run."""
    files = [str(bundle / "configs" / name) for name in (config, "uncertainty.json")]
    settings |= dict.fromkeys(("maps", "previews", "report", "progress"), False)
    monai.bundle.run(
        config_file=files, bundle_root=str(bundle), cases=str(cases), output_dir=str(output_directory), **settings
    )
    notes = json.loads((output_directory / "run.json").read_text())["notes"]
    return pd.read_csv(output_directory / "results.csv"), " ".join(notes)


def run_calibrate(run_directory, bundle):
    main(["calibrate", str(run_directory), "--bundle", str(bundle), "--level", "0.6", "--acceptable", "0.5"])


@pytest.fixture(scope="module")
def calibrated_directory(tmp_path_factory):
    """A directory with a calibrated `host`, its `run`, the labelled `data`, and one `image`."""
    directory = tmp_path_factory.mktemp("binding")
    for name in ("host/configs", "host/models", "data/images", "data/labels", "image"):
        (directory / name).mkdir(parents=True)
    rng = np.random.default_rng(0)
    for index in range(6):
        distance = np.linalg.norm(np.moveaxis(np.indices((16, 16, 16)), 0, -1) - rng.uniform(7, 9, 3), axis=-1) / 5
        image = 200 * 0.5 ** (distance**2) + rng.normal(0, 5, distance.shape)
        for name, array in (("images", image), ("labels", distance < 1)):
            path = directory / f"data/{name}/case{index}.nii"
            nibabel.save(nibabel.Nifti1Image(array.astype(np.float32), np.eye(4)), path)
    shutil.copy(directory / "data/images/case0.nii", directory / "image")
    (directory / "host/configs/inference.json").write_text(json.dumps(CONFIG))
    (directory / "host/configs/metadata.json").write_text("{}")
    save_weights(directory / "host", 0.5)
    main(["attach", str(directory / "host"), "--passes", "2"])
    run_host(directory / "host", directory / "data", directory / "run")
    run_calibrate(directory / "run", directory / "host")
    return directory


@pytest.fixture
def host(calibrated_directory, tmp_path):
    return shutil.copytree(calibrated_directory / "host", tmp_path / "moved")


def test_moved_bundle_with_yaml_config_and_unlabelled_data_keeps_its_calibration(calibrated_directory, host, tmp_path):
    (host / "configs/inference.json").unlink()
    (host / "configs/inference.yaml").write_text(yaml.safe_dump(CONFIG | {"window": 200.0}))
    assert "dice_lower" in run_host(host, calibrated_directory / "image", tmp_path / "output", "inference.yaml")[0]
    assert calibrated_directory.name not in (host / DEFAULT_CALIBRATION_PATH).read_text()


@pytest.mark.parametrize(
    ("override", "cause"), [({"window": 300}, "a_max was 200 and is 300"), ({"tolerance": 5}, "tolerance 2, not 5")]
)
@pytest.mark.slow
def test_override_invalidates_and_its_calibration_keeps_the_default_one(
    calibrated_directory, host, tmp_path, override, cause
):
    results, notes = run_host(host, calibrated_directory / "data", tmp_path / "run", **override)
    assert "dice_lower" not in results and cause in notes
    run_calibrate(tmp_path / "run", host)
    assert (host / DEFAULT_CALIBRATION_PATH).read_bytes() == (
        calibrated_directory / "host" / DEFAULT_CALIBRATION_PATH
    ).read_bytes()
    assert "dice_lower" in run_host(host, calibrated_directory / "image", tmp_path / "output", **override)[0]


@pytest.mark.slow
def test_calibration_after_a_config_change_replaces_and_archives(calibrated_directory, host, tmp_path):
    (host / "configs/inference.json").write_text(json.dumps(CONFIG | {"window": 220}))
    run_host(host, calibrated_directory / "data", tmp_path / "run")
    run_calibrate(tmp_path / "run", host)
    original = (calibrated_directory / "host" / DEFAULT_CALIBRATION_PATH).read_bytes()
    assert [path.read_bytes() for path in (host / ARCHIVE_DIRECTORY).iterdir()] == [original]
    current = (host / DEFAULT_CALIBRATION_PATH).read_bytes()
    run_calibrate(calibrated_directory / "run", host)
    assert (host / DEFAULT_CALIBRATION_PATH).read_bytes() == current != original


def test_run_of_other_weights_is_refused(calibrated_directory, host):
    save_weights(host, 0.6)
    with pytest.raises(SystemExit, match="other weights"):
        run_calibrate(calibrated_directory / "run", host)


def test_attach_keeps_an_edited_overlay(host):
    main(["attach", str(host), "--passes", "3"])
    assert not list(host.glob("configs/*.bak"))
    overlay = host / "configs/uncertainty.json"
    edited = json.dumps(json.loads(overlay.read_text()) | {"tolerance": 7})
    overlay.write_text(edited)
    main(["attach", str(host)])
    assert [path.read_text() for path in host.glob("configs/*.bak")] == [edited]


def test_overlay_without_tolerance_uses_that_of_the_calibration(calibrated_directory, host, tmp_path):
    (host / DEFAULT_CALIBRATION_PATH).write_text(
        json.dumps(json.loads((host / DEFAULT_CALIBRATION_PATH).read_text()) | {"tolerance": 1})
    )
    results, _ = run_host(host, calibrated_directory / "image", tmp_path / "output")
    assert results["dice_lower"].notna().all()
    assert json.loads((tmp_path / "output/run.json").read_text())["tolerance"] == 1


def test_attach_replaces_an_unedited_format_1_overlay_without_backup(host):
    overlay = host / "configs/uncertainty.json"
    overlay.write_text(json.dumps(json.loads(overlay.read_text()) | {"tolerance": 2.0}))
    main(["attach", str(host)])
    assert json.loads(overlay.read_text())["tolerance"] is None
    assert not list(host.glob("configs/*.bak"))


def test_case_whose_label_is_the_own_mask_is_not_scored(calibrated_directory, host, tmp_path):
    data = shutil.copytree(calibrated_directory / "data", tmp_path / "data")
    mask = nibabel.load(data / "images/case1.nii").get_fdata() >= 100
    nibabel.save(nibabel.Nifti1Image(mask.astype(np.uint8), np.eye(4)), data / "labels/case1.nii")
    with pytest.raises(SystemExit, match=r"case1.*identical to the model's own mask"):
        run_host(host, data, tmp_path / "run")
    assert pd.read_csv(tmp_path / "run/results.csv")["dice"].max() < 1


def test_run_of_exact_matches_is_refused_only_with_tied_voxels():
    results = pd.DataFrame({"case": list("abcde"), "label_volume": 50, "dice": 1.0})
    check_run_labels(results, pd.DataFrame({TIED_VOXELS_COLUMN: [0] * 5}))
    check_run_labels(results.assign(dice=[1, 1, 1, 1, 0.9]), pd.DataFrame({TIED_VOXELS_COLUMN: [6] * 5}))
    with pytest.raises(InputError, match="all 5 labels are identical"):
        check_run_labels(results, pd.DataFrame({TIED_VOXELS_COLUMN: [6] * 5}))


def test_calibration_refuses_many_identical_labels_unless_tiny_or_empty(make_run):
    run = make_run(20, max_image_count=1)

    def fit_modified_run(label_volume):
        results = run.results.copy()
        results.loc[:11, ["dice", "label_volume"]] = (1, label_volume)
        return fit_calibration(replace(run, results=results))

    assert fit_modified_run(0).cases == fit_modified_run(5).cases == 20
    with pytest.raises(InputError, match="12 of 20 labels"):
        fit_modified_run(150)


def test_calibration_accepts_exact_matches_of_a_near_perfect_model(make_run):
    run = make_run(20, max_image_count=1)

    def fit_modified_run(other_dice):
        results = run.results.assign(dice=[1] * 16 + [other_dice] * 4)
        return fit_calibration(replace(run, results=results, inputs=run.inputs.assign(**{TIED_VOXELS_COLUMN: 0})))

    assert fit_modified_run(0.99).cases == 20
    for other_dice, message in ((0.8, "16 of 20"), (1, "20 of 20")):
        with pytest.raises(InputError, match=message):
            fit_modified_run(other_dice)


def test_format_1_calibration_is_checked_as_far_as_it_can_be(make_run, bundle):
    run = make_run(15)
    store_calibration(bundle, fit_calibration(run))
    stored = json.loads((bundle / DEFAULT_CALIBRATION_PATH).read_text()) | {"format": 1}
    (bundle / DEFAULT_CALIBRATION_PATH).write_text(
        json.dumps({key: stored[key] for key in stored.keys() - {"tolerance", "fingerprint", "notes"}})
    )
    assert load_calibration(bundle, run.settings | {"tolerance": 2, "fingerprint": {"deliver": "host"}}).format == 1
    with pytest.raises(StaleCalibrationError, match="fast"):
        load_calibration(bundle, run.settings | {"sampler": "dropout (fast)"})
    content = (bundle / DEFAULT_CALIBRATION_PATH).read_bytes()
    assert [path.read_bytes() for path in archive_calibrations(bundle)] == [content]
    assert load_calibration(bundle, run.settings) is None


@pytest.mark.parametrize("has_reference", [True, False])
def test_flags_do_not_depend_on_the_other_cases(make_run, has_reference):
    calibration = fit_calibration(make_run(30), acceptable=0.7)
    calibration = calibration if has_reference else calibration.model_copy(update={"reference": None})
    run = make_run(20, seed=1, max_image_count=1)
    inputs = run.inputs.copy()
    inputs.loc[0, ["modality", "spacing_finest", "spectrum_1_channel2"]] = ("CT", 9, 1)
    inputs.loc[1, inputs.filter(regex="^(spectrum|structure|polarity|blurred)_").columns] = np.nan
    together = flag_cases(run.results, inputs, calibration).set_index("case")
    for index in range(3):
        case_inputs = inputs[index : index + 1].dropna(axis=1)
        alone = flag_cases(run.results[index : index + 1], case_inputs, calibration).iloc[0]
        assert alone["reason"] == together.loc[alone["case"], "reason"]
