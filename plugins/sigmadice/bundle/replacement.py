"""Replacing the files of a trained bundle as one transaction.

The new files are first written to a pending directory. Replacing configs/metadata.json commits them: MONAI reads that
file before any code of ours runs. If a kill follows the commit, the next reader moves the remaining files.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from sigmadice.errors import InputError
from sigmadice.io.files import write_atomically
from sigmadice.review.calibration_files import archive_calibrations

METADATA_PATH = Path("configs/metadata.json")
WEIGHTS_PATH = Path("models/model.pt")
DIGESTS_PATH = Path("models/digests.json")
MEASUREMENTS_PATH = Path("docs/measurements.json")
PENDING_DIRECTORY = Path("models/.pending")
LOCK_PATH = Path("models/.lock")


def check_replaceable(bundle: Path, overwrite: bool) -> None:
    """Check that training may write its weights into a bundle.

    Args:
        bundle: the bundle's directory.
        overwrite: whether a trained bundle may be replaced.

    Raises:
        InputError: if `bundle` is trained and `overwrite` is false.
    """
    if not overwrite and ((bundle / WEIGHTS_PATH).exists() or _is_committed(bundle)):
        raise InputError(
            f"{bundle}: is already trained ({WEIGHTS_PATH} exists); "
            "replace it with --overwrite true, or train a copy made with `sigmadice new`"
        )


def check_writable(bundle: Path) -> None:
    """Check that each directory that training writes to accepts a file. Nothing is left behind.

    Args:
        bundle: the bundle's directory.

    Raises:
        InputError: if one is read-only, is not a directory, or is on a full disk.
    """
    for path in (WEIGHTS_PATH, METADATA_PATH, MEASUREMENTS_PATH):
        directory = next(parent for parent in (bundle / path).resolve().parents if parent.exists())
        try:
            with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
                file.write(b"0")
        except OSError as error:
            raise InputError(
                f"{directory}: is not writable ({error.strerror}), so the training could not be saved; "
                "correct that, or train a copy made with `sigmadice new`"
            ) from None


@contextmanager
def replace_trained_files(bundle: Path, overwrite: bool) -> Iterator[Path]:
    """Replace a bundle's metadata.json, digests.json and model.pt when the context ends.

    The calibrations of the replaced weights are archived, and their measurements removed.

    Args:
        bundle: the bundle's directory.
        overwrite: whether a trained bundle may be replaced.

    Yields:
        The directory in which to write the three new files.

    Raises:
        InputError: if `bundle` is trained and `overwrite` is false.
    """
    pending = bundle / PENDING_DIRECTORY
    pending.parent.mkdir(exist_ok=True)
    with FileLock(bundle / LOCK_PATH):
        _apply_pending_files(bundle)
        check_replaceable(bundle, overwrite)
        for stale_directory in pending.parent.glob(f"*{pending.name}"):
            shutil.rmtree(stale_directory)
        with write_atomically(pending) as staging_directory:
            staging_directory.mkdir()
            yield staging_directory
        with write_atomically(bundle / METADATA_PATH) as temporary_path:
            shutil.copyfile(pending / METADATA_PATH.name, temporary_path)
        _apply_pending_files(bundle)


def complete_interrupted_save(bundle: Path) -> None:
    """Finish a save that was committed and then killed.

    Args:
        bundle: the bundle's directory. Without such a save it is left unchanged.
    """
    if _is_committed(bundle):
        with FileLock(bundle / LOCK_PATH):
            _apply_pending_files(bundle)


def _is_committed(bundle: Path) -> bool:
    try:
        return (bundle / PENDING_DIRECTORY / METADATA_PATH.name).read_bytes() == (bundle / METADATA_PATH).read_bytes()
    except FileNotFoundError:
        return False


def _apply_pending_files(bundle: Path) -> None:
    pending = bundle / PENDING_DIRECTORY
    if not _is_committed(bundle):
        return
    if (pending / WEIGHTS_PATH.name).exists():
        (bundle / WEIGHTS_PATH).unlink(missing_ok=True)  # Other programs must not load them with the new metadata.
        archive_calibrations(bundle)
        (bundle / MEASUREMENTS_PATH).unlink(missing_ok=True)
    for path in (DIGESTS_PATH, WEIGHTS_PATH):
        if (pending / path.name).exists():
            (pending / path.name).replace(bundle / path)
    shutil.rmtree(pending)
