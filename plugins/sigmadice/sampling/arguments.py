"""Distribution of a batch's extra network arguments over its images."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sigmadice.errors import InputError
from sigmadice.sampling.calls import BoundInferer, Inferer
from sigmadice.sampling.copying import copy_network
from sigmadice.sampling.dropout_calls import DropoutInterceptor
from sigmadice.sampling.optimization.torch_internals import tree_flatten, tree_unflatten
from sigmadice.sampling.outputs import select_logits
from sigmadice.tensors import strip_metadata

MAX_CANDIDATE_COUNT = 16
# Relative to the largest output. A batch and its single images can run different kernels.
FLOAT32_TOLERANCE = 5e-3
AUTOCAST_TOLERANCE = 0.05


@torch.no_grad()
def bind_arguments(
    inferer: Inferer | None, network: Any, images: torch.Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Inferer | None]:
    """Bind each image's part of `args` and `kwargs` to the inferer.

    A tensor whose first axis has the length of the batch can hold one entry per image, or be common to all images.
    The interpretation that reproduces the output for the whole batch is used.

    Args:
        inferer: The host's inferer, or None to call the network directly. It is returned as is without arguments.
        network: The host's network. It is not modified.
        images: The batch, (batch, channel, *spatial).
        args: Extra positional arguments of the inferer.
        kwargs: Extra keyword arguments of the inferer.

    Returns:
        One inferer per image.

    Raises:
        InputError: If no interpretation reproduces the output for the whole batch.
    """
    image_count = len(images)
    if not args and not kwargs:
        return [inferer] * image_count
    leaves, structure = tree_flatten((tuple(args), dict(kwargs)))
    leaves = [strip_metadata(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    batch_inferer = BoundInferer(inferer, *tree_unflatten(leaves, structure))
    if image_count == 1 or not any(
        isinstance(value, torch.Tensor | list | dict) for value in (*args, *kwargs.values())
    ):
        return [batch_inferer] * image_count
    batched_indices = [index for index, leaf in enumerate(leaves) if getattr(leaf, "shape", ())[:1] == (image_count,)]

    def bind_image(image_index: int, sliced_indices: Sequence[int]) -> Inferer:
        values = [
            leaf[image_index : image_index + 1] if index in sliced_indices else leaf
            for index, leaf in enumerate(leaves)
        ]
        return BoundInferer(inferer, *tree_unflatten(values, structure))

    deterministic_network = DropoutInterceptor(copy_network(network), is_enabled=False)

    def predict_logits(bound_inferer: Inferer, batch: torch.Tensor) -> torch.Tensor:
        return select_logits(bound_inferer(strip_metadata(batch).clone(), deterministic_network)).float()

    expected = predict_logits(batch_inferer, images)
    relative_tolerance = AUTOCAST_TOLERANCE if torch.is_autocast_enabled(images.device.type) else FLOAT32_TOLERANCE
    tolerance = relative_tolerance * float(expected.abs().max())
    subsets = (
        subset
        for size in range(len(batched_indices), -1, -1)
        for subset in itertools.combinations(batched_indices, size)
    )
    for subset in itertools.islice(subsets, MAX_CANDIDATE_COUNT):
        inferers = [bind_image(index, subset) for index in range(image_count)]
        try:
            actual = torch.cat(list(map(predict_logits, inferers, strip_metadata(images).split(1))))
        except Exception:  # The network rejects the shapes of this interpretation.
            continue
        if actual.shape == expected.shape and (actual - expected).abs().max() <= tolerance:
            return [*inferers]
    raise InputError(f"the network's extra arguments cannot be split over {image_count} images; use a batch size of 1")
