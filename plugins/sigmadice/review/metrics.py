"""The quality metrics that can be predicted and bounded, each as a loss from 0 (perfect) to 1 (worst)."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sigmadice.errors import InputError, format_unknown_name_error


@dataclass(frozen=True)
class Metric:
    """An overlap or a distance between a mask and its label. NaN stands for the worst value: an infinite distance.

    Attributes:
        name: The metric's column in results.csv.
        title: Its name in messages and reports.
        is_distance: True if lower is better. Otherwise the metric is an overlap in [0, 1].
    """

    name: str
    title: str
    is_distance: bool = False

    @property
    def predicted_column(self) -> str:
        """The column of results.csv with the predicted value."""
        return f"{self.name}_predicted"

    @property
    def bound_column(self) -> str:
        """The column of results.csv with the upper bound of a distance, or the lower bound of an overlap."""
        return f"{self.name}_upper" if self.is_distance else f"{self.name}_lower"

    def get_observed_values(self, rows: pd.DataFrame) -> np.ndarray:
        """Get the metric's values against the labels.

        Args:
            rows: Labelled rows of results.csv.

        Returns:
            Values, (row,). A distance is 0 if both mask and label are empty, and NaN if only one is.
        """
        values = rows[self.name].to_numpy(float)
        perfect_value = 0.0 if self.is_distance else 1.0
        return np.where(np.isnan(values) & (rows["dice"] == 1), perfect_value, values)

    def convert_to_loss(self, values: np.ndarray, scale: float) -> np.ndarray:
        """Convert values to losses: `1 - value` for an overlap, and `value / (value + scale)` for a distance.

        Args:
            values: Values of the metric.
            scale: The distance that has a loss of 0.5.

        Returns:
            Losses in [0, 1], with 1 for NaN.
        """
        losses = values / (values + scale) if self.is_distance else 1 - values
        return np.nan_to_num(losses, nan=1)

    def convert_from_loss(self, losses: np.ndarray, scale: float) -> np.ndarray:
        """Invert `convert_to_loss`.

        Args:
            losses: Losses in [0, 1].
            scale: The distance that has a loss of 0.5.

        Returns:
            Values of the metric. A distance is NaN for a loss of 1.
        """
        if self.is_distance:
            return scale * losses / np.where(losses < 1, 1 - losses, np.nan)
        return 1 - losses

    def is_acceptable(self, values: np.ndarray, limit: np.ndarray | float) -> np.ndarray:
        """Compare values with a limit. NaN is the worst value, on either side.

        Args:
            values: Values of the metric.
            limit: One limit, or one for each value.

        Returns:
            Booleans that are True where `values` are at least as good as `limit`.
        """
        is_within_limit = values <= limit if self.is_distance else values >= limit
        return is_within_limit | np.isnan(limit)

    def check_acceptable(self, acceptable: float | None) -> None:
        """Validate the setting `acceptable`.

        Args:
            acceptable: The worst value that needs no review, or None.

        Raises:
            InputError: If it is not a finite distance above 0, or an overlap in (0, 1].
        """
        if acceptable is None:
            return
        if self.is_distance and not 0 < acceptable < np.inf:
            raise InputError(f"the acceptable {self.title} must be a distance above 0, not {acceptable:g}")
        if not self.is_distance and not 0 < acceptable <= 1:
            raise InputError(f"the acceptable {self.title} must be above 0 and at most 1, not {acceptable:g}")


METRICS = {
    "dice": Metric("dice", "Dice"),
    "surface_dice": Metric("surface_dice", "surface Dice"),
    "hd95": Metric("hd95", "HD95", is_distance=True),
}


def get_metric(name: str) -> Metric:
    """Look up a metric.

    Args:
        name: A key of `METRICS`.

    Returns:
        The metric.

    Raises:
        InputError: If `name` is unknown.
    """
    if name not in METRICS:
        raise InputError(format_unknown_name_error("metric", name, METRICS))
    return METRICS[name]
