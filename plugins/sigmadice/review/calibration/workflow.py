"""Calibrating a bundle from a run directory: read, fit and store."""

from pathlib import Path

from sigmadice.errors import InputError
from sigmadice.io.tables import read_table
from sigmadice.review.calibration.fitting import fit_calibration
from sigmadice.review.calibration.model import Calibration
from sigmadice.review.calibration.storage import store_calibration
from sigmadice.runs.reader import StoredRun, read_run, select_labelled_rows
from sigmadice.runs.schema import FAILURES_FILENAME


def calibrate_bundle(
    run_directory: Path, bundle: Path, acceptable: float | None = None, level: float = 0.9, metric: str = "dice"
) -> Calibration:
    """Fit a calibration on the labelled cases of a run, and store it in the bundle that made the run.

    Args:
        run_directory: The output directory of the run.
        bundle: The bundle's directory.
        acceptable: The worst value of `metric` that needs no review. With None, cases are only ranked.
        level: The probability with which a bound holds, in [0.5, 1).
        metric: The name of the metric that decides on review.

    Returns:
        The stored calibration.

    Raises:
        InputError: If an argument is invalid, or the run's labels cannot support a calibration.
    """
    calibration = fit_calibration(read_labelled_run(run_directory, bundle), acceptable, level, metric)
    store_calibration(bundle, calibration)
    return calibration


def read_labelled_run(run_directory: Path, bundle: Path) -> StoredRun:
    """Read the run on which a bundle is to be calibrated.

    Args:
        run_directory: The output directory of the run.
        bundle: The bundle's directory.

    Returns:
        The run's settings and tables.

    Raises:
        InputError: If `bundle` is no bundle, or the run has no labelled case that succeeded.
    """
    if not (bundle / "configs").is_dir():
        raise InputError(f"{bundle}: not a bundle (it has no configs directory)")
    run = read_run(run_directory)
    if run.results.empty and (run_directory / FAILURES_FILENAME).is_file():
        first_cause = read_table(run_directory / FAILURES_FILENAME, ("cause",))["cause"].iloc[0]
        raise InputError(f"{run_directory}: every case of the run failed; the first cause is: {first_cause}")
    if select_labelled_rows(run.results).empty:
        raise InputError(f"{run_directory}: no case has a label; calibrate on a run over labelled data")
    return run
