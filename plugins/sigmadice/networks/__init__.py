"""Networks and losses."""

from sigmadice.networks.losses import DiceCrossEntropy
from sigmadice.networks.planned import create_network
from sigmadice.networks.sde_loss import SDELoss
from sigmadice.networks.sde_unet import SDEUNet
from sigmadice.networks.unet import UNet

__all__ = ["DiceCrossEntropy", "SDELoss", "SDEUNet", "UNet", "create_network"]
