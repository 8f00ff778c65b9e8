"""Building a run's tables from the measurements of its cases."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sigmadice.data.scans import Scan
from sigmadice.measures.case import CaseTables
from sigmadice.review.ood.features import compute_image_features
from sigmadice.runs.schema import EMPTY_TABLE_COLUMNS

MAX_FEATURE_CACHE_SIZE = 10_000
_feature_cache: dict[tuple, dict[str, Any]] = {}


class RecordedCase(NamedTuple):
    """The rows of one finished case.

    Attributes:
        input_row: its row of inputs.csv.
        tables: its rows of the other tables.
    """

    input_row: dict[str, Any]
    tables: CaseTables


def create_input_row(scan: Scan, has_image: bool) -> dict[str, Any]:
    """Create a case's row of inputs.csv.

    Args:
        scan: the case.
        has_image: False if `scan.image` is only a placeholder for the grid.

    Returns:
        The case's name, patient and pixel digest, and with an image the features for detecting unusual inputs.
    """
    features = _get_image_features(scan) if has_image else {}
    return {"case": scan.name, "patient": scan.patient, "digest": scan.digest, **features}


def _get_image_features(scan: Scan) -> dict[str, Any]:
    """The features are cached, because a study's worker evaluates every model on the same cases."""
    image = scan.image
    key = (scan.digest, image.shape, image.affine.tobytes(), image.in_mm, image.modality)
    if key not in _feature_cache:
        if len(_feature_cache) >= MAX_FEATURE_CACHE_SIZE:
            del _feature_cache[next(iter(_feature_cache))]
        _feature_cache[key] = compute_image_features(image)
    return _feature_cache[key]


def build_run_tables(cases: Iterable[RecordedCase], failures: Sequence[dict[str, str]]) -> dict[str, pd.DataFrame]:
    """Concatenate the rows of a run's cases, in the order of the case names.

    Args:
        cases: the finished cases. Of several with one name, as from a distributed sampler's padding, the last counts.
        failures: the rows of failures.csv.

    Returns:
        The tables by file stem, with `results` first. It has no review columns yet.
    """
    case_by_name = {case.input_row["case"]: case for case in cases}
    sorted_cases = [case_by_name[name] for name in sorted(case_by_name)]
    case_tables = [case.tables for case in sorted_cases]
    run_tables = {
        "results": pd.DataFrame([row for tables in case_tables for row in tables.results]),
        "passes": _build_pass_table([row for tables in case_tables for row in tables.passes]),
        "lesions": pd.DataFrame([row for tables in case_tables for row in tables.lesions]),
        "slices": pd.DataFrame([row for tables in case_tables for row in tables.slices]),
        "inputs": pd.DataFrame([case.input_row for case in sorted_cases]),
        "reliability": _build_reliability_table(case_tables),
        "failures": pd.DataFrame(failures).drop_duplicates(),
    }
    for name, columns in EMPTY_TABLE_COLUMNS.items():
        if run_tables[name].empty:
            run_tables[name] = pd.DataFrame(columns=list(columns))
    return run_tables


def _build_pass_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Expand rows whose values are a string or an array with one item per draw into one row per draw."""
    if not rows:
        return pd.DataFrame()
    draw_counts = [len(row["pass"]) for row in rows]
    columns = {}
    for name, first_value in rows[0].items():
        values = [row[name] for row in rows]
        if isinstance(first_value, str):
            columns[name] = np.repeat(np.array(values, object), draw_counts)
        else:
            columns[name] = np.concatenate(values)
    return pd.DataFrame(columns)


def _build_reliability_table(case_tables: list[CaseTables]) -> pd.DataFrame:
    """Pool the probability bins of all cases. Each class has sums of shape (3, bin)."""
    sums_by_class: dict[str, np.ndarray] = {}
    for tables in case_tables:
        for class_name, sums in tables.reliability.items():
            sums_by_class[class_name] = sums_by_class.get(class_name, 0) + sums
    return pd.DataFrame(
        {
            "class": class_name,
            "bin": bin_index,
            "voxels": int(voxel_count),
            "probability": probability_sum / voxel_count,
            "observed": positive_count / voxel_count,
        }
        for class_name, sums in sums_by_class.items()
        for bin_index, (voxel_count, probability_sum, positive_count) in enumerate(sums.T)
        if voxel_count
    )
