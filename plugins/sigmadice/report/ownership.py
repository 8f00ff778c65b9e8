"""Rebuilding a report without replacing files that sigmadice did not write."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sigmadice.errors import InputError
from sigmadice.io.files import compute_file_digest, read_json
from sigmadice.io.manifest import Manifest

REPORT_FILES = ("report.html", "summary.json")
_PAGE_SIGNATURE = b"Made by sigmadice"


def is_own_page(path: Path) -> bool:
    """Test whether sigmadice wrote a page.

    Args:
        path: Any path.

    Returns:
        True if it is a file that contains sigmadice's footer.
    """
    return path.is_file() and _PAGE_SIGNATURE in path.read_bytes()


@contextmanager
def track_report_files(directory: Path) -> Iterator[Manifest]:
    """Record the files that a report writes in `directory`, and refuse to replace foreign or edited ones.

    Args:
        directory: A run, study or comparison, or any directory with a results.csv.

    Yields:
        The manifest of the report's files.

    Raises:
        InputError: If a file that the report replaces is foreign or was edited.
    """
    manifest = Manifest.load(directory, "report")
    if not manifest.files:
        manifest.files = {file: [compute_file_digest(directory / file)] for file in _list_format1_files(directory)}
    for file in dict.fromkeys([*REPORT_FILES, *manifest.files]):
        manifest.check_replaceable(file)
    with manifest.track_writes():
        yield manifest


def _list_format1_files(directory: Path) -> list[str]:
    """Recognise by their content the files of a report that has no manifest."""
    files = ["report.html"] if is_own_page(directory / "report.html") else []
    try:
        summary = read_json(directory / "summary.json")
    except (InputError, OSError):
        summary = None
    if isinstance(summary, dict) and "format" in summary and summary.keys() & {"version", "rule", "sd_over_seeds"}:
        files.append("summary.json")
    if (directory / "comparison.json").is_file():
        files += ["methods.csv", "correlations.csv"]
    if (directory / "tables/.written.json").is_file():
        files += ["tables/.written.json", *read_json(directory / "tables/.written.json")]
    return [file for file in files if (directory / file).is_file()]
