"""Cross-validation, strategies, external test sets and added seeds, in whole studies."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sigmadice.bundle.template import write_bundle
from sigmadice.errors import InputError
from sigmadice.study import added_seeds
from sigmadice.study.preparation import prepare_study


@pytest.fixture
def folded_project(project, pool, monkeypatch):
    """A project under the default design, whose report has no figures."""
    del project.settings["splits"]
    project.settings |= {"folds": 2, "passes": 2, "train": {"steps": 2, "calibrate": False}}
    monkeypatch.setattr("sigmadice.report.study.writer.draw_study_figures", lambda summary: [])
    monkeypatch.setattr("sigmadice.jobs.stages.gc.collect", lambda: 0)
    return project


def read_output(project, filename):
    path = project.output_directory / filename
    return json.loads(path.read_text()) if path.suffix == ".json" else pd.read_csv(path, keep_default_na=False)


def test_every_patient_is_tested_and_a_test_set_is_added_without_training(folded_project):
    project = folded_project
    project.run_study(strategies=["balanced"])
    tested = read_output(project, "results.csv").query("part == 'test'")
    assert tested.groupby("strategy")["patient"].agg(["size", "nunique"]).T.to_dict("list") == {
        "": [16, 16],
        "balanced": [16, 16],
    }
    record = read_output(project, "bundles/unet_p50_q50_balanced_split1_seed0/configs/metadata.json")["sigmadice"]
    assert (record["folds"], record["strategy"], record["seed"]) == (2, "balanced", 1_000_000)
    training_seconds = {path: path.read_text() for path in project.output_directory.glob("runs/*/trained/stage.json")}
    weights = project.read_weights()

    project.simulate_dataset("site", seed=3, cases=5)
    project.run_study(strategies=["balanced"], test={"site_b": "site"})
    assert project.read_weights() == weights
    assert {path: path.read_text() for path in training_seconds} == training_seconds
    external = read_output(project, "results.csv").query("part == 'external'")
    assert (len(external), set(external["test_set"])) == (4 * 5, {"site_b"})
    assert external["case"].str.startswith("sim3_").all()
    summary = read_output(project, "summary.json")
    assert (summary["test_set"], summary["size"]["test_patients"]) == ("site_b", 5)
    assert [other["size"]["test_patients"] for other in summary["other_test_sets"]] == [16]
    assert summary["one_case"]["case"].startswith("sim3_")
    for phrase in ("2-fold cross-validation", "U-Net", "soft Dice", "AdamW", "Dropout: rate 0.4", "half of each batch"):
        assert phrase in summary["methods"]


def test_bundle_without_the_settings_folds_and_strategy_is_cross_validated(folded_project):
    write_bundle("unet", folded_project.directory / "mine", {})
    config_path = folded_project.directory / "mine/configs/train.json"
    config = json.loads(config_path.read_text())
    for name in ("folds", "strategy"):
        del config[name], config["data"][name]
    config_path.write_text(json.dumps(config))
    folded_project.run_study(bundle="mine", scenarios=["limited"], levels=[100])
    assert read_output(folded_project, "results.csv").query("part == 'test'")["patient"].nunique() == 16


def test_folds_of_a_bundle_do_not_override_the_paper_design(folded_project):
    write_bundle("unet", folded_project.directory / "mine", {"folds": 2})
    del folded_project.settings["folds"]
    folded_project.run_study(bundle="mine", scenarios=["limited"], levels=[100], splits=[0])
    assert read_output(folded_project, "results.csv").query("part == 'test'")["patient"].nunique() == 4


@pytest.mark.slow
def test_seeds_are_added_to_the_selected_mixes_and_kept_on_a_rerun(folded_project, pool, monkeypatch):
    def select_addition(mixes, dice, margin, max_seed_count):
        index = [mix.scenario for mix in mixes].index("addition")
        return [index] if dice.difference_estimate.moments.model_count[index] < 4 else []

    monkeypatch.setattr(added_seeds, "select_mixes_for_another_seed", select_addition)
    settings = {"scenarios": ["limited", "addition"], "max_seeds": 3}
    folded_project.run_study(**settings)
    seeds = read_output(folded_project, "trainings.csv").groupby(["p", "q"])["seed"].agg(sorted).to_dict()
    assert seeds == {(100, 0): [0, 0, 1, 1], (100, 50): [0, 0, 1, 1], (50, 0): [0, 0]}
    assert "up to 3" in read_output(folded_project, "summary.json")["methods"]
    tables = folded_project.read_tables()
    folded_project.run_study(**settings)
    assert len(pool.submitted_names) == 10
    assert folded_project.read_tables() == tables


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("patient id", r"1 of its patients, such as 'SIM1_000002'"),
        ("patient image", "is the training image"),
        ("synthetic image", "is the training image"),
        ("edited patient image", "near copy of the training image"),
    ],
)
def test_test_set_that_overlaps_the_training_data_is_refused(project, fault, message):
    project.simulate_dataset("site", seed=3, cases=5)
    site = project.directory / "site"
    if fault == "patient id":
        cases = pd.read_csv(site / "cases.csv")
        cases.loc[0, "patient"] = "SIM1_000002"
        cases.to_csv(site / "cases.csv", index=False)
    else:
        source, name = ("synthetic", "sim2_000002.png") if "synthetic" in fault else ("patient", "sim1_000002.png")
        for kind in ("images", "labels"):
            shutil.copy(project.directory / source / kind / name, site / kind / "sim3_000000.png")
    if "edited" in fault:
        path = site / "images/sim3_000000.png"
        pixels = np.array(Image.open(path))
        Image.fromarray((pixels * 0.9).astype(pixels.dtype)).save(path)
    with pytest.raises(InputError, match=message), prepare_study(project.write_study_file(test="site"), site / "out"):
        pass
