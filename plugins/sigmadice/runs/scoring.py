"""`sigmadice score`: a run directory from predictions that were saved as files."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from tqdm import tqdm

from sigmadice.data.structures import format_name_list
from sigmadice.errors import InputError
from sigmadice.measures.endpoints import compute_endpoints
from sigmadice.runs.case_listing import CaseEntry, CaseListing, describe_failure
from sigmadice.runs.recorder import RunRecorder, raise_case_failures
from sigmadice.runs.saved.directory import index_directory
from sigmadice.runs.saved.labels import MASKS_LAYOUT
from sigmadice.runs.saved.scorer import create_scorer


def score_predictions(
    prediction_directories: Sequence[Path], draw_kind: str, label_path: Path | None, output_directory: Path
) -> None:
    """Write a run directory for saved predictions.

    Args:
        prediction_directories: One directory of masks or probabilities, or one run directory, for each draw.
        draw_kind: `passes`, or `models` to give each directory its rows in models.csv.
        label_path: A directory of masks or a labelled data set, or None.
        output_directory: The run directory to write.

    Raises:
        InputError: If the inputs cannot be matched, or, after writing the other cases, if a case failed.
    """
    draw_count = len(prediction_directories)
    if len({path.resolve() for path in prediction_directories}) < draw_count:
        raise InputError("a directory is listed twice, which would understate the uncertainty")
    are_models = draw_kind == "models"
    directories = [index_directory(path) for path in prediction_directories]
    case_names = sorted({name for directory in directories for name in directory.cases})
    scorer = create_scorer(directories, label_path, "ensemble" if are_models else "passes")
    label_data_set = scorer.label_data_set
    listing = CaseListing([], label_data_set.patients_known, notes=list(label_data_set.notes))
    unscored_names = sorted(scorer.labelled_cases.keys() - set(case_names))
    if unscored_names:
        listing.notes.append(
            "Labelled cases left out for having no prediction: "
            f"{len(unscored_names)} ({format_name_list(unscored_names)})."
        )
    input_files = [path for directory in directories for path in directory.file_paths]
    input_files += [path for case in label_data_set.cases for source in case.sources for path in source.paths]
    has_images = label_path is not None and label_data_set.layout != MASKS_LAYOUT
    extra_files = ["models.csv"] if are_models else []

    def score_case(recorder: RunRecorder, case_name: str) -> None:
        for directory in directories:
            if case_name not in directory.cases:
                raise InputError(f"{directory.path} has no prediction for it")
        if label_path and case_name not in scorer.labelled_cases:
            raise InputError(f"{label_path} has no label for it")
        prediction = scorer.load_prediction(case_name)
        class_names = [output_class.name for output_class in prediction.accumulator.decoder.classes]
        if not recorder.run_settings:
            settings = {"sampler": scorer.sampler_name, "passes": draw_count, "unscored_cases": unscored_names}
            recorder.start_run(class_names, weights=None, seed=None, **settings)
        if class_names != recorder.run_settings["classes"]:
            raise InputError(f"its classes are {format_name_list(class_names)}, unlike those of the first case")
        recorder.add_case(prediction)

    with RunRecorder(output_directory, maps=draw_count > 1, has_images=has_images, extra_files=extra_files) as recorder:
        recorder.open(case_names, input_files=input_files)
        for name in tqdm(case_names, desc="Scoring", unit="case", disable=None):
            try:
                score_case(recorder, name)
            except Exception as error:
                path = next(directory.cases[name][0] for directory in directories if name in directory.cases)
                listing.record_failure(CaseEntry(name, str(path)), describe_failure(error))
        extra_tables = None
        if are_models and label_path and recorder.cases:
            extra_tables = {"models": _compute_model_endpoints(recorder, prediction_directories)}
        recorder.finish_run(listing, extra_tables=extra_tables)
    raise_case_failures(listing)


def _compute_model_endpoints(recorder: RunRecorder, model_directories: Sequence[Path]) -> pd.DataFrame:
    """Return models.csv: the endpoints of each model and class. Each model is one pass of the recorded cases."""
    rows = pd.DataFrame(
        {"model": str(directory), "class": row["class"], "label_volume": row["label_volume"], "dice": dice}
        for _, tables in recorder.cases
        for row, passes in zip(tables.results, tables.passes, strict=True)
        if "dice" in row
        for directory, dice in zip(model_directories, passes["dice"], strict=True)
    )
    return compute_endpoints(rows, group_by=("model", "class")).drop(columns="sigma_case").reset_index()
