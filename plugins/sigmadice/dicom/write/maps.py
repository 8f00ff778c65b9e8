"""The objects that contain pixels: binary and fractional SEG, and the Parametric Map."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.pixels import pack_bits
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from sigmadice import __version__
from sigmadice.dicom.read.headers import MODEL_NAME, get_frame_attribute
from sigmadice.dicom.write.identity import (
    CODING_SCHEME,
    MAX_DESCRIPTION_LENGTH,
    create_label,
    create_series_arguments,
    format_long_string,
    get_class_colour,
)
from sigmadice.dicom.write.source_series import SourceSeries

BINARY_SEG_SERIES_OFFSET = 1
PARAMETRIC_MAP_SERIES_OFFSET = 3
FIRST_FRACTIONAL_SEG_SERIES_OFFSET = 10
MAX_FRACTIONAL_VALUE = 255
MAX_PARAMETRIC_MAP_VALUE = 2**16 - 1
BITS_PER_BYTE = 8


def create_binary_seg(
    source_series: SourceSeries, masks: Mapping[int, np.ndarray], class_names: Mapping[int, str]
) -> hd.seg.Segmentation:
    """Create a SEG with one segment per class.

    Args:
        source_series: The segmented image.
        masks: A boolean mask (x, y[, z]) for each key of `class_names`. The masks may overlap.
        class_names: The name of each class. Segments are numbered 1, 2, ... in this order, since the standard allows
            no gaps.

    Returns:
        The SEG, without the patient's attributes.
    """
    segments = [_describe_segment(index + 1, name, index) for index, name in enumerate(class_names.values())]
    column_count, row_count = source_series.image.shape[:2]
    shape = (len(source_series.references), row_count, column_count)
    pixels = _merge_disjoint_masks(masks, list(class_names), shape)
    if pixels is None:
        stacked_masks = np.empty((len(class_names), *shape), bool)
        for index, class_key in enumerate(class_names):
            stacked_masks[index] = _convert_to_frames(masks[class_key])
        pixels = np.moveaxis(stacked_masks, 0, -1)
    series_arguments = create_series_arguments(BINARY_SEG_SERIES_OFFSET, "segmentation")
    return _create_seg(source_series, pixels, "BINARY", segments, series_arguments)


def create_fractional_seg(
    source_series: SourceSeries, probability: np.ndarray, class_name: str, class_index: int
) -> hd.seg.Segmentation:
    """Create a SEG of one class's probability, in steps of 1/255.

    Args:
        source_series: The segmented image.
        probability: (x, y[, z]), from 0 to 1.
        class_name: The name of the class.
        class_index: Its zero-based index, which determines the colour and the SeriesNumber.

    Returns:
        The SEG, without the patient's attributes.
    """
    pixels = np.clip(_convert_to_frames(probability), 0, 1, dtype=np.float32)
    # highdicom omits empty frames before it rounds.
    pixels[pixels < 0.5 / MAX_FRACTIONAL_VALUE] = 0
    return _create_seg(
        source_series,
        pixels,
        "FRACTIONAL",
        [_describe_segment(1, class_name, class_index)],
        create_series_arguments(FIRST_FRACTIONAL_SEG_SERIES_OFFSET + class_index, f"probability of {class_name}"),
    )


def create_parametric_map(source_series: SourceSeries, uncertainty: np.ndarray) -> hd.pm.ParametricMap:
    """Create a Parametric Map of 16-bit integers, which more viewers display than floats.

    Args:
        source_series: The segmented image.
        uncertainty: Non-negative values, (x, y[, z]). The map's RealWorldValueSlope restores them.

    Returns:
        The map, without the patient's attributes.
    """
    slope = (float(uncertainty.max()) or 1.0) / MAX_PARAMETRIC_MAP_VALUE
    pixels = np.rint(_convert_to_frames(uncertainty).astype(np.float32, copy=False).clip(0) / slope).astype(np.uint16)
    mapping = hd.pm.RealWorldValueMapping(
        lut_label="UNCERTAINTY",
        lut_explanation="Uncertainty of the segmentation",
        unit=codes.UCUM.NoUnits,
        value_range=(0, MAX_PARAMETRIC_MAP_VALUE),
        slope=slope,
        intercept=0,
        quantity_definition=Code("uncertainty", CODING_SCHEME, "Uncertainty of the segmentation"),
    )
    placeholders = source_series.placeholders
    parametric_map = hd.pm.ParametricMap(
        placeholders if source_series.slices else [_add_patient_position(placeholders[0])],
        pixels,
        contains_recognizable_visual_features=False,
        real_world_value_mappings=[mapping],
        voi_lut_transformations=[hd.VOILUTTransformation(MAX_PARAMETRIC_MAP_VALUE / 2, MAX_PARAMETRIC_MAP_VALUE)],
        content_label="UNCERTAINTY",
        **create_series_arguments(PARAMETRIC_MAP_SERIES_OFFSET, "uncertainty"),
    )
    parametric_map.Laterality = source_series.header.get("Laterality", "")
    source_series.redirect_references(parametric_map)
    return parametric_map


def _convert_to_frames(array: np.ndarray) -> np.ndarray:
    """Return a view of (x, y[, z]) as (frame, row, column)."""
    return np.atleast_3d(array).T


def _merge_disjoint_masks(
    masks: Mapping[int, np.ndarray], class_keys: Sequence[int], shape: tuple[int, ...]
) -> np.ndarray | None:
    """Return segment numbers (frame, row, column), which take the memory of one mask, or None if masks overlap."""
    label_map = np.zeros(shape, np.min_scalar_type(len(class_keys)))
    for segment_number, class_key in enumerate(class_keys, 1):
        frames = _convert_to_frames(masks[class_key])
        for z in np.flatnonzero(frames.any(axis=(1, 2))):
            if label_map[z][frames[z]].any():
                return None
            label_map[z][frames[z]] = segment_number
    return label_map


def _create_seg(
    source_series: SourceSeries,
    pixels: np.ndarray,
    segmentation_type: str,
    segments: Sequence[hd.seg.SegmentDescription],
    series_arguments: Mapping[str, Any],
) -> hd.seg.Segmentation:
    seg = hd.seg.Segmentation(
        source_series.placeholders,
        pixels,
        segmentation_type,
        segments,
        content_label="AUTOMATIC",
        omit_empty_frames=bool(pixels.any()),
        **series_arguments,
    )
    if segmentation_type == "BINARY" and seg.Rows * seg.Columns < BITS_PER_BYTE:
        # highdicom 0.28 pads each such frame to a byte, while the standard allows no padding between frames.
        seg.PixelData = _pack_binary_frames(seg, pixels)
    source_series.redirect_references(seg)
    if not source_series.slices:
        seg.PatientOrientation = source_series.header.get("PatientOrientation", "")
    return seg


def _pack_binary_frames(seg: Dataset, pixels: np.ndarray) -> bytes:
    """Encode segment numbers (z, row, column) or masks (z, row, column, segment) in the frame order of `seg`."""
    frames = []
    for index, groups in enumerate(seg.PerFrameFunctionalGroupsSequence):
        z = int(groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID)
        number = get_frame_attribute(seg, index, "SegmentIdentificationSequence", "ReferencedSegmentNumber")
        frames.append(pixels[z] == number if pixels.ndim == 3 else pixels[z, ..., number - 1])
    return pack_bits(np.ravel(frames))


def _describe_segment(segment_number: int, class_name: str, class_index: int) -> hd.seg.SegmentDescription:
    """The anatomical code of a class name is unknown, so every segment is coded as tissue."""
    label = create_label(class_name)
    segment = hd.seg.SegmentDescription(
        segment_number=segment_number,
        segment_label=label,
        segmented_property_category=codes.SCT.Tissue,
        segmented_property_type=codes.SCT.Tissue,
        algorithm_type="AUTOMATIC",
        algorithm_identification=hd.AlgorithmIdentificationSequence(
            MODEL_NAME, codes.DCM.ArtificialIntelligence, __version__
        ),
        tracking_uid=hd.UID(),
        tracking_id=label,
        display_color=hd.color.CIELabColor.from_rgb(*get_class_colour(class_index)),
    )
    if label != class_name:
        segment.SegmentDescription = format_long_string(class_name, MAX_DESCRIPTION_LENGTH)
    return segment


def _add_patient_position(placeholder: Dataset) -> Dataset:
    """Return a copy of a planar image's placeholder in a new frame of reference: a Parametric Map needs a position."""
    positioned = copy.deepcopy(placeholder)
    positioned.FrameOfReferenceUID = hd.UID()
    positioned.ImagePositionPatient = [0, 0, 0]
    positioned.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    positioned.PixelSpacing = placeholder.get("PixelSpacing") or [1, 1]
    positioned.SliceThickness = 1
    return positioned
