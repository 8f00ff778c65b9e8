"""Calibrating an nnU-Net model: on its cross-validation, or on a labelled run of new patients."""

import functools
import tempfile
from pathlib import Path
from typing import Any

from nnunetv2.paths import nnUNet_raw

from sigmadice.data.cases import DataSet
from sigmadice.errors import InputError
from sigmadice.nnunet.ensemble import FoldEnsemble
from sigmadice.nnunet.folds import find_held_out_folds, find_training_cases
from sigmadice.nnunet.listing import list_cases
from sigmadice.nnunet.model import TrainedModel
from sigmadice.nnunet.runner import CaseRunner
from sigmadice.review.calibration import Calibration, fit_calibration, store_calibration
from sigmadice.runs.case_listing import CaseListing
from sigmadice.runs.reader import StoredRun, read_run, select_labelled_rows
from sigmadice.runs.recorder import RunRecorder, raise_case_failures

FEWER_FOLDS_NOTE = (
    "Calibrated on cross-validation, each case with only the folds that did not train on it. "
    "For all folds together the bound is an estimate and no guarantee."
)
MIN_PASS_COUNT = 2


def list_training_cases(model: TrainedModel, raw_directory: Path | None, patients_path: Path | None) -> DataSet:
    """List the cases of a model's `imagesTr` and `labelsTr`.

    Args:
        model: the trained model.
        raw_directory: the directory that contains both. By default the model's data set in `nnUNet_raw`.
        patients_path: see `list_cases`.

    Returns:
        The labelled cases.

    Raises:
        InputError: if neither `raw_directory` nor `nnUNet_raw` is set, or the files are invalid.
    """
    if raw_directory is None:
        if not nnUNet_raw:
            raise InputError("the training images are needed: set nnUNet_raw, or give --raw")
        raw_directory = Path(nnUNet_raw, model.predictor.plans_manager.dataset_name)
    description = model.predictor.dataset_json
    return list_cases(raw_directory / "imagesTr", raw_directory / "labelsTr", patients_path, description)


def cross_validate(
    runner: CaseRunner, ensemble: FoldEnsemble, data_set: DataSet, output_directory: Path | None
) -> StoredRun:
    """Predict each validation case with only the folds that trained on no image of its patient.

    The other folds would agree with its label, and with each other, far more than on a new patient. nnU-Net keeps
    only the masks of its validation, so the draws are computed again.

    Args:
        runner: runs the cases.
        ensemble: gives the sampler, and the identity that the run records.
        data_set: the model's training cases.
        output_directory: keeps the run, with its report. If None, the run is temporary.

    Returns:
        The labelled run.

    Raises:
        InputError: if no fold held out a patient, or a case fails.
    """
    model = runner.model
    case_folds = find_held_out_folds(model, data_set)
    if not any(case_folds.values()):
        raise InputError(
            f"{model.directory}: no fold has validation results of patients that it did not train on; "
            "split by patient, or calibrate on new patients with --run"
        )

    @functools.cache
    def create_ensemble(folds: tuple[str, ...]) -> FoldEnsemble:
        return FoldEnsemble(model, folds, ensemble.sampler_option, max(ensemble.pass_count, MIN_PASS_COUNT))

    jobs = [(case, create_ensemble(case_folds[case.name])) for case in data_set.cases if case_folds.get(case.name)]
    listing = CaseListing((), data_set.patients_known)
    if excluded_count := len(case_folds) - len(jobs):
        listing.notes.append(f"Validation cases left out, as their fold trained on the same patient: {excluded_count}.")
    if any(case_ensemble.folds != ensemble.folds for _, case_ensemble in jobs):
        listing.notes.append(FEWER_FOLDS_NOTE)
    if "best" in model.checkpoint:
        listing.notes.append(f"{model.checkpoint} was chosen on the calibration cases, so the bound is optimistic.")
    is_kept = output_directory is not None
    with tempfile.TemporaryDirectory(prefix="sigmadice-") as temporary_directory:
        run_directory = output_directory or Path(temporary_directory, "run")
        with RunRecorder(run_directory, maps=False, previews=is_kept, report=is_kept) as recorder:
            recorder.start_run(model.class_names, **ensemble.describe_run(runner.seed))
            recorder.run_settings["cross_validation"] = True
            runner.run_jobs(jobs, Path(temporary_directory), recorder.add_case, listing)
            recorder.finish_run(listing)
        raise_case_failures(listing)
        return read_run(run_directory)


def read_held_out_run(ensemble: FoldEnsemble, run_directory: Path) -> StoredRun:
    """Read an existing run to calibrate on.

    Args:
        ensemble: the folds to calibrate.
        run_directory: the output of `sigmadice nnunet predict --labels`, or of `cross_validate`.

    Returns:
        The run.

    Raises:
        InputError: if other weights made the run, or a fold trained on one of its labelled cases.
    """
    run = read_run(run_directory)
    if run.settings.get("weights") != ensemble.identity["weights"]:
        raise InputError(f"{run_directory}: was predicted with other folds or weights")
    if not run.settings.get("cross_validation"):
        case_names = set(select_labelled_rows(run.results)["case"])
        if training_cases := find_training_cases(ensemble.model, case_names):
            raise InputError(
                f"{run_directory}: a fold trained on '{min(training_cases)}'; "
                "calibrate on new patients, or without --run"
            )
    return run


def save_calibration(
    run: StoredRun, ensemble: FoldEnsemble, has_default_options: bool, **fit_options: Any
) -> tuple[Calibration, Path]:
    """Fit a calibration, and store it in the model's directory.

    Args:
        run: a labelled run of `ensemble`.
        ensemble: the model under the command's options.
        has_default_options: whether those options are the defaults. Otherwise, a calibration for other options stays.
        fit_options: the arguments of `fit_calibration`.

    Returns:
        The calibration and its path.

    Raises:
        InputError: if the run has no label, or too few patients.
    """
    if select_labelled_rows(run.results).empty:
        raise InputError("no case of the run has a label; predict with --labels")
    notes = run.settings["notes"] if run.settings.get("cross_validation") else []
    calibration = fit_calibration(run, **fit_options).model_copy(update={"notes": notes})
    defaults = ensemble.identity | {"fingerprint": ensemble.model.fingerprint} if has_default_options else None
    return calibration, store_calibration(ensemble.model.directory, calibration, defaults)
