"""The measures of one case, against reference implementations, closed forms and MONAI."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra.numpy import arrays
from monai import metrics

from sigmadice.data.geometry.image import Image
from sigmadice.data.geometry.resampling import Grid
from sigmadice.data.scans import Scan
from sigmadice.measures.case import measure_case
from sigmadice.measures.reliability import compute_reliability
from sigmadice.measures.surface import compute_surface_distances
from sigmadice.sampling.decoder import OutputDecoder
from sigmadice.sampling.prediction import Prediction, accumulate_draws, compute_mask


def create_prediction(draws, label=None, raters=(), spacing=(1, 1, 1)):
    """Create a one-class prediction whose passes are the boolean `draws`, of shape (passes, *spatial)."""
    image = Image(np.zeros((1, *draws.shape[1:]), np.float32), np.diag([*spacing, 1.0]))
    scan = Scan("a", "p", "0" * 32, image, image, None if label is None else label.astype(np.uint8), tuple(raters))
    probabilities = torch.tensor(draws).float()[:, None, None]  # (passes, data draws, channels, *spatial)
    accumulator = accumulate_draws([probabilities], lambda _: OutputDecoder.from_channel_count(1, "none"))
    grid = Grid.from_image(image)
    delivered = compute_mask(accumulator.mean, accumulator.decoder, grid, grid)
    return Prediction(scan, accumulator, grid, delivered, deterministic_mask=None, sampler="test", varies_model=True)


def compute_reference_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum()) if first.any() or second.any() else 1.0


def compute_mean_iou_distance(mask_pairs):
    distances = [
        1 - (first & second).sum() / (first | second).sum() if first.any() or second.any() else 0.0
        for first, second in mask_pairs
    ]
    return np.mean(distances)


def create_ball(radius, shape=(48, 48, 48), spacing=1):
    offsets = (np.moveaxis(np.indices(shape), 0, -1) - np.array(shape) / 2 + 0.3) * spacing
    return np.linalg.norm(offsets, axis=-1) < radius


@given(arrays(bool, (5, 6, 4, 3)), arrays(bool, (3, 6, 4, 3)))
def test_measures_match_the_reference_implementations(draws, raters):
    label = raters[0]
    delivered = draws.mean(axis=0) >= 0.5
    voxel_volume = 6
    tables = measure_case(create_prediction(draws, label, raters, spacing=(1, 2, 3)))
    (row,) = tables.results
    draw_dice = [compute_reference_dice(draw, label) for draw in draws]
    pair_dice = [
        compute_reference_dice(first, second)
        for first, second in itertools.combinations(draws, 2)
        if first.any() or second.any()
    ]
    expected = {
        "dice": compute_reference_dice(delivered, label),
        "sigma_dice": np.std(draw_dice, ddof=1),
        "agreement": np.mean(pair_dice) if pair_dice else None,
        "found": np.mean([draw.any() for draw in draws]),
        "volume": voxel_volume * delivered.sum(),
        "volume_sd": np.std([voxel_volume * draw.sum() for draw in draws], ddof=1),
        "label_volume": voxel_volume * label.sum(),
        "missed": int(not (delivered & label).any()) if label.any() else None,
        "aleatoric": None,
        "ged": 2 * compute_mean_iou_distance(itertools.product(draws, raters))
        - compute_mean_iou_distance(itertools.product(draws, draws))
        - compute_mean_iou_distance(itertools.product(raters, raters)),
        "rater_disagreement": compute_mean_iou_distance(itertools.combinations(raters, 2)),
    }
    assert {column: row[column] for column in expected} == pytest.approx(expected, abs=1e-6)
    assert tables.passes[0]["dice"] == pytest.approx(draw_dice)
    dice_by_slice = {slice_row["slice"]: slice_row["dice"] for slice_row in tables.slices}
    nonempty_slices = np.flatnonzero((draws.any(axis=0) | label).any(axis=(0, 1)))
    assert dice_by_slice == pytest.approx(
        {index: compute_reference_dice(delivered[..., index], label[..., index]) for index in nonempty_slices}
    )


def test_lesion_in_a_single_draw_has_zero_agreement():
    draws = np.zeros((20, 30, 30), bool)
    draws[0, 2:5, 2:5] = True
    assert measure_case(create_prediction(draws)).results[0]["agreement"] == 0


def test_each_lesion_has_its_own_detection_rate():
    draws = np.zeros((20, 30, 30), bool)
    label = np.zeros((30, 30), bool)
    draws[:15, 10:14, 20:24] = True  # a true positive
    label[10:14, 20:24] = True
    draws[0, 2:5, 2:5] = True  # a false positive
    label[27:, 27:] = True  # a false negative
    rows = [
        tuple(lesion[column] for column in ("found", "volume", "x", "y", "in_mask", "in_label"))
        for lesion in measure_case(create_prediction(draws, label)).lesions
    ]
    assert rows == [(0.75, 16, 11.5, 21.5, True, True), (0.05, 9, 3, 3, False, False), (0, 9, 28, 28, False, True)]


@pytest.mark.parametrize(("shape", "spacing"), [((48, 48, 48), (1, 1, 1)), ((96, 48), (0.5, 1, 1))])
def test_boundary_sd_is_the_sd_of_a_balls_radius(shape, spacing):
    radii = np.random.default_rng(0).normal(14, 1.2, 60)
    draws = np.stack([create_ball(radius, shape, np.array(spacing[: len(shape)])) for radius in radii])
    (row,) = measure_case(create_prediction(draws, spacing=spacing)).results
    assert row["boundary_sd"] == pytest.approx(radii.std(ddof=1), rel=0.08)


def test_delivered_mask_is_scored_on_the_label_grid():
    fine = create_prediction(np.stack([create_ball(10)] * 2), label=create_ball(12))
    coarse_draws = np.stack([create_ball(radius, (24, 24, 24), spacing=2) for radius in (10, 8)])
    coarse = create_prediction(coarse_draws, spacing=(2, 2, 2))
    prediction = replace(fine, accumulator=coarse.accumulator, grid=fine.grid.with_spacing(np.full(3, 2)))
    (row,) = measure_case(prediction).results
    assert row["dice"] == pytest.approx(compute_reference_dice(create_ball(10), create_ball(12)))
    assert row["volume_sd"] == pytest.approx(4 / 3 * np.pi * (10**3 - 8**3) / 2**0.5, rel=0.05)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_surface_distances_match_monai():
    mask = create_ball(9)
    label = np.roll(create_ball(12), 3, axis=0)
    spacing = [0.7, 1.0, 2.5]
    tensors = [torch.tensor(array)[None, None] for array in (mask, label)]
    actual = compute_surface_distances(mask, label, np.array(spacing), 2.0)
    assert actual["hd95"] == pytest.approx(
        metrics.compute_hausdorff_distance(*tensors, True, percentile=95, spacing=spacing).item()
    )
    assert actual["surface_dice"] == pytest.approx(
        metrics.compute_surface_dice(*tensors, [2.0], True, spacing=spacing).item()
    )
    assert compute_surface_distances(mask, np.zeros_like(mask), np.ones(3), 2) == {"surface_dice": 0, "hd95": None}


def test_calibration_error_excludes_background_voxels():
    probability = np.zeros(100_000, np.float32)
    probability[:100] = 0.85
    label = np.zeros(100_000, bool)
    label[:60] = True
    bin_sums, error = compute_reliability(probability, label)
    assert error == pytest.approx(0.25)
    assert bin_sums[:, 8] == pytest.approx([100, 85, 60])
    assert bin_sums[0, 0] == 99_900
