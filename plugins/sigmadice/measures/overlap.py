"""Overlap measures between draws (sampled binary masks), labels and raters' masks."""

from collections.abc import Iterator, Sequence
from math import ceil

import numpy as np

from sigmadice.data.geometry.crop_windows import Box
from sigmadice.sampling.packed_masks import PackedMasks

_BITS_PER_WORD = 64


class DrawMatrix:
    """One class's draws within a box, stored so that overlaps are fast to count.

    Voxels that every draw contains are stored once. Only the disputed voxels take one bit per draw.

    Args:
        masks: the class's draws.
        box: slices that enclose every draw.

    Attributes:
        draw_count: the number of draws.
        votes: shape (*box), the number of draws that contain each voxel.
        is_unanimous: shape (*box), the voxels that every draw contains.
        is_disputed: shape (*box), the voxels that some draws contain, but not all.
        sizes: shape (draws,), the number of voxels in each draw.
    """

    def __init__(self, masks: PackedMasks, box: Box) -> None:
        self.votes = masks.count_votes(box)
        self.draw_count = sum(group_size for group_size, _, _ in masks.groups)
        self.is_unanimous = self.votes == self.draw_count
        self.is_disputed = (self.votes > 0) & ~self.is_unanimous
        self._words = np.concatenate([_pack_words(group[:, self.is_disputed]) for group in masks.unpack_groups(box)])
        self.sizes = self.count_overlaps(self.votes > 0)

    def count_overlaps(self, mask: np.ndarray) -> np.ndarray:
        """Count the voxels that each draw shares with a mask.

        Args:
            mask: booleans of shape (*box).

        Returns:
            Shape (draws,).
        """
        mask_words = _pack_words(mask[self.is_disputed][None])
        return np.count_nonzero(self.is_unanimous & mask) + self._count_disputed_overlaps(mask_words)

    def count_pair_overlaps(self) -> np.ndarray:
        """Count the voxels that each pair of draws shares.

        Returns:
            Shape (draws, draws). The diagonal is `sizes`.
        """
        disputed_overlaps = np.stack([self._count_disputed_overlaps(draw_words) for draw_words in self._words])
        return np.count_nonzero(self.is_unanimous) + disputed_overlaps

    def iterate_disputed_voxels(self) -> Iterator[np.ndarray]:
        """Unpack the draws one at a time.

        Yields:
            `draw[is_disputed]` for each draw, as booleans of shape (disputed voxels,).
        """
        disputed_count = np.count_nonzero(self.is_disputed)
        for draw_words in self._words:
            yield np.unpackbits(draw_words.view(np.uint8), count=disputed_count).view(bool)

    def _count_disputed_overlaps(self, words: np.ndarray) -> np.ndarray:
        return np.bitwise_count(self._words & words).sum(axis=1, dtype=np.int64)


def _pack_words(masks: np.ndarray) -> np.ndarray:
    """Pack booleans of shape (masks, voxels) into zero-padded 64-bit words of shape (masks, words)."""
    packed_bytes = np.packbits(masks, axis=1)
    words = np.zeros((len(masks), ceil(masks.shape[1] / _BITS_PER_WORD)), np.uint64)
    words.view(np.uint8)[:, : packed_bytes.shape[1]] = packed_bytes
    return words


def compute_dice_from_counts(
    overlap: np.ndarray | int, first_size: np.ndarray | int, second_size: np.ndarray | int
) -> np.ndarray:
    """Compute `2 * overlap / (first_size + second_size)`. Two empty masks score 1.

    Args:
        overlap: the number of voxels in both masks.
        first_size: the number of voxels in the first mask.
        second_size: the number of voxels in the second mask.

    Returns:
        Dice, in the broadcast shape of the arguments.
    """
    size_sum = np.add(first_size, second_size)
    return np.where(size_sum > 0, 2 * overlap / np.maximum(size_sum, 1), 1.0)


def compute_dice(first: np.ndarray, second: np.ndarray) -> float:
    """Compute the Dice coefficient `2 |A ∩ B| / (|A| + |B|)` of two masks.

    Args:
        first: booleans of any shape.
        second: booleans of the same shape.

    Returns:
        Dice, from 0 to 1. Two empty masks score 1.
    """
    overlap = int(np.count_nonzero(first & second))
    return float(compute_dice_from_counts(overlap, int(np.count_nonzero(first)), int(np.count_nonzero(second))))


def compute_iou_distances(overlaps: np.ndarray, row_sizes: np.ndarray, column_sizes: np.ndarray) -> np.ndarray:
    """Compute `1 - IoU` between two sets of masks. Two empty masks have a distance of 0.

    Args:
        overlaps: shape (..., rows, columns), the number of voxels that each pair of masks shares.
        row_sizes: shape (..., rows), the number of voxels in each mask of the first set.
        column_sizes: shape (..., columns), the same for the second set.

    Returns:
        Shape (..., rows, columns).
    """
    unions = row_sizes[..., :, None] + column_sizes[..., None, :] - overlaps
    return (unions - overlaps) / np.maximum(unions, 1)


def compute_agreement(pair_overlaps: np.ndarray) -> float | None:
    """Compute the mean Dice over the pairs of different draws of which at least one is not empty.

    Args:
        pair_overlaps: shape (draws, draws), from `DrawMatrix.count_pair_overlaps`.

    Returns:
        The agreement, or None if there is no such pair.
    """
    sizes = pair_overlaps.diagonal()
    is_included = (sizes[:, None] + sizes > 0) & ~np.eye(len(sizes), dtype=bool)
    if not is_included.any():
        return None
    return float(compute_dice_from_counts(pair_overlaps, sizes[:, None], sizes)[is_included].mean())


def compute_agreement_standard_error(pair_overlaps: np.ndarray) -> float:
    """Compute the jackknife standard error of the agreement of n draws: `sqrt(n - 1) * std(leave-one-out values)`.

    Args:
        pair_overlaps: shape (draws, draws), from `DrawMatrix.count_pair_overlaps`.

    Returns:
        The standard error. It is 0 if the agreement is undefined, and infinite if a leave-one-out value is.
    """
    if compute_agreement(pair_overlaps) is None:
        return 0.0
    draw_count = len(pair_overlaps)
    leave_one_out_values = [
        compute_agreement(pair_overlaps[np.ix_(is_kept, is_kept)]) for is_kept in ~np.eye(draw_count, dtype=bool)
    ]
    if None in leave_one_out_values:
        return np.inf
    return float(np.std(np.array(leave_one_out_values)) * (draw_count - 1) ** 0.5)


def compute_rater_measures(
    draws: DrawMatrix, pair_overlaps: np.ndarray, raters: Sequence[np.ndarray], draw_indices: np.ndarray
) -> dict[str, float | None]:
    """Compare the distribution of draws S with that of raters' masks Y, by the distance d = 1 - IoU.

    Args:
        draws: one class's draws.
        pair_overlaps: shape (draws, draws), from `draws.count_pair_overlaps()`.
        raters: each rater's mask, as booleans in the shape of `draws.votes`.
        draw_indices: the draws to compare.

    Returns:
        `ged`, the squared generalised energy distance `2 E d(S, Y) - E d(S, S') - E d(Y, Y')` with self-pairs
        included, and `rater_disagreement`, the mean d between different raters (None with one rater).
    """
    rater_count = len(raters)
    rater_overlaps = np.array([[np.count_nonzero(first & second) for second in raters] for first in raters])
    cross_overlaps = np.stack([draws.count_overlaps(rater)[draw_indices] for rater in raters])
    draw_overlaps = pair_overlaps[draw_indices][:, draw_indices]
    rater_sizes = rater_overlaps.diagonal()
    draw_sizes = draws.sizes[draw_indices]
    cross_distance = float(compute_iou_distances(cross_overlaps, rater_sizes, draw_sizes).mean())
    draw_distance = float(compute_iou_distances(draw_overlaps, draw_sizes, draw_sizes).mean())
    rater_distance = float(compute_iou_distances(rater_overlaps, rater_sizes, rater_sizes).mean())
    return {
        "ged": 2 * cross_distance - draw_distance - rater_distance,
        "rater_disagreement": rater_distance * rater_count / (rater_count - 1) if rater_count > 1 else None,
    }
