"""A prediction run: the files of `nnUNetv2_predict`, with uncertainty maps, tables and a worklist beside them."""

import functools
from pathlib import Path
from typing import Any

from sigmadice.data.cases import Case, DataSet, ImageSource
from sigmadice.errors import InputError
from sigmadice.io.files import read_json, write_json
from sigmadice.io.versions import read_versioned_json
from sigmadice.nnunet.ensemble import FoldEnsemble
from sigmadice.nnunet.folds import find_training_cases
from sigmadice.nnunet.model import TrainedModel
from sigmadice.nnunet.runner import CaseRunner
from sigmadice.review.calibration import Calibration
from sigmadice.runs.case_listing import CaseListing
from sigmadice.runs.directory import SETTINGS_MANIFEST, compute_key
from sigmadice.runs.recorder import RunRecorder, raise_case_failures
from sigmadice.runs.resuming import get_file_sizes_and_times
from sigmadice.sampling.prediction import Prediction

FORMAT_1_NOTES_PATH = Path("models", "review_basis.json")


def predict_cases(
    runner: CaseRunner,
    ensemble: FoldEnsemble,
    data_set: DataSet,
    output_directory: Path,
    partition: slice,
    resume: bool,
    **recorder_options: Any,
) -> None:
    """Predict cases into a run directory. Its tables cover every finished case, of whichever partition.

    Args:
        runner: runs the cases.
        ensemble: the folds and the sampler.
        data_set: all cases of the run.
        output_directory: the run directory, which the processes of other partitions may share.
        partition: this process's cases, `slice(part_id, None, num_parts)`.
        resume: whether to skip cases that were finished with the same inputs and settings.
        recorder_options: arguments of `RunRecorder`.

    Raises:
        InputError: if the output would replace an input or another program's file, or, at the end, if cases failed.
    """
    model = runner.model
    input_files = [path for case in data_set.cases for source in case.sources for path in source.paths]
    _check_output_directory(output_directory, input_files, runner)
    # nnU-Net's postprocessing and ensembling look for these two beside the masks.
    descriptions = {"dataset.json": model.predictor.dataset_json, "plans.json": model.predictor.plans_manager.plans}
    suffixes = (model.file_ending, ".npz", ".pkl") if runner.save_probabilities else (model.file_ending,)
    filenames = [name for name, content in descriptions.items() if not _has_content(output_directory / name, content)]
    filenames += [case.name + suffix for case in data_set.cases for suffix in suffixes]
    input_keys = {case.name: _compute_input_key(case, runner) for case in data_set.cases}
    listing = CaseListing((), data_set.patients_known)

    with RunRecorder(output_directory, model.directory, extra_files=filenames, **recorder_options) as recorder:
        recorder.describe_run(model.class_names, **ensemble.describe_run(runner.seed))
        settings_key = recorder.compute_settings_key(runner.save_probabilities, descriptions)
        run_id = compute_key(settings_key, input_keys, partition.step)
        recorder.open(input_keys, input_files=input_files, part=(run_id, partition.start or 0))
        recorder.enable_resuming(settings_key, input_keys)
        directory = recorder.directory
        assert directory is not None
        pending_cases = [
            case
            for case in data_set.cases[partition]
            if not (resume and recorder.load_finished_case(case.name, input_keys[case.name]))
        ]

        @functools.cache
        def replace_earlier_run() -> None:
            """Runs once, when a case has succeeded: a run of failures only must keep the earlier one."""
            recorder.clear_earlier_run()
            with directory.track_writes(SETTINGS_MANIFEST):
                for name, content in descriptions.items():
                    if not _has_content(output_directory / name, content):
                        write_json(output_directory / name, content)
            for case in pending_cases:
                directory.remove_case(case.name)

        with directory.create_staging_directory() as staging_directory:

            def record_prediction(prediction: Prediction) -> None:
                replace_earlier_run()
                case_name = prediction.scan.name
                staged_files = {case_name + suffix: staging_directory / (case_name + suffix) for suffix in suffixes}
                recorder.add_case(prediction, input_keys[case_name], staged_files)

            runner.run_jobs([(case, ensemble) for case in pending_cases], staging_directory, record_prediction, listing)
        recorder.check_any_case_succeeded(listing)
        replace_earlier_run()

        with directory.mutex:  # Reload the finished cases, to include those of other partitions.
            recorder.cases.clear()
            for case_name, input_key in input_keys.items():
                recorder.load_finished_case(case_name, input_key)
            recorder.run_settings["subgroups"] = list(
                dict.fromkeys(name for case in data_set.cases for name in case.subgroups)
            )
            listing.notes += _create_notes(recorder, model, data_set, len(listing.failures))
            recorder.finish_run(listing, is_shared=True)
    raise_case_failures(listing)


def _check_output_directory(output_directory: Path, input_files: list[Path], runner: CaseRunner) -> None:
    input_directories = {runner.model.directory, *(path.parent for path in input_files)}
    if runner.previous_stage_directory:
        input_directories.add(runner.previous_stage_directory)
    if output_directory.resolve() in {directory.resolve() for directory in input_directories}:
        raise InputError(
            f"{output_directory}: contains the input or the model, which would be overwritten; choose another directory"
        )


def _has_content(path: Path, content: Any) -> bool:
    return path.is_file() and read_json(path) == content


def _compute_input_key(case: Case, runner: CaseRunner) -> str:
    """A digest that changes if the case's files, patient or subgroups do."""
    sources = list(case.sources)
    if runner.previous_stage_directory:
        sources.append(ImageSource((runner.previous_stage_directory / (case.name + runner.model.file_ending),)))
    return compute_key(case.patient, case.subgroups, get_file_sizes_and_times(sources))


def _create_notes(recorder: RunRecorder, model: TrainedModel, data_set: DataSet, failure_count: int) -> list[str]:
    finished_count = len(recorder.cases)
    unfinished_count = len(data_set.cases) - finished_count - failure_count
    scored_cases = {input_row["case"] for input_row, tables in recorder.cases if "dice" in tables.results[0]}
    unscored_count = finished_count - len(scored_cases) if data_set.cases[0].label else 0
    training_cases = find_training_cases(model, [case.name for case in data_set.cases])
    counts = {
        "Cases left to other parts of this run, or failed there": unfinished_count,
        "Cases not scored because their label leaves voxels to be ignored": unscored_count,
        "Cases named like one that a fold trained on, whose figures are then too good": len(training_cases),
    }
    notes = _read_calibration_notes(model.directory, recorder.calibration) if recorder.calibration else []
    return [*notes, *(f"{description}: {count}." for description, count in counts.items() if count)]


def _read_calibration_notes(model_directory: Path, calibration: Calibration) -> list[str]:
    """The notes that every worklist under `calibration` repeats. Format 1 keeps them in a separate file."""
    if calibration.notes is not None:
        return calibration.notes
    path = model_directory / FORMAT_1_NOTES_PATH
    return read_versioned_json(path, "nnunet_folds")["notes"] if path.is_file() else []
