"""The intensity and texture features of an image in inputs.csv, computed without a model or a label."""

import itertools
import math

import numpy as np
from nibabel.orientations import io_orientation
from scipy import fft, ndimage

from sigmadice.data.geometry.image import Image

MAX_CHANNEL_COUNT = 4
_MAX_SLICE_COUNT = 8
# In pixels. Larger slices are subsampled, and smaller ones have no texture features.
_MAX_SIDE_LENGTH = 725
_MIN_SIDE_LENGTH = 12
_INTENSITY_PERCENTILES = (0.5, 50, 99.5)
# The lower edges of the spectrum's radial bands, as fractions of the Nyquist frequency.
_BAND_EDGES = (0.1, 0.2, 0.3, 0.42, 0.56, 0.72, 0.9)
# In pixels. The differences between successive Gaussian blurs are band-pass images at four scales.
_SCALE_SPACE_SIGMAS = (0.7, 1.4, 2.8, 5.6)
_LOCAL_WINDOW_SIZE = 7
# Slices are stacked as (slice, x, y).
_IN_PLANE_AXES = (1, 2)


def compute_image_features(image: Image) -> dict[str, float | str]:
    """Compute an image's kind and spacing, and the intensity and texture features of its first four channels.

    The texture features are invariant to gain, offset and mirroring. Inverting the image negates the `polarity_`
    features and changes no other texture feature. The `blurred_` features are those of a blurred copy, from which a
    reference learns the effect of blur on such images. A constant or tiny channel has only `intensity_` features.

    Args:
        image: A 2D or 3D image.

    Returns:
        The image's columns of inputs.csv. Each channel's names end in its `get_channel_suffix`.
    """
    features: dict[str, float | str] = {
        "modality": image.modality,
        "kind": f"{len(image.shape)}D with {len(image.array)} channel(s)",
        "unit": "mm" if image.in_mm else "pixels",
        "spacing_finest": min(image.spacing),
        "spacing_coarsest": max(image.spacing),
    }
    for channel_index, channel in enumerate(image.array[:MAX_CHANNEL_COUNT]):
        channel_features = _compute_channel_features(_sample_slices(channel, image))
        suffix = get_channel_suffix(channel_index)
        features |= {name + suffix: float(value) for name, value in channel_features.items()}
    return features


def get_channel_suffix(channel_index: int) -> str:
    """Get the suffix of a channel's columns in inputs.csv.

    Args:
        channel_index: The channel, from 0.

    Returns:
        "" for the first channel, "_channel2" for the second, and so on.
    """
    return f"_channel{channel_index + 1}" if channel_index else ""


def _sample_slices(channel: np.ndarray, image: Image) -> np.ndarray:
    """Return about half a million pixels at most, as (slice, x, y).

    A volume is sliced across its coarsest axis, or axially if its axes have about the same spacing.
    """
    if channel.ndim == 2:
        slices = channel[None]
    else:
        world_axes = io_orientation(image.affine)[:, 0]
        slice_axis = np.lexsort((world_axes, np.log(image.spacing).round(1)))[-1]
        slices = np.moveaxis(channel, slice_axis, 0)
    stride = math.ceil(max(slices.shape[1:]) / _MAX_SIDE_LENGTH)
    slices = slices[:, ::stride, ::stride]
    slice_count = min(len(slices), _MAX_SLICE_COUNT, _MAX_SIDE_LENGTH**2 // slices[0].size)
    indices = ((np.arange(slice_count) + 0.5) * len(slices) / slice_count).astype(int)
    return slices[indices].astype(np.float32)


def _compute_channel_features(slices: np.ndarray) -> dict[str, float]:
    low, median, high = np.percentile(slices, _INTENSITY_PERCENTILES)
    features = {"intensity_low": low, "intensity_median": median, "intensity_high": high}
    slice_minima = slices.min(axis=_IN_PLANE_AXES)
    slice_maxima = slices.max(axis=_IN_PLANE_AXES)
    is_tiny = min(slices.shape[1:]) < _MIN_SIDE_LENGTH
    if is_tiny or not np.isfinite(slices).all() or (slice_minima == slice_maxima).all():
        return features

    blurred_scale_space = _compute_scale_space(_blur_slices(slices))
    blurred_features = _compute_spectrum_features(blurred_scale_space[0]) | _compute_edge_features(blurred_scale_space)
    features |= {f"blurred_{name}": value for name, value in blurred_features.items()}

    scale_space = _compute_scale_space(slices)
    standardized = scale_space[0]
    centre_weights = (np.outer(*map(np.hanning, slices.shape[1:])) ** 2).astype(np.float32)
    centre_weights /= centre_weights.mean()
    features |= _compute_spectrum_features(standardized)
    features |= _compute_edge_features(scale_space)
    features |= _compute_band_polarity_features(scale_space, centre_weights)

    minimum = slice_minima.min()
    maximum = slice_maxima.max()
    epsilon = 0.01 * (maximum - minimum)
    return features | {
        "polarity_skew": np.arcsinh((standardized**2 * standardized).mean()),
        "polarity_median": (2 * median - low - high) / (high - low + epsilon),
        "polarity_clipped": np.sqrt((slices == minimum).mean()) - np.sqrt((slices == maximum).mean()),
        "polarity_middle": (standardized * centre_weights).mean(),
        "polarity_tail": np.log((maximum - high + epsilon) / (low - minimum + epsilon)),
    }


def _blur_slices(slices: np.ndarray) -> np.ndarray:
    """Blur by one pixel. An integer image is rounded again, as in a saved file, unless that makes it constant."""
    blurred = ndimage.gaussian_filter(slices, 1, axes=_IN_PLANE_AXES)
    rounded = blurred.round()
    is_integer_image = (slices == slices.round()).all()
    return rounded if is_integer_image and np.ptp(rounded, axis=_IN_PLANE_AXES).any() else blurred


def _compute_scale_space(slices: np.ndarray) -> list[np.ndarray]:
    """Return the slices at mean 0 and standard deviation 1, followed by their blurs at `_SCALE_SPACE_SIGMAS`."""
    standardized = ((slices - slices.mean(dtype=float)) / slices.std(dtype=float)).astype(np.float32)
    blurs = [ndimage.gaussian_filter(standardized, sigma, axes=_IN_PLANE_AXES) for sigma in _SCALE_SPACE_SIGMAS]
    return [standardized, *blurs]


def _compute_spectrum_features(standardized: np.ndarray) -> dict[str, float]:
    """Return each band's mean log amplitude. Unlike Fourier's, the cosine transform adds no edge at the border."""
    power = (fft.dctn(standardized, axes=_IN_PLANE_AXES, norm="ortho") ** 2).mean(axis=0).ravel()
    axis_frequencies = [np.arange(size) / size for size in standardized.shape[1:]]
    band_indices = np.digitize(np.hypot(*np.ix_(*axis_frequencies)), _BAND_EDGES).ravel()
    log_amplitudes = np.log(power + 1e-12) / 2
    # Band 0, which holds the lowest frequencies, is dropped.
    band_means = np.bincount(band_indices, log_amplitudes)[1:] / np.bincount(band_indices)[1:]
    return {f"spectrum_{band}": value for band, value in enumerate(band_means, 1)}


def _compute_edge_features(scale_space: list[np.ndarray]) -> dict[str, float]:
    """Tell piecewise constant images, such as CT, from those with gradients and uniform noise, such as projections."""
    fine_detail = _compute_local_detail(scale_space, 0)
    coarse_detail = _compute_local_detail(scale_space, 2)
    detail_covariance = ((fine_detail - fine_detail.mean()) * coarse_detail).mean()
    features = {
        "structure_kurtosis": np.log(((scale_space[0] ** 2) ** 2).mean()),
        "structure_uneven": np.log(np.abs(fine_detail) / fine_detail.mean() + 0.05).std(),
        "structure_together": detail_covariance / (fine_detail.std() * coarse_detail.std() + 1e-12),
    }
    for scale in (1, 3):
        gradients = np.array(np.gradient(scale_space[scale], axis=_IN_PLANE_AXES))  # (direction, slice, x, y)
        magnitudes = np.hypot(*gradients)
        mean_directions = (gradients / (magnitudes + 1e-6)).mean(axis=(2, 3))
        features[f"structure_edges_{scale}"] = np.log(np.sqrt((magnitudes**2).mean()) / magnitudes.mean())
        features[f"structure_slope_{scale}"] = np.hypot(*mean_directions).mean()
    return features


def _compute_local_detail(scale_space: list[np.ndarray], scale: int) -> np.ndarray:
    """Return the local mean amplitude of the band-pass image between `scale` and the next."""
    amplitudes = np.abs(scale_space[scale] - scale_space[scale + 1])
    return ndimage.uniform_filter(amplitudes, _LOCAL_WINDOW_SIZE, axes=_IN_PLANE_AXES)


def _compute_band_polarity_features(scale_space: list[np.ndarray], centre_weights: np.ndarray) -> dict[str, float]:
    """Measure at each scale whether the detail is bright or dark, also centrally, and whether it is in bright areas."""
    features: dict[str, float] = {}
    for scale, (finer, coarser) in enumerate(itertools.pairwise(scale_space), 1):
        band = finer - coarser
        amplitudes = np.abs(band)
        mean_amplitude = amplitudes.mean()
        energy = band**2
        signed_energy = band * amplitudes
        central_energy = (energy * centre_weights).mean()
        features |= {
            f"polarity_most_{scale}": np.median(band) / mean_amplitude,
            f"polarity_peaks_{scale}": signed_energy.mean() / energy.mean(),
            f"polarity_middle_{scale}": (signed_energy * centre_weights).mean() / (central_energy + 1e-12),
            f"polarity_busy_{scale}": (np.log(amplitudes / mean_amplitude + 0.05) * scale_space[-1]).mean(),
        }
    return features
