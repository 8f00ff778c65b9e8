"""Grouping of DICOM files into images."""

from collections import defaultdict
from collections.abc import Sequence

from sigmadice.dicom.read.headers import DicomHeader

# The files of one volume, or the single file of a planar image.
type Series = tuple[DicomHeader, ...]

# Beside a volume, a planar image of these modalities is a dose report or a screenshot.
SCANNER_MODALITIES = ("CT", "MR", "PT", "NM", "OT")
# A multi-frame file of these modalities contains a complete volume.
SINGLE_FILE_MODALITIES = ("MG", "NM")


def group_series(headers: Sequence[DicomHeader]) -> list[Series]:
    """Group files into volumes and planar images. Auxiliary images are kept only in a study without other images.

    Args:
        headers: The headers of all files. Those that are not images are ignored.

    Returns:
        The files of each volume, followed by each planar image.
    """
    images = [header for header in headers if header.kind in ("slice", "planar")]
    primary_studies = {(header.patient, header.study_uid) for header in images if not header.is_auxiliary}
    images = [
        header
        for header in images
        if not (header.is_auxiliary and (header.patient, header.study_uid) in primary_studies)
    ]
    slices_by_series: dict[tuple[str, ...], list[DicomHeader]] = defaultdict(list)
    for header in images:
        if header.kind == "slice":
            series_key = header.series_uid or str(header.path.parent)
            slices_by_series[header.patient, header.study_uid, series_key, _get_volume_uid(header)].append(header)
    volumes = [volume for slices in slices_by_series.values() for volume in _split_volumes(slices)]
    planar_images = [
        (header,)
        for header in images
        if header.kind == "planar" and not (volumes and header.modality in SCANNER_MODALITIES)
    ]
    return [*volumes, *planar_images]


def _get_volume_uid(header: DicomHeader) -> str:
    """Return the UID that identifies a volume within its series, for the objects that are complete by definition."""
    if header.concatenation_uid:
        return header.concatenation_uid
    is_complete = header.frame_count > 1 and header.modality in SINGLE_FILE_MODALITIES
    return header.instance_uid if is_complete else ""


def _split_volumes(headers: Sequence[DicomHeader]) -> list[Series]:
    """Split a series into its multi-frame stacks of different orientation, and its echoes or time points.

    A concatenation is one object, and is never split. Nor is a series that no attribute splits into complete volumes;
    reading it reports the repeated position.
    """
    if headers[0].concatenation_uid:
        return [tuple(headers)]
    orientations = {header.orientation for header in headers}
    if len(orientations) > 1 and all(orientations):
        stacks = [[header for header in headers if header.orientation == cosines] for cosines in sorted(orientations)]
        return [volume for stack in stacks for volume in _split_volumes(stack)]
    position_count = len({header.position for header in headers})
    if _is_complete_volume(headers, position_count):
        return [tuple(headers)]
    # Each candidate has one key per file: first each acquisition attribute alone, then all of them together.
    acquisition_values = [header.acquisition_values for header in headers]
    candidate_keys: list[Sequence[object]] = [*zip(*acquisition_values, strict=True), acquisition_values]
    if all(header.frame_count > 1 for header in headers):
        candidate_keys.append([header.instance_uid for header in headers])
    elif position_count == 1:
        return [tuple(headers)]
    for keys in candidate_keys:
        groups: dict[object, list[DicomHeader]] = defaultdict(list)
        for key, header in zip(keys, headers, strict=True):
            groups[key].append(header)
        if all(_is_complete_volume(group, position_count) for group in groups.values()):
            return [tuple(group) for group in groups.values()]
    return [tuple(headers)]


def _is_complete_volume(headers: Sequence[DicomHeader], position_count: int) -> bool:
    """Return whether `headers` have exactly one instance at each of the series' positions."""
    instances = {(header.instance_uid, header.position) for header in headers}
    return len(instances) == len({header.position for header in headers}) == position_count
