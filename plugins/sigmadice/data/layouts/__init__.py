"""Detecting a data set's layout, and listing its cases."""

import fnmatch
import glob
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sigmadice.data.cases import ClassOrigin, DataSet, ImageSource
from sigmadice.data.formats.msynth import PROJECTION_PATTERN
from sigmadice.data.layouts import datalist, directories, inbreast, msynth, table
from sigmadice.data.layouts.class_selection import select_classes
from sigmadice.data.layouts.description import apply_description, read_description
from sigmadice.data.layouts.naming import assign_case_names
from sigmadice.data.layouts.options import DataSetOptions, read_dataset_options
from sigmadice.data.layouts.undrawn import mark_empty_classes
from sigmadice.data.listing import FORMAT_BY_SUFFIX, find_child, get_suffix, is_dicom_file, list_files, parse_modality
from sigmadice.data.own_outputs import exclude_own_outputs
from sigmadice.errors import InputError, raise_problems
from sigmadice.io.limits import MAX_CASE_COUNT
from sigmadice.io.yaml_files import resolve_path


def read_dataset(
    path: Path,
    structures: Sequence[str] = (),
    check: bool = True,
    model_class_names: Sequence[str] = (),
    require_labels: bool = True,
) -> DataSet:
    """List the cases of a data set in any supported layout.

    Args:
        path: A directory, a table, a JSON datalist, a YAML data set file, or one image.
        structures: The structures that become classes 1, 2, ... They replace those of a data set file.
        check: Raise now for a missing file or a listing problem. If false, loading the affected case raises.
        model_class_names: Without `structures`, the structures to take from label files that hold names.
        require_labels: If false, the cases become unlabelled where the labels lack one of `model_class_names`.

    Returns:
        The cases, each with a unique name and a patient.

    Raises:
        InputError: If the data set is missing, empty, too large or ambiguous.
    """
    options = DataSetOptions()
    if get_suffix(path) in (".yaml", ".yml"):
        options = read_dataset_options(path)
        path = resolve_path(path.parent, options.path)
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    options = replace(options, structures=tuple(structures) or options.structures)
    data_set = _read_layout(path, options)
    if len(data_set.cases) > MAX_CASE_COUNT:
        raise InputError(f"{path}: past the limit of {MAX_CASE_COUNT:,} cases")
    data_set = assign_case_names(data_set)
    if options.exclude:
        data_set = _exclude_cases(data_set, options.exclude)
    if options.modality:
        cases = tuple(replace(case, image=_set_modality(case.image, options.modality)) for case in data_set.cases)
        data_set = replace(data_set, cases=cases)
    origin: ClassOrigin = "command" if structures else "configured"
    data_set = select_classes(data_set, options, origin, model_class_names, require_labels)
    if options.undrawn == "missing_or_empty":
        data_set = mark_empty_classes(data_set, options.structures)
    if not data_set.cases:
        raise InputError(f"{path}: the data set is empty (no images found)")
    if check:
        _check_sources(data_set)
    return data_set


def _read_layout(path: Path, options: DataSetOptions) -> DataSet:
    if path.is_dir():
        path = find_child(path, "cases.csv", "dataset.json", "datalist.json") or path
    if path.name.lower() == "dataset.json" and not datalist.is_datalist(path):
        datalist_path = find_child(path.parent, "datalist.json")
        data_set = datalist.read_datalist(datalist_path) if datalist_path else _read_directory(path.parent, options)
        return apply_description(data_set, read_description(path), path)
    if path.is_dir():
        return _read_directory(path, options)
    suffix = get_suffix(path)
    if suffix in (".csv", ".tsv", ".txt"):
        data_set = table.read_case_table(path)
        description_path = path.with_name("dataset.json")
        if not description_path.is_file():
            return data_set
        return apply_description(data_set, read_description(description_path), description_path)
    if suffix == ".json":
        return datalist.read_datalist(path)
    if suffix in (".xlsx", ".xls"):
        raise InputError(f"{path}: save the sheet as 'CSV UTF-8', under the name cases.csv")
    return directories.read_image_directory(path.parent, [path])


def _read_directory(directory: Path, options: DataSetOptions) -> DataSet:
    """Detect the layout of a directory that has no table or datalist."""
    if data_set := directories.read_paired_directories(directory):
        return data_set
    paths = exclude_own_outputs(list_files(directory))
    if any(PROJECTION_PATTERN.fullmatch(path.name) for path in paths):
        return msynth.read_msynth(directory, paths, options)
    if any(inbreast.FILENAME_PATTERN.fullmatch(path.name) for path in paths):
        return inbreast.read_inbreast(directory, paths, options)
    image_paths = [path for path in paths if get_suffix(path) in FORMAT_BY_SUFFIX]
    dicom_paths = [path for path in paths if is_dicom_file(path)]
    headers = []
    if dicom_paths:
        from sigmadice.dicom.read.headers import read_header  # pydicom is slow to import

        headers = [read_header(path) for path in dicom_paths]
    if image_paths:  # A run's DICOM outputs must not decide the layout.
        headers = [header for header in headers if not header.is_own_output]
        dicom_paths = [header.path for header in headers]
    is_dicom = bool(dicom_paths) and len(dicom_paths) >= len(image_paths)
    if is_dicom and directories.select_image_directory_files(directory, image_paths):
        is_dicom = bool(directories.select_image_directory_files(directory, dicom_paths))
    if is_dicom:
        from sigmadice.data.layouts import dicom

        data_set = dicom.read_dicom_tree(directory, headers)
        skipped_count = len(image_paths)
    else:
        data_set = directories.read_image_tree(directory, image_paths)
        skipped_count = len(dicom_paths)
    if not skipped_count:
        return data_set
    note = f"{skipped_count:,} image files of another kind were left out; to use them, list them in a cases.csv."
    return replace(data_set, notes=(*data_set.notes, note))


def _exclude_cases(data_set: DataSet, patterns: Sequence[str]) -> DataSet:
    """Remove the cases whose name or patient matches one of `patterns`, in which only `*` is a wildcard."""
    names = {name for case in data_set.cases for name in (case.name, case.patient)}
    excluded_names = names & set(patterns)
    for pattern in patterns:
        if pattern in names:
            continue
        matches = fnmatch.filter(names, "*".join(map(glob.escape, pattern.split("*"))))
        if not matches:
            raise InputError(f"{data_set.path}: 'exclude' names '{pattern}', which is no case or patient here")
        excluded_names.update(matches)
    cases = tuple(case for case in data_set.cases if excluded_names.isdisjoint((case.name, case.patient)))
    note = f"The data set file excludes {len(data_set.cases) - len(cases):,} cases."
    return replace(data_set, cases=cases, notes=(*data_set.notes, note))


def _set_modality(image: ImageSource, modality: str) -> ImageSource:
    """The `modality` of a data set file takes precedence over the modality of a single channel."""
    channel_modalities = image.channel_modalities if len(image.channel_modalities) > 1 else ()
    return replace(image, modality=parse_modality(modality), channel_modalities=channel_modalities)


def _check_sources(data_set: DataSet) -> None:
    sources = [source for case in data_set.cases for source in case.sources]
    problems = [source.problem for source in sources if source.problem]
    problems += [f"{path}: no such file" for source in sources for path in source.paths if not path.exists()]
    raise_problems(list(dict.fromkeys(problems)))
