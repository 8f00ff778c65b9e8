"""A convolution that is conditioned on the SDE's time."""

import torch
from monai.networks.layers import Conv
from torch import nn


class TimeConvolution(nn.Module):
    """A zero-padded convolution of size 3 over the input and one more channel, which is `time` everywhere.

    That channel is never allocated. Its contribution is the same for every image: at each voxel, `time` times the sum
    of its kernel weights that fall inside the image.

    Args:
        spatial_dims: 2 or 3.
        in_channels: the input's channel count, without the time channel.
        out_channels: the output's channel count.
        time: the value of the time channel.
        bias: whether the convolution has a bias.
    """

    def __init__(self, spatial_dims: int, in_channels: int, out_channels: int, time: float, bias: bool = False) -> None:
        super().__init__()
        self.convolution = Conv[Conv.CONV, spatial_dims](in_channels, out_channels, 3, padding=1, bias=bias)
        fan_in = (in_channels + 1) * 3**spatial_dims
        self.time_channel = _TimeChannel(spatial_dims, out_channels, time, initial_bound=fan_in**-0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Apply the convolution.

        Args:
            x: (batch, in_channels, *spatial).

        Returns:
            (batch, out_channels, *spatial).
        """
        return self.time_channel(self.convolution(x))


class _TimeChannel(nn.Module):
    """Adds the time channel's contribution to a convolution's output, in place. `weight` is (kernel voxel, channel)."""

    def __init__(self, spatial_dims: int, channels: int, time: float, initial_bound: float) -> None:
        super().__init__()
        self.time = time
        self.weight = nn.Parameter(torch.empty(3**spatial_dims, channels).uniform_(-initial_bound, initial_bound))

    def forward(self, output: torch.Tensor) -> torch.Tensor:
        contribution = self.time * self.weight[None]
        for size in output.shape[2:]:  # Each iteration replaces one kernel axis by the image's axis.
            positions = torch.arange(size, device=output.device)[:, None] + torch.arange(-1, 2, device=output.device)
            is_inside = ((positions >= 0) & (positions < size)).to(contribution.dtype)
            contribution = (is_inside @ contribution.reshape(len(contribution), 3, -1)).flatten(0, 1)
        contribution = contribution.reshape([1] + list(output.shape[2:]) + [-1]).movedim(-1, 1)
        return output.add_(contribution.to(output.dtype))
