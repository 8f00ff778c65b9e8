"""The RT Structure Set (RTSTRUCT), for which highdicom has no class."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import highdicom as hd
import numpy as np
from pydicom import DataElement, Dataset, uid

from sigmadice.dicom.write.contours import trace_polygons
from sigmadice.dicom.write.identity import (
    MAX_DESCRIPTION_LENGTH,
    create_item,
    create_series_arguments,
    format_long_string,
)
from sigmadice.dicom.write.source_series import SourceSeries

SERIES_OFFSET = 2
# Retired, but planning systems still expect it in RTReferencedStudySequence.
DETACHED_STUDY_MANAGEMENT_CLASS = "1.2.840.10008.3.1.2.3.1"
COORDINATE_DECIMALS = 5


@dataclass(frozen=True)
class RegionOfInterest:
    """One ROI to write.

    Attributes:
        name: The ROIName, a valid DICOM long string.
        description: The ROIDescription.
        colour: Red, green and blue, from 0 to 255.
        mask: Boolean (x, y[, z]) on the grid of the source image.
    """

    name: str
    description: str
    colour: tuple[int, int, int]
    mask: np.ndarray


def create_structure_set(source_series: SourceSeries, regions: Iterable[RegionOfInterest]) -> hd.SOPClass:
    """Create an unapproved RTSTRUCT whose contours enclose exactly the voxel centres of each mask.

    Args:
        source_series: The segmented image, which must have patient coordinates.
        regions: The ROIs, which are numbered 1, 2, ... and read one at a time.

    Returns:
        The RTSTRUCT, without the patient's attributes.
    """
    structure_set = _create_empty_structure_set(source_series)
    for roi_number, region in enumerate(regions, 1):
        structure_set.StructureSetROISequence.append(
            create_item(
                ROINumber=roi_number,
                ReferencedFrameOfReferenceUID=structure_set.FrameOfReferenceUID,
                ROIName=region.name,
                ROIDescription=format_long_string(region.description, MAX_DESCRIPTION_LENGTH),
                ROIGenerationAlgorithm="AUTOMATIC",
                ROIGenerationDescription=f"{structure_set.ManufacturerModelName} {structure_set.SoftwareVersions}",
            )
        )
        roi_contour = create_item(ReferencedROINumber=roi_number, ROIDisplayColor=list(region.colour))
        if contours := list(_create_contour_items(source_series, np.atleast_3d(region.mask))):
            roi_contour.ContourSequence = contours
        structure_set.ROIContourSequence.append(roi_contour)
        structure_set.RTROIObservationsSequence.append(
            create_item(
                ObservationNumber=roi_number, ReferencedROINumber=roi_number, RTROIInterpretedType="", ROIInterpreter=""
            )
        )
    return structure_set


def _create_empty_structure_set(source_series: SourceSeries) -> hd.SOPClass:
    header = source_series.header
    # In implicit VR, the default, a contour may be longer than 64 KiB.
    structure_set = hd.SOPClass(
        header.StudyInstanceUID,
        sop_class_uid=uid.RTStructureSetStorage,
        modality="RTSTRUCT",
        **create_series_arguments(SERIES_OFFSET, "contours"),
    )
    series_items = [
        create_item(
            SeriesInstanceUID=series_uid,
            ContourImageSequence=[reference.create_instance_item() for reference in references],
        )
        for series_uid, references in source_series.instances_by_series.items()
    ]
    study_item = create_item(
        ReferencedSOPClassUID=DETACHED_STUDY_MANAGEMENT_CLASS,
        ReferencedSOPInstanceUID=header.StudyInstanceUID,
        RTReferencedSeriesSequence=series_items,
    )
    structure_set.update(
        create_item(
            OperatorsName="",
            FrameOfReferenceUID=header.FrameOfReferenceUID,
            PositionReferenceIndicator=header.get("PositionReferenceIndicator", ""),
            StructureSetLabel="AUTOMATIC",
            StructureSetName="Algorithm output, for research",
            StructureSetDate=structure_set.InstanceCreationDate,
            StructureSetTime=structure_set.InstanceCreationTime,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[
                create_item(FrameOfReferenceUID=header.FrameOfReferenceUID, RTReferencedStudySequence=[study_item])
            ],
            StructureSetROISequence=[],
            ROIContourSequence=[],
            RTROIObservationsSequence=[],
        )
    )
    return structure_set


def _create_contour_items(source_series: SourceSeries, mask: np.ndarray) -> Iterator[Dataset]:
    for z in np.flatnonzero(mask.any(axis=(0, 1))).tolist():
        frame = source_series.slices[z]
        image_items = [source_series.references[z].create_frame_item()]
        for polygon in trace_polygons(mask[..., z]):
            lps_points = polygon @ frame.steps.T + frame.position
            contour = create_item(
                ContourImageSequence=image_items,
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(lps_points),
            )
            # As one string, since pydicom would create and validate an object for each number.
            contour_data = "\\".join(map(str, lps_points.ravel().round(COORDINATE_DECIMALS).tolist()))
            contour.add(DataElement("ContourData", "DS", contour_data, already_converted=True))
            yield contour
