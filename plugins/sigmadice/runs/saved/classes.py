"""The classes that several directories of predictions and their labels have in common."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from sigmadice.data.class_matching import find_label_values, is_placeholder_name
from sigmadice.data.structures import format_name_list, normalize_structure_name
from sigmadice.errors import InputError
from sigmadice.runs.saved.directory import PredictionDirectory
from sigmadice.runs.saved.draws import Draw

type Classes = Mapping[str, tuple[int, ...]]  # the label values of each class, by name


def has_class_names(directory: PredictionDirectory) -> bool:
    """Test whether a directory says which structures it segments.

    Args:
        directory: The indexed predictions.

    Returns:
        False if it has no class names, or only placeholders such as `1`.
    """
    return not all(map(is_placeholder_name, directory.classes))


def find_named_classes(directories: Sequence[PredictionDirectory]) -> Classes:
    """Find the classes that the directories name.

    Args:
        directories: The indexed predictions.

    Returns:
        The classes of the first directory that names them; empty if none does.

    Raises:
        InputError: If two directories name different classes, or number them differently beside one without names.
    """
    named_directories = [directory for directory in directories if has_class_names(directory)]
    if not named_directories:
        return {}
    first_directory = named_directories[0]
    first_classes = _normalize_class_names(first_directory.classes)
    for directory in named_directories[1:]:
        classes = _normalize_class_names(directory.classes)
        if classes.keys() != first_classes.keys():
            raise InputError(
                f"{directory.path}: its classes are {format_name_list(directory.classes)}, "
                f"but those of {first_directory.path} are {format_name_list(first_directory.classes)}"
            )
        if classes != first_classes and len(named_directories) < len(directories):
            raise InputError(
                f"{directory.path}: numbers its classes unlike {first_directory.path}, so every directory needs a "
                "dataset.json that names its classes"
            )
    return first_directory.classes


def create_classes(values: Collection[int], names: Mapping[int, str]) -> Classes:
    """Create one class per label value.

    Args:
        values: The nonzero label values.
        names: The name of each value that has one.

    Returns:
        The classes in order of value, each under its name or else its number.
    """
    return {names.get(value, str(value)): (value,) for value in sorted(values)}


def select_channels(draw: Draw, directory: PredictionDirectory, classes: Classes) -> np.ndarray:
    """Arrange a draw as one channel per class.

    Args:
        draw: A mask or probabilities.
        directory: The draw's directory. If it names its classes, they are matched by name, and else by number.
        classes: The classes to return.

    Returns:
        The probabilities of `classes`, (class, x, y[, z]); 0 or 1 for a mask.

    Raises:
        InputError: If `draw` has another number of classes, or a mask value that is no class.
    """
    stored_classes = directory.classes if has_class_names(directory) else classes
    indices = list(range(len(classes)))
    if stored_classes is not classes:
        stored_names = list(map(normalize_structure_name, stored_classes))
        indices = [stored_names.index(normalize_structure_name(name)) for name in classes]
    if draw.is_mask:
        class_values = list(stored_classes.values())
        if unexplained_values := set(find_label_values(draw.values)).difference(*class_values):
            raise InputError(
                f"{draw.path}: holds the value {min(unexplained_values)}, which is none of {format_name_list(classes)}"
            )
        return np.stack([np.isin(draw.values, class_values[index]) for index in indices])
    if len(draw.values) != len(classes):
        raise InputError(
            f"{draw.path}: has probabilities for {len(draw.values)} classes, but {len(classes)} are expected "
            f"({format_name_list(classes)}); the channels of a softmax must sum to 1, with the background first"
        )
    return draw.values if stored_classes is classes else draw.values[indices]


def _normalize_class_names(classes: Classes) -> Classes:
    return {normalize_structure_name(name): values for name, values in classes.items()}
