"""Colour masks: one colour is one class in every file of a data set."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sigmadice.data.cases import ClassOrigin, DataSet, ImageSource
from sigmadice.data.formats.colours import (
    are_colours,
    find_distinct_values,
    format_colour,
    is_border_filled,
    pack_colours,
)
from sigmadice.data.listing import is_raster_file
from sigmadice.data.structures import format_name_list, get_class_name
from sigmadice.errors import InputError
from sigmadice.io.read_errors import translate_read_errors

_BLACK = 0x000000
_WHITE = 0xFFFFFF
_GREY_STEP = 0x010101
_MAX_COLOUR_COUNT = 255
_MIN_COLOUR_DISTANCE = 16  # in the channel that differs most; closer colours come from smoothing or lossy compression
_CLASS_NUMBER_BITS = 16


@dataclass(frozen=True)
class _ColourTable:
    """The (0xRRGGBB, class number) `pairs` that one file uses. The class number is None in an RGB file."""

    pairs: set[tuple[int, int | None]]
    has_white_border: bool

    @property
    def colours(self) -> set[int]:
        return {colour for colour, _ in self.pairs}


def assign_colour_classes(data_set: DataSet, structures: Sequence[str] = ()) -> DataSet | None:
    """Give a data set one class for each colour of its labels.

    Args:
        data_set: The listed cases. Only labels whose headers declare colours are decoded.
        structures: The colours to select, such as `#ff0000`. The default is all but the background.

    Returns:
        The data set with colour classes, or None if its labels hold class numbers.

    Raises:
        InputError: If the colours are smoothed, have no background, or cannot be matched to the named classes.
    """
    labels = [label for case in data_set.cases for label in case.sources[1:] if not (label.problem or label.reader)]
    has_selected_colours = are_colours(structures)
    colours = find_class_colours([label.paths[0] for label in labels], force=has_selected_colours)
    if not colours:
        return None
    if has_selected_colours:
        colours = tuple(structures)
    elif structures and len(colours) > 1:
        raise InputError(
            f"{data_set.path}: its labels hold colours ({format_name_list(colours)}), not names; "
            f"pair them in 'structures', as '{get_class_name(structures[0])}={colours[0]}'"
        )
    class_names = dict(enumerate(map(get_class_name, colours), 1))
    if data_set.class_names and not has_selected_colours:
        if len(colours) > 1 or list(data_set.class_names) != [1]:
            raise InputError(
                f"{data_set.path}: its classes are named by number, but its labels hold colours "
                f"({format_name_list(colours)}); pair them in 'structures', as 'NAME={colours[0]}'"
            )
        class_names = dict(data_set.class_names)

    def select_colours(label: ImageSource) -> ImageSource:
        return replace(label, structures=colours)

    cases = tuple(
        replace(case, label=case.label and select_colours(case.label), raters=tuple(map(select_colours, case.raters)))
        for case in data_set.cases
    )
    origin: ClassOrigin = "configured" if has_selected_colours else "alphabetical"
    return replace(data_set, cases=cases, class_names=class_names, class_origin=origin)


def find_class_colours(paths: Iterable[Path], force: bool = False) -> tuple[str, ...]:
    """Find the foreground colours of a set of masks.

    Args:
        paths: The mask files. Only raster images can hold colours.
        force: Return all colours, including the background, even if palette indices could be class numbers.

    Returns:
        The sorted colours, such as `#ff0000`; empty if the masks hold class numbers.

    Raises:
        InputError: If the colours are smoothed, or the background is missing or ambiguous.
    """
    raster_paths = list(dict.fromkeys(filter(is_raster_file, paths)))
    if not raster_paths:
        return ()
    from sigmadice.data.formats.raster import may_have_colours

    tables = {}
    grey_paths = []
    for path in raster_paths:
        # Loading its case reports an unreadable file.
        with contextlib.suppress(InputError), translate_read_errors(path):
            if may_have_colours(path):
                tables[path] = _read_colour_table(path)
            else:
                grey_paths.append(path)
    if not tables or not (force or _are_classes_coded_by_colour(tables.values())):
        return ()
    for path in grey_paths:
        with contextlib.suppress(InputError), translate_read_errors(path):
            tables[path] = _read_colour_table(path)
    colours = _collect_exact_colours(tables)
    if not force:
        colours.remove(_find_background_colour(tables))
    return tuple(map(format_colour, sorted(colours)))


def _read_colour_table(path: Path) -> _ColourTable:
    from sigmadice.data.formats.raster import read_raster_image

    stored_values = read_raster_image(path, label=True).array
    pairs: set[tuple[int, int | None]]
    if len(stored_values) > 1:
        colours = pack_colours(stored_values)
        pairs = {(colour, None) for colour in find_distinct_values(colours).tolist()}
    else:
        colours = pack_colours(read_raster_image(path, label=True, as_colours=True).array)
        packed_pairs = colours.astype(np.int64) << _CLASS_NUMBER_BITS | stored_values[0].astype(np.uint16)
        pairs = {divmod(pair, 2**_CLASS_NUMBER_BITS) for pair in find_distinct_values(packed_pairs).tolist()}
    return _ColourTable(pairs, is_border_filled(colours == _WHITE))


def _are_classes_coded_by_colour(tables: Collection[_ColourTable]) -> bool:
    """Return whether the colours identify the classes, and not the grey values or palette indices."""
    all_pairs = {pair for table in tables for pair in table.pairs}
    pairs = {(colour, number) for colour, number in all_pairs if number is not None}
    if pairs != all_pairs:
        return True
    if any(len(table.colours) < len(table.pairs) for table in tables):
        return False  # Two indices of one file share a colour, so only the indices tell the classes apart.
    if all(colour == number * _GREY_STEP for colour, number in pairs):
        return False
    is_one_to_one = len(pairs) == len({colour for colour, _ in pairs}) == len({number for _, number in pairs})
    if not is_one_to_one:
        return True
    if (_WHITE, 0) in pairs and all(table.has_white_border for table in tables):
        return False
    # An optimiser has moved the black background to another index.
    return any(colour == _BLACK and number != 0 for colour, number in pairs)


def _find_background_colour(tables: Mapping[Path, _ColourTable]) -> int:
    """Return black or white: the one that more files hold, or in a tie the one on the files' borders."""
    file_counts = Counter(colour for table in tables.values() for colour in table.colours)
    if file_counts[_WHITE] != file_counts[_BLACK]:
        return max(_WHITE, _BLACK, key=file_counts.__getitem__)
    if not file_counts[_BLACK]:
        raise InputError(f"{next(iter(tables))}: a colour mask needs a black, white or transparent background")
    white_border_paths = [path for path, table in tables.items() if table.has_white_border]
    if len(white_border_paths) == len(tables):
        return _WHITE
    if len(white_border_paths) >= len(tables) / 2:
        raise InputError(
            f"{white_border_paths[0]}: its border is white, unlike that of other masks, so the background colour is "
            "ambiguous; select the class colours in 'structures', as 'NAME=#ff0000'"
        )
    return _BLACK


def _collect_exact_colours(tables: Mapping[Path, _ColourTable]) -> set[int]:
    """Return all colours of `tables`. Raise `InputError` if there are too many, or two are nearly equal."""
    rgb_by_colour: dict[int, np.ndarray] = {}
    for path, table in tables.items():
        for colour in sorted(table.colours - rgb_by_colour.keys()):
            rgb = np.array(list(colour.to_bytes(3)))
            near_colours = [
                other_colour
                for other_colour, other_rgb in rgb_by_colour.items()
                if np.abs(other_rgb - rgb).max() < _MIN_COLOUR_DISTANCE
            ]
            if near_colours or len(rgb_by_colour) > _MAX_COLOUR_COUNT:
                cause = "too many colours"
                if near_colours:
                    cause = f"{format_colour(colour)} is nearly {format_colour(near_colours[0])}"
                raise InputError(
                    f"{path}: a colour mask needs one exact colour per class, but this is smoothed, compressed or "
                    f"no mask ({cause})"
                )
            rgb_by_colour[colour] = rgb
    return set(rgb_by_colour)
