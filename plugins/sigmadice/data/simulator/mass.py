"""A mass, as the length of the beam's path through it.

The private functions take `points`, the image plane as complex numbers x + iy, and return path lengths. Both are in
units of the mass's radius.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

# Each pixel is the mean of subpixels no larger than this, so that a small mass has partial volumes at its edge.
_MAX_SUBPIXEL_SIZE_MM = 0.35
# In radii: no part of a mass lies further from its centre.
_MAX_EXTENT = 2.6
_ROUGHNESS_BY_SHAPE = {"round": 0.03, "spiculated": 0.1}


@dataclass(frozen=True)
class Mass:
    """The projection of a mass.

    Attributes:
        thickness: the beam's path length through it in mm, (x, y).
        mask: the pixels that its body mostly covers. Like most radiologists' contours, it excludes spicules.
    """

    thickness: np.ndarray
    mask: np.ndarray


def generate_mass(rng: np.random.Generator, radius: float, pixel_size: float, shape: str) -> Mass:
    """Draw a mass.

    Args:
        rng: the source of its geometry.
        radius: in mm.
        pixel_size: the side of a pixel in mm.
        shape: "round" (an ellipsoid), "lobulated" (overlapping spheres) or "spiculated" (a rough core with spicules).

    Returns:
        The mass, as square arrays of odd size that are centred on it.
    """
    size = 2 * int(np.ceil(_MAX_EXTENT * radius / pixel_size)) + 1
    oversampling = int(np.ceil(pixel_size / _MAX_SUBPIXEL_SIZE_MM))
    subpixel_count = size * oversampling
    subpixel_offsets = np.arange(subpixel_count, dtype=np.float32) - (subpixel_count - 1) / 2
    coordinates = subpixel_offsets * pixel_size / oversampling / radius
    elongation = rng.uniform(1, 1.25)
    rotated = (coordinates[:, None] + 1j * coordinates[None, :]) * np.exp(1j * rng.uniform(0, np.pi))
    points = rotated.real / elongation + 1j * rotated.imag * elongation

    if shape == "lobulated":
        body = _generate_lobes(rng, points)
    else:
        body = _generate_rough_sphere(rng, points, _ROUGHNESS_BY_SHAPE[shape])

    def average_subpixels(array: np.ndarray) -> np.ndarray:
        return array.reshape(size, oversampling, size, oversampling).mean(axis=(1, 3))

    coverage = average_subpixels(body > 0)
    # Margins range from circumscribed to indistinct, where the mass infiltrates the tissue around it.
    thickness = ndimage.gaussian_filter(average_subpixels(body), rng.uniform(0, 0.3) * radius / pixel_size)
    if shape == "spiculated":
        thickness = np.maximum(thickness, average_subpixels(_generate_spicules(rng, points)))
    return Mass(radius * thickness, coverage >= min(0.5, coverage.max()))


def _compute_chord_length(distance: np.ndarray, radius: np.ndarray | float) -> np.ndarray:
    """Return the length of a ray inside a sphere of `radius`, at `distance` from its centre."""
    return 2 * np.sqrt(np.maximum(radius**2 - distance**2, 0))


def _generate_rough_sphere(rng: np.random.Generator, points: np.ndarray, roughness: float) -> np.ndarray:
    """The radius varies with the angle by a random Fourier series of amplitude `roughness`."""
    angles = np.angle(points)
    series = sum(rng.normal() * 2 / order * np.cos(order * angles + rng.uniform(0, 2 * np.pi)) for order in range(2, 8))
    return _compute_chord_length(np.abs(points), np.clip(1 + roughness * series, 0.6, 1.4))


def _generate_lobes(rng: np.random.Generator, points: np.ndarray) -> np.ndarray:
    lobe_count = rng.integers(3, 7)
    distances = rng.uniform(0.35, 0.65, lobe_count)
    directions = np.exp(2j * np.pi * (np.arange(lobe_count) + rng.random(lobe_count)) / lobe_count)
    lobes = [
        _compute_chord_length(np.abs(points - centre), rng.uniform(0.45, 0.65)) for centre in distances * directions
    ]
    core = _compute_chord_length(np.abs(points), 0.8)
    return np.max([core, *lobes], axis=0)


def _generate_spicules(rng: np.random.Generator, points: np.ndarray) -> np.ndarray:
    thickness = np.zeros(points.shape, np.float32)
    for _ in range(rng.integers(8, 17)):
        # After this rotation, the spicule is a cone along the positive real axis.
        rotated = points * np.complex64(np.exp(2j * np.pi * rng.random()))
        base_radius = rng.uniform(0.25, 0.4)
        length = rng.uniform(1.6, 2.1)
        radii = base_radius * np.clip(1 - rotated.real / length, 0, 1) * (rotated.real > 0)
        thickness += _compute_chord_length(rotated.imag, radii)
    return np.minimum(thickness, 1)
