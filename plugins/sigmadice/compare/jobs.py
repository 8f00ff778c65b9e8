"""The two kinds of job in a comparison."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sigmadice.jobs.job import Job
from sigmadice.jobs.store import ModelDirectory


@dataclass(frozen=True)
class ScoredModelDirectory(ModelDirectory):
    """A model with one evaluation directory per configuration, so that other passes or patients need no training.

    Attributes:
        evaluation_fingerprint: a digest of the evaluated part, methods and pass counts.
    """

    evaluation_fingerprint: str

    @property
    def evaluation_directory(self) -> Path:
        """The output of the evaluation stage."""
        return self.path / f"scored-{self.evaluation_fingerprint}"


@dataclass(frozen=True)
class MethodJob(Job):
    """Trains one network or ensemble, and evaluates the methods that use it.

    Attributes:
        part: the patients to evaluate on, "test" or "validation".
        member_seeds: the training seed of each ensemble member, or of the single network.
        evaluations: the (method name, pass count) of each run.
    """

    part: str
    member_seeds: tuple[int, ...]
    evaluations: tuple[tuple[str, int], ...]

    def get_bundle_directory(self, member_index: int = 0) -> Path:
        """Locate a trained bundle.

        Args:
            member_index: an index into `member_seeds`.

        Returns:
            That member's bundle root.
        """
        return self.model_directory.training_directory / f"member{member_index}"

    def get_run_directory(self, method: str, pass_count: int) -> Path:
        """Locate the results of one of `evaluations`.

        Args:
            method: a key of `METHODS`.
            pass_count: the number of passes.

        Returns:
            The run directory.
        """
        return self.model_directory.evaluation_directory / f"{method}-{pass_count}"


@dataclass(frozen=True)
class StepTimingJob(Job):
    """Measures the duration of a training step of two networks on the same worker.

    Attributes:
        template_directories: the untrained bundles of the plain UNet and of one other network, by network name.
    """

    template_directories: Mapping[str, Path]
