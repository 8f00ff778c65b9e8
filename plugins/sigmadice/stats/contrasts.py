"""Confidence intervals for a mix's mean, or any weighted sum of mixes, over patients, seeds and splits.

A *mix* is one training set of patient and synthetic images. A *row* is one test case under one (split, seed). A
*series* is one score under one mix, or a weighted sum of mixes. `df` is degrees of freedom.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from sigmadice.stats.layout import StudyLayout, divide_where_positive
from sigmadice.stats.moments import Moments, TrainingVariance, compute_moments, estimate_training_variance
from sigmadice.stats.multiplicity import CONFIDENCE_LEVEL

# With fewer test patients, an estimate is given without bounds.
MIN_PATIENT_COUNT = 10


def compute_t_quantile(df: np.ndarray | float, comparison_count: float = 1) -> np.ndarray:
    """Compute Student's two-sided critical value, with Bonferroni's correction.

    Args:
        df: the degrees of freedom, of any shape.
        comparison_count: the number of intervals that must hold at once.

    Returns:
        The quantile at `1 - (1 - CONFIDENCE_LEVEL) / (2 * comparison_count)`, in the shape of `df`.
    """
    return special.stdtrit(df, 1 - (1 - CONFIDENCE_LEVEL) / (2 * comparison_count))


@dataclass(frozen=True)
class MeanEstimate:
    """The mean of each series, with its variance.

    Attributes:
        moments: the means, counts and mean squares.
        training: the variance components of training that `variance` includes.
        variance: shape (series,), the variance of the mean from patients, seeds and splits together.
        df: shape (series,), the degrees of freedom of `variance`.
    """

    moments: Moments
    training: TrainingVariance
    variance: np.ndarray
    df: np.ndarray

    def compute_intervals(
        self, score_range: tuple[float, float] | None = None, min_patient_count: int = MIN_PATIENT_COUNT
    ) -> np.ndarray:
        """Compute each series' own confidence interval: `mean ± t * sqrt(variance)`.

        With a `score_range` (minimum, maximum), the bounds shift towards the long tail, as Wilson's do for a
        proportion: a sample that lacks the rare bad cases has both too good a mean and too small a variance. Their
        signed distances d from the mean then solve

            d^2 = t^2 * (variance + d * skew / patient_count),  skew = (maximum - mean) - (mean - minimum)

        Args:
            score_range: the limits of a bounded score, to which the bounds are also clipped.
            min_patient_count: with fewer patients, the bounds are NaN.

        Returns:
            Shape (series, 3): estimate, low, high.
        """
        mean = self.moments.mean
        t_squared = compute_t_quantile(self.df) ** 2
        if score_range is None:
            half_width = np.sqrt(t_squared * self.variance)
            return self._stack_intervals(mean - half_width, mean + half_width, min_patient_count)
        minimum, maximum = score_range
        shift = t_squared * divide_where_positive(maximum + minimum - 2 * mean, 2 * self.moments.patient_count)
        half_width = np.sqrt(shift**2 + t_squared * self.variance)
        low, high = np.clip([mean + shift - half_width, mean + shift + half_width], minimum, maximum)
        return self._stack_intervals(low, high, min_patient_count)

    def compute_simultaneous_intervals(
        self, comparison_count: float, min_patient_count: int = MIN_PATIENT_COUNT
    ) -> np.ndarray:
        """Compute intervals that hold all at once, on which verdicts are based: `mean ± t * sqrt(variance)`.

        Satterthwaite's degrees of freedom are too many when a few models agree by chance, so t has
        `min(df, training.df + 1)` of them.

        Args:
            comparison_count: the result of `compute_effective_comparison_count` for all that must hold.
            min_patient_count: with fewer patients, the bounds are NaN.

        Returns:
            Shape (series, 3): estimate, low, high.
        """
        mean = self.moments.mean
        df = np.where(self.training.df > 0, np.minimum(self.df, self.training.df + 1), self.df)
        half_width = compute_t_quantile(df, comparison_count) * np.sqrt(self.variance)
        return self._stack_intervals(mean - half_width, mean + half_width, min_patient_count)

    def compute_correlation(self, weights: np.ndarray) -> np.ndarray:
        """Estimate the correlation of series that are weighted sums of the mixes.

        The patients' part is estimated from their scores. The training's part has the correlation of the weights, as
        if the mixes' trainings were independent: 0.5 between two differences from the baseline.

        Args:
            weights: shape (series, mixes), the weights that gave each series.

        Returns:
            Shape (series, series). A series without variance is uncorrelated with all others.
        """
        moments = self.moments
        training_variance = np.maximum(self.variance - moments.patient_variance, 0)
        scales = np.sqrt(divide_where_positive(training_variance, (weights**2).sum(axis=1)))
        factors = np.hstack([moments.patient_influences, weights * scales[:, None]])
        factors = divide_where_positive(factors, np.sqrt(self.variance)[:, None])
        correlation = factors @ factors.T
        np.fill_diagonal(correlation, 1)
        return correlation

    def apply_rare_event_floor(self) -> "MeanEstimate":
        """Raise the variance of a difference of rates, so that observing no event does not rule events out.

        Returns:
            A copy with `variance >= 1 / patient_count^2`: the variance if one patient had the event under one mix.
        """
        floor = divide_where_positive(1, self.moments.patient_count**2)
        return replace(self, variance=np.maximum(self.variance, floor))

    def _stack_intervals(self, low: np.ndarray, high: np.ndarray, min_patient_count: int) -> np.ndarray:
        bounds = np.where(self.moments.patient_count >= min_patient_count, [low, high], np.nan)
        return np.column_stack([self.moments.mean, *bounds])


@dataclass(frozen=True)
class ScoreSeries:
    """One score under every mix.

    Attributes:
        values: shape (mixes, rows), with the baseline first, and NaN for a missing score.
        layout: the model and the patient of each row.
    """

    values: np.ndarray
    layout: StudyLayout

    @cached_property
    def pooled_training_variance(self) -> TrainingVariance:
        """The training variance of a typical mix, of shape (1,). One mix alone has too few models to estimate it."""
        moments = compute_moments(np.diff(self.values, axis=0), self.layout)
        scored_series_count = (moments.split_count > 0).sum(keepdims=True)
        seed_weight = divide_where_positive(moments.seed_weight.sum(keepdims=True), scored_series_count)
        return estimate_training_variance(
            moments.between_splits.pool_across_mixes(), moments.between_seeds.pool_across_mixes(), seed_weight
        )

    def select_rows(self, row_indices: np.ndarray) -> "ScoreSeries":
        """Select a subset of the rows.

        Args:
            row_indices: shape (selected rows,).

        Returns:
            The scores of shape (mixes, selected rows), with their layout.
        """
        return ScoreSeries(self.values[:, row_indices], self.layout.select_rows(row_indices))

    def combine_mixes(self, weights: np.ndarray) -> np.ndarray:
        """Compute weighted sums of the mixes, row by row.

        Args:
            weights: shape (series, mixes).

        Returns:
            `weights @ values`, of shape (series, rows). It is NaN where a mix with a non-zero weight has no score.
        """
        is_missing = np.isnan(self.values)
        is_incomplete = (weights != 0).astype(float) @ is_missing > 0
        return np.where(is_incomplete, np.nan, weights @ np.where(is_missing, 0, self.values))

    def estimate_means(self) -> MeanEstimate:
        """Estimate the mean of each mix.

        Returns:
            An estimate with one series per mix.
        """
        return self.estimate_series(self.values, variance_multiple=1)

    def estimate_differences(self) -> MeanEstimate:
        """Estimate the mean of each mix minus the baseline, paired by split, seed and case.

        Returns:
            An estimate with one series per mix. The first is the baseline minus itself, which is 0.
        """
        return self.estimate_series(self.values - self.values[0], variance_multiple=2)

    def estimate_contrasts(self, weights: np.ndarray) -> MeanEstimate:
        """Estimate the means of `weights @ values`.

        Args:
            weights: shape (series, mixes).

        Returns:
            An estimate with one series per row of `weights`.
        """
        return self.estimate_series(self.combine_mixes(weights), variance_multiple=(weights**2).sum(axis=1))

    def estimate_series(self, values: np.ndarray, variance_multiple: np.ndarray | float) -> MeanEstimate:
        """Estimate the mean of series that are derived from this score.

        Training contributes the pooled variance or the series' own (unpooled), whichever is larger:

            variance = patient + pooled + excess,  excess = max(unpooled - pooled, 0)

        The degrees of freedom are Satterthwaite's over these three parts. A small pooled estimate from few models
        does not show that the true value is small, so for this purpose it is raised by
        `inflation = (patient + pooled) / pooled_df`:

            df = (variance + inflation)^2
                 / (patient^2 / patient_df + (pooled + inflation)^2 / pooled_df + excess^2 / unpooled_df)

        Args:
            values: shape (series, rows), with NaN for a missing score.
            variance_multiple: a number or shape (series,): a series' training variance in units of one mix's. For a
                weighted sum of mixes, it is the sum of the squared weights.

        Returns:
            An estimate with one series per row of `values`.
        """
        moments = compute_moments(values, self.layout)
        per_mix = self.pooled_training_variance
        pooled = TrainingVariance(per_mix.seed * variance_multiple, per_mix.split * variance_multiple, per_mix.df)
        unpooled = moments.estimate_own_training_variance(pooled)
        pooled_variance = moments.compute_training_variance(pooled)
        excess_variance = np.maximum(moments.compute_training_variance(unpooled) - pooled_variance, 0)
        variance = moments.patient_variance + pooled_variance + excess_variance

        inflation = divide_where_positive(moments.patient_variance + pooled_variance, pooled.df)
        patient_term = moments.patient_variance**2 / moments.patient_df
        pooled_term = divide_where_positive((pooled_variance + inflation) ** 2, pooled.df)
        denominator = patient_term + (pooled_term + excess_variance**2 / unpooled.df)
        satterthwaite_df = divide_where_positive((variance + inflation) ** 2, denominator)

        has_excess = excess_variance > 0
        training = TrainingVariance(
            seed=np.where(has_excess, unpooled.seed, pooled.seed),
            split=np.where(has_excess, unpooled.split, pooled.split),
            df=pooled.df,
        )
        df = np.where(denominator > 0, satterthwaite_df, moments.patient_df)
        return MeanEstimate(moments, training, variance, df)
