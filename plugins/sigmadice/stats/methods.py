"""The uncertainty methods that a comparison can include: the network that each one trains, and how it is sampled."""

from dataclasses import dataclass
from typing import Any

# The file in a comparison's output directory that records its settings.
COMPARISON_FILENAME = "comparison.json"

# A run needs at least two passes, so the plain UNet takes two passes of an augmentation that changes nothing.
_IDENTITY_SAMPLER = {
    "_target_": "sigmadice.sampling.sampler.Sampler",
    "tta": {
        "_target_": "sigmadice.sampling.augmentation.Augmentation",
        **dict.fromkeys(("rotation", "zoom", "shift", "contrast", "brightness", "noise"), 0.0),
    },
}


@dataclass(frozen=True)
class Method:
    """One uncertainty method.

    Attributes:
        title: the name that reports show.
        network: the name of the network to train. Methods with the same `network` share their weights.
        sampler: the bundle's `sampler` setting: a name, or a MONAI component config.
        confidence: the column of results.csv that ranks cases; higher is more confident.
    """

    title: str
    network: str
    sampler: Any
    confidence: str = "agreement"

    @property
    def is_random(self) -> bool:
        """Whether the passes of this method differ from each other."""
        return self.sampler != _IDENTITY_SAMPLER


METHODS = {
    "unet": Method("Plain UNet", "unet", _IDENTITY_SAMPLER, confidence="soft_dice"),
    "dropout": Method("MC dropout", "dropout", "dropout"),
    "tta": Method("Test-time augmentation", "unet", "tta"),
    "ensemble": Method("Deep ensemble", "ensemble", "ensemble"),
    "sde": Method("SDE U-Net", "sde", "sde"),
    "sde_paper": Method("SDE U-Net, paper preset", "sde_paper", "sde"),
}
