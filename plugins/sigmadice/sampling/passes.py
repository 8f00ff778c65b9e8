"""The pass loop: which member runs which passes of a case, and in which groups."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from sigmadice.sampling.calls import Inferer, NetworkCall
from sigmadice.sampling.decoder import OutputDecoder
from sigmadice.sampling.diffusion_output import DiffusionOutput
from sigmadice.sampling.dropout import has_dropout
from sigmadice.sampling.forward import DrawKey, Forward
from sigmadice.sampling.inferer_adapter import InfererAdapter, select_segmentation
from sigmadice.sampling.members import Member
from sigmadice.sampling.noise import create_generator
from sigmadice.sampling.optimization.pilot import PilotForward
from sigmadice.sampling.probing import NetworkProbe
from sigmadice.sampling.sampler import Sampler
from sigmadice.sampling.sampler_checks import check_sampler
from sigmadice.sampling.self_sampling import SelfSampling
from sigmadice.sampling.wrappers import unwrap_network

# A group of passes shares one call of the inferer, so that each window's deterministic part runs once for the group.
# A group fits one of these (passes, bytes of output). With a large image, more passes thus take no more memory.
GROUP_LIMITS = ((20, 2**26), (10, 2**29))
# The `fast` mode may stop after each fifth of the passes, from the second fifth and from 6 passes.
EARLY_STOP_STAGE_COUNT = 5
MIN_EARLY_STOP_STAGE = 2
MIN_EARLY_STOP_PASS_COUNT = 6
# Elements of output that one call of `SelfSampling.sample_data_draws` receives.
MAX_DATA_DRAW_ELEMENT_COUNT = 2**20


class PassRunner:
    """Runs the passes of a sampler on copies of the networks. Pass k uses network k modulo their number.

    Args:
        networks: One network, or the members of an ensemble. They are not modified.
        sampler: The sources of randomness.
        pass_count: The requested number of passes.
        rewrite: Whether to use the fast paths.
        example: A call that the networks accept. Without it, only dropout layers are found, and no dropout functions.

    Attributes:
        pass_count: The number of passes that run. It is rounded up to a multiple of the number of networks, and is
            that number if nothing else is random.
        network_activation: The activation that ends the networks, or None. `inspect_outputs` sets it.

    Raises:
        InputError: If the networks lack a source of randomness that `sampler` names, or `pass_count` is invalid.
    """

    def __init__(
        self,
        networks: Sequence[Any],
        sampler: Sampler,
        pass_count: int,
        rewrite: bool = True,
        example: NetworkCall | None = None,
    ) -> None:
        networks = [unwrap_network(network) for network in networks]
        check_sampler(networks, sampler, pass_count)
        self.sampler = sampler
        self.members = [Member(network, sampler, example, rewrite) for network in networks]
        is_member_random = sampler.dropout or sampler.sde or sampler.tta
        passes_per_member = math.ceil(pass_count / len(networks)) if is_member_random else 1
        self.pass_count = len(networks) * passes_per_member
        self.network_activation: str | None = None
        self._adapter = InfererAdapter()
        self._channel_count: int | None = None

    @property
    def early_stop_counts(self) -> range:
        """The numbers of passes after which the `fast` mode may stop. An ensemble has none: all members must run.

        With a third of the passes or more, stopping changes a mean over passes less than another seed does.
        """
        if not self.sampler.fast or self.sampler.ensemble:
            return range(0)
        stage_size = math.ceil(self.pass_count / EARLY_STOP_STAGE_COUNT)
        return range(max(MIN_EARLY_STOP_STAGE * stage_size, MIN_EARLY_STOP_PASS_COUNT), self.pass_count, stage_size)

    def inspect_outputs(self, image: torch.Tensor, inferer: Inferer | None) -> None:
        """Adapt to `inferer`, and set `network_activation`, from one case's `image`.

        Args:
            image: (channel, *spatial).
            inferer: The host's inferer, or None to call the network directly.

        Raises:
            InputError: If an output holds no class scores, or the members end in different activations.
        """
        self._adapter = InfererAdapter.from_inferer(inferer, self.members[0], image)
        if not isinstance(self.members[0].original, SelfSampling):
            self.network_activation = NetworkProbe(image, inferer, self._adapter).detect_activation(self.members)

    def has_effective_dropout(self, image: torch.Tensor, inferer: Inferer | None) -> bool:
        """Run the first network several times on an input like `image`.

        Args:
            image: (channel, *spatial).
            inferer: The host's inferer, or None to call the network directly.

        Returns:
            Whether its passes differ.
        """
        return NetworkProbe(image, inferer, self._adapter).has_effective_dropout(self.members[0])

    def get_identity(self, decoder: OutputDecoder) -> str:
        """Describe what defines the draws. A calibration is bound to this.

        Args:
            decoder: The decoder of the networks' output.

        Returns:
            The sampler's identity, with a suffix for functional dropout beside layers and for a final activation.
        """
        member = self.members[0]
        identity = self.sampler.identity
        if self.sampler.dropout and member.dropout_plan.has_calls and has_dropout(member.original):
            identity += " (functional dropout)"
        if decoder.is_activated:
            identity += " (final activation)"
        return identity

    def __call__(
        self,
        image: torch.Tensor,
        inferer: Inferer | None,
        key: DrawKey,
        create_decoder: Callable[[int], OutputDecoder] = OutputDecoder.from_channel_count,
    ) -> Iterator[torch.Tensor | DiffusionOutput]:
        """Run the passes of one case.

        Args:
            image: (channel, *spatial).
            inferer: The host's inferer, or None to call the network directly.
            key: (seed, case digest).
            create_decoder: Returns the decoder for a number of output channels. Only the `fast` mode uses it.

        Yields:
            Logits, (pass, data draw, class, *spatial), for a few passes at a time.

        Raises:
            InputError: If the output does not have the spatial size of `image`.
        """
        for member_index, member in enumerate(self.members):
            pass_indices = range(member_index, self.pass_count, len(self.members))
            forward = member.forward
            if self.sampler.fast and self._groups_passes:
                compute_probabilities = partial(self._compute_probabilities, member, key, create_decoder)
                forward = PilotForward(forward, pass_indices, compute_probabilities)
            for group in self._split_into_groups(pass_indices, self._compute_group_size(image, inferer)):
                output = self._run_group(member, forward, image, inferer, key, group)
                yield from self._generate_logits(member, key, output)
                del output  # With a hundred classes, a second group in memory would take gigabytes.

    def predict_deterministic(self, image: torch.Tensor, inferer: Inferer | None) -> torch.Tensor:
        """Run the first network with all randomness disabled.

        Args:
            image: (channel, *spatial).
            inferer: The host's inferer, or None to call the network directly.

        Returns:
            Logits, (1, class, *spatial).
        """
        return self._adapter.run_deterministic_pass(self.members[0], image[None], inferer)

    @property
    def _groups_passes(self) -> bool:
        """Whether passes can share a call of the inferer. Under augmentation each pass has its own input."""
        return (self.sampler.dropout or self.sampler.sde) and not self.sampler.tta and self._adapter.stacks_passes

    def _compute_group_size(self, image: torch.Tensor, inferer: Inferer | None) -> int:
        if not self._groups_passes:
            return 1
        if self._channel_count is None:
            self._channel_count = NetworkProbe(image, inferer, self._adapter).count_channels(self.members[0])
        bytes_per_pass = torch.float32.itemsize * self._channel_count * image[0].numel()
        return max(1, *(min(max_count, max_bytes // bytes_per_pass) for max_count, max_bytes in GROUP_LIMITS))

    def _split_into_groups(self, pass_indices: range, group_size: int) -> Iterator[range]:
        """Yield consecutive parts of `pass_indices`. A part ends at each of `early_stop_counts`."""
        for stage_start, stage_stop in itertools.pairwise([0, *self.early_stop_counts, len(pass_indices)]):
            for start in range(stage_start, stage_stop, group_size):
                yield pass_indices[start : min(start + group_size, stage_stop)]

    def _run_group(
        self, member: Member, forward: Forward, image: torch.Tensor, inferer: Inferer | None, key: DrawKey, group: range
    ) -> torch.Tensor:
        """Return the outputs of the passes in `group`, (pass, channel, *spatial)."""

        def predict_group(images: torch.Tensor) -> torch.Tensor:
            return select_segmentation(self._adapter.run_passes(member, forward, images, inferer, key, group), images)

        if self.sampler.tta:
            output = self.sampler.tta.predict_augmented(predict_group, image[None], create_generator(*key, group[0]))
        else:
            output = predict_group(image[None])
        return output[0].unflatten(0, (len(group), -1))

    def _generate_logits(
        self, member: Member, key: DrawKey, output: torch.Tensor
    ) -> Iterator[torch.Tensor | DiffusionOutput]:
        """Yield logits, (pass, data draw, class, *spatial), for consecutive passes of `output`."""
        if not (self.sampler.sde and isinstance(member.network, SelfSampling)):
            yield output[:, None]
            return
        # Every pass takes the same data draws, so that the variance between passes is only the model's.
        for chunk in output.split(max(MAX_DATA_DRAW_ELEMENT_COUNT // output[0].numel(), 1)):
            yield member.network.sample_data_draws(chunk, create_generator(*key))

    def _compute_probabilities(
        self, member: Member, key: DrawKey, create_decoder: Callable[[int], OutputDecoder], output: torch.Tensor
    ) -> torch.Tensor:
        """Convert `output`, (pass, channel, *spatial), to probabilities, (pass x data draw, class, *spatial)."""
        chunks = self._generate_logits(member, key, output)
        logits = torch.cat([chunk.logits if isinstance(chunk, DiffusionOutput) else chunk for chunk in chunks])
        return create_decoder(logits.shape[2]).compute_probabilities(logits.flatten(0, 1))
