"""Copying of a bundle's files into its package. Only the files of an allowlist are copied."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from sigmadice.bundle import record
from sigmadice.bundle.settings import PATH_SETTING_NAMES
from sigmadice.bundle.template import CONFIG_SUFFIXES, read_config
from sigmadice.errors import InputError
from sigmadice.io.files import write_json
from sigmadice.io.versions import FORMAT_VERSIONS
from sigmadice.zoo.structure_names import CONFIG_SYNTAX_PREFIXES, remove_structure_patterns

PACKAGED_FILE_PATTERNS = (
    "LICENSE",
    str(record.WEIGHTS_PATH),
    "configs/logging.conf",
    *(f"configs/*{suffix}" for suffix in CONFIG_SUFFIXES),
    "docs/curves.csv",
    "docs/curves.png",
    "docs/data_license.txt",
    "scripts/**/*.py",
)


def copy_package_files(bundle: Path, package_directory: Path, licence_paths: Mapping[str, Path | None]) -> None:
    """Copy the files of `PACKAGED_FILE_PATTERNS`, without local paths, structure patterns or image digests.

    Args:
        bundle: The bundle's directory.
        package_directory: The package's root.
        licence_paths: For a relative path in the package, the file to copy there in place of the bundle's, or None.

    Raises:
        InputError: If there is no LICENSE, or a config names further checkpoints.
    """
    source_paths = {
        path.relative_to(bundle): path for pattern in PACKAGED_FILE_PATTERNS for path in bundle.glob(pattern)
    }
    source_paths |= {Path(name): path for name, path in licence_paths.items() if path}
    if Path("LICENSE") not in source_paths:
        raise InputError(f"{bundle}: has no LICENSE, which the zoo requires; give one with --license")
    for relative_path, source_path in source_paths.items():
        target_path = package_directory / relative_path
        target_path.parent.mkdir(parents=True, exist_ok=True)
        if relative_path.suffix in CONFIG_SUFFIXES and relative_path != record.METADATA_PATH:
            _copy_config(source_path, target_path)
        else:
            shutil.copyfile(source_path, target_path)
    empty_digests: dict[str, list[str]] = {part: [] for part in record.read_digests(bundle)}
    write_json(package_directory / record.DIGESTS_PATH, {"format": FORMAT_VERSIONS["bundle"], **empty_digests})


def _copy_config(source_path: Path, target_path: Path) -> None:
    """Copy a config as JSON, which MONAI's tools look for, with its literal paths and structure patterns removed."""
    config = read_config(source_path)
    if config.get("checkpoints"):
        raise InputError(f"{source_path}: names further checkpoints, but a package contains one network")
    cleared_paths = {
        name: "." if name == "bundle_root" else None
        for name in PATH_SETTING_NAMES
        if name in config and not str(config[name]).startswith(CONFIG_SYNTAX_PREFIXES)
    }
    packaged_config = remove_structure_patterns(config) | cleared_paths
    if packaged_config == config and target_path.suffix == ".json":
        shutil.copyfile(source_path, target_path)
    else:
        write_json(target_path.with_suffix(".json"), packaged_config)
