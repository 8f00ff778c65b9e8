"""Edited copies of patient images are detected, and independent images of similar anatomy are not."""

import itertools
import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage

from sigmadice.bundle.training_data import TrainingData
from sigmadice.cli import main
from sigmadice.data.near_duplicates import Thumbnail, find_near_duplicates, match_thumbnails
from sigmadice.data.samples import index_dataset
from sigmadice.data.similarity import (
    Alignment,
    Band,
    align_textures,
    compare_textures,
    compute_descriptors,
    create_thumbnail,
    extract_features,
)
from sigmadice.data.simulator.mammogram import simulate_case
from sigmadice.data.simulator.settings import SimulationSettings

BAND = Band(smoothing_sigma=0.6, high_pass_sigma=1.0, window_sigma=1.5, max_frequency=0.4)
EDITS = {
    "noise": lambda image: image + np.random.default_rng(0).normal(0, 3, image.shape),
    "gamma": lambda image: image.clip(0) ** 0.6,
    "inversion": lambda image: -image,
    "rotation": lambda image: np.flip(np.rot90(image), -1),
    "shift": lambda image: ndimage.shift(image, [2, -1.4, 1][: image.ndim], order=1, mode="nearest"),
    "rescaling": lambda image: ndimage.zoom(image, 2, order=1, grid_mode=True, mode="nearest"),
}


def create_images(count, shape, seed, noise_sd=12):
    """Every image has the same anatomy, a bright ball, at about the same position."""
    generator = np.random.default_rng(seed)
    centres = (np.array(shape) / 2 + generator.uniform(-2, 2, (count, len(shape)))).tolist()
    grid = np.moveaxis(np.indices(shape), 0, -1)
    return [
        70 + 90 * (np.linalg.norm(grid - centre, axis=-1) < 5) + generator.normal(0, noise_sd, shape)
        for centre in centres
    ]


def create_thumbnails(images_by_name):
    return [Thumbnail(name, Path(name), create_thumbnail(image[None])) for name, image in images_by_name.items()]


def match_images(patient, synthetic):
    pairs = match_thumbnails(create_thumbnails(patient), create_thumbnails(synthetic))
    return {pair.synthetic_case: pair.patient_case for pair in pairs}


def write_images(directory, images):
    for index, image in enumerate(images):
        label = np.zeros(image.shape, np.uint8)
        label[ndimage.uniform_filter(image, 5) > 130] = 255
        for name, pixels in (("images", image), ("labels", label)):
            (directory / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / name / f"c{index}.png")
    return directory


@pytest.mark.parametrize("shape", [(32, 32), (20, 24, 18)])
def test_only_edited_copies_are_matched(shape):
    patient = dict(zip([*EDITS, "uncopied"], create_images(len(EDITS) + 1, shape, 1), strict=True))
    independent = {f"new{index}": image for index, image in enumerate(create_images(8, shape, 2))}
    copies = {name: edit(patient[name]) for name, edit in EDITS.items()}
    assert match_images(patient, independent | copies) == {name: name for name in EDITS}


def test_strongly_edited_copies_of_simulated_mammograms_are_matched():
    generator = np.random.default_rng(0)
    images = [simulate_case(SimulationSettings(size=128, seed=7), index).image.astype(float) for index in range(24)]
    patient = {f"patient{index}": image for index, image in enumerate(images[:12])}
    synthetic = {f"new{index}": image for index, image in enumerate(images[12:])}
    for index, (name, image) in enumerate(patient.items()):
        edited = np.rot90(ndimage.shift(image**2, (-5.5, 7.3), order=1, mode="nearest")) if index % 2 else image
        synthetic[name] = edited + generator.normal(0, (0.05 if index % 2 else 0.2) * edited.std(), image.shape)
    assert match_images(patient, synthetic) == {name: name for name in patient}


@pytest.mark.parametrize("shape", [(32, 32), (16, 16, 16)])
def test_every_orientation_and_the_shift_are_recovered(shape):
    image = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    reference, reference_detail = extract_features(image, shape[0], BAND)
    shifted = np.roll(image, 2, axis=0)
    orientations = set()
    for axes in itertools.permutations(range(image.ndim)):
        for steps in itertools.product((1, -1), repeat=image.ndim):
            oriented = shifted.transpose(axes)[tuple(slice(None, None, step) for step in steps)]
            query, detail = extract_features(oriented, shape[0], BAND)
            pair = np.argmax(compute_descriptors(detail) @ compute_descriptors(reference_detail)[0])
            alignment = align_textures(query, reference[None], np.array([0]), np.array([pair]))
            assert alignment.shift == pytest.approx([-2, 0, 0][: image.ndim], abs=0.1)
            assert compare_textures(query, reference[None], alignment)[0] > 0.9
            orientations.add(alignment.orientation)
    assert len(orientations) == math.factorial(image.ndim) * 2**image.ndim


def test_independent_pixel_count_gives_the_variance_of_unrelated_textures():
    images = np.random.default_rng(0).normal(size=(400, 40, 40)).astype(np.float32)
    textures = np.stack([extract_features(image, 40, BAND)[0] for image in images])
    results = [
        compare_textures(textures[index + 200], textures, Alignment(index, 0, np.zeros(2))) for index in range(200)
    ]
    # The mean of 200 squared standard normal values has a standard deviation of 0.1.
    assert np.mean([similarity**2 * pixel_count for similarity, pixel_count in results]) == pytest.approx(1, abs=0.3)


def test_overlapping_window_of_the_same_image_does_not_hide_a_noisy_copy():
    generator = np.random.default_rng(0)
    image = generator.normal(size=(34, 32))
    windows = [Thumbnail("case", Path("case"), create_thumbnail(image[None, start : start + 32])) for start in (0, 2)]
    copy = image[:32] + generator.normal(0, 0.8, (32, 32))
    assert [pair.patient_case for pair in match_thumbnails(windows, create_thumbnails({"copy": copy}))] == ["case"]


def create_breast_phantom(generator):
    """Return one fixed outline with multiplicative noise, and a bright square at a random position."""
    x, y = np.ogrid[:160, :200]
    pixels = np.sqrt(np.clip(1 - (x / 125) ** 2 - ((y - 100) / 90) ** 2, 0, 1)) * generator.uniform(
        1.6, 1.9, (160, 200)
    )
    x_start, y_start = generator.integers((15, 65), (45, 105))
    pixels[x_start : x_start + 32, y_start : y_start + 32] += 1.5
    return pixels


def create_disc_phantom(generator):
    """Return a disc at a random position, with noise of 0.5 % of its contrast."""
    x, y = np.ogrid[-16:16, -16:16]
    x_centre, y_centre = generator.uniform(-2, 2, 2)
    return np.round(70 + 90 * (np.hypot(x - x_centre, y - y_centre) < 10) + generator.normal(0, 0.5, (32, 32)))


@pytest.mark.parametrize("create_phantom", [create_breast_phantom, create_disc_phantom])
@pytest.mark.parametrize("patient_count", [3, 8])
def test_shared_outline_is_not_a_copy(create_phantom, patient_count):
    generator = np.random.default_rng(0)
    patient = {f"patient{index}": create_phantom(generator) for index in range(patient_count)}
    independent = {f"new{index}": create_phantom(generator) for index in range(6)}
    assert match_images(patient, independent | {"copy": np.fliplr(patient["patient1"]) / 2}) == {"copy": "patient1"}


def test_copy_of_a_repeated_patient_image_is_matched():
    images = create_images(5, (32, 32), 1)
    patient = {f"patient{index}": image for index, image in enumerate([*images, images[0], images[0]])}
    assert list(match_images(patient, {"copy": EDITS["noise"](images[0])})) == ["copy"]


def test_images_without_texture_are_not_matched():
    first, second = create_images(2, (32, 32), 1, noise_sd=0)
    assert match_images({"a": first}, {"b": second, "blank": np.zeros((32, 32))}) == {}


def test_copied_lesion_window_is_found_under_crop(tmp_path):
    images = create_images(4, (96, 96), 1)
    patient = index_dataset(write_images(tmp_path / "patient", images), 32, "exclude")
    patches = [np.fliplr(images[2][30:62, 35:67]), *create_images(3, (32, 32), 2)]
    synthetic = index_dataset(write_images(tmp_path / "synthetic", patches), 32, "exclude")
    pairs = find_near_duplicates(patient.samples, synthetic.samples)
    assert [(pair.synthetic_case, pair.patient_case) for pair in pairs] == [("c0", "c2")]


def test_inspect_lists_copies_and_training_refuses_them(tmp_path):
    images = create_images(6, (32, 32), 1)
    patient = write_images(tmp_path / "patient", images)
    synthetic = write_images(tmp_path / "synthetic", [*create_images(3, (32, 32), 2), EDITS["noise"](images[5])])
    main(["inspect", str(patient), str(synthetic), "--out", str(tmp_path / "output")])
    table = pd.read_csv(tmp_path / "output/near_duplicates.csv")
    assert table[["synthetic_case", "patient_case"]].to_numpy().tolist() == [["c3", "c5"]]
    assert 0.9 < table["similarity"].item() < 1
    assert re.search(r"Synthetic: c3<.*Patient: c5<", (tmp_path / "output/inspection.html").read_text())
    with pytest.raises(SystemExit, match=r"c3\.png: is the patient image .*c5\.png, or a near copy"):
        TrainingData(str(patient), str(synthetic), q=50)
