"""Confidence intervals for a study's endpoints: per mix, and for each mix's difference from the baseline.

The endpoints are mean Dice, its standard deviations over cases (`sigma_data`) and over passes (`sigma_case`), the miss
rate and the false alarm rate. A *row* is one test case under one model, and the first mix is the baseline.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sigmadice.measures.endpoints import SCORE_BY_ENDPOINT
from sigmadice.stats.contrasts import MIN_PATIENT_COUNT, MeanEstimate, ScoreSeries
from sigmadice.stats.layout import StudyLayout, divide_where_positive
from sigmadice.stats.multiplicity import compute_effective_comparison_count

# A standard deviation of Dice depends on a few missed cases, which a small test set often lacks.
MIN_PATIENT_COUNT_FOR_SIGMA = 50


@dataclass(frozen=True)
class ComparisonFamily:
    """What a study's simultaneous intervals must cover, beside each mix's difference from the baseline.

    Attributes:
        contrasts: the weights of further contrasts, each of shape (mixes,).
        seed_counts: the number of seeds at each look that the sequential rule may take. Empty for one look.
    """

    contrasts: Sequence[np.ndarray] = ()
    seed_counts: Sequence[int] = ()


_DIFFERENCES_ONLY = ComparisonFamily()


@dataclass(frozen=True)
class EndpointComparison:
    """One endpoint under every mix. Each array has shape (mixes, 3): estimate, low, high.

    Attributes:
        value: the endpoint.
        difference: the endpoint minus the baseline's; NaN for the baseline.
        adjusted: `difference`, with intervals that hold for all mixes at once.
        difference_estimate: the variances and counts behind `difference` and `adjusted`.
        contrasts: shape (contrasts, 3): the family's further contrasts, whose intervals hold together with `adjusted`.
        comparison_count: the effective number of comparisons in the family.
    """

    value: np.ndarray
    difference: np.ndarray
    adjusted: np.ndarray
    difference_estimate: MeanEstimate
    contrasts: np.ndarray
    comparison_count: float


def _compute_squared_deviations(dice: np.ndarray, layout: StudyLayout) -> np.ndarray:
    """Compute `(dice - model mean)^2 * n / (n - 1)`, whose mean over a model's n rows is its `sigma_data^2`."""
    means, counts = layout.compute_model_means(dice)
    row_to_model = layout.row_to_model
    bessel_factors = divide_where_positive(counts, counts - 1, np.nan)
    return (dice - means[:, row_to_model]) ** 2 * bessel_factors[:, row_to_model]


def _get_min_patient_count(endpoint: str) -> int:
    return MIN_PATIENT_COUNT_FOR_SIGMA if endpoint.startswith("sigma") else MIN_PATIENT_COUNT


def estimate_endpoint(endpoint: str, scores: np.ndarray, layout: StudyLayout) -> np.ndarray:
    """Estimate an endpoint under each mix.

    An endpoint is the mean of its score over cases, then seeds, then splits. The exception is `sigma_data`, which is
    the square root of that mean of the models' variances.

    Args:
        endpoint: a key of `SCORE_BY_ENDPOINT`.
        scores: shape (mixes, rows), the score that the endpoint summarises, with NaN where it is missing.
        layout: the model and the patient of each row.

    Returns:
        Shape (mixes, 3): estimate, low, high.
    """
    values = _compute_squared_deviations(scores, layout) if endpoint == "sigma_data" else scores
    observed = values[~np.isnan(values)]
    score_range = (0.0, 1.0) if endpoint.endswith("rate") or not observed.size else (observed.min(), observed.max())
    estimate = ScoreSeries(values, layout).estimate_means()
    intervals = estimate.compute_intervals(score_range, _get_min_patient_count(endpoint))
    return np.sqrt(intervals) if endpoint == "sigma_data" else intervals


def compare_endpoint(
    endpoint: str, scores: np.ndarray, layout: StudyLayout, family: ComparisonFamily = _DIFFERENCES_ONLY
) -> EndpointComparison:
    """Estimate an endpoint under each mix, and its paired difference from the baseline.

    `sigma_data` is not a mean, so the delta method linearises it. Each row's score becomes
    `sigma / 2 + squared deviation / (2 * sigma)`, which has the mean sigma and, to first order, the same variance.

    Args:
        endpoint: a key of `SCORE_BY_ENDPOINT`.
        scores: shape (mixes, rows), the score that the endpoint summarises, with NaN where it is missing.
        layout: the model and the patient of each row.
        family: what else the simultaneous intervals cover.

    Returns:
        The comparison. Differences are clipped to [-1, 1].
    """
    value = estimate_endpoint(endpoint, scores, layout)
    if endpoint == "sigma_data":
        sigma = value[:, :1]
        scores = sigma / 2 + _compute_squared_deviations(scores, layout) * divide_where_positive(0.5, sigma)
    series = ScoreSeries(scores, layout)
    mix_count = len(scores)
    identity = np.eye(mix_count)
    family_weights = np.vstack([identity[1:] - identity[0], *family.contrasts])
    family_estimate = series.estimate_contrasts(family_weights)
    correlation = family_estimate.compute_correlation(family_weights)
    comparison_count = compute_effective_comparison_count(correlation, family.seed_counts)

    estimate = series.estimate_differences()
    if endpoint.endswith("rate"):
        estimate = estimate.apply_rare_event_floor()
    min_patient_count = _get_min_patient_count(endpoint)
    difference = np.clip(estimate.compute_intervals(min_patient_count=min_patient_count), -1, 1)
    adjusted = np.clip(estimate.compute_simultaneous_intervals(comparison_count, min_patient_count), -1, 1)
    difference[0] = np.nan
    adjusted[0] = np.nan
    contrasts = family_estimate.compute_simultaneous_intervals(comparison_count, min_patient_count)[mix_count - 1 :]
    return EndpointComparison(value, difference, adjusted, estimate, contrasts, comparison_count)


def compare_endpoints(
    scores: Mapping[str, np.ndarray], layout: StudyLayout, family: ComparisonFamily = _DIFFERENCES_ONLY
) -> dict[str, EndpointComparison]:
    """Apply `compare_endpoint` to every endpoint whose score is given.

    Args:
        scores: arrays of shape (mixes, rows), by score name.
        layout: the model and the patient of each row.
        family: what else each endpoint's simultaneous intervals cover.

    Returns:
        The comparisons, by endpoint name.
    """
    return {
        endpoint: compare_endpoint(endpoint, scores[score_name], layout, family)
        for endpoint, score_name in SCORE_BY_ENDPOINT.items()
        if score_name in scores
    }
