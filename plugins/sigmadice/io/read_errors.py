"""Translating a decoder's exception on a user's file into an `InputError`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sigmadice.errors import InputError, describe_root_cause


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Translate the exceptions of a block that decodes a file. On a corrupt file, a decoder may raise any type.

    Args:
        path: the file that the block reads.

    Raises:
        InputError: naming `path` and the cause, for any exception but `MemoryError`.
    """
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = describe_root_cause(error)
        if isinstance(error, ImportError | NotImplementedError):
            raise InputError(f"{path}: no codec is installed for its encoding ({cause})") from None
        if isinstance(error, PermissionError):
            raise InputError(f"{path}: permission denied") from None
        raise InputError(f"{path}: cannot be read; it may be truncated or corrupt ({cause})") from None
