"""The YAML data set file: a path, and the settings that the files there leave open."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path

from sigmadice.data.cases import OverlapPolicy, UndrawnPolicy
from sigmadice.errors import InputError
from sigmadice.io.yaml_files import format_validation_errors, read_yaml_mapping


@dataclass(frozen=True)
class DataSetOptions:
    """The keys of a data set file.

    Attributes:
        path: The data set, relative to the file.
        structures: The structure patterns that become classes 1, 2, ...
        overlap: Which of two structures keeps a voxel that both cover; with "keep", both do.
        exclude: The case names or patient ids to leave out; `*` is a wildcard.
        modality: The modality of every image, for files that do not state it.
        subset: For M-SYNTH, the values to select of each simulation parameter.
        threshold: For M-SYNTH, the value above which a pixel of a float mask is foreground.
        undrawn: Which structures count as not drawn.
    """

    path: str = ""
    structures: tuple[str, ...] = ()
    overlap: OverlapPolicy = "keep"
    exclude: tuple[str, ...] = ()
    modality: str = ""
    subset: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    threshold: float = 42.0
    undrawn: UndrawnPolicy = "missing"


def read_dataset_options(path: Path) -> DataSetOptions:
    """Read a data set file. A scalar is accepted wherever a list is expected.

    Args:
        path: The YAML file.

    Returns:
        Its validated settings.

    Raises:
        InputError: If `path` is missing from it, or a key is unknown or has an invalid value.
    """
    from pydantic import TypeAdapter, ValidationError  # slow to import, and few data sets have such a file

    content = read_yaml_mapping(path, [option.name for option in fields(DataSetOptions)], required_keys=["path"])
    if "path" not in content:
        raise InputError(f"{path}: a data set file needs the line 'path: DIRECTORY'")
    content["path"] = str(content["path"])
    content |= {key: _convert_to_strings(content[key]) for key in ("structures", "exclude") if key in content}
    if isinstance(content.get("subset"), dict):
        content["subset"] = {str(key): _convert_to_strings(values) for key, values in content["subset"].items()}
    try:
        return TypeAdapter(DataSetOptions).validate_python(content)
    except ValidationError as error:
        raise InputError("\n".join(f"{path}: {problem}" for problem in format_validation_errors(error))) from None


def _convert_to_strings(value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [str(item) for item in items]
