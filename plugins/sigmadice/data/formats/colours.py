"""Colour, palette and alpha channels, as intensities or as classes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sigmadice.errors import InputError

_MAX_GREY_CLASS_NUMBER = 63  # A grey palette that stays this dark holds class numbers, and is no display colouring.


def collapse_grey_channels(array: np.ndarray) -> np.ndarray:
    """Drop the alpha channel, and the redundant channels of grey stored as RGB.

    Args:
        array: L, LA, RGB or RGBA samples, (sample, ...).

    Returns:
        One grey channel or three colour channels, (channel, ...).
    """
    is_grey = len(array) < 3 or (array[0] == array[1:3]).all()
    return array[:1] if is_grey else array[:3]


def is_border_filled(mask: np.ndarray) -> bool:
    """Test whether a mask fills most of the image border, as a background does.

    Args:
        mask: An array of shape (x, y[, z]).

    Returns:
        True if more than half of the pixels in the outermost rows and columns are nonzero.
    """
    border = np.concatenate([mask[[0, -1]].ravel(), mask[:, [0, -1]].ravel()])
    return bool(np.count_nonzero(border) > border.size / 2)


def decode_colours(path: Path, samples: np.ndarray, label: bool) -> np.ndarray:
    """Resolve the alpha channel of an image or label.

    Args:
        path: The file, for error messages.
        samples: L, LA, RGB or RGBA samples, (sample, x, y[, z]).
        label: Take transparent pixels as background, and black on a transparent background as foreground.

    Returns:
        One grey or three colour channels, (channel, x, y[, z]).

    Raises:
        InputError: If the alpha channel of a label is smoothed, or contradicts its colours.
    """
    if not label or len(samples) not in (2, 4):
        return collapse_grey_channels(samples)
    colours = samples[:-1]
    alpha = samples[-1]
    is_uniform = all(channel.min() == channel.max() for channel in colours)
    if alpha.min() == alpha.max():
        return collapse_grey_channels(colours * 0 if is_uniform and not alpha.any() else colours)
    is_foreground = (alpha > 0) & colours.any(axis=0)
    if not is_foreground.any():
        if not is_uniform:
            raise InputError(f"{path}: its colours and its alpha channel mark opposite pixels; save it without alpha")
        is_foreground = alpha > 0
        colours = np.full_like(colours, 255)
    if np.ptp(alpha[is_foreground]):
        raise InputError(f"{path}: its alpha channel has several levels, as a smoothed mask does; use 0 and 255")
    return collapse_grey_channels(colours * is_foreground)


def decode_palette(path: Path, indices: np.ndarray, palette: np.ndarray, label: bool, as_colours: bool) -> np.ndarray:
    """Decode a palette image.

    Args:
        path: The file, for error messages.
        indices: The stored values, (x, y[, z]).
        palette: RGBA entries, (index, 4).
        label: Return the indices as class numbers, unless the palette is only a compressed grey image.
        as_colours: Return the colours of a label in any case.

    Returns:
        The indices, or one grey or three colour channels, (channel, x, y[, z]).

    Raises:
        InputError: If the transparency of a label is smoothed, or contradicts its colours.
    """
    if label and not as_colours and not _is_compressed_grey(indices, palette):
        return indices[None]
    return decode_colours(path, palette.T[:, indices], label)


def _is_compressed_grey(indices: np.ndarray, palette: np.ndarray) -> bool:
    """Return whether the palette encodes a grey mask, which PNG optimisers and editors store in arbitrary order."""
    used_indices = np.flatnonzero(np.bincount(indices.ravel()))
    colours = palette[:, :3]
    has_duplicate_entries = len(np.unique(palette[used_indices], axis=0)) < len(used_indices)
    if has_duplicate_entries or np.ptp(colours[used_indices], axis=1).any():
        return False
    if (palette[0] == 255).all() and is_border_filled(indices == 0):  # Index 0 is a white background.
        return False
    if np.isin(colours[used_indices], (0, 255)).all() and used_indices.max() > _MAX_GREY_CLASS_NUMBER:
        return True
    is_grey = not np.ptp(colours, axis=1).any()
    return is_grey and bool(np.isin(colours, (0, 255)).all() or colours.max() <= _MAX_GREY_CLASS_NUMBER)


def pack_colours(channels: np.ndarray) -> np.ndarray:
    """Pack colour channels into one integer per pixel.

    Args:
        channels: One grey or three colour channels of 8 or 16 bits, (channel, x, y[, z]).

    Returns:
        0xRRGGBB as uint32, (x, y[, z]).
    """
    values = channels.astype(np.uint32)
    if channels.dtype.itemsize == 2 and (len(channels) == 3 or values.max() > 255):
        values >>= 8
    red, green, blue = np.broadcast_to(values, (3, *values.shape[1:]))
    return red << 16 | green << 8 | blue


def find_distinct_values(array: np.ndarray) -> np.ndarray:
    """Find the distinct values of a mask. It is faster than `np.unique`: it sorts one value of each run.

    Args:
        array: A non-empty array of any shape.

    Returns:
        The sorted distinct values.
    """
    values = array.ravel("K")
    return np.unique(np.append(values[:-1][values[:-1] != values[1:]], values[-1]))


def format_colour(colour: int) -> str:
    """Format a colour as a class name.

    Args:
        colour: 0xRRGGBB.

    Returns:
        A name such as `#ff0000`.
    """
    return f"#{colour:06x}"


def _parse_colour(name: str) -> int | None:
    """Return 0xRRGGBB for a class name such as `#ff0000`, and None for any other name."""
    digits = name.removesuffix("?").rpartition("=")[2].strip().lower()
    is_colour = len(digits) == 7 and digits[0] == "#" and set(digits[1:]) <= set("0123456789abcdef")
    return int(digits[1:], 16) if is_colour else None


def are_colours(names: Sequence[str]) -> bool:
    """Test whether structure names select colours.

    Args:
        names: Names such as `#ff0000`, `liver=#ff0000` or `liver`.

    Returns:
        True if there is at least one name, and all are colours.
    """
    return bool(names) and all(_parse_colour(name) is not None for name in names)


def convert_colours_to_classes(channels: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Convert a colour mask to class numbers.

    Args:
        channels: One grey or three colour channels, (channel, x, y[, z]).
        names: The colour of each class, such as `#ff0000` or `liver=#ff0000`.

    Returns:
        k where `channels` has the k-th colour of `names`, counting from 1, and 0 elsewhere; (x, y[, z]).
    """
    packed_colours = pack_colours(channels)
    label = np.zeros(packed_colours.shape, np.min_scalar_type(len(names)))
    for number, name in enumerate(names, 1):
        label[packed_colours == _parse_colour(name)] = number
    return label
