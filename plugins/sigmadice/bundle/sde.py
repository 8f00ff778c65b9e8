"""The effect of the `sde_unet` bundle's presets, "default" and "paper", on its data and its training."""

import math
from typing import Any

from sigmadice.bundle.batches import Batches
from sigmadice.bundle.training_data import TrainingData
from sigmadice.data.plan import Plan
from sigmadice.errors import InputError, exit_on_input_error, format_unknown_name_error
from sigmadice.estimation import estimate
from sigmadice.measures.overlap import compute_dice
from sigmadice.networks.sde_unet import DEFAULT_DRAW_COUNTS, PRESET_FEATURES, SDEUNet, check_counts

__all__ = ["design", "finish", "preset_batches", "preset_data"]

PAPER_THRESHOLD = 0.85
CANDIDATE_THRESHOLDS = (0.5, 0.45, 0.4, 0.35, 0.3, 0.25, 0.2)
# The size of the batch on which the threshold is chosen.
THRESHOLD_VOXEL_COUNT = 2**19
MIN_THRESHOLD_PATCH_COUNT = 16


@exit_on_input_error()
def preset_data(preset: str, **arguments: Any) -> TrainingData:
    """Create the training data with a preset's plan.

    Args:
        preset: "default" or "paper".
        arguments: those of `TrainingData`. Any that is not None overrides the preset's value.

    Returns:
        The training data.

    Raises:
        SystemExit: if `preset`, `threshold` or the data is invalid.
    """
    if preset not in PRESET_FEATURES:
        raise InputError(format_unknown_name_error("preset", str(preset), PRESET_FEATURES))
    threshold = arguments.get("threshold")
    if threshold is not None and not (type(threshold) is float and 0 < threshold < 1):
        raise InputError(f"setting 'threshold' is {threshold!r}: it must be a number between 0 and 1")
    features = PRESET_FEATURES[preset]
    defaults: dict[str, Any] = {"levels": len(features)}
    if preset == "paper":
        defaults |= {"spatial_dims": 2, "features": features, "threshold": PAPER_THRESHOLD, "z_score": True}
    overrides = {name: value for name, value in arguments.items() if value is not None}
    return TrainingData(**defaults | overrides)


@exit_on_input_error()
def design(plan: Plan, preset: str, rank: int, draws: int | None) -> dict[str, Any]:
    """Resolve the arguments of `SDEUNet` that the plan does not give.

    Args:
        plan: the bundle's plan.
        preset: "default" or "paper".
        rank: the number of diffusion maps for each class.
        draws: the number of masks in each pass, or None for the default for `plan.image_dims`.

    Returns:
        `preset`, `rank` and `draws` by name.

    Raises:
        SystemExit: if `rank` or `draws` is out of range.
    """
    if draws is None:
        draws = DEFAULT_DRAW_COUNTS[plan.image_dims]
    check_counts(rank=rank, draws=draws)
    return {"preset": preset, "rank": rank, "draws": draws}


@exit_on_input_error()
def preset_batches(preset: str, raters: object, **arguments: Any) -> Batches:
    """Create the training batches. The paper trains on one label, and only on slices with foreground.

    Args:
        preset: "default" or "paper".
        raters: whether the default preset trains on every rater's label.
        arguments: the other arguments of `Batches`.

    Returns:
        The batches.

    Raises:
        SystemExit: if `raters` is not a boolean.
    """
    if not isinstance(raters, bool):
        raise InputError(f"setting 'raters' is {raters!r}: it must be True or False")
    is_paper = preset == "paper"
    return Batches(**arguments, raters=raters and not is_paper, object_slices=is_paper)


@exit_on_input_error()
def finish(network: SDEUNet, batches: Batches, threshold: float | None) -> None:
    """Fit the default preset's novelty detector and, for a single class, its probability threshold.

    Args:
        network: the trained network.
        batches: its training batches. The fitted threshold is stored in `batches.data.plan`.
        threshold: the user's threshold. One is fitted only if this is None.
    """
    network.fit_novelty_detector(batches.iterate_unaugmented_batches())
    if network.outlines is not None and threshold is None and batches.plan.out_channels == 1:
        batches.data.plan = batches.plan.model_copy(update={"threshold": _choose_threshold(network, batches)})


def _choose_threshold(network: SDEUNet, batches: Batches) -> float:
    """Maximise Dice on training patches. If a lesion is in only half of the draws, their mean never exceeds 0.5."""
    patch_count = max(THRESHOLD_VOXEL_COUNT // math.prod(batches.plan.patch_size), MIN_THRESHOLD_PATCH_COUNT)
    batch = batches.create_lesion_batch(batches.samples, patch_count)
    if batch is None:
        return CANDIDATE_THRESHOLDS[0]
    probabilities = estimate(network, batch["image"], "sde", passes=2).mean.cpu().numpy()
    labels = batch["label"].cpu().numpy() > 0

    def compute_total_dice(threshold: float) -> float:
        return sum(compute_dice(mask, label) for mask, label in zip(probabilities >= threshold, labels, strict=True))

    return max(CANDIDATE_THRESHOLDS, key=compute_total_dice)
