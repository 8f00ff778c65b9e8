"""INbreast: `AllDICOMs` beside `AllXML`."""

import re
from collections.abc import Sequence
from pathlib import Path

from sigmadice.data.cases import Case, DataSet, ImageSource
from sigmadice.data.formats.osirix import matches_finding
from sigmadice.data.layouts.options import DataSetOptions
from sigmadice.data.listing import find_child, get_suffix, list_files
from sigmadice.data.structures import create_missing_structure_error, get_class_name
from sigmadice.errors import InputError
from sigmadice.io.tables import read_table

FILENAME_PATTERN = re.compile(
    r"(?P<file_id>\d+)_(?P<patient>[^_]+)_MG_(?P<laterality>[LR])_(?P<view>[A-Z]+)_ANON\.dcm", re.IGNORECASE
)
_FINDINGS = ("Mass", "Calcification", "Cluster", "Asymmetry", "Distortion", "Spiculated Region")
_DEFAULT_STRUCTURES = ("Mass",)
_DETECTOR_SPACING_MM = (0.07, 0.07)  # The DICOM files do not state it.
_SUBGROUP_BY_HEADER = {"acr": "density", "bi-rads": "birads"}


def read_inbreast(directory: Path, paths: Sequence[Path], options: DataSetOptions) -> DataSet:
    """List INbreast's mammograms. An image without an XML file has an empty label.

    Args:
        directory: The release's directory, its parent, or `AllDICOMs`.
        paths: The files below `directory`, of which at least one matches `FILENAME_PATTERN`.
        options: Its `structures` select the findings; the default is `Mass`.

    Returns:
        The cases, with laterality, view, density and BI-RADS as subgroups. They are unlabelled without `AllXML`.

    Raises:
        InputError: If a structure is none of INbreast's findings.
    """
    structures = options.structures or _DEFAULT_STRUCTURES
    for structure in structures:
        if not any(matches_finding(structure, finding) for finding in _FINDINGS):
            raise create_missing_structure_error(directory, structure, _FINDINGS)
    fields_by_path = {path: match for path in paths if (match := FILENAME_PATTERN.fullmatch(path.name))}
    release_directory = next(iter(fields_by_path)).resolve().parent.parent
    xml_directory = find_child(release_directory, "AllXML")
    if xml_directory is None:
        xml_directory = next((path.parent for path in paths if path.parent.name == "AllXML"), None)
    xml_paths = {}
    if xml_directory:
        xml_paths = {path.stem: path for path in list_files(xml_directory) if get_suffix(path) == ".xml"}
    assessments, notes = _read_assessments(find_child(release_directory, "INbreast.csv"))
    cases = []
    for path, fields in fields_by_path.items():
        file_id = fields["file_id"]
        label = None
        if file_id in xml_paths:
            label = ImageSource((xml_paths[file_id],), "osirix", structures=structures, overlap=options.overlap)
        elif xml_directory:
            label = ImageSource((path,), "empty")
        subgroups = {"laterality": fields["laterality"], "view": fields["view"], **assessments.get(file_id, {})}
        image = ImageSource((path,), modality="MG", spacing=_DETECTOR_SPACING_MM)
        cases.append(Case("", fields["patient"], image, label, subgroups=subgroups))
    class_names = dict(enumerate(map(get_class_name, structures), 1))
    return DataSet(directory, "INbreast", tuple(cases), class_names=class_names, notes=notes)


def _read_assessments(path: Path | None) -> tuple[dict[str, dict[str, str]], tuple[str, ...]]:
    """Return breast density and BI-RADS by file id, and a note if the table at `path` is unreadable."""
    if path is None:
        return {}, ()
    try:
        rows = read_table(path, required_columns=["file_name"]).fillna("").to_dict("records")
    except InputError:
        return {}, ("INbreast.csv could not be read, so density and BI-RADS are not among the subgroups.",)
    assessments = {
        row["file_name"]: {subgroup: row[header] for header, subgroup in _SUBGROUP_BY_HEADER.items() if header in row}
        for row in rows
    }
    return assessments, ()
