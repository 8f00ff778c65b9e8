"""The mammogram simulator: its physics against closed forms, and the `simulate` command."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from skimage.measure import regionprops

from sigmadice.cli import main
from sigmadice.data.layouts import read_dataset
from sigmadice.data.simulator.breast import generate_breast, generate_power_law_field
from sigmadice.data.simulator.dataset import read_simulation
from sigmadice.data.simulator.imaging import FLUENCE, simulate_exposure
from sigmadice.data.simulator.mammogram import simulate_case
from sigmadice.data.simulator.mass import generate_mass
from sigmadice.data.simulator.settings import DENSITIES, SHAPES, SimulationSettings

SMALL_SETTINGS = SimulationSettings(size=128)


def test_texture_follows_its_power_law():
    rng = np.random.default_rng(0)
    power = np.mean(
        [np.abs(np.fft.fft2(generate_power_law_field(rng, 128, 1.0, 3, 100))) ** 2 for _ in range(20)], axis=0
    )
    frequency = np.hypot(*np.meshgrid(np.fft.fftfreq(128), np.fft.fftfreq(128)))
    band = (frequency > 0.08) & (frequency < 0.4)
    assert np.polyfit(np.log(frequency[band]), np.log(power[band]), 1)[0] == pytest.approx(-3, abs=0.05)


@pytest.mark.parametrize("dose", [20, 100])
def test_noise_matches_poisson_statistics(dose):
    measured = simulate_exposure(np.random.default_rng(0), np.full((200, 200), 3.0), 3.0, pixel_size=0.5, dose=dose)
    # The SD of an SD from 40,000 values is 0.35 %.
    assert measured.std() == pytest.approx((FLUENCE * dose / 100 * 0.5**2) ** -0.5, rel=0.02)
    assert measured.mean() == pytest.approx(3, abs=0.002)


def test_a_round_mass_has_the_volume_and_area_of_a_sphere():
    masses = [generate_mass(np.random.default_rng(seed), 8, 0.5, "round") for seed in range(20)]
    assert np.mean([mass.thickness.sum() * 0.25 for mass in masses]) == pytest.approx(4 / 3 * np.pi * 8**3, rel=0.02)
    assert np.mean([mass.mask.sum() * 0.25 for mass in masses]) == pytest.approx(np.pi * 8**2, rel=0.02)


def test_lobulated_masses_are_concave_and_spiculated_masses_have_spicules():
    masses = {
        shape: [generate_mass(np.random.default_rng(seed), 8, 0.35, shape) for seed in range(8)] for shape in SHAPES
    }
    solidity = {shape: np.mean([regionprops(mass.mask * 1)[0].solidity for mass in masses[shape]]) for shape in SHAPES}
    # The pixels of substantial thickness that lie more than 8 pixels outside the mask.
    spicule_areas = {
        shape: np.mean(
            [(mass.thickness[ndimage.distance_transform_edt(~mass.mask) > 8] > 1.5).sum() for mass in masses[shape]]
        )
        for shape in SHAPES
    }
    assert solidity["round"] > solidity["lobulated"] + 0.02
    assert spicule_areas["spiculated"] > 3 * max(spicule_areas["round"], spicule_areas["lobulated"])


def test_glandular_fraction_increases_with_density_class():
    breasts = [generate_breast(np.random.default_rng(0), 64, 4.0, density, "CC") for density in DENSITIES]
    assert np.all(np.diff([breast.glandular_fraction[breast.interior].mean() for breast in breasts]) > 0.05)


def test_lesion_density_brightens_the_labelled_pixels_and_nothing_far_from_them():
    for index in range(5):
        faint = simulate_case(replace(SMALL_SETTINGS, lesion_density=(1.0,)), index)
        dense = simulate_case(replace(SMALL_SETTINGS, lesion_density=(1.3,)), index)
        difference = dense.image.astype(float) - faint.image
        assert np.array_equal(faint.label, dense.label)
        assert difference[dense.label].mean() > 3
        assert np.abs(difference[~ndimage.binary_dilation(dense.label, iterations=10)]).mean() < 0.5


@given(
    index=st.integers(0, 10**6),
    size=st.integers(32, 96),
    field=st.floats(100, 400),
    radius_in_pixels=st.floats(1, 25),
    shape=st.sampled_from(SHAPES),
    density=st.sampled_from(list(DENSITIES)),
    dose=st.floats(0.01, 1000),
)
def test_every_allowed_setting_gives_a_mass(index, size, field, radius_in_pixels, shape, density, dose):
    radius = min(25, radius_in_pixels * field / size * 1.001)
    case = simulate_case(SimulationSettings(size, field, 0, (density,), (shape,), (radius,), (1.0,), (dose,)), index)
    assert case.image.shape == case.label.shape == (size, size)
    assert case.label.any()


def run_simulate_command(output_directory, *options):
    """Return the content of each PNG file that the command wrote, by relative path."""
    main(["simulate", "--out", str(output_directory), "--size", "64", *options])
    return {path.relative_to(output_directory): path.read_bytes() for path in output_directory.rglob("*.png")}


def test_a_case_depends_on_the_seed_and_its_index_alone(tmp_path):
    two_cases = run_simulate_command(tmp_path / "few", "--cases", "2")
    five_cases = run_simulate_command(tmp_path / "more", "--cases", "5")
    other_seed_cases = run_simulate_command(tmp_path / "other", "--cases", "5", "--seed", "1")
    assert two_cases.items() < five_cases.items()
    assert not set(other_seed_cases.values()) & set(five_cases.values())


def test_output_is_a_data_set_marked_as_simulated(tmp_path):
    run_simulate_command(tmp_path, "--cases", "4", "--breast-density", "fatty", "--dose", "20", "40")
    table = pd.read_csv(tmp_path / "cases.csv")
    assert set(table.breast_density) == {"fatty"}
    assert set(table.dose) <= {20, 40}
    assert set(np.unique(Image.open(tmp_path / table.label[0]))) == {0, 255}
    assert len({case.patient for case in read_dataset(tmp_path).cases}) == 4
    assert read_simulation(tmp_path)["dose"] == read_simulation(tmp_path / "cases.csv")["dose"] == [20, 40]


def test_foreign_simulation_record_is_ignored(tmp_path):
    (tmp_path / "simulation.json").write_text(json.dumps({"phantom": "VICTRE"}))
    assert read_simulation(tmp_path) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--cases", "0"], "number of cases"),
        (["--cases", "1", "--breast-density", "faty"], "did you mean 'fatty'"),
        (["--cases", "1", "--dose", "nan"], "dose must be"),
        (["--cases", "1", "--seed", "-1"], "seed must be"),
        (["--cases", "1", "--lesion-size", "1"], "smaller than a pixel"),
    ],
)
def test_invalid_options_write_nothing(tmp_path, options, message):
    with pytest.raises(SystemExit, match=message):
        run_simulate_command(tmp_path / "out", *options)
    assert not list(tmp_path.iterdir())


def test_non_empty_output_directory_is_refused(tmp_path):
    (tmp_path / "cases.csv").write_text("mine")
    with pytest.raises(SystemExit, match="not empty"):
        run_simulate_command(tmp_path, "--cases", "1")
    assert (tmp_path / "cases.csv").read_text() == "mine"
