"""Selecting the columns of a user's table that are copied to results and reports as subgroups, and naming them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from sigmadice.data import columns as column_rules
from sigmadice.data.patient_ids import normalize_patient_id, unify_patient_ids

# More text values than this, under a header that names no grouping variable, are names or codes.
_MAX_LEVEL_COUNT = 50
# Up to this many patients, each may well have a site or a diagnosis of their own.
_MAX_SMALL_TABLE_PATIENT_COUNT = 7
# The columns that sigmadice writes.
_RESERVED_COLUMN = re.compile(
    r"(case|patient|class|sampler|agreement|found|volume|boundary|entropy|confidence|soft_dice|components|surface"
    r"|epistemic|aleatoric|review|reason|dice|sigma|label_volume|missed|hd95|ece|ged|rater_disagreement"
    r"|p|q|source|split|seed|part|pass|method|digest|lesion|slice|area|x|y|z|rank|score|bundle|file|cause|unusual|held_out"
    r"|scores_as_in|setting|status|strategy|test_set)"
    r"|(agreement|volume|boundary|entropy|surface|dice|sigma|hd95|epistemic|aleatoric)_.*"
)


def select_subgroups(columns: Mapping[str, Sequence[str]], patient_ids: Sequence[str]) -> dict[str, str]:
    """Choose the columns that group patients and identify none.

    Args:
        columns: Each column's cells by header, with "" for a blank.
        patient_ids: Each row's patient. A row with "" counts as a patient of its own.

    Returns:
        The name in the result tables of each chosen column, by header.
    """
    patients = [normalize_patient_id(patient_id) or index for index, patient_id in enumerate(patient_ids)]
    return get_subgroup_names(header for header, cells in columns.items() if _is_subgroup(header, cells, patients))


def unify_levels(cells: Sequence[str]) -> list[str]:
    """Give one spelling to values that differ as patient ids may: `CC` and `cc`, or `3` and `3.0`.

    Args:
        cells: a subgroup column.

    Returns:
        The cells with unified spellings; unchanged if any is a fractional number.
    """
    return list(cells) if any(map(column_rules.FRACTION_VALUE.fullmatch, set(cells))) else unify_patient_ids(cells)


def _is_subgroup(header: str, cells: Sequence[str], patients: Sequence[str | int]) -> bool:
    """`patients` has each row's normalised patient id, or its row index if it has none."""
    patients_by_value = defaultdict(set)
    for cell, patient in zip(cells, patients, strict=True):
        if cell:
            patients_by_value[cell].add(patient)
    values = patients_by_value.keys()
    if column_rules.are_category_values(values) or column_rules.is_measurement(header, values):
        return True
    is_category = column_rules.is_category_header(header)
    is_free_text = column_rules.has_word(header, column_rules.FREE_TEXT_WORD) and not is_category
    if is_free_text or any(map(column_rules.DATE_VALUE.search, values)):
        return False
    unshared_values = [value for value in values if len(patients_by_value[value]) == 1]
    patient_count = len(set().union(*patients_by_value.values()))
    identifiable_count = len(set().union(*(patients_by_value[value] for value in unshared_values)))
    is_per_patient = min(identifiable_count, len(values)) > patient_count / 2
    # Without patient ids, a value that rows share may still belong to one person.
    lacks_patient_ids = any(isinstance(patient, int) for patient in patients)
    suspect_values = values if lacks_patient_ids else unshared_values
    has_identifier = any(map(column_rules.IDENTIFIER_VALUE.search, suspect_values))
    if is_category:
        return not is_per_patient or (patient_count <= _MAX_SMALL_TABLE_PATIENT_COUNT and not has_identifier)
    has_many_names = len(values) > _MAX_LEVEL_COUNT and not all(map(column_rules.NUMBER_VALUE.fullmatch, values))
    return not (is_per_patient or has_identifier or has_many_names)


def get_subgroup_names(headers: Iterable[str]) -> dict[str, str]:
    """Name subgroup columns for the result tables.

    Args:
        headers: the headers in the user's table.

    Returns:
        The name of each header but the personal ones. A name that collides with a result column gets the prefix
        `subgroup_`.
    """
    headers = list(headers)
    names = {}
    for header in headers:
        if column_rules.is_personal_header(header):
            continue
        name = header
        while _RESERVED_COLUMN.fullmatch(name) or (name != header and name in headers):
            name = f"subgroup_{name}"
        names[header] = name
    return names
