"""The validation of a study's results.csv, and the tables that are computed from it."""

import json

import numpy as np
import pandas as pd
import pytest

from sigmadice.errors import InputError


def edit_first_row(table, **values):
    return pd.concat([table.head(1).assign(**values), table[1:]])


@pytest.mark.parametrize(
    ("corrupt_table", "message"),
    [
        (lambda table: table.drop(columns="patient"), "no column 'patient'"),
        (lambda table: table.head(0), "no rows"),
        (lambda table: table.assign(dice=100 * table["dice"]), "not between 0 and 1"),
        (lambda table: edit_first_row(table, dice=np.nan), "'dice' is blank"),
        (lambda table: edit_first_row(table, patient=None), "'patient' is blank"),
        (lambda table: edit_first_row(table, p=-5), "p must be"),
        (lambda table: table.assign(p=table["p"] / 100, q=table["q"] / 100), "percentages"),
        (lambda table: edit_first_row(table, **{"class": "Mass"}), "also spelled"),
        (lambda table: pd.concat([table, table.head(1)]), "appears twice"),
        (lambda table: table.assign(part="train"), "'part' is not"),
        (lambda table: table.assign(part=np.nan), "'part' is not"),
        (
            lambda table: edit_first_row(table.assign(part="test"), part="validation"),
            "both the validation and the test part",
        ),
    ],
)
def test_invalid_table_is_rejected_before_any_file_is_written(
    simulate_results, write_report, tmp_path, corrupt_table, message
):
    with pytest.raises(InputError, match=message):
        write_report(corrupt_table(simulate_results({(100, 50): 0}, patient_count=3)))
    assert [path.name for path in tmp_path.iterdir()] == ["results.csv"]


def test_newer_study_format_is_rejected(simulate_results, write_report, tmp_path):
    (tmp_path / "study.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="newer"):
        write_report(simulate_results({}))


def test_summary_is_independent_of_row_order_and_float_seeds(simulate_results, write_report):
    table = simulate_results({(100, 50): 0.02, (50, 0): -0.1}, patient_count=8)
    assert write_report(table.sample(frac=1, random_state=0).astype({"seed": float})) == write_report(table)


def test_models_table_matches_a_direct_computation_over_positive_cases(simulate_results, write_report, tmp_path):
    rng = np.random.default_rng(0)
    table = simulate_results({(100, 50): 0})
    table["sigma_dice"] = rng.uniform(0, 0.2, len(table))
    table["label_volume"] = np.where(table["case"].str.endswith("0"), 0, 9)
    table.loc[rng.random(len(table)) < 0.1, "dice"] = 0
    is_negative = table["label_volume"] == 0
    table.loc[is_negative, "dice"] = np.ceil(table["dice"][is_negative])
    write_report(table)
    models = pd.read_csv(tmp_path / "models.csv").set_index(["q", "split", "seed"])
    for model_key, rows in table.groupby(["q", "split", "seed"]):
        positives = rows.query("label_volume > 0")
        expected = {
            "n_positive": 72,
            "n_negative": 8,
            "dice_mean": positives["dice"].mean(),
            "sigma_data": positives["dice"].std(),
            "sigma_case": positives["sigma_dice"].mean(),
            "miss_rate": (positives["dice"] == 0).mean(),
            "false_alarm_rate": 1 - rows.query("label_volume == 0")["dice"].mean(),
        }
        assert models.loc[model_key][list(expected)].to_dict() == pytest.approx(expected)
    assert models[["n_patient", "bundle"]].isna().all(axis=None)


def test_comparison_stays_paired_with_missing_models(simulate_results, write_report):
    table = simulate_results({(100, 50): 0.05}, noise_sd=0)
    table.loc[table["split"] == 2, "dice"] -= 0.3
    mix = write_report(table.query("not (q == 50 and split == 2)"))["mixes"][1]
    assert (mix["models"], mix["dice_mean_difference"]["estimate"]) == (4, pytest.approx(0.05))


def test_missing_cases_are_reported_in_the_notes(simulate_results, write_report):
    summary = write_report(simulate_results({(100, 50): 0})[:-1])
    assert "1 of the models lack test cases" in " ".join(summary["notes"])


def test_mix_that_shares_no_seed_with_the_baseline_is_inconclusive(simulate_results, write_report):
    table = simulate_results({(100, 50): 0.1})
    summary = write_report(table.assign(seed=table["seed"] + table["q"]))
    assert summary["verdicts"] == {"addition": "inconclusive"}
    assert "same split and seed" in summary["scenarios"]["addition"]["advice"]


def test_imrmc_table_has_a_reader_for_each_split_and_seed(simulate_results, write_report, tmp_path):
    table = simulate_results({(100, 50): 0}, patient_count=3)
    write_report(table)
    exported = pd.read_csv(tmp_path / "tables" / "imrmc.csv").set_index(["readerID", "caseID", "modalityID"])["score"]
    assert len(exported) == len(table)
    expected = table.query("q == 50 and seed == 2 and case == 'c3'")["dice"].item()
    assert exported["split0_seed2", "c3", "p100_q50_synthetic"] == pytest.approx(expected)


def test_subgroups_have_their_own_benefit_and_exclude_patient_names(simulate_results, write_report, tmp_path):
    table = simulate_results({(100, 50): 0}, noise_sd=0)
    is_dense = table["patient"].str[-1] < "5"
    table["density"] = np.where(is_dense, "dense", "fatty")
    table["patient_name"] = np.where(is_dense, "Ann Smith", "Bo Lee")
    table.loc[is_dense & (table["q"] > 0), "dice"] += 0.1
    subgroups = write_report(table)["subgroups"]
    benefit_by_level = {subgroup["level"]: subgroup["benefit"]["synthetic"]["estimate"] for subgroup in subgroups}
    assert benefit_by_level == pytest.approx({"dense": 0.1, "fatty": 0})
    output_paths = [path for path in tmp_path.rglob("?*.*") if path.name != "results.csv"]
    assert not [path for path in output_paths if b"Smith" in path.read_bytes()]


def test_persistent_cases_are_poor_or_uncertain_under_every_mix(simulate_results, write_report):
    table = simulate_results({(100, 50): 0.2}, noise_sd=0).assign(sigma_dice=0.01)
    table.loc[table["case"] == "c1", "dice"] = 0
    table.loc[table["case"] == "c2", "sigma_dice"] = 0.3
    table.loc[(table["case"] == "c3") & (table["q"] == 0), ["dice", "sigma_dice"]] = 0.3
    actual = [(case["case"], case["poor"], case["uncertain"]) for case in write_report(table)["persistent"]]
    assert actual == [("c1", True, False), ("c2", False, True)]
