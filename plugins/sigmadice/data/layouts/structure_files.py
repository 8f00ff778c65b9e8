"""Labels that are stored as one mask file per structure, such as `p1/structures/Brainstem.nii.gz`."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from sigmadice.data.cases import Case, DataSet, ImageSource
from sigmadice.data.class_matching import is_placeholder_name
from sigmadice.data.layouts.nnunet import group_channels
from sigmadice.data.layouts.pairing import (
    CASE_TABLE_ADVICE,
    UNSUPPORTED_SUFFIXES,
    is_label_directory_name,
    is_scan_name,
)
from sigmadice.data.listing import FORMAT_BY_SUFFIX, get_stem, get_suffix, is_dicom_file, list_files
from sigmadice.data.structures import format_name_list, normalize_structure_name

_LABEL_AFFIX = re.compile(r"^(mask|label|seg)[_ -](?=.)|(?<=.)[_. -](mask|label|seg)$", re.IGNORECASE)
# Matched against a normalised name. These tell versions of one label apart, not structures.
_VERSION_NAME = re.compile(r"(rater|reader|observer|annotator|expert|doctor|radiologist|version|v|r)?(\d+|[a-z])")


def create_structure_source(paths_by_name: Sequence[tuple[str, Path]], image: ImageSource) -> ImageSource:
    """Describe a label of one mask file per structure.

    Args:
        paths_by_name: Each structure's name and file.
        image: The case's image, whose path stands for a label without any file.

    Returns:
        The source that `load_label` takes.
    """
    paths = tuple(path for _, path in paths_by_name) or image.paths[:1]
    return ImageSource(paths, "structure_files", file_structures=tuple(name for name, _ in paths_by_name))


def read_structure_directory(directory: Path, image: ImageSource) -> ImageSource | None:
    """List the masks in one case's directory of structures.

    Args:
        directory: The directory.
        image: The case's image.

    Returns:
        The label, which has a `problem` if a mask is in an unsupported format. None if `directory` holds DICOM files.
    """
    paths = list_files(directory)
    if any(map(is_dicom_file, paths)):
        return None
    # Skipping such a file would make its structure undrawn.
    if path := next((path for path in paths if get_suffix(path) in UNSUPPORTED_SUFFIXES), None):
        problem = f"{path}: the format {get_suffix(path)} is not supported; save the masks as PNG or NIfTI"
        return ImageSource((path,), problem=problem)
    mask_paths = [path for path in paths if get_suffix(path) in FORMAT_BY_SUFFIX and path not in image.paths]
    return create_structure_source([(get_structure_name(path), path) for path in mask_paths], image)


def get_structure_name(path: Path) -> str:
    """Get the name of the structure in a mask file.

    Args:
        path: The file.

    Returns:
        Its stem without the case's name and the word `mask`, `label` or `seg`: `liver` for `p1/p1_liver_mask.nii`.
    """
    name = get_stem(path)
    for directory in (path.parent, path.parent.parent):
        name = re.sub(rf"^{re.escape(directory.name)}[_ -](?=.)", "", name)
    return _LABEL_AFFIX.sub("", name)


def is_structure_name(name: str) -> bool:
    """Test whether a name can identify a structure.

    Args:
        name: From a file name or a table's header.

    Returns:
        False for names such as `2`, `mask` and `rater_1`, which may be instances or versions of one structure.
    """
    return not is_placeholder_name(name) and not _VERSION_NAME.fullmatch(normalize_structure_name(name))


def group_structure_files(paths: Sequence[Path]) -> dict[Path, list[Path]]:
    """Group mask files by directory, if they are named for structures.

    Args:
        paths: The candidate files.

    Returns:
        The files of each directory. It is empty unless every name is a structure's, one directory has several
        files, and a name is in several directories where there are several.
    """
    paths_by_directory = defaultdict(list)
    for path in paths:
        paths_by_directory[path.parent].append(path)
    names = list(map(get_structure_name, paths))
    max_name_count = max(Counter(map(normalize_structure_name, names)).values(), default=0)
    has_shared_name = max_name_count >= min(len(paths_by_directory), 2)
    if len(paths) > len(paths_by_directory) and has_shared_name and all(map(is_structure_name, names)):
        return dict(paths_by_directory)
    return {}


def read_structure_tree(root: Path, paths: Sequence[Path]) -> DataSet | None:
    """List cases whose masks are in `<case>/structures/` beside the image, or in `labels/<image name>/`.

    Args:
        root: The data set's directory.
        paths: The image files below `root`, none of them DICOM.

    Returns:
        The cases, or None if the files are in neither arrangement.
    """
    directories = {path.parent for path in paths} - {root}
    inner_directories = {directory for directory in directories if is_label_directory_name(directory.name)}
    named_directories = {
        directory
        for directory in directories
        if directory.parent != root and is_label_directory_name(directory.parent.name)
    }
    for label_directories, list_cases in (
        (inner_directories, _list_sibling_images),
        (named_directories, _list_named_images),
    ):
        mask_paths = group_structure_files([path for path in paths if path.parent in label_directories])
        other_paths = [path for path in paths if path.parent not in label_directories]
        if mask_paths and (cases := list_cases(mask_paths, other_paths)):
            used_paths = {path for case in cases for source in case.sources for path in source.paths}
            unused_names = [path.name for path in paths if path not in used_paths]
            note = (
                f"{len(unused_names):,} files are neither an image nor a mask of one, and were left out "
                f"({format_name_list(unused_names, max_count=4)})."
            )
            return DataSet(root, "one file per structure", tuple(cases), notes=(note,) if unused_names else ())
    return None


def _list_sibling_images(mask_paths: Mapping[Path, Sequence[Path]], other_paths: Sequence[Path]) -> list[Case]:
    """Pair each `<case>/structures/` with the image in `<case>/`. Return no cases if masks are named like images."""
    label_directories = defaultdict(list)
    for directory in mask_paths:
        label_directories[directory.parent].append(directory)
    images_by_directory = defaultdict(list)
    for name, image in group_channels(other_paths):
        images_by_directory[image.paths[0].parent].append((name, image))
    if not label_directories.keys() <= images_by_directory.keys():
        return []
    case_parents = {directory.parent for directory in label_directories}
    cases = []
    for case_directory, images in images_by_directory.items():
        directories = label_directories.get(case_directory, [])
        if not directories and case_directory.parent not in case_parents:
            continue
        image_names = {name or get_stem(image.paths[0]) for name, image in images}
        if any(get_structure_name(path) in image_names for directory in directories for path in mask_paths[directory]):
            return []
        scans = [(name, image) for name, image in images if is_scan_name(name or get_stem(image.paths[0]))] or images
        for name, image in scans:
            label = _read_only_directory(directories, image) if directories else None
            if label and len(scans) > 1:
                problem = f"{directories[0]}: fits {len(scans)} images; {CASE_TABLE_ADVICE}"
                label = ImageSource(image.paths[:1], problem=problem)
            cases.append(Case(name, "", image, label))
    return cases


def _list_named_images(mask_paths: Mapping[Path, Sequence[Path]], other_paths: Sequence[Path]) -> list[Case]:
    """Pair each `labels/<name>/` with the image of that name. Return no cases if an image's name is repeated."""
    label_directories = defaultdict(list)
    for directory in mask_paths:
        label_directories[directory.name].append(directory)
    images = [(name or get_stem(image.paths[0]), image) for name, image in group_channels(other_paths)]
    image_directories = {image.paths[0].parent for name, image in images if name in label_directories}
    images = [(name, image) for name, image in images if image.paths[0].parent in image_directories]
    if len(dict(images)) < len(images):
        return []
    return [
        Case(
            name, "", image, _read_only_directory(label_directories[name], image) if name in label_directories else None
        )
        for name, image in images
    ]


def _read_only_directory(directories: Sequence[Path], image: ImageSource) -> ImageSource | None:
    if len(directories) == 1:
        return read_structure_directory(directories[0], image)
    problem = f"{directories[0]}: both it and {directories[1]} may hold the labels; {CASE_TABLE_ADVICE}"
    return ImageSource(image.paths[:1], problem=problem)
