"""The contrasts that a study tests beside each mix's difference from the baseline: trends over q, and strategies."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from sigmadice.stats.endpoints import ComparisonFamily
from sigmadice.stats.scores import Mix

# With one level beside the baseline, a slope would only repeat that level's difference.
_MIN_LEVEL_COUNT = 2


@dataclass(frozen=True)
class Contrast:
    """A weighted sum of the mixes' mean Dice.

    Attributes:
        labels: what it measures, as entries of its record in summary.json.
        weights: shape (mixes,). They sum to 0.
    """

    labels: dict[str, str]
    weights: np.ndarray


def create_comparison_family(mixes: Sequence[Mix], seed_counts: Sequence[int]) -> ComparisonFamily:
    """Collect all that a study may claim, so that its false claims together have the stated rate.

    Args:
        mixes: the study's mixes, with the baseline first.
        seed_counts: the number of seeds at each look that the study may take.

    Returns:
        A family with the contrasts of `list_trend_contrasts`, and then those of `list_strategy_contrasts`.
    """
    contrasts = [*list_trend_contrasts(mixes), *list_strategy_contrasts(mixes)]
    return ComparisonFamily([contrast.weights for contrast in contrasts], seed_counts)


def list_trend_contrasts(mixes: Sequence[Mix]) -> list[Contrast]:
    """List the least-squares slopes of Dice on q, per 100 points of q, through the baseline and a scenario's mixes.

    Args:
        mixes: the study's mixes, with the baseline first.

    Returns:
        A contrast for each `scenario` (addition or replacement), `source` and `strategy` that has two levels or more.
    """
    q = np.array([mix.q for mix in mixes])
    indices_by_line: dict[tuple[str, str, str], list[int]] = {}
    for index, mix in enumerate(mixes):
        if mix.scenario in ("addition", "replacement"):
            indices_by_line.setdefault((mix.scenario, mix.source, mix.strategy), [0]).append(index)
    contrasts = []
    for (scenario, source, strategy), indices in indices_by_line.items():
        if len(indices) > _MIN_LEVEL_COUNT:
            centred_q = q[indices] - q[indices].mean()
            weights = np.zeros(len(mixes))
            weights[indices] = 100 * centred_q / (centred_q**2).sum()
            contrasts.append(Contrast({"scenario": scenario, "source": source, "strategy": strategy}, weights))
    return contrasts


def list_strategy_contrasts(mixes: Sequence[Mix]) -> list[Contrast]:
    """List the differences between strategies, each averaged over the data that both strategies trained on.

    Args:
        mixes: the study's mixes.

    Returns:
        A contrast, `strategy` minus `reference`, for each pair of strategies that share a (p, q, source).
    """
    index_by_mix = {mix: index for index, mix in enumerate(mixes)}
    contrasts = []
    for reference, strategy in combinations(dict.fromkeys(mix.strategy for mix in mixes if mix.q), 2):
        weights = np.zeros(len(mixes))
        for mix, index in index_by_mix.items():
            reference_mix = mix._replace(strategy=reference)
            if mix.strategy == strategy and reference_mix in index_by_mix:
                weights[index] = 1
                weights[index_by_mix[reference_mix]] = -1
        if weights.any():
            contrasts.append(Contrast({"strategy": strategy, "reference": reference}, weights / (weights > 0).sum()))
    return contrasts
