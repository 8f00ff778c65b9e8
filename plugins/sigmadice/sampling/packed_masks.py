"""Compact storage of one class's mask in every draw."""

import math
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from sigmadice.data.geometry.crop_windows import Box

MIN_COMPRESSED_BYTES = 2**14
COMPRESSION_LEVEL = 1


def compute_bounding_box(mask: np.ndarray) -> Box | None:
    """Find the extent of the nonzero elements.

    Args:
        mask: An array with any number of axes.

    Returns:
        One slice per axis, or None if `mask` is all zero.
    """
    box = []
    for _ in range(mask.ndim):
        indices = np.flatnonzero(mask.any(axis=tuple(range(1, mask.ndim))))
        if not len(indices):
            return None
        extent = slice(int(indices[0]), int(indices[-1]) + 1)
        box.append(extent)
        mask = np.asarray(mask[extent].any(axis=0))  # Projects out the axis, so that the next scan is smaller.
    return tuple(box)


def compute_enclosing_box(boxes: Iterable[Box | None], shape: tuple[int, ...]) -> Box:
    """Merge bounding boxes.

    Args:
        boxes: Boxes, and None for an empty mask.
        shape: The shape of the masks.

    Returns:
        The smallest box around `boxes`, or the first voxel if all are None.
    """
    extents_by_axis = list(zip(*filter(None, boxes), strict=True))
    if not extents_by_axis:
        return (slice(0, 1),) * len(shape)
    return tuple(
        slice(min(extent.start for extent in extents), max(extent.stop for extent in extents))
        for extents in extents_by_axis
    )


class MaskGroup(NamedTuple):
    """The masks of consecutive draws.

    Attributes:
        draw_count: The number of masks.
        box: The bounding box of their union, or None if all are empty.
        bits: The masks within `box`, one bit per voxel; compressed if that takes `MIN_COMPRESSED_BYTES` or more.
    """

    draw_count: int
    box: Box | None
    bits: bytes


class PackedMasks:
    """The masks of all draws, cropped and packed into bits.

    Attributes:
        groups: One item per call of `add`.
    """

    def __init__(self) -> None:
        self.groups: list[MaskGroup] = []

    @property
    def boxes(self) -> list[Box | None]:
        """The bounding box of each group, or None for an empty one."""
        return [group.box for group in self.groups]

    def add(self, masks: np.ndarray) -> None:
        """Append a group of draws.

        Args:
            masks: Booleans, (draw, *spatial).
        """
        union = np.asarray(masks.any(axis=0)) if len(masks) > 1 else masks[0]
        box = compute_bounding_box(union)
        bits = np.packbits(masks[:, *box]).tobytes() if box else b""
        if len(bits) >= MIN_COMPRESSED_BYTES:
            bits = zlib.compress(bits, COMPRESSION_LEVEL)
        self.groups.append(MaskGroup(len(masks), box, bits))

    def unpack_groups(self, region: Box) -> Iterator[np.ndarray]:
        """Unpack the masks, one group at a time.

        Args:
            region: One slice per spatial axis. It must enclose all of `boxes`.

        Yields:
            Booleans, (draw, *size of `region`).
        """
        for draw_count, box, bits in self.groups:
            masks = np.zeros((draw_count, *(extent.stop - extent.start for extent in region)), bool)
            if box:
                relative_box = [
                    slice(inner.start - outer.start, inner.stop - outer.start)
                    for inner, outer in zip(box, region, strict=True)
                ]
                cropped = masks[:, *relative_box]
                if math.ceil(cropped.size / 8) >= MIN_COMPRESSED_BYTES:
                    bits = zlib.decompress(bits)
                values = np.unpackbits(np.frombuffer(bits, np.uint8), count=cropped.size)
                cropped[...] = values.view(bool).reshape(cropped.shape)
            yield masks

    def count_votes(self, region: Box) -> np.ndarray:
        """Count the masks that contain each voxel.

        Args:
            region: One slice per spatial axis. It must enclose all of `boxes`.

        Returns:
            uint16, of the size of `region`.
        """
        votes = np.zeros([extent.stop - extent.start for extent in region], np.uint16)
        for masks in self.unpack_groups(region):
            votes += masks.sum(axis=0, dtype=np.uint16) if len(masks) > 1 else masks[0]
        return votes
