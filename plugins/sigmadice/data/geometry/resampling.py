"""Voxel grids, and resampling arrays between them."""

import itertools
from dataclasses import dataclass

import numpy as np
from nibabel import orientations
from scipy import ndimage

from sigmadice.data.geometry.image import Image

# In voxels: coordinates that differ by less are equal.
_TOLERANCE = 1e-3
# An axis is low-pass filtered if it is downsampled by more than this factor.
_ANTIALIASING_THRESHOLD = 1.5


@dataclass(frozen=True)
class Grid:
    """The voxel positions of a 2D or 3D array.

    Attributes:
        shape: (x, y[, z]).
        affine: 4 x 4, from voxel to world coordinates.
    """

    shape: tuple[int, ...]
    affine: np.ndarray

    @classmethod
    def from_image(cls, image: Image) -> "Grid":
        """Create the grid of an image.

        Args:
            image: the image.

        Returns:
            Its spatial shape and affine.
        """
        return cls(image.shape, image.affine)

    @property
    def spacing(self) -> np.ndarray:
        """The distance between voxel centres along each axis, in world units."""
        return np.linalg.norm(self.affine[:3, : len(self.shape)], axis=0)

    @property
    def voxel_size(self) -> float:
        """The area of a pixel or the volume of a voxel, also where the axes are sheared."""
        axes = self.affine[:3, : len(self.shape)]
        return float(np.sqrt(np.linalg.det(axes.T @ axes)))

    def crop(self, box: tuple[slice, ...]) -> "Grid":
        """Select a box of voxels.

        Args:
            box: a voxel range per axis, which may extend beyond this grid.

        Returns:
            The grid of `box`, in the same world coordinates.
        """
        translation = np.eye(4)
        translation[: len(box), 3] = [extent.start for extent in box]
        return Grid(tuple(extent.stop - extent.start for extent in box), self.affine @ translation)

    def reorient_to_ras(self) -> "Grid":
        """Permute and flip the axes of a 3D grid.

        Returns:
            The same voxels, with the axes nearest to right, anterior and superior. A 2D grid is unchanged.
        """
        if len(self.shape) < 3:
            return self
        orientation = orientations.io_orientation(self.affine)
        shape = tuple(self.shape[axis] for axis in np.argsort(orientation[:, 0]))
        return Grid(shape, self.affine @ orientations.inv_ornt_aff(orientation, self.shape))

    def with_spacing(self, spacing: np.ndarray) -> "Grid":
        """Change the voxel size, and keep the field of view.

        Args:
            spacing: the requested spacing of each axis, in world units.

        Returns:
            The grid whose whole number of voxels per axis is nearest to `spacing`.
        """
        shape = np.maximum(np.rint(self.shape * self.spacing / spacing), 1)
        scales = self.shape / shape
        axes = np.arange(len(shape))
        new_to_old = np.eye(4)
        new_to_old[axes, axes] = scales
        new_to_old[axes, 3] = (scales - 1) / 2
        return Grid(tuple(shape.astype(int).tolist()), self.affine @ new_to_old)


def compute_voxel_transform(source: Grid, target: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Compute the map from the voxel coordinates of one grid to those of another.

    Args:
        source: the grid that is mapped to.
        target: the grid that is mapped from.

    Returns:
        `matrix` and `offset`, with source_voxel = matrix @ target_voxel + offset.
    """
    target_to_source = np.linalg.solve(source.affine, target.affine)
    axis_count = len(target.shape)
    return target_to_source[:axis_count, :axis_count], target_to_source[:axis_count, 3]


def compute_covering_box(source: Grid, target: Grid) -> tuple[slice, ...]:
    """Find the part of one grid that another covers.

    Args:
        source: the covering grid.
        target: the grid that the box indexes.

    Returns:
        The smallest non-empty box that contains every voxel centre of `target` within the extent of `source`.
    """
    matrix, offset = compute_voxel_transform(target, source)
    source_corners = np.array(list(itertools.product(*[(-0.5, size - 0.5) for size in source.shape])))
    corners = source_corners @ matrix.T + offset
    starts = np.ceil(corners.min(axis=0) - _TOLERANCE).clip(0, np.subtract(target.shape, 1))
    stops = (np.floor(corners.max(axis=0) + _TOLERANCE) + 1).clip(starts + 1, target.shape)
    return tuple(slice(int(start), int(stop)) for start, stop in zip(starts, stops, strict=True))


def resample(array: np.ndarray, source: Grid, target: Grid, linear: bool = False) -> np.ndarray:
    """Resample an array to another grid.

    Args:
        array: (..., *source.shape).
        source: the grid of `array`.
        target: the grid of the result.
        linear: interpolate linearly; by default the nearest voxel is taken.

    Returns:
        (..., *target.shape), with 0 outside `source`. It is a view if the grids differ only by flips and axis order.
    """
    if source.shape == target.shape and np.array_equal(source.affine, target.affine):
        return array
    matrix, offset = compute_voxel_transform(source, target)
    # For each target axis: the source axis that is most nearly parallel to it, and the step along that axis.
    source_axes = np.abs(matrix).argmax(axis=0)
    steps = matrix[source_axes, np.arange(len(source_axes))]
    off_axis_drift = (np.abs(matrix).sum(axis=0) - np.abs(steps)) * target.shape
    if off_axis_drift.max() > _TOLERANCE:
        return _resample_oblique(array, matrix, offset, target.shape, linear)
    leading_axis_count = array.ndim - len(offset)
    array = array.transpose(*range(leading_axis_count), *(source_axes + leading_axis_count))
    # Downsampling first leaves fewer voxels for the other axes.
    for axis in np.argsort(-np.abs(steps), kind="stable"):
        coordinates = offset[source_axes[axis]] + steps[axis] * np.arange(target.shape[axis])
        array = _resample_axis(array, leading_axis_count + int(axis), coordinates, linear)
    return array


def apply_antialiasing(array: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    """Low-pass filter an image before it is downsampled.

    Args:
        array: (..., *source.shape).
        source: the grid of `array`.
        target: the grid that it will be resampled to.

    Returns:
        A float32 array, Gaussian-filtered with sigma = (factor - 1) / 2 voxels along each axis that is downsampled
        by a factor above 1.5; `array` itself if there is no such axis.
    """
    matrix, _ = compute_voxel_transform(source, target)
    factors = np.abs(matrix).max(axis=1)
    if factors.max() <= _ANTIALIASING_THRESHOLD:
        return array
    leading_sigmas = [0] * (array.ndim - len(factors))
    spatial_sigmas = np.where(factors > _ANTIALIASING_THRESHOLD, (factors - 1) / 2, 0).tolist()
    return ndimage.gaussian_filter(array, leading_sigmas + spatial_sigmas, output=np.float32, truncate=3)


def _resample_axis(array: np.ndarray, axis: int, coordinates: np.ndarray, is_linear: bool) -> np.ndarray:
    """Sample `array` at fractional `coordinates` along `axis`."""
    size = array.shape[axis]
    if len(coordinates) == size:
        if np.abs(coordinates - np.arange(size)).max() < _TOLERANCE:
            return array
        if np.abs(coordinates[::-1] - np.arange(size)).max() < _TOLERANCE:
            return np.flip(array, axis)
    clipped = coordinates.clip(0, size - 1)
    if is_linear and np.abs(clipped - np.rint(clipped)).max() > _TOLERANCE:
        lower_indices = clipped.astype(int)
        upper_indices = np.minimum(lower_indices + 1, size - 1)
        trailing_axis_count = array.ndim - axis - 1
        upper_weights = (clipped - lower_indices).astype(np.float32).reshape(-1, *[1] * trailing_axis_count)
        resampled = array.take(lower_indices, axis) * (1 - upper_weights)
        resampled += array.take(upper_indices, axis) * upper_weights
    else:
        # The small offset rounds every tie up, whatever its floating-point error.
        resampled = array.take(np.floor(clipped + 0.5 + _TOLERANCE / 10).astype(int), axis)
    is_outside = np.abs(coordinates - clipped) > 0.5 + _TOLERANCE
    np.moveaxis(resampled, axis, 0)[is_outside] = 0
    return resampled


def _resample_oblique(
    array: np.ndarray, matrix: np.ndarray, offset: np.ndarray, shape: tuple[int, ...], is_linear: bool
) -> np.ndarray:
    leading_shape = array.shape[: -len(shape)]
    resampled = np.empty((*leading_shape, *shape), np.float32 if is_linear else array.dtype)
    order = 1 if is_linear else 0
    for index in np.ndindex(leading_shape):
        ndimage.affine_transform(
            array[index], matrix, offset, output=resampled[index], order=order, mode="grid-constant"
        )
    return resampled
