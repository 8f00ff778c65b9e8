"""The description of a network's input and output in a host's metadata.json."""

from pathlib import Path
from typing import Any

from sigmadice.io.files import read_json


def read_data_formats(config_directory: Path) -> dict[str, Any]:
    """Read `network_data_format` from a host's metadata.json.

    Args:
        config_directory: the host's `configs` directory.

    Returns:
        The value, or an empty dict if the file or the key is missing.
    """
    path = config_directory / "metadata.json"
    return read_json(path).get("network_data_format", {}) if path.is_file() else {}


def get_channel_names(formats: dict[str, Any]) -> list[str]:
    """Get the names of the output channels.

    Args:
        formats: the result of `read_data_formats`.

    Returns:
        The values of the first output's `channel_def` in order, or an empty list unless its keys are "0", "1", ...
    """
    output: dict[str, Any] = next(iter(formats.get("outputs", {}).values()), {})
    name_by_key = output.get("channel_def", {})
    keys = [str(channel) for channel in range(len(name_by_key))]
    return [str(name_by_key[key]) for key in keys] if set(keys) == set(name_by_key) else []
