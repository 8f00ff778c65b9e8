"""Reading of the ROIs of an RT Structure Set (RTSTRUCT).

Contours are assigned to slices by position, since anonymisers break their references.
"""

from collections import Counter, defaultdict

import numpy as np
import shapely
from pydicom import Dataset

from sigmadice.data.geometry.image import RAS_TO_LPS, Image
from sigmadice.data.structures import toggle_polygon
from sigmadice.dicom.read.headers import MODEL_NAME
from sigmadice.errors import InputError

# Some planning systems write INTERPOLATED_PLANAR, which is not in the standard, between the drawn slices.
CLOSED_CONTOUR_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR", "INTERPOLATED_PLANAR")
MAX_SLICE_OFFSET = 0.2  # as a fraction of the distance between slices
DUPLICATE_TOLERANCE = 0.1  # in pixels: exports round coordinates differently
BOUNDARY_TOLERANCE = 0.25  # in pixels: programs disagree about a voxel whose centre is this close to a contour


def get_roi_names(dataset: Dataset) -> dict[int, str]:
    """Get the names of the ROIs, except those that consist only of points or open lines.

    Args:
        dataset: An RTSTRUCT.

    Returns:
        Each ROIName by ROINumber. An unnamed ROI is `ROI <number>`.

    Raises:
        InputError: If two ROIs have one ROINumber.
    """
    roi_numbers = [int(roi.ROINumber) for roi in dataset.StructureSetROISequence]
    if repeated_numbers := [number for number, count in Counter(roi_numbers).items() if count > 1]:
        raise InputError(
            f"{dataset.filename}: several ROIs have ROINumber {repeated_numbers[0]}, so their contours are ambiguous"
        )
    marker_numbers = {
        item.ReferencedROINumber
        for item in dataset.ROIContourSequence
        if item.get("ContourSequence") and not any(map(_is_closed, item.ContourSequence))
    }
    rois = [roi for roi in dataset.StructureSetROISequence if roi.ROINumber not in marker_numbers]
    return {int(roi.ROINumber): str(roi.get("ROIName") or f"ROI {roi.ROINumber}") for roi in rois}


def find_own_roi_numbers(dataset: Dataset) -> set[int]:
    """Find the ROIs that sigmadice generated and another program exported unedited.

    Args:
        dataset: An RTSTRUCT.

    Returns:
        Their ROI numbers.
    """
    return {
        int(roi.ROINumber)
        for roi in dataset.StructureSetROISequence
        if roi.get("ROIGenerationAlgorithm") == "AUTOMATIC"
        and str(roi.get("ROIGenerationDescription")).startswith(MODEL_NAME)
    }


def get_referenced_uids(dataset: Dataset) -> tuple[list[str], list[str]]:
    """Get the UIDs of the images on which the ROIs were drawn.

    Args:
        dataset: An RTSTRUCT.

    Returns:
        The UIDs of the series and instances, and the UIDs of the frames of reference.
    """
    series_items = [
        series
        for frame_of_reference in dataset.get("ReferencedFrameOfReferenceSequence") or []
        for study in frame_of_reference.get("RTReferencedStudySequence") or []
        for series in study.get("RTReferencedSeriesSequence") or []
    ]
    series_uids = [str(series.get("SeriesInstanceUID")) for series in series_items]
    instance_uids = [
        str(instance.get("ReferencedSOPInstanceUID"))
        for series in series_items
        for instance in series.get("ContourImageSequence") or []
    ]
    frame_of_reference_uids = [str(roi.get("ReferencedFrameOfReferenceUID")) for roi in dataset.StructureSetROISequence]
    return [*series_uids, *instance_uids], frame_of_reference_uids


def read_contours(dataset: Dataset, roi_number: int) -> list[np.ndarray]:
    """Read the closed contours of an ROI.

    Args:
        dataset: An RTSTRUCT.
        roi_number: The ROINumber.

    Returns:
        The points of each contour, (n, 3) in LPS mm.
    """
    return [
        _parse_points(contour)
        for item in dataset.ROIContourSequence
        if item.ReferencedROINumber == roi_number
        for contour in item.get("ContourSequence") or []
        if _is_closed(contour) and _has_points(contour)
    ]


def rasterize_roi(volume: np.ndarray, dataset: Dataset, roi_number: int, image: Image, subject: str) -> None:
    """Set the voxels whose centres an odd number of an ROI's contours enclose.

    Args:
        volume: The boolean output, (x, y, z) on the grid of `image`, initially false.
        dataset: An RTSTRUCT.
        roi_number: The ROINumber.
        image: The image on which the ROI was drawn.
        subject: The file and the ROI's name, with which error messages start.

    Raises:
        InputError: If `image` has no patient coordinates, or a contour lies on none of its slices.
    """
    for z, polygons in _locate_polygons(volume.shape, dataset, roi_number, image, subject).items():
        for polygon in polygons:
            toggle_polygon(volume[..., z], polygon)


def is_near_boundary(mask: np.ndarray, dataset: Dataset, roi_number: int, image: Image, subject: str) -> bool:
    """Test whether voxels are so close to an ROI's contours that programs may rasterize them differently.

    Args:
        mask: The voxels to test, boolean (x, y, z) on the grid of `image`.
        dataset: An RTSTRUCT.
        roi_number: The ROINumber.
        image: The image on which the ROI was drawn.
        subject: The file and the ROI's name, with which error messages start.

    Returns:
        Whether the centre of every voxel of `mask` is within `BOUNDARY_TOLERANCE` of a contour.
    """
    polygons_by_slice = _locate_polygons(mask.shape, dataset, roi_number, image, subject)
    for z in np.flatnonzero(mask.any(axis=(0, 1))).tolist():
        boundary = shapely.MultiLineString([shapely.LinearRing(polygon) for polygon in polygons_by_slice.get(z, [])])
        shapely.prepare(boundary)
        if not shapely.dwithin(boundary, shapely.points(np.argwhere(mask[..., z])), BOUNDARY_TOLERANCE).all():
            return False
    return True


def _is_closed(contour: Dataset) -> bool:
    return contour.ContourGeometricType in CLOSED_CONTOUR_TYPES


def _has_points(contour: Dataset) -> bool:
    """An empty contour declares 0 points. One that declares more and has no ContourData is corrupt."""
    return contour.get("NumberOfContourPoints") != 0 or bool(contour.get("ContourData"))


def _parse_points(contour: Dataset) -> np.ndarray:
    """Parse the raw bytes, which is faster than pydicom's DS and covers data over 64 KiB, whose explicit VR is UN."""
    values = contour.get_item("ContourData").value  # type: ignore[union-attr]
    if isinstance(values, bytes):
        values = values.rstrip(b" \0\\").split(b"\\")
    return np.array(values, float).reshape(-1, 3)


def _locate_polygons(
    volume_shape: tuple[int, ...], dataset: Dataset, roi_number: int, image: Image, subject: str
) -> dict[int, list[np.ndarray]]:
    """Return the distinct polygons, each (n, 2) in pixels, by slice index."""
    if not image.in_mm:
        raise InputError(f"{subject} is drawn in millimetres, but its image has no position")
    lps_to_voxels = np.linalg.inv(RAS_TO_LPS @ image.affine)
    polygons_by_slice: dict[int, list[np.ndarray]] = defaultdict(list)
    for lps_points in read_contours(dataset, roi_number):
        points = lps_points @ lps_to_voxels[:3, :3].T + lps_to_voxels[:3, 3]
        z = np.rint(points[0, 2])
        is_on_slice = 0 <= z < volume_shape[2] and np.abs(points[:, 2] - z).max() <= MAX_SLICE_OFFSET
        is_outside = ((points.max(axis=0) < -1) | (points.min(axis=0) > volume_shape)).any()
        if is_outside or not is_on_slice:
            position = ", ".join(f"{coordinate:.1f}" for coordinate in lps_points[0])
            raise InputError(
                f"{subject} has a contour at ({position}) mm that lies on no slice of its image; "
                "it was drawn on another grid, or a slice is missing"
            )
        if len(points) >= 3:
            polygons_by_slice[int(z)].append(points[:, :2])
    return {z: _remove_duplicates(polygons) for z, polygons in polygons_by_slice.items()}


def _remove_duplicates(polygons: list[np.ndarray]) -> list[np.ndarray]:
    """A contour that is stored twice, from any start point and in either direction, would cancel itself."""
    rings = [shapely.LinearRing(polygon) for polygon in polygons]
    bounds = shapely.bounds(rings)

    def is_duplicate(index: int) -> bool:
        has_equal_bounds = np.abs(bounds[:index] - bounds[index]).max(axis=1) <= DUPLICATE_TOLERANCE
        return any(
            shapely.hausdorff_distance(rings[index], rings[earlier_index]) <= DUPLICATE_TOLERANCE
            for earlier_index in np.flatnonzero(has_equal_bounds)
        )

    return [polygon for index, polygon in enumerate(polygons) if not is_duplicate(index)]
