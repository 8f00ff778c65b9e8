"""NRRD and MetaImage."""

import re
from pathlib import Path

import numpy as np
import SimpleITK

from sigmadice.data.formats.nrrd_header import NRRD_SUFFIXES, read_nrrd_header
from sigmadice.data.formats.units import MILLIMETRES_BY_UNIT
from sigmadice.data.geometry.image import RAS_TO_LPS, Image
from sigmadice.errors import InputError
from sigmadice.io.limits import check_image_shape

# ITK converts RAS and LAS to LPS, but not their variants with a time axis.
_SIGNS_BY_UNCONVERTED_SPACE = {
    "right-anterior-superior-time": (-1, -1, 1),
    "rast": (-1, -1, 1),
    "left-anterior-superior-time": (1, -1, 1),
    "last": (1, -1, 1),
}


def read_itk_image(path: Path, label: bool = False) -> Image:
    """Read a NRRD or MetaImage file. Components or a fourth axis become channels.

    Args:
        path: The file, or its detached header.
        label: Treat a NRRD file that states no geometry as having none, so that it takes its image's.

    Returns:
        The voxels in their stored type, (channel, x, y[, z]), with an affine to RAS millimetres.

    Raises:
        InputError: If the file is corrupt or too large, or its encoding, data type, axes or unit are unsupported.
    """
    is_nrrd = path.suffix.lower() in NRRD_SUFFIXES
    header = read_nrrd_header(path) if is_nrrd else {}
    if header.get("encoding", "").lower() in ("bz2", "bzip2"):
        raise InputError(f"{path}: no codec is installed for the NRRD encoding bzip2; save it with gzip or raw")
    if header.get("dimension") == "2" and header.get("space origin", "").count(",") > 1:
        raise InputError(f"{path}: ITK cannot read two axes in a 3D space; save it as a volume of one slice")
    itk_image = _read_with_itk(path, "NrrdImageIO" if is_nrrd else "MetaImageIO")
    spatial_shape = itk_image.GetSize()[:3]
    component_count = itk_image.GetNumberOfComponentsPerPixel()
    # ITK's array is ([t,] [z,] y, x[, component]).
    array = SimpleITK.GetArrayFromImage(itk_image).reshape(-1, *spatial_shape[::-1], component_count)
    channels = np.moveaxis(array.T, -1, 0).reshape(-1, *spatial_shape)
    affine = _compute_lps_affine(path, itk_image, header)
    if label and is_nrrd and not header.keys() & {"space directions", "spacings", "space origin"}:
        return Image(channels, affine, in_mm=False)
    # A 2D file that was converted from a raster image has ITK's default grid, which is no physical size.
    if len(spatial_shape) == 2 and np.array_equal(affine, np.eye(4)):
        return Image(channels, affine, in_mm=False)
    return Image(channels, RAS_TO_LPS @ affine)


def _read_with_itk(path: Path, image_io: str) -> SimpleITK.Image:
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        size = reader.GetSize()
        check_image_shape(path, (*size, reader.GetNumberOfComponents()))
        if reader.GetPixelID() in (SimpleITK.sitkComplexFloat32, SimpleITK.sitkComplexFloat64):
            raise InputError(f"{path}: its data type is complex; save the magnitude, or each part as a channel")
        if sum(length > 1 for length in (*size[3:], reader.GetNumberOfComponents())) > 1:
            raise InputError(f"{path}: not a 2D or 3D image with one channel axis (its size is {size})")
        return reader.Execute()
    except RuntimeError:
        # ITK's own message starts with a path in its C++ source, and ends with an unrelated system error.
        raise InputError(f"{path}: cannot be read; its header or pixels are truncated, corrupt or missing") from None


def _compute_lps_affine(path: Path, itk_image: SimpleITK.Image, header: dict[str, str]) -> np.ndarray:
    """Return the 4 x 4 affine from voxel indices to LPS millimetres."""
    axis_count = min(itk_image.GetDimension(), 3)
    directions = np.reshape(itk_image.GetDirection(), (itk_image.GetDimension(), -1)) * itk_image.GetSpacing()
    affine = np.eye(4)
    affine[:axis_count, :axis_count] = directions[:axis_count, :axis_count]
    affine[:axis_count, 3] = itk_image.GetOrigin()[:axis_count]
    affine[:3] *= np.array(_SIGNS_BY_UNCONVERTED_SPACE.get(header.get("space", "").lower(), (1, 1, 1)))[:, None]
    affine[:axis_count] *= _read_unit_lengths(path, header, axis_count)[:, None]
    return affine


def _read_unit_lengths(path: Path, header: dict[str, str], axis_count: int) -> np.ndarray:
    """Return the length in mm of the NRRD unit of each world axis, which ITK ignores."""
    field = header.get("space units") or header.get("units", "")
    units = [unit.lower() for unit in re.findall(r'"([^"]*)"', field) if unit.strip("?")][:axis_count]
    if unknown_units := [unit for unit in units if unit not in (*MILLIMETRES_BY_UNIT, "pixel", "pixels")]:
        raise InputError(f"{path}: its spatial unit '{unknown_units[0]}' is not one of nm, um, mm, cm and m")
    return np.resize([MILLIMETRES_BY_UNIT.get(unit, 1.0) for unit in units] or [1.0], axis_count)
