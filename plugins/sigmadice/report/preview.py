"""JPEG previews of one case: its image, contours and uncertainty."""

from collections.abc import Sequence

import numpy as np

from sigmadice.report.tiles import (
    choose_viewport,
    overlay_contours,
    overlay_heatmap,
    overlay_viewport_frame,
    render_grey_tile,
    render_tile_grid,
)

_MAX_SLICE_COUNT = 3
# The slices of a preview are over `slice count // _SLICE_SEPARATION_DIVISOR` apart, and never adjacent.
_SLICE_SEPARATION_DIVISOR = 20
# The close-up includes the pixels above this fraction of the case's highest uncertainty.
_CLOSE_UP_UNCERTAINTY_THRESHOLD = 0.5


def render_preview(
    image: np.ndarray, mask: np.ndarray, uncertainty: np.ndarray, label: np.ndarray | None, affine: np.ndarray
) -> bytes:
    """Render up to three slices, each as a row of the whole slice and close-ups of the contours and the uncertainty.

    A volume is shown in radiological orientation, and a 2D image as it is stored.

    Args:
        image: Intensities, (x, y) or (x, y, z).
        mask: Class numbers in the shape of `image`, with a leading axis of layers where classes overlap.
        uncertainty: Non-negative values in the shape of `image`. The heatmap runs from zero to their maximum.
        label: Class numbers like `mask`, or None.
        affine: The voxel-to-world matrix, (4, 4).

    Returns:
        The JPEG file's content.
    """
    is_volume = image.ndim == 3
    image, uncertainty = np.atleast_3d(image, uncertainty)
    mask = mask.reshape(-1, *image.shape)
    if label is not None:
        label = label.reshape(-1, *image.shape)
    max_uncertainty = float(uncertainty.max()) or 1.0
    tiles = []
    captions = []
    for z in _select_uncertain_slices(uncertainty):
        image_slice = image[..., z]
        mask_slice = mask[..., z]
        label_slice = None if label is None else label[..., z]
        relative_uncertainty = uncertainty[..., z] / max_uncertainty
        region = mask_slice.any(axis=0) | (relative_uncertainty > _CLOSE_UP_UNCERTAINTY_THRESHOLD)
        if label_slice is not None:
            region |= label_slice.any(axis=0)
        overview = choose_viewport(np.zeros_like(region), affine, is_volume)
        close_up = choose_viewport(region, affine, is_volume)
        close_up_tile = render_grey_tile(image_slice, close_up)
        tiles.append(
            [
                overlay_viewport_frame(render_grey_tile(image_slice, overview), overview, close_up),
                overlay_contours(close_up_tile, close_up, mask_slice, label_slice),
                overlay_heatmap(close_up_tile, close_up.sample(relative_uncertainty, order=1)),
            ]
        )
        captions.append([f"slice {z}" if is_volume else "", "", ""])
    return render_tile_grid(tiles, captions)


def render_passes(
    image: np.ndarray, masks: Sequence[np.ndarray], captions: Sequence[str], label: np.ndarray | None
) -> bytes:
    """Render the masks of single passes over one slice, in one row and with a common viewport.

    Args:
        image: Intensities, (x, y).
        masks: The mask of each pass, (x, y).
        captions: The caption of each mask.
        label: The label, (x, y), or None.

    Returns:
        The JPEG file's content.
    """
    region = np.any(masks if label is None else [*masks, label], axis=0)
    viewport = choose_viewport(region, np.eye(4), use_radiological_orientation=False)
    background = render_grey_tile(image, viewport)
    return render_tile_grid([[overlay_contours(background, viewport, mask, label) for mask in masks]], [captions])


def _select_uncertain_slices(uncertainty: np.ndarray) -> list[int]:
    """Return the z indices with the highest total uncertainty, highest first, or the middle one if there is none."""
    slice_totals = uncertainty.sum(axis=(0, 1), dtype=float)
    min_separation = max(1, len(slice_totals) // _SLICE_SEPARATION_DIVISOR)
    selected: list[int] = []
    for z in np.argsort(-slice_totals, kind="stable"):
        if slice_totals[z] > 0 and all(abs(z - selected_z) > min_separation for selected_z in selected):
            selected.append(int(z))
    return selected[:_MAX_SLICE_COUNT] or [len(slice_totals) // 2]
