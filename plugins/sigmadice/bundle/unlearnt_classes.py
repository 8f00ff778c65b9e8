"""The classes that a training did not learn: finding them, and reading them from the bundle's record."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, TypeAdapter, ValidationError
from torch import nn

from sigmadice.bundle.replacement import METADATA_PATH
from sigmadice.bundle.sample_prediction import SamplePredictor, shuffle_samples
from sigmadice.bundle.training_data import TrainingData
from sigmadice.data.samples import Sample
from sigmadice.errors import InputError
from sigmadice.io.files import read_json
from sigmadice.io.yaml_files import format_validation_errors
from sigmadice.measures.overlap import compute_dice
from sigmadice.sampling.components import keep_largest_component

RECORD_KEY = "unlearnt_classes"
MIN_LEARNT_DICE = 0.1
# Missing a rare class in fewer validation cases is no evidence that it was not learnt.
MIN_VALIDATION_SAMPLE_COUNT = 5

Part = Literal["training", "validation"]


class UnlearntClass(BaseModel, frozen=True):
    """A class whose mean Dice is under `MIN_LEARNT_DICE`. The fields are keys of the bundle's record.

    Attributes:
        name: the class's name in the plan.
        channel: the index of its output channel.
        part: the samples on which it failed.
        cases: the number of those that were scored; 0 if no training label contains the class.
        dice: their mean Dice, or None without any.
    """

    name: str
    channel: int
    part: Part
    cases: int
    dice: float | None

    def format_cause(self) -> str:
        """Format the evidence.

        Returns:
            A phrase such as "its mean Dice on 8 training cases is 0.00".
        """
        if self.dice is None:
            return "no training label contains it"
        return f"its mean Dice on {self.cases} {self.part} case{'' if self.cases == 1 else 's'} is {self.dice:.2f}"


def record_unlearnt_classes(network: nn.Module, data: TrainingData) -> None:
    """Find the classes that were not learnt, and print a warning for each, whatever the `progress` setting.

    Args:
        network: the trained network.
        data: its training data. The classes are stored in `data.training_metadata`.
    """
    unlearnt_classes = find_unlearnt_classes(SamplePredictor(network, data))
    data.training_metadata[RECORD_KEY] = [unlearnt_class.model_dump() for unlearnt_class in unlearnt_classes]
    for unlearnt_class in unlearnt_classes:
        print(f"Warning: class {unlearnt_class.name} was not learnt: {unlearnt_class.format_cause()}.", file=sys.stderr)
    if unlearnt_classes:
        print("Every mask of such a class goes to review. Train for more steps, or on more cases.", file=sys.stderr)


def find_unlearnt_classes(predictor: SamplePredictor) -> list[UnlearntClass]:
    """Score each class on training samples that contain it, and then on validation samples if enough contain it.

    Synthetic samples are scored only for a class that no patient sample of the mix contains.

    Args:
        predictor: the trained network, with its data and its final plan.

    Returns:
        The classes that fail on either part, in the order of their channels.
    """
    data = predictor.data

    def select_samples(samples: Sequence[Sample], value: int) -> list[Sample]:
        return [sample for sample in shuffle_samples(samples) if value in sample.classes][: predictor.sample_count]

    training_samples = {
        name: select_samples(data.mix.patient, value) or select_samples(data.mix.synthetic, value)
        for name, value in data.plan.classes.items()
    }
    failures = _find_failures(predictor, training_samples, "training")
    validation_samples = {
        name: samples
        for name, value in data.plan.classes.items()
        if name not in failures
        and len(samples := select_samples(data.parts.validation, value)) >= MIN_VALIDATION_SAMPLE_COUNT
    }
    failures |= _find_failures(predictor, validation_samples, "validation")
    return [failures[name] for name in data.plan.classes if name in failures]


def _find_failures(
    predictor: SamplePredictor, samples_by_class: Mapping[str, Sequence[Sample]], part: Part
) -> dict[str, UnlearntClass]:
    """Return the classes that fail. A class is no longer scored once it would pass with a Dice of 0 on the rest."""
    plan = predictor.data.plan
    class_names = list(plan.classes)
    dice_sums = dict.fromkeys(samples_by_class, 0.0)

    def has_passed(name: str) -> bool:
        return dice_sums[name] >= MIN_LEARNT_DICE * max(len(samples_by_class[name]), 1)

    for sample in dict.fromkeys(sample for samples in samples_by_class.values() for sample in samples):
        pending_names = [
            name for name, samples in samples_by_class.items() if sample in samples and not has_passed(name)
        ]
        if not pending_names:
            continue
        masks = predictor.compute_class_masks(predictor.predict_probabilities(sample), plan.threshold)
        for name in pending_names:
            class_index = class_names.index(name)
            if plan.classes[name] in plan.largest_component_classes:
                keep_largest_component(masks[class_index][None])
            label = predictor.data.sample_cache[sample].get_class_mask(class_index)
            # A structure that resampling has erased counts as missed, although two empty masks have a Dice of 1.
            if label is not None and label.any():
                dice_sums[name] += compute_dice(masks[class_index], label)
    return {
        name: UnlearntClass(
            name=name,
            channel=plan.get_output_channel(plan.classes[name]),
            part=part,
            cases=len(samples),
            dice=round(dice_sums[name] / len(samples), 4) if samples else None,
        )
        for name, samples in samples_by_class.items()
        if not has_passed(name)
    }


def read_unlearnt_classes(bundle: Path) -> list[UnlearntClass]:
    """Read the classes that a bundle's training did not learn.

    Args:
        bundle: the directory of any bundle.

    Returns:
        The classes; none if the bundle has no record, or one from before this check.

    Raises:
        InputError: if the record's entry is damaged.
    """
    path = bundle / METADATA_PATH
    match read_json(path) if path.is_file() else None:
        case {"sigmadice": dict(record)}:
            try:
                return TypeAdapter(list[UnlearntClass]).validate_python(record.get(RECORD_KEY, []))
            except ValidationError as error:
                raise InputError(f"{path}: {RECORD_KEY} is damaged ({format_validation_errors(error)[0]})") from None
    return []
