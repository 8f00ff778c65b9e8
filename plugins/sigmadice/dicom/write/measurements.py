"""A case's measurements as a structured report (TID 1500), with one measurement group per class."""

from collections.abc import Mapping, Sequence

import highdicom as hd
import pandas as pd
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from sigmadice import __version__
from sigmadice.dicom.read.headers import MODEL_NAME
from sigmadice.dicom.write.identity import CODING_SCHEME, create_series_arguments
from sigmadice.dicom.write.source_series import SourceSeries
from sigmadice.dicom.write.status import set_statuses

SERIES_OFFSET = 4
PIXEL_UNIT = Code("{pixels}", "UCUM", "pixels")
MILLIMETRE_UNIT = Code("mm", "UCUM", "millimeter")
# For each `volume_unit` of results.csv: the quantity in the `volume` column, its unit, and the unit of a distance.
CODES_BY_VOLUME_UNIT = {
    "mm3": (codes.SCT.Volume, Code("mm3", "UCUM", "cubic millimeter"), MILLIMETRE_UNIT),
    "mm2": (codes.SCT.Area, Code("mm2", "UCUM", "square millimeter"), MILLIMETRE_UNIT),
    "px3": (codes.SCT.Volume, Code("{voxels}", "UCUM", "voxels"), PIXEL_UNIT),
    "px2": (codes.SCT.Area, PIXEL_UNIT, PIXEL_UNIT),
}
# The CodeMeaning of each column of results.csv.
DISTANCE_MEANINGS = {"hd95_predicted": "Predicted HD95", "hd95_upper": "Upper bound of HD95"}
UNITLESS_MEANINGS = {
    "agreement": "Mean Dice between draws",
    "found": "Share of draws that found the structure",
    "epistemic": "Epistemic uncertainty",
    "aleatoric": "Aleatoric uncertainty",
    "dice_predicted": "Predicted Dice",
    "dice_lower": "Lower bound of Dice",
    "surface_dice_predicted": "Predicted surface Dice",
    "surface_dice_lower": "Lower bound of surface Dice",
    "dice": "Dice with the reference label",
    "sigma_dice": "Standard deviation of Dice over passes",
}


def create_structured_report(
    source_series: SourceSeries, seg: hd.seg.Segmentation, rows: Sequence[Mapping]
) -> hd.sr.ComprehensiveSR:
    """Create the report of a case's measurements and review status.

    Args:
        source_series: The segmented image.
        seg: The binary SEG to which the measurements refer.
        rows: The case's rows of results.csv, in the order of the segments of `seg`. A blank value is omitted.

    Returns:
        The report, without the patient's attributes.
    """
    device = hd.sr.DeviceObserverIdentifyingAttributes(generate_uid(entropy_srcs=[MODEL_NAME]), name=MODEL_NAME)
    content = hd.sr.MeasurementReport(
        hd.sr.ObservationContext(observer_device_context=hd.sr.ObserverContext(codes.DCM.Device, device)),
        procedure_reported=Code("363679005", "SCT", "Imaging procedure"),
        imaging_measurements=[
            _create_measurement_group(source_series, seg, segment_number, row)
            for segment_number, row in enumerate(rows, 1)
        ],
    )
    scheme = hd.coding_schemes.CodingSchemeIdentificationItem(CODING_SCHEME, name="Columns of sigmadice's results.csv")
    source_stubs = [
        source_series.create_stub(reference)
        for references in source_series.instances_by_series.values()
        for reference in references
    ]
    # highdicom needs a standard SOP class in the first evidence item, which a source image may lack.
    report = hd.sr.ComprehensiveSR(
        [seg, *source_stubs],
        content,
        is_complete=True,
        coding_schemes=[scheme],
        **create_series_arguments(SERIES_OFFSET, "measurements"),
    )
    set_statuses(report, rows)
    return report


def _create_measurement_group(
    source_series: SourceSeries, seg: hd.seg.Segmentation, segment_number: int, row: Mapping
) -> hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations:
    segment = seg.get_segment_description(segment_number)
    return hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(segment.tracking_uid, segment.tracking_id),
        referenced_segment=hd.sr.ReferencedSegment(
            seg.SOPClassUID,
            seg.SOPInstanceUID,
            segment_number,
            source_series=hd.sr.SourceSeriesForSegmentation(source_series.references[0].series_uid),
        ),
        algorithm_id=hd.sr.AlgorithmIdentification(MODEL_NAME, __version__),
        measurements=_create_measurements(row),
    )


def _create_measurements(row: Mapping) -> list[hd.sr.Measurement]:
    size_concept, size_unit, distance_unit = CODES_BY_VOLUME_UNIT[row["volume_unit"]]
    sd_meaning = f"SD of {size_concept.meaning.lower()} over model draws (not an error estimate)"
    codes_by_column = {"volume": (size_concept, size_unit)}
    for meanings, unit in (
        ({"volume_sd": sd_meaning}, size_unit),
        (UNITLESS_MEANINGS, codes.UCUM.NoUnits),
        (DISTANCE_MEANINGS, distance_unit),
    ):
        for column, meaning in meanings.items():
            codes_by_column[column] = (Code(column, CODING_SCHEME, meaning), unit)
    return [
        hd.sr.Measurement(concept, float(f"{row[column]:.8g}"), unit)  # rounded as in results.csv
        for column, (concept, unit) in codes_by_column.items()
        if pd.notna(row.get(column))
    ]
