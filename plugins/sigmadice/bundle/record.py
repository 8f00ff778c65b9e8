"""What a trained bundle stores: its weights, its record (plan, settings and network), and digests of its images."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import monai
import numpy
import torch
from pydantic import ValidationError
from torch import nn

from sigmadice import __version__
from sigmadice.bundle.network_definition import NETWORK_ID, instantiate_network
from sigmadice.bundle.replacement import (
    DIGESTS_PATH,
    METADATA_PATH,
    WEIGHTS_PATH,
    complete_interrupted_save,
    replace_trained_files,
)
from sigmadice.data.plan import Plan
from sigmadice.errors import InputError, exit_on_input_error
from sigmadice.io.files import read_json, write_json
from sigmadice.io.versions import FORMAT_VERSIONS, check_format_version
from sigmadice.io.yaml_files import format_validation_errors
from sigmadice.sampling.checkpoints import load_weights

__all__ = ["build_network", "read_plan", "read_record", "trained_network"]

CROP_NOTE_TEMPLATE = "Lesion location given: each case is a window of {crop} voxels a side around one lesion."


def save_trained_bundle(
    bundle: Path,
    network: nn.Module,
    plan: Plan,
    training_metadata: Mapping[str, Any],
    digests: Mapping[str, list],
    overwrite: bool = False,
) -> None:
    """Write the weights, metadata and digests as one transaction.

    Args:
        bundle: the bundle's directory.
        network: the trained network.
        plan: its plan.
        training_metadata: further entries of the record.
        digests: the images' digests, for each part of the split.
        overwrite: whether a trained bundle may be replaced.

    Raises:
        InputError: if `bundle` is trained and `overwrite` is false.
    """
    record = {"format": FORMAT_VERSIONS["bundle"], "version": __version__, **training_metadata}
    metadata = read_json(bundle / METADATA_PATH) | {
        "monai_version": monai.__version__,
        "pytorch_version": torch.__version__.split("+")[0],
        "numpy_version": numpy.__version__,
        "intended_use": f"Research. {CROP_NOTE_TEMPLATE.format(crop=plan.crop)}" if plan.crop else "Research.",
        "sigmadice": record | {"plan": plan.model_dump()},
    }
    metadata.setdefault("required_packages_version", {})["sigmadice"] = __version__
    _update_data_format(metadata.setdefault("network_data_format", {}), plan)
    weights = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    # Given a path, torch would store its name in the file, and would not report a full disk as an OSError.
    buffer = io.BytesIO()
    torch.save(weights, buffer)
    with replace_trained_files(bundle, overwrite) as pending_directory:
        (pending_directory / WEIGHTS_PATH.name).write_bytes(buffer.getbuffer())
        write_json(pending_directory / METADATA_PATH.name, metadata)
        write_json(pending_directory / DIGESTS_PATH.name, {"format": FORMAT_VERSIONS["bundle"], **digests})


def _update_data_format(data_format: dict[str, Any], plan: Plan) -> None:
    """Write the channels and the patch size of `plan` into the metadata's `network_data_format`."""
    input_channels = ["image"] * plan.in_channels
    output_channels = ["background", *plan.classes] if plan.activation == "softmax" else list(plan.classes)
    for direction, key, channels in (("inputs", "image", input_channels), ("outputs", "pred", output_channels)):
        entry = data_format.setdefault(direction, {}).setdefault(key, {})
        entry.update(num_channels=len(channels), spatial_shape=plan.patch_size, channel_def=dict(enumerate(channels)))


@exit_on_input_error()
def read_record(bundle_root: str | Path, metadata: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Read the record of the training, which is the "sigmadice" entry of the metadata.

    MONAI's own tools give the metadata but no `bundle_root`, and a config kept elsewhere gives only the latter.

    Args:
        bundle_root: the bundle's directory.
        metadata: the config's `@_meta_`. If it has no record, the bundle's metadata.json is read.

    Returns:
        The record.

    Raises:
        SystemExit: if `bundle_root` is not a trained bundle, or has a newer format.
    """
    bundle = Path(bundle_root)
    complete_interrupted_save(bundle)
    if not (metadata and "sigmadice" in metadata):
        if not (bundle / METADATA_PATH).is_file():
            raise InputError(f"{bundle}: not a bundle (it has no {METADATA_PATH}); check --bundle_root")
        metadata = read_json(bundle / METADATA_PATH)
    record = metadata.get("sigmadice")
    if not isinstance(record, dict):
        raise InputError(f"{bundle}: the bundle is not trained yet; run configs/train.json first")
    return check_format_version(record, "bundle", bundle / METADATA_PATH)


@exit_on_input_error()
def read_plan(bundle_root: str, metadata: Mapping[str, Any] | None = None) -> Plan:
    """Read the plan of a trained bundle.

    Args:
        bundle_root: the bundle's directory.
        metadata: the config's `@_meta_`, as for `read_record`.

    Returns:
        The plan.

    Raises:
        SystemExit: if the bundle is not trained, or its plan is invalid.
    """
    try:
        return Plan.model_validate(read_record(bundle_root, metadata).get("plan"))
    except ValidationError as error:
        cause = format_validation_errors(error)[0]
        raise InputError(f"{Path(bundle_root) / METADATA_PATH}: its plan is damaged ({cause})") from None


@exit_on_input_error()
def build_network(bundle_root: str, metadata: Mapping[str, Any] | None = None, **overrides: Any) -> nn.Module:
    """Build the network that the train config defined when the bundle was trained.

    Args:
        bundle_root: the bundle's directory.
        metadata: the config's `@_meta_`, as for `read_record`.
        overrides: arguments of the network that replace the recorded ones.

    Returns:
        The network, without its trained weights.

    Raises:
        SystemExit: if the bundle is not trained, or its record has no network definition.
    """
    record = read_record(bundle_root, metadata)
    if NETWORK_ID not in record:
        raise InputError(
            f"{Path(bundle_root) / METADATA_PATH}: records no {NETWORK_ID}; use the bundle's original configs"
        )
    return instantiate_network(
        record[NETWORK_ID], read_plan(bundle_root, metadata), str(bundle_root), record, overrides
    )


@exit_on_input_error()
def trained_network(network: nn.Module, plan: Plan, bundle_root: str) -> nn.Module:
    """Load the bundle's weights.

    Args:
        network: the untrained network.
        plan: the plan that the running config has read.
        bundle_root: the bundle's directory.

    Returns:
        `network`, in evaluation mode.

    Raises:
        SystemExit: if the bundle has another plan, or its weights do not match `network`.
    """
    if read_plan(bundle_root) != plan:
        raise InputError(f"{bundle_root}: is not the bundle that this config belongs to; check --bundle_root")
    return load_weights(network, Path(bundle_root) / WEIGHTS_PATH).eval()


def has_complete_patient_record(record: Mapping[str, Any]) -> bool:
    """Check that a bundle's digests include the training images of each model that it was fine-tuned from.

    Args:
        record: the result of `read_record`.

    Returns:
        False if one of those models had no such digests.
    """
    return bool(record.get("pretrained", {}).get("has_patient_record", True))


def read_digests(bundle: Path) -> dict[str, set[str]]:
    """Read the digests of a bundle's images.

    Args:
        bundle: the trained bundle.

    Returns:
        The digests of each part of the split. "train" is the mix D(p,q), synthetic images included,
        with the training images of a pretrained model.
    """
    return {part: set(digests) for part, digests in read_json(bundle / DIGESTS_PATH).items() if part != "format"}
