"""Writing the overlay for a bundle, from its config files alone."""

import contextlib
import hashlib
import json
import re
import shlex
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from sigmadice.bundle.settings import validate_settings
from sigmadice.bundle.template import find_config_file, read_config
from sigmadice.errors import InputError, format_unknown_name_error, raise_problems
from sigmadice.io.files import write_json
from sigmadice.overlay.metadata import get_channel_names, read_data_formats

OVERLAY_PATH = Path("configs/uncertainty.json")
HANDLER_TARGET = "sigmadice.handlers.UncertaintyHandler"
ENTRY_MODULE = "sigmadice.overlay.entry"
# The id of a setting starts with this if the host has an id of the setting's name.
SETTING_PREFIX = "uncertainty_"
DEFAULT_SETTINGS: dict[str, Any] = {
    "cases": None,
    "structures": [],
    "seed": 0,
    "activation": None,
    "expected": [],
    "acceptable": None,
    "fast": False,
    "tolerance": None,
    "maps": True,
    "previews": True,
    "report": True,
    "progress": True,
}
FORMAT1_DEFAULT_SETTINGS = {"tolerance": 2.0}
# The values of a BraTS label that make up the tumour core, the whole tumour and the enhancing tumour.
BRATS_REGIONS = ([1, 4], [1, 2, 4], [4])
BACKUP_DIGEST_LENGTH = 8


def attach_overlay(
    bundle: Path, sampler: str, passes: int, checkpoints: Sequence[Path], classes: Sequence[str], config: str
) -> str:
    """Write configs/uncertainty.json. An earlier overlay that was edited is backed up.

    Args:
        bundle: the host's directory.
        sampler: the name of the sampler, or "auto".
        passes: the number of passes.
        checkpoints: the weights files of an ensemble's members.
        classes: the classes to report, by name or number. If empty, all.
        config: the file stem of the host's config, such as "inference".

    Returns:
        The shell command that runs the host with the overlay.

    Raises:
        InputError: if the host is not supported, an argument is invalid, or a foreign file has the overlay's name.
    """
    config_path = find_config_file(bundle, config)
    overlay_path = bundle / OVERLAY_PATH
    host_config = read_config(config_path)
    formats = read_data_formats(config_path.parent)
    if overlay_path.exists() and ENTRY_MODULE not in overlay_path.read_text(encoding="utf-8"):
        raise InputError(f"{overlay_path}: exists, and is not an overlay of ours; move it away first")
    if reason := _find_unsupported_reason(host_config, formats):
        raise InputError(f"{config_path}: cannot add uncertainty: {reason}")
    raise_problems([f"{path}: no such file" for path in checkpoints if not path.is_file()])
    _check_class_names(classes, get_channel_names(formats))
    options = validate_settings({"sampler": sampler, "passes": passes, "classes": list(classes)})
    options["checkpoints"] = [_format_checkpoint_path(path, bundle) for path in checkpoints]
    if sampler != "auto" or checkpoints:
        from sigmadice.overlay.entry import check_overlay_sampler  # Only this needs torch.

        check_overlay_sampler(config_path, sampler, passes, checkpoints)
    if HANDLER_TARGET in json.dumps(host_config.get("handlers")):
        overlay = _create_own_bundle_overlay(options)
    else:
        overlay = _create_host_overlay(host_config, config_path, formats, DEFAULT_SETTINGS | options)
    _back_up_edited_overlay(overlay_path, overlay, option_names=options.keys())
    write_json(overlay_path, overlay)
    return _format_run_command(bundle, config_path, str(_find_run_id(host_config)))


def _check_class_names(class_names: Sequence[str], channel_names: Sequence[str]) -> None:
    if channel_names:
        known_names = {name.casefold() for name in channel_names}
        unknown_names = [name for name in class_names if not name.isdigit() and name.casefold() not in known_names]
        raise_problems([format_unknown_name_error("class", name, channel_names) for name in unknown_names])


def _format_run_command(bundle: Path, config_path: Path, run_id: str) -> str:
    file_list = f"[{str(config_path)!r},{str(bundle / OVERLAY_PATH)!r}]"
    # Double quotes are easier to read, but a shell interprets these characters inside them.
    quoted_list = shlex.quote(file_list) if re.search(r'[$`"\\!]', file_list) else f'"{file_list}"'
    command = f"python -m monai.bundle run --config_file {quoted_list} --bundle_root {shlex.quote(str(bundle))}"
    return command if run_id == "run" else f"{command} --run_id {shlex.quote(run_id)}"


def _back_up_edited_overlay(path: Path, overlay: dict[str, Any], option_names: Collection[str]) -> None:
    """Copy the file at `path` if it differs from `overlay` in more than the options of `attach` and old defaults."""
    if not path.is_file():
        return
    content = path.read_bytes()
    with contextlib.suppress(ValueError):
        stored = json.loads(content)
        changes = [
            (config_id.removeprefix(SETTING_PREFIX), stored.get(config_id))
            for config_id in stored | overlay
            if stored.get(config_id) != overlay.get(config_id)
        ]
        if all(name in option_names or (name, value) in FORMAT1_DEFAULT_SETTINGS.items() for name, value in changes):
            return
    shutil.copyfile(path, path.with_suffix(f".{hashlib.sha256(content).hexdigest()[:BACKUP_DIGEST_LENGTH]}.bak"))


def _get_target_name(component: Any) -> str:
    """Return the class name in a component's `_target_`, or "" if it has none."""
    return str(component.get("_target_", "")).rpartition(".")[2] if isinstance(component, dict) else ""


def _find_run_id(host_config: dict[str, Any]) -> str | None:
    if "run" in host_config:
        return "run"
    return next((config_id for config_id, value in host_config.items() if "evaluator.run(" in str(value)), None)


def _find_unsupported_reason(host_config: dict[str, Any], formats: dict[str, Any]) -> str | None:
    outputs = list(formats.get("outputs", {}).values())
    if len(outputs) > 1:
        return f"its network has {len(outputs)} outputs, and uncertainty needs one tensor of class scores"
    for output in outputs:
        is_scalar = output.get("spatial_shape", [])[:1] == [1]
        if is_scalar or output.get("format") not in (None, "segmentation", "labels"):
            return f"its metadata describes the output as {output.get('format')}, not as a segmentation of the image"
    evaluator_name = _get_target_name(host_config.get("evaluator"))
    if evaluator_name != "SupervisedEvaluator":
        return f"its `evaluator` is {evaluator_name or 'missing'}, and the overlay needs a SupervisedEvaluator"
    if _find_run_id(host_config) is None:
        return "no id in it runs the evaluator"
    if re.search(r"'_target_': '[\w.]*\bPostProcessing'", repr(host_config)):
        return "it postprocesses in a handler, where the overlay cannot repeat those steps for each pass"
    if match := re.search(r"'_target_': '[\w.]*?(\w*(?:Guidance|Click|PointSignal)\w*)'", repr(host_config)):
        return f"it is interactive ({match[1]}), so its result depends on clicks and not on the image alone"
    return None


def _format_checkpoint_path(path: Path, bundle: Path) -> str:
    """A file inside the bundle gets a relative path, so that the bundle can be moved."""
    path = path.resolve()
    bundle = bundle.resolve()
    return str(path.relative_to(bundle) if path.is_relative_to(bundle) else path)


def _create_own_bundle_overlay(options: dict[str, Any]) -> dict[str, Any]:
    """Sigmadice's own bundles have the handler already. Their overlay changes settings, and adds `--cases`."""
    argument_names = ("cases", "structures", "dataset_dir", "bundle_root", "plan", "limit")
    dataset = {"_target_": f"{ENTRY_MODULE}.own_cases"} | {name: f"@{name}" for name in argument_names}
    return options | {"cases": None, "structures": [], "dataset_dir": "@cases", "dataset": dataset}


def _create_host_overlay(
    host_config: dict[str, Any], config_path: Path, formats: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    id_by_setting = {name: SETTING_PREFIX + name if name in host_config else name for name in settings}
    overlay = {id_by_setting[name]: value for name, value in settings.items()}
    for config_id, default in {"bundle_root": ".", "output_dir": "eval"}.items():
        if config_id not in host_config:
            overlay[config_id] = default
    overlay["uncertainty_handler"] = {
        "_target_": f"{ENTRY_MODULE}.handler",
        "config": config_path.stem,
        **{name: f"@{config_id}" for name, config_id in id_by_setting.items()},
        "bundle_root": "@bundle_root",
        "output_dir": "@output_dir",
        "postprocessing": "@evaluator#postprocessing" if "postprocessing" in host_config["evaluator"] else None,
        "regions": list(BRATS_REGIONS) if _has_brats_regions(config_path.parent, formats) else None,
    }
    overlay |= _create_handler_list_override(host_config)
    if isinstance(host_config.get("dataset"), dict) and "data" in host_config["dataset"]:
        overlay["dataset#data"] = {
            "_target_": f"{ENTRY_MODULE}.host_files",
            "config": config_path.stem,
            "cases": f"@{id_by_setting['cases']}",
        }
    return overlay


def _has_brats_regions(config_directory: Path, formats: dict[str, Any]) -> bool:
    """Return whether the host was trained with MONAI's `ConvertToMultiChannelBasedOnBratsClasses`."""
    if len(get_channel_names(formats)) != len(BRATS_REGIONS):
        return False
    return any("BasedOnBratsClasses" in path.read_text("utf-8") for path in config_directory.glob("train.*"))


def _create_handler_list_override(host_config: dict[str, Any]) -> dict[str, Any]:
    """Return the config entry that appends the handler to `val_handlers`. A leading "+" makes MONAI extend a list."""
    host_handlers = host_config["evaluator"].get("val_handlers")
    if not isinstance(host_handlers, str):
        return {"+evaluator#val_handlers" if host_handlers else "evaluator#val_handlers": ["@uncertainty_handler"]}
    list_id = host_handlers.removeprefix("@")
    if isinstance(host_config.get(list_id), list):
        return {f"+{list_id}": ["@uncertainty_handler"]}
    return {"evaluator#val_handlers": f"$[*({host_handlers.removeprefix('$')}), @uncertainty_handler]"}
