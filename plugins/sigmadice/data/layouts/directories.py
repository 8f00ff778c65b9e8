"""Directory layouts: `images/` beside `labels/`, and a tree of image files."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sigmadice.data.cases import Case, DataSet, ImageSource
from sigmadice.data.layouts.mask_detection import find_unnamed_mask
from sigmadice.data.layouts.nnunet import group_channels
from sigmadice.data.layouts.pairing import (
    CASE_TABLE_ADVICE,
    UNSUPPORTED_SUFFIXES,
    describe_rival_label_directory,
    is_output_path,
    read_paired_files,
)
from sigmadice.data.layouts.structure_files import read_structure_tree
from sigmadice.data.listing import FORMAT_BY_SUFFIX, find_child, get_stem, get_suffix, list_files, list_images
from sigmadice.data.loading import create_image_source
from sigmadice.data.own_outputs import exclude_own_dicom_outputs, exclude_own_outputs
from sigmadice.errors import InputError

IMAGE_DIRECTORY_NAMES = ("images", "imagesTr", "image", "imgs", "img")
LABEL_DIRECTORY_NAMES = (
    "labels",
    "labelsTr",
    "masks",
    "label",
    "mask",
    "gt",
    "ground_truth",
    "segmentations",
    "annotations",
)
_LABEL_POSTFIX = re.compile(r"[_.-](mask|label|seg|gt|segmentation)$", re.IGNORECASE)


def read_image_directory(directory: Path, paths: Sequence[Path]) -> DataSet:
    """List image files as unlabelled cases, joining nnU-Net's channel files.

    Args:
        directory: The data set's directory.
        paths: Its sorted image files.

    Returns:
        One case per image.
    """
    cases = [Case(name, "", source) for name, source in group_channels(paths)]
    return DataSet(directory, "folder of images", tuple(cases))


def read_image_tree(root: Path, paths: Sequence[Path]) -> DataSet:
    """List image files in any arrangement: as labelled cases where some paths mark labels, and else as images.

    Args:
        root: The data set's directory.
        paths: The image files below `root`, none of them DICOM.

    Returns:
        The cases. If there are masks outside `images/` that cannot be paired, every label has a `problem`.

    Raises:
        InputError: If some files are masks, and their paths do not separate them from the images.
    """
    if data_set := read_structure_tree(root, paths) or read_paired_files(root, paths):
        return data_set
    image_paths = select_image_directory_files(root, paths) or paths
    if mask_path := find_unnamed_mask(root, image_paths):
        raise InputError(_format_unnamed_mask_error(mask_path))
    data_set = read_image_directory(root, image_paths)
    other_paths = set(paths) - set(image_paths)
    if not other_paths:
        return data_set
    note = f"{len(other_paths):,} image files outside the directory of images were left out."
    data_set = replace(data_set, notes=(note,))
    candidate_paths = [path for path in paths if path not in other_paths or not is_output_path(path.relative_to(root))]
    mask_path = find_unnamed_mask(root, candidate_paths)
    return _set_label_problem(data_set, _format_unnamed_mask_error(mask_path)) if mask_path else data_set


def select_image_directory_files(root: Path, paths: Sequence[Path]) -> list[Path]:
    """Select the files below `images/` or `imagesTr/`.

    Args:
        root: The data set's directory.
        paths: Files below `root`.

    Returns:
        The selected `paths`; empty if `root` has no such directory.
    """
    image_directory = find_child(root, "images", "imagesTr")
    if image_directory is None:
        return []
    prefix = image_directory.parts
    return [path for path in paths if path.parts[: len(prefix)] == prefix]


def read_paired_directories(root: Path) -> DataSet | None:
    """Pair the files of one image directory with those of the label directory beside it, by relative path.

    Args:
        root: The directory that holds both.

    Returns:
        The cases; a label that is missing, ambiguous or in an unsupported format has a `problem`. None if `root`
        lacks either directory, is a DICOM export, or has no matching names.
    """
    image_directory = find_child(root, *IMAGE_DIRECTORY_NAMES)
    if image_directory is None or not image_directory.is_dir():
        return None
    label_directory = _find_label_directory(root)
    if label_directory is None:
        return None
    image_paths = exclude_own_outputs(list_images(image_directory))
    label_paths = exclude_own_dicom_outputs(exclude_own_outputs(list_images(label_directory)))
    if not label_paths:
        return _read_unsupported_labels(root, image_paths, label_directory)
    dicom_flags = {get_suffix(path) not in FORMAT_BY_SUFFIX for path in image_paths + label_paths}
    if all(dicom_flags) and len(label_paths) < len(image_paths):
        return None
    cases = _pair_by_relative_path(image_directory, image_paths, label_directory, label_paths)
    used_paths = {path for case in cases for source in case.sources for path in source.paths}
    unused_count = len(set(label_paths) - used_paths)
    if unused_count == len(label_paths) and len(dicom_flags) == 1:
        return None
    notes = (f"{unused_count:,} labels have no image, and were left out.",) if unused_count else ()
    data_set = DataSet(root, "images and labels", tuple(cases), notes=notes)
    problem = describe_rival_label_directory(label_directory, len(label_paths), used_paths)
    return _set_label_problem(data_set, problem) if problem else data_set


def _find_label_directory(root: Path) -> Path | None:
    """Return the only label directory in `root`, or the one named `labels` or `labelsTr` among several."""
    directories = [path for name in LABEL_DIRECTORY_NAMES if (path := find_child(root, name)) and path.is_dir()]
    if len(directories) == 1 or (directories and directories[0].name.lower() in ("labels", "labelstr")):
        return directories[0]
    return None


def _pair_by_relative_path(
    image_directory: Path, image_paths: Sequence[Path], label_directory: Path, label_paths: Sequence[Path]
) -> list[Case]:
    def get_key(path: Path, directory: Path, name: str) -> tuple[str, ...]:
        return (*path.parts[len(directory.parts) : -1], name)

    label_paths_by_key = defaultdict(list)
    for path in label_paths:
        for name in {get_stem(path), _LABEL_POSTFIX.sub("", get_stem(path))}:
            label_paths_by_key[get_key(path, label_directory, name)].append(path)
    if any(get_key(path, image_directory, get_stem(path)) in label_paths_by_key for path in image_paths):
        images = [("", ImageSource((path,))) for path in exclude_own_dicom_outputs(image_paths)]
    elif any(get_suffix(path) in FORMAT_BY_SUFFIX for path in image_paths):
        images = group_channels(image_paths)
    else:
        series_names = dict.fromkeys(path.parts[len(image_directory.parts)] for path in image_paths)
        images = [(name, create_image_source(image_directory / name)) for name in series_names]
    cases = []
    for name, image in images:
        path = image.paths[0]
        is_series = bool(name) and get_suffix(path) not in FORMAT_BY_SUFFIX
        key = (name,) if is_series else get_key(path, image_directory, name or get_stem(path))
        matches = label_paths_by_key.pop(key, [])
        if len(matches) == 1:
            label = ImageSource((matches[0],))
        else:
            names = ", ".join(match.name for match in matches)
            cause = f"several labels ({names})" if matches else "no label of its name"
            label = ImageSource((path,), problem=f"{path}: {cause} in {label_directory}")
        cases.append(Case(name, "", image, label))
    return cases


def _read_unsupported_labels(root: Path, image_paths: Sequence[Path], label_directory: Path) -> DataSet | None:
    """Return the images with a label `problem` if `label_directory` holds masks in a format that has no reader."""
    label_path = next((path for path in list_files(label_directory) if get_suffix(path) in UNSUPPORTED_SUFFIXES), None)
    if label_path is None or not image_paths or any(get_suffix(path) not in FORMAT_BY_SUFFIX for path in image_paths):
        return None
    problem = f"{label_path}: the format {get_suffix(label_path)} is not supported; save the labels as PNG or NIfTI"
    return _set_label_problem(read_image_directory(root, image_paths), problem)


def _set_label_problem(data_set: DataSet, problem: str) -> DataSet:
    """Make loading any label raise `problem`. Inference loads no labels, so it still works."""
    cases = tuple(replace(case, label=ImageSource(case.image.paths[:1], problem=problem)) for case in data_set.cases)
    return replace(data_set, cases=cases)


def _format_unnamed_mask_error(path: Path) -> str:
    return f"{path}: holds a mask, but its path does not say so; {CASE_TABLE_ADVICE}"
