"""Images and labels in any arrangement that their paths make clear, such as `train/img/a.png`, `train/gt/a.png`."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

from sigmadice.data.cases import Case, DataSet, ImageSource
from sigmadice.data.layouts.mask_detection import may_contain_masks
from sigmadice.data.layouts.nnunet import group_channels
from sigmadice.data.listing import FORMAT_BY_SUFFIX, get_stem, get_suffix, list_files
from sigmadice.errors import InputError

CASE_TABLE_ADVICE = "list the images and their labels in a cases.csv"
# Formats in which masks are often stored, but for which there is no reader.
UNSUPPORTED_SUFFIXES = (".gif", ".npy", ".npz", ".h5", ".hdf5", ".mat", ".webp", ".pgm", ".ppm", ".pbm", ".img", ".mgz")
_PIXEL_SUFFIXES = (*FORMAT_BY_SUFFIX, *UNSUPPORTED_SUFFIXES)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+")
_COMPOUND_WORD = re.compile(r"ground[ _-]?truths?|label[ _-]?maps?|(?:images|labels)(?=t[rs]$)", re.IGNORECASE)
_LABEL_WORD = re.compile(r"(label|lbl|mask|msk|seg|segmentation|gt|groundtruth|labelmap|annotation|annot)s?")
# These are also names of people and places, so they mark a label only where its image is found.
_POSSIBLE_LABEL_WORD = re.compile(r"(ann|anno|lab|target|truth|manual|roi|contour|structure|outline|segmented)s?")
_IMAGE_WORD = re.compile(r"(image|img|im|imaging|scan|volume|vol|input|original|raw|frame|data)s?|jpeg")
_MODALITY_WORD = re.compile(r"ct|mr|mri|pet|us|xray|cxr|t|w|flair")
_OUTPUT_WORD = re.compile(r"(pred|prediction|predicted|out|output|result|vis|visuali[sz]ation|overlay|preview)s?")
_MAX_LISTED_LABEL_COUNT = 4


@dataclass(frozen=True)
class _Entry:
    """An image or label, with the lower-case words of each directory below the root and of its name."""

    name: str
    source: ImageSource
    directory_words: tuple[tuple[str, ...], ...]
    name_words: tuple[str, ...]

    @property
    def path(self) -> Path:
        return self.source.paths[0]

    @property
    def words(self) -> tuple[str, ...]:
        return (*(word for words in self.directory_words for word in words), *self.name_words)


type _KeyFunction = Callable[[_Entry], Hashable]


def read_paired_files(root: Path, paths: Sequence[Path]) -> DataSet | None:
    """Tell labels from images by the words in their paths, and pair them by the other words.

    Args:
        root: The data set's directory.
        paths: Its image files, none of them DICOM.

    Returns:
        The cases, or None if no path marks a label. A label that is missing or ambiguous has a `problem`.

    Raises:
        InputError: If file names mark masks, but none fits an image.
    """
    entries = [_create_entry(root, "", ImageSource((path,))) for path in paths]
    word_counts = Counter(word for entry in entries for word in set(entry.words))
    # A word in every path, as in `liver_seg/`, tells no file from another.
    words = {word for word, count in word_counts.items() if count < len(entries)}
    certain_words = set(filter(_LABEL_WORD.fullmatch, words))
    possible_words = set(filter(_POSSIBLE_LABEL_WORD.fullmatch, words))
    unpaired_entries: tuple[list[_Entry], list[_Entry]] | None = None
    for label_words in filter(None, (certain_words, possible_words)):
        labels = [entry for entry in entries if _is_label(entry, label_words)]
        label_paths = {label.path for label in labels}
        image_paths = _select_image_paths([entry for entry in entries if entry.path not in label_paths])
        images = [_create_entry(root, name, source) for name, source in group_channels(image_paths)]
        if not images or not labels:
            continue
        is_certain = label_words is certain_words
        if get_key := _select_key_function(images, labels, is_certain):
            return _pair_entries(root, images, labels, get_key, len(paths))
        if is_certain:
            unpaired_entries = (images, labels)
    return _read_unpaired_entries(root, *unpaired_entries) if unpaired_entries else None


def describe_rival_label_directory(label_directory: Path, label_count: int, used_paths: set[Path]) -> str:
    """Look for a second set of labels, such as DRIVE's `1st_manual/` beside its field-of-view `mask/`.

    Args:
        label_directory: The directory of the paired labels. One named `labels` or `labelsTr` takes precedence.
        label_count: The number of paired labels in it.
        used_paths: The files of the labelled cases.

    Returns:
        An error message if a sibling directory is named for labels and has `label_count` unused images; else "".
    """
    if label_directory.name.lower() in ("labels", "labelstr"):
        return ""
    for sibling in sorted(label_directory.parent.iterdir()):
        if sibling == label_directory or not is_label_directory_name(sibling.name) or not sibling.is_dir():
            continue
        paths = [path for path in list_files(sibling) if get_suffix(path) in _PIXEL_SUFFIXES]
        if len(paths) == label_count and used_paths.isdisjoint(paths):
            return f"{label_directory}: both it and {sibling.name}/ may hold the labels; {CASE_TABLE_ADVICE}"
    return ""


def is_output_path(relative_path: Path) -> bool:
    """Test whether a path announces predictions or visualisations.

    Args:
        relative_path: A path below the data set's directory.

    Returns:
        True if any of its names has a word such as `pred`, `output` or `overlay`.
    """
    return any(_OUTPUT_WORD.fullmatch(word) for part in relative_path.parts for word in _split_words(part))


def is_label_directory_name(name: str) -> bool:
    """Test whether a directory's name announces labels.

    Args:
        name: The directory's name.

    Returns:
        True if it has a word such as `masks` or `structures`, and none for images or predictions.
    """
    words = _split_words(name)
    has_label_word = any(_LABEL_WORD.fullmatch(word) or _POSSIBLE_LABEL_WORD.fullmatch(word) for word in words)
    return has_label_word and not _has_image_directory_word(words) and not is_output_path(Path(name))


def is_scan_name(name: str) -> bool:
    """Test whether a file's stem says only that it is a scan.

    Args:
        name: The stem.

    Returns:
        True for names such as `ct`, `image` and `T1`; false for `dose` and `ct_mask`.
    """
    words = [word for word in _split_words(name) if not word.isdecimal()]
    return bool(words) and all(_IMAGE_WORD.fullmatch(word) or _MODALITY_WORD.fullmatch(word) for word in words)


def _split_words(name: str) -> tuple[str, ...]:
    """Split a file or directory name at punctuation, digits and capitals: `labelsTr_01` is labels, tr, 01."""
    name = _COMPOUND_WORD.sub(lambda match: f"_{re.sub('[ _-]', '', match[0]).lower()}_", name)
    return tuple(word.lower() for word in _WORD.findall(name))


def _create_entry(root: Path, name: str, source: ImageSource) -> _Entry:
    path = source.paths[0]
    directory_words = tuple(map(_split_words, path.parts[len(root.parts) : -1]))
    return _Entry(name, source, directory_words, _split_words(name or get_stem(path)))


def _is_label(entry: _Entry, label_words: set[str]) -> bool:
    """The file name decides, and then the deepest directory that is named for labels or for images."""
    if label_words.intersection(entry.name_words):
        return True
    for words in reversed(entry.directory_words):
        if label_words.intersection(words):
            return True
        if _has_image_directory_word(words):
            return False
    return False


def _has_image_directory_word(words: Sequence[str]) -> bool:
    return not {"image", "images", "img", "imgs"}.isdisjoint(words)


def _select_image_paths(entries: Sequence[_Entry]) -> list[Path]:
    """Where some directories are named for images, the files elsewhere (overlays, figures) are not images."""
    selected_entries = [entry for entry in entries if any(map(_has_image_directory_word, entry.directory_words))]
    return [entry.path for entry in selected_entries or entries]


def _remove_role_words(words: Sequence[str], *extra_patterns: re.Pattern[str]) -> tuple[str, ...]:
    """Remove the words that say whether a file is an image or a label."""
    patterns = (_LABEL_WORD, _POSSIBLE_LABEL_WORD, _IMAGE_WORD, *extra_patterns)
    return tuple(word for word in words if not any(pattern.fullmatch(word) for pattern in patterns))


def _get_structure_words(label: _Entry) -> tuple[str, ...]:
    """Return what a label's name says besides its role and its case: `liver` in `p1/p1_liver_mask.nii`."""
    directory_words = {word for words in label.directory_words for word in words}
    return tuple(
        word for word in _remove_role_words(label.name_words) if word.isalpha() and word not in directory_words
    )


def _select_key_function(images: Sequence[_Entry], labels: Sequence[_Entry], is_certain: bool) -> _KeyFunction | None:
    """Return the key under which most labels find an image. Unless `is_certain`, every label must find one."""

    def count_pairs(get_key: _KeyFunction) -> int:
        image_keys = set(map(get_key, images))
        pair_count = sum(get_key(label) in image_keys for label in labels)
        return pair_count if is_certain or pair_count == len(labels) else 0

    key_functions: list[_KeyFunction] = [
        lambda entry: _remove_role_words(entry.words),
        lambda entry: _remove_role_words(entry.words, _MODALITY_WORD),
    ]
    pair_counts = list(map(count_pairs, key_functions))
    if any(pair_counts):
        return key_functions[pair_counts.index(max(pair_counts))]

    key_functions = []
    # One directory per case: the labels are in several directories, or their name is only a role.
    has_case_directories = len({label.path.parent for label in labels}) > 1
    is_role_name = not _remove_role_words(labels[0].name_words)
    is_one_structure = len(set(map(_get_structure_words, labels))) == 1
    if is_certain and is_one_structure and (has_case_directories or is_role_name):
        key_functions.append(lambda entry: entry.path.parent)
    # The directories do not correspond, so unique file names decide.
    if len({_remove_role_words(image.name_words) for image in images}) == len(images):
        key_functions.append(lambda entry: _remove_role_words(entry.name_words) or entry.path)
    return next(filter(count_pairs, key_functions), None)


def _pair_entries(
    root: Path, images: Sequence[_Entry], labels: Sequence[_Entry], get_key: _KeyFunction, file_count: int
) -> DataSet:
    image_keys = list(map(get_key, images))
    image_counts = Counter(image_keys)
    labels_by_key: dict[Hashable, list[_Entry]] = defaultdict(list)
    for label in labels:
        key = get_key(label)
        # `a_mask_1` beside `a_mask`, or `a/masks/liver`, belongs to the image `a`, but is not its whole label.
        while isinstance(key, tuple) and key and key not in image_counts:
            key = key[:-1]
        labels_by_key[key].append(label)
    paired_labels = [label for key, matches in labels_by_key.items() if key in image_counts for label in matches]
    labelled_images = [image for image, key in zip(images, image_keys, strict=True) if key in labels_by_key]
    labelled_directories = {image.path.parent for image in labelled_images}
    rival_problem = _describe_rival_directories(root, labelled_images, paired_labels)
    cases = []
    for image, key in zip(images, image_keys, strict=True):
        matches = labels_by_key.get(key, [])
        cause = ""
        if len(matches) > 1:
            names = [str(label.path.relative_to(root)) for label in matches[:_MAX_LISTED_LABEL_COUNT]]
            cause = f"several labels ({', '.join(names)})"
        elif matches and image_counts[key] > 1:
            cause = f"{matches[0].path.name} fits {image_counts[key]} images"
        elif matches and get_key(matches[0]) != key:
            cause = f"{matches[0].path.name} may be only a part of its label"
        elif not matches and image.path.parent in labelled_directories:
            cause = "no label of its name"
        source = matches[0].source if matches else None
        if cause:
            source = ImageSource((image.path,), problem=f"{image.path}: {cause}; {CASE_TABLE_ADVICE}")
        elif matches and rival_problem:
            source = ImageSource((image.path,), problem=rival_problem)
        cases.append(Case(image.name, "", image.source, source))
    unused_count = file_count - sum(len(image.source.paths) for image in images) - len(paired_labels)
    note = f"{unused_count:,} files are neither an image nor the label of one, and were left out."
    return DataSet(root, "images and labels", tuple(cases), notes=(note,) if unused_count else ())


def _describe_rival_directories(root: Path, images: Sequence[_Entry], labels: Sequence[_Entry]) -> str:
    """Apply `describe_rival_label_directory` to each directory of `labels` that is named for labels."""
    used_paths = {entry.path for entry in (*images, *labels)}
    for directory, label_count in Counter(label.path.parent for label in labels).items():
        # The siblings of a directory such as `seg_01` are other cases.
        is_label_directory = directory != root and not _remove_role_words(_split_words(directory.name))
        if is_label_directory and (problem := describe_rival_label_directory(directory, label_count, used_paths)):
            return problem
    return ""


def _read_unpaired_entries(root: Path, images: Sequence[_Entry], labels: Sequence[_Entry]) -> DataSet | None:
    """Handle files that are named like labels but fit no image. Return None if they are scans."""
    problem = f"{labels[0].path}: is named like a label, but no image has its name; {CASE_TABLE_ADVICE}"

    def is_in_label_directory(label: _Entry) -> bool:
        return any(
            all(_LABEL_WORD.fullmatch(word) or word in ("tr", "ts") for word in words)
            for words in label.directory_words
        )

    # `GT01` may be a patient, and `msk_001` a musculoskeletal scan.
    if not all(map(is_in_label_directory, labels)):
        if may_contain_masks([label.path for label in labels]):
            raise InputError(problem)
        return None
    cases = tuple(Case(image.name, "", image.source, ImageSource((image.path,), problem=problem)) for image in images)
    note = f"{len(labels):,} labels have no image, and were left out."
    return DataSet(root, "images and labels", cases, notes=(note,))
