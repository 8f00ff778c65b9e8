"""Both error rates of the near-duplicate search, on the half of the patients on which it was not tuned.

Usage: python -m benchmarks.near_duplicates DATA... [--crop N] [--all-groups]
       python -m benchmarks.near_duplicates --scale 10000  (time, memory and errors of `sigmadice inspect`)
"""

import argparse
import io
import os
import subprocess
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from PIL import Image
from scipy import ndimage

from sigmadice.data.near_duplicates import Thumbnail, match_thumbnails
from sigmadice.data.samples import index_dataset, load_sample
from sigmadice.data.similarity import create_thumbnail
from sigmadice.data.simulator.dataset import write_simulation
from sigmadice.data.simulator.settings import SimulationSettings

COPY_COUNTS = {2: 100, 3: 10}
GROUP_COUNT = 4
GENERATOR = np.random.default_rng(1)


def _scale_to_unit_range(image: np.ndarray) -> np.ndarray:
    return (image - image.min()) / (np.ptp(image) or 1)


def _add_noise(image: np.ndarray, relative_sd: float) -> np.ndarray:
    return image + GENERATOR.normal(0, relative_sd * image.std(), image.shape)


def _apply_gamma(image: np.ndarray) -> np.ndarray:
    return _scale_to_unit_range(image) ** GENERATOR.choice([0.5, 2])


def _flip_and_rotate(image: np.ndarray) -> np.ndarray:
    return np.flip(np.rot90(image, GENERATOR.integers(4)), GENERATOR.integers(image.ndim))


def _shift_image(image: np.ndarray) -> np.ndarray:
    return ndimage.shift(image, GENERATOR.uniform(-0.08, 0.08, image.ndim) * image.shape, order=1, mode="nearest")


def _compress_image(image: np.ndarray) -> np.ndarray:
    """Apply JPEG at quality 75; to a volume, with its slices side by side."""
    buffer = io.BytesIO()
    pixels = (255 * _scale_to_unit_range(image)).astype(np.uint8)
    Image.fromarray(np.moveaxis(np.atleast_3d(pixels), -1, 1).reshape(len(image), -1)).save(buffer, "JPEG", quality=75)
    slices = np.asarray(Image.open(buffer), float).reshape(len(image), -1, image.shape[1])
    return np.moveaxis(slices, 1, -1).reshape(image.shape)


EDITS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "noise 5 %": lambda image: _add_noise(image, 0.05),
    "noise 20 %": lambda image: _add_noise(image, 0.2),
    "gamma": _apply_gamma,
    "flip and turn": _flip_and_rotate,
    "shift": _shift_image,
    "rescaling": lambda image: ndimage.zoom(image, GENERATOR.choice([0.75, 1.5]), order=1),
    "JPEG": _compress_image,
    "combined": lambda image: _add_noise(_flip_and_rotate(_shift_image(_apply_gamma(image))), 0.05),
    "combined 20 %": lambda image: _add_noise(_flip_and_rotate(_shift_image(_apply_gamma(image))), 0.2),
}


def _wrap_image(name: str, path: Path, image: np.ndarray) -> Thumbnail:
    return Thumbnail(name, path, create_thumbnail(image[None].astype(np.float32)))


def measure_error_rates(path: Path, crop: int | None, all_groups: bool) -> None:
    """Print the false matches and the copies found. Patient groups 0 and 2 are for tuning, and 1 and 3 are measured.

    Args:
        path: the data set.
        crop: the side of the window around each lesion, or None for whole images.
        all_groups: also search each group against all the others.
    """
    groups: list[list[Thumbnail]] = [[] for _ in range(GROUP_COUNT)]
    originals = []
    for sample in index_dataset(path, crop, "include").samples:
        group = zlib.crc32(sample.patient.encode()) % GROUP_COUNT
        if group % 2 or all_groups:
            image = load_sample(sample).image.array[0]
            groups[group].append(_wrap_image(sample.name, sample.case.image.paths[0], image))
            if group == 1 and len(originals) < COPY_COUNTS[image.ndim]:
                originals.append((sample, image))
    print(path.name)
    _print_false_matches(groups[1], groups[3])
    for queries in groups if all_groups else []:
        _print_false_matches([thumbnail for group in groups if group is not queries for thumbnail in group], queries)
    copies = [
        _wrap_image(f"{title}/{sample.name}", sample.case.image.paths[0], edit(image))
        for title, edit in EDITS.items()
        for sample, image in originals
    ]
    # A copy keeps the path of its original, so a match with another image does not count.
    pairs = [pair for pair in match_thumbnails(groups[1], copies) if pair.synthetic_file == pair.patient_file]
    titles = [pair.synthetic_case.partition("/")[0] for pair in pairs]
    print(f"  found of {len(originals)}:", ", ".join(f"{title}: {titles.count(title)}" for title in EDITS), flush=True)


def _print_false_matches(references: list[Thumbnail], queries: list[Thumbnail]) -> None:
    start_time = time.process_time()
    pairs = match_thumbnails(references, queries)
    seconds = time.process_time() - start_time
    print(f"  {len(pairs)} false matches, {len(queries)} against {len(references)}, {seconds:.1f} s")
    for pair in pairs:
        print(f"    {pair.synthetic_case} and {pair.patient_case}: {pair.similarity:.2f}")


def _plant_copies(patient_directory: Path, synthetic_directory: Path) -> dict[tuple[str, str], str]:
    """Replace synthetic images by edited patient images, and return the edit by synthetic and patient case name."""
    patient_paths, synthetic_paths = (
        sorted(directory.glob("images/*.png")) for directory in (patient_directory, synthetic_directory)
    )
    titles = ["noise 20 %", "combined"] * (len(patient_paths) // 50)
    titles_by_pair = {}
    for title, patient_path, synthetic_path in zip(titles, patient_paths, synthetic_paths, strict=False):
        copy = EDITS[title](np.asarray(Image.open(patient_path), float))
        Image.fromarray(np.rint(255 * _scale_to_unit_range(copy)).astype(np.uint8)).save(synthetic_path)
        titles_by_pair[synthetic_path.stem, patient_path.stem] = title
    return titles_by_pair


def measure_audit_cost(image_count: int) -> None:
    """Print the processor time, peak memory and errors of `sigmadice inspect` on two simulated data sets.

    Args:
        image_count: the number of images in each data set, of 128 x 128 pixels. 4 % of the second are planted copies.
    """
    with TemporaryDirectory() as directory:
        paths = [Path(directory, name) for name in ("patient", "synthetic")]
        for seed, path in enumerate(paths, 21):
            write_simulation(path, SimulationSettings(size=128, seed=seed), image_count)
        titles_by_pair = _plant_copies(*paths)
        process = subprocess.Popen([sys.executable, "-m", "sigmadice", "inspect", *paths, "--out", directory])
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        table = pd.read_csv(Path(directory, "near_duplicates.csv"))
    seconds = usage.ru_utime + usage.ru_stime
    print(f"{image_count} against {image_count}: {seconds:.0f} s, {usage.ru_maxrss / 1024:.0f} MiB")
    pairs = zip(table["synthetic_case"], table["patient_case"], strict=True)
    counts = Counter(titles_by_pair.get(pair) for pair in pairs)
    print(f"  exit status {process.returncode}, {counts[None]} false matches")
    for title, planted_count in Counter(titles_by_pair.values()).items():
        print(f"  {title}: found {counts[title]} of {planted_count}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="*")
    parser.add_argument("--scale", type=int, metavar="IMAGE_COUNT")
    parser.add_argument("--crop", type=int)
    parser.add_argument("--all-groups", action="store_true")
    arguments = parser.parse_args()
    for data_path in arguments.data:
        measure_error_rates(data_path, arguments.crop, arguments.all_groups)
    if arguments.scale:
        measure_audit_cost(arguments.scale)
