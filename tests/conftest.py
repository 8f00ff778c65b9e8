from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

from sigmadice.data.geometry.image import Image
from sigmadice.data.loading import write_image

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def real_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public data sets are not beside this checkout")
    return directory


@pytest.fixture(scope="session")
def write_blobs():
    """Return a function that writes a data set: noisy images with one bright box per class, two per patient."""

    def write_dataset(directory, count, shape=(24, 24), values=(1,), seed=0, affine=None, empty=()):
        generator = np.random.default_rng(seed)
        rows = ["image,label,patient,site"]
        suffix = ".png" if affine is None else ".nii.gz"
        for index in range(count):
            label = np.zeros(shape, np.uint8)
            for value in () if index in empty else values:
                label[tuple(slice(start, start + 6) for start in generator.integers(0, np.subtract(shape, 6)))] = value
            pixels = (60 + 120 * (label / max(values)) + generator.normal(0, 10, shape)).clip(0, 255).astype(np.uint8)
            for subdirectory, array in (("images", pixels), ("labels", label)):
                image = Image(array[None], np.eye(4) if affine is None else affine, in_mm=affine is not None)
                write_image(directory / subdirectory / f"case{index:02}{suffix}", image)
            rows.append(f"images/case{index:02}{suffix},labels/case{index:02}{suffix},person{index // 2},s{index % 2}")
        (directory / "cases.csv").write_text("\n".join(rows) + "\n")
        return directory

    return write_dataset
