"""Whether more seeds can give an inconclusive scenario a verdict, and what limits it otherwise."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from sigmadice.stats.contrasts import MeanEstimate
from sigmadice.stats.endpoints import EndpointComparison
from sigmadice.stats.layout import divide_where_positive
from sigmadice.stats.scores import Mix
from sigmadice.stats.verdicts import MIN_MODEL_COUNT, compute_mix_verdicts, compute_scenario_verdict

# Seeds are added only while the last allowed seed would bring a verdict with at least this probability.
MIN_VERDICT_PROBABILITY = 0.1


def decompose_variance(estimate: MeanEstimate) -> dict[str, np.ndarray]:
    """Divide each series' variance by what would reduce it.

    Args:
        estimate: the differences from the baseline.

    Returns:
        `seeds`, `splits` and `patients`, each of shape (series,), whose sum is `estimate.variance`. `seeds` includes
        the variation of single cases between seeds. With one seed per split the parts cannot be told apart, and all
        of the variance counts as `seeds`.
    """
    moments = estimate.moments
    one_seed = divide_where_positive(estimate.training.seed + moments.between_seeds.from_patients, moments.split_count)
    seeds = np.minimum(one_seed * moments.seed_weight, estimate.variance)
    seeds = np.where(moments.between_seeds.df > 0, seeds, estimate.variance)
    splits = np.minimum(divide_where_positive(estimate.training.split, moments.split_count), estimate.variance - seeds)
    # The seeds' noise also makes a few splits differ by chance. One standard error of that counts as the seeds'.
    chance = np.minimum(splits, seeds * np.sqrt(divide_where_positive(2, moments.between_splits.df)))
    return {"seeds": seeds + chance, "splits": splits - chance, "patients": estimate.variance - seeds - splits}


def predict_verdict_probability(
    dice: EndpointComparison, mix_indices: Sequence[int], margin: float, seed_count: int
) -> float:
    """Predict whether a scenario would have a verdict if its inconclusive mixes had `seed_count` seeds in every split.

    If the further seeds remove the part r of a mix's variance, its estimate moves by N(0, r), and its interval narrows
    to the remaining variance. The scenario has a verdict if one interval then excludes 0, or if each either does or
    lies within the margin. The mixes are correlated, so the most and the least probable mix stand for these two events.

    Args:
        dice: the comparison of mean Dice.
        mix_indices: the scenario's inconclusive mixes.
        margin: the smallest difference in Dice that matters.
        seed_count: the number of seeds after the additions.

    Returns:
        The probability. It is 0 if there are too few test patients for an interval.
    """
    estimate = dice.difference_estimate
    difference, low, high = dice.adjusted[mix_indices].T
    if np.isnan(low).any():
        return 0.0
    if (estimate.moments.model_count[mix_indices] < MIN_MODEL_COUNT).any():
        return 1.0
    remaining_fraction = np.minimum(1 / (seed_count * estimate.moments.seed_weight[mix_indices]), 1)
    removed_variance = decompose_variance(estimate)["seeds"][mix_indices] * (1 - remaining_fraction)
    removed_fraction = divide_where_positive(removed_variance, estimate.variance[mix_indices])
    half_width = (high - low) / 2 * np.sqrt(1 - removed_fraction)
    shift_sd = np.sqrt(removed_variance) + np.finfo(float).eps

    def compute_probability_within(bound: np.ndarray) -> np.ndarray:
        return special.ndtr((bound - difference) / shift_sd) - special.ndtr((-bound - difference) / shift_sd)

    significant = 1 - compute_probability_within(half_width)
    equivalent = compute_probability_within(np.clip(margin - half_width, 0, half_width))
    return float(max(significant.max(), (significant + equivalent).min()))


def list_undecided_mixes(mixes: Sequence[Mix], dice: EndpointComparison, margin: float) -> dict[str, list[int]]:
    """List the inconclusive mixes of the inconclusive scenarios.

    Args:
        mixes: the study's mixes, with the baseline first.
        dice: their comparison of mean Dice.
        margin: the smallest difference in Dice that matters.

    Returns:
        Mix indices by scenario name.
    """
    verdicts = compute_mix_verdicts(dice, margin)
    indices_by_scenario: dict[str, list[int]] = {}
    for index in range(1, len(mixes)):
        indices_by_scenario.setdefault(mixes[index].scenario, []).append(index)
    return {
        scenario: [index for index in indices if verdicts[index] == "inconclusive"]
        for scenario, indices in indices_by_scenario.items()
        if compute_scenario_verdict([verdicts[index] for index in indices]) == "inconclusive"
    }


def select_mixes_for_another_seed(
    mixes: Sequence[Mix], dice: EndpointComparison, margin: float, max_seed_count: int
) -> list[int]:
    """Apply the sequential rule at one look.

    Args:
        mixes: the study's mixes, with the baseline first.
        dice: their comparison of mean Dice.
        margin: the smallest difference in Dice that matters.
        max_seed_count: the study's `max_seeds`.

    Returns:
        The indices of the inconclusive mixes with fewer seeds than that, in each inconclusive scenario that has at
        least `MIN_VERDICT_PROBABILITY` of a verdict by then.
    """
    seed_counts = np.rint(divide_where_positive(1, dice.difference_estimate.moments.seed_weight))
    return [
        index
        for indices in list_undecided_mixes(mixes, dice, margin).values()
        if predict_verdict_probability(dice, indices, margin, max_seed_count) >= MIN_VERDICT_PROBABILITY
        for index in indices
        if seed_counts[index] < max_seed_count
    ]
