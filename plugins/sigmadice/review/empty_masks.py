"""The conditions under which an empty mask is flagged for review."""

from collections.abc import Collection

import numpy as np
import pandas as pd


def get_empty_mask_reasons(results: pd.DataFrame, expected_classes: Collection[str]) -> pd.Series:
    """Get the reason for which each row's empty mask needs review.

    Args:
        results: Rows of results.csv, with `case`, `class`, `volume` and `found`.
        expected_classes: The classes that every case must have.

    Returns:
        The first reason that applies to each row. It is "" if the mask is not empty or the class is plausibly absent.
    """
    is_empty = results["volume"] == 0
    is_expected = results["class"].isin([str(name) for name in expected_classes])
    conditions = {
        "empty mask, but some passes found the class": is_empty & (results["found"] > 0),
        "empty mask for an expected class": is_empty & is_expected,
        "nothing was segmented": is_empty.groupby(results["case"]).transform("all"),
    }
    return pd.Series(np.select(list(conditions.values()), list(conditions), ""), index=results.index)
