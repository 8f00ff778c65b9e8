"""The review flags, statuses and ranks that `flag_cases` adds to results.csv."""

import numpy as np
import pandas as pd
import pytest

from sigmadice.errors import InputError
from sigmadice.review.calibration import fit_calibration
from sigmadice.review.evidence import compute_run_outcome
from sigmadice.review.flags import flag_cases
from sigmadice.review.metrics import METRICS
from sigmadice.review.ood.features import compute_image_features


@pytest.fixture
def flag_rows(make_image):
    """A function that flags rows of (case, class, volume, found, agreement) without a calibration."""

    def flag_uncalibrated_rows(rows, **options):
        results = pd.DataFrame(rows, columns=["case", "class", "volume", "found", "agreement"])
        results["patient"] = results["case"]
        inputs = results[["case", "patient"]].drop_duplicates()
        features = compute_image_features(make_image(np.random.default_rng(0)))
        return flag_cases(results, inputs.assign(**features), None, **options)

    return flag_uncalibrated_rows


def test_empty_masks_are_flagged_only_for_the_three_reasons(flag_rows):
    rows = [
        ("plausibly absent", "liver", 9, 1, 0.9),
        ("plausibly absent", "cyst", 0, 0, None),
        ("seen once", "liver", 9, 1, 0.9),
        ("seen once", "cyst", 0, 0.05, 0),
        ("all empty", "liver", 0, 0, None),
        ("all empty", "cyst", 0, 0, None),
        ("no liver", "liver", 0, 0, None),
        ("no liver", "cyst", 9, 1, 0.9),
    ]
    always_flagged = {("seen once", "cyst"), ("all empty", "liver"), ("all empty", "cyst")}
    for expected, also_flagged in (((), set()), (["liver"], {("no liver", "liver")})):
        table = flag_rows(rows, expected_classes=expected)
        assert set(table[table["review"]].set_index(["case", "class"]).index) == always_flagged | also_flagged
        assert table["review"].equals(table["reason"] != "")


def test_cases_rank_by_their_worst_class_and_missing_agreement_is_worst(flag_rows):
    table = flag_rows(
        [
            ("good", "a", 9, 1, 0.9),
            ("good", "b", 0, 0, None),
            ("mixed", "a", 9, 1, 0.99),
            ("mixed", "b", 9, 1, 0.3),
            ("fair", "a", 9, 1, 0.6),
            ("fair", "b", 9, 1, 0.6),
            ("blank", "a", 9, 0, None),
            ("blank", "b", 9, 1, 1.0),
        ]
    )
    assert table.drop_duplicates("case")[["case", "class", "rank"]].to_numpy().tolist() == [
        ["blank", "a", 1],
        ["mixed", "b", 2],
        ["fair", "a", 3],
        ["good", "a", 4],
    ]
    assert not table["review"].any()


def test_run_can_set_the_acceptable_value_that_the_calibration_lacks(make_run):
    calibration = fit_calibration(make_run(60))
    evaluation_run = make_run(100, seed=1)
    ranked_rows = flag_cases(evaluation_run.results, evaluation_run.inputs, calibration)
    assert ranked_rows["review"].equals(ranked_rows["unusual"])
    assert ranked_rows.loc[~ranked_rows["review"], "dice_predicted"].is_monotonic_increasing
    rows = flag_cases(evaluation_run.results, evaluation_run.inputs, calibration, acceptable=0.75)
    assert rows["review"].equals((rows["dice_lower"] < 0.75) | rows["unusual"])
    assert 0 < rows["review"].mean() < 1


def test_clearing_requires_an_acceptable_value_and_no_flagged_class(make_run):
    calibration = fit_calibration(make_run(60, classes=("a", "b")))
    run = make_run(40, seed=1, classes=("a", "b"))
    for applied_calibration in (None, calibration):
        rows = flag_cases(run.results, run.inputs, applied_calibration)
        assert rows["status"].tolist() == ["review" if review else "unassessed" for review in rows["review"]]
    rows = flag_cases(run.results, run.inputs, calibration, acceptable=0.7)
    is_cleared = (rows["dice_lower"] >= 0.7) & ~rows["unusual"]
    assert rows["status"].tolist() == np.where(is_cleared, "cleared", "review").tolist()
    assert (rows["case_status"] == "cleared").equals(~rows["case"].isin(rows.loc[~is_cleared, "case"]))
    assert (rows["status"] != rows["case_status"]).any()


@pytest.mark.parametrize("has_reference", [True, False])
def test_calibrated_status_does_not_depend_on_the_other_cases(make_run, has_reference):
    calibration = fit_calibration(make_run(30), 0.5)
    if not has_reference:
        calibration = calibration.model_copy(update={"reference": None})
    run = make_run(12, seed=1, max_image_count=1)
    run.inputs.loc[0, "modality"] = "CT"
    batch_rows = flag_cases(run.results, run.inputs, calibration).set_index("case")
    for index in range(3):
        single_row = flag_cases(run.results[index : index + 1], run.inputs[index : index + 1], calibration).iloc[0]
        assert (
            single_row[["status", "reason"]].tolist()
            == batch_rows.loc[single_row["case"], ["status", "reason"]].tolist()
        )


def test_acceptable_value_without_a_calibration_is_refused(flag_rows):
    with pytest.raises(InputError, match="needs a calibration"):
        flag_rows([("a", "a", 9, 1, 0.9)], acceptable=0.8)


def test_patient_with_a_calibration_image_is_not_held_out(make_run):
    calibration_run = make_run(20)
    evaluation_run = make_run(20, seed=1, max_image_count=5)
    evaluation_run.inputs.loc[0, "digest"] = calibration_run.inputs.loc[3, "digest"]
    rows = flag_cases(evaluation_run.results, evaluation_run.inputs, fit_calibration(calibration_run))
    assert rows["held_out"].equals(rows["patient"] != evaluation_run.inputs.loc[0, "patient"])
    assert (~rows["held_out"]).sum() > 1


def test_unlearnt_class_is_never_cleared(make_run):
    run = make_run(60, classes=("liver", "cyst"))
    run.results.loc[run.results["class"] == "cyst", ["volume", "found", "dice"]] = [0, 0, 1]
    calibration = fit_calibration(run, acceptable=0.3)
    assert (flag_cases(run.results, run.inputs, calibration)["case_status"] == "cleared").any()
    assert not any(trial.flagged for trial in calibration.trials)
    rows = flag_cases(run.results, run.inputs, calibration, unlearnt_classes=["cyst"])
    assert (rows["case_status"] == "review").all()
    assert (rows["reason"].str.contains("class was not learnt") == (rows["class"] == "cyst")).all()
    run.settings["unlearnt_classes"] = ["cyst"]
    assert all(trial.flagged for trial in fit_calibration(run, acceptable=0.3).trials)


def test_undrawn_class_can_send_a_labelled_case_to_review(make_run):
    run = make_run(60, classes=("liver", "cyst"), max_image_count=1)
    is_undrawn = (run.results["class"] == "cyst") & (run.results.index < 60)
    run.results.loc[is_undrawn, ["dice", "surface_dice", "hd95", "label_volume"]] = np.nan
    run.results.loc[is_undrawn, "volume"] = 0
    calibration = fit_calibration(run, acceptable=0.3)
    assert 0 < sum(trial.flagged for trial in calibration.trials) < len(calibration.trials)
    assert all(trial.value is not None and trial.value > 0 for trial in calibration.trials)
    rows = flag_cases(run.results, run.inputs, calibration)
    outcome = compute_run_outcome(rows[rows["dice"].notna()], METRICS["dice"], 0.3)
    assert outcome.cleared.count == (~rows.groupby("case")["review"].any()).sum() <= 30
