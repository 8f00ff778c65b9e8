"""The component filter in the postprocessing of a trained bundle, as MONAI transforms."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from monai.config import KeysCollection
from monai.transforms import MapTransform, Transform

from sigmadice.data.plan import Plan
from sigmadice.errors import InputError
from sigmadice.sampling.components import keep_largest_component
from sigmadice.tensors import strip_metadata


class KeepLargestComponent(Transform):
    """Keeps only the largest connected component of each class in `plan.largest_component_classes`.

    Args:
        plan: The plan of a trained bundle.

    Attributes:
        channels: The network's output channels of those classes.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.channels = [plan.get_output_channel(value) for value in plan.largest_component_classes]

    def __call__(self, mask: torch.Tensor) -> torch.Tensor:
        """Filter the result of a threshold or an argmax.

        Args:
            mask: Zeros and ones, (output channel, *spatial); or under a softmax, channel indices, (1, *spatial).

        Returns:
            A filtered copy, with the metadata of `mask`.

        Raises:
            InputError: If `mask` has another shape, or holds scores.
        """
        array = strip_metadata(mask).detach().float().cpu().numpy().copy()
        is_label_map = self.plan.activation == "softmax" and len(array) == 1
        if array.ndim != self.plan.image_dims + 1 or not (is_label_map or len(array) == self.plan.out_channels):
            raise InputError(
                f"KeepLargestComponent expects the {self.plan.image_dims}D mask of one case, with a channel axis "
                f"first, but its input has shape {array.shape}"
            )
        if (array != array.round()).any():
            raise InputError("KeepLargestComponent expects a mask, but its input holds scores; put it after AsDiscrete")
        for channel in self.channels:
            layer = array if is_label_map else array[channel : channel + 1]
            keep_largest_component(layer == (channel if is_label_map else 1), layer)
        return mask.clone().copy_(torch.from_numpy(array))

    def get_fingerprint_settings(self) -> dict[str, Any]:
        """List the settings that determine the output.

        Returns:
            The settings, under the keys that calibrations store.
        """
        return {"classes": set(self.plan.largest_component_classes)}


class KeepLargestComponentd(MapTransform):
    """Dictionary-based version of `KeepLargestComponent`.

    Args:
        keys: The keys of the masks to filter.
        plan: The plan of a trained bundle.
        allow_missing_keys: Whether to skip a missing key instead of raising `KeyError`.
    """

    def __init__(self, keys: KeysCollection, plan: Plan, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.transform = KeepLargestComponent(plan)

    def __call__(self, data: Mapping[Hashable, torch.Tensor]) -> dict[Hashable, torch.Tensor]:
        """Return a copy of `data` with the masks at `keys` filtered."""
        return {**data, **{key: self.transform(data[key]) for key in self.key_iterator(data)}}

    def get_fingerprint_settings(self) -> dict[str, Any]:
        """List the settings that determine the output.

        Returns:
            The settings, under the keys that calibrations store.
        """
        return {"keys": self.keys, **self.transform.get_fingerprint_settings()}
