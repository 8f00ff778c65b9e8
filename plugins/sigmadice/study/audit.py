"""Measuring a study's data sets and auditing the synthetic ones, before any training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from sigmadice.data.audit import AuditInput, audit_synthetic_data
from sigmadice.data.inspection import LESION_MEASURE_COLUMNS, measure_lesions
from sigmadice.data.near_duplicates import NearDuplicateError
from sigmadice.data.samples import load_sample
from sigmadice.errors import InputError
from sigmadice.io.manifest import format_foreign_file_error
from sigmadice.io.tables import write_table
from sigmadice.jobs.fingerprints import compute_job_fingerprint, get_library_versions
from sigmadice.jobs.store import remove_partial_files
from sigmadice.report.inspection import render_copy_pairs
from sigmadice.report.ownership import is_own_page
from sigmadice.report.page import write_page
from sigmadice.review.ood.features import compute_image_features
from sigmadice.study.data_sources import DataSource
from sigmadice.study.preparation import PreparedStudy
from sigmadice.study.settings import PATIENT_SOURCE_NAME

AUDIT_PAGE_FILENAME = "audit.html"


@dataclass(frozen=True)
class StudyAudit:
    """The result of `audit_study`.

    Attributes:
        feature_paths: the table of each data set's image features, by source name.
        results: the result of `audit_synthetic_data`, by the name of the synthetic source.
        test_feature_paths: the table of each external test set's image features, by its name.
    """

    feature_paths: dict[str, Path]
    results: dict[str, dict[str, Any]]
    test_feature_paths: dict[str, Path]


def audit_study(study: PreparedStudy, output_directory: Path) -> StudyAudit:
    """Audit each synthetic source on the samples that the models see, and write audit.html.

    Args:
        study: the study, which has no near duplicates.
        output_directory: its directory.

    Returns:
        The feature tables and the results.

    Raises:
        InputError: if another program's audit.html would be replaced.
    """
    feature_paths = {}
    inputs = {}
    for name, source in study.sources.items():
        feature_paths[name], lesion_path = _write_measurements(source, study.settings.splits[0], output_directory)
        cases = [sample.case for sample in source.index.samples]
        inputs[name] = AuditInput(
            source.index.data_set,
            cases,
            pd.read_csv(feature_paths[name], dtype={"case": str}),
            pd.read_csv(lesion_path),
        )
    results = {
        name: audit_synthetic_data(inputs[PATIENT_SOURCE_NAME], inputs[name]) for name in study.settings.synthetic
    }
    _write_audit_page(output_directory, audits=results, is_cropped=bool(study.settings.crop), copy_count=0, pairs=[])
    test_feature_paths = {
        name: _write_measurements(test_set, study.settings.splits[0], output_directory)[0]
        for name, test_set in study.test_sets.items()
    }
    return StudyAudit(feature_paths, results, test_feature_paths)


def write_copy_page(output_directory: Path, error: NearDuplicateError) -> Path:
    """Write an audit.html that shows the near duplicates that stop a study.

    Args:
        output_directory: the study's directory.
        error: the near duplicates and their cases.

    Returns:
        The path of the page.

    Raises:
        InputError: if another program's audit.html would be replaced.
    """
    pairs = render_copy_pairs(error.pairs, error.cases)
    return _write_audit_page(output_directory, audits={}, is_cropped=False, copy_count=len(error.pairs), pairs=pairs)


def _write_audit_page(output_directory: Path, **context: Any) -> Path:
    page_path = output_directory / AUDIT_PAGE_FILENAME
    if page_path.exists() and not is_own_page(page_path):
        raise InputError(format_foreign_file_error(page_path))
    remove_partial_files(output_directory, AUDIT_PAGE_FILENAME)
    return write_page(page_path, "audit.html", **context)


def _write_measurements(source: DataSource, split: int, output_directory: Path) -> tuple[Path, Path]:
    """Return the tables of a data set's image features and lesions. They are cached, since they read every image."""
    samples = source.index.samples
    sample_keys = [(sample.name, sample.content_digest) for sample in samples]
    fingerprint = compute_job_fingerprint([get_library_versions(), source.digest, sample_keys, split])
    feature_path = output_directory / "runs" / f"inputs-{fingerprint}.csv"
    lesion_path = output_directory / "runs" / f"lesions-{fingerprint}.csv"
    if not (feature_path.exists() and lesion_path.exists()):
        feature_rows = []
        lesion_rows = []
        for image_index, sample in enumerate(samples):
            scan = load_sample(sample, split)
            assert scan.label is not None
            feature_rows.append({"case": sample.name, **compute_image_features(scan.image)})
            lesion_rows += [{"image_index": image_index, **row} for row in measure_lesions(scan.image, scan.label)]
        write_table(feature_path, pd.DataFrame(feature_rows))
        write_table(lesion_path, pd.DataFrame(lesion_rows, columns=["image_index", *LESION_MEASURE_COLUMNS]))
    return feature_path, lesion_path
