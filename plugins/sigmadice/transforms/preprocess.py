"""The preprocessing of a trained bundle, as invertible MONAI transforms."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import InvertibleTransform, MapTransform

from sigmadice.data.geometry.image import Image
from sigmadice.data.geometry.resampling import Grid, resample
from sigmadice.data.plan import Plan
from sigmadice.tensors import get_affine, strip_metadata


class Preprocess(InvertibleTransform):
    """Reorients, resamples and normalises an image.

    Args:
        plan: The target voxel size and the intensity normalisation.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        """Return `image`, (channel, *spatial), as a `MetaTensor` on the network's grid."""
        affine = get_affine(image)
        in_mm = getattr(image, "meta", {}).get("in_mm", not np.array_equal(affine, np.eye(4)))
        preprocessed = self.plan.preprocess_image(Image(strip_metadata(image).cpu().numpy(), affine, in_mm))
        result = _create_meta_tensor(preprocessed.array, preprocessed.affine, template=image)
        self.push_transform(result, orig_size=image.shape[1:], extra_info={"affine": affine})
        return result

    def inverse(self, image: torch.Tensor) -> torch.Tensor:
        """Resample a map to the original grid. Its values are not rescaled.

        Args:
            image: A `MetaTensor` on the network's grid, with the applied operations of the preprocessed image.

        Returns:
            A `MetaTensor`, (channel, *original spatial size).
        """
        operation = self.pop_transform(image)
        network_grid = Grid(image.shape[1:], get_affine(image))
        original_grid = Grid(tuple(map(int, operation["orig_size"])), np.asarray(operation["extra_info"]["affine"]))
        array = resample(strip_metadata(image).cpu().numpy(), network_grid, original_grid, linear=True)
        return _create_meta_tensor(np.ascontiguousarray(array), original_grid.affine, template=image)

    def get_fingerprint_settings(self) -> dict[str, Any]:
        """List the settings that determine the output.

        Returns:
            The settings, under the keys that calibrations store.
        """
        return {"plan": self.plan}


def _create_meta_tensor(array: np.ndarray, affine: np.ndarray, template: torch.Tensor) -> MetaTensor:
    meta = {**getattr(template, "meta", {}), "affine": torch.from_numpy(affine)}
    return MetaTensor(array, meta=meta, applied_operations=list(getattr(template, "applied_operations", [])))


class Preprocessd(MapTransform, InvertibleTransform):
    """Dictionary-based version of `Preprocess`.

    Args:
        keys: The keys of the images to transform.
        plan: The target voxel size and the intensity normalisation.
        allow_missing_keys: Whether to skip a missing key instead of raising `KeyError`.
    """

    def __init__(self, keys: KeysCollection, plan: Plan, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.preprocess = Preprocess(plan)

    def __call__(self, data: Mapping[Hashable, torch.Tensor]) -> dict[Hashable, torch.Tensor]:
        """Return a copy of `data` with the images at `keys` on the network's grid."""
        return {**data, **{key: self.preprocess(data[key]) for key in self.key_iterator(data)}}

    def inverse(self, data: Mapping[Hashable, torch.Tensor]) -> dict[Hashable, torch.Tensor]:
        """Apply `Preprocess.inverse` to the maps at `keys`.

        Args:
            data: One case's items.

        Returns:
            A copy of `data` with those maps on their original grids.
        """
        return {**data, **{key: self.preprocess.inverse(data[key]) for key in self.key_iterator(data)}}

    def get_fingerprint_settings(self) -> dict[str, Any]:
        """List the settings that determine the output.

        Returns:
            The settings, under the keys that calibrations store.
        """
        return {"keys": self.keys, "plan": self.preprocess.plan}
