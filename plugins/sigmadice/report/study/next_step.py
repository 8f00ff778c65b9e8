"""What an inconclusive scenario rules out, and the one step that can decide it with the data that the user has."""

import math
from typing import Any

import numpy as np

from sigmadice.stats.contrasts import MIN_PATIENT_COUNT
from sigmadice.stats.endpoints import EndpointComparison
from sigmadice.stats.sequential import decompose_variance, predict_verdict_probability
from sigmadice.stats.verdicts import MIN_MODEL_COUNT

MAX_ADVISED_SEED_COUNT = 10
MAX_ADVISED_FOLD_COUNT = 10
# More seeds are advised if they bring a verdict with at least this probability.
_MIN_ADVISED_PROBABILITY = 0.5
_BOUND_DIGITS = 3


def compute_excluded_changes(dice: EndpointComparison, mix_indices: list[int]) -> dict[str, float]:
    """Bound the change in mean Dice under all of a scenario's mixes at once.

    Args:
        dice: the comparison of mean Dice.
        mix_indices: the scenario's mixes.

    Returns:
        The largest `gain` and `loss` within their simultaneous intervals, both at least 0. NaN without an interval.
    """
    _, low, high = dice.adjusted[mix_indices].T
    return {"gain": float(np.maximum(high.max(), 0)), "loss": float(np.maximum(-low.min(), 0))}


def format_excluded_changes(bounds: dict[str, float]) -> str:
    """Describe a result of `compute_excluded_changes`.

    Args:
        bounds: the largest `gain` and `loss`.

    Returns:
        A sentence, with the bounds rounded up, or "" if they are NaN.
    """
    if math.isnan(bounds["gain"]):
        return ""
    scale = 10**_BOUND_DIGITS
    gain, loss = (math.ceil(bounds[name] * scale) / scale for name in ("gain", "loss"))
    return f"Any gain is under {gain:.{_BOUND_DIGITS}f}, and any loss under {loss:.{_BOUND_DIGITS}f}."


def recommend_next_step(
    dice: EndpointComparison, mix_indices: list[int], margin: float, settings: dict[str, Any]
) -> tuple[str, str]:
    """Recommend how to decide an inconclusive scenario.

    Args:
        dice: the comparison of mean Dice.
        mix_indices: the scenario's inconclusive mixes.
        margin: the smallest difference in Dice that matters.
        settings: the study's settings; empty for a table from other software.

    Returns:
        The limit, which is "design", "seeds", "splits" or "patients", and the recommendation as text.
    """
    moments = dice.difference_estimate.moments
    design = settings.get("design")
    if design in ("paper", "full") and not settings.get("test"):
        return "design", "Remove `splits` and set `design: cross_validation`, which tests every patient that you have."
    if (patient_count := moments.patient_count[mix_indices].min()) < MIN_PATIENT_COUNT:
        return "patients", (
            f"An interval needs {MIN_PATIENT_COUNT} test patients, and there are {patient_count}. "
            "Add labelled patients, or name another labelled data set under `test`."
        )
    seed_count = round(1 / moments.seed_weight[mix_indices].min())
    for advised_count in range(max(seed_count + 1, MIN_MODEL_COUNT), MAX_ADVISED_SEED_COUNT + 1):
        if predict_verdict_probability(dice, mix_indices, margin, advised_count) >= _MIN_ADVISED_PROBABILITY:
            if not design:
                return "seeds", f"Train {advised_count} seeds in every split, which will probably bring a verdict."
            keys = f"`max_seeds: {advised_count}`" + (" and `design: full`" if design == "paper" else "")
            return (
                "seeds",
                f"Set {keys} and run the study again. It keeps its models, and will probably reach a verdict.",
            )

    variances = {name: part[mix_indices].sum() for name, part in decompose_variance(dice.difference_estimate).items()}
    split_count = min(2 * int(moments.split_count[mix_indices].max()), MAX_ADVISED_FOLD_COUNT)
    if variances["splits"] > variances["patients"] and split_count > moments.split_count[mix_indices].max():
        change = f"Set `folds: {split_count}`" if design == "cross_validation" else f"Train on {split_count} splits"
        return "splits", f"{change}: the result depends most on which patients a model trained on."
    return "patients", (
        "Stop here, and report these bounds: more training is unlikely to bring a verdict. "
        "Only more labelled test patients would narrow them much, and those can come from elsewhere, under `test`."
    )
