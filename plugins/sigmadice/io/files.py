"""Atomic writes, portable file names, digests and JSON files."""

import hashlib
import json
import math
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from sigmadice.errors import InputError

MAX_FILENAME_STEM_LENGTH = 80
NAME_DIGEST_LENGTH = 8

# `write_atomically` calls this hook with the finished file and its destination. The hook may raise to keep the
# existing file.
BEFORE_REPLACE: ContextVar[Callable[[Path, Path], None] | None] = ContextVar("before_replace", default=None)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Write a file or directory under a temporary name, and rename it to `path` if the block succeeds.

    Args:
        path: the destination. A file replaces an existing file; a directory replaces only an empty directory.

    Yields:
        A hidden path beside `path`, with the same suffix.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary_path
        if (hook := BEFORE_REPLACE.get()) and temporary_path.is_file():
            hook(temporary_path, path)
        temporary_path.replace(path)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        temporary_path.unlink(missing_ok=True)


@contextmanager
def create_output_directory(path: Path) -> Iterator[Path]:
    """Create a directory atomically.

    Args:
        path: the destination.

    Yields:
        An empty temporary directory, which is renamed to `path` if the block succeeds.

    Raises:
        InputError: if `path` exists and is not an empty directory.
    """
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path}: already exists and is not empty; choose a new directory")
    with write_atomically(path) as temporary_directory:
        temporary_directory.mkdir()
        yield temporary_directory


def sanitize_filename(name: str) -> str:
    """Convert a case or class name to a portable file name.

    Args:
        name: any text.

    Returns:
        `name` if it is portable. Otherwise a portable form with a digest appended, so that distinct names differ.
    """
    sanitized = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:MAX_FILENAME_STEM_LENGTH]
    if name and sanitized == name:
        return name
    return f"{sanitized}-{compute_text_digest(name, NAME_DIGEST_LENGTH)}"


def compute_text_digest(text: str, length: int | None = None) -> str:
    """Hash a string.

    Args:
        text: the string, which is encoded as UTF-8.
        length: the number of digits to keep; all 64 by default.

    Returns:
        The leading hexadecimal digits of the SHA-256 digest.
    """
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def compute_file_digest(path: Path) -> str:
    """Hash the content of a file.

    Args:
        path: the file.

    Returns:
        The SHA-256 digest, as 64 hexadecimal digits.
    """
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def convert_to_json_value(value: Any) -> Any:
    """Convert a nested value to the types that strict JSON can represent.

    Args:
        value: scalars, NumPy scalars and arrays, in any nesting of mappings, lists, tuples and named tuples.

    Returns:
        A copy in which mappings and named tuples are dicts, other sequences are lists, NumPy scalars are Python
        scalars, and NaN and infinity are None.
    """
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif hasattr(value, "tolist"):  # NumPy is not imported here, because `--help` imports this module.
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: convert_to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def write_json(path: Path, content: Any) -> None:
    """Write an indented JSON file atomically.

    Args:
        path: the destination.
        content: a JSON-serialisable value; see `convert_to_json_value`.

    Raises:
        ValueError: if `content` contains NaN or infinity.
    """
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    """Read a JSON file.

    Args:
        path: the file.

    Returns:
        The parsed value.

    Raises:
        InputError: if the file is not valid JSON.
    """
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error})") from None
