"""The size limits that the `capacity` setting puts on a plan."""

from typing import NamedTuple


class Budget(NamedTuple):
    """The limits of one capacity.

    Attributes:
        patch_voxel_count: the maximum in one patch, before it is rounded to the network's total stride.
        batch_voxel_count: the maximum in one batch, which has at least two patches.
        first_feature_count: the channel count of the finest level.
        max_feature_count: the channel count at which the doubling from level to level ends.
    """

    patch_voxel_count: int
    batch_voxel_count: int
    first_feature_count: int
    max_feature_count: int


# By capacity and spatial_dims.
_BUDGETS = {
    ("small", 2): Budget(128**2, 2**16, 8, 128),
    ("small", 3): Budget(80_000, 2**17, 16, 128),
    ("medium", 2): Budget(256**2, 2**19, 32, 512),
    ("medium", 3): Budget(80**3, 2**20, 32, 320),
    ("large", 2): Budget(512**2, 2**21, 32, 512),
    ("large", 3): Budget(128**3, 2**22, 32, 320),
}
# Attention takes several times the memory of a convolution, and the channel counts must be multiples of 12.
_SWINUNETR_BUDGETS = {
    ("small", 2): Budget(128**2, 2**16, 12, 192),
    ("small", 3): Budget(80_000, 2**17, 12, 192),
    ("medium", 2): Budget(256**2, 2**19, 24, 384),
    ("medium", 3): Budget(64**3, 2**19, 24, 384),
    ("large", 2): Budget(512**2, 2**20, 48, 768),
    ("large", 3): Budget(96**3, 2**21, 48, 768),
}
# Slightly under 8 and 24 GiB, since a card reports less than its nominal memory.
_MIN_MEMORY_BYTES = {"large": 22 * 2**30, "medium": 7 * 2**30}


def get_budget(capacity: str, spatial_dims: int, network_name: str) -> Budget:
    """Look up the limits of a plan.

    Args:
        capacity: "small", "medium" or "large".
        spatial_dims: 2 or 3.
        network_name: the network that the plan is for.

    Returns:
        The limits.
    """
    return (_SWINUNETR_BUDGETS if network_name == "swinunetr" else _BUDGETS)[capacity, spatial_dims]


def find_largest_capacity(memory_bytes: float) -> str:
    """Choose a capacity for a GPU.

    Args:
        memory_bytes: its total memory, or 0 for a CPU.

    Returns:
        "large", "medium" or "small".
    """
    return next((name for name, min_bytes in _MIN_MEMORY_BYTES.items() if memory_bytes >= min_bytes), "small")
