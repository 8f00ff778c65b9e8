"""Assembly of the frames of one series into a volume."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset

from sigmadice.data.formats.colours import collapse_grey_channels
from sigmadice.data.geometry.image import RAS_TO_LPS, Image
from sigmadice.dicom.read.decoding import create_missing_pixels_error, read_frames
from sigmadice.dicom.read.headers import (
    get_frame_attribute,
    get_frame_axes,
    get_frame_count,
    has_patient_position,
    is_own_output,
    read_dicom_file,
    suppress_dicom_warnings,
)
from sigmadice.dicom.read.planar import read_planar_image
from sigmadice.dicom.read.values import apply_modality_transform, compute_inversion_offset, convert_slice_pixels
from sigmadice.errors import InputError
from sigmadice.io.limits import check_image_shape
from sigmadice.io.read_errors import translate_read_errors

GRID_TOLERANCE = 0.1  # in voxels: positions are often rounded to a tenth of a millimetre
MIN_SLICE_GAP = 1e-3  # in mm; closer slices have the same position
MISSING_SLICE_GAP_RATIO = 1.8  # to the median gap
# The functional group and keyword of each attribute that distinguishes the volumes of one file or series.
VOLUME_DIMENSIONS = (
    ("FrameContentSequence", "TemporalPositionIndex"),
    ("FrameContentSequence", "StackID"),
    ("MREchoSequence", "EffectiveEchoTime"),
    ("MRDiffusionSequence", "DiffusionBValue"),
    ("MRImageFrameTypeSequence", "ComplexImageComponent"),
)


@dataclass(frozen=True)
class SeriesFrame:
    """One slice of a volume.

    Attributes:
        path: The file that contains the slice.
        header: The attributes of that file, without the pixel data.
        frame_index: The zero-based index of the slice's frame in that file.
        axes: (3, 3) in LPS mm. The columns are the step along x, the step along y, and the centre of the first pixel.
    """

    path: Path
    header: Dataset
    frame_index: int
    axes: np.ndarray

    @property
    def steps(self) -> np.ndarray:
        """The steps along x and y as columns, (3, 2) in LPS mm."""
        return self.axes[:, :2]

    @property
    def position(self) -> np.ndarray:
        """The centre of the first pixel, (3,) in LPS mm."""
        return self.axes[:, 2]

    @property
    def normal(self) -> np.ndarray:
        """The unit vector along the cross product of the x and y steps. Raises `InputError` if there is none."""
        normal = np.cross(*self.steps.T)
        if not np.linalg.norm(normal) > 0:
            raise InputError(f"{self.path}: its header gives a zero or NaN spacing or direction")
        return normal / np.linalg.norm(normal)

    def get_attribute(self, group: str, keyword: str) -> Any:
        """Get an attribute of this frame.

        Args:
            group: The keyword of the functional group that contains the attribute in an enhanced file.
            keyword: The keyword of the attribute.

        Returns:
            The value, or None if it is missing.
        """
        return get_frame_attribute(self.header, self.frame_index, group, keyword)


@suppress_dicom_warnings()
def read_series(paths: Sequence[Path], is_label: bool = False) -> Image:
    """Read the files of one volume, or one planar image.

    Args:
        paths: The files, in any order.
        is_label: Whether the values are class numbers, which are neither inverted nor converted to colours.

    Returns:
        An image of shape (channel, x, y[, z]). x runs along a row, y down a column, and z along their cross product.

    Raises:
        InputError: If a file is unreadable or sigmadice's own output, or the slices do not form a regular grid.
    """
    header = read_dicom_file(paths[0])
    if is_own_output(header):
        raise InputError(f"{paths[0]}: was written by sigmadice; its own output is never an input image or a label")
    if len(paths) == 1 and not has_patient_position(header):
        return read_planar_image(paths[0], header, is_label)
    frames = read_sorted_frames(paths)
    first_header = frames[0].header
    channel_count = first_header.get("SamplesPerPixel", 1) if is_label else _count_channels(first_header)
    check_image_shape(paths[0], (first_header.Columns, first_header.Rows, len(frames), channel_count))
    affine = RAS_TO_LPS @ _compute_lps_affine(frames)
    volume = _read_volume(frames, channel_count, is_label)
    return Image(collapse_grey_channels(volume.T), affine, modality=str(first_header.get("Modality") or ""))


def read_sorted_frames(paths: Sequence[Path]) -> list[SeriesFrame]:
    """Read the geometry of all frames of one volume. A file that was exported twice counts once.

    Args:
        paths: The files, in any order.

    Returns:
        The frames, sorted by position along the normal.

    Raises:
        InputError: If a file is unreadable, or the frames differ in size, spacing, orientation or units.
    """
    frames_by_key: dict[tuple[object, int, bytes], SeriesFrame] = {}
    headers = []
    for path in paths:
        header = read_dicom_file(path)
        headers.append(header)
        with translate_read_errors(path):
            _check_slice_header(path, header)
            for frame_index in range(get_frame_count(header)):
                axes = get_frame_axes(header, frame_index)
                key = (header.get("SOPInstanceUID", path), frame_index, axes.tobytes())
                duplicate = frames_by_key.get(key) if frame_index == 0 else None
                if duplicate and not np.array_equal(read_frames(duplicate.path), read_frames(path)):
                    raise InputError(f"{path} and {duplicate.path}: have one SOPInstanceUID, but different pixels")
                frames_by_key[key] = SeriesFrame(path, header, frame_index, axes)
    _check_comparable_values(headers)
    _check_concatenation(headers)
    frames = list(frames_by_key.values())
    _check_in_plane_geometry(frames)
    normal = frames[0].normal
    return sorted(frames, key=lambda frame: frame.position @ normal)


def _read_volume(frames: Sequence[SeriesFrame], channel_count: int, is_label: bool) -> np.ndarray:
    """Return float32 values of shape (z, row, column, channel). Each file is decoded once."""
    volume = np.empty((len(frames), frames[0].header.Rows, frames[0].header.Columns, channel_count), np.float32)
    inversion_offset = compute_inversion_offset((frame.header, frame.frame_index) for frame in frames)
    z_indices = sorted(range(len(frames)), key=lambda z: str(frames[z].path))
    for path, file_z_indices in itertools.groupby(z_indices, key=lambda z: frames[z].path):
        file_pixels = read_frames(path)
        with translate_read_errors(path):
            for z in file_z_indices:
                frame = frames[z]
                stored = file_pixels[frame.frame_index]
                if is_label:
                    volume[z] = apply_modality_transform(stored, frame.header, frame.frame_index)
                else:
                    volume[z] = convert_slice_pixels(stored, frame.header, frame.frame_index, inversion_offset)
                if not np.isfinite(volume[z]).all():
                    raise InputError(f"{path}: some pixels are NaN or infinite")
    return volume


def _count_channels(header: Dataset) -> int:
    return 3 if header.get("PhotometricInterpretation") == "PALETTE COLOR" else header.get("SamplesPerPixel", 1)


def _check_slice_header(path: Path, header: Dataset) -> None:
    check_image_shape(path, (header.Columns, header.Rows, get_frame_count(header)))
    if "BitsAllocated" not in header:
        raise create_missing_pixels_error(path)
    if "MOSAIC" in (header.get("ImageType") or ""):
        raise InputError(f"{path}: a MOSAIC image tiles several slices; convert the series with dcm2niix")


def _check_comparable_values(headers: Sequence[Dataset]) -> None:
    first = headers[0]
    for header in headers:
        if _count_channels(header) != _count_channels(first):
            raise InputError(f"{header.filename} and {first.filename}: one slice is colour and the other is grey")
        if header.get("Units") != first.get("Units"):
            raise InputError(
                f"{header.filename}: Units is {header.get('Units')}, but {first.filename} has {first.get('Units')}"
            )


def _check_concatenation(headers: Sequence[Dataset]) -> None:
    """InConcatenationTotalNumber is optional; the highest InConcatenationNumber is a lower bound for it."""
    present_count = len({header.get("InConcatenationNumber") for header in headers})
    for header in headers:
        part_count = header.get("InConcatenationTotalNumber") or header.get("InConcatenationNumber") or 0
        if present_count < part_count:
            raise InputError(
                f"{header.filename}: its concatenation has {part_count} files, but {part_count - present_count} "
                "of them are missing"
            )


def _check_in_plane_geometry(frames: Sequence[SeriesFrame]) -> None:
    first = frames[0]
    size = (first.header.Columns, first.header.Rows)
    max_error = GRID_TOLERANCE * np.linalg.norm(first.steps, axis=0)
    for frame in frames:
        last_pixel_error = np.linalg.norm(frame.steps - first.steps, axis=0) * size
        if (frame.header.Columns, frame.header.Rows) != size or (last_pixel_error > max_error).any():
            raise InputError(
                f"{frame.path}: its size, spacing or orientation differs from that of {first.path.name}"
                f"{_describe_differing_dimension(first, frame)}"
            )


def _describe_differing_dimension(first: SeriesFrame, second: SeriesFrame) -> str:
    """Return a parenthesis that names the attribute in which two frames differ, or an empty string."""
    for group, keyword in VOLUME_DIMENSIONS:
        first_value = first.get_attribute(group, keyword)
        second_value = second.get_attribute(group, keyword)
        if first_value != second_value:
            return f" ({keyword} {first_value} and {second_value})"
    return ""


def _compute_lps_affine(frames: Sequence[SeriesFrame]) -> np.ndarray:
    """Return the (4, 4) map from voxels to LPS mm. z follows the positions, so a tilted gantry gives a sheared grid."""
    first = frames[0]
    affine = np.eye(4)
    affine[:3, :2] = first.steps
    affine[:3, 3] = first.position
    if len(frames) == 1:
        thickness = first.get_attribute("PixelMeasuresSequence", "SliceThickness")
        thickness = thickness or first.get_attribute("PixelMeasuresSequence", "SpacingBetweenSlices")
        affine[:3, 2] = first.normal * abs(float(thickness or 1))
    else:
        affine[:3, 2] = (frames[-1].position - first.position) / (len(frames) - 1)
        _check_slice_positions(frames, affine)
    return affine


def _check_slice_positions(frames: Sequence[SeriesFrame], affine: np.ndarray) -> None:
    """Require the first pixel of `frames[z]` to be voxel (0, 0, z) of `affine`."""

    def create_gap_error(gap_index: int, cause: str) -> InputError:
        return InputError(f"{frames[gap_index].path} and {frames[gap_index + 1].path.name}: {cause}")

    positions = np.array([frame.position for frame in frames])
    gaps = np.diff(positions @ frames[0].normal)
    if gaps.min() < MIN_SLICE_GAP:
        gap_index = int(gaps.argmin())
        dimension = _describe_differing_dimension(frames[gap_index], frames[gap_index + 1])
        advice = "export each echo, stack or time point as a separate series"
        raise create_gap_error(gap_index, f"two images at one position{dimension}; {advice}")
    voxel_offsets = np.linalg.solve(affine[:3, :3], (positions - positions[0]).T)
    voxel_offsets[2] -= np.arange(len(frames))
    voxel_errors = np.abs(voxel_offsets)
    if voxel_errors[2].max() > GRID_TOLERANCE:
        median_gap = np.quantile(gaps, 0.5, method="lower")
        gap_index = int(np.abs(gaps - median_gap).argmax())
        is_slice_missing = gaps[gap_index] > MISSING_SLICE_GAP_RATIO * median_gap
        cause = "a slice is missing between them" if is_slice_missing else "the slices are unevenly spaced"
        raise create_gap_error(
            gap_index, f"{cause} ({gaps[gap_index]:.4g} mm apart, where others are {median_gap:.4g} mm)"
        )
    if voxel_errors.max() > GRID_TOLERANCE:
        shifted_frame = frames[int(voxel_errors.max(axis=0).argmax())]
        raise InputError(f"{shifted_frame.path}: shifted sideways against the other slices")
