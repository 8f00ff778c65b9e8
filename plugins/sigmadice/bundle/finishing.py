"""The steps of a train config around the training: checking the bundle, saving it, validating and calibrating."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from torch import distributed, nn

from sigmadice.bundle import record
from sigmadice.bundle.checkpoint_files import TRAINING_DIGEST_KEY, find_unfinished_training, is_overwrite_allowed
from sigmadice.bundle.description import describe_training
from sigmadice.bundle.network_definition import NETWORK_ID, serialize_network_definition
from sigmadice.bundle.replacement import check_replaceable, check_writable
from sigmadice.bundle.running import get_rank_and_world_size, run_config
from sigmadice.bundle.training_data import TrainingData
from sigmadice.bundle.unlearnt_classes import record_unlearnt_classes
from sigmadice.bundle.workflow import find_running_workflow
from sigmadice.errors import InputError, exit_on_input_error
from sigmadice.report.measurements import save_measurements
from sigmadice.review.calibration import calibrate_bundle
from sigmadice.review.label_independence import CalibrationRefusedError
from sigmadice.runs.recorder import RunRecorder

__all__ = ["check_bundle", "save", "validate"]


@exit_on_input_error()
def check_bundle(bundle_root: str, output_dir: str | None = None) -> None:
    """Check before the training that its results can be saved.

    Args:
        bundle_root: the bundle's directory.
        output_dir: the directory for the validation run, if any.

    Raises:
        SystemExit: if `bundle_root` is no bundle, is unwritable, or is trained and `overwrite` is false, or if
            `output_dir` is unusable.
    """
    bundle = Path(bundle_root)
    if not (bundle / record.METADATA_PATH).is_file():
        raise InputError(f"{bundle_root}: not a bundle (it has no {record.METADATA_PATH}); check --bundle_root")
    check_writable(bundle)
    # `TrainingCheckpoint` checks that an unfinished training is this one, once the data has been read.
    check_replaceable(bundle, is_overwrite_allowed(bundle, find_unfinished_training(bundle)))
    if output_dir and os.environ.get("RANK", "0") == "0":
        with RunRecorder(Path(output_dir), report=False) as recorder:
            recorder.open()


@exit_on_input_error()
def save(bundle_root: str, network: nn.Module, data: TrainingData, **settings: Any) -> None:
    """Save the weights and the record, with the running config's network definition. Only rank 0 writes.

    Args:
        bundle_root: the bundle's directory.
        network: the trained network.
        data: its training data.
        settings: further entries of the record, such as `seed`, which the other configs read.

    Raises:
        SystemExit: if the bundle is trained and `overwrite` is false.
    """
    if get_rank_and_world_size()[0] == 0:
        record_unlearnt_classes(network, data)
        training_metadata = data.training_metadata | settings
        if (workflow := find_running_workflow()) is not None:
            training_metadata[NETWORK_ID] = serialize_network_definition(workflow.parser.get())
            training_metadata["description"] = describe_training(workflow.parser, network, data.plan)
        bundle = Path(bundle_root)
        overwrite = is_overwrite_allowed(bundle, training_metadata.get(TRAINING_DIGEST_KEY))
        record.save_trained_bundle(bundle, network, data.plan, training_metadata, data.get_split_digests(), overwrite)
    if distributed.is_initialized():
        distributed.barrier()


@exit_on_input_error()
def validate(
    bundle_root: str, data: TrainingData, output_dir: str | None, calibrate: bool, progress: bool, **settings: Any
) -> None:
    """Run the bundle's evaluate config on the validation patients, and calibrate on that run.

    Args:
        bundle_root: the trained bundle.
        data: its training data.
        output_dir: keeps the run, or None. The run's tables name patients, so they never go into the bundle.
        calibrate: whether to calibrate.
        progress: whether to show progress, and print the outcome.
        settings: overrides of the evaluate config.

    Raises:
        SystemExit: if the evaluation fails. A refused calibration is only reported.
    """
    bundle = Path(bundle_root)
    is_main_process = get_rank_and_world_size()[0] == 0
    calibration_message = "Not calibrated: there are no validation patients."
    if data.parts.validation and (calibrate or output_dir):
        with tempfile.TemporaryDirectory(prefix="sigmadice-") as temporary_directory:
            run_directory = Path(output_dir or temporary_directory)
            if not output_dir:
                settings |= {"previews": False, "report": False}
            paths = {"dataset_dir": Path(data.dataset_dir), "output_dir": run_directory}
            run_config(bundle, "evaluate", part="validation", progress=progress, **paths, **settings)
            if is_main_process:
                save_measurements(run_directory, bundle)
                if calibrate:
                    calibration_message = _try_calibration(run_directory, bundle)
    if progress and is_main_process:
        if calibrate:
            print(calibration_message, file=sys.stderr)
        print(f"Trained: {bundle / record.WEIGHTS_PATH}", file=sys.stderr)


def _try_calibration(run_directory: Path, bundle: Path) -> str:
    """Calibrate `bundle`, and return the outcome as a sentence."""
    try:
        return f"Calibrated on {calibrate_bundle(run_directory, bundle).patients} validation patients."
    except CalibrationRefusedError as error:
        return f"Not calibrated: {error}."
