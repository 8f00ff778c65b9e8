"""The jobs of a comparison, with an equal training budget for each network."""

import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sigmadice.bundle.template import read_train_settings, write_bundle
from sigmadice.compare.jobs import MethodJob, ScoredModelDirectory, StepTimingJob
from sigmadice.compare.networks import NETWORK_TEMPLATES
from sigmadice.compare.settings import ComparisonSettings
from sigmadice.compare.worker import run_comparison_job
from sigmadice.data.samples import DataSetIndex
from sigmadice.errors import raise_problems
from sigmadice.jobs.compute import create_worker_pool
from sigmadice.jobs.fingerprints import compute_job_fingerprint, compute_template_fingerprint, compute_training_digest
from sigmadice.jobs.job import ModelSpecification
from sigmadice.jobs.scheduler import run_jobs
from sigmadice.jobs.store import get_model_directory, remove_directory_atomically
from sigmadice.stats.methods import METHODS

MIN_PASS_COUNT = 2  # A run needs this many passes, even for a deterministic method.


@dataclass(frozen=True)
class ComparisonPlanner:
    """Creates and runs jobs. A job's directory is named by a digest of its inputs, so a rerun finds finished ones.

    Attributes:
        settings: the comparison file.
        dataset_path: the labelled data set.
        dataset_index: its samples.
        output_directory: the comparison's directory, which the caller has locked.
    """

    settings: ComparisonSettings
    dataset_path: Path
    dataset_index: DataSetIndex
    output_directory: Path

    def create_method_jobs(self) -> list[MethodJob]:
        """Plan the trainings. With `budget: time`, this first runs the timing jobs that are not finished.

        Returns:
            One job for each seed and network.

        Raises:
            InputError: if a timing job fails.
        """
        settings = self.settings
        template_directories = {
            network: self._write_template(network, steps=step_count)
            for network, step_count in self._compute_step_counts().items()
        }
        jobs = []
        for seed in settings.seeds:
            for network in settings.networks:
                member_seeds = self._derive_member_seeds(seed) if network == "ensemble" else (seed,)
                evaluations = self._list_evaluations(network)
                fields = self._get_job_fields(
                    f"{network}_seed{seed}", seed, template_directories[network], member_seeds
                )
                fields["model_directory"] = ScoredModelDirectory(
                    fields["model_directory"].path, compute_job_fingerprint([settings.part, evaluations])
                )
                jobs.append(MethodJob(**fields, part=settings.part, member_seeds=member_seeds, evaluations=evaluations))
        return jobs

    def run_jobs(self, jobs: Sequence[MethodJob | StepTimingJob], reused_count: int = 0) -> dict[str, str]:
        """Run jobs on a new worker pool.

        Args:
            jobs: the unfinished jobs.
            reused_count: the number of jobs that an earlier run finished.

        Returns:
            The cause of each failed job, by job name.
        """
        if not jobs:
            return {}
        pool = create_worker_pool(self.settings, self.output_directory / "runs" / "slurm", run_comparison_job)
        return run_jobs(jobs, pool, self.settings.retries, lambda _: None, reused_count)

    def _derive_member_seeds(self, seed: int) -> tuple[int, ...]:
        """Return seeds that differ from `seed`, so that no member equals the plain UNet."""
        return tuple(int(compute_job_fingerprint([seed, index])[:7], 16) for index in range(self.settings.members))

    def _list_evaluations(self, network: str) -> tuple[tuple[str, int], ...]:
        """Return the (method name, pass count) of each run of `network`."""
        pass_counts = [self.settings.passes]
        is_volume = len(self.dataset_index.samples[0].shape) == 3
        if is_volume and NETWORK_TEMPLATES[network].bundle_name == "sde_unet":
            pass_counts += self.settings.slice_passes
        return tuple(
            (name, pass_count)
            for name in self.settings.methods
            if METHODS[name].network == network
            for pass_count in (dict.fromkeys(pass_counts) if METHODS[name].is_random else [MIN_PASS_COUNT])
        )

    def _compute_step_counts(self) -> dict[str, int]:
        """Return each network's share of the plain UNet's steps or time. An ensemble's members divide theirs."""
        unet_step_count = read_train_settings(self._write_template("unet"))["steps"]
        step_ratios = {"ensemble": 1 / self.settings.members}
        if self.settings.budget == "time":
            step_ratios |= self._measure_step_ratios()
        return {
            network: max(round(unet_step_count * step_ratios.get(network, 1)), 1) for network in self.settings.networks
        }

    def _measure_step_ratios(self) -> dict[str, float]:
        """Return each other network's steps per step of the plain UNet, timed once on the workers that will train."""
        jobs = {}
        for network in self.settings.networks:
            if NETWORK_TEMPLATES[network] != NETWORK_TEMPLATES["unet"]:
                templates = {name: self._write_template(name) for name in ("unet", network)}
                fields = self._get_job_fields(f"{network}_pace", 0, templates[network], templates["unet"].name)
                jobs[network] = StepTimingJob(**fields, template_directories=templates)
        if pending_jobs := [job for job in jobs.values() if not job.model_directory.is_finished]:
            print("Timing each network's steps", file=sys.stderr)
            raise_problems([f"{name}: {cause}" for name, cause in self.run_jobs(pending_jobs).items()])
        step_ratios = {}
        for network, job in jobs.items():
            step_seconds = job.model_directory.evaluation_record["step_seconds"]
            step_ratios[network] = step_seconds["unet"] / step_seconds[network]
        return step_ratios

    def _write_template(self, network: str, **overrides: Any) -> Path:
        """Write the untrained bundle that workers read, named by its fingerprint, and return its directory."""
        temporary_directory = self.output_directory / "runs" / "template"
        remove_directory_atomically(temporary_directory)
        train_settings = self.settings.get_train_settings(network) | overrides
        write_bundle(NETWORK_TEMPLATES[network].bundle_name, temporary_directory, train_settings)
        fingerprint = compute_template_fingerprint(temporary_directory)
        template_directory = temporary_directory.with_name(f"template-{fingerprint}")
        if template_directory.exists():
            shutil.rmtree(temporary_directory)
        else:
            temporary_directory.rename(template_directory)
        return template_directory

    def _get_job_fields(self, name: str, seed: int, template_directory: Path, extra_key: object) -> dict[str, Any]:
        """Return the fields of `Job`. `extra_key` is any further input that determines the job's result."""
        dataset_digest = compute_training_digest(self.dataset_index)
        fingerprint = compute_job_fingerprint([template_directory.name, dataset_digest, seed, extra_key])
        return {
            "name": name,
            "model": ModelSpecification(p=100, q=0, source="", split=self.settings.split, seed=seed),
            "settings": self.settings,
            "model_directory": get_model_directory(self.output_directory, f"{name}-{fingerprint}"),
            "template_directory": template_directory,
            "cache_directory": self.output_directory / "runs" / "cache",
            "patient_path": self.dataset_path,
            "synthetic_path": None,
            "dataset_digests": {self.dataset_path: dataset_digest},
        }
