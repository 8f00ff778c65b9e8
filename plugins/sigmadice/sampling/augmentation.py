"""Test-time augmentation: small random transforms of an image that should not change its segmentation."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

__all__ = ["Augmentation"]

# Channels per call of `grid_sample`. It bounds the memory of the temporaries.
WARP_CHANNEL_COUNT = 4
FLIP_PROBABILITY = 0.5


@dataclass(frozen=True)
class Augmentation:
    """The ranges of the transforms. Each is drawn uniformly between minus and plus its value.

    Rotation, zoom and shift act in the plane of the first two spatial axes.

    Attributes:
        rotation: In degrees.
        zoom: As a fraction of the size.
        shift: In voxels.
        contrast: As a fraction of the deviation from the image's mean.
        brightness: In standard deviations of the image.
        noise: The standard deviation of Gaussian noise, in standard deviations of the image.
        mirror: The spatial axes that are each flipped in half of the passes. It is empty by default, because mirroring
            swaps left and right organs.
    """

    rotation: float = 8.0
    zoom: float = 0.08
    shift: float = 2.0
    contrast: float = 0.1
    brightness: float = 0.1
    noise: float = 0.05
    mirror: tuple[int, ...] = ()

    def predict_augmented(
        self, predict: Callable[[torch.Tensor], torch.Tensor], image: torch.Tensor, rng: np.random.Generator
    ) -> torch.Tensor:
        """Predict on a random transform of `image`, and invert the spatial part of the transform on the output.

        Args:
            predict: Maps an image to an output, both (1, channel, *spatial).
            image: (1, channel, *spatial). It is not modified.
            rng: The source of the transform's parameters.

        Returns:
            The output on the grid of `image`.
        """
        limits = [self.rotation, self.zoom, self.shift, self.shift, self.contrast, self.brightness, self.noise]
        angle, zoom, shift_x, shift_y, contrast, brightness, noise = (rng.uniform(-1, 1, len(limits)) * limits).tolist()
        flipped_axes = [2 + axis for axis in self.mirror if rng.random() < FLIP_PROBABILITY]
        cos = (1 + zoom) * np.cos(np.radians(angle))
        sin = (1 + zoom) * np.sin(np.radians(angle))
        matrix = np.array([[cos, -sin, shift_x], [sin, cos, shift_y], [0, 0, 1]])

        sd, mean = torch.std_mean(image.float(), dim=tuple(range(2, image.ndim)), keepdim=True)
        standard_noise = torch.from_numpy(rng.standard_normal(image.shape, dtype=np.float32)).to(image.device)
        augmented = (image - mean) * (1 + contrast) + mean
        augmented += sd * (brightness + abs(noise) * standard_noise)

        output = predict(_warp_in_place(augmented, matrix).flip(flipped_axes).to(image.dtype))
        if flipped_axes:
            output = output.flip(flipped_axes)
        return _warp_in_place(output, np.linalg.inv(matrix))


def _warp_in_place(image: torch.Tensor, matrix: np.ndarray) -> torch.Tensor:
    """Resample `image`, (1, channel, *spatial), in two spatial axes. `matrix` uses centred voxel indices."""
    row_count, column_count = image.shape[2:4]
    normalized_to_voxels = np.diag([column_count / 2, row_count / 2, 1])
    normalized_matrix = np.linalg.inv(normalized_to_voxels) @ matrix @ normalized_to_voxels
    theta = torch.tensor(normalized_matrix[None, :2], dtype=torch.float32, device=image.device)
    with torch.autocast(image.device.type, enabled=False):
        grid = functional.affine_grid(theta, [1, 1, row_count, column_count], align_corners=False)
        for channels in image[0].split(WARP_CHANNEL_COUNT):
            planes = channels.movedim((1, 2), (-2, -1))
            stacked_planes = planes.reshape(1, -1, row_count, column_count).float()
            warped = functional.grid_sample(stacked_planes, grid, padding_mode="border", align_corners=False)
            planes.copy_(warped.view_as(planes))
    return image
