"""JSON files that list cases: MONAI's datalist, and the `dataset.json` of the Decathlon and of nnU-Net."""

from pathlib import Path
from typing import Any

from sigmadice.data.cases import Case, DataSet, ImageSource
from sigmadice.data.layouts.description import apply_description, read_description
from sigmadice.data.layouts.nnunet import list_nnunet_cases
from sigmadice.data.layouts.patient_column import resolve_entry_patient_ids
from sigmadice.data.listing import FORMAT_BY_SUFFIX, get_suffix, list_images
from sigmadice.data.loading import create_image_source
from sigmadice.data.own_outputs import exclude_own_outputs
from sigmadice.errors import InputError
from sigmadice.io.yaml_files import resolve_path

_SECTION_NAMES = ("training", "train", "validation", "val", "testing", "test")


def read_datalist(path: Path) -> DataSet:
    """List the cases of a JSON datalist or `dataset.json`.

    Args:
        path: The JSON file. Relative paths in it start at its directory.

    Returns:
        The cases, with the file's class names and channel modalities.

    Raises:
        InputError: If the file is none of these formats, or its entries contradict each other.
    """
    content = read_description(path)
    try:
        is_nnunet = "channel_names" in content
        data_set = _read_nnunet_dataset(path, content) if is_nnunet else _read_sections(path, content)
        return apply_description(data_set, content, path)
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        cause = f"an entry has no {error}" if isinstance(error, KeyError) else "an entry has the wrong type"
        raise InputError(f"{path}: not a MONAI, Decathlon or nnU-Net list of images ({cause})") from None


def is_datalist(path: Path) -> bool:
    """Test whether a `dataset.json` defines the cases, and not only class and channel names.

    Args:
        path: The JSON file.

    Returns:
        True if it lists cases, or is nnU-Net's and has `imagesTr` beside it.
    """
    content = read_description(path)
    if not isinstance(content, dict) or any(key in content for key in (*_SECTION_NAMES, "dataset")):
        return True
    return "channel_names" in content and (path.parent / "imagesTr").is_dir()


def _read_sections(path: Path, content: dict[str, Any]) -> DataSet:
    """Pool the labelled entries of all sections, or the unlabelled entries if none has a label."""
    all_entries = [
        {"image": entry} if isinstance(entry, str) else entry
        for section_name in _SECTION_NAMES
        for entry in content.get(section_name, [])
    ]
    labelled_entries = [entry for entry in all_entries if entry.get("label")]
    entries = labelled_entries or all_entries
    images = [_create_source(path.parent, entry["image"]) for entry in entries]
    patient_ids = resolve_entry_patient_ids(path, entries, [image.paths[0] for image in images])
    case_by_image: dict[ImageSource, Case] = {}
    for entry, image, patient_id in zip(entries, images, patient_ids, strict=True):
        label = _create_label_source(path, entry["label"]) if labelled_entries else None
        case = Case("", patient_id, image, label)
        if case_by_image.setdefault(image, case) != case:
            raise InputError(f"{path}: lists {image.paths[0].name} twice, with different labels or patients")
    skipped_count = len(all_entries) - len(entries)
    notes = (f"{skipped_count:,} listed images have no label, and were left out.",) if skipped_count else ()
    layout = "Decathlon" if "tensorImageSize" in content or "numTraining" in content else "MONAI datalist"
    return DataSet(path.parent, layout, tuple(case_by_image.values()), notes=notes)


def _read_nnunet_dataset(path: Path, content: dict[str, Any]) -> DataSet:
    """List the entries under the key `dataset`, or else the files in `imagesTr`."""
    directory = path.parent
    file_ending = content["file_ending"]
    if "dataset" not in content:
        image_paths = exclude_own_outputs(list_images(directory / "imagesTr"))
        cases = list_nnunet_cases(image_paths, len(content["channel_names"]), file_ending, directory / "labelsTr")
        return DataSet(directory, "nnU-Net", tuple(cases))
    entries = content["dataset"]
    images = [_create_source(directory, entry["images"]) for entry in entries.values()]
    patient_ids = resolve_entry_patient_ids(path, list(entries.values()), [image.paths[0] for image in images])
    cases = [
        Case(name, patient_id, image, _create_label_source(path, entries[name]["label"]))
        for name, patient_id, image in zip(entries, patient_ids, images, strict=True)
    ]
    return DataSet(directory, "nnU-Net", tuple(cases))


def _create_label_source(datalist_path: Path, listed_paths: str | list[str]) -> ImageSource:
    label = _create_source(datalist_path.parent, listed_paths)
    if len(label.paths) > 1 and get_suffix(label.paths[0]) in FORMAT_BY_SUFFIX:
        problem = f"{datalist_path}: {label.paths[0].name} is one of several label files of an entry"
        return ImageSource(label.paths, problem=problem)
    return label


def _create_source(directory: Path, listed_paths: str | list[str]) -> ImageSource:
    """`listed_paths` is one file or DICOM directory, or one file per channel."""
    if isinstance(listed_paths, str):
        listed_paths = [listed_paths]
    paths = tuple(resolve_path(directory, listed_path) for listed_path in listed_paths)
    return ImageSource(paths) if len(paths) > 1 else create_image_source(paths[0])
