"""The calibration of voxel probabilities: the bins of a reliability diagram, and the expected calibration error."""

import numpy as np

_BIN_COUNT = 10
_BACKGROUND_THRESHOLD = 0.01


def compute_reliability(probability: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, float | None]:
    """Bin the voxels by probability, and compute the expected calibration error.

        error = sum over bins of |sum of probabilities - label voxel count| / foreground voxel count

    A foreground voxel is in the label, or has a probability above 0.01. Dividing by the count of all voxels would give
    any model of a small lesion an error near 0.

    Args:
        probability: shape (*spatial), from 0 to 1.
        label: booleans of the same shape.

    Returns:
        The sums of shape (3, 10), whose rows are each bin's voxel count, sum of probabilities and label voxel count;
        and the error, which is None with no foreground voxel.
    """
    is_foreground = (probability > _BACKGROUND_THRESHOLD) | label
    foreground = probability[is_foreground]
    bin_indices = np.minimum((foreground * _BIN_COUNT).astype(int), _BIN_COUNT - 1)
    voxel_counts = np.bincount(bin_indices, minlength=_BIN_COUNT).astype(float)
    probability_sums = np.bincount(bin_indices, foreground, _BIN_COUNT).astype(float)
    label_counts = np.bincount(bin_indices, label[is_foreground], _BIN_COUNT)
    # All background voxels belong to the first bin.
    voxel_counts[0] += probability.size - len(foreground)
    probability_sums[0] += max(probability.sum(dtype=float) - probability_sums.sum(), 0)
    error = float(np.abs(probability_sums - label_counts).sum() / len(foreground)) if len(foreground) else None
    return np.stack([voxel_counts, probability_sums, label_counts]), error
