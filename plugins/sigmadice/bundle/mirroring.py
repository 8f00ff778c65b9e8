"""The axes along which training may mirror an image without contradicting its label.

Mirroring turns a left kidney into a right one that is still labelled, so a network learns to segment both.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from sigmadice.bundle.training_data import TrainingData
from sigmadice.bundle.twin_search import find_twin_side
from sigmadice.data.geometry.resampling import Grid, resample
from sigmadice.data.label_layers import extract_class_mask, get_layers
from sigmadice.data.samples import Sample
from sigmadice.data.scans import load_scan

SAMPLES_PER_CLASS = 32
# The mean of offsets in [-1, 1]. It exceeds this if over 80 % of the labels lie on one side.
MAX_MEAN_OFFSET = 0.6
# The fraction of a class's samples that may have an unlabelled twin on one and the same side.
MAX_TWIN_FRACTION = 0.8
MAX_BODY_GRID_SIZE = 64
# In fewer samples, two classes keep their order, or a twin its side, by chance.
MIN_PAIR_COUNT = 5
REFERENCE_COUNT = 2  # The centres of the image and of the body.
SIDE_WORDS = {"left", "right", "l", "r", "lt", "rt"}

# Results of `_measure_positions` by (preprocessing, sample), and of `find_twin_side` by those, class and axis.
_POSITION_CACHE: dict[tuple[str, str], np.ndarray] = {}
_TWIN_SIDE_CACHE: dict[tuple[str, str, int, int], int] = {}


def has_body_side_name(class_names: Iterable[str]) -> bool:
    """Check for a word that means left or right.

    Args:
        class_names: names such as `Kidney_L` or `leftLung`.

    Returns:
        Whether any name contains one.
    """
    for name in class_names:
        without_vertebrae = re.sub(r"(?<![A-Za-z])[A-Z]\d+", "", name)  # L1 is not a side.
        words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", without_vertebrae)
        if any(word.lower() in SIDE_WORDS for word in words):
            return True
    return False


def choose_mirror_axes(data: TrainingData) -> tuple[int, ...]:
    """Choose the axes from the whole patient training pool, so that every mix of a split gets the same ones.

    An axis is excluded if, along it, a class lies on one side of the image, of the body, of another class, or of an
    unlabelled twin. Axis 0 (left to right) is also excluded if a class name contains a side.

    Args:
        data: the training data.

    Returns:
        Indices of the spatial axes in RAS orientation, each less than `data.plan.image_dims`.
    """
    samples = _select_samples(data.parts.train)
    is_excluded = _find_one_sided_axes(data, samples)
    is_excluded[0] |= has_body_side_name([*data.plan.classes, *data.training_metadata["structures"]])
    return tuple(
        axis
        for axis in np.flatnonzero(~is_excluded).tolist()
        if not any(_has_one_sided_twin(data, samples, value, axis) for value in data.plan.classes.values())
    )


def _select_samples(pool: Sequence[Sample]) -> list[Sample]:
    """About `SAMPLES_PER_CLASS` samples for each class, in a fixed random order."""
    sample_counts: Counter[int] = Counter()
    selected = []
    for sample in sorted(pool, key=lambda sample: sample.content_digest):
        if any(sample_counts[value] < SAMPLES_PER_CLASS for value in sample.classes):
            selected.append(sample)
            sample_counts.update(sample.classes)
    return selected


def _find_one_sided_axes(data: TrainingData, samples: Sequence[Sample]) -> np.ndarray:
    """For each axis, whether a class keeps to one side of a reference point or of another class."""
    is_one_sided = np.zeros(data.plan.image_dims, bool)
    if not samples:
        return is_one_sided
    positions = np.array([_get_positions(data, sample) for sample in samples])
    centres = positions[..., 0]
    spreads = positions[..., 1]
    for first, second in itertools.combinations(range(positions.shape[1]), 2):
        offsets = (centres[:, first] - centres[:, second]) / (spreads[:, first] + spreads[:, second] + 0.5)
        offsets = offsets[np.isfinite(offsets[:, 0])].clip(-1, 1)
        min_count = 1 if first < REFERENCE_COUNT else MIN_PAIR_COUNT
        if second >= REFERENCE_COUNT and len(offsets) >= min_count:
            is_one_sided |= np.abs(offsets.mean(axis=0)) > MAX_MEAN_OFFSET
    return is_one_sided


def _has_one_sided_twin(data: TrainingData, samples: Sequence[Sample], class_value: int, axis: int) -> bool:
    """Whether the class has an unlabelled twin on the same side in over `MAX_TWIN_FRACTION` of its samples."""
    positives = [sample for sample in samples if class_value in sample.classes][:SAMPLES_PER_CLASS]
    if len(positives) < MIN_PAIR_COUNT:
        return False
    side_counts: Counter[int] = Counter()
    for sample in positives:
        side_counts[_get_twin_side(data, sample, class_value, axis)] += 1
        remaining_count = len(positives) - side_counts.total()
        if max(side_counts[-1], side_counts[1]) + remaining_count <= MAX_TWIN_FRACTION * len(positives):
            return False
    return True


def _get_twin_side(data: TrainingData, sample: Sample, class_value: int, axis: int) -> int:
    key = (data.sample_cache.preprocessing_digest, sample.content_digest, class_value, axis)
    if key not in _TWIN_SIDE_CACHE:
        image, label, label_values = _load_whole_image(data, sample)
        mask = extract_class_mask(label, label_values[class_value], image.ndim)
        _TWIN_SIDE_CACHE[key] = find_twin_side(image, mask, axis) if mask.any() else 0
    return _TWIN_SIDE_CACHE[key]


def _get_positions(data: TrainingData, sample: Sample) -> np.ndarray:
    key = (data.sample_cache.preprocessing_digest, sample.content_digest)
    if key not in _POSITION_CACHE:
        image, label, label_values = _load_whole_image(data, sample)
        _POSITION_CACHE[key] = _measure_positions(image, label, list(label_values.values()))
    return _POSITION_CACHE[key]


def _load_whole_image(data: TrainingData, sample: Sample) -> tuple[np.ndarray, np.ndarray, dict[int, int]]:
    """Return the first channel and the label in RAS orientation, and the value in that label of each class value."""
    class_values = data.plan.classes.values()
    if not sample.crop:
        preprocessed = data.sample_cache[sample]
        class_numbers = {value: number for number, value in enumerate(class_values, 1)}
        return preprocessed.image[0], preprocessed.labels[0], class_numbers
    # A crop has a random offset, so only the whole image shows on which side its lesion lies.
    scan = load_scan(sample.case)
    assert scan.label is not None
    grid = Grid.from_image(scan.image)
    image = resample(scan.image.array[0], grid, grid.reorient_to_ras())
    label = resample(scan.label, grid, grid.reorient_to_ras())
    return image, label, {value: value for value in class_values}


def _measure_positions(image: np.ndarray, label: np.ndarray, label_values: Sequence[int]) -> np.ndarray:
    """Measure the image's centre, the body's centre, and each class of `label_values`.

    Returns:
        (reference or class, axis, 2): the centre and the standard deviation in voxels. NaN for an absent class.
    """
    positions = np.full((REFERENCE_COUNT + len(label_values), image.ndim, 2), np.nan)
    positions[:REFERENCE_COUNT, :, 1] = 0
    positions[:REFERENCE_COUNT, :, 0] = _find_body_centre(image)
    layers = get_layers(label, image.ndim)
    coordinates = np.argwhere(layers)[:, 1:]
    if not len(coordinates):
        return positions
    indices = tuple(coordinates.T)
    label_intensity = image[indices].mean()
    for axis in range(image.ndim):
        # If the label's mirror image is air, as beside a breast, the image's centre is not the body's midline.
        mirrored_intensity = np.flip(image, axis)[indices].mean()
        if abs(mirrored_intensity - label_intensity) <= mirrored_intensity - image.min():
            positions[0, axis, 0] = (image.shape[axis] - 1) / 2
    voxel_values = layers[layers > 0]
    for position, value in zip(positions[REFERENCE_COUNT:], label_values, strict=True):
        class_coordinates = coordinates[voxel_values == value]
        if len(class_coordinates):
            position[:] = np.stack([class_coordinates.mean(axis=0), class_coordinates.std(axis=0)], axis=1)
    return positions


def _find_body_centre(image: np.ndarray) -> np.ndarray:
    """The centre of the extent of the bright voxels, or NaN for a constant image."""
    strides = np.maximum(np.array(image.shape) // MAX_BODY_GRID_SIZE, 1)
    subsampled = image[tuple(slice(None, None, stride) for stride in strides)]
    coordinates = np.argwhere(subsampled > np.percentile(subsampled, [1, 99.9]).mean())
    if not len(coordinates):
        return np.full(image.ndim, np.nan)
    return strides * np.percentile(coordinates, [2, 98], axis=0).mean(axis=0)
