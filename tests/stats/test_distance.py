"""The energy distance between patient and synthetic images, and its relation to the gain in Dice."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from sigmadice.stats.distance import analyse_distance, estimate_energy_distance
from sigmadice.stats.scores import Mix, StudyScores


def test_energy_distance_is_unbiased_and_its_interval_covers_scipys_value():
    rng = np.random.default_rng(0)
    expected = stats.energy_distance(rng.normal(0, 1, 200_000), rng.normal(1, 1, 200_000)) ** 2
    patients = np.arange(40).repeat(2)
    intervals = [
        estimate_energy_distance(rng.normal(0, 1, (40, 1))[patients], patients, rng.normal(1, 1, (80, 1)))
        for _ in range(400)
    ]
    estimate, low, high = np.transpose(intervals)
    assert estimate.mean() == pytest.approx(expected, abs=3 * stats.sem(estimate))
    assert np.mean((low < expected) & (expected < high)) > 0.9


def test_benefit_that_decreases_with_distance_gives_a_negative_trend():
    feature_values = np.linspace(1, 2, 60)
    rows = pd.DataFrame({"split": 0, "seed": 0, "patient": range(60), "case": range(60)})
    dice = np.array([np.full(60, 0.5), 0.8 - 0.1 * feature_values])
    scores = StudyScores([Mix(100, 0), Mix(100, 50, "a")], rows, {"dice": dice})
    features = pd.DataFrame({"mean": feature_values, "constant": 1.0})
    analysis = analyse_distance(scores, scores.compute_benefit_weights()["a"], features, features - 2)
    assert analysis.trend.estimate == pytest.approx(-0.1, rel=0.02)
    assert analysis.trend.high < 0
    expected_by_tertile = (dice[1] - dice[0]).reshape(3, 20).mean(axis=1)
    assert [interval.estimate for interval in analysis.by_third] == pytest.approx(expected_by_tertile)
