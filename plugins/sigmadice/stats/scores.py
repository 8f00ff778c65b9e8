"""A study's results as arrays, with one score per mix and row. A *row* is one case under one (split, seed)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from sigmadice.stats.contrasts import ScoreSeries
from sigmadice.stats.layout import StudyLayout
from sigmadice.stats.scenarios import DEFAULT_STRATEGY, get_scenario

ROW_COLUMNS = ["split", "seed", "patient", "case"]
SCORE_COLUMNS = ["dice", "missed", "false_alarm", "sigma_dice", "agreement", "dice_deterministic", "label_volume"]


class Mix(NamedTuple):
    """The training set D(p, q). The field names are keys of summary.json and columns of the tables.

    Attributes:
        p: the patient data, in % of the patient pool.
        q: the synthetic data, in % of the patient pool.
        source: the name of the synthetic source; empty if q is 0.
        strategy: how the training combined the two kinds of data; empty if q is 0.
    """

    p: float
    q: float
    source: str = ""
    strategy: str = ""

    @property
    def scenario(self) -> str:
        """One of "baseline", "limited", "addition", "replacement" and "other"."""
        return get_scenario(self.p, self.q)

    @property
    def name(self) -> str:
        """The name that reports show, such as "50 % patient + 50 % synthetic"."""
        parts = [(self.p, "patient"), (self.q, self.arm)]
        return " + ".join(f"{percent:g}\N{NO-BREAK SPACE}% {source}" for percent, source in parts if percent)

    @property
    def arm(self) -> str:
        """The source with its strategy, such as "fatty, balanced". The default strategy is not named."""
        return self.source if self.strategy in ("", DEFAULT_STRATEGY) else f"{self.source}, {self.strategy}"


@dataclass(frozen=True)
class StudyScores:
    """The scores of every mix, aligned by row.

    Attributes:
        mixes: the mixes, with the baseline first.
        rows: the integer codes `split`, `seed`, `patient` and `case` of each row.
        values: arrays of shape (mixes, rows) by score name, with NaN where a score is missing or does not apply.
    """

    mixes: Sequence[Mix]
    rows: pd.DataFrame
    values: dict[str, np.ndarray]

    @classmethod
    def from_table(cls, table: pd.DataFrame, mixes: Sequence[Mix]) -> Self:
        """Convert a long table to arrays, averaging each case's classes.

        Args:
            table: has the integer codes `mix` and `ROW_COLUMNS`, and the `SCORE_COLUMNS`.
            mixes: the mixes that the `mix` column indexes.

        Returns:
            The scores. Apart from `dice`, a score with no value in `table` is omitted.
        """
        row_groups = table.groupby(ROW_COLUMNS)
        rows = row_groups.size().index.to_frame(index=False)
        flat_indices = table["mix"].to_numpy() * len(rows) + row_groups.ngroup().to_numpy()
        score_names = [name for name in SCORE_COLUMNS if name == "dice" or table[name].notna().any()]
        means = table[score_names].groupby(flat_indices).mean().reindex(range(len(mixes) * len(rows)))
        return cls(mixes, rows, {name: means[name].to_numpy().reshape(len(mixes), len(rows)) for name in score_names})

    @cached_property
    def layout(self) -> StudyLayout:
        """The model and the patient of each row."""
        return StudyLayout.from_codes(*(self.rows[column].to_numpy() for column in ("split", "seed", "patient")))

    @cached_property
    def dice(self) -> ScoreSeries:
        """The Dice scores, with the methods that estimate their means and contrasts."""
        return ScoreSeries(self.values["dice"], self.layout)

    def average_by_case(self, score_name: str) -> pd.DataFrame:
        """Average a score over the models that scored each case.

        Args:
            score_name: a key of `values`.

        Returns:
            Shape (cases, mixes), indexed by case code.
        """
        return pd.DataFrame(self.values[score_name].T).groupby(self.rows["case"]).mean()

    def average_by_split(self, score_name: str) -> pd.DataFrame:
        """Average a score over cases, and then over each split's seeds.

        Args:
            score_name: a key of `values`.

        Returns:
            Shape (splits, mixes), indexed by split code.
        """
        model_means, _ = self.layout.compute_model_means(self.values[score_name])
        return pd.DataFrame(model_means.T).groupby(self.layout.model_to_split).mean()

    def compute_benefit_weights(self) -> dict[str, np.ndarray]:
        """Compute the contrast that defines each arm's benefit: the mean of its mixes minus the baseline.

        The mean is over the arm's addition mixes, which hold the patient data fixed. If it has none, the mean is
        over all its mixes.

        Returns:
            Weights of shape (mixes,) by `Mix.arm`: -1 for the baseline, and 1 / m for each of those m mixes.
        """
        is_addition = np.array([mix.scenario == "addition" for mix in self.mixes])
        weights_by_arm = {}
        for arm in dict.fromkeys(mix.arm for mix in self.mixes if mix.q):
            is_included = np.array([mix.arm == arm for mix in self.mixes])
            if (is_included & is_addition).any():
                is_included &= is_addition
            weights = is_included / is_included.sum()
            weights[0] -= 1
            weights_by_arm[arm] = weights
        return weights_by_arm
