"""INbreast's contours: OsiriX regions of interest in an XML property list."""

import difflib
import plistlib
from collections.abc import Sequence

import numpy as np

from sigmadice.data.cases import ImageSource
from sigmadice.data.structures import (
    get_class_name,
    match_structure_names,
    merge_masks,
    normalize_structure_name,
    toggle_polygon,
)
from sigmadice.io.limits import MAX_STRUCTURE_FILE_BYTES, check_file_size

_MIN_NAME_SIMILARITY = 0.8  # "Mas" and "Masses" match "Mass", and "Assymetry" matches "Asymmetry"
_MIN_POLYGON_POINT_COUNT = 3


def read_osirix_label(source: ImageSource, shape: tuple[int, ...]) -> np.ndarray:
    """Rasterise an OsiriX file. Each structure is the union of the regions with its name, and may be empty.

    Args:
        source: The XML file, with the selected structures and the overlap rule.
        shape: The image's size, (x, y).

    Returns:
        Class numbers of that shape, in the order of `source.structures`.

    Raises:
        InputError: If the file is too large, or structures overlap under the rule `error`.
    """
    path = source.paths[0]
    check_file_size(path, MAX_STRUCTURE_FILE_BYTES)
    content = plistlib.loads(path.read_bytes(), fmt=plistlib.FMT_XML)
    regions = [region for image in content["Images"] for region in image["ROIs"]]

    def create_mask(structure: str) -> np.ndarray:
        mask = np.zeros(shape, bool)
        for region in regions:
            if matches_finding(structure, region.get("Name", "")) and region["Point_px"]:
                mask |= _rasterize_region(region["Point_px"], shape)
        return mask

    return merge_masks(path, source.structures, map(create_mask, source.structures), source.overlap)


def matches_finding(structure: str, finding_name: str) -> bool:
    """Match a finding's name, allowing for INbreast's misspellings.

    Args:
        structure: A structure name or pattern.
        finding_name: The name of a region.

    Returns:
        True if `structure` selects `finding_name`, or is spelled nearly like it.
    """
    if match_structure_names(structure, [finding_name]):
        return True
    alternatives = normalize_structure_name(get_class_name(structure)).split("|")
    normalized_name = normalize_structure_name(finding_name)
    return bool(difflib.get_close_matches(normalized_name, alternatives, cutoff=_MIN_NAME_SIMILARITY))


def _rasterize_region(point_texts: Sequence[str], shape: tuple[int, ...]) -> np.ndarray:
    """Fill the polygon with the vertices "(x, y)". One or two points, as for a calcification, are single pixels."""
    points = np.array([text.strip("() ").split(",") for text in point_texts], float)
    mask = np.zeros(shape, bool)
    toggle_polygon(mask, points)
    if len(points) < _MIN_POLYGON_POINT_COUNT:
        is_inside = ((points >= 0) & (points <= np.subtract(shape, 1))).all(axis=1)
        mask[tuple(np.rint(points[is_inside]).astype(int).T)] = True
    return mask
