"""Positioning the fixed-size window around a lesion, for the `crop` setting."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from sigmadice.data.cases import Case
from sigmadice.errors import InputError

# A voxel range for each spatial axis.
Box = tuple[slice, ...]

# Of the window's width. With every lesion centred, a network could score well by marking the centre.
_MAX_OFFSET_FRACTION = 3 / 16


def find_lesion_boxes(label: np.ndarray) -> list[Box]:
    """Find the connected components of a label. Voxels that share a corner are connected.

    Args:
        label: (x, y[, z]); every non-zero value is foreground.

    Returns:
        The bounding box of each component.
    """
    components, _ = ndimage.label(label, np.ones((3,) * label.ndim))
    return ndimage.find_objects(components)


def fits_in_crop(lesion_box: Box, crop_size: int) -> bool:
    """Test whether a window can contain a lesion.

    Args:
        lesion_box: the lesion's bounding box.
        crop_size: the window's side in voxels.

    Returns:
        Whether no side of `lesion_box` exceeds `crop_size`.
    """
    return all(extent.stop - extent.start <= crop_size for extent in lesion_box)


def is_inside_image(location: Sequence[float], shape: Sequence[int]) -> bool:
    """Test whether a location is inside an image.

    Args:
        location: voxel coordinates, (x, y[, z]).
        shape: the image's spatial shape.

    Returns:
        Whether 0 <= coordinate < size on each axis that both have.
    """
    return all(0 <= coordinate < size for coordinate, size in zip(location, shape, strict=False))


def sample_offset_window(
    lesion_box: Box | None, shape: tuple[int, ...], crop_size: int, rng: np.random.Generator
) -> Box:
    """Draw a window that contains a lesion, off centre at random.

    Args:
        lesion_box: the lesion's bounding box; None for a window anywhere in the image.
        shape: the image's spatial shape.
        crop_size: the window's side in voxels.
        rng: the source of the offset.

    Returns:
        The window, which may extend beyond the image; or the whole image, if that is no larger.
    """
    if lesion_box is None:
        return _create_window([rng.integers(max(size - crop_size, 0) + 1) for size in shape], shape, crop_size)
    max_offset = int(crop_size * _MAX_OFFSET_FRACTION)
    starts = []
    for extent in lesion_box:
        centred_start = (extent.start + extent.stop - crop_size) // 2
        min_start = max(centred_start - max_offset, extent.stop - crop_size)
        max_start = min(centred_start + max_offset, extent.start)
        starts.append(rng.integers(min_start, max_start + 1))
    return _create_window(starts, shape, crop_size)


def get_location_window(case: Case, shape: tuple[int, ...], crop_size: int) -> Box:
    """Centre a window on the location that a case gives.

    Args:
        case: its `location` is the centre.
        shape: the image's spatial shape.
        crop_size: the window's side in voxels.

    Returns:
        The window, which may extend beyond the image; or the whole image, if that is no larger.

    Raises:
        InputError: if the location is outside the image, or is missing for an image larger than the window.
    """
    path = case.image.paths[0]
    shape_text = " x ".join(map(str, shape))
    if case.location is None:
        if max(shape) > crop_size:
            raise InputError(
                f"{path}: is {shape_text}, but this bundle needs the lesion's location: "
                f"give windows of {crop_size} voxels a side, or {', '.join('xyz'[: len(shape)])} columns in cases.csv"
            )
        return _create_window([0] * len(shape), shape, crop_size)
    if len(case.location) != len(shape) or not is_inside_image(case.location, shape):
        raise InputError(f"{path}: the location {case.location} is not a voxel of this {shape_text} image")
    return _create_window([round(coordinate) - crop_size // 2 for coordinate in case.location], shape, crop_size)


def _create_window(starts: Sequence[int | np.integer], shape: tuple[int, ...], crop_size: int) -> Box:
    """The window is not shifted into the image, because that would move a lesion at the edge far off centre."""
    if max(shape) <= crop_size:
        return tuple(slice(0, size) for size in shape)
    return tuple(slice(int(start), int(start) + crop_size) for start in starts)
