"""The labels that saved predictions are scored against."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from sigmadice.data.cases import Case, DataSet, ImageSource
from sigmadice.data.label_values import describe_label_values, find_label_value_problems
from sigmadice.data.layouts import read_dataset
from sigmadice.data.layouts.class_selection import select_classes
from sigmadice.data.layouts.description import parse_label_class_names
from sigmadice.data.layouts.directories import IMAGE_DIRECTORY_NAMES, LABEL_DIRECTORY_NAMES
from sigmadice.data.layouts.options import DataSetOptions
from sigmadice.data.layouts.structure_files import create_structure_source, get_structure_name, group_structure_files
from sigmadice.data.listing import find_child, is_dicom_file, list_files
from sigmadice.data.loading import load_image, load_label
from sigmadice.errors import InputError, raise_problems
from sigmadice.io.files import read_json
from sigmadice.runs.saved.directory import group_case_files, remove_postfix

MASKS_LAYOUT = "masks"  # `DataSet.layout` of a directory of masks without images
_DATA_SET_ENTRY_NAME = re.compile(r"cases\.csv|datalist\.json|(image|label|mask)s?(tr)?", re.IGNORECASE)
# nnU-Net and the Decathlon keep dataset.json beside these directories.
_NNUNET_LABEL_DIRECTORY_NAMES = ("labelsTr", "labelsTs", "gt_segmentations")


def read_labels(path: Path, model_class_names: Sequence[str]) -> DataSet:
    """List the labels for scoring.

    Args:
        path: A labelled data set, or a directory of masks.
        model_class_names: The structures to take from label files that hold names.

    Returns:
        The cases. For a directory of masks the layout is `MASKS_LAYOUT`, and each mask is also its case's image.

    Raises:
        InputError: If `path` has no labels, two masks name one case, or the class names are invalid.
    """
    may_be_masks = (
        path.is_dir()
        and not any(_DATA_SET_ENTRY_NAME.fullmatch(entry.name) for entry in path.iterdir())
        and not any(map(is_dicom_file, list_files(path)))
    )
    try:
        data_set = read_dataset(path, check=False, model_class_names=model_class_names)
        if any(case.label for case in data_set.cases):
            return data_set
    except InputError:
        if not may_be_masks:
            raise
    if may_be_masks or (path.is_dir() and not find_child(path, *IMAGE_DIRECTORY_NAMES)):
        return _read_mask_directory(path, model_class_names)
    # `read_dataset` skips sigmadice's own predictions. Loading them as masks reports that they are no labels.
    if path.is_dir() and (label_directory := find_child(path, *LABEL_DIRECTORY_NAMES)):
        return _read_mask_directory(label_directory, model_class_names)
    raise InputError(f"{path}: the data set has no labels")


def index_labelled_cases(data_set: DataSet) -> dict[str, Case]:
    """Index cases by the names that their predictions have.

    Args:
        data_set: The labels.

    Returns:
        Each labelled case, by its name without a postfix.

    Raises:
        InputError: If two case names differ only by a postfix.
    """
    cases: dict[str, Case] = {}
    for case in data_set.cases:
        if case.label and (first_case := cases.setdefault(remove_postfix(case.name), case)) is not case:
            raise InputError(
                f"{data_set.path}: the cases '{first_case.name}' and '{case.name}' differ only by a postfix"
            )
    return cases


def collect_label_values(cases: Sequence[Case]) -> set[int]:
    """Read all labels, so that every case can have a row for every class.

    Args:
        cases: The labelled cases. An unreadable label is skipped.

    Returns:
        The nonzero class numbers in the labels.

    Raises:
        InputError: If a label is smoothed, or follows another convention than the others.
    """
    labels = []
    for case in cases:
        with contextlib.suppress(InputError):  # Scoring its case reports an unreadable file.
            if case.label:
                labels.append(describe_label_values(case.label, load_label(case.label, load_image(case.image))))
    raise_problems(find_label_value_problems(labels, {}))
    return {value for label in labels for value in label.values}


def _list_structure_cases(directory: Path, paths: Sequence[Path]) -> list[Case]:
    """List a tree of `<case>/<structure>.nii.gz`. Return no cases for any other arrangement."""
    paths_by_directory = group_structure_files(paths)
    if len(paths_by_directory) < 2 or any(case_directory.parent != directory for case_directory in paths_by_directory):
        return []
    return [
        Case(
            case_directory.name,
            case_directory.name,
            ImageSource((mask_paths[0],)),
            create_structure_source([(get_structure_name(path), path) for path in mask_paths], ImageSource(())),
        )
        for case_directory, mask_paths in paths_by_directory.items()
    ]


def _read_mask_directory(directory: Path, model_class_names: Sequence[str]) -> DataSet:
    paths_by_case = group_case_files(directory)
    cases = _list_structure_cases(directory, [path for paths in paths_by_case.values() for path in paths])
    for name, (path, *other_paths) in () if cases else paths_by_case.items():
        if other_paths:
            raise InputError(f"{other_paths[0]}: names the same case as {path}")
        cases.append(Case(name, name, ImageSource((path,)), ImageSource((path,))))
    description_path = directory / "dataset.json"
    if directory.resolve().name in _NNUNET_LABEL_DIRECTORY_NAMES:
        description_path = directory.resolve().with_name("dataset.json")
    description = read_json(description_path) if description_path.is_file() else {}
    class_names = parse_label_class_names(description, description_path)
    data_set = DataSet(directory, MASKS_LAYOUT, tuple(cases), class_names=class_names)
    return select_classes(data_set, DataSetOptions(), model_class_names=model_class_names)
