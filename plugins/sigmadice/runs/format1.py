"""Run directories without manifests. Their files cannot be told from edited ones, so they are moved, never deleted."""

import itertools
import logging
import re
import shutil
from pathlib import Path

from sigmadice.errors import InputError
from sigmadice.io.files import read_json, sanitize_filename
from sigmadice.io.versions import check_format_version
from sigmadice.runs.schema import SETTINGS_FILENAME

ARCHIVE_DIRECTORY = "earlier_run"
# What format 1 wrote, whatever `schema` lists later. results.csv is first, because it marks a run as complete.
TABLE_NAMES = ("results", "passes", "lesions", "slices", "inputs", "reliability", "failures")
MAP_FILENAME = re.compile(
    r"(mask|entropy|mutual_information|(probability|variance|inner|outer|epistemic|aleatoric)_[\w-]+)\.(nii\.gz|png)"
    r"|(seg|rtstruct|uncertainty|measurements|probability_[\w-]+)\.dcm"
)

logger = logging.getLogger(__name__)


def list_format1_files(root: Path) -> list[str]:
    """List the files of a run that has no manifest.

    Args:
        root: the output directory.

    Returns:
        POSIX paths relative to `root`, with run.json last. The list is empty unless sigmadice wrote run.json.

    Raises:
        InputError: if run.json has a newer format than this release reads.
    """
    try:
        settings = read_json(root / SETTINGS_FILENAME)
    except (InputError, OSError):
        return []
    if not isinstance(settings, dict) or not {"format", "version", "sampler", "classes"} <= settings.keys():
        return []
    check_format_version(settings, "run", root / SETTINGS_FILENAME)
    paths = [root / f"{name}.csv" for name in TABLE_NAMES] + [root / "report.html", root / "summary.json"]
    if settings.get("weights") is None:
        paths.append(root / "models.csv")
    class_masks = {
        f"mask_{sanitize_filename(name)}{suffix}" for name in settings["classes"] for suffix in (".nii.gz", ".png")
    }
    paths += [path for path in root.glob("maps/*/*") if MAP_FILENAME.fullmatch(path.name) or path.name in class_masks]
    paths += [*root.glob("previews/*.jpg"), *root.glob("previews/passes/*.jpg")]
    if "folds" in settings:
        paths += _list_nnunet_files(root)
    return [path.relative_to(root).as_posix() for path in [*paths, root / SETTINGS_FILENAME] if path.is_file()]


def _list_nnunet_files(root: Path) -> list[Path]:
    record_paths = list(root.glob("cases/*.json"))
    dataset_path = root / "dataset.json"
    paths = [dataset_path, root / "plans.json"]
    if record_paths and dataset_path.is_file():
        suffixes = (read_json(dataset_path)["file_ending"], ".npz", ".pkl")
        case_names = [read_json(path)["described"]["case"] for path in record_paths]
        paths += [root / f"{Path(case_name).name}{suffix}" for case_name in case_names for suffix in suffixes]
    return [*paths, *record_paths]


def archive_format1_files(root: Path, files: list[str]) -> None:
    """Move the files of a run to a new subdirectory. run.json is copied instead.

    Args:
        root: the output directory.
        files: the result of `list_format1_files`.
    """
    names = itertools.chain([ARCHIVE_DIRECTORY], (f"{ARCHIVE_DIRECTORY}_{index}" for index in itertools.count(2)))
    archive = next(root / name for name in names if not (root / name).exists())
    archive.mkdir()
    shutil.copy2(root / SETTINGS_FILENAME, archive)
    for file in files:
        if file == SETTINGS_FILENAME:
            continue
        (archive / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(root / file, archive / file)
    for parent in sorted({parent for file in files for parent in Path(file).parents[:-1]}, reverse=True):
        if not (root / parent).is_symlink() and next((root / parent).iterdir(), None) is None:
            (root / parent).rmdir()
    logger.warning("Moved the earlier run to %s.", archive)
