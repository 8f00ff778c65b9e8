"""nnU-Net's file naming: `<case>_0000<ending>`, `<case>_0001<ending>`, ... and the label `<case><ending>`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from sigmadice.data.cases import Case, ImageSource
from sigmadice.data.listing import FORMAT_BY_SUFFIX, get_stem, get_suffix, is_raster_file
from sigmadice.errors import InputError

_CHANNEL_STEM = re.compile(r"(?P<case>.+)_(?P<channel>\d{4})")
_MAX_INFERRED_CHANNEL_COUNT = 8
_RGB_CHANNEL_COUNT = 3


def list_nnunet_cases(
    image_paths: Sequence[Path], channel_count: int, file_ending: str, label_directory: Path | None
) -> list[Case]:
    """Group the channel files of an nnU-Net image directory into cases.

    Args:
        image_paths: The image files.
        channel_count: The number of channels in dataset.json. One RGB raster image may hold all three.
        file_ending: The `file_ending` in dataset.json, such as `.nii.gz`.
        label_directory: The directory of the labels, or None for unlabelled cases.

    Returns:
        The cases, in the order of `image_paths`. An image with missing or extra channel files has a `problem`.

    Raises:
        InputError: If a file name does not end in a channel number.
    """
    paths_by_case: dict[str, list[Path]] = defaultdict(list)
    for path in image_paths:
        stem = path.name.removesuffix(file_ending) if path.name.endswith(file_ending) else get_stem(path)
        match = _CHANNEL_STEM.fullmatch(stem)
        if not match:
            raise InputError(f"{path}: nnU-Net's images end in a channel number, such as _0000{file_ending}")
        paths_by_case[match["case"]].append(path)
    cases = []
    for name, paths in paths_by_case.items():
        image = _create_channel_source(name, paths, channel_count, file_ending)
        label = ImageSource((label_directory / f"{name}{file_ending}",)) if label_directory else None
        cases.append(Case(name, "", image, label))
    return cases


def group_channels(paths: Sequence[Path]) -> list[tuple[str, ImageSource]]:
    """Join the files that are channels of one image, where no dataset.json gives the channel count.

    Files that only count up, such as `scan_0000` to `scan_0099`, differ from channels by having no second case.

    Args:
        paths: The sorted image files.

    Returns:
        The case name and source of each image. The name is "" where the file is not a channel.
    """
    single_files = [("", ImageSource((path,))) for path in paths]
    channels_by_case: dict[Path, dict[int, Path]] = defaultdict(dict)
    for path in paths:
        match = _CHANNEL_STEM.fullmatch(get_stem(path))
        if not match:
            return single_files
        channels_by_case[path.with_name(match["case"])][int(match["channel"])] = path
    case_count = len(channels_by_case)
    channel_count, remainder = divmod(len(paths), max(case_count, 1))
    if remainder or any(list(channels) != list(range(channel_count)) for channels in channels_by_case.values()):
        return single_files
    if channel_count > 1:
        are_volumes = all(FORMAT_BY_SUFFIX.get(get_suffix(path)) in ("nifti", "itk") for path in paths)
        if not are_volumes or channel_count > _MAX_INFERRED_CHANNEL_COUNT or case_count == 1:
            return single_files
    return [(case.name, ImageSource(tuple(channels.values()))) for case, channels in channels_by_case.items()]


def _create_channel_source(case_name: str, paths: Sequence[Path], channel_count: int, file_ending: str) -> ImageSource:
    expected_paths = [paths[0].with_name(f"{case_name}_{channel:04}{file_ending}") for channel in range(channel_count)]
    may_be_rgb = channel_count == _RGB_CHANNEL_COUNT and is_raster_file(expected_paths[0])
    if may_be_rgb and set(expected_paths[1:]).isdisjoint(paths):
        expected_paths = expected_paths[:1]
    # The same channel in another format is not a channel of its own.
    channel_paths = {path for path in paths if path.name.endswith(file_ending)} or set(paths)
    if channel_paths == set(expected_paths):
        return ImageSource(tuple(expected_paths))
    if missing_paths := [path for path in expected_paths if path not in paths]:
        cause = f"{missing_paths[0].name}: no such file"
    else:
        cause = f"{min(channel_paths - set(expected_paths)).name} is none of them"
    problem = f"{paths[0]}: the model takes the channels _0000 to _{channel_count - 1:04} of dataset.json ({cause})"
    return ImageSource(tuple(paths), problem=problem)
