"""The train settings that would make the models of one study or comparison incomparable."""

from collections.abc import Mapping
from typing import Any

from sigmadice.errors import InputError

REFUSED_SETTING_REASONS = {
    "minutes": "each model's step count would depend on its worker's load; set steps",
    "pretrained": "the pretrained model may have trained on patients that are tested",
}


def pin_train_settings(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Make a bundle's training independent of the worker that runs it.

    Args:
        defaults: the settings in the bundle's train config.
        overrides: the user's settings for it.

    Returns:
        `overrides`, with `capacity` "small" in place of "auto", which would give each type of device its own network.

    Raises:
        InputError: if a key of `REFUSED_SETTING_REASONS` is set.
    """
    settings = {**defaults, **overrides}
    for name, reason in REFUSED_SETTING_REASONS.items():
        if settings.get(name) is not None:
            raise InputError(f"train: a study or comparison cannot use '{name}': {reason}")
    return {**overrides, "capacity": "small"} if settings.get("capacity") == "auto" else dict(overrides)
