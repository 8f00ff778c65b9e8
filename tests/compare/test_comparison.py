import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import stats

from sigmadice.cli import main
from sigmadice.compare.settings import read_comparison_settings
from sigmadice.stats.method_comparison import (
    average_by_patient,
    compute_correlation,
    compute_method_scores,
    compute_slice_correlations,
)
from sigmadice.stats.methods import METHODS

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_comparison(directory, **settings):
    (directory / "compare.yaml").write_text(yaml.safe_dump(settings))
    main(["compare", str(directory / "compare.yaml"), "--out", str(directory / "out")])
    return directory / "out"


def test_example_file_describes_the_experiment_of_the_paper():
    comparison = read_comparison_settings(EXAMPLES / "nsclc_radiomics.yaml")
    assert comparison.methods == list(METHODS) and comparison.structures == ["GTV-1"]
    assert all(comparison.get_train_settings(network)["spatial_dims"] == 2 for network in comparison.networks)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"methods": ["dropot"]}, "did you mean 'dropout'"),
        ({"train": {"stpes": 3}}, "did you mean 'steps'"),
        ({"train": {"steps": 0}}, "steps"),
        ({"train": {"rank": 3}, "methods": ["unet"]}, "unknown setting 'rank'"),
        ({}, "does not exist"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(SystemExit, match=message):
        run_comparison(tmp_path, data="nowhere", **settings)
    assert not (tmp_path / "out").exists()


def test_correlations_equal_those_of_scipy():
    x, y, z = np.random.default_rng(0).normal(size=(3, 30)).cumsum(0).round()
    assert compute_correlation(x, y) == pytest.approx(stats.spearmanr(x, y)[0])
    assert compute_correlation(x, y, use_ranks=False) == pytest.approx(stats.pearsonr(x, y)[0])
    (_, xy, xz), (_, _, yz), _ = stats.spearmanr([x, y, z], axis=1)[0]
    assert compute_correlation(x, y, covariate=z) == pytest.approx((xy - xz * yz) / np.sqrt((1 - xz**2) * (1 - yz**2)))
    assert np.isnan(
        [
            compute_correlation(x, np.ones(30)),
            compute_correlation(x, y, covariate=x),
            compute_correlation(x * np.nan, y),
        ]
    ).all()


def test_a_slice_that_no_draw_found_ranks_worst_and_one_without_label_is_left_out():
    slices = pd.DataFrame(
        {"dice": [0, 0.5, 0.7, 0.9, 0], "epistemic": [np.nan, 0.3, 0.2, 0.1, 0], "label_area": [1, 3, 2, 4, 0]}
    ).assign(method="sde", seed=0, passes=10, patient="a", case="left", area=1, aleatoric=np.nan, **{"class": "1"})
    second_scan = slices.assign(case="right", epistemic=[0.4, 0.2, 0.3, 0.1, 0])
    table = compute_slice_correlations(pd.concat([slices, second_scan]))
    assert table["epistemic_spearman"].tolist() == pytest.approx([-1, -0.8]) and table["slices"].tolist() == [4, 4]
    assert table["aleatoric_spearman"].isna().all()
    assert average_by_patient(table)["epistemic_spearman"].tolist() == pytest.approx([-0.9])


def test_dice_is_over_positives_and_aurc_over_all_cases():
    results = pd.DataFrame(
        {"dice": [0.8, 0.4, 0], "label_volume": [5, 5, 0], "agreement": [0.9, np.nan, 0.5], "missed": [0, 0, np.nan]}
    ).assign(method="dropout", seed=0, volume=1, ece=0, epistemic=0, aleatoric=np.nan, **{"class": "1"})
    row = compute_method_scores(results).iloc[0]
    assert (row["dice"], row["dice_all"]) == pytest.approx((0.6, 0.4))
    assert row["aurc"] == pytest.approx(np.mean([0.2, 1.2 / 2, 1.8 / 3])) and np.isnan(row["aleatoric"])


@pytest.mark.slow
def test_all_methods_run_on_volumes_and_a_rerun_reuses_them(tmp_path, write_blobs, capsys):
    write_blobs(tmp_path / "data", 10, (16, 16, 12), affine=np.eye(4))
    table = pd.read_csv(tmp_path / "data/cases.csv").assign(patient=lambda table: "<b>" + table["patient"])
    table.assign(rater_1=table["label"], rater_2=table["label"]).to_csv(tmp_path / "data/cases.csv", index=False)
    train = {"steps": 120, "features": [4, 8], "batch_size": 2, "learning_rate": 0.03, "amp": False}
    settings = {"data": "data", "seeds": [0], "passes": 4, "slice_passes": [3, 6], "members": 2, "train": train}
    output_directory = run_comparison(tmp_path, workers=1, **settings)

    methods = pd.read_csv(output_directory / "methods.csv").set_index("method")
    results = pd.read_csv(output_directory / "results.csv")
    assert set(methods.index) == set(METHODS) and results.groupby("method")["case"].agg(frozenset).nunique() == 1
    unet_results = results[results["method"] == "unet"]
    assert unet_results["dice"].mean() > 0.8 and unet_results["agreement"].isna().all()
    np.testing.assert_allclose(unet_results["dice"], unet_results["dice_deterministic"], atol=1e-6)
    assert methods.loc["unet", "bundle"] == methods.loc["tta", "bundle"]
    assert methods.loc["ensemble", "parameters"] == 2 * methods.loc["unet", "parameters"]
    assert methods.loc[["unet", "ensemble"], "steps"].tolist() == [120, 60]
    assert methods["aleatoric"].dropna().index.tolist() == ["sde"] and methods["ged"].notna().all()
    assert methods["aleatoric_paper"].dropna().index.tolist() == ["sde_paper"]
    (timing,) = output_directory.glob("runs/sde_pace-*/tested/stage.json")
    seconds = json.loads(timing.read_text())["step_seconds"]
    assert methods.loc["sde", "steps"] == round(120 * seconds["unet"] / seconds["sde"])
    correlations = pd.read_csv(output_directory / "correlations.csv")
    assert set(correlations.loc[correlations["method"] == "sde", "passes"]) == {3, 4, 6}
    page = (output_directory / "report.html").read_text()
    assert "&lt;b&gt;person" in page and "<b>person" not in page and "use the paper's quantities" in page

    methods_content = (output_directory / "methods.csv").read_bytes()
    capsys.readouterr()
    run_comparison(tmp_path, workers=1, **settings)
    assert (
        "5 finished, 0 to do" in capsys.readouterr().err
        and (output_directory / "methods.csv").read_bytes() == methods_content
    )

    weights = {path: path.stat().st_mtime_ns for path in output_directory.rglob("model.pt")}
    run_comparison(tmp_path, workers=1, **settings | {"part": "validation", "methods": ["tta"]})
    assert not set(pd.read_csv(output_directory / "results.csv")["patient"]) & set(results["patient"])
    assert {path: path.stat().st_mtime_ns for path in output_directory.rglob("model.pt")} == weights
