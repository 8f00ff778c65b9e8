"""A study's model as a stock MONAI bundle. Its config takes only the network and a plain loop of passes from here."""

import torch
from monai.inferers import SimpleInferer
from torch import nn

from benchmarks.peers import accumulate_passes, wrap_for_plain_loop
from sigmadice.networks import UNet

PASS_COUNT = 20


def build_network(job: dict) -> nn.Module:
    """Create the UNet of the job's `plan` on its `device`."""
    plan = job["plan"]
    return UNet(2, 1, 1, plan["features"], plan["strides"]).to(job["device"])


def compute_mean_probability(images: torch.Tensor, network: nn.Module) -> torch.Tensor:
    """Average `PASS_COUNT` dropout passes. MONAI's metadata is removed first, since it would slow each layer."""
    dropout_network = wrap_for_plain_loop(network)
    probability_sum, _ = accumulate_passes(dropout_network, images.as_tensor(), SimpleInferer(), PASS_COUNT)
    return probability_sum / PASS_COUNT
