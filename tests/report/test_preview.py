"""The orientation, magnification and choice of slices in the previews of a case."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from sigmadice.data.geometry import image as data_image
from sigmadice.data.geometry.resampling import Grid
from sigmadice.report.preview import render_passes, render_preview
from sigmadice.report.tiles import LABEL_COLOUR, MASK_COLOURS, TILE_GAP, TILE_SIZE
from sigmadice.runs.previews import render_case_preview
from sigmadice.sampling.decoder import OutputDecoder
from sigmadice.sampling.prediction import Prediction, accumulate_draws


def decode_tiles(jpeg):
    pixels = np.asarray(Image.open(io.BytesIO(jpeg)), dtype=float)
    row_starts, column_starts = (range(0, size, TILE_SIZE + TILE_GAP) for size in pixels.shape[:2])
    return [[pixels[y : y + TILE_SIZE, x : x + TILE_SIZE] for x in column_starts] for y in row_starts]


def find_brightest_quadrant(tile):
    quadrant_means = tile.reshape(2, TILE_SIZE // 2, 2, TILE_SIZE // 2, 3).mean(axis=(1, 3, 4))
    return ["top left", "top right", "bottom left", "bottom right"][quadrant_means.argmax()]


def measure_extent(tile, colour):
    """Return the height and width of the bounding box of the pixels that have about `colour`."""
    return np.ptp(np.argwhere(np.abs(tile - colour).max(axis=2) < 70), axis=0) + 1


def test_2d_image_is_shown_in_storage_orientation():
    image = np.zeros((40, 40))
    image[25:, :15] = 1
    assert (
        find_brightest_quadrant(decode_tiles(render_preview(image, 0 * image, 0 * image, None, np.eye(4)))[0][0])
        == "top right"
    )


@pytest.mark.parametrize(
    "axes",
    [
        [(1, 0, 0), (0, 1, 0), (0, 0, 1)],
        [(-1, 0, 0), (0, -1, 0), (0, 0, 1)],
        [(0, -1, 0), (1, 0, 0), (0, 0, -1)],
        [(1, 0, 0), (0, 0, -1), (0, 1, 0)],
        [(0, 0, 1), (0, -1, 0), (1, 0, 0)],
    ],
)
def test_volume_is_shown_in_radiological_orientation(axes):
    affine = np.eye(4)
    affine[:3, :3] = np.transpose(axes)
    world_coordinates = np.tensordot(affine[:3, :2], np.indices((30, 30)) - 14.5, 1)
    image = (world_coordinates >= 0).all(axis=0)[..., None].repeat(4, axis=2).astype(float)
    assert (
        find_brightest_quadrant(decode_tiles(render_preview(image, 0 * image, 0 * image, None, affine))[0][0])
        == "top left"
    )


def test_small_contour_is_magnified_with_its_physical_aspect_ratio():
    mask = np.zeros((512, 256), int)
    mask[400:440, 30:50] = 1
    ((_, close_up, _),) = decode_tiles(render_preview(0 * mask, mask, 0.0 * mask, mask, np.diag([1, 2, 1, 1])))
    assert measure_extent(close_up, MASK_COLOURS[0]) == pytest.approx([TILE_SIZE / 2] * 2, abs=3)
    assert measure_extent(close_up, LABEL_COLOUR) == pytest.approx([TILE_SIZE / 2] * 2, abs=4)


def test_slices_are_ordered_by_uncertainty():
    image = np.zeros((40, 40, 30))
    uncertainty = np.zeros((40, 40, 30))
    image[:15, :15, 20] = 1
    image[25:, 25:, 5] = 1
    uncertainty[..., [20, 21, 5]] = [1, 0.9, 0.5]
    rows = decode_tiles(render_preview(image, 0 * image, uncertainty, None, np.diag([-1, -1, 1, 1])))
    assert [find_brightest_quadrant(row[0]) for row in rows] == ["top left", "bottom right"]


def test_overlapped_class_keeps_its_contour():
    masks = np.zeros((2, 64, 64), bool)
    masks[0, 28:36, 28:36] = True
    masks[1, 24:40, 24:40] = True
    image = data_image.Image(np.zeros((1, 64, 64), np.float32), np.eye(4))
    logits = torch.from_numpy(np.where(masks, 9, -9).astype(np.float32)).repeat(2, 1, 1, 1, 1)
    accumulator = accumulate_draws([logits], lambda count: OutputDecoder.from_channel_count(count, "sigmoid"))
    scan = SimpleNamespace(image=image, label=None)
    ((_, close_up, _),) = decode_tiles(
        render_case_preview(Prediction(scan, accumulator, Grid.from_image(image), masks, None, "dropout", True))
    )
    assert measure_extent(close_up, MASK_COLOURS[1]) == pytest.approx(
        2 * measure_extent(close_up, MASK_COLOURS[0]), abs=3
    )


def test_passes_have_a_common_viewport():
    small_mask = np.zeros((64, 64), bool)
    large_mask = np.zeros((64, 64), bool)
    small_mask[28:36, 28:36] = True
    large_mask[24:40, 24:40] = True
    (strip,) = decode_tiles(render_passes(np.zeros((64, 64)), [small_mask, large_mask], ["", ""], None))
    assert measure_extent(strip[1], MASK_COLOURS[0]) == pytest.approx(
        2 * measure_extent(strip[0], MASK_COLOURS[0]), abs=3
    )
