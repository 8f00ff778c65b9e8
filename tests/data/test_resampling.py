"""Resampling between grids, against SciPy and closed forms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from sigmadice.data.geometry.resampling import (
    Grid,
    apply_antialiasing,
    compute_covering_box,
    compute_voxel_transform,
    resample,
)

SPACINGS = st.lists(st.floats(0.5, 3), min_size=3, max_size=3).map(np.array)


@st.composite
def draw_grid(draw):
    affine = np.eye(4)
    signs = draw(st.lists(st.sampled_from([-1, 1]), min_size=3, max_size=3))
    rotation = Rotation.from_euler("z", draw(st.sampled_from([0, 0.2]))).as_matrix()
    affine[:3, :3] = rotation @ np.eye(3)[:, draw(st.permutations(range(3)))] * draw(SPACINGS) * signs
    return Grid((6, 7, 8), affine)


@given(draw_grid(), SPACINGS)
def test_linear_resampling_matches_scipy(grid, spacing):
    array = np.random.default_rng(0).random(grid.shape, np.float32)
    target = grid.reorient_to_ras().with_spacing(spacing)
    expected = ndimage.affine_transform(
        array, *compute_voxel_transform(grid, target), target.shape, order=1, mode="nearest"
    )
    np.testing.assert_allclose(resample(array, grid, target, linear=True), expected, atol=2e-3)
    assert np.prod(target.shape) * target.voxel_size == pytest.approx(array.size * grid.voxel_size)


@given(draw_grid())
def test_reorientation_round_trips(grid):
    array = np.arange(6 * 7 * 8).reshape(grid.shape)
    ras_grid = grid.reorient_to_ras()
    assert (ras_grid.affine.diagonal() > 0).all()
    assert np.array_equal(resample(resample(array, grid, ras_grid), ras_grid, grid), array)


@given(draw_grid(), SPACINGS)
def test_covering_box_contains_the_resampled_crop(grid, spacing):
    cropped_grid = grid.crop(np.s_[1:4, 2:7, 0:3])
    target = grid.reorient_to_ras().with_spacing(spacing)
    resampled = resample(np.ones(cropped_grid.shape), cropped_grid, target)
    assert resampled[compute_covering_box(cropped_grid, target)].sum() == resampled.sum()


def test_oblique_resampling_preserves_world_coordinates():
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("z", 0.5).as_matrix()
    array = np.zeros((30, 30, 3), np.float32)
    array[19:22, 9:12, 1] = 1
    resampled = resample(array, Grid(array.shape, affine), Grid(array.shape, np.eye(4)), linear=True)
    assert ndimage.center_of_mass(resampled) == pytest.approx(affine[:3, :3] @ [20, 10, 1], abs=0.05)


def test_antialiasing_filters_only_the_downsampled_axis():
    noise = np.random.default_rng(0).normal(size=(1, 400, 60))
    fine_grid = Grid((400, 60), np.eye(4))
    coarse_grid = fine_grid.with_spacing(np.array([8.0, 1.0]))
    downsampled = resample(apply_antialiasing(noise, fine_grid, coarse_grid), fine_grid, coarse_grid, linear=True)[0]
    assert downsampled.std() < 8**-0.5
    assert abs(np.corrcoef(downsampled[:, 1:].ravel(), downsampled[:, :-1].ravel())[0, 1]) < 0.1
    assert apply_antialiasing(noise, fine_grid, fine_grid) is noise
