"""Validation of the arguments of `UncertaintyHandler`."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from sigmadice.bundle.settings import validate_settings
from sigmadice.errors import InputError, format_unknown_name_error, raise_problems
from sigmadice.sampling.sampler import Sampler

DELIVER_CHOICES = ("host", "mean")
RECORDER_ARGUMENTS = ("expected", "acceptable", "tolerance", "maps", "previews", "report", "declared", "has_images")
# The other arguments of the handler that are suggested for a misspelt name.
SUGGESTED_ARGUMENTS = ("passes", "sampler", "seed", "classes", "checkpoints", "output_dir", "deliver")


def convert_settings(**settings: Any) -> dict[str, Any]:
    """Convert settings to the types that the configs' settings of the same names have.

    Args:
        settings: the values by name. None is left as it is.

    Returns:
        The converted values by name.

    Raises:
        InputError: if a value has the wrong type or is out of range.
    """
    return settings | validate_settings({name: value for name, value in settings.items() if value is not None})


def convert_recorder_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the handler's remaining keyword arguments.

    Args:
        arguments: values for some of `RECORDER_ARGUMENTS`.

    Returns:
        The keyword arguments for `RunRecorder`.

    Raises:
        InputError: if a name is unknown, or a value is invalid.
    """
    known_names = [*RECORDER_ARGUMENTS, *SUGGESTED_ARGUMENTS]
    unknown_names = [name for name in arguments if name not in RECORDER_ARGUMENTS]
    raise_problems([format_unknown_name_error("argument", name, known_names) for name in unknown_names])
    return convert_settings(**arguments)


def check_arguments(
    deliver: object, sampler: Any, postprocessing: object, channel_names: object, labels: object
) -> None:
    """Check the arguments of `UncertaintyHandler` that are no settings of a config.

    Args:
        deliver: one of `DELIVER_CHOICES`.
        sampler: a `Sampler`, its name or names, or "auto".
        postprocessing: a callable or None.
        channel_names: a list of names.
        labels: None, or an integer or a list of integers for each class name.

    Raises:
        InputError: if one is invalid. The message names it.
    """
    if deliver not in DELIVER_CHOICES:
        raise InputError(f"deliver must be 'host' or 'mean', not {deliver!r}")
    if not isinstance(sampler, Sampler) and convert_settings(sampler=sampler)["sampler"] != "auto":
        Sampler.from_name(sampler)
    if postprocessing is not None and not callable(postprocessing):
        raise InputError(f"postprocessing must be a transform, such as a Compose, not {type(postprocessing).__name__}")
    if isinstance(channel_names, str) or not isinstance(channel_names, Sequence):
        raise InputError(f"channel_names must be a list with a name for each channel, not {channel_names!r}")
    if labels is not None and not (isinstance(labels, Mapping) and all(map(_is_label_value, labels.values()))):
        raise InputError(f"labels must map each class name to an integer or a list of integers, not {labels!r}")


def _is_label_value(value: object) -> bool:
    values = value if isinstance(value, Sequence) else [value]
    return bool(values) and all(isinstance(item, Integral) for item in values)
