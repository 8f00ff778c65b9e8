"""Writing the files of a run directory: those of each case, and those of the whole run."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from sigmadice.data.listing import is_dicom_file
from sigmadice.io.files import write_json
from sigmadice.io.tables import write_table
from sigmadice.report.ownership import track_report_files
from sigmadice.runs.directory import SETTINGS_MANIFEST, TABLES_MANIFEST, RunDirectory
from sigmadice.runs.maps import CaseMaps
from sigmadice.runs.previews import render_case_preview, render_pass_strip
from sigmadice.runs.schema import (
    EMPTY_TABLE_COLUMNS,
    SETTINGS_FILENAME,
    get_maps_directory,
    get_pass_strip_path,
    get_preview_path,
)
from sigmadice.sampling.prediction import Prediction

DICOM_REPORT_FILENAME = "measurements.dcm"


def write_case_maps(root: Path, maps: CaseMaps, compute_flagged_rows: Callable[[], pd.DataFrame]) -> None:
    """Write a case's maps, and its DICOM objects if its image is DICOM.

    Args:
        root: the run directory, or a staging directory with the same layout.
        maps: the case.
        compute_flagged_rows: returns the case's rows of results.csv with their review columns, for the DICOM report.
    """
    scan = maps.prediction.scan
    maps_directory = root / get_maps_directory(scan.name)
    maps_directory.mkdir(parents=True)
    maps.write_files(maps_directory)
    if scan.source and is_dicom_file(scan.source.paths[0]):
        from sigmadice.runs.dicom_outputs import write_case_dicom  # highdicom takes a second to import.

        write_case_dicom(maps_directory, maps, compute_flagged_rows().to_dict("records"))


def write_case_previews(root: Path, prediction: Prediction, with_pass_strip: bool) -> None:
    """Write a case's preview images.

    Args:
        root: the run directory, or a staging directory with the same layout.
        prediction: the case.
        with_pass_strip: whether to add the image of the first passes, if the case has a label.
    """
    case_name = prediction.scan.name
    _write_bytes(root / get_preview_path(case_name), render_case_preview(prediction))
    if with_pass_strip and (strip := render_pass_strip(prediction)):
        _write_bytes(root / get_pass_strip_path(case_name), strip)


def _write_bytes(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def write_run_tables(
    directory: RunDirectory, settings: Mapping[str, Any], tables: Mapping[str, pd.DataFrame], has_maps: bool
) -> None:
    """Replace run.json and the tables.

    Args:
        directory: the locked run directory.
        settings: the content of run.json.
        tables: the tables by file stem, with `results` first.
        has_maps: whether the cases may have DICOM reports, which then get the status that their rows have.
    """
    # Another part's tables are removed first and results.csv is written last, so it always marks one complete run.
    directory.remove_tables()
    if has_maps:
        _update_dicom_reports(directory, tables["results"])
    with directory.track_writes(SETTINGS_MANIFEST):
        write_json(directory.root / SETTINGS_FILENAME, settings)
    with directory.track_writes(TABLES_MANIFEST):
        for name, table in reversed(list(tables.items())):
            if name in EMPTY_TABLE_COLUMNS or len(table):
                write_table(directory.root / f"{name}.csv", table)


def _update_dicom_reports(directory: RunDirectory, results: pd.DataFrame) -> None:
    """Without a calibration a case is compared with the others, so its status is known only when the run ends."""
    for case_name, row_indices in results.groupby("case").indices.items():
        report_path = get_maps_directory(case_name) / DICOM_REPORT_FILENAME
        if (directory.root / report_path).is_file():
            from sigmadice.runs.dicom_outputs import update_dicom_report  # highdicom takes a second to import.

            manifest = directory.load_case(case_name)
            if manifest.is_intact(str(report_path)):
                rows = results.iloc[row_indices].to_dict("records")
                with manifest.track_writes():
                    update_dicom_report(directory.root / report_path.parent, rows)


def write_run_report(run_directory: Path) -> Path:
    """Write the worklist of a run.

    Args:
        run_directory: the directory of a complete run.

    Returns:
        The path of the HTML page.
    """
    from sigmadice.report.worklist.writer import write_worklist  # Matplotlib takes a second to import.

    with track_report_files(run_directory):
        return write_worklist(run_directory)
