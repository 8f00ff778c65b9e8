"""Selection of the class scores in a network's output, by the names, shapes and dtypes of its tensors."""

import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from sigmadice.errors import InputError

# In order of precedence.
SCORE_KEYS = ("logits", "pred", "prediction", "out", "output", "seg", "segmentation", "main", "final")
FEATURE_KEY_PATTERN = re.compile("feat|embed|hidden|latent")
SELECTION_ADVICE = "select the class scores in the inferer or in the first postprocessing step"
FEATURE_CHANNEL_MULTIPLE = 8
MIN_FEATURE_CHANNEL_RATIO = 4
MIN_FEATURE_CHANNEL_COUNT = 16
# One channel can be a reconstruction or a distance map, followed by the scores of 16 or 24 classes.
MIN_FEATURE_CHANNEL_COUNT_AFTER_ONE_CHANNEL = 32


def select_logits(output: Any, min_ndim: int = 4) -> torch.Tensor:
    """Select the class scores in `output`.

    The candidates are the tensors with the largest spatial size, without integer masks and feature maps. A mapping or
    named tuple gives the one with a key in `SCORE_KEYS`, and a sequence gives the first.

    Args:
        output: A tensor or NumPy array, or nested tuples, lists, mappings and dataclasses that hold some.
        min_ndim: The number of axes of 2D scores: 4 with a batch axis, and 3 without.

    Returns:
        A tensor. An array is converted.

    Raises:
        InputError: If `output` has no candidate, or the choice is ambiguous.
    """
    if isinstance(output, torch.Tensor):
        return output
    if isinstance(output, np.ndarray):
        return torch.from_numpy(np.require(output, requirements=["C", "W"]))
    logits, *_ = rank_candidates(output, min_ndim).values()
    return logits


def rank_candidates(output: Any, min_ndim: int = 4) -> dict[str, torch.Tensor]:
    """Return the tensors of a container that its names and shapes do not exclude as class scores.

    Args:
        output: A tuple, list, mapping or dataclass.
        min_ndim: As for `select_logits`.

    Returns:
        Tensors of equal shape by key or index, the preferred one first.

    Raises:
        InputError: If `output` has no candidate, or the choice is ambiguous.
    """
    candidates = _find_largest_tensors(output, min_ndim)
    if not candidates:
        raise InputError(
            f"the network returns a {type(output).__name__} with no tensor of class scores, (batch, channel, *spatial)"
        )
    if "logits" in candidates:
        return {"logits": candidates["logits"]}
    ranked = {key: candidates[key] for key in SCORE_KEYS if key in candidates}
    if not ranked:
        if not isinstance(output, list | tuple) and len(candidates) > 1:
            raise InputError(f"the network returns several outputs, {list(candidates)}; {SELECTION_ADVICE}")
        ranked = _remove_feature_maps(candidates, channel_axis=min_ndim - 3)
    shapes = {key: tuple(tensor.shape) for key, tensor in ranked.items()}
    if len(set(shapes.values())) > 1:
        raise InputError(f"the network returns several outputs, of shapes {shapes}; {SELECTION_ADVICE}")
    return ranked


def find_excluded_tensors(output: Any) -> dict[str, torch.Tensor]:
    """Find the tensors that only their names exclude from `rank_candidates`.

    Args:
        output: A tuple, list, mapping or dataclass, with a batch axis.

    Returns:
        The tensors that have the shape of the selected one, by key. There are none if its key is `logits`.
    """
    ranked = rank_candidates(output)
    if "logits" in ranked:
        return {}
    selected, *_ = ranked.values()
    return {
        key: tensor
        for key, tensor in _find_largest_tensors(output, min_ndim=4).items()
        if key not in ranked and tensor.shape == selected.shape
    }


def _get_items(output: Any) -> dict[str, Any]:
    """Return the items of a container by lower-case key, field name or index. Any other value has none."""
    if isinstance(output, SimpleNamespace):
        output = vars(output)
    if is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in fields(output)}
    if isinstance(output, Mapping):
        return {str(key).casefold(): value for key, value in output.items()}
    if isinstance(output, list | tuple):
        keys = getattr(output, "_fields", range(len(output)))
        return {str(key).casefold(): value for key, value in zip(keys, output, strict=True)}
    return {}


def _find_largest_tensors(output: Any, min_ndim: int) -> dict[str, torch.Tensor]:
    """Return the tensors with the largest spatial size, floating-point ones if any. A nested container gives one."""
    items = _get_items(output)
    sizes = {key: _get_max_spatial_size(value, min_ndim) for key, value in items.items()}
    max_size = max(sizes.values(), default=0)
    tensors = {key: select_logits(items[key], min_ndim) for key, size in sizes.items() if size and size == max_size}
    return {key: tensor for key, tensor in tensors.items() if tensor.is_floating_point()} or tensors


def _get_max_spatial_size(value: Any, min_ndim: int) -> int:
    if isinstance(value, torch.Tensor | np.ndarray):
        return torch.Size(value.shape[min_ndim - 2 :]).numel() if value.ndim >= min_ndim else 0
    return max((_get_max_spatial_size(item, min_ndim) for item in _get_items(value).values()), default=0)


def _remove_feature_maps(candidates: dict[str, torch.Tensor], channel_axis: int) -> dict[str, torch.Tensor]:
    """Remove the tensors that are named as features, and those that are much wider than the first of the rest."""
    candidates = {
        key: tensor for key, tensor in candidates.items() if not FEATURE_KEY_PATTERN.search(key)
    } or candidates
    channel_counts = {key: tensor.shape[channel_axis] for key, tensor in candidates.items()}
    first_count, *_ = channel_counts.values()
    min_feature_count = max(MIN_FEATURE_CHANNEL_COUNT, MIN_FEATURE_CHANNEL_RATIO * first_count)
    if first_count == 1:
        min_feature_count = MIN_FEATURE_CHANNEL_COUNT_AFTER_ONE_CHANNEL
    return {
        key: candidates[key]
        for key, channel_count in channel_counts.items()
        if channel_count < min_feature_count or channel_count % FEATURE_CHANNEL_MULTIPLE
    }
