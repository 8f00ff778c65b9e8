"""Copying pretrained tensors into a network whose classes may differ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from sigmadice.data.plan import Plan
from sigmadice.data.structures import normalize_structure_name
from sigmadice.errors import InputError
from sigmadice.networks.sde_unet import SDEUNet

# The first axis of their weight is the output channel.
ROW_LAYER_TYPES = (nn.Conv2d, nn.Conv3d, nn.Linear)


@dataclass(frozen=True)
class TransferReport:
    """What was done with each tensor, by its state-dict key.

    Attributes:
        loaded: the network's tensors that were copied whole.
        loaded_by_class: those of its output layers, in which the rows of `classes` were copied.
        initialized: those that keep their initial values.
        unused: the pretrained tensors that the network lacks.
        classes: the network's classes that the pretrained model has too.
    """

    loaded: list[str]
    loaded_by_class: list[str]
    initialized: list[str]
    unused: list[str]
    classes: list[str]


def transfer_weights(
    network: nn.Module, plan: Plan, source: Mapping[str, torch.Tensor], source_plan: Plan | None
) -> TransferReport:
    """Copy each tensor of the same name, and in the output layers the rows of each class of the same name.

    Args:
        network: the untrained network.
        plan: its plan.
        source: the pretrained state dict.
        source_plan: the pretrained model's plan. Without one its classes are unknown, and no output layer is copied.

    Returns:
        The report.

    Raises:
        InputError: if a tensor outside the output layers has another shape, or the first layer is missing.
    """
    # Unrelated networks can share a few names, and later layers are of no use without the first.
    if (first_name := next(network.named_parameters())[0]) not in source:
        raise InputError(f"it has no tensor {first_name}, the network's first")
    state = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    output_layers = _find_output_layers(network, plan)
    class_pairs = _pair_classes(plan, source_plan) if source_plan else []
    has_same_channels = source_plan is not None and _list_channels(source_plan) == _list_channels(plan)
    loaded = []
    loaded_by_class = []
    for name, tensor in state.items():
        if name not in source:
            continue
        layer = output_layers.get(name.rpartition(".")[0])
        if layer is None and tensor.shape != source[name].shape:
            raise InputError(f"{name} has shape {list(source[name].shape)}, but the network's is {list(tensor.shape)}")
        if layer is None or (has_same_channels and tensor.shape == source[name].shape):
            state[name] = source[name]
            loaded.append(name)
        elif source_plan and class_pairs and isinstance(layer, ROW_LAYER_TYPES):
            # The SDE U-Net's own head has no rows for the background, whose logit is always 0.
            has_background = not (isinstance(network, SDEUNet) and network.outlines is not None)
            if _copy_class_rows(tensor, plan, source[name], source_plan, class_pairs, has_background):
                loaded_by_class.append(name)
    network.load_state_dict(state)
    has_output_rows = loaded_by_class or any(name.rpartition(".")[0] in output_layers for name in loaded)
    return TransferReport(
        loaded=loaded,
        loaded_by_class=loaded_by_class,
        initialized=[name for name in state if name not in {*loaded, *loaded_by_class}],
        unused=[name for name in source if name not in state],
        classes=[list(plan.classes)[index] for index, _ in class_pairs] if has_output_rows else [],
    )


def _find_output_layers(network: nn.Module, plan: Plan) -> dict[str, nn.Module]:
    """Return the layers that have rows for each class, by name. In an unknown network it is the last one called."""
    names = {layer: name for name, layer in network.named_modules()}
    if isinstance(network, SDEUNet) and network.outlines is not None:
        return {names[layer]: layer for layer in (network.outlines.maps, network.outlines.presence[-1])}
    called_layers: list[nn.Module] = []
    hooks = [
        layer.register_forward_pre_hook(lambda layer, _: called_layers.append(layer))
        for layer in names
        if list(layer.parameters(recurse=False))
    ]
    was_training = network.training
    try:
        with torch.no_grad():
            network.eval()(torch.zeros(1, plan.in_channels, *plan.patch_size).to(next(network.parameters())))
    finally:
        network.train(was_training)
        for hook in hooks:
            hook.remove()
    return {names[called_layers[-1]]: called_layers[-1]}


def _list_channels(plan: Plan) -> list[str]:
    """Return the activation, and then the normalised class names."""
    return [plan.activation, *map(normalize_structure_name, plan.classes)]


def _pair_classes(plan: Plan, source_plan: Plan) -> list[tuple[int, int]]:
    """Return (class index, source class index) for each name that is equal, or else has one normalised match."""
    source_names = list(source_plan.classes)
    pairs = []
    for index, name in enumerate(plan.classes):
        key = normalize_structure_name(name)
        similar_names = [other for other in source_names if normalize_structure_name(other) == key]
        matches = [name] if name in source_names else similar_names
        if len(matches) == 1:
            pairs.append((index, source_names.index(matches[0])))
    return pairs


def _copy_class_rows(
    target: torch.Tensor,
    plan: Plan,
    source: torch.Tensor,
    source_plan: Plan,
    class_pairs: Sequence[tuple[int, int]],
    has_background: bool,
) -> bool:
    """Copy rows so that each paired class keeps its logit relative to the background. Return whether they fit.

    A tensor's first axis is (block, channel), where only the SDE U-Net's head has more than one block.
    """
    target_offset = int(has_background and plan.activation == "softmax")
    source_offset = int(has_background and source_plan.activation == "softmax")
    target_channel_count = target_offset + len(plan.classes)
    source_channel_count = source_offset + len(source_plan.classes)
    block_count, remainder = divmod(len(target), target_channel_count)
    if remainder or source.shape != (block_count * source_channel_count, *target.shape[1:]):
        return False
    target_rows = target.unflatten(0, (block_count, -1))
    source_rows = source.to(target).unflatten(0, (block_count, -1))
    if source_offset:
        source_rows = source_rows - source_rows[:, :1]
    if target_offset:
        target_rows[:, 0] = 0
    for index, source_index in class_pairs:
        target_rows[:, target_offset + index] = source_rows[:, source_offset + source_index]
    return True
