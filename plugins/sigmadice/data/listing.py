"""Listing the files of a directory, and identifying their formats."""

import os
from pathlib import Path

from sigmadice.errors import InputError
from sigmadice.io.files import read_json, sanitize_filename
from sigmadice.io.limits import MAX_FILE_COUNT

FORMAT_BY_SUFFIX = {
    ".png": "raster",
    ".jpg": "raster",
    ".jpeg": "raster",
    ".bmp": "raster",
    ".nii": "nifti",
    ".nii.gz": "nifti",
    ".tif": "raster",
    ".tiff": "raster",
    ".nrrd": "itk",
    ".nhdr": "itk",
    ".mha": "itk",
    ".mhd": "itk",
}
RASTER_SUFFIXES = frozenset(suffix for suffix, name in FORMAT_BY_SUFFIX.items() if name == "raster")

_IGNORED_NAMES = {"dicomdir", "__macosx", "thumbs.db", "desktop.ini"}
_RECORD_FILENAMES = ("run.json", "study.json")
_RUN_SUBDIRECTORIES = ("maps", "previews")
_DICOM_PREAMBLE_BYTES = 128
_DICOM_PREFIX = b"DICM"
_DICOM_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00")  # little-endian groups 0002 and 0008
_MODALITY_CODES = ("CT", "MR", "PT", "MG", "DX", "CR", "US", "NM", "XA")
_MODALITY_CODE_BY_ALIAS = {"MRI": "MR", "PET": "PT", "MAMMOGRAPHY": "MG", "MAMMOGRAM": "MG", "FFDM": "MG"}


def get_suffix(path: Path) -> str:
    """Get the suffix that identifies a file's format.

    Args:
        path: the file.

    Returns:
        The suffix in lower case, with `.nii.gz` as one suffix; "" if there is none.
    """
    name = path.name.lower()
    if name.endswith(".nii.gz"):
        return ".nii.gz"
    index = name.rfind(".")
    return name[index:] if index > 0 else ""


def get_stem(path: Path) -> str:
    """Remove an image format's suffix from a file name.

    Args:
        path: the file.

    Returns:
        The rest of the name. Other dots stay, as in a DICOM UID.
    """
    suffix = get_suffix(path)
    return path.name[: -len(suffix)] if suffix in FORMAT_BY_SUFFIX or suffix == ".dcm" else path.name


def is_raster_file(path: Path) -> bool:
    """Test a file's suffix.

    Args:
        path: the file.

    Returns:
        True for PNG, JPEG, BMP and TIFF.
    """
    return get_suffix(path) in RASTER_SUFFIXES


def is_dicom_file(path: Path) -> bool:
    """Test whether a file is DICOM.

    Args:
        path: the file. Its first bytes are read if its suffix is not a known one.

    Returns:
        True for `.dcm`, and for a file with the DICOM prefix or a leading DICOM tag.
    """
    suffix = get_suffix(path)
    if suffix == ".dcm":
        return True
    if suffix in FORMAT_BY_SUFFIX or suffix == ".raw" or not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(_DICOM_PREAMBLE_BYTES + len(_DICOM_PREFIX))
    # Old treatment planning systems write no preamble: the file starts with a tag whose element is below 0x100.
    starts_with_tag = header[:2] in _DICOM_FIRST_GROUPS and header[3:4] == b"\x00"
    return header[_DICOM_PREAMBLE_BYTES:] == _DICOM_PREFIX or starts_with_tag


def list_files(root: Path) -> list[Path]:
    """List the files below a directory. Each symbolic link's target is visited once.

    Hidden files, operating system metadata and the outputs in a run or study directory are skipped, so that a
    prediction is never read as an image or a label.

    Args:
        root: the directory.

    Returns:
        The sorted paths.

    Raises:
        InputError: if there are more than `MAX_FILE_COUNT` files and directories.
    """
    files: list[Path] = []
    visited_directories: set[Path] = set()
    pending_directories = [root]
    while pending_directories:
        directory = pending_directories.pop()
        resolved_directory = directory.resolve()
        if resolved_directory in visited_directories:
            continue
        visited_directories.add(resolved_directory)
        with os.scandir(directory) as iterator:
            entries = sorted(iterator, key=lambda entry: entry.name)
        is_output_directory = any(entry.name in _RECORD_FILENAMES and _is_own_record(Path(entry)) for entry in entries)
        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower() in _IGNORED_NAMES:
                continue
            path = directory / entry.name
            if is_output_directory:
                # A caller that passes a run directory as `root` asks for its masks and maps.
                is_skipped = entry.name == "previews" if directory == root else not _is_run_input(path)
                if is_skipped:
                    continue
            if entry.is_dir():
                pending_directories.append(path)
            else:
                files.append(path)
        if len(files) + len(visited_directories) > MAX_FILE_COUNT:
            raise InputError(f"{root}: past the limit of {MAX_FILE_COUNT:,} files")
    return sorted(files, key=str)


def _is_own_record(path: Path) -> bool:
    """Other programs also write a `run.json` or `study.json`. Invalid JSON may be a truncated record of sigmadice."""
    try:
        record = read_json(path)
    except InputError:
        return True
    return isinstance(record, dict) and "format" in record


def _is_run_input(path: Path) -> bool:
    """Return whether `path`, an entry of a run directory, is an image that the run was written beside.

    A host bundle adds a postfix to the names of its masks. nnU-Net, which does not, writes a plans.json.
    """
    run_directory = path.parent
    if path.name in _RUN_SUBDIRECTORIES or (run_directory / "plans.json").exists():
        return False
    if path.is_dir():
        return any(is_dicom_file(file) for file in path.iterdir())
    name = sanitize_filename(get_stem(path))
    outputs = (run_directory / "maps" / name, run_directory / "previews" / f"{name}.jpg")
    return is_dicom_file(path) or (get_suffix(path) in FORMAT_BY_SUFFIX and any(output.exists() for output in outputs))


def list_images(root: Path) -> list[Path]:
    """List the image files below a directory.

    Args:
        root: the directory.

    Returns:
        The files of `list_files` that are DICOM or have the suffix of a supported format.
    """
    return [path for path in list_files(root) if get_suffix(path) in FORMAT_BY_SUFFIX or is_dicom_file(path)]


def find_child(directory: Path, *names: str) -> Path | None:
    """Find an entry of a directory, ignoring letter case.

    Args:
        directory: the parent.
        names: the candidate names, in order of preference.

    Returns:
        The first candidate that exists, or None.
    """
    entries = {entry.name.lower(): entry for entry in sorted(directory.iterdir())}
    return next((entries[name.lower()] for name in names if name.lower() in entries), None)


def parse_modality(text: str) -> str:
    """Convert a modality name to its DICOM code.

    Args:
        text: a name such as "MRI" or "ct".

    Returns:
        The code, or "" for another word, such as the name of an MR sequence.
    """
    name = text.strip().upper()
    code = _MODALITY_CODE_BY_ALIAS.get(name, name)
    return code if code in _MODALITY_CODES else ""
