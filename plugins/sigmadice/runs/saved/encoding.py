"""What the values of each saved file mean: class numbers, named segments, colours or probabilities."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from sigmadice.data.cases import ImageSource
from sigmadice.data.formats.colours import find_distinct_values
from sigmadice.data.formats.segments import read_segment_names
from sigmadice.data.label_values import describe_label_values
from sigmadice.data.layouts.colours import find_class_colours
from sigmadice.data.listing import get_suffix, is_raster_file
from sigmadice.data.loading import MASK_FOREGROUND_VALUES, load_stored_label
from sigmadice.data.structures import format_name_list, normalize_structure_name
from sigmadice.errors import InputError
from sigmadice.runs.saved.arrays import is_array_file, is_nnunet_array, read_array
from sigmadice.runs.saved.directory import PROBABILITY_POSTFIXES, PredictionDirectory, get_postfix

_MAX_MASK_LEVEL_COUNT = 16  # A raster image with more grey levels than this, up to the top of its range, is no mask.
_ROUNDING_TOLERANCE = 0.01
_MAX_LISTED_VALUE_COUNT = 6
_UINT8_MAX = 255
_UINT16_MAX = 65535


@dataclass
class Encodings:
    """How the files of one directory store their predictions.

    Attributes:
        probability_scales: The stored value of probability 1 for each probability file. Any other file is a mask.
        mask_values: The nonzero class numbers in all masks.
    """

    probability_scales: dict[Path, int] = field(default_factory=dict)
    mask_values: set[int] = field(default_factory=set)


def find_structure_names(directory: PredictionDirectory) -> tuple[str, ...]:
    """Find the names that the masks of a directory store.

    Args:
        directory: The indexed predictions.

    Returns:
        The sorted segment names, or else the colours; empty for class numbers and for a run directory.

    Raises:
        InputError: If the masks have smoothed colours.
    """
    if directory.is_run:
        return ()
    name_by_key: dict[str, str] = {}
    for path in directory.file_paths:
        with contextlib.suppress(InputError):  # Scoring its case reports an unreadable file.
            for name in read_segment_names(path) or ():
                name_by_key.setdefault(normalize_structure_name(name), name)
    if name_by_key:
        return tuple(name_by_key[key] for key in sorted(name_by_key))
    return find_class_colours(path for path in directory.file_paths if get_postfix(path) not in PROBABILITY_POSTFIXES)


def find_encodings(directory: PredictionDirectory, label_values: Collection[int]) -> Encodings:
    """Classify the files of a directory together, because one file may hold too few values to decide.

    Args:
        directory: Saved predictions other than a run directory.
        label_values: The class numbers that the labels or the directory's dataset.json explain.

    Returns:
        The probability files with their scales, and the class numbers in the other files.

    Raises:
        InputError: If integer values are neither clearly class numbers nor clearly 8-bit or 16-bit probabilities.
    """
    encodings = Encodings()
    # Files of one postfix, format and position among their case's files share an encoding.
    groups: dict[tuple[str, str, int], dict[Path, set[int]]] = defaultdict(dict)
    for paths in directory.cases.values():
        for index, path in enumerate(paths):
            with contextlib.suppress(InputError):  # Scoring its case reports an unreadable file.
                if read_segment_names(path):
                    continue
                values = _read_integer_values(path)
                if values is None:
                    encodings.probability_scales[path] = 1
                else:
                    groups[get_postfix(path), get_suffix(path), index][path] = values
    for (postfix, _, _), values_by_path in groups.items():
        if scale := _find_probability_scale(values_by_path, label_values, postfix in PROBABILITY_POSTFIXES):
            encodings.probability_scales |= dict.fromkeys(values_by_path, scale)
            continue
        for path, values in values_by_path.items():
            is_binary = max(values) in MASK_FOREGROUND_VALUES and max(values) not in label_values
            if is_binary and len(label_values) > 1:
                raise InputError(f"{path}: holds {max(values)}, but the class numbers are {sorted(label_values)}")
            encodings.mask_values |= {1} if is_binary else values - {0}
    return encodings


def _read_stored_values(path: Path) -> np.ndarray:
    return read_array(path) if is_array_file(path) else load_stored_label(ImageSource((path,))).array


def _read_integer_values(path: Path) -> set[int] | None:
    """Return the distinct values of a file of integers, or None for probabilities from 0 to 1 and for logits."""
    if is_nnunet_array(path):
        return None
    array = _read_stored_values(path)
    if array.dtype.kind == "f":
        rounded = np.rint(array)
        # A scaled NIfTI stores class numbers with rounding error, but 0.999 is a probability.
        tolerance = _ROUNDING_TOLERANCE if rounded.max() > 1 else 0
        if not np.abs(array - rounded).max() <= tolerance:  # NaN also fails the comparison.
            return None
        array = rounded
    values = set(find_distinct_values(array).astype(int).tolist())
    is_one_hot = values <= {0, 1} and not is_array_file(path) and len(array) > 1
    return None if is_one_hot else values


def _find_probability_scale(
    values_by_path: Mapping[Path, set[int]], label_values: Collection[int], is_declared: bool
) -> int | None:
    """Return 255 or 65535 for quantised probabilities, and None for masks. `is_declared` by a postfix like `_prob`."""
    values = set().union(*values_by_path.values())
    unexplained_values = values - {0, 1, *label_values}
    are_binary_masks = all(
        len(file_values - {0}) <= 1 and file_values <= {0, 1, *MASK_FOREGROUND_VALUES}
        for file_values in values_by_path.values()
    )
    if not unexplained_values or are_binary_masks:
        return None
    max_value = max(values)
    path = next(path for path, file_values in values_by_path.items() if max_value in file_values)
    scale = _UINT8_MAX if max_value <= _UINT8_MAX else _UINT16_MAX
    reaches_upper_half = scale / 2 < max_value <= scale
    has_one_class = len(label_values) == 1
    has_many_levels = len(unexplained_values) > _MAX_MASK_LEVEL_COUNT
    spans_range = has_many_levels and (is_raster_file(path) or max_value == scale)
    if reaches_upper_half and (is_declared or has_one_class or 0 not in values or spans_range):
        return scale
    max_level_count_path = max(values_by_path, key=lambda path: len(values_by_path[path]))
    if (
        is_declared
        or (reaches_upper_half and is_raster_file(path))
        or (has_many_levels and has_one_class)
        or (values_by_path[max_level_count_path] & unexplained_values and _has_smooth_edges(max_level_count_path))
    ):
        listed_values = format_name_list(map(str, sorted(values)), _MAX_LISTED_VALUE_COUNT)
        raise InputError(
            f"{path}: its values ({listed_values}, up to {max_value}) could be class numbers or probabilities; "
            "save probabilities as floats from 0 to 1, or name the classes in a dataset.json"
        )
    return None


def _has_smooth_edges(path: Path) -> bool:
    """Return whether the integers in `path` form smooth edges, as percentages do, and not regions."""
    array = np.rint(_read_stored_values(path).squeeze()).astype(np.int32)
    return array.ndim in (2, 3) and describe_label_values(ImageSource((path,)), array).is_smoothed
