"""Removal of all but the largest connected component of a mask, at a cost that suits every pass of a volume."""

import math

import numpy as np
from scipy import ndimage

# Small masks are labelled together, up to this many voxels. Large ones are labelled alone, which crops them best.
MAX_GROUP_VOXEL_COUNT = 2**19


def keep_largest_component(masks: np.ndarray, values: np.ndarray | None = None) -> None:
    """Clear, in place, the voxels of each mask that are outside its largest component.

    Diagonal neighbours are connected. Components that tie for the largest are all kept, so that the result does not
    depend on the orientation of the grid.

    Args:
        masks: Booleans, (draw, *spatial).
        values: The array in which to set those voxels to 0, (draw, *spatial), such as the label maps from which
            `masks` was extracted. By default it is `masks`.
    """
    values = masks if values is None else values
    group_size = max(MAX_GROUP_VOXEL_COUNT // math.prod(masks.shape[1:]), 1)
    for start in range(0, len(masks), group_size):
        group = slice(start, start + group_size)
        if masks[group].any():
            values[group][_find_minor_component_voxels(masks[group])] = 0


def _find_minor_component_voxels(masks: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the indices, for each axis of `masks`, of the voxels outside their draw's largest component."""
    masks, indices_by_axis = _remove_empty_slices(masks)
    structure = np.zeros((3,) * masks.ndim, bool)
    structure[1] = True  # No connection between draws.
    components, component_count = ndimage.label(masks, structure)
    voxel_components = components[masks]
    sizes = np.bincount(voxel_components, minlength=component_count + 1)
    draw_indices = np.zeros(component_count + 1, int)
    draw_indices[voxel_components] = np.repeat(np.arange(len(masks)), [np.count_nonzero(mask) for mask in masks])
    max_sizes = np.zeros(len(masks), int)
    np.maximum.at(max_sizes, draw_indices, sizes)
    is_minor_component = sizes < max_sizes[draw_indices]
    coordinates = np.unravel_index(np.flatnonzero(masks)[is_minor_component[voxel_components]], masks.shape)
    return tuple(indices[coordinate] for indices, coordinate in zip(indices_by_axis, coordinates, strict=True))


def _remove_empty_slices(masks: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Shorten each run of empty slices to one, which keeps the components. Also return the indices that remain.

    A bounding box would not help: one distant voxel makes it almost as large as the volume.
    """
    indices_by_axis = [np.arange(len(masks))]
    for axis in range(1, masks.ndim):
        is_occupied = masks.any(axis=tuple(index for index in range(masks.ndim) if index != axis))
        follows_occupied = np.concatenate([[False], is_occupied[:-1]])
        indices_by_axis.append(np.flatnonzero(is_occupied | follows_occupied))
        masks = masks.take(indices_by_axis[-1], axis)
    return masks, indices_by_axis
