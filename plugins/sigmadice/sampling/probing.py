"""Forward passes before sampling, which find a network's final activation and whether its dropout has any effect."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from sigmadice.errors import InputError
from sigmadice.sampling.calls import Inferer, capture_first_call, create_noise
from sigmadice.sampling.forward import PROBE_KEY, PROBE_PASS_INDEX
from sigmadice.sampling.inferer_adapter import InfererAdapter, select_segmentation
from sigmadice.sampling.members import Member
from sigmadice.sampling.output_checks import Probe, inspect_probe_outputs
from sigmadice.sampling.outputs import select_logits

# The standard deviation of an input that drives any logits out of [0, 1].
LARGE_INPUT_SCALE = 30
# Two draws of a rare or narrow dropout can be equal, so up to this many are compared.
MAX_COMPARED_PASS_COUNT = 19


@dataclass(frozen=True)
class NetworkProbe:
    """Tests networks on one case. They run on single windows, unless the inferer changes their output.

    Attributes:
        image: The case's image, (channel, *spatial).
        inferer: The host's inferer, or None.
        adapter: The adapter of `inferer`.
    """

    image: torch.Tensor
    inferer: Inferer | None
    adapter: InfererAdapter

    def detect_activation(self, members: Sequence[Member]) -> str | None:
        """Detect the activation that ends the networks.

        Args:
            members: The prepared networks.

        Returns:
            `softmax`, `log_softmax`, `sigmoid`, or None for logits.

        Raises:
            InputError: If an output holds no class scores, or the members end in different activations.
        """
        activations = {inspect_probe_outputs(partial(self._generate_scaled_probes, member)) for member in members}
        if len(activations) > 1:
            names = ", ".join(sorted(name or "no activation" for name in activations))
            raise InputError(f"the ensemble's members end in different activations: {names}")
        return activations.pop()

    def has_effective_dropout(self, member: Member) -> bool:
        """Compare up to `MAX_COMPARED_PASS_COUNT` passes.

        Args:
            member: The prepared network.

        Returns:
            Whether `member` calls a noise layer, and its passes differ.
        """
        outputs = self._generate_pass_outputs(member)
        first_output = next(outputs)
        if not member.plain_forward.draw_context.call_counts:
            return False
        return any(not torch.equal(first_output, output) for output in outputs)

    def count_channels(self, member: Member) -> int:
        """Run one pass, to find the width of the output.

        Args:
            member: The prepared network.

        Returns:
            The number of output channels.
        """
        return next(self._generate_pass_outputs(member)).shape[1]

    def _generate_pass_outputs(self, member: Member) -> Iterator[torch.Tensor]:
        """Yield the class scores of different passes for one input."""
        if not self.adapter.stacks_passes:
            images = self.image[None]
            for pass_index in range(MAX_COMPARED_PASS_COUNT):
                yield select_segmentation(self._run_inferer(member, images, pass_index), images)
            return
        call, output = member.plain_forward.run_probe(capture_first_call(self.image, self.inferer))
        yield select_logits(output)
        for offset in range(1, MAX_COMPARED_PASS_COUNT):
            yield select_logits(member.plain_forward.run_pass(call, PROBE_KEY, PROBE_PASS_INDEX + offset))

    def _generate_scaled_probes(self, member: Member) -> Iterator[Probe]:
        """Yield real and large inputs with their outputs, cheapest first. An output that overflows is omitted."""
        if self.adapter.stacks_passes:
            forward = member.plain_forward
            real_call = capture_first_call(self.image, self.inferer)
            noise_call, output = forward.run_probe(real_call)
            yield noise_call.windows, output
            yield real_call.windows, forward.run_pass(real_call, PROBE_KEY, PROBE_PASS_INDEX)
            noise = noise_call.windows * LARGE_INPUT_SCALE
            output = forward.run_pass(replace(noise_call, windows=noise), PROBE_KEY, PROBE_PASS_INDEX)
        else:
            yield self.image[None], self._run_inferer(member, self.image[None], pass_index=0)
            noise = LARGE_INPUT_SCALE * create_noise((1, *self.image.shape)).to(self.image)
            output = self._run_inferer(member, noise, pass_index=0)
        if not select_logits(output).isnan().any():
            yield noise, output

    def _run_inferer(self, member: Member, images: torch.Tensor, pass_index: int) -> Any:
        return self.adapter.run_passes(member, member.plain_forward, images, self.inferer, PROBE_KEY, [pass_index])
