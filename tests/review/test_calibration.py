"""The coverage of the calibrated bounds, the calibration file, and `sigmadice calibrate`."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from sigmadice.cli import main
from sigmadice.errors import InputError
from sigmadice.review.bounds import choose_residual_patients
from sigmadice.review.calibration import (
    DEFAULT_CALIBRATION_PATH,
    StaleCalibrationError,
    TooFewPatientsError,
    calibrate_bundle,
    fit_calibration,
    load_calibration,
    read_calibration_digests,
)
from sigmadice.review.evidence import compute_calibration_outcome
from sigmadice.review.flags import describe_rule, flag_cases


def keep_only_dice(run):
    return replace(run, results=run.results.drop(columns=["surface_dice", "hd95"]))


def select_patients(run, patients):
    return replace(run, results=run.results[run.results["patient"].isin(patients)])


@pytest.fixture(scope="module")
def evaluation_run(make_run):
    return make_run(1500, seed=99)


def test_mean_coverage_reaches_level_with_few_patients_and_many_images(make_run, evaluation_run):
    pooled_run = keep_only_dice(make_run(25 * 20, seed=1, max_image_count=8))
    coverages = []
    for patients in pooled_run.results["patient"].unique().reshape(25, 20):
        rows = flag_cases(
            evaluation_run.results, evaluation_run.inputs, fit_calibration(select_patients(pooled_run, patients))
        )
        coverages.append((rows["dice"] >= rows["dice_lower"]).mean())
    assert np.mean(coverages) >= 0.9 - 2 * np.std(coverages, ddof=1) / np.sqrt(len(coverages))


@pytest.mark.parametrize("level", [0.8, 0.95])
def test_coverage_equals_level_with_many_patients(make_run, evaluation_run, level):
    rows = flag_cases(evaluation_run.results, evaluation_run.inputs, fit_calibration(make_run(1000), level=level))
    tolerance = 3 * np.sqrt(level * (1 - level) * (1 / 500 + 1 / 1500))
    assert (rows["dice"] >= rows["dice_lower"]).mean() == pytest.approx(level, abs=tolerance)
    assert (rows["surface_dice"] >= rows["surface_dice_lower"]).mean() == pytest.approx(level, abs=tolerance)
    assert (~(rows["hd95"] > rows["hd95_upper"])).mean() == pytest.approx(level, abs=tolerance)
    assert rows["dice_predicted"].mean() == pytest.approx(rows["dice"].mean(), abs=0.01)


def test_residual_patients_do_not_affect_the_predictor(make_run):
    run = make_run(40)
    is_residual = choose_residual_patients(run.results["patient"], 0.9)
    assert not set(run.results["patient"][is_residual]) & set(run.results["patient"][~is_residual])
    corrupted_run = replace(run, results=run.results.assign(dice=run.results["dice"].mask(is_residual, 0.1)))
    original_bound = fit_calibration(run).bounds["dice"]
    corrupted_bound = fit_calibration(corrupted_run).bounds["dice"]
    assert original_bound.estimator == corrupted_bound.estimator
    assert original_bound.factors.classes["mass"] < corrupted_bound.factors.classes["mass"]


def test_stored_trials_estimate_the_clearance_and_error_rates(make_run, evaluation_run):
    calibration = fit_calibration(keep_only_dice(make_run(600)), acceptable=0.8)
    outcome = compute_calibration_outcome(describe_rule(calibration))
    rows = flag_cases(evaluation_run.results, evaluation_run.inputs, calibration)
    cleared_rows = rows[rows["dice_lower"] >= 0.8]
    assert outcome.cleared.low < len(cleared_rows) / len(rows) < outcome.cleared.high
    assert (
        outcome.unacceptable_of_cleared.low < (cleared_rows["dice"] < 0.8).mean() < outcome.unacceptable_of_cleared.high
    )


def test_missing_distance_is_treated_as_the_worst(make_run, evaluation_run):
    def add_false_alarms(run):
        is_false_alarm = np.arange(len(run.results)) % 4 == 0
        results = run.results.assign(
            hd95=run.results["hd95"].mask(is_false_alarm), dice=run.results["dice"].mask(is_false_alarm, 0)
        )
        return replace(run, results=results)

    calibration = fit_calibration(add_false_alarms(make_run(600)), 1000, metric="hd95")
    rows = flag_cases(add_false_alarms(evaluation_run).results, evaluation_run.inputs, calibration)
    is_covered = rows["hd95"].fillna(np.inf) <= rows["hd95_upper"].fillna(np.inf)
    assert is_covered.mean() > 0.9 - 3 * np.sqrt(0.09 / 300)
    assert rows.loc[rows["hd95_upper"].isna(), "reason"].str.contains("HD95 may be above 1000").all()


def make_cyst_mostly_absent(run):
    is_absent = (run.results["class"] == "cyst") & (np.arange(len(run.results)) // 2 % 10 > 0)
    results = run.results.copy()
    results.loc[is_absent, ["volume", "found", "agreement", "dice", "surface_dice", "hd95"]] = [
        0,
        0,
        np.nan,
        1,
        1,
        np.nan,
    ]
    return replace(run, results=results)


def test_mostly_absent_class_has_coverage_on_its_nonempty_masks(make_run):
    calibration_run = make_cyst_mostly_absent(make_run(1500, seed=0, classes=("liver", "cyst")))
    evaluation_run = make_cyst_mostly_absent(make_run(1500, seed=1, classes=("liver", "cyst")))
    rows = flag_cases(evaluation_run.results, evaluation_run.inputs, fit_calibration(calibration_run, acceptable=0.7))
    nonempty_rows = rows[(rows["class"] == "cyst") & (rows["volume"] > 0)]
    assert (nonempty_rows["dice"] >= nonempty_rows["dice_lower"]).mean() > 0.9 - 3 * np.sqrt(0.09 * (1 / 150 + 1 / 300))
    absent_rows = rows[(rows["volume"] == 0) & ~rows["unusual"]]
    assert not absent_rows["review"].any()
    assert (absent_rows["hd95_upper"] < 0.1).all()


def test_each_of_a_hundred_classes_has_its_own_bound(make_run):
    def lower_dice_by_class(run):
        exponent = 1 + run.results["class"].astype(int) / 25
        return keep_only_dice(replace(run, results=run.results.assign(dice=run.results["dice"] ** exponent)))

    classes = tuple(map(str, range(104)))
    calibration_run = lower_dice_by_class(make_run(100, seed=0, classes=classes, max_image_count=1))
    evaluation_run = lower_dice_by_class(make_run(100, seed=1, classes=classes, max_image_count=1))
    rows = flag_cases(evaluation_run.results, evaluation_run.inputs, fit_calibration(calibration_run))
    is_difficult = rows["class"].astype(int) >= 52
    coverages = (rows["dice"] >= rows["dice_lower"]).groupby(is_difficult).mean()
    assert abs(coverages[True] - coverages[False]) < 0.04
    assert coverages.min() > 0.8


@pytest.mark.parametrize(("level", "required_count"), [(0.9, 13), (0.95, 23)])
def test_too_few_patients_error_states_the_required_count(make_run, level, required_count):
    with pytest.raises(TooFewPatientsError, match=f"at least {required_count} patients"):
        fit_calibration(make_run(required_count - 1, max_image_count=9), level=level)
    calibration = fit_calibration(make_run(required_count), level=level)
    assert any(trial.bound > 0 for trial in calibration.trials)


def test_duplicate_images_do_not_count_as_further_patients(make_run):
    run = make_run(30, max_image_count=1)
    with pytest.raises(TooFewPatientsError, match="has 2 of 2"):
        fit_calibration(replace(run, inputs=run.inputs.assign(digest=["a", "b"] * 15)))


def test_equal_digests_are_not_duplicates_in_a_run_without_images(make_run):
    run = make_run(30, max_image_count=1)
    calibration = fit_calibration(replace(run, inputs=run.inputs[["case", "patient"]].assign(digest="empty")))
    assert (calibration.patients, calibration.reference, calibration.digests) == (30, None, [])


def test_calibration_file_is_anonymous_and_round_trips(make_run, write_run, bundle, tmp_path):
    run = make_run(30)
    (bundle / "configs" / "metadata.json").write_text("{}")
    assert load_calibration(bundle, run.settings) is None
    calibration = calibrate_bundle(write_run(run, tmp_path / "run"), bundle, 0.7)
    assert {path for path in bundle.rglob("*") if path.is_file()} == {
        bundle / DEFAULT_CALIBRATION_PATH,
        bundle / "configs/metadata.json",
    }
    assert not any(
        word in (bundle / DEFAULT_CALIBRATION_PATH).read_text() for word in ("case0", "person0", tmp_path.name)
    )
    assert load_calibration(bundle, run.settings | {"passes": 50}) == calibration
    assert read_calibration_digests(bundle) == set(run.inputs["digest"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"weights": "x"}, "other weights"), ({"sampler": "tta"}, "'tta'"), ({"passes": 3}, "20 passes")],
)
def test_calibration_is_stale_for_other_weights_sampler_or_fewer_passes(
    make_run, write_run, bundle, tmp_path, change, cause
):
    run = make_run(15)
    calibrate_bundle(write_run(run, tmp_path / "run"), bundle)
    with pytest.raises(StaleCalibrationError, match=cause):
        load_calibration(bundle, run.settings | change)


@pytest.mark.parametrize(("change", "cause"), [({"format": 99}, "upgrade"), ({"bounds": 3}, "damaged")])
def test_newer_or_damaged_file_is_refused(make_run, write_run, bundle, tmp_path, change, cause):
    calibrate_bundle(write_run(make_run(15), tmp_path / "run"), bundle)
    (bundle / DEFAULT_CALIBRATION_PATH).write_text(
        json.dumps(json.loads((bundle / DEFAULT_CALIBRATION_PATH).read_text()) | change)
    )
    with pytest.raises(InputError, match=cause):
        read_calibration_digests(bundle)


def test_bounds_are_invariant_to_row_order(make_run, evaluation_run):
    run = keep_only_dice(make_run(30))
    shuffled_run = replace(run, results=run.results.sample(frac=1, random_state=0))
    expected = flag_cases(evaluation_run.results, evaluation_run.inputs, fit_calibration(run)).set_index("case")
    actual = flag_cases(evaluation_run.results, evaluation_run.inputs, fit_calibration(shuffled_run)).set_index("case")
    pd.testing.assert_series_equal(expected["dice_lower"].sort_index(), actual["dice_lower"].sort_index(), atol=1e-4)


def test_command_prints_and_stores_the_calibration(make_run, write_run, bundle, tmp_path, capsys):
    run_directory = write_run(make_run(60), tmp_path / "run")
    main(["calibrate", str(run_directory / "results.csv"), "--bundle", str(bundle), "--acceptable", "0.7"])
    assert "unacceptable among the cleared" in capsys.readouterr().out
    assert json.loads((bundle / DEFAULT_CALIBRATION_PATH).read_text())["acceptable"] == 0.7


@pytest.mark.parametrize(
    ("options", "dropped_columns", "cause"),
    [
        (["--acceptable", "80"], [], "at most 1"),
        (["--acceptable", "nan"], [], "at most 1"),
        (["--level", "90"], [], "under 1"),
        (["--metric", "hd95"], ["hd95"], "no column 'hd95'"),
        ([], ["dice"], "no case has a label"),
    ],
)
def test_command_refuses_invalid_input(make_run, write_run, bundle, tmp_path, options, dropped_columns, cause):
    run = make_run(15)
    run_directory = write_run(replace(run, results=run.results.drop(columns=dropped_columns)), tmp_path / "run")
    with pytest.raises(SystemExit, match=cause):
        main(["calibrate", str(run_directory), "--bundle", str(bundle), *options])
    assert not (bundle / DEFAULT_CALIBRATION_PATH).exists()
