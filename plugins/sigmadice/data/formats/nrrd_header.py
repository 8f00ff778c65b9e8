"""The text header of a NRRD file, for the fields that ITK ignores."""

from pathlib import Path

NRRD_SUFFIXES = (".nrrd", ".nhdr")
_MAX_HEADER_BYTES = 2**24


def read_nrrd_header(path: Path) -> dict[str, str]:
    """Read a NRRD header, without the voxels.

    Args:
        path: A `.nrrd` or `.nhdr` file.

    Returns:
        The fields (`name: value`) and the key-value pairs (`key:=value`), as text.
    """
    header = {}
    with path.open("rb") as file:
        while file.tell() < _MAX_HEADER_BYTES and (line := file.readline(_MAX_HEADER_BYTES).rstrip(b"\r\n")):
            text = line.decode(errors="replace")
            key, _, value = text.partition(":=" if ":=" in text else ": ")
            header[key] = value.strip()
    return header
