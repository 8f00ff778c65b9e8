"""X-ray image formation: attenuation, blur, scatter, photon noise and the display curve."""

import numpy as np
from scipy import ndimage, special

# Linear attenuation coefficients near 20 keV, per mm.
FAT_ATTENUATION = 0.046
GLAND_ATTENUATION = 0.080
# Photons detected per mm² behind the middle of the breast at the standard dose. Automatic exposure control holds this
# constant whatever the breast's thickness and density.
FLUENCE = 20_000

_SCATTER_TO_PRIMARY_RATIO = 0.15
_SCATTER_SIGMA_MM = 8.0
_BOX_WIDTH_PER_SIGMA = 3.5  # about sqrt(12)
_BLUR_SIGMA_MM = 0.25
_READ_NOISE_PHOTONS = 3.0


def simulate_exposure(
    rng: np.random.Generator, attenuation: np.ndarray, reference_attenuation: float, pixel_size: float, dose: float
) -> np.ndarray:
    """Measure line integrals of attenuation by counting photons.

    Args:
        rng: the source of the photon and read noise.
        attenuation: (x, y) line integrals of the attenuation coefficient.
        reference_attenuation: the line integral behind which the detector receives `FLUENCE` at the standard dose.
        pixel_size: the side of a pixel in mm.
        dose: in % of the standard dose.

    Returns:
        The measured (x, y) line integrals. Their variance is inversely proportional to `dose` and the pixel's area.
    """
    primary = ndimage.gaussian_filter(np.exp(reference_attenuation - attenuation), _BLUR_SIGMA_MM / pixel_size)
    scatter_width = round(_BOX_WIDTH_PER_SIGMA * _SCATTER_SIGMA_MM / pixel_size) | 1  # odd, so that it is centred
    # Only rays through tissue scatter, so the open field beside the breast adds no more than the breast does.
    scatter = _SCATTER_TO_PRIMARY_RATIO * ndimage.uniform_filter(np.minimum(primary, 2), scatter_width)
    reference_count = FLUENCE * dose / 100 * pixel_size**2
    photon_counts = rng.poisson(reference_count * (primary + scatter) / (1 + _SCATTER_TO_PRIMARY_RATIO))
    signal = photon_counts + _READ_NOISE_PHOTONS * rng.standard_normal(photon_counts.shape, dtype=np.float32)
    return reference_attenuation - np.log(np.maximum(signal, 1) / reference_count)


def apply_display_curve(attenuation: np.ndarray, level: float, contrast: float) -> np.ndarray:
    """Convert line integrals to grey values by the sigmoid curve of film.

    Args:
        attenuation: from `simulate_exposure`.
        level: the line integral that becomes mid-grey.
        contrast: the slope of the curve's logit.

    Returns:
        255 * sigmoid(contrast * (attenuation - level)), as uint8.
    """
    return np.rint(255 * special.expit(contrast * (attenuation - level))).astype(np.uint8)
