"""`cases.csv`: one row per case."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sigmadice.data.cases import Case, DataSet, ImageSource
from sigmadice.data.layouts.label_column import DOCUMENTED_HEADERS, find_label_column, find_structure_columns
from sigmadice.data.layouts.patient_column import is_patient_header, resolve_patient_ids
from sigmadice.data.layouts.structure_files import create_structure_source, read_structure_directory
from sigmadice.data.listing import FORMAT_BY_SUFFIX, get_suffix, parse_modality
from sigmadice.data.loading import create_image_source
from sigmadice.data.subgroups import select_subgroups, unify_levels
from sigmadice.io.tables import read_table
from sigmadice.io.yaml_files import resolve_path

_LOCATION_HEADERS = ("x", "y", "z")
_SPACING_HEADERS = ("spacing_x", "spacing_y")
_NUMERIC_HEADERS = _LOCATION_HEADERS + _SPACING_HEADERS
_RATER_HEADER = re.compile(r"rater[_-]?(\d+)")


def read_case_table(path: Path) -> DataSet:
    """List the cases of a table.

    Args:
        path: A CSV or TSV file with an `image` column. Relative paths in it start at its directory.

    Returns:
        One case per row. The image of an invalid row has a `problem`.

    Raises:
        InputError: If the table is unreadable, or its label or patient column is ambiguous.
    """

    def create_source(cell: str) -> ImageSource:
        return create_image_source(resolve_path(path.parent, cell)) if cell else ImageSource((path,))

    def create_label_source(cell: str, image: ImageSource) -> ImageSource:
        label_path = resolve_path(path.parent, cell)
        is_directory = get_suffix(label_path) not in FORMAT_BY_SUFFIX and label_path.is_dir()
        return (is_directory and read_structure_directory(label_path, image)) or create_image_source(label_path)

    def create_label(row: Mapping[str, Any], image: ImageSource) -> ImageSource | None:
        if not structure_headers:
            return create_label_source(row["label"], image) if row["label"] else None
        cells = {name: row[header] for name, header in structure_headers.items() if row[header]}
        return create_structure_source([(name, resolve_path(path.parent, cell)) for name, cell in cells.items()], image)

    table = read_table(path, required_columns=["image"], numeric_columns=_NUMERIC_HEADERS)
    table = table.fillna({header: "" for header in table if header not in _NUMERIC_HEADERS})
    rater_numbers = {header: int(match[1]) for header in table if (match := _RATER_HEADER.fullmatch(header))}
    rater_headers = sorted(rater_numbers, key=rater_numbers.__getitem__)
    location_headers = _LOCATION_HEADERS if "x" in table and "y" in table else ()
    reserved_headers = ("image", "case", *rater_headers, *_NUMERIC_HEADERS)
    columns = {header: table[header].tolist() for header in table if header not in reserved_headers}

    structure_headers = find_structure_columns(path, columns)
    columns = {header: cells for header, cells in columns.items() if header not in structure_headers.values()}
    label_header = find_label_column(path, columns)
    label_cells = columns.pop(label_header) if label_header else ""
    images = [create_source(cell) for cell in table["image"]]
    patient_ids = resolve_patient_ids(path, columns, [image.paths[0] for image in images])
    subgroup_columns, notes = _select_subgroup_columns(columns, patient_ids)
    rows = table.assign(label=label_cells, patient=patient_ids).to_dict("records")
    case_name_counts = Counter(row.get("case") for row in rows)
    has_patients = any(patient_ids)

    cases = []
    for index, (row, image) in enumerate(zip(rows, images, strict=True)):
        location = _get_numbers(row, location_headers)
        spacing = _get_numbers(row, _SPACING_HEADERS)
        problem = image.problem
        if cause := _describe_row_problem(row, location, spacing, has_patients, case_name_counts):
            problem = f"{path}: {row['image'] or f'case {index + 1}'} {cause}"
        cases.append(
            Case(
                name=row.get("case", ""),
                patient=row["patient"],
                image=replace(
                    image, modality=parse_modality(row.get("modality", "")), spacing=spacing, problem=problem
                ),
                label=create_label(row, image),
                raters=tuple(create_label_source(row[header], image) for header in rater_headers if row[header]),
                location=location or None,
                subgroups={name: cells[index] for name, cells in subgroup_columns.items()},
            )
        )
    return DataSet(path.parent, "cases.csv", tuple(cases), notes=notes)


def _select_subgroup_columns(
    columns: Mapping[str, Sequence[str]], patient_ids: Sequence[str]
) -> tuple[dict[str, list[str]], tuple[str, ...]]:
    """Return the cells of each subgroup by its output name, and a note for each column that was dropped."""
    candidates = {
        header: cells
        for header, cells in columns.items()
        if header not in DOCUMENTED_HEADERS and not is_patient_header(header)
    }
    name_by_header = select_subgroups(candidates, patient_ids)
    notes = tuple(
        f"The column '{header}' was left out, as it may identify people."
        for header in candidates
        if header not in name_by_header
    )
    return {name: unify_levels(candidates[header]) for header, name in name_by_header.items()}, notes


def _get_numbers(row: Mapping[str, Any], headers: Sequence[str]) -> tuple[float, ...]:
    """Return the cells of `row` under `headers` that are present and not blank."""
    return tuple(row[header] for header in headers if not math.isnan(row.get(header, math.nan)))


def _describe_row_problem(
    row: Mapping[str, Any],
    location: Sequence[float],
    spacing: Sequence[float],
    has_patients: bool,
    case_name_counts: Mapping[str, int],
) -> str:
    """Return why `row` is invalid, or "" if it is valid."""
    if not row["image"]:
        return "has no image"
    if has_patients and not row["patient"]:
        return "has no patient, though other cases do"
    if row.get("case") and case_name_counts[row["case"]] > 1:
        return f"shares the case name '{row['case']}' with another row"
    if location and not all(map(math.isfinite, (row["x"], row["y"], *location))):
        return "needs both x and y for its location"
    if spacing and not (len(spacing) == len(_SPACING_HEADERS) and all(0 < step < math.inf for step in spacing)):
        return "needs both spacing_x and spacing_y, above zero"
    return ""
