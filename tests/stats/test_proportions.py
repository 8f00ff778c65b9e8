"""Confidence intervals for a proportion of cases that are clustered by patient."""

import numpy as np
import pytest
from scipy import stats

from sigmadice.stats.proportions import compute_proportion_interval, compute_wilson_interval


def test_wilson_interval_matches_scipy():
    expected = stats.binomtest(3, 40).proportion_ci(method="wilson")
    interval = compute_wilson_interval(3 / 40, 40, stats.norm.ppf(0.975))
    assert (interval.low, interval.high) == pytest.approx((expected.low, expected.high))


@pytest.mark.parametrize("success_count", [0, 4, 20])
def test_duplicated_cases_do_not_narrow_the_interval(success_count):
    successes = np.arange(20) < success_count
    patients = np.arange(20).astype(str)
    duplicated = compute_proportion_interval(successes.repeat(5), patients.repeat(5))
    assert duplicated == pytest.approx(compute_proportion_interval(successes, patients))
    assert duplicated.low < duplicated.high


def test_interval_has_nominal_coverage_with_clustered_cases():
    rng = np.random.default_rng(0)
    patients = np.arange(25).repeat(3)
    # Each patient's probability of success is from Beta(0.3, 1.7), whose mean is 0.15.
    intervals = [
        compute_proportion_interval(rng.random(75) < rng.beta(0.3, 1.7, 25)[patients], patients) for _ in range(1000)
    ]
    assert 0.93 < np.mean([low <= 0.15 <= high for _, low, high in intervals]) < 0.985


def test_fewer_than_two_patients_give_nan_bounds():
    assert np.isnan(compute_proportion_interval([], [])).all()
    assert np.isnan(compute_proportion_interval([1, 0], ["a", "a"])[1:]).all()
