"""Uncertainty estimation as a step of a MONAI postprocessing pipeline."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from monai.transforms import MapTransform, Transform
from torch import nn

from sigmadice.estimation import Estimator
from sigmadice.sampling.calls import Inferer
from sigmadice.tensors import copy_metadata


class Uncertainty(Transform):
    """Estimates the uncertainty of a network on one image.

    Args:
        network: The network to sample. It is not modified.
        inferer: A MONAI inferer, or None to call the network directly.
        settings: The arguments of `Estimator`: `sampler`, `passes`, `seed`, `activation` and `fast`.
    """

    def __init__(self, network: nn.Module, inferer: Inferer | None = None, **settings: Any) -> None:
        self.network = network
        self.inferer = inferer
        self.estimator = Estimator(**settings)

    def __call__(self, image: torch.Tensor, label: torch.Tensor | None = None) -> dict[str, Any]:
        """Sample the network on `image`.

        Args:
            image: (channel, *spatial).
            label: Class numbers, (1, *spatial), or one channel per output channel.

        Returns:
            `mean`, `variance`, `entropy` and `mutual_information`, with the metadata of `image` so that `Invertd` and
            `SaveImaged` accept them; and `rows`, the rows of results.csv.
        """
        labels = None if label is None else label[None]
        estimate = self.estimator(self.network, image[None], self.inferer, labels)
        maps = {name: copy_metadata(values[0], image) for name, values in estimate.maps.items()}
        return maps | {"rows": estimate.rows}


class Uncertaintyd(MapTransform):
    """Dictionary-based version of `Uncertainty`. It must precede the steps that change the label.

    Args:
        keys: The key of the image.
        network: The network to sample. It is not modified.
        label_key: The key of the label, which may be absent.
        settings: The other arguments of `Uncertainty`.
    """

    def __init__(self, keys: str, network: nn.Module, label_key: str = "label", **settings: Any) -> None:
        super().__init__(keys)
        self.label_key = label_key
        self.uncertainty = Uncertainty(network, **settings)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        """Return `data` with the items of `Uncertainty`, and with `sigma_dice`, one per class, if it has a label."""
        (image_key,) = self.keys
        label = data.get(self.label_key)
        results = self.uncertainty(data[image_key], label)
        if label is not None:
            results["sigma_dice"] = torch.tensor([row["sigma_dice"] for row in results["rows"]])
        return dict([*data.items(), *results.items()])
