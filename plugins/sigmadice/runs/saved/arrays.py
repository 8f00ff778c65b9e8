"""NumPy files, which state neither their axis order nor their geometry."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sigmadice.data.geometry.image import Image
from sigmadice.data.geometry.resampling import Grid, resample
from sigmadice.data.listing import get_suffix
from sigmadice.errors import InputError
from sigmadice.io.limits import MAX_VOXEL_COUNT, check_image_shape
from sigmadice.io.read_errors import translate_read_errors

ARRAY_SUFFIXES = (".npy", ".npz")
_NNUNET_KEYS = ("probabilities", "softmax")
_SUM_TOLERANCE = 0.01
_MAX_BYTES_PER_VOXEL = 8
_FOREGROUND_THRESHOLD = 0.5


def is_array_file(path: Path) -> bool:
    """Test whether a file is a NumPy file, by its suffix.

    Args:
        path: Any file.

    Returns:
        True for .npy and .npz.
    """
    return get_suffix(path) in ARRAY_SUFFIXES


def is_nnunet_array(path: Path) -> bool:
    """Test whether a file holds nnU-Net's probabilities, whose axes are (class, z, y, x).

    Args:
        path: Any file.

    Returns:
        True for an .npz file with the key `probabilities` or `softmax`.
    """
    if path.suffix.lower() != ".npz":
        return False
    with translate_read_errors(path), zipfile.ZipFile(path) as archive:
        return any(f"{key}.npy" in archive.namelist() for key in _NNUNET_KEYS)


def read_array(path: Path) -> np.ndarray:
    """Read a NumPy file. Nothing is unpickled.

    Args:
        path: An .npy file, or an .npz file with one array or with nnU-Net's key.

    Returns:
        The array as float32, with its stored axes.

    Raises:
        InputError: If the file is unreadable, too large, or does not hold exactly one array of finite numbers.
    """
    with translate_read_errors(path):
        if path.suffix.lower() == ".npy":
            array = np.lib.format.open_memmap(path, mode="r")
        else:
            with np.load(path, allow_pickle=False) as archive:
                keys = [key for key in _NNUNET_KEYS if key in archive] or archive.files
                if len(keys) != 1:
                    raise InputError(f"{path}: holds the arrays {keys}; save one under the key 'probabilities'")
                if archive.zip.getinfo(f"{keys[0]}.npy").file_size > _MAX_BYTES_PER_VOXEL * MAX_VOXEL_COUNT:
                    raise InputError(f"{path}: past the limit of {MAX_VOXEL_COUNT:,} voxels")
                array = archive[keys[0]]
    check_image_shape(path, array.shape)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise InputError(f"{path}: needs finite real numbers, but holds NaN, infinity or {array.dtype}")
    return np.asarray(array, np.float32)


def is_softmax(array: np.ndarray, axis: int = 0) -> bool:
    """Test whether an array holds softmax probabilities.

    Args:
        array: An array of any shape.
        axis: The channel axis.

    Returns:
        True if there are several channels, and they sum to 1 within 0.01 everywhere.
    """
    return array.shape[axis] > 1 and bool(np.abs(array.sum(axis=axis) - 1).max() <= _SUM_TOLERANCE)


def read_array_as_image(path: Path) -> Image:
    """Read a NumPy file for which no image file gives the geometry.

    Args:
        path: An array of the shape ([channel,] [z,] y, x), or a softmax with its channels last.

    Returns:
        The values, (channel, x, y[, z]), with no physical spacing.

    Raises:
        InputError: If the file is unreadable, or its axes are ambiguous.
    """
    array = read_array(path)
    channel_axis: int | None
    if is_nnunet_array(path):
        channel_axis = 0
    else:
        array = array.squeeze()
        channel_axis = next((axis for axis in (0, -1) if array.ndim > 2 and is_softmax(array, axis)), None)
    channels = array[None] if channel_axis is None else np.moveaxis(array, channel_axis, 0)
    channels = channels.reshape(len(channels), *(size for size in channels.shape[1:] if size > 1))
    if channels.ndim not in (3, 4):
        raise InputError(f"{path}: the axes of its shape {array.shape} are ambiguous; save a mask image beside it")
    return Image(_reverse_spatial_axes(channels), np.eye(4), in_mm=False)


def align_array(path: Path, reference: Image, *, is_mask: bool, is_row_major: bool, is_reoriented: bool) -> np.ndarray:
    """Read a NumPy file in the axis order that fits an image.

    Args:
        path: An .npy or .npz file.
        reference: An image of the same case.
        is_mask: `reference` is the mask saved with the array, so their agreement decides the axis order.
        is_row_major: Take ([z,] y, x) where the shape fits both orders, as for the array of a raster image.
        is_reoriented: nnU-Net's plans name a reader that reorients volumes to RAS.

    Returns:
        The values, (channel, x, y[, z]), on the grid of `reference`.

    Raises:
        InputError: If no axis order fits, or several do and nothing decides between them.
    """
    array = read_array(path)
    is_nnunet = is_nnunet_array(path)
    candidates = list(_list_alignments(array, reference, is_nnunet, is_reoriented, is_mask))
    if not candidates:
        raise InputError(f"{path}: its shape {array.shape} does not fit its image's size {reference.shape}")
    if is_mask:
        candidates = _select_best_alignments(path, candidates, reference.array[0] != 0)
    has_default_order = is_nnunet or is_row_major
    if not has_default_order and not all(np.array_equal(view, candidates[0]) for view in candidates[1:]):
        raise InputError(
            f"{path}: its shape {array.shape} fits several axis orders; save it as NIfTI, or as (class, z, y, x) "
            "under the key 'probabilities' of an .npz file"
        )
    return candidates[0]


def _reverse_spatial_axes(channels: np.ndarray) -> np.ndarray:
    return np.moveaxis(channels.T, -1, 0)


def _list_alignments(
    array: np.ndarray, reference: Image, is_nnunet: bool, is_reoriented: bool, is_mask: bool
) -> Iterator[np.ndarray]:
    """Yield a view for each interpretation of the axes that fits, the conventional ones first."""
    grid = Grid.from_image(reference)
    grids = [grid.reorient_to_ras(), grid] if is_reoriented else [grid, grid.reorient_to_ras()]
    if not (is_nnunet and is_mask):  # Only a mask can show that nnU-Net used the other grid.
        del grids[1]
    squeezed = array.squeeze()
    for stored_grid in grids:
        sizes = tuple(size for size in stored_grid.shape if size > 1)
        layouts = [squeezed[None]] if squeezed.ndim == len(sizes) else [squeezed, np.moveaxis(squeezed, -1, 0)]
        for channels in layouts:
            for candidate in (_reverse_spatial_axes(channels), channels):
                if candidate.shape[1:] == sizes:
                    yield resample(candidate.reshape(-1, *stored_grid.shape), stored_grid, grid)


def _select_best_alignments(path: Path, candidates: list[np.ndarray], mask: np.ndarray) -> list[np.ndarray]:
    """Return the candidates whose foreground differs from `mask` in the fewest voxels."""
    foregrounds = list(map(_compute_foreground, candidates))
    error_counts = [np.count_nonzero(foreground != mask) for foreground in foregrounds]
    foreground = foregrounds[int(np.argmin(error_counts))]
    # Postprocessing removes or fills regions, so the smaller of the two lies mostly inside the other.
    if np.count_nonzero(foreground & mask) < min(np.count_nonzero(foreground), np.count_nonzero(mask)) / 2:
        raise InputError(f"{path}: its probabilities do not agree with the mask beside it in any axis order")
    return [channels for channels, count in zip(candidates, error_counts, strict=True) if count == min(error_counts)]


def _compute_foreground(channels: np.ndarray) -> np.ndarray:
    if is_softmax(channels):
        return channels[1:].max(axis=0) > channels[0]
    return channels.max(axis=0) >= _FOREGROUND_THRESHOLD
