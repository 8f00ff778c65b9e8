"""The default preset's output layer: a distribution over whole masks, from which the aleatoric uncertainty comes."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from monai.networks.layers import Conv, Pool
from torch import nn

from sigmadice.networks.unet import PRIOR_LOGIT

# Of every voxel, in a draw from which its class is absent.
ABSENT_LOGIT = -30.0
PRESENCE_HIDDEN_SIZE = 64


class AleatoricHead(nn.Module):
    """Predicts for each class its logits, a low-rank Gaussian noise on them, and whether it is present at all.

    Args:
        features: the U-Net's channel count at each level.
        strides: the U-Net's stride along each axis from each level to the next.
        class_count: the number of foreground classes.
        softmax: whether the logits start with a background channel, which is fixed at zero.
        rank: the number of diffusion maps for each class.
    """

    def __init__(
        self, features: Sequence[int], strides: Sequence[Sequence[int]], class_count: int, softmax: bool, rank: int
    ) -> None:
        super().__init__()
        spatial_dims = len(strides[0])
        self.class_count = class_count
        self.background_channel_count = 1 if softmax else 0
        self.rank = rank
        self.maps = Conv[Conv.CONV, spatial_dims](features[0], class_count * (1 + rank), 1)
        nn.init.zeros_(self.maps.bias)
        nn.init.constant_(self.maps.bias[:class_count], -PRIOR_LOGIT)
        self.poolings = nn.ModuleList(
            Pool[Pool.AVG, spatial_dims](tuple(stride), divisor_override=1) for stride in strides
        )
        self.presence = nn.Sequential(
            nn.Linear(1 + sum(features[1:]), PRESENCE_HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(PRESENCE_HIDDEN_SIZE, class_count),
        )

    def forward(self, levels: list[torch.Tensor], include_distribution: bool) -> torch.Tensor:
        """Compute the network's output.

        Args:
            levels: the feature maps of each level, finest first.
            include_distribution: if false, return only the logits, each capped by its class's presence logit.

        Returns:
            (batch, channel, *spatial). With `include_distribution`, the channels are the logits, `rank` diffusion
            maps for each class, and each class's presence logit, which is constant in a window.
        """
        maps = self.maps(levels[0])
        logits = maps[:, : self.class_count]
        presence = self._compute_presence_logits(logits.detach(), levels).to(maps.dtype)
        outputs = [maps, presence.expand_as(logits)] if include_distribution else [torch.minimum(logits, presence)]
        if self.background_channel_count:
            outputs.insert(0, torch.zeros_like(maps[:, :1]))
        return torch.cat(outputs, 1)

    def _compute_presence_logits(self, logits: torch.Tensor, levels: list[torch.Tensor]) -> torch.Tensor:
        """(batch, class, 1, ...), from the size of each class's soft mask and the coarser levels' means inside it."""
        soft_mask = logits.float().sigmoid().square()
        mask_size = soft_mask.flatten(2).sum(2, keepdim=True) + 0.01
        inputs = [mask_size.log() / 2 - 1.5]  # Scaled to about the range of the features.
        for index, pooling in enumerate(self.poolings):
            soft_mask = pooling(soft_mask)
            features = levels[index + 1].flatten(2)
            inputs.append((soft_mask.flatten(2) / mask_size).to(features.dtype) @ features.mT)
        presence = self.presence(torch.cat(inputs, 2).to(logits.dtype)).diagonal(0, 1, 2)
        return presence.reshape(list(presence.shape) + [1] * (logits.ndim - 2))

    def split_output(self, output: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Split the channels with one operation, which has a far cheaper gradient than three slices.

        Args:
            output: the result of `forward` with `include_distribution`.

        Returns:
            The logits, the diffusion maps and the presence logits, each (batch, channel, *spatial).
        """
        logit_count = self.background_channel_count + self.class_count
        return output.split([logit_count, self.rank * self.class_count, self.class_count], 1)

    def compute_contour_logits(
        self, logits: torch.Tensor, diffusion: torch.Tensor, increments: torch.Tensor
    ) -> torch.Tensor:
        """Compute the foreground logits plus the sum over r of diffusion[r] dW[r].

        Args:
            logits: from `split_output`.
            diffusion: from `split_output`.
            increments: dW, ([batch,] draw, rank). Each applies to the whole image, so a contour moves coherently.

        Returns:
            (batch, draw, class, *spatial).
        """
        noise = increments @ diffusion.reshape(len(diffusion), self.rank, -1)
        return noise.unflatten(2, (-1, *logits.shape[2:])).add_(logits[:, None, self.background_channel_count :])

    def sample_logits(self, output: torch.Tensor, draw_count: int, rng: np.random.Generator) -> torch.Tensor:
        """Draw whole masks. A class with presence probability q is in a fraction q of the draws.

        Args:
            output: the result of `forward` with `include_distribution`.
            draw_count: the number of draws.
            rng: the source of all random numbers.

        Returns:
            Logits of (batch, draw, channel, *spatial).
        """
        spatial_dims = output.ndim - 2
        increments = torch.from_numpy(sample_antithetic_normals(draw_count, self.rank, rng)).to(output)
        # Each class ranks the draws in its own order, by antithetic pair, so that the remaining draws stay balanced.
        pair_scores = rng.random((draw_count, self.class_count))[np.arange(draw_count) // 2]
        draw_ranks = pair_scores.argsort(0, kind="stable").argsort(0)
        min_presence = torch.from_numpy((draw_ranks + 0.5) / draw_count).logit().to(output)
        min_presence = min_presence.reshape(*min_presence.shape, *[1] * spatial_dims)

        logits, diffusion, presence = self.split_output(output)
        logits = self.compute_contour_logits(logits, diffusion, increments)
        corner_presence = presence[:, :, *[slice(1)] * spatial_dims]
        if output.is_cpu and torch.equal(presence, corner_presence.expand_as(presence)):
            # With one window, a class is absent from whole draws. Filling those is far faster than `masked_fill_`.
            for index in (corner_presence[:, None] < min_presence).flatten(2).nonzero().tolist():
                logits[*index].fill_(ABSENT_LOGIT)
        else:
            logits.masked_fill_(presence[:, None] < min_presence, ABSENT_LOGIT)
        if self.background_channel_count:
            return torch.cat([torch.zeros_like(logits[:, :, :1]), logits], 2)
        return logits


def sample_antithetic_normals(count: int, rank: int, rng: np.random.Generator) -> np.ndarray:
    """Draw normal vectors in pairs (z, -z), orthogonalised so that a few already have the identity as covariance.

    Args:
        count: the number of vectors.
        rank: their length.
        rng: the source of the random numbers.

    Returns:
        (count, rank).
    """
    normals = rng.standard_normal((math.ceil(count / 2), rank))
    left_vectors, _, right_vectors = np.linalg.svd(normals, full_matrices=False)
    orthogonal = left_vectors @ right_vectors * max(normals.shape) ** 0.5
    return np.stack([orthogonal, -orthogonal], 1).reshape(-1, rank)[:count]
