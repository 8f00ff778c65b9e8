"""The detection of out-of-distribution inputs, and the invariances of the image features."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

from sigmadice.data.geometry.image import Image
from sigmadice.review.ood.detector import fit_reference, get_ood_reasons
from sigmadice.review.ood.features import compute_image_features


def create_inputs_table(images):
    return pd.DataFrame([{"patient": str(index)} | compute_image_features(image) for index, image in enumerate(images)])


def transform_pixels(image, transform):
    return replace(image, array=transform(image.array))


PERTURBATION_BY_REASON = {
    "looks blurred": lambda image: transform_pixels(
        image, lambda pixels: ndimage.gaussian_filter(pixels, 1, axes=(1, 2))
    ),
    "looks inverted": lambda image: transform_pixels(image, lambda pixels: 255 - pixels),
    "another texture": lambda image: transform_pixels(image, lambda pixels: pixels + 60 * (np.arange(32) // 2 % 2)),
    "another intensity range": lambda image: transform_pixels(image, lambda pixels: pixels * 16),
    "another modality (CT)": lambda image: replace(image, modality="CT"),
    "another spacing": lambda image: replace(image, affine=np.diag([1.4, 1.4, 1, 1])),
    "spacing in pixels": lambda image: replace(image, in_mm=False),
    "another kind of image (2D with 3": lambda image: transform_pixels(image, lambda pixels: pixels.repeat(3, axis=0)),
    "blank or tiny": lambda image: transform_pixels(image, np.zeros_like),
}


@pytest.fixture(scope="module")
def images(make_image):
    rng = np.random.default_rng(0)
    return [make_image(rng) for _ in range(500)]


@pytest.fixture(scope="module")
def in_distribution_inputs(images):
    return create_inputs_table(images)


@pytest.mark.parametrize("reason", PERTURBATION_BY_REASON)
def test_perturbed_input_is_flagged_with_its_reason(images, in_distribution_inputs, reason):
    reasons = get_ood_reasons(
        create_inputs_table(map(PERTURBATION_BY_REASON[reason], images[-20:])),
        fit_reference(in_distribution_inputs[:40]),
        {},
    )
    assert reasons.str.contains(reason, regex=False).all()


@pytest.mark.parametrize("reason", PERTURBATION_BY_REASON)
def test_without_a_calibration_an_input_is_compared_with_its_run(images, reason):
    reasons = get_ood_reasons(create_inputs_table([PERTURBATION_BY_REASON[reason](images[0]), *images[1:30]]), None, {})
    assert reason in reasons[0]
    assert (reasons[1:] != "").sum() <= 1


@pytest.mark.parametrize("patient_count", [13, 50])
def test_false_positive_rate_is_at_most_five_percent(in_distribution_inputs, patient_count):
    references = [
        fit_reference(in_distribution_inputs[start : start + patient_count]) for start in range(0, 200, patient_count)
    ]
    assert (
        np.mean([get_ood_reasons(in_distribution_inputs[220:], reference, {}) != "" for reference in references])
        <= 0.05
    )


def test_only_the_intensity_sign_is_tested_if_the_scale_is_arbitrary(images):
    gains = [1, 10] * 20
    reference = fit_reference(
        create_inputs_table(
            replace(image, array=image.array * gain) for image, gain in zip(images, gains, strict=False)
        )
    )
    amplified = replace(images[-1], array=images[-1].array * 1e4)
    negative = replace(images[-1], array=images[-1].array - 999)
    assert get_ood_reasons(create_inputs_table([amplified, negative]), reference, {}).str.contains(
        "range"
    ).tolist() == [False, True]


def test_missing_modality_matches_any_modality(images, in_distribution_inputs):
    inputs_without_modality = create_inputs_table(replace(image, modality="") for image in images[:40])
    assert (
        not get_ood_reasons(inputs_without_modality, fit_reference(in_distribution_inputs[:40]), {})
        .str.contains("modality")
        .any()
    )
    assert (
        not get_ood_reasons(in_distribution_inputs[:40], fit_reference(inputs_without_modality), {})
        .str.contains("modality")
        .any()
    )


def test_single_input_is_checked_against_the_declared_format(images):
    declared = {"modality": "CT", "format": "hounsfield"}
    scan = replace(images[0], modality="")
    assert (
        get_ood_reasons(create_inputs_table([transform_pixels(scan, lambda pixels: pixels - 500)]), None, declared)[0]
        == ""
    )
    assert get_ood_reasons(create_inputs_table([scan]), None, declared)[0] == "not in Hounsfield units"
    assert (
        "another modality (MR)"
        in get_ood_reasons(create_inputs_table([replace(scan, modality="MR")]), None, declared)[0]
    )


def test_swapped_channels_are_detected(images):
    two_channel_images = [transform_pixels(image, lambda pixels: np.r_[pixels, 255 - pixels]) for image in images[:41]]
    swapped = create_inputs_table([transform_pixels(two_channel_images[-1], lambda pixels: pixels[::-1])])
    assert (
        "looks inverted in channel 2"
        in get_ood_reasons(swapped, fit_reference(create_inputs_table(two_channel_images[:40])), {})[0]
    )


def test_inversion_negates_only_the_polarity_features(images):
    features = create_inputs_table([images[0], transform_pixels(images[0], lambda pixels: 7 - 3 * pixels)])
    polarity = features.filter(like="polarity")
    other_features = features.filter(regex="spectrum|structure")
    np.testing.assert_allclose(polarity.loc[1], -polarity.loc[0], atol=1e-4)
    np.testing.assert_allclose(other_features.loc[1], other_features.loc[0], atol=1e-3)


def test_features_are_invariant_to_axis_order():
    voxels = ndimage.gaussian_filter(np.random.default_rng(0).gamma(1, size=(1, 20, 24, 16)), (0, 0.5, 1, 2))
    transposed = Image(voxels.transpose(0, 3, 2, 1), np.eye(4)[:, [2, 1, 0, 3]])
    assert compute_image_features(transposed) == pytest.approx(
        compute_image_features(Image(voxels, np.eye(4))), abs=1e-3
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(1, 1), (3, 40), (12, 12), (2100, 30), (20, 20, 1), (1, 30, 30), (12, 12, 3)])
def test_degenerate_shapes_give_finite_features(shape):
    pixels = np.zeros((1, *shape), np.float32)
    pixels.flat[0] = 1
    values = [
        value for value in compute_image_features(Image(pixels, np.eye(4))).values() if not isinstance(value, str)
    ]
    assert np.isfinite(values).all()
