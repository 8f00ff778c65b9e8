"""Storing calibrations in a bundle, and loading the one that applies to a run."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sigmadice.errors import InputError
from sigmadice.io.files import write_json
from sigmadice.io.versions import read_versioned_json
from sigmadice.io.yaml_files import format_validation_errors
from sigmadice.review.calibration.model import Calibration
from sigmadice.review.calibration_files import (
    DEFAULT_CALIBRATION_PATH,
    VARIANT_DIRECTORY,
    copy_to_archive,
    create_filename,
    list_calibration_files,
)
from sigmadice.review.matching import find_mismatch


class StaleCalibrationError(InputError):
    """The calibration was fitted on the measures of another model, pipeline, sampler or set of classes."""


def store_calibration(bundle: Path, calibration: Calibration, defaults: Mapping[str, Any] | None = None) -> Path:
    """Store `calibration`, and archive those that it replaces.

    It becomes the default calibration, unless that would leave the bundle's default run without its working one. It
    is then stored as a variant, which applies only to runs with its own pipeline.

    Args:
        bundle: The bundle's directory, or an nnU-Net model's.
        calibration: The new calibration.
        defaults: The keys of run.json that are known for a run without overrides. For the others, the values in the
            existing default calibration are assumed.

    Returns:
        The path of the new file.
    """
    content = calibration.model_dump()
    destination = bundle / DEFAULT_CALIBRATION_PATH
    replaced_paths = []
    for path in list_calibration_files(bundle):
        try:
            stored = read_calibration_file(path).model_dump()
        except InputError:
            replaced_paths.append(path)
            continue
        if path == bundle / DEFAULT_CALIBRATION_PATH:
            default_run = stored | dict(defaults or {})
            default_run["fingerprint"] = (stored["fingerprint"] or {}) | (default_run["fingerprint"] or {})
            if find_mismatch(content, default_run) and not find_mismatch(stored, default_run):
                destination = bundle / VARIANT_DIRECTORY / create_filename(repr(content).encode(), datetime.now(UTC))
            else:
                replaced_paths.append(path)
        elif not find_mismatch(content, stored):
            replaced_paths.append(path)
    for path in replaced_paths:
        copy_to_archive(bundle, path)
    write_json(destination, content)
    for path in set(replaced_paths) - {destination}:
        path.unlink()
    return destination


def load_calibration(bundle: Path, run: Mapping[str, Any]) -> Calibration | None:
    """Load the calibration that applies to a run.

    Args:
        bundle: The bundle's directory, or an nnU-Net model's.
        run: The content of run.json. Its `weights`, `sampler`, `passes`, `classes`, `tolerance` and `fingerprint` are
            compared.

    Returns:
        The calibration that applies, or None if the bundle has none at all.

    Raises:
        StaleCalibrationError: If the bundle has calibrations and none applies. The message names what differs.
    """
    paths = list_calibration_files(bundle)
    if not paths:
        return None
    calibrations = [read_calibration_file(path) for path in paths]
    mismatches = [find_mismatch(dict(calibration), run) for calibration in calibrations]
    matches = [calibration for calibration, mismatch in zip(calibrations, mismatches, strict=True) if mismatch is None]
    if not matches:
        raise StaleCalibrationError(
            f"the calibration in {paths[-1].relative_to(bundle)} was made {mismatches[-1]}; "
            "run `sigmadice calibrate` again"
        )
    # The newest variant, unless the run's tolerance is unset: then the default calibration, which is last, supplies it.
    default_tolerance = matches[-1].tolerance
    return next(calibration for calibration in matches if default_tolerance in (None, calibration.tolerance))


def read_calibration(bundle: Path) -> Calibration | None:
    """Read the default calibration of a bundle.

    Args:
        bundle: The bundle's directory, or an nnU-Net model's.

    Returns:
        The calibration, or None if the bundle has none.
    """
    path = bundle / DEFAULT_CALIBRATION_PATH
    return read_calibration_file(path) if path.is_file() else None


def read_calibration_file(path: Path) -> Calibration:
    """Read and validate one calibration.

    Args:
        path: The JSON file.

    Returns:
        The calibration.

    Raises:
        InputError: If the file is damaged, or has a newer format.
    """
    try:
        return Calibration.model_validate(read_versioned_json(path, "calibration"))
    except ValidationError as error:
        first_problem = format_validation_errors(error)[0]
        raise InputError(f"{path}: damaged ({first_problem}); delete it or calibrate again") from None


def read_calibration_digests(bundle: Path) -> set[str]:
    """Read which images a bundle was calibrated on.

    Args:
        bundle: The bundle's directory, or an nnU-Net model's.

    Returns:
        The pixel digests of the images of the default calibration and of all variants.
    """
    return {digest for path in list_calibration_files(bundle) for digest in read_calibration_file(path).digests}
