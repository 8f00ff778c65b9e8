"""Keys that tell whether a finished case of an interrupted run had the same input."""

from collections.abc import Iterable

import numpy as np

from sigmadice.data.cases import ImageSource
from sigmadice.data.scans import Scan, compute_array_digest
from sigmadice.runs.directory import compute_key


def get_file_sizes_and_times(sources: Iterable[ImageSource]) -> list[tuple[int, int]]:
    """Get the file properties that change when a file is replaced.

    Args:
        sources: images or labels.

    Returns:
        The size in bytes and the modification time in nanoseconds of each of their files.
    """
    file_stats = [path.stat() for source in sources for path in source.paths if path.is_file()]
    return [(file_stat.st_size, file_stat.st_mtime_ns) for file_stat in file_stats]


def compute_scan_key(scan: Scan, *arrays: np.ndarray) -> str:
    """Compute a digest of a loaded case.

    Args:
        scan: its pixels, geometry, labels, patient and subgroups count. So do the sizes and times of its files, because
            DICOM output copies their headers.
        arrays: further data that the case's outputs depend on.

    Returns:
        The hexadecimal digest.
    """
    labels = [] if scan.label is None else [scan.label]
    digests = [compute_array_digest(array) for array in (scan.image.affine, *labels, *scan.raters, *arrays)]
    file_times = get_file_sizes_and_times([scan.source] if scan.source else [])
    image_properties = (scan.digest, scan.image.shape, scan.image.in_mm, scan.image.modality)
    return compute_key(scan.patient, scan.subgroups, image_properties, digests, file_times, *scan.undrawn_classes)
