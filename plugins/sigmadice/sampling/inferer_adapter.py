"""Runs a group of passes through the host's inferer, which expects a network with one output per window."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sigmadice.errors import InputError
from sigmadice.sampling.calls import (
    Inferer,
    NetworkCall,
    accepts_stacked_passes,
    capture_first_call,
    get_custom_inferer,
)
from sigmadice.sampling.forward import DrawKey, Forward
from sigmadice.sampling.members import Member
from sigmadice.sampling.outputs import select_logits

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class InfererAdapter:
    """How the network's outputs are given to an inferer. The defaults suit one that only tiles, pads and stitches.

    Attributes:
        stacks_passes: Whether several passes can share one call of the inferer, stacked along the channel axis.
        keeps_structure: Whether the inferer receives the network's tuple or dict, and not only the class scores.
    """

    stacks_passes: bool = True
    keeps_structure: bool = False

    @classmethod
    def from_inferer(cls, inferer: Inferer | None, member: Member, image: torch.Tensor) -> "InfererAdapter":
        """Inspect `inferer`. A custom one is tested on `image`.

        Args:
            inferer: The host's inferer, or None to call the network directly.
            member: The prepared network.
            image: (channel, *spatial).

        Returns:
            The adapter that it needs.
        """
        example = capture_first_call(image, inferer)
        if example.has_arguments:
            logger.info("Sampling on the plain path: the network takes extra arguments.")
        if inferer is None or get_custom_inferer(inferer) is None:
            return cls()
        _, output = member.plain_forward.run_probe(example)
        if not isinstance(output, torch.Tensor):
            logger.info("Sampling on the plain path: a custom inferer receives a %s.", type(output).__name__)
            return cls(stacks_passes=False, keeps_structure=True)
        if not accepts_stacked_passes(image, inferer):
            logger.info("Not batching passes: the inferer changes the network's output, or derives an input from it.")
            return cls(stacks_passes=False)
        return cls()

    def run_passes(
        self,
        member: Member,
        forward: Forward,
        images: torch.Tensor,
        inferer: Inferer | None,
        key: DrawKey,
        pass_indices: Sequence[int],
    ) -> Any:
        """Run some passes through the inferer.

        Args:
            member: The network. Its plain forward pass serves extra arguments and structured outputs.
            forward: Runs the passes otherwise.
            images: (1, channel, *spatial). It is not modified.
            inferer: The host's inferer, or None to call the network directly.
            key: (seed, case digest).
            pass_indices: The passes to run: only one, unless `stacks_passes` is set.

        Returns:
            The inferer's output, before `select_logits`. Its scores are (1, pass x channel, *spatial).
        """
        run_plain_pass = member.plain_forward.run_pass
        window_count = 0

        def predict_windows(windows: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            nonlocal window_count
            call = NetworkCall(windows, args, kwargs)
            window_indices = range(window_count, window_count + len(windows))
            window_count += len(windows)
            if self.keeps_structure:
                return run_plain_pass(call, key, pass_indices[0], window_indices)
            if call.has_arguments:
                outputs = [
                    select_logits(run_plain_pass(call, key, pass_index, window_indices))[None]
                    for pass_index in pass_indices
                ]
            else:
                outputs = list(forward(windows, key, pass_indices, window_indices))
            return outputs[0][0] if len(pass_indices) == 1 else _stack_as_channels(outputs)

        # A custom inferer may overwrite its input.
        return _call_inferer(inferer, images if self.stacks_passes else images.clone(), predict_windows)

    def run_deterministic_pass(self, member: Member, images: torch.Tensor, inferer: Inferer | None) -> torch.Tensor:
        """Run the inferer with all randomness disabled.

        Args:
            member: The prepared network.
            images: (batch, channel, *spatial).
            inferer: The host's inferer, or None to call the network directly.

        Returns:
            Class scores, (batch, channel, *spatial).
        """

        def predict_windows(windows: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            output = member.deterministic_network(windows, *args, **kwargs)
            return output if self.keeps_structure else select_logits(output)

        return select_logits(_call_inferer(inferer, images.clone(), predict_windows))


def select_segmentation(output: Any, images: torch.Tensor) -> torch.Tensor:
    """Select the class scores in an inferer's output.

    Args:
        output: The output for `images`.
        images: (batch, channel, *spatial).

    Returns:
        (batch, channel, *spatial).

    Raises:
        InputError: If their spatial size is not that of `images`.
    """
    logits = select_logits(output)
    if logits.shape[2:] != images.shape[2:]:
        raise InputError(f"not a segmentation: an input of {tuple(images.shape)} gives {tuple(logits.shape)}")
    return logits


def _call_inferer(inferer: Inferer | None, images: torch.Tensor, network: Callable) -> Any:
    return inferer(images, network) if inferer else network(images)


def _stack_as_channels(outputs: list[torch.Tensor]) -> torch.Tensor:
    """Join tensors of (pass, window, channel, *spatial) into one of (window, pass x channel, *spatial)."""
    first = outputs[0]
    pass_counts = [len(output) for output in outputs]
    shape = (first.shape[1], sum(pass_counts), *first.shape[2:])
    # NumPy requests huge pages, where torch takes a page fault per 4 kB.
    stacked = torch.from_numpy(np.empty(shape, np.float32)) if first.is_cpu else first.new_empty(shape)
    for destination, output in zip(stacked.split(pass_counts, 1), outputs, strict=True):
        destination.copy_(output.transpose(0, 1))
    return stacked.flatten(1, 2)
