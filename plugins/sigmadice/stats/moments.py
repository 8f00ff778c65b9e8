"""The mean of a score over a study, and how much of its variance comes from patients, seeds and splits.

    score = mean + split + seed within split + patient terms

The patient terms may be correlated in any way within one patient, across cases, seeds and splits. The mean is taken
over cases, then seeds, then splits, so that a split with more seeds (the `paper` design's first) has no more weight.
A *series* is one score under one mix, or a weighted sum of mixes. `df` is degrees of freedom.
"""

from dataclasses import dataclass, replace

import numpy as np

from sigmadice.stats.layout import StudyLayout, divide_where_positive, sum_by_group

# When mean squares are pooled, each is capped at this multiple of their median.
_MAX_MEDIAN_MULTIPLE = 5
# The weight of a degree of freedom between seeds, against one between splits, in a series' own variance. With half,
# a mix that varies only between splits keeps its error rate in simulation.
_SEED_DF_WEIGHT = 0.5
# A leverage within this of 1 belongs to a model's only patient, whose residual is 0.
_LEVERAGE_TOLERANCE = 1e-12


@dataclass(frozen=True)
class MeanSquare:
    """The variance between the means of splits, or of seeds within a split. Every array has shape (series,).

    Attributes:
        total: the sum of the means' squared deviations, divided by `df`.
        from_patients: the part of `total` that the sampling of test patients explains.
        df: the degrees of freedom.
    """

    total: np.ndarray
    from_patients: np.ndarray
    df: np.ndarray

    def pool_across_mixes(self) -> "MeanSquare":
        """Estimate the mean square of a typical mix, from series that are the differences of consecutive mixes.

        A difference has twice the variance of one mix, so with m differences

            total = mean(min(total_i, 5 * median(total))) / 2
            df = sum(df_i) / (1 + (m - 1) / (2 m))

        The cap keeps a few unstable mixes from widening the intervals of the others. The divisor of `df` accounts
        for the correlation of -1/2 between consecutive differences.

        Returns:
            A mean square whose arrays have shape (1,). They are 0 if no series has degrees of freedom.
        """
        is_estimable = self.df > 0
        count = is_estimable.sum()
        if not count:
            return MeanSquare(total=np.zeros(1), from_patients=np.zeros(1), df=np.zeros(1))
        totals = self.total[is_estimable]
        capped_totals = np.minimum(totals, _MAX_MEDIAN_MULTIPLE * np.median(totals))
        return MeanSquare(
            total=capped_totals.mean(keepdims=True) / 2,
            from_patients=self.from_patients[is_estimable].mean(keepdims=True) / 2,
            df=self.df.sum(keepdims=True) / (1 + (count - 1) / (2 * count)),
        )


@dataclass(frozen=True)
class TrainingVariance:
    """The variance components of training. Arrays have shape (series,), or (1,) if all series share them.

    Attributes:
        seed: the variance between seeds within a split; 0 if the design cannot identify it.
        split: the variance between splits; 0 if the design cannot identify it.
        df: the degrees of freedom of their sum.
    """

    seed: np.ndarray
    split: np.ndarray
    df: np.ndarray


def estimate_training_variance(
    between_splits: MeanSquare, between_seeds: MeanSquare, seed_weight: np.ndarray
) -> TrainingVariance:
    """Estimate the variance components of training by the method of moments.

    With each mean square less its `from_patients`, this solves

        E[between_splits] = split + seed_weight * seed
        E[between_seeds] = seed

    If `split` comes out negative, it is 0, and the two estimates of `seed` are averaged. With one seed per split,
    `split` contains both components.

    Args:
        between_splits: the mean square of the splits' means.
        between_seeds: the mean square of the seeds' means within splits.
        seed_weight: shape (series,), the mean over splits of 1 / seed count.

    Returns:
        The components, each of shape (series,).
    """
    has_splits = between_splits.df > 0
    seed = np.maximum(between_seeds.total - between_seeds.from_patients, 0)
    split = np.where(has_splits, between_splits.total - between_splits.from_patients - seed_weight * seed, 0)
    seed = np.maximum(seed + divide_where_positive(np.minimum(split, 0), 2 * seed_weight), 0)
    split = np.maximum(split, 0)
    seed_fraction = divide_where_positive(seed_weight * seed, seed_weight * seed + split)
    combined_df = between_splits.df + seed_fraction * np.minimum(between_seeds.df, between_splits.df)
    return TrainingVariance(seed, split, np.where(has_splits, combined_df, between_seeds.df))


@dataclass(frozen=True)
class Moments:
    """The mean and the mean squares of each series. Arrays have shape (series,) unless stated.

    Attributes:
        mean: the mean over cases, then seeds, then splits; NaN for a series with no score.
        patient_variance: the variance of `mean` from sampling test patients, with the models fixed.
        patient_influences: shape (series, patients). Its Gram matrix is the covariance from sampling test patients.
        patient_df: the degrees of freedom of `patient_variance`.
        patient_count: the number of distinct patients that have a score.
        model_count: the number of models that have a score.
        split_count: the number of splits that have a score.
        seed_weight: the mean over splits of 1 / seed count.
        between_splits: the mean square of the splits' means.
        between_seeds: the mean square of the seeds' means within splits.
    """

    mean: np.ndarray
    patient_variance: np.ndarray
    patient_influences: np.ndarray
    patient_df: np.ndarray
    patient_count: np.ndarray
    model_count: np.ndarray
    split_count: np.ndarray
    seed_weight: np.ndarray
    between_splits: MeanSquare
    between_seeds: MeanSquare

    def compute_training_variance(self, components: TrainingVariance) -> np.ndarray:
        """Compute the variance that training adds to `mean`.

        Args:
            components: the variance components of training.

        Returns:
            `(split + seed_weight * seed) / split_count`, of shape (series,).
        """
        return divide_where_positive(components.split + self.seed_weight * components.seed, self.split_count)

    def estimate_own_training_variance(self, pooled: TrainingVariance) -> TrainingVariance:
        """Estimate each series' own components, which exceed the pooled ones if its training is less stable.

        The mean square between three splits is too noisy to show that alone. So where there are several splits and
        seeds, both mean squares are taken to be one multiple of what `pooled` predicts for them:

            multiple = mean of (mean square / predicted mean square), weighted by degrees of freedom

        Args:
            pooled: the components of a typical series.

        Returns:
            The components. Their `df` is at least 1.
        """
        splits = self.between_splits
        seeds = self.between_seeds
        predicted_splits = splits.from_patients + pooled.split + self.seed_weight * pooled.seed
        predicted_seeds = seeds.from_patients + pooled.seed
        is_combined = (splits.df > 0) & (seeds.df > 0) & (predicted_splits > 0) & (predicted_seeds > 0)
        weighted_ratios = splits.df * divide_where_positive(splits.total, predicted_splits)
        weighted_ratios += _SEED_DF_WEIGHT * seeds.df * divide_where_positive(seeds.total, predicted_seeds)
        multiple = divide_where_positive(weighted_ratios, splits.df + _SEED_DF_WEIGHT * seeds.df)
        own = estimate_training_variance(
            replace(splits, total=np.where(is_combined, multiple * predicted_splits, splits.total)),
            replace(seeds, total=np.where(is_combined, multiple * predicted_seeds, seeds.total)),
            self.seed_weight,
        )
        # An excess between two splits is mostly chance. Where the pooled variance has enough degrees of freedom to be
        # a reference, the excess gets at least the two degrees of freedom of three splits.
        has_reference = pooled.df > 2
        min_df = np.where(has_reference & (self.split_count > 1), 2, 1)
        combined_df = splits.df + np.minimum(seeds.df, splits.df + 1)
        return replace(own, df=np.maximum(np.where(is_combined & has_reference, combined_df, own.df), min_df))


def _create_mean_square(total_squares: np.ndarray, patient_squares: np.ndarray, df: np.ndarray) -> MeanSquare:
    """Divide two sums of squares, of shape (series,), by their degrees of freedom."""
    return MeanSquare(
        total=divide_where_positive(total_squares, df),
        from_patients=divide_where_positive(patient_squares, df),
        df=np.maximum(df, 0),
    )


def compute_moments(values: np.ndarray, layout: StudyLayout) -> Moments:
    """Compute each series' mean, its cluster-robust variance between patients, and the mean squares of training.

    A cell is one patient under one model. With n_c of the model's n cases, its leverage is h = n_c / n, and

        influence = sum over the cell's cases of (score - model mean) / (n * sqrt(1 - h))
        patient_variance = sum over patients of (sum over their cells of influence / seed count)^2 / split count^2

    The factor 1 / sqrt(1 - h) is Bell and McCaffrey's correction for a patient's effect on their own residual.

    Args:
        values: shape (series, rows), with NaN for a missing score.
        layout: the model and the patient of each row.

    Returns:
        The moments, each of shape (series,).
    """
    cell_to_model = layout.cell_to_model
    model_to_split = layout.model_to_split

    is_present = ~np.isnan(values)
    cell_sizes = sum_by_group(is_present, layout.row_to_cell)
    cell_sums = sum_by_group(np.where(is_present, values, 0), layout.row_to_cell)
    model_sizes = sum_by_group(cell_sizes, cell_to_model)
    model_means = divide_where_positive(sum_by_group(cell_sums, cell_to_model), model_sizes)
    seed_counts = sum_by_group(model_sizes > 0, model_to_split)
    split_means = divide_where_positive(sum_by_group(model_means, model_to_split), seed_counts)
    split_count = (seed_counts > 0).sum(axis=1)
    model_count = seed_counts.sum(axis=1)
    mean = divide_where_positive(split_means.sum(axis=1), split_count, np.nan)

    # These have shape (series, cells): the weight of a case within its model, and of a model within its split.
    case_weights = divide_where_positive(1, model_sizes)[:, cell_to_model]
    model_weights = divide_where_positive(1, seed_counts)[:, model_to_split[cell_to_model]]
    leverages = cell_sizes * case_weights
    residuals = (cell_sums - cell_sizes * model_means[:, cell_to_model]) * case_weights
    influences = divide_where_positive(residuals, np.sqrt(np.maximum(1 - leverages - _LEVERAGE_TOLERANCE, 0)))
    split_patient_influences = sum_by_group(influences * model_weights, layout.cell_to_split_patient)
    patient_influences = divide_where_positive(
        sum_by_group(split_patient_influences, layout.split_patient_to_patient), split_count[:, None]
    )
    patient_variance = (patient_influences**2).sum(axis=1)

    # Kish's effective number of equally weighted patients, less the fraction that estimating the split means uses.
    split_patient_weights = sum_by_group(leverages * model_weights, layout.cell_to_split_patient)
    patient_weights = sum_by_group(split_patient_weights, layout.split_patient_to_patient)
    effective_patient_count = divide_where_positive(split_count**2, (patient_weights**2).sum(axis=1))
    residual_fraction = 1 - divide_where_positive(split_count, (split_patient_weights > 0).sum(axis=1))

    split_deviations = np.where(seed_counts > 0, split_means - mean[:, None], 0)
    seed_deviations = np.where(model_sizes > 0, model_means - split_means[:, model_to_split], 0)
    influence_deviations = influences - split_patient_influences[:, layout.cell_to_split_patient]
    return Moments(
        mean=mean,
        patient_variance=patient_variance,
        patient_influences=patient_influences,
        patient_df=np.maximum(effective_patient_count * residual_fraction, 1),
        patient_count=(patient_weights > 0).sum(axis=1),
        model_count=model_count,
        split_count=split_count,
        seed_weight=divide_where_positive(divide_where_positive(1, seed_counts).sum(axis=1), split_count),
        between_splits=_create_mean_square(
            total_squares=(split_deviations**2).sum(axis=1),
            patient_squares=(split_patient_influences**2).sum(axis=1) - split_count * patient_variance,
            df=split_count - 1,
        ),
        between_seeds=_create_mean_square(
            total_squares=(seed_deviations**2).sum(axis=1),
            patient_squares=(influences * influence_deviations).sum(axis=1),
            df=model_count - split_count,
        ),
    )
