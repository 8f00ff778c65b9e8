"""MONAI transforms."""

from sigmadice.transforms.components import KeepLargestComponent, KeepLargestComponentd
from sigmadice.transforms.preprocess import Preprocess, Preprocessd
from sigmadice.transforms.uncertainty import Uncertainty, Uncertaintyd

__all__ = ["KeepLargestComponent", "KeepLargestComponentd", "Preprocess", "Preprocessd", "Uncertainty", "Uncertaintyd"]
