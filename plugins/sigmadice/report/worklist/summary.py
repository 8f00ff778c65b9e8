"""The summary statistics of a run, as in summary.json, and the printed summary of a calibration."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import pandas as pd

from sigmadice import __version__
from sigmadice.io.versions import FORMAT_VERSIONS
from sigmadice.measures.endpoints import compute_endpoints
from sigmadice.measures.statuses import CLEARED, REVIEW, UNASSESSED
from sigmadice.report.page import format_percent
from sigmadice.review import evidence
from sigmadice.review.calibration import Calibration
from sigmadice.review.flags import describe_rule
from sigmadice.review.metrics import METRICS
from sigmadice.review.status import count_case_statuses
from sigmadice.runs.reader import select_labelled_rows
from sigmadice.stats.ranking import compute_aurc

# If the confidence interval of the share of unusual inputs is entirely above this, the distribution has shifted.
_OOD_FALSE_POSITIVE_RATE = 0.05


def summarise_run(
    settings: Mapping[str, Any], results: pd.DataFrame, failure_count: int, has_images: bool
) -> dict[str, Any]:
    """Compute the statistics that the worklist shows.

    Args:
        settings: run.json.
        results: results.csv.
        failure_count: The number of rows of failures.csv.
        has_images: False if the run had no images, so that its inputs were not checked.

    Returns:
        The content of summary.json, with NaN or None for a missing value.
    """
    rule = settings.get("review")
    cases = results.groupby("case").agg({"patient": "first", "review": "any", "unusual": "any"})
    held_out_rows = evidence.select_held_out_rows(results)
    status_counts = count_case_statuses(results)
    can_clear = rule and rule["acceptable"] is not None
    return {
        "format": FORMAT_VERSIONS["run_summary"],
        "version": __version__,
        "settings": {name: value for name, value in settings.items() if name != "review"},
        "rule": rule and {name: value for name, value in rule.items() if name != "trials"},
        "cases": len(cases),
        "patients": cases["patient"].nunique(),
        "failed": failure_count,
        "to_review": status_counts[REVIEW],
        "unassessed": status_counts[UNASSESSED],
        "cleared": status_counts[CLEARED],
        "unusual": _summarise_unusual_inputs(cases) if has_images else None,
        "labelled": select_labelled_rows(results)["case"].nunique(),
        "held_out": held_out_rows["case"].nunique(),
        "clearance": _summarise_clearance(settings["review"], cases, held_out_rows) if can_clear else None,
        "bound_held": _summarise_coverage(held_out_rows) if len(held_out_rows) else {},
        "aurc": _compute_aurc_by_score(held_out_rows) if len(held_out_rows) else {},
        "classes": summarise_classes(results),
    }


def summarise_classes(results: pd.DataFrame) -> list[dict[str, Any]]:
    """Aggregate a run's results by class.

    Args:
        results: Rows of results.csv.

    Returns:
        For each class, by name: the case counts `segmented`, `to_review` and `positives`; the means of `agreement` and
        `ece`; and `dice`, `surface_dice`, `miss_rate` and `hd95_median` over the cases whose label contains the class.
    """
    rows = results.reindex(columns=["class", "agreement", "ece", "label_volume", "surface_dice", "hd95"])
    is_positive = rows["label_volume"] > 0
    positive_rows = rows[is_positive]
    endpoints = compute_endpoints(results)
    indicators = pd.DataFrame(
        {"segmented": results["volume"] > 0, "to_review": results["review"], "positives": is_positive}
    )
    table = indicators.groupby(rows["class"]).sum().join(rows.groupby("class")[["agreement", "ece"]].mean())
    table["dice"] = endpoints["dice_mean"]
    table["surface_dice"] = positive_rows.groupby("class")["surface_dice"].mean()
    table["miss_rate"] = endpoints["miss_rate"]
    # An empty mask has a blank HD95, which is the worst distance. It raises the median instead of being dropped.
    table["hd95_median"] = positive_rows["hd95"].fillna(float("inf")).groupby(positive_rows["class"]).median()
    return table.reset_index().to_dict("records")


def describe_calibration(calibration: Calibration) -> list[str]:
    """Describe a calibration's data and its cross-validated performance.

    Args:
        calibration: The calibration.

    Returns:
        The lines that `sigmadice calibrate` prints.
    """
    metric = METRICS[calibration.metric]
    rule = describe_rule(calibration)
    lines = [
        f"Calibrated on {calibration.cases} cases of {calibration.patients} patients, level {calibration.level:g}."
    ]
    if not calibration.patients_known:
        lines.append("The data names no patients. The bound holds only if each image is of another person.")
    if rule is None or calibration.acceptable is None:
        lines.append("With no --acceptable value, cases are ranked, and none is cleared: the unflagged are unassessed.")
        return lines
    outcome = evidence.compute_calibration_outcome(rule)
    lines.append(f"With an acceptable {metric.title} of {calibration.acceptable:g}, on cases left out of the rule:")
    lines.append(f"  cleared: {_format_proportion(outcome.cleared)}")
    if outcome.cleared.count:
        lines.append(f"  unacceptable among the cleared: {_format_proportion(outcome.unacceptable_of_cleared)}")
    lines.append(f"  unacceptable among all: {_format_proportion(outcome.unacceptable_of_all)}")
    return lines


def _summarise_unusual_inputs(cases: pd.DataFrame) -> dict[str, Any]:
    proportion = evidence.estimate_proportion(cases["unusual"], cases["patient"])
    return asdict(proportion) | {"shifted": bool(proportion.low > _OOD_FALSE_POSITIVE_RATE)}


def _summarise_clearance(rule: Mapping[str, Any], cases: pd.DataFrame, held_out_rows: pd.DataFrame) -> dict[str, Any]:
    """Return the share cleared in this run, and the rule's performance on its held-out labels if it has any."""
    metric = METRICS[rule["metric"]]
    if len(held_out_rows) > 0 and metric.name in held_out_rows:
        evidence_source = "this run"
        outcome = evidence.compute_run_outcome(held_out_rows, metric, rule["acceptable"])
    else:
        evidence_source = "calibration"
        outcome = evidence.compute_calibration_outcome(rule)
    return {
        "cleared": asdict(evidence.estimate_proportion(~cases["review"], cases["patient"])),
        "evidence": evidence_source,
        "record": asdict(outcome),
    }


def _summarise_coverage(rows: pd.DataFrame) -> dict[str, dict[str, Any]]:
    return {
        name: asdict(evidence.compute_bound_coverage(rows, metric))
        for name, metric in METRICS.items()
        if metric.bound_column in rows and name in rows
    }


def _compute_aurc_by_score(rows: pd.DataFrame) -> dict[str, float]:
    risk, confidence = evidence.compute_case_scores(rows)
    areas = {title: compute_aurc(scores, risk) for title, scores in confidence.items()}
    return areas | {"perfect order": compute_aurc(-risk, risk), "random order": float(risk.mean())}


def _format_proportion(proportion: evidence.Proportion) -> str:
    interval = f"95 % confidence interval {format_percent(proportion.low)} to {format_percent(proportion.high)}"
    return f"{proportion.count} of {proportion.total} ({format_percent(proportion.estimate)}; {interval})"
