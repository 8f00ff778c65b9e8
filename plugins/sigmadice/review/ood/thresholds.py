"""Prediction limits, beyond which a feature of an image is out of distribution."""

import math

import numpy as np
from scipy import special

from sigmadice.review.stored_model import StoredModel

# The share of values at each end that may be outliers.
OUTLIER_SHARE = 0.05
# Widens a limit that comes from a quartile, which is a noisy estimate of the spread and ignores long tails.
_QUARTILE_SAFETY_FACTOR = 1.5


class Range(StoredModel):
    """The closed interval of a feature's in-distribution values.

    Attributes:
        low: The lower limit.
        high: The upper limit.
    """

    low: float
    high: float

    def excludes(self, values: np.ndarray) -> np.ndarray:
        """Test values against the interval.

        Args:
            values: Values of the feature.

        Returns:
            Booleans that are True outside the interval, and False for NaN.
        """
        return (values < self.low) | (values > self.high)


def fit_upper_threshold(values: np.ndarray, patient_count: int, false_positive_rate: float, is_trusted: bool) -> float:
    """Fit Student's upper prediction limit from the spread above the median, which half of the patients measure.

    Args:
        values: A feature of the reference images, (image,).
        patient_count: The number of patients that the images are from.
        false_positive_rate: The share of new, in-distribution images that may exceed the limit.
        is_trusted: True if all `values` are in distribution. The limit then also covers their empirical tail, which may
            be longer than a normal one. Otherwise the spread comes from the upper quartile, which resists outliers.

    Returns:
        The limit.
    """
    median, upper_quartile, tail_quantile = np.quantile(values, [0.5, 0.75, 1 - false_positive_rate])
    t_multiplier = special.stdtrit(patient_count / 2, 1 - false_positive_rate) * np.sqrt(1 + 1 / patient_count)
    if is_trusted:
        upper_sd = np.sqrt(2 * np.mean(np.maximum(values - median, 0) ** 2))
        return float(max(median + t_multiplier * upper_sd, tail_quantile))
    return float(median + _QUARTILE_SAFETY_FACTOR * t_multiplier * (upper_quartile - median) / special.ndtri(0.75))


def fit_range(
    values: np.ndarray, patient_count: int, false_positive_rate: float, is_trusted: bool, min_margin: float
) -> Range:
    """Fit a prediction limit on each side with `fit_upper_threshold`.

    Args:
        values: A feature of the reference images, (image,).
        patient_count: The number of patients that the images are from.
        false_positive_rate: The share of new, in-distribution images that may exceed each limit.
        is_trusted: True if all `values` are in distribution. Otherwise `OUTLIER_SHARE` at each end may be outliers.
        min_margin: The minimum distance of each limit from the most extreme in-distribution value.

    Returns:
        The interval.
    """
    outlier_count = 0 if is_trusted else math.ceil(OUTLIER_SHARE * len(values))
    sorted_values = np.sort(values)
    lower_limit = -fit_upper_threshold(-values, patient_count, false_positive_rate, is_trusted)
    upper_limit = fit_upper_threshold(values, patient_count, false_positive_rate, is_trusted)
    return Range(
        low=min(sorted_values[outlier_count] - min_margin, lower_limit),
        high=max(sorted_values[-1 - outlier_count] + min_margin, upper_limit),
    )
