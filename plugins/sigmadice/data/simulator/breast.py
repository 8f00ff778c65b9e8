"""A compressed breast, as the tissue along the beam. Arrays are (x, y), and the chest wall is at x = 0."""

from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage, special

from sigmadice.data.simulator.settings import DENSITIES

# The power spectrum of mammographic texture falls as frequency ** -3, below a largest scale.
_TEXTURE_EXPONENT = 3.0
_LIGAMENT_EXPONENT = 5
_LIGAMENT_SCALE_MM = 25
# The width over which the skin lines of the breast and the axilla are blended.
_AXILLA_BLEND_MM = 8


@dataclass(frozen=True)
class Breast:
    """The projection of a breast.

    Attributes:
        thickness: the beam's path length through tissue, in mm.
        glandular_fraction: the fraction of `thickness` that is gland or muscle.
        interior: the mask of the sites where a mass may lie.
    """

    thickness: np.ndarray
    glandular_fraction: np.ndarray
    interior: np.ndarray


def generate_power_law_field(
    rng: np.random.Generator, size: int, pixel_size: float, exponent: float, max_scale: float
) -> np.ndarray:
    """Draw Gaussian noise with the power spectrum (f² + max_scale⁻²) ** (-exponent / 2).

    Args:
        rng: the source of the noise.
        size: the side of the array in pixels.
        pixel_size: the side of a pixel in mm.
        exponent: the slope of the spectrum on log-log axes.
        max_scale: the wavelength in mm above which the spectrum is flat.

    Returns:
        (size, size), with mean 0 and variance 1.
    """
    squared_frequencies = fft.fftfreq(size, pixel_size)[:, None] ** 2 + fft.rfftfreq(size, pixel_size) ** 2
    amplitudes = (squared_frequencies + max_scale**-2) ** (-exponent / 4)
    amplitudes[0, 0] = 0
    white_noise = rng.standard_normal((size, size), dtype=np.float32)
    field = fft.irfft2(fft.rfft2(white_noise) * amplitudes.astype(np.float32), s=(size, size))
    return field / field.std()


def generate_breast(rng: np.random.Generator, size: int, pixel_size: float, density: str, view: str) -> Breast:
    """Draw a breast: half a superellipse between two paddles, whose free edge is a half circle in cross-section.

    Args:
        rng: the source of the anatomy.
        size: the side of the image in pixels.
        pixel_size: the side of a pixel in mm.
        density: a key of `DENSITIES`.
        view: "CC", or "MLO", which adds the pectoral muscle and the axilla.

    Returns:
        The breast, as (size, size) arrays.
    """
    field_of_view = size * pixel_size
    central_glandular_fraction, compressed_thickness = DENSITIES[density]
    compressed_thickness *= rng.uniform(0.85, 1.15)
    coordinates = (np.arange(size, dtype=np.float32) + 0.5) * pixel_size
    x, y = np.meshgrid(coordinates, coordinates, indexing="ij")

    depth = field_of_view * rng.uniform(0.3, 0.6)
    half_height = field_of_view * rng.uniform(0.38, 0.5)
    # The offset in y from the line between the chest wall and the nipple, which slopes in the oblique view.
    midline_offset = y - field_of_view * rng.uniform(0.47, 0.53)
    if view == "MLO":
        midline_offset -= rng.uniform(0.15, 0.4) * x
    power = rng.uniform(1.7, 2.3)
    relative_radius = ((x / depth) ** power + np.abs(midline_offset / half_height) ** power) ** (1 / power)
    skin_distance = (1 - relative_radius) * min(depth, half_height)
    muscle = np.zeros_like(skin_distance)
    if view == "MLO":
        muscle_width = depth * rng.uniform(0.25, 0.5)
        muscle_height = field_of_view * rng.uniform(0.4, 0.7)
        muscle = np.sqrt(np.clip(1 - x / muscle_width - y / muscle_height, 0, 1))
        axilla_distance = muscle_width + 0.2 * depth - x - np.maximum(midline_offset, 0)
        skin_distance = _AXILLA_BLEND_MM * np.logaddexp(
            skin_distance / _AXILLA_BLEND_MM, axilla_distance / _AXILLA_BLEND_MM
        )
    # 0 at the skin line, and 1 where the breast touches both paddles.
    edge_position = np.clip(skin_distance / (compressed_thickness / 2), 0, 1)
    thickness = compressed_thickness * np.sqrt(edge_position * (2 - edge_position))

    # Ducts and ligaments run towards the nipple, so the texture is stretched along lines that meet there.
    warped_x = x / rng.uniform(1.2, 2)
    warped_y = midline_offset / (1.2 - 0.7 * np.minimum(x / depth, 1) ** 2)

    def generate_texture(exponent: float, max_scale: float) -> np.ndarray:
        noise = generate_power_law_field(rng, size, pixel_size, exponent, max_scale)
        return ndimage.map_coordinates(noise, np.array([warped_x, warped_y]) / pixel_size, order=1, mode="grid-wrap")

    # Gland is concentrated behind the nipple, with fat under the skin and along the chest wall.
    gland_profile = np.exp(-((((x / depth - 0.55) / 0.42) ** 2 + (midline_offset / half_height / 0.6) ** 2) ** 1.5))
    texture = rng.uniform(0.3, 0.6) * generate_texture(_TEXTURE_EXPONENT, max_scale=rng.uniform(40, 90))
    glandular_fraction = special.expit(
        special.logit(central_glandular_fraction) + 1.6 * (gland_profile - 0.8) + texture
    )
    # Ligaments are thin sheets, which project as the zero lines of a smoother field.
    ligament_contrast = rng.uniform(0.03, 0.07)
    ligament_field = generate_texture(_LIGAMENT_EXPONENT, _LIGAMENT_SCALE_MM)
    glandular_fraction += ligament_contrast * np.exp(-((ligament_field / 0.2) ** 2))
    glandular_fraction += (1 - glandular_fraction) * 0.5 * muscle
    return Breast(thickness, np.clip(glandular_fraction, 0, 1), interior=(edge_position > 0.55) & (muscle < 0.3))
