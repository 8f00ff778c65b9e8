"""The UNet of the `unet` bundle."""

from collections.abc import Sequence

import torch
from monai.networks.layers import Conv, Norm
from torch import nn

# Foreground logits start at minus this value. Starting from "mostly background" saves the first steps of training.
PRIOR_LOGIT = 2.0
DROPOUT_LEVEL_COUNT = 2


class UNet(nn.Module):
    """A U-Net with strided and transposed convolutions, and batch norm, which can be folded away at inference.

    Args:
        spatial_dims: 2 or 3.
        in_channels: the image's channel count.
        out_channels: the logits' channel count. Under softmax, channel 0 is the background.
        features: the channel count of each level.
        strides: the stride along each axis from each level to the next. Input sizes must be multiples of their product.
        dropout: the rate on the two deepest levels. On the fine levels dropout would blur small lesions, and leave
            no deterministic layers for the passes to share.
        activation: "sigmoid" or "softmax". By default sigmoid for one output channel, and softmax for more.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        features: Sequence[int],
        strides: Sequence[Sequence[int]],
        dropout: float = 0.4,
        activation: str | None = None,
    ) -> None:
        super().__init__()
        dropout_levels = get_dropout_levels(len(features))

        def build_dropout(level: int) -> list[nn.Module]:
            return [nn.Dropout(dropout)] if dropout and level in dropout_levels else []

        input_channels = [in_channels, *features]
        input_strides = [[1] * spatial_dims, *strides]
        self.encoder = nn.ModuleList(
            nn.Sequential(
                *build_convolution_layers(spatial_dims, input_channels[level], channels, stride),
                *build_convolution_layers(spatial_dims, channels, channels),
                *build_dropout(level),
            )
            for level, (channels, stride) in enumerate(zip(features, input_strides, strict=False))
        )
        self.decoder = nn.ModuleList()
        for level in reversed(range(len(strides))):
            channels = features[level]
            upsample = Conv[Conv.CONVTRANS, spatial_dims](features[level + 1], channels, strides[level], strides[level])
            layers = build_convolution_layers(spatial_dims, 2 * channels, channels) + build_dropout(level)
            self.decoder.append(_DecoderBlock(upsample, nn.Sequential(*layers)))
        self.head = Conv[Conv.CONV, spatial_dims](features[0], out_channels, 1)
        initialize_output_bias(self.head.bias, activation)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Segment a batch.

        Args:
            x: (batch, in_channels, *spatial).

        Returns:
            Logits of (batch, out_channels, *spatial).
        """
        skips = []
        for encoder_block in self.encoder:
            x = encoder_block(x)
            skips.append(x)
        skips.pop()
        for decoder_block in self.decoder:
            x = decoder_block(x, skips.pop())
        return self.head(x)


def get_dropout_levels(level_count: int) -> range:
    """Select the levels that have dropout.

    Args:
        level_count: the network's number of levels.

    Returns:
        The indices of the `DROPOUT_LEVEL_COUNT` deepest levels, without the finest, which is 0.
    """
    return range(max(level_count - DROPOUT_LEVEL_COUNT, 1), level_count)


def initialize_output_bias(bias: torch.Tensor, activation: str | None) -> None:
    """Start each foreground logit at `-PRIOR_LOGIT`, and the background's at 0.

    Args:
        bias: the last layer's bias, (channel,). It is modified.
        activation: "sigmoid", "softmax", or None for softmax if there are several channels.
    """
    nn.init.constant_(bias, -PRIOR_LOGIT)
    if activation == "softmax" or (activation is None and len(bias) > 1):
        nn.init.zeros_(bias[:1])


def build_convolution_layers(
    spatial_dims: int, in_channels: int, out_channels: int, stride: Sequence[int] | int = 1
) -> list[nn.Module]:
    """Build a padded convolution of size 3, batch norm and ReLU.

    Args:
        spatial_dims: 2 or 3.
        in_channels: the input's channel count.
        out_channels: the output's channel count.
        stride: the convolution's stride.

    Returns:
        The three layers.
    """
    convolution = Conv[Conv.CONV, spatial_dims](in_channels, out_channels, 3, stride, padding=1, bias=False)
    return [convolution, *build_norm_activation(spatial_dims, out_channels)]


def build_norm_activation(spatial_dims: int, channels: int) -> list[nn.Module]:
    """Build the layers that follow a convolution.

    Args:
        spatial_dims: 2 or 3.
        channels: the convolution's output channel count.

    Returns:
        A batch norm and an in-place ReLU.
    """
    return [Norm[Norm.BATCH, spatial_dims](channels), nn.ReLU(inplace=True)]


class _DecoderBlock(nn.Module):
    def __init__(self, upsample: nn.Module, block: nn.Module) -> None:
        super().__init__()
        self.upsample = upsample
        self.block = block

    def forward(self, x: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        return self.block(torch.cat([skip, self.upsample(x)], 1))
