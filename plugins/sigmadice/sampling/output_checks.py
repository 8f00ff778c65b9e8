"""What the values of a network's output show: its final activation, and whether it holds class scores at all."""

import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from sigmadice.errors import InputError
from sigmadice.sampling.decoder import DEFAULT_THRESHOLD, PROBABILITY_TOLERANCE
from sigmadice.sampling.optimization.torch_internals import OperatorInterceptor, tree_leaves
from sigmadice.sampling.outputs import SELECTION_ADVICE, find_excluded_tensors, rank_candidates, select_logits

# Cubic interpolation takes probabilities below 0 by at most about this fraction of their maximum.
MAX_UNDERSHOOT = 0.3
# Deep supervision heads correlate positively once trained, and hardly at all before.
MIN_CANDIDATE_CORRELATION = -0.3
MAX_MASK_DISAGREEMENT = 0.05  # Fraction of the voxels.
# The root mean square difference of a reconstruction from the input, in standard deviations of the input.
MAX_RECONSTRUCTION_ERROR = 0.5
# From this correlation, two outputs show one structure, so as class scores they would have similar masks.
SAME_STRUCTURE_CORRELATION = 0.8
MIN_MASK_IOU = 0.8
# Operator names, without leading and trailing underscores.
WEIGHTED_OPERATOR_PATTERN = re.compile(r"conv.*|mkldnn_conv.*|linear|matmul|einsum|(add|b|baddb)?mm")
PROBABILITY_OPERATORS = ("sigmoid", "softmax")
LOGARITHM_OPERATORS = ("log", "log_sigmoid", "log_sigmoid_forward", "log_softmax")
TANH_OPERATORS = ("tanh", "hardtanh")
NON_NEGATIVE_OPERATORS = ("relu", "softplus")
ACTIVATION_OPERATORS = PROBABILITY_OPERATORS + LOGARITHM_OPERATORS + TANH_OPERATORS + NON_NEGATIVE_OPERATORS

# A network's input, and its output before `select_logits`.
Probe = tuple[torch.Tensor, Any]


def inspect_probe_outputs(generate_probes: Callable[[], Iterator[Probe]]) -> str | None:
    """Check that a network returns class scores, and detect its final activation.

    Args:
        generate_probes: Runs the network on inputs of different scales, cheapest first, and yields each with its
            output. One of the first two is for the real image.

    Returns:
        `softmax`, `log_softmax`, `sigmoid` (any output within [0, 1]), or None for logits.

    Raises:
        InputError: If the output is a label map, if its tensors contradict each other, or if it has passed through
            an activation, but is neither probabilities nor a log-softmax.
    """
    # Each check reads only as many outputs as it needs, and no output is computed twice.
    for_selection, for_activation, for_range = itertools.tee(generate_probes(), 3)
    _check_selection(for_selection)
    activation = _detect_activation(select_logits(output) for _, output in for_activation)
    if activation is None:
        _check_is_unactivated((select_logits(output) for _, output in for_range), lambda: next(generate_probes()))
    return activation


def _detect_activation(outputs: Iterable[torch.Tensor]) -> str | None:
    """Return the activation that ends a network: `softmax`, `log_softmax`, `sigmoid`, or None for logits.

    Args:
        outputs: The network's outputs, (batch, channel, *spatial), for inputs of different scales. Iteration stops at
            the first output that excludes every activation. `sigmoid` stands for any output within [0, 1].
    """
    candidates = ["softmax", "log_softmax", "sigmoid"]
    for output in outputs:
        tolerance = max(1e-3, 8 * torch.finfo(output.dtype).eps) if output.is_floating_point() else 0
        values = output.float()
        is_probability = _is_probability(values)
        has_classes = values.shape[1] > 1
        matches = {
            "softmax": is_probability and has_classes and (values.sum(1) - 1).abs().max() <= tolerance,
            "log_softmax": has_classes and values.logsumexp(1).abs().max() <= tolerance,
            "sigmoid": is_probability,
        }
        candidates = [name for name in candidates if matches[name]]
        if not candidates:
            return None
    return candidates[0]


def _is_probability(values: torch.Tensor) -> bool:
    return bool(values.min() >= -PROBABILITY_TOLERANCE and values.max() <= 1 + PROBABILITY_TOLERANCE)


def _is_binary(values: torch.Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _check_selection(probes: Iterator[Probe]) -> None:
    """Raise `InputError` if the values contradict the choice of `select_logits`."""
    first_input, first_output = next(probes)
    logits = select_logits(first_output)
    if not logits.is_floating_point() and logits.max() > 1:
        raise InputError(f"the network returns a label map of dtype {logits.dtype}; it must return class scores")
    if isinstance(first_output, torch.Tensor | np.ndarray):
        return
    selected_key, *other_keys = rank_candidates(first_output)
    may_be_mask = _is_binary(logits) and any(
        isinstance(leaf, torch.Tensor) and leaf.shape[2:] == logits.shape[2:] and not _is_binary(leaf)
        for leaf in tree_leaves(first_output)
    )
    excluded_keys = list(find_excluded_tensors(first_output))
    if not other_keys and not excluded_keys and not may_be_mask:
        return
    inputs, outputs = zip((first_input, first_output), *itertools.islice(probes, 1), strict=True)
    rankings = [rank_candidates(output) for output in outputs]
    selected = [ranking[selected_key].float() for ranking in rankings]
    if may_be_mask and all(map(_is_binary, selected)):
        raise InputError(f"the network returns several outputs, and '{selected_key}' is a mask; {SELECTION_ADVICE}")
    for key in other_keys + excluded_keys:
        if key in other_keys:
            alternative = [ranking[key].float() for ranking in rankings]
            is_refused = _are_contradictory(selected, alternative, inputs)
        else:
            alternative = [find_excluded_tensors(output)[key].float() for output in outputs]
            is_refused = _is_image(selected, alternative, inputs)
        if is_refused:
            raise InputError(
                f"the network returns several outputs, and '{selected_key}' and '{key}' contradict each other; "
                f"{SELECTION_ADVICE}"
            )


def _are_contradictory(
    selected: Sequence[torch.Tensor], alternative: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> bool:
    """Return whether two outputs, each given for all `inputs`, show that `selected` may not be the class scores."""
    pairs = list(zip(selected, alternative, strict=True))
    if statistics.fmean(_compute_correlation(*pair) for pair in pairs) < MIN_CANDIDATE_CORRELATION:
        return True
    # Values within [0, 1] before logits are either their probabilities, or an image such as a reconstruction.
    if all(map(_is_probability, selected)) and not all(map(_is_probability, alternative)):
        return any(_compute_mask_disagreement(*pair) > MAX_MASK_DISAGREEMENT for pair in pairs)
    return _is_image(selected, alternative, inputs)


def _is_image(
    selected: Sequence[torch.Tensor], alternative: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> bool:
    """Return whether `selected` resembles an image of `inputs`, and gives other masks than `alternative`."""
    for images, first, second, first_mask, second_mask in zip(
        inputs, selected, alternative, _compute_masks(selected), _compute_masks(alternative), strict=True
    ):
        if (first_mask & second_mask).sum() >= MIN_MASK_IOU * (first_mask | second_mask).sum():
            continue
        # An image on another intensity scale, read as logits, includes the background of the structure that it shows.
        includes_background = first_mask.float().mean() > 0.5 > second_mask.float().mean()
        if includes_background and _compute_correlation(first, second) > SAME_STRUCTURE_CORRELATION:
            return True
        if _is_reconstruction(first, images):
            return True
    return False


def _compute_masks(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Threshold each channel of `outputs`, as probabilities if all are within [0, 1], and otherwise as logits."""
    threshold = DEFAULT_THRESHOLD if all(map(_is_probability, outputs)) else 0
    return [output > threshold for output in outputs]


def _is_reconstruction(output: torch.Tensor, images: torch.Tensor) -> bool:
    if output.shape != images.shape:
        return False
    images = images.to(output)
    return bool((output - images).square().mean().sqrt() < MAX_RECONSTRUCTION_ERROR * images.std())


def _compute_correlation(first: torch.Tensor, second: torch.Tensor) -> float:
    """Return Pearson's correlation after centring each channel, or 0 if either tensor is constant."""
    first, second = (values - values.mean((0, *range(2, values.ndim)), keepdim=True) for values in (first, second))
    return float(torch.cosine_similarity(first.flatten(), second.flatten(), dim=0, eps=1e-3))


def _compute_mask_disagreement(probabilities: torch.Tensor, logits: torch.Tensor) -> float:
    """Return the fraction of voxels in which the masks differ, under a threshold or an argmax, whichever is less."""
    fraction = float(((probabilities > DEFAULT_THRESHOLD) != (logits > 0)).float().mean())
    if logits.shape[1] == 1:
        return fraction
    return min(fraction, float((probabilities.argmax(1) != logits.argmax(1)).float().mean()))


def _check_is_unactivated(outputs: Iterator[torch.Tensor], run_network: Callable[[], Any]) -> None:
    """Raise `InputError` if both the range of `outputs` and the network's operators show a modified activation.

    The range alone is no evidence: the logits of a network that finds no structure are never positive either.
    """

    def is_scaled_probability(output: torch.Tensor) -> bool:
        return bool(output.min() >= -MAX_UNDERSHOOT * max(float(output.max()), 1))

    def is_log_probability(output: torch.Tensor) -> bool:
        return bool(output.max() <= PROBABILITY_TOLERANCE)

    def is_in_tanh_range(output: torch.Tensor) -> bool:
        return bool(output.abs().max() <= 1 + PROBABILITY_TOLERANCE)

    def is_non_negative_channel(output: torch.Tensor) -> bool:
        return output.shape[1] == 1 and bool(output.min() >= 0)

    def is_label_map(output: torch.Tensor) -> bool:
        return output.shape[1] == 1 and bool(output.min() >= 0 and (output == output.round()).all())

    first_output = next(outputs)
    if not any(predicate(first_output) for predicate in (is_scaled_probability, is_log_probability, is_in_tanh_range)):
        return
    operator_name = _find_final_activation_operator(run_network)
    if operator_name is None and not is_label_map(first_output):
        return
    all_outputs = [first_output, *outputs]
    if all(map(is_label_map, all_outputs)):
        raise InputError("the network returns a label map, one channel of integer values; it must return class scores")
    if operator_name in PROBABILITY_OPERATORS and all(map(is_scaled_probability, all_outputs)):
        raise InputError(
            f"the network or its inferer scales or interpolates the output of a {operator_name} beyond [0, 1], so "
            "`activation` would be applied twice; return logits, or probabilities within [0, 1]"
        )
    if operator_name in LOGARITHM_OPERATORS and all(map(is_log_probability, all_outputs)):
        raise InputError(
            "the network returns log-probabilities other than a log-softmax over its channels, so `activation` would "
            "be applied twice; return logits, or probabilities within [0, 1]"
        )
    if operator_name in TANH_OPERATORS + PROBABILITY_OPERATORS and all(map(is_in_tanh_range, all_outputs)):
        raise InputError(
            f"the network ends in a {operator_name} with values in [-1, 1], which may be scores or a signed distance; "
            "return logits, or probabilities within [0, 1], such as (output + 1) / 2 from the inferer"
        )
    if operator_name in NON_NEGATIVE_OPERATORS and all(map(is_non_negative_channel, all_outputs)):
        raise InputError(
            f"the network's only channel ends in a {operator_name}, so as logits it would put every voxel in the "
            "mask; return logits, or probabilities within [0, 1]"
        )


def _find_final_activation_operator(run_network: Callable[[], Any]) -> str | None:
    """Return the name of the last activation operator on a spatial tensor, unless a layer with weights follows it."""
    final_name = None

    def record_operator(name: str, operator: Callable, args: tuple, kwargs: dict) -> Any:
        nonlocal final_name
        name = name.strip("_")
        if WEIGHTED_OPERATOR_PATTERN.fullmatch(name):
            final_name = None
        elif name in ACTIVATION_OPERATORS and _has_spatial_operand(args):
            final_name = name
        return operator(*args, **kwargs)

    # The optimizing executor would fuse the operators.
    with torch.jit.optimized_execution(False), OperatorInterceptor(record_operator):
        run_network()
    return final_name


def _has_spatial_operand(args: tuple) -> bool:
    return isinstance(args[0], torch.Tensor) and args[0].shape[2:].numel() > 1
