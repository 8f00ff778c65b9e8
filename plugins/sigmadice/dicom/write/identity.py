"""Attributes that all written objects share: the manufacturer, the series, and the labels and colours of classes."""

import colorsys
import re
from typing import Any

import highdicom as hd
from pydicom import Dataset

from sigmadice import __version__
from sigmadice.dicom.read.headers import MODEL_NAME
from sigmadice.io.files import compute_text_digest

# The private coding scheme, whose code values are columns and statuses of results.csv.
CODING_SCHEME = "99SIGMADICE"
MAX_LABEL_LENGTH = 64  # in UTF-8 bytes, as validators count it
MAX_DESCRIPTION_LENGTH = 1024
DIGEST_LENGTH = 8
SERIES_NUMBER_BASE = 9000  # above the numbers that scanners use
GOLDEN_ANGLE = 0.382  # as a fraction of the hue circle


def create_item(**attributes: Any) -> Dataset:
    """Create a data set, such as an item of a sequence.

    Args:
        attributes: The values, by DICOM keyword.

    Returns:
        A data set with those elements.
    """
    item = Dataset()
    item.update(attributes)  # type: ignore[arg-type]  # pydicom accepts keywords, but its annotation does not.
    return item


def create_series_arguments(series_offset: int, description: str) -> dict[str, Any]:
    """Create the keyword arguments that every highdicom constructor takes, for a new series of one instance.

    Args:
        series_offset: The SeriesNumber minus `SERIES_NUMBER_BASE`.
        description: The SeriesDescription, after the name of sigmadice.

    Returns:
        The arguments, with new UIDs.
    """
    return {
        "series_instance_uid": hd.UID(),
        "sop_instance_uid": hd.UID(),
        "series_number": SERIES_NUMBER_BASE + series_offset,
        "instance_number": 1,
        "series_description": format_long_string(f"{MODEL_NAME} {description}"),
        "manufacturer": MODEL_NAME,
        "manufacturer_model_name": MODEL_NAME,
        "software_versions": __version__,
        "device_serial_number": "0",
        "specific_character_set": "ISO_IR 192",
    }


def format_long_string(text: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Make text a valid DICOM long string, in which a backslash would start a second value.

    Args:
        text: Any text.
        max_length: The maximum length in UTF-8 bytes.

    Returns:
        `text`, truncated, with spaces in place of backslashes and control characters.
    """
    return re.sub(r"[\\\x00-\x1f]", " ", text).encode()[:max_length].decode(errors="ignore").strip()


def create_label(name: str, suffix: str = "", force_digest: bool = False) -> str:
    """Create a SegmentLabel or ROIName.

    A name that must be shortened or changed gets a digest before `suffix`, so that different names have different
    labels.

    Args:
        name: The class name.
        suffix: Text to append, which is never truncated.
        force_digest: Whether to add the digest even to a valid name.

    Returns:
        `name` and `suffix` as a DICOM long string.
    """
    if name and not force_digest and format_long_string(name + suffix) == name + suffix:
        return name + suffix
    digest_suffix = f"-{compute_text_digest(name, DIGEST_LENGTH)}{suffix}"
    return format_long_string(name, MAX_LABEL_LENGTH - len(digest_suffix)) + digest_suffix


def get_class_colour(class_index: int, saturation: float = 0.85) -> tuple[int, int, int]:
    """Get the display colour of a class. Hues are a golden angle apart, so that consecutive classes differ.

    Args:
        class_index: The zero-based index of the class.
        saturation: The HSV saturation, from 0 to 1.

    Returns:
        Red, green and blue, from 0 to 255.
    """
    red, green, blue = colorsys.hsv_to_rgb(class_index * GOLDEN_ANGLE % 1, saturation, 1)
    return round(255 * red), round(255 * green), round(255 * blue)
