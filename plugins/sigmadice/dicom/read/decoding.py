"""Decoding of a DICOM file's stored pixel values, in any supported transfer syntax."""

from functools import cache
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid
from pydicom.pixels import as_pixel_options, get_decoder
from pydicom.pixels.decoders.base import Decoder

from sigmadice.dicom.read import codec_plugin
from sigmadice.dicom.read.headers import get_frame_count, read_dicom_file
from sigmadice.errors import InputError
from sigmadice.io.read_errors import translate_read_errors

PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
# pydicom decodes these without a plugin.
PYDICOM_SYNTAXES = (*uid.UncompressedTransferSyntaxes, uid.RLELossless)


def read_frames(path: Path) -> np.ndarray:
    """Read the stored values of all frames of a file. YBR is converted to RGB.

    Args:
        path: The DICOM file.

    Returns:
        (frame, row, column, sample), in the stored data type.

    Raises:
        InputError: If the file has no pixel data, is truncated, or has an unsupported transfer syntax.
    """
    dataset = read_dicom_file(path, with_pixels=True)
    with translate_read_errors(path):
        return decode_pixels(dataset).reshape(get_frame_count(dataset), dataset.Rows, dataset.Columns, -1)


def decode_pixels(dataset: Dataset, frame_index: int | None = None) -> np.ndarray:
    """Decode the stored values of one frame or of all frames.

    Args:
        dataset: A file that was read with its pixel data.
        frame_index: The zero-based index of the frame, or None for all frames.

    Returns:
        ([frame,] row, column[, sample]).

    Raises:
        InputError: If there is no pixel data, or its transfer syntax or colour space is not supported.
    """
    path = dataset.filename
    if not any(keyword in dataset for keyword in PIXEL_KEYWORDS):
        raise create_missing_pixels_error(path)
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax not in (*PYDICOM_SYNTAXES, *codec_plugin.TRANSFER_SYNTAXES):
        raise InputError(f"{path}: there is no codec for transfer syntax '{syntax.name}'; decompress the file")
    if str(dataset.get("PhotometricInterpretation")).startswith("YBR_PARTIAL"):
        raise InputError(f"{path}: PhotometricInterpretation YBR_PARTIAL is not supported; convert it to RGB")
    options = as_pixel_options(dataset)
    bit_offset = _get_bit_offset(dataset) if syntax in PYDICOM_SYNTAXES else 0
    if bit_offset:
        # pydicom assumes that HighBit is BitsStored - 1, and clears the bits above it.
        options["bits_stored"] = dataset.HighBit + 1
    pixels, _ = _get_decoder(syntax).as_array(dataset, index=frame_index, **options)
    return pixels >> bit_offset if bit_offset else pixels


def create_missing_pixels_error(path: object) -> InputError:
    """Create the error for a file that lacks its pixel data or the attributes that describe it.

    Args:
        path: The file's path.

    Returns:
        The error to raise.
    """
    return InputError(f"{path}: has no pixels; the file is truncated, or is not an image")


def _get_bit_offset(dataset: Dataset) -> int:
    """Return the count of unused bits below the stored bits."""
    high_bit = dataset.get("HighBit")
    if high_bit is None or "PixelData" not in dataset or not dataset.BitsStored <= high_bit < dataset.BitsAllocated:
        return 0
    return high_bit + 1 - dataset.BitsStored


@cache
def _get_decoder(syntax: uid.UID) -> Decoder:
    if syntax in PYDICOM_SYNTAXES:
        return get_decoder(syntax)
    # A separate instance leaves the decoders of a host program unchanged.
    decoder = Decoder(syntax)
    decoder.add_plugin("imagecodecs", (codec_plugin.__name__, codec_plugin.decode_frame.__name__))
    return decoder
