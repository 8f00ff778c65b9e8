"""The settings at the top of the bundles' configs: their types, and the check that comes first in a run."""

import itertools
import re
import sys
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from sigmadice.bundle.workflow import find_running_workflow, get_running_workflow
from sigmadice.errors import InputError, exit_on_input_error, format_unknown_name_error, raise_problems
from sigmadice.stats.scenarios import DEFAULT_STRATEGY, Strategy

__all__ = ["check"]

PATH_SETTING_NAMES = ("bundle_root", "dataset_dir", "synthetic_dir", "output_dir", "cache_dir", "cases", "pretrained")
MONAI_IDS = ("imports", "initialize", "run", "finalize", "_meta_")
# MONAI's prefixes of an expression, a reference and a macro.
EXPRESSION_PREFIXES = ("$", "@", "%")


def _convert_to_name_list(value: Any) -> Any:
    if value is None:
        return []
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name]
    return value if isinstance(value, list | tuple) else [value]


NameList = Annotated[list[str], BeforeValidator(_convert_to_name_list)]
PositiveCount = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class BundleSettings(BaseModel):
    """The type of each known setting; docs/bundles.md defines them. The defaults here are unused: configs have them."""

    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    p: Annotated[float, Field(ge=0, le=100)] = 0
    q: Annotated[float, Field(ge=0)] = 0
    strategy: Strategy = DEFAULT_STRATEGY
    split: Seed = 0
    folds: Annotated[int, Field(ge=2)] | None = None
    seed: Seed = 0
    steps: PositiveCount = 1
    minutes: Annotated[float, Field(gt=0)] | None = None
    checkpoint_minutes: Annotated[float, Field(ge=0)] = 0
    holdout: bool = False
    crop: Annotated[int, Field(ge=8)] | None = None
    negatives: Literal["include", "exclude"] = "include"
    structures: NameList = []
    capacity: Literal["auto", "small", "medium", "large"] = "small"
    network_name: Literal["unet", "segresnet", "dynunet", "swinunetr"] = "unet"
    spatial_dims: Literal[2, 3] | None = None
    spacing: list[Annotated[float, Field(gt=0)]] | None = None
    patch_size: list[PositiveCount] | None = None
    features: Annotated[list[PositiveCount], Field(min_length=2, max_length=8)] | None = None
    batch_size: PositiveCount | None = None
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    learning_rate: Annotated[float, Field(gt=0)] = 1
    weight_decay: Annotated[float, Field(ge=0)] = 0
    average: Fraction = 0
    foreground: Fraction = 0
    mirror: bool | None = None
    amp: bool = False
    postprocess: bool = False
    calibrate: bool = False
    overwrite: bool = False
    tensorboard: bool = False
    sampler: str | list[str] = ""
    passes: Annotated[int, Field(ge=2, le=1000)] = 2
    fast: bool = False
    checkpoints: NameList = []
    activation: Literal["softmax", "sigmoid", "none"] | None = None
    classes: NameList = []
    expected: NameList = []
    acceptable: float | None = None
    tolerance: Annotated[float, Field(ge=0)] | None = None
    part: Literal["validation", "test", "untrained"] | None = None
    limit: PositiveCount | None = None
    maps: bool = False
    previews: bool = False
    report: bool = False
    progress: bool = False
    threads: PositiveCount | None = None


def is_expression(value: object) -> bool:
    """Check whether MONAI evaluates a config value.

    Args:
        value: any value in a config.

    Returns:
        Whether it is an expression, a reference or a macro.
    """
    return str(value).startswith(EXPRESSION_PREFIXES)


def validate_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert settings to the types in `BundleSettings`.

    Args:
        settings: values by name.

    Returns:
        The converted values. Unknown names and expressions are omitted.

    Raises:
        InputError: if a value has the wrong type or is out of range.
    """
    literals = {name: value for name, value in settings.items() if not is_expression(value)}
    try:
        return BundleSettings.model_validate(literals).model_dump(exclude_unset=True)
    except ValidationError as error:
        raise_problems(
            [f"setting '{detail['loc'][0]}' is {detail['input']!r}: {detail['msg']}" for detail in error.errors()]
        )
        raise


def read_overwrite_setting() -> bool:
    """Read the running config's `overwrite`. Format 1 configs do not pass it on, and have it only as an override.

    Returns:
        Its value, or False if it is unset or no config is running.
    """
    workflow = find_running_workflow()
    if workflow is None or "overwrite" not in workflow.parser.get():
        return False
    return bool(workflow.parser.get_parsed_content("overwrite"))


@exit_on_input_error()
def check(required: Collection[str] = ()) -> None:
    """Validate the settings of the running config, and replace them by their converted values.

    Args:
        required: the settings that must not be empty.

    Raises:
        SystemExit: if a setting is unknown, invalid or missing.
    """
    parser = get_running_workflow().parser
    config = parser.get()
    check_unknown_settings(config)
    paths = {
        name: escape_path(get_raw_argument(name, config[name]))
        for name in PATH_SETTING_NAMES
        if config.get(name) is not None
    }
    converted = validate_settings({name: value for name, value in config.items() if not isinstance(value, dict)})
    converted |= paths
    if converted.get("tensorboard") and find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs TensorBoard; install it with: pip install 'sigmadice[tensorboard]'")
    parser.update({name: value for name, value in converted.items() if repr(value) != repr(config[name])})
    raise_problems([f"--{name} is needed" for name in required if not parser.get_parsed_content(name)])


def escape_path(path: str) -> str:
    """Protect a path from MONAI, which replaces each `#` in a config's text by `::`.

    Args:
        path: a path, or an expression, which is returned unchanged.

    Returns:
        A config value that evaluates to `path`.
    """
    if "#" not in path or is_expression(path):
        return path
    return f"$bytes.fromhex('{path.encode().hex()}').decode()"


def check_unknown_settings(config: Mapping[str, Any], host_ids: Collection[str] = ()) -> None:
    """Check for misspelt overrides, which MONAI accepts: a setting is unknown if nothing refers to it.

    Args:
        config: the config, with its overrides.
        host_ids: the ids of the host bundle's config under an overlay. They are not checked.

    Raises:
        InputError: if a setting is unknown.
    """
    referenced_ids = set(re.findall(r"[@%](\w+)", repr(config)))
    if "finishing.save" in repr(config):
        referenced_ids.add("overwrite")  # See `read_overwrite_setting`.
    names = [name for name, value in config.items() if name not in MONAI_IDS and not isinstance(value, dict)]
    known_names = [name for name in names if name in referenced_ids]
    unknown_names = [name for name in names if name not in referenced_ids and name not in host_ids]
    raise_problems([format_unknown_name_error("setting", name, known_names) for name in unknown_names])


def get_raw_argument(name: str, value: Any) -> str:
    """Recover an argument as it was typed. Fire parses the path `2024_01` as 202401, and `run#2` as `run`.

    Args:
        name: the option's name, without dashes.
        value: its value in the config.

    Returns:
        The text in `sys.argv` that Fire parsed as `value`, or else `str(value)`.
    """
    from fire.parser import DefaultParseValue

    tokens = []
    for argument in sys.argv:
        tokens += argument.split("=", 1) if argument.startswith("--") else [argument]
    raw_values = [text for option, text in itertools.pairwise(tokens) if option.replace("-", "_") == f"__{name}"]
    if raw_values and not raw_values[-1].startswith(("'", '"')) and DefaultParseValue(raw_values[-1]) == value:
        return raw_values[-1]
    return str(value)
