"""The cases, files and class names of one directory of predictions."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from sigmadice.data.layouts.description import IGNORE_CLASS_NAME, parse_class_names, parse_regions
from sigmadice.data.listing import FORMAT_BY_SUFFIX, get_stem, get_suffix, is_dicom_file, list_files
from sigmadice.errors import InputError, raise_problems
from sigmadice.io.class_filenames import assign_class_filenames
from sigmadice.io.files import read_json, sanitize_filename
from sigmadice.io.versions import read_versioned_json
from sigmadice.runs.saved.arrays import ARRAY_SUFFIXES

PROBABILITY_POSTFIXES = ("prob", "probs", "probability", "probabilities", "softmax")
_MASK_POSTFIXES = ("seg", "segmentation", "pred", "prediction", "trans", "mask", "label", "gt")
_POSTFIXES = (*PROBABILITY_POSTFIXES, *_MASK_POSTFIXES)
_POSTFIX_PATTERN = re.compile(rf"[_.-]({'|'.join(_POSTFIXES)})$", re.IGNORECASE)
_READABLE_SUFFIXES = (*FORMAT_BY_SUFFIX, *ARRAY_SUFFIXES)
_METADATA_SUFFIXES = {
    ".json",
    ".txt",
    ".csv",
    ".tsv",
    ".log",
    ".md",
    ".yaml",
    ".yml",
    ".html",
    ".pdf",
    ".sh",
    ".py",
    "",
}
# nnU-Net's properties, and the voxels of a detached header.
_SIDECAR_SUFFIXES = (".pkl", ".raw", ".zraw", ".raw.gz")


@dataclass(frozen=True)
class PredictionDirectory:
    """The index of one directory of predictions.

    Attributes:
        path: The directory.
        cases: Each case's files, by name. In a run directory: its mask, and then one probability map per class.
        classes: The label values of each class that the directory names.
        is_run: Whether it is a run directory that sigmadice wrote.
        is_overlapping: Whether its classes are independent regions, as after a sigmoid.
        is_reoriented: Whether nnU-Net's plans name a reader that reorients volumes to RAS.
    """

    path: Path
    cases: Mapping[str, Sequence[Path]]
    classes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    is_run: bool = False
    is_overlapping: bool = False
    is_reoriented: bool = False

    @property
    def file_paths(self) -> list[Path]:
        """The files of all cases."""
        return [path for paths in self.cases.values() for path in paths]

    @property
    def class_values(self) -> set[int]:
        """The label values of all named classes."""
        return {value for values in self.classes.values() for value in values}


def remove_postfix(name: str) -> str:
    """Remove a postfix such as `_seg` or `_prob`.

    Args:
        name: A file stem or case name.

    Returns:
        The name that a prediction and its label share.
    """
    return _POSTFIX_PATTERN.sub("", name)


def get_postfix(path: Path) -> str:
    """Get the word that says what a prediction file holds.

    Args:
        path: An image or NumPy file.

    Returns:
        The postfix in lower case, such as `seg` for `a_seg.nii` and `seg.nii`; "" if it has none.
    """
    match = _POSTFIX_PATTERN.search(f"_{_get_file_stem(path)}")
    return match[1].lower() if match else ""


def group_case_files(directory: Path) -> dict[str, list[Path]]:
    """Group the image and array files below a directory by case.

    Args:
        directory: A directory of masks or probabilities.

    Returns:
        Each case's files, by the file name without its postfix. Where each case has a subdirectory, as in
        `p1/seg.nii.gz`, that gives the name.

    Raises:
        InputError: If there are none, or a file is neither in a readable format nor known metadata.
    """
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    paths = []
    other_paths = []
    for path in list_files(directory):
        if get_suffix(path) in _READABLE_SUFFIXES or is_dicom_file(path):
            paths.append(path)
        elif get_suffix(path) not in _METADATA_SUFFIXES and path.name != "plans.pkl":
            other_paths.append(path)
    sidecar_paths = {path.with_suffix(suffix) for path in paths for suffix in _SIDECAR_SUFFIXES}
    sidecar_paths |= {path.with_name(f"{get_stem(path)}.pkl") for path in paths}
    cause = f"not a format that score reads ({', '.join(_READABLE_SUFFIXES)})"
    raise_problems(
        [
            f"{path}: {cause}; convert it, or move it out of {directory}"
            for path in other_paths
            if path not in sidecar_paths
        ]
    )
    if not paths:
        raise InputError(f"{directory}: holds no images")
    cases = defaultdict(list)
    for path, name in _assign_case_names(directory, paths).items():
        cases[name].append(path)
    return dict(cases)


def index_directory(directory: Path) -> PredictionDirectory:
    """Index a directory of saved predictions, without reading voxels.

    Args:
        directory: A directory of masks or probabilities, a run directory, or the `maps` of a run directory.

    Returns:
        Its cases and class names.

    Raises:
        InputError: If it holds no predictions, an unsupported file, or an invalid dataset.json.
    """
    if directory.name == "maps" and (directory.parent / "run.json").is_file():
        return _index_run(directory.parent)
    if (directory / "run.json").is_file() and (directory / "maps").is_dir():
        return _index_run(directory)
    cases = group_case_files(directory)
    # nnU-Net copies both files to its predictions, and keeps them two levels above `fold_N/validation`.
    root = directory.resolve().parents[1] if directory.resolve().match("fold_*/validation") else directory
    description_path = root / "dataset.json"
    plans_path = root / "plans.json"
    description = read_json(description_path) if description_path.is_file() else {}
    plans = read_json(plans_path) if plans_path.is_file() else {}
    is_reoriented = isinstance(plans, dict) and "Reorient" in str(plans.get("image_reader_writer"))
    if regions := parse_regions(description, description_path):
        return PredictionDirectory(directory, cases, regions, is_overlapping=True, is_reoriented=is_reoriented)
    class_names = parse_class_names(description, description_path)
    classes = {name: (value,) for value, name in class_names.items() if name != IGNORE_CLASS_NAME}
    return PredictionDirectory(directory, cases, classes, is_reoriented=is_reoriented)


def _get_file_stem(path: Path) -> str:
    return get_stem(path.with_suffix("") if get_suffix(path) in ARRAY_SUFFIXES else path)


def _assign_case_names(directory: Path, paths: Sequence[Path]) -> dict[Path, str]:
    """Name each file's case by its stem, or by its subdirectory if the stem is only a postfix or is repeated."""
    stems = {}
    subdirectories = {}
    stems_by_subdirectory = defaultdict(set)
    subdirectories_by_filename = defaultdict(set)
    for path in paths:
        stem = remove_postfix(_get_file_stem(path))
        # `masks/` and `probabilities/` separate the files of one case, and so may `a/` in `a/a_trans.nii`.
        subdirectory = tuple(
            name
            for name in path.relative_to(directory).parent.parts
            if name != stem and name.lower() not in _POSTFIXES and name.lower().removesuffix("s") not in _POSTFIXES
        )
        stems[path] = stem
        subdirectories[path] = subdirectory
        stems_by_subdirectory[subdirectory].add(stem)
        subdirectories_by_filename[path.name].add(subdirectory)
    basename_counts = Counter(subdirectory[-1] for subdirectory in stems_by_subdirectory if subdirectory)
    names = dict(stems)
    for path, subdirectory in subdirectories.items():
        is_repeated = len(subdirectories_by_filename[path.name]) > 1 and len(stems_by_subdirectory[subdirectory]) == 1
        if subdirectory and (is_repeated or stems[path].lower() in _POSTFIXES):
            is_unique = basename_counts[subdirectory[-1]] == 1
            names[path] = subdirectory[-1] if is_unique else "_".join(subdirectory)
    return names


def _index_run(directory: Path) -> PredictionDirectory:
    class_names = read_versioned_json(directory / "run.json", "run")["classes"]
    filenames = assign_class_filenames(class_names)
    case_names = pd.read_csv(directory / "inputs.csv", usecols=["case"], dtype=str, keep_default_na=False)["case"]
    cases: dict[str, list[Path]] = {}
    for case_name in case_names:
        map_directory = directory / "maps" / sanitize_filename(case_name)
        mask_path = min(map_directory.glob("mask.*"), default=None)
        if mask_path is None:
            raise InputError(f"{map_directory}: has no mask; repeat the run with `maps` on")
        paths = [mask_path, *(map_directory / f"probability_{filenames[name]}.nii.gz" for name in class_names)]
        if cases.setdefault(remove_postfix(case_name), paths) != paths:
            raise InputError(f"{map_directory}: its case name differs from another only by a postfix")
    classes = {name: (int(name) if name.isdecimal() else number,) for number, name in enumerate(class_names, 1)}
    is_overlapping = any(directory.glob("maps/*/mask_*"))
    return PredictionDirectory(directory, cases, classes, is_run=True, is_overlapping=is_overlapping)
