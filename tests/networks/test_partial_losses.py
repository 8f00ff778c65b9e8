"""The losses on one mask per class, with undrawn and overlapping classes."""

import pytest
import torch

from sigmadice.networks import DiceCrossEntropy, SDELoss, SDEUNet
from sigmadice.networks.losses import UNDRAWN, get_class_masks
from sigmadice.networks.sde_loss import compute_consensus, compute_mask_consensus


def create_labels(rater_count=1):
    label = torch.randint(0, 4, (2, rater_count, 8, 8), generator=torch.Generator().manual_seed(0)).float()
    return label, get_class_masks(label, 3, 2)


def create_logits(channel_count):
    return torch.randn(2, channel_count, 8, 8, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(("activation", "channel_count"), [("softmax", 4), ("sigmoid", 3)])
def test_complete_masks_give_the_loss_of_class_numbers(activation, channel_count):
    label, masks = create_labels()
    loss = DiceCrossEntropy(activation)
    logits = create_logits(channel_count)
    torch.testing.assert_close(loss(logits, masks), loss(logits, label))


def test_softmax_loss_does_not_tell_an_undrawn_class_from_the_background():
    _, masks = create_labels()
    masks[0, :, 2] = UNDRAWN
    logits = create_logits(4)
    loss = DiceCrossEntropy("softmax")
    swapped_logits = logits[:, [3, 1, 2, 0]]
    torch.testing.assert_close(loss(torch.stack([swapped_logits[0], logits[1]]), masks), loss(logits, masks))
    assert abs(loss(torch.stack([logits[0], swapped_logits[1]]), masks) - loss(logits, masks)) > 1e-3


def test_sigmoid_loss_has_no_gradient_for_an_undrawn_class():
    _, masks = create_labels()
    masks[0, :, 2] = UNDRAWN
    masks[1, :, 2] = 0
    logits = create_logits(3).requires_grad_()
    DiceCrossEntropy("sigmoid")(logits, masks).backward()
    assert not logits.grad[0, 2].any()
    assert (logits.grad[1, 2] > 0).all()


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_sde_loss_has_no_presence_gradient_for_an_undrawn_class(activation):
    network = SDEUNet(2, 1, 4 if activation == "softmax" else 3, (4, 4, 4), ((2, 2),) * 2, activation=activation)
    _, masks = create_labels(rater_count=2)
    masks[0, :, 2] = UNDRAWN
    output = network.train()(create_logits(1)).detach().requires_grad_()
    SDELoss(network, activation, 10)(output, masks).backward()
    logit_gradient, _, presence_gradient = network.outlines.split_output(output.grad)
    assert presence_gradient.flatten(2).any(2).tolist() == [[True, True, False], [True, True, True]]
    assert activation == "softmax" or not logit_gradient[0, 2].any()


def test_consensus_of_masks_equals_that_of_class_numbers():
    label, masks = create_labels(rater_count=4)
    assert torch.equal(compute_mask_consensus(masks, True), get_class_masks(compute_consensus(label), 3, 2))
    assert torch.equal(compute_mask_consensus(masks, False), (masks.mean(1, keepdim=True) >= 0.5).float())
