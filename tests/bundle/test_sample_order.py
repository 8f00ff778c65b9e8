"""The samples of each batch, under each strategy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sigmadice.bundle.sample_order import create_sample_order
from sigmadice.data.splits import TrainingMix

POOL = tuple(object() for _ in range(40))


def create_order(patient_count, synthetic_count, strategy="joint", shape=(300, 8), seed=0):
    mix = TrainingMix(POOL[:patient_count], tuple(object() for _ in range(synthetic_count)))
    return create_sample_order(POOL, mix, strategy, shape, (seed, 0))


def test_baseline_draws_every_sample_once_per_epoch():
    assert (np.sort(create_order(40, 0).reshape(-1, 40)) == np.arange(40)).all()


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 40), st.integers(0, 80), st.integers(0, 100))
def test_joint_strategy_draws_all_samples_equally_often(patient_count, synthetic_count, seed):
    sample_count = patient_count + synthetic_count
    if sample_count:
        counts = np.bincount(create_order(patient_count, synthetic_count, seed=seed).ravel(), minlength=sample_count)
        expected = 2400 / sample_count
        assert len(counts) == sample_count
        assert np.abs(counts - expected).max() < 4.5 * expected**0.5
        assert counts[patient_count:].sum() == pytest.approx(synthetic_count * expected, abs=1)


@pytest.mark.parametrize(("patient_count", "synthetic_count"), [(40, 40), (20, 20), (20, 0)])
def test_half_of_the_positions_have_the_sample_of_the_baseline(patient_count, synthetic_count):
    order = create_order(patient_count, synthetic_count)
    assert ((order == create_order(40, 0)) & (order < patient_count)).sum() == 1200


@pytest.mark.parametrize(("batch_size", "expected"), [(8, {4}), (3, {1, 2})])
def test_balanced_strategy_fills_half_of_each_batch(batch_size, expected):
    is_patient = create_order(5, 80, "balanced", (300, batch_size)) < 5
    assert set(is_patient.sum(axis=1)) == expected
    assert is_patient.mean() == 0.5


def test_pretraining_is_synthetic_for_a_third_and_then_the_baseline():
    order = create_order(40, 80, "pretrain")
    assert (order[:100] >= 40).all()
    assert (order[100:] == create_order(40, 0)[100:]).all()
