"""Concatenation of the methods' tables into the comparison's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from sigmadice.compare.jobs import MethodJob
from sigmadice.compare.settings import ComparisonSettings
from sigmadice.io.files import read_json, write_json
from sigmadice.io.tables import read_table, write_table
from sigmadice.io.versions import FORMAT_VERSIONS
from sigmadice.jobs.fingerprints import get_library_versions
from sigmadice.jobs.store import remove_output_files
from sigmadice.stats.methods import COMPARISON_FILENAME, METHODS

# In the order of writing: results.csv marks the tables as complete, so it is last.
TABLE_NAMES = ("slices", "reliability", "curves", "trainings", "results")
# Tables that an earlier run may have written and this one may not.
OPTIONAL_FILENAMES = ("methods.csv", "correlations.csv", "slices.csv")
# These are parsed as numbers: as text, a negative value would be quoted like a spreadsheet formula.
SIGNED_COLUMNS = ("ged", "loss", "slice")
# These are blank for a deterministic method, whose two equal passes would read as perfect agreement.
SAMPLING_COLUMNS = ("sampler", "agreement", "found", "volume_sd", "boundary_sd", "agreement_delivered", "sigma_dice")


def collect_comparison_tables(
    settings: ComparisonSettings,
    notes: Sequence[str],
    jobs: Sequence[MethodJob],
    failed_names: list[str],
    output_directory: Path,
) -> None:
    """Write the comparison's tables and comparison.json.

    Args:
        settings: the comparison file.
        notes: the data set's notes for the report.
        jobs: the finished jobs.
        failed_names: the names of the jobs that have no results.
        output_directory: the comparison's directory.
    """
    tables: dict[str, list[pd.DataFrame]] = {name: [] for name in TABLE_NAMES}
    for job in jobs:
        for method, requested_pass_count in job.evaluations:
            key_columns = {"method": method, "seed": job.model.seed}
            run_directory = job.get_run_directory(method, requested_pass_count)
            is_random = METHODS[method].is_random
            pass_count = read_json(run_directory / "run.json")["passes"] if is_random else 1
            if is_random and (run_directory / "slices.csv").exists():
                slices = _read_keyed_table(run_directory / "slices.csv", key_columns | {"passes": pass_count})
                tables["slices"].append(slices)
            if is_random and requested_pass_count != settings.passes:
                continue  # The other pass counts serve only the slice correlations.
            results = _read_keyed_table(run_directory / "results.csv", key_columns)
            tables["results"].append(results if is_random else results.assign(**dict.fromkeys(SAMPLING_COLUMNS)))
            tables["reliability"].append(_read_keyed_table(run_directory / "reliability.csv", key_columns))
            tables["curves"].append(_read_keyed_table(job.get_bundle_directory() / "docs/curves.csv", key_columns))
            tables["trainings"].append(pd.DataFrame([_describe_training(job, method, pass_count, output_directory)]))

    remove_output_files(output_directory)
    for filename in OPTIONAL_FILENAMES:
        (output_directory / filename).unlink(missing_ok=True)
    record = {
        "format": FORMAT_VERSIONS["comparison"],
        "settings": settings.model_dump(),
        "versions": get_library_versions(),
        "notes": list(notes),
        "failed": failed_names,
    }
    write_json(output_directory / COMPARISON_FILENAME, record)
    for name, parts in tables.items():
        if parts:
            write_table(output_directory / f"{name}.csv", pd.concat(parts))


def _read_keyed_table(path: Path, key_columns: dict[str, Any]) -> pd.DataFrame:
    """Read a table as text, after the constant `key_columns`. A subgroup column with a key's name is dropped."""
    table = read_table(path, numeric_columns=SIGNED_COLUMNS).drop(columns=list(key_columns), errors="ignore")
    return table.assign(**key_columns)[[*key_columns, *table]]


def _describe_training(job: MethodJob, method: str, pass_count: int, output_directory: Path) -> dict[str, Any]:
    training_record = job.model_directory.training_record
    return {
        "method": method,
        "seed": job.model.seed,
        "members": len(job.member_seeds),
        "passes": pass_count,
        "steps": training_record["steps"],
        "training_seconds": training_record["training_seconds"],
        **job.model_directory.evaluation_record["costs"][method],
        "bundle": job.get_bundle_directory().relative_to(output_directory).as_posix(),
    }
