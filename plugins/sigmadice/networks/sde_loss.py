"""The loss of the SDE U-Net."""

import torch
from torch import nn
from torch.nn import functional

from sigmadice.networks.aleatoric import AleatoricHead
from sigmadice.networks.losses import DiceCrossEntropy, find_drawn_classes, get_class_masks
from sigmadice.networks.sde_unet import SDEUNet

TRAINING_DRAW_COUNT = 4
# The log-likelihood that one unit of loss on one training image counts as, against the weights' prior.
NATS_PER_IMAGE = 100.0


class SDELoss(nn.Module):
    """The training loss of an `SDEUNet`.

    The `paper` preset has `DiceCrossEntropy` alone. The default adds the energy score of its sampled masks, the
    cross-entropy of each class's presence, and the weights' KL divergence divided by `NATS_PER_IMAGE * images`.

    Args:
        network: the network in training.
        activation: "softmax" or "sigmoid".
        images: the number of training images.
    """

    def __init__(self, network: SDEUNet, activation: str, images: int) -> None:
        super().__init__()
        self.networks = (network,)  # In a tuple, so that its parameters are not registered in this module.
        self.image_count = images
        self.segmentation = DiceCrossEntropy(activation)

    def forward(self, output: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        """Compute the loss.

        Args:
            output: the network's output in training mode.
            label: class numbers, (batch, rater, *spatial), or masks as from `get_class_masks`. One rater is enough.

        Returns:
            A scalar.
        """
        (network,) = self.networks
        head = network.outlines
        has_masks = label.ndim > output.ndim
        consensus = compute_mask_consensus(label, self.segmentation.softmax) if has_masks else compute_consensus(label)
        if head is None:
            return self.segmentation(output, consensus)
        logits, diffusion, presence = head.split_output(output)
        logits = logits.float().contiguous()
        diffusion = diffusion.float().contiguous()
        masks = get_class_masks(label, head.class_count, output.ndim - 2)
        rater_masks = masks.clamp(min=0).transpose(1, 2).flatten(3).contiguous()
        is_marked = rater_masks.amax(3)
        presence_loss = functional.binary_cross_entropy_with_logits(
            presence.flatten(2)[:, :, 0].float(),
            is_marked.mean(2),
            find_drawn_classes(masks).float() if has_masks else None,
        )
        return (
            self.segmentation(logits, consensus)
            + compute_energy_score(_sample_soft_masks(head, logits, diffusion), rater_masks, is_marked)
            + presence_loss
            + network.compute_kl_divergence() / (NATS_PER_IMAGE * self.image_count)
        )


def compute_consensus(label: torch.Tensor) -> torch.Tensor:
    """Give each voxel the class with most votes, if it has at least half of the raters whose label is not empty.

    Args:
        label: class numbers, (batch, rater, *spatial).

    Returns:
        Class numbers, (batch, 1, *spatial).
    """
    if label.shape[1] == 1:
        return label
    voter_count = label.flatten(2).amax(2).gt(0).sum(1).reshape(-1, *[1] * (label.ndim - 1))
    consensus = torch.zeros_like(label[:, :1])
    max_votes = torch.zeros_like(label[:, :1])
    for class_number in range(1, int(label.max()) + 1):
        votes = (label == class_number).sum(1, keepdim=True, dtype=label.dtype)
        consensus = consensus.masked_fill(votes > max_votes, class_number)
        max_votes = torch.maximum(max_votes, votes)
    return consensus * (2 * max_votes >= voter_count)


def compute_mask_consensus(masks: torch.Tensor, is_exclusive: bool) -> torch.Tensor:
    """Apply the rule of `compute_consensus` to one mask per class.

    Args:
        masks: from `get_class_masks`, (batch, rater, class, *spatial).
        is_exclusive: whether a voxel keeps only its class with most votes. Otherwise each class is decided alone.

    Returns:
        Masks of (batch, 1, class, *spatial), with the same undrawn classes.
    """
    if masks.shape[1] == 1:
        return masks
    voter_count = masks.flatten(2).amax(2).gt(0).sum(1).reshape(-1, *[1] * (masks.ndim - 1))
    votes = masks.clamp(min=0).sum(1, keepdim=True)
    if is_exclusive:
        max_votes, indices = votes.max(2, keepdim=True)
        votes = torch.zeros_like(votes).scatter_(2, indices, max_votes)
    is_inside = (votes > 0) & (2 * votes >= voter_count)
    return masks[:, :1].clamp(max=0) + is_inside


def compute_energy_score(
    sampled_masks: torch.Tensor, rater_masks: torch.Tensor, is_marked: torch.Tensor
) -> torch.Tensor:
    """Compute E d(S, Y) - E d(S, S') / 2 with d = 1 - IoU, which is minimal when S is distributed as Y.

    Args:
        sampled_masks: S, (batch, class, draw, voxel).
        rater_masks: Y, (batch, class, rater, voxel).
        is_marked: 1 where a rater's mask is not empty, (batch, class, rater). Only those masks count, since the
            presence logit models the others.

    Returns:
        The mean over the classes that any rater marked, as a scalar.
    """
    draw_count = sampled_masks.shape[2]
    is_present = is_marked.amax(2)
    rater_distances = _compute_jaccard_distances(sampled_masks, rater_masks).mean(2)
    accuracy_term = (rater_distances * is_marked).sum(2) / is_marked.sum(2).clamp(min=1)
    pair_distances = _compute_jaccard_distances(sampled_masks, sampled_masks).triu(1)
    diversity_term = pair_distances.sum((2, 3)) / (draw_count * (draw_count - 1))
    return ((accuracy_term - diversity_term) * is_present).sum() / is_present.sum().clamp(min=1)


def _compute_jaccard_distances(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """From soft masks of (batch, class, m, voxel) and (batch, class, n, voxel) to (batch, class, m, n)."""
    intersection = first @ second.mT
    union = first.sum(3)[..., None] + second.sum(3)[..., None, :] - intersection
    return (union - intersection) / (union + 1)


def _sample_soft_masks(head: AleatoricHead, logits: torch.Tensor, diffusion: torch.Tensor) -> torch.Tensor:
    """Return probabilities of (batch, class, draw, voxel)."""
    # Stratified sampling, with one draw in each quartile of the normal distribution, reduces the gradient's variance.
    sort_keys, offsets = torch.rand(2, len(logits), TRAINING_DRAW_COUNT, head.rank, device=logits.device)
    increments = torch.special.ndtri((sort_keys.argsort(1) + offsets.clamp(0.01, 0.99)) / TRAINING_DRAW_COUNT)
    sampled_logits = head.compute_contour_logits(logits, diffusion, increments).flatten(3)
    if head.background_channel_count:
        return functional.pad(sampled_logits, (0, 0, 1, 0)).softmax(2)[:, :, 1:].transpose(1, 2)
    return sampled_logits.sigmoid().transpose(1, 2)
