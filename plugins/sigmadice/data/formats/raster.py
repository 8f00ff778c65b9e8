"""PNG, JPEG and BMP, which have no spacing: their resolution tags are meant for printers."""

import os
import struct
from pathlib import Path

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.PngImagePlugin

from sigmadice.data.formats.colours import decode_colours, decode_palette, is_border_filled
from sigmadice.data.formats.orientation import apply_orientation
from sigmadice.data.geometry.image import Image
from sigmadice.errors import InputError
from sigmadice.io.limits import MAX_PLANE_PIXEL_COUNT, check_image_shape

_PILLOW_FORMATS = ["PNG", "JPEG", "BMP"]
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_SIGNATURE = b"\x89PNG"
_PNG_HEADER_BYTES = 26  # up to IHDR's bit depth and colour type
_PNG_GREY_COLOUR_TYPE = b"\0"
_PNG_16_BIT_MULTICHANNEL = (b"\x10\x02", b"\x10\x04", b"\x10\x06")
_JPEG_SIGNATURE = b"\xff\xd8"
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_FRAME_HEADER = struct.Struct(">HHBHH")  # marker, length, bits per sample, rows, columns
_JPEG_FRAME_MARKERS = set(range(0xFFC0, 0xFFD0)) - {0xFFC4, 0xFFC8, 0xFFCC}


def read_raster_image(path: Path, label: bool = False, as_colours: bool = False) -> Image:
    """Read a PNG, JPEG, BMP or TIFF file as it is displayed. Its content decides the format, and not its suffix.

    Args:
        path: The file.
        label: Read palette indices as class numbers, and transparent pixels as background.
        as_colours: Read the colours of a palette even if `label` is set.

    Returns:
        The pixels in their stored type, (channel, x, y), or (channel, x, y, z) for TIFF, which alone has a spacing.

    Raises:
        InputError: If the file is corrupt, too large or animated, or the transparency of a label is ambiguous.
    """
    header = _read_header(path)
    if header.startswith(_TIFF_SIGNATURES):
        from sigmadice.data.formats import tiff

        return tiff.read_tiff(path, label, as_colours)
    if header.startswith(_JPEG_SIGNATURE):
        bit_count, row_count, column_count = _read_jpeg_frame(path)
        if bit_count != 8:
            check_image_shape(path, (column_count, row_count))
            return Image(decode_colours(path, _decode_deep_jpeg(path), label), np.eye(4), in_mm=False)
    try:
        with PIL.Image.open(path, formats=_PILLOW_FORMATS) as file:
            check_image_shape(path, file.size)
            file.verify()  # decoding skips a PNG's checksums
    except PIL.Image.DecompressionBombError:
        raise InputError(f"{path}: its size is past the limit of {MAX_PLANE_PIXEL_COUNT:,} pixels in a plane") from None
    except PIL.UnidentifiedImageError:
        raise InputError(f"{path}: cannot be read; it has no valid PNG, JPEG, BMP or TIFF header") from None
    with PIL.Image.open(path, formats=_PILLOW_FORMATS) as file:
        if file.format == "PNG" and getattr(file, "n_frames", 1) > 1:
            raise InputError(f"{path}: an animated PNG has several frames; save them as a TIFF stack or one by one")
        if file.mode == "P":
            array = decode_palette(path, np.asarray(file).T, _read_palette(file), label, as_colours)
        else:
            samples = np.atleast_3d(_decode_samples(path, file, header, label)).T
            if label and "transparency" in file.info and len(samples) in (1, 3):
                samples = _convert_colour_key_to_alpha(samples, file.info["transparency"])
            array = decode_colours(path, samples, label)
        orientation = file.getexif().get(PIL.ExifTags.Base.Orientation, 1)
    return Image(apply_orientation(array, orientation), np.eye(4), in_mm=False)


def may_have_colours(path: Path) -> bool:
    """Test whether a raster image can hold colours, from its header.

    Args:
        path: A PNG, JPEG, BMP or TIFF file.

    Returns:
        True if it declares a palette or several samples per pixel.
    """
    header = _read_header(path)
    if header.startswith(_PNG_SIGNATURE):
        return header[_PNG_HEADER_BYTES - 1 :] != _PNG_GREY_COLOUR_TYPE
    if header.startswith(_TIFF_SIGNATURES):
        import tifffile

        with tifffile.TiffFile(path) as file:
            return file.pages.first.samplesperpixel > 1 or file.pages.first.photometric == tifffile.PHOTOMETRIC.PALETTE
    with PIL.Image.open(path, formats=_PILLOW_FORMATS) as file:
        return file.mode not in ("1", "L")


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_PNG_HEADER_BYTES)


def _decode_samples(path: Path, file: PIL.Image.Image, header: bytes, label: bool) -> np.ndarray:
    """Return (y, x[, sample]). A 1-bit `label` is a mask of 0 and 255."""
    if file.format == "PNG" and header.endswith(_PNG_16_BIT_MULTICHANNEL):
        import imagecodecs  # Pillow keeps only the high byte of these.

        return imagecodecs.png_decode(path.read_bytes())
    if file.mode == "CMYK":
        return np.asarray(file.convert("RGB"))
    return np.asarray(file.convert("L") if file.mode == "1" and label else file)


def _convert_colour_key_to_alpha(samples: np.ndarray, colour_key: int | tuple[int, ...]) -> np.ndarray:
    """Append an alpha channel to `samples`, (sample, x, y), that is 0 where they equal PNG's tRNS `colour_key`."""
    is_opaque = (samples != np.reshape(colour_key, (-1, 1, 1))).any(axis=0)
    # A transparent foreground keeps its colour, so that `decode_colours` detects the contradiction.
    colours = samples if is_border_filled(is_opaque) else samples * is_opaque
    return np.concatenate([colours, is_opaque[None].astype(samples.dtype)])


def _read_palette(file: PIL.Image.Image) -> np.ndarray:
    """Return RGBA for each of the 256 indices."""
    file.apply_transparency()
    entries = np.array(file.getpalette("RGBA") or [], np.uint8).reshape(-1, 4)
    return np.concatenate([entries, np.full((256 - len(entries), 4), (0, 0, 0, 255), np.uint8)])


def _read_jpeg_frame(path: Path) -> tuple[int, int, int]:
    """Return the bits per sample, the row count and the column count; 8, 0, 0 if there is no frame header."""
    with path.open("rb") as file:
        file.seek(len(_JPEG_SIGNATURE))
        while len(segment := file.read(_JPEG_FRAME_HEADER.size)) == _JPEG_FRAME_HEADER.size and segment[0] == 0xFF:
            marker, length, bit_count, row_count, column_count = _JPEG_FRAME_HEADER.unpack(segment)
            if marker in _JPEG_FRAME_MARKERS:
                return bit_count, row_count, column_count
            file.seek(length + 2 - len(segment), os.SEEK_CUR)  # `length` excludes the two bytes of the marker
    return 8, 0, 0


def _decode_deep_jpeg(path: Path) -> np.ndarray:
    """Return (sample, x, y) of a JPEG with 12 or 16 bits per sample, which Pillow does not open."""
    import imagecodecs

    content = path.read_bytes()
    if not content.rstrip(b"\0").endswith(_JPEG_END_MARKER):
        raise InputError(f"{path}: truncated; the JPEG end marker is missing")
    return np.atleast_3d(imagecodecs.jpeg8_decode(content)).T


def write_png(path: Path, image: Image, mark: str = "") -> None:
    """Write a PNG file.

    Args:
        path: The output file.
        image: The pixels, (channel, x, y): one channel of bool, uint8 or uint16, or three of uint8.
        mark: The text for a `Comment` chunk.

    Raises:
        InputError: If PNG cannot hold the array.
    """
    array = image.array.astype(np.uint8) if image.array.dtype == bool else image.array
    if array.ndim != 3 or (len(array), array.dtype.name) not in ((1, "uint8"), (1, "uint16"), (3, "uint8")):
        raise InputError(f"{path.name}: PNG cannot hold {array.dtype} of shape {array.shape}")
    chunks = PIL.PngImagePlugin.PngInfo()
    if mark:
        chunks.add_text("Comment", mark)
    PIL.Image.fromarray(array[0].T if len(array) == 1 else array.T).save(path, compress_level=3, pnginfo=chunks)
