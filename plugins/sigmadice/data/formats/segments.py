"""Label files that name their segments: 3D Slicer's `.seg.nrrd`, and NIfTI with a Caret label table."""

import gzip
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from sigmadice.data.cases import ImageSource
from sigmadice.data.formats.nrrd_header import NRRD_SUFFIXES, read_nrrd_header
from sigmadice.data.listing import get_suffix
from sigmadice.data.structures import (
    create_missing_structure_error,
    format_name_list,
    match_structure_names,
    merge_masks,
)
from sigmadice.errors import InputError
from sigmadice.io.read_errors import translate_read_errors

_SEGMENT_NAME_KEY = re.compile(r"Segment(\d+)_Name")
_LABEL_TABLE = re.compile(rb"<LabelTable>.*?</LabelTable>", re.DOTALL)
_NIFTI1_EXTENSION_FLAG_END = 349
_NIFTI1_WITHOUT_EXTENSIONS = b"n+1\0\0"  # the magic string, and an extension flag of 0


@dataclass(frozen=True)
class Segment:
    """One named structure of a label file.

    Attributes:
        name: The structure's name.
        layer: The index of the channel that stores it.
        value: Its stored value in that channel, or None if it is all nonzero voxels.
    """

    name: str
    layer: int
    value: int | None


def read_segments(path: Path) -> tuple[Segment, ...]:
    """Read the segments that a label file's header declares.

    Args:
        path: A label file in any format.

    Returns:
        The segments in file order; empty for a plain label image.

    Raises:
        InputError: If the header cannot be read.
    """
    with translate_read_errors(path):
        if get_suffix(path) in NRRD_SUFFIXES:
            return _read_slicer_segments(path)
        if get_suffix(path) in (".nii", ".nii.gz"):
            return _read_caret_segments(path)
    return ()


def read_segment_names(path: Path) -> tuple[str, ...] | None:
    """Read the segment names in a label file's header.

    Args:
        path: A label file in any format.

    Returns:
        The names in file order, or None for a plain label image.

    Raises:
        InputError: If the header cannot be read.
    """
    return tuple(segment.name for segment in read_segments(path)) or None


def find_segment(path: Path, structure: str, names: Sequence[str]) -> int | None:
    """Find the segment that a structure pattern selects.

    Args:
        path: The label file, for error messages.
        structure: A name or pattern, which is optional if it ends in `?`.
        names: The file's segment names.

    Returns:
        The index in `names`, or None for an absent optional structure.

    Raises:
        InputError: If `structure` is required and absent, or matches several names.
    """
    indices = match_structure_names(structure, names)
    if len(indices) > 1:
        matches = ", ".join(f"'{names[index]}'" for index in indices)
        raise InputError(f"{path}: the structure name '{structure}' is ambiguous: it matches {matches}")
    if not indices and not structure.endswith("?"):
        raise create_missing_structure_error(path, structure, names)
    return indices[0] if indices else None


def merge_segments(source: ImageSource, segments: Sequence[Segment], layers: np.ndarray) -> np.ndarray:
    """Merge the selected segments into one label.

    Args:
        source: The label file, with the selected structures and the overlap rule.
        segments: The segments that the file declares.
        layers: The stored values, (layer, x, y[, z]).

    Returns:
        Class numbers, (x, y[, z]), in the order of `source.structures`, or else of the sorted segment names.

    Raises:
        InputError: If a stored value belongs to no segment, or the selection is absent, ambiguous or overlapping.
    """
    path = source.paths[0]
    _check_values_are_declared(path, segments, layers)
    names = [segment.name for segment in segments]
    structures = source.structures or sorted(set(names), key=str.casefold)

    def get_mask(structure: str) -> np.ndarray:
        index = find_segment(path, structure, names)
        # Slicer declares layers for empty segments, but writes a single layer if all are empty.
        if index is None or segments[index].layer >= len(layers):
            return np.zeros(layers.shape[1:], bool)
        segment = segments[index]
        return layers[segment.layer] != 0 if segment.value is None else layers[segment.layer] == segment.value

    return merge_masks(path, structures, map(get_mask, structures), source.overlap)


def _check_values_are_declared(path: Path, segments: Sequence[Segment], layers: np.ndarray) -> None:
    if max(segment.layer for segment in segments) >= len(layers) and layers.any():
        raise InputError(f"{path}: its header declares segments in more layers than the {len(layers)} that it stores")
    for index, layer in enumerate(layers):
        declared_values = {segment.value for segment in segments if segment.layer == index}
        if None in declared_values:
            continue
        if undeclared_values := set(np.unique(layer[layer != 0]).tolist()) - declared_values:
            values = format_name_list(f"{value:g}" for value in sorted(undeclared_values))
            raise InputError(f"{path}: no segment in its header has the stored value {values}")


def _read_slicer_segments(path: Path) -> tuple[Segment, ...]:
    header = read_nrrd_header(path)
    indices = sorted(int(match[1]) for key in header if (match := _SEGMENT_NAME_KEY.fullmatch(key)))
    segments = []
    for index in indices:
        value = header.get(f"Segment{index}_LabelValue")
        # Before Slicer 4.11 there was no LabelValue, and each segment had its own layer.
        layer = int(header.get(f"Segment{index}_Layer", 0 if value else index))
        segments.append(Segment(header[f"Segment{index}_Name"], layer, int(value) if value else None))
    return tuple(segments)


def _read_caret_segments(path: Path) -> tuple[Segment, ...]:
    """TotalSegmentator and Connectome Workbench store this XML table in a header extension."""
    with gzip.open(path) if get_suffix(path) == ".nii.gz" else path.open("rb") as file:
        if file.read(_NIFTI1_EXTENSION_FLAG_END).endswith(_NIFTI1_WITHOUT_EXTENSIONS):
            return ()  # Parsing the header takes much longer than this test.
    import nibabel  # slow to import, and a listing of raster images does not need it

    header = nibabel.load(path).header
    for extension in getattr(header, "extensions", ()):
        if match := _LABEL_TABLE.search(extension.content):
            labels = ElementTree.fromstring(match[0]).iter("Label")
            segments = (Segment((label.text or "").strip(), 0, int(label.attrib["Key"])) for label in labels)
            return tuple(segment for segment in segments if segment.value)
    return ()
