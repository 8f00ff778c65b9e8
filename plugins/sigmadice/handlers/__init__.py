"""Handlers for MONAI's engines."""

from sigmadice.handlers.averaging import WeightAveragingHandler
from sigmadice.handlers.curves import CurvesHandler
from sigmadice.handlers.uncertainty import UncertaintyHandler

__all__ = ["CurvesHandler", "UncertaintyHandler", "WeightAveragingHandler"]
