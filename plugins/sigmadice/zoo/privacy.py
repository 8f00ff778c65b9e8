"""Removal and detection of whatever in a package could identify its training images or its author's file system."""

import math
import re
import zipfile
from collections.abc import Collection
from pathlib import Path

import numpy as np

from sigmadice.errors import raise_problems
from sigmadice.io.files import write_atomically
from sigmadice.review.calibration import Calibration
from sigmadice.review.metrics import METRICS
from sigmadice.review.ood.detector import ChannelReference
from sigmadice.review.ood.texture import FALSE_POSITIVE_RATES
from sigmadice.review.ood.thresholds import fit_upper_threshold

LOCAL_PATH_PATTERN = re.compile(
    r"""
    (?: ^ | (?<=[\s"'`(=,\[]) )  # not inside a word, nor after the colon of a URL
    (?: ~?/[\w.-]+/ | ~/         # the root or a home directory
      | [A-Za-z]:[\\/]           # a drive
      | \\\\\\\\\w               # a network share, with its backslashes escaped
      | file:/ )
    [^\s"'`)]*
    """,
    re.VERBOSE,
)
IMAGE_DIGEST_PATTERN = re.compile(rb"[0-9a-f]{32}")
BINARY_SUFFIXES = (".pt", ".ts", ".png", ".jpg")


def anonymize_calibration(calibration: Calibration) -> Calibration:
    """Remove the numbers by which the holder of an image could find it among a calibration's images.

    Those are its digest, its texture coordinates, and its Dice and bound to many decimals. The last two are rounded
    to two decimals in the worse direction, so they still meet the same two-decimal thresholds.

    Args:
        calibration: A bundle's calibration.

    Returns:
        A copy that gives the same bounds.
    """
    round_to_worse = math.ceil if METRICS[calibration.metric].is_distance else math.floor

    def round_score(score: float | None) -> float | None:
        # The inner rounding removes floating-point error: 100 * 0.29 is just under 29.
        return None if score is None else round_to_worse(round(100 * score, 9)) / 100

    trials = [
        trial.model_copy(update={"bound": round_score(trial.bound), "value": round_score(trial.value)})
        for trial in calibration.trials
    ]
    if reference := calibration.reference:
        channels = {
            name: _pool_texture_examples(channel, calibration.patients, len(reference.channels))
            for name, channel in reference.channels.items()
        }
        reference = reference.model_copy(update={"channels": channels})
    return calibration.model_copy(update={"digests": [], "trials": trials, "reference": reference})


def remove_source_paths(torchscript_path: Path) -> None:
    """Delete the debug records of a TorchScript file, which contain the path of every source file.

    Args:
        torchscript_path: The file to rewrite. It loads as well without those records.
    """
    with (
        write_atomically(torchscript_path) as temporary_path,
        zipfile.ZipFile(torchscript_path) as source_archive,
        zipfile.ZipFile(temporary_path, "w") as target_archive,
    ):
        for member in source_archive.infolist():
            if not member.filename.endswith(".debug_pkl"):
                target_archive.writestr(member, source_archive.read(member))


def check_for_identifiers(package_directory: Path, image_digests: Collection[str]) -> None:
    """Search every file of a package for identifiers, which the user's own text and code may contain.

    Args:
        package_directory: The package's root.
        image_digests: The digests of the bundle's training, validation, test and calibration images.

    Raises:
        InputError: If a file contains one of `image_digests`, or a text file contains an absolute local path.
    """
    problems = []
    for path in sorted(filter(Path.is_file, package_directory.rglob("*"))):
        relative_path = path.relative_to(package_directory)
        content = path.read_bytes()
        if any(digest.decode() in image_digests for digest in IMAGE_DIGEST_PATTERN.findall(content)):
            problems.append(f"{relative_path}: holds the digest of an image; remove it")
        if path.suffix not in BINARY_SUFFIXES:
            local_paths = _find_local_paths(content.decode(errors="replace"))
            problems += [f"{relative_path}: holds the local path {local_path}; remove it" for local_path in local_paths]
    raise_problems(problems)


def _find_local_paths(text: str) -> list[str]:
    """Return the distinct local paths in `text`, except that of a shebang line."""
    lines = [line for line in text.splitlines() if not line.startswith("#!")]
    return list(dict.fromkeys(path for line in lines for path in LOCAL_PATH_PATTERN.findall(line)))


def _pool_texture_examples(channel: ChannelReference, patient_count: int, channel_count: int) -> ChannelReference:
    """Replace the examples by their mean, and refit the threshold on each one's distance to the mean of the others."""
    examples = np.array(channel.texture.examples)
    example_count = len(examples)
    if example_count == 1:
        return channel
    mean = examples.mean(axis=0, keepdims=True)
    leave_one_out_distances = np.linalg.norm(examples - mean, axis=1) * example_count / (example_count - 1)
    scores = np.log(leave_one_out_distances + 0.5)  # as the detector computes its `different` score
    false_alarm_rate = FALSE_POSITIVE_RATES["different"] / channel_count
    threshold = fit_upper_threshold(scores, min(patient_count, example_count), false_alarm_rate, is_trusted=True)
    texture = channel.texture.model_copy(update={"examples": mean.round(2).tolist()})
    return channel.model_copy(update={"texture": texture, "limits": channel.limits | {"different": threshold}})
