"""The names of a run directory's files and columns, which its writer and its reader share. See docs/results.md."""

from pathlib import PurePosixPath
from typing import Any

from sigmadice import __version__
from sigmadice.io.files import sanitize_filename
from sigmadice.io.versions import FORMAT_VERSIONS

SETTINGS_FILENAME = "run.json"
# The key of run.json that says why a run whose cases were all processed has no tables.
REFUSAL_KEY = "refusal"
# It is written last and removed first, so a directory that has it holds one complete run.
RESULTS_FILENAME = "results.csv"
INPUTS_FILENAME = "inputs.csv"
FAILURES_FILENAME = "failures.csv"
TABLE_FILENAMES = (
    RESULTS_FILENAME,
    "passes.csv",
    "lesions.csv",
    "slices.csv",
    INPUTS_FILENAME,
    "reliability.csv",
    FAILURES_FILENAME,
)
MAPS_DIRECTORY = "maps"
PREVIEWS_DIRECTORY = "previews"
PASS_STRIPS_DIRECTORY = f"{PREVIEWS_DIRECTORY}/passes"

# The columns that a reader requires.
REQUIRED_COLUMNS = ("case", "patient", "class", "agreement", "found", "volume")
REQUIRED_INPUT_COLUMNS = ("case", "patient", "digest")
# These tables are written even without a row, and then have these columns.
EMPTY_TABLE_COLUMNS = {
    "results": ("case", "patient", "class", "sampler"),
    "passes": ("case", "patient", "class", "pass", "draw", "volume", "dice"),
    "lesions": ("case", "patient", "class", "lesion", "volume", "found"),
    "inputs": REQUIRED_INPUT_COLUMNS,
}
# The types of the columns of results.csv. The review's predictors and metrics are numeric too.
BOOLEAN_COLUMNS = ("review", "unusual", "held_out")
NUMERIC_COLUMNS = (
    *("entropy", "epistemic", "aleatoric", "epistemic_paper", "aleatoric_paper"),
    *("sigma_dice", "label_volume", "missed", "ece", "rank"),
)


def create_minimal_settings() -> dict[str, Any]:
    """Create the run.json of a run without a case.

    Returns:
        The keys that every run.json has.
    """
    return {"format": FORMAT_VERSIONS["run"], "version": __version__, "sampler": "", "classes": []}


def get_maps_directory(case_name: str) -> PurePosixPath:
    """Get the directory of a case's maps.

    Args:
        case_name: the name of the case.

    Returns:
        The path relative to the run directory.
    """
    return PurePosixPath(MAPS_DIRECTORY, sanitize_filename(case_name))


def get_preview_path(case_name: str) -> PurePosixPath:
    """Get the path of a case's preview.

    Args:
        case_name: the name of the case.

    Returns:
        The path relative to the run directory.
    """
    return PurePosixPath(PREVIEWS_DIRECTORY, f"{sanitize_filename(case_name)}.jpg")


def get_pass_strip_path(case_name: str) -> PurePosixPath:
    """Get the path of the image of a case's first passes.

    Args:
        case_name: the name of the case.

    Returns:
        The path relative to the run directory.
    """
    return PurePosixPath(PASS_STRIPS_DIRECTORY, f"{sanitize_filename(case_name)}.jpg")
