"""Where a training's checkpoints are kept, in its bundle or in its job's directory. This module imports no torch."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from sigmadice.bundle.replacement import METADATA_PATH
from sigmadice.bundle.settings import read_overwrite_setting
from sigmadice.io.files import read_json

CHECKPOINT_DIRECTORY = Path("models/.checkpoint")
# The key, in a bundle's record, of the digest of its training's settings and data.
TRAINING_DIGEST_KEY = "training_digest"


@dataclass(frozen=True)
class TrainingProgress:
    """The work that a checkpoint holds.

    Attributes:
        step_count: the completed optimiser steps.
        seconds: their wall time.
        cpu_seconds: their process time.
    """

    step_count: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0


@dataclass(frozen=True)
class JobCheckpoints:
    """The checkpoints of a job, whose bundles are temporary until its stage is complete.

    Attributes:
        directory: holds one checkpoint for each of the job's trainings.
        restored: what each training that has resumed in this process took from its checkpoint.
    """

    directory: Path
    restored: list[TrainingProgress] = field(default_factory=list)

    @property
    def restored_total(self) -> TrainingProgress:
        """The sum of `restored`."""
        return TrainingProgress(
            step_count=sum(progress.step_count for progress in self.restored),
            seconds=sum(progress.seconds for progress in self.restored),
            cpu_seconds=sum(progress.cpu_seconds for progress in self.restored),
        )


JOB_CHECKPOINTS: ContextVar[JobCheckpoints] = ContextVar("job_checkpoints")


@contextmanager
def redirect_checkpoints(directory: Path) -> Iterator[JobCheckpoints]:
    """Keep the checkpoints of all trainings in the block outside their bundles.

    Args:
        directory: for the checkpoints. It is removed if the block succeeds.

    Yields:
        The value of `JOB_CHECKPOINTS` in the block.
    """
    checkpoints = JobCheckpoints(directory)
    token = JOB_CHECKPOINTS.set(checkpoints)
    try:
        yield checkpoints
    finally:
        JOB_CHECKPOINTS.reset(token)
    remove_checkpoint_directory(directory)


def remove_checkpoint_directory(directory: Path) -> None:
    """Remove checkpoints, with the temporary files of killed writes.

    Args:
        directory: their directory, which need not exist.
    """
    if directory.is_dir():
        shutil.rmtree(directory)


def get_unfinished_marker_path(bundle: Path, training_digest: str) -> Path:
    """Locate the empty file that exists from a training's last step to the end of its validation.

    Args:
        bundle: the bundle's directory.
        training_digest: identifies the training.

    Returns:
        The file's path.
    """
    return bundle / CHECKPOINT_DIRECTORY / f"{training_digest}.unfinished"


def find_unfinished_training(bundle: Path) -> str | None:
    """Find a training that saved its weights, and was killed before its validation ended.

    Args:
        bundle: the bundle's directory.

    Returns:
        Its training digest, or None.
    """
    if not (bundle / CHECKPOINT_DIRECTORY).is_dir():
        return None
    training_digest = read_json(bundle / METADATA_PATH).get("sigmadice", {}).get(TRAINING_DIGEST_KEY)
    return training_digest if training_digest and get_unfinished_marker_path(bundle, training_digest).exists() else None


def is_overwrite_allowed(bundle: Path, training_digest: str | None) -> bool:
    """Check whether a training may replace the weights of its bundle.

    Args:
        bundle: the bundle's directory.
        training_digest: identifies the training, or None if its config has no checkpoints.

    Returns:
        Whether the running config sets `overwrite`, or the weights are from an unfinished run of the same training.
    """
    return read_overwrite_setting() or (bool(training_digest) and training_digest == find_unfinished_training(bundle))
