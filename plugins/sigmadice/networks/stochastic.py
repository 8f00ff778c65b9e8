"""The Euler-Maruyama step, and the Brownian motion that drives it."""

import numpy as np
import torch
from torch import nn

from sigmadice.sampling.noise import NoiseLayer


class BrownianIncrement(NoiseLayer):
    """Normal noise with variance `dt`. Training draws it from torch's generator, and a sampler from keyed generators.

    Args:
        dt: the time step.
        is_shared: whether a sampler draws the same noise in every sliding window of a pass.
    """

    __jit_ignored_attributes__ = ["draw_context"]

    def __init__(self, dt: float, is_shared: bool) -> None:
        super().__init__()
        self.dt = dt
        self.is_shared = is_shared

    def forward(self, reference: torch.Tensor) -> torch.Tensor:
        """Draw increments.

        Args:
            reference: gives their shape, dtype and device.

        Returns:
            The increments dW.
        """
        if self.training or torch.jit.is_scripting():
            return torch.randn_like(reference) * self.dt**0.5
        return self._sample_keyed_normals(reference) * self.dt**0.5

    @torch.jit.unused
    def _sample_keyed_normals(self, reference: torch.Tensor) -> torch.Tensor:
        channels_last_shape = (*reference.shape[2:], reference.shape[1])
        generators = self.iterate_generators(per_window=not self.is_shared)
        normals = np.stack([rng.standard_normal(channels_last_shape, np.float32) for rng in generators])
        return torch.from_numpy(normals).movedim(-1, 1).to(reference)


class EulerMaruyama(nn.Module):
    """The step x + f(x) dt + g(x) dW. It has noise only in training mode, or if `sampling` is set.

    Args:
        drift: computes f.
        diffusion: computes g. With `geometric`, it computes one s for each channel, and g is s x.
        dt: the time step.
        geometric: whether the noise is multiplicative, like that of a random weight on each channel.
    """

    def __init__(self, drift: nn.Module, diffusion: nn.Module, dt: float, geometric: bool = False) -> None:
        super().__init__()
        self.drift = drift
        self.diffusion = diffusion
        self.brownian = BrownianIncrement(dt, is_shared=geometric)
        self.dt = dt
        self.geometric = geometric
        self.sampling = False

    def forward(self, x: torch.Tensor, gain: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Take one step.

        Args:
            x: the state, (batch, channel, *spatial).
            gain: a factor on the diffusion, (batch, 1, 1, ...).

        Returns:
            The new state, and the diffusion, which is None if the step had no noise.
        """
        if not (self.training or self.sampling):
            return self.forward_without_noise(x), None
        diffusion = self.diffusion(x)
        if gain is not None:
            diffusion = diffusion * gain
        noise = diffusion * self.brownian(diffusion)
        perturbed = x * (1 + noise).to(x.dtype) if self.geometric else x + noise
        return torch.add(perturbed, self.drift(x), alpha=self.dt), diffusion

    def forward_without_noise(self, x: torch.Tensor) -> torch.Tensor:
        """Take one step of Euler's method.

        Args:
            x: the state, (batch, channel, *spatial).

        Returns:
            x + f(x) dt.
        """
        return torch.add(x, self.drift(x), alpha=self.dt)
