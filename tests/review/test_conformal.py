"""The conformal quantile of scores that are clustered by patient."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sigmadice.review.conformal import compute_conformal_quantile, get_required_patient_count


@pytest.mark.parametrize(("level", "required_count"), [(0.5, 1), (0.8, 4), (0.9, 9), (0.95, 19), (0.99, 99), (0.85, 6)])
def test_quantile_is_finite_from_the_required_patient_count(level, required_count):
    assert get_required_patient_count(level) == required_count
    enough_patients = np.repeat(np.arange(required_count), 30)
    too_few_patients = np.repeat(np.arange(required_count - 1), 30)
    assert compute_conformal_quantile(enough_patients.astype(float), enough_patients, level) == required_count - 1
    assert compute_conformal_quantile(too_few_patients.astype(float), too_few_patients, level) == math.inf


@given(st.lists(st.floats(0, 10), min_size=9, max_size=60))
def test_one_image_per_patient_gives_the_split_conformal_order_statistic(scores):
    rank = math.ceil(9 * (len(scores) + 1) / 10)
    assert compute_conformal_quantile(np.array(scores), np.arange(len(scores)), 0.9) == sorted(scores)[rank - 1]


def test_repeating_each_score_does_not_change_the_quantile():
    scores = np.random.default_rng(0).normal(size=25)
    expected = compute_conformal_quantile(scores, np.arange(25), 0.9)
    assert compute_conformal_quantile(np.repeat(scores, 7), np.repeat(np.arange(25), 7), 0.9) == expected


def test_quantile_covers_both_patients_and_images_with_one_large_cluster():
    patients = np.r_[np.arange(40), np.full(400, 40)]
    assert compute_conformal_quantile(np.r_[np.arange(40.0), np.zeros(400)], patients, 0.9) >= 36
    assert compute_conformal_quantile(np.r_[np.arange(40.0), np.full(400, 99)], patients, 0.9) == 99
