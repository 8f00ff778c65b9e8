"""The `status` and `case_status` columns of results.csv."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from sigmadice.measures.statuses import CLEARED, REVIEW, STATUSES, UNASSESSED


def add_status_columns(results: pd.DataFrame, acceptable: float | None) -> pd.DataFrame:
    """Add `status`, which describes a row's class, and `case_status`, which is `review` if any class of the case is.

    Args:
        results: One row per case and class, with `case` and the boolean `review`.
        acceptable: The value that the rows' calibrated bounds were compared with. None if no calibration fits the run
            or it has no acceptable value; rows without a flag are then `unassessed`, not `cleared`.

    Returns:
        A copy of `results` with both columns.
    """
    unflagged_status = UNASSESSED if acceptable is None else CLEARED
    is_flagged = results["review"].astype(bool)
    return results.assign(
        status=np.where(is_flagged, REVIEW, unflagged_status),
        case_status=np.where(is_flagged.groupby(results["case"]).transform("any"), REVIEW, unflagged_status),
    )


def count_case_statuses(results: pd.DataFrame) -> dict[str, int]:
    """Count the cases of each status.

    Args:
        results: Rows of results.csv, with `case` and `case_status`.

    Returns:
        The number of cases for `review`, `unassessed` and `cleared`.
    """
    counts = results.drop_duplicates("case")["case_status"].value_counts()
    return {status: int(counts.get(status, 0)) for status in STATUSES}


def format_status_counts(counts: Mapping[str, int]) -> str:
    """Format the number of cases of each status.

    Args:
        counts: The result of `count_case_statuses`.

    Returns:
        Text such as "23 to review, 338 unassessed, 0 cleared".
    """
    return f"{counts[REVIEW]:,} to review, {counts[UNASSESSED]:,} unassessed, {counts[CLEARED]:,} cleared"


def format_status_message(results: pd.DataFrame) -> str:
    """Format the line that a command prints after a run.

    Args:
        results: results.csv.

    Returns:
        The number of cases of each status, with a warning if any is unassessed.
    """
    counts = count_case_statuses(results)
    message = f"Cases: {format_status_counts(counts)}."
    if counts[UNASSESSED]:
        message += " An unassessed case may be wrong: only a calibration with an acceptable value can clear it."
    return message
