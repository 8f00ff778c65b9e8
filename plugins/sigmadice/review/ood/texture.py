"""Tests of one channel's texture against reference images: blurred, inverted, or otherwise different.

Throughout, `features` has one row per image and one channel's columns of inputs.csv, without the channel's suffix.
"""

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from sigmadice.review.ood.thresholds import fit_upper_threshold
from sigmadice.review.stored_model import StoredModel

# The false positive rate of each test. The sum overstates the total: the tests overlap, and some limits have a minimum.
FALSE_POSITIVE_RATES = {
    "slight blur": 0.026,
    "medium blur": 0.001,
    "strong blur": 0.001,
    "inverted": 0.01,
    "different": 0.016,
}
_BLUR_TESTS = ["slight blur", "medium blur", "strong blur"]
# The minimum distance of a blur limit from the median score. Each test's kind of blur adds 1 to 2 to its score.
_MIN_BLUR_MARGIN = 0.5
_FOLD_COUNT = 10
_RIDGE_PENALTY = 3.0
_NEIGHBOUR_COUNT = 3
_MAX_EXAMPLE_COUNT = 300


class TextureModel(StoredModel):
    """The texture of one channel of the reference images.

    Attributes:
        blur: The weights of a linear discriminant between the images and their blurred copies.
        inversion: The weights of a linear discriminant between the images and their negatives.
        spread: The standard deviation of each texture coordinate, plus 0.01.
        examples: The texture coordinates of up to 300 images, divided by `spread`, (image, coordinate).
    """

    blur: list[float]
    inversion: list[float]
    spread: list[float]
    examples: list[list[float]]

    def compute_scores(self, features: pd.DataFrame) -> pd.DataFrame:
        """Score images with every test.

        A strong blur leaves only rounding noise in the high-frequency bands, where the spectrum is then flat again,
        so its test uses the low-frequency bands.

        Args:
            features: The images' features.

        Returns:
            One row per image and one column per test. Higher is more unusual.
        """
        distances = cdist(_compute_texture_coordinates(features) / self.spread, self.examples)
        neighbour_distances = np.sort(distances)[:, :_NEIGHBOUR_COUNT]
        return pd.DataFrame(
            {
                "slight blur": _compute_sharpness_features(features) @ self.blur,
                "medium blur": (features["spectrum_2"] + features["spectrum_3"]) / 2 - features["spectrum_5"],
                "strong blur": features["spectrum_1"] - features["spectrum_3"],
                "inverted": features.filter(like="polarity_") @ self.inversion,
                "different": np.log(neighbour_distances.mean(axis=1) + 0.5),
            }
        )


def compute_intensity_magnitude(features: pd.DataFrame) -> pd.Series:
    """Compute the scale of each image's intensities.

    Args:
        features: The images' features.

    Returns:
        `max(|intensity_low|, |intensity_high|)`, at least 1e-12.
    """
    return features[["intensity_low", "intensity_high"]].abs().max(axis=1).clip(lower=1e-12)


def fit_texture(features: pd.DataFrame) -> TextureModel:
    """Fit the texture model of one channel.

    Args:
        features: The reference images' features.

    Returns:
        The model.
    """
    polarities = features.filter(like="polarity_").to_numpy()
    coordinates = _compute_texture_coordinates(features)
    spread = coordinates.std(axis=0, ddof=1) + 0.01
    examples = np.random.default_rng(0).permutation(coordinates / spread)[:_MAX_EXAMPLE_COUNT].round(2)
    return TextureModel(
        blur=_fit_discriminant(
            _compute_sharpness_features(features), _compute_sharpness_features(features, "blurred_")
        ),
        # Inverting an image negates its polarity features, so no inverted images are needed.
        inversion=_fit_discriminant(polarities, -polarities),
        spread=spread.tolist(),
        examples=examples.tolist(),
    )


def compute_held_out_scores(features: pd.DataFrame, patients: pd.Series) -> pd.DataFrame:
    """Cross-validate the scores, so that they are distributed like those of new images.

    Args:
        features: The reference images' features.
        patients: The patient of each image.

    Returns:
        Each image's scores under a model of the other folds of patients, with one column per test.
    """
    folds = pd.factorize(patients, sort=True)[0] % _FOLD_COUNT
    fold_scores = [
        fit_texture(features[folds != fold]).compute_scores(features[folds == fold]) for fold in np.unique(folds)
    ]
    return pd.concat(fold_scores).loc[features.index]


def fit_thresholds(scores: pd.DataFrame, patient_count: int, rate_share: float, is_trusted: bool) -> dict[str, float]:
    """Fit the upper limit of each test's score.

    Args:
        scores: The reference images' scores from `compute_held_out_scores`.
        patient_count: The number of patients that the images are from.
        rate_share: This channel's share of each test's false positive rate.
        is_trusted: True if all reference images are in distribution.

    Returns:
        The limit of each test.
    """
    limits = {
        name: fit_upper_threshold(scores[name].to_numpy(), patient_count, rate_share * rate, is_trusted)
        for name, rate in FALSE_POSITIVE_RATES.items()
    }
    # With a score under 0, an image is closer to the reference than its negative is.
    limits["inverted"] = max(limits["inverted"], 0.0)
    for name in _BLUR_TESTS:
        limits[name] = max(limits[name], scores[name].median() + _MIN_BLUR_MARGIN)
    return limits


def get_texture_reasons(scores: pd.DataFrame, limits: dict[str, float]) -> pd.Series:
    """Get the reason for which each image's texture is unusual.

    Args:
        scores: One row per image and one column per test.
        limits: The upper limit of each test.

    Returns:
        The first reason that applies to each image, or "".
    """
    exceeds_limit = scores > pd.Series(limits)[scores.columns]
    conditions = {
        "looks blurred": exceeds_limit[_BLUR_TESTS].any(axis=1),
        "looks inverted": exceeds_limit["inverted"],
        "another texture": exceeds_limit["different"],
    }
    return pd.Series(np.select(list(conditions.values()), list(conditions), ""), index=scores.index)


def _compute_texture_coordinates(features: pd.DataFrame) -> np.ndarray:
    """Return (image, coordinate) for the nearest-neighbour test. No coordinate depends on the scanner's gain."""
    spectrum = features.filter(regex="^spectrum_").to_numpy()
    magnitude = compute_intensity_magnitude(features)
    contrast = spectrum[:, 0] + np.log((features["intensity_high"] - features["intensity_low"]) / magnitude + 1e-3)
    relative_median = features["intensity_median"] / magnitude
    other_features = features.filter(regex="^(structure_|polarity_middle|polarity_tail)")
    return np.column_stack([np.diff(spectrum, prepend=0), contrast, relative_median, other_features])


def _compute_sharpness_features(features: pd.DataFrame, prefix: str = "") -> np.ndarray:
    """Return the features that blur changes, (image, feature). The prefix "blurred_" selects the blurred copy's."""
    spectrum = features.filter(regex=f"^{prefix}spectrum_").to_numpy()
    structure = features.filter(regex=f"^{prefix}structure_").to_numpy()
    return np.hstack([np.diff(spectrum, prepend=0), structure])


def _fit_discriminant(original: np.ndarray, altered: np.ndarray) -> list[float]:
    """Return ridge weights under which the `altered` rows (image, feature) score about 2 above the `original` ones."""
    samples = np.vstack([original, altered])
    standard_deviations = samples.std(axis=0) + 1e-3
    standardized = (samples - samples.mean(axis=0)) / standard_deviations
    targets = np.repeat([-1, 1], len(original))
    gram_matrix = standardized.T @ standardized + _RIDGE_PENALTY * np.eye(samples.shape[1])
    return (np.linalg.solve(gram_matrix, targets @ standardized) / standard_deviations).tolist()
