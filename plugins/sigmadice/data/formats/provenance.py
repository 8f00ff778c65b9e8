"""The mark on the NIfTI and PNG files that a run writes, which keeps predictions from being read as data.

The mark holds a digest of the voxels, because an editor may keep the header of a mask that a person corrects.
"""

import gzip
import hashlib
import re
import zlib
from pathlib import Path

import numpy as np

from sigmadice.errors import InputError
from sigmadice.io.read_errors import translate_read_errors

_MARK_PREFIX = "sigmadice prediction "
_MARK_PATTERN = re.compile(rb"sigmadice prediction [0-9a-f]{32}")
_HEADER_BYTES = 348  # NIfTI-1's header; a PNG's text chunk comes directly after its 33 bytes of signature and IHDR


def compute_mark(array: np.ndarray) -> str:
    """Compute the mark for a file's voxels. It does not depend on the data type or memory order.

    Args:
        array: The voxels, (channel, x, y[, z]).

    Returns:
        `sigmadice prediction` and the first 32 hexadecimal digits of a SHA-256 digest.
    """
    values = array.T
    is_nonzero = values != 0
    digest = hashlib.sha256(np.packbits(is_nonzero).data)
    digest.update(values[is_nonzero].astype("<f4").data)
    return _MARK_PREFIX + digest.hexdigest()[:32]


def read_mark(path: Path) -> str | None:
    """Read the mark in a file's header, without the voxels.

    Args:
        path: Any file.

    Returns:
        The mark; None if the file is unmarked, unreadable, or neither PNG nor NIfTI.
    """
    name = path.name.lower()
    if not name.endswith((".png", ".nii", ".nii.gz")):
        return None
    try:
        with gzip.open(path) if name.endswith(".gz") else path.open("rb") as file:
            match = _MARK_PATTERN.search(file.read(_HEADER_BYTES))
    except (OSError, EOFError, zlib.error):  # Loading the file reports the cause.
        return None
    return match[0].decode() if match else None


def is_prediction_file(path: Path) -> bool:
    """Test whether a file is an unedited map or mask of a run. Only a marked file is decoded.

    Args:
        path: Any file.

    Returns:
        True if its header has a mark that fits its voxels.
    """
    mark = read_mark(path)
    if mark is None:
        return False
    from sigmadice.data.formats import nifti, raster

    try:
        with translate_read_errors(path):
            image = raster.read_raster_image(path) if path.suffix.lower() == ".png" else nifti.read_nifti(path)
            return mark == compute_mark(image.array)
    except InputError:  # Loading the file reports the cause.
        return False
