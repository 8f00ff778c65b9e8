"""Conversion between torch's and MONAI's tensors and `Scan`, without importing MONAI."""

import copy
from dataclasses import replace

import numpy as np
import torch

from sigmadice.data.geometry.image import Image
from sigmadice.data.scans import Scan, compute_array_digest
from sigmadice.errors import InputError

BINARY_IMAGE_FOREGROUND = 255  # The foreground value of a mask that is stored as an 8-bit image.


def strip_metadata(tensor: torch.Tensor) -> torch.Tensor:
    """Remove MONAI's metadata, which slows every operation.

    Args:
        tensor: A tensor or `MetaTensor`.

    Returns:
        A detached plain tensor with the same memory.
    """
    return (tensor.as_tensor() if hasattr(tensor, "as_tensor") else tensor).detach()


def copy_metadata(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Give a tensor the metadata and applied operations of another.

    Args:
        tensor: A plain tensor on the grid of `source`.
        source: A tensor or `MetaTensor`.

    Returns:
        A `MetaTensor`, or `tensor` itself if `source` is plain.
    """
    if not hasattr(source, "applied_operations"):
        return tensor
    result = type(source)(tensor)
    vars(result).update(copy.deepcopy(vars(source)))
    return result


def get_affine(tensor: torch.Tensor) -> np.ndarray:
    """Read the voxel-to-world transform of an image.

    Args:
        tensor: (channel, *spatial).

    Returns:
        A 4 x 4 affine: the identity for a plain tensor.
    """
    return convert_to_4x4_affine(getattr(tensor, "affine", np.eye(4)))


def convert_to_4x4_affine(matrix: torch.Tensor | np.ndarray) -> np.ndarray:
    """Embed a 2D or 3D affine in 3D.

    Args:
        matrix: 3 x 3 or 4 x 4, alone or in a batch of one.

    Returns:
        A 4 x 4 affine.
    """
    matrices = np.asarray(matrix)
    source = matrices.reshape(-1, *matrices.shape[-2:])[0]
    spatial_dims = min(len(source) - 1, 3)
    affine = np.eye(4)
    affine[:spatial_dims, :spatial_dims] = source[:spatial_dims, :spatial_dims]
    affine[:spatial_dims, 3] = source[:spatial_dims, -1]
    return affine


def create_scan_from_tensors(name: str, image: torch.Tensor, label: torch.Tensor | None) -> Scan:
    """Create the scan of a case that has no file.

    Args:
        name: The name of the case, and of its patient.
        image: (channel, *spatial). An affine other than the identity is taken to be in millimetres.
        label: As for `convert_label_tensor`, or None.

    Returns:
        A scan whose digest is that of the pixels.

    Raises:
        InputError: If `image` is not finite, or `label` does not hold class numbers.
    """
    array = strip_metadata(image).float().cpu().numpy()
    if not np.isfinite(array).all():
        raise InputError(f"image {name} holds NaN or infinite values")
    affine = get_affine(image)
    scan_image = Image(array, affine, in_mm=not np.array_equal(affine, np.eye(4)))
    scan = Scan(name, name, compute_array_digest(array), scan_image, scan_image)
    return scan if label is None else replace(scan, label=convert_label_tensor(name, label))


def convert_label_tensor(name: str, label: torch.Tensor) -> np.ndarray:
    """Convert a label to the array that a `Scan` holds.

    Args:
        name: The name of the case, for error messages.
        label: (channel, *spatial). A label with only the values 0 and 255 is read as binary.

    Returns:
        Class numbers, (*spatial), for one channel; booleans, (channel, *spatial), for several.

    Raises:
        InputError: If a value is negative or not an integer.
    """
    values = strip_metadata(label).cpu().numpy()
    if values.max() == BINARY_IMAGE_FOREGROUND and not (values.astype(int) % BINARY_IMAGE_FOREGROUND).any():
        values = values > 0
    if (values != np.rint(values)).any() or values.min() < 0:
        raise InputError(f"the label of image {name} must hold whole class numbers from 0")
    return values.astype(np.int16)[0] if len(values) == 1 else values > 0
