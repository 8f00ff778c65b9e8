"""The Orientation tag of EXIF and TIFF."""

import numpy as np

# The axes of (channel, x, y) to reverse, after orientations 5 to 8 have swapped x and y.
_FLIPPED_AXES_BY_ORIENTATION = {2: (1,), 3: (1, 2), 4: (2,), 6: (1,), 7: (1, 2), 8: (2,)}


def is_transposed(orientation: int) -> bool:
    """Test whether stored rows are displayed as columns.

    Args:
        orientation: The tag's value, from 1 to 8.

    Returns:
        True for 5 to 8.
    """
    return orientation in (5, 6, 7, 8)


def apply_orientation(array: np.ndarray, orientation: int) -> np.ndarray:
    """Turn and flip stored pixels to their displayed orientation.

    Args:
        array: The stored pixels, (channel, x, y, ...).
        orientation: The tag's value, from 1 to 8. Any other value changes nothing.

    Returns:
        A view of `array`.
    """
    array = array.swapaxes(1, 2) if is_transposed(orientation) else array
    return np.flip(array, _FLIPPED_AXES_BY_ORIENTATION.get(orientation, ()))
