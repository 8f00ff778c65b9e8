"""Lossless conversion of any data set to `images/`, `labels/` and `cases.csv`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from sigmadice.data.cases import Case, DataSet
from sigmadice.data.geometry.image import Image, is_plain_2d
from sigmadice.data.label_layers import extract_class_mask
from sigmadice.data.label_values import LabelValues, describe_label_values, find_label_value_problems
from sigmadice.data.layouts.structure_files import get_structure_name
from sigmadice.data.loading import load_image, load_label, write_image
from sigmadice.data.scans import find_undrawn_classes
from sigmadice.errors import InputError, raise_problems
from sigmadice.io.files import create_output_directory, sanitize_filename, write_json
from sigmadice.io.tables import write_table

_LEADING_COLUMNS = ("image", "label", "patient", "case")
_UNPORTABLE_NAME = re.compile(r'^\.|[\\/:*?"<>|\x00-\x1f]')
# The (channel count, data type) pairs that are written as PNG.
_PNG_PIXEL_FORMATS = ((1, "uint8"), (1, "uint16"), (3, "uint8"))


def convert_dataset(data_set: DataSet, output_directory: Path) -> None:
    """Write a data set as PNG or NIfTI files, from which the same cases and pixels are read back.

    Args:
        data_set: the cases to convert.
        output_directory: a new or empty directory, which is created atomically.

    Raises:
        InputError: if a file is unreadable, or a label holds unexplained values. Nothing is written then.
    """
    # Assumed patient ids are written only if they group several images.
    patient_count = len({case.patient for case in data_set.cases})
    writes_patients = data_set.patients_known or patient_count < len(data_set.cases)
    rows = []
    problems = []
    label_values = []
    with create_output_directory(output_directory) as directory:
        for case in tqdm(data_set.cases, desc="Converting", unit="case", leave=False, disable=None):
            try:
                row, case_label_values = _write_case(directory, case, data_set.class_names)
            except InputError as error:
                problems.append(str(error))
                continue
            if writes_patients:
                row["patient"] = case.patient
            rows.append(row)
            label_values += case_label_values
        problems += find_label_value_problems(label_values, data_set.class_names)
        raise_problems(list(dict.fromkeys(problems)))
        table = pd.DataFrame(rows)
        leading_columns = [column for column in _LEADING_COLUMNS if column in table]
        write_table(directory / "cases.csv", table[[*leading_columns, *table.columns.drop(leading_columns)]])
        _write_description(directory / "dataset.json", data_set)


def _write_description(path: Path, data_set: DataSet) -> None:
    """Write the class and channel names, if there are any."""
    description: dict[str, dict[int, str]] = {}
    if data_set.class_names:
        description["labels"] = {0: "background", **data_set.class_names}
    if any(channel_modalities := data_set.cases[0].image.channel_modalities):
        description["channel_names"] = dict(enumerate(channel_modalities))
    if description:
        write_json(path, description)


def _write_case(
    directory: Path, case: Case, class_names: Mapping[int, str]
) -> tuple[dict[str, Any], list[LabelValues]]:
    """Write the files of `case`. Return its row of cases.csv, and the values of its label and raters."""
    image = load_image(case.image)
    image = replace(image, array=_downcast_losslessly(image.array))
    is_png = is_plain_2d(image) and (len(image.array), image.array.dtype.name) in _PNG_PIXEL_FORMATS
    suffix = ".png" if is_png else ".nii.gz"
    filename = sanitize_filename(case.name) + suffix
    row: dict[str, Any] = {"case": case.name, "image": f"images/{filename}"}
    write_image(directory / row["image"], image)

    source_by_column = {"label": case.label} | {f"rater_{number}": rater for number, rater in enumerate(case.raters, 1)}
    label_values = []
    undrawn_classes: tuple[int, ...] = ()
    for column, source in source_by_column.items():
        if source is None:
            continue
        label = load_label(source, image)
        label_values.append(describe_label_values(source, label))
        subdirectory = "labels" if column == "label" else column
        if column == "label":
            undrawn_classes = find_undrawn_classes(case, label)
        if undrawn_classes or label.ndim > len(image.shape):
            row[column] = f"{subdirectory}/{sanitize_filename(case.name)}"
            # A rater keeps the classes that only they drew.
            omitted_classes = set(undrawn_classes) - set(label_values[-1].values)
            drawn_names = {value: name for value, name in class_names.items() if value not in omitted_classes}
            _write_structure_files(directory / row[column], suffix, image, label, drawn_names)
        else:
            row[column] = f"{subdirectory}/{filename}"
            write_image(directory / row[column], replace(image, array=_downcast_losslessly(label[None])))

    if is_png and image.in_mm:
        row["spacing_x"], row["spacing_y"] = image.spacing
    row.update(zip("xyz", case.location or (), strict=False))
    row.update(case.subgroups)
    if image.modality and not row.get("modality"):
        row["modality"] = image.modality
    return row, label_values


def _write_structure_files(
    directory: Path, suffix: str, image: Image, label: np.ndarray, class_names: Mapping[int, str]
) -> None:
    """Write one mask for each of `class_names`, under a file name from which the class is read back."""
    directory.mkdir(parents=True)
    for value, name in class_names.items():
        path = directory / f"{name}{suffix}"
        if _UNPORTABLE_NAME.search(name) or get_structure_name(path) != name:
            raise InputError(
                f"the class name '{name}' cannot name a mask file; rename it in `structures`, as 'CLASS={name}'"
            )
        mask = extract_class_mask(label, value, len(image.shape))
        write_image(path, replace(image, array=mask[None].astype(np.uint8)))


def _downcast_losslessly(array: np.ndarray) -> np.ndarray:
    """Return a (channel, x, y[, z]) array in the smallest 8- or 16-bit integer type that holds it exactly, if any."""
    minimum = array.min()
    maximum = array.max()
    # PNG has no signed type. For volumes, int16 is the 16-bit type that every program reads.
    is_planar = array.ndim == 3
    for dtype in (np.uint8, np.uint16, np.int16) if is_planar else (np.uint8, np.int16, np.uint16):
        if np.iinfo(dtype).min <= minimum and maximum <= np.iinfo(dtype).max:
            integers = array.astype(dtype)
            return integers if np.array_equal(integers, array) else array
    return array
