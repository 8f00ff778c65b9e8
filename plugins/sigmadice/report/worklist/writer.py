"""Writing a run's worklist page, report.html, and its summary.json."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from sigmadice.io.files import convert_to_json_value, write_json
from sigmadice.io.tables import read_table
from sigmadice.measures.statuses import STATUSES
from sigmadice.report.figures import encode_data_uri
from sigmadice.report.page import write_page
from sigmadice.report.worklist.figures import render_reliability_plot, render_risk_coverage_plot
from sigmadice.report.worklist.summary import summarise_run
from sigmadice.review.evidence import select_held_out_rows
from sigmadice.review.flags import compute_risk_scores, sort_by_rank
from sigmadice.review.metrics import METRICS, Metric
from sigmadice.review.ood.detector import MIN_PATIENT_COUNT, has_images
from sigmadice.review.status import count_case_statuses, format_status_counts
from sigmadice.runs.reader import get_run_file, read_results, read_run_settings, select_labelled_rows
from sigmadice.runs.schema import FAILURES_FILENAME, INPUTS_FILENAME, get_preview_path

MAX_PREVIEW_BYTES = 80_000_000  # The previews of about 2,000 volumes or 8,000 2D images.
_MAX_LISTED_CLASS_COUNT = 3
_RELIABILITY_NUMERIC_COLUMNS = ("bin", "voxels", "probability", "observed")


@dataclass(frozen=True)
class _NumericColumn:
    """A column of the table of cases. `is_higher_worse` decides at which end a blank value is sorted."""

    name: str
    title: str
    digits: int
    is_higher_worse: bool


def write_worklist(run_directory: Path) -> Path:
    """Write report.html and summary.json from the tables of a run.

    Args:
        run_directory: The output directory of a finished run.

    Returns:
        The path of report.html.

    Raises:
        InputError: If a required file of the run is missing or damaged.
    """
    settings = read_run_settings(run_directory)
    results = read_results(run_directory)
    inputs = read_table(
        get_run_file(run_directory, INPUTS_FILENAME), ("case",), (), lambda name: name in ("case", "kind")
    )
    failure_table = _read_optional_table(run_directory / FAILURES_FILENAME, ("case", "file", "cause"))
    failures = [] if failure_table is None else failure_table.fillna("").to_dict("records")
    reliability = _read_optional_table(
        run_directory / "reliability.csv", ("class", *_RELIABILITY_NUMERIC_COLUMNS), _RELIABILITY_NUMERIC_COLUMNS
    )
    summary = convert_to_json_value(summarise_run(settings, results, len(failures), has_images(inputs)))
    write_json(run_directory / "summary.json", summary)
    calibrated_metric = METRICS[summary["rule"]["metric"]] if summary["rule"] else None
    held_out_rows = select_held_out_rows(results)
    return write_page(
        run_directory / "report.html",
        "worklist.html",
        summary=summary,
        status_counts=format_status_counts(count_case_statuses(results)),
        statuses=STATUSES,
        metrics=METRICS,
        min_reference_patient_count=MIN_PATIENT_COUNT,
        columns=_choose_columns(results, calibrated_metric),
        cases=list(_create_case_entries(_sort_results(results, calibrated_metric, settings), run_directory)),
        failures=failures,
        risk_coverage_plot=render_risk_coverage_plot(held_out_rows) if len(held_out_rows) else None,
        reliability_plot=None if reliability is None else render_reliability_plot(reliability),
    )


def _read_optional_table(
    path: Path, required_columns: tuple[str, ...], numeric_columns: tuple[str, ...] = ()
) -> pd.DataFrame | None:
    """Return the table, or None if it is missing or has no row."""
    if not path.is_file():
        return None
    table = read_table(path, required_columns, numeric_columns)
    return None if table.empty else table


def _choose_columns(results: pd.DataFrame, calibrated_metric: Metric | None) -> list[_NumericColumn]:
    metric = calibrated_metric or METRICS["dice"]
    titles = {}
    if calibrated_metric:
        titles[metric.predicted_column] = f"Predicted {metric.title}"
        titles[metric.bound_column] = "Upper bound" if metric.is_distance else "Lower bound"
    if len(select_labelled_rows(results)):
        titles[metric.name] = f"True {metric.title}"
    digits = 1 if metric.is_distance else 3
    columns = [
        _NumericColumn(name, title, digits, metric.is_distance) for name, title in titles.items() if name in results
    ]
    return [*columns, _NumericColumn("agreement", "Agreement", digits=3, is_higher_worse=False)]


def _sort_results(results: pd.DataFrame, calibrated_metric: Metric | None, settings: Mapping[str, Any]) -> pd.DataFrame:
    """Sort `results` as the page states, whatever their order in results.csv. `settings` is run.json."""
    if results.empty:
        return results
    return sort_by_rank(results, compute_risk_scores(results, calibrated_metric, settings.get("expected") or ()))


def _create_case_entries(results: pd.DataFrame, run_directory: Path) -> Iterator[dict[str, Any]]:
    """Yield each case's first row, the reasons of all its classes, and its preview, in the order of `results`.

    Previews are embedded up to a total of `MAX_PREVIEW_BYTES`, which a browser can still load. Later ones are links.
    """
    reasons_by_case = _format_reasons_by_case(results)
    total_preview_bytes = 0
    for row in results.drop_duplicates("case").to_dict("records"):
        entry = {"row": row, "reasons": reasons_by_case.get(row["case"], []), "preview_uri": None, "preview_link": None}
        relative_path = get_preview_path(row["case"])
        preview_path = run_directory / relative_path
        if preview_path.is_file():
            entry["preview_link"] = str(relative_path)
            total_preview_bytes += preview_path.stat().st_size
            if total_preview_bytes <= MAX_PREVIEW_BYTES:
                entry["preview_uri"] = encode_data_uri(preview_path.read_bytes())
        yield entry


def _format_reasons_by_case(results: pd.DataFrame) -> dict[str, list[str]]:
    """Return each flagged case's distinct reasons. A reason names its classes unless it applies to all of them."""
    class_names_by_reason: dict[tuple[str, str], list[str]] = {}
    for case_name, class_name, reasons in results.loc[results["review"], ["case", "class", "reason"]].to_numpy():
        for reason in reasons.split("; "):
            class_names_by_reason.setdefault((case_name, reason), []).append(class_name)
    class_count = results["class"].nunique()
    reasons_by_case: dict[str, list[str]] = {}
    for (case_name, reason), class_names in class_names_by_reason.items():
        text = f"{reason} ({_format_class_list(class_names)})" if len(class_names) < class_count else reason
        reasons_by_case.setdefault(case_name, []).append(text)
    return reasons_by_case


def _format_class_list(class_names: list[str]) -> str:
    listed_names = ", ".join(class_names[:_MAX_LISTED_CLASS_COUNT])
    omitted_count = len(class_names) - _MAX_LISTED_CLASS_COUNT
    return f"{listed_names} and {omitted_count} more" if omitted_count > 0 else listed_names
