"""nnU-Net's sliding windows: their positions, and their blending for several draws at once."""

import itertools
import math
import tempfile
from collections.abc import Sequence

import numpy as np
import torch
from nnunetv2.inference.sliding_window_prediction import compute_gaussian, compute_steps_for_sliding_window

MAX_MEMORY_BYTES = 2**32  # Larger sums are mapped to a temporary file.


def list_window_slicers(image_shape: Sequence[int], patch_size: Sequence[int], step_size: float) -> list[tuple]:
    """List the windows of nnU-Net's predictor, in its order.

    Args:
        image_shape: (z, y, x), at least as large as the patch.
        patch_size: (z, y, x), or (y, x) for windows in every slice.
        step_size: the largest distance between windows, as a fraction of `patch_size`.

    Returns:
        For each window, its index into an array of (channel, z, y, x).
    """
    axis_starts = compute_steps_for_sliding_window(image_shape[-len(patch_size) :], patch_size, step_size)
    axis_indices: list[Sequence] = [
        [slice(start, start + size) for start in starts] for starts, size in zip(axis_starts, patch_size, strict=True)
    ]
    if len(patch_size) < len(image_shape):
        axis_indices.insert(0, range(image_shape[0]))
    return [(slice(None), *indices) for indices in itertools.product(*axis_indices)]


class WindowBlender:
    """The Gaussian-weighted mean of the outputs of overlapping windows, with nnU-Net's weights.

    Args:
        channel_count: the outputs' channel count.
        image_shape: (z, y, x).
        patch_size: the windows' size.
        device: where the sums are kept, unless they exceed `MAX_MEMORY_BYTES`.
    """

    def __init__(
        self, channel_count: int, image_shape: Sequence[int], patch_size: Sequence[int], device: torch.device
    ) -> None:
        self._sums = _allocate_zeros((channel_count, *image_shape), device)
        self._weights = torch.zeros(tuple(image_shape), device=self._sums.device)
        gaussian = compute_gaussian(tuple(patch_size), sigma_scale=1 / 8, value_scaling_factor=10, device=device)
        self._gaussian = gaussian.to(self._weights)

    def add_window(self, slicer: tuple, output: torch.Tensor) -> None:
        """Add one window.

        Args:
            slicer: an item of `list_window_slicers`.
            output: (channel, *patch).
        """
        self._sums[slicer].addcmul_(output.to(self._weights), self._gaussian)
        self._weights[slicer[1:]] += self._gaussian

    def compute_mean(self) -> torch.Tensor:
        """Compute the weighted mean of the windows. It overwrites the sums, so call this once.

        Returns:
            (channel, z, y, x).
        """
        return self._sums.div_(self._weights)


def _allocate_zeros(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    if torch.float32.itemsize * math.prod(shape) <= MAX_MEMORY_BYTES:
        return torch.zeros(shape, device=device)
    with tempfile.TemporaryFile() as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=shape))
