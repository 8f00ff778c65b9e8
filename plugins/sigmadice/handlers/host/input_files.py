"""The file that a host's own transforms read for one of our cases."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL.ExifTags
import PIL.Image
from monai.transforms import apply_transform

from sigmadice.data.cases import Case
from sigmadice.data.formats.orientation import apply_orientation
from sigmadice.data.listing import FORMAT_BY_SUFFIX, get_stem, get_suffix
from sigmadice.data.loading import load_image, write_image
from sigmadice.data.scans import Scan
from sigmadice.errors import InputError
from sigmadice.io.files import sanitize_filename

IMAGE_KEY = "image"
NIFTI_SUFFIXES = (".nii", ".nii.gz")
TIFF_SUFFIXES = (".tif", ".tiff")
DETACHED_HEADER_SUFFIXES = (".mhd", ".nhdr")
RASTER_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp")
DEFAULT_ORIENTATION = 1
INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # Every other EXIF orientation is its own inverse.


def transform_case(case: Case, transform: Callable) -> Any:
    """Apply a host's preprocessing to the image of a case.

    The host receives the original file, as from its own file list, under the case's name. A series, a set of channel
    files, and a file that the host's readers reject or misread are converted: 8-bit RGB to PNG, the rest to NIfTI.

    Args:
        case: the case.
        transform: the host's preprocessing, which takes a dict with the path under the key "image".

    Returns:
        The item that the host's data set would return.

    Raises:
        Exception: whatever the reader or `transform` raises.
    """
    path = case.image.paths[0]
    with tempfile.TemporaryDirectory(prefix="sigmadice-") as directory:
        output_stem = Path(directory, sanitize_filename(case.name))
        if _is_passed_unchanged(case):
            if get_stem(path) != case.name:
                path = shutil.copyfile(path, Path(f"{output_stem}{get_suffix(path)}"))
            try:
                return apply_transform(transform, {IMAGE_KEY: str(path)})
            except Exception:
                # Which other formats a host reads depends on its readers and on the installed packages.
                if get_suffix(path) in (*NIFTI_SUFFIXES, ".png"):
                    raise
        return apply_transform(transform, {IMAGE_KEY: str(_convert_image(case, output_stem))})


def restore_stored_orientation(scan: Scan, path: Path) -> Scan:
    """Undo the EXIF orientation of a raster image, which MONAI's readers ignore.

    Args:
        scan: the image as sigmadice reads it.
        path: its file.

    Returns:
        The scan with its pixels in the stored order.
    """
    if get_suffix(path) not in RASTER_SUFFIXES:
        return scan
    with contextlib.suppress(PIL.UnidentifiedImageError), PIL.Image.open(path) as raster_image:
        if (orientation := _get_orientation(raster_image)) != DEFAULT_ORIENTATION:
            array = apply_orientation(scan.image.array, INVERSE_ORIENTATIONS.get(orientation, orientation))
            image = replace(scan.image, array=np.ascontiguousarray(array))
            return replace(scan, image=image, full_image=image)
    return scan


def _get_orientation(raster_image: PIL.Image.Image) -> int:
    return raster_image.getexif().get(PIL.ExifTags.Base.Orientation, DEFAULT_ORIENTATION)


def _is_passed_unchanged(case: Case) -> bool:
    source = case.image
    path = source.paths[0]
    if source.problem:
        raise InputError(source.problem)
    if source.reader or len(source.paths) > 1 or get_suffix(path) not in FORMAT_BY_SUFFIX:
        return False
    if get_suffix(path) in DETACHED_HEADER_SUFFIXES:
        return get_stem(path) == case.name  # A renamed copy would lose its data file.
    if get_suffix(path) not in (*RASTER_SUFFIXES, *TIFF_SUFFIXES):
        return True
    # A host would read one page of a stack, a palette's indices, and pixels that are rotated relative to the labels.
    with contextlib.suppress(PIL.UnidentifiedImageError), PIL.Image.open(path) as raster_image:
        is_stack = get_suffix(path) in TIFF_SUFFIXES and getattr(raster_image, "n_frames", 1) > 1
        return not is_stack and raster_image.mode != "P" and _get_orientation(raster_image) == DEFAULT_ORIENTATION
    return False


def _convert_image(case: Case, output_stem: Path) -> Path:
    image = load_image(case.image)
    is_rgb = len(case.image.paths) == 1 and len(image.array) == 3 and len(image.shape) == 2
    if is_rgb and np.array_equal(image.array, pixels := image.array.clip(0, 255).astype(np.uint8)):
        path = Path(f"{output_stem}.png")
        write_image(path, replace(image, array=pixels))
    else:
        path = Path(f"{output_stem}.nii")
        write_image(path, image, squeeze=True)
    return path
