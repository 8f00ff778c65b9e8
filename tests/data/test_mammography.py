"""The breast view is independent of orientation and intensity scale, and is invertible."""

import numpy as np
import pytest

from sigmadice.data.geometry.image import Image, create_planar_affine
from sigmadice.data.geometry.resampling import Grid, resample
from sigmadice.data.layouts import read_dataset
from sigmadice.data.loading import load_image, load_label
from sigmadice.data.mammography import find_breast

X, Y = np.ogrid[:200, :240]
BREAST = np.sqrt(np.clip(1 - (X / 110) ** 2 - ((Y - 130) / 80) ** 2, 0, 1)).astype(np.float32)
BREAST *= np.random.default_rng(0).uniform(0.8, 1, BREAST.shape).astype(np.float32)
BREAST[170:190, 5:20] = 1  # a lead marker
# The breast with its chest wall at each edge of the image.
ORIENTED_BREASTS = {"left": BREAST, "right": BREAST[::-1], "top": BREAST.T, "bottom": BREAST[::-1].T}


def create_image(array):
    return Image(array[None], create_planar_affine(0.1, 0.2))


def apply_breast_view(array):
    image = create_image(array)
    return find_breast(image).transform_image(image)


@pytest.mark.parametrize("array", ORIENTED_BREASTS.values(), ids=ORIENTED_BREASTS)
def test_view_is_invariant_to_orientation_gain_and_offset(array):
    expected = apply_breast_view(BREAST).array
    np.testing.assert_allclose(apply_breast_view(array * 4000 + 300).array, expected, atol=1e-5)
    assert 110 <= expected.shape[1] < 130
    assert (expected.min(), expected.max()) == (0, 1)


@pytest.mark.parametrize("array", ORIENTED_BREASTS.values(), ids=ORIENTED_BREASTS)
def test_view_resamples_back_to_the_original_pixels(array):
    image = create_image(array)
    view = find_breast(image)
    transformed = view.transform_image(image)
    restored = resample(transformed.array[0], Grid.from_image(transformed), Grid.from_image(image))
    low, high = view.window
    np.testing.assert_allclose(restored[view.box], np.clip((image.array[0][view.box] - low) / (high - low), 0, 1))
    assert restored.sum() == pytest.approx(transformed.array.sum())


def test_blank_image_is_not_cropped():
    assert apply_breast_view(np.zeros((9, 7), np.float32)).shape == (9, 7)


def test_crop_contains_every_real_mass(real_data):
    for case in read_dataset(real_data / "cbis_ddsm_mass").cases[::10]:
        image = load_image(case.image)
        label = load_label(case.label, image)
        assert label[find_breast(image).box].sum() == label.sum(), case.name
