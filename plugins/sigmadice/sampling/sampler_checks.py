"""Checks, without running a network, that a sampler and a pass count suit it."""

from collections.abc import Sequence

import torch
from torch import nn

from sigmadice.errors import InputError
from sigmadice.sampling.checkpoints import compute_weights_digest
from sigmadice.sampling.dropout import has_dropout
from sigmadice.sampling.dropout_calls import may_call_dropout
from sigmadice.sampling.sampler import Sampler
from sigmadice.sampling.self_sampling import SelfSampling
from sigmadice.sampling.wrappers import unwrap_network

MIN_PASS_COUNT = 2
MAX_PASS_COUNT = 1000
NO_DROPOUT_MESSAGE = "the network has no dropout; use the sampler 'tta' or 'ensemble'"


class NoDropoutError(InputError):
    """The sampler `dropout` was requested for a network that has none."""


def check_pass_count(pass_count: int) -> None:
    """Validate a number of passes.

    Args:
        pass_count: The value of the setting `passes`.

    Raises:
        InputError: Unless it is an integer from `MIN_PASS_COUNT` to `MAX_PASS_COUNT`.
    """
    is_integer = isinstance(pass_count, int) and not isinstance(pass_count, bool)
    if not is_integer or not MIN_PASS_COUNT <= pass_count <= MAX_PASS_COUNT:
        raise InputError(f"passes must be a whole number from {MIN_PASS_COUNT} to {MAX_PASS_COUNT}, not {pass_count!r}")


def check_sampler(networks: Sequence[nn.Module], sampler: Sampler, pass_count: int) -> None:
    """Check that `networks` have each source of randomness that `sampler` names.

    Args:
        networks: One network, or the members of an ensemble.
        sampler: The requested sampler.
        pass_count: The requested number of passes.

    Raises:
        NoDropoutError: If `sampler.dropout` is set, and a network can have no dropout.
        InputError: If `pass_count` is invalid, or another source of randomness is missing.
    """
    check_pass_count(pass_count)
    networks = [unwrap_network(network) for network in networks]
    if not sampler.name:
        raise InputError("the sampler has no source of randomness")
    if sampler.ensemble and len(networks) < 2:
        raise InputError(f"the sampler '{sampler.name}' needs two or more networks or checkpoints")
    if not sampler.ensemble and len(networks) > 1:
        raise InputError(f"the sampler '{sampler.name}' needs one network; add 'ensemble' for more")
    if sampler.ensemble and all(_have_equal_weights(networks[0], network) for network in networks[1:]):
        raise InputError("the ensemble's members all have the same weights, so they would show no uncertainty")
    if sampler.dropout and not all(has_dropout(network) or may_call_dropout(network) for network in networks):
        raise NoDropoutError(NO_DROPOUT_MESSAGE)
    if sampler.sde and not all(isinstance(network, SelfSampling) for network in networks):
        raise InputError("the sampler 'sde' needs an SDE U-Net")


def _have_equal_weights(first: nn.Module, second: nn.Module) -> bool:
    first_values = list(first.state_dict().values())
    second_values = list(second.state_dict().values())
    if not first_values:
        # Frozen TorchScript holds its weights as constants, and a callable can hold them outside torch.
        is_same_callable = getattr(first, "function", None) is getattr(second, "function", None)
        return is_same_callable and compute_weights_digest([first]) == compute_weights_digest([second])
    return len(first_values) == len(second_values) and all(
        torch.equal(first_value, second_value)
        for first_value, second_value in zip(first_values, second_values, strict=True)
        if isinstance(first_value, torch.Tensor)
    )
