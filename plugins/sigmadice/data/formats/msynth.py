"""M-SYNTH's projections, whose MetaImage headers ITK refuses: they give a 2D image a 3D matrix."""

import re
from pathlib import Path

import numpy as np

from sigmadice.data.cases import ImageSource
from sigmadice.data.geometry.image import Image, create_planar_affine
from sigmadice.errors import InputError
from sigmadice.io.limits import MAX_YAML_BYTES, check_file_size, check_image_shape

PROJECTION_PATTERN = re.compile(r"projection_DM(\d+)\.mhd")
_MAX_MASS_AREA_MM2 = 2500  # ten times the area of the data set's largest nominal mass


def read_projection(path: Path) -> Image:
    """Read the first plane of a projection. The raw file may hold a second one that the header does not declare.

    Args:
        path: The `.mhd` header, beside its `.raw` file.

    Returns:
        The float32 pixels, (1, x, y), with their spacing in mm.

    Raises:
        InputError: If the raw file does not hold one or two planes of the declared size.
    """
    check_file_size(path, MAX_YAML_BYTES)
    header = dict(re.findall(r"(\w+) *= *(.*)", path.read_text(encoding="utf-8")))
    column_count, row_count = map(int, header["DimSize"].split())
    check_image_shape(path, (column_count, row_count))
    raw_path = path.with_suffix(".raw")
    plane = np.fromfile(raw_path, "<f4", column_count * row_count)
    plane_byte_count = plane.itemsize * column_count * row_count
    if raw_path.stat().st_size not in (plane_byte_count, 2 * plane_byte_count):
        raise InputError(f"{raw_path}: truncated, or not two float planes of {column_count} x {row_count}")
    spacing = map(float, header["ElementSpacing"].split()[:2])
    return Image(plane.reshape(row_count, column_count).T[None], create_planar_affine(*spacing))


def threshold_mask(source: ImageSource, projection: Image) -> np.ndarray:
    """Binarise the float projection of a lesion that is known to be present.

    Args:
        source: The mask's file and `threshold`.
        projection: Its pixels, (1, x, y).

    Returns:
        1 where `projection > threshold` and 0 elsewhere, (x, y).

    Raises:
        InputError: If the mask is empty, or too large for a mass.
    """
    mask = projection.array[0] > source.threshold
    area = mask.sum() * np.prod(projection.spacing)
    if not 0 < area <= _MAX_MASS_AREA_MM2 or mask.all():
        cause = f"covers {area:,.0f} mm2" if area else "is empty"
        raise InputError(
            f"{source.paths[0]}: a lesion is present, but its mask above the threshold {source.threshold:g} {cause} "
            f"(values run from {projection.array.min():g} to {projection.array.max():g}); "
            "set 'threshold' in a data set file"
        )
    return mask.astype(np.uint8)
