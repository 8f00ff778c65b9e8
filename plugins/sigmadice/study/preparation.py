"""From a study file to validated jobs, without training or writing to the output directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sigmadice.bundle.template import find_config_file, get_template_directory, read_train_settings, write_bundle
from sigmadice.errors import InputError
from sigmadice.io.yaml_files import resolve_path
from sigmadice.jobs.compute import check_compute
from sigmadice.jobs.fingerprints import compute_job_fingerprint, compute_template_fingerprint
from sigmadice.jobs.job import Job, ModelSpecification
from sigmadice.jobs.settings import RESERVED_TRAIN_SETTINGS
from sigmadice.jobs.store import check_output_directory, get_model_directory
from sigmadice.jobs.train_settings import pin_train_settings
from sigmadice.study.data_sources import DataSource, MixSizes, compute_mix_sizes, read_data_sources
from sigmadice.study.external_sets import read_test_sets
from sigmadice.study.plan import format_bundle_name, plan_models
from sigmadice.study.settings import PATIENT_SOURCE_NAME, StudySettings, read_study_settings
from sigmadice.study.training import DATA_SETTING_DEFAULTS

BUILT_IN_BUNDLES = ("unet", "sde_unet")


@dataclass(frozen=True)
class PreparedStudy:
    """A study that has passed all checks.

    Attributes:
        settings: the study file.
        sources: the patient and synthetic data sets by name.
        test_sets: the external test sets by name.
        mix_sizes: the sample counts of each model.
        jobs: one job per model that the study has decided to train.
        possible_jobs: `jobs`, and those that the sequential rule may add.
        template_directory: a temporary copy of the bundle, with the study's train settings.
        train_settings: all settings of that bundle's train config.
    """

    settings: StudySettings
    sources: dict[str, DataSource]
    test_sets: dict[str, DataSource]
    mix_sizes: dict[ModelSpecification, MixSizes]
    jobs: list[Job]
    possible_jobs: list[Job]
    template_directory: Path
    train_settings: dict[str, Any]

    @property
    def fingerprint_by_name(self) -> dict[str, str]:
        """The fingerprint of each planned model, by its bundle's name."""
        return {job.name: job.model_directory.path.name for job in self.jobs}


@contextmanager
def prepare_study(study_path: Path, output_directory: Path) -> Iterator[PreparedStudy]:
    """Check a study and plan its jobs. The checks that read pixels come last.

    Args:
        study_path: the study file.
        output_directory: where the jobs will write.

    Yields:
        The study. Its template directory exists until the context ends.

    Raises:
        InputError: if the settings, the bundle, the data or the output directory cannot be used.
    """
    settings = read_study_settings(study_path)
    models = plan_models(settings)
    check_output_directory(output_directory)
    check_compute(settings)
    bundle: str | Path = settings.bundle
    if bundle not in BUILT_IN_BUNDLES:
        bundle = resolve_path(study_path.parent, settings.bundle).resolve()
    with TemporaryDirectory(prefix="sigmadice-") as temporary_directory:
        template_directory = Path(temporary_directory, "template")
        try:
            _write_template(settings, bundle, template_directory)
        except InputError as error:
            raise InputError(f"{study_path}: {error}") from None
        sources = read_data_sources(settings, study_path.parent)
        test_sets = read_test_sets(settings, study_path.parent, sources)
        template_fingerprint = compute_template_fingerprint(template_directory)
        jobs = []
        for model in models:
            model_sources = [sources[name] for name in (PATIENT_SOURCE_NAME, model.source) if name]
            dataset_digests = {source.path: source.digest for source in model_sources}
            # Neither a source's name nor its path changes the result, so data can be renamed and moved.
            fingerprint = compute_job_fingerprint(
                [template_fingerprint, asdict(model) | {"source": None}, settings.folds, list(dataset_digests.values())]
            )
            name = format_bundle_name(model, settings, Path(bundle).name)
            job = Job(
                name=name,
                model=model,
                settings=settings,
                model_directory=get_model_directory(output_directory, fingerprint),
                template_directory=output_directory / "runs" / f"template-{template_fingerprint}",
                cache_directory=output_directory / "runs" / "cache",
                patient_path=sources[PATIENT_SOURCE_NAME].path,
                synthetic_path=sources[model.source].path if model.source else None,
                dataset_digests=dataset_digests | {test_set.path: test_set.digest for test_set in test_sets.values()},
                fold_count=settings.folds,
                external_paths={name: test_set.path for name, test_set in test_sets.items()},
                published_bundle=output_directory / "bundles" / name,
            )
            jobs.append(job)
        mix_sizes = compute_mix_sizes(models, sources, settings.folds)
        train_settings = read_train_settings(template_directory)
        initial_jobs = [job for job in jobs if job.model.seed in settings.seeds]
        yield PreparedStudy(
            settings, sources, test_sets, mix_sizes, initial_jobs, jobs, template_directory, train_settings
        )


def _write_template(settings: StudySettings, bundle: str | Path, template_directory: Path) -> None:
    find_config_file(get_template_directory(bundle), "evaluate")
    default_settings = read_train_settings(bundle)
    if missing_names := sorted(RESERVED_TRAIN_SETTINGS.keys() - default_settings.keys() - DATA_SETTING_DEFAULTS.keys()):
        raise InputError(
            f"the bundle {bundle} has no train setting '{missing_names[0]}'; create it with `sigmadice new`"
        )
    train_settings = {
        name if name in default_settings else name.lower(): value for name, value in settings.train.items()
    }
    train_settings |= {name: getattr(settings, name) for name in ("crop", "negatives", "structures", "passes")}
    train_settings["threads"] = settings.threads_per_model
    if "postprocess" in default_settings:
        # Each model would choose its own steps, which adds noise to every comparison.
        train_settings.setdefault("postprocess", False)
    write_bundle(bundle, template_directory, pin_train_settings(default_settings, train_settings))
