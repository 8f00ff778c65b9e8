"""Reading a run directory, for calibration and the worklist."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from sigmadice.errors import InputError
from sigmadice.io.tables import read_table
from sigmadice.io.versions import read_versioned_json
from sigmadice.review.metrics import METRICS
from sigmadice.review.predictor import PREDICTOR_COLUMNS
from sigmadice.review.status import add_status_columns
from sigmadice.runs.schema import (
    BOOLEAN_COLUMNS,
    INPUTS_FILENAME,
    NUMERIC_COLUMNS,
    REFUSAL_KEY,
    REQUIRED_COLUMNS,
    REQUIRED_INPUT_COLUMNS,
    RESULTS_FILENAME,
    SETTINGS_FILENAME,
)

METRIC_COLUMNS = tuple(
    column for metric in METRICS.values() for column in (metric.name, metric.predicted_column, metric.bound_column)
)


@dataclass(frozen=True)
class StoredRun:
    """The main files of a complete run.

    Attributes:
        settings: run.json.
        results: results.csv, with one row per case and class.
        inputs: inputs.csv, with one row per case.
    """

    settings: dict[str, Any]
    results: pd.DataFrame
    inputs: pd.DataFrame


def get_run_file(run_directory: Path, filename: str) -> Path:
    """Get the path of a file that a complete run has.

    Args:
        run_directory: the output directory of a run.
        filename: the name of the file.

    Returns:
        The path of the existing file.

    Raises:
        InputError: if the run is incomplete or was refused, or `run_directory` holds no run.
    """
    path = run_directory / filename
    if path.is_file():
        return path
    if filename == RESULTS_FILENAME and (run_directory / SETTINGS_FILENAME).is_file():
        if refusal := read_run_settings(run_directory).get(REFUSAL_KEY):
            raise InputError(f"{run_directory}: the run was refused: {refusal}")
        raise InputError(
            f"{run_directory}: the run is not finished (it has no {filename}); wait for it, or run it again"
        )
    raise InputError(f"{run_directory}: not the output directory of a run (it has no {filename})")


def read_run_settings(run_directory: Path) -> dict[str, Any]:
    """Read run.json.

    Args:
        run_directory: the output directory of a run.

    Returns:
        The JSON object.

    Raises:
        InputError: if it is missing or invalid, or has a newer format than this release reads.
    """
    return read_versioned_json(get_run_file(run_directory, SETTINGS_FILENAME), "run")


def read_results(run_directory: Path) -> pd.DataFrame:
    """Read results.csv.

    Args:
        run_directory: the output directory of a run.

    Returns:
        One row per case and class. The status columns are added if a format 1 run lacks them.

    Raises:
        InputError: if the file or one of `REQUIRED_COLUMNS` is missing, or a numeric column holds text.
    """
    numeric_columns = (*PREDICTOR_COLUMNS, *NUMERIC_COLUMNS, *METRIC_COLUMNS)
    results = read_table(get_run_file(run_directory, RESULTS_FILENAME), REQUIRED_COLUMNS, numeric_columns)
    for column in BOOLEAN_COLUMNS:
        if column in results:
            results[column] = results[column].astype(str).str.lower() == "true"
    if "review" in results and "status" not in results:
        review_rule = read_run_settings(run_directory).get("review") or {}
        return add_status_columns(results, review_rule.get("acceptable"))
    return results


def read_run(run_directory: Path) -> StoredRun:
    """Read run.json, results.csv and inputs.csv.

    Args:
        run_directory: the output directory of a run.

    Returns:
        The three files.

    Raises:
        InputError: if one of them is missing or invalid.
    """
    results = read_results(run_directory)
    settings = read_run_settings(run_directory)
    inputs = read_table(get_run_file(run_directory, INPUTS_FILENAME), REQUIRED_INPUT_COLUMNS)
    return StoredRun(settings, results, inputs)


def select_labelled_rows(results: pd.DataFrame) -> pd.DataFrame:
    """Select the rows that were scored against a label.

    Args:
        results: results.csv.

    Returns:
        The rows that have a `dice`.
    """
    return results[results["dice"].notna()] if "dice" in results else results.iloc[:0]
