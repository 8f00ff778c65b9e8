"""Matching structure names, and rasterising named structures into one array of class numbers."""

import fnmatch
import glob
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import shapely

from sigmadice.data.cases import OverlapPolicy
from sigmadice.data.label_layers import pack_layers
from sigmadice.errors import InputError, format_unknown_name_error

SELECTOR = re.compile(r"(?<=[^|])@[^|]*")  # `GTV@3` selects among the structures named GTV

# In pixels. It assigns a pixel centre that lies exactly on an edge to one side only, so that areas are unbiased.
_TIE_BREAK_OFFSET = (1e-4, 1.7e-4)
_MIN_VERTEX_COUNT = 3


def normalize_structure_name(name: str) -> str:
    """Convert a structure name to a key for comparison, so that `GTV-1`, `gtv_1` and `GTV 1` are equal.

    Args:
        name: the name as it was written.

    Returns:
        The name in lower case, without spaces, `_` and `-`.
    """
    return "".join(character for character in name.casefold() if character not in " _-")


def match_structure_names(pattern: str, names: Sequence[str]) -> list[int]:
    """Find the names that match a `structures` pattern.

    Args:
        pattern: `*` matches any text, `|` separates alternatives of which the first that is present counts, and a
            final `?` marks a structure that may be absent. A leading `CLASS=` names the class, and is the last
            alternative.
        names: the structure names of a file.

    Returns:
        The indices of the exact matches in `names` or, if there are none, of the matches after normalisation.
    """
    class_name, _, alternatives = pattern.removesuffix("?").rpartition("=")
    candidates = [pattern, *alternatives.split("|")]
    if class_name:
        candidates.append(class_name)
    for candidate in candidates:
        if indices := [index for index, name in enumerate(names) if name == candidate]:
            return indices
        glob_pattern = "*".join(map(glob.escape, normalize_structure_name(candidate).split("*")))
        normalized_names = map(normalize_structure_name, names)
        if indices := [index for index, name in enumerate(normalized_names) if fnmatch.fnmatchcase(name, glob_pattern)]:
            return indices
    return []


def get_class_name(pattern: str) -> str:
    """Get the name of the class that a pattern selects.

    Args:
        pattern: an entry of `structures`; see `match_structure_names`.

    Returns:
        Its `CLASS=` part, or else the pattern without `@` selectors and the final `?`.
    """
    return SELECTOR.sub("", pattern.removesuffix("?").rsplit("=", 1)[0]).strip()


def get_class_names(patterns: Sequence[str]) -> list[str]:
    """Get the names of the classes that several patterns select.

    Args:
        patterns: the entries of `structures`.

    Returns:
        `get_class_name` of each, except that patterns such as `Lung@1` and `Lung@2` keep their selectors.
    """
    names = list(map(get_class_name, patterns))
    return [
        pattern.removesuffix("?") if names.count(name) > 1 and "=" not in pattern else name
        for pattern, name in zip(patterns, names, strict=True)
    ]


def create_missing_structure_error(path: Path, pattern: str, names: Sequence[str]) -> InputError:
    """Create the error for a label file that lacks a structure.

    Args:
        path: the file.
        pattern: the entry of `structures` that matches nothing.
        names: the file's structure names.

    Returns:
        An error that suggests the most similar name, and lists the others.
    """
    message = format_unknown_name_error("structure", pattern, names)
    return InputError(f"{path}: {message} It has: {format_name_list(names)}")


def format_name_list(names: Iterable[str], max_count: int = 12) -> str:
    """Format names for a message.

    Args:
        names: the names; repeats are dropped.
        max_count: the number of names after which the list ends with "...".

    Returns:
        The names joined by commas, or "none".
    """
    distinct_names = list(dict.fromkeys(names))
    if len(distinct_names) > max_count:
        distinct_names[max_count:] = ["..."]
    return ", ".join(distinct_names) or "none"


def get_label_dtype(max_value: int) -> type[np.integer]:
    """Choose the data type of a label.

    Args:
        max_value: its largest class number.

    Returns:
        uint8 below 255, which would be read as the foreground of a binary mask; otherwise int16.
    """
    return np.uint8 if max_value < np.iinfo(np.uint8).max else np.int16


def toggle_polygon(mask: np.ndarray, vertices: np.ndarray) -> None:
    """Invert the pixels whose centres lie inside a polygon, so that a second polygon inside the first cuts a hole.

    Args:
        mask: a boolean (x, y) array, which is modified in place.
        vertices: (vertex, 2) pixel coordinates.
    """
    if len(vertices) < _MIN_VERTEX_COUNT:
        return
    starts = np.clip(np.floor(vertices.min(axis=0)), 0, mask.shape).astype(int)
    stops = np.clip(np.floor(vertices.max(axis=0)) + 1, 0, mask.shape).astype(int)
    box = tuple(map(slice, starts, stops))
    polygon = shapely.Polygon(vertices - _TIE_BREAK_OFFSET)
    shapely.prepare(polygon)
    x, y = np.ogrid[box]
    mask[box] ^= shapely.contains_xy(polygon, x, y)


def merge_masks(path: Path, names: Sequence[str], masks: Iterable[np.ndarray], overlap: OverlapPolicy) -> np.ndarray:
    """Merge one mask per structure into one label.

    Args:
        path: the label file, for the error message.
        names: the name of each structure.
        masks: a boolean (x, y[, z]) array for each name.
        overlap: which structure keeps a voxel that two of them cover; with "keep", both do.

    Returns:
        (x, y[, z]) class numbers, in which class k is the k-th of `masks`, counted from 1. If masks overlap
        under "keep", (layer, x, y[, z]) instead, with each mask in the first layer in which it hides no other.

    Raises:
        InputError: if two masks overlap and `overlap` is "error".
    """
    dtype = get_label_dtype(len(names))
    if overlap == "keep":
        layers = pack_layers(masks, dtype)
        return layers[0] if len(layers) == 1 else np.stack(layers)
    label = np.zeros((), dtype)
    for class_number, mask in enumerate(masks, 1):
        if class_number == 1:
            label = np.zeros(mask.shape, label.dtype)
        previous_values = label[mask]
        if overlap == "error" and previous_values.any():
            other_number = previous_values.max()
            raise InputError(
                f"{path}: '{names[other_number - 1]}' and '{names[class_number - 1]}' share "
                f"{np.count_nonzero(previous_values == other_number):,} voxels; choose other structures, or say which "
                "keeps them with 'overlap: keep' (both), 'first' or 'last' in a data set file"
            )
        label[mask] = np.where(previous_values, previous_values, class_number) if overlap == "first" else class_number
    return label
