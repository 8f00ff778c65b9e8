"""The endpoints of each single model of a study, with confidence intervals."""

import numpy as np
import pandas as pd

from sigmadice.measures.endpoints import SCORE_BY_ENDPOINT
from sigmadice.stats.endpoints import estimate_endpoint
from sigmadice.stats.scores import StudyScores


def compute_model_endpoints(scores: StudyScores) -> pd.DataFrame:
    """Estimate every endpoint for each trained model. The model is fixed, so the intervals are over patients alone.

    Args:
        scores: the test cases' scores.

    Returns:
        One row per model, sorted by the integer codes `mix`, `split` and `seed`. `n_positive` and `n_negative` count
        its cases with a non-empty and an empty label. Each endpoint has the columns `<name>`, `<name>_low` and
        `<name>_high`, which are NaN if the study lacks its score.
    """
    mix_count = len(scores.mixes)
    tables = []
    for (split, seed), row_indices in scores.rows.groupby(["split", "seed"]).indices.items():
        layout = scores.layout.select_rows(row_indices)
        values = {score_name: array[:, row_indices] for score_name, array in scores.values.items()}
        columns = {
            "mix": np.arange(mix_count),
            "split": split,
            "seed": seed,
            "n_positive": np.isfinite(values["dice"]).sum(axis=1),
            "n_negative": np.isfinite(values["false_alarm"]).sum(axis=1) if "false_alarm" in values else 0,
        }
        for endpoint, score_name in SCORE_BY_ENDPOINT.items():
            if score_name in values:
                intervals = estimate_endpoint(endpoint, values[score_name], layout)
            else:
                intervals = np.full((mix_count, 3), np.nan)
            columns |= zip((endpoint, f"{endpoint}_low", f"{endpoint}_high"), intervals.T, strict=True)
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables).query("n_positive + n_negative > 0").sort_values(["mix", "split", "seed"])
