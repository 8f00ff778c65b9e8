"""Variance components of Dice, against statsmodels and against simulated studies."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.stats.anova import anova_lm

from sigmadice.stats.components import estimate_seed_sd, estimate_variance_components
from sigmadice.stats.scores import SCORE_COLUMNS, Mix, StudyScores

# Each model is (split, seed).
PAPER_DESIGN = [(0, 0), (0, 1), (0, 2), (1, 0), (2, 0)]
SPLIT_SD = 0.1
SEED_SD = 0.04
CASE_SD = 0.1
RESIDUAL_SD = 0.05


def simulate_results(models, case_count, random_seed=0):
    """Simulate one mix's Dice, with `case_count` different test cases in each split."""
    rng = np.random.default_rng(random_seed)
    table = pd.DataFrame(
        [(split, seed, split * case_count + case) for split, seed in models for case in range(case_count)],
        columns=["split", "seed", "case"],
    )
    table["model"] = table.groupby(["split", "seed"]).ngroup()
    effects = [
        rng.normal(0, sd, len(table))[table[column]]
        for column, sd in [("split", SPLIT_SD), ("model", SEED_SD), ("case", CASE_SD)]
    ]
    dice = 0.6 + sum(effects) + rng.normal(0, RESIDUAL_SD, len(table))
    return table.assign(mix=0, patient=table["case"], dice=dice)


def create_scores(table):
    blank_columns = {column: np.nan for column in SCORE_COLUMNS if column not in table}
    return StudyScores.from_table(table.assign(**blank_columns), [Mix(100, 0)])


def estimate_components(table):
    return {name: values[0] for name, values in estimate_variance_components(create_scores(table)).items()}


def test_crossed_design_matches_statsmodels_reml():
    table = simulate_results([(split, seed) for split in range(5) for seed in range(4)], case_count=15)
    terms = {"case": "0 + C(case)", "seed": "0 + C(seed)"}
    fit = smf.mixedlm("I(10 * dice) ~ 1", table, groups="split", re_formula="1", vc_formula=terms).fit(gtol=1e-7)
    expected = np.array([*fit.vcomp, fit.scale, fit.cov_re.iloc[0, 0]]) / 100
    components = estimate_components(table)
    actual = [components[name] for name in ("case", "seed", "seed_by_case", "split")]
    assert actual == pytest.approx(expected, rel=1e-3)


def test_paper_design_matches_statsmodels_anova():
    table = simulate_results(PAPER_DESIGN, case_count=20)
    mean_squares = anova_lm(smf.ols("dice ~ C(case) + C(seed)", table.query("split == 0")).fit())["mean_sq"]
    components = estimate_components(table.assign(sigma_dice=0.1))
    assert components["seed_by_case"] == pytest.approx(mean_squares["Residual"])
    assert components["seed"] == pytest.approx((mean_squares["C(seed)"] - mean_squares["Residual"]) / 20)
    assert components["passes"] == pytest.approx(0.01)


def test_paper_design_estimates_are_unbiased():
    estimates = pd.DataFrame(
        [estimate_components(simulate_results(PAPER_DESIGN, 20, random_seed)) for random_seed in range(150)]
    ).drop(columns="passes")
    expected = np.square([CASE_SD, SEED_SD, RESIDUAL_SD, SPLIT_SD])
    assert (abs(estimates.mean() - expected) < 3 * estimates.sem()).all()


@pytest.mark.parametrize(
    ("models", "identifiable_names"),
    [([(0, 0), (0, 1)], ["case", "seed", "seed_by_case"]), ([(0, 0), (1, 0)], []), ([(0, 0)], [])],
)
def test_unidentifiable_components_are_nan(models, identifiable_names):
    components = estimate_components(simulate_results(models, case_count=10))
    assert [name for name, value in components.items() if not np.isnan(value)] == identifiable_names


def test_seed_sd_is_the_sd_of_mean_dice_with_a_chi_squared_interval():
    table = simulate_results(PAPER_DESIGN, case_count=10)
    sd = table.query("split == 0").groupby("seed")["dice"].mean().std()
    low, high = sd * np.sqrt(2 / stats.chi2.ppf([0.975, 0.025], 2))
    assert estimate_seed_sd(create_scores(table))[0] == pytest.approx([sd, low, high])
