"""Finding a table's label column, so that no case is left unlabelled by the spelling of a header."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from sigmadice.data.columns import split_header
from sigmadice.data.layouts.structure_files import is_structure_name
from sigmadice.data.listing import FORMAT_BY_SUFFIX, get_suffix
from sigmadice.errors import InputError
from sigmadice.io.yaml_files import resolve_path

# Matched against a header's letters alone.
_LABEL_HEADER = re.compile(
    r"(gt|groundtruth|reference|label|mask|seg|segmentation|annotation|rtstruct){1,2}s?(image|map)?(file)?(path|name)?"
)
_STRUCTURE_HEADER = re.compile(r"(?:label|mask)_(.+)")
DOCUMENTED_HEADERS = ("label", "labels", "mask", "masks")


def find_label_column(path: Path, columns: Mapping[str, Sequence[str]]) -> str | None:
    """Find the column of label files.

    Args:
        path: The table's file.
        columns: The cells, with "" for a blank, of each column that has no other role, by header.

    Returns:
        Its header, or None if the table has no labels.

    Raises:
        InputError: If two columns may hold the labels, or a column of image files has an unknown header.
    """
    filled_columns = {header: cells for header, cells in columns.items() if any(cells)}
    headers = [header for header in DOCUMENTED_HEADERS if header in filled_columns]
    if not headers:
        file_headers = [
            header for header, cells in filled_columns.items() if _is_image_file_column(path, header, cells)
        ]
        headers = [header for header in file_headers if _is_label_header(header)]
        if file_headers and not headers:
            raise InputError(
                f"{path}: has no 'label' column, but '{file_headers[0]}' names image files; "
                "rename it to 'label' if they are the labels, or remove it"
            )
    for header in headers[1:]:
        if columns[header] != columns[headers[0]]:
            raise InputError(f"{path}: both '{headers[0]}' and '{header}' may hold the labels; keep one of the two")
    return headers[0] if headers else None


def find_structure_columns(path: Path, columns: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Find the columns such as `label_liver`, which each list the masks of one structure.

    Args:
        path: The table's file.
        columns: The cells, with "" for a blank, of each column that has no other role, by header.

    Returns:
        The header of each structure, by its name. It is empty if the table has a column of whole labels.
    """
    file_headers = [
        header for header, cells in columns.items() if any(cells) and _is_image_file_column(path, header, cells)
    ]
    if any(header in DOCUMENTED_HEADERS or _is_label_header(header) for header in file_headers):
        return {}
    matches = filter(None, map(_STRUCTURE_HEADER.fullmatch, file_headers))
    return {match[1]: match[0] for match in matches if is_structure_name(match[1])}


def _is_label_header(header: str) -> bool:
    return bool(_LABEL_HEADER.fullmatch("".join(split_header(header))))


def _is_image_file_column(path: Path, header: str, cells: Sequence[str]) -> bool:
    """Judge by the first cell. Under a label header, a missing file counts too, so that it is reported."""
    file_path = resolve_path(path.parent, next(filter(None, cells)))
    has_image_suffix = get_suffix(file_path) in (*FORMAT_BY_SUFFIX, ".dcm")
    if _is_label_header(header):
        return has_image_suffix or os.path.exists(file_path)  # noqa: PTH110 (Path's raises on long text)
    return has_image_suffix and (os.path.exists(file_path) or bool(_STRUCTURE_HEADER.fullmatch(header)))  # noqa: PTH110
