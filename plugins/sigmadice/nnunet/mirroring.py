"""The mirroring axes of a data set, in the axis order of an nnU-Net configuration."""

from collections.abc import Mapping, Sequence
from typing import Any

from sigmadice.bundle.mirroring import has_body_side_name


def find_allowed_axes(description: Mapping[str, Any], transpose: Sequence[int], spatial_dims: int) -> tuple[int, ...]:
    """Find the axes of a patch that may be mirrored.

    Args:
        description: the content of dataset.json. `export_dataset` writes `mirror_axes`. Any other data set has
            an unknown orientation, so it is not mirrored at all if a class name contains a side.
        transpose: the plans' `transpose_forward`, a permutation of the reader's axes (z, y, x).
        spatial_dims: 2 or 3. A 2D patch has the last two transposed axes.

    Returns:
        Indices of the patch's spatial axes.
    """
    ras_axes = description.get("sigmadice", {}).get("mirror_axes")
    if ras_axes is None:
        return () if has_body_side_name(description["labels"]) else tuple(range(spatial_dims))
    return tuple(index for index, axis in enumerate(transpose[-spatial_dims:]) if 2 - axis in ras_axes)
