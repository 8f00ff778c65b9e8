"""An array of pixels with its affine."""

from dataclasses import dataclass

import numpy as np

# From RAS to the patient coordinates of DICOM and ITK. It is its own inverse.
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True)
class NiftiGeometry:
    """The geometry fields of a NIfTI header. Outputs repeat them, so that they overlay their image in every viewer.

    Attributes:
        affine: the sform if `sform_code` is set, else the qform if `qform_code` is, else the spacing alone.
        sform_code: the header's field.
        qform: 4 x 4, to RAS millimetres; None if it is unset.
        qform_code: the header's field.
        axis_count: the number of spatial axes that the file stores, 2 or 3.
    """

    affine: np.ndarray
    sform_code: int
    qform: np.ndarray | None
    qform_code: int
    axis_count: int


@dataclass(frozen=True)
class Image:
    """A 2D or 3D image.

    Attributes:
        array: (channel, x, y[, z]) as in MONAI, so x is the column of a raster image.
        affine: 4 x 4, from (x, y, z, 1) to RAS millimetres.
        in_mm: false if the file gives no spacing; the unit is then the pixel.
        modality: the DICOM code, or "" if it is unknown.
        nifti_geometry: the header of the NIfTI file that the image was read from; see `get_nifti_geometry`.
    """

    array: np.ndarray
    affine: np.ndarray
    in_mm: bool = True
    modality: str = ""
    nifti_geometry: NiftiGeometry | None = None

    def get_nifti_geometry(self) -> NiftiGeometry | None:
        """Get the NIfTI header's geometry, if it still applies.

        Returns:
            `nifti_geometry`, or None if `affine` has changed since the file was read.
        """
        geometry = self.nifti_geometry
        return geometry if geometry and np.array_equal(geometry.affine, self.affine) else None

    @property
    def shape(self) -> tuple[int, ...]:
        """The spatial shape, (x, y[, z])."""
        return self.array.shape[1:]

    @property
    def spacing(self) -> tuple[float, ...]:
        """The distance between voxel centres along each axis, in mm if `in_mm`."""
        return tuple(np.linalg.norm(self.affine[:3, : len(self.shape)], axis=0).tolist())


def is_plain_2d(image: Image) -> bool:
    """Test whether an image has only the geometry that a raster file can have.

    Args:
        image: the image.

    Returns:
        Whether it is 2D and has at most a spacing: no position and no orientation.
    """
    if len(image.shape) != 2:
        return False
    return not image.in_mm or np.allclose(image.affine, create_planar_affine(*image.spacing))


def create_planar_affine(spacing_x: float, spacing_y: float) -> np.ndarray:
    """Create the affine that ITK gives a 2D image without a position, so that labels drawn in ITK tools fit.

    Args:
        spacing_x: the distance between columns in mm.
        spacing_y: the distance between rows in mm.

    Returns:
        A 4 x 4 affine to RAS millimetres.
    """
    return RAS_TO_LPS @ np.diag([spacing_x, spacing_y, 1.0, 1.0])
