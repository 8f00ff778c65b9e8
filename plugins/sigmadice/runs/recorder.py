"""The life cycle of a run: lock its directory, record or resume each case, and write the tables."""

import sys
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from sigmadice import __version__
from sigmadice.errors import InputError, format_unknown_name_error, raise_problems
from sigmadice.measures.case import DEFAULT_SURFACE_TOLERANCE, CaseTables, measure_case
from sigmadice.report.ownership import REPORT_FILES
from sigmadice.review.calibration import Calibration, StaleCalibrationError, load_calibration
from sigmadice.review.flags import describe_rule, flag_cases, resolve_acceptable_value
from sigmadice.review.label_independence import check_case_label, check_run_labels
from sigmadice.review.status import format_status_message
from sigmadice.review.unlearnt_classes import format_unlearnt_class_note
from sigmadice.runs.case_listing import CaseListing
from sigmadice.runs.directory import RunDirectory, compute_key
from sigmadice.runs.maps import CaseMaps
from sigmadice.runs.schema import (
    FAILURES_FILENAME,
    TABLE_FILENAMES,
    create_minimal_settings,
    get_maps_directory,
    get_preview_path,
)
from sigmadice.runs.tables import RecordedCase, build_run_tables, create_input_row
from sigmadice.runs.writer import write_case_maps, write_case_previews, write_run_report, write_run_tables
from sigmadice.sampling.prediction import Prediction

MAX_PASS_STRIP_COUNT = 6


@dataclass
class RunRecorder:
    """Measures the cases of one run, and writes its directory.

    Call `start_run`, then `add_case` for each case, then `finish_run`. Use the recorder as a context manager, so that
    an exception unlocks `output_dir`.

    Attributes:
        output_dir: the run directory. If None, the tables are only kept in memory.
        bundle_root: where to look for a calibration that applies to the run.
        expected: the classes that every case should contain.
        acceptable: the worst bound that clears a case, instead of the calibration's.
        tolerance: millimetres, for surface Dice. If None, the calibration's, or else `DEFAULT_SURFACE_TOLERANCE`.
        maps: whether to write each case's mask and maps.
        previews: whether to write each case's preview.
        report: whether to write the worklist.
        has_images: False if the scans have no real image, as for `score` with predictions alone.
        declared: the input format in a host's metadata, against which images are checked without a calibration.
        extra_files: further paths in `output_dir` that the run writes.
        cases: the finished cases.
        run_settings: the content of run.json so far.
        calibration: the calibration that applies, if any.
    """

    output_dir: Path | None = None
    bundle_root: Path | None = None
    expected: Sequence[str] = ()
    acceptable: float | None = None
    tolerance: float | None = None
    maps: bool = True
    previews: bool = True
    report: bool = True
    has_images: bool = True
    declared: Mapping[str, Any] | None = None
    extra_files: Sequence[str] = ()
    cases: list[RecordedCase] = field(default_factory=list)
    run_settings: dict[str, Any] = field(default_factory=dict)
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        self.directory = RunDirectory(self.output_dir) if self.output_dir else None
        self.run_token = uuid.uuid4().hex
        self._is_open = False
        self._is_cleared = False
        self._settings_key: str | None = None
        self._input_keys: Mapping[str, str | None] | None = None
        self._digest_by_case: dict[str, str] = {}
        self._case_by_lowercase_path: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(
        self,
        case_names: Collection[str] = (),
        *,
        input_files: Collection[Path] = (),
        is_writer: bool = True,
        part: tuple[str, int] = ("run", 0),
    ) -> None:
        """Lock `output_dir`, and check that the run would replace no foreign file. Only the first call has an effect.

        Args:
            case_names: the cases of the run, as far as they are known.
            input_files: the files that the run reads. None may be an output of the earlier run.
            is_writer: False for a process of a distributed run whose first process holds the lock.
            part: the id of a run that several commands share, and the index of this command.

        Raises:
            InputError: if another run holds `output_dir`, or it holds a foreign or edited file with an output's name.
        """
        if self.directory and is_writer and not self._is_open:
            self.directory.acquire_lock(self._list_reserved_files(case_names), input_files, *part)
        self._is_open = True

    def _list_reserved_files(self, case_names: Collection[str]) -> list[str]:
        files = [*TABLE_FILENAMES, *self.extra_files]
        if self.report:
            files += REPORT_FILES
        for case_name in case_names:
            if self.maps:
                files += [f"{get_maps_directory(case_name)}/mask{suffix}" for suffix in (".nii.gz", ".png")]
            if self.previews or self.report:
                files.append(str(get_preview_path(case_name)))
        return files

    def close(self) -> None:
        """Unlock `output_dir`."""
        if self.directory:
            self.directory.release_lock()

    def describe_run(self, classes: Sequence[str], **settings: Any) -> None:
        """Set the content of run.json and load the calibration, without touching `output_dir`.

        Args:
            classes: the names of the classes.
            settings: further keys of run.json: at least `weights`, `sampler`, `passes` and `seed`. The rows of the
                classes in `unlearnt_classes` are flagged.

        Raises:
            InputError: if `expected` has an unknown class, or `acceptable` is set and no calibration applies.
        """
        unknown_classes = [name for name in self.expected if name not in classes]
        raise_problems([format_unknown_name_error("expected class", name, classes) for name in unknown_classes])
        self.run_settings = {**settings, "classes": list(classes), "expected": list(self.expected), "notes": []}
        self.run_settings["tolerance"] = self.tolerance
        if unlearnt_classes := settings.get("unlearnt_classes"):
            self.run_settings["notes"].append(format_unlearnt_class_note(unlearnt_classes))
        try:
            self.calibration = load_calibration(self.bundle_root, self.run_settings) if self.bundle_root else None
        except StaleCalibrationError as error:
            if self.acceptable is not None:
                raise InputError(f"`acceptable` needs a calibration that fits this run, but {error}") from None
            self.run_settings["notes"].append(f"No predicted Dice: {error}.")
        resolve_acceptable_value(self.calibration, self.acceptable)
        if self.tolerance is None and self.calibration:
            self.tolerance = self.calibration.tolerance
        self.run_settings["tolerance"] = self._get_tolerance()

    def _get_tolerance(self) -> float:
        return DEFAULT_SURFACE_TOLERANCE if self.tolerance is None else self.tolerance

    def start_run(self, classes: Sequence[str], **settings: Any) -> None:
        """Call `describe_run`, and then `open`.

        Args:
            classes: the names of the classes.
            settings: further keys of run.json.
        """
        self.describe_run(classes, **settings)
        self.open()

    def compute_settings_key(self, *other_settings: object) -> str:
        """Compute a digest of the settings that a case's outputs depend on.

        Args:
            other_settings: those that neither run.json nor the recorder holds.

        Returns:
            The key for `enable_resuming`.
        """
        calibration = self.calibration and self.calibration.model_dump_json()
        options = (self.acceptable, self.tolerance, self.maps, self.previews, self.declared)
        return compute_key(__version__, self.run_settings, calibration, options, other_settings)

    def enable_resuming(self, settings_key: str, input_keys: Mapping[str, str | None] | None) -> None:
        """Keep the finished cases of an earlier run that has the same keys, for `load_finished_case`.

        Args:
            settings_key: from `compute_settings_key`.
            input_keys: see `RunDirectory.clear_earlier_run`.
        """
        self._settings_key = settings_key
        self._input_keys = input_keys

    def clear_earlier_run(
        self, settings_key: str | None = None, input_keys: Mapping[str, str | None] | None = None
    ) -> None:
        """Remove an earlier run's files, once. The recorder does this itself when the first case has succeeded.

        Args:
            settings_key: if given, `enable_resuming` is called first.
            input_keys: see `enable_resuming`.
        """
        if self.directory is None or self._is_cleared:
            return
        if settings_key:
            self.enable_resuming(settings_key, input_keys)
        self.open()
        self._settings_key = self._settings_key or self.run_token
        self.directory.clear_earlier_run(self.run_token, self._settings_key, self._input_keys)
        self._is_cleared = True

    def add_case(
        self, prediction: Prediction, input_key: str = "", files: Mapping[str, Path] | None = None
    ) -> CaseTables:
        """Measure a case and write its maps and previews. If that fails, the case has no row and no file.

        Args:
            prediction: the case.
            input_key: a digest of the case's input, under which `load_finished_case` finds the case.
            files: further files of the case to move into `output_dir`, by their relative path.

        Returns:
            The case's rows.

        Raises:
            InputError: if another image has the case's name, its label is a copy of its mask, or one of its files
                would replace a foreign file.
        """
        scan = prediction.scan
        self._register_case_name(scan.name, scan.digest)
        tables = measure_case(prediction, self._get_tolerance())
        input_row = create_input_row(scan, self.has_images)
        input_row |= check_case_label(prediction, tables.results, self.has_images)
        case = RecordedCase(input_row, tables)
        if self.directory:
            self.open()
            with self.directory.create_staging_directory() as staging:
                staged_files = self._stage_case_files(staging, prediction, case)
                self.clear_earlier_run()
                content = {
                    "settings": self._settings_key,
                    "input": input_key,
                    "described": input_row,
                    "subgroups": list(scan.subgroups),
                    "tables": vars(tables),
                }
                self.directory.save_case(scan.name, {**staged_files, **(files or {})}, content)
        self._append_case(case, scan.subgroups)
        return tables

    def _stage_case_files(self, staging: Path, prediction: Prediction, case: RecordedCase) -> dict[str, Path]:
        """Write the case's files under `staging`, and return them by their relative path."""
        rows = case.tables.results
        if self.maps:
            write_case_maps(
                staging,
                CaseMaps(prediction, rows),
                lambda: self._flag_cases(pd.DataFrame(rows), pd.DataFrame([case.input_row])),
            )
        if self.previews:
            write_case_previews(staging, prediction, with_pass_strip=len(self.cases) < MAX_PASS_STRIP_COUNT)
        return {path.relative_to(staging).as_posix(): path for path in staging.rglob("*") if path.is_file()}

    def load_finished_case(self, case_name: str, input_key: str) -> bool:
        """Add the stored rows of a case that was finished with the same settings and input.

        Args:
            case_name: the name of the case.
            input_key: see `add_case`.

        Returns:
            False if there are no such rows, or if one of the case's files is missing.
        """
        if self.directory is None:
            return False
        manifest = self.directory.load_case(case_name)
        content = manifest.content
        is_current = (content.get("settings"), content.get("input")) == (self._settings_key, input_key)
        if not (is_current and all(map(manifest.is_intact, manifest.files))):
            return False
        self._register_case_name(case_name, content["described"]["digest"])
        self.clear_earlier_run()
        tables = CaseTables(**content["tables"])
        tables.reliability = {class_name: np.array(sums) for class_name, sums in tables.reliability.items()}
        self._append_case(RecordedCase(content["described"], tables), content["subgroups"])
        return True

    def _register_case_name(self, case_name: str, digest: str) -> None:
        if self._digest_by_case.setdefault(case_name, digest) != digest:
            raise InputError(f"another image of this run has the case name '{case_name}'; rename one of them")
        lowercase_path = str(get_maps_directory(case_name)).lower()
        other_name = self._case_by_lowercase_path.setdefault(lowercase_path, case_name)
        has_case_files = self.maps or self.previews
        if other_name != case_name and has_case_files and self.directory and not self.directory.is_case_sensitive():
            raise InputError(
                f"the case names '{other_name}' and '{case_name}' differ only in letter case, which the file system "
                f"of {self.output_dir} ignores; rename one of them"
            )

    def _append_case(self, case: RecordedCase, subgroups: Collection[str]) -> None:
        self.run_settings["subgroups"] = list(dict.fromkeys([*self.run_settings.get("subgroups", ()), *subgroups]))
        self.cases.append(case)

    def _flag_cases(self, results: pd.DataFrame, inputs: pd.DataFrame) -> pd.DataFrame:
        unlearnt_classes = self.run_settings.get("unlearnt_classes", ())
        return flag_cases(
            results, inputs, self.calibration, self.expected, self.acceptable, self.declared, unlearnt_classes
        )

    def check_any_case_succeeded(self, listing: CaseListing) -> None:
        """Refuse to replace an earlier run with one that has only failures.

        Args:
            listing: the run's cases and failures.

        Raises:
            InputError: if `listing` has failures, no case has been added, and `output_dir` holds finished cases.
        """
        if self.directory and not self.cases and not self._is_cleared and self.directory.has_finished_cases():
            _raise_failures(listing, f"and none succeeded, so the earlier run in {self.output_dir} is kept")

    def finish_run(
        self,
        listing: CaseListing,
        is_writer: bool = True,
        *,
        extra_tables: Mapping[str, pd.DataFrame] | None = None,
        is_shared: bool = False,
    ) -> pd.DataFrame:
        """Write the tables and the report, and unlock `output_dir`.

        Args:
            listing: the run's notes and failures.
            is_writer: False for the processes of a distributed run that only compute the table.
            extra_tables: further tables by file stem. List their files in `extra_files`.
            is_shared: True if other commands may add cases later, so that the rows of every case stay stored.

        Returns:
            results.csv.

        Raises:
            InputError: if every case failed and `output_dir` holds an earlier run, which is then kept; or if the
                labels are copies of the masks.
        """
        self.check_any_case_succeeded(listing)
        tables = build_run_tables(self.cases, listing.failures) | dict(extra_tables or {})
        try:
            check_run_labels(tables["results"], tables["inputs"])
        except InputError as error:
            if self.directory and is_writer:
                self.clear_earlier_run()
                self.directory.record_refusal(str(error))
            raise
        tables["results"] = self._flag_cases(tables["results"], tables["inputs"])
        if self.run_settings.get("crop"):
            tables["results"]["setting"] = "lesion location given"
        if self.directory and is_writer:
            self.clear_earlier_run()
            with self.directory.mutex:
                if not is_shared:
                    self.directory.retain_cases([case.input_row["case"] for case in self.cases])
                self._write_run(self.directory, tables, listing)
                if not (is_shared or listing.failures):  # After a failure, a rerun resumes.
                    self.directory.merge_cases()
        self.close()
        return tables["results"]

    def _write_run(self, directory: RunDirectory, tables: dict[str, pd.DataFrame], listing: CaseListing) -> None:
        run_notes = self.run_settings.get("notes", ())
        settings: dict[str, Any] = create_minimal_settings() | {"subgroups": []} | self.run_settings
        settings |= {
            "notes": [*listing.notes, *run_notes],
            "patients_known": listing.patients_known,
            "tolerance": self._get_tolerance(),
            "review": describe_rule(self.calibration, self.acceptable if self.calibration else None),
        }
        write_run_tables(directory, settings, tables, has_maps=self.maps)
        if not self.cases:
            return
        status_message = format_status_message(tables["results"])
        if self.report:
            lines = [*settings["notes"], status_message, f"Report: {write_run_report(directory.root)}"]
        else:
            lines = [*run_notes, status_message]
        print(*lines, sep="\n", file=sys.stderr)


def raise_case_failures(listing: CaseListing) -> None:
    """End a finished run with an error if any case failed.

    Args:
        listing: the run's cases and failures.

    Raises:
        InputError: if `listing` has failures. The message gives the file and cause of the first few.
    """
    _raise_failures(listing, f"and are listed in {FAILURES_FILENAME}")


def _raise_failures(listing: CaseListing, consequence: str) -> None:
    lines = dict.fromkeys(f"{failure['file'] or failure['case']}: {failure['cause']}" for failure in listing.failures)
    if lines:
        raise_problems([f"{len(lines)} case(s) failed {consequence}:", *lines])
