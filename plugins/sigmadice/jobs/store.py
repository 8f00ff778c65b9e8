"""The output directory of a study or comparison, which keeps each model in `runs/` under its fingerprint.

Every change is one rename, so that a kill at any time leaves a state that a rerun can resume.
"""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from sigmadice.errors import InputError
from sigmadice.io.files import read_json, write_json
from sigmadice.io.versions import FORMAT_VERSIONS, read_versioned_json
from sigmadice.report.ownership import track_report_files

# In the order of removal: `results.csv` marks the tables as complete, so it is first.
OUTPUT_FILENAMES = (
    "results.csv",
    "report.html",
    "summary.json",
    "models.csv",
    "study.json",
    "passes.csv",
    "trainings.csv",
    "curves.csv",
    "inputs.csv",
    "near_duplicates.csv",
)
OUTPUT_SUBDIRECTORIES = ("bundles", "runs", "previews", "figures", "tables")
WEIGHTS_PATH = Path("models", "model.pt")
STAGE_RECORD_FILENAME = "stage.json"


@dataclass(frozen=True)
class ModelDirectory:
    """The files of one model. Each stage's subdirectory appears atomically when the stage is complete.

    Attributes:
        path: the directory.
    """

    path: Path

    @property
    def training_directory(self) -> Path:
        """The output of the training stage."""
        return self.path / "trained"

    @property
    def evaluation_directory(self) -> Path:
        """The output of the evaluation stage."""
        return self.path / "tested"

    @property
    def bundle_directory(self) -> Path:
        """The location of the trained bundle while it is not published in the study's `bundles/`."""
        return self.training_directory / "bundle"

    @property
    def is_finished(self) -> bool:
        """Whether the evaluation stage is complete."""
        return self.evaluation_directory.is_dir()

    @property
    def run_directories(self) -> dict[str, Path]:
        """The run directories of the `validation` and `test` patients."""
        return {"validation": self.training_directory / "validation", "test": self.evaluation_directory / "test"}

    @property
    def training_record(self) -> dict:
        """The record that `run_stage` wrote for the training stage."""
        return read_json(self.training_directory / STAGE_RECORD_FILENAME)

    @property
    def evaluation_record(self) -> dict:
        """The record that `run_stage` wrote for the evaluation stage."""
        return read_json(self.evaluation_directory / STAGE_RECORD_FILENAME)


def get_model_directory(output_directory: Path, fingerprint: str) -> ModelDirectory:
    """Locate a model's files.

    Args:
        output_directory: the directory of the study or comparison.
        fingerprint: the name that identifies the model.

    Returns:
        The model's directory, which may not exist yet.
    """
    return ModelDirectory(output_directory / "runs" / fingerprint)


def check_output_directory(output_directory: Path, kind: str = "study") -> None:
    """Check that a directory is an earlier output of this `kind`, or holds nothing that would be overwritten.

    Args:
        output_directory: the directory, which may not exist yet.
        kind: "study" or "comparison".

    Raises:
        InputError: if the path is a file, holds foreign files with our names, or has a newer format.
    """
    marker_path = _get_marker_path(output_directory, kind)
    if marker_path.is_file():
        read_versioned_json(marker_path, "study")
        return
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"{output_directory}: is a file, but --out must be a directory")
    for name in (*OUTPUT_FILENAMES, *OUTPUT_SUBDIRECTORIES):
        if (output_directory / name).exists():
            raise InputError(
                f"{output_directory}: already holds '{name}', which no {kind} wrote; choose another directory"
            )


@contextmanager
def lock_output_directory(output_directory: Path, kind: str = "study") -> Iterator[None]:
    """Create and lock the output directory. The operating system releases the lock if the process is killed.

    Args:
        output_directory: the directory of the study or comparison.
        kind: "study" or "comparison".

    Raises:
        InputError: if another process holds the lock, or `check_output_directory` fails.
    """
    check_output_directory(output_directory, kind)
    marker_path = _get_marker_path(output_directory, kind)
    if not marker_path.is_file():
        write_json(marker_path, {"format": FORMAT_VERSIONS["study"]})
    runs_directory = output_directory / "runs"
    runs_directory.mkdir(exist_ok=True)
    try:
        lock = FileLock(runs_directory / "folder.lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"{output_directory}: another {kind} is running in this directory") from None
    with lock:
        for filename in OUTPUT_FILENAMES:
            remove_partial_files(output_directory, filename)
        remove_partial_files(runs_directory)
        yield


def remove_partial_files(directory: Path, pattern: str = "*") -> None:
    """Remove the temporary paths that `write_atomically` left in a killed process.

    Args:
        directory: the directory to clean, not recursively.
        pattern: a glob pattern for the final names of those paths.
    """
    for partial_path in directory.glob(f".partial-????????-{pattern}"):
        if partial_path.is_dir():
            shutil.rmtree(partial_path)
        else:
            partial_path.unlink()


def remove_directory_atomically(directory: Path) -> None:
    """Remove a directory, so that a kill leaves either all of it or a path for `remove_partial_files`.

    Args:
        directory: the directory, which need not exist.
    """
    if directory.is_dir():
        partial_path = directory.with_name(f".partial-{uuid.uuid4().hex[:8]}-{directory.name}")
        shutil.rmtree(directory.rename(partial_path))


def remove_output_files(output_directory: Path) -> None:
    """Remove the tables and the report.

    Args:
        output_directory: the directory of the study or comparison.

    Raises:
        InputError: if a file of the report was edited, or sigmadice did not write it.
    """
    with track_report_files(output_directory):
        for filename in OUTPUT_FILENAMES:
            (output_directory / filename).unlink(missing_ok=True)


def _get_marker_path(output_directory: Path, kind: str) -> Path:
    return output_directory / f".sigmadice-{kind}"
