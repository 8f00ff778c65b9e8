"""Verdicts from confidence intervals: "better", "worse", "equivalent" or "inconclusive"."""

from collections.abc import Collection

import numpy as np

from sigmadice.stats.endpoints import EndpointComparison
from sigmadice.stats.interval import Interval

# With one model per mix, the effect of the mix is confounded with the randomness of training.
MIN_MODEL_COUNT = 2


def compute_mix_verdicts(dice: EndpointComparison, margin: float) -> list[str]:
    """Compare each mix with the baseline, by the intervals (low, high) that hold for all mixes at once.

    The first rule that applies decides:

        model count < 2                     inconclusive
        -margin < low and high < margin     equivalent, even if the interval excludes 0
        low > 0                             better
        high < 0                            worse
        otherwise                           inconclusive

    Args:
        dice: the comparison of mean Dice.
        margin: the smallest difference in Dice that matters.

    Returns:
        One verdict per mix. The baseline's is "inconclusive".
    """
    _, low, high = dice.adjusted.T
    has_too_few_models = dice.difference_estimate.moments.model_count < MIN_MODEL_COUNT
    return np.select(
        [has_too_few_models, (low > -margin) & (high < margin), low > 0, high < 0],
        ["inconclusive", "equivalent", "better", "worse"],
        default="inconclusive",
    ).tolist()


def compute_scenario_verdict(verdicts: Collection[str]) -> str:
    """Combine the verdicts of a scenario's mixes.

    Args:
        verdicts: the mixes' verdicts.

    Returns:
        "better" if any mix is, because the user can choose that mix; else "worse" if any mix is; else "equivalent" if
        all mixes are; else "inconclusive".
    """
    for verdict in ("better", "worse", "inconclusive", "equivalent"):
        if verdict in verdicts:
            return verdict
    return "inconclusive"


def interpret_sigma_change(sigma_change: Interval, dice_change: Interval) -> str | None:
    """Describe a change in a standard deviation of Dice. A model that fails everywhere has a sigma of 0.

    Args:
        sigma_change: a mix's sigma minus the baseline's.
        dice_change: the same for mean Dice.

    Returns:
        A remark for the report, or None if the interval of `sigma_change` contains 0 or is missing.
    """
    if sigma_change.low > 0:
        return "higher"
    if sigma_change.high < 0:
        return "lower" if dice_change.estimate >= 0 else "lower, but so is Dice: no improvement"
    return None
