"""Reading a bundle's config files, and writing a new bundle from a template: a built-in bundle, or the user's."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from sigmadice import bundles
from sigmadice.bundle.settings import MONAI_IDS, is_expression, validate_settings
from sigmadice.errors import InputError, format_unknown_name_error, raise_problems
from sigmadice.io.files import create_output_directory, read_json
from sigmadice.io.yaml_files import read_yaml

CONFIG_SUFFIXES = (".json", ".yaml", ".yml")
EXCLUDED_PATTERNS = ("__pycache__", ".*", "models", "eval", "curves.*", "measurements.json")


def get_template_directory(template: str | Path) -> Path:
    """Locate a template.

    Args:
        template: the name of a built-in bundle, or a path.

    Returns:
        The template's directory, which may not exist.
    """
    built_in_directory = Path(bundles.__file__).parent / template
    if isinstance(template, str) and (built_in_directory / "configs").is_dir():
        return built_in_directory
    return Path(template)


def find_config_file(bundle: Path, name: str) -> Path:
    """Find a config in JSON or YAML.

    Args:
        bundle: the bundle's directory.
        name: the filename without its suffix, such as "train".

    Returns:
        The config's path.

    Raises:
        InputError: if there is none.
    """
    for suffix in CONFIG_SUFFIXES:
        path = bundle / "configs" / f"{name}{suffix}"
        if path.is_file():
            return path
    raise InputError(f"{bundle}: not a bundle with configs/{name}.json or .yaml")


def read_config(path: Path) -> dict[str, Any]:
    """Read a config without evaluating it.

    Args:
        path: a JSON or YAML file.

    Returns:
        The values by id.

    Raises:
        InputError: if the file does not contain a mapping.
    """
    config = read_json(path) if path.suffix == ".json" else read_yaml(path)
    if not isinstance(config, dict):
        raise InputError(f"{path}: not a config: expected a mapping, got {type(config).__name__}")
    return config


def read_train_settings(template: str | Path) -> dict[str, Any]:
    """Read the settings in a template's train config.

    Args:
        template: the name of a built-in bundle, or a bundle's directory.

    Returns:
        The default of each setting. Components and expressions are omitted.

    Raises:
        InputError: if the template has no train config.
    """
    config = read_config(find_config_file(get_template_directory(template), "train"))
    return {
        name: value
        for name, value in config.items()
        if name not in MONAI_IDS and not isinstance(value, dict) and not is_expression(value)
    }


def write_bundle(template: str | Path, output_directory: Path, settings: Mapping[str, Any]) -> None:
    """Copy a template, without its weights and results.

    Args:
        template: the name of a built-in bundle, or a bundle's directory.
        output_directory: the new bundle's directory.
        settings: values that replace the defaults in the train config.

    Raises:
        InputError: if a setting is unknown or invalid, or `output_directory` is not empty.
    """
    defaults = read_train_settings(template)
    unknown_names = [name for name in settings if name not in defaults]
    raise_problems([format_unknown_name_error("train setting", name, defaults) for name in unknown_names])
    overrides = {**settings, **validate_settings(settings)}
    with create_output_directory(output_directory) as staging_directory:
        shutil.copytree(
            get_template_directory(template),
            staging_directory,
            ignore=shutil.ignore_patterns(*EXCLUDED_PATTERNS),
            copy_function=shutil.copyfile,  # Without permissions, since an installed template may be read-only.
            dirs_exist_ok=True,
        )
        if overrides:
            path = find_config_file(staging_directory, "train")
            config = read_config(path) | overrides
            text = json.dumps(config, indent=4) if path.suffix == ".json" else yaml.safe_dump(config, sort_keys=False)
            path.write_text(text + "\n", encoding="utf-8")
