"""The compiled kernel that applies a group norm, a leaky ReLU and dropout to a channels-last tensor in one loop.

Torch traverses the memory once per step, and draws its dropout masks more slowly than it convolves.
"""

import logging
from collections.abc import Callable

import numba
import numpy as np
from numpy import float32, uint32

logger = logging.getLogger(__name__)

# Elements per block, before rounding up to whole vectors and voxels. A block stays in the first-level cache.
MIN_BLOCK_SIZE = 512
VECTOR_WIDTH = 16
# The arguments (weight, bias, group_count, eps) that disable the norm.
NO_NORM = (np.ones(0, np.float32), np.zeros(0, np.float32), 0, 0.0)
# The arguments (hash_keys, rate, scale) that disable dropout.
NO_DROPOUT: tuple[np.ndarray, float, float] = (np.zeros((0, 2), np.uint32), 0.0, 1.0)


def _compile_kernel(function: Callable) -> Callable:
    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError as error:  # There is no writable cache directory, as in a read-only container.
        logger.info("Compiling %s without a cache: %s", function.__name__, error)
        return numba.njit(nogil=True)(function)


@_compile_kernel
def _hash_bits(bits: uint32) -> uint32:
    """A bijection of 32 bits in which each input bit flips half of the output, with Chris Wellons's multipliers."""
    bits = uint32(uint32(bits ^ (bits >> 16)) * uint32(0x21F0AAAD))
    bits = uint32(uint32(bits ^ (bits >> 15)) * uint32(0x735A2D97))
    return uint32(bits ^ (bits >> 15))


@_compile_kernel
def apply_norm_activation_dropout(
    source: np.ndarray,
    target: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    group_count: int,
    eps: float,
    slope: float,
    hash_keys: np.ndarray,
    rate: float,
    scale: float,
) -> None:
    """Compute target = dropout(leaky_relu(group_norm(source))).

    Args:
        source: float32, (item, voxel x channel).
        target: The output, with the shape of `source`. It may be `source`.
        weight: The norm's weight, (channel,).
        bias: The norm's bias, (channel,).
        group_count: The norm's number of groups, or 0 for no norm.
        eps: The value that the norm adds to the variance.
        slope: The negative slope of the leaky ReLU.
        hash_keys: uint32, (item, 2), or empty for no dropout.
        rate: An element is dropped if the hash of its index and its item's keys is below `rate` x 2^32.
        scale: The factor of the elements that are kept.
    """
    block_unit = VECTOR_WIDTH * max(len(weight), 1)
    block_size = (MIN_BLOCK_SIZE + block_unit - 1) // block_unit * block_unit
    gain = np.ones(block_size, np.float32)
    offset = np.zeros(block_size, np.float32)
    activations = np.empty(block_size, np.float32)
    threshold = uint32(min(rate * 2.0**32, 2.0**32 - 1))
    negative_slope = float32(slope)
    kept_scale = float32(scale if rate < 1 else 0)
    for item in range(len(source)):
        if group_count:
            _compute_norm_coefficients(source[item], weight, bias, group_count, eps, gain, offset)
        for start in range(0, source.shape[1], block_size):
            source_block = source[item, start : start + block_size]
            target_block = target[item, start : start + block_size]
            # The separate buffer shows the compiler that reads and writes do not alias, so that it vectorizes.
            for index in range(len(source_block)):
                value = source_block[index] * gain[index] + offset[index]
                activations[index] = value if value > 0 else value * negative_slope
            if len(hash_keys):
                low_key = uint32(hash_keys[item, 0] + start)
                high_key = uint32(hash_keys[item, 1] + (start >> 32))
                for index in range(len(source_block)):
                    bits = _hash_bits(uint32(_hash_bits(uint32(low_key + uint32(index))) ^ high_key))
                    target_block[index] = activations[index] * (kept_scale if bits >= threshold else float32(0))
            else:
                for index in range(len(source_block)):
                    target_block[index] = activations[index]


@_compile_kernel
def _compute_norm_coefficients(
    values: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    group_count: int,
    eps: float,
    gain: np.ndarray,
    offset: np.ndarray,
) -> None:
    """Fill `gain` and `offset` so that block * gain + offset is the group norm of any block of one item's `values`."""
    block_size = len(gain)
    channel_count = len(weight)
    sums = np.zeros(block_size)
    square_sums = np.zeros(block_size)
    for start in range(0, len(values), block_size):
        block = values[start : start + block_size]
        for index in range(len(block)):
            value = np.float64(block[index])
            sums[index] += value
            square_sums[index] += value * value
    channels_per_group = channel_count // group_count
    inverse_group_size = group_count / len(values)
    for group in range(group_count):
        first_channel = group * channels_per_group
        mean = 0.0
        mean_square = 0.0
        for start in range(first_channel, block_size, channel_count):
            for index in range(start, start + channels_per_group):
                mean += sums[index] * inverse_group_size
                mean_square += square_sums[index] * inverse_group_size
        inverse_sd = 1 / np.sqrt(max(mean_square - mean * mean, 0.0) + eps)
        for channel in range(first_channel, first_channel + channels_per_group):
            for index in range(channel, block_size, channel_count):
                gain[index] = weight[channel] * inverse_sd
                offset[index] = bias[channel] - mean * weight[channel] * inverse_sd
