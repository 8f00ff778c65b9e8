"""Finding the unlabelled twin of a labelled structure, such as the other kidney, by template matching."""

import numpy as np
from scipy import ndimage, signal

# A twin's minimum correlation with the mirrored template, and its maximum factor of difference in contrast.
MIN_CORRELATION = 0.6
MAX_CONTRAST_RATIO = 2.0
# As fractions of the structure's extent: the template's margin, the search range across the mirror axis, and the
# twin's minimum distance along it.
MARGIN_FRACTION = 0.25
TOLERANCE_FRACTION = 0.5
MIN_DISTANCE_FRACTION = 0.75
# Larger structures are subsampled to about this many voxels along each axis.
MAX_STRUCTURE_SIZE = 12
# In subsampled voxels. Without smoothing, noise hides a twin of low contrast.
SMOOTHING_SIGMA = 0.7


def find_twin_side(image: np.ndarray, mask: np.ndarray, axis: int) -> int:
    """Search along `axis` for the mirror image of the region around `mask`, by normalised cross-correlation.

    Args:
        image: intensities, (*spatial).
        mask: the labelled structure, boolean and not empty, (*spatial).
        axis: the spatial axis along which the template is mirrored and moved.

    Returns:
        1 if the best match lies at higher indices than `mask`, -1 if at lower indices, and 0 if there is no match.
    """
    coordinates = np.argwhere(mask)
    lower = coordinates.min(axis=0)
    full_extent = coordinates.max(axis=0) + 1 - lower
    strides = np.ceil(full_extent / MAX_STRUCTURE_SIZE).astype(int)
    extent = np.ceil(full_extent / strides).astype(int)
    margin = np.ceil(MARGIN_FRACTION * extent).astype(int)
    template = _sample_box(image, lower, strides, -margin, extent + margin)

    # The range of the template's shifts: the whole image along `axis`, and a tolerance along the others.
    max_shift = np.ceil(TOLERANCE_FRACTION * extent).astype(int)
    min_shift = -max_shift
    min_shift[axis] = -(lower[axis] // strides[axis])
    max_shift[axis] = (image.shape[axis] - lower[axis] - full_extent[axis]) // strides[axis]
    region = _sample_box(image, lower, strides, min_shift - margin, max_shift + extent + margin)

    correlations = _correlate_template(region, np.flip(template, axis))
    shifts = np.arange(min_shift[axis], max_shift[axis] + 1)
    best_correlations = np.moveaxis(correlations, axis, 0).reshape(len(shifts), -1).max(axis=1)
    best_correlations[np.abs(shifts) < MIN_DISTANCE_FRACTION * extent[axis]] = 0
    if best_correlations.max() < MIN_CORRELATION:
        return 0
    return int(np.sign(shifts[best_correlations.argmax()]))


def _sample_box(
    image: np.ndarray, origin: np.ndarray, strides: np.ndarray, start: np.ndarray, stop: np.ndarray
) -> np.ndarray:
    """The smoothed voxels at `origin + strides * index` for `start <= index < stop`. The image's border repeats."""
    indices = [
        (origin[axis] + strides[axis] * np.arange(start[axis], stop[axis])).clip(0, image.shape[axis] - 1)
        for axis in range(image.ndim)
    ]
    return ndimage.gaussian_filter(image[np.ix_(*indices)].astype(np.float64), SMOOTHING_SIGMA)


def _correlate_template(region: np.ndarray, template: np.ndarray) -> np.ndarray:
    """Pearson's correlation of `template` with each window of `region`, or 0 where their contrasts differ."""
    centred_region = region - region.mean()
    centred_template = template - template.mean()
    weights = np.full(template.shape, 1 / template.size)
    means = signal.correlate(centred_region, weights, "valid", "fft")
    mean_squares = signal.correlate(centred_region**2, weights, "valid", "fft")
    covariances = signal.correlate(centred_region, centred_template * weights, "valid", "fft")
    window_sds = np.sqrt((mean_squares - means**2).clip(min=0))
    template_sd = template.std()
    is_comparable = (window_sds > template_sd / MAX_CONTRAST_RATIO) & (window_sds < template_sd * MAX_CONTRAST_RATIO)
    return np.divide(covariances, window_sds * template_sd, out=np.zeros_like(covariances), where=is_comparable)
