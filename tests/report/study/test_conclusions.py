"""The verdicts and the advice of a study's report, on simulated results with known effects."""

import numpy as np
import pandas as pd
import pytest

# Each model is (split, seed).
CROSSED_DESIGN = [(split, seed) for split in range(3) for seed in range(2)]


def read_report_html(directory):
    return (directory / "report.html").read_text()


def test_each_scenario_gets_its_verdict(simulate_results, write_report):
    summary = write_report(simulate_results({(100, 50): 0.06, (100, 100): 0.03, (50, 50): 0, (25, 0): -0.1}))
    assert summary["verdicts"] == {"addition": "better", "replacement": "equivalent", "limited": "worse"}
    assert "add 50 synthetic images for every 100" in summary["answer"]["action"]


def test_gain_within_the_margin_is_equivalent(simulate_results, write_report):
    table = simulate_results({(100, 50): 0.04, (100, 100): 0.04})
    assert write_report(table)["verdicts"] == {"addition": "better"}
    assert write_report(table, margin=0.08)["verdicts"] == {"addition": "equivalent"}


def test_inconclusive_study_reports_the_required_sample_size(simulate_results, write_report, tmp_path):
    summary = write_report(simulate_results({(100, 50): 0, (100, 100): 0}, patient_count=5, noise_sd=0.15))
    size_by_gain = summary["scenarios"]["addition"]["needed"]
    assert summary["verdicts"] == {"addition": "inconclusive"}
    assert size_by_gain["0.02"]["test_patients"] > size_by_gain["0.05"]["test_patients"] > 15
    assert f"{size_by_gain['0.05']['test_patients']} test patients" in read_report_html(tmp_path)


@pytest.mark.parametrize(
    ("patient_count", "has_mean_interval", "has_sigma_interval"),
    [(9, False, False), (10, True, False), (49, True, False), (50, True, True)],
)
def test_intervals_need_10_patients_for_a_mean_and_50_for_a_sigma(
    simulate_results, write_report, tmp_path, patient_count, has_mean_interval, has_sigma_interval
):
    mix = write_report(simulate_results({(100, 50): 0}, patient_count, models=[(0, 0), (0, 1)]))["mixes"][1]
    has_bounds = [
        mix[key]["low"] is not None
        for key in ("dice_mean", "dice_mean_difference", "sigma_data", "sigma_data_difference")
    ]
    assert has_bounds == [has_mean_interval, has_mean_interval, has_sigma_interval, has_sigma_interval]
    assert ("An interval for σ needs 50" in read_report_html(tmp_path)) != has_sigma_interval


def test_one_model_per_mix_gives_intervals_but_is_inconclusive(simulate_results, write_report, tmp_path):
    summary = write_report(simulate_results({(100, 50): 0.05}, models=[(0, 0)]))
    assert summary["mixes"][1]["dice_mean_difference"]["low"] > 0
    assert summary["verdicts"] == {"addition": "inconclusive"}
    assert "luck of its training" in read_report_html(tmp_path)


def test_lower_sigma_with_lower_dice_is_no_improvement(simulate_results, write_report):
    table = simulate_results({(100, 50): 0, (100, 100): 0})
    table.loc[table["q"] > 0, "dice"] *= 0.1
    summary = write_report(table)
    assert summary["verdicts"] == {"addition": "worse"}
    assert summary["mixes"][1]["sigma_data_reading"] == "lower, but so is Dice: no improvement"


def test_mix_that_misses_every_case_is_worse(simulate_results, write_report):
    mix = write_report(simulate_results({(0, 100): -1, (50, 50): 0}))["mixes"][2]
    assert (mix["verdict"], mix["miss_rate"]["estimate"], mix["sigma_data"]["estimate"]) == ("worse", 1, 0)


def test_lower_dice_of_one_class_is_the_first_note(simulate_results, write_report):
    liver = simulate_results({(100, 50): 0.2, (100, 100): 0}).assign(**{"class": "liver"})
    tumour = simulate_results({(100, 50): -0.05, (100, 100): 0}, random_seed=1).assign(**{"class": "tumour"})
    summary = write_report(pd.concat([liver, tumour]))
    assert summary["mixes"][1]["dice_mean_difference"]["estimate"] == pytest.approx(0.075, abs=0.01)
    assert "Dice for tumour is lower" in summary["notes"][0]


def test_each_split_selects_a_mix_on_its_own_validation_patients(simulate_results, write_report):
    test_rows = simulate_results({(100, 50): 0.1, (100, 100): -0.1}, noise_sd=0).assign(part="test")
    validation_rows = test_rows.assign(part="validation", patient="v" + test_rows["patient"])
    is_best_mix = validation_rows["q"] == validation_rows["split"].map({0: 100, 1: 100, 2: 50})
    validation_rows["dice"] = np.where(is_best_mix, 0.9, 0.5)
    recommended = write_report(pd.concat([test_rows, validation_rows]))["recommended"]
    assert [mix["q"] for mix in recommended["by_split"].values()] == [100, 100, 50]
    assert recommended["q"] == 100
    assert recommended["test_gain"]["estimate"] == pytest.approx((-0.1 - 0.1 + 0.1) / 3)


def test_patient_data_equivalent_follows_the_learning_curve(simulate_results, write_report):
    # Doubling the patient data gains 0.05.
    table = simulate_results({(25, 0): -0.1, (50, 0): -0.05, (100, 50): 0.05, (100, 100): 0.2, (50, 50): -0.025})
    addition, out_of_range, replacement = (mix["replaces"] for mix in write_report(table)["worth"]["mixes"])
    assert addition["low"] < 100 < addition["high"] < 160
    assert replacement["low"] < 50 * 2**0.5 - 50 < replacement["high"] < 35
    assert out_of_range == {"estimate": None, "low": None, "high": None}


def test_flat_learning_curve_gives_no_patient_data_equivalent(simulate_results, write_report):
    assert write_report(simulate_results({(50, 0): 0, (100, 50): 0.05}))["worth"]["mixes"] == []


def test_inconclusive_study_bounds_the_change_and_stops_where_patients_are_the_limit(simulate_results, write_report):
    table = simulate_results({(100, 50): 0, (100, 100): 0}, patient_count=10, models=CROSSED_DESIGN, noise_sd=0.002)
    patient_effects = pd.Series(np.tile([0.1, -0.1], 15), [f"p{number}" for number in range(30)])
    table["dice"] += table["patient"].map(patient_effects) * (table["q"] > 0)
    summary = write_report(table)
    scenario = summary["scenarios"]["addition"]
    highest_gain = max(mix["dice_mean_adjusted"]["high"] for mix in summary["mixes"][1:])
    assert (scenario["verdict"], scenario["limit"]) == ("inconclusive", "patients")
    assert f"Any gain is under {np.ceil(1000 * highest_gain) / 1000:.3f}" in summary["answer"]["finding"]
    assert summary["answer"]["next_step"].startswith("Stop here")


def test_next_step_is_more_seeds_where_seeds_are_the_limit(simulate_results, write_report):
    table = simulate_results({(100, 50): 0, (100, 100): 0}, patient_count=40, models=CROSSED_DESIGN, noise_sd=0.11)
    model_means = table.groupby(["q", "split", "seed"])["dice"].transform("mean")
    table["dice"] = (table["dice"] - model_means + 0.55).clip(0, 1)
    scenario = write_report(table)["scenarios"]["addition"]
    assert (scenario["verdict"], scenario["limit"]) == ("inconclusive", "seeds")


def test_trend_and_strategies_recover_the_true_effects(simulate_results, write_report, tmp_path):
    joint = simulate_results({(100, 50): 0.02, (100, 100): 0.04})
    balanced = simulate_results({(100, 50): 0.05, (100, 100): 0.07}).query("q > 0").assign(strategy="Balanced")
    summary = write_report(pd.concat([joint, balanced]), draw_figures=True)
    slopes = {trend["strategy"]: trend["slope"]["estimate"] for trend in summary["trends"]}
    assert slopes == pytest.approx({"joint": 0.04, "balanced": 0.07}, abs=0.005)
    (pair,) = summary["strategies"]
    assert (pair["strategy"], pair["difference"]["estimate"]) == ("balanced", pytest.approx(0.03))
    assert "with the strategy balanced" in summary["answer"]["action"]
    assert "balanced is better" in read_report_html(tmp_path)


def test_each_test_set_gets_its_own_verdict(simulate_results, write_report):
    own = simulate_results({(100, 50): 0, (100, 100): 0}).assign(part="test")
    first = simulate_results({(100, 50): 0.06, (100, 100): 0.06}).assign(part="external", test_set="a")
    second = simulate_results({(100, 50): -0.06, (100, 100): -0.06}).assign(part="external", test_set="b")
    summary = write_report(pd.concat([own, second, first]))
    verdicts = {part["test_set"]: part["verdicts"]["addition"] for part in [summary, *summary["other_test_sets"]]}
    assert list(verdicts.items()) == [("a", "better"), ("b", "worse"), ("", "equivalent")]
    assert summary["notes"][0].endswith("is worse on the test set 'b'.")
