"""The amount of patient data that would have given the same Dice as a mix's synthetic data."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from sigmadice.stats.interval import Interval
from sigmadice.stats.scores import StudyScores

# The learning curve is extrapolated to at most this multiple of the patient pool.
MAX_POOL_MULTIPLE = 4
# The bracket of the root search, in % of the patient pool.
_MIN_PERCENT = 0.01
_MAX_PERCENT = 100.0 * MAX_POOL_MULTIPLE
_BISECTION_STEP_COUNT = 14


@dataclass(frozen=True)
class PatientDataEquivalent:
    """The learning curve's slope, and the patient data that each mix's synthetic data is equivalent to.

    Attributes:
        slope: the gain in Dice from doubling the patient data.
        percent_by_mix: the equivalent amount in % of the patient pool, by mix index. A negative amount is a loss.
    """

    slope: Interval = Interval()
    percent_by_mix: dict[int, Interval] = field(default_factory=dict)


def estimate_patient_data_equivalent(scores: StudyScores) -> PatientDataEquivalent:
    """Convert each mix's gain in Dice to an amount of patient data, through the learning curve.

    The learning curve is the least-squares line of Dice on log2(p) through the mixes with no synthetic data. For a
    mix (p, q), the anchor is p if (p, 0) was trained, else 100, and `gain` is its Dice minus that of (anchor, 0):

        equivalent = anchor * 2^(gain / slope) - p

    The interval is Fieller's: all x for which the interval of `gain - x * slope` contains 0.

    Args:
        scores: the test cases' scores.

    Returns:
        The slope and the equivalents. Fieller's interval is bounded only if the slope is significantly positive, so
        otherwise there are no equivalents. A value beyond `MAX_POOL_MULTIPLE` patient pools is NaN.
    """
    mixes = scores.mixes
    curve_index_by_p = {mix.p: index for index, mix in enumerate(mixes) if not mix.q}
    if len(curve_index_by_p) < 2:
        return PatientDataEquivalent()
    curve_levels = list(curve_index_by_p)
    centred_log_levels = np.log2(curve_levels) - np.log2(curve_levels).mean()
    slope_weights = np.zeros(len(mixes))
    slope_weights[list(curve_index_by_p.values())] = centred_log_levels / (centred_log_levels**2).sum()
    slope = Interval(*scores.dice.estimate_contrasts(slope_weights[None]).compute_intervals()[0])
    synthetic_indices = [index for index, mix in enumerate(mixes) if mix.q]
    if not (slope.low > 0 and synthetic_indices):
        return PatientDataEquivalent(slope)

    p = np.array([mixes[index].p for index in synthetic_indices])
    anchors = np.where(np.isin(p, curve_levels), p, 100)
    identity = np.eye(len(mixes))
    gain_weights = identity[synthetic_indices] - identity[[curve_index_by_p[anchor] for anchor in anchors]]

    def estimate_excess_gain(percents: np.ndarray) -> np.ndarray:
        """Estimate each mix's Dice minus the curve's at `percents` (synthetic mixes,), as (synthetic mixes, 3)."""
        weights = gain_weights - np.log2(percents / anchors)[:, None] * slope_weights
        return scores.dice.estimate_contrasts(weights).compute_intervals()

    # The estimate and both bounds of the excess gain fall as the percentage rises, so each has one root.
    excess_at_limit = estimate_excess_gain(np.full(len(p), _MAX_PERCENT))
    roots = np.column_stack([_find_roots(estimate_excess_gain, column, len(p)) for column in range(3)])
    equivalents = np.where(excess_at_limit <= 0, roots - p[:, None], np.nan)
    has_interval = ~np.isnan(excess_at_limit).any(axis=1)
    percent_by_mix = {
        mix_index: Interval(*equivalents[row]) for row, mix_index in enumerate(synthetic_indices) if has_interval[row]
    }
    return PatientDataEquivalent(slope, percent_by_mix)


def _find_roots(decreasing_function: Callable[[np.ndarray], np.ndarray], column: int, root_count: int) -> np.ndarray:
    """Find the percentages (root_count,) at which one column of a function is 0, by bisection on a log scale."""
    low = np.full(root_count, _MIN_PERCENT)
    high = np.full(root_count, _MAX_PERCENT)
    for _ in range(_BISECTION_STEP_COUNT):
        middle = np.sqrt(low * high)
        is_root_above = decreasing_function(middle)[:, column] > 0
        low = np.where(is_root_above, middle, low)
        high = np.where(is_root_above, high, middle)
    return np.sqrt(low * high)
