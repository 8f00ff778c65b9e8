"""Simulating one mammogram with one mass."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sigmadice.data.simulator.breast import Breast, generate_breast
from sigmadice.data.simulator.imaging import FAT_ATTENUATION, GLAND_ATTENUATION, apply_display_curve, simulate_exposure
from sigmadice.data.simulator.mass import Mass, generate_mass
from sigmadice.data.simulator.settings import SimulationSettings

_VIEWS = ("CC", "MLO")
# The settings from which each case draws one value, in the order of the draws.
_SAMPLED_SETTINGS = ("breast_density", "lesion_shape", "lesion_size", "lesion_density", "dose")
# The standard deviation of the logarithm of a mass's radius about its nominal size.
_LOG_RADIUS_SD = 0.3


@dataclass(frozen=True)
class Mammogram:
    """A simulated case.

    Attributes:
        image: (x, y), uint8.
        label: (x, y), bool.
        parameters: the view, and the value drawn for each setting.
    """

    image: np.ndarray
    label: np.ndarray
    parameters: dict[str, str | float]


def simulate_case(settings: SimulationSettings, index: int) -> Mammogram:
    """Simulate one case.

    Each stage has its own random stream, so changing one setting, such as the dose, leaves the other stages unchanged.

    Args:
        settings: the distribution of cases, and the seed.
        index: the case's number. The result depends only on `settings` and `index`.

    Returns:
        The image, its label and its parameters.
    """
    streams = np.random.default_rng([settings.seed, index]).spawn(6)
    parameter_rng, breast_rng, mass_rng, position_rng, photon_rng, display_rng = streams
    choices = {"view": _VIEWS} | {name: getattr(settings, name) for name in _SAMPLED_SETTINGS}
    parameters: dict[str, Any] = {
        name: values[int(parameter_rng.random() * len(values))] for name, values in choices.items()
    }

    pixel_size = settings.pixel_size
    breast = generate_breast(breast_rng, settings.size, pixel_size, parameters["breast_density"], parameters["view"])
    radius = parameters["lesion_size"] * np.exp(_LOG_RADIUS_SD * np.clip(mass_rng.normal(), -2, 2))
    mass = generate_mass(mass_rng, radius, pixel_size, parameters["lesion_shape"])
    mass = _position_mass(position_rng, mass, breast)

    # The mass, flatter along the beam than across it, displaces its own thickness of the tissue in its path.
    tissue_coefficient = FAT_ATTENUATION + (GLAND_ATTENUATION - FAT_ATTENUATION) * breast.glandular_fraction
    mass_coefficient = GLAND_ATTENUATION * parameters["lesion_density"]
    mass_thickness = np.minimum(mass.thickness * position_rng.uniform(0.6, 1), breast.thickness)
    attenuation = tissue_coefficient * (breast.thickness - mass_thickness) + mass_coefficient * mass_thickness

    reference_attenuation = float(np.median((tissue_coefficient * breast.thickness)[breast.interior]))
    measured_attenuation = simulate_exposure(
        photon_rng, attenuation, reference_attenuation, pixel_size, parameters["dose"]
    )
    level = reference_attenuation + display_rng.uniform(-0.25, 0.15)
    image = apply_display_curve(measured_attenuation, level, contrast=display_rng.uniform(1.8, 3))
    return Mammogram(image, mass.mask, parameters)


def _position_mass(rng: np.random.Generator, mass: Mass, breast: Breast) -> Mass:
    """Return `mass` on the grid of `breast`, at a site drawn in proportion to the glandular fraction."""
    size = len(breast.thickness)
    half_width = len(mass.thickness) // 2
    weights = (breast.glandular_fraction * breast.interior).astype(float)
    # A margin at the chest wall keeps the mass inside the image, but never covers more than half of the interior.
    interior_depth = int(breast.interior.any(axis=1).sum())
    weights[: min(half_width // 2, interior_depth // 2)] = 0
    x, y = np.unravel_index(rng.choice(weights.size, p=weights.ravel() / weights.sum()), weights.shape)

    def embed_patch(patch: np.ndarray) -> np.ndarray:
        padded = np.zeros((size + 2 * half_width,) * 2, patch.dtype)
        padded[x : x + len(patch), y : y + len(patch)] = patch
        return padded[half_width : half_width + size, half_width : half_width + size]

    return Mass(embed_patch(mass.thickness), embed_patch(mass.mask) & (breast.thickness > 0))
