"""Copies of the model's masks are refused as labels, and exact matches on sharp edges are accepted."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from sigmadice.data.geometry.image import Image
from sigmadice.data.geometry.resampling import Grid
from sigmadice.data.scans import Scan, compute_array_digest
from sigmadice.errors import InputError
from sigmadice.review.calibration import fit_calibration
from sigmadice.review.label_independence import SHARP_BOUNDARY_COLUMN
from sigmadice.review.sharp_edges import has_sharp_boundary
from sigmadice.runs.case_listing import CaseListing
from sigmadice.runs.reader import read_run
from sigmadice.runs.recorder import RunRecorder
from sigmadice.sampling.accumulator import Accumulator
from sigmadice.sampling.decoder import OutputClass, OutputDecoder
from sigmadice.sampling.prediction import Prediction

SHAPE = (40, 40)


def create_box(rng, contrast=120):
    """Return an image with a noise of standard deviation 10, and the label of its box."""
    label = np.zeros(SHAPE, bool)
    row, column = rng.integers(2, 28, 2)
    label[row : row + 8, column : column + 8] = True
    return contrast * label + rng.normal(0, 10, SHAPE), label


def create_peak(rng, noise=3):
    """Return an image with a Gaussian peak of 200, and the label of its half-maximum region."""
    rows, columns = np.indices(SHAPE) - rng.uniform(17, 23, (2, 1, 1))
    distance = np.hypot(rows, columns) / rng.uniform(7, 9)
    return 200 * 0.5 ** (distance**2) + rng.normal(0, noise, SHAPE), distance < 1


def record_run(directory, cases, level, gain=100.0):
    """Run a model with the logit `gain * (image - level)` on (image, label) pairs, and read the run."""
    decoder = OutputDecoder("sigmoid", (OutputClass("mass", 0, 0, (1,), (1,)),))
    with RunRecorder(directory, maps=False, previews=False, report=False) as recorder:
        recorder.start_run(["mass"], weights="abc", sampler="dropout", passes=2, seed=0)
        for index, (pixels, label) in enumerate(cases):
            image = Image(pixels[None].astype(np.float32), np.eye(4))
            scan = Scan(f"case{index:02}", f"p{index}", compute_array_digest(pixels), image, image, label.astype("u1"))
            accumulator = Accumulator(decoder)
            accumulator.add(gain * (torch.from_numpy(image.array) - level).expand(2, 1, 1, *SHAPE))
            mask = (pixels > level)[None].astype(np.uint8)
            recorder.add_case(Prediction(scan, accumulator, Grid.from_image(image), mask, None, "dropout", True))
        recorder.finish_run(CaseListing([]))
    return read_run(directory)


@pytest.mark.parametrize("contrast", [120, 50, -120])
def test_noisy_box_has_a_sharp_boundary(contrast):
    rng = np.random.default_rng(0)
    for _ in range(20):
        pixels, label = create_box(rng, contrast)
        assert has_sharp_boundary(np.stack([np.zeros(SHAPE), pixels]), label)


def test_thin_line_and_full_label_have_a_sharp_boundary():
    label = np.zeros(SHAPE, bool)
    label[20] = True
    assert has_sharp_boundary(200 * label[None].astype(np.uint8), label)
    assert has_sharp_boundary(np.zeros((1, *SHAPE)), np.ones(SHAPE, bool))


def test_thresholded_gradient_noise_and_partial_edge_have_no_sharp_boundary():
    rng = np.random.default_rng(0)
    for _ in range(20):
        for noise in (0, 3, 20):
            pixels, _ = create_peak(rng, noise)
            assert not has_sharp_boundary(pixels[None], pixels > 140)
        pixels, label = create_box(rng)
        blurred = ndimage.gaussian_filter(pixels, 0.7)
        assert not has_sharp_boundary(blurred[None], blurred > 60)
        assert not has_sharp_boundary(pixels[None], ndimage.binary_dilation(label))
        assert not has_sharp_boundary(pixels[None], label & np.roll(label, 4, axis=0))
        pixels = rng.normal(size=SHAPE)
        assert not has_sharp_boundary(pixels[None], pixels > 0)


@pytest.mark.parametrize("gain", [100, 0.003], ids=["confident", "tied"])
def test_perfect_model_on_sharp_edges_is_evaluated_and_calibrated(tmp_path, gain):
    rng = np.random.default_rng(0)
    run = record_run(tmp_path, [create_box(rng) for _ in range(22)], level=60, gain=gain)
    assert (run.results["dice"] == 1).all()
    assert fit_calibration(run, 0.8).cases == 22


def test_imperfect_model_with_exact_matches_on_sharp_edges_is_calibrated(tmp_path):
    rng = np.random.default_rng(0)
    run = record_run(tmp_path, [create_box(rng, contrast) for contrast in [120, 70] * 10], level=60)
    assert (run.results["dice"] == 1).sum() == 10
    assert fit_calibration(run, 0.8).cases == 20


@pytest.mark.parametrize("copy_count", [20, 6, 2])
def test_run_refuses_the_masks_of_a_confident_model(tmp_path, copy_count):
    rng = np.random.default_rng(0)
    cases = [create_peak(rng) for _ in range(20)]
    cases[:copy_count] = [(pixels, pixels > 140) for pixels, _ in cases[:copy_count]]
    with pytest.raises(InputError, match=rf"{copy_count} of 20 labels .* identical .*\(case00, case01"):
        record_run(tmp_path, cases, level=140)
    assert not (tmp_path / "results.csv").exists()
    with pytest.raises(InputError, match=f"the run was refused: .*{copy_count} of 20 labels"):
        read_run(tmp_path)


@pytest.mark.parametrize(("other_dice", "is_refused"), [(0.53, True), (0.99, False)])
def test_calibration_refuses_exact_matches_that_outnumber_near_matches(make_run, other_dice, is_refused):
    run = make_run(20, max_image_count=1)
    results = run.results.assign(dice=[1] * 6 + [other_dice] * 14, volume=150.0)
    inputs = run.inputs.assign(**{SHARP_BOUNDARY_COLUMN: ['{"mass": false}'] * 6 + [None] * 14})
    run = replace(run, results=results, inputs=inputs.assign(spacing_finest=1.0, spacing_coarsest=1.0))
    if is_refused:
        with pytest.raises(InputError, match="6 of 20 labels"):
            fit_calibration(run)
    else:
        assert fit_calibration(run).cases == 20
