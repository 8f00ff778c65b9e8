"""Variance components of Dice, as in a multi-reader multi-case study with seeds as the readers."""

import numpy as np
from scipy import special

from sigmadice.stats.layout import divide_where_positive
from sigmadice.stats.moments import compute_moments
from sigmadice.stats.multiplicity import CONFIDENCE_LEVEL
from sigmadice.stats.scores import StudyScores

# The rows of an analysis of variance table.
_CASE, _SEED, _INTERACTION = range(3)


def _compute_anova_table(dice: np.ndarray) -> np.ndarray:
    """Compute the two-way analysis of variance of one split, over the cases that every trained seed scored.

    Args:
        dice: shape (cases, seeds), with NaN for a missing score.

    Returns:
        Shape (3, 3). The rows are case, seed and interaction. The columns are the sum of squares, its degrees of
        freedom, and the coefficient of the row's own variance component in its expectation.
    """
    dice = dice[:, ~np.isnan(dice).all(axis=0)]
    dice = dice[~np.isnan(dice).any(axis=1)]
    case_count, seed_count = dice.shape
    if case_count < 2 or seed_count < 1:
        return np.zeros((3, 3))
    case_effects = dice.mean(axis=1, keepdims=True) - dice.mean()
    seed_effects = dice.mean(axis=0) - dice.mean()
    residuals = dice - dice.mean() - case_effects - seed_effects
    squares = [seed_count * (case_effects**2).sum(), case_count * (seed_effects**2).sum(), (residuals**2).sum()]
    df = np.array([case_count - 1, seed_count - 1, (case_count - 1) * (seed_count - 1)])
    return np.column_stack([squares, df, df * [seed_count, case_count, 1]])


def estimate_variance_components(scores: StudyScores) -> dict[str, np.ndarray]:
    """Estimate each mix's variance components of Dice by the method of moments.

        dice = mean + split + seed within split + case + seed_by_case

    Args:
        scores: the test cases' scores.

    Returns:
        `case`, `seed`, `seed_by_case`, `split` and `passes`, each of shape (mixes,). A negative estimate is given as
        0, and one that the design cannot identify as NaN. `passes` is the mean of `sigma_dice^2`: the variance of a
        single pass's Dice, which is no part of the delivered mask's variance.
    """
    dice = scores.values["dice"]
    anova_tables = np.zeros((len(dice), 3, 3))
    for _, split_rows in scores.rows.reset_index().groupby("split"):
        row_indices = split_rows.pivot(index="case", columns="seed", values="index").fillna(-1).to_numpy(int)
        anova_tables += [
            _compute_anova_table(np.where(row_indices < 0, np.nan, mix_dice[row_indices])) for mix_dice in dice
        ]
    squares, df, coefficients = anova_tables.T
    interaction = divide_where_positive(squares[_INTERACTION], df[_INTERACTION], np.nan)
    main_effects = np.maximum(divide_where_positive(squares - df * interaction, coefficients, np.nan), 0)

    moments = compute_moments(dice, scores.layout)
    between_splits = moments.between_splits
    between_seeds = moments.between_seeds
    seed_variance = between_seeds.total - between_seeds.from_patients
    split_variance = between_splits.total - between_splits.from_patients - moments.seed_weight * seed_variance
    is_split_identifiable = (between_splits.df > 0) & (between_seeds.df > 0)

    sigma_dice = scores.values.get("sigma_dice", np.full_like(dice, np.nan))
    return {
        "case": main_effects[_CASE],
        "seed": main_effects[_SEED],
        "seed_by_case": interaction,
        "split": np.where(is_split_identifiable, np.maximum(split_variance, 0), np.nan),
        "passes": compute_moments(sigma_dice**2, scores.layout).mean,
    }


def estimate_seed_sd(scores: StudyScores) -> np.ndarray:
    """Estimate the standard deviation of mean Dice between the seeds of one split.

    With S the sum of the seeds' squared deviations, the estimate is `sqrt(S / df)`. The bounds replace the divisor
    with the quantiles of the chi-squared distribution with `df` degrees of freedom.

    Args:
        scores: the test cases' scores.

    Returns:
        Shape (mixes, 3): estimate, low, high. They are NaN if no split has two seeds.
    """
    between_seeds = compute_moments(scores.values["dice"], scores.layout).between_seeds
    df = between_seeds.df
    upper_quantile = special.chdtri(df, (1 - CONFIDENCE_LEVEL) / 2)
    lower_quantile = special.chdtri(df, (1 + CONFIDENCE_LEVEL) / 2)
    divisors = np.array([df, upper_quantile, lower_quantile])
    return np.sqrt(divide_where_positive(between_seeds.total * df, divisors, np.nan)).T
