"""The calibration of a bundle: its stored model, its fitting on a labelled run, and its storage in the bundle."""

from sigmadice.review.calibration.fitting import TooFewPatientsError, fit_calibration
from sigmadice.review.calibration.model import Calibration
from sigmadice.review.calibration.storage import (
    StaleCalibrationError,
    load_calibration,
    read_calibration,
    read_calibration_digests,
    read_calibration_file,
    store_calibration,
)
from sigmadice.review.calibration.workflow import calibrate_bundle, read_labelled_run
from sigmadice.review.calibration_files import DEFAULT_CALIBRATION_PATH

__all__ = [
    "DEFAULT_CALIBRATION_PATH",
    "Calibration",
    "StaleCalibrationError",
    "TooFewPatientsError",
    "calibrate_bundle",
    "fit_calibration",
    "load_calibration",
    "read_calibration",
    "read_calibration_digests",
    "read_calibration_file",
    "read_labelled_run",
    "store_calibration",
]
