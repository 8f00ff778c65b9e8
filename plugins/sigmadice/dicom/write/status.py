"""The review status in a structured report. It can be replaced, since it is final only when the run ends."""

from collections.abc import Mapping, Sequence

import highdicom as hd
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from sigmadice.dicom.write.identity import CODING_SCHEME, create_label
from sigmadice.measures.statuses import CLEARED, REVIEW, UNASSESSED

STATUS_CODES = {
    REVIEW: Code(REVIEW, CODING_SCHEME, "To review"),
    UNASSESSED: Code(UNASSESSED, CODING_SCHEME, "Unassessed (the mask may be wrong)"),
    CLEARED: Code(CLEARED, CODING_SCHEME, "Cleared by a calibration"),
}
STATUS_CONCEPTS = {
    "case_status": Code("case_status", CODING_SCHEME, "Status of the case"),
    "status": Code("status", CODING_SCHEME, "Status of this class"),
    "review": Code("review", CODING_SCHEME, "Flagged for review"),
    "reason": Code("reason", CODING_SCHEME, "Reason for review"),
}


def set_statuses(report: Dataset, rows: Sequence[Mapping]) -> bool:
    """Replace the status items of each measurement group of `report`.

    Args:
        report: A TID 1500 report with one measurement group per class.
        rows: The case's rows of results.csv, with `class`, `status`, `case_status` and `reason`.

    Returns:
        Whether `report` was changed.
    """
    rows_by_label = {create_label(str(row["class"])): row for row in rows}
    is_changed = False
    for group in _find_child(report, codes.DCM.ImagingMeasurements).ContentSequence:
        label = _find_child(group, codes.DCM.TrackingIdentifier).TextValue
        new_items = _create_status_items(rows_by_label[label])
        old_items = [item for item in group.ContentSequence if _get_concept_code(item) in STATUS_CONCEPTS]
        if list(map(_get_concept_and_value, old_items)) != list(map(_get_concept_and_value, new_items)):
            other_items = [item for item in group.ContentSequence if _get_concept_code(item) not in STATUS_CONCEPTS]
            group.ContentSequence = [*other_items, *new_items]
            is_changed = True
    return is_changed


def _create_status_items(row: Mapping) -> list[Dataset]:
    codes_by_column = {column: STATUS_CODES[row[column]] for column in ("case_status", "status")}
    # "No" reads as approval, so only a cleared case gets it.
    if row["status"] == REVIEW or row["case_status"] == CLEARED:
        codes_by_column["review"] = codes.SCT.Yes if row["status"] == REVIEW else codes.SCT.No
    items: list[Dataset] = [
        hd.sr.CodeContentItem(STATUS_CONCEPTS[column], code, "CONTAINS") for column, code in codes_by_column.items()
    ]
    if row["status"] == REVIEW:
        items.append(hd.sr.TextContentItem(STATUS_CONCEPTS["reason"], row["reason"], "CONTAINS"))
    return items


def _find_child(parent: Dataset, concept: Code) -> Dataset:
    return next(item for item in parent.ContentSequence if _get_concept_code(item) == concept.value)


def _get_concept_code(item: Dataset) -> str | None:
    return item.ConceptNameCodeSequence[0].get("CodeValue")


def _get_concept_and_value(item: Dataset) -> tuple[str | None, str]:
    value = item.TextValue if item.ValueType == "TEXT" else item.ConceptCodeSequence[0].CodeValue
    return _get_concept_code(item), value
