"""Relate the benefit of a synthetic source to its distance from the patient images in feature space."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from sigmadice.stats.contrasts import MIN_PATIENT_COUNT, compute_t_quantile
from sigmadice.stats.interval import Interval
from sigmadice.stats.scores import StudyScores
from sigmadice.stats.subgroups import split_into_tertiles

# The limit on each side of a matrix of pairwise distances.
_MAX_IMAGE_COUNT = 2000
_NEIGHBOUR_COUNT = 5
# A feature whose standard deviation is below this fraction of its magnitude is constant.
_MIN_RELATIVE_SD = 1e-6


@dataclass(frozen=True)
class DistanceAnalysis:
    """One synthetic source, compared with the test images. The field names are keys of summary.json.

    Attributes:
        distance: the energy distance between the source and the test images.
        benefit: the source's mean gain in Dice over the baseline.
        by_third: the benefit for the nearest, the middle and the farthest third of the test cases.
        trend: the change in benefit from the nearest case to the farthest.
    """

    distance: Interval
    benefit: Interval
    by_third: list[Interval]
    trend: Interval


def estimate_energy_distance(
    patient_features: np.ndarray, patient_ids: np.ndarray, synthetic_features: np.ndarray
) -> Interval:
    """Estimate the energy distance, which is 0 if two distributions are equal, and positive otherwise.

        distance = 2 E|x - y| - E|x - x'| - E|y - y'|

    x and x' are images of different patients, and y and y' are different synthetic images. The variance is the
    U-statistic's to first order, with each patient as one cluster.

    Args:
        patient_features: shape (patient images, features).
        patient_ids: shape (patient images,).
        synthetic_features: shape (synthetic images, features).

    Returns:
        The distance with its t interval, clipped at 0.
    """
    synthetic_count = len(synthetic_features)
    is_other_patient = patient_ids[:, None] != patient_ids
    cross_distances = cdist(patient_features, synthetic_features)
    patient_distances = cdist(patient_features, patient_features) * is_other_patient
    # Each image's mean distance to the other images of its own side.
    within_patient = patient_distances.sum(axis=1) / is_other_patient.sum(axis=1)
    within_synthetic = cdist(synthetic_features, synthetic_features).sum(axis=1) / (synthetic_count - 1)
    distance = 2 * cross_distances.mean() - within_patient.mean() - within_synthetic.mean()

    image_influences = 2 * (cross_distances.mean(axis=1) - within_patient)
    centred_influences = pd.Series(image_influences - image_influences.mean())
    patient_influences = centred_influences.groupby(patient_ids).sum() / len(patient_features)
    patient_count = len(patient_influences)
    synthetic_influences = 2 * (cross_distances.mean(axis=0) - within_synthetic)
    variance = patient_count * patient_influences.var() + synthetic_influences.var(ddof=1) / synthetic_count
    half_width = compute_t_quantile(min(patient_count, synthetic_count) - 1) * np.sqrt(variance)
    return Interval(*np.maximum([distance, distance - half_width, distance + half_width], 0))


def analyse_distance(
    scores: StudyScores, weights: np.ndarray, patient_features: pd.DataFrame, synthetic_features: pd.DataFrame
) -> DistanceAnalysis | None:
    """Relate each test case's benefit from a source to the case's distance from that source.

    Each feature is divided by `sd * sqrt(feature count)`, where sd is its standard deviation over the test images. A
    case's distance is its mean Euclidean distance to the five nearest synthetic images.

    Args:
        scores: the test cases' scores.
        weights: shape (mixes,). A row's benefit is `weights @ dice`.
        patient_features: one row per patient image, indexed by case code, and one column per feature.
        synthetic_features: one row per image of the source, with the same columns.

    Returns:
        The analysis, or None if there are too few patients or synthetic images, or no complete feature that varies.
    """
    patient_ids = scores.rows.groupby("case")["patient"].first()
    patient_features = patient_features.loc[patient_features.index.intersection(patient_ids.index)]
    patient_ids = patient_ids[patient_features.index]
    is_varying = patient_features.std() > _MIN_RELATIVE_SD * patient_features.abs().mean()
    is_usable = is_varying & patient_features.notna().all() & synthetic_features.notna().all()
    if not is_usable.any() or patient_ids.nunique() < MIN_PATIENT_COUNT or len(synthetic_features) < _NEIGHBOUR_COUNT:
        return None

    scale = patient_features.loc[:, is_usable].std() * np.sqrt(is_usable.sum())
    synthetic_subset = synthetic_features.iloc[_select_evenly_spaced_indices(len(synthetic_features))]
    patient_points = (patient_features.loc[:, is_usable] / scale).to_numpy()
    synthetic_points = (synthetic_subset.loc[:, is_usable] / scale).to_numpy()
    case_distances = pd.Series(_compute_neighbour_distances(patient_points, synthetic_points), patient_features.index)
    distance_ranks = scores.rows["case"].map(case_distances.rank(pct=True))

    benefits = scores.dice.combine_mixes(weights[None])[0]
    tertiles = split_into_tertiles(distance_ranks).cat.codes.to_numpy()
    series = np.array([benefits, *(np.where(tertiles == tertile, benefits, np.nan) for tertile in range(3))])
    overall, *by_tertile = scores.dice.estimate_series(series, (weights**2).sum()).compute_intervals()

    subset = _select_evenly_spaced_indices(len(patient_points))
    return DistanceAnalysis(
        distance=estimate_energy_distance(patient_points[subset], patient_ids.to_numpy()[subset], synthetic_points),
        benefit=Interval(*overall),
        by_third=[Interval(*interval) for interval in by_tertile],
        trend=_estimate_trend(scores, distance_ranks, benefits),
    )


def _select_evenly_spaced_indices(image_count: int) -> np.ndarray:
    return np.linspace(0, image_count - 1, min(image_count, _MAX_IMAGE_COUNT)).astype(int)


def _compute_neighbour_distances(points: np.ndarray, reference_points: np.ndarray) -> np.ndarray:
    """Compute each point's mean distance to its nearest reference points, in blocks that limit the memory."""
    blocks = np.array_split(points, len(points) // _MAX_IMAGE_COUNT + 1)
    return np.concatenate(
        [np.sort(cdist(block, reference_points))[:, :_NEIGHBOUR_COUNT].mean(axis=1) for block in blocks]
    )


def _estimate_trend(scores: StudyScores, distance_ranks: pd.Series, benefits: np.ndarray) -> Interval:
    """Estimate the least-squares slope of `benefits` on `distance_ranks`, both of shape (rows,), within models.

    With both centred within each model, the slope is the mean over rows of `rank * benefit / mean(rank^2)`. Centring
    removes each model's own offset, so no pooled training variance is added.
    """
    pairs = pd.DataFrame({"rank": distance_ranks, "benefit": benefits}).dropna().reindex(scores.rows.index)
    centred = pairs - pairs.groupby(scores.layout.row_to_model).transform("mean")
    slope_terms = centred["rank"] * centred["benefit"] / (centred["rank"] ** 2).mean()
    estimate = scores.dice.estimate_series(slope_terms.to_numpy()[None], variance_multiple=0)
    return Interval(*estimate.compute_intervals()[0])
