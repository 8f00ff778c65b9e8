"""Case names of DICOM images. Directory names are not used, since exports often put the patient's name there."""

from collections import Counter
from collections.abc import Sequence

from sigmadice.data.listing import get_stem
from sigmadice.dicom.read.grouping import Series
from sigmadice.dicom.read.identifiers import compute_uid_digest


def create_case_names(all_series: Sequence[Series]) -> list[str]:
    """Create a unique case name for each image.

    The name of an image with study attributes has a digest of its UIDs, so it is the same in every run and differs
    from that of any other study. An image without them, which a script wrote, gets the shortest unique name.

    Args:
        all_series: The files of each image of a data set.

    Returns:
        The names, in the order of `all_series`.
    """
    candidates_per_series = [_list_candidate_names(series) for series in all_series]
    name_counts = Counter(name.casefold() for candidates in candidates_per_series for name in candidates)
    case_names = []
    for candidates in candidates_per_series:
        unique_names = [name for name in candidates if name_counts[name.casefold()] == 1]
        case_names.append(unique_names[0] if unique_names else candidates[-1])
    return case_names


def _list_candidate_names(series: Series) -> list[str]:
    """Return the possible names of an image, in order of preference."""
    first = min(series, key=lambda header: header.instance_uid)
    patient = first.patient or f"study-{compute_uid_digest(first.study_uid)}"
    series_digest = compute_uid_digest(f"{first.study_uid} {first.series_uid}")
    instance_digest = compute_uid_digest(f"{first.study_uid} {first.series_uid} {first.instance_uid}")
    if first.kind == "planar":
        stem = f"{patient}_{first.modality}" if first.has_identifying_filename else get_stem(first.path)
        short_names = [stem, f"{patient}_{stem}"]
        stable_names = [f"{stem}_{instance_digest}"]
    else:
        short_names = [f"{patient}_{first.modality}", f"{patient}_{first.modality}_{first.series_number}"]
        stable_names = [
            "_".join(filter(None, (patient, first.series_number, digest, first.modality)))
            for digest in (series_digest, instance_digest)
        ]
    return stable_names if first.has_study_attributes else [*short_names, *stable_names]
