"""Deciding which structures of a case were not drawn, and so are left out of the loss and the scores."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from sigmadice.data.cases import DataSet, ImageSource
from sigmadice.errors import InputError


def are_distinct_structures(
    data_set: DataSet, missing_patterns: Mapping[ImageSource, Collection[str]], names: Sequence[str]
) -> bool:
    """Test whether every name in the label files can be a class, although some labels lack it.

    Two names that no label has together may be spellings of one structure. A name of one patient may identify them.

    Args:
        data_set: The cases.
        missing_patterns: The names that each readable label lacks.
        names: All names.

    Returns:
        Whether every two names occur together in a label, and every name occurs for several patients.
    """
    labels = [(case.patient, case.label) for case in data_set.cases if case.label and case.label in missing_patterns]
    occurrences = [
        {(patient, label) for patient, label in labels if name not in missing_patterns[label]} for name in names
    ]
    if any(len({patient for patient, _ in name_occurrences}) < 2 for name_occurrences in occurrences):
        return False
    return not any(first.isdisjoint(second) for first, second in itertools.combinations(occurrences, 2))


def mark_missing_classes(
    data_set: DataSet, missing_patterns: Mapping[ImageSource, Collection[str]], patterns: Sequence[str]
) -> DataSet:
    """Mark the classes that each case's label has no structure for.

    Args:
        data_set: The cases.
        missing_patterns: The entries of `patterns` that each label file lacks.
        patterns: The pattern of each class, in class order.

    Returns:
        The data set with `Case.undrawn_if_empty`. A rater who lacks a structure that the label has gets a `problem`,
        because raters are compared with each other.
    """
    cases = []
    for case in data_set.cases:
        if case.label is None:
            cases.append(case)
            continue
        missing = missing_patterns.get(case.label, ())
        raters = []
        for rater in case.raters:
            extra = [pattern for pattern in missing_patterns.get(rater, ()) if pattern not in missing]
            problem = extra and f"{rater.paths[0]}: this rater lacks the structure '{extra[0]}', which the label has"
            raters.append(replace(rater, problem=problem) if problem else rater)
        classes = tuple(number for number, pattern in enumerate(patterns, 1) if pattern in missing)
        cases.append(replace(case, raters=tuple(raters), undrawn_if_empty=classes))
    return replace(data_set, cases=tuple(cases))


def mark_empty_classes(data_set: DataSet, patterns: Sequence[str]) -> DataSet:
    """Apply `undrawn: missing_or_empty`: any class without a voxel is undrawn, unless it is optional.

    Args:
        data_set: The cases, with their classes selected.
        patterns: The entries of `structures`, if any. One that ends in `?` is optional.

    Returns:
        The data set with `Case.undrawn_if_empty`.

    Raises:
        InputError: If the classes of the labels have no names.
    """
    if not data_set.class_names and any(case.label and not case.label.problem for case in data_set.cases):
        raise InputError(
            f"{data_set.path}: 'undrawn: missing_or_empty' needs named classes; name them in a dataset.json"
        )
    optional_classes = {number for number, pattern in enumerate(patterns, 1) if pattern.endswith("?")}
    classes = tuple(value for value in data_set.class_names if value not in optional_classes)
    return replace(data_set, cases=tuple(replace(case, undrawn_if_empty=classes) for case in data_set.cases))
