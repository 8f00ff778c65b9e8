"""Square RGB tiles that show a region of one slice, with contours or a heatmap, and their layout as a JPEG.

A slice has the axes (x, y). A tile is (row, column, RGB), with values from 0 to 255.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from nibabel.orientations import io_orientation
from PIL import Image, ImageDraw
from scipy import ndimage

TILE_SIZE = 160
TILE_GAP = 2
# The legend in templates/worklist.css repeats the first mask colour, the label colour and the heatmap's colours.
MASK_COLOURS = np.array([(255, 214, 10), (255, 110, 190), (130, 240, 90), (255, 140, 40), (190, 160, 255)])
LABEL_COLOUR = (0, 220, 255)
_HEATMAP_COLOURS = np.array([(120, 20, 110), (220, 60, 50), (252, 165, 10), (255, 255, 190)])
_HEATMAP_OPACITY_GAIN = 2.5
_MAX_HEATMAP_OPACITY = 0.9
_HEATMAP_BACKGROUND_BRIGHTNESS = 0.6
_MIN_VIEWPORT_PIXEL_COUNT = 48
_WINDOW_PERCENTILES = (0.5, 99.5)
_JPEG_QUALITY = 70


@dataclass(frozen=True)
class Viewport:
    """The square region of a slice that a tile shows.

    Attributes:
        column_coordinates: The fractional slice index of each tile column, (TILE_SIZE,).
        row_coordinates: The fractional slice index of each tile row, (TILE_SIZE,).
        is_transposed: False if the columns run along x and the rows along y. True for the reverse.
    """

    column_coordinates: np.ndarray
    row_coordinates: np.ndarray
    is_transposed: bool

    def sample(self, plane: np.ndarray, order: int = 0) -> np.ndarray:
        """Resample a slice onto the tile's pixels.

        Args:
            plane: The slice, (x, y).
            order: The interpolation order: 0 for nearest neighbour, 1 for linear.

        Returns:
            Values, (row, column), that are zero outside the slice.
        """
        if self.is_transposed:
            plane = plane.T
        width, height = plane.shape
        columns, rows = np.meshgrid(self.column_coordinates, self.row_coordinates)
        is_inside = (np.abs(columns + 0.5 - width / 2) <= width / 2) & (np.abs(rows + 0.5 - height / 2) <= height / 2)
        values = ndimage.map_coordinates(plane.astype(np.float32), [columns, rows], order=order, mode="nearest")
        return values * is_inside


def choose_viewport(region: np.ndarray, affine: np.ndarray, use_radiological_orientation: bool) -> Viewport:
    """Choose a viewport that is twice as large as the bounding box of `region`, within the slice.

    Args:
        region: Booleans, (x, y). If none is True, the viewport shows the whole slice.
        affine: The image's voxel-to-world matrix, (4, 4), in RAS.
        use_radiological_orientation: True puts superior or anterior at the top, and the patient's right or anterior
            at the left. False shows the slice as it is stored.

    Returns:
        The viewport.
    """
    spacing = np.linalg.norm(affine[:3, :2], axis=0)
    slice_extent = np.array(region.shape) * spacing
    centre = slice_extent / 2
    side_length = slice_extent.max()
    if region.any():
        indices = np.argwhere(region)
        box_start = indices.min(axis=0) * spacing
        box_stop = (indices.max(axis=0) + 1) * spacing
        side_length = min(side_length, max(2 * (box_stop - box_start).max(), _MIN_VIEWPORT_PIXEL_COUNT * spacing.min()))
        half_extent = np.minimum(side_length, slice_extent) / 2
        centre = np.clip((box_start + box_stop) / 2, half_extent, slice_extent - half_extent)
    offsets = ((np.arange(TILE_SIZE) + 0.5) / TILE_SIZE - 0.5) * side_length
    world_axes = (0, 1)
    directions = (-1, -1)
    if use_radiological_orientation:
        world_axes, directions = io_orientation(affine)[:2].T
    x, y = ((centre[axis] - directions[axis] * offsets) / spacing[axis] - 0.5 for axis in (0, 1))
    if world_axes[0] > world_axes[1]:
        return Viewport(y, x, is_transposed=True)
    return Viewport(x, y, is_transposed=False)


def render_grey_tile(plane: np.ndarray, viewport: Viewport) -> np.ndarray:
    """Render a slice in greyscale, windowed to the intensities in the viewport.

    Args:
        plane: Intensities, (x, y).
        viewport: The region to show.

    Returns:
        The tile.
    """
    intensities = viewport.sample(np.nan_to_num(plane), order=1)
    is_inside = viewport.sample(np.ones(plane.shape)) > 0
    low, high = np.percentile(intensities[is_inside], _WINDOW_PERCENTILES) if is_inside.any() else (0, 1)
    window_width = (high - low) or 1
    grey_levels = np.clip((intensities - low) / window_width, 0, 1) * 255 * is_inside
    return np.repeat(grey_levels[..., None], 3, axis=2)


def overlay_contours(tile: np.ndarray, viewport: Viewport, mask: np.ndarray, label: np.ndarray | None) -> np.ndarray:
    """Draw the label's contour just outside it and the mask's just inside it, so that both show where they agree.

    Args:
        tile: The background.
        viewport: The region that `tile` shows.
        mask: Class numbers, (x, y), or (layer, x, y) where classes overlap.
        label: Class numbers like `mask`, or None.

    Returns:
        A new tile.
    """
    tile = tile.copy()
    if label is not None:
        for layer in _get_nonempty_layers(label):
            class_numbers = viewport.sample(layer)
            tile[ndimage.maximum_filter(class_numbers, 3) > class_numbers] = LABEL_COLOUR
    for layer in _get_nonempty_layers(mask):
        class_numbers = viewport.sample(layer).astype(int)
        is_contour = ndimage.minimum_filter(class_numbers, 3) < class_numbers
        tile[is_contour] = MASK_COLOURS[(class_numbers[is_contour] - 1) % len(MASK_COLOURS)]
    return tile


def overlay_heatmap(tile: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Blend a heatmap over a dimmed tile. Low values are transparent.

    Args:
        tile: The background.
        values: Values in [0, 1], (row, column).

    Returns:
        A new tile.
    """
    colour_stops = np.linspace(0, 1, len(_HEATMAP_COLOURS))
    colours = np.stack([np.interp(values, colour_stops, channel) for channel in _HEATMAP_COLOURS.T], axis=-1)
    opacity = np.clip(_HEATMAP_OPACITY_GAIN * values, 0, _MAX_HEATMAP_OPACITY)[..., None]
    return _HEATMAP_BACKGROUND_BRIGHTNESS * tile * (1 - opacity) + colours * opacity


def overlay_viewport_frame(tile: np.ndarray, viewport: Viewport, inner_viewport: Viewport) -> np.ndarray:
    """Draw a white frame around the region that another viewport shows.

    Args:
        tile: The background.
        viewport: The region that `tile` shows.
        inner_viewport: The region to frame.

    Returns:
        A new tile.
    """
    is_inner_row = _is_within_span(viewport.row_coordinates, inner_viewport.row_coordinates)
    is_inner_column = _is_within_span(viewport.column_coordinates, inner_viewport.column_coordinates)
    is_inner = np.outer(is_inner_row, is_inner_column)
    is_frame = is_inner & ~ndimage.minimum_filter(is_inner, 3)
    return np.where(is_frame[..., None], 255, tile)


def render_tile_grid(tiles: Sequence[Sequence[np.ndarray]], captions: Sequence[Sequence[str]]) -> bytes:
    """Lay out tiles as one image.

    Args:
        tiles: Rows of equally many tiles.
        captions: The text in the top left corner of each tile, or "".

    Returns:
        The JPEG file's content.
    """
    stride = TILE_SIZE + TILE_GAP
    canvas = Image.new("RGB", (len(tiles[0]) * stride - TILE_GAP, len(tiles) * stride - TILE_GAP), "white")
    drawing = ImageDraw.Draw(canvas)
    for row, (row_tiles, row_captions) in enumerate(zip(tiles, captions, strict=True)):
        for column, (tile, caption) in enumerate(zip(row_tiles, row_captions, strict=True)):
            left = column * stride
            top = row * stride
            canvas.paste(Image.fromarray(tile.astype(np.uint8)), (left, top))
            if caption:
                drawing.text((left + 4, top + 2), caption, fill="white", stroke_width=1, stroke_fill="black")
    buffer = io.BytesIO()
    # With `optimize=True`, a noisy image overflows Pillow's buffer.
    canvas.save(buffer, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
    return buffer.getvalue()


def _get_nonempty_layers(planes: np.ndarray) -> list[np.ndarray]:
    return [layer for layer in planes.reshape(-1, *planes.shape[-2:]) if layer.any()]


def _is_within_span(coordinates: np.ndarray, span: np.ndarray) -> np.ndarray:
    return (coordinates >= span.min()) & (coordinates <= span.max())
