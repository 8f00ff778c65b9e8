"""Finding the kinds of patient lesion that no synthetic lesion resembles in class, size and contrast."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

MAX_DIAMETER_RATIO = 1.25
MAX_CONTRAST_DIFFERENCE = 0.1  # in standard deviations of the image
_BIN_COUNT = 4
# A numeric subgroup with more levels is divided into quartiles.
_MAX_NUMERIC_LEVEL_COUNT = 8


def count_counterparts(lesions: pd.DataFrame, candidates: pd.DataFrame) -> np.ndarray:
    """Count the candidates of each lesion's class that are within both tolerances of it.

    Args:
        lesions: a row per lesion, with `class` and finite `diameter` and `contrast`.
        candidates: the same columns.

    Returns:
        A count for each row of `lesions`.
    """
    counts = np.zeros(len(lesions), int)
    points = _scale_to_tolerances(lesions)
    for class_name, class_candidates in candidates.groupby("class"):
        is_in_class = (lesions["class"] == class_name).to_numpy()
        tree = KDTree(_scale_to_tolerances(class_candidates))
        counts[is_in_class] = tree.query_ball_point(points[is_in_class], 1, p=np.inf, return_length=True)
    return counts


def _scale_to_tolerances(lesions: pd.DataFrame) -> np.ndarray:
    diameters = np.log(lesions["diameter"].to_numpy(float)) / np.log(MAX_DIAMETER_RATIO)
    return np.column_stack([diameters, lesions["contrast"].to_numpy(float) / MAX_CONTRAST_DIFFERENCE])


def tabulate_unmatched_lesions(
    patient: pd.DataFrame, synthetic: pd.DataFrame, subgroups: pd.DataFrame, unit: str
) -> list[dict[str, Any]]:
    """Count the patient lesions without a counterpart: in all, and by class, size, contrast and subgroup level.

    Args:
        patient: the columns of `count_counterparts`, and `patient`, with a `RangeIndex`.
        synthetic: the columns of `count_counterparts`.
        subgroups: a text column per subgroup variable, with the index of `patient` and "" for a blank.
        unit: the unit of `diameter`.

    Returns:
        Rows of `variable`, `level`, `lesion_count`, `unmatched_count` (no synthetic counterpart) and
        `reference_unmatched_count` (no counterpart in another patient). The first row is for all lesions.
    """
    other_patient_counts = count_counterparts(patient, patient)
    for _, lesions in patient.groupby("patient"):
        other_patient_counts[lesions.index] -= count_counterparts(lesions, lesions) if len(lesions) > 1 else 1
    indicators = pd.DataFrame(
        {
            "lesion_count": 1,
            "unmatched_count": count_counterparts(patient, synthetic) == 0,
            "reference_unmatched_count": other_patient_counts == 0,
        }
    )
    return [
        {"variable": variable, "level": level, **counts.to_dict()}
        for variable, levels in _iterate_groupings(patient, subgroups.to_dict("series"), unit)
        for level, counts in indicators.groupby(levels, observed=True).sum().iterrows()
    ]


def _iterate_groupings(
    lesions: pd.DataFrame, subgroups: Mapping[str, pd.Series], unit: str
) -> Iterator[tuple[str, pd.Series]]:
    """Yield each variable's title and each lesion's level of it, which is NaN for a blank."""
    yield "All lesions", pd.Series("", lesions.index)
    if lesions["class"].nunique() > 1:
        yield "Class", lesions["class"]
    yield f"Diameter ({unit})", _bin_into_quartiles(lesions["diameter"])
    yield "Contrast (SDs)", _bin_into_quartiles(lesions["contrast"])
    for name, cells in subgroups.items():
        levels = cells.mask(cells == "")
        numbers = pd.to_numeric(levels, errors="coerce")
        is_numeric = numbers.count() == levels.count()
        yield (
            name,
            _bin_into_quartiles(numbers) if is_numeric and levels.nunique() > _MAX_NUMERIC_LEVEL_COUNT else levels,
        )


def _bin_into_quartiles(values: pd.Series) -> pd.Series:
    """Return ordered categories that are named by the range of their values. Equal values share a category."""
    bins = (values.rank(method="min") - 1) * _BIN_COUNT // values.count()
    names = {
        number: " to ".join(dict.fromkeys(f"{limit:z.4g}" if abs(limit) >= 10 else f"{limit:z.3g}" for limit in limits))
        for number, limits in values.groupby(bins).agg(["min", "max"]).iterrows()
    }
    return bins.map(names).astype(pd.CategoricalDtype(list(dict.fromkeys(names.values())), ordered=True))
