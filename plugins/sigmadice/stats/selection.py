"""Select the best mix on validation patients, and score that selection on test patients."""

from dataclasses import dataclass

import numpy as np

from sigmadice.stats.interval import Interval
from sigmadice.stats.scores import StudyScores

_BASELINE_INDEX = 0


@dataclass(frozen=True)
class MixSelection:
    """The mixes that the validation patients selected.

    Attributes:
        mix_index: the mix selected in the most splits. A tie goes to the higher validation Dice.
        mix_index_by_split: the selected mix, by split code.
        gain: the test Dice of each split's selected mix minus the baseline's, averaged over the splits.
    """

    mix_index: int
    mix_index_by_split: dict[int, int]
    gain: Interval


def select_mix(validation: StudyScores, test: StudyScores) -> MixSelection | None:
    """Select the mix with the highest mean validation Dice in each split.

    The candidates are the baseline and the mixes with synthetic data. Pooling the splits first would leak test data,
    because one split's validation patients are another's test patients.

    Args:
        validation: the validation cases' scores.
        test: the test cases' scores, with the same mixes and split codes.

    Returns:
        The selection, or None if no split has scores for both the baseline and another candidate.
    """
    candidates = [index for index, mix in enumerate(test.mixes) if mix.q or index == _BASELINE_INDEX]
    # Shape (splits, candidates).
    validation_dice = validation.average_by_split("dice").where(test.average_by_split("dice").notna())[candidates]
    validation_dice = validation_dice[validation_dice[_BASELINE_INDEX].notna() & (validation_dice.count(axis=1) > 1)]
    if validation_dice.empty:
        return None
    selected = validation_dice.idxmax(axis=1)
    validation_gains = validation_dice.sub(validation_dice[_BASELINE_INDEX], axis=0).mean()
    mix_index = max(selected, key=lambda index: ((selected == index).sum(), validation_gains[index]))

    row_to_mix = test.rows["split"].map(selected).fillna(-1).to_numpy(int)
    test_dice = test.values["dice"]
    selected_dice = test_dice[row_to_mix, np.arange(len(row_to_mix))]
    test_gains = np.where(row_to_mix < 0, np.nan, selected_dice - test_dice[_BASELINE_INDEX])
    # A difference has the training variance of two mixes, but none in a split that selected the baseline itself.
    variance_multiple = 2 * (selected != _BASELINE_INDEX).mean()
    gain = test.dice.estimate_series(test_gains[None], variance_multiple).compute_intervals()[0]
    return MixSelection(int(mix_index), selected.to_dict(), Interval(*gain))
