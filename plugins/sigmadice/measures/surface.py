"""Measures of a mask's boundary. Lengths are in the unit of `spacing`: mm, or pixels."""

import numpy as np
from scipy import ndimage, spatial

_SMOOTHING_SIGMA = 0.6  # voxels
_PADDING = 3  # voxels; covers the Gaussian kernel and the gradient's stencil
_HAUSDORFF_QUANTILE = 0.95
# Keeps a distance that equals the tolerance from exceeding it through rounding.
_DISTANCE_EPSILON = 1e-6


def compute_surface_distances(mask: np.ndarray, label: np.ndarray, spacing: np.ndarray, tolerance: float) -> dict:
    """Compare two boundaries, by the distance from each boundary voxel to the nearest one of the other mask.

    Args:
        mask: booleans of shape (*spatial).
        label: booleans of the same shape.
        spacing: the voxel's length along each axis.
        tolerance: the largest distance at which two boundaries match.

    Returns:
        `surface_dice`, the fraction of both masks' boundary voxels that are within `tolerance`, and `hd95`, the larger
        of the two directions' 95th percentiles. They are 1 and 0 if both masks are empty, and 0 and None if one is.
    """
    mask_points = _find_boundary_points(mask, spacing)
    label_points = _find_boundary_points(label, spacing)
    if not len(mask_points) and not len(label_points):
        return {"surface_dice": 1.0, "hd95": 0.0}
    if not len(mask_points) or not len(label_points):
        return {"surface_dice": 0.0, "hd95": None}
    mask_to_label, _ = spatial.cKDTree(label_points).query(mask_points)
    label_to_mask, _ = spatial.cKDTree(mask_points).query(label_points)
    is_matched = np.concatenate([mask_to_label, label_to_mask]) <= tolerance + _DISTANCE_EPSILON
    return {
        "surface_dice": float(is_matched.mean()),
        "hd95": max(_compute_quantile(distances, _HAUSDORFF_QUANTILE) for distances in (mask_to_label, label_to_mask)),
    }


def _find_boundary_points(mask: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Return the positions of the mask's boundary voxels, of shape (points, spatial dimensions)."""
    return np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacing


def _compute_quantile(values: np.ndarray, probability: float) -> float:
    """Equal to `np.quantile`, with less overhead on small arrays."""
    return float(np.interp(probability * (len(values) - 1), np.arange(len(values)), np.sort(values)))


def compute_surface_area(mask: np.ndarray, spacing: np.ndarray) -> float:
    """Compute the boundary's area as the integral of the gradient magnitude of the smoothed mask.

    Counting voxel faces instead would overestimate a sphere's area by 50 %.

    Args:
        mask: booleans of shape (*spatial).
        spacing: the voxel's length along each axis.

    Returns:
        The area in 3D, or the perimeter in 2D.
    """
    smoothed = np.zeros(np.add(mask.shape, 2 * _PADDING), np.float32)
    smoothed[(slice(_PADDING, -_PADDING),) * mask.ndim] = mask
    ndimage.gaussian_filter(smoothed, _SMOOTHING_SIGMA, output=smoothed)
    squared_magnitudes = sum(
        np.square(np.gradient(smoothed, step, axis=axis)) for axis, step in enumerate(spacing.tolist())
    )
    return float(np.sqrt(squared_magnitudes).sum(dtype=float) * spacing.prod())


def compute_boundary_sd(votes: np.ndarray, draw_count: int, surface_area: float, voxel_size: float) -> float | None:
    """Estimate the standard deviation s of the boundary's position along its normal.

    Let f be the probability that a draw contains a voxel. If the boundary's displacement is Gaussian, f (1 - f)
    integrates to s / sqrt(pi) along the normal. With v votes from n draws, its unbiased estimate gives

        s = sqrt(pi) * voxel_size / surface_area * sum over voxels of v (n - v) / (n (n - 1))

    Args:
        votes: shape (*spatial), the number of draws that contain each voxel.
        draw_count: the number of draws.
        surface_area: the boundary's area, from `compute_surface_area`.
        voxel_size: one voxel's volume.

    Returns:
        The standard deviation as a length, or None with fewer than two draws or no boundary.
    """
    if draw_count < 2 or not surface_area:
        return None
    vote_histogram = np.bincount(votes[votes > 0], minlength=draw_count + 1)
    vote_values = np.arange(draw_count + 1)
    variance_sum = vote_histogram @ (vote_values * (draw_count - vote_values)) / (draw_count * (draw_count - 1))
    return float(np.sqrt(np.pi) * variance_sum * voxel_size / surface_area)
