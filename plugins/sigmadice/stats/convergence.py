"""Detect models whose validation Dice was still rising when their training stopped."""

import numpy as np

_MIN_VALIDATION_COUNT = 3


def compute_late_gain(steps: np.ndarray, dice: np.ndarray, margin: float) -> tuple[float, float]:
    """Estimate the rise in validation Dice over the last third of training.

    A line is fitted by least squares to the validations in that third, or to the last three if it has fewer. Dice is
    noisy between validations, so the gain must also exceed twice its standard error:

        gain = slope * last step / 3
        still_improving = gain > max(margin / 2, 2 * standard error of gain)

    Args:
        steps: shape (validations,), the training step of each validation.
        dice: shape (validations,).
        margin: the smallest difference in Dice that matters.

    Returns:
        `gain`, and `still_improving` as 1.0 or 0.0. Both are NaN with fewer than three distinct steps.
    """
    distinct_steps = np.unique(steps)
    if len(distinct_steps) < _MIN_VALIDATION_COUNT:
        return np.nan, np.nan
    is_late = steps >= min(2 / 3 * steps.max(), distinct_steps[-_MIN_VALIDATION_COUNT])
    (gain, _), covariance = np.polyfit(3 * steps[is_late] / steps.max(), dice[is_late], 1, cov=True)
    standard_error = np.sqrt(covariance[0, 0])
    return float(gain), float(gain > max(margin / 2, 2 * standard_error))
