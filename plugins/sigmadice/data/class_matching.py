"""Matching a model's classes to the classes of a data set's labels by name."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sigmadice.data.cases import ClassOrigin
from sigmadice.data.structures import format_name_list, get_label_dtype, match_structure_names, normalize_structure_name
from sigmadice.errors import InputError

_PLACEHOLDER_NAME = re.compile(r"(foreground|fg|mask|label|class|channel|segment|segmentation)?\d*")


@dataclass(frozen=True)
class LabelMapping:
    """A renumbering of a data set's labels to a model's label values.

    Attributes:
        values: the model's value for each label value; 0 for a named class that the model lacks.
        mask_value: the model's value for the foreground of an unnamed 0/255 mask, or None if that is ambiguous.
    """

    values: Mapping[int, int]
    mask_value: int | None = 1

    def check_values(self, label_values: Collection[int]) -> None:
        """Check that a label can be converted.

        Args:
            label_values: the values that the label holds.

        Raises:
            InputError: if a non-zero one has no entry in `values`.
        """
        if unexplained_values := sorted(set(label_values) - {0, *self.values}):
            actual = format_name_list(map(str, unexplained_values), max_count=4)
            expected = format_name_list(map(str, sorted(self.values)))
            raise InputError(
                f"its label holds the value {actual}, for which the model has no class (expected 0, {expected}); "
                "name the label values in a dataset.json"
            )

    def convert_label(self, label: np.ndarray) -> np.ndarray:
        """Renumber a label to the model's label values.

        Args:
            label: non-negative integer class numbers, of any shape.

        Returns:
            An array of the same shape; `label` itself if no value changes.

        Raises:
            InputError: if `label` holds a value that has no entry in `values`.
        """
        label_values = find_label_values(label)
        self.check_values(label_values)
        if all(self.values[value] == value for value in label_values):
            return label
        lookup_table = np.zeros(max(self.values) + 1, get_label_dtype(max(self.values.values())))
        lookup_table[list(self.values)] = list(self.values.values())
        return lookup_table[label.view(np.uint8) if label.dtype == bool else label]


def find_label_values(label: np.ndarray) -> tuple[int, ...]:
    """List the classes that a label holds.

    Args:
        label: non-negative class numbers, of any shape.

    Returns:
        The sorted non-zero values.
    """
    max_value = int(label.max(initial=0))
    if max_value <= 1:  # much faster than `np.unique`
        return (1,) if max_value else ()
    return tuple(np.unique(label[label > 0]).tolist())


def is_placeholder_name(name: str) -> bool:
    """Test whether a class name identifies no structure.

    Args:
        name: the class name.

    Returns:
        True for names such as `1`, `foreground` and `Segment_1`.
    """
    return bool(_PLACEHOLDER_NAME.fullmatch(normalize_structure_name(name)))


def match_classes(
    model_classes: Mapping[str, Sequence[int]],
    label_names: Mapping[int, str],
    origin: ClassOrigin = "stored",
    selected_names: Collection[str] = (),
) -> LabelMapping:
    """Pair each class of a model with the label class of the same name.

    Numbers decide only where one side has no name for a class. One selected class is paired with one structure that
    the command names. If the model has regions, which are defined by label values, the labels keep their numbers,
    which their names or the order of `structures` must confirm.

    Args:
        model_classes: the label values of each of the model's classes, by name. A region has several.
        label_names: `DataSet.class_names`; empty if the labels have no names.
        origin: `DataSet.class_origin`.
        selected_names: the model's classes that are scored; all by default.

    Returns:
        The renumbering of the labels to the model's values.

    Raises:
        InputError: if a selected class has no counterpart in the labels, or more than one.
    """
    identity = LabelMapping({value: value for values in model_classes.values() for value in values})
    if not label_names:
        return identity
    required_names = list(selected_names or model_classes)
    if any(len(values) > 1 for values in model_classes.values()):
        _check_region_numbering(model_classes, label_names, origin, required_names)
        return identity

    model_values = {name: values[0] for name, values in model_classes.items()}
    label_value_by_name = _pair_by_name(model_values, label_names)
    if origin == "command" and not label_value_by_name and len(required_names) == len(label_names) == 1:
        label_value_by_name = {required_names[0]: next(iter(label_names))}
    has_named_pair = bool(label_value_by_name)
    if origin != "alphabetical" or len(model_values) == len(label_names) == 1:
        for name, value in model_values.items():
            is_unpaired = name not in label_value_by_name and value not in label_value_by_name.values()
            if is_unpaired and value in label_names and not _are_comparable(name, label_names[value]):
                label_value_by_name[name] = value
    if missing_names := [name for name in required_names if name not in label_value_by_name]:
        has_other_classes = len(required_names) > len(missing_names)
        raise InputError(format_missing_class_error(missing_names[0], label_names.values(), has_other_classes))

    values = {label_value: model_values[name] for name, label_value in label_value_by_name.items()}
    # Where only numbers decide, a label class that the model lacks shows that the two numberings differ.
    if not has_named_pair or all(map(is_placeholder_name, label_value_by_name)):
        return LabelMapping(values)
    return LabelMapping(values | {value: 0 for value in label_names if value not in values})


def format_missing_class_error(name: str, label_names: Iterable[str], has_other_classes: bool) -> str:
    """Format the message for a model's class that the labels lack.

    Args:
        name: the model's class.
        label_names: the classes of the labels.
        has_other_classes: whether another class of the model could be scored alone.

    Returns:
        The message, with the settings that resolve the error.
    """
    message = (
        f"the labels have no class '{name}' (they have: {format_name_list(label_names)}); "
        f"say which it is in `structures`, as '{name}=NAME'"
    )
    return f"{message}, or select the other classes with `classes`" if has_other_classes else message


def _check_region_numbering(
    model_classes: Mapping[str, Sequence[int]],
    label_names: Mapping[int, str],
    origin: ClassOrigin,
    required_names: Collection[str],
) -> None:
    """Refuse named labels unless they are known to be numbered as the model's regions are.

    A region of one value needs a label class of its name. One of several values, such as `whole tumour`, may instead
    consist of classes that are paired by name, or that `structures` has numbered.
    """
    if origin == "alphabetical":
        raise InputError(
            "the model's regions are defined by label values, but the labels have only names "
            f"({format_name_list(label_names.values())}); list those in `structures` in the order of the "
            "values 1, 2, ..."
        )
    label_value_by_name = _pair_by_name(model_classes, label_names)
    for name, values in model_classes.items():
        label_value = label_value_by_name.get(name)
        if label_value is not None and label_value not in values:
            raise InputError(
                f"the model's region '{name}' is defined by the label values {list(values)}, but the labels store "
                f"'{label_names[label_value]}' as {label_value}; list the label classes in `structures` in the order "
                "of the model's values 1, 2, ..."
            )
        if label_value is not None or len(values) > 1:
            continue
        label_name = label_names.get(values[0])
        if label_name is None and name in required_names:
            raise InputError(format_missing_class_error(name, label_names.values(), has_other_classes=True))
        if label_name is not None and _are_comparable(name, label_name):
            raise InputError(
                f"the labels have no class '{name}': the model has it as value {values[0]}, which they name "
                f"'{label_name}'; if these are one structure, give them one name, in dataset.json or in `structures`"
            )
    if origin != "stored":
        return
    for name in required_names:
        values = model_classes[name]
        unpaired_names = [
            f"{value} '{label_names[value]}'"
            for value in sorted(label_names.keys() & set(values) - set(label_value_by_name.values()))
            if _are_comparable(name, label_names[value])
        ]
        if unpaired_names and name not in label_value_by_name:
            raise InputError(
                f"the labels have no class '{name}': the model defines it by the values {list(values)}, and they name "
                f"{format_name_list(unpaired_names)}; list the label classes in `structures` in the order of the "
                f'model\'s values 1, 2, ..., or replace them in dataset.json with "{name}": {list(values)}'
            )


def _are_comparable(name: str, other_name: str) -> bool:
    """Return whether different names imply different classes. A colour such as `#ff0000` names no structure."""
    if is_placeholder_name(name) or is_placeholder_name(other_name):
        return False
    return name.startswith("#") == other_name.startswith("#")


def _pair_by_name(model_names: Iterable[str], label_names: Mapping[int, str]) -> dict[str, int]:
    """Return the label value of each model class that has one. A name on either side may be a `structures` pattern."""
    values = list(label_names)
    names = list(label_names.values())
    label_value_by_name: dict[str, int] = {}
    for model_name in model_names:
        indices = match_structure_names(model_name, names)
        if not indices:
            indices = [index for index, name in enumerate(names) if match_structure_names(name, [model_name])]
        if not indices:
            continue
        if len(indices) > 1:
            candidates = format_name_list(f"'{names[index]}' (value {values[index]})" for index in indices)
            raise InputError(f"the class name '{model_name}' is ambiguous in the labels: it fits {candidates}")
        (index,) = indices
        if values[index] in label_value_by_name.values():
            raise InputError(f"the label class '{names[index]}' fits '{model_name}' and another model class")
        label_value_by_name[model_name] = values[index]
    return label_value_by_name
