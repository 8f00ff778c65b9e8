"""The checkpoint of a training, and the digests by which only that training resumes from it."""

import io
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from sigmadice import __version__
from sigmadice.bundle.checkpoint_files import (
    CHECKPOINT_DIRECTORY,
    JOB_CHECKPOINTS,
    TRAINING_DIGEST_KEY,
    get_unfinished_marker_path,
    is_overwrite_allowed,
    remove_checkpoint_directory,
)
from sigmadice.bundle.replacement import check_replaceable
from sigmadice.bundle.running import get_rank_and_world_size
from sigmadice.bundle.settings import PATH_SETTING_NAMES
from sigmadice.bundle.training_data import TrainingData
from sigmadice.bundle.workflow import get_running_workflow
from sigmadice.data.structures import format_name_list
from sigmadice.errors import InputError, exit_on_input_error
from sigmadice.io.files import compute_file_digest, compute_text_digest, write_atomically

__all__ = ["TrainingCheckpoint"]

# The ids that may change between a kill and the rerun. Paths are represented by digests of their content.
IGNORED_IDS = frozenset(
    {
        *PATH_SETTING_NAMES,
        *("_meta_", "overwrite", "checkpoint_minutes", "device", "threads", "progress", "tensorboard"),
        *("postprocess", "calibrate", "passes", "limit", "previews", "report"),
    }
)
SOURCE_FILE_PATTERNS = ("*.py", "scripts/**/*.py")
DIGEST_LENGTH = 16


class TrainingCheckpoint:
    """The checkpoint file of the running config's training.

    Args:
        bundle_root: the bundle's directory.
        data: the training data. The training's digest is added to its `training_metadata`.
        device: the training device.

    Attributes:
        path: the file, which may not exist.

    Raises:
        SystemExit: if the bundle holds the checkpoint of another training, or weights that must not be replaced.
    """

    @exit_on_input_error()
    def __init__(self, bundle_root: str, data: TrainingData, device: torch.device) -> None:
        self._bundle = Path(bundle_root)
        self._input_digests = _compute_input_digests(self._bundle, data, device)
        self._training_digest = _compute_digest(self._input_digests)
        data.training_metadata[TRAINING_DIGEST_KEY] = self._training_digest
        job_checkpoints = JOB_CHECKPOINTS.get(None)
        directory = job_checkpoints.directory if job_checkpoints else self._bundle / CHECKPOINT_DIRECTORY
        self.path = directory / f"{self._training_digest}.pt"
        check_replaceable(self._bundle, is_overwrite_allowed(self._bundle, self._training_digest))
        other_paths = sorted(directory.glob("[0-9a-f]*.pt"))
        if other_paths and self.path not in other_paths:
            if not job_checkpoints:
                raise InputError(self._format_mismatch_error(other_paths[0]))
            # An ensemble's job has a checkpoint for each member, and a retry may get another type of device.
            print("No checkpoint of the job matches this training, so it starts at step 0.", file=sys.stderr)

    def read_state(self) -> dict[str, Any] | None:
        """Read the checkpoint.

        Returns:
            The argument of the last `write_state`, on the CPU, or None if there is no checkpoint.

        Raises:
            InputError: if the file is damaged.
        """
        return _read_checkpoint(self.path)["state"] if self.path.exists() else None

    def write_state(self, state: Mapping[str, Any]) -> None:
        """Replace the checkpoint atomically.

        Args:
            state: tensors and plain Python values.

        Raises:
            InputError: if the file cannot be written. The previous checkpoint is then unchanged.
        """
        # Writing to a file, torch would report a full disk as an assertion about its position.
        buffer = io.BytesIO()
        torch.save({"input_digests": self._input_digests, "state": dict(state)}, buffer)
        try:
            for partial_path in self.path.parent.glob(f".partial-*-{self.path.name}"):
                partial_path.unlink()
            with write_atomically(self.path) as temporary_path, temporary_path.open("wb") as file:
                file.write(buffer.getbuffer())
                file.flush()
                os.fsync(file.fileno())  # Otherwise a node's failure could lose both checkpoints.
        except OSError as error:
            origin = "the previous checkpoint" if self.path.exists() else "step 0"
            raise InputError(
                f"{self.path.parent}: cannot write a checkpoint of {buffer.tell() / 1e6:.1f} MB ({error.strerror}); "
                f"after correcting that, the same command resumes from {origin}"
            ) from None

    def mark_unfinished(self) -> None:
        """Let a rerun of this training replace the weights that it is about to save, until `remove_files`."""
        marker_path = get_unfinished_marker_path(self._bundle, self._training_digest)
        marker_path.parent.mkdir(parents=True, exist_ok=True)
        marker_path.touch()

    @exit_on_input_error()
    def remove_files(self) -> None:
        """Remove the bundle's checkpoint files. A train config calls this last."""
        if get_rank_and_world_size()[0] == 0:
            remove_checkpoint_directory(self._bundle / CHECKPOINT_DIRECTORY)
        if distributed.is_initialized():
            distributed.barrier()

    def _format_mismatch_error(self, other_path: Path) -> str:
        other_digests = _read_checkpoint(other_path)["input_digests"]
        names = sorted({name for name, _ in self._input_digests.items() ^ other_digests.items()})
        return (
            f"{other_path.parent}: holds the checkpoint of a training that differs in {format_name_list(names)}; "
            "run that training's command again to resume it, or delete this directory to start a new one"
        )


def _read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        return {key: content[key] for key in ("input_digests", "state")}
    except Exception as error:
        raise InputError(f"{path}: damaged checkpoint ({type(error).__name__}); delete it to start at step 0") from None


def _compute_input_digests(bundle: Path, data: TrainingData, device: torch.device) -> dict[str, str]:
    """Hash each input that determines the weights. Only digests are stored, since settings can name patients."""
    config = get_running_workflow().parser.get()
    source_paths = sorted(path for pattern in SOURCE_FILE_PATTERNS for path in bundle.glob(pattern))
    parts = (data.parts.train, data.parts.validation, data.samples)
    inputs = {name: value for name, value in config.items() if name not in IGNORED_IDS} | {
        "the images or labels": [[sample.content_digest for sample in samples] for samples in parts],
        "the plan": data.plan.model_dump(),
        "the pretrained weights": data.training_metadata.get("pretrained"),
        "the bundle's Python files": [compute_file_digest(path) for path in source_paths],
        "the device type": device.type,
        "the process count": get_rank_and_world_size()[1],
        "the sigmadice version": __version__,
    }
    return {name: _compute_digest(value) for name, value in inputs.items()}


def _compute_digest(value: Any) -> str:
    return compute_text_digest(json.dumps(value, sort_keys=True, default=repr), DIGEST_LENGTH)
