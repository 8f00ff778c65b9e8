"""Finding the column that names each row's patient, and refusing a table in which that is ambiguous."""

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from sigmadice.data import columns as column_rules
from sigmadice.data.layouts.naming import infer_patient_id
from sigmadice.data.listing import get_stem
from sigmadice.data.patient_ids import normalize_patient_id
from sigmadice.errors import InputError

# Matched against a header's letters alone.
_PATIENT_HEADER = re.compile(r"(patient|subject|subj|participant|pat)(id|identifier|no|nr|num|number|code)?|pid|ptid")
_MISSING_ID = re.compile(
    r"#?n/a|#(ref|value|name|num|null|div/0)[!?]|(?-i:NaN|nan)|unknown|missing|[-?]+", re.IGNORECASE
)
_ROUNDED_ID = re.compile(r"\d[.,]\d+E\+\d+", re.IGNORECASE)
# Letters with a serial number, a long number, or two capitalised words.
_CODE_OR_NAME = re.compile(r"[^\W\d]\D*\d.*|\d+[-_]?[^\W\d]+\d.*|\d{4,}|[A-Z][^\W\d]+,? [A-Z][^\W\d]*\.?")
_SERIAL_CODE = re.compile(r"[^\W\d]*[-_ ]?\d{3,}")
_DOTTED_SERIAL_VALUE = re.compile(r"(0*[1-9]\d*)[.,](\d+)")
_FILENAME_VALUE = re.compile(r"\.[a-z]{3}(\.gz)?$")
_MR_CONTRAST_VALUE = re.compile(r"t[12][-_ ]?(w|c|ce|gd|star|\*)?|flair|dwi|adc|swi|pd", re.IGNORECASE)
# Matched against a header's letters alone. A hospital number is a patient's record number.
_PERSON_HEADER = re.compile(r"mrn|medicalrecord|^(ssn|nhs)|^(patient|subject)s?name|^hospital(no|nr|num|number)$")
# Categories whose levels are commonly numbered with serial codes.
_EQUIPMENT_WORD = re.compile(r"site|cent(er|re)|hospital|institution|scanner|device|machine|model|protocol")
_MIN_ENUMERATION_LENGTH = 6  # Grading scales have up to five levels.
_MAX_CATEGORY_COUNT = 10
_MIN_PATIENT_COUNT = 4
_MAX_ROWS_PER_PATIENT = 4


def is_patient_header(header: str) -> bool:
    """Test whether a column holds patient ids, by its header.

    Args:
        header: The header, in any letter case and punctuation.

    Returns:
        True for a usual spelling, such as `patient`, `Subject No.` or `PID`.
    """
    return bool(_PATIENT_HEADER.fullmatch("".join(column_rules.split_header(header))))


def resolve_patient_ids(path: Path, columns: Mapping[str, Sequence[str]], image_paths: Sequence[Path]) -> list[str]:
    """Find the patient of each row of a table.

    Args:
        path: The table's file.
        columns: The cells, with "" for a blank, of each column that has no other role, by header.
        image_paths: Each row's image.

    Returns:
        The patient column, with "" for a missing id. Without one, the ids that file names or DICOM headers give, if
        they are needed to judge the other columns; else "" for every row.

    Raises:
        InputError: If two patient columns disagree, a spreadsheet has rounded the ids, or there is no patient column
            but another may be one.
    """
    candidates = {
        header: ["" if _MISSING_ID.fullmatch(cell) else cell for cell in columns[header]]
        for header in sorted(columns, key=lambda header: header != "patient")
        if is_patient_header(header) and any(columns[header])
    }
    if candidates:
        return _select_patient_column(path, candidates)
    if not columns:
        return [""] * len(image_paths)
    inferred_ids = [infer_patient_id(image_path, path.parent) for image_path in image_paths]
    for header, cells in columns.items():
        if all(inferred_ids):
            is_ambiguous = _is_person_header(header) and _has_shared_value(cells, inferred_ids)
        else:
            is_ambiguous = _may_identify_patients(header, cells, image_paths)
        if is_ambiguous:
            raise InputError(
                f"{path}: has no 'patient' column, but '{header}' may identify patients, who must stay on one side of "
                "a split; add a 'patient' column of pseudonyms, or rename this one to 'patient' if it holds them"
            )
    return inferred_ids if all(inferred_ids) else [""] * len(image_paths)


def resolve_entry_patient_ids(
    path: Path, entries: Sequence[Mapping[str, Any]], image_paths: Sequence[Path]
) -> list[str]:
    """Find the patient of each entry of a JSON datalist, as `resolve_patient_ids` does for a table.

    Args:
        path: The datalist's file.
        entries: Its entries, whose scalar values act as the cells of a row.
        image_paths: Each entry's image.

    Returns:
        Each entry's patient id, or "" for every entry.

    Raises:
        InputError: If the patient is ambiguous, or only some entries give one.
    """
    columns: dict[str, list[str]] = {}
    for index, entry in enumerate(entries):
        for key, value in entry.items():
            if key not in ("image", "label") and isinstance(value, str | int | float):
                if key not in columns:
                    columns[key] = [""] * len(entries)
                columns[key][index] = str(value).strip()
    patient_ids = resolve_patient_ids(path, columns, image_paths)
    if any(patient_ids) and not all(patient_ids):
        raise InputError(f"{path}: {image_paths[patient_ids.index('')].name} has no patient, though other entries do")
    return patient_ids


def _select_patient_column(path: Path, candidates: Mapping[str, list[str]]) -> list[str]:
    (header, patient_ids), *other_columns = candidates.items()
    for other_header, cells in other_columns:
        if _has_shared_value(cells, patient_ids):
            raise InputError(
                f"{path}: rows with one '{other_header}' differ in '{header}', so the patient is ambiguous; "
                "keep one of the two columns"
            )
    if any(map(_ROUNDED_ID.fullmatch, patient_ids)):
        raise InputError(
            f"{path}: a spreadsheet has rounded the ids in '{header}' to the form 1.23E+11; export the column as text"
        )
    return patient_ids


def _has_shared_value(cells: Sequence[str], patient_ids: Sequence[str]) -> bool:
    """Return whether one value of `cells` occurs under two of the `patient_ids`."""
    pairs = {
        (normalize_patient_id(cell), normalize_patient_id(patient_id))
        for cell, patient_id in set(zip(cells, patient_ids, strict=True))
        if cell and patient_id
    }
    return len(pairs) > len({value for value, _ in pairs})


def _is_person_header(header: str) -> bool:
    """Return whether `header` announces an id of a person, as `MRN`, `donor` and `site_patient_id` do."""
    words = column_rules.split_header(header)
    if _PERSON_HEADER.search("".join(words)):
        return True
    nouns = [word for word in words if not column_rules.IDENTIFIER_WORD.fullmatch(word)]
    if not nouns or not column_rules.PERSON_WORD.fullmatch(nouns[-1]):
        return False
    return len(nouns) < len(words) or all(map(column_rules.PERSON_WORD.fullmatch, nouns))


def _may_identify_patients(header: str, cells: Sequence[str], image_paths: Sequence[Path]) -> bool:
    """Return whether a column of a table without patient ids may hold them."""
    filled_cells = [cell for cell in cells if cell]
    values = set(filled_cells)
    level_count = len(set(map(normalize_patient_id, values)))
    if level_count < 2:
        return False
    if column_rules.is_measurement(header, values):
        return _may_be_dotted_ids(header, filled_cells)
    if _is_person_header(header):
        return True
    if _is_row_identifier(cells, image_paths):
        return False
    # Only a value that several images share can put one patient on both sides of a split.
    groups_images = len({pair for pair in zip(cells, image_paths, strict=True) if pair[0]}) > len(values)
    if column_rules.has_word(header, column_rules.FILE_WORD):
        if not groups_images:
            return False
    elif column_rules.is_personal_header(header):
        return True
    has_identifier_word = column_rules.has_word(header, column_rules.IDENTIFIER_WORD)
    has_dates = any(map(column_rules.DATE_VALUE.search, values))
    if has_dates or column_rules.has_word(header, column_rules.FREE_TEXT_WORD):
        return has_identifier_word and groups_images
    has_few_rows_per_level = len(filled_cells) <= _MAX_ROWS_PER_PATIENT * level_count
    if column_rules.has_word(header, column_rules.CATEGORY_WORD):
        if level_count > _MAX_CATEGORY_COUNT and has_few_rows_per_level:
            return True
        are_serial_codes = level_count >= _MIN_PATIENT_COUNT and all(map(_SERIAL_CODE.fullmatch, values))
        is_equipment = column_rules.has_word(header, _EQUIPMENT_WORD) and not has_few_rows_per_level
        return are_serial_codes and groups_images and not is_equipment
    if has_identifier_word:
        return True
    # The header is in another script, or the values count something that the header does not identify as a category.
    if (level_count >= _MIN_PATIENT_COUNT and not column_rules.split_header(header)) or _is_enumeration(values):
        return True
    if _are_known_categories(values):
        return False
    return (
        all(map(_CODE_OR_NAME.fullmatch, values))
        or level_count > _MAX_CATEGORY_COUNT
        or (level_count >= _MIN_PATIENT_COUNT and has_few_rows_per_level)
    )


def _may_be_dotted_ids(header: str, cells: Sequence[str]) -> bool:
    """Return whether fractional numbers may be ids, such as `2.1` for a site's patient or for a patient's image."""
    if column_rules.has_word(header, column_rules.MEASUREMENT_WORD):
        return False
    if _is_person_header(header):
        return True
    row_counts = Counter(cells)
    has_few_rows_per_level = len(cells) <= _MAX_ROWS_PER_PATIENT * len(row_counts)
    if column_rules.has_word(header, column_rules.CATEGORY_WORD) and len(row_counts) <= _MAX_CATEGORY_COUNT:
        return False
    if _are_dotted_serial_numbers(set(cells)):
        return has_few_rows_per_level or len(row_counts) >= _MIN_PATIENT_COUNT
    # Measurements coincide by chance. An id is repeated for each of a patient's images, usually in adjacent rows.
    shared_count = sum(row_count > 1 for row_count in row_counts.values())
    are_rows_adjacent = len(list(groupby(cells))) == len(row_counts)
    is_grouping = shared_count == len(row_counts) or (are_rows_adjacent and 2 * shared_count >= len(row_counts))
    return is_grouping and has_few_rows_per_level and len(row_counts) >= _MIN_PATIENT_COUNT


def _are_dotted_serial_numbers(values: set[str]) -> bool:
    """Return whether the digits after the point count 1, 2, ... under each integer part, as in 1.1, 1.2 and 2.1."""
    matches = [match for value in values if (match := _DOTTED_SERIAL_VALUE.fullmatch(value))]
    pairs = {(int(match[1]), int(match[2])) for match in matches}
    are_consecutive = all(serial == 1 or (prefix, serial - 1) in pairs for prefix, serial in pairs)
    return len(matches) == len(values) and are_consecutive


def _are_known_categories(values: set[str]) -> bool:
    """Return whether `values` are grades, usual category names, MR contrasts or file names."""
    return (
        column_rules.are_category_values(values)
        or all(map(_MR_CONTRAST_VALUE.fullmatch, values))
        or all(map(_FILENAME_VALUE.search, values))
    )


def _is_enumeration(values: set[str]) -> bool:
    """Return whether `values` are 1, 2, 3, ... or A, B, C, ..., and more than the levels of a grading scale."""
    numbers = {str(number) for number in range(1, len(values) + 1)}
    letters = set(string.ascii_lowercase[: len(values)])
    return len(values) >= _MIN_ENUMERATION_LENGTH and {value.lower() for value in values} in (numbers, letters)


def _is_row_identifier(cells: Sequence[str], image_paths: Sequence[Path]) -> bool:
    """Return whether `cells` only count the rows or repeat the images' distinct names."""
    counters = ([str(index + start) for index in range(len(cells))] for start in (0, 1))
    return list(cells) in counters or (
        len(set(cells)) == len(cells)
        and all(cell in (get_stem(path), path.name) for cell, path in zip(cells, image_paths, strict=True))
    )
