"""A regularised logistic regression from the label-free measures of a row of results.csv to its expected loss."""

import numpy as np
import pandas as pd
from scipy import optimize, special

from sigmadice.review.stored_model import StoredModel

PREDICTOR_COLUMNS = (
    "agreement",
    "found",
    "volume",
    "volume_sd",
    "soft_dice",
    "agreement_delivered",
    "confidence",
    "entropy_near",
    "boundary_sd",
    "surface",
    "components",
)
_OVERLAP_COLUMNS = ("agreement", "soft_dice", "agreement_delivered", "confidence")
_OVERLAP_RANGE = (0.005, 0.995)
_RELATIVE_SD_OFFSET = 0.01
_MIN_FEATURE_SD = 1e-6

# The prior: a non-empty mask is worse the more its draws differ, and that explains half of the loss's spread.
_PRIOR_WEIGHT_SIGNS = {"agreement": -1, "soft_dice": -1, "agreement_delivered": -1, "confidence": -1, "entropy_near": 1}
_PRIOR_CORRELATION = 0.5
# The strength of the prior, as an equivalent number of rows.
_PRIOR_ROW_COUNT = 40
_INTERCEPT_PENALTY = 0.01
_CLASS_OFFSET_PENALTY = 0.3
_MIN_SIGMOID_SLOPE = 0.01


class Term(StoredModel):
    """One feature's contribution to the logit: `weight * (clip(feature, low, high) - centre)`.

    Attributes:
        centre: The feature's mean over the fitting rows.
        weight: The regression coefficient.
        low: The feature's minimum over the fitting rows, less one standard deviation.
        high: Its maximum, plus one standard deviation.
    """

    centre: float
    weight: float
    low: float
    high: float


class LossPredictor(StoredModel):
    """The model `logit(expected loss) = intercept + offsets[class] + sum(terms)`.

    Attributes:
        intercept: The constant of the logit.
        offsets: The offset of each class. It is 0 for a class that the fitting rows did not have.
        terms: The term of each feature that varied over the fitting rows. A missing feature contributes 0.
    """

    intercept: float
    offsets: dict[str, float]
    terms: dict[str, Term]

    def predict(self, rows: pd.DataFrame) -> np.ndarray:
        """Predict the expected loss.

        Args:
            rows: Rows of results.csv.

        Returns:
            Losses in [0, 1], (row,).
        """
        features = _compute_features(rows)
        logits = self.intercept + rows["class"].map(self.offsets).astype(float).fillna(0).to_numpy()
        for name, term in self.terms.items():
            centred_values = features[name].clip(term.low, term.high) - term.centre
            logits = logits + term.weight * centred_values.fillna(0).to_numpy()
        return special.expit(logits)


def fit_predictor(rows: pd.DataFrame, losses: np.ndarray) -> LossPredictor:
    """Fit a logistic regression with an L2 penalty towards the prior weights.

    A few patients cannot determine nine correlated weights. Without the prior, the predictor would rank cases worse
    than agreement alone.

    Args:
        rows: Labelled rows of results.csv.
        losses: Their observed losses in [0, 1], (row,).

    Returns:
        The fitted predictor.
    """
    features = _compute_features(rows)
    features = features.loc[:, features.std() > _MIN_FEATURE_SD]
    means = features.mean()
    standard_deviations = features.std()
    design_matrix = ((features - means) / standard_deviations).fillna(0).to_numpy()
    class_indices, class_names = pd.factorize(rows["class"])

    # The parameter vector is the intercept, then the feature weights, then the class offsets.
    feature_count = design_matrix.shape[1]
    weight_slice = slice(1, 1 + feature_count)
    offset_slice = slice(1 + feature_count, None)
    prior = np.zeros(1 + feature_count + len(class_names))
    penalties = np.full_like(prior, _CLASS_OFFSET_PENALTY)
    penalties[0] = _INTERCEPT_PENALTY
    if feature_count:
        sigmoid_slope = max(losses.mean() * (1 - losses.mean()), _MIN_SIGMOID_SLOPE)
        penalties[weight_slice] = _PRIOR_ROW_COUNT * sigmoid_slope
        if (rows["volume"] > 0).any():
            signs = np.array([_PRIOR_WEIGHT_SIGNS.get(name, 0) for name in features])
            prior[weight_slice] = (
                _PRIOR_CORRELATION * losses.std() / sigmoid_slope * signs / max(np.abs(signs).sum(), 1)
            )

    def compute_objective_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        logits = parameters[0] + design_matrix @ parameters[weight_slice] + parameters[offset_slice][class_indices]
        cross_entropy = (np.logaddexp(0, logits) - losses * logits).sum()
        errors = special.expit(logits) - losses
        gradient = np.r_[errors.sum(), errors @ design_matrix, np.bincount(class_indices, errors, len(class_names))]
        penalty_gradient = penalties * (parameters - prior)
        return cross_entropy + penalty_gradient @ (parameters - prior) / 2, gradient + penalty_gradient

    parameters = optimize.minimize(compute_objective_and_gradient, prior, jac=True, method="L-BFGS-B").x
    terms = {
        name: Term(
            centre=means[name],
            weight=weight / standard_deviations[name],
            low=features[name].min() - standard_deviations[name],
            high=features[name].max() + standard_deviations[name],
        )
        for name, weight in zip(features, parameters[weight_slice], strict=True)
    }
    offsets = dict(zip(class_names, parameters[offset_slice], strict=True))
    return LossPredictor(intercept=parameters[0], offsets=offsets, terms=terms)


def _compute_features(rows: pd.DataFrame) -> pd.DataFrame:
    """Transform the measures to scales on which the loss's logit is roughly linear. Missing measures are NaN."""
    measures = rows.reindex(columns=PREDICTOR_COLUMNS).astype(float)
    volume = measures["volume"].where(measures["volume"] > 0)
    return pd.DataFrame(
        {
            **{name: special.logit(measures[name].clip(*_OVERLAP_RANGE)) for name in _OVERLAP_COLUMNS},
            "found": measures["found"],
            "entropy_near": measures["entropy_near"],
            "volume": np.log(volume),
            "volume_sd": np.log(measures["volume_sd"] / volume + _RELATIVE_SD_OFFSET),
            "components": np.log(measures["components"].clip(lower=1)),
        }
    )
