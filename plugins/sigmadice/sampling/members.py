"""Preparation of a network for sampling: a copy in which only the requested sources of randomness are enabled."""

from functools import cached_property

from torch import nn

from sigmadice.errors import InputError
from sigmadice.sampling.calls import NetworkCall
from sigmadice.sampling.copying import copy_network
from sigmadice.sampling.dropout import enable_dropout, has_dropout
from sigmadice.sampling.dropout_calls import DropoutInterceptor, DropoutPlan, plan_dropout_calls, set_training_flags
from sigmadice.sampling.forward import Forward, PlainForward
from sigmadice.sampling.optimization.fast_forward import create_fast_forward
from sigmadice.sampling.sampler import Sampler
from sigmadice.sampling.sampler_checks import NO_DROPOUT_MESSAGE, NoDropoutError
from sigmadice.sampling.self_sampling import SelfSampling


class Member:
    """One network of an ensemble, or the only one, prepared for a sampler.

    Args:
        original: The host's unwrapped network. It is not modified.
        sampler: The sources of randomness to enable.
        example: A call that the network accepts. Without it, only dropout layers are found, and no dropout functions.
        rewrite: Whether `forward` may be a fast path.

    Attributes:
        dropout_plan: How the network's dropout functions run.
        network: The sampling copy.
        plain_forward: Runs `network` without optimization.
        forward: Gives the draws of `plain_forward`, as fast as possible.

    Raises:
        NoDropoutError: If `sampler.dropout` is set, and the network has no dropout.
        InputError: If `sampler.tta` is set, and `example` has an extra argument on the image's grid.
    """

    def __init__(self, original: nn.Module, sampler: Sampler, example: NetworkCall | None, rewrite: bool) -> None:
        self.original = original
        self.dropout_plan = DropoutPlan()
        if example is not None:
            if sampler.tta and example.has_spatial_argument:
                raise InputError(
                    "the sampler 'tta' cannot transform an extra argument with the image; use 'dropout' or 'ensemble'"
                )
            self.dropout_plan = plan_dropout_calls(original, example, sampler.dropout)
        if sampler.dropout and not (has_dropout(original) or self.dropout_plan.has_calls):
            raise NoDropoutError(NO_DROPOUT_MESSAGE)
        self.network = self._create_copy(sampler)
        self.plain_forward = PlainForward(self.network)
        self.forward: Forward = create_fast_forward(self.plain_forward) if rewrite else self.plain_forward

    @cached_property
    def deterministic_network(self) -> nn.Module:
        """A copy with all randomness disabled."""
        return self._create_copy(Sampler())

    def _create_copy(self, sampler: Sampler) -> nn.Module:
        network = copy_network(self.original)
        plan = self.dropout_plan
        if sampler.dropout:
            enable_dropout(network)
        if sampler.sde and isinstance(network, SelfSampling):
            network.start_sampling()
        if sampler.dropout and plan.has_calls:
            set_training_flags(network, plan.training_classes)
            return DropoutInterceptor(network, is_enabled=True, skipped_indices=plan.skipped_indices)
        return DropoutInterceptor(network, is_enabled=False) if plan.is_always_active else network
