"""The SDE U-Net, its loss, and the uncertainty scores from its draws."""

import itertools

import numpy as np
import pytest
import torch
from monai.inferers import SlidingWindowInferer

import sigmadice
from sigmadice.errors import InputError
from sigmadice.estimation import create_draw_key
from sigmadice.measures.case import measure_case
from sigmadice.networks import SDELoss, SDEUNet
from sigmadice.networks.aleatoric import sample_antithetic_normals
from sigmadice.networks.sde_loss import compute_consensus, compute_energy_score
from sigmadice.networks.stochastic import EulerMaruyama
from sigmadice.sampling.passes import PassRunner
from sigmadice.sampling.sampler import Sampler


def build_small_network(dims=2, classes=1, preset="default", **settings):
    """With logits around zero, so that an untrained network's draws are not all empty."""
    torch.manual_seed(0)
    network = SDEUNet(dims, 1, classes, [4, 4, 8], preset=preset, **settings)
    if preset == "default":
        network.outlines.presence[-1].bias.data.fill_(1)
    (network.head or network.outlines.maps).bias.data.zero_()
    return network


def test_paper_preset_has_the_published_size_and_nine_steps():
    with torch.device("meta"):
        network = SDEUNet(2, 1, 1, preset="paper")
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(62.5e6, rel=0.002)
    assert sum(isinstance(layer, EulerMaruyama) for layer in network.modules()) == 9


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(("dims", "classes", "preset"), [(2, 1, "default"), (3, 3, "default"), (3, 2, "paper")])
def test_all_weights_get_gradients_in_mixed_precision_and_network_exports(dims, classes, preset):
    network = build_small_network(dims, classes, preset)
    x = torch.randn(2, 1, *[8] * dims)
    with torch.autocast("cpu", torch.bfloat16):
        output = network(x)
    label = torch.randint(max(classes, 2), (2, 3, *[8] * dims)).float()
    SDELoss(network, "softmax" if classes > 1 else "sigmoid", images=10)(output, label).backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in network.parameters())
    logits = network.eval()(x)
    assert logits.shape == (2, classes, *[8] * dims)
    torch.testing.assert_close(torch.jit.script(network)(x), logits)


def test_pass_has_the_same_random_weights_in_every_window():
    image = torch.randn(1, 8, 8, generator=torch.Generator().manual_seed(0)).tile(1, 2, 1)
    passes = PassRunner([build_small_network()], Sampler(sde=True), 3, rewrite=False)
    logits = torch.cat(list(passes(image, SlidingWindowInferer((8, 8), overlap=0), (0, 0))))
    assert logits.shape == (3, 32, 1, 16, 8) and not torch.allclose(logits[0], logits[1])
    torch.testing.assert_close(logits[..., :8, :], logits[..., 8:, :])


def test_draws_have_the_predicted_mean_covariance_and_presence():
    head = build_small_network(classes=3, rank=2).outlines
    rng = np.random.default_rng(0)
    output = torch.randn(1, 9, 2, 2, generator=torch.Generator().manual_seed(0))
    output[:, 7] = 20  # The presence logits: probabilities 1 and 1/4.
    output[:, 8] = np.log(1 / 3)
    draws = head.sample_logits(output, 16, rng)[0].flatten(2)
    diffusion = output[0, [3, 5]].flatten(1)
    assert not draws[:, 0].any()
    torch.testing.assert_close(draws[:, 1].mean(0), output[0, 1].flatten())
    torch.testing.assert_close(draws[:, 1].T.cov(correction=0), diffusion.T @ diffusion)
    assert (draws[:, 2] > -20).sum(1).sort().values.tolist() == [0] * 12 + [4] * 4
    assert sample_antithetic_normals(5, 6, rng).shape == (5, 6)


def test_energy_score_is_minimal_for_the_raters_distribution():
    masks = torch.zeros(1, 1, 3, 1000)
    masks[..., 0, :400] = 1
    masks[..., 1, :800] = 1  # The third rater's mask is empty, and does not count.

    def compute_expected_score(probability):
        return sum(
            np.prod([probability if rater else 1 - probability for rater in pair])
            * compute_energy_score(masks[:, :, list(pair)], masks, masks.amax(3))
            for pair in itertools.product([0, 1], repeat=2)
        )

    assert min([0, 0.25, 0.5, 0.75, 1], key=compute_expected_score) == 0.5
    assert compute_expected_score(0.5) == pytest.approx(0.5 / 4, abs=1e-3)  # Half the mean distance of two raters.


def test_consensus_ignores_raters_with_empty_labels():
    label = torch.tensor([[1, 1, 2, 0], [1, 0, 2, 2], [1, 0, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]]).float()
    assert compute_consensus(label[None]).tolist() == [[[1, 0, 2, 0]]]


def compute_reference_disagreement(masks):
    pairs = [pair for pass_masks in masks for pair in itertools.combinations(pass_masks, 2)]
    return np.mean([(first ^ second).sum() / max((first | second).sum(), 1) for first, second in pairs])


def test_case_and_slice_scores_follow_their_formulas():
    network = build_small_network(3, draws=6)
    image = torch.randn(1, 1, 8, 12, 4)
    result = sigmadice.estimate(network, image, "auto", passes=3)
    key = create_draw_key(0, result.predictions[0].scan)
    draws = torch.cat(list(PassRunner([network], Sampler(sde=True), 3)(image[0], None, key))).sigmoid()[:, :, 0].numpy()
    slices = measure_case(result.predictions[0]).slices
    assert result.sampler == "sde" and len(slices) == 4
    for row, probabilities in [(result.rows[0], draws), *((row, draws[..., row["slice"]]) for row in slices)]:
        union = (probabilities >= 0.5).any((0, 1))
        passes = probabilities.mean(1)
        assert row["aleatoric"] == pytest.approx(compute_reference_disagreement(probabilities >= 0.5))
        assert row["epistemic"] == pytest.approx(passes.std(0, ddof=1)[union].sum() / passes.mean(0)[union].sum(), 1e-3)


def test_paper_preset_reports_the_papers_scores_in_separate_columns():
    network = build_small_network(3, preset="paper")
    last_diffusion = network.decoder[-1].step.diffusion[0]
    last_diffusion.convolution.weight.data.zero_()
    last_diffusion.time_channel.weight.data.zero_()
    last_diffusion.convolution.bias.data.fill_(-1)
    result = sigmadice.estimate(network, torch.randn(1, 1, 8, 12, 4), "sde", passes=4)
    (row,) = result.rows
    slices = measure_case(result.predictions[0]).slices
    assert [scores["aleatoric_paper"] for scores in (row, *slices)] == pytest.approx([1 / (1 + np.e)] * 5)
    assert row["epistemic_paper"] == pytest.approx(result.variance.mean().item(), 1e-4) and row["epistemic_paper"] > 0
    expected = result.variance.mean((0, 1, 2, 3)).tolist()
    assert [scores["epistemic_paper"] for scores in slices] == pytest.approx(expected, 1e-4)
    assert row["aleatoric"] is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"preset": "papr"}, "did you mean 'paper'"), ({"strides": [[2, 2]]}, "stride"), ({"draws": 1}, "draws")],
)
def test_invalid_settings_are_named_in_the_error(settings, message):
    with pytest.raises(InputError, match=message):
        SDEUNet(2, 1, 1, **settings)
