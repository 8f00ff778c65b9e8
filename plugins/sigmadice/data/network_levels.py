"""The levels and patch shapes that MONAI's networks can have, which are fewer than our UNet's."""

from collections.abc import Sequence

import numpy as np

from sigmadice.errors import InputError

# The stride along each axis, for each level after the first.
Strides = tuple[tuple[int, ...], ...]

MAX_SEGRESNET_LEVEL_COUNT = 5
MIN_DYNUNET_LEVEL_COUNT = 3
SWINUNETR_FEATURE_FACTORS = (1, 1, 2, 4, 8, 16)
SWINUNETR_FEATURE_MULTIPLE = 12
_INSTANCE_NORM_NETWORKS = ("dynunet", "swinunetr")


def derive_features(network_name: str, features: Sequence[int], patch_shape: np.ndarray) -> list[int]:
    """Convert the channel counts that were planned for our UNet to the nearest that a network can have.

    Args:
        network_name: the network.
        features: the UNet's channel count at each level.
        patch_shape: the patch, in voxels.

    Returns:
        The network's channel count at each level.
    """
    if network_name == "segresnet":
        # It halves every axis at each level, so the shortest axis limits the depth.
        level_count = min(len(features), MAX_SEGRESNET_LEVEL_COUNT, max(int(patch_shape.min()).bit_length(), 2))
        return _compute_required_features(network_name, features[:level_count])
    if network_name == "dynunet" and len(features) < MIN_DYNUNET_LEVEL_COUNT:
        return [*features, 2 * features[-1]]
    return _compute_required_features(network_name, features)


def constrain_strides(network_name: str, features: Sequence[int], strides: Strides) -> Strides:
    """Check that a network can have some channel counts, and find its strides.

    Args:
        network_name: the network.
        features: the channel count of each level.
        strides: those that suit the patch and its spacing.

    Returns:
        `strides`, or 2 along every axis for a network that has no others.

    Raises:
        InputError: if the network cannot have `features`.
    """
    if network_name == "dynunet" and len(features) < MIN_DYNUNET_LEVEL_COUNT:
        raise InputError(f"features is {list(features)}, but dynunet needs at least {MIN_DYNUNET_LEVEL_COUNT} levels")
    if list(features) != (required_features := _compute_required_features(network_name, features)):
        raise InputError(
            f"features is {list(features)}, but the nearest that {network_name} has is {required_features}"
        )
    if network_name in ("segresnet", "swinunetr"):
        return ((2,) * len(strides[0]),) * len(strides)
    return strides


def round_patch_shape(network_name: str, patch_shape: np.ndarray, strides: Strides, is_fixed: bool) -> np.ndarray:
    """Round a patch to a shape that a network accepts.

    Args:
        network_name: the network.
        patch_shape: in voxels.
        strides: the network's.
        is_fixed: whether the user gave `patch_shape`, which is then never reduced.

    Returns:
        A multiple of the total stride. It is the next one, or the nearest for SwinUNETR, whose total stride of 32
        could otherwise multiply the voxel count by 8.
    """
    total_stride = np.prod(strides, axis=0)
    ratios = patch_shape / total_stride
    deepest_shape = np.rint(ratios) if network_name == "swinunetr" and not is_fixed else np.ceil(ratios - 1e-6)
    deepest_shape = deepest_shape.astype(int).clip(min=1)
    if network_name in _INSTANCE_NORM_NETWORKS and deepest_shape.prod() == 1:  # It cannot normalise one voxel.
        deepest_shape[np.argmax(ratios)] = 2
    return deepest_shape * total_stride


def _compute_required_features(network_name: str, features: Sequence[int]) -> list[int]:
    if network_name == "segresnet":
        return [features[0] * 2**level for level in range(len(features))]
    if network_name == "swinunetr":
        first_count = SWINUNETR_FEATURE_MULTIPLE * max(round(features[0] / SWINUNETR_FEATURE_MULTIPLE), 1)
        return [first_count * factor for factor in SWINUNETR_FEATURE_FACTORS]
    return list(features)
