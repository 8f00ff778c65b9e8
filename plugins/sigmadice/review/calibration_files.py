"""The paths of a bundle's calibration files: the default one, the variants for other pipelines, and the archive."""

import hashlib
import shutil
from datetime import UTC, datetime
from pathlib import Path

from sigmadice.io.files import write_atomically

DEFAULT_CALIBRATION_PATH = Path("models", "review_calibration.json")
VARIANT_DIRECTORY = Path("models", "calibration_variants")
ARCHIVE_DIRECTORY = Path("models", "replaced_calibrations")


def list_calibration_files(bundle: Path) -> list[Path]:
    """List the calibrations in use.

    Args:
        bundle: The bundle's directory, or an nnU-Net model's.

    Returns:
        The variants, newest first, and then the default calibration if it exists.
    """
    variant_paths = sorted((bundle / VARIANT_DIRECTORY).glob("[0-9]*.json"), reverse=True)
    return [path for path in (*variant_paths, bundle / DEFAULT_CALIBRATION_PATH) if path.is_file()]


def create_filename(content: bytes, timestamp: datetime) -> str:
    """Create the filename of a variant or an archived calibration.

    Args:
        content: The calibration's content, whose digest makes the name unique.
        timestamp: The time in UTC by which the names sort.

    Returns:
        A name such as "20270107T162400Z-1a2b3c4d.json".
    """
    return f"{timestamp:%Y%m%dT%H%M%SZ}-{hashlib.sha256(content).hexdigest()[:8]}.json"


def copy_to_archive(bundle: Path, path: Path) -> Path:
    """Copy a calibration file into `ARCHIVE_DIRECTORY`.

    Args:
        bundle: The bundle's directory, or an nnU-Net model's.
        path: The calibration file.

    Returns:
        The path of the copy.
    """
    modification_time = datetime.fromtimestamp(path.stat().st_mtime, UTC)
    destination = bundle / ARCHIVE_DIRECTORY / create_filename(path.read_bytes(), modification_time)
    with write_atomically(destination) as temporary_path:
        shutil.copy2(path, temporary_path)
    return destination


def archive_calibrations(bundle: Path) -> list[Path]:
    """Move every calibration into `ARCHIVE_DIRECTORY`, before the bundle's weights are replaced.

    Args:
        bundle: The bundle's directory.

    Returns:
        The paths of the archived files.
    """
    archived_paths = []
    for path in list_calibration_files(bundle):
        archived_paths.append(copy_to_archive(bundle, path))
        path.unlink()
    return archived_paths
