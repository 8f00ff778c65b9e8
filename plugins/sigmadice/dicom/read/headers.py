"""Reading of DICOM headers: what kind of object a file contains, and the attributes and geometry of its frames."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.config import disable_value_validation
from pydicom.tag import BaseTag, Tag

from sigmadice.dicom.read.identifiers import contains_identity, get_patient_id
from sigmadice.errors import InputError
from sigmadice.io.read_errors import translate_read_errors

type ObjectKind = Literal["slice", "planar", "structures", "other", "unreadable"]

LABEL_MAP_SEGMENTATION_STORAGE = "1.2.840.10008.5.1.4.1.1.66.7"
STRUCTURE_CLASSES = (uid.RTStructureSetStorage, uid.SegmentationStorage, LABEL_MAP_SEGMENTATION_STORAGE)
PROJECTION_MODALITIES = ("MG", "DX", "CR", "XA", "RF")
# Tomosynthesis and cone-beam systems export one slice per file in these classes, under a projection's Modality.
RECONSTRUCTION_CLASSES = (
    uid.CTImageStorage,
    uid.XRay3DAngiographicImageStorage,
    uid.XRay3DCraniofacialImageStorage,
)
NUCLEAR_RECONSTRUCTION_TYPES = ("RECON TOMO", "RECON GATED TOMO")
# The Manufacturer, ManufacturerModelName and algorithm name of the objects that sigmadice writes.
MODEL_NAME = "sigmadice"
# Every conformant image has the first four, even if they are empty. An anonymiser that deletes them may keep the rest.
STUDY_KEYWORDS = (
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber"),
    *("StudyDescription", "SeriesDate", "AcquisitionDate", "ContentDate", "PatientIdentityRemoved"),
)
# These distinguish the volumes of one series.
ACQUISITION_KEYWORDS = (
    *("ImageType", "EchoNumbers", "EchoTime", "DiffusionBValue", "TemporalPositionIdentifier", "AcquisitionNumber"),
    *("TriggerTime", "FrameReferenceTime"),
)
# `read_header` parses only these.
HEADER_KEYWORDS = (
    *("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID", "Modality"),
    *("PatientID", "PatientName", "SeriesNumber", "ImagePositionPatient", "NumberOfFrames", "Columns"),
    *("PatientBirthDate", "Manufacturer", "ManufacturerModelName", "PhotometricInterpretation", "ConcatenationUID"),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence", "DetectorInformationSequence"),
    *STUDY_KEYWORDS,
    *ACQUISITION_KEYWORDS,
)
ACQUISITION_TAGS = tuple(map(Tag, ACQUISITION_KEYWORDS))
HEADER_TAGS = tuple(map(Tag, HEADER_KEYWORDS))
UNIT_LENGTH_TOLERANCE = 1e-4
UNDEFINED_LENGTH = 0xFFFFFFFF


@dataclass(frozen=True)
class DicomHeader:
    """The attributes of one file that decide which case it belongs to. A missing attribute is empty.

    Attributes:
        path: The file.
        kind: `slice` for part of a volume, `planar` for an image without a position in the patient, `structures` for
            an RTSTRUCT or SEG, `unreadable` for a truncated or corrupt file, and `other` for the rest.
        patient: The result of `get_patient_id`.
        study_uid: The StudyInstanceUID.
        series_uid: The SeriesInstanceUID.
        instance_uid: The SOPInstanceUID.
        frame_of_reference_uid: The FrameOfReferenceUID.
        modality: The Modality.
        series_number: The SeriesNumber.
        is_own_output: Whether sigmadice wrote the file.
        is_auxiliary: Whether it is a screenshot, a cine loop or a parametric map, which accompany a study's images.
        has_study_attributes: Whether any of `STUDY_KEYWORDS` is present.
        has_identifying_filename: Whether the file name contains the patient's name or birth date.
        frame_count: The NumberOfFrames, or 1.
        position: ImagePositionPatient of the first frame of a slice, in LPS mm.
        orientation: ImageOrientationPatient of the first frame of a multi-frame file, rounded.
        concatenation_uid: The ConcatenationUID.
        acquisition_values: The unparsed values of `ACQUISITION_KEYWORDS`.
    """

    path: Path
    kind: ObjectKind
    patient: str = ""
    study_uid: str = ""
    series_uid: str = ""
    instance_uid: str = ""
    frame_of_reference_uid: str = ""
    modality: str = ""
    series_number: str = ""
    is_own_output: bool = False
    is_auxiliary: bool = False
    has_study_attributes: bool = False
    has_identifying_filename: bool = False
    frame_count: int = 1
    position: tuple[float, ...] = ()
    orientation: tuple[float, ...] = ()
    concatenation_uid: str = ""
    acquisition_values: tuple[str, ...] = ()

    @property
    def is_structure_file(self) -> bool:
        """Whether the file is an RTSTRUCT or a SEG."""
        return self.kind == "structures"

    @property
    def is_unreadable(self) -> bool:
        """Whether the file is truncated or corrupt."""
        return self.kind == "unreadable"


@contextmanager
def suppress_dicom_warnings() -> Iterator[None]:
    """Disable the warnings, logs and value validation of pydicom and highdicom.

    Clinical files often violate the standard, and the libraries' warnings about that quote patients' names.
    """
    original_levels = {logger: logger.level for logger in map(logging.getLogger, ("pydicom", "highdicom"))}
    try:
        for logger in original_levels:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"), disable_value_validation():
            yield
    finally:
        for logger, level in original_levels.items():
            logger.setLevel(level)


def read_dicom_file(path: Path, with_pixels: bool = False, tags: tuple[BaseTag, ...] = ()) -> Dataset:
    """Read a file, with or without a preamble. Values are parsed on first use, so use `suppress_dicom_warnings`.

    Args:
        path: The DICOM file.
        with_pixels: Whether to read the pixel data too.
        tags: The only top-level elements to read. By default, all are read.

    Returns:
        The data set, whose `file_meta` always has a TransferSyntaxUID.

    Raises:
        InputError: If the file is truncated or cannot be parsed.
    """
    with translate_read_errors(path):
        dataset = pydicom.dcmread(
            path, force=True, stop_before_pixels=not with_pixels, specific_tags=list(tags) or None
        )
        if "TransferSyntaxUID" not in dataset.file_meta:
            is_implicit_vr, _ = dataset.original_encoding
            syntax = uid.ImplicitVRLittleEndian if is_implicit_vr else uid.ExplicitVRLittleEndian
            dataset.file_meta.TransferSyntaxUID = syntax
        if _is_truncated(dataset):
            raise InputError(f"{path}: the file is truncated")
    return dataset


@suppress_dicom_warnings()
def read_header(path: Path) -> DicomHeader:
    """Read the attributes by which files are grouped into cases.

    Args:
        path: The DICOM file.

    Returns:
        Its header. That of a truncated or corrupt file has `is_unreadable` set.
    """
    try:
        dataset = read_dicom_file(path, tags=HEADER_TAGS)
        with translate_read_errors(path):
            return _create_header(path, dataset)
    except InputError:
        return DicomHeader(path, "unreadable")


def is_own_output(dataset: Dataset) -> bool:
    """Test whether sigmadice wrote a file.

    Args:
        dataset: The file's attributes.

    Returns:
        Whether Manufacturer or ManufacturerModelName is `MODEL_NAME`.
    """
    return MODEL_NAME in (dataset.get("Manufacturer"), dataset.get("ManufacturerModelName"))


def get_sop_class(dataset: Dataset) -> uid.UID:
    """Get the SOP class of a file.

    Args:
        dataset: The file's attributes.

    Returns:
        SOPClassUID, or else MediaStorageSOPClassUID, or else an empty UID.
    """
    return uid.UID(dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID") or "")


def get_frame_count(dataset: Dataset) -> int:
    """Get the number of frames of an image.

    Args:
        dataset: The file's attributes.

    Returns:
        NumberOfFrames, or 1 if that is missing or zero.
    """
    return int(dataset.get("NumberOfFrames") or 1)


def get_functional_groups(dataset: Dataset, frame_index: int) -> list[Dataset]:
    """Get the items that contain the functional groups of one frame.

    Args:
        dataset: The file's attributes.
        frame_index: The zero-based index of the frame.

    Returns:
        The per-frame item, then the shared item. A classic file has neither.
    """
    per_frame_items = dataset.get("PerFrameFunctionalGroupsSequence")
    shared_items = list(dataset.get("SharedFunctionalGroupsSequence") or [])
    return [per_frame_items[frame_index], *shared_items] if per_frame_items else shared_items


def get_frame_attribute(dataset: Dataset, frame_index: int, group: str, keyword: str) -> Any:
    """Get an attribute of one frame, from its per-frame group, the shared group, or the top level of a classic file.

    Args:
        dataset: The file's attributes.
        frame_index: The zero-based index of the frame.
        group: The keyword of the functional group's sequence, such as `PixelMeasuresSequence`.
        keyword: The keyword of the attribute, such as `PixelSpacing`.

    Returns:
        The value, or None if it is missing.
    """
    for groups in get_functional_groups(dataset, frame_index):
        items = groups.get(group)
        if items and keyword in items[0]:
            return items[0].get(keyword)
    return dataset.get(keyword)


def has_patient_position(dataset: Dataset) -> bool:
    """Test whether the pixels have a position in the patient coordinate system.

    Args:
        dataset: The file's attributes.

    Returns:
        Whether the first frame has an ImagePositionPatient. False for a projection, even if it has that attribute.
    """
    is_projection = (
        dataset.get("Modality") in PROJECTION_MODALITIES
        and get_frame_count(dataset) == 1
        and get_sop_class(dataset) not in RECONSTRUCTION_CLASSES
    )
    return not is_projection and bool(_get_position(dataset, 0))


def get_frame_axes(dataset: Dataset, frame_index: int) -> np.ndarray:
    """Get the geometry of one frame.

    Args:
        dataset: The file's attributes.
        frame_index: The zero-based index of the frame.

    Returns:
        (3, 3) in LPS mm. The columns are the step along x, the step along y, and the centre of the first pixel.

    Raises:
        InputError: If the position, orientation or spacing is missing.
    """
    detector = _get_tomography_detector(dataset)
    position = _get_position(dataset, frame_index)
    orientation = _get_orientation(detector or dataset, frame_index)
    spacing = get_frame_attribute(dataset, frame_index, "PixelMeasuresSequence", "PixelSpacing")
    if not (position and orientation and spacing):
        raise InputError(
            f"{dataset.filename}: a slice needs ImagePositionPatient, ImageOrientationPatient and PixelSpacing"
        )
    x_direction, y_direction = map(_normalize_direction, np.array(orientation, float).reshape(2, 3))
    y_spacing, x_spacing = np.array(spacing, float)
    origin = np.array(position, float)
    if get_frame_count(dataset) > 1 and (detector or _is_implicit_stack(dataset)):
        origin += _get_slice_offset(dataset, frame_index) * np.cross(x_direction, y_direction)
    return np.column_stack([x_direction * x_spacing, y_direction * y_spacing, origin])


def _normalize_direction(cosines: np.ndarray) -> np.ndarray:
    """Coarsely rounded cosines, such as (0, 0.7, 0.7), would otherwise scale the pixel spacing."""
    length = np.linalg.norm(cosines)
    return cosines / length if length and abs(length - 1) > UNIT_LENGTH_TOLERANCE else cosines


def _is_truncated(dataset: Dataset) -> bool:
    """Detect a file that ends inside the value of its last element, for which pydicom raises no error."""
    if not dataset:
        return True
    last_element: Any = dataset.get_item(max(dataset.keys()))
    return last_element.is_raw and len(last_element.value or b"") < last_element.length < UNDEFINED_LENGTH


def _create_header(path: Path, dataset: Dataset) -> DicomHeader:
    def get_text(keyword: str) -> str:
        return str(dataset.get(keyword) or "")

    kind = _classify_object(dataset)
    frame_count = get_frame_count(dataset)
    position = _get_position(dataset, 0) if kind == "slice" else ()
    orientation = _get_orientation(dataset, 0) if kind == "slice" and frame_count > 1 else ()
    return DicomHeader(
        path,
        kind,
        patient=get_patient_id(dataset),
        study_uid=get_text("StudyInstanceUID"),
        series_uid=get_text("SeriesInstanceUID"),
        instance_uid=get_text("SOPInstanceUID"),
        frame_of_reference_uid=get_text("FrameOfReferenceUID"),
        modality=get_text("Modality"),
        series_number=get_text("SeriesNumber"),
        is_own_output=is_own_output(dataset),
        is_auxiliary=_is_auxiliary(dataset, kind),
        has_study_attributes=any(keyword in dataset for keyword in STUDY_KEYWORDS),
        has_identifying_filename=kind == "planar" and contains_identity(path.name, dataset),
        frame_count=frame_count,
        position=tuple(map(float, position)),
        orientation=tuple(round(float(cosine), 2) for cosine in orientation or ()),
        concatenation_uid=get_text("ConcatenationUID"),
        acquisition_values=tuple(str(getattr(dataset.get_item(tag), "value", "")) for tag in ACQUISITION_TAGS),
    )


def _classify_object(dataset: Dataset) -> ObjectKind:
    sop_class = get_sop_class(dataset)
    if sop_class in STRUCTURE_CLASSES:
        return "structures"
    is_image_class = "Image Storage" in sop_class.name or sop_class == uid.ParametricMapStorage
    is_other_standard_class = "Storage" in sop_class.name and not is_image_class
    if is_own_output(dataset) or is_other_standard_class or sop_class == uid.RTImageStorage:
        return "other"
    if "Columns" not in dataset:
        return "other" if sop_class.is_private and dataset.get("SeriesInstanceUID") else "unreadable"
    if "LOCALIZER" in (dataset.get("ImageType") or ""):
        return "other"
    return "slice" if has_patient_position(dataset) else "planar"


def _is_auxiliary(dataset: Dataset, kind: ObjectKind) -> bool:
    sop_class = get_sop_class(dataset)
    is_capture = "Secondary Capture" in sop_class.name
    if kind == "planar":
        return is_capture or get_frame_count(dataset) > 1
    if kind == "slice":
        is_colour = not str(dataset.get("PhotometricInterpretation")).startswith("MONOCHROME")
        return sop_class == uid.ParametricMapStorage or (is_capture and is_colour)
    return False


def _get_position(dataset: Dataset, frame_index: int) -> Any:
    container = _get_tomography_detector(dataset) or dataset
    return get_frame_attribute(container, frame_index, "PlanePositionSequence", "ImagePositionPatient")


def _get_orientation(container: Dataset, frame_index: int) -> Any:
    return get_frame_attribute(container, frame_index, "PlaneOrientationSequence", "ImageOrientationPatient")


def _get_tomography_detector(dataset: Dataset) -> Dataset | None:
    """Return the item that has the position of the first slice of a nuclear-medicine reconstruction."""
    detectors = dataset.get("DetectorInformationSequence")
    has_position = detectors and detectors[0].get("ImagePositionPatient")
    return detectors[0] if detectors and has_position and _is_nuclear_reconstruction(dataset) else None


def _is_nuclear_reconstruction(dataset: Dataset) -> bool:
    return any(value in (dataset.get("ImageType") or "") for value in NUCLEAR_RECONSTRUCTION_TYPES)


def _is_implicit_stack(dataset: Dataset) -> bool:
    """Return whether the frames are slices that follow the file's one position at SpacingBetweenSlices."""
    if dataset.get("PerFrameFunctionalGroupsSequence"):
        return False
    is_capture = "Secondary Capture" in get_sop_class(dataset).name
    is_cine = "FrameTime" in dataset or "FrameTimeVector" in dataset
    return _is_nuclear_reconstruction(dataset) or (is_capture and not is_cine and "SpacingBetweenSlices" in dataset)


def _get_slice_offset(dataset: Dataset, frame_index: int) -> float:
    """Return the distance in mm, along the normal, from the first frame of a file that stores one position.

    A negative SpacingBetweenSlices stacks the slices against the normal (PS3.3 C.8.4.15).
    """
    if not dataset.get("SpacingBetweenSlices"):
        raise InputError(f"{dataset.filename}: a volume without per-frame positions needs SpacingBetweenSlices")
    slice_index = dataset.SliceVector[frame_index] - 1 if dataset.get("SliceVector") else frame_index
    return slice_index * float(dataset.SpacingBetweenSlices)
