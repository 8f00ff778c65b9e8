"""Detection of inputs that differ from a reference set of images, and for which no bound holds.

The reference is the calibration data. Without a calibration it is the run itself, most of which is assumed to be in
distribution.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from sigmadice.review.ood import texture
from sigmadice.review.ood.features import MAX_CHANNEL_COUNT, get_channel_suffix
from sigmadice.review.ood.thresholds import OUTLIER_SHARE, Range, fit_range
from sigmadice.review.stored_model import StoredModel

# With fewer patients, only the categorical columns are tested.
MIN_PATIENT_COUNT = 10
# The categorical columns of inputs.csv, and the reason for a value that the reference does not have.
_CATEGORY_REASONS = {"modality": "another modality ({})", "kind": "another kind of image ({})", "unit": "spacing in {}"}
# Within a run, a category is unusual if it is at least this many times rarer than the most frequent one.
_RARE_CATEGORY_RATIO = 4
# For each end of a range: its false positive rate, and its minimum distance from the reference values.
_RANGE_FALSE_POSITIVE_RATE = 0.001
_MIN_RANGE_MARGIN = 0.25
# Images whose intensities commonly differ by more than this factor have no fixed scale, as is usual in MR.
_MAX_FIXED_SCALE_RATIO = 5
_DICOM_MODALITY_BY_METADATA_NAME = {"CT": "CT", "MR": "MR", "MRI": "MR", "PET": "PT"}


class ChannelReference(StoredModel):
    """The distribution of one channel of the reference images.

    Attributes:
        intensities: The ranges of "start" (the negative part of the lowest intensity, relative to the magnitude) and,
            if the images have a fixed scale, of "size" (the log of the magnitude).
        texture: The model that scores an image's texture.
        limits: The upper limit of each texture score.
    """

    intensities: dict[str, Range]
    texture: texture.TextureModel
    limits: dict[str, float]


class InputReference(StoredModel):
    """The distribution of the reference images. With too few patients, `spacings` and `channels` are empty.

    Attributes:
        kinds: The in-distribution values of each categorical column of inputs.csv.
        spacings: The ranges of the log of the finest and the coarsest spacing.
        channels: The reference of each channel, by the suffix of its columns in inputs.csv.
    """

    kinds: dict[str, list[str]]
    spacings: dict[str, Range]
    channels: dict[str, ChannelReference]


def has_images(inputs: pd.DataFrame) -> bool:
    """Test whether a run had images.

    Args:
        inputs: inputs.csv.

    Returns:
        False for predictions that were scored without their images. The digests are then those of masks.
    """
    return "kind" in inputs


def fit_reference(inputs: pd.DataFrame, is_trusted: bool = True) -> InputReference:
    """Fit the distribution of a set of images.

    Args:
        inputs: One row per image, with `patient` and the columns of `compute_image_features`.
        is_trusted: True if all images are in distribution. Otherwise some may be outliers.

    Returns:
        The reference.
    """
    categories = {column: _list_categories(inputs[column], is_trusted) for column in _CATEGORY_REASONS}
    channel_data = {}
    for suffix in map(get_channel_suffix, range(MAX_CHANNEL_COUNT)):
        features = _select_channel_features(inputs, suffix)
        patients = inputs.loc[features.index, "patient"]
        if patients.nunique() >= MIN_PATIENT_COUNT:
            channel_data[suffix] = (features, patients)
    channels = {
        suffix: _fit_channel(features, patients, 1 / len(channel_data), is_trusted)
        for suffix, (features, patients) in channel_data.items()
    }
    patient_count = inputs["patient"].nunique()
    spacings = {}
    if patient_count >= MIN_PATIENT_COUNT:
        spacings = _fit_ranges(_compute_log_spacings(inputs), patient_count, is_trusted)
    return InputReference(kinds=categories, spacings=spacings, channels=channels)


def get_ood_reasons(
    inputs: pd.DataFrame,
    reference: InputReference | None,
    declared_format: Mapping[str, Any],
    compare_within_run: bool = True,
) -> pd.Series:
    """Get the reasons for which each image is out of distribution.

    Args:
        inputs: inputs.csv.
        reference: The distribution of the calibration images, if any.
        declared_format: The description of the input in the bundle's metadata. It is used only without a
            `reference`, which
            describes the model's domain better.
        compare_within_run: Whether the other rows of `inputs` are the reference if `reference` is None.

    Returns:
        For each row of `inputs`, by position, its comma-separated reasons or "".
    """
    inputs = inputs.reset_index(drop=True)
    if not has_images(inputs):
        return pd.Series("", index=inputs.index)
    is_own_reference = reference is None
    reason_columns: list[pd.Series] = []
    if reference is None:
        reason_columns += _check_declared_format(inputs, declared_format)
        if compare_within_run:
            reference = fit_reference(inputs, is_trusted=False)
        else:
            reference = InputReference(kinds={}, spacings={}, channels={})
    reason_columns += _check_categories(inputs, reference.kinds)
    has_other_spacing = _is_out_of_range(_compute_log_spacings(inputs), reference.spacings)
    reason_columns.append(_select_reasons(has_other_spacing, "another spacing"))
    for suffix, channel in reference.channels.items():
        reason_columns += _check_channel(inputs, suffix, channel, is_own_reference)
    reasons_by_image = pd.concat(reason_columns, axis=1).fillna("").to_numpy()
    return pd.Series([", ".join(dict.fromkeys(filter(None, reasons))) for reasons in reasons_by_image])


def _list_categories(values: pd.Series, is_trusted: bool) -> list[str]:
    counts = values.replace("", None).value_counts()
    if not is_trusted:
        counts = counts[counts * _RARE_CATEGORY_RATIO > counts.max()]
    return sorted(counts.index)


def _compute_log_spacings(inputs: pd.DataFrame) -> pd.DataFrame:
    return np.log(inputs[["spacing_finest", "spacing_coarsest"]].astype(float))


def _compute_intensity_features(features: pd.DataFrame) -> pd.DataFrame:
    """Return the features of `ChannelReference.intensities`. "start" is near -1 for Hounsfield units with air."""
    magnitude = texture.compute_intensity_magnitude(features)
    return pd.DataFrame({"size": np.log(magnitude), "start": features["intensity_low"].clip(upper=0) / magnitude})


def _select_channel_features(inputs: pd.DataFrame, suffix: str) -> pd.DataFrame:
    """Return one channel's columns without their suffix, for the images in which that channel has texture features."""
    pattern = rf"^((?:intensity|blurred|spectrum|structure|polarity)_(?:(?!_channel).)+){suffix}$"
    features = inputs.filter(regex=pattern).rename(columns=lambda name: name.removesuffix(suffix))
    features = features.astype(float).replace([np.inf, -np.inf], np.nan).dropna().sort_index(axis=1)
    return features if "spectrum_1" in features else features.iloc[:0]


def _fit_ranges(features: pd.DataFrame, patient_count: int, is_trusted: bool) -> dict[str, Range]:
    return {
        name: fit_range(
            features[name].to_numpy(), patient_count, _RANGE_FALSE_POSITIVE_RATE, is_trusted, _MIN_RANGE_MARGIN
        )
        for name in features
    }


def _fit_channel(features: pd.DataFrame, patients: pd.Series, rate_share: float, is_trusted: bool) -> ChannelReference:
    intensity_features = _compute_intensity_features(features)
    low_size, high_size = intensity_features["size"].quantile([OUTLIER_SHARE, 1 - OUTLIER_SHARE])
    if high_size - low_size > np.log(_MAX_FIXED_SCALE_RATIO):
        intensity_features = intensity_features.drop(columns="size")
    held_out_scores = texture.compute_held_out_scores(features, patients)
    return ChannelReference(
        intensities=_fit_ranges(intensity_features, patients.nunique(), is_trusted),
        texture=texture.fit_texture(features),
        limits=texture.fit_thresholds(held_out_scores, patients.nunique(), rate_share, is_trusted),
    )


def _is_out_of_range(features: pd.DataFrame, ranges: Mapping[str, Range]) -> pd.Series:
    is_excluded = {name: value_range.excludes(features[name].to_numpy()) for name, value_range in ranges.items()}
    return pd.DataFrame(is_excluded, index=features.index).any(axis=1)


def _select_reasons(condition: pd.Series, reason: str | pd.Series) -> pd.Series:
    """Return `reason` where `condition` is True, and "" elsewhere. Each `_check_` function yields such series."""
    return pd.Series(reason, index=condition.index).where(condition, "")


def _check_categories(inputs: pd.DataFrame, categories: Mapping[str, list[str]]) -> Iterator[pd.Series]:
    """A blank value, such as an unknown modality, matches any reference, and an empty reference matches any value."""
    for column, known_values in categories.items():
        values = inputs[column].fillna("")
        is_unknown = (values != "") & bool(known_values) & ~values.isin(known_values)
        yield _select_reasons(is_unknown, values.map(_CATEGORY_REASONS[column].format))


def _check_declared_format(inputs: pd.DataFrame, declared: Mapping[str, Any]) -> Iterator[pd.Series]:
    modality = _DICOM_MODALITY_BY_METADATA_NAME.get(str(declared.get("modality")).upper())
    if modality:
        yield from _check_categories(inputs, {"modality": [modality]})
    if modality == "CT" and str(declared.get("format")).lower() == "hounsfield":
        yield _select_reasons(inputs["intensity_low"].astype(float) >= 0, "not in Hounsfield units")


def _check_channel(
    inputs: pd.DataFrame, suffix: str, channel: ChannelReference, is_own_reference: bool
) -> Iterator[pd.Series]:
    """If `channel` was fitted on `inputs` themselves (`is_own_reference`), their texture scores are cross-validated."""
    features = _select_channel_features(inputs, suffix)
    location = suffix.replace("_channel", " in channel ")
    yield _select_reasons(~inputs.index.to_series().isin(features.index), f"blank or tiny{location}")
    if len(features) == 0:
        return
    has_other_range = _is_out_of_range(_compute_intensity_features(features), channel.intensities)
    yield _select_reasons(has_other_range, f"another intensity range{location}")
    if is_own_reference:
        scores = texture.compute_held_out_scores(features, inputs.loc[features.index, "patient"])
    else:
        scores = channel.texture.compute_scores(features)
    texture_reasons = texture.get_texture_reasons(scores, channel.limits)
    yield _select_reasons(texture_reasons != "", texture_reasons + location)
