"""Simulated data sets, and bundles trained on them. Each function reuses what exists in `options.directory`."""

import argparse
from pathlib import Path

import numpy as np
from scipy import ndimage

from sigmadice.bundle.running import run_config
from sigmadice.bundle.template import write_bundle
from sigmadice.data.geometry.image import Image
from sigmadice.data.loading import create_image_source, load_image, write_image
from sigmadice.data.simulator.dataset import write_simulation
from sigmadice.data.simulator.settings import SimulationSettings
from sigmadice.io.files import create_output_directory

CT_SHAPE = (512, 512, 99)
CT_SPACING = (0.98, 0.98, 3.0)


def write_mammograms(options: argparse.Namespace, case_count: int, seed: int, size: int = 256) -> Path:
    """Write simulated mammograms of `size` pixels a side, and return their directory."""
    directory = options.directory / f"mammograms_{case_count}_{seed}_{size}"
    if not directory.exists():
        write_simulation(directory, SimulationSettings(size=size, seed=seed), case_count)
    return directory


def write_volumes(options: argparse.Namespace, case_count: int, shape: tuple[int, int, int]) -> Path:
    """Write CT-like noise with one bright, soft-edged lesion of 10 to 30 mm per case, and return the directory."""
    directory = options.directory / f"volumes_{case_count}_{shape[0]}"
    if directory.exists():
        return directory
    with create_output_directory(directory) as partial_directory:
        for case_index in range(case_count):
            generator = np.random.default_rng([case_index, *shape])
            offsets_mm = [
                (np.arange(size) - generator.uniform(0.3, 0.7) * size) * spacing
                for size, spacing in zip(shape, CT_SPACING, strict=True)
            ]
            distance = np.sqrt(sum(np.float32(axis / generator.uniform(5, 15)) ** 2 for axis in np.ix_(*offsets_mm)))
            noise = ndimage.uniform_filter(generator.standard_normal(shape, np.float32), (3, 3, 1))
            pixels = -800 + 200 * noise + generator.uniform(150, 500) / (1 + distance**6)
            for subdirectory, array in (("images", pixels.astype(np.int16)), ("labels", distance < 1)):
                image = Image(array[None], np.diag([*CT_SPACING, 1]), True)
                write_image(partial_directory / subdirectory / f"case{case_index}.nii.gz", image)
    return directory


def write_large_mammogram(options: argparse.Namespace) -> Path:
    """Tile a small mammogram to 3,300 x 4,000 pixels, so that its masses keep their size, and return its directory."""
    directory = options.directory / "large_mammogram"
    if not directory.exists():
        tile_path = min(write_mammograms(options, 1, seed=3).glob("images/*"))
        tile = load_image(create_image_source(tile_path)).array
        pixels = np.tile(tile, (13, 16))[:, :3300, :4000].astype(np.uint16)
        write_image(directory / "large.png", Image(pixels, np.eye(4), False))
    return directory


def train_bundle(options: argparse.Namespace, dataset_directory: Path, **settings: object) -> Path:
    """Train the `unet` bundle with `settings`, and return its directory."""
    bundle_root = options.directory / f"bundle_{dataset_directory.name}"
    if not (bundle_root / "models/model.pt").exists():
        write_bundle("unet", bundle_root, {"calibrate": False, "negatives": "exclude"} | settings)
        run_config(bundle_root, "train", dataset_dir=dataset_directory, progress=False, device=options.device)
    return bundle_root


def train_volume_bundle(options: argparse.Namespace) -> Path:
    """Train a small 3D bundle on simulated volumes, and return its directory."""
    settings = {"steps": 300, "features": [8, 16, 32], "patch_size": [64, 64, 16], "holdout": False}
    return train_bundle(options, write_volumes(options, 16, (96, 96, 24)), **settings)
