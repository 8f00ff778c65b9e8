"""The conformal quantile of scores that are clustered by patient."""

import math

import numpy as np

_ROUNDING_TOLERANCE = 1e-9


def get_required_patient_count(level: float) -> int:
    """Get the number of patients from which the conformal quantile is finite.

    Args:
        level: The level of the quantile, in (0, 1).

    Returns:
        The smallest K with K / (K + 1) >= `level`.
    """
    return math.ceil(level / (1 - level) - _ROUNDING_TOLERANCE)


def compute_conformal_quantile(scores: np.ndarray, patients: np.ndarray, level: float) -> float:
    """Compute a value that a new patient's score does not exceed with probability `level`.

    Each of the K patients has weight 1 / (K + 1), divided between their scores, and the new patient's weight is at
    infinity (hierarchical conformal prediction). That covers a random image of a random patient. The result is raised
    to the quantile over images where that is higher, since patients with many images may be the difficult ones.

    Args:
        scores: Nonconformity scores, (image,).
        patients: The patient of each score, (image,).
        level: The level of the quantile, in (0, 1).

    Returns:
        One of `scores`, or infinity if there are too few patients for `level`.
    """
    _, patient_indices, image_counts = np.unique(patients, return_inverse=True, return_counts=True)
    patient_count = len(image_counts)
    if patient_count < get_required_patient_count(level):
        return math.inf
    order = np.argsort(scores)
    cumulative_weights = np.cumsum(1 / image_counts[patient_indices[order]])
    rank_by_patient = int(np.searchsorted(cumulative_weights, level * (patient_count + 1) - _ROUNDING_TOLERANCE))
    rank_by_image = math.ceil(level * (len(scores) + 1) - _ROUNDING_TOLERANCE) - 1
    rank = min(max(rank_by_patient, rank_by_image), len(scores) - 1)
    return float(scores[order[rank]])
