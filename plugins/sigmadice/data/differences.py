"""Comparing two inspected data sets."""

from typing import Any

import pandas as pd

from sigmadice.data.inspection import Inspection
from sigmadice.data.patient_ids import normalize_patient_id

_MEASURE_TITLE_BY_COLUMN = {
    "size_x": "Width (voxels)",
    "size_y": "Height (voxels)",
    "size_z": "Slices",
    "spacing_x": "Spacing along x (mm)",
    "spacing_y": "Spacing along y (mm)",
    "spacing_z": "Spacing along z (mm)",
    "intensity_low": "Intensity, 1st percentile",
    "intensity_mean": "Intensity, mean",
    "intensity_high": "Intensity, 99th percentile",
    "roughness": "Roughness (SDs)",
    "lesions": "Lesions per labelled case",
}
_CATEGORY_TITLE_BY_COLUMN = {"kind": "dimensions or channels", "modality": "modality", "unit": "unit of length"}
# Values are ranked at this precision, so that spacings that differ only in their rounding are ties.
_SIGNIFICANT_DIGITS = 4


def get_dataset_measures(inspection: Inspection) -> dict[str, pd.Series]:
    """Collect the numeric measures of a data set.

    Args:
        inspection: the inspected data set.

    Returns:
        The non-blank values of each measure that has any, by title. Diameters in mm and in pixels are two measures.
    """
    measures = {title: inspection.cases[column] for column, title in _MEASURE_TITLE_BY_COLUMN.items()}
    for unit, lesions in inspection.lesions.groupby("unit"):
        measures[f"Lesion diameter ({unit})"] = lesions["diameter"]
    measures["Lesion contrast (SDs)"] = inspection.lesions["contrast"]
    return {title: values.dropna().astype(float) for title, values in measures.items() if values.notna().any()}


def compute_dataset_differences(first: Inspection, second: Inspection) -> list[dict[str, Any]]:
    """Compare the measures that two data sets both have.

    Args:
        first: one inspected data set.
        second: the other.

    Returns:
        One row per measure, by descending |delta|: its title as `measure`, the medians as `first` and `second`, and
        Cliff's `delta`, P(second > first) - P(second < first).
    """
    first_measures = get_dataset_measures(first)
    second_measures = get_dataset_measures(second)
    rows: list[dict[str, Any]] = [
        {
            "measure": title,
            "first": first_values.median(),
            "second": second_measures[title].median(),
            "delta": _compute_cliffs_delta(first_values, second_measures[title]),
        }
        for title, first_values in first_measures.items()
        if title in second_measures
    ]
    return sorted(rows, key=lambda row: -abs(row["delta"]))


def _compute_cliffs_delta(first_values: pd.Series, second_values: pd.Series) -> float:
    rounded_values = pd.concat([first_values, second_values]).map(
        lambda value: float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
    )
    second_ranks = rounded_values.rank().iloc[len(first_values) :]
    # Mann-Whitney's U over the number of pairs: P(second > first) + P(tie) / 2.
    probability_greater = (second_ranks.mean() - (len(second_values) + 1) / 2) / len(first_values)
    return 2 * probability_greater - 1


def describe_dataset_mismatches(first: Inspection, second: Inspection) -> list[str]:
    """Find what prevents training on two data sets together.

    Args:
        first: one inspected data set.
        second: the other.

    Returns:
        A sentence for each difference in dimensions, modality, unit or classes, and for shared images or patients.
    """
    sentences = []
    for column, title in _CATEGORY_TITLE_BY_COLUMN.items():
        first_levels = _format_levels(first.cases[column])
        second_levels = _format_levels(second.cases[column])
        if first_levels and second_levels and first_levels != second_levels:
            sentences.append(f"They differ in {title}: {first_levels} against {second_levels}.")
    first_classes = _format_levels(first.lesions["class"]) or "none"
    second_classes = _format_levels(second.lesions["class"]) or "none"
    if first_classes != second_classes:
        sentences.append(f"They differ in their classes: {first_classes} against {second_classes}.")
    if shared_digests := set(first.cases["digest"]) & set(second.cases["digest"]):
        sentences.append(f"{len(shared_digests):,} images are in both data sets.")
    first_ids = set(map(normalize_patient_id, first.cases["patient"]))
    shared_ids = first_ids.intersection(map(normalize_patient_id, second.cases["patient"]))
    if shared_ids and first.data_set.patients_known and second.data_set.patients_known:
        sentences.append(f"{len(shared_ids):,} patient ids are in both data sets.")
    return sentences


def _format_levels(values: pd.Series) -> str:
    return ", ".join(sorted(set(values) - {""}))
