"""The scores of each uncertainty method, from the tables that `sigmadice compare` writes."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from sigmadice.measures.endpoints import compute_endpoints
from sigmadice.stats.methods import METHODS
from sigmadice.stats.ranking import compute_aurc

UNCERTAINTY_COLUMNS = ("epistemic", "aleatoric", "epistemic_paper", "aleatoric_paper")
# A partial correlation with one covariate needs this many observations.
_MIN_OBSERVATION_COUNT = 4
# A variable whose norm falls to this fraction when the covariate is removed is collinear with the covariate.
_COLLINEARITY_TOLERANCE = 1e-9


def compute_correlation(
    first: ArrayLike, second: ArrayLike, use_ranks: bool = True, covariate: ArrayLike | None = None
) -> float:
    """Compute `r = x . y / (|x| |y|)` between two centred variables.

    Args:
        first: shape (observations,).
        second: shape (observations,).
        use_ranks: whether to correlate the ranks (Spearman) or the values (Pearson).
        covariate: shape (observations,), a covariate to regress out of both variables for a partial correlation.

    Returns:
        The correlation; NaN if a variable is constant, contains NaN, or is collinear with the covariate.
    """
    variables = np.array([first, second] if covariate is None else [first, second, covariate], float)
    if use_ranks:
        variables = stats.rankdata(variables, axis=1)
    variables = variables - variables.mean(axis=1, keepdims=True)
    original_norms = np.linalg.norm(variables[:2], axis=1)
    if covariate is not None and variables[2].any():
        centred_covariate = variables[2]
        projections = np.outer(variables @ centred_covariate, centred_covariate)
        variables = variables - projections / (centred_covariate @ centred_covariate)
    residual_norms = np.linalg.norm(variables[:2], axis=1)
    if not (residual_norms > _COLLINEARITY_TOLERANCE * original_norms).all():
        return np.nan
    return float(variables[0] @ variables[1] / residual_norms.prod())


def fill_missing_with_maximum(uncertainty: pd.Series) -> pd.Series:
    """Make missing scores rank as the most uncertain. A score is missing where every draw is empty.

    Args:
        uncertainty: one score per case or slice.

    Returns:
        A copy in which NaN is replaced by the next float above the maximum.
    """
    return uncertainty.fillna(np.nextafter(uncertainty.max(), np.inf))


def compute_method_scores(results: pd.DataFrame) -> pd.DataFrame:
    """Score each method and seed per class, and then average over the classes.

    Args:
        results: a comparison's results.csv, with one row per method, seed, case and class.

    Returns:
        One row per `method` and `seed`, with these columns:

        - `dice`, `miss_rate`: means over the cases whose label contains the class. `dice_all` is over all cases.
        - `aurc`, `aurc_volume`, `aurc_best`: the area under the risk-coverage curve of 1 - Dice, with the cases ranked
          by the method's confidence, by predicted volume, and by Dice itself.
        - The means of `ece`, `ged` and `UNCERTAINTY_COLUMNS`, where `results` has them.
        - `disagreement`: Spearman's correlation of `aleatoric` with `rater_disagreement`, controlling for volume.
    """
    rows = [
        {"method": method_name, "seed": seed, **_compute_class_scores(cases, METHODS[str(method_name)].confidence)}
        for (method_name, seed, _), cases in results.groupby(["method", "seed", "class"], sort=False)
    ]
    return pd.DataFrame(rows).groupby(["method", "seed"], sort=False).mean().reset_index()


def _compute_class_scores(cases: pd.DataFrame, confidence_column: str) -> dict[str, float]:
    endpoints = compute_endpoints(cases).iloc[0]
    risk = 1 - cases["dice"]
    scores = {
        "dice": endpoints["dice_mean"],
        "dice_all": cases["dice"].mean(),
        "miss_rate": endpoints["miss_rate"],
        "aurc": compute_aurc(cases[confidence_column], risk),
        "aurc_volume": compute_aurc(cases["volume"], risk),
        "aurc_best": compute_aurc(-risk, risk),
        **cases.filter(["ece", *UNCERTAINTY_COLUMNS]).mean(),
    }
    if "ged" in cases:
        scores["ged"] = cases["ged"].mean()
        rated_cases = cases.dropna(subset="rater_disagreement")
        if len(rated_cases) >= _MIN_OBSERVATION_COUNT:
            aleatoric = fill_missing_with_maximum(rated_cases["aleatoric"])
            scores["disagreement"] = compute_correlation(
                aleatoric, rated_cases["rater_disagreement"], covariate=rated_cases["volume"]
            )
    return scores


def compute_slice_correlations(slices: pd.DataFrame) -> pd.DataFrame:
    """Correlate Dice with each uncertainty score over the slices whose label contains the class (the paper's Table 1).

    Args:
        slices: a comparison's slices.csv.

    Returns:
        One row per method, seed, pass count, case and class that has at least four such slices. Each uncertainty score
        has the columns `<score>_pearson`, `<score>_spearman`, and `<score>_partial`, which is Spearman's correlation
        controlling for the label's area. `area_spearman` correlates Dice with the predicted area.
    """
    key_columns = ["method", "seed", "passes", "patient", "case", "class"]
    rows = []
    for key, case_slices in slices[slices["label_area"] > 0].groupby(key_columns, sort=False):
        if len(case_slices) < _MIN_OBSERVATION_COUNT:
            continue
        dice = case_slices["dice"]
        row = dict(zip(key_columns, key, strict=True)) | {"slices": len(case_slices)}
        for column in case_slices.filter(UNCERTAINTY_COLUMNS):
            uncertainty = fill_missing_with_maximum(case_slices[column])
            row[f"{column}_pearson"] = compute_correlation(uncertainty, dice, use_ranks=False)
            row[f"{column}_spearman"] = compute_correlation(uncertainty, dice)
            row[f"{column}_partial"] = compute_correlation(uncertainty, dice, covariate=case_slices["label_area"])
        row["area_spearman"] = compute_correlation(case_slices["area"], dice)
        rows.append(row)
    return pd.DataFrame(rows)


def average_by_patient(correlations: pd.DataFrame) -> pd.DataFrame:
    """Average each patient's correlations over their cases and classes.

    Args:
        correlations: the result of `compute_slice_correlations`.

    Returns:
        The means, indexed by `method`, `passes`, `seed` and `patient`.
    """
    values = correlations.drop(columns=["case", "class", "slices"])
    return values.groupby(["method", "passes", "seed", "patient"], sort=False).mean()
