"""The part of a file name that identifies a class."""

from collections import Counter
from collections.abc import Iterable

from sigmadice.io.files import NAME_DIGEST_LENGTH, compute_text_digest, sanitize_filename


def assign_class_filenames(class_names: Iterable[str]) -> dict[str, str]:
    """Convert class names to file name parts that are unique even on a case-insensitive file system.

    Args:
        class_names: all classes of one run.

    Returns:
        `sanitize_filename` of each name, with a digest appended where two differ only in letter case.
    """
    filenames = {name: sanitize_filename(name) for name in class_names}
    counts = Counter(filename.casefold() for filename in filenames.values())
    for name, filename in filenames.items():
        if counts[filename.casefold()] > 1:
            filenames[name] = f"{filename}-{compute_text_digest(name, NAME_DIGEST_LENGTH)}"
    return filenames
