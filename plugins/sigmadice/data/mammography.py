"""Cropping, orienting and windowing mammograms, so that patient and synthetic images have one presentation."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from sigmadice.data.geometry.image import Image

__all__ = ["BreastView", "find_breast"]

# The breast is located on a subsampled image whose longer side has at least this many pixels.
_SEARCH_SIZE = 256
_AIR_AND_TISSUE_PERCENTILES = (2, 98)
# From air (0) to dense tissue (1): above a compression paddle's shadow, and below fat.
_TISSUE_THRESHOLD = 0.12
# Of the breast's extent. It includes the thin rim that is nearly as dark as air.
_MARGIN_FRACTION = 0.06
# An image with more tissue than this is a patch, which has no chest wall.
_MAX_TISSUE_FRACTION = 0.9
_WINDOW_PERCENTILES = (1.0, 99.9)


@dataclass(frozen=True)
class BreastView:
    """A transform that puts the chest wall at x = 0. The attributes are applied in order.

    Attributes:
        box: the (x, y) crop.
        transposed: whether x and y are swapped.
        mirrored: whether x is reversed.
        window: the intensities that become 0 and 1.
    """

    box: tuple[slice, ...]
    transposed: bool
    mirrored: bool
    window: tuple[float, float]

    def transform_image(self, image: Image) -> Image:
        """Apply the transform.

        Args:
            image: a mammogram, (channel, x, y).

        Returns:
            The image with intensities from 0 to 1. Its affine keeps every pixel's world position, so that maps can
            be resampled to the original grid.
        """
        array = image.array[:, *self.box]
        view_to_original = np.eye(4)
        view_to_original[:2, 3] = [extent.start for extent in self.box]
        if self.transposed:
            array = array.swapaxes(1, 2)
            view_to_original = view_to_original[:, [1, 0, 2, 3]]
        if self.mirrored:
            array = array[:, ::-1]
            view_to_original[:, 3] += view_to_original[:, 0] * (array.shape[1] - 1)
            view_to_original[:, 0] *= -1
        low, high = self.window
        array = np.clip((array - low) / (high - low or 1), 0, 1)
        return replace(image, array=array, affine=image.affine @ view_to_original)


def find_breast(image: Image) -> BreastView:
    """Locate the breast as the largest bright region, and the chest wall as the edge that it touches most.

    Only pixels are used: simulated images have no laterality, and archives mirror images without updating theirs.

    Args:
        image: a mammogram, (channel, x, y). Only the first channel is read.

    Returns:
        The transform to the standard presentation.
    """
    step = max(1, max(image.shape) // _SEARCH_SIZE)
    subsampled = image.array[0, ::step, ::step]
    breast_mask = _segment_breast(subsampled)
    bounding_box = ndimage.find_objects(breast_mask.astype(np.uint8))[0]
    cropped_mask = breast_mask[bounding_box]
    chest_wall = _find_chest_wall(cropped_mask) if breast_mask.mean() < _MAX_TISSUE_FRACTION else "left"
    margin = round(_MARGIN_FRACTION * max(cropped_mask.shape)) + 1
    box = tuple(
        slice(max(0, (extent.start - margin) * step), min(size, (extent.stop + margin) * step))
        for extent, size in zip(bounding_box, image.shape, strict=True)
    )
    low, high = np.percentile(subsampled[breast_mask], _WINDOW_PERCENTILES).tolist()
    return BreastView(
        box, transposed=chest_wall in ("top", "bottom"), mirrored=chest_wall in ("right", "bottom"), window=(low, high)
    )


def _segment_breast(pixels: np.ndarray) -> np.ndarray:
    """Return the mask of the largest bright component, or of the whole image if there is none."""
    denoised = ndimage.median_filter(pixels, size=3)
    air, tissue = np.percentile(denoised, _AIR_AND_TISSUE_PERCENTILES)
    is_tissue = denoised > air + _TISSUE_THRESHOLD * (tissue - air)
    components, component_count = ndimage.label(ndimage.minimum_filter(is_tissue, size=3))
    if not component_count:
        return np.ones(pixels.shape, bool)
    largest_component = np.bincount(components.ravel())[1:].argmax() + 1
    return components == largest_component


def _find_chest_wall(mask: np.ndarray) -> str:
    """Return the edge of the (x, y) `mask` that has the most tissue beside it."""
    # Film and padding leave an irregular gap at the chest wall, so tissue is counted over a band.
    width = max(1, min(mask.shape) // 10)
    bands = {"left": mask[:width], "right": mask[-width:], "top": mask[:, :width], "bottom": mask[:, -width:]}
    return max(bands, key=lambda edge: bands[edge].sum())
