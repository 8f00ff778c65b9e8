"""Lesions as connected components, and the fraction of draws that detect each one."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from sigmadice.measures.overlap import DrawMatrix

_MAX_LESION_COUNT = 100


@dataclass(frozen=True)
class Lesion:
    """One connected component.

    Attributes:
        voxel_count: its mean size in the draws that detect it, or its whole size if none does.
        centroid: shape (spatial dimensions,), in voxel indices of the draws' box.
        detection_rate: the fraction of draws that contain at least one of its voxels.
        in_mask: whether it overlaps the delivered mask.
        in_label: whether it overlaps the label; None for an unlabelled case.
    """

    voxel_count: float
    centroid: np.ndarray
    detection_rate: float
    in_mask: bool
    in_label: bool | None


def label_components(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Label the connected components of a mask. Diagonal neighbours are connected.

    Args:
        mask: booleans of shape (*spatial).

    Returns:
        Each voxel's component number (from 1; 0 for background) of shape (*spatial), and the number of components.
    """
    return ndimage.label(mask, np.ones((3,) * mask.ndim))


def measure_lesions(draws: DrawMatrix, mask: np.ndarray, label: np.ndarray | None) -> list[Lesion]:
    """Measure the components of the union of all draws and `mask`, and the components of `label` that overlap none.

    Args:
        draws: one class's draws.
        mask: the delivered mask, as booleans in the shape of `draws.votes`.
        label: the label in the same shape, or None.

    Returns:
        At most 100 lesions, in descending order of their total size over all draws.
    """
    components, component_count = label_components((draws.votes > 0) | mask)
    if label is not None:
        label_numbers, label_count = label_components(label)
        missed_numbers = set(range(1, label_count + 1)) - set(label_numbers[components > 0].tolist())
        for missed_number in sorted(missed_numbers)[:_MAX_LESION_COUNT]:
            component_count += 1
            components[label_numbers == missed_number] = component_count
    coordinates = components.nonzero()
    voxel_components = components[coordinates]
    bin_count = component_count + 1  # bin 0 is the background

    def sum_by_component(weights: np.ndarray | None) -> np.ndarray:
        return np.bincount(voxel_components, weights, bin_count)

    is_in_every_draw = sum_by_component(draws.is_unanimous[coordinates]) > 0
    detection_counts = np.full(bin_count, draws.draw_count)
    if not is_in_every_draw[1:].all():
        disputed_components = components[draws.is_disputed]
        detection_counts = np.zeros(bin_count, int)
        for is_in_draw in draws.iterate_disputed_voxels():
            is_detected = np.bincount(disputed_components[is_in_draw], minlength=bin_count) > 0
            detection_counts += is_in_every_draw | is_detected

    sizes = sum_by_component(None)
    vote_sums = sum_by_component(draws.votes[coordinates])
    mask_overlaps = sum_by_component(mask[coordinates])
    label_overlaps = None if label is None else sum_by_component(label[coordinates])
    coordinate_sums = np.stack([sum_by_component(axis_coordinates) for axis_coordinates in coordinates], axis=1)
    lesions = []
    for number in np.argsort(-vote_sums[1:], kind="stable")[:_MAX_LESION_COUNT] + 1:
        detection_count = detection_counts[number]
        lesions.append(
            Lesion(
                voxel_count=float(vote_sums[number] / detection_count if detection_count else sizes[number]),
                centroid=coordinate_sums[number] / sizes[number],
                detection_rate=float(detection_count / draws.draw_count),
                in_mask=bool(mask_overlaps[number]),
                in_label=None if label_overlaps is None else bool(label_overlaps[number]),
            )
        )
    return lesions
