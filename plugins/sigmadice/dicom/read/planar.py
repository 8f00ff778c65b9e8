"""Reading of planar images: those without a position in the patient, such as mammograms."""

from pathlib import Path

import numpy as np
from pydicom import Dataset

from sigmadice.data.formats.colours import collapse_grey_channels
from sigmadice.data.geometry.image import Image, create_planar_affine
from sigmadice.dicom.read.decoding import create_missing_pixels_error, read_frames
from sigmadice.dicom.read.headers import get_frame_count
from sigmadice.dicom.read.spacing import get_planar_spacing
from sigmadice.dicom.read.values import convert_planar_pixels
from sigmadice.errors import InputError
from sigmadice.io.limits import check_image_shape


def read_planar_image(path: Path, header: Dataset, is_label: bool) -> Image:
    """Read an image that has no position in the patient.

    Args:
        path: The DICOM file.
        header: Its attributes, without the pixel data.
        is_label: Whether to keep the stored values.

    Returns:
        An image of shape (channel, x, y), in mm if `header` defines a spacing.

    Raises:
        InputError: If the file has no pixels, or several frames.
    """
    if not header.get("Columns"):
        raise create_missing_pixels_error(path)
    frame_count = get_frame_count(header)
    if frame_count > 1:
        raise InputError(
            f"{path}: its {frame_count} frames have no position in the patient, as in a cine loop or a set of "
            "projections, so they are not a volume; export the frames to segment as single images"
        )
    check_image_shape(path, (header.Columns, header.Rows))
    pixels = read_frames(path)[0]
    if not is_label:
        pixels = convert_planar_pixels(pixels, header)
    spacing = get_planar_spacing(header)
    return Image(
        collapse_grey_channels(pixels.T),
        create_planar_affine(*spacing) if spacing else np.eye(4),
        in_mm=bool(spacing),
        modality=str(header.get("Modality") or ""),
    )
