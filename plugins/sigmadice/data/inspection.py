"""Summary statistics and input errors of a data set, from one pass over its files."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import ndimage
from tqdm import tqdm

from sigmadice.data.audit import AuditInput
from sigmadice.data.cases import Case, DataSet
from sigmadice.data.geometry.crop_windows import is_inside_image
from sigmadice.data.geometry.image import Image
from sigmadice.data.label_layers import find_overlapping_pairs
from sigmadice.data.label_values import describe_label_values, find_label_value_problems
from sigmadice.data.loading import load_image, load_label
from sigmadice.data.near_duplicates import Thumbnail
from sigmadice.data.scans import compute_pixel_digest, find_undrawn_classes
from sigmadice.data.similarity import create_thumbnail
from sigmadice.errors import InputError

_MAX_SAMPLED_VOXEL_COUNT = 250_000
_RING_WIDTH = 3  # in voxels: the background around a lesion, against which its contrast is measured
_CASE_COLUMNS = [
    "case",
    "patient",
    "kind",
    "modality",
    "unit",
    "size_x",
    "size_y",
    "size_z",
    "spacing_x",
    "spacing_y",
    "spacing_z",
    "intensity_low",
    "intensity_mean",
    "intensity_high",
    "intensity_sd",
    "roughness",
    "lesions",
    "digest",
]
LESION_MEASURE_COLUMNS = ["label_value", "diameter_mm", "diameter_px", "contrast"]
_LESION_COLUMNS = ["case", "class", "diameter", "unit", "image_index", *LESION_MEASURE_COLUMNS]
# Image features take several times as long as reading, and a sample suffices for the audit.
_MAX_FEATURE_IMAGE_COUNT = 1000


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect_dataset`.

    Attributes:
        data_set: the inspected data set.
        cases: a row for each readable image. `roughness` is the mean absolute difference between neighbours along
            x, in standard deviations of the image.
        lesions: a row for each connected component of a class. `diameter` is that of the disc or ball of equal size.
            `contrast` is its mean intensity minus that of a ring around it, in standard deviations of the image.
            `image_index` is the position of its case in the data set.
        problems: a message for each input error.
        notes: sentences about what was excluded or assumed.
        thumbnails: one per readable image, if they were requested.
        features: the image features that were requested, by the position of the case in the data set.
        undrawn_counts: the number of readable labels in which each named class was not drawn, by class name.
        empty_counts: the number in which it was drawn, but has no voxel.
        overlap_counts: the number in which two structures share a voxel, by their names.
    """

    data_set: DataSet
    cases: pd.DataFrame
    lesions: pd.DataFrame
    problems: list[str]
    notes: list[str]
    thumbnails: Sequence[Thumbnail] = ()
    features: pd.DataFrame = field(default_factory=pd.DataFrame)
    undrawn_counts: Counter[str] = field(default_factory=Counter)
    empty_counts: Counter[str] = field(default_factory=Counter)
    overlap_counts: Counter[tuple[str, str]] = field(default_factory=Counter)

    @property
    def audit_input(self) -> AuditInput:
        """The measurements that `audit_synthetic_data` needs."""
        return AuditInput(self.data_set, self.data_set.cases, self.features, self.lesions)


def inspect_dataset(
    data_set: DataSet,
    keep_thumbnails: bool = False,
    compute_features: Callable[[Image], Mapping[str, Any]] | None = None,
) -> Inspection:
    """Read every file of a data set once. Input errors are collected, not raised.

    Args:
        data_set: the cases to read.
        keep_thumbnails: keep the thumbnails that a search for near duplicates needs.
        compute_features: is applied to each image, or to a seeded sample of 1,000 if there are more.

    Returns:
        The statistics and problems.
    """
    case_rows = []
    lesion_rows = []
    problems = []
    label_values = []
    thumbnails = []
    features = {}
    undrawn_counts: Counter[str] = Counter()
    empty_counts: Counter[str] = Counter()
    overlap_counts: Counter[tuple[str, str]] = Counter()
    is_sampled = np.random.default_rng(0).permutation(len(data_set.cases)) < _MAX_FEATURE_IMAGE_COUNT
    for image_index, case in enumerate(tqdm(data_set.cases, desc="Reading", unit="case", leave=False, disable=None)):
        problems += [source.problem for source in case.sources if source.problem]
        problems += [f"{path}: no such file" for source in case.sources for path in source.paths if not path.exists()]
        try:
            image = load_image(case.image)
        except InputError as error:
            problems.append(str(error))
            continue
        row = _measure_image(case, image)
        case_rows.append(row)
        problems += _find_image_problems(case, image)
        if keep_thumbnails:
            thumbnails.append(Thumbnail(case.name, case.image.paths[0], create_thumbnail(image.array)))
        if compute_features and is_sampled[image_index]:
            features[image_index] = compute_features(image)
        for source in case.label_sources:
            try:
                label = load_label(source, image)
            except InputError as error:
                problems.append(str(error))
                continue
            label_values.append(describe_label_values(source, label))
            if source is case.label:
                lesions = measure_lesions(image, label)
                undrawn_classes = find_undrawn_classes(case, label)
                if len(undrawn_classes) < max(len(data_set.class_names), 1):
                    row["lesions"] = len(lesions)
                for value in data_set.class_names.keys() - label_values[-1].values:
                    counts = undrawn_counts if value in undrawn_classes else empty_counts
                    counts[data_set.class_names[value]] += 1
                overlap_counts.update(
                    (data_set.class_names.get(first, str(first)), data_set.class_names.get(second, str(second)))
                    for first, second in find_overlapping_pairs(label, len(image.shape))
                )
                lesion_rows += [
                    {
                        "case": case.name,
                        "class": data_set.class_names.get(lesion["label_value"], str(lesion["label_value"])),
                        "diameter": lesion[f"diameter_{row['unit']}"],
                        "unit": row["unit"],
                        "image_index": image_index,
                        **lesion,
                    }
                    for lesion in lesions
                ]
    cases = pd.DataFrame(case_rows, columns=_CASE_COLUMNS)
    problems += find_label_value_problems(label_values, data_set.class_names)
    problems += _find_cross_case_problems(data_set, cases)
    return Inspection(
        data_set=data_set,
        cases=cases,
        lesions=pd.DataFrame(lesion_rows, columns=_LESION_COLUMNS),
        problems=list(dict.fromkeys(problems)),
        notes=_collect_notes(data_set, cases),
        thumbnails=thumbnails,
        features=pd.DataFrame(list(features.values()), index=list(features)),
        undrawn_counts=undrawn_counts,
        empty_counts=empty_counts,
        overlap_counts=overlap_counts,
    )


def _sample_voxels(image: Image) -> np.ndarray:
    """Subsample the first channel, but not along x, because roughness needs adjacent voxels."""
    channel = image.array[0]
    subsampled_axis_count = channel.ndim - 1
    step = int(np.ceil((channel.size / _MAX_SAMPLED_VOXEL_COUNT) ** (1 / subsampled_axis_count)))
    return channel[:, *[slice(None, None, step)] * subsampled_axis_count]


def _measure_image(case: Case, image: Image) -> dict[str, Any]:
    """Return the row of `Inspection.cases`. Intensities are those of the first channel."""
    voxels = _sample_voxels(image)
    low, high = np.percentile(voxels, [1, 99])
    intensity_sd = float(voxels.std(dtype=float))
    has_roughness = intensity_sd > 0 and len(voxels) > 1
    channel_noun = "channel" if len(image.array) == 1 else "channels"
    return {
        "case": case.name,
        "patient": case.patient,
        "kind": f"{voxels.ndim}D, {len(image.array)} {channel_noun}",
        "modality": image.modality,
        "unit": "mm" if image.in_mm else "px",
        **{f"size_{axis}": size for axis, size in zip("xyz", image.shape, strict=False)},
        **{f"spacing_{axis}": spacing for axis, spacing in zip("xyz", image.spacing, strict=False) if image.in_mm},
        "intensity_low": low,
        "intensity_mean": voxels.mean(dtype=float),
        "intensity_high": high,
        "intensity_sd": intensity_sd,
        "roughness": np.abs(np.diff(voxels, axis=0)).mean() / intensity_sd if has_roughness else np.nan,
        "digest": compute_pixel_digest(image),
    }


def _find_image_problems(case: Case, image: Image) -> Iterator[str]:
    path = case.image.paths[0]
    if image.array.min() == image.array.max():
        yield f"{path}: every pixel has the same value"
    if case.location and not is_inside_image(case.location, image.shape):
        yield f"{path}: the lesion's location {case.location} lies outside the image"


def measure_lesions(image: Image, label: np.ndarray) -> list[dict[str, Any]]:
    """Measure each connected component of each class, as `Inspection.lesions` describes.

    Args:
        image: the image, of which the first channel is used.
        label: class numbers on its grid, with or without layers.

    Returns:
        A row of `LESION_MEASURE_COLUMNS` per component. `diameter_mm` is NaN if the image has no spacing.
    """
    if label.ndim > len(image.shape):
        return [row for layer in label for row in measure_lesions(image, layer)]
    intensity_sd = float(_sample_voxels(image).std(dtype=float))
    mm_per_pixel = float(np.prod(image.spacing)) ** (1 / label.ndim) if image.in_mm else np.nan
    rows = []
    for value, class_box in enumerate(ndimage.find_objects(label), 1):
        if class_box is None:
            continue
        box = tuple(slice(max(0, extent.start - _RING_WIDTH), extent.stop + _RING_WIDTH) for extent in class_box)
        components, component_count = ndimage.label(label[box] == value, np.ones((3,) * label.ndim))
        rings = np.where(label[box] == 0, ndimage.maximum_filter(components, 2 * _RING_WIDTH + 1), 0)
        voxel_counts, means = _compute_component_means(image.array[0][box], components, component_count)
        _, ring_means = _compute_component_means(image.array[0][box], rings, component_count)
        contrasts = (means - ring_means) / (intensity_sd or np.nan)
        # A disc's area is pi d^2 / 4 and a ball's volume pi d^3 / 6: both are pi d^n / 2n.
        diameters = (voxel_counts * 2 * label.ndim / np.pi) ** (1 / label.ndim)
        for diameter, contrast in zip(diameters.tolist(), contrasts.tolist(), strict=True):
            rows.append(
                {
                    "label_value": value,
                    "diameter_mm": diameter * mm_per_pixel,
                    "diameter_px": diameter,
                    "contrast": contrast,
                }
            )
    return rows


def _compute_component_means(
    intensities: np.ndarray, components: np.ndarray, component_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxel count and the mean intensity (NaN if empty) of the components 1 to `component_count`."""
    voxel_counts = np.bincount(components.ravel(), minlength=component_count + 1)[1:]
    sums = np.bincount(components.ravel(), weights=intensities.ravel(), minlength=component_count + 1)[1:]
    return voxel_counts, sums / np.where(voxel_counts, voxel_counts, np.nan)


def _find_cross_case_problems(data_set: DataSet, cases: pd.DataFrame) -> Iterator[str]:
    """Yield a message for each image that another patient also has, or that differs in kind from the majority."""
    path_by_case = {case.name: case.image.paths[0] for case in data_set.cases}
    majority_kind = _find_most_common(cases["kind"])
    majority_unit = _find_most_common(cases["unit"])
    first_row_by_digest: dict[str, Any] = {}
    for row in cases.itertuples():
        path = path_by_case[row.case]
        first_row = first_row_by_digest.setdefault(row.digest, row)
        if first_row.patient != row.patient:
            yield f"{path}: a duplicate of the image of case {first_row.case}, which belongs to another patient"
        if row.kind != majority_kind:
            yield f"{path}: is {row.kind}, but most images are {majority_kind}"
        elif row.unit != majority_unit:
            yield f"{path}: has {'a' if row.unit == 'mm' else 'no'} pixel spacing, unlike most images"


def _find_most_common(values: Sequence[str]) -> str:
    return next((value for value, _ in Counter(values).most_common(1)), "")


def _collect_notes(data_set: DataSet, cases: pd.DataFrame) -> list[str]:
    notes = list(data_set.notes)
    if not data_set.patients_known:
        notes.append("Where no patient id was found, each image was taken as one patient.")
    unlabelled_count = sum(case.label is None for case in data_set.cases)
    if 0 < unlabelled_count < len(data_set.cases):
        notes.append(
            f"{unlabelled_count:,} cases have no label, so they can be predicted but not trained on or scored."
        )
    modalities = sorted(set(cases["modality"]) - {""})
    if len(modalities) > 1:
        notes.append(
            f"The images are of several modalities ({', '.join(modalities)}); one model rarely suits them all."
        )
    return notes
