"""Fitting a calibration on the labelled cases of a run."""

import numpy as np
import pandas as pd

from sigmadice.errors import InputError
from sigmadice.review.bounds import (
    MetricBound,
    choose_residual_patients,
    compute_held_out_bounds,
    fit_bound,
    get_min_patient_count,
)
from sigmadice.review.calibration.model import Calibration, HeldOutCase
from sigmadice.review.empty_masks import get_empty_mask_reasons
from sigmadice.review.label_independence import CalibrationRefusedError, check_calibration_labels
from sigmadice.review.metrics import METRICS, Metric, get_metric
from sigmadice.review.ood.detector import fit_reference, has_images
from sigmadice.review.unlearnt_classes import get_unlearnt_class_reasons
from sigmadice.runs.reader import StoredRun, select_labelled_rows

_MIN_LEVEL = 0.5
_COPIED_SETTINGS = ("weights", "sampler", "passes", "tolerance", "fingerprint")


class TooFewPatientsError(CalibrationRefusedError):
    """The run has fewer labelled patients than the level requires. The message states how many are required."""


def fit_calibration(
    run: StoredRun, acceptable: float | None = None, level: float = 0.9, metric: str = "dice"
) -> Calibration:
    """Fit a bound for every metric that `run` has, and a reference for the detection of unusual inputs.

    Args:
        run: A run with labelled cases.
        acceptable: The worst value of `metric` that needs no review. With None, cases are only ranked.
        level: The probability with which a bound holds, in [0.5, 1).
        metric: The name of the metric that decides on review.

    Returns:
        The calibration.

    Raises:
        InputError: If `acceptable`, `level` or `metric` is invalid, or the run has no column `metric`.
        TooFewPatientsError: If the run has too few labelled patients for `level`.
        CalibrationRefusedError: If the labels are copies of the model's masks.
    """
    review_metric = get_metric(metric)
    review_metric.check_acceptable(acceptable)
    if not _MIN_LEVEL <= level < 1:
        raise InputError(f"the level must be at least {_MIN_LEVEL} and under 1, such as 0.9, not {level:g}")
    rows = _drop_duplicate_images(select_labelled_rows(run.results), run.inputs)
    if metric not in rows:
        raise InputError(f"the run's results.csv has no column '{metric}'")
    case_count = rows["case"].nunique()
    patient_count = rows["patient"].nunique()
    if patient_count < get_min_patient_count(level):
        raise TooFewPatientsError(
            f"too few patients to calibrate: level {level:g} needs labelled cases of at least "
            f"{get_min_patient_count(level)} patients, and the run has {case_count} of {patient_count}"
        )
    check_calibration_labels(rows, run.inputs)

    is_residual = choose_residual_patients(rows["patient"], level)
    fitting_rows = rows[~is_residual]
    residual_rows = rows[is_residual]
    bounds = {name: fit_bound(fitting_rows, residual_rows, METRICS[name], level) for name in METRICS if name in rows}
    inputs = run.inputs[run.inputs["case"].isin(rows["case"])]
    return Calibration.model_validate(
        {
            **{name: run.settings.get(name) for name in _COPIED_SETTINGS},
            "classes": list(rows["class"].unique()),
            "metric": metric,
            "level": level,
            "acceptable": acceptable,
            "cases": case_count,
            "patients": patient_count,
            "patients_known": run.settings.get("patients_known", True),
            "bounds": bounds,
            "reference": fit_reference(inputs) if has_images(inputs) else None,
            "trials": _cross_validate_bound(bounds[metric], residual_rows, run, review_metric, level),
            "digests": sorted(set(inputs["digest"].dropna())) if has_images(inputs) else [],
        }
    )


def _drop_duplicate_images(rows: pd.DataFrame, inputs: pd.DataFrame) -> pd.DataFrame:
    """Keep each image under one patient only, because a duplicate under another name is no further evidence."""
    if not has_images(inputs):
        return rows
    inputs = inputs[inputs["case"].isin(rows["case"])].dropna(subset="digest")
    is_duplicate = inputs["patient"] != inputs.groupby("digest")["patient"].transform("min")
    return rows[~rows["case"].isin(inputs.loc[is_duplicate, "case"])]


def _cross_validate_bound(
    bound: MetricBound, residual_rows: pd.DataFrame, run: StoredRun, metric: Metric, level: float
) -> list[HeldOutCase]:
    """Judge each residual case. A class that was not drawn has no observed value, but its flag and its bound count."""
    case_rows = run.results[run.results["case"].isin(residual_rows["case"])]
    undrawn_rows = case_rows[case_rows["dice"].isna()]
    rows = pd.concat([residual_rows, undrawn_rows], ignore_index=True)
    bounds = compute_held_out_bounds(bound.estimator, residual_rows, metric, level)
    if len(undrawn_rows):
        bounds = np.append(bounds, bound.compute_columns(undrawn_rows, metric)[metric.bound_column])
    is_suspect = get_empty_mask_reasons(rows, run.settings.get("expected") or ()) != ""
    is_unlearnt = get_unlearnt_class_reasons(rows, run.settings.get("unlearnt_classes") or ()) != ""
    # With this sign, higher is worse for every metric, so the maximum over a case's classes is its worst value.
    sign = 1 if metric.is_distance else -1
    signed_rows = pd.DataFrame(
        {
            "patient": pd.factorize(rows["patient"])[0],
            "flagged": (is_suspect | is_unlearnt).to_numpy(),
            "bound": sign * bounds,
            "value": np.append(sign * metric.get_observed_values(residual_rows), np.full(len(undrawn_rows), -np.inf)),
        }
    )
    signed_cases = signed_rows.fillna(np.inf).groupby(rows["case"].to_numpy()).max()
    return [
        HeldOutCase(
            patient=patient_index,
            flagged=is_flagged,
            bound=_replace_infinity(sign * signed_bound),
            value=_replace_infinity(sign * signed_value),
        )
        for patient_index, is_flagged, signed_bound, signed_value in signed_cases.itertuples(index=False)
    ]


def _replace_infinity(value: float) -> float | None:
    return value if np.isfinite(value) else None
