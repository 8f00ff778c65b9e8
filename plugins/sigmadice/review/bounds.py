"""The predicted quality of a mask and its bound, by split conformal prediction.

The *fitting* patients train a predictor of the loss, which runs from 0 (perfect) to 1 (worst). The other, *residual*
patients give a conformal quantile of the ratio between the observed and the predicted loss. A *row* is one class of
one case in results.csv.
"""

import numpy as np
import pandas as pd

from sigmadice.review.conformal import compute_conformal_quantile, get_required_patient_count
from sigmadice.review.metrics import Metric
from sigmadice.review.predictor import LossPredictor, fit_predictor
from sigmadice.review.stored_model import StoredModel

_MIN_FITTING_PATIENT_COUNT = 3
_MIN_FOLD_COUNT = 20
# Added to both losses of a ratio, so that it stays finite for a predicted loss near zero.
_LOSS_OFFSET = 0.01
# Keeps a loss that ties with the quantile inside the bound, whatever the rounding.
_ROUNDING_TOLERANCE = 1e-9
# The keys of `ConformalFactors.pools`.
_EMPTY_MASK_POOL = "empty masks"
_RARE_CLASS_POOL = "rare classes"


class LossEstimator(StoredModel):
    """The predictors of a metric's loss.

    Attributes:
        scale: The distance that has a loss of 0.5. It is 1 and unused for an overlap metric.
        filled: The predictor for non-empty masks.
        empty: The predictor for empty masks, which are either entirely right or entirely wrong.
    """

    scale: float
    filled: LossPredictor
    empty: LossPredictor

    def predict_losses(self, rows: pd.DataFrame) -> np.ndarray:
        """Predict the expected loss.

        Args:
            rows: Rows of results.csv.

        Returns:
            Losses in [0, 1], (row,).
        """
        return np.where(_has_empty_mask(rows), self.empty.predict(rows), self.filled.predict(rows))


class ConformalFactors(StoredModel):
    """The conformal quantiles of the ratio (loss + 0.01) / (predicted loss + 0.01).

    Empty masks have their own pool. Otherwise a class that is correctly absent from most images would reach the level
    with those rows alone, and its non-empty masks would have no guarantee.

    Attributes:
        classes: The factor for the non-empty masks of each class that has enough patients.
        pools: The factors for "empty masks" and for the remaining "rare classes", if they have enough patients.
    """

    classes: dict[str, float]
    pools: dict[str, float]

    def compute_loss_bounds(self, rows: pd.DataFrame, predicted_losses: np.ndarray) -> np.ndarray:
        """Compute the upper bound on each row's loss.

        Args:
            rows: Rows of results.csv.
            predicted_losses: Their predicted losses, (row,).

        Returns:
            Bounds in [0, 1], (row,). A row without a factor has the bound 1.
        """
        class_factors = rows["class"].map(self.classes).astype(float).fillna(self.pools.get(_RARE_CLASS_POOL, np.inf))
        factors = np.where(_has_empty_mask(rows), self.pools.get(_EMPTY_MASK_POOL, np.inf), class_factors)
        return np.clip(factors * (predicted_losses + _LOSS_OFFSET) - _LOSS_OFFSET + _ROUNDING_TOLERANCE, 0, 1)


class MetricBound(StoredModel):
    """The prediction and the bound of one metric.

    Attributes:
        estimator: The predictors of the loss, from the fitting patients.
        factors: The conformal factors, from the residual patients.
    """

    estimator: LossEstimator
    factors: ConformalFactors

    def compute_columns(self, rows: pd.DataFrame, metric: Metric) -> dict[str, np.ndarray]:
        """Compute the calibrated columns of results.csv.

        Args:
            rows: Rows of results.csv.
            metric: The metric that this bound was fitted for.

        Returns:
            `metric.predicted_column` and `metric.bound_column`, each (row,), in the metric's unit.
        """
        predicted_losses = self.estimator.predict_losses(rows)
        loss_bounds = self.factors.compute_loss_bounds(rows, predicted_losses)
        return {
            metric.predicted_column: metric.convert_from_loss(predicted_losses, self.estimator.scale),
            metric.bound_column: metric.convert_from_loss(loss_bounds, self.estimator.scale),
        }


def get_min_patient_count(level: float) -> int:
    """Get the number of patients that a calibration requires.

    Args:
        level: The probability with which a bound holds.

    Returns:
        The minimum of fitting and residual patients, plus one so that each residual patient can be held out.
    """
    return _MIN_FITTING_PATIENT_COUNT + get_required_patient_count(level) + 1


def choose_residual_patients(patients: pd.Series, level: float) -> np.ndarray:
    """Choose a seeded random half of the patients, or more if `level` requires it.

    Args:
        patients: The patient of each row.
        level: The probability with which a bound holds.

    Returns:
        Booleans, (row,), that are True for the rows of residual patients.
    """
    shuffled_patients = np.random.default_rng(0).permutation(sorted(set(patients)))
    residual_count = max(len(shuffled_patients) // 2, get_min_patient_count(level) - _MIN_FITTING_PATIENT_COUNT)
    return patients.isin(shuffled_patients[:residual_count]).to_numpy()


def fit_bound(fitting_rows: pd.DataFrame, residual_rows: pd.DataFrame, metric: Metric, level: float) -> MetricBound:
    """Fit the prediction and the bound of one metric.

    Args:
        fitting_rows: Labelled rows, which train the predictors.
        residual_rows: Labelled rows of other patients, which give the conformal factors.
        metric: The metric to bound.
        level: The probability with which the bound holds.

    Returns:
        The fitted bound.
    """
    estimator = _fit_estimator(fitting_rows, metric)
    losses = metric.convert_to_loss(metric.get_observed_values(residual_rows), estimator.scale)
    factors = _fit_factors(residual_rows, losses, estimator.predict_losses(residual_rows), level)
    return MetricBound(estimator=estimator, factors=factors)


def compute_held_out_bounds(
    estimator: LossEstimator, residual_rows: pd.DataFrame, metric: Metric, level: float
) -> np.ndarray:
    """Cross-validate the bound over 20 or more folds of patients.

    Args:
        estimator: The predictors, fitted on other patients.
        residual_rows: The labelled rows of the residual patients.
        metric: The metric to bound.
        level: The probability with which the bound holds.

    Returns:
        Each row's bound in the metric's unit, (row,), with the factors of the other folds.
    """
    predicted_losses = estimator.predict_losses(residual_rows)
    losses = metric.convert_to_loss(metric.get_observed_values(residual_rows), estimator.scale)
    fold_count = max(_MIN_FOLD_COUNT, get_required_patient_count(level) + 1)
    folds = pd.factorize(residual_rows["patient"], sort=True)[0] % fold_count
    loss_bounds = np.ones(len(residual_rows))
    for fold in np.unique(folds):
        is_held_out = folds == fold
        factors = _fit_factors(residual_rows[~is_held_out], losses[~is_held_out], predicted_losses[~is_held_out], level)
        loss_bounds[is_held_out] = factors.compute_loss_bounds(
            residual_rows[is_held_out], predicted_losses[is_held_out]
        )
    return metric.convert_from_loss(loss_bounds, estimator.scale)


def _has_empty_mask(rows: pd.DataFrame) -> np.ndarray:
    return (rows["volume"] == 0).to_numpy()


def _fit_estimator(rows: pd.DataFrame, metric: Metric) -> LossEstimator:
    values = metric.get_observed_values(rows)
    scale = 1.0
    if metric.is_distance and (values > 0).any():
        scale = float(np.median(values[values > 0]))
    losses = metric.convert_to_loss(values, scale)
    is_empty = _has_empty_mask(rows)
    return LossEstimator(
        scale=scale,
        filled=fit_predictor(rows[~is_empty], losses[~is_empty]),
        empty=fit_predictor(rows[is_empty], losses[is_empty]),
    )


def _fit_factors(
    rows: pd.DataFrame, losses: np.ndarray, predicted_losses: np.ndarray, level: float
) -> ConformalFactors:
    loss_ratios = (losses + _LOSS_OFFSET) / (predicted_losses + _LOSS_OFFSET)
    is_empty = _has_empty_mask(rows)
    patients = pd.factorize(rows["patient"])[0]

    def compute_finite_quantiles(indices_by_group: dict[str, np.ndarray]) -> dict[str, float]:
        quantiles = {
            name: compute_conformal_quantile(loss_ratios[indices], patients[indices], level)
            for name, indices in indices_by_group.items()
        }
        return {name: quantile for name, quantile in quantiles.items() if np.isfinite(quantile)}

    class_factors = compute_finite_quantiles(
        {str(name): indices[~is_empty[indices]] for name, indices in rows.groupby("class").indices.items()}
    )
    is_rare = ~is_empty & ~rows["class"].isin(class_factors).to_numpy()
    pool_factors = compute_finite_quantiles({_EMPTY_MASK_POOL: is_empty, _RARE_CLASS_POOL: is_rare})
    return ConformalFactors(classes=class_factors, pools=pool_factors)
