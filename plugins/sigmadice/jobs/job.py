"""The description of one job, and the status file through which a worker on any machine reports its progress."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sigmadice.io.files import read_json, write_json
from sigmadice.jobs.settings import JobSettings
from sigmadice.jobs.store import ModelDirectory
from sigmadice.stats.scenarios import BASELINE
from sigmadice.stats.scores import Mix

# Runs a job on the named torch device. It is pickled by reference, so it must be a module-level function.
JobFunction = Callable[[Any, str], None]
FOLD_SEED_STRIDE = 1_000_000
DIGEST_PREFIX_LENGTH = 20


@dataclass(frozen=True)
class ModelSpecification:
    """One training on the mix D(p,q). The fields are also the key columns of a study's tables.

    Attributes:
        p: the patient images, in percent of the patient training pool.
        q: the synthetic images, in percent of the patient training pool.
        source: the name of the synthetic data set, or "" where `q` is 0.
        split: the index of the patient split.
        seed: the seed.
        strategy: how the training combines patient and synthetic data, or "" where `q` is 0.
    """

    p: int
    q: int
    source: str
    split: int
    seed: int
    strategy: str = ""

    @property
    def mix(self) -> Mix:
        """The training set, which the models of all splits and seeds share."""
        return Mix(self.p, self.q, self.source, self.strategy)

    @property
    def is_baseline(self) -> bool:
        """Whether the model trains on the whole patient pool and no synthetic image."""
        return (self.p, self.q) == BASELINE


@dataclass(frozen=True)
class Job:
    """All that a worker needs to train and evaluate one model.

    Attributes:
        name: the name of the model's bundle, unique among the jobs.
        model: the mix, split and seed.
        settings: the content of the study or comparison file.
        model_directory: where the results go.
        template_directory: an untrained bundle that holds the train settings.
        cache_directory: where workers share preprocessed images.
        patient_path: the patient data set.
        synthetic_path: the synthetic data set, or None where `q` is 0.
        dataset_digests: the expected `compute_training_digest` of each data set, by path.
        fold_count: the number of cross-validation folds, or None for the paper's split.
        external_paths: the external test sets, by name. `dataset_digests` includes them.
        published_bundle: where the study keeps the bundle of a finished model.
    """

    name: str
    model: ModelSpecification
    settings: JobSettings
    model_directory: ModelDirectory
    template_directory: Path
    cache_directory: Path
    patient_path: Path
    synthetic_path: Path | None
    dataset_digests: Mapping[Path, str]
    fold_count: int | None = field(default=None, kw_only=True)
    external_paths: Mapping[str, Path] = field(default_factory=dict, kw_only=True)
    published_bundle: Path | None = field(default=None, kw_only=True)

    @property
    def training_seed(self) -> int:
        """The bundle's `seed`. Each fold has its own, so that one lucky initialisation does not recur in all folds."""
        return (self.model.seed + FOLD_SEED_STRIDE * self.model.split) % 2**32 if self.fold_count else self.model.seed

    @property
    def external_directories(self) -> dict[str, Path]:
        """The stage directory of each external test set, by name. A test set that is added later retrains nothing."""
        return {
            name: self.model_directory.path / f"external-{self.dataset_digests[path][:DIGEST_PREFIX_LENGTH]}"
            for name, path in self.external_paths.items()
        }

    @property
    def is_finished(self) -> bool:
        """Whether all stages are complete."""
        return self.model_directory.is_finished and all(path.is_dir() for path in self.external_directories.values())

    @property
    def log_path(self) -> Path:
        """The file that receives the worker's stdout and stderr."""
        return self.model_directory.path / "log.txt"

    @property
    def _status_path(self) -> Path:
        return self.model_directory.path / "status.json"

    def write_status(self, progress: float = 0.0, error: str = "") -> None:
        """Replace the status file.

        Args:
            progress: the finished fraction of the job, from 0 to 1.
            error: the cause of a failure, or "".
        """
        write_json(self._status_path, {"progress": progress, "error": error})

    def read_status(self) -> dict[str, Any]:
        """Read the status file.

        Returns:
            The `progress` and `error` that `write_status` last wrote.
        """
        try:
            return read_json(self._status_path)
        except OSError:  # On NFS, a file is briefly unreadable while another machine replaces it.
            return {"progress": 0.0, "error": ""}
