"""The augmentation of a training batch: affine transforms, mirroring and intensity changes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from sigmadice.data.plan import Plan

AFFINE_FRACTION = 0.5  # Of the patches in a batch.
MAX_ROTATION = np.radians(25)
MAX_LOG_ZOOM = 0.2
MAX_SHIFT = 0.06  # As a fraction of the patch size.
# An axis whose spacing exceeds the finest by more than this factor is not rotated.
MAX_ROTATION_ANISOTROPY = 3
# In units of the normalised intensity.
MAX_CONTRAST_CHANGE = 0.2
MAX_BRIGHTNESS_CHANGE = 0.2
MAX_NOISE_SD = 0.1


def augment_batch(
    image: torch.Tensor, label: torch.Tensor, plan: Plan, mirror_axes: Sequence[int], rng: np.random.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Augment each patch of a batch with parameters of its own. The inputs are modified.

    Args:
        image: (batch, channel, *patch).
        label: class numbers, (batch, rater, *patch).
        plan: gives the spacing and the patch size.
        mirror_axes: the spatial axes that are each mirrored with probability 0.5.
        rng: the source of all random numbers.

    Returns:
        The image and the label, in their original shapes.
    """
    batch_size = len(image)
    affine_count = int(batch_size * AFFINE_FRACTION + rng.random())
    if affine_count:
        matrices = torch.from_numpy(_sample_affine_matrices(affine_count, plan, rng)).to(image)
        grid = functional.affine_grid(matrices, list(image[:affine_count].shape), align_corners=False)
        image[:affine_count] = functional.grid_sample(image[:affine_count], grid, "bilinear", "reflection", False)
        label[:affine_count] = functional.grid_sample(label[:affine_count], grid, "nearest", "reflection", False)
    if mirror_axes:
        for index, is_flipped in enumerate(rng.random((batch_size, plan.spatial_dims)) < 0.5):
            dims = [axis + 1 for axis in mirror_axes if is_flipped[axis]]
            image[index] = image[index].flip(dims)
            label[index] = label[index].flip(dims)
    return _augment_intensity(image, rng), label


def _augment_intensity(image: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """Change each channel's contrast and brightness, and add uniform noise to half of the channels."""
    parameter_shape = (*image.shape[:2], *[1] * (image.ndim - 2))
    contrast, brightness, noise_level = torch.from_numpy(rng.uniform(-1, 1, (3, *parameter_shape))).to(image)
    centred_noise = torch.from_numpy(rng.random(image.shape[1:], dtype=np.float32) - 0.5).to(image.device)
    unit_noise = centred_noise * 12**0.5  # A uniform distribution of width 1 has variance 1/12.
    return (
        image * (1 + MAX_CONTRAST_CHANGE * contrast)
        + MAX_BRIGHTNESS_CHANGE * brightness
        + MAX_NOISE_SD * noise_level.clamp(min=0) * unit_noise
    )


def _sample_affine_matrices(count: int, plan: Plan, rng: np.random.Generator) -> np.ndarray:
    """Draw a rotation in one plane of physical space, a zoom and a shift.

    Returns:
        (count, dims, dims + 1), in `affine_grid`'s coordinates: axes reversed, and the patch from -1 to 1.
    """
    dims = plan.spatial_dims
    spacing = np.array(plan.spacing or [1.0] * dims)[::-1]
    extent = spacing * plan.patch_size[::-1]
    rotatable_axes = np.flatnonzero(spacing <= MAX_ROTATION_ANISOTROPY * spacing.min())
    matrices = np.tile(np.eye(dims, dims + 1), (count, 1, 1))
    parameters = rng.uniform(-1, 1, (count, 2)) * (MAX_ROTATION, MAX_LOG_ZOOM)
    for matrix, (angle, log_zoom) in zip(matrices, parameters, strict=True):
        if len(rotatable_axes) > 1:
            plane = rng.choice(rotatable_axes, 2, replace=False)
            matrix[np.ix_(plane, plane)] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
        matrix[:, :dims] *= np.exp(log_zoom) * extent / extent[:, None]
    matrices[:, :, dims] = rng.uniform(-2 * MAX_SHIFT, 2 * MAX_SHIFT, (count, dims))
    return matrices
