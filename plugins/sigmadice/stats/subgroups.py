"""Results by subgroup and by lesion size, and the cases that are poor or uncertain under every mix."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sigmadice.stats.endpoints import estimate_endpoint
from sigmadice.stats.scores import StudyScores

_MAX_LEVEL_COUNT = 12
_MIN_SUBGROUP_PATIENT_COUNT = 3
_UNCERTAIN_QUANTILE = 0.75
_POOR_DICE_THRESHOLD = 0.5


@dataclass(frozen=True)
class SubgroupResult:
    """Mean Dice in one subgroup of the test cases. The last axis of each array is estimate, low, high.

    Attributes:
        column: the name of the grouping variable.
        level: the value, or range of values, that defines the subgroup.
        patient_count: the number of distinct patients in the subgroup.
        dice: shape (mixes, 3).
        difference: shape (mixes, 3), each mix minus the baseline; NaN for the baseline.
        benefit: shape (sources, 3), each synthetic source's mean gain over the baseline.
    """

    column: str
    level: str
    patient_count: int
    dice: np.ndarray
    difference: np.ndarray
    benefit: np.ndarray


def split_into_tertiles(values: pd.Series) -> pd.Series:
    """Group numbers at their 1/3 and 2/3 quantiles.

    Args:
        values: numbers, with NaN for a missing one.

    Returns:
        A categorical series with the same index. The categories are named "<minimum> to <maximum>", in ascending
        order. Ties can leave fewer than three.
    """
    boundaries = values.quantile([1 / 3, 2 / 3])
    tertiles = pd.Series(np.searchsorted(boundaries, values), values.index).where(values.notna())
    ranges = values.groupby(tertiles).agg(["min", "max"])
    names = {tertile: f"{minimum:.5g} to {maximum:.5g}" for tertile, minimum, maximum in ranges.itertuples()}
    return tertiles.map(names).astype(pd.CategoricalDtype(list(dict.fromkeys(names.values()))))


def _categorise_values(values: pd.Series) -> pd.Series | None:
    """Use the values as categories if they are few, else tertiles if they are numeric. A constant gives None."""
    numbers = pd.to_numeric(values, errors="coerce")
    is_numeric = numbers.count() == values.count()
    if values.nunique() > _MAX_LEVEL_COUNT:
        return split_into_tertiles(numbers) if is_numeric else None
    if values.nunique() < 2:
        return None
    sorted_index = (numbers if is_numeric else values).dropna().sort_values().index
    return values.astype(pd.CategoricalDtype(values[sorted_index].unique()))


def analyse_subgroups(scores: StudyScores, case_attributes: pd.DataFrame) -> Iterator[SubgroupResult]:
    """Estimate mean Dice and its differences within each subgroup.

    Args:
        scores: the test cases' scores.
        case_attributes: one column per grouping variable, indexed by case code.

    Yields:
        A result for each tertile of label volume, and then for each level of each variable. Subgroups with fewer than
        three patients are omitted.
    """
    groupings = {column: _categorise_values(values) for column, values in case_attributes.items()}
    if "label_volume" in scores.values:
        label_volumes = scores.average_by_case("label_volume").mean(axis=1)
        groupings = {"lesion size": split_into_tertiles(label_volumes)} | groupings
    benefit_weights = np.array(list(scores.compute_benefit_weights().values())).reshape(-1, len(scores.mixes))
    has_dice = ~np.isnan(scores.values["dice"]).all(axis=0)
    for column, categories in groupings.items():
        if categories is None:
            continue
        row_codes = categories.cat.codes.reindex(scores.rows["case"]).to_numpy()
        for code, level in enumerate(categories.cat.categories):
            row_indices = np.flatnonzero((row_codes == code) & has_dice)
            patient_count = scores.rows["patient"].iloc[row_indices].nunique()
            if patient_count < _MIN_SUBGROUP_PATIENT_COUNT:
                continue
            dice = scores.dice.select_rows(row_indices)
            difference = dice.estimate_differences().compute_intervals()
            difference[0] = np.nan
            yield SubgroupResult(
                column=column,
                level=level,
                patient_count=patient_count,
                dice=estimate_endpoint("dice_mean", dice.values, dice.layout),
                difference=difference,
                benefit=dice.estimate_contrasts(benefit_weights).compute_intervals(),
            )


def find_persistent_cases(scores: StudyScores) -> pd.DataFrame:
    """Find the cases that are uncertain, or poor, under every mix that scored them.

    With a case's scores averaged over a mix's models, it is `uncertain` if its `sigma_dice` is in that mix's top
    quartile, and `poor` if its Dice is below 0.5. Both are needed: a lesion missed in every pass has `sigma_dice` 0.

    Args:
        scores: the test cases' scores.

    Returns:
        The columns `uncertain`, `poor`, `baseline_dice`, `best_dice` and `least_sigma_dice`, indexed by case code and
        sorted by ascending `best_dice`.
    """
    dice = scores.average_by_case("dice")
    sigma_dice = scores.average_by_case("sigma_dice") if "sigma_dice" in scores.values else dice * np.nan
    cases = pd.DataFrame(
        {
            "uncertain": sigma_dice.rank(pct=True).min(axis=1) > _UNCERTAIN_QUANTILE,
            "poor": dice.max(axis=1) < _POOR_DICE_THRESHOLD,
            "baseline_dice": dice[0],
            "best_dice": dice.max(axis=1),
            "least_sigma_dice": sigma_dice.min(axis=1),
        }
    )
    return cases[cases["uncertain"] | cases["poor"]].sort_values("best_dice", kind="stable")
