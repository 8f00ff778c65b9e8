"""Conversion of a frame's stored values to grey values or colours (PS3.3 C.7.6.16.2.11 and C.11).

A `header` is the data set of the file that contains the frame, and a `frame_index` is zero-based.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from pydicom import Dataset, uid
from pydicom.pixels import apply_color_lut, apply_windowing

from sigmadice.dicom.read.headers import (
    PROJECTION_MODALITIES,
    get_frame_attribute,
    get_functional_groups,
    get_sop_class,
)
from sigmadice.errors import InputError

# Their values are physical quantities, which MONOCHROME1 only asks a viewer to display inverted.
QUANTITATIVE_MODALITIES = ("CT", "PT", "NM")
# Their Modality LUT recovers the beam intensity (C.8.7.1.1.2), while their window refers to the stored values.
FLUOROSCOPY_CLASSES = (uid.XRayAngiographicImageStorage, uid.XRayRadiofluoroscopicImageStorage)
PADDING_TOLERANCE = 0.05  # as a fraction of the frame's value range
FLOAT_KEYWORD_PREFIXES = {"float32": "Float", "float64": "DoubleFloat"}
TRANSFORMATION_GROUP = "PixelValueTransformationSequence"
VOI_GROUP = "FrameVOILUTSequence"
PIXEL_PROPERTIES_GROUP = "FramePixelDataPropertiesSequence"
UINT16_VALUE_COUNT = 2**16


def convert_planar_pixels(stored: np.ndarray, header: Dataset) -> np.ndarray:
    """Convert the stored values of a planar image. In a projection, dense tissue becomes bright.

    Args:
        stored: The stored values, (row, column, sample).
        header: The image's file.

    Returns:
        (row, column, channel), with three channels for colour.

    Raises:
        InputError: If real-world value mappings contradict each other.
    """
    if _is_colour(stored, header):
        return _convert_to_rgb(stored, header)
    values = _apply_value_mapping(stored, header, 0)
    if _is_display_signal(header, 0):
        values = _apply_planar_presentation(values, header)
    return _replace_padding(values, stored, header)


def convert_slice_pixels(stored: np.ndarray, header: Dataset, frame_index: int, inversion_offset: float) -> np.ndarray:
    """Convert the stored values of one slice of a volume. No window is applied, since it may differ between slices.

    Args:
        stored: The stored values, (row, column, sample).
        header: The file that contains the slice.
        frame_index: The slice's frame in that file.
        inversion_offset: The result of `compute_inversion_offset` for the whole volume.

    Returns:
        (row, column, channel), with three channels for colour.

    Raises:
        InputError: If real-world value mappings contradict each other.
    """
    if _is_colour(stored, header):
        return _convert_to_rgb(stored, header)
    values = _apply_value_mapping(stored, header, frame_index)
    if _is_inverted(header) and _is_display_signal(header, frame_index):
        values = np.float64(inversion_offset) - values
    return _replace_padding(values, stored, header)


def compute_inversion_offset(frames: Iterable[tuple[Dataset, int]]) -> float:
    """Compute the constant from which the values of a volume's inverted slices are subtracted.

    It is shared by all slices, so that equal values stay equal where the slices have different rescales.

    Args:
        frames: The header and frame index of each slice.

    Returns:
        The minimum plus the maximum value that the inverted slices can represent, or 0 if no slice is inverted.
    """
    limits = [
        _get_value_limits(header, frame_index)
        for header, frame_index in frames
        if _is_inverted(header) and _is_display_signal(header, frame_index)
    ]
    return float(np.min(limits) + np.max(limits)) if limits else 0.0


def apply_modality_transform(stored: np.ndarray, header: Dataset, frame_index: int) -> np.ndarray:
    """Apply a frame's Modality LUT, or else its RescaleSlope and RescaleIntercept.

    Args:
        stored: Stored values of any shape.
        header: The file that contains the frame.
        frame_index: The frame in that file.

    Returns:
        Values of the same shape; `stored` itself if the transform is the identity.
    """
    if lut := _get_modality_lut(header, frame_index):
        return _apply_lut(stored, lut.LUTDescriptor, lut.LUTData, header, is_signed=_has_signed_pixels(header))
    slope, intercept = _get_rescale(header, frame_index)
    if slope == 1 and intercept == 0:
        return stored
    return stored * slope + intercept


def _is_colour(stored: np.ndarray, header: Dataset) -> bool:
    return stored.shape[-1] > 1 or header.get("PhotometricInterpretation") == "PALETTE COLOR"


def _is_inverted(header: Dataset) -> bool:
    return header.get("PhotometricInterpretation") == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE"


def _is_display_signal(header: Dataset, frame_index: int) -> bool:
    """Return whether the values have no physical unit, so that inversion and windows apply to them."""
    is_float = "BitsStored" not in header
    is_quantitative = header.get("Modality") in QUANTITATIVE_MODALITIES
    return not (is_float or is_quantitative or _get_real_world_mappings(header, frame_index))


def _has_signed_pixels(header: Dataset) -> bool:
    return header.get("PixelRepresentation") == 1


def _convert_to_rgb(stored: np.ndarray, header: Dataset) -> np.ndarray:
    if header.get("PhotometricInterpretation") != "PALETTE COLOR":
        return stored
    indices = stored[..., 0]
    if "RedPaletteColorLookupTableData" not in header:
        # pydicom expands a segmented palette. Its optional fourth channel is alpha.
        return apply_color_lut(indices, header)[..., :3]
    descriptor = header.RedPaletteColorLookupTableDescriptor
    tables = [header.get(f"{colour}PaletteColorLookupTableData") for colour in ("Red", "Green", "Blue")]
    return np.dstack([_apply_lut(indices, descriptor, table, header, _has_signed_pixels(header)) for table in tables])


def _apply_value_mapping(stored: np.ndarray, header: Dataset, frame_index: int) -> np.ndarray:
    if mappings := _get_real_world_mappings(header, frame_index):
        return _apply_real_world_mappings(stored, header, mappings)
    return apply_modality_transform(stored, header, frame_index)


def _get_modality_lut(header: Dataset, frame_index: int) -> Dataset | None:
    luts = get_frame_attribute(header, frame_index, TRANSFORMATION_GROUP, "ModalityLUTSequence")
    return luts[0] if luts and get_sop_class(header) not in FLUOROSCOPY_CLASSES else None


def _get_rescale(header: Dataset, frame_index: int) -> tuple[float, float]:
    slope = get_frame_attribute(header, frame_index, TRANSFORMATION_GROUP, "RescaleSlope")
    intercept = get_frame_attribute(header, frame_index, TRANSFORMATION_GROUP, "RescaleIntercept")
    return float(slope or 1), float(intercept or 0)


def _apply_lut(
    values: np.ndarray, descriptor: Sequence[int], data: bytes | Sequence[int] | int, header: Dataset, is_signed: bool
) -> np.ndarray:
    """Look `values` up in a table (C.11.1.1.1). `is_signed` says whether the table's input can be negative.

    pydicom's lookups overflow for 8-bit tables of over 256 entries, and reject a 12-bit Modality LUT.
    """
    entry_count = descriptor[0] % UINT16_VALUE_COUNT or UINT16_VALUE_COUNT
    first_mapped_value = descriptor[1]
    if is_signed and first_mapped_value >= UINT16_VALUE_COUNT // 2:
        # Implicit VR does not record that the value is signed.
        first_mapped_value -= UINT16_VALUE_COUNT
    if isinstance(data, bytes):
        _, is_little_endian = header.original_encoding
        table = np.frombuffer(data, "<u2" if is_little_endian else ">u2")
    else:
        table = np.atleast_1d(data)
    if len(table) < entry_count and descriptor[2] <= 8:
        # Each word contains two 8-bit entries, the first in its low byte.
        table = table.astype("<u2").view(np.uint8)
    indices = np.rint(values).astype(np.int32) - first_mapped_value
    return table[indices.clip(0, entry_count - 1)]


def _get_lut_limits(lut: Dataset) -> np.ndarray:
    """Return the minimum and maximum output of a Modality LUT or VOI LUT."""
    bits_per_entry = lut.LUTDescriptor[2]
    return np.array([0, 2**bits_per_entry - 1])


def _get_value_limits(header: Dataset, frame_index: int) -> np.ndarray:
    """Return the minimum and maximum output of the modality transform."""
    if lut := _get_modality_lut(header, frame_index):
        return _get_lut_limits(lut)
    value_count = 2**header.BitsStored
    minimum = -value_count // 2 if _has_signed_pixels(header) else 0
    stored_limits = np.array([minimum, minimum + value_count - 1])
    return np.sort(apply_modality_transform(stored_limits, header, frame_index))


def _get_real_world_mappings(header: Dataset, frame_index: int) -> list[Dataset]:
    """Return the mappings of a frame, unless a Modality LUT or a rescale defines its values."""
    for container in (*get_functional_groups(header, frame_index), header):
        if mappings := container.get("RealWorldValueMappingSequence"):
            is_identity = _get_rescale(header, frame_index) == (1, 0) and not _get_modality_lut(header, frame_index)
            return list(mappings) if is_identity else []
    return []


def _apply_real_world_mappings(stored: np.ndarray, header: Dataset, mappings: list[Dataset]) -> np.ndarray:
    """Apply each mapping to its range of stored values. The first is extended to the values that none covers."""
    values = _apply_real_world_mapping(stored, mappings[0])
    is_mapped = _is_in_mapped_range(stored, mappings[0])
    for mapping in mappings[1:]:
        is_selected = _is_in_mapped_range(stored, mapping)
        mapped_values = _apply_real_world_mapping(stored, mapping)
        is_mapped_twice = is_mapped & is_selected
        if not np.allclose(values[is_mapped_twice], mapped_values[is_mapped_twice]):
            raise InputError(
                f"{header.filename}: RealWorldValueMappingSequence maps the same stored values to several "
                "quantities, so the units are ambiguous; keep one mapping"
            )
        values = np.where(is_selected, mapped_values, values)
        is_mapped |= is_selected
    return values


def _apply_real_world_mapping(stored: np.ndarray, mapping: Dataset) -> np.ndarray:
    if "RealWorldValueLUTData" not in mapping:
        return stored * float(mapping.RealWorldValueSlope) + float(mapping.RealWorldValueIntercept)
    table = np.atleast_1d(mapping.RealWorldValueLUTData)
    indices = stored.astype(np.int32) - mapping.RealWorldValueFirstValueMapped
    return table[indices.clip(0, len(table) - 1)]


def _is_in_mapped_range(stored: np.ndarray, mapping: Dataset) -> np.ndarray:
    def get_bound(keyword: str, default: float) -> float:
        return mapping.get(f"DoubleFloat{keyword}", mapping.get(keyword, default))

    first_value = get_bound("RealWorldValueFirstValueMapped", -np.inf)
    last_value = get_bound("RealWorldValueLastValueMapped", np.inf)
    return (stored >= first_value) & (stored <= last_value)


def _apply_planar_presentation(values: np.ndarray, header: Dataset) -> np.ndarray:
    """Convert a raw detector signal to attenuation; otherwise apply a projection's VOI transform, then inversion."""
    limits = _get_value_limits(header, 0)
    relationship = get_frame_attribute(header, 0, PIXEL_PROPERTIES_GROUP, "PixelIntensityRelationship")
    if header.get("PresentationIntentType") == "FOR PROCESSING" and relationship == "LIN":
        # A detector's raw signal falls exponentially with attenuation.
        sign = get_frame_attribute(header, 0, PIXEL_PROPERTIES_GROUP, "PixelIntensityRelationshipSign") or 1
        signal = values if sign > 0 else limits.sum() - values
        return np.log(limits.max() / np.maximum(signal, 1), dtype=np.float32)
    if header.get("Modality") in PROJECTION_MODALITIES:
        if luts := get_frame_attribute(header, 0, VOI_GROUP, "VOILUTSequence"):
            values = _apply_lut(values, luts[0].LUTDescriptor, luts[0].LUTData, header, is_signed=limits[0] < 0)
            limits = _get_lut_limits(luts[0])
        else:
            values = _apply_window(values, header, limits)
    return np.float64(limits.sum()) - values if _is_inverted(header) else values


def _apply_window(values: np.ndarray, header: Dataset, limits: np.ndarray) -> np.ndarray:
    """Map the first window, if there is one, onto `limits`."""
    centre = get_frame_attribute(header, 0, VOI_GROUP, "WindowCenter")
    width = get_frame_attribute(header, 0, VOI_GROUP, "WindowWidth")
    if centre is None or not width:
        return values
    # pydicom derives the output range from the rescale, and reverses it for a negative RescaleSlope. The rescale of
    # this one-bit data set gives exactly `limits`.
    window = Dataset()
    window.PhotometricInterpretation = "MONOCHROME2"
    window.PixelRepresentation = 0
    window.BitsStored = 1
    window.RescaleSlope = float(np.ptp(limits))
    window.RescaleIntercept = float(limits[0])
    window.WindowCenter = centre
    window.WindowWidth = width
    window.VOILUTFunction = get_frame_attribute(header, 0, VOI_GROUP, "VOILUTFunction") or "LINEAR"
    return apply_windowing(values, window)


def _find_padding(stored: np.ndarray, header: Dataset) -> np.ndarray | None:
    """Return the mask of the pixels that have a padding value, or None if `header` declares none."""
    prefix = FLOAT_KEYWORD_PREFIXES.get(stored.dtype.name, "")
    padding_value = header.get(f"{prefix}PixelPaddingValue")
    if padding_value is None:
        return None
    if np.isnan(padding_value):
        return np.isnan(stored)
    range_limit = header.get(f"{prefix}PixelPaddingRangeLimit")
    # The cast corrects a signed value that was written with VR US.
    bounds = np.array([padding_value, padding_value if range_limit is None else range_limit]).astype(stored.dtype)
    return (stored >= bounds.min()) & (stored <= bounds.max())


def _replace_padding(values: np.ndarray, stored: np.ndarray, header: Dataset) -> np.ndarray:
    """Set padding to the frame's minimum, so that it is never brighter than the image."""
    is_padding = _find_padding(stored, header)
    if is_padding is None:
        return values
    minimum = float(np.nan_to_num(np.fmin.reduce(values, axis=None)))
    if (values[is_padding] == minimum).all():
        return values
    if header.get("Modality") not in PROJECTION_MODALITIES and stored.dtype.kind != "f":
        # Padding that is about as dark as air needs no correction.
        if float(values[is_padding].max()) - minimum <= PADDING_TOLERANCE * (float(values.max()) - minimum):
            return values
        from scipy import ndimage

        # Some scanners declare a value that tissue has too, such as 0 HU. Padding reaches the edge of the frame.
        is_enclosed = ndimage.binary_fill_holes(~is_padding[..., 0])
        is_padding &= ~is_enclosed[..., None]
    return np.where(is_padding, minimum, values)
