"""Measuring whether two images share their fine texture, whatever their contrast, orientation and position.

Similar anatomy gives similar contours, but only a copy repeats the texture. So images are band-pass filtered and
divided by their local contrast, and regions that vary in only one direction, as contours do, are suppressed.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

# Pixels along each axis of a thumbnail, by the number of axes.
_THUMBNAIL_SIZES = {2: 64, 3: 48}
# An image with no more grey values than this is a drawing, and has no texture of its own.
_MAX_DRAWING_VALUE_COUNT = 4
_HIGH_PASS_ORDER = 3
_BORDER_WIDTH = 2
# Local contrast below this fraction of the image's own counts as flat.
_CONTRAST_FLOOR = 0.01
# Descriptors use a higher floor, so that noise added to a blank background does not decide them.
_DESCRIPTOR_CONTRAST_FLOOR = 1.0
_GRADIENT_SIGMA = 0.7
_SPECTRAL_ENVELOPE_SIGMA = 2.0
# In cycles per image, by the number of axes. It bounds the length of a descriptor.
_MAX_DESCRIPTOR_FREQUENCIES = {2: 24, 3: 12}
_MAX_SHIFT_FRACTION = 0.25
_ENERGY_SIGMA = 2.0
# A pixel loses weight where one texture's local energy exceeds the other's by more than this factor, or where either
# is below `_MIN_ENERGY`. An isotropic texture has an energy of about 0.6.
_MAX_ENERGY_RATIO = 3.0
_MIN_ENERGY = 0.03


class Band(NamedTuple):
    """A band-pass filter. Lengths are standard deviations of Gaussians, in pixels.

    Attributes:
        smoothing_sigma: of the low-pass filter.
        high_pass_sigma: of the blur that is subtracted.
        window_sigma: of the window in which local contrast and isotropy are measured.
        max_frequency: the highest frequency in a descriptor, in cycles per pixel.
    """

    smoothing_sigma: float
    high_pass_sigma: float
    window_sigma: float
    max_frequency: float


class Alignment(NamedTuple):
    """The result of `align_textures`.

    Attributes:
        reference_index: the reference that correlates best.
        orientation: the index of the flips and quarter turns that are applied to the query.
        shift: the query's translation after them, in pixels along each axis.
    """

    reference_index: int
    orientation: int
    shift: np.ndarray


def create_thumbnail(array: np.ndarray) -> np.ndarray:
    """Downsample an image for comparison.

    Args:
        array: (channel, x, y[, z]).

    Returns:
        The float32 sum of the standardised channels, with at most 64 pixels a side in 2D and 48 in 3D. It is all 0
        for a drawing.
    """
    shape = tuple(min(size, _THUMBNAIL_SIZES[array.ndim - 1]) for size in array.shape[1:])
    steps = (
        slice(None, None, size // thumbnail_size) for size, thumbnail_size in zip(array.shape[1:], shape, strict=True)
    )
    if len(np.unique(array[:, *steps])) <= _MAX_DRAWING_VALUE_COUNT:
        return np.zeros(shape, np.float32)
    channels = [_resize_array(channel, shape) for channel in array]
    standardised = [(channel - channel.mean()) / (channel.std() or 1) for channel in channels]
    return np.sum(standardised, axis=0).astype(np.float32)


def _apply_separable_filter(array: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Multiply each axis by its (output, input) matrix. On thumbnails this is several times faster than convolving."""
    # Each product consumes the first axis and appends the filtered one, so the axes end in their original order.
    for matrix in matrices:
        array = (array.reshape(len(array), -1).T @ matrix.T).reshape(*array.shape[1:], -1)
    return array


def _resize_array(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if array.shape == shape:
        return array
    return _apply_separable_filter(array, list(map(_get_resize_weights, array.shape, shape)))


@functools.lru_cache(maxsize=256)
def _get_resize_weights(input_size: int, output_size: int) -> np.ndarray:
    """Return the (output, input) matrix of linear interpolation, widened against aliasing when it shrinks."""
    scale = input_size / output_size
    centres = (np.arange(output_size) + 0.5) * scale - 0.5
    weights = np.maximum(1 - np.abs(np.arange(input_size) - centres[:, None]) / max(scale, 1), 0)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


@functools.lru_cache(maxsize=256)
def _get_gaussian_weights(size: int, sigma: float, derivative_order: int) -> np.ndarray:
    return ndimage.gaussian_filter1d(np.eye(size, dtype=np.float32), sigma, axis=0, order=derivative_order)


def _blur_array(array: np.ndarray, sigma: float, derivative_axis: int | None = None) -> np.ndarray:
    matrices = [
        _get_gaussian_weights(size, sigma, int(axis == derivative_axis)) for axis, size in enumerate(array.shape)
    ]
    return _apply_separable_filter(array, matrices)


def extract_features(thumbnail: np.ndarray, size: int, band: Band) -> tuple[np.ndarray, np.ndarray]:
    """Compute the texture and the spectral detail of one frequency band.

    Args:
        thumbnail: from `create_thumbnail`.
        size: the number of pixels a side to which it is resized first.
        band: the filter.

    Returns:
        The texture, without the outermost two pixels on each side: it has about unit local variance, and tends to 0
        where the image is flat or has a contour. And the Fourier magnitudes relative to their neighbours', centred on
        frequency 0, which shifts barely change.
    """
    filtered = _blur_array(_resize_array(thumbnail, (size,) * thumbnail.ndim), band.smoothing_sigma)
    for _ in range(_HIGH_PASS_ORDER):
        filtered -= _blur_array(filtered, band.high_pass_sigma)
    # Where the filters reach past the border, a smooth gradient would pass for texture.
    filtered = filtered[(slice(_BORDER_WIDTH, -_BORDER_WIDTH),) * filtered.ndim]
    variance = _blur_array(filtered**2, band.window_sigma)
    mean_variance = variance.mean()
    texture, descriptor_input = (
        filtered / np.sqrt(variance + (floor**2 * mean_variance + 1e-10))
        for floor in (_CONTRAST_FLOOR, _DESCRIPTOR_CONTRAST_FLOOR)
    )
    return texture * _compute_isotropy(texture, band.window_sigma), _compute_spectral_detail(descriptor_input, band)


def _compute_isotropy(texture: np.ndarray, sigma: float) -> np.ndarray:
    """Return n / (n - 1) * (1 - |T|² / tr(T)²) of the n x n structure tensor T: 0 at a contour, and 1 if isotropic."""
    gradients = [_blur_array(texture, _GRADIENT_SIGMA, axis) for axis in range(texture.ndim)]
    diagonal = [_blur_array(gradient**2, sigma) for gradient in gradients]
    off_diagonal = [_blur_array(first * second, sigma) for first, second in itertools.combinations(gradients, 2)]
    minor_sum = sum(
        first * second - product**2
        for (first, second), product in zip(itertools.combinations(diagonal, 2), off_diagonal, strict=True)
    )
    return np.asarray(2 * texture.ndim / (texture.ndim - 1) * minor_sum / (sum(diagonal) ** 2 + 1e-10))


def _compute_spectral_detail(array: np.ndarray, band: Band) -> np.ndarray:
    # No window is applied: it would remove the tissue at the border, which is most of a mammogram's.
    radius = min(int(band.max_frequency * len(array)), _MAX_DESCRIPTOR_FREQUENCIES[array.ndim])
    magnitudes = np.abs(fft.fftn(array).take(_get_central_indices(len(array), array.ndim, radius)))
    envelope = _blur_array(magnitudes, _SPECTRAL_ENVELOPE_SIGMA)
    # Weak frequencies hold mostly noise, so they get less weight.
    return (magnitudes - envelope) / (envelope + (envelope.mean() + 1e-10))


@functools.cache
def _get_central_indices(size: int, axis_count: int, radius: int) -> np.ndarray:
    """Return the flat indices of the offsets -radius to radius along each axis of a periodic array."""
    offsets = np.indices((2 * radius + 1,) * axis_count) - radius
    return np.ravel_multi_index(tuple(offsets), (size,) * axis_count, mode="wrap")


@functools.cache
def _get_orientations(axis_count: int) -> list[tuple[tuple[int, ...], tuple[slice, ...]]]:
    """Return each axis order and its flips: 8 in 2D and 48 in 3D. Orientation 2i + 1 is 2i with all axes flipped."""
    return [
        (axes, tuple(slice(None, None, sign * step) for step in (1, *steps)))
        for axes in itertools.permutations(range(axis_count))
        for steps in itertools.product((1, -1), repeat=axis_count - 1)
        for sign in (1, -1)
    ]


def _orient_array(array: np.ndarray, orientation: int) -> np.ndarray:
    axes, flips = _get_orientations(array.ndim)[orientation]
    return array.transpose(axes)[flips]


def compute_descriptors(detail: np.ndarray) -> np.ndarray:
    """Describe a texture for nearest-neighbour search.

    Args:
        detail: the spectral detail from `extract_features`.

    Returns:
        (orientation pair, frequency). Flipping all axes changes no Fourier magnitude, so row i describes both the
        orientations 2i and 2i + 1. Row 0 is that of the image as it is stored.
    """
    return detail.take(_get_descriptor_indices(len(detail), detail.ndim))


@functools.cache
def _get_descriptor_indices(size: int, axis_count: int) -> np.ndarray:
    """Select one of each pair of opposite frequencies in the inscribed ball, under each pair of orientations."""
    indices = np.arange(size**axis_count).reshape((size,) * axis_count)
    is_selected = (np.linalg.norm(np.indices(indices.shape) - size // 2, axis=0) <= size / 2) & (
        indices > indices.size // 2
    )
    orientations = range(0, len(_get_orientations(axis_count)), 2)
    return np.stack([_orient_array(indices, orientation)[is_selected] for orientation in orientations])


def align_textures(
    query: np.ndarray, references: np.ndarray, reference_indices: np.ndarray, orientation_pairs: np.ndarray
) -> Alignment:
    """Find the candidate, orientation and shift with the largest absolute cross-correlation.

    Args:
        query: a texture from `extract_features`.
        references: (reference, x, y[, z]) textures of the same shape.
        reference_indices: the reference of each candidate.
        orientation_pairs: each candidate's row of the query's `compute_descriptors`.

    Returns:
        The best alignment.
    """
    axes = tuple(range(-query.ndim, 0))
    candidates = references[reference_indices].astype(np.float32)
    norms = np.linalg.norm(candidates.reshape(len(candidates), -1), axis=1) + 1e-10
    spectra_by_pair = {
        pair: fft.rfftn([_orient_array(query, 2 * pair), _orient_array(query, 2 * pair + 1)], axes=axes).conj()
        for pair in set(orientation_pairs.tolist())
    }
    products = np.stack([spectra_by_pair[pair] for pair in orientation_pairs.tolist()])
    products *= fft.rfftn(candidates, axes=axes)[:, None]
    correlations = fft.irfftn(products, query.shape, axes, overwrite_x=True)
    max_shift = int(len(query) * _MAX_SHIFT_FRACTION)
    shift_indices = _get_central_indices(len(query), query.ndim, max_shift)
    peaks = np.abs(correlations.reshape(len(candidates), 2, -1).take(shift_indices.ravel(), axis=2))
    peaks /= norms[:, None, None]
    candidate, is_flipped, *position = np.unravel_index(peaks.argmax(), (len(candidates), 2, *shift_indices.shape))
    shift = _refine_shift(np.abs(correlations[candidate, is_flipped]), np.array(position) - max_shift)
    return Alignment(int(reference_indices[candidate]), int(2 * orientation_pairs[candidate] + is_flipped), shift)


def _refine_shift(correlation: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Add the fraction of a pixel: the vertex of a parabola through the peak at `shift` and its neighbours."""
    steps = np.eye(len(shift), dtype=int)
    before = correlation[tuple((shift - steps).T)]
    after = correlation[tuple((shift + steps).T)]
    fraction = (after - before) / np.maximum(2 * (2 * correlation[tuple(shift)] - before - after), 1e-10)
    return shift + fraction.clip(-0.5, 0.5)


def compare_textures(query: np.ndarray, references: np.ndarray, alignment: Alignment) -> tuple[float, float]:
    """Correlate two aligned textures where both have energy.

    Args:
        query: as for `align_textures`.
        references: as for `align_textures`.
        alignment: its result.

    Returns:
        The similarity, which is the absolute correlation from 0 to 1, and the number of independent pixels behind
        it. That number is low where the textured area is small or regular.
    """
    spectrum = fft.rfftn(_orient_array(query, alignment.orientation))
    aligned = fft.irfftn(ndimage.fourier_shift(spectrum, alignment.shift, len(query)), query.shape)
    # The Fourier shift is circular, so the pixels that wrapped around are excluded.
    overlap = tuple(slice(int(step), None) if step >= 0 else slice(int(step)) for step in np.round(alignment.shift))
    textures = np.stack([references[alignment.reference_index][overlap], aligned[overlap]], dtype=np.float32)
    energies = np.stack([_blur_array(texture**2, _ENERGY_SIGMA) for texture in textures])
    weights = np.minimum(energies.min(0) / np.maximum(energies.max(0) / _MAX_ENERGY_RATIO, _MIN_ENERGY), 1)
    textures *= weights
    norm = np.linalg.norm(textures[0]) * np.linalg.norm(textures[1])
    if norm < 1:
        return 0.0, 0.0
    similarity = min(float(abs(np.vdot(*textures)) / norm), 1.0)
    # Bartlett's formula: the number of independent pixels falls as both energies concentrate in space and frequency.
    powers = np.abs(fft.fftn(textures, query.shape, range(-query.ndim, 0))) ** 2
    area = min(_count_effective_elements(*energies * weights**2), float(np.sum(weights**2)))
    return similarity, area * _count_effective_elements(*powers) / query.size


def _count_effective_elements(first: np.ndarray, second: np.ndarray) -> float:
    """Return sum(first) * sum(second) / sum(first * second), which is the size of arrays that are constant."""
    return float(1 / np.vdot(first / first.sum(), second / second.sum()))
