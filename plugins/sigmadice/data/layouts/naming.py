"""A unique name and a patient id for every case. A layout leaves either blank where its files do not give it."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sigmadice.data.cases import DataSet
from sigmadice.data.listing import get_stem, is_dicom_file
from sigmadice.data.patient_ids import unify_patient_ids

# BIDS, INbreast, CBIS-DDSM and LIDC-IDRI.
_PATIENT_ID_IN_PATH = re.compile(
    r"(?:^|/)(sub-[A-Za-z0-9]+)[_/.]|\d+_([0-9a-f]{16})_MG_[LR]_|(P_\d{5})_(?:LEFT|RIGHT)_|(LIDC-IDRI-\d{4})"
)


def assign_case_names(data_set: DataSet) -> DataSet:
    """Fill in the names and patient ids of a data set's cases.

    A missing patient id comes from the image's path, then its DICOM header, then its DICOM study, then the case name.

    Args:
        data_set: The cases as their layout lists them.

    Returns:
        The data set, with names that differ in more than letter case, and with `patients_known` set.
    """
    cases = data_set.cases
    paths = [case.image.paths[0] for case in cases]
    names = _create_unique_names([case.name for case in cases], paths)
    patient_ids = []
    study_ids = []
    for case, path in zip(cases, paths, strict=True):
        patient_id = case.patient or _parse_patient_id(path, data_set.path)
        study_id = ""
        if not patient_id and is_dicom_file(path):
            patient_id, study_id = _read_dicom_ids(path)
        patient_ids.append(patient_id)
        study_ids.append(study_id)
    patients_known = all(patient_ids)
    patient_ids = [
        patient_id or study_id for patient_id, study_id in zip(unify_patient_ids(patient_ids), study_ids, strict=True)
    ]
    # Rows that share an image, one per lesion, are one patient, even if only one of them gives the id.
    patient_id_by_path = {path: patient_id for path, patient_id in zip(paths, patient_ids, strict=True) if patient_id}
    named_cases = [
        replace(case, name=name, patient=patient_id or patient_id_by_path.setdefault(path, name))
        for case, name, patient_id, path in zip(cases, names, patient_ids, paths, strict=True)
    ]
    return replace(data_set, cases=tuple(named_cases), patients_known=patients_known)


def infer_patient_id(path: Path, root: Path) -> str:
    """Find an image's patient id in its path or its DICOM header.

    Args:
        path: The image file.
        root: The data set's directory. Only the part of `path` below it is searched.

    Returns:
        The patient id, or "" if neither has one.
    """
    if patient_id := _parse_patient_id(path, root):
        return patient_id
    return _read_dicom_ids(path)[0] if is_dicom_file(path) else ""


def _read_dicom_ids(path: Path) -> tuple[str, str]:
    """Return the patient id and a study id. The images of a study stay together even without a patient id."""
    from sigmadice.dicom.read.headers import read_header  # pydicom is slow to import
    from sigmadice.dicom.read.identifiers import compute_uid_digest

    header = read_header(path)
    study_id = f"study-{compute_uid_digest(header.study_uid)}" if header.study_uid else ""
    return header.patient, study_id


def _parse_patient_id(path: Path, root: Path) -> str:
    # Path.relative_to takes most of the time of listing a large table.
    is_below_root = path.anchor == root.anchor and path.parts[: len(root.parts)] == root.parts
    match = _PATIENT_ID_IN_PATH.search("/".join(path.parts[len(root.parts) :]) if is_below_root else path.name)
    return next(filter(None, match.groups())) if match else ""


def _create_unique_names(given_names: Sequence[str], paths: Sequence[Path]) -> list[str]:
    """Name each case by its given name or file stem. Duplicates get a directory as a prefix, then a counter."""
    names = [name or get_stem(path) for name, path in zip(given_names, paths, strict=True)]
    indices_by_name = defaultdict(list)
    for index, name in enumerate(names):
        indices_by_name[name.casefold()].append(index)
    for indices in indices_by_name.values():
        if len(indices) == 1:
            continue
        for directory_names in _list_differing_directories([paths[index] for index in indices]):
            for index, directory_name in zip(indices, directory_names, strict=True):
                if not given_names[index]:
                    names[index] = f"{directory_name}_{names[index]}"
            if len({names[index].casefold() for index in indices}) == len(indices):
                break
    return _append_counters(names, given_names)


def _list_differing_directories(paths: Sequence[Path]) -> list[tuple[str, ...]]:
    """Return the directory names of `paths` at each level where they differ, starting at the nearest."""
    # The directories of a DICOM export are often named after the patient.
    if any(map(is_dicom_file, paths)):
        return []
    levels = zip(*(reversed(path.parent.parts) for path in paths), strict=False)
    return [directory_names for directory_names in levels if len(set(directory_names)) > 1]


def _append_counters(names: Sequence[str], given_names: Sequence[str]) -> list[str]:
    """Append `_2`, `_3`, ... to repeated `names`. A given name takes precedence over a derived one."""
    unique_names = list(names)
    used_keys = {name.casefold() for name in names}
    counts: Counter[str] = Counter()
    for index in sorted(range(len(names)), key=lambda index: not given_names[index]):
        key = names[index].casefold()
        counts[key] += 1
        if counts[key] > 1:
            while f"{key}_{counts[key]}" in used_keys:
                counts[key] += 1
            unique_names[index] += f"_{counts[key]}"
            used_keys.add(unique_names[index].casefold())
    return unique_names
