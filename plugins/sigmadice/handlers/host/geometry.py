"""The position of a host's network input in the file that it came from."""

import itertools

import numpy as np
import torch
from scipy import ndimage

from sigmadice.data.geometry.resampling import Grid, compute_voxel_transform, resample
from sigmadice.data.scans import Scan
from sigmadice.errors import InputError
from sigmadice.tensors import convert_to_4x4_affine, get_affine, strip_metadata

# The orientation check compares a symmetric lattice of voxels. Its first half covers this range of each axis.
LATTICE_POINTS_PER_AXIS = 24
HALF_LATTICE_RANGE = (0.05, 0.48)
# Another orientation is accepted if its correlation is at least this high, and this much above that of the affine's.
MIN_CORRELATION = 0.7
MIN_CORRELATION_GAIN = 0.15
UNTRACKED_ORIENTATION_ERROR = (
    "the preprocessing rotates or flips the image without updating its affine, so the maps would be misaligned"
)


def compute_network_grid(image: torch.Tensor, scan: Scan) -> Grid:
    """Compute the grid of a preprocessed image in the world coordinates of its file.

    Args:
        image: the network's input, (channel, *spatial), with MONAI's metadata if it has any.
        scan: the file, as sigmadice reads it.

    Returns:
        The grid of `image`.

    Raises:
        InputError: if the preprocessing changes the number of axes, or reorients the image but not its affine.
    """
    meta = getattr(image, "meta", {})
    affine = get_affine(image)
    if image.ndim - 1 != len(scan.image.shape):
        raise InputError(f"the preprocessing makes a {image.ndim - 1}D input of a {len(scan.image.shape)}D image")
    if "original_affine" not in meta:
        return Grid(tuple(image.shape[1:]), affine)
    if any(operation.get("class") == "Transpose" for operation in getattr(image, "applied_operations", ())):
        raise InputError(UNTRACKED_ORIENTATION_ERROR)
    # Readers give different affines for a header without world coordinates, but the same voxel order for one file.
    original_shape = tuple(np.asarray(meta.get("spatial_shape", ())).ravel().tolist())
    if not str(meta.get("filename_or_obj", "")).endswith(".dcm") and original_shape == scan.image.shape:
        original_affine = convert_to_4x4_affine(meta["original_affine"])
        if not scan.image.in_mm or not np.allclose(original_affine, scan.image.affine, atol=1e-3):
            affine = scan.image.affine @ np.linalg.solve(original_affine, affine)
    network_grid = Grid(tuple(image.shape[1:]), affine)
    _check_orientation(strip_metadata(image)[0].float().cpu().numpy(), network_grid, scan)
    return network_grid


def _check_orientation(network_input: np.ndarray, network_grid: Grid, scan: Scan) -> None:
    """Refuse an input that correlates clearly more with a flipped or transposed copy of the file than with the file."""
    lattice = np.ix_(*map(_compute_lattice_indices, network_grid.shape))
    matrix, offset = compute_voxel_transform(Grid.from_image(scan.image), network_grid)
    file_voxels = np.stack(np.broadcast_arrays(*lattice), axis=-1) @ matrix.T + offset
    expected = ndimage.map_coordinates(scan.image.array[0], np.moveaxis(file_voxels, -1, 0), order=1, mode="nearest")
    expected = expected - expected.mean()
    actual = network_input[lattice]
    actual = actual - actual.mean()
    covariances = []  # The first is that of the unchanged orientation.
    for axis_order in itertools.permutations(range(actual.ndim)):
        for is_flipped in itertools.product((False, True), repeat=actual.ndim):
            flipped_axes = tuple(np.flatnonzero(is_flipped).tolist())
            covariances.append(abs(np.vdot(np.flip(actual.transpose(axis_order), flipped_axes), expected)))
    norm_product = np.linalg.norm(actual) * np.linalg.norm(expected)
    if max(covariances) > max(covariances[0] + MIN_CORRELATION_GAIN * norm_product, MIN_CORRELATION * norm_product):
        raise InputError(UNTRACKED_ORIENTATION_ERROR)


def _compute_lattice_indices(size: int) -> np.ndarray:
    """Return indices along an axis of `size` voxels that a flip maps onto each other."""
    first_half = np.rint(np.linspace(*HALF_LATTICE_RANGE, LATTICE_POINTS_PER_AXIS // 2) * (size - 1)).astype(int)
    return np.concatenate([first_half, size - 1 - first_half[::-1]])


def resample_to_input_grid(array: np.ndarray, network_grid: Grid, input_grid: Grid, is_inverted: bool) -> np.ndarray:
    """Bring a host's mask or label onto the grid of the input file, unless it is there already.

    Args:
        array: integers of shape (..., *spatial), on one of the two grids.
        network_grid: the grid of the network's input.
        input_grid: the grid of the file.
        is_inverted: whether `array` is on `input_grid` if both grids have its shape.

    Returns:
        The array on `input_grid`.

    Raises:
        InputError: if `array` has the shape of neither grid.
    """
    shape = array.shape[-len(input_grid.shape) :]
    if shape == input_grid.shape and (is_inverted or shape != network_grid.shape):
        return array
    if shape != network_grid.shape:
        raise InputError(
            f"the host's mask or label has size {shape}, neither the image's {input_grid.shape} "
            f"nor the network input's {network_grid.shape}"
        )
    return resample(array, network_grid, input_grid)
