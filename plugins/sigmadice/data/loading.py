"""Loading images and labels from any supported format, and writing PNG and NIfTI.

Each format's module is imported on first use: its library takes longer to import than a small data set takes to read.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from sigmadice.data.cases import ImageSource
from sigmadice.data.class_matching import find_label_values
from sigmadice.data.formats import msynth
from sigmadice.data.formats.colours import are_colours, convert_colours_to_classes
from sigmadice.data.formats.provenance import compute_mark, read_mark
from sigmadice.data.formats.segments import find_segment, merge_segments, read_segments
from sigmadice.data.geometry.alignment import align_to_grid, pad_to_grid
from sigmadice.data.geometry.image import Image, create_planar_affine
from sigmadice.data.listing import FORMAT_BY_SUFFIX, get_suffix, is_dicom_file, is_raster_file, list_files
from sigmadice.data.structures import get_label_dtype, merge_masks
from sigmadice.errors import InputError
from sigmadice.io.files import write_atomically
from sigmadice.io.limits import MAX_CLASS_COUNT, check_image_shape
from sigmadice.io.read_errors import translate_read_errors

MASK_FOREGROUND_VALUES = (255, 65535)

# A scaled NIfTI file stores integers with a small rounding error.
_INTEGER_TOLERANCE = 0.01


def create_image_source(path: Path) -> ImageSource:
    """Describe one image.

    Args:
        path: an image file, or the directory of one DICOM series.

    Returns:
        The source that `load_image` takes.

    Raises:
        InputError: if a directory does not hold exactly one series.
    """
    if get_suffix(path) in FORMAT_BY_SUFFIX or not path.is_dir():
        return ImageSource((path,))
    from sigmadice.data.layouts.dicom import read_single_series

    return read_single_series(path, [file for file in list_files(path) if is_dicom_file(file)])


def load_image(source: ImageSource) -> Image:
    """Load an image.

    Args:
        source: its files.

    Returns:
        The float32 pixels, (channel, x, y[, z]), on the grid of the first file.

    Raises:
        InputError: if a file is unreadable or too large, channels are on different grids, or a pixel is not finite.
    """
    path = source.paths[0]
    with _check_source(source):
        image = _read_files(source.paths, is_label=False)
        channels = [image.array]
        has_file_per_channel = get_suffix(path) in FORMAT_BY_SUFFIX and source.reader != "msynth"
        if has_file_per_channel:
            check_image_shape(path, (*image.shape, len(source.paths)))
            for channel_path in source.paths[1:]:
                channels.append(align_to_grid(channel_path, _read_files([channel_path], is_label=False), image))
        if len(channels) > 1:
            array = np.concatenate(channels, dtype=np.float32)
        else:
            array = image.array.astype(np.float32, copy=False)
    if not np.isfinite(array).all():
        raise InputError(f"{path}: {np.count_nonzero(~np.isfinite(array)):,} pixels are NaN or infinite")
    if source.spacing and len(image.shape) == 2 and (not image.in_mm or is_raster_file(path)):
        image = replace(image, affine=create_planar_affine(*source.spacing), in_mm=True)
    return replace(image, array=array, modality=source.modality or image.modality)


def load_label(source: ImageSource, image: Image, allow_prediction: bool = False) -> np.ndarray:
    """Load a label.

    Args:
        source: The label's files, and the structures or stored values to select.
        image: The image that the label belongs to.
        allow_prediction: Accept an unedited mask that a run wrote.

    Returns:
        Class numbers, (x, y[, z]) on the grid of `image`. A mask of 0 and 255 becomes 0 and 1. Structures that overlap
        under `source.overlap` "keep" are (layer, x, y[, z]); see `label_layers`.

    Raises:
        InputError: If the file is unreadable, on another grid, a prediction, or holds values that are no classes.
    """
    path = source.paths[0]
    with _check_source(source):
        if source.reader == "empty":
            return np.zeros(image.shape, np.uint8)
        if source.reader == "structure_files":
            return _merge_structure_files(source, image)
        if source.reader == "osirix":
            from sigmadice.data.formats import osirix

            return osirix.read_osirix_label(source, image.shape)
        if is_dicom_structure_source(source):
            from sigmadice.dicom.read import structures

            return structures.read_structure_label(source, image)
        if segments := read_segments(path):
            layers = pad_to_grid(path, _read_files(source.paths, is_label=True), image)
            return merge_segments(source, segments, layers)
        if are_colours(source.structures) and is_raster_file(path):
            colours = _read_files(source.paths, is_label=True, as_colours=True)
            return convert_colours_to_classes(align_to_grid(path, colours, image), source.structures)
        stored = _read_files(source.paths, is_label=True)
        if not allow_prediction and (mark := read_mark(path)) and mark == compute_mark(stored.array):
            raise InputError(f"{path}: is an unedited prediction that sigmadice wrote, so it cannot be a label")
        array = align_to_grid(path, stored, image)
    if len(array) > 1:
        raise InputError(f"{path}: a label needs one channel of class numbers, but this has {len(array)} channels")
    if source.reader == "msynth":
        return msynth.threshold_mask(source, replace(image, array=array))
    label = convert_to_class_numbers(path, array[0], source.named_values)
    if not source.classes:
        return label
    lookup_table = np.zeros(MAX_CLASS_COUNT + 1, label.dtype)
    lookup_table[list(source.classes)] = np.arange(1, len(source.classes) + 1)
    return lookup_table[label]


def find_structure_file(source: ImageSource, pattern: str) -> Path | None:
    """Find one structure's file in a label of one mask file per structure.

    Args:
        source: The label.
        pattern: An entry of `structures`.

    Returns:
        The file, or None for an absent optional structure.

    Raises:
        InputError: If `pattern` matches several files, or none and is not optional.
    """
    index = find_segment(source.paths[0].parent, pattern, source.file_structures)
    return None if index is None else source.paths[index]


def _merge_structure_files(source: ImageSource, image: Image) -> np.ndarray:
    def load_mask(pattern: str) -> np.ndarray:
        path = find_structure_file(source, pattern)
        if path is None:
            return np.zeros(image.shape, bool)
        label = load_label(ImageSource((path,)), image)
        if len(values := find_label_values(label)) > 1:
            raise InputError(
                f"{path}: the mask of one structure needs 0 and one other value, but this holds {len(values)} "
                f"values from {values[0]} to {values[-1]}"
            )
        return label > 0

    patterns = source.structures or sorted(source.file_structures, key=str.casefold)
    if not patterns:
        raise InputError(f"{source.paths[0]}: its label lists no mask file")
    return merge_masks(source.paths[0].parent, patterns, map(load_mask, patterns), source.overlap)


def load_stored_label(source: ImageSource) -> Image:
    """Load a label image without aligning it or converting its values.

    Args:
        source: the label's files.

    Returns:
        The label on its own grid and in its own data type, with palette indices and alpha resolved.

    Raises:
        InputError: if the file is unreadable.
    """
    with _check_source(source):
        return _read_files(source.paths, is_label=True)


def is_binary_mask_file(source: ImageSource) -> bool:
    """Test how `load_label` interprets a label. This reads the file.

    Args:
        source: the label's files.

    Returns:
        True for a mask of 0 and 255 (or 65535), and False for class numbers or named structures.
    """
    if source.reader or source.structures or is_dicom_structure_source(source) or read_segments(source.paths[0]):
        return False
    max_value = np.rint(float(load_stored_label(source).array.max()))
    return max_value in MASK_FOREGROUND_VALUES and max_value not in source.named_values


def is_dicom_structure_source(source: ImageSource) -> bool:
    """Test whether a label is a DICOM object of named structures.

    Args:
        source: the label's files.

    Returns:
        True for RTSTRUCT and SEG.
    """
    if source.reader or not is_dicom_file(source.paths[0]):
        return False
    from sigmadice.dicom.read.headers import read_header

    return read_header(source.paths[0]).is_structure_file


def write_image(path: Path, image: Image, *, is_prediction: bool = False, squeeze: bool = False) -> None:
    """Write PNG or NIfTI, by the suffix of `path`, in the array's own type.

    Args:
        path: The output file.
        image: The voxels and geometry.
        is_prediction: Mark the file as a run's output, so that it is never read as an image or a label.
        squeeze: Store a single slice with two axes in NIfTI, although ITK then drops its position.

    Raises:
        InputError: If the suffix is another one, or PNG cannot hold the array.
    """
    if get_suffix(path) not in (".png", ".nii", ".nii.gz"):
        raise InputError(f"{path}: can write only .png, .nii and .nii.gz")
    from sigmadice.data.formats import nifti, raster

    mark = compute_mark(image.array) if is_prediction else ""
    with write_atomically(path) as temporary_path:
        if get_suffix(path) == ".png":
            raster.write_png(temporary_path, image, mark)
        else:
            nifti.write_nifti(temporary_path, image, mark, squeeze)


@contextmanager
def _check_source(source: ImageSource) -> Iterator[None]:
    """Raise `InputError` if `source` has a known problem or a missing file, or if reading it in the block fails."""
    if source.problem:
        raise InputError(source.problem)
    for path in source.paths:
        if not path.is_file():
            raise InputError(f"{path}: no such file")
    with translate_read_errors(source.paths[0]):
        yield


def _read_files(paths: Sequence[Path], is_label: bool, as_colours: bool = False) -> Image:
    """Decode a DICOM series, or else the first of `paths`. A volume of one slice becomes 2D."""
    path = paths[0]
    with translate_read_errors(path):
        if msynth.PROJECTION_PATTERN.fullmatch(path.name):
            image = msynth.read_projection(path)
        elif is_raster_file(path):
            from sigmadice.data.formats import raster

            image = raster.read_raster_image(path, is_label, as_colours)
        elif FORMAT_BY_SUFFIX.get(get_suffix(path)) == "nifti":
            from sigmadice.data.formats import nifti

            image = nifti.read_nifti(path, is_label)
        elif FORMAT_BY_SUFFIX.get(get_suffix(path)) == "itk":
            from sigmadice.data.formats import itk

            image = itk.read_itk_image(path, is_label)
        elif is_dicom_file(path):
            from sigmadice.dicom.read import series

            image = series.read_series(paths, is_label)
        else:
            raise InputError(f"{path}: not an image format that we read (DICOM, {', '.join(FORMAT_BY_SUFFIX)})")
    if not np.isfinite(image.affine).all() or not np.linalg.det(image.affine):
        raise InputError(f"{path}: its header gives a zero or NaN spacing or direction")
    return replace(image, array=image.array[..., 0]) if image.shape[2:] == (1,) else image


def convert_to_class_numbers(path: Path, array: np.ndarray, named_values: Sequence[int] = ()) -> np.ndarray:
    """Convert the stored values of a label to class numbers.

    Args:
        path: the label file, for error messages.
        array: the stored values, of any numeric type.
        named_values: the values that the data set names, if it names any.

    Returns:
        A uint8 or int16 array of the same shape. A mask of 0 and 255 (or 65535) becomes 0 and 1.

    Raises:
        InputError: If a value is fractional, out of range, or not among `named_values` where those are given.
    """
    if array.dtype.kind == "f":
        rounded = np.rint(array)
        # NaN fails this comparison too.
        if not (np.abs(array - rounded) < _INTEGER_TOLERANCE).all():
            raise InputError(f"{path}: a label needs whole class numbers, but this holds fractions or NaN")
        array = rounded
    max_value = int(array.max())
    if max_value in MASK_FOREGROUND_VALUES and max_value not in named_values and tuple(named_values) in ((), (1,)):
        if ((array != 0) & (array != max_value)).any():
            raise InputError(
                f"{path}: holds other values beside 0 and {max_value}, as a smoothed or JPEG mask does; "
                "store a mask as 0 and 255, or classes as 0, 1, 2, ..."
            )
        return (array == max_value).astype(np.uint8, order="C")
    if named_values and (unnamed_values := array[~np.isin(array, (0, *named_values))]).size:
        raise InputError(f"{path}: holds the value {unnamed_values.max():g}, which the data set does not name")
    if array.min() < 0 or max_value > MAX_CLASS_COUNT:
        raise InputError(
            f"{path}: class numbers run from 0 to {MAX_CLASS_COUNT}, but it holds {array.min()} to {max_value}"
        )
    return array.astype(get_label_dtype(max_value), order="C")
