"""The class names and channel modalities in a `dataset.json`, in the Decathlon's and nnU-Net's forms."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from sigmadice.data.cases import DataSet, ImageSource
from sigmadice.data.listing import parse_modality
from sigmadice.errors import InputError
from sigmadice.io.files import read_json
from sigmadice.io.limits import MAX_DATALIST_BYTES, check_file_size

IGNORE_CLASS_NAME = "ignore"  # nnU-Net's name for the label value of unannotated voxels
_BACKGROUND_NAME = re.compile(r"back[ _-]?ground|bg|bkg", re.IGNORECASE)
# Other names of the value 0 that identify no structure.
_NO_STRUCTURE_NAME = re.compile(
    r"|.*back[ _-]?ground.*|bg|bkg|(class|label)?[ _-]?0|clear label|none|null|nothing|empty|void|air|others?|rest"
    r"|outside|exterior|normal.*|healthy.*|negative|no[nt]?[ _-].*|non.*|un(labell?ed|known|assigned|classified)"
    r"|hintergrund|achtergrond|fond|fondo|fundo|sfondo|背景",
    re.IGNORECASE,
)
_MASK_FOREGROUND_VALUE = 255


def read_description(path: Path) -> Any:
    """Read a JSON datalist or `dataset.json`.

    Args:
        path: The JSON file.

    Returns:
        Its content. A top-level list becomes the `training` section.

    Raises:
        InputError: If the file is unreadable, too large or not JSON.
    """
    check_file_size(path, MAX_DATALIST_BYTES)
    content = read_json(path)
    return {"training": content} if isinstance(content, list) else content


def apply_description(data_set: DataSet, content: Any, path: Path) -> DataSet:
    """Give a data set the class names and channel modalities of a `dataset.json`.

    Args:
        data_set: The listed cases.
        content: The parsed `dataset.json`.
        path: Its file, for error messages.

    Returns:
        The described data set. If `labels` is invalid, every label has a `problem`, so inference still works.
    """
    modalities = _parse_channel_modalities(content)
    if any(modalities):
        cases = tuple(replace(case, image=_set_modalities(case.image, modalities)) for case in data_set.cases)
        data_set = replace(data_set, cases=cases)
    try:
        class_names = parse_label_class_names(content, path)
    except InputError as error:
        cases = tuple(
            replace(case, label=case.label and replace(case.label, problem=str(error)), raters=())
            for case in data_set.cases
        )
        return replace(data_set, cases=cases)
    return replace(data_set, class_names=class_names or data_set.class_names)


def parse_class_names(content: Any, path: Path = Path("dataset.json")) -> dict[int, str]:
    """Parse `labels`, which maps values to names (Decathlon) or names to values (nnU-Net), or lists the names.

    Args:
        content: The parsed `dataset.json`.
        path: Its file, for error messages.

    Returns:
        The name of each nonzero label value, sorted by value; empty if no value has a name. A value that occurs
        only in regions of several values is named by its number.

    Raises:
        InputError: If the background is not the value 0, or the value 0 is a structure.
    """
    names: dict[int, str] = {}
    region_values: set[int] = set()
    for name, values in _parse_labels(content, path):
        if len(values) > 1:
            region_values.update(values)
        elif values[0] == 0 and not _NO_STRUCTURE_NAME.fullmatch(name.strip()):
            raise InputError(
                f"{path}: 'labels' names the value 0 '{name}', but 0 is the background; "
                "name it 'background', and number the classes from 1"
            )
        elif values[0] != 0 and _BACKGROUND_NAME.fullmatch(name.strip()):
            raise InputError(f"{path}: 'labels' gives '{name}' the value {values[0]}; store the background as 0")
        else:
            names[values[0]] = name
    names.pop(0, None)
    if not names:
        return {}
    names = {value: str(value) for value in region_values - {0}} | names
    if list(names) == [_MASK_FOREGROUND_VALUE]:  # A mask of 0 and 255 is read as 0 and 1.
        return {1: names[_MASK_FOREGROUND_VALUE]}
    return dict(sorted(names.items()))


def parse_label_class_names(content: Any, path: Path) -> dict[int, str]:
    """Parse the class names of labels that will be trained on or scored.

    Args:
        content: The parsed `dataset.json`.
        path: Its file, for error messages.

    Returns:
        The name of each nonzero label value, as from `parse_class_names`.

    Raises:
        InputError: If `labels` is invalid, or has nnU-Net's `ignore` label.
    """
    names = parse_class_names(content, path)
    if IGNORE_CLASS_NAME in names.values():
        raise InputError(
            f"{path}: has an 'ignore' label, which would be trained on and scored as a class; "
            "remove it from 'labels', and leave out the cases that hold its value"
        )
    return names


def parse_regions(content: Any, path: Path = Path("dataset.json")) -> dict[str, tuple[int, ...]]:
    """Parse nnU-Net's regions, which are classes that may each cover several label values.

    Args:
        content: The parsed `dataset.json`.
        path: Its file, for error messages.

    Returns:
        The label values of each region, in the order of the sigmoid channels; empty if no class has several values.
    """
    labels = _parse_labels(content, path)
    if all(len(values) == 1 for _, values in labels):
        return {}
    return {name: values for name, values in labels if any(values) and name != IGNORE_CLASS_NAME}


def _parse_labels(content: Any, path: Path) -> list[tuple[str, tuple[int, ...]]]:
    """Return each name in `labels` with its label values, including the background."""
    labels = content.get("labels") if isinstance(content, dict) else None
    if isinstance(labels, list) and labels:
        if not _NO_STRUCTURE_NAME.fullmatch(str(labels[0]).strip()):
            raise InputError(f"{path}: 'labels' is a list, so it must start with 'background', the name of the value 0")
        return [(str(name), (value,)) for value, name in enumerate(labels)]
    if not isinstance(labels, dict):
        return []
    entries: list[tuple[str, tuple[int, ...]]] = []
    for key, item in labels.items():
        if str(key).isdecimal() and not isinstance(item, int | list):
            entries.append((str(item), (int(key),)))
            continue
        values = item if isinstance(item, list) else [item]
        if not values or not all(re.fullmatch(r"\d+(\.0)?", str(value)) for value in values):
            raise InputError(f"{path}: 'labels' gives '{key}' the value {item!r}; expected a non-negative integer")
        entries.append((str(key), tuple(int(float(value)) for value in values)))
    return entries


def _parse_channel_modalities(content: Any) -> tuple[str, ...]:
    """Return DICOM's modality code, or "", for each channel that `content` names."""
    if not isinstance(content, dict):
        return ()
    channel_names = content.get("channel_names") or content.get("modality") or ""
    if isinstance(channel_names, dict):
        channel_names = [channel_names.get(str(index), "") for index in range(len(channel_names))]
    elif not isinstance(channel_names, list):
        channel_names = [channel_names]
    return tuple(parse_modality(str(name)) for name in channel_names)


def _set_modalities(image: ImageSource, modalities: tuple[str, ...]) -> ImageSource:
    """The `modality` column of a table takes precedence over the modality of a single channel."""
    if image.modality and len(modalities) == 1:
        return image
    return replace(image, modality=image.modality or modalities[0], channel_modalities=modalities)
