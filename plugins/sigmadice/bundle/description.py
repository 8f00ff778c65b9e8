"""Plain descriptions of what a train config trained, for the model card and a study's methods text."""

from typing import Any

import torch
from monai.bundle import ConfigParser
from monai.optimizers import WarmupCosineSchedule
from torch import nn

from sigmadice.bundle.batches import Batches
from sigmadice.bundle.network_definition import NETWORK_ID
from sigmadice.data.plan import Plan
from sigmadice.networks import DiceCrossEntropy, SDELoss, SDEUNet
from sigmadice.networks.planned import SWINUNETR_DROPOUT_BLOCKS
from sigmadice.networks.unet import get_dropout_levels

# By the class's name: the network, and its normalisation.
NETWORK_TITLES = {
    "UNet": ("a U-Net", "batch"),
    "SegResNet": ("MONAI's SegResNet", "group"),
    "DynUNet": ("MONAI's DynUNet", "instance"),
    "SwinUNETR": ("MONAI's SwinUNETR", "layer and instance"),
    "SDEUNet": ("an SDE U-Net", "batch"),
}
PLANNED_NETWORK_TARGETS = tuple(f"sigmadice.networks.{name}" for name in ("create_network", "UNet", "SDEUNet"))
DICE_CROSS_ENTROPY_TITLE = "cross-entropy plus soft Dice"


def describe_training(parser: ConfigParser, network: nn.Module, plan: Plan) -> dict[str, str]:
    """Describe the components of a training. Of one that the user has replaced, only the class is named.

    Args:
        parser: the train config, after its trainer has run.
        network: the trained network.
        plan: its plan.

    Returns:
        Phrases under "network" and "dropout" and, if the config has `train::trainer`, under "loss", "optimizer" and
        "augmentation".
    """
    is_planned = _is_planned_network(parser.get()[NETWORK_ID]) if NETWORK_ID in parser else False
    description = {
        "network": _describe_network(network, plan, is_planned),
        "dropout": _describe_dropout(network, plan, is_planned),
    }
    if "train::trainer" not in parser:
        return description
    trainer = parser.get_parsed_content("train::trainer")
    scheduler = parser.get_parsed_content("lr_scheduler") if "lr_scheduler" in parser else None
    return description | {
        "loss": _describe_loss(trainer.loss_function, network),
        "optimizer": _describe_optimizer(trainer.optimizer, scheduler),
        "augmentation": _describe_augmentation(trainer.data_loader),
    }


def _is_planned_network(definition: Any) -> bool:
    return (
        isinstance(definition, dict)
        and definition.get("_target_") in PLANNED_NETWORK_TARGETS
        and definition.get("features") == "$@plan.features"
    )


def _describe_network(network: nn.Module, plan: Plan, is_planned: bool) -> str:
    size = f"{sum(parameter.numel() for parameter in network.parameters()) / 1e6:.3g} M parameters"
    if not is_planned:
        return f"{type(network).__name__} with {size}"
    title, normalization = NETWORK_TITLES[type(network).__name__]
    if isinstance(network, SDEUNet):
        title += f" ({'paper' if network.outlines is None else 'default'} preset)"
    levels = f"{len(plan.features)} levels of {min(plan.features)} to {max(plan.features)} channels"
    return f"{title} in {plan.spatial_dims}D with {levels}, {normalization} normalisation and {size}"


def _describe_dropout(network: nn.Module, plan: Plan, is_planned: bool) -> str:
    if not is_planned:
        return f"as {type(network).__name__} defines it"
    rates = [layer.p for layer in network.modules() if isinstance(layer, nn.Dropout) and layer.p]
    if not rates:
        return "none"
    if type(network).__name__ == "SwinUNETR":
        return f"rate {rates[0]:g} in the {len(SWINUNETR_DROPOUT_BLOCKS)} deepest decoder blocks"
    level_count = len(get_dropout_levels(len(plan.features)))
    return f"rate {rates[0]:g} at the {'deepest level' if level_count == 1 else f'{level_count} deepest levels'}"


def _describe_loss(loss: object, network: nn.Module) -> str:
    if type(loss) not in (DiceCrossEntropy, SDELoss):
        return type(loss).__name__
    if type(loss) is DiceCrossEntropy or network.outlines is None:
        return DICE_CROSS_ENTROPY_TITLE
    return (
        f"{DICE_CROSS_ENTROPY_TITLE}, with the energy score of sampled masks, the cross-entropy of each class's "
        "presence, and the KL divergence of the random weights"
    )


def _describe_optimizer(optimizer: torch.optim.Optimizer, scheduler: object) -> str:
    titles = {"lr": "learning rate", "weight_decay": "weight decay"}
    parts = [
        f"{title} {float(optimizer.defaults[key]):g}" for key, title in titles.items() if key in optimizer.defaults
    ]
    if type(scheduler) is WarmupCosineSchedule:
        parts.append(f"a cosine schedule after {scheduler.warmup_steps} warm-up steps")
    elif scheduler is not None:
        parts.append(f"the schedule {type(scheduler).__name__}")
    return f"{type(optimizer).__name__} with {', '.join(parts)}" if parts else type(optimizer).__name__


def _describe_augmentation(batches: object) -> str:
    if type(batches) is not Batches:
        return f"as {type(batches).__name__} defines it"
    axis_count = len(batches.mirror_axes)
    mirroring = f"mirroring along {axis_count} of {batches.plan.spatial_dims} axes, " if axis_count else ""
    return f"random rotation, zoom and shift of half of the patches, {mirroring}contrast, brightness and noise"
