"""The source images of a case, reduced to what the written objects need: identity, references and geometry.

highdicom validates its source images strictly and knows few of their layouts, while the reader accepts many. It is
therefore given one regular placeholder image per slice, and the references are then redirected to the real images.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pydicom import Dataset, uid
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_data_element
from pydicom.valuerep import DA, TM, format_number_as_ds

from sigmadice.data.cases import ImageSource
from sigmadice.data.geometry.image import RAS_TO_LPS, Image
from sigmadice.dicom.read.headers import get_frame_count, has_patient_position, read_dicom_file
from sigmadice.dicom.read.series import SeriesFrame, read_sorted_frames
from sigmadice.dicom.write.identity import create_item

# These must be present, but may be empty.
TYPE_2_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
# The placeholders take these from the source.
INHERITED_KEYWORDS = (
    *("Manufacturer", "ManufacturerModelName", "DeviceSerialNumber", "SoftwareVersions", "PositionReferenceIndicator"),
    *("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod"),
)
# Curves, overlays, functional groups and pixel data start here. They contain no patient or study attribute.
FIRST_BULK_GROUP = 0x5000


@dataclass(frozen=True)
class FrameReference:
    """The source frame of one slice.

    Attributes:
        series_uid: The SeriesInstanceUID.
        class_uid: The SOPClassUID.
        instance_uid: The SOPInstanceUID.
        frame_number: The one-based number of the frame, or None if the instance has a single frame.
    """

    series_uid: str
    class_uid: str
    instance_uid: str
    frame_number: int | None

    def create_instance_item(self) -> Dataset:
        """Create a reference to the whole instance.

        Returns:
            A sequence item with the SOP class and instance UIDs.
        """
        return create_item(ReferencedSOPClassUID=self.class_uid, ReferencedSOPInstanceUID=self.instance_uid)

    def create_frame_item(self) -> Dataset:
        """Create a reference to this frame.

        Returns:
            A sequence item with the SOP class and instance UIDs, and any frame number.
        """
        item = self.create_instance_item()
        if self.frame_number is not None:
            item.ReferencedFrameNumber = self.frame_number
        return item


@dataclass(frozen=True)
class SourceSeries:
    """The segmented image, as all objects of its case refer to it.

    Attributes:
        header: The writable attributes of the first source image, with every required patient and study attribute.
        references: The source frame of each z index.
        slices: The geometry of each z index. Empty for a planar image, which has no patient coordinates.
        image: The image as it was loaded.
    """

    header: Dataset
    references: Sequence[FrameReference]
    slices: Sequence[SeriesFrame]
    image: Image

    @cached_property
    def instances_by_series(self) -> dict[str, list[FrameReference]]:
        """One reference for each source instance, keyed by SeriesInstanceUID."""
        instances: dict[str, list[FrameReference]] = {}
        for reference in {reference.instance_uid: reference for reference in self.references}.values():
            instances.setdefault(reference.series_uid, []).append(reference)
        return instances

    def create_stub(self, reference: FrameReference) -> Dataset:
        """Create a stand-in for a source instance, which passes highdicom's validation.

        Args:
            reference: The source instance.

        Returns:
            A data set with the UIDs of `reference` and blank patient attributes.
        """
        return create_item(
            **dict.fromkeys(TYPE_2_KEYWORDS, ""),
            StudyInstanceUID=self.header.StudyInstanceUID,
            SeriesInstanceUID=reference.series_uid,
            SOPClassUID=reference.class_uid,
            SOPInstanceUID=reference.instance_uid,
        )

    @cached_property
    def placeholders(self) -> list[Dataset]:
        """One single-frame image per z index, whose SOPInstanceUID is that index. All have the same orientation."""
        shared_attributes = create_item(Modality="OT", Columns=self.image.shape[0], Rows=self.image.shape[1])
        for keyword in INHERITED_KEYWORDS:
            if value := self.header.get(keyword):
                setattr(shared_attributes, keyword, value)
        shared_attributes.update(self._create_shared_geometry())
        placeholders = []
        for z in range(len(self.references)):
            reference = FrameReference(self.references[0].series_uid, uid.SecondaryCaptureImageStorage, str(z), None)
            placeholder = self.create_stub(reference)
            placeholder.update(shared_attributes)
            if self.slices:
                placeholder.ImagePositionPatient = _format_decimals(self.slices[z].position)
            placeholders.append(placeholder)
        return placeholders

    def redirect_references(self, dataset: Dataset) -> None:
        """Replace references to `placeholders` by references to the real source images, in place.

        Args:
            dataset: A SEG or Parametric Map that was built on `placeholders`.
        """
        for groups in dataset.PerFrameFunctionalGroupsSequence:
            for derivation in groups.DerivationImageSequence:
                item = derivation.SourceImageSequence[0]
                # highdicom shares one item between the segments of a slice, so each frame gets a copy.
                redirected = self.references[int(item.ReferencedSOPInstanceUID)].create_frame_item()
                redirected.PurposeOfReferenceCodeSequence = item.PurposeOfReferenceCodeSequence
                redirected.SpatialLocationsPreserved = item.SpatialLocationsPreserved
                derivation.SourceImageSequence = [redirected]
        dataset.ReferencedSeriesSequence = [
            create_item(
                SeriesInstanceUID=series_uid,
                ReferencedInstanceSequence=[reference.create_instance_item() for reference in references],
            )
            for series_uid, references in self.instances_by_series.items()
        ]
        dataset.SourceImageSequence = [
            item for series in dataset.ReferencedSeriesSequence for item in series.ReferencedInstanceSequence
        ]

    def _create_shared_geometry(self) -> Dataset:
        if not self.slices:
            if not self.image.in_mm:
                return create_item()
            x_spacing, y_spacing = self.image.spacing[:2]
            return create_item(PixelSpacing=_format_decimals([y_spacing, x_spacing]))
        first = self.slices[0]
        row_spacing, column_spacing = first.get_attribute("PixelMeasuresSequence", "PixelSpacing")
        directions = first.steps / [column_spacing, row_spacing]
        slice_step = (RAS_TO_LPS @ self.image.affine)[:3, 2]
        # The distance between slices, not their acquired thickness, gives the volumes of results.csv.
        (slice_spacing,) = _format_decimals([abs(slice_step @ first.normal)])
        return create_item(
            FrameOfReferenceUID=self.header.FrameOfReferenceUID,
            ImageOrientationPatient=_format_decimals(directions.T.ravel()),
            PixelSpacing=_format_decimals([row_spacing, column_spacing]),
            SliceThickness=slice_spacing,
            SpacingBetweenSlices=slice_spacing,
        )


def read_source_series(source: ImageSource, image: Image) -> SourceSeries:
    """Read the headers of a case's DICOM files.

    A UID that the source lacks is derived from its other UIDs, so that all objects of the case agree on it.

    Args:
        source: The case's files.
        image: The result of `load_image(source)`.

    Returns:
        The identity, references and geometry of `source`.

    Raises:
        InputError: If a file cannot be read.
    """
    first_header = read_dicom_file(source.paths[0])
    slices = read_sorted_frames(source.paths) if len(image.shape) == 3 or has_patient_position(first_header) else []
    frames = [(frame.header, frame.frame_index) for frame in slices] or [(first_header, 0)]
    series_uid = first_header.get("SeriesInstanceUID") or _derive_uid("series", _get_instance_uid(first_header))
    references = [
        FrameReference(
            str(header.get("SeriesInstanceUID") or series_uid),
            str(_get_sop_uid(header, "SOPClassUID") or uid.SecondaryCaptureImageStorage),
            _get_instance_uid(header),
            frame_index + 1 if get_frame_count(header) > 1 else None,
        )
        for header, frame_index in frames
    ]
    header = _copy_writable_attributes(first_header)
    _complete_required_attributes(header, str(series_uid))
    return SourceSeries(header, references, slices, image)


def _get_sop_uid(header: Dataset, keyword: str) -> str | None:
    return header.get(keyword) or header.file_meta.get(f"MediaStorage{keyword}")


def _get_instance_uid(header: Dataset) -> str:
    return str(_get_sop_uid(header, "SOPInstanceUID") or _derive_uid("instance", str(header.filename)))


def _derive_uid(purpose: str, key: str) -> str:
    return uid.generate_uid(entropy_srcs=[purpose, ascii(key)])


def _copy_writable_attributes(header: Dataset) -> Dataset:
    """Return the public attributes of `header` with their text decoded, without those that cannot be parsed."""
    writable_header = Dataset()
    buffer = DicomBytesIO()
    buffer.is_little_endian = True
    buffer.is_implicit_VR = True
    for tag in header.keys():  # noqa: SIM118  Iterating over `header` would parse every element.
        if not tag.is_private and tag.group < FIRST_BULK_GROUP:
            # pydicom raises many exception types for a malformed value. No such value affects a voxel.
            with suppress(Exception):
                element = header[tag]
                if element.VR == "SQ":
                    for item in element.value:
                        item.decode()
                write_data_element(buffer, element, "ISO_IR 192")
                writable_header.add(element)
    return writable_header


def _complete_required_attributes(header: Dataset, series_uid: str) -> None:
    """Anonymisers delete attributes that the standard only allows to be empty, or fill them with "UNKNOWN"."""
    # highdicom selects the patient and study modules by SOP class, and knows no private class.
    header.SOPClassUID = uid.SecondaryCaptureImageStorage
    header.SOPInstanceUID = ""
    for keyword in ("StudyInstanceUID", "FrameOfReferenceUID"):
        setattr(header, keyword, str(header.get(keyword) or _derive_uid(keyword, series_uid)))
    for keyword in TYPE_2_KEYWORDS:
        header.setdefault(keyword, "")
    if header.PatientSex not in ("M", "F", "O"):
        header.PatientSex = ""
    for keyword, parse_value in (("PatientBirthDate", DA), ("StudyDate", DA), ("StudyTime", TM)):
        try:
            parse_value(header.get(keyword))
        except (ValueError, TypeError):
            setattr(header, keyword, "")


def _format_decimals(values: Sequence[float] | np.ndarray) -> list[str]:
    return [format_number_as_ds(round(float(value), 10)) for value in values]
