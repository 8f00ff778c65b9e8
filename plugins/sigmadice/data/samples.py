"""Indexing a labelled data set: one pass that checks every file, and keeps what splits and plans need."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sigmadice.data.cases import Case, DataSet, ImageSource
from sigmadice.data.class_matching import find_label_values
from sigmadice.data.geometry.crop_windows import (
    Box,
    find_lesion_boxes,
    fits_in_crop,
    get_location_window,
    sample_offset_window,
)
from sigmadice.data.geometry.image import Image
from sigmadice.data.geometry.resampling import Grid
from sigmadice.data.label_layers import flatten_layers, get_layers
from sigmadice.data.label_values import LabelValues, describe_label_values, find_label_value_problems
from sigmadice.data.layouts import read_dataset
from sigmadice.data.scans import DIGEST_LENGTH, Scan, compute_array_digest, load_scan
from sigmadice.errors import InputError, raise_problems
from sigmadice.io.files import compute_text_digest

_QUANTILE_COUNT = 64
# NIfTI does not name the modality. An image with a value below this contains air (-1000 HU), and so is CT.
_AIR_THRESHOLD_HU = -700


@dataclass(frozen=True, eq=False)
class Sample:
    """The unit of training and scoring: an image or, under `crop`, the window around one of its lesions.

    Attributes:
        name: the case name, with `#n` appended if the case has several lesions.
        patient: the patient id.
        case: the files.
        digest: identifies the pixels of the whole image.
        content_digest: identifies everything that a model can learn from this sample.
        classes: the non-zero label values that it contains.
        shape: the spatial shape, in RAS axis order.
        spacing: the voxel spacing, in RAS axis order.
        in_mm: whether the file gives a spacing.
        modality: the DICOM code, or "".
        intensities: (channel, 64) quantiles of the labelled voxels; NaN if the label is empty.
        crop: the window's side in voxels, or None for a whole image.
        lesion: the lesion's bounding box, if the window is positioned by the label.
        channel_modalities: the DICOM code of each channel, or "" where it is unknown.
        undrawn_classes: the label values that were not drawn for the case.
        layer_count: the most layers that the label or a rater has; above 1 if structures overlap.
    """

    name: str
    patient: str
    case: Case
    digest: str
    content_digest: str
    classes: tuple[int, ...]
    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    in_mm: bool
    modality: str
    intensities: np.ndarray
    crop: int | None = None
    lesion: Box | None = None
    channel_modalities: tuple[str, ...] = ()
    undrawn_classes: tuple[int, ...] = ()
    layer_count: int = 1

    @property
    def channel_count(self) -> int:
        """The number of image channels."""
        return len(self.intensities)

    @property
    def subgroups(self) -> Mapping[str, str]:
        """The case's level of each subgroup variable."""
        return self.case.subgroups


@dataclass(frozen=True)
class DataSetIndex:
    """The result of `index_dataset`.

    Attributes:
        data_set: the cases as they were listed.
        samples: the usable samples, sorted by case name.
        oversized_lesion_count: the lesions that were excluded because they do not fit the crop.
        excluded_negative_count: the images that were excluded for an empty label.
        unlabelled_count: the cases that have no label.
        failures: each case that could not be read, with the error message.
        undrawn_count: the images that were excluded because none of the classes was drawn.
    """

    data_set: DataSet
    samples: tuple[Sample, ...]
    oversized_lesion_count: int
    excluded_negative_count: int
    unlabelled_count: int
    failures: tuple[tuple[Case, str], ...]
    undrawn_count: int = 0

    @property
    def classes(self) -> tuple[int, ...]:
        """The sorted non-zero label values of all samples."""
        return tuple(sorted({value for sample in self.samples for value in sample.classes}))

    @property
    def digest(self) -> str:
        """A SHA-256 digest of the samples' names, patients, content and subgroups, and of the class names."""
        sample_keys = [
            (sample.name, sample.patient, sample.content_digest, sorted(sample.subgroups.items()))
            for sample in self.samples
        ]
        return compute_text_digest(repr((sample_keys, sorted(self.data_set.class_names.items()))))

    @property
    def notes(self) -> list[str]:
        """The data set's notes, and a sentence for each kind of exclusion."""
        exclusion_counts = {
            "Lesions left out because they do not fit the crop": self.oversized_lesion_count,
            "Images left out for an empty label": self.excluded_negative_count,
            "Images left out for having no label": self.unlabelled_count,
            "Images left out because none of the structures was drawn": self.undrawn_count,
        }
        notes = [*self.data_set.notes, *(f"{reason}: {count}." for reason, count in exclusion_counts.items() if count)]
        if undrawn_counts := Counter(value for sample in self.samples for value in sample.undrawn_classes):
            names = self.data_set.class_names
            counts = ", ".join(
                f"{names.get(value, value)} in {count:,}" for value, count in sorted(undrawn_counts.items())
            )
            notes.append(
                f"Not drawn, and so left out of the loss and the scores: {counts} of {len(self.samples):,} images."
            )
        return notes


def index_dataset(
    path: Path,
    crop: int | None,
    negatives: str,
    structures: Sequence[str] = (),
    strict: bool = True,
    model_class_names: Sequence[str] = (),
) -> DataSetIndex:
    """Read every labelled case of a data set. A case whose files have not changed is read once per process.

    Args:
        path: the data set.
        crop: the side of the window around each lesion in voxels, or None for whole images.
        negatives: "include" keeps the images whose label is empty.
        structures: passed to `read_dataset`.
        strict: raise on any faulty or unlabelled case, instead of listing it in the result.
        model_class_names: passed to `read_dataset`.

    Returns:
        The samples, and the counts of what was excluded.

    Raises:
        InputError: if no sample remains or, if `strict`, a case is faulty or unlabelled.
    """
    data_set = read_dataset(path, structures, strict, model_class_names)
    labelled_cases = sorted((case for case in data_set.cases if case.label), key=lambda case: case.name)
    if not labelled_cases:
        raise InputError(f"{path}: no case has a label")
    case_indices = []
    failures = []
    for case in labelled_cases:
        try:
            case_indices.append(_index_case(_CaseKey.from_case(case), crop))
        except InputError as error:
            failures.append((case, str(error)))
    all_samples = [sample for case_index in case_indices for sample in case_index.samples]
    class_count = max(len(data_set.class_names), 1)
    drawn_samples = [sample for sample in all_samples if len(sample.undrawn_classes) < class_count]
    undrawn_count = len(all_samples) - len(drawn_samples)
    samples = [sample for sample in drawn_samples if sample.classes or negatives == "include"]
    negative_count = len(drawn_samples) - len(samples)
    oversized_count = sum(case_index.oversized_lesion_count for case_index in case_indices)
    if strict:
        problems = [message for _, message in failures]
        problems += [f"{case.image.paths[0]}: has no label" for case in data_set.cases if not case.label]
        problems += find_incompatible_samples(samples)
        problems += _find_value_problems(case_indices, data_set.class_names, is_complete=not failures)
        raise_problems(problems)
    if not samples and not failures:
        raise InputError(
            f"{path}: nothing is left: {negative_count + undrawn_count} labels are empty, "
            f"and {oversized_count} lesions exceed the crop"
        )
    return DataSetIndex(
        data_set=data_set,
        samples=tuple(samples),
        oversized_lesion_count=oversized_count,
        excluded_negative_count=negative_count,
        unlabelled_count=len(data_set.cases) - len(labelled_cases),
        failures=tuple(failures),
        undrawn_count=undrawn_count,
    )


def find_incompatible_samples(samples: Sequence[Sample]) -> list[str]:
    """Find the samples that one network cannot take together with the first.

    Args:
        samples: the samples of one training.

    Returns:
        A message for each sample with another axis or channel count.
    """
    descriptions = [f"{len(sample.shape)}D with {sample.channel_count} channel(s)" for sample in samples]
    return [
        f"{sample.case.image.paths[0]}: is {description}, but {samples[0].case.image.paths[0]} is {descriptions[0]}"
        for sample, description in zip(samples, descriptions, strict=True)
        if description != descriptions[0]
    ]


def load_sample(sample: Sample, split: int = 0) -> Scan:
    """Read the pixels of a sample.

    Args:
        sample: from `index_dataset`.
        split: with the sample's content, it seeds the offset of a window that the label positions.

    Returns:
        The scan under the sample's name, cropped to its window if it has one.

    Raises:
        InputError: if a file is unreadable.
    """
    scan = replace(load_scan(sample.case), name=sample.name)
    if sample.crop is None:
        return scan
    if sample.case.location:
        return scan.crop(get_location_window(sample.case, scan.image.shape, sample.crop))
    rng = np.random.default_rng([split, int(sample.content_digest, 16)])
    return scan.crop(sample_offset_window(sample.lesion, scan.image.shape, sample.crop, rng))


@dataclass(frozen=True)
class _CaseKey:
    """A hashable cache key for a case, which changes when one of its files does."""

    case: Case = field(compare=False)
    case_repr: str
    file_states: tuple[tuple[int, int, int], ...]

    @classmethod
    def from_case(cls, case: Case) -> "_CaseKey":
        stats = [path.stat() for source in case.sources for path in source.paths if path.exists()]
        return cls(case, repr(case), tuple((stat.st_size, stat.st_ino, stat.st_ctime_ns) for stat in stats))


class _CaseIndex(NamedTuple):
    samples: list[Sample]
    oversized_lesion_count: int
    label_values: LabelValues
    rater_values: list[LabelValues]


@functools.cache
def _index_case(key: _CaseKey, crop: int | None) -> _CaseIndex:
    case = key.case
    scan = load_scan(case)
    assert scan.label is not None
    label_values, *rater_values = map(describe_label_values, case.label_sources, (scan.label, *scan.raters))
    samples, oversized_lesion_count = _create_case_samples(case, scan, crop)
    return _CaseIndex(samples, oversized_lesion_count, label_values, rater_values)


def _find_value_problems(
    case_indices: Sequence[_CaseIndex], class_names: Mapping[int, str], is_complete: bool
) -> list[str]:
    """Check the label values. Raters are compared with the labels only if every case was read (`is_complete`)."""
    labels = [case_index.label_values for case_index in case_indices]
    raters = [rater for case_index in case_indices for rater in case_index.rater_values]
    problems = find_label_value_problems(labels + raters, class_names)
    classes = {value for label in labels for value in label.values}
    if problems or class_names or not is_complete or not classes:
        return problems
    return [
        f"{rater.source.paths[0]}: holds class {min(extra_values)}, which no label has"
        for rater in raters
        if (extra_values := set(rater.values) - classes)
    ]


def _create_case_samples(case: Case, scan: Scan, crop: int | None) -> tuple[list[Sample], int]:
    """Return the samples of `case`, and the number of its lesions that do not fit the crop."""
    assert scan.label is not None
    if crop is None:
        return [_create_sample(case, scan, crop)], 0
    if case.location:
        return [_create_sample(case, scan.crop(get_location_window(case, scan.image.shape, crop)), crop)], 0
    shape = scan.image.shape
    lesion_boxes = find_lesion_boxes(flatten_layers(scan.label, len(shape))) if max(shape) > crop else []
    if not lesion_boxes:
        return [_create_sample(case, scan, crop)], 0
    samples = []
    for number, lesion_box in enumerate(lesion_boxes, 1):
        if fits_in_crop(lesion_box, crop):
            name = f"{case.name}#{number}" if len(lesion_boxes) > 1 else case.name
            samples.append(replace(_create_sample(case, scan, crop, lesion_box), name=name))
    return samples, len(lesion_boxes) - len(samples)


def _create_sample(case: Case, scan: Scan, crop: int | None, lesion_box: Box | None = None) -> Sample:
    assert scan.label is not None
    image = scan.image
    grid = Grid.from_image(image).reorient_to_ras()
    box = lesion_box or ()  # An empty index selects the whole array.
    spatial_dims = len(image.shape)
    layers = get_layers(scan.label, spatial_dims)[:, *box]
    is_foreground = layers.any(axis=0)
    label_digests = map(compute_array_digest, (scan.label, *scan.raters))
    content_key = (scan.digest, image.affine.round(4).tolist(), crop, lesion_box, *label_digests, *scan.undrawn_classes)
    channel_modalities = _get_channel_modalities(case.image, image)
    return Sample(
        name=case.name,
        patient=case.patient,
        case=case,
        digest=scan.digest,
        content_digest=compute_text_digest(repr(content_key), DIGEST_LENGTH),
        classes=find_label_values(layers),
        shape=(crop,) * len(grid.shape) if crop and max(grid.shape) > crop else grid.shape,
        spacing=tuple(grid.spacing.tolist()),
        in_mm=image.in_mm,
        modality=image.modality or channel_modalities[0],
        intensities=_compute_quantiles(image.array[:, *box][:, is_foreground]),
        crop=crop,
        lesion=lesion_box,
        channel_modalities=channel_modalities,
        undrawn_classes=scan.undrawn_classes,
        layer_count=max(len(get_layers(label, spatial_dims)) for label in (scan.label, *scan.raters)),
    )


def _compute_quantiles(intensities: np.ndarray) -> np.ndarray:
    """Return evenly spaced order statistics of (channel, voxel) `intensities`; NaN if there are no voxels."""
    channel_count, voxel_count = intensities.shape
    if not voxel_count:
        return np.full((channel_count, _QUANTILE_COUNT), np.nan)
    levels = (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT
    return np.sort(intensities)[:, (levels * voxel_count).astype(int)]


def _get_channel_modalities(source: ImageSource, image: Image) -> tuple[str, ...]:
    """A modality that is declared for a whole image of several channels describes only the first."""
    channel_count = len(image.array)
    if len(source.channel_modalities) == channel_count and any(source.channel_modalities):
        return source.channel_modalities
    if channel_count == 1 and not image.modality and image.array.min() < _AIR_THRESHOLD_HU:
        return ("CT",)
    return (image.modality,) + ("",) * (channel_count - 1)
