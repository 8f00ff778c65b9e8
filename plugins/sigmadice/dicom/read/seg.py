"""Reading of the segments of a DICOM Segmentation (SEG): binary, fractional or a label map."""

import numpy as np
from pydicom import Dataset, uid

from sigmadice.data.geometry.image import RAS_TO_LPS, Image
from sigmadice.dicom.read.decoding import decode_pixels
from sigmadice.dicom.read.headers import (
    MODEL_NAME,
    get_frame_attribute,
    get_frame_axes,
    get_frame_count,
    has_patient_position,
)
from sigmadice.errors import InputError
from sigmadice.io.limits import check_image_shape

GRID_TOLERANCE = 0.1  # in voxels


def get_segment_names(dataset: Dataset) -> dict[int, str]:
    """Get the names of the segments.

    Args:
        dataset: A SEG.

    Returns:
        Each SegmentLabel by SegmentNumber, without number 0, which is the background of a label map.
    """
    return {
        int(segment.SegmentNumber): str(segment.SegmentLabel)
        for segment in dataset.SegmentSequence
        if segment.SegmentNumber
    }


def find_own_segment_numbers(dataset: Dataset) -> set[int]:
    """Find the segments that sigmadice generated and another program exported unedited.

    Args:
        dataset: A SEG.

    Returns:
        Their segment numbers.
    """
    return {
        int(segment.SegmentNumber)
        for segment in dataset.SegmentSequence
        if segment.get("SegmentAlgorithmType") == "AUTOMATIC"
        and str(segment.get("SegmentAlgorithmName")).startswith(MODEL_NAME)
    }


def get_referenced_uids(dataset: Dataset) -> tuple[list[str], list[str]]:
    """Get the UIDs of the images on which the segments were drawn.

    Args:
        dataset: A SEG.

    Returns:
        The UIDs of the series and instances, and the UID of the frame of reference as a list.
    """
    series_items = dataset.get("ReferencedSeriesSequence") or []
    series_uids = [series.SeriesInstanceUID for series in series_items]
    instance_uids = [
        instance.ReferencedSOPInstanceUID
        for series in series_items
        for instance in series.get("ReferencedInstanceSequence", [])
    ]
    return [*instance_uids, *series_uids], [str(dataset.get("FrameOfReferenceUID"))]


def rasterize_segment(volume: np.ndarray, dataset: Dataset, segment_number: int, image: Image, subject: str) -> None:
    """Set the voxels of a segment. Frames may be cropped or mirrored, but are never resampled.

    Args:
        volume: The boolean output, (x, y, z) on the grid of `image`.
        dataset: A SEG that was read with its pixel data. A fractional one is thresholded at one half.
        segment_number: The SegmentNumber.
        image: The image on which the segment was drawn.
        subject: The file and the segment's name, with which error messages start.

    Raises:
        InputError: If the segment is on another grid, or extends beyond `image`.
    """
    check_image_shape(dataset.filename, (dataset.Columns, dataset.Rows))
    lps_to_voxels = np.linalg.inv(RAS_TO_LPS @ image.affine)
    for frame_index in range(get_frame_count(dataset)):
        mask = _read_segment_mask(dataset, frame_index, segment_number)
        if mask is None:
            continue
        voxel_axes = _compute_voxel_axes(dataset, frame_index, lps_to_voxels, volume.shape)
        if voxel_axes is None:
            raise InputError(f"{subject} is on another grid than its image")
        voxels = (np.argwhere(mask.T) @ voxel_axes[:, :2].T + voxel_axes[:, 2]).astype(int)
        if ((voxels < 0) | (voxels >= volume.shape)).any():
            raise InputError(
                f"{subject} reaches outside its image; it was drawn on another grid, or a slice is missing"
            )
        volume[tuple(voxels.T)] = True


def _read_segment_mask(dataset: Dataset, frame_index: int, segment_number: int) -> np.ndarray | None:
    """Return the segment's mask (row, column) in one frame, or None if the frame belongs to another segment."""
    if dataset.SegmentationType == "LABELMAP":
        return _decode_frame(dataset, frame_index) == segment_number
    number = get_frame_attribute(dataset, frame_index, "SegmentIdentificationSequence", "ReferencedSegmentNumber")
    if number != segment_number:
        return None
    return _decode_frame(dataset, frame_index) > dataset.get("MaximumFractionalValue", 1) / 2


def _compute_voxel_axes(
    dataset: Dataset, frame_index: int, lps_to_voxels: np.ndarray, volume_shape: tuple[int, ...]
) -> np.ndarray | None:
    """Return a frame's x step, y step and origin as columns (3, 3) in whole voxels, or None if it is off the grid."""
    frame_shape = (dataset.Columns, dataset.Rows, 1)
    if not has_patient_position(dataset):
        return np.diag([1, 1, 0]) if frame_shape == volume_shape else None
    axes = lps_to_voxels[:3, :3] @ get_frame_axes(dataset, frame_index)
    axes[:, 2] += lps_to_voxels[:3, 3]
    rounded_axes = np.rint(axes)
    # The rounding error of a step accumulates across the frame.
    max_error = (np.abs(axes - rounded_axes) * frame_shape).max()
    has_unit_steps = (np.abs(rounded_axes[:, :2]).sum(axis=0) == 1).all()
    return rounded_axes if max_error <= GRID_TOLERANCE and has_unit_steps else None


def _decode_frame(dataset: Dataset, frame_index: int) -> np.ndarray:
    if dataset.BitsAllocated > 1 or dataset.file_meta.TransferSyntaxUID not in uid.UncompressedTransferSyntaxes:
        return decode_pixels(dataset, frame_index)
    # pydicom starts each one-bit frame on a byte boundary, which is wrong unless its pixel count divides by eight.
    pixel_count = dataset.Rows * dataset.Columns
    first_byte, bit_offset = divmod(frame_index * pixel_count, 8)
    last_byte = first_byte + (bit_offset + pixel_count - 1) // 8
    bits = np.unpackbits(np.frombuffer(dataset.PixelData[first_byte : last_byte + 1], np.uint8), bitorder="little")
    return bits[bit_offset : bit_offset + pixel_count].reshape(dataset.Rows, dataset.Columns)
