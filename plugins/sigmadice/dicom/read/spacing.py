"""The pixel spacing, in the patient, of a planar image (PS3.3 10.7.1 and C.8.5.5)."""

import numpy as np
from pydicom import Dataset

from sigmadice.dicom.read.headers import get_frame_attribute
from sigmadice.errors import InputError

type Spacing = tuple[float, float]

CENTIMETRE_UNIT_CODE = 3  # of PhysicalUnitsXDirection and PhysicalUnitsYDirection
SPATIAL_FORMAT_2D = 1  # of RegionSpatialFormat
MILLIMETRES_PER_CENTIMETRE = 10
# Two spacings with a smaller relative difference are one value, rounded differently.
ROUNDING_TOLERANCE = 0.005


def get_planar_spacing(header: Dataset) -> Spacing | None:
    """Get the spacing from a calibration, from the detector and the magnification, or from ultrasound regions.

    A PixelSpacing that is calibrated, or differs from the detector's, is already corrected for magnification.

    Args:
        header: The file of a planar image.

    Returns:
        The (x, y) spacing in mm, or None if `header` defines none for the whole image.

    Raises:
        InputError: If EstimatedRadiographicMagnificationFactor is below 1.
    """
    if object_spacing := _read_spacing(
        header, "ProjectionPixelCalibrationSequence", "ObjectPixelSpacingInCenterOfBeam"
    ):
        return object_spacing
    spacing = _read_spacing(header, "PixelMeasuresSequence", "PixelSpacing")
    group = "FramePixelDataPropertiesSequence"
    detector_spacing = _read_spacing(header, group, "ImagerPixelSpacing") or _read_spacing(
        header, group, "NominalScannedPixelSpacing"
    )
    if not detector_spacing:
        return spacing or _get_ultrasound_spacing(header)
    if spacing:
        equals_detector_spacing = np.allclose(spacing, detector_spacing, rtol=ROUNDING_TOLERANCE)
        if header.get("PixelSpacingCalibrationType") or not equals_detector_spacing:
            return spacing
    factor = _get_magnification_factor(header)
    return detector_spacing[0] / factor, detector_spacing[1] / factor


def _read_spacing(header: Dataset, group: str, keyword: str) -> Spacing | None:
    """DICOM gives the spacing between rows first. Anonymisers and scanners write zeros for an unknown spacing."""
    values = get_frame_attribute(header, 0, group, keyword)
    if not values:
        return None
    if isinstance(values, float):
        return float(values), float(values)
    y_spacing, x_spacing = map(float, values)
    return (x_spacing, y_spacing) if x_spacing or y_spacing else None


def _get_magnification_factor(header: Dataset) -> float:
    def read_number(keyword: str) -> float:
        return float(get_frame_attribute(header, 0, "XRayGeometrySequence", keyword) or 0)

    if factor := read_number("EstimatedRadiographicMagnificationFactor"):
        if not factor >= 1:
            raise InputError(
                f"{header.filename}: EstimatedRadiographicMagnificationFactor is {factor}, expected at least 1"
            )
        return factor
    detector_distance = read_number("DistanceSourceToDetector")
    patient_distance = read_number("DistanceSourceToPatient")
    return detector_distance / patient_distance if detector_distance >= patient_distance > 0 else 1.0


def _get_ultrasound_spacing(header: Dataset) -> Spacing | None:
    """Return the spacing of the calibrated 2D regions, if they all have the same."""
    spacings = {
        (
            MILLIMETRES_PER_CENTIMETRE * abs(region.PhysicalDeltaX),
            MILLIMETRES_PER_CENTIMETRE * abs(region.PhysicalDeltaY),
        )
        for region in header.get("SequenceOfUltrasoundRegions") or []
        if _is_calibrated_2d_region(region)
    }
    return spacings.pop() if len(spacings) == 1 else None


def _is_calibrated_2d_region(region: Dataset) -> bool:
    return region.get("RegionSpatialFormat", SPATIAL_FORMAT_2D) == SPATIAL_FORMAT_2D and all(
        region.get(f"PhysicalUnits{axis}Direction") == CENTIMETRE_UNIT_CODE and region.get(f"PhysicalDelta{axis}")
        for axis in "XY"
    )
