"""Packaging of a trained bundle as one verified archive in the layout of the MONAI model zoo."""

import re
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sigmadice.bundle import record
from sigmadice.errors import InputError
from sigmadice.io.files import compute_file_digest, read_json, write_atomically, write_json
from sigmadice.report.measurements import MEASUREMENTS_PATH, compute_measurements, read_measurements
from sigmadice.review.calibration import DEFAULT_CALIBRATION_PATH as CALIBRATION_PATH
from sigmadice.review.calibration import read_calibration, read_calibration_digests
from sigmadice.runs.reader import read_run
from sigmadice.sampling.checkpoints import compute_weights_digest
from sigmadice.zoo.card import MODEL_CARD_PATH, write_model_card
from sigmadice.zoo.contents import copy_package_files
from sigmadice.zoo.metadata import DEFAULT_DATA_SOURCE, TEMPLATE_AUTHORS, complete_metadata
from sigmadice.zoo.network import check_archive, export_torchscript, load_network
from sigmadice.zoo.privacy import anonymize_calibration, check_for_identifiers
from sigmadice.zoo.structure_names import check_class_names, remove_structure_patterns

CHECKSUMS_FILENAME = "SHA256SUMS"
# The model card names the patients of each run with these words.
VALIDATION_COHORT = "the validation patients"
HELD_OUT_COHORT = "held-out patients"
MAX_LISTED_OMISSIONS = 8
REGULAR_FILE_ATTRIBUTES = 0o100644 << 16  # A ZIP member has its Unix mode in the high word.


def package_bundle(
    bundle: Path,
    output_directory: Path,
    package_name: str,
    run_directory: Path | None,
    metadata_overrides: Mapping[str, str | None],
    licence_paths: Mapping[str, Path | None],
) -> tuple[Path, list[str]]:
    """Write `<package_name>_v<version>.zip` and its checksum file.

    Args:
        bundle: The directory of a bundle that was trained with sigmadice.
        output_directory: The directory for both files.
        package_name: The name of the archive, and of the directory inside it.
        run_directory: A labelled run on held-out patients, for the model card.
        metadata_overrides: Values that replace those of the bundle's metadata, unless they are None.
        licence_paths: For a relative path in the package, the file to copy there in place of the bundle's, or None.

    Returns:
        The archive's path, and notes for the user.

    Raises:
        InputError: If the archive exists, an argument or the calibration does not belong to the bundle's weights, or
            the package would be incomplete or identify patients or local paths.
    """
    bundle_metadata = read_json(bundle / record.METADATA_PATH) if (bundle / record.METADATA_PATH).is_file() else {}
    if "sigmadice" not in bundle_metadata:
        raise InputError(f"{bundle}: not a bundle that was trained with sigmadice")
    if not re.fullmatch(r"[A-Za-z0-9][\w-]*", package_name, re.ASCII):
        raise InputError(f"'{package_name}' cannot name a bundle; give a --name of letters, digits, _ and -")
    plan = record.read_plan(str(bundle))
    check_class_names(bundle, plan, bundle_metadata["sigmadice"])
    network = load_network(bundle)
    weights_digest = compute_weights_digest([network])
    calibration = read_calibration(bundle)
    if calibration and calibration.weights != weights_digest:
        raise InputError(f"{bundle / CALIBRATION_PATH}: was made for other weights; calibrate again, or delete it")
    digests_by_part = record.read_digests(bundle)
    image_digests = set(read_calibration_digests(bundle)).union(*digests_by_part.values())

    measurements_by_cohort = _collect_measurements(bundle, run_directory, weights_digest, digests_by_part["train"])
    primary_measurements = measurements_by_cohort.get(HELD_OUT_COHORT) or measurements_by_cohort.get(VALIDATION_COHORT)
    metadata = complete_metadata(bundle_metadata, plan, metadata_overrides, primary_measurements)
    metadata["sigmadice"] = remove_structure_patterns(metadata["sigmadice"])
    archive_path = output_directory / f"{package_name}_v{metadata['version']}.zip"
    checksum_path = archive_path.with_name(f"{archive_path.name}.sha256")
    for path in (archive_path, checksum_path):
        if path.exists():
            raise InputError(f"{path}: already exists; give a new --version, or delete it")

    with tempfile.TemporaryDirectory(prefix="sigmadice-") as temporary_directory:
        package_directory = Path(temporary_directory, package_name)
        copy_package_files(bundle, package_directory, licence_paths)
        write_json(package_directory / record.METADATA_PATH, metadata)
        if calibration:
            write_json(package_directory / CALIBRATION_PATH, anonymize_calibration(calibration).model_dump())
        if VALIDATION_COHORT in measurements_by_cohort:
            write_json(package_directory / MEASUREMENTS_PATH, measurements_by_cohort[VALIDATION_COHORT])
        is_traced = export_torchscript(package_directory, plan)
        write_model_card(package_directory, metadata, plan, measurements_by_cohort, calibration, is_traced)
        check_for_identifiers(package_directory, image_digests)
        notes = _create_notes(bundle, package_directory, metadata, has_measurements=bool(measurements_by_cohort))
        with write_atomically(archive_path) as temporary_path:
            _write_archive(package_directory, temporary_path)
            check_archive(temporary_path, package_name, network, plan)
    checksum_path.write_text(_format_checksum_line(archive_path, output_directory), encoding="utf-8")
    return archive_path, notes


def _collect_measurements(
    bundle: Path, run_directory: Path | None, weights_digest: str, training_digests: set[str]
) -> dict[str, dict]:
    """Return the measurements of these weights by cohort, with the held-out patients first."""
    measurements_by_cohort = {}
    if run_directory:
        held_out_measurements = compute_measurements(run_directory)
        if held_out_measurements["weights"] != weights_digest:
            raise InputError(f"{run_directory}: is a run of other weights than those of {bundle}")
        if read_run(run_directory).inputs["digest"].isin(training_digests).any():
            raise InputError(f"{run_directory}: contains images that the bundle trained on, so its Dice is biased")
        measurements_by_cohort[HELD_OUT_COHORT] = held_out_measurements
    validation_measurements = read_measurements(bundle)
    if validation_measurements and validation_measurements["weights"] == weights_digest:
        measurements_by_cohort[VALIDATION_COHORT] = validation_measurements
    return measurements_by_cohort


def _create_notes(
    bundle: Path, package_directory: Path, metadata: Mapping[str, Any], has_measurements: bool
) -> list[str]:
    notes = []
    if omitted_paths := _find_omitted_paths(bundle, package_directory):
        ending = " and more." if len(omitted_paths) > MAX_LISTED_OMISSIONS else "."
        notes.append(f"Left out: {', '.join(omitted_paths[:MAX_LISTED_OMISSIONS])}{ending}")
    if (bundle / MODEL_CARD_PATH).is_file():
        notes.append(f"The model card replaces the bundle's {MODEL_CARD_PATH}.")
    if not has_measurements:
        notes.append("The model card has no Dice; give the output of the bundle's evaluate config as --results.")
    if metadata["authors"] == TEMPLATE_AUTHORS:
        notes.append("The model is credited to sigmadice's maintainers; give --authors.")
    if metadata["data_source"] == DEFAULT_DATA_SOURCE:
        notes.append("The model card does not say where the data is from; give --data-source.")
    return notes


def _find_omitted_paths(bundle: Path, package_directory: Path) -> list[str]:
    """Return the relative paths, cut to two components, of the bundle's files that the package lacks."""
    omitted_paths = set()
    for path in filter(Path.is_file, bundle.rglob("*")):
        relative_path = path.relative_to(bundle)
        packaged_path = package_directory / relative_path
        # A YAML config is packaged as JSON.
        if not packaged_path.exists() and not packaged_path.with_suffix(".json").exists():
            omitted_paths.add(str(Path(*relative_path.parts[:2])))
    return sorted(omitted_paths)


def _write_archive(package_directory: Path, archive_path: Path) -> None:
    """Add the checksums to the package, and write it as a ZIP file without local dates, owners or permissions."""
    paths = sorted(filter(Path.is_file, package_directory.rglob("*")))
    checksums_path = package_directory / CHECKSUMS_FILENAME
    checksums_path.write_text(
        "".join(_format_checksum_line(path, package_directory) for path in paths), encoding="utf-8"
    )
    with zipfile.ZipFile(archive_path, "w") as archive:
        for path in [*paths, checksums_path]:
            member = zipfile.ZipInfo(path.relative_to(package_directory.parent).as_posix())
            member.external_attr = REGULAR_FILE_ATTRIBUTES
            archive.writestr(member, path.read_bytes(), zipfile.ZIP_DEFLATED)


def _format_checksum_line(path: Path, root: Path) -> str:
    """Return a line that `sha256sum --check` verifies when it runs in `root`."""
    return f"{compute_file_digest(path)}  {path.relative_to(root).as_posix()}\n"
