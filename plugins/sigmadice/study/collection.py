"""Concatenation of the models' tables into the study's, row by row, so that memory does not grow with the study."""

import csv
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from sigmadice.bundle.replacement import METADATA_PATH
from sigmadice.data.near_duplicates import write_near_duplicates
from sigmadice.io.files import read_json, write_atomically, write_json
from sigmadice.io.tables import FORMULA_PATTERN, write_table
from sigmadice.io.versions import FORMAT_VERSIONS
from sigmadice.jobs.fingerprints import get_library_versions
from sigmadice.jobs.job import Job
from sigmadice.jobs.settings import RESERVED_TRAIN_SETTINGS
from sigmadice.jobs.store import STAGE_RECORD_FILENAME, remove_output_files
from sigmadice.study.audit import StudyAudit
from sigmadice.study.data_sources import DataSource, describe_data_source
from sigmadice.study.preparation import PreparedStudy
from sigmadice.study.settings import PATIENT_SOURCE_NAME

# A CSV file, and the constant key columns to put before its own.
KeyedTable = tuple[Path, dict[str, Any]]


def collect_study_tables(
    study: PreparedStudy, audit: StudyAudit, output_directory: Path, failed_names: Collection[str]
) -> None:
    """Write the study's tables, previews and study.json. results.csv is last, and marks them as complete.

    Args:
        study: the study.
        audit: the result of `audit_study`.
        output_directory: its directory.
        failed_names: the names of the jobs that have no results.
    """
    jobs = [job for job in study.jobs if job.name not in failed_names]
    feature_tables = [
        (path, {"source": "" if name == PATIENT_SOURCE_NAME else _escape_cell(name)})
        for name, path in audit.feature_paths.items()
    ]
    feature_tables += [
        (path, {"source": "", "test_set": _escape_cell(name)}) for name, path in audit.test_feature_paths.items()
    ]
    curve_tables = [
        (output_directory / "bundles" / job.name / "docs/curves.csv", _get_key_columns(job)) for job in jobs
    ]
    remove_output_files(output_directory)

    write_table(output_directory / "trainings.csv", pd.DataFrame([_describe_training(job, study) for job in jobs]))
    _concatenate_tables(output_directory / "inputs.csv", feature_tables)
    write_near_duplicates(output_directory, [])  # Any pair would have stopped the study.
    _concatenate_tables(output_directory / "curves.csv", curve_tables)
    _concatenate_tables(output_directory / "passes.csv", _list_run_tables(jobs, "passes.csv"))
    _copy_previews(jobs, study.settings.seeds[0], output_directory)
    description = _describe_study(study, jobs, output_directory) | {"audit": audit.results}
    write_json(output_directory / "study.json", description)
    write_results(study, jobs, output_directory / "results.csv")


def write_results(study: PreparedStudy, jobs: Sequence[Job], output_path: Path) -> None:
    """Concatenate the models' results, without undrawn structures and the external cases that `negatives` excludes.

    Editing subgroups does not retrain a model, so its stored subgroup columns are replaced by the current ones.

    Args:
        study: the study.
        jobs: its finished jobs.
        output_path: the CSV file to write.
    """
    subgroup_names = _list_subgroup_names(study)
    subgroups_by_case = {
        (_escape_cell(test_set), _escape_cell(sample.name)): {
            _escape_cell(name): _escape_cell(sample.subgroups.get(name, "")) for name in subgroup_names
        }
        for test_set, source in _get_scored_sources(study).items()
        for sample in source.index.samples
    }
    tables = _list_run_tables(jobs, "results.csv")
    stored_names = {name for path, _ in tables for name in read_json(path.with_name("run.json"))["subgroups"]}
    excluded_columns = {_escape_cell(name) for name in (*stored_names, *subgroup_names)}
    columns = [name for name in _list_columns(tables) if name not in excluded_columns]
    rows = (
        row | subgroups_by_case[row["test_set"], row["case"]]
        for row in _iterate_keyed_rows(tables)
        if row["dice"] and (row["test_set"], row["case"]) in subgroups_by_case
    )
    _write_rows(output_path, [*columns, *map(_escape_cell, subgroup_names)], rows)


def _get_scored_sources(study: PreparedStudy) -> dict[str, DataSource]:
    """Return the data sets that the models are scored on, by the value of the column `test_set`."""
    return {"": study.sources[PATIENT_SOURCE_NAME], **study.test_sets}


def _list_subgroup_names(study: PreparedStudy) -> list[str]:
    sources = _get_scored_sources(study).values()
    return list(
        dict.fromkeys(name for source in sources for sample in source.index.samples for name in sample.subgroups)
    )


def _escape_cell(text: str) -> str:
    """Quote a spreadsheet formula as `write_table` does, since rows are copied here without being parsed."""
    return re.sub(FORMULA_PATTERN, r"'\1", text)


def _get_key_columns(job: Job) -> dict[str, Any]:
    return asdict(job.model) | {"source": _escape_cell(job.model.source)}


def _list_run_directories(job: Job) -> dict[tuple[str, str], Path]:
    """Return a model's runs by (`part`, `test_set`)."""
    own_runs = {(part, ""): path for part, path in job.model_directory.run_directories.items()}
    return own_runs | {("external", name): path / "test" for name, path in job.external_directories.items()}


def _list_run_tables(jobs: Iterable[Job], filename: str) -> list[KeyedTable]:
    return [
        (run_directory / filename, _get_key_columns(job) | {"part": part, "test_set": _escape_cell(test_set)})
        for job in jobs
        for (part, test_set), run_directory in _list_run_directories(job).items()
    ]


def _iterate_keyed_rows(tables: Sequence[KeyedTable]) -> Iterator[dict[str, Any]]:
    for path, key_columns in tables:
        with path.open(newline="", encoding="utf-8") as file:
            for row in csv.DictReader(file):
                yield key_columns | row | key_columns


def _list_columns(tables: Sequence[KeyedTable]) -> list[str]:
    return list(dict.fromkeys(name for table in tables for name in next(_iterate_keyed_rows([table]), table[1])))


def _write_rows(output_path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    with write_atomically(output_path) as partial_path, partial_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def _concatenate_tables(output_path: Path, tables: Sequence[KeyedTable]) -> None:
    _write_rows(output_path, _list_columns(tables), _iterate_keyed_rows(tables))


def _describe_training(job: Job, study: PreparedStudy) -> dict[str, Any]:
    sizes = study.mix_sizes[job.model]
    stage_directories = [job.model_directory.training_directory, job.model_directory.evaluation_directory]
    stage_directories += job.external_directories.values()
    return asdict(job.model) | {
        "n_patient": sizes.patient_sample_count,
        "n_synthetic": sizes.synthetic_sample_count,
        "n_people": sizes.patient_count,
        "bundle": f"bundles/{job.name}",
        "seconds": sum(read_json(directory / STAGE_RECORD_FILENAME)["seconds"] for directory in stage_directories),
    }


def _copy_previews(jobs: Iterable[Job], seed: int, output_directory: Path) -> None:
    """Copy the baseline's previews at `seed`, of the test set that the report leads with.

    Only the files that an earlier call listed are replaced.
    """
    source_paths: dict[str, Path] = {}
    for job in jobs:
        if job.model.is_baseline and job.model.seed == seed:
            stage_directory = next(iter(job.external_directories.values()), job.model_directory.evaluation_directory)
            run_previews = stage_directory / "test" / "previews"
            source_paths |= {f"split{job.model.split}/{path.name}": path for path in run_previews.glob("*.jpg")}
            if not any(name.startswith("passes/") for name in source_paths):
                source_paths |= {f"passes/{path.name}": path for path in run_previews.glob("passes/*.jpg")}
    preview_directory = output_directory / "previews"
    manifest_path = output_directory / "runs" / "previews.json"
    if manifest_path.exists():
        for name in read_json(manifest_path):
            (preview_directory / name).unlink(missing_ok=True)
    write_json(manifest_path, sorted(source_paths))
    for name, source_path in source_paths.items():
        (preview_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source_path, preview_directory / name)


def _describe_study(study: PreparedStudy, finished_jobs: Sequence[Job], output_directory: Path) -> dict[str, Any]:
    train_settings = {
        name: value for name, value in study.train_settings.items() if name not in RESERVED_TRAIN_SETTINGS
    }
    datasets = [*study.sources.items(), *study.test_sets.items()]
    notes = [f"Data '{name}': {note}" for name, source in datasets for note in source.index.data_set.notes]
    finished_names = {job.name for job in finished_jobs}
    metadata = read_json(output_directory / "bundles" / finished_jobs[0].name / METADATA_PATH) if finished_jobs else {}
    record = metadata.get("sigmadice", {})
    return {
        "format": FORMAT_VERSIONS["study"],
        "settings": study.settings.model_dump() | {"train": train_settings},
        "data": {name: describe_data_source(source) for name, source in study.sources.items()},
        "test_data": {name: describe_data_source(source) for name, source in study.test_sets.items()},
        "training": {key: record[key] for key in ("description", "plan", "steps") if key in record},
        "versions": get_library_versions(),
        "subgroups": _list_subgroup_names(study),
        "notes": notes,
        "failed": [job.name for job in study.jobs if job.name not in finished_names],
    }
