"""TIFF, with ImageJ's and OME's axes and units."""

import math
import struct
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

from sigmadice.data.formats.colours import decode_colours, decode_palette, is_border_filled
from sigmadice.data.formats.orientation import apply_orientation, is_transposed
from sigmadice.data.formats.units import MILLIMETRES_BY_UNIT
from sigmadice.data.geometry.image import RAS_TO_LPS, Image
from sigmadice.errors import InputError
from sigmadice.io.limits import check_image_shape

_MILLIMETRES_PER_INCH = 25.4
_PRINTER_DPI = (72, 96, 100, 120, 144, 150, 200, 240, 300, 600, 1200)
_SUPPORTED_PHOTOMETRICS = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)

type _Spacing = tuple[float, float, float]  # (x, y, z) in mm, with 0 for an unknown size


def read_tiff(path: Path, label: bool = False, as_colours: bool = False) -> Image:
    """Read a TIFF file. Pages become slices, and samples or a declared channel axis become channels.

    Args:
        path: The file.
        label: Read palette indices as class numbers and transparent pixels as background, and ignore the spacing.
        as_colours: Read the colours of a palette even if `label` is set.

    Returns:
        The voxels in their stored type, (channel, x, y, z). The affine is in mm only if the file states a size.

    Raises:
        InputError: If the file is truncated or too large, or its codec, axes or photometric interpretation are
            unsupported.
    """
    with tifffile.TiffFile(path) as file:
        _check_is_complete(path, file)
        page = file.pages.first
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            name = getattr(page.compression, "name", page.compression)
            raise InputError(f"{path}: no codec is installed for TIFF compression {name}; save it with Deflate or LZW")
        array = _decode_photometric(path, file, _read_samples(path, file), label, as_colours)
        orientation = int(page.tags.valueof("Orientation", 1))
        # Editors rewrite the resolution tags, so a label takes its spacing from its image.
        spacing = None if label else _read_spacing(file, is_volume=array.shape[3] > 1)
    array = apply_orientation(array, orientation)
    if spacing is None:
        return Image(array, np.eye(4), in_mm=False)
    if is_transposed(orientation):
        spacing = (spacing[1], spacing[0], spacing[2])
    return Image(array, RAS_TO_LPS @ np.diag([*spacing, 1]))


def _check_is_complete(path: Path, file: Any) -> None:
    """Raise for a truncated list of pages, which tifffile only logs."""
    is_complete = len(file.pages) > 0
    if is_complete:
        file.filehandle.seek(file.pages.next_page_offset)
        is_complete = not struct.unpack(file.tiff.offsetformat, file.filehandle.read(file.tiff.offsetsize))[0]
    if not is_complete:
        raise InputError(f"{path}: its list of pages is truncated or corrupt")


def _read_samples(path: Path, file: Any) -> np.ndarray:
    """Return (channel, x, y, z)."""
    all_series = [series for series in file.series if not series.keyframe.is_reduced] or file.series
    first_series = all_series[0]
    if any((series.shape, series.dtype) != (first_series.shape, first_series.dtype) for series in all_series):
        raise InputError(f"{path}: its pages differ in size or data type")
    if first_series.dtype.kind == "c":
        raise InputError(
            f"{path}: its data type is {first_series.dtype}; save the magnitude, or each part as a channel"
        )
    axes = "I" + first_series.axes
    shape = (len(all_series), *first_series.shape)
    channel_axes = [index for index, axis in enumerate(axes) if axis in "CS"]
    slice_axes = [index for index, axis in enumerate(axes) if axis not in "CSXY"]
    if sum(shape[index] > 1 for index in slice_axes) > 1 or not {"X", "Y"} <= set(axes):
        raise InputError(
            f"{path}: not a 2D or 3D image (its axes are {first_series.axes}, of sizes {first_series.shape})"
        )
    column_count = shape[axes.index("X")]
    row_count = shape[axes.index("Y")]
    check_image_shape(path, (column_count, row_count, math.prod(shape) // max(column_count * row_count, 1)))
    array = np.stack([series.asarray() for series in all_series]) if len(all_series) > 1 else first_series.asarray()
    array = array.reshape(shape).transpose(*channel_axes, axes.index("X"), axes.index("Y"), *slice_axes)
    return array.reshape(-1, column_count, row_count, math.prod(shape[index] for index in slice_axes))


def _decode_photometric(path: Path, file: Any, samples: np.ndarray, label: bool, as_colours: bool) -> np.ndarray:
    page = file.pages.first
    photometric = page.photometric
    if photometric == PHOTOMETRIC.YCBCR and page.compression in (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG):
        photometric = PHOTOMETRIC.RGB  # The JPEG codec has converted it.
    if photometric == PHOTOMETRIC.SEPARATED and len(samples) == 4 and samples.dtype == np.uint8:
        rgb = np.rint((255 - samples[:3]) * (1 - samples[3] / np.float32(255))).astype(np.uint8)
        return decode_colours(path, rgb, label)
    if photometric not in _SUPPORTED_PHOTOMETRICS:
        name = getattr(photometric, "name", photometric)
        raise InputError(f"{path}: the photometric interpretation {name} is not supported; save it as grey or RGB")
    if photometric == PHOTOMETRIC.PALETTE:
        colours = page.colormap.T >> 8 if page.colormap.max() > 255 else page.colormap.T
        palette = np.column_stack([colours, np.full(len(colours), 255)]).astype(np.uint8)
        # ImageJ stores a display lookup table as a palette; the samples are the measurements.
        if file.is_imagej and not label:
            return samples
        return decode_palette(path, samples[0].astype(np.uint16), palette, label, as_colours)
    if samples.dtype == bool and label:
        samples = samples.astype(np.uint8) * np.uint8(255)
    if photometric == PHOTOMETRIC.MINISWHITE:
        if label:
            _check_polarity(path, samples)
        else:
            samples = _invert_samples(samples, page.bitspersample)
    # tifffile saves any array of four planes as RGBA, so the fourth is data.
    has_alpha = any(page.extrasamples) and not (file.is_shaped and page.planarconfig == tifffile.PLANARCONFIG.SEPARATE)
    if len(samples) == page.samplesperpixel and (photometric == PHOTOMETRIC.RGB or has_alpha):
        colour_count = 3 if photometric == PHOTOMETRIC.RGB else 1
        alpha_count = 1 if has_alpha else 0
        if len(samples) == colour_count + alpha_count:
            return decode_colours(path, samples, label)
    return samples


def _invert_samples(samples: np.ndarray, bit_count: int) -> np.ndarray:
    if samples.dtype.kind == "f":
        return samples.max() - samples
    return ~samples if samples.dtype.kind == "i" or bit_count == 1 else (2**bit_count - 1) - samples


def _check_polarity(path: Path, samples: np.ndarray) -> None:
    """A MinIsWhite mask's foreground is nonzero from tifffile and ImageJ, but 0 from some converters."""
    if is_border_filled(samples[0]):
        raise InputError(
            f"{path}: its polarity is ambiguous: the photometric interpretation is MinIsWhite, and most of its "
            "border is stored as nonzero; save it as MinIsBlack or PNG, with 0 as the background"
        )


def _read_spacing(file: Any, is_volume: bool) -> _Spacing | None:
    """Return (x, y, z) in mm if the file states a physical size, and None if it has only a print resolution."""
    if file.is_ome:
        x_spacing, y_spacing, z_spacing = _read_ome_spacing(file)
    elif file.is_imagej:
        x_spacing, y_spacing, z_spacing = _read_imagej_spacing(file)
    else:
        x_spacing, y_spacing, z_spacing = _read_resolution_spacing(file.pages.first)
    spacing = (x_spacing, y_spacing, z_spacing if is_volume else 1.0)
    return spacing if min(spacing) > 0 else None


def _read_ome_spacing(file: Any) -> _Spacing:
    pixels = ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels")
    attributes = {} if pixels is None else pixels.attrib

    def get_millimetres(axis: str) -> float:
        unit = attributes.get(f"PhysicalSize{axis}Unit", "um")
        return float(attributes.get(f"PhysicalSize{axis}", 0)) * MILLIMETRES_BY_UNIT.get(unit, 0)

    return get_millimetres("X"), get_millimetres("Y"), get_millimetres("Z")


def _read_imagej_spacing(file: Any) -> _Spacing:
    metadata = file.imagej_metadata
    unit = metadata.get("unit")
    width, height = _get_pixel_size(file.pages.first)
    return (
        width * MILLIMETRES_BY_UNIT.get(unit, 0),
        height * MILLIMETRES_BY_UNIT.get(metadata.get("yunit", unit), 0),
        abs(metadata.get("spacing", 1)) * MILLIMETRES_BY_UNIT.get(metadata.get("zunit", unit), 0),
    )


def _read_resolution_spacing(page: Any) -> _Spacing:
    """Only ITK stores a physical size per inch. A writer's default or a usual print resolution is no size."""
    is_itk = page.software == "InsightToolkit"
    millimetres_by_unit = {tifffile.RESUNIT.CENTIMETER: MILLIMETRES_BY_UNIT["cm"]}
    if is_itk:
        millimetres_by_unit[tifffile.RESUNIT.INCH] = _MILLIMETRES_PER_INCH
        default_spacings = [1.0]
    else:
        default_spacings = [MILLIMETRES_BY_UNIT["cm"], *(_MILLIMETRES_PER_INCH / dpi for dpi in _PRINTER_DPI)]
    width, height = (size * millimetres_by_unit.get(page.resolutionunit, 0) for size in _get_pixel_size(page))
    if math.isclose(width, height) and np.isclose(width, default_spacings, rtol=1e-3).any():
        return 0.0, 0.0, 0.0
    return width, height, 0.0


def _get_pixel_size(page: Any) -> list[float]:
    """Return a pixel's width and height in the unit of the resolution tags; 0 where the resolution is 0."""
    return [1 / resolution if resolution else 0.0 for resolution in page.resolution]
