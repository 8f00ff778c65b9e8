"""The named structures of RTSTRUCT and SEG files, their selection by pattern, and their conversion to a label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from pydicom import Dataset

from sigmadice.data.cases import ImageSource
from sigmadice.data.geometry.image import Image
from sigmadice.data.structures import (
    create_missing_structure_error,
    format_name_list,
    match_structure_names,
    merge_masks,
    normalize_structure_name,
)
from sigmadice.dicom.read import rtstruct, seg
from sigmadice.dicom.read.headers import is_own_output, read_dicom_file, suppress_dicom_warnings
from sigmadice.dicom.read.series import read_sorted_frames
from sigmadice.errors import InputError
from sigmadice.io.limits import MAX_STRUCTURE_FILE_BYTES, check_file_size
from sigmadice.io.read_errors import translate_read_errors


@dataclass(frozen=True)
class StoredStructure:
    """An ROI of an RTSTRUCT or a segment of a SEG.

    Attributes:
        name: The ROIName or SegmentLabel.
        number: The ROINumber or SegmentNumber.
        path: The file that contains it.
        is_own_output: Whether sigmadice generated it.
    """

    name: str
    number: int
    path: Path
    is_own_output: bool


@dataclass(frozen=True)
class StructureFile:
    """The contents of an RTSTRUCT or a SEG, without the geometry.

    Attributes:
        structures: Its ROIs or segments.
        referenced_uids: The UIDs of the series and instances on which they were drawn.
        frame_of_reference_uids: The UIDs of their frames of reference.
    """

    structures: tuple[StoredStructure, ...]
    referenced_uids: frozenset[str]
    frame_of_reference_uids: frozenset[str]


class OwnOutputError(InputError):
    """A file that was given as a label contains only predictions of sigmadice."""


@suppress_dicom_warnings()
def read_structure_file(path: Path) -> StructureFile:
    """List the structures of a file that can be ground truth, and the images that it refers to.

    Args:
        path: An RTSTRUCT or a SEG.

    Returns:
        Its contents, without the structures that sigmadice generated.

    Raises:
        OwnOutputError: If sigmadice generated all of its structures.
        InputError: If the file cannot be read.
    """
    contents = _parse_structure_file(path, _read_structure_dataset(path, with_pixels=False))
    structures = tuple(structure for structure in contents.structures if not structure.is_own_output)
    if contents.structures and not structures:
        raise OwnOutputError(f"{path}: is a prediction that sigmadice wrote; its own output is never a label")
    return replace(contents, structures=structures)


@suppress_dicom_warnings()
def is_aligned_with_series(path: Path, series_paths: Sequence[Path]) -> bool:
    """Test whether an RTSTRUCT can have been drawn on a series.

    Args:
        path: An RTSTRUCT or a SEG.
        series_paths: The files of one volume.

    Returns:
        Whether every contour is in the plane of a slice. Always true for a SEG.

    Raises:
        InputError: If a file cannot be read.
    """
    dataset = _read_structure_dataset(path, with_pixels=False)
    frames = read_sorted_frames(series_paths)
    if _is_seg(dataset):
        return True
    # Offsets are distances in mm along the normal.
    normal = frames[0].normal
    slice_offsets = np.array([frame.position @ normal for frame in frames])
    max_distance = rtstruct.MAX_SLICE_OFFSET * np.ptp(slice_offsets) / max(len(slice_offsets) - 1, 1)
    with translate_read_errors(path):
        contour_offsets = [
            points @ normal
            for roi_number in rtstruct.get_roi_names(dataset)
            for points in rtstruct.read_contours(dataset, roi_number)
        ]
    return all(
        np.abs(point_offsets[:, None] - slice_offsets).max(axis=0).min() <= max_distance
        for point_offsets in contour_offsets
    )


def select_structure(pattern: str, structures: Sequence[StoredStructure], path: Path) -> StoredStructure | None:
    """Select the structure that an entry of the `structures` setting names.

    Args:
        pattern: The entry, such as `GTV*`, `GTV@3` or the optional `Node?`.
        structures: The structures of a case's files.
        path: The file to name in errors.

    Returns:
        The structure, or None if an optional one is absent. Of several with one name this is the first;
        `read_structure_label` compares their geometry.

    Raises:
        InputError: If `pattern` matches several names, or none and is not optional.
    """
    matches = _match_structures(pattern, structures, path)
    return matches[0] if matches else None


def get_default_structure_names(structures: Sequence[StoredStructure]) -> list[str]:
    """Get the names that become classes without the `structures` setting.

    Args:
        structures: The structures of a case's files.

    Returns:
        All names in alphabetical order. A name that several files spell differently has the first file's spelling.
    """
    first_paths = {normalize_structure_name(structure.name): structure.path for structure in reversed(structures)}
    names = {
        structure.name
        for structure in structures
        if structure.path == first_paths[normalize_structure_name(structure.name)]
    }
    return sorted(names, key=str.casefold)


@suppress_dicom_warnings()
def read_structure_label(source: ImageSource, image: Image) -> np.ndarray:
    """Rasterize structures into a label.

    Args:
        source: The RTSTRUCT and SEG files, and the structures that become classes 1, 2, ...
        image: The image on which they were drawn.

    Returns:
        Class numbers, (x, y[, z]) on the grid of `image`.

    Raises:
        InputError: If a structure is missing, is on another grid, or shares its name with one of another geometry.
    """
    datasets = {path: _read_structure_dataset(path, with_pixels=True) for path in source.paths}
    structures = [
        structure for path, dataset in datasets.items() for structure in _parse_structure_file(path, dataset).structures
    ]
    # `read_structure_file` excludes a file with only sigmadice's structures from every data set. Here it is readable.
    structures = [structure for structure in structures if not structure.is_own_output] or structures
    patterns = source.structures or get_default_structure_names(structures)
    if not patterns:
        return np.zeros(image.shape, np.uint8)
    first_path = source.paths[0]
    masks = (
        _read_mask(pattern, _match_structures(pattern, structures, first_path), datasets, image) for pattern in patterns
    )
    return merge_masks(first_path, patterns, masks, source.overlap)


def _is_seg(dataset: Dataset) -> bool:
    return "SegmentSequence" in dataset


def _read_structure_dataset(path: Path, with_pixels: bool) -> Dataset:
    check_file_size(path, MAX_STRUCTURE_FILE_BYTES)
    dataset = read_dicom_file(path, with_pixels=with_pixels)
    if "ROIContourSequence" not in dataset and not _is_seg(dataset):
        raise InputError(f"{path}: has neither ROIContourSequence nor SegmentSequence; the file may be truncated")
    return dataset


def _parse_structure_file(path: Path, dataset: Dataset) -> StructureFile:
    with translate_read_errors(path):
        if _is_seg(dataset):
            names = seg.get_segment_names(dataset)
            own_numbers = seg.find_own_segment_numbers(dataset)
            image_uids, frame_of_reference_uids = seg.get_referenced_uids(dataset)
        else:
            names = rtstruct.get_roi_names(dataset)
            own_numbers = rtstruct.find_own_roi_numbers(dataset)
            image_uids, frame_of_reference_uids = rtstruct.get_referenced_uids(dataset)
        if is_own_output(dataset):
            own_numbers = set(names)
        structures = tuple(StoredStructure(name, number, path, number in own_numbers) for number, name in names.items())
        return StructureFile(structures, frozenset(image_uids), frozenset(frame_of_reference_uids))


def _match_structures(pattern: str, structures: Sequence[StoredStructure], path: Path) -> list[StoredStructure]:
    """Return the structures that `pattern` matches, which all have one name."""
    names = [structure.name for structure in structures]
    matches = [structures[index] for index in match_structure_names(pattern, names)]
    if "@" in pattern:
        _, _, alternatives = pattern.removesuffix("?").rpartition("=")
        for alternative in alternatives.split("|"):
            if selected_structures := _match_selectors(alternative, structures):
                matches = selected_structures
                break
    if len({normalize_structure_name(structure.name) for structure in matches}) > 1:
        raise _create_ambiguity_error(pattern, matches)
    if not matches and not pattern.endswith("?"):
        raise create_missing_structure_error(path, pattern, names)
    return matches


def _match_selectors(pattern: str, structures: Sequence[StoredStructure]) -> list[StoredStructure]:
    """Match `NAME@SELECTOR...`, where a selector is an ROI or segment number, or a glob for the end of the path."""
    if literal_matches := [structure for structure in structures if structure.name == pattern]:
        return literal_matches
    name, *selectors = pattern.split("@")
    candidates = [
        structure for structure in structures if all(_matches_selector(structure, selector) for selector in selectors)
    ]
    return [candidates[index] for index in match_structure_names(name, [structure.name for structure in candidates])]


def _matches_selector(structure: StoredStructure, selector: str) -> bool:
    if selector.isdecimal():
        return structure.number == int(selector)
    return structure.path.match(selector or "*")


def _create_ambiguity_error(pattern: str, matches: Sequence[StoredStructure], detail: str = "") -> InputError:
    choices = format_name_list(f"'{match.name}' (number {match.number} in {match.path.name})" for match in matches)
    first = matches[0]
    return InputError(
        f"{first.path}: the structure name '{pattern}' is ambiguous: it matches {choices}{detail}; select one in "
        f"'structures' by number or file, as in '{first.name}@{first.number}' or '{first.name}@*{first.path.name}'"
    )


def _read_mask(
    pattern: str, matches: Sequence[StoredStructure], datasets: Mapping[Path, Dataset], image: Image
) -> np.ndarray:
    """Return the mask on which all `matches` agree. An RTSTRUCT is the reference, since a SEG is derived from it."""
    if not matches:
        return np.zeros(image.shape, bool)
    reference, *duplicates = sorted(matches, key=lambda structure: _is_seg(datasets[structure.path]))
    reference_dataset = datasets[reference.path]
    mask = _rasterize_structure(reference, reference_dataset, image)
    for duplicate in duplicates:
        difference = mask ^ _rasterize_structure(duplicate, datasets[duplicate.path], image)
        if not difference.any():
            continue
        if _is_seg(reference_dataset) or not rtstruct.is_near_boundary(
            difference, reference_dataset, reference.number, image, reference.name
        ):
            detail = f", which differ in {np.count_nonzero(difference):,} voxels"
            raise _create_ambiguity_error(pattern, [reference, duplicate], detail)
    return mask.reshape(image.shape)


def _rasterize_structure(structure: StoredStructure, dataset: Dataset, image: Image) -> np.ndarray:
    """Return a boolean mask (x, y, z), with one slice for a 2D `image`."""
    volume = np.atleast_3d(np.zeros(image.shape, bool))
    rasterize = seg.rasterize_segment if _is_seg(dataset) else rtstruct.rasterize_roi
    with translate_read_errors(structure.path):
        rasterize(volume, dataset, structure.number, image, f"{structure.path}: '{structure.name}'")
    return volume
