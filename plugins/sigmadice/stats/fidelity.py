"""Density and coverage (Naeem et al., ICML 2020) of synthetic feature vectors, with a patient reference."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

NEIGHBOUR_COUNT = 5
_REPEAT_COUNT = 20
_MAX_SAMPLE_SIZE = 1000
_MIN_SAMPLE_SIZE = 2 * NEIGHBOUR_COUNT
# A feature with a smaller standard deviation, relative to its magnitude, is constant.
_MIN_RELATIVE_SD = 1e-6


def compute_density_and_coverage(real: np.ndarray, candidates: np.ndarray) -> tuple[float, float]:
    """Compare `candidates` with the balls that reach from each real vector to its k-th nearest real neighbour.

    Args:
        real: (vector, feature), with more than k = `NEIGHBOUR_COUNT` vectors.
        candidates: (vector, feature).

    Returns:
        The density, which is the mean number of balls that contain a candidate divided by k, and the coverage, which
        is the fraction of balls that contain a candidate.
    """
    # Column 0 is each vector's distance from itself.
    radii = np.partition(cdist(real, real), NEIGHBOUR_COUNT, axis=1)[:, NEIGHBOUR_COUNT]
    is_inside = cdist(real, candidates) <= radii[:, None]
    return float(is_inside.sum(0).mean() / NEIGHBOUR_COUNT), float(is_inside.any(1).mean())


def estimate_fidelity(patient: np.ndarray, patient_ids: Sequence[str], synthetic: np.ndarray) -> dict[str, Any] | None:
    """Compare synthetic vectors with one half of the patients, and the other half too, over 20 seeded divisions.

    Features are divided by their standard deviation among patients. Coverage grows with the number of candidates, so
    each division uses equally many synthetic and patient candidates, at most 1,000.

    Args:
        patient: (vector, feature), all finite.
        patient_ids: the patient of each vector. A patient's vectors stay in one half.
        synthetic: (vector, feature), all finite.

    Returns:
        For `density` and `coverage`, the mean, minimum and maximum over the divisions, under `synthetic` and
        `reference`. None if there is no feature, or a half or `synthetic` has fewer than 10 vectors.
    """
    if min(len(patient), len(synthetic)) < _MIN_SAMPLE_SIZE or not patient.shape[1]:
        return None
    scales = _compute_scales(patient, synthetic)
    patient = patient / scales
    synthetic = synthetic / scales
    unique_ids, patient_codes = np.unique(patient_ids, return_inverse=True)
    generator = np.random.default_rng(0)
    estimates = []
    for _ in range(_REPEAT_COUNT):
        is_real = (generator.permutation(len(unique_ids)) % 2 == 0)[patient_codes]
        real, *candidate_sets = (
            generator.permutation(vectors)[:_MAX_SAMPLE_SIZE]
            for vectors in (patient[is_real], synthetic, patient[~is_real])
        )
        candidate_count = min(map(len, candidate_sets))
        if min(len(real), candidate_count) < _MIN_SAMPLE_SIZE:
            return None
        estimates.append([compute_density_and_coverage(real, vectors[:candidate_count]) for vectors in candidate_sets])
    return {
        measure: {
            source: [values.mean(), values.min(), values.max()]
            for source, values in zip(("synthetic", "reference"), values_by_source, strict=True)
        }
        for measure, values_by_source in zip(("density", "coverage"), np.transpose(estimates), strict=True)
    }


def _compute_scales(patient: np.ndarray, synthetic: np.ndarray) -> np.ndarray:
    """Return each feature's standard deviation among patients or, where it is constant there, among all vectors."""
    pooled = np.concatenate([patient, synthetic])
    tolerances = _MIN_RELATIVE_SD * np.abs(pooled).max(0)
    deviations = [patient.std(0), pooled.std(0)]
    return np.select([values > tolerances for values in deviations], deviations, np.inf)
