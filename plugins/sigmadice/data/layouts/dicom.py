"""A tree of DICOM files in any arrangement: each series or planar image is a case, with its RTSTRUCT or SEG files."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from sigmadice.data.cases import Case, DataSet, ImageSource
from sigmadice.data.patient_ids import unify_patient_ids
from sigmadice.dicom.read.case_names import create_case_names
from sigmadice.dicom.read.grouping import Series, group_series
from sigmadice.dicom.read.headers import DicomHeader, read_header
from sigmadice.dicom.read.structures import OwnOutputError, StructureFile, is_aligned_with_series, read_structure_file
from sigmadice.errors import InputError


def read_dicom_tree(directory: Path, all_headers: Sequence[DicomHeader]) -> DataSet:
    """Group DICOM files into series, and attach each structure file to the series that it refers to.

    Args:
        directory: The data set's directory.
        all_headers: The header of each DICOM file below it.

    Returns:
        One case per series or planar image, sorted by name, and then one per unreadable file outside any series.
    """
    headers = [header for header in all_headers if not header.is_own_output]
    own_output_count = len(all_headers) - len(headers)
    patient_ids = unify_patient_ids([header.patient for header in headers])
    headers = [replace(header, patient=patient_id) for header, patient_id in zip(headers, patient_ids, strict=True)]
    all_series = group_series(headers)
    labels, notes = _assign_structure_files([header for header in headers if header.is_structure_file], all_series)
    corrupt_paths = [header.path for header in headers if header.is_unreadable]
    cases = _create_cases(all_series, labels, corrupt_paths)
    series_paths = {header.path for series in all_series for header in series}
    skipped_counts = Counter(
        header.modality or "unknown"
        for header in headers
        if not (header.is_structure_file or header.is_unreadable) and header.path not in series_paths
    )
    if skipped_counts:
        summary = ", ".join(f"{count} {modality}" for modality, count in sorted(skipped_counts.items()))
        notes.append(f"DICOM files that are neither images to segment nor structures were left out: {summary}.")
    if own_output_count:
        notes.append(f"{own_output_count:,} DICOM files that sigmadice wrote were left out: they are predictions.")
    return DataSet(directory, "DICOM", tuple(cases), notes=tuple(notes))


def read_single_series(directory: Path, paths: Sequence[Path]) -> ImageSource:
    """List a directory that a table or a caller names as one image.

    Args:
        directory: The directory of the series.
        paths: The DICOM files below it.

    Returns:
        The source of its series. It has a `problem` unless there is exactly one series.
    """
    cases = read_dicom_tree(directory, [read_header(path) for path in paths]).cases
    if len(cases) == 1:
        return cases[0].image
    problem = f"{directory}: one image needs one DICOM series, but this directory holds {len(cases)}"
    return ImageSource((directory,), problem=problem)


def _create_cases(
    all_series: Sequence[Series], labels: Mapping[int, ImageSource], corrupt_paths: Sequence[Path]
) -> list[Case]:
    """A corrupt file fails every volume in its directory, any of which might silently lose its first or last slice."""
    problem_by_path = {path: f"{path}: the file is truncated or corrupt" for path in corrupt_paths}
    problem_by_directory = {path.parent: problem for path, problem in problem_by_path.items()}
    cases = []
    for index, (name, series) in enumerate(zip(create_case_names(all_series), all_series, strict=True)):
        directories = {header.path.parent for header in series if header.kind == "slice"} & problem_by_directory.keys()
        problem = problem_by_directory[min(directories)] if directories else ""
        image = ImageSource(tuple(header.path for header in series), problem=problem)
        cases.append(Case(name, series[0].patient, image, labels.get(index)))
    cases.sort(key=lambda case: case.name)
    reported_problems = {case.image.problem for case in cases}
    for path, problem in problem_by_path.items():
        if problem not in reported_problems:
            cases.append(Case("", "", ImageSource((path,), problem=problem)))
    return cases


def _assign_structure_files(
    structure_headers: Sequence[DicomHeader], all_series: Sequence[Series]
) -> tuple[dict[int, ImageSource], list[str]]:
    """Return the label of each series that has one, by its index in `all_series`, and notes on skipped files."""
    series_by_index = dict(enumerate(all_series))
    series_by_patient: dict[str, dict[int, Series]] = defaultdict(dict)
    indices_by_uid: dict[str, set[int]] = defaultdict(set)
    for index, series in series_by_index.items():
        series_by_patient[series[0].patient][index] = series
        for uid in (series[0].series_uid, *(header.instance_uid for header in series)):
            indices_by_uid[uid].add(index)
    structure_paths: dict[int, list[Path]] = defaultdict(list)
    invalid_labels: dict[int, ImageSource] = {}
    unmatched_files = []
    own_output_count = 0
    for header in structure_headers:
        candidates = series_by_patient.get(header.patient) or series_by_index
        indices: list[int] = []
        try:
            indices = _find_referenced_series(header, read_structure_file(header.path), candidates, indices_by_uid)
            if len(indices) > 1:
                raise InputError(
                    f"{header.path}: refers to none of the {len(indices)} series it fits; pair them in a cases.csv"
                )
            if indices:
                structure_paths[indices[0]].append(header.path)
            else:
                unmatched_files.append((header.path, candidates))
        except OwnOutputError:
            own_output_count += 1
        except InputError as error:
            invalid_labels.update(dict.fromkeys(indices or candidates, ImageSource((header.path,), problem=str(error))))
    labels = {index: ImageSource(tuple(paths)) for index, paths in structure_paths.items()} | invalid_labels
    for path, candidates in unmatched_files:
        problem = f"{path}: drawn on another grid; no image here shares its series or frame of reference"
        for index in candidates:
            labels.setdefault(index, ImageSource((path,), problem=problem))
    notes = []
    if own_output_count:
        notes.append(f"{own_output_count} structure files were left out: sigmadice generated all of their structures.")
    if unmatched_files:
        notes.append(f"{len(unmatched_files)} structure files were drawn on images that are not here.")
    return labels, notes


def _find_referenced_series(
    header: DicomHeader,
    structure_file: StructureFile,
    candidates: Mapping[int, Series],
    indices_by_uid: Mapping[str, set[int]],
) -> list[int]:
    """Match by referenced UIDs; else by frame of reference, then study, then nearest directory, then position."""
    # Mammograms share a series, so an image whose instance UID is also referenced has the higher count.
    reference_counts = Counter(
        index for uid in structure_file.referenced_uids for index in indices_by_uid.get(uid, ()) if index in candidates
    )
    if reference_counts:
        max_count = max(reference_counts.values())
        indices = [index for index, count in reference_counts.items() if count == max_count]
        return [index for index in indices if candidates[index][0].study_uid == header.study_uid] or indices
    ranks = {
        index: (series[0].study_uid == header.study_uid, len(os.path.commonpath([series[0].path, header.path])))
        for index, series in candidates.items()
        if series[0].kind == "slice" and series[0].frame_of_reference_uid in structure_file.frame_of_reference_uids
    }
    best_rank = max(ranks.values(), default=None)
    indices = [index for index, rank in ranks.items() if rank == best_rank]
    if len(indices) <= 1:
        return indices
    aligned_indices = [
        index
        for index in indices
        if is_aligned_with_series(header.path, [slice_header.path for slice_header in candidates[index]])
    ]
    return aligned_indices or indices
