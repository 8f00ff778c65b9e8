"""The output of the SDE U-Net's `paper` preset, which has a diffusion map instead of several data draws."""

from typing import NamedTuple

import torch


class DiffusionOutput(NamedTuple):
    """The logits of some passes, with their diffusion.

    Attributes:
        logits: (pass, 1, class, *spatial).
        diffusion: The last diffusion layer's mean over channels, (pass, *spatial).
    """

    logits: torch.Tensor
    diffusion: torch.Tensor
