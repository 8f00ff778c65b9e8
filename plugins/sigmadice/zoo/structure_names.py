"""Exclusion of patient-specific structure names from a package."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sigmadice.data.plan import Plan
from sigmadice.data.structures import get_class_name
from sigmadice.errors import InputError

# A config value with one of these prefixes is a MONAI expression, reference or macro, not a literal.
CONFIG_SYNTAX_PREFIXES = ("$", "@", "%")


def check_class_names(bundle: Path, plan: Plan, training_record: Mapping[str, Any]) -> None:
    """Refuse a bundle whose class names may be those of single patients' structures.

    Args:
        bundle: The bundle's directory.
        plan: Its plan.
        training_record: The `sigmadice` section of its metadata.

    Raises:
        InputError: If a class is named by a list of structure names, or training found its name to be one patient's.
    """
    for name, value in plan.classes.items():
        if "|" in name or value in training_record.get("per_patient_classes", ()):
            cause = "lists the structure names of the training data" if "|" in name else "belongs to one patient"
            raise InputError(
                f"{bundle}: the name of class {value} {cause}, and a package must not identify patients; train with "
                "a shared class name, as in structures: ['GTV=GTV*']"
            )


def remove_structure_patterns(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Reduce each entry of the `structures` setting to its class name: `GTV=a|b?` becomes `GTV?`.

    Args:
        settings: A config, or the `sigmadice` section of a bundle's metadata.

    Returns:
        A copy of `settings`.
    """
    structures = settings.get("structures")
    if isinstance(structures, str) and not structures.startswith(CONFIG_SYNTAX_PREFIXES):
        structures = [structures]
    if not isinstance(structures, list):
        return dict(settings)
    return {**settings, "structures": [_reduce_to_class_name(str(pattern)) for pattern in structures]}


def _reduce_to_class_name(pattern: str) -> str:
    first_alternative, _, _ = get_class_name(pattern).partition("|")
    return f"{first_alternative}?" if pattern.endswith("?") else first_alternative
