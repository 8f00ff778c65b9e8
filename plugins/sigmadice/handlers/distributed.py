"""One run directory for all processes of a distributed evaluation."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from torch import distributed

from sigmadice.bundle.running import get_rank_and_world_size
from sigmadice.errors import InputError
from sigmadice.review.calibration import Calibration
from sigmadice.runs.case_listing import CaseListing
from sigmadice.runs.recorder import RunRecorder
from sigmadice.runs.tables import RecordedCase


class _ProcessResult(NamedTuple):
    cases: list[RecordedCase]
    failures: list[dict[str, str]]
    run_settings: dict[str, Any]
    calibration: Calibration | None
    tolerance: float | None


def open_recorder(recorder: RunRecorder, case_names: Collection[str], input_files: Collection[Path]) -> None:
    """Call `RunRecorder.open` so that the first process holds the lock, and all share its run token.

    Args:
        recorder: this process's recorder.
        case_names: the cases of the run.
        input_files: the files that the run reads.

    Raises:
        InputError: in every process, if the first cannot lock the directory.
    """
    if not distributed.is_initialized() or recorder.directory is None:
        recorder.open(case_names, input_files=input_files)
        return
    open_error = None
    try:
        recorder.open(case_names, input_files=input_files, is_writer=distributed.get_rank() == 0)
    except (InputError, OSError) as error:
        open_error = error
    message: list[Any] = [open_error, recorder.run_token]
    distributed.broadcast_object_list(message)
    first_process_error, recorder.run_token = message
    if first_process_error:
        raise first_process_error


def gather_cases(recorder: RunRecorder, listing: CaseListing) -> bool:
    """Give every process the cases and failures of all processes.

    Args:
        recorder: this process's recorder, whose cases and settings are replaced.
        listing: this process's listing, whose failures are replaced.

    Returns:
        Whether this is the first process, which writes the tables.
    """
    rank, world_size = get_rank_and_world_size()
    if world_size > 1:
        local = _ProcessResult(
            recorder.cases, listing.failures, recorder.run_settings, recorder.calibration, recorder.tolerance
        )
        results = [local] * world_size
        distributed.all_gather_object(results, local)
        recorder.cases = [case for result in results for case in result.cases]
        listing.failures = [failure for result in results for failure in result.failures]
        subgroups = [name for result in results for name in result.run_settings.get("subgroups", ())]
        # A process whose cases all failed to load has no settings.
        reference = next((result for result in results if result.run_settings), local)
        recorder.run_settings = reference.run_settings | {"subgroups": list(dict.fromkeys(subgroups))}
        recorder.calibration = reference.calibration
        recorder.tolerance = reference.tolerance
    return rank == 0
