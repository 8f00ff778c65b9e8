"""The allowance for many comparisons and repeated looks, from the correlation of their test statistics."""

import functools
from collections.abc import Sequence

import numpy as np
from scipy import special
from scipy.stats import qmc

CONFIDENCE_LEVEL = 0.95
_LOG2_DRAW_COUNT = 14
# Past this many statistics (comparisons times looks), the integration would be slow, and Bonferroni's bound is used.
_MAX_STATISTIC_COUNT = 512


def compute_effective_comparison_count(correlation: np.ndarray, seed_counts: Sequence[int] = ()) -> float:
    """Compute the number of comparisons for which Bonferroni's correction is exact for these correlated ones.

    With c the 95 % quantile of max |Z| over all comparisons and looks, for normal Z, it is `0.05 / P(|Z| > c)`. That
    generalises Dunnett's test and Pocock's boundary. The looks after m and n >= m seeds get the correlation
    sqrt(m / n). They also share their patients and splits, so the true one is higher, and the result conservative.

    Args:
        correlation: shape (comparisons, comparisons).
        seed_counts: the number of seeds at each look that the study may take. If empty, there is one look.

    Returns:
        A number from 1 to the number of comparisons times looks. It is integrated with a fixed Sobol sequence.
    """
    counts = np.array(seed_counts or [1])
    statistic_count = len(correlation) * len(counts)
    if not 1 < statistic_count <= _MAX_STATISTIC_COUNT:
        return max(statistic_count, 1)
    look_correlation = np.sqrt(np.minimum.outer(counts, counts) / np.maximum.outer(counts, counts))
    factor = np.kron(_compute_square_root(correlation), _compute_square_root(look_correlation))
    maxima = np.abs(factor.astype(np.float32) @ _create_normal_draws(statistic_count)).max(axis=0)
    tail_probability = 2 * special.ndtr(-float(np.quantile(maxima, CONFIDENCE_LEVEL)))
    return float(np.clip((1 - CONFIDENCE_LEVEL) / tail_probability, 1, statistic_count))


def _compute_square_root(correlation: np.ndarray) -> np.ndarray:
    """Return the symmetric square root of a correlation matrix, which may be singular."""
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    return eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)) @ eigenvectors.T


@functools.lru_cache(maxsize=2)
def _create_normal_draws(dimension_count: int) -> np.ndarray:
    """Return standard normal quasi-random numbers of shape (dimensions, draws)."""
    points = qmc.MultivariateNormalQMC(np.zeros(dimension_count), rng=0).random(2**_LOG2_DRAW_COUNT)
    return np.ascontiguousarray(points.T, np.float32)
