"""Recognising the outputs of runs, so that a prediction is never read as an image or a label."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from sigmadice.data.formats.provenance import is_prediction_file
from sigmadice.data.listing import is_dicom_file

# Format 1 files have no mark, and are known by the names that a run gives them and by the maps beside them.
_MAP_NAME = re.compile(
    r"(mask|entropy|mutual_information|(mask|probability|variance|inner|outer|epistemic|aleatoric)_.+)\.(nii\.gz|png)"
)
_UNCERTAINTY_MAP_NAME = re.compile(r"(entropy|mutual_information|(probability|variance)_.+)\.nii\.gz")


def exclude_own_outputs(paths: Sequence[Path]) -> list[Path]:
    """Remove the masks, maps and previews of sigmadice runs from a listing, whether in place or copied.

    Args:
        paths: the files of a directory tree.

    Returns:
        The other files, in their order.
    """
    map_counts = Counter(path.parent for path in paths if _UNCERTAINTY_MAP_NAME.fullmatch(path.name))
    # Two uncertainty maps are required, because a data set may have one parametric image of such a name.
    map_directories = {
        path.parent
        for path in paths
        if path.name in ("entropy.nii.gz", "mutual_information.nii.gz") and map_counts[path.parent] > 1
    }
    run_directories = {directory.parent.parent for directory in map_directories if directory.parent.name == "maps"}
    preview_directories = {run / name for run in run_directories for name in ("previews", "previews/passes")}

    def is_own_output(path: Path) -> bool:
        directory = path.parent
        if directory in preview_directories or (directory in map_directories and _MAP_NAME.fullmatch(path.name)):
            return True
        return is_prediction_file(path)

    return [path for path in paths if not is_own_output(path)]


def exclude_own_dicom_outputs(paths: Sequence[Path]) -> list[Path]:
    """Remove the DICOM objects of sigmadice runs from a listing.

    Args:
        paths: any files. The header of each DICOM file is read.

    Returns:
        The other files, in their order.
    """
    dicom_paths = set(filter(is_dicom_file, paths))
    if not dicom_paths:
        return list(paths)
    from sigmadice.dicom.read.headers import read_header  # pydicom is slow to import

    return [path for path in paths if not (path in dicom_paths and read_header(path).is_own_output)]
