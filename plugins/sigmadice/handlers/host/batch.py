"""What an evaluator's iteration gave its network, captured before the postprocessing changes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.data import decollate_batch
from monai.engines import SupervisedEvaluator
from monai.engines.utils import default_prepare_batch

from sigmadice.errors import InputError
from sigmadice.handlers.host.postprocessing import HostPostprocessing
from sigmadice.sampling.arguments import bind_arguments
from sigmadice.tensors import strip_metadata

LOGIT_SAMPLES_PER_AXIS = 8


@dataclass(frozen=True)
class HostInput:
    """One case of a batch.

    Attributes:
        image: the preprocessed image, (channel, *spatial), with its metadata.
        label: the label in the batch, (channel, *spatial), or None.
        inferer: the evaluator's inferer, bound to the case's extra network arguments.
        channel_count: the number of the network's output channels.
        logit_samples: a few logits of each channel. They change with any step between the file and the network's
            output, so they tell whether an interrupted run had the same input.
    """

    image: torch.Tensor
    label: torch.Tensor | None
    inferer: Any
    channel_count: int
    logit_samples: np.ndarray


def capture_host_inputs(
    engine: SupervisedEvaluator, postprocessing: HostPostprocessing, use_batch_labels: bool
) -> list[HostInput]:
    """Split the current batch into its cases.

    Args:
        engine: the evaluator, at its FORWARD_COMPLETED event.
        postprocessing: its postprocessing, which selects the logits among several outputs.
        use_batch_labels: False if the labels are read from files instead.

    Returns:
        One item for each image of the batch.

    Raises:
        InputError: if the logits and the images differ in spatial shape.
    """
    output: Any = engine.state.output
    images = output["image"]
    logits = postprocessing.select_output(output["pred"])
    if logits.shape[2:] != images.shape[2:]:
        raise InputError(
            "the network must return a value per class at each input voxel, "
            f"but its output has size {tuple(logits.shape[2:])} for an input of size {tuple(images.shape[2:])}"
        )
    inferer = postprocessing.wrap_inferer(engine.inferer)
    inferers = bind_arguments(inferer, engine.network, images, *_get_network_arguments(engine))
    case_images = decollate_batch(images) if getattr(images, "is_batch", False) else images
    has_labels = use_batch_labels and isinstance(output["label"], torch.Tensor)
    return [
        HostInput(
            image=case_images[index],
            label=strip_metadata(output["label"])[index] if has_labels else None,
            inferer=inferers[index],
            channel_count=logits.shape[1],
            logit_samples=_subsample_logits(strip_metadata(logits)[index]),
        )
        for index in range(len(images))
    ]


def _get_network_arguments(engine: SupervisedEvaluator) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Return the extra positional and keyword arguments that `prepare_batch` gives the network for this batch."""
    if engine.prepare_batch is default_prepare_batch:
        return (), {}
    _, _, *arguments = engine.prepare_batch(
        engine.state.batch, engine.state.device, engine.non_blocking, **engine.to_kwargs
    )
    return (arguments[0], arguments[1]) if arguments else ((), {})


def _subsample_logits(logits: torch.Tensor) -> np.ndarray:
    strides = [slice(None, None, max(1, size // LOGIT_SAMPLES_PER_AXIS)) for size in logits.shape[1:]]
    return logits[:, *strides].detach().float().cpu().numpy().copy()
