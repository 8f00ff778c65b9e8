"""The `pretrained` setting: a training that starts from an earlier model's weights, plan and record of patients."""

import sys
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from sigmadice.bundle import record
from sigmadice.bundle.loading import exclude_patients
from sigmadice.bundle.replacement import DIGESTS_PATH, METADATA_PATH, WEIGHTS_PATH
from sigmadice.bundle.running import get_rank_and_world_size
from sigmadice.bundle.training_data import TrainingData
from sigmadice.data.plan import Plan
from sigmadice.data.structures import format_name_list
from sigmadice.errors import InputError, exit_on_input_error
from sigmadice.io.files import compute_file_digest, read_json
from sigmadice.networks.weight_transfer import TransferReport, transfer_weights
from sigmadice.sampling.checkpoints import WRAPPER_PREFIXES, read_state_dict

__all__ = ["load_pretrained", "read_pretrained_plan"]


@exit_on_input_error()
def read_pretrained_plan(pretrained: str | None) -> Plan | None:
    """Read the plan with which a fine-tuning's plan must be compatible.

    Args:
        pretrained: a bundle's directory, a weights file, or None.

    Returns:
        The plan of a bundle that sigmadice trained, or else None.

    Raises:
        SystemExit: if `pretrained` has no weights.
    """
    bundle = _locate_model(pretrained)[1] if pretrained else None
    return record.read_plan(str(bundle)) if bundle else None


@exit_on_input_error()
def load_pretrained(pretrained: str | None, network: nn.Module, data: TrainingData, progress: bool) -> None:
    """Load an earlier model's weights, and stop holding out the patients that it trained on.

    Args:
        pretrained: a bundle's directory, a weights file, or None to do nothing.
        network: the untrained network.
        data: its training data. Those patients leave its validation and test parts, and its `training_metadata`
            gets the entry "pretrained": a `TransferReport`, the file's `sha256`, and `has_patient_record`.
        progress: whether to print what was loaded.

    Raises:
        SystemExit: if the weights are unreadable, or are those of another network.
    """
    if not pretrained:
        return
    weights_path, bundle = _locate_model(pretrained)
    source_record = record.read_record(bundle) if bundle else {}
    source_state = _read_tensors(weights_path)
    try:
        report = transfer_weights(network, data.plan, source_state, read_pretrained_plan(pretrained))
    except InputError as error:
        advice = "set network_name and features to those of these weights"
        if "network_name" in source_record:
            advice = f"they are from a unet bundle with network_name {source_record['network_name']}"
        raise InputError(f"{weights_path}: {error}; {advice}") from None

    if bundle and (bundle / DIGESTS_PATH).is_file():
        data.pretrained_digests = record.read_digests(bundle)["train"]
    has_patient_record = bool(data.pretrained_digests) and record.has_complete_patient_record(source_record)
    held_out_count = len(data.parts.validation) + len(data.parts.test)
    data.parts = replace(
        data.parts,
        validation=tuple(exclude_patients(data.parts.validation, data.pretrained_digests)),
        test=tuple(exclude_patients(data.parts.test, data.pretrained_digests)),
    )
    data.training_metadata["pretrained"] = {
        "sha256": compute_file_digest(weights_path),
        "has_patient_record": has_patient_record,
        **asdict(report),
    }
    if progress and get_rank_and_world_size()[0] == 0:
        lines = _describe_transfer(report, data.plan)
        if excluded_count := held_out_count - len(data.parts.validation) - len(data.parts.test):
            lines.append(f"{excluded_count} validation and test case(s) are left out: it trained on their patients.")
        if not has_patient_record:
            lines.append("Its training patients are not recorded: evaluate only patients that it cannot have seen.")
        print(f"Pretrained model: {weights_path}", *lines, sep="\n  ", file=sys.stderr)


def _locate_model(pretrained: str) -> tuple[Path, Path | None]:
    """Return the weights file, and its bundle if sigmadice trained it."""
    path = Path(pretrained)
    weights_path = path / WEIGHTS_PATH if path.is_dir() else path
    if not weights_path.is_file():
        raise InputError(f"{weights_path}: no such file; pretrained must be a trained bundle or a weights file")
    for candidate in (weights_path.absolute(), weights_path.resolve()):
        bundle = candidate.parent.parent
        is_bundle_weights = candidate == bundle / WEIGHTS_PATH and (bundle / METADATA_PATH).is_file()
        if is_bundle_weights and "sigmadice" in read_json(bundle / METADATA_PATH):
            return weights_path, bundle
    return weights_path, None


def _read_tensors(path: Path) -> dict[str, torch.Tensor]:
    content = read_state_dict(path)
    items = content.items() if isinstance(content, Mapping) else ()
    tensors = {str(name): value for name, value in items if isinstance(value, torch.Tensor)}
    for prefix in WRAPPER_PREFIXES:
        consume_prefix_in_state_dict_if_present(tensors, prefix)
    return tensors


def _describe_transfer(report: TransferReport, plan: Plan) -> list[str]:
    names_by_title = {
        "Loaded by class": report.loaded_by_class,
        "Not loaded": report.initialized,
        "Not in the network": report.unused,
        "Matched classes": report.classes,
        "New classes": [name for name in plan.classes if name not in report.classes],
    }
    lines = [f"{title} ({len(names)}): {format_name_list(names)}" for title, names in names_by_title.items() if names]
    return [f"Loaded whole: {len(report.loaded)} tensors, which the bundle's {METADATA_PATH} will list", *lines]
