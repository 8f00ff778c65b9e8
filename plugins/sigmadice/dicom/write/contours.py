"""Conversion of a slice of a mask to closed polygons."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.measure import find_contours

# In pixels. A straight channel often passes through pixel centres, which readers count as inside or as outside.
CHANNEL_BEND = np.array([0.1031, 0.0617])


def trace_polygons(mask: np.ndarray) -> Iterator[np.ndarray]:
    """Trace one polygon around each connected component of a 2D mask.

    Holes are joined to the exterior ring by a channel of zero width. Every reader fills such a keyhole contour alike,
    whereas a hole that is a second contour is subtracted by some readers and filled by others.

    Args:
        mask: Boolean (x, y).

    Yields:
        Vertices (n, 2) in pixel coordinates, which enclose exactly the centres of the component's pixels.
    """
    components, _ = ndimage.label(mask)
    for component_number, bounding_box in enumerate(ndimage.find_objects(components), 1):
        padded_component = np.pad(components[bounding_box] == component_number, 1)
        padded_origin = [axis_slice.start - 1 for axis_slice in bounding_box]
        # `find_contours` repeats the first vertex at the end.
        rings = [_remove_collinear_vertices(ring[:-1]) for ring in find_contours(padded_component, 0.5)]
        exterior, *holes = sorted(rings, key=lambda ring: ring[:, 0].min())
        yield _join_holes(exterior, holes) + padded_origin


def _remove_collinear_vertices(ring: np.ndarray) -> np.ndarray:
    outgoing_steps = np.roll(ring, -1, axis=0) - ring
    incoming_steps = np.roll(outgoing_steps, 1, axis=0)
    return ring[(outgoing_steps != incoming_steps).any(axis=1)]


def _join_holes(exterior: np.ndarray, holes: list[np.ndarray]) -> np.ndarray:
    """Insert each hole after the nearest vertex of `exterior`, as a path around the hole and back to that vertex."""
    if not holes:
        return exterior
    paths_by_vertex = [[vertex[None]] for vertex in exterior]
    exterior_tree = KDTree(exterior)
    for hole in holes:
        distances, nearest_indices = exterior_tree.query(hole)
        hole_index = distances.argmin()
        exterior_index = nearest_indices[hole_index]
        vertex = exterior[exterior_index][None]
        bend = (vertex + hole[hole_index]) / 2 + CHANNEL_BEND
        paths_by_vertex[exterior_index] += [bend, hole[hole_index:], hole[: hole_index + 1], bend, vertex]
    return np.concatenate([path for paths in paths_by_vertex for path in paths])
