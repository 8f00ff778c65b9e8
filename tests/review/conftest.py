"""Simulated images and labelled runs for the tests of calibration and review."""

import numpy as np
import pandas as pd
import pytest

from sigmadice.data.geometry.image import Image
from sigmadice.io.files import write_json
from sigmadice.io.tables import write_table
from sigmadice.review.ood.features import compute_image_features
from sigmadice.runs.reader import StoredRun

# Larger runs reuse these images' features, to save time.
MAX_SIMULATED_IMAGE_COUNT = 100


def simulate_image(rng, size=32):
    """Return a 2D image of a bright Gaussian blob on a noisy background."""
    x, y = np.mgrid[:size, :size] - rng.uniform(0.4, 0.6, (2, 1, 1)) * size
    blob = np.exp(-(x**2 + y**2) / (2 * rng.uniform(3, 5) ** 2))
    pixels = rng.normal(60, 5) + rng.normal(120, 10) * blob + rng.normal(0, rng.uniform(7, 9), (size, size))
    return Image(pixels[None].astype(np.float32), np.diag([0.7, 0.7, 1, 1]), modality="MG")


def simulate_run(patient_count, seed=0, classes=("mass",), max_image_count=3):
    """Return a labelled run with 1 to `max_image_count` images per patient.

    A patient's images share two random effects on Dice. Agreement reflects only the first.
    """
    rng = np.random.default_rng(seed)
    patient_indices = np.repeat(np.arange(patient_count), rng.integers(1, max_image_count + 1, patient_count))
    case_names = [f"case{seed}-{index}" for index in range(len(patient_indices))]
    cases = pd.DataFrame({"case": case_names, "patient": patient_indices})
    rows = cases.merge(pd.DataFrame({"class": classes}), how="cross")
    observed_effect = rng.normal(-1.8, 0.7, patient_count)[rows["patient"]] + rng.normal(0, 0.2, len(rows))
    latent_effect = rng.normal(0, 0.3, patient_count)[rows["patient"]] + rng.normal(0, 0.1, len(rows))
    dice = 1 / (1 + np.exp(observed_effect + latent_effect))
    rows = rows.assign(
        patient=f"person{seed}-" + rows["patient"].astype(str),
        agreement=1 / (1 + np.exp(observed_effect - 1)),
        found=1.0,
        volume=rng.lognormal(5, 0.5, len(rows)),
        volume_sd=rng.lognormal(2, 0.5, len(rows)),
        volume_unit="mm2",
        entropy=rng.uniform(0, 0.1, len(rows)),
        dice=dice,
        surface_dice=dice**2,
        hd95=20 * (1 - dice),
        label_volume=150.0,
    )
    image_count = min(len(cases), MAX_SIMULATED_IMAGE_COUNT)
    features = pd.DataFrame([compute_image_features(simulate_image(rng)) for _ in range(image_count)])
    inputs = rows[["case", "patient"]].drop_duplicates().reset_index(drop=True)
    inputs["digest"] = [rng.bytes(8).hex() for _ in range(len(inputs))]
    inputs = inputs.join(features.iloc[np.arange(len(inputs)) % image_count].reset_index(drop=True))
    settings = {"format": 1, "weights": "abc", "sampler": "dropout", "passes": 20, "classes": list(classes)}
    return StoredRun(settings, rows, inputs)


def write_run_directory(run, directory):
    write_json(directory / "run.json", run.settings)
    write_table(directory / "results.csv", run.results)
    write_table(directory / "inputs.csv", run.inputs)
    return directory


@pytest.fixture(scope="session")
def make_image():
    return simulate_image


@pytest.fixture(scope="session")
def make_run():
    return simulate_run


@pytest.fixture(scope="session")
def write_run():
    return write_run_directory


@pytest.fixture
def bundle(tmp_path):
    """The directory of an empty bundle."""
    (tmp_path / "bundle" / "configs").mkdir(parents=True)
    return tmp_path / "bundle"
