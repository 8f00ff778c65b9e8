"""The networks and inputs of the sampling benchmark."""

from collections.abc import Callable
from dataclasses import dataclass

from monai.inferers import Inferer, SimpleInferer, SlidingWindowInferer
from monai.networks import nets
from torch import nn

from sigmadice.networks import SDEUNet, UNet

DROPOUT = 0.4


def create_monai_unet(spatial_dims: int, norm: str) -> nn.Module:
    """Create MONAI's five-level residual UNet with two output channels."""
    channels = (16, 32, 64, 128, 256)
    return nets.UNet(spatial_dims, 1, 2, channels, (2, 2, 2, 2), num_res_units=2, norm=norm, dropout=DROPOUT)


# The spatial dimensions and the constructor of each network.
NETWORKS: dict[str, tuple[int, Callable[[], nn.Module]]] = {
    "UNet 2D, batch norm": (2, lambda: create_monai_unet(2, "batch")),
    "UNet 2D, instance norm": (2, lambda: create_monai_unet(2, "instance")),
    "UNet 3D, batch norm": (3, lambda: create_monai_unet(3, "batch")),
    "UNet 3D, instance norm": (3, lambda: create_monai_unet(3, "instance")),
    "BasicUNet 2D": (2, lambda: nets.BasicUNet(2, 1, 2, dropout=DROPOUT)),
    "SegResNet 3D": (3, lambda: nets.SegResNet(3, 8, 1, 2, dropout_prob=DROPOUT)),
    "DynUNet 2D": (
        2,
        lambda: nets.DynUNet(2, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, [16, 32, 64, 128], dropout=DROPOUT),
    ),
    "unet bundle 2D": (2, lambda: UNet(2, 1, 1, (8, 16, 32, 64, 128), [(2, 2)] * 4, DROPOUT)),
    "sde_unet bundle 2D": (2, lambda: SDEUNet(2, 1, 1)),
}


@dataclass(frozen=True)
class InputSpecification:
    """A named batch `shape`, (batch, channel, *spatial), and the `inferer` that processes it."""

    name: str
    shape: tuple[int, ...]
    inferer: Inferer


def list_inputs(spatial_dims: int) -> list[InputSpecification]:
    """Return a batch of small images, one large image, and one image for sliding windows."""
    small_shape, large_shape, tiled_shape, window_shape = {
        2: ((16, 1, 64, 64), (1, 1, 512, 512), (1, 1, 330, 290), (192, 192)),
        3: ((4, 1, 32, 48, 32), (1, 1, 96, 96, 96), (1, 1, 100, 90, 56), (64, 64, 64)),
    }[spatial_dims]
    return [
        InputSpecification("small", small_shape, SimpleInferer()),
        InputSpecification("large", large_shape, SimpleInferer()),
        InputSpecification("windows", tiled_shape, SlidingWindowInferer(window_shape, 2)),
    ]
