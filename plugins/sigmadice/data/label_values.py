"""Checking that the values in a data set's label files are class numbers of one convention."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sigmadice.data import loading
from sigmadice.data.cases import ImageSource
from sigmadice.data.class_matching import find_label_values
from sigmadice.data.structures import format_name_list

_MIN_GRADIENT_VALUE_COUNT = 6
_MIN_FILE_COUNT_FOR_OUTLIER = 4
_MAX_NUMBERING_STEP = 2  # BraTS numbers its classes 1, 2 and 4.
_MAX_STRAY_VALUE_COUNT = 2
_ADVICE = "store one class as 0 and 1, or name the values under 'labels' in a dataset.json"


@dataclass(frozen=True)
class LabelValues:
    """A summary of one label file.

    Attributes:
        source: the file.
        values: its sorted non-zero values.
        is_smoothed: whether many of `values` form a gradient, not regions.
        has_background: whether any voxel is 0.
    """

    source: ImageSource
    values: tuple[int, ...]
    is_smoothed: bool = False
    has_background: bool = True


def describe_label_values(source: ImageSource, label: np.ndarray) -> LabelValues:
    """Summarise a label.

    Args:
        source: the label's file.
        label: the class numbers that `load_label` read from `source`.

    Returns:
        The input of `find_label_value_problems` for this file.
    """
    values = find_label_values(label)
    is_smoothed = False
    if len(values) >= _MIN_GRADIENT_VALUE_COUNT and not source.structures and not source.named_values:
        # A class fills a 2 x 2 block somewhere. A grey level on a smoothed edge is a line one pixel wide.
        corners = label[:-1, :-1]
        is_block = (corners == label[1:, :-1]) & (corners == label[:-1, 1:]) & (corners == label[1:, 1:])
        line_value_count = len(values) - len(find_label_values(corners[is_block]))
        is_smoothed = line_value_count >= max(_MIN_GRADIENT_VALUE_COUNT, len(values) / 3)
    return LabelValues(source, values, is_smoothed, has_background=not label.all())


def find_label_value_problems(labels: Sequence[LabelValues], class_names: Mapping[int, str]) -> list[str]:
    """Find the label files whose values are unexplained.

    Args:
        labels: every label and rater of one data set.
        class_names: the data set's names, which explain their values and no others.

    Returns:
        A message for each faulty file, which starts with its path.
    """
    if class_names:
        return [
            f"{label.source.paths[0]}: holds class {min(unnamed_values)}, which the data set does not name"
            for label in labels
            if (unnamed_values := set(label.values) - set(class_names))
        ]
    smoothing_problems = [
        f"{label.source.paths[0]}: holds {len(label.values)} grey levels up to {label.values[-1]}, "
        f"as a smoothed, interpolated or JPEG mask does; {_ADVICE}"
        for label in labels
        if label.is_smoothed
    ]
    crisp_labels = [label for label in labels if not label.is_smoothed]
    non_empty_labels = [label for label in crisp_labels if label.values]
    return smoothing_problems + (
        _find_missing_background_problems(crisp_labels)
        or _find_mixed_mask_problems(non_empty_labels)
        or _find_disjoint_value_problems(non_empty_labels)
        or _find_isolated_value_problems(non_empty_labels)
    )


def _find_missing_background_problems(labels: Sequence[LabelValues]) -> list[str]:
    """Labels without any 0 may count from 1, as MATLAB exports do, so that class 1 would be the background."""
    multiclass_labels = [label for label in labels if len(label.values) > 1]
    if not multiclass_labels or any(label.has_background for label in labels):
        return []
    label = multiclass_labels[0]
    return [
        f"{label.source.paths[0]}: holds the values {_format_value_list(label)}, and no label holds 0; store the "
        "background as 0 or, if there is none, name the values under 'labels' in a dataset.json"
    ]


def _find_mixed_mask_problems(labels: Sequence[LabelValues]) -> list[str]:
    """A mask of 0 and 255 does not say which of several classes it shows. The rarer kind of file is reported."""
    class_maps = [label for label in labels if label.values != (1,)]
    if not class_maps:
        return []
    masks = [label for label in labels if label.values == (1,) and loading.is_binary_mask_file(label.source)]
    if len(masks) >= len(class_maps):
        return [_format_conflict(label, masks[0], "is a mask of 0 and 255") for label in class_maps]
    return [
        f"{label.source.paths[0]}: is a mask of 0 and 255, but {class_maps[0].source.paths[0]} "
        f"{_format_values(class_maps[0])}; store class numbers in every label"
        for label in masks
    ]


def _find_disjoint_value_problems(labels: Sequence[LabelValues]) -> list[str]:
    """Groups of files that share no value are classes only if the values are 1, 2, ... and no group is one file."""
    groups: list[frozenset[int]] = []
    for values in {label.values for label in labels}:
        linked_groups = [group for group in groups if not group.isdisjoint(values)]
        groups = [group for group in groups if group.isdisjoint(values)] + [frozenset(values).union(*linked_groups)]
    if len(groups) < 2:
        return []
    group_by_value = {value: group for group in groups for value in group}
    file_counts = Counter(group_by_value[label.values[0]] for label in labels)
    ((main_group, main_file_count),) = file_counts.most_common(1)
    are_values_consecutive = max(group_by_value) == len(group_by_value)
    if are_values_consecutive:
        has_majority = main_file_count >= _MIN_FILE_COUNT_FOR_OUTLIER
        outliers = [label for label in labels if has_majority and file_counts[group_by_value[label.values[0]]] == 1]
    else:
        outliers = [label for label in labels if label.values[0] not in main_group]
    reference = next(label for label in labels if label.values[0] in main_group)
    return [_format_conflict(label, reference, _format_values(reference)) for label in outliers]


def _find_isolated_value_problems(labels: Sequence[LabelValues]) -> list[str]:
    """A value that only one file holds is a rare class only if it continues the numbering: 2 after 1, but not 77."""
    file_counts = Counter(value for label in labels for value in label.values)
    isolated_values = {
        value for value, file_count in file_counts.items() if file_count == 1 and value - 1 not in {0, *file_counts}
    }
    if len(labels) < _MIN_FILE_COUNT_FOR_OUTLIER:
        isolated_values &= _find_values_beyond_numbering(set(file_counts))
    return [
        f"{label.source.paths[0]}: holds the value {min(values)}, which is in no other label and does not continue "
        "the class numbers; remove it, or name the values under 'labels' in a dataset.json"
        for label in labels
        if (values := isolated_values.intersection(label.values))
    ]


def _find_values_beyond_numbering(values: set[int]) -> set[int]:
    """Return the few values that lie far above the classes 1, 2, ..., k. An atlas, with its many gaps, has none."""
    class_count = next(count for count in range(len(values) + 1) if count + 1 not in values)
    distant_values = {value for value in values if value > class_count + _MAX_NUMBERING_STEP}
    return distant_values if class_count and len(distant_values) <= _MAX_STRAY_VALUE_COUNT else set()


def _format_value_list(label: LabelValues) -> str:
    return format_name_list(map(str, label.values), max_count=4)


def _format_values(label: LabelValues) -> str:
    return f"holds the values 0, {_format_value_list(label)}"


def _format_conflict(label: LabelValues, reference: LabelValues, reference_description: str) -> str:
    return (
        f"{label.source.paths[0]}: {_format_values(label)}, "
        f"but {reference.source.paths[0]} {reference_description}; {_ADVICE}"
    )
