"""Completion of a trained bundle's metadata.json with the fields that the MONAI model zoo requires."""

import re
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from sigmadice.data.plan import Plan
from sigmadice.errors import InputError, raise_problems

REQUIRED_FIELDS = (
    *("schema", "version", "monai_version", "pytorch_version", "numpy_version"),
    *("name", "task", "description", "authors", "copyright"),
)
REQUIRED_PACKAGES = ("sigmadice", "pytorch-ignite", "nibabel", "fire")
TEMPLATE_AUTHORS = "The sigmadice maintainers"
DEFAULT_DATA_SOURCE = "Not stated"
METRIC_DECIMALS = 4


def complete_metadata(
    bundle_metadata: Mapping[str, Any],
    plan: Plan,
    overrides: Mapping[str, str | None],
    measurements: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """Create a package's metadata.

    Args:
        bundle_metadata: The contents of the bundle's metadata.json.
        plan: The bundle's plan, from which missing descriptions of the data are derived.
        overrides: The user's values, which replace the bundle's unless they are None or empty.
        measurements: The result of `compute_measurements` from which `eval_metrics` is taken, if there is one.

    Returns:
        The contents of the package's metadata.json.

    Raises:
        InputError: If one of `REQUIRED_FIELDS` is missing, or the version is not X.Y.Z.
    """
    metadata = {**bundle_metadata, **{field: value for field, value in overrides.items() if value}}
    raise_problems(
        [f"the metadata needs '{field}', as text" for field in REQUIRED_FIELDS if not _is_text(metadata.get(field))]
    )
    if not re.fullmatch(r"\d+\.\d+\.\d+", metadata["version"]):
        raise InputError(f"the version must be three numbers, such as 1.0.0, not '{metadata['version']}'")
    if overrides.get("authors") and TEMPLATE_AUTHORS in metadata["copyright"]:
        metadata["copyright"] = f"Copyright (c) {metadata['authors']}"
    metadata["changelog"] = {metadata["version"]: "Packaged with sigmadice", **metadata.get("changelog", {})}
    installed_versions = {package: version(package) for package in REQUIRED_PACKAGES}
    metadata["required_packages_version"] = metadata.get("required_packages_version", {}) | installed_versions
    channel_names = metadata["network_data_format"]["outputs"]["pred"]["channel_def"]
    for field, description in _describe_data(plan, channel_names).items():
        metadata.setdefault(field, description)
    metadata["eval_metrics"] = _compute_eval_metrics(measurements or {})
    return metadata


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _describe_data(plan: Plan, channel_names: Mapping[str, str]) -> dict[str, str]:
    """Return default values for the fields that describe the inputs and outputs."""
    image_type = "CT" if all(plan.windows) else "image"
    preprocessing = "windowed and scaled" if any(plan.windows) else "scaled"
    label_values = {"background": 0, **plan.classes}
    channels = ", ".join(f"{index} is {name}" for index, name in channel_names.items())
    return {
        "data_source": DEFAULT_DATA_SOURCE,
        "data_type": "NIfTI, DICOM and other volumes" if plan.image_dims == 3 else "PNG, DICOM and other 2D images",
        "image_classes": (
            f"{plan.image_dims}D {image_type} with {plan.in_channels} channel(s), "
            f"{preprocessing} to mean 0 and standard deviation 1"
        ),
        "label_classes": ", ".join(f"{value} is {name}" for name, value in label_values.items()),
        "pred_classes": f"Logits for a {plan.activation}: {channels}",
    }


def _compute_eval_metrics(measurements: Mapping[str, Any]) -> dict[str, float]:
    """Return `dice_<class>` for each class that has a Dice, and their `mean_dice`."""
    rows_by_class = measurements.get("classes", {})
    metrics = {f"dice_{name}": row["dice"] for name, row in rows_by_class.items() if row["dice"] is not None}
    if metrics:
        metrics["mean_dice"] = sum(metrics.values()) / len(metrics)
    return {name: round(value, METRIC_DECIMALS) for name, value in metrics.items()}
