"""Confidence intervals for a proportion of cases, where one patient's cases are correlated."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from sigmadice.stats.interval import Interval


def compute_wilson_interval(proportion: float, sample_size: float, quantile: float) -> Interval:
    """Compute Wilson's score interval.

    With `a = quantile^2 / n`, the bounds are `(p + a / 2 ± quantile * sqrt(p (1 - p) / n + a / (4 n))) / (1 + a)`.

    Args:
        proportion: the observed proportion p.
        sample_size: the number n of independent trials, which need not be an integer.
        quantile: the two-sided critical value, such as 1.96.

    Returns:
        `proportion` with its bounds.
    """
    shrinkage = quantile**2 / sample_size
    centre = (proportion + shrinkage / 2) / (1 + shrinkage)
    variance = proportion * (1 - proportion) / sample_size + shrinkage / (4 * sample_size)
    half_width = quantile * np.sqrt(variance) / (1 + shrinkage)
    low = np.clip(centre - half_width, 0, proportion)
    high = np.clip(centre + half_width, proportion, 1)
    return Interval(float(proportion), float(low), float(high))


def compute_proportion_interval(successes: ArrayLike, clusters: ArrayLike, level: float = 0.95) -> Interval:
    """Estimate a proportion p with Wilson's interval at the effective sample size.

        effective size = min(p (1 - p) / cluster-robust variance of p, case count)

    If p is 0 or 1, the correlation within a patient cannot be estimated, so it is taken as 1. The effective size is
    then `case count^2 / sum(cases per patient^2)`. The critical value is Student's, for `patient count - 1`.

    Args:
        successes: shape (cases,), each 0 or 1.
        clusters: shape (cases,), each case's patient.
        level: the confidence level.

    Returns:
        The proportion with its bounds. With one patient the bounds are NaN, and with no cases all three values are.
    """
    outcomes = np.asarray(successes, dtype=float)
    case_count = outcomes.size
    if not case_count:
        return Interval()
    proportion = float(outcomes.mean())
    _, patient_indices, cluster_sizes = np.unique(np.asarray(clusters), return_inverse=True, return_counts=True)
    patient_count = len(cluster_sizes)
    if patient_count < 2:
        return Interval(proportion)
    if 0 < proportion < 1:
        residual_sums = np.bincount(patient_indices, outcomes - proportion)
        cluster_variance = (residual_sums**2).sum() / case_count**2 * patient_count / (patient_count - 1)
        bernoulli_variance = proportion * (1 - proportion)
        effective_size = bernoulli_variance / max(cluster_variance, bernoulli_variance / case_count)
    else:
        effective_size = float(case_count**2 / (cluster_sizes**2).sum())
    return compute_wilson_interval(proportion, effective_size, special.stdtrit(patient_count - 1, (1 + level) / 2))
