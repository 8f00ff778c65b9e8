"""Selection of a sampler that works on a network."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from sigmadice.errors import InputError
from sigmadice.sampling.augmentation import Augmentation
from sigmadice.sampling.calls import Inferer, capture_first_call
from sigmadice.sampling.passes import PassRunner
from sigmadice.sampling.sampler import Sampler
from sigmadice.sampling.sampler_checks import NoDropoutError
from sigmadice.sampling.self_sampling import SelfSampling
from sigmadice.sampling.wrappers import unwrap_network


@torch.no_grad()
def create_pass_runner(
    networks: Sequence[Any],
    sampler: Sampler | str | Sequence[str],
    pass_count: int,
    image: torch.Tensor,
    inferer: Inferer | None,
    fast: bool = False,
) -> PassRunner:
    """Prepare the networks for a sampler, and test them on `image`.

    Args:
        networks: One network, or the members of an ensemble.
        sampler: A `Sampler`, or its name. `auto` takes `ensemble` and `sde` where they apply; otherwise `dropout` if
            it changes the output, and otherwise `tta`.
        pass_count: The requested number of passes.
        image: A case's image, (channel, *spatial).
        inferer: The host's inferer, or None to call the network directly.
        fast: Whether to enable the `fast` mode, even if `sampler` does not.

    Returns:
        The runner. Its `sampler` is the one that was selected.

    Raises:
        InputError: If the sampler does not work on the networks, or they return no class scores.
    """
    networks = [unwrap_network(network) for network in networks]
    example = capture_first_call(image, inferer)

    def create_runner(candidate: Sampler) -> PassRunner:
        runner = PassRunner(networks, replace(candidate, fast=candidate.fast or fast), pass_count, example=example)
        runner.inspect_outputs(image, inferer)
        return runner

    if sampler != "auto":
        runner = create_runner(sampler if isinstance(sampler, Sampler) else Sampler.from_name(sampler))
        if runner.sampler.dropout and not runner.has_effective_dropout(image, inferer):
            raise InputError(
                "the network has dropout layers but never runs them, or they do not change its output; "
                "return class scores and not a mask, or use the sampler 'tta' or 'ensemble'"
            )
        return runner
    is_ensemble = len(networks) > 1
    is_sde = all(isinstance(network, SelfSampling) for network in networks)
    if is_ensemble or is_sde:
        return create_runner(Sampler(ensemble=is_ensemble, sde=is_sde))
    with contextlib.suppress(NoDropoutError):
        runner = create_runner(Sampler(dropout=True))
        if runner.has_effective_dropout(image, inferer):
            return runner
    return create_runner(Sampler(tta=Augmentation()))
