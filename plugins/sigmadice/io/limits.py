"""Input size limits. Each is checked from a header or a listing, before memory is allocated."""

import math
from collections.abc import Sequence
from pathlib import Path

from sigmadice.errors import InputError

MAX_VOXEL_COUNT = 2**30  # 512 x 512 x 4,096
MAX_PLANE_PIXEL_COUNT = 2**26  # 8,192 x 8,192
MAX_CASE_COUNT = 500_000
MAX_FILE_COUNT = 2_000_000
MAX_CLASS_COUNT = 2**15 - 1
MAX_TABLE_BYTES = 2**30
MAX_DATALIST_BYTES = 2**27
MAX_STRUCTURE_FILE_BYTES = 2**29
MAX_YAML_BYTES = 2**18
MAX_YAML_NODE_COUNT = 50_000
MAX_YAML_DEPTH = 30


def check_image_shape(path: Path, shape: Sequence[int]) -> None:
    """Check the shape that an image file declares.

    Args:
        path: the file, for the error message.
        shape: (x, y, ...), channels included.

    Raises:
        InputError: if `shape` has fewer than two axes or an empty one, or exceeds a limit.
    """
    shape_text = " x ".join(map(str, shape))
    if len(shape) < 2 or min(shape) < 1:
        raise InputError(f"{path}: not a 2D or 3D image (its size is {shape_text})")
    if math.prod(map(int, shape[:2])) > MAX_PLANE_PIXEL_COUNT:
        raise InputError(f"{path}: {shape_text} is past the limit of {MAX_PLANE_PIXEL_COUNT:,} pixels in a plane")
    if math.prod(map(int, shape)) > MAX_VOXEL_COUNT:
        raise InputError(f"{path}: {shape_text} is past the limit of {MAX_VOXEL_COUNT:,} voxels")


def check_file_size(path: Path, max_bytes: int) -> None:
    """Check a file before it is read into memory.

    Args:
        path: the file.
        max_bytes: the limit for its format.

    Raises:
        InputError: if `path` is not a file, or is larger than `max_bytes`.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if (byte_count := path.stat().st_size) > max_bytes:
        raise InputError(f"{path}: {byte_count:,} bytes is past the limit of {max_bytes:,} for this kind of file")
