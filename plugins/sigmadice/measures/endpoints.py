"""The endpoints of a table of results: mean Dice, the two sigmas, the miss rate and the false alarm rate.

A row is *positive* if its label contains the class, and *negative* if its label is empty. A negative row has a Dice of
exactly 0 or 1, which would distort the mean and the standard deviation, so it counts only in the false alarm rate.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

# The per-row score that each endpoint summarises. sigma_data is a standard deviation, and the others are means.
SCORE_BY_ENDPOINT = {
    "dice_mean": "dice",
    "sigma_data": "dice",
    "sigma_case": "sigma_dice",
    "miss_rate": "missed",
    "false_alarm_rate": "false_alarm",
}


def extract_endpoint_scores(results: pd.DataFrame) -> pd.DataFrame:
    """Get each row's scores, with NaN where a score does not apply to the row.

    Args:
        results: one row per case and class, with the columns `label_volume` and `dice`, and optionally `sigma_dice`
            and `missed`. A row with no `label_volume` is unlabelled. A blank `missed` is taken as `dice == 0`.

    Returns:
        A table with the index of `results`. `dice`, `sigma_dice` and `missed` are given for positive rows.
        `false_alarm` is given for negative rows: 1 if the mask is not empty (`dice < 1`), else 0.
    """
    values = results.reindex(columns=["label_volume", "dice", "sigma_dice", "missed"]).astype(float)
    values["missed"] = values["missed"].fillna((values["dice"] == 0).astype(float))
    scores = values[["dice", "sigma_dice", "missed"]].where(values["label_volume"] > 0, axis=0)
    return scores.assign(false_alarm=(values["dice"] < 1).astype(float).where(values["label_volume"] == 0))


def compute_endpoints(results: pd.DataFrame, group_by: Sequence[str] = ("class",)) -> pd.DataFrame:
    """Compute the endpoints of each group of rows.

    Args:
        results: one row per case and class; see `extract_endpoint_scores`.
        group_by: the columns that define the groups. With none, all rows form one group.

    Returns:
        One row per group, in order of first appearance and indexed by `group_by`. An endpoint with too few rows is NaN.

        - `n_positive`, `n_negative`: the numbers of positive and negative rows.
        - `dice_mean`, `sigma_data`: the mean and the sample standard deviation of `dice` over the positive rows.
        - `sigma_case`, `miss_rate`: the means of `sigma_dice` and `missed` over the positive rows.
        - `false_alarm_rate`: the fraction of negative rows whose mask is not empty.
    """
    keys = [results[column] for column in group_by] or [pd.Series(np.zeros(len(results), int), results.index)]
    aggregations = {"n_positive": ("dice", "count"), "n_negative": ("false_alarm", "count")}
    for endpoint, score in SCORE_BY_ENDPOINT.items():
        aggregations[endpoint] = (score, "std" if endpoint == "sigma_data" else "mean")
    return extract_endpoint_scores(results).groupby(keys, sort=False).agg(**aggregations)
