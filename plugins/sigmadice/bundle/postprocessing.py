"""The choice of a bundle's threshold and component filter.

Only the patient samples of the training mix are used. The validation patients calibrate, and a conformal bound holds
only if they had no part in choosing the pipeline.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from sigmadice.bundle.running import get_rank_and_world_size
from sigmadice.bundle.sample_prediction import SamplePredictor, shuffle_samples
from sigmadice.bundle.training_data import TrainingData
from sigmadice.data.label_layers import extract_class_mask
from sigmadice.data.plan import Plan
from sigmadice.data.samples import Sample, load_sample
from sigmadice.data.structures import format_name_list
from sigmadice.errors import exit_on_input_error
from sigmadice.measures.lesions import label_components
from sigmadice.measures.overlap import compute_dice
from sigmadice.sampling.components import keep_largest_component
from sigmadice.sampling.packed_masks import compute_bounding_box

__all__ = ["fit_postprocessing"]

# A class that fewer training patients have gets no filter, and has no part in the choice of the threshold.
MIN_PATIENT_COUNT = 10
# A label is one component if its largest has this fraction of its voxels. Contours often have stray voxels.
MIN_LARGEST_COMPONENT_FRACTION = 0.98
CANDIDATE_THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
MIN_THRESHOLD_DICE_GAIN = 0.005
MIN_POSITIVE_SAMPLE_COUNT = 8


@dataclass(frozen=True)
class DiceScores:
    """The Dice of each candidate. It is NaN where a class was not drawn.

    Attributes:
        unfiltered: without the component filter, (threshold, sample, class).
        filtered: with the filter on every class that qualifies for it, of the same shape.
        is_positive: whether the label contains the class, (sample, class).
    """

    unfiltered: np.ndarray
    filtered: np.ndarray
    is_positive: np.ndarray


@exit_on_input_error()
def fit_postprocessing(
    network: nn.Module, data: TrainingData, enabled: bool, progress: bool, threshold: float | None = None
) -> None:
    """Choose the postprocessing, between the training and `finishing.save`. Only rank 0, which saves, does so.

    Args:
        network: the trained network.
        data: its training data. The choice is stored in `data.plan` and `data.training_metadata`.
        enabled: if false, nothing is chosen.
        progress: whether to print the choice.
        threshold: the user's threshold. One is chosen only if this is None.
    """
    if not enabled or get_rank_and_world_size()[0] != 0:
        return
    data.plan, summary = choose_postprocessing(SamplePredictor(network, data), is_threshold_fixed=threshold is not None)
    data.training_metadata["postprocessing"] = summary
    if summary and progress:
        print(describe_postprocessing(data.plan, summary), file=sys.stderr)


def choose_postprocessing(predictor: SamplePredictor, is_threshold_fixed: bool = False) -> tuple[Plan, dict[str, Any]]:
    """Choose the classes that keep only their largest component, and then a sigmoid's threshold.

    Args:
        predictor: the trained network, with its data.
        is_threshold_fixed: whether the user has set the plan's threshold.

    Returns:
        The plan with both choices, and the entry "postprocessing" of the bundle's record: the number of `cases` that
        were predicted, and their mean `dice_before` and `dice_after`. It is empty if there was nothing to choose.
    """
    data = predictor.data
    plan = data.plan
    values = list(plan.classes.values())
    frequent_values = [value for value in values if _count_patients(data.mix.patient, value) >= MIN_PATIENT_COUNT]
    single_component_values = _select_single_component_classes(data, frequent_values)
    thresholds = [plan.threshold]
    if plan.threshold is not None and not is_threshold_fixed and frequent_values:
        thresholds += [threshold for threshold in CANDIDATE_THRESHOLDS if threshold != plan.threshold]
    if not single_component_values and len(thresholds) == 1:
        return plan, {}
    samples = _select_samples(data.mix.patient, frequent_values, predictor.sample_count)
    scores = _score_candidates(predictor, samples, thresholds, frequent_values, single_component_values)
    is_harmless = np.nansum(scores.filtered[0] - scores.unfiltered[0], axis=0) >= 0
    is_filtered = np.isin(frequent_values, single_component_values) & is_harmless
    dice = np.where(is_filtered, scores.filtered, scores.unfiltered)
    threshold_index = choose_threshold_index(dice, scores.is_positive)
    choices = {
        "threshold": thresholds[threshold_index],
        "largest_component_classes": tuple(np.compress(is_filtered, frequent_values).tolist()),
    }
    return plan.model_copy(update=choices), {
        "cases": len(samples),
        "dice_before": round(float(_average_dice(scores.unfiltered[0], scores.is_positive)), 4),
        "dice_after": round(float(_average_dice(dice[threshold_index], scores.is_positive)), 4),
    }


def choose_threshold_index(dice: np.ndarray, is_positive: np.ndarray) -> int:
    """Choose the threshold with the highest mean Dice on the labels that contain their class.

    It must gain `MIN_THRESHOLD_DICE_GAIN` there, and not lower the mean Dice over all labels, which counts false
    alarms. Maximising the latter alone would favour empty masks wherever most labels are empty.

    Args:
        dice: (threshold, sample, class), with NaN where a class was not drawn. Index 0 is the current threshold.
        is_positive: whether the label contains the class, (sample, class).

    Returns:
        The index of the threshold; 0 if no other qualifies.
    """
    positive_dice = _average_dice(dice, is_positive)
    overall_dice = _average_dice(dice, ~np.isnan(dice[0]))
    is_eligible = (positive_dice >= positive_dice[0] + MIN_THRESHOLD_DICE_GAIN) & (overall_dice >= overall_dice[0])
    return int(np.where(is_eligible, positive_dice, 0).argmax())


def describe_postprocessing(plan: Plan, summary: Mapping[str, Any]) -> str:
    """Describe the result of `choose_postprocessing`.

    Args:
        plan: the plan with the choices.
        summary: the record's entry, which must not be empty.

    Returns:
        The line that the training prints.
    """
    steps = ["argmax" if plan.threshold is None else f"threshold {plan.threshold:g}"]
    if names := [name for name, value in plan.classes.items() if value in plan.largest_component_classes]:
        steps.append(f"the largest component of {'class' if len(names) == 1 else 'classes'} {format_name_list(names)}")
    return (
        f"Postprocessing: {', then '.join(steps)}. Mean Dice on {summary['cases']} training cases: "
        f"{summary['dice_before']:.3f} before, {summary['dice_after']:.3f} after."
    )


def _count_patients(samples: Sequence[Sample], label_value: int) -> int:
    return len({sample.patient for sample in samples if label_value in sample.classes})


def _filter_mask(mask: np.ndarray) -> np.ndarray:
    filtered_mask = np.array(mask)
    keep_largest_component(filtered_mask[None])
    return filtered_mask


def _select_single_component_classes(data: TrainingData, label_values: Sequence[int]) -> list[int]:
    """Return those of `label_values` that are one component in every label that has them.

    The labels are read on their own grids, because resampling splits thin structures and erases small ones.
    """
    remaining_values = set(label_values)
    for sample in data.mix.patient:
        if values := remaining_values.intersection(sample.classes):
            scan = load_sample(sample, data.sample_cache.split)
            assert scan.label is not None
            for value in values:
                if not _is_one_component(extract_class_mask(scan.label, value, len(scan.image.shape))):
                    remaining_values.remove(value)
    return [value for value in label_values if value in remaining_values]


def _is_one_component(label: np.ndarray) -> bool:
    components, _ = label_components(label[compute_bounding_box(label) or ()])
    sizes = np.bincount(components.ravel())[1:]
    return bool(sizes.max(initial=0) >= MIN_LARGEST_COMPONENT_FRACTION * sizes.sum())


def _select_samples(samples: Sequence[Sample], label_values: Sequence[int], sample_count: int) -> list[Sample]:
    """Return `sample_count` random samples, and as many more as give each class `MIN_POSITIVE_SAMPLE_COUNT`."""
    shuffled = shuffle_samples(samples)
    selected = shuffled[:sample_count]
    for value in label_values:
        selected += [sample for sample in shuffled if value in sample.classes][:MIN_POSITIVE_SAMPLE_COUNT]
    return list(dict.fromkeys(selected))


def _score_candidates(
    predictor: SamplePredictor,
    samples: Sequence[Sample],
    thresholds: Sequence[float | None],
    label_values: Sequence[int],
    single_component_values: Sequence[int],
) -> DiceScores:
    """Predict each sample once, and score the classes `label_values` under every threshold."""
    data = predictor.data
    class_indices = [list(data.plan.classes.values()).index(value) for value in label_values]
    unfiltered = np.full((len(thresholds), len(samples), len(label_values)), np.nan)
    filtered = unfiltered.copy()
    for sample_index, sample in enumerate(samples):
        probabilities = predictor.predict_probabilities(sample)
        labels = [data.sample_cache[sample].get_class_mask(index) for index in class_indices]
        for threshold_index, threshold in enumerate(thresholds):
            masks = predictor.compute_class_masks(probabilities, threshold)[class_indices]
            for class_index, (value, mask, label) in enumerate(zip(label_values, masks, labels, strict=True)):
                if label is not None:
                    index = (threshold_index, sample_index, class_index)
                    unfiltered[index] = compute_dice(mask, label)
                    is_candidate = value in single_component_values
                    filtered[index] = compute_dice(_filter_mask(mask), label) if is_candidate else unfiltered[index]
    is_positive = np.array([[value in sample.classes for value in label_values] for sample in samples])
    return DiceScores(unfiltered, filtered, is_positive)


def _average_dice(dice: np.ndarray, is_included: np.ndarray) -> np.ndarray:
    """Average `dice`, (..., sample, class), over the samples where `is_included`, and then over the classes."""
    return dice.mean(axis=-2, where=is_included).mean(axis=-1)
