"""The design of a study as index arrays: which patients each model scored. All mixes share one layout."""

from dataclasses import dataclass
from typing import Self

import numpy as np


def divide_where_positive(numerator: np.ndarray | float, denominator: np.ndarray, default: float = 0.0) -> np.ndarray:
    """Divide elementwise, with no warning for a denominator of 0.

    Args:
        numerator: an array or a number that broadcasts with `denominator`.
        denominator: an array.
        default: the result where `denominator` is not positive.

    Returns:
        `numerator / denominator` where `denominator > 0`, else `default`, in the broadcast shape.
    """
    quotient = np.full(np.broadcast(numerator, denominator).shape, default)
    return np.divide(numerator, denominator, out=quotient, where=denominator > 0)


def sum_by_group(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Sum the columns of `values` that belong to the same group.

    Args:
        values: shape (series, items).
        groups: shape (items,), each item's group index, from 0.

    Returns:
        Floats of shape (series, groups): `sums[s, g] = values[s, groups == g].sum()`.
    """
    series_count = len(values)
    group_count = groups.max(initial=-1) + 1
    flat_indices = groups + group_count * np.arange(series_count)[:, None]
    sums = np.bincount(flat_indices.ravel(), values.ravel(), series_count * group_count)
    return sums.reshape(series_count, group_count).astype(float, copy=False)


def _factorize_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Number the distinct pairs of two code arrays. Return each item's pair index, and each pair's two codes."""
    radix = second.max(initial=0) + 1
    pairs, pair_indices = np.unique(first.astype(np.int64) * radix + second, return_inverse=True)
    return pair_indices, pairs // radix, pairs % radix


@dataclass(frozen=True)
class StudyLayout:
    """Index arrays that map each level of a study's design to the next.

    A *model* is one (split, seed), which every mix trains once. A *row* is one (model, case), a *cell* is one
    (model, patient), and a *split-patient* is one (split, patient).

    Attributes:
        row_to_cell: shape (rows,).
        cell_to_model: shape (cells,).
        cell_to_split_patient: shape (cells,).
        model_to_split: shape (models,), with split codes.
        model_to_seed: shape (models,), with seed codes.
        split_patient_to_patient: shape (split-patients,), with patient codes.
    """

    row_to_cell: np.ndarray
    cell_to_model: np.ndarray
    cell_to_split_patient: np.ndarray
    model_to_split: np.ndarray
    model_to_seed: np.ndarray
    split_patient_to_patient: np.ndarray

    @classmethod
    def from_codes(cls, splits: np.ndarray, seeds: np.ndarray, patients: np.ndarray) -> Self:
        """Build the layout from each row's non-negative integer codes.

        Args:
            splits: shape (rows,).
            seeds: shape (rows,).
            patients: shape (rows,).

        Returns:
            The layout, with the models in order of (split, seed).
        """
        row_to_model, model_to_split, model_to_seed = _factorize_pairs(splits, seeds)
        row_to_cell, cell_to_model, cell_to_patient = _factorize_pairs(row_to_model, patients)
        cell_to_split = model_to_split[cell_to_model]
        cell_to_split_patient, _, split_patient_to_patient = _factorize_pairs(cell_to_split, cell_to_patient)
        return cls(
            row_to_cell, cell_to_model, cell_to_split_patient, model_to_split, model_to_seed, split_patient_to_patient
        )

    @property
    def row_to_model(self) -> np.ndarray:
        """Each row's model index, of shape (rows,)."""
        return self.cell_to_model[self.row_to_cell]

    def select_rows(self, row_indices: np.ndarray) -> Self:
        """Build the layout of a subset of the rows.

        Args:
            row_indices: shape (selected rows,).

        Returns:
            A layout with the same split, seed and patient codes. Its models and cells are renumbered.
        """
        cells = self.row_to_cell[row_indices]
        models = self.cell_to_model[cells]
        patients = self.split_patient_to_patient[self.cell_to_split_patient[cells]]
        return self.from_codes(self.model_to_split[models], self.model_to_seed[models], patients)

    def compute_model_means(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Average a score over each model's rows.

        Args:
            values: shape (series, rows), with NaN for a missing score.

        Returns:
            The means (NaN for a model with no score) and the numbers of scores, each of shape (series, models).
        """
        is_present = ~np.isnan(values)
        row_to_model = self.row_to_model
        counts = sum_by_group(is_present, row_to_model)
        sums = sum_by_group(np.where(is_present, values, 0), row_to_model)
        return divide_where_positive(sums, counts, np.nan), counts
