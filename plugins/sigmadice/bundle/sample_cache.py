"""Preprocessed training images, each computed once: in memory up to `MAX_MEMORY_BYTES`, then in files."""

import functools
import tempfile
from dataclasses import dataclass, fields
from pathlib import Path
from typing import ClassVar

import numpy as np

from sigmadice import __version__
from sigmadice.data.geometry.resampling import Grid, resample
from sigmadice.data.label_layers import extract_class_mask, get_layers, stack_labels
from sigmadice.data.plan import Plan
from sigmadice.data.samples import Sample, load_sample
from sigmadice.io.files import compute_text_digest, write_atomically

MAX_MEMORY_BYTES = 2**29
VOXELS_PER_CLASS = 256


@dataclass(frozen=True)
class PreprocessedSample:
    """A training sample on the plan's grid.

    Attributes:
        image: normalised intensities, (channel, *spatial).
        labels: the label and then each rater's, (1 + rater, *spatial), with the plan's classes numbered from 1.
            If structures overlap, (1 + rater, layer, *spatial).
        voxels: voxel indices spread evenly over each class in the label, (class, `VOXELS_PER_CLASS`, axis).
        is_drawn: whether each of the plan's classes was drawn, (class,).
    """

    image: np.ndarray
    labels: np.ndarray
    voxels: np.ndarray
    is_drawn: np.ndarray

    def get_class_mask(self, class_index: int) -> np.ndarray | None:
        """Get one class of the label.

        Args:
            class_index: its index in the plan's classes, from 0.

        Returns:
            Booleans of (*spatial), or None if the class was not drawn.
        """
        if not self.is_drawn[class_index]:
            return None
        return extract_class_mask(self.labels[0], class_index + 1, self.image.ndim - 1)


class SampleCache:
    """Maps a `Sample` to its `PreprocessedSample`.

    All instances share the memory, so that a study's worker preprocesses an image once for all its models.

    Args:
        plan: defines the preprocessing.
        split: the split's number, which seeds the offsets of crops.
        directory: for the samples that exceed the memory limit. If None, a temporary directory.
    """

    _memory: ClassVar[dict[str, PreprocessedSample]] = {}
    _memory_bytes: ClassVar[int] = 0

    def __init__(self, plan: Plan, split: int, directory: Path | None) -> None:
        self.plan = plan
        self.split = split
        self.directory = directory
        settings = (__version__, plan.spacing, plan.windows, plan.find_breast, plan.classes, plan.crop and split)
        self.preprocessing_digest = compute_text_digest(repr(settings), 16)

    def __getitem__(self, sample: Sample) -> PreprocessedSample:
        key = f"{self.preprocessing_digest}-{sample.content_digest}"
        if key in SampleCache._memory:
            return SampleCache._memory[key]
        directory = self.directory or Path(_get_temporary_directory().name)
        paths = {field.name: directory / f"{key}-{field.name}.npy" for field in fields(PreprocessedSample)}
        if paths["is_drawn"].exists():  # It is written last.
            return PreprocessedSample(**{name: np.load(path, mmap_mode="r") for name, path in paths.items()})
        preprocessed = self._preprocess_sample(sample)
        byte_count = preprocessed.image.nbytes + preprocessed.labels.nbytes
        if SampleCache._memory_bytes + byte_count <= MAX_MEMORY_BYTES:
            SampleCache._memory[key] = preprocessed
            SampleCache._memory_bytes += byte_count
        else:
            for name, path in paths.items():
                with write_atomically(path) as temporary_path:
                    np.save(temporary_path, getattr(preprocessed, name))
        return preprocessed

    def _preprocess_sample(self, sample: Sample) -> PreprocessedSample:
        scan = load_sample(sample, self.split)
        assert scan.label is not None
        image = self.plan.preprocess_image(scan.image)
        labels = stack_labels([scan.label, *scan.raters], self.plan.image_dims)
        labels = resample(labels, Grid.from_image(scan.image), Grid.from_image(image))
        class_values = list(self.plan.classes.values())
        dtype = np.uint8 if len(class_values) <= np.iinfo(np.uint8).max else np.int16
        class_numbers = np.zeros(max(int(labels.max()), *class_values) + 1, dtype)
        class_numbers[class_values] = np.arange(1, len(class_values) + 1)
        labels = np.ascontiguousarray(class_numbers[labels])
        is_drawn = np.array([value not in scan.undrawn_classes for value in class_values])
        voxels = _select_class_voxels(get_layers(labels[0], self.plan.image_dims))
        return PreprocessedSample(image.array, labels, voxels, is_drawn)


def _select_class_voxels(layers: np.ndarray) -> np.ndarray:
    """Compute `PreprocessedSample.voxels` from a label of (layer, *spatial)."""
    coordinates = np.argwhere(layers).astype(np.int32)
    voxel_classes = layers[tuple(coordinates.T)]
    selected = []
    for class_number in np.unique(voxel_classes):
        class_coordinates = coordinates[voxel_classes == class_number, 1:]
        indices = np.linspace(0, len(class_coordinates) - 1, VOXELS_PER_CLASS).astype(int)
        selected.append(class_coordinates[indices])
    return np.array(selected, np.int32).reshape(-1, VOXELS_PER_CLASS, layers.ndim - 1)


@functools.cache
def _get_temporary_directory() -> tempfile.TemporaryDirectory:
    """One directory for the process. The cache keeps it until exit."""
    return tempfile.TemporaryDirectory(prefix="sigmadice-")
