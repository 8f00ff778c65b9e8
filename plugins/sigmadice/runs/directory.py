"""The files of a run directory: which ones are ours, and how they are replaced so that it describes one run."""

import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from sigmadice.errors import InputError, raise_problems
from sigmadice.io.files import compute_file_digest, compute_text_digest, write_json
from sigmadice.io.manifest import STATE_DIRECTORY, Manifest, format_foreign_file_error
from sigmadice.runs.format1 import archive_format1_files, list_format1_files
from sigmadice.runs.locking import acquire_run_lock, create_mutex
from sigmadice.runs.schema import REFUSAL_KEY, RESULTS_FILENAME, SETTINGS_FILENAME, create_minimal_settings

# The names of the manifests: run.json, the tables, the worklist, and the files of the cases of a completed run.
SETTINGS_MANIFEST = "settings"
TABLES_MANIFEST = "tables"
REPORT_MANIFEST = "report"
COMPLETED_CASES_MANIFEST = "completed"
CASE_MANIFEST_PREFIX = "case-"
KEY_LENGTH = 32
# The temporary files of `write_atomically`.
PARTIAL_FILE_PATTERN = f".partial-{'[0-9a-f]' * 8}-*"


def compute_key(*values: object) -> str:
    """Compute a digest by which a rerun recognises unchanged settings or inputs.

    Args:
        values: objects whose `repr` is deterministic.

    Returns:
        `KEY_LENGTH` hexadecimal digits.
    """
    return compute_text_digest(repr(values), KEY_LENGTH)


class RunDirectory:
    """One process's access to a run directory.

    Each finished case has a manifest with its files, its table rows and the key of its settings and input. A rerun
    keeps the cases whose key is unchanged, and deletes every other file that is listed and intact.

    Args:
        root: the output directory, which need not exist.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.mutex = create_mutex(root)
        self.lock: BaseFileLock | None = None
        self._has_provisional_settings = False
        self._has_created_root = False

    def acquire_lock(
        self, reserved_files: Collection[str], input_files: Collection[Path], run_id: str = "run", part_index: int = 0
    ) -> None:
        """Lock the directory and mark it with run.json. An earlier run stays complete until it is cleared.

        Args:
            reserved_files: the relative paths that the run may write.
            input_files: the files that the run reads.
            run_id: see `acquire_run_lock`.
            part_index: see `acquire_run_lock`.

        Raises:
            InputError: if another run holds the directory, a reserved file is foreign, an output was edited, or an
                input is an output of the earlier run.
        """
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"{self.root}: is a file, and the output needs a directory")
        state_directory = self.root / STATE_DIRECTORY
        if not state_directory.exists():  # A refusal then leaves no lock file behind.
            self._check_files(reserved_files, input_files)
        self._has_created_root = not self.root.exists()
        state_directory.mkdir(parents=True, exist_ok=True)
        with self.mutex:
            self.lock, is_shared = acquire_run_lock(self.root, run_id, part_index)
            try:
                self._check_files(reserved_files, input_files)
                if not is_shared:
                    self._remove_partial_files()
                self._has_provisional_settings = not (self.root / SETTINGS_FILENAME).exists()
                if self._has_provisional_settings:
                    self._write_minimal_settings()
            except BaseException:
                self.release_lock()
                raise

    def release_lock(self) -> None:
        """Unlock the directory. If no process cleared it, remove the run.json that `acquire_lock` wrote."""
        if self.lock is None:
            return
        with self.mutex:
            self.lock.release()
            Path(self.lock.lock_file).unlink(missing_ok=True)
            self.lock = None
            settings = Manifest.load(self.root, SETTINGS_MANIFEST)
            is_unused = self._has_provisional_settings and not settings.content and not self._list_state_files("*.lock")
            if is_unused:
                settings.remove()
        if is_unused and not self._list_state_files("*.json"):
            shutil.rmtree(self.root / STATE_DIRECTORY, ignore_errors=True)
            if self._has_created_root and next(self.root.iterdir(), None) is None:
                self.root.rmdir()

    def has_finished_cases(self) -> bool:
        """Test whether the directory holds results.

        Returns:
            Whether it has at least one case of a complete or an interrupted run.
        """
        if self._list_state_files(f"{CASE_MANIFEST_PREFIX}*.json"):
            return True
        try:
            with (self.root / RESULTS_FILENAME).open("rb") as file:
                file.readline()  # The header.
                return bool(file.readline().strip())
        except FileNotFoundError:
            return False

    def clear_earlier_run(self, run_token: str, settings_key: str, input_keys: Mapping[str, str | None] | None) -> None:
        """Remove what an earlier run wrote, except for finished cases that this run can use.

        Every process of a run calls this before its first case, and no call removes another one's cases.

        Args:
            run_token: a random id of the run. Only the first call with it has an effect.
            settings_key: the digest of all that the outputs depend on, besides the input.
            input_keys: for each case of this run, the digest of its input, or None if that is not known yet.
                None if the names are not known either.
        """
        with self.mutex:
            settings = Manifest.load(self.root, SETTINGS_MANIFEST)
            if settings.content.get("token") == run_token:
                return
            if format1_files := self._list_format1_files():
                archive_format1_files(self.root, format1_files)
                settings.files[SETTINGS_FILENAME] = [compute_file_digest(self.root / SETTINGS_FILENAME)]
            self.remove_tables()
            Manifest.load(self.root, COMPLETED_CASES_MANIFEST).remove()
            for manifest in self.load_cases():
                case_name = manifest.content["case"]
                is_listed = input_keys is None or case_name in input_keys
                is_unchanged = (input_keys or {}).get(case_name) in (None, manifest.content["input"])
                if not (is_listed and is_unchanged and manifest.content["settings"] == settings_key):
                    manifest.remove()
            if settings.content.get("settings") != settings_key:
                for file in settings.files.keys() - {SETTINGS_FILENAME}:
                    settings.remove_file(file)
            settings.content = {"settings": settings_key, "token": run_token}
            settings.save()
            self._write_minimal_settings()

    def record_refusal(self, cause: str) -> None:
        """Store in run.json why the run has no tables. The next run removes it.

        Args:
            cause: the message of the error that ended the run.
        """
        self.remove_tables()
        with self.track_writes(SETTINGS_MANIFEST):
            write_json(self.root / SETTINGS_FILENAME, create_minimal_settings() | {REFUSAL_KEY: cause})

    def is_case_sensitive(self) -> bool:
        """Test the file system of the locked directory.

        Returns:
            Whether two file names that differ only in letter case are different files.
        """
        return not (self.root / STATE_DIRECTORY.upper()).exists()

    def remove_tables(self) -> None:
        """Remove the report and the tables. results.csv is first, as it marks a run as complete."""
        tables = Manifest.load(self.root, TABLES_MANIFEST)
        tables.remove_file(RESULTS_FILENAME)
        Manifest.load(self.root, REPORT_MANIFEST).remove()
        tables.remove()

    @contextmanager
    def track_writes(self, manifest_name: str) -> Iterator[None]:
        """Record the files that are written in this context, while holding the mutex.

        Args:
            manifest_name: the manifest that lists them.
        """
        with self.mutex, Manifest.load(self.root, manifest_name).track_writes():
            yield

    @contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        """Create a temporary directory on the file system of the run directory.

        Yields:
            Its path.
        """
        with tempfile.TemporaryDirectory(prefix="staging-", dir=self.root / STATE_DIRECTORY) as name:
            yield Path(name)

    def load_case(self, case_name: str) -> Manifest:
        """Load the manifest of a case.

        Args:
            case_name: the name of the case.

        Returns:
            The manifest, which is empty if the case is not finished.
        """
        return Manifest.load(self.root, CASE_MANIFEST_PREFIX + compute_key(case_name))

    def load_cases(self) -> Iterator[Manifest]:
        """Load the manifests of the finished cases.

        Returns:
            An iterator that reads one manifest at a time.
        """
        return (Manifest.load(self.root, path.stem) for path in self._list_state_files(f"{CASE_MANIFEST_PREFIX}*.json"))

    def save_case(self, case_name: str, sources: Mapping[str, Path], content: Mapping[str, Any]) -> None:
        """Replace the files of a case.

        Args:
            case_name: the name of the case.
            sources: for each path relative to the run directory, the file to move there.
            content: the keys `settings` and `input`, and the case's rows.

        Raises:
            InputError: if a destination is foreign.
        """
        with self.mutex:
            manifest = self.load_case(case_name)
            manifest.remove()
            manifest.content = {"case": case_name, **content}
            manifest.add_files(sources)

    def remove_case(self, case_name: str) -> None:
        """Remove the files and the stored rows of a case.

        Args:
            case_name: the name of the case.
        """
        with self.mutex:
            self.load_case(case_name).remove()

    def retain_cases(self, case_names: Collection[str]) -> None:
        """Remove the files and the stored rows of all other cases.

        Args:
            case_names: the cases to keep.
        """
        retained = {CASE_MANIFEST_PREFIX + compute_key(name) for name in case_names}
        for path in self._list_state_files(f"{CASE_MANIFEST_PREFIX}*.json"):
            if path.stem not in retained:
                Manifest.load(self.root, path.stem).remove()

    def merge_cases(self) -> None:
        """Replace the manifests of the cases by one list of their files. A completed run is not resumed."""
        merged = Manifest.load(self.root, COMPLETED_CASES_MANIFEST)
        for manifest in self.load_cases():
            merged.files |= manifest.files
        merged.save()
        for path in self._list_state_files(f"{CASE_MANIFEST_PREFIX}*.json"):
            path.unlink()

    def _list_state_files(self, pattern: str) -> list[Path]:
        return sorted((self.root / STATE_DIRECTORY).glob(pattern))

    def _list_format1_files(self) -> list[str]:
        return (
            []
            if SETTINGS_FILENAME in Manifest.load(self.root, SETTINGS_MANIFEST).files
            else list_format1_files(self.root)
        )

    def _check_files(self, reserved_files: Collection[str], input_files: Collection[Path]) -> None:
        written = Manifest(self.root, "all")
        for path in self._list_state_files("*.json"):
            for file, digests in Manifest.load(self.root, path.stem).files.items():
                written.files.setdefault(file, []).extend(digests)
        format1_files = self._list_format1_files()
        root = self.root.resolve()
        if outputs := {root / file for file in (*written.files, *format1_files)}:
            for path in input_files:
                if path.resolve() in outputs:
                    raise InputError(
                        f"{path}: is an input of this run and an output of the run that it would replace; "
                        "choose another output directory"
                    )
        files = {SETTINGS_FILENAME, *reserved_files, *written.files} - set(format1_files)
        raise_problems(
            [format_foreign_file_error(self.root / file) for file in sorted(filter(written.is_foreign, files))]
        )

    def _remove_partial_files(self) -> None:
        for path in self._list_state_files("staging-*"):
            shutil.rmtree(path)
        for path in [*self._list_state_files("*.partial"), *self.root.glob(PARTIAL_FILE_PATTERN)]:
            if path.is_file():
                path.unlink()

    def _write_minimal_settings(self) -> None:
        """Readers of data sets skip a directory with run.json, so the maps of a killed run are never input."""
        with self.track_writes(SETTINGS_MANIFEST):
            write_json(self.root / SETTINGS_FILENAME, create_minimal_settings())
