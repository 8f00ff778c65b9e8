"""`sigmadice.estimate` and `UncertaintyInferer`, compared with plain torch loops."""

import copy

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.inferers import SlidingWindowInferer
from monai.networks.nets import UNet
from scipy import stats
from torch import nn

import sigmadice
from sigmadice.errors import InputError
from sigmadice.inferers import UncertaintyInferer
from sigmadice.measures.case import measure_case
from sigmadice.sampling.augmentation import Augmentation
from sigmadice.sampling.sampler import Sampler


def create_unet(dropout=0.4, seed=0):
    torch.manual_seed(seed)
    return UNet(2, 1, 2, (4, 8), (2,), num_res_units=1, norm="batch", dropout=dropout)


@pytest.fixture
def images():
    return torch.randn(2, 1, 16, 16, generator=torch.Generator().manual_seed(1))


def test_draws_have_the_distribution_of_a_plain_dropout_loop(images):
    network = create_unet().eval()
    pass_count = 600
    result = sigmadice.estimate(network, images[:1], passes=pass_count)
    for layer in network.modules():
        layer.training = isinstance(layer, nn.Dropout)
    with torch.no_grad():
        expected_draws = network(images[:1].expand(pass_count, -1, -1, -1)).softmax(1)[:, 1]
    z_scores = (result.mean[0, 1] - expected_draws.mean(0)) / (2 * expected_draws.var(0) / pass_count).sqrt()
    assert z_scores.abs().max() < 4.5
    assert z_scores.std() == pytest.approx(1, abs=0.2)
    assert result.variance[0, 1].mean().item() == pytest.approx(expected_draws.var(0).mean().item(), rel=0.03)
    volumes = measure_case(result.predictions[0]).passes[0]["volume"]
    assert stats.ks_2samp(volumes, (expected_draws > 0.5).sum((1, 2))).pvalue > 1e-3


def test_network_inputs_and_global_random_state_are_not_modified(images):
    network = create_unet().train()

    def get_state():
        return network.state_dict(), images, torch.get_rng_state(), np.random.get_state()[1]

    expected = copy.deepcopy(get_state())
    sigmadice.estimate(network, images, "dropout+tta", passes=3, labels=images > 0)
    assert all(layer.training for layer in network.modules())
    assert all(parameter.requires_grad for parameter in network.parameters())
    torch.testing.assert_close(get_state(), expected, atol=0, rtol=0)


def test_draws_depend_on_the_seed_and_not_on_the_case_order_or_window_batch_size(images):
    def estimate_mean(images, window_batch_size=1, seed=0):
        inferer = SlidingWindowInferer((8, 8), window_batch_size)
        return sigmadice.estimate(create_unet(), images, passes=4, inferer=inferer, seed=seed).mean

    expected = estimate_mean(images)
    assert torch.equal(estimate_mean(images.flip(0)).flip(0), expected)
    torch.testing.assert_close(estimate_mean(images, window_batch_size=4), expected)
    assert not torch.allclose(estimate_mean(images, seed=1), expected)


def test_ensemble_gives_the_mean_and_variance_of_its_members(images):
    members = [create_unet(seed=seed).eval() for seed in range(3)]
    result = sigmadice.estimate(members, images, "ensemble")
    with torch.no_grad():
        probabilities = torch.stack([member(images).softmax(1) for member in members])
    torch.testing.assert_close((result.mean, result.variance), (probabilities.mean(0), probabilities.var(0)))
    assert result.entropy.shape == result.mutual_information.shape == (2, 1, 16, 16)


class UnusedDropoutNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 1)
        self.dropout = nn.Dropout()

    def forward(self, images):
        return self.conv(images)


@pytest.mark.parametrize("network", [create_unet(dropout=0), UnusedDropoutNetwork()])
def test_network_without_effective_dropout_never_reports_zero_uncertainty(network, images):
    with pytest.raises(InputError, match="dropout"):
        sigmadice.estimate(network, images)
    result = sigmadice.estimate(network, images, "auto", passes=4)
    assert result.sampler == "tta"
    assert result.variance.mean() > 0
    assert result.rows[0]["epistemic"] is None


def test_dropout_inside_attention_is_enabled_and_reproducible(images):
    class AttentionNetwork(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(16, 2, dropout=0.5, batch_first=True)

        def forward(self, images):
            tokens = images[:, 0]
            output, _ = self.attention(tokens, tokens, tokens)
            return output[:, None]

    network = AttentionNetwork()
    first, second = (sigmadice.estimate(network, images, passes=3) for _ in range(2))
    assert first.variance.mean() > 0
    assert torch.equal(first.mean, second.mean)


@pytest.mark.parametrize("shape", [(40, 56), (40, 56, 3)])
def test_spatial_augmentation_is_inverted_and_mirroring_is_off_by_default(shape):
    rows, columns = np.indices(shape)[:2]
    gaussian = np.exp(-((rows - 12) ** 2 + (columns - 36) ** 2) / 60)
    logits = torch.tensor(8 * gaussian - 4, dtype=torch.float32)[None, None]
    spatial_augmentation = Augmentation(contrast=0, brightness=0, noise=0, mirror=(0, 1))
    result = sigmadice.estimate(nn.Identity(), logits, Sampler(tta=spatial_augmentation), passes=8)
    torch.testing.assert_close(result.mean, logits.sigmoid(), atol=0.04, rtol=0)
    assert Sampler.from_name("tta").tta.mirror == ()


def test_rows_use_the_affine_and_accept_one_hot_labels(images):
    labels = (images > 0).long()
    one_hot_labels = torch.cat([1 - labels, labels], 1)
    affine = torch.diag(torch.tensor([2.0, 3, 1, 1]))
    pixel_rows = sigmadice.estimate(create_unet(), images, passes=3, labels=labels[:, 0]).rows
    millimetre_rows = sigmadice.estimate(
        create_unet(), MetaTensor(images, affine), passes=3, labels=one_hot_labels
    ).rows
    assert [row["dice"] for row in pixel_rows] == [row["dice"] for row in millimetre_rows]
    assert millimetre_rows[1]["label_volume"] == pytest.approx(6 * labels[1].sum().item())
    assert millimetre_rows[1]["volume_unit"] == "mm2"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"passes": 1}, "passes must be"),
        ({"sampler": "dropuot"}, "did you mean 'dropout'"),
        ({"sampler": "ensemble"}, "two or more"),
        ({"sampler": "sde"}, "SDE U-Net"),
        ({"labels": torch.zeros(2, 8, 8)}, "do not fit"),
        ({"labels": torch.full((2, 16, 16), 3)}, "holds class 3"),
        ({"network": [create_unet(), create_unet()], "sampler": "ensemble"}, "same weights"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments, message, images):
    with pytest.raises(InputError, match=message):
        sigmadice.estimate(**{"network": create_unet(), "images": images, "passes": 2} | arguments)


@torch.no_grad()
def test_inferer_returns_the_host_output_and_detects_changed_weights_and_rates(images):
    network = create_unet().eval()
    host_inferer = SlidingWindowInferer((8, 8))
    inferer = UncertaintyInferer(host_inferer, passes=3)

    def assert_estimate_is_current():
        inferer(inputs=images, network=network)
        assert torch.equal(inferer.last.mean, sigmadice.estimate(network, images, passes=3, inferer=host_inferer).mean)

    assert torch.equal(inferer(inputs=images, network=network), host_inferer(images, network))
    network.load_state_dict(create_unet(seed=5).state_dict())
    assert_estimate_is_current()
    next(layer for layer in network.modules() if isinstance(layer, nn.Dropout)).p = 0.1
    assert_estimate_is_current()


@pytest.mark.gpu
def test_gpu_equals_cpu_within_sampling_error(images):
    pass_count = 400
    cpu_result = sigmadice.estimate(create_unet(), images, passes=pass_count)
    gpu_result = sigmadice.estimate(create_unet().cuda(), images, passes=pass_count)
    standard_error = (2 * cpu_result.variance / pass_count).sqrt()
    assert ((gpu_result.mean.cpu() - cpu_result.mean).abs() < 5 * standard_error + 1e-3).all()
