"""A study's confidence intervals, against SciPy in simple designs, and against simulated studies."""

import numpy as np
import pytest
from benchmarks.coverage import (
    SimulatedDesign,
    add_dice_gain,
    compute_true_endpoints,
    measure_coverage,
    measure_power,
    simulate_study,
)
from scipy import stats

from sigmadice.stats.contrasts import ScoreSeries
from sigmadice.stats.endpoints import compare_endpoint, compare_endpoints
from sigmadice.stats.layout import StudyLayout


def create_single_model_layout(patients):
    return StudyLayout.from_codes(splits=np.zeros_like(patients), seeds=np.zeros_like(patients), patients=patients)


def test_one_pair_of_models_gives_the_paired_t_interval():
    dice = np.random.default_rng(0).random((2, 15))
    expected = stats.ttest_rel(dice[1], dice[0]).confidence_interval()
    comparison = compare_endpoint("dice_mean", dice, create_single_model_layout(np.arange(15)))
    assert comparison.difference[1, 1:] == pytest.approx(expected)


def test_duplicated_cases_do_not_narrow_the_interval():
    dice = np.random.default_rng(0).random((2, 15))
    patients = np.arange(15)
    original = compare_endpoint("dice_mean", dice, create_single_model_layout(patients))
    duplicated = compare_endpoint("dice_mean", dice.repeat(4, axis=1), create_single_model_layout(patients.repeat(4)))
    assert duplicated.value == pytest.approx(original.value)


def test_splits_with_the_same_test_patients_do_not_reduce_the_variance():
    dice = np.random.default_rng(0).random((1, 15))
    layout = StudyLayout.from_codes(
        splits=np.arange(3).repeat(15), seeds=np.zeros(45, int), patients=np.tile(np.arange(15), 3)
    )
    assert ScoreSeries(np.tile(dice, 3), layout).estimate_means().variance == pytest.approx(stats.sem(dice[0]) ** 2)


def test_seed_variance_remains_with_many_patients():
    seed_means = np.array([0.5, 0.6, 0.64])
    layout = StudyLayout.from_codes(
        splits=np.zeros(3000, int), seeds=np.arange(3).repeat(1000), patients=np.tile(np.arange(1000), 3)
    )
    interval = ScoreSeries(seed_means.repeat(1000)[None], layout).estimate_means().compute_intervals()[0]
    assert interval[1:] == pytest.approx(stats.ttest_1samp(seed_means, 0).confidence_interval())


def test_zero_observed_misses_give_intervals_of_positive_width():
    comparison = compare_endpoint("miss_rate", np.zeros((2, 60)), create_single_model_layout(np.arange(60)))
    assert comparison.value[0, 2] == pytest.approx(stats.binomtest(0, 60).proportion_ci().high, rel=0.15)
    assert comparison.difference[1, 1] < 0 < comparison.difference[1, 2]


def test_large_simulated_study_matches_the_integrated_endpoints():
    design = add_dice_gain(SimulatedDesign(image_count=500, mix_count=2, split_count=400, seed_count=1), 0.05)
    comparisons = compare_endpoints(*simulate_study(design, np.random.default_rng(0)))
    for endpoint, expected in compute_true_endpoints(design).items():
        assert comparisons[endpoint].value[:, 0] == pytest.approx(expected, abs=0.003)


def test_intervals_have_nominal_coverage_and_false_claims_are_rare():
    # With 800 studies, the standard error of a coverage is 0.8 %, and that of a width 4 %.
    result = measure_coverage(SimulatedDesign(image_count=60, mix_count=5), study_count=800)
    assert result.claim_rate <= 0.06
    assert len(result.intervals) == 8
    for name, interval in result.intervals.items():
        assert interval.coverage >= 0.92, name
        assert interval.relative_width < 1.5, name
        assert interval.reported_fraction == 1, name


def test_required_sample_size_gives_80_percent_power():
    power, _ = measure_power(SimulatedDesign(image_count=40, mix_count=5), study_count=200)
    assert power >= 0.8
