"""Segmentation losses."""

import torch
from torch import nn
from torch.nn import functional

EPSILON = 1e-5
UNDRAWN = -1.0


def encode_one_hot(label: torch.Tensor, classes: range) -> torch.Tensor:
    """Convert class numbers to binary masks.

    Args:
        label: (batch, 1, *spatial).
        classes: the class number of each output channel.

    Returns:
        Floats of (batch, class, *spatial).
    """
    class_numbers = torch.arange(classes.start, classes.stop, device=label.device)
    return (label == class_numbers.view(1, -1, *[1] * (label.ndim - 2))).float()


def get_class_masks(label: torch.Tensor, class_count: int, spatial_dims: int) -> torch.Tensor:
    """Convert a batch's label, in either of its forms, to one mask per class.

    Args:
        label: class numbers, (batch, rater, *spatial), or masks, which are returned as they are.
        class_count: the number of foreground classes.
        spatial_dims: the number of spatial axes.

    Returns:
        Floats of (batch, rater, class, *spatial): 1 inside a class, 0 outside, and `UNDRAWN` throughout a patch whose
        case has no contour of the class.
    """
    if label.ndim > spatial_dims + 2:
        return label
    return encode_one_hot(label.flatten(0, 1)[:, None], range(1, class_count + 1)).unflatten(0, label.shape[:2])


def find_drawn_classes(masks: torch.Tensor) -> torch.Tensor:
    """Find the classes that were drawn for each patch.

    Args:
        masks: from `get_class_masks`, (batch, rater, class, *spatial).

    Returns:
        Booleans of (batch, class).
    """
    return masks[:, 0].flatten(2)[:, :, 0] != UNDRAWN


class DiceCrossEntropy(nn.Module):
    """Cross-entropy plus the mean of two soft Dice losses on the foreground classes.

    Dice per patch, over the classes in its label, weighs small lesions as the evaluation does. Dice over the whole
    batch penalises false positives of a class that a patch lacks, for which the first has no gradient.

    A class that was not drawn for a patch is left out of every term. Under softmax its probability is added to the
    background's, so that the cross-entropy is that of the marginal distribution.

    Args:
        activation: "softmax" if channel 0 of the logits is the background, or "sigmoid".
    """

    def __init__(self, activation: str) -> None:
        super().__init__()
        self.softmax = activation == "softmax"

    def forward(self, logits: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        """Compute the loss.

        Args:
            logits: (batch, channel, *spatial).
            label: class numbers, (batch, 1, *spatial), or masks as from `get_class_masks`, (batch, 1, class, *spatial).

        Returns:
            A scalar.
        """
        logits = logits.float().contiguous()
        if label.ndim > logits.ndim:
            target = label[:, 0].clamp(min=0)
            is_drawn = find_drawn_classes(label).view(*target.shape[:2], *[1] * (logits.ndim - 2))
            compute_terms = _compute_partial_softmax_terms if self.softmax else _compute_partial_sigmoid_terms
            cross_entropy, probability = compute_terms(logits, target, is_drawn)
        elif self.softmax:
            target = encode_one_hot(label, range(logits.shape[1]))
            log_probability = logits.log_softmax(1)
            cross_entropy = -(target * log_probability).sum(1).mean()
            probability = log_probability[:, 1:].exp()
            target = target[:, 1:]
        else:
            target = encode_one_hot(label, range(1, logits.shape[1] + 1))
            probability = logits.sigmoid()
            cross_entropy = functional.binary_cross_entropy_with_logits(logits, target)
        intersection = (probability * target).flatten(2).sum(2)
        predicted_size = probability.flatten(2).sum(2)
        label_size = target.flatten(2).sum(2)
        is_present = label_size > 0
        patch_losses = 1 - 2 * intersection / (predicted_size + label_size + EPSILON)
        patch_loss = (patch_losses * is_present).sum() / is_present.sum().clamp(min=1)
        batch_loss = 1 - ((2 * intersection.sum(0) + 1) / (predicted_size.sum(0) + label_size.sum(0) + 1)).mean()
        return cross_entropy + (patch_loss + batch_loss) / 2


def _compute_partial_softmax_terms(
    logits: torch.Tensor, target: torch.Tensor, is_drawn: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the cross-entropy, and the foreground probabilities with 0 for the undrawn classes."""
    log_probability = logits.log_softmax(1)
    is_excluded = torch.cat([torch.zeros_like(is_drawn[:, :1]), is_drawn], 1)
    log_unlabelled = log_probability.masked_fill(is_excluded, -torch.inf).logsumexp(1)
    log_foreground = log_probability[:, 1:]
    log_likelihood = (target * log_foreground).sum(1) + (1 - target.amax(1)) * log_unlabelled
    return -log_likelihood.mean(), log_foreground.exp() * is_drawn


def _compute_partial_sigmoid_terms(
    logits: torch.Tensor, target: torch.Tensor, is_drawn: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the mean cross-entropy of the drawn classes, and the probabilities with 0 for the others."""
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, target, is_drawn.float())
    return cross_entropy * is_drawn.numel() / is_drawn.sum().clamp(min=1), logits.sigmoid() * is_drawn
