"""The job function of a study: run a bundle's train config, and then its evaluate config."""

import sys
from pathlib import Path
from typing import Any

from sigmadice.bundle.template import read_train_settings, write_bundle
from sigmadice.data.near_duplicates import skip_near_duplicate_search
from sigmadice.io.files import compute_file_digest
from sigmadice.jobs.job import Job
from sigmadice.jobs.stages import create_progress_callback, register_step_callback, run_stage, supervise_job
from sigmadice.jobs.store import WEIGHTS_PATH
from sigmadice.stats.scenarios import DEFAULT_STRATEGY

# A user's bundle need not declare these settings. They then go straight to its `TrainingData`.
DATA_SETTING_DEFAULTS = {"folds": None, "strategy": DEFAULT_STRATEGY}


def train_and_evaluate(job: Job, device: str) -> None:
    """Run the stages of a job that are not complete.

    Args:
        job: the model to train and evaluate.
        device: a torch device name.

    Raises:
        SystemExit: if a stage fails. The cause is then in the job's status file.
    """
    model_directory = job.model_directory
    with supervise_job(job):
        if not model_directory.training_directory.is_dir():
            with (
                run_stage(job, model_directory.training_directory) as (stage_directory, _),
                register_step_callback(create_progress_callback(job)),
            ):
                train_model(job, stage_directory, device)
        if not model_directory.is_finished:
            with run_stage(job, model_directory.evaluation_directory) as (stage_directory, record):
                evaluate_model(job, model_directory.bundle_directory, stage_directory / "test", device)
                record["weights"] = compute_file_digest(model_directory.bundle_directory / WEIGHTS_PATH)
        bundle_root = model_directory.bundle_directory
        if job.published_bundle and not bundle_root.is_dir():
            bundle_root = job.published_bundle
        for name, external_directory in job.external_directories.items():
            if not external_directory.is_dir():
                with run_stage(job, external_directory) as (stage_directory, _):
                    dataset = {"dataset_dir": job.external_paths[name], "part": "untrained"}
                    evaluate_model(job, bundle_root, stage_directory / "test", device, **dataset)


def train_model(job: Job, output_directory: Path, device: str, **overrides: Any) -> None:
    """Train a job's bundle, and evaluate it on the validation patients.

    Args:
        job: the model to train.
        output_directory: receives the subdirectories `bundle` and `validation`.
        device: a torch device name.
        **overrides: further settings of the train config.
    """
    model = job.model
    bundle_root = output_directory / "bundle"
    model_settings: dict[str, Any] = {"p": model.p, "q": model.q, "split": model.split, "seed": job.training_seed}
    data_settings = {"folds": job.fold_count, "strategy": model.strategy or DEFAULT_STRATEGY}
    declared_names = read_train_settings(job.template_directory).keys()
    model_settings |= {name: value for name, value in data_settings.items() if name in declared_names}
    for name, default in DATA_SETTING_DEFAULTS.items():
        if name not in declared_names and data_settings[name] != default:
            overrides[f"data#{name}"] = data_settings[name]
    write_bundle(job.template_directory, bundle_root, model_settings)
    settings = _get_common_settings(job, device) | {
        "output_dir": output_directory / "validation",
        "cache_dir": job.cache_directory,
        "synthetic_dir": job.synthetic_path,
        "previews": False,
    }
    # The study has searched these data sets already, and `run_stage` checks that they are unchanged.
    with skip_near_duplicate_search():
        _run_isolated_config(bundle_root, "train", **settings, **overrides)


def evaluate_model(job: Job, bundle_root: Path, output_directory: Path, device: str, **overrides: Any) -> None:
    """Evaluate a job's trained bundle on the test patients, unless `overrides` name other data.

    Args:
        job: the model to evaluate.
        bundle_root: its trained bundle.
        output_directory: the run directory to write.
        device: a torch device name.
        **overrides: other settings of the evaluate config.
    """
    settings = _get_common_settings(job, device) | {
        "output_dir": output_directory,
        "part": "test",
        "passes": job.settings.passes,
        "seed": job.training_seed,
        "threads": job.settings.threads_per_model,
        "previews": job.model.is_baseline,
    }
    _run_isolated_config(bundle_root, "evaluate", **settings | overrides)


def _run_isolated_config(bundle_root: Path, config_name: str, **overrides: Any) -> None:
    """Run a config, then unload the bundle's Python modules, since the next bundle has others of the same names."""
    from sigmadice.bundle.running import run_config

    # Bytecode files would store this directory's path in the bundle.
    previous_bytecode_flag = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    previous_module_names = set(sys.modules)
    try:
        run_config(bundle_root, config_name, **overrides)
    finally:
        sys.dont_write_bytecode = previous_bytecode_flag
        package_names = {path.stem for path in bundle_root.iterdir() if path.suffix == ".py" or any(path.glob("*.py"))}
        for module_name in sys.modules.keys() - previous_module_names:
            if module_name.partition(".")[0] in package_names:
                del sys.modules[module_name]


def _get_common_settings(job: Job, device: str) -> dict[str, Any]:
    return {"dataset_dir": job.patient_path, "device": device, "progress": False, "report": False}
