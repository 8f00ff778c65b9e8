"""Uncertainty for medical image segmentation, as MONAI bundles and plugins."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sigmadice.estimation import estimate

__all__ = ["estimate"]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and `--help` and `report` do not need it.
    if name == "estimate":
        from sigmadice.estimation import estimate

        return estimate
    raise AttributeError(f"module 'sigmadice' has no attribute {name!r}")
