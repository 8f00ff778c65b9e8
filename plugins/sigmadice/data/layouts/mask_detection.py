"""Telling masks from scans by their pixels, where the paths do not say which files are labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from sigmadice.data.cases import ImageSource
from sigmadice.data.loading import load_image
from sigmadice.errors import InputError

_MAX_MASK_VALUE_COUNT = 32
_MAX_FOREGROUND_FRACTION = 0.9
# A smoothed or JPEG mask has this fraction of its pixels near its minimum or maximum.
_MIN_EXTREME_PIXEL_FRACTION = 0.9
_EXTREME_VALUE_TOLERANCE = 0.05  # of the range of values
_MAX_SMALL_TREE_FILE_COUNT = 32
_MIN_SIZE_RATIO = 1.5  # of an image file to a mask file: 16 bits against 8, less the headers
_MAX_CANDIDATE_COUNT = 3  # for each grouping, because the smallest masks may be empty


def find_unnamed_mask(root: Path, paths: Sequence[Path]) -> Path | None:
    """Find a mask among image files, as in `ct/1.nii` and `liver/1.nii`.

    The files are grouped by their paths apart from digits, by file name, and by directory. The largest file
    represents each group, because some masks are empty. Only the smallest few representatives are decoded, and only
    if another group has as many files or much larger ones.

    Args:
        root: The data set's directory.
        paths: The image files below `root`.

    Returns:
        A file that holds a mask while the largest file of another group does not; None if none is found.
    """
    relative_paths = {path: path.relative_to(root).as_posix() for path in paths}
    key_functions: list[Callable[[Path], str]] = [
        lambda path: re.sub(r"\d+", "#", relative_paths[path]),
        lambda path: path.name,
        lambda path: relative_paths[path].rpartition("/")[0],
    ]
    min_group_length = 1 if len(paths) <= _MAX_SMALL_TREE_FILE_COUNT else 2
    is_mask_by_path: dict[Path, bool | None] = {}

    def is_mask(path: Path) -> bool | None:
        if path not in is_mask_by_path:
            is_mask_by_path[path] = _is_exact_mask(path)
        return is_mask_by_path[path]

    for get_key in key_functions:
        groups = defaultdict(list)
        for path in paths:
            groups[get_key(path)].append(path)
        long_groups = [group for group in groups.values() if len(group) >= min_group_length]
        # Numbered files, such as `1.png` and `2.png`, are one series whatever their sizes.
        if get_key is not key_functions[0]:
            long_groups = [group for group in long_groups if len(group) > 1]
        for mask_path, image_path in _list_candidate_pairs(long_groups):
            if is_mask(mask_path) and is_mask(image_path) is False:
                return mask_path
    return None


def may_contain_masks(paths: Sequence[Path]) -> bool:
    """Test whether files may be masks, by decoding the largest one.

    Args:
        paths: At least one image file.

    Returns:
        True if it has few distinct values, is nearly binary like a smoothed mask, or is unreadable.
    """
    try:
        array = load_image(ImageSource((max(paths, key=_get_file_size),))).array
    except InputError:
        return True
    tolerance = _EXTREME_VALUE_TOLERANCE * np.ptp(array)
    is_extreme = (array <= array.min() + tolerance) | (array >= array.max() - tolerance)
    return bool(is_extreme.mean() >= _MIN_EXTREME_PIXEL_FRACTION) or len(np.unique(array)) <= _MAX_MASK_VALUE_COUNT


def _list_candidate_pairs(groups: Sequence[Sequence[Path]]) -> list[tuple[Path, Path]]:
    """Return (possible mask, possible image) pairs of the groups' largest files, by the mask's file size."""
    if len(groups) < 2:
        return []
    length_counts = Counter(map(len, groups))
    representatives = sorted((*max((_get_file_size(path), path) for path in group), len(group)) for group in groups)
    image_size, image_path, _ = representatives.pop()
    pairs = []
    for rank, (size, path, group_length) in enumerate(representatives[:_MAX_CANDIDATE_COUNT]):
        has_parallel_group = group_length > 1 and length_counts[group_length] > 1
        if size * _MIN_SIZE_RATIO <= image_size or (has_parallel_group and rank == 0):
            pairs.append((path, image_path))
    return pairs


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _is_exact_mask(path: Path) -> bool | None:
    """Return whether `path` holds a few positive values on a background of 0; None if it is unreadable."""
    try:
        array = load_image(ImageSource((path,))).array
    except InputError:  # Loading its case reports an unreadable file.
        return None
    if array.min() != 0 or array.max() == 0:
        return False
    foreground = array[array > 0]
    return foreground.size < _MAX_FOREGROUND_FRACTION * array.size and (
        len(np.unique(foreground)) <= _MAX_MASK_VALUE_COUNT
    )
