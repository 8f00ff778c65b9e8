"""Access to a label in either of its forms.

A label is class numbers of (x, y[, z]). If some of its structures overlap, it is (layer, x, y[, z]) instead, and each
structure is whole in one layer.
"""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike


def pack_layers(masks: Iterable[np.ndarray], dtype: DTypeLike) -> list[np.ndarray]:
    """Put each mask into the first layer in which it hides no other.

    Args:
        masks: booleans of one shape, for the classes 1, 2, ...
        dtype: the type of the class numbers.

    Returns:
        The layers of class numbers; only one if no masks overlap.
    """
    layers: list[np.ndarray] = []
    for class_number, mask in enumerate(masks, 1):
        layer = next((layer for layer in layers if not layer[mask].any()), None)
        if layer is None:
            layer = np.zeros(mask.shape, dtype)
            layers.append(layer)
        layer[mask] = class_number
    return layers


def stack_labels(labels: Sequence[np.ndarray], spatial_dims: int) -> np.ndarray:
    """Stack several labels of one image.

    Args:
        labels: class numbers in either form.
        spatial_dims: the number of spatial axes.

    Returns:
        (label, x, y[, z]) or, if any has layers, (label, layer, x, y[, z]) with empty layers as padding.
    """
    layered_labels = [get_layers(label, spatial_dims) for label in labels]
    layer_count = max(map(len, layered_labels))
    if layer_count == 1:
        return np.stack(labels)
    return np.stack(
        [np.pad(layers, [(0, layer_count - len(layers))] + [(0, 0)] * spatial_dims) for layers in layered_labels]
    )


def get_layers(label: np.ndarray, spatial_dims: int) -> np.ndarray:
    """Give a label a layer axis.

    Args:
        label: class numbers in either form.
        spatial_dims: the number of spatial axes.

    Returns:
        A view of (layer, x, y[, z]).
    """
    return label if label.ndim > spatial_dims else label[None]


def extract_class_mask(label: np.ndarray, value: int, spatial_dims: int) -> np.ndarray:
    """Select one class of a label.

    Args:
        label: class numbers in either form.
        value: the class number.
        spatial_dims: the number of spatial axes.

    Returns:
        Booleans of (x, y[, z]), which include the voxels that the class shares with others.
    """
    mask = label == value
    return mask.any(axis=0) if label.ndim > spatial_dims else mask


def flatten_layers(label: np.ndarray, spatial_dims: int) -> np.ndarray:
    """Reduce a label to one class per voxel, for uses that need only its foreground.

    Args:
        label: class numbers in either form.
        spatial_dims: the number of spatial axes.

    Returns:
        The highest class number at each voxel, (x, y[, z]).
    """
    return label.max(axis=0) if label.ndim > spatial_dims else label


def find_overlapping_pairs(label: np.ndarray, spatial_dims: int) -> list[tuple[int, int]]:
    """List the classes that share a voxel.

    Args:
        label: class numbers in either form.
        spatial_dims: the number of spatial axes.

    Returns:
        The sorted pairs of class numbers, with the lower number first.
    """
    pairs: set[tuple[int, int]] = set()
    for first, second in itertools.combinations(get_layers(label, spatial_dims), 2):
        for value in np.unique(first[second > 0]).tolist():
            if value:
                other_values = np.unique(second[first == value]).tolist()
                pairs.update((min(value, other), max(value, other)) for other in other_values if other)
    return sorted(pairs)
