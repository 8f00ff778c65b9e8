"""A test of whether the boundary of a label is a step edge of the image.

Along each axis, every pair of neighbouring voxels with one inside the label and one outside has a profile of four
intensities `a, b | c, d`. At a step edge, the boundary step `|b - c|` is large and the adjacent steps `a - b` and
`c - d` are only noise. On a blurred edge all three are alike.
"""

import numpy as np

_PADDING = 2
_MIN_STEP_TO_RANGE_RATIO = 0.1
_MIN_STEP_TO_NOISE_RATIO = 3.5
# Below the median, because half of the adjacent steps of a structure that is one voxel thick are boundary steps.
_NOISE_QUANTILE = 0.4
_MAX_BLUR_RATIO = 0.2
_WEAK_STEP_RATIO = 0.4
_MAX_WEAK_STEP_SHARE = 0.15


def has_sharp_boundary(image: np.ndarray, label: np.ndarray) -> bool:
    """Test whether one channel of `image` has a step edge along almost the whole boundary of `label`.

    The step must be about four standard deviations of the noise or more.

    Args:
        image: Intensities, (channel, *spatial).
        label: Booleans, (*spatial), with at least one True.

    Returns:
        The result of the test. It is True for a label that fills the image, and therefore has no boundary.
    """
    if label.all():
        return True
    box = tuple(slice(max(indices.min() - _PADDING, 0), indices.max() + 1 + _PADDING) for indices in label.nonzero())
    return any(_is_step_edge(_extract_boundary_profiles(channel[box], label[box])) for channel in image)


def _extract_boundary_profiles(channel: np.ndarray, label: np.ndarray) -> np.ndarray:
    """Return the intensities `a, b, c, d` as (4, pair). Beyond the image, the border voxel is repeated."""
    offsets = np.arange(-1, 3)[:, None]
    profiles = []
    for axis, size in enumerate(label.shape):
        indices = list(np.diff(label, axis=axis).nonzero())
        indices[axis] = np.clip(indices[axis] + offsets, 0, size - 1)
        profiles.append(channel[tuple(indices)])
    return np.concatenate(profiles, axis=1).astype(float)


def _is_step_edge(profiles: np.ndarray) -> bool:
    steps = np.diff(profiles, axis=0)
    steps *= np.where(steps[1] < 0, -1, 1)
    boundary_steps = steps[1]
    adjacent_steps = steps[[0, 2]]
    median_step = np.median(boundary_steps)
    noise_level = np.quantile(np.abs(adjacent_steps), _NOISE_QUANTILE)
    return bool(
        median_step > _MIN_STEP_TO_RANGE_RATIO * np.ptp(profiles)  # Not one grey level of a quantised gradient.
        and median_step > _MIN_STEP_TO_NOISE_RATIO * noise_level  # Not thresholded noise.
        and adjacent_steps.sum() < _MAX_BLUR_RATIO * boundary_steps.sum()  # Not a blurred edge.
        and np.mean(boundary_steps < _WEAK_STEP_RATIO * median_step) <= _MAX_WEAK_STEP_SHARE  # Not a partial edge.
    )
