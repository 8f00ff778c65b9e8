"""The performance of the review rule on labelled cases. A case counts by its worst class."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sigmadice.measures.statuses import REVIEW
from sigmadice.review.metrics import METRICS, Metric
from sigmadice.runs.reader import select_labelled_rows
from sigmadice.stats.proportions import compute_proportion_interval

# For each score's title: its column in results.csv, and the sign with which higher means more reliable.
_CONFIDENCE_SCORES = {
    "predicted Dice": ("dice_predicted", 1),
    "agreement": ("agreement", 1),
    "mean entropy": ("entropy", -1),
    "volume": ("volume", 1),
}


@dataclass(frozen=True)
class Proportion:
    """A proportion with a 95 % confidence interval that accounts for patients with several images.

    Attributes:
        count: The number of events.
        total: The number of observations.
        estimate: `count / total`.
        low: The lower confidence limit.
        high: The upper confidence limit.
    """

    count: int
    total: int
    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class RuleOutcome:
    """The rule's performance on labelled cases.

    Attributes:
        cleared: The proportion of cases that the rule cleared.
        unacceptable_of_cleared: The proportion of the cleared cases that were unacceptable.
        unacceptable_of_all: The proportion of all cases that were unacceptable.
    """

    cleared: Proportion
    unacceptable_of_cleared: Proportion
    unacceptable_of_all: Proportion


def estimate_proportion(events: Any, patients: Any) -> Proportion:
    """Estimate the proportion of True values.

    Args:
        events: An array or series of booleans, (observation,).
        patients: The patient of each observation.

    Returns:
        The proportion and its confidence interval.
    """
    return Proportion(int(np.sum(events)), len(events), *compute_proportion_interval(events, patients))


def compute_calibration_outcome(rule: Mapping[str, Any]) -> RuleOutcome:
    """Compute the rule's cross-validated performance on its calibration cases.

    Args:
        rule: The "review" entry of run.json, with `metric`, `trials` and an `acceptable` value.

    Returns:
        The performance.
    """
    metric = METRICS[rule["metric"]]
    trials = pd.DataFrame(rule["trials"])
    has_acceptable_bound = metric.is_acceptable(trials["bound"].to_numpy(float), rule["acceptable"])
    return _compute_outcome(
        is_cleared=has_acceptable_bound & ~trials["flagged"].to_numpy(),
        is_acceptable=metric.is_acceptable(trials["value"].to_numpy(float), rule["acceptable"]),
        patients=trials["patient"].to_numpy(),
    )


def compute_run_outcome(rows: pd.DataFrame, metric: Metric, acceptable: float) -> RuleOutcome:
    """Compute the rule's performance on a labelled run.

    Args:
        rows: Labelled rows of results.csv, with the column `case_status`, which covers undrawn classes too.
        metric: The metric that decides on review.
        acceptable: The worst value of `metric` that needs no review.

    Returns:
        The performance.
    """
    is_acceptable = metric.is_acceptable(metric.get_observed_values(rows), acceptable)
    cases = rows.assign(is_acceptable=is_acceptable).groupby("case")
    return _compute_outcome(
        is_cleared=(cases["case_status"].first() != REVIEW).to_numpy(),
        is_acceptable=cases["is_acceptable"].all().to_numpy(),
        patients=cases["patient"].first().to_numpy(),
    )


def select_held_out_rows(results: pd.DataFrame) -> pd.DataFrame:
    """Select the rows that can test the rule.

    Args:
        results: results.csv.

    Returns:
        The labelled rows of patients who have no image in the calibration.
    """
    rows = select_labelled_rows(results)
    return rows[rows["held_out"]] if "held_out" in rows else rows


def compute_bound_coverage(rows: pd.DataFrame, metric: Metric) -> Proportion:
    """Compute the empirical coverage of a bound.

    Args:
        rows: Labelled rows of results.csv, one per case and class, with `metric.bound_column`.
        metric: The bounded metric.

    Returns:
        The proportion of rows whose observed value is at least as good as their bound.
    """
    is_covered = metric.is_acceptable(metric.get_observed_values(rows), rows[metric.bound_column].to_numpy())
    return estimate_proportion(is_covered, rows["patient"].to_numpy())


def compute_case_scores(rows: pd.DataFrame) -> tuple[pd.Series, pd.DataFrame]:
    """Compute the inputs of a risk-coverage curve.

    A class that no pass found counts in the risk. It counts in the confidence only if no class of its case was found.

    Args:
        rows: Labelled rows of results.csv.

    Returns:
        Each case's risk, which is 1 minus its lowest Dice; and its lowest confidence, with a column for each score
        that `rows` have. Both are indexed by case.
    """
    scores = pd.DataFrame(
        {title: sign * rows[column] for title, (column, sign) in _CONFIDENCE_SCORES.items() if column in rows}
    )
    is_undetected = (rows["volume"] == 0) & ~(rows["found"] > 0)
    is_counted = ~is_undetected | is_undetected.groupby(rows["case"]).transform("all")
    confidence = scores[is_counted].fillna(-np.inf).groupby(rows["case"]).min()
    risk = 1 - rows.groupby("case")["dice"].min()
    return risk, confidence


def _compute_outcome(is_cleared: np.ndarray, is_acceptable: np.ndarray, patients: np.ndarray) -> RuleOutcome:
    return RuleOutcome(
        cleared=estimate_proportion(is_cleared, patients),
        unacceptable_of_cleared=estimate_proportion(~is_acceptable[is_cleared], patients[is_cleared]),
        unacceptable_of_all=estimate_proportion(~is_acceptable, patients),
    )
