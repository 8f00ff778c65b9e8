"""NIfTI, with channels on the fourth axis."""

from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.openers import ImageOpener

from sigmadice.data.formats.colours import decode_colours
from sigmadice.data.geometry.image import Image, NiftiGeometry, is_plain_2d
from sigmadice.errors import InputError
from sigmadice.io.limits import check_image_shape

_MILLIMETRES_BY_UNIT_CODE = {1: 1000.0, 3: 0.001}  # metres and microns
_SPATIAL_UNIT_BITS = 7
_SCANNER_CODE = 1
_MAX_AXIS_COSINE = 1e-4  # between two axes that count as perpendicular


def read_nifti(path: Path, label: bool = False) -> Image:
    """Read a NIfTI file, with `scl_slope` and `scl_inter` applied.

    Args:
        path: A `.nii` or `.nii.gz` file.
        label: Take the transparent voxels of an RGBA file as background.

    Returns:
        The voxels, (channel, x, y, z), with an affine to RAS millimetres, and the file's qform and sform.

    Raises:
        InputError: If the image is too large or complex, or has more than one channel axis.
    """
    nifti_image: Any = nibabel.load(path)
    check_image_shape(path, nifti_image.shape)
    dtype = nifti_image.get_data_dtype()
    if dtype.kind == "c":
        raise InputError(f"{path}: its data type is {dtype}; save the magnitude, or each part as a channel")
    is_rgb = bool(dtype.names)
    channel_axis_count = sum(size > 1 for size in nifti_image.shape[3:])
    if channel_axis_count > (0 if is_rgb else 1):
        raise InputError(f"{path}: not a 2D or 3D image with one channel axis (its shape is {nifti_image.shape})")
    stored = nifti_image.dataobj
    array_spec = (stored.shape, stored.dtype, stored.offset, stored.slope, stored.inter)
    with ImageOpener(str(path)) as stream:
        proxy = ArrayProxy(stream.fobj, array_spec, mmap=False)
        array = proxy.get_unscaled() if is_rgb else np.asanyarray(proxy)
        stream.read(1)  # gzip compares its checksum only when it is read past the end
    spatial_shape = (*nifti_image.shape, 1)[:3]
    array = np.moveaxis(array.reshape(*spatial_shape, -1, order="F"), -1, 0)
    if is_rgb:
        array = decode_colours(path, np.concatenate([array[name] for name in dtype.names]), label)
    geometry = _read_geometry(nifti_image)
    in_mm = bool(geometry.sform_code or geometry.qform_code) or not np.allclose(geometry.affine, np.eye(4))
    return Image(array, geometry.affine, in_mm=in_mm, nifti_geometry=geometry)


def _read_geometry(nifti_image: Any) -> NiftiGeometry:
    header = nifti_image.header
    millimetres = _MILLIMETRES_BY_UNIT_CODE.get(int(header["xyzt_units"]) & _SPATIAL_UNIT_BITS, 1.0)
    scale = np.diag([millimetres, millimetres, millimetres, 1.0])
    sform_code = int(header["sform_code"])
    try:
        qform, qform_code = header.get_qform(coded=True)
    except (ValueError, nibabel.spatialimages.HeaderDataError):  # An invalid qform is unused beside an sform.
        qform = None
        qform_code = 0
    spacing = (*header.get_zooms(), 1.0)[:3]
    affine = nifti_image.affine if sform_code or qform_code else np.diag([*spacing, 1.0])
    if qform_code and not affine[:3, :3].any():  # The writer set sform_code, but left the sform empty.
        affine = qform
        sform_code = 0
    return NiftiGeometry(
        scale @ affine, sform_code, scale @ qform if qform_code else None, qform_code, min(len(nifti_image.shape), 3)
    )


def write_nifti(path: Path, image: Image, mark: str = "", squeeze: bool = False) -> None:
    """Write `image` with the qform and sform of the file that it came from, or else with its affine.

    Args:
        path: The output file.
        image: The voxels and geometry.
        mark: The text for the header's `descrip` field.
        squeeze: Store a single slice with two axes, although ITK then drops its position.
    """
    geometry = image.get_nifti_geometry() or _create_geometry(image)
    array = image.array.astype(np.uint8) if image.array.dtype == bool else image.array
    if array.ndim == 3 and (len(array) > 1 or (geometry.axis_count == 3 and not squeeze)):
        array = array[..., None]
    array = array[0] if len(array) == 1 else np.moveaxis(array, 0, -1)
    nifti_image = nibabel.Nifti1Image(array, None, dtype=array.dtype)
    nifti_image.header["descrip"] = mark
    if image.in_mm:
        # With code 0 this sets only the spacing.
        nifti_image.header.set_qform(
            image.affine if geometry.qform is None else geometry.qform, code=geometry.qform_code
        )
        nifti_image.header.set_sform(image.affine, code=geometry.sform_code)
        nifti_image.header.set_xyzt_units("mm")
    nibabel.save(nifti_image, path)


def _create_geometry(image: Image) -> NiftiGeometry:
    directions = image.affine[:3, :3] / np.linalg.norm(image.affine[:3, :3], axis=0)
    # A qform cannot hold shear, and ITK would place the voxels by its nearest rotation.
    is_sheared = np.abs(directions.T @ directions - np.eye(3)).max() > _MAX_AXIS_COSINE
    qform_code = 0 if is_sheared else _SCANNER_CODE
    return NiftiGeometry(image.affine, _SCANNER_CODE, None, qform_code, 2 if is_plain_2d(image) else 3)
