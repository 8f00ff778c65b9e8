"""An estimate with its confidence interval."""

from math import nan
from typing import NamedTuple


class Interval(NamedTuple):
    """An estimate with its confidence interval. NaN marks a value that cannot be given.

    Attributes:
        estimate: the point estimate.
        low: the lower confidence bound.
        high: the upper confidence bound.
    """

    estimate: float = nan
    low: float = nan
    high: float = nan
