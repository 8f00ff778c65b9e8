"""The allowance for correlated comparisons and repeated looks, against published constants and simulated studies."""

from dataclasses import replace

import numpy as np
import pytest
from benchmarks.coverage import simulate_study
from benchmarks.sequential import DEFAULT_DESIGN, list_mixes, measure_sequential_rule
from scipy import stats

from sigmadice.stats.contrasts import ScoreSeries
from sigmadice.stats.endpoints import compare_endpoint
from sigmadice.stats.layout import StudyLayout
from sigmadice.stats.multiplicity import compute_effective_comparison_count
from sigmadice.stats.scores import Mix
from sigmadice.stats.sequential import decompose_variance, select_mixes_for_another_seed
from sigmadice.stats.trends import list_strategy_contrasts, list_trend_contrasts


@pytest.mark.parametrize(
    ("correlation", "seed_counts", "critical_value"),
    [
        (np.full((4, 4), 0.5) + np.eye(4) / 2, (), 2.442),  # Dunnett (1964)
        (np.eye(1), (1, 2, 3, 4, 5), 2.413),  # Pocock (1977)
        (np.eye(5), (), stats.norm.isf((1 - 0.95 ** (1 / 5)) / 2)),  # Šidák
        (np.ones((6, 6)), (), 1.96),
    ],
)
def test_critical_values_are_the_published_ones(correlation, seed_counts, critical_value):
    count = compute_effective_comparison_count(correlation, seed_counts)
    assert stats.norm.isf(0.025 / count) == pytest.approx(critical_value, abs=0.02)


def test_correlation_of_one_model_is_that_of_its_paired_differences():
    dice = np.random.default_rng(0).random((3, 40))
    series = ScoreSeries(dice, StudyLayout.from_codes(np.zeros(40, int), np.zeros(40, int), np.arange(40)))
    weights = np.array([[-1.0, 1, 0], [-1, 0, 1]])
    assert series.estimate_contrasts(weights).compute_correlation(weights) == pytest.approx(np.corrcoef(weights @ dice))


def test_trend_is_the_least_squares_slope_per_100_points():
    mixes = list_mixes(5)
    dice = np.random.default_rng(0).random(5)
    (trend,) = list_trend_contrasts(mixes)
    assert trend.weights @ dice == pytest.approx(100 * stats.linregress([mix.q for mix in mixes], dice).slope)


def test_strategies_are_compared_on_shared_data_only():
    keys = [(100, 50, "joint"), (100, 100, "joint"), (0, 100, "joint"), (100, 50, "balanced"), (100, 100, "balanced")]
    (contrast,) = list_strategy_contrasts([Mix(100, 0), *(Mix(p, q, "a", strategy) for p, q, strategy in keys)])
    assert contrast.weights.tolist() == [0, -0.5, -0.5, 0, 0.5, 0.5]


def test_seed_variance_predicts_what_further_seeds_remove():
    rng = np.random.default_rng(0)
    design = replace(DEFAULT_DESIGN, mix_count=12, seed_count=2)

    def estimate_differences(design):
        scores, layout = simulate_study(design, rng)
        return ScoreSeries(scores["dice"], layout).estimate_differences()

    two_seeds = [estimate_differences(design) for _ in range(30)]
    predicted = np.mean([estimate.variance - 0.75 * decompose_variance(estimate)["seeds"] for estimate in two_seeds])
    observed = np.mean([estimate_differences(replace(design, seed_count=8)).variance for _ in range(30)])
    assert predicted == pytest.approx(observed, rel=0.2)


@pytest.mark.parametrize(("source", "expected"), [("seeds", [1]), ("patients", [])])
def test_seeds_are_added_only_where_they_reduce_the_variance(source, expected):
    rng = np.random.default_rng(0)
    splits, seeds, cases = np.indices((3, 2, 100)).reshape(3, -1)
    patients = 100 * splits + cases
    noise = 0.2 * rng.normal(size=600) if source == "seeds" else 0.15 * rng.normal(size=300)[patients]
    dice = np.stack([np.full(600, 0.5), 0.51 + noise - noise.mean()])
    comparison = compare_endpoint("dice_mean", dice, StudyLayout.from_codes(splits, seeds, patients))
    assert select_mixes_for_another_seed(list_mixes(2), comparison, margin=0.02, max_seed_count=10) == expected


def test_sequential_rule_keeps_the_error_rates():
    # With 400 studies, the standard error of a rate of 3 % is 0.9 %.
    result = measure_sequential_rule(replace(DEFAULT_DESIGN, image_count=60, mix_count=5), study_count=400)
    assert result.model_count > 30
    assert min(result.coverage, result.simultaneous_coverage) >= 0.92
    assert result.false_claim_rate <= 0.05
