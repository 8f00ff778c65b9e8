"""The format version of each kind of stored file, and the check that every reader applies."""

from pathlib import Path
from typing import Any

from sigmadice.errors import InputError
from sigmadice.io.files import read_json

# The version that this release writes. It reads that version and every earlier one.
FORMAT_VERSIONS = {
    "bundle": 2,
    "calibration": 2,
    "comparison": 2,
    "measurements": 1,
    "nnunet_export": 1,
    "nnunet_folds": 1,
    "run": 2,
    "run_summary": 1,
    "simulation": 1,
    "study": 2,
}


def check_format_version(content: Any, kind: str, path: Path) -> dict[str, Any]:
    """Check that this release can read a stored JSON object.

    Args:
        content: the parsed JSON value.
        kind: a key of `FORMAT_VERSIONS`.
        path: the file that `content` came from, for the error message.

    Returns:
        `content`, unchanged.

    Raises:
        InputError: if `content` has no integer `format`, or a newer one than this release writes.
    """
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InputError(f"{path}: not written by sigmadice (it has no format number)")
    if content["format"] > FORMAT_VERSIONS[kind]:
        raise InputError(
            f"{path}: has format {content['format']}, which needs a newer sigmadice "
            f"(this one reads up to {FORMAT_VERSIONS[kind]}); upgrade it"
        )
    return content


def read_versioned_json(path: Path, kind: str) -> dict[str, Any]:
    """Read a JSON file that sigmadice wrote.

    Args:
        path: the file.
        kind: a key of `FORMAT_VERSIONS`.

    Returns:
        The file's top-level object.

    Raises:
        InputError: if the file is not valid JSON, or fails `check_format_version`.
    """
    return check_format_version(read_json(path), kind, path)
