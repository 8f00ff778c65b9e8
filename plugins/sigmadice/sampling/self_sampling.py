"""The interface of a network that has its own source of randomness, such as the SDE U-Net."""

from typing import Protocol, runtime_checkable

import numpy as np
import torch

from sigmadice.sampling.diffusion_output import DiffusionOutput


@runtime_checkable
class SelfSampling(Protocol):
    """A network that the sampler `sde` can sample."""

    def start_sampling(self) -> None:
        """On a copy, enable the noise layers, and make `forward` return the input of `sample_data_draws`."""

    def sample_data_draws(self, output: torch.Tensor, rng: np.random.Generator) -> torch.Tensor | DiffusionOutput:
        """Sample the aleatoric noise of each pass.

        Args:
            output: The network's outputs for a whole image, (pass, channel, *spatial).
            rng: The source of the noise.

        Returns:
            Logits, (pass, data draw, class, *spatial), alone or with the diffusion.
        """
