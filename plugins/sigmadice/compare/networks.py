"""The networks that the compared methods train."""

from dataclasses import dataclass
from typing import Any

# The paper preset's channel counts, reduced to the `small` capacity.
REDUCED_PAPER_FEATURES = (8, 16, 32, 64, 128)


@dataclass(frozen=True)
class NetworkTemplate:
    """How to train one of the networks.

    Attributes:
        bundle_name: the built-in bundle.
        train_settings: the settings that select this network, which override the user's.
    """

    bundle_name: str
    train_settings: dict[str, Any]


# By `Method.network`.
NETWORK_TEMPLATES = {
    "unet": NetworkTemplate("unet", {"dropout": 0}),
    "dropout": NetworkTemplate("unet", {}),
    "ensemble": NetworkTemplate("unet", {"dropout": 0}),
    "sde": NetworkTemplate("sde_unet", {"preset": "default"}),
    "sde_paper": NetworkTemplate("sde_unet", {"preset": "paper"}),
}
