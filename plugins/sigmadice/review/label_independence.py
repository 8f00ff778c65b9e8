"""Detection of labels that are copies of the model's own masks, and therefore no ground truth.

An exact match alone proves nothing: a tiny or sharply bounded structure can be segmented perfectly. Where the image has
no sharp edge along the label, either of two findings is evidence of a copy:

- The match includes tied voxels, whose probability is so near the threshold that the model's decision is almost random.
- Exact matches outnumber near matches. With independent labels, an error of a few voxels is more frequent than none.
"""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from sigmadice.errors import InputError
from sigmadice.review.sharp_edges import has_sharp_boundary

if TYPE_CHECKING:
    from sigmadice.sampling.prediction import Prediction

# Columns of inputs.csv, blank unless a class of the case equals its label.
TIED_VOXELS_COLUMN = "identical_tied_voxels"
SHARP_BOUNDARY_COLUMN = "identical_sharp_boundary"

_TIE_MARGIN = 0.1
# An independent label agrees with the model on this many tied voxels with a probability of about 2 ** -20.
_MIN_TIED_VOXEL_COUNT = 20
# Smaller labels are never counted, because they can match by chance.
_MIN_VOXEL_COUNT = 30
# From this size on, a single exact match is evidence. Below it, two are needed.
_MIN_SINGLE_MATCH_VOXEL_COUNT = 200
_MAX_NEAR_MATCH_ERROR_COUNT = 5
_MAX_EXACT_TO_NEAR_MATCH_RATIO = 2
# For runs without `SHARP_BOUNDARY_COLUMN`.
_MAX_IDENTICAL_SHARE = 1 / 3
_MIN_IDENTICAL_COUNT = 3
_NEAR_PERFECT_DICE = 0.98

_MAX_LISTED_CASE_COUNT = 5
_REMEDY = "the model's masks are not ground truth, so use independent labels"


class CalibrationRefusedError(InputError):
    """The labelled cases of a run cannot support a calibration."""


def check_case_label(
    prediction: "Prediction", rows: Sequence[Mapping[str, Any]], has_image: bool = True
) -> dict[str, int | str]:
    """Check that a case's label is not the model's own mask, and collect the evidence for `check_run_labels`.

    Args:
        prediction: The case.
        rows: Its rows of results.csv, one for each class of `prediction`.
        has_image: False if `prediction.scan.image` is only a placeholder for the grid.

    Returns:
        The case's entries for inputs.csv, or an empty dictionary if no class equals its label. `TIED_VOXELS_COLUMN` is
        the number of tied voxels in those classes, unless they have a sharp boundary. `SHARP_BOUNDARY_COLUMN` is a JSON
        object with the result of `has_sharp_boundary` for each of them.

    Raises:
        InputError: If a class equals its label, has no sharp boundary and has at least 20 tied voxels.
    """
    scan = prediction.scan
    output_classes = {output_class.name: output_class for output_class in prediction.accumulator.decoder.classes}
    identical_names = [
        row["class"]
        for row in rows
        if row.get("label_volume") and 1 in (row.get("dice"), row.get("dice_deterministic"))
    ]
    if scan.label is None or not identical_names:
        return {}
    is_sharp_by_class = {}
    total_tied_count = 0
    for name in identical_names:
        if has_image:
            label = output_classes[name].extract_from_label(scan.label, scan.image.array.ndim - 1)
            is_sharp_by_class[name] = has_sharp_boundary(scan.image.array, label)
        if is_sharp_by_class.get(name):
            continue
        tied_count = _count_tied_voxels(prediction, output_classes[name].channel)
        if tied_count >= _MIN_TIED_VOXEL_COUNT:
            raise InputError(f"its label for the class '{name}' is identical to the model's own mask; {_REMEDY}")
        total_tied_count += tied_count
    return {TIED_VOXELS_COLUMN: total_tied_count, SHARP_BOUNDARY_COLUMN: json.dumps(is_sharp_by_class)}


def check_run_labels(results: pd.DataFrame, inputs: pd.DataFrame) -> None:
    """Check all labels of a run together, for copies that `check_case_label` cannot detect in a single case.

    Args:
        results: results.csv.
        inputs: inputs.csv, with the entries from `check_case_label`.

    Raises:
        InputError: If every non-empty label equals its mask, with at least 20 tied voxels in total; or if a class has
            over twice as many exact matches without a sharp boundary as near matches and sharply bounded matches.
    """
    if TIED_VOXELS_COLUMN not in inputs:
        return
    positive_rows = results[results["label_volume"] > 0]
    tied_count = inputs[TIED_VOXELS_COLUMN].astype(float).sum()
    if tied_count >= _MIN_TIED_VOXEL_COUNT and (positive_rows["dice"] == 1).all():
        case_count = positive_rows["case"].nunique()
        raise InputError(f"all {case_count} labels are identical to the model's own masks; {_REMEDY}")
    if SHARP_BOUNDARY_COLUMN in inputs:
        for _, matches in _classify_matches(positive_rows, inputs).groupby("class"):
            if copied_cases := _find_copies_by_boundary(matches):
                raise InputError(_format_copy_message(matches, copied_cases))


def check_calibration_labels(rows: pd.DataFrame, inputs: pd.DataFrame) -> None:
    """Check the labelled rows of a calibration run. Empty and tiny labels are not counted.

    Args:
        rows: The labelled rows of results.csv.
        inputs: inputs.csv.

    Raises:
        CalibrationRefusedError: If a class has too many exact matches without a sharp boundary, as in
            `check_run_labels`. If the run did not test the boundaries: if over a third of the labels of a class equal
            their masks, unless the model is near perfect on the other labels too.
    """
    if "label_volume" not in rows:
        return
    has_few_ties = TIED_VOXELS_COLUMN in inputs and inputs[TIED_VOXELS_COLUMN].astype(float).mean() < 1
    for _, matches in _classify_matches(rows, inputs).groupby("class"):
        if copied_cases := _find_copies_by_boundary(matches) or _find_copies_by_share(matches, has_few_ties):
            raise CalibrationRefusedError(_format_copy_message(matches, copied_cases))


def _count_tied_voxels(prediction: "Prediction", channel: int) -> int:
    accumulator = prediction.accumulator
    margins = accumulator.mean[channel] - (accumulator.decoder.threshold or 0.5)
    margins = margins[margins.abs() < _TIE_MARGIN]
    # Ties on one side only are a uniform region of low confidence, not a decision boundary.
    return 2 * min(int((margins > 0).sum()), int((margins <= 0).sum()))


def _classify_matches(rows: pd.DataFrame, inputs: pd.DataFrame) -> pd.DataFrame:
    """Return `case`, `class`, `dice`, `voxel_count` and `match` of the rows with a mask and a label that is not tiny.

    `match` is "sharp", "not_sharp" or "untested" for an exact match, by its boundary. Otherwise it is "near" or "none".
    """
    inputs = inputs.drop_duplicates("case").set_index("case")
    voxel_volumes = _estimate_voxel_volumes(rows, inputs)
    label_voxel_counts = rows["label_volume"].astype(float) / voxel_volumes
    dice = rows["dice"].astype(float)
    error_counts = ((1 - dice) * (label_voxel_counts + rows["volume"] / voxel_volumes)).round()
    matches = rows[["case", "class"]].assign(dice=dice, voxel_count=label_voxel_counts, match="none")
    matches.loc[error_counts <= _MAX_NEAR_MATCH_ERROR_COUNT, "match"] = "near"
    matches.loc[dice == 1, "match"] = "untested"
    if SHARP_BOUNDARY_COLUMN in inputs:
        boundary_types = {
            (case_name, class_name): "sharp" if is_sharp else "not_sharp"
            for case_name, entry in inputs[SHARP_BOUNDARY_COLUMN].dropna().items()
            for class_name, is_sharp in json.loads(entry or "{}").items()
        }
        matches["match"] = [
            boundary_types.get((case_name, class_name), match)
            for case_name, class_name, match in matches[["case", "class", "match"]].to_numpy()
        ]
    return matches[(label_voxel_counts >= _MIN_VOXEL_COUNT) & (rows["volume"] > 0)]


def _estimate_voxel_volumes(rows: pd.DataFrame, inputs_by_case: pd.DataFrame) -> pd.Series | float:
    """Return each row's voxel volume in its `volume_unit`, assuming that only one axis has the coarsest spacing."""
    if "spacing_finest" not in inputs_by_case:
        return 1.0
    finest = rows["case"].map(inputs_by_case["spacing_finest"]).astype(float)
    coarsest = rows["case"].map(inputs_by_case["spacing_coarsest"]).astype(float)
    spatial_dims = rows["volume_unit"].str[-1].astype(int)
    return coarsest * finest ** (spatial_dims - 1)


def _find_copies_by_boundary(matches: pd.DataFrame) -> list[str]:
    """Return the exact matches without a sharp boundary among one class's `matches`, unless chance explains them."""
    suspects = matches[matches["match"] == "not_sharp"]
    if len(suspects) <= 1 and suspects["voxel_count"].sum() < _MIN_SINGLE_MATCH_VOXEL_COUNT:
        return []
    plausible_count = matches["match"].isin(["near", "sharp"]).sum()
    return list(suspects["case"]) if len(suspects) > _MAX_EXACT_TO_NEAR_MATCH_RATIO * plausible_count else []


def _find_copies_by_share(matches: pd.DataFrame, has_few_ties: bool) -> list[str]:
    """Return the exact matches with an untested boundary among one class's `matches`, if they are too many."""
    is_suspect = matches["match"] == "untested"
    # On sharp boundaries, a model that misses a voxel or two in some cases misses none in others.
    if has_few_ties and matches.loc[~is_suspect, "dice"].median() >= _NEAR_PERFECT_DICE:
        return []
    if is_suspect.sum() < _MIN_IDENTICAL_COUNT or is_suspect.mean() <= _MAX_IDENTICAL_SHARE:
        return []
    return list(matches.loc[is_suspect, "case"])


def _format_copy_message(matches: pd.DataFrame, copied_cases: list[str]) -> str:
    case_list = ", ".join(copied_cases[:_MAX_LISTED_CASE_COUNT])
    if len(copied_cases) > _MAX_LISTED_CASE_COUNT:
        case_list += ", ..."
    if (matches["match"] == "untested").any():
        evidence = "the run has no record of their edges (repeat it with the images if they are sharply bounded)"
    else:
        evidence = "no sharp edge in the images explains it"
    return (
        f"{len(copied_cases)} of {len(matches)} labels for the class '{matches['class'].iloc[0]}' are identical to the "
        f"model's own masks ({case_list}), and {evidence}; {_REMEDY}"
    )
