"""Density and coverage, against loops and the expected values of Naeem et al. (2020)."""

import math

import numpy as np
import pytest

from sigmadice.stats.fidelity import compute_density_and_coverage, estimate_fidelity


def test_density_and_coverage_match_loops():
    generator = np.random.default_rng(0)
    real = generator.normal(size=(30, 3))
    candidates = generator.normal(0.7, 1, (20, 3))
    counts = []
    for centre in real:
        radius = sorted(math.dist(centre, other) for other in real)[5]
        counts.append(sum(math.dist(centre, candidate) <= radius for candidate in candidates))
    expected = (sum(counts) / (5 * 20), np.count_nonzero(counts) / 30)
    assert compute_density_and_coverage(real, candidates) == pytest.approx(expected)


@pytest.mark.parametrize("synthetic_count", [60, 600])
def test_ideal_synthetic_data_score_as_the_reference(synthetic_count):
    generator = np.random.default_rng(0)
    patient, synthetic = (generator.normal(size=(count, 2)) * [1, 1000] for count in (400, synthetic_count))
    result = estimate_fidelity(patient, list(map(str, range(400))), synthetic)
    candidate_count = min(synthetic_count, 200)
    expected_coverage = 1 - math.prod((200 - rank) / (200 + candidate_count - rank) for rank in range(1, 6))
    for side in ("synthetic", "reference"):
        assert result["density"][side][0] == pytest.approx(1, abs=0.1)
        assert result["coverage"][side][0] == pytest.approx(expected_coverage, abs=0.08)


def test_feature_that_is_constant_among_patients_still_counts():
    vectors = np.random.default_rng(0).normal(size=(200, 3)) * [1, 0, 0]
    result = estimate_fidelity(vectors, list(map(str, range(200))), vectors + np.array([0, 1, 0]))
    assert result["coverage"]["synthetic"][0] < 0.05
    assert result["coverage"]["reference"][0] > 0.9


def test_one_patient_is_never_divided():
    vectors = np.random.default_rng(0).normal(size=(50, 2))
    assert estimate_fidelity(vectors, ["same"] * 50, vectors) is None
