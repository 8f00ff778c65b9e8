"""The networks that `network_name` selects, built from a plan.

MONAI's own dropout arguments act on the finest level, and in DynUNet on the logits too, where dropout erodes the mask
and leaves no deterministic layers for the passes to share. So dropout layers are inserted at the coarse levels. They
have no parameters, and the state-dict keys stay MONAI's.
"""

import math
from collections.abc import Sequence
from typing import Any

from monai.networks.nets import DynUNet, SegResNet, SwinUNETR
from torch import nn

from sigmadice.errors import InputError, format_unknown_name_error
from sigmadice.networks.unet import UNet, get_dropout_levels, initialize_output_bias

SEGRESNET_BLOCK_COUNTS = (1, 2, 2, 4, 4, 4, 4, 4)
SEGRESNET_GROUP_COUNT = 8
# SwinUNETR's two deepest levels have one or a few voxels in a small patch, and the output hardly depends on them.
SWINUNETR_DROPOUT_BLOCKS = ("decoder5", "decoder4", "decoder3")

Strides = Sequence[Sequence[int]]


def create_network(
    name: str,
    spatial_dims: int,
    in_channels: int,
    out_channels: int,
    features: Sequence[int],
    strides: Strides,
    dropout: float,
    activation: str | None = None,
) -> nn.Module:
    """Build an untrained network.

    Args:
        name: "unet", "segresnet", "dynunet" or "swinunetr".
        spatial_dims: 2 or 3.
        in_channels: the image's channel count.
        out_channels: the logits' channel count.
        features: the channel count of each level, from a plan for the same `name`.
        strides: the stride along each axis from each level to the next, from that plan.
        dropout: the rate of the dropout layers.
        activation: "sigmoid" or "softmax". By default sigmoid for one output channel, and softmax for more.

    Returns:
        Our `UNet`, or an instance of MONAI's class.

    Raises:
        InputError: if `name` is unknown.
    """
    if name == "unet":
        return UNet(spatial_dims, in_channels, out_channels, features, strides, dropout, activation)
    if name not in _BUILDERS:
        raise InputError(format_unknown_name_error("network_name", name, ["unet", *_BUILDERS]))
    arguments = {"spatial_dims": spatial_dims, "in_channels": in_channels, "out_channels": out_channels}
    network, output_layer, dropout_hosts = _BUILDERS[name](arguments, features, strides)
    initialize_output_bias(output_layer.bias, activation)
    if dropout:
        for sequence in dropout_hosts:
            sequence.add_module("dropout", nn.Dropout(dropout))
    return network


# Each builder returns the network, its last convolution, and the `nn.Sequential`s to which dropout is appended.
_BuiltNetwork = tuple[nn.Module, Any, list[Any]]


def _build_segresnet(arguments: dict[str, Any], features: Sequence[int], strides: Strides) -> _BuiltNetwork:
    network: Any = SegResNet(
        **arguments,
        init_filters=features[0],
        norm=("GROUP", {"num_groups": math.gcd(features[0], SEGRESNET_GROUP_COUNT)}),
        blocks_down=SEGRESNET_BLOCK_COUNTS[: len(features)],
        blocks_up=(1,) * len(strides),
    )
    return network, network.conv_final[-1].conv, _select_dropout_blocks(network.down_layers, network.up_layers)


def _build_dynunet(arguments: dict[str, Any], features: Sequence[int], strides: Strides) -> _BuiltNetwork:
    network: Any = DynUNet(
        **arguments,
        kernel_size=[3] * len(features),
        strides=[(1,) * arguments["spatial_dims"], *strides],
        upsample_kernel_size=strides,
        filters=features,
    )
    encoder = [network.input_block, *network.downsamples, network.bottleneck]
    blocks = _select_dropout_blocks(encoder, [upsample.conv_block for upsample in network.upsamples])
    return network, network.output_block.conv.conv, [block.conv2 for block in blocks]


def _build_swinunetr(arguments: dict[str, Any], features: Sequence[int], strides: Strides) -> _BuiltNetwork:
    network: Any = SwinUNETR(**arguments, feature_size=features[0])
    blocks = [getattr(network, name).conv_block for name in SWINUNETR_DROPOUT_BLOCKS]
    # The residual branch has dropout too, since the input would otherwise bypass it.
    return network, network.out.conv.conv, [layer for block in blocks for layer in (block.conv2, block.conv3)]


def _select_dropout_blocks(encoder: Sequence[Any], decoder: Sequence[Any]) -> list[Any]:
    """Return the blocks at the dropout levels. `encoder` starts at the finest level, and `decoder` ends there."""
    levels = get_dropout_levels(len(encoder))
    return [encoder[level] for level in levels] + [decoder[-1 - level] for level in levels if level < len(decoder)]


_BUILDERS = {"segresnet": _build_segresnet, "dynunet": _build_dynunet, "swinunetr": _build_swinunetr}
