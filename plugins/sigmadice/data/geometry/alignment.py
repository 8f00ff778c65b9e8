"""Aligning a label or a channel with its image, by flips, axis permutations and padding but never by interpolation."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sigmadice.data.geometry.image import Image, is_plain_2d
from sigmadice.errors import InputError

_TOLERANCE = 0.05  # in voxels, because headers store rounded numbers
_PROJECTION_MODALITIES = ("MG", "DX", "CR", "XA", "RF", "US")


class _AxisMapping(NamedTuple):
    """A transposition of the spatial axes by `order`, followed by a flip of `flipped_axes`."""

    order: tuple[int, ...]
    flipped_axes: tuple[int, ...]


def align_to_grid(path: Path, moving: Image, reference: Image) -> np.ndarray:
    """Reorder the axes of one image to those of another that has the same voxels.

    Args:
        path: the file of `moving`, for error messages.
        moving: a label, or a further channel.
        reference: the image that it belongs to.

    Returns:
        A view of `moving.array`, (channel, *reference.shape).

    Raises:
        InputError: if the two do not have the same voxel positions.
    """
    has_same_shape = moving.shape == reference.shape
    has_affines = moving.in_mm and reference.in_mm
    if not has_same_shape and (not has_affines or sorted(moving.shape) != sorted(reference.shape)):
        raise InputError(
            f"{path}: its size is {_format_shape(moving)}, but its image's size is {_format_shape(reference)}"
        )
    if not has_affines or (has_same_shape and _is_aligned_by_index(moving, reference)):
        return moving.array
    mappings = [
        mapping
        for moving_affine, reference_affine in _list_affine_pairs(moving, reference)
        if (mapping := _match_axes(np.linalg.solve(reference_affine, moving_affine), moving.shape, reference.shape))
    ]
    if not mappings:
        raise InputError(f"{path}: on another grid than its image ({_describe_grid_difference(moving, reference)})")
    if _AxisMapping(tuple(range(len(reference.shape))), ()) in mappings:
        return moving.array
    # Axis 0 of the array is the channel.
    transposed = moving.array.transpose(0, *(axis + 1 for axis in mappings[0].order))
    return np.flip(transposed, tuple(axis + 1 for axis in mappings[0].flipped_axes))


def pad_to_grid(path: Path, moving: Image, reference: Image) -> np.ndarray:
    """Apply `align_to_grid` to a label that stores only a box of the voxel lattice of its image.

    Args:
        path: the file of `moving`, for error messages.
        moving: the label.
        reference: the image that it belongs to.

    Returns:
        (channel, *reference.shape), with 0 outside the stored box.

    Raises:
        InputError: if `moving` is on another lattice, or has non-zero voxels outside `reference`.
    """
    if not moving.array.any():
        return np.zeros((len(moving.array), *reference.shape), moving.array.dtype)
    reference_volume = _expand_to_3d(reference)
    reference_to_moving = np.linalg.solve(moving.affine, reference.affine)
    # The extent of `reference` in the voxel coordinates of `moving`.
    corners = reference_to_moving[:3, :3] @ _get_corners(reference_volume.shape) + reference_to_moving[:3, 3:]
    starts = np.rint(corners.min(axis=1)).astype(int)
    shape = np.rint(corners.max(axis=1)).astype(int) + 1 - starts
    if not (moving.in_mm and reference.in_mm) or sorted(shape) != sorted(reference_volume.shape):
        return align_to_grid(path, moving, reference)

    stored = _expand_to_3d(moving).array
    overlap_starts = np.clip(starts, 0, stored.shape[1:])
    overlap_stops = np.clip(starts + shape, 0, stored.shape[1:])
    overlap = stored[:, *map(slice, overlap_starts, overlap_stops)]
    if outside_count := np.count_nonzero(stored) - np.count_nonzero(overlap):
        raise InputError(f"{path}: on another grid than its image ({outside_count:,} labelled voxels lie outside it)")
    padded = np.zeros((len(stored), *shape), stored.dtype)
    padded[:, *map(slice, overlap_starts - starts, overlap_stops - starts)] = overlap
    affine = moving.affine.copy()
    affine[:3, 3] += affine[:3, :3] @ starts
    return align_to_grid(path, Image(padded, affine), reference_volume).reshape(len(padded), *reference.shape)


def _expand_to_3d(image: Image) -> Image:
    return replace(image, array=image.array[..., None]) if len(image.shape) == 2 else image


def _format_shape(image: Image) -> str:
    return " x ".join(map(str, image.shape))


def _get_corners(shape: tuple[int, ...]) -> np.ndarray:
    """Return the (axis, corner) coordinates of the corner voxels."""
    return np.array(list(itertools.product(*[(0, size - 1) for size in shape]))).T


def _is_aligned_by_index(moving: Image, reference: Image) -> bool:
    """Return whether two images of one shape correspond voxel by voxel, although their affines may differ."""
    lacks_position = _has_no_position(moving) or _has_no_position(reference)
    if lacks_position and np.allclose(moving.spacing, reference.spacing, rtol=1e-3):
        return True
    # Editors ignore the magnification factor and the ultrasound regions that give a projection image its spacing.
    return reference.modality in _PROJECTION_MODALITIES and is_plain_2d(reference) and is_plain_2d(moving)


def _has_no_position(image: Image) -> bool:
    geometry = image.get_nifti_geometry()
    return geometry is not None and not (geometry.sform_code or geometry.qform_code)


def _list_affine_pairs(moving: Image, reference: Image) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the (moving, reference) affines that may describe the same space, the most likely first."""
    pairs = [(moving.affine, reference.affine)]
    # ITK may position an image by its qform, and writes that as the only geometry of a label drawn on it.
    moving_qform = _get_distinct_qform(moving)
    reference_qform = _get_distinct_qform(reference)
    if moving_qform is None and reference_qform is not None:
        pairs.append((moving.affine, reference_qform))
    elif moving_qform is not None and reference_qform is None:
        pairs.append((moving_qform, reference.affine))
    return pairs


def _get_distinct_qform(image: Image) -> np.ndarray | None:
    """Return the NIfTI qform if it is valid and differs from the image's affine."""
    geometry = image.get_nifti_geometry()
    if geometry is None or geometry.qform is None or np.allclose(geometry.qform, image.affine, rtol=0, atol=1e-4):
        return None
    return geometry.qform if np.isfinite(geometry.qform).all() and np.linalg.det(geometry.qform) else None


def _match_axes(
    moving_to_reference: np.ndarray, moving_shape: tuple[int, ...], reference_shape: tuple[int, ...]
) -> _AxisMapping | None:
    """Return the transposition and flips that equal the 4 x 4 voxel transform `moving_to_reference`, if any do."""
    axis_count = len(reference_shape)
    order = np.abs(moving_to_reference[:axis_count, :axis_count]).argmax(axis=1)
    if len(set(order)) < axis_count or tuple(np.take(moving_shape, order)) != reference_shape:
        return None
    is_flipped = moving_to_reference[np.arange(axis_count), order] < 0
    corners = _get_corners(moving_shape)
    actual = moving_to_reference[:3, :axis_count] @ corners + moving_to_reference[:3, 3:]
    expected = np.zeros_like(actual)  # A 2D image lies at z = 0.
    last_indices = np.array(reference_shape)[:, None] - 1
    expected[:axis_count] = np.where(is_flipped[:, None], last_indices - corners[order], corners[order])
    if np.abs(actual - expected).max() > _TOLERANCE:
        return None
    return _AxisMapping(tuple(order.tolist()), tuple(np.flatnonzero(is_flipped).tolist()))


def _describe_grid_difference(moving: Image, reference: Image) -> str:
    for name, actual, expected in (
        ("spacing", np.array(moving.spacing), np.array(reference.spacing)),
        ("origin", moving.affine[:3, 3], reference.affine[:3, 3]),
    ):
        if not np.allclose(actual, expected, rtol=1e-4, atol=1e-4):
            return f"{name} {actual.round(3).tolist()} against {expected.round(3).tolist()} mm"
    return "its axes point in other directions"
