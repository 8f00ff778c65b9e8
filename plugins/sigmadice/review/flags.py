"""The review rule: the `review`, `reason` and status columns of results.csv, and the order of the worklist."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from sigmadice.errors import InputError
from sigmadice.review.calibration import Calibration
from sigmadice.review.empty_masks import get_empty_mask_reasons
from sigmadice.review.metrics import METRICS, Metric
from sigmadice.review.ood.detector import get_ood_reasons
from sigmadice.review.status import add_status_columns
from sigmadice.review.unlearnt_classes import get_unlearnt_class_reasons
from sigmadice.runs.schema import REQUIRED_COLUMNS

_ABSENT_CLASS_RISK_SCORE = -1


def resolve_acceptable_value(calibration: Calibration | None, acceptable: float | None) -> float | None:
    """Resolve the worst value of the calibration's metric that needs no review.

    Args:
        calibration: The calibration that applies to the run, if any.
        acceptable: The run's own setting, if any.

    Returns:
        `acceptable` if it is set, otherwise the calibration's value, or None.

    Raises:
        InputError: If `acceptable` is out of range, or is set without a calibration.
    """
    if calibration is None:
        if acceptable is not None:
            raise InputError("`acceptable` needs a calibration that fits this run: see `sigmadice calibrate`")
        return None
    METRICS[calibration.metric].check_acceptable(acceptable)
    return calibration.acceptable if acceptable is None else acceptable


def flag_cases(
    results: pd.DataFrame,
    inputs: pd.DataFrame,
    calibration: Calibration | None,
    expected_classes: Collection[str] = (),
    acceptable: float | None = None,
    declared_format: Mapping[str, Any] | None = None,
    unlearnt_classes: Collection[str] = (),
) -> pd.DataFrame:
    """Flag unusual inputs, unlearnt classes, implausible empty masks and unacceptable bounds, and rank the cases.

    Args:
        results: The measures of results.csv, one row per case and class.
        inputs: inputs.csv, one row per case.
        calibration: The calibration that applies to the run, if any.
        expected_classes: The classes that every case must have.
        acceptable: Overrides the calibration's acceptable value.
        declared_format: The description of the input in the bundle's metadata, under `network_data_format`.
        unlearnt_classes: The classes that the model did not learn.

    Returns:
        A copy of `results`, sorted by rank, with `review`, `reason`, `unusual`, `status`, `case_status` and `rank`
        (the case's position, from 1). A calibration adds each metric's prediction and bound, and `held_out`, which
        is False for patients with an image in the calibration.

    Raises:
        InputError: If `acceptable` is out of range, or is set without a calibration.
    """
    acceptable = resolve_acceptable_value(calibration, acceptable)
    if results.empty:
        return pd.DataFrame(columns=[*REQUIRED_COLUMNS, "review", "reason", "unusual", "status", "case_status", "rank"])
    rows = results.reset_index(drop=True).astype({"class": str, "agreement": float, "found": float, "volume": float})
    reference = calibration.reference if calibration else None
    case_ood_reasons = get_ood_reasons(inputs, reference, declared_format or {}, compare_within_run=calibration is None)
    ood_reasons = rows["case"].map(dict(zip(inputs["case"], case_ood_reasons, strict=True))).fillna("")
    is_unusual = ood_reasons != ""
    reason_columns = [
        ("unusual input: " + ood_reasons).where(is_unusual, ""),
        get_unlearnt_class_reasons(rows, unlearnt_classes),
        get_empty_mask_reasons(rows, expected_classes),
    ]
    metric = None
    if calibration:
        metric = METRICS[calibration.metric]
        rows = _add_calibrated_columns(rows, inputs, calibration)
        if acceptable is not None:
            reason_columns.append(_get_bound_reasons(rows, metric, acceptable))
    reasons = pd.Series(["; ".join(filter(None, row_reasons)) for row_reasons in zip(*reason_columns, strict=True)])
    rows = add_status_columns(rows.assign(review=reasons != "", reason=reasons, unusual=is_unusual), acceptable)
    return _rank_cases(rows, compute_risk_scores(rows, metric, expected_classes))


def compute_risk_scores(rows: pd.DataFrame, metric: Metric | None, expected_classes: Collection[str]) -> pd.Series:
    """Compute the score that orders cases with equal flags. Higher is worse.

    Args:
        rows: Rows of results.csv.
        metric: The calibration's metric, whose predicted value decides. With None, `agreement` decides.
        expected_classes: The classes that every case must have.

    Returns:
        One score per row: infinity for a blank value, and -1 for the empty mask of a plausibly absent class.
    """
    if metric is None:
        scores = 1 - rows["agreement"]
    elif metric.is_distance:
        scores = rows[metric.predicted_column]
    else:
        scores = 1 - rows[metric.predicted_column]
    is_absent = (rows["volume"] == 0) & (get_empty_mask_reasons(rows, expected_classes) == "")
    return scores.fillna(np.inf).mask(is_absent, _ABSENT_CLASS_RISK_SCORE)


def sort_by_rank(rows: pd.DataFrame, risk_scores: pd.Series) -> pd.DataFrame:
    """Sort cases by `rank`, and a case's rows so that the first has the score that decided its rank.

    Args:
        rows: Rows of results.csv, with `rank` and `review`.
        risk_scores: Their scores from `compute_risk_scores`.

    Returns:
        The sorted rows, with a new index.
    """
    keys = rows[["rank", "review"]].assign(risk_score=risk_scores)
    order = keys.sort_values(["rank", "risk_score", "review"], ascending=[True, False, False], kind="stable").index
    return rows.loc[order].reset_index(drop=True)


def describe_rule(calibration: Calibration | None, acceptable: float | None = None) -> dict[str, object] | None:
    """Describe the review rule for the worklist.

    Args:
        calibration: The calibration that applies to the run, if any.
        acceptable: Overrides the calibration's acceptable value.

    Returns:
        The "review" entry of run.json, or None without a calibration.
    """
    if calibration is None:
        return None
    included_fields = {"metric", "level", "cases", "patients", "patients_known", "trials"}
    return calibration.model_dump(include=included_fields) | {
        "acceptable": resolve_acceptable_value(calibration, acceptable),
        "checks_appearance": bool(calibration.reference and calibration.reference.channels),
    }


def _add_calibrated_columns(rows: pd.DataFrame, inputs: pd.DataFrame, calibration: Calibration) -> pd.DataFrame:
    for metric_name, bound in calibration.bounds.items():
        rows = rows.assign(**bound.compute_columns(rows, METRICS[metric_name]))
    calibration_patients = inputs.loc[inputs["digest"].isin(calibration.digests), "patient"]
    return rows.assign(held_out=~rows["patient"].isin(calibration_patients))


def _get_bound_reasons(rows: pd.DataFrame, metric: Metric, acceptable: float) -> pd.Series:
    direction = "above" if metric.is_distance else "under"
    is_acceptable = metric.is_acceptable(rows[metric.bound_column].to_numpy(), acceptable)
    return pd.Series(np.where(is_acceptable, "", f"{metric.title} may be {direction} {acceptable:g}"))


def _rank_cases(rows: pd.DataFrame, risk_scores: pd.Series) -> pd.DataFrame:
    """Add `rank` and sort by it: unusual inputs, then other flagged cases, then the rest.

    Within each group, cases are ordered by the highest of their `risk_scores`, and ties by name.
    """
    keys = rows[["unusual", "review"]].assign(risk_score=risk_scores)
    cases = keys.groupby(rows["case"]).max().sort_values(list(keys), ascending=False, kind="stable")
    ranks = rows["case"].map(pd.Series(np.arange(1, len(cases) + 1), index=cases.index))
    return sort_by_rank(rows.assign(rank=ranks), risk_scores)
