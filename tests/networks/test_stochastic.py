"""The SDE U-Net's layers, compared with closed forms."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional

from sigmadice.networks.epistemic import MAX_NOVELTY_GAIN, PRIOR_STD, NoveltyGain, WeightPosterior
from sigmadice.networks.stochastic import EulerMaruyama
from sigmadice.networks.time_convolution import TimeConvolution
from sigmadice.sampling.noise import DrawContext

PATH_COUNT = 20_000
STEP_COUNT = 100
DT = 0.01


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def assert_moments(step, mean, variance):
    """After one unit of time from 2: within four standard errors, and 1 % for the step's size."""
    torch.manual_seed(0)
    x = torch.full((1, PATH_COUNT, 1), 2.0)
    for _ in range(STEP_COUNT):
        x, _ = step(x)
    squares = (x - x.mean()) ** 2
    assert abs(x.mean() - mean) < 4 * x.std() / PATH_COUNT**0.5 + 0.01 * mean
    assert abs(x.var() - variance) < 4 * squares.std() / PATH_COUNT**0.5 + 0.01 * variance


@pytest.mark.parametrize("is_keyed", [False, True])
def test_step_gives_an_ornstein_uhlenbeck_process(is_keyed):
    step = EulerMaruyama(FunctionModule(lambda x: -x), FunctionModule(lambda x: torch.full_like(x, 0.7)), DT)
    if is_keyed:
        step.eval()
        step.sampling = True
        step.brownian.draw_context = DrawContext()
        step.brownian.draw_context.start((0, 0), [(0, 0)])
    assert_moments(step, 2 * np.exp(-1), 0.7**2 / 2 * (1 - np.exp(-2)))


def test_geometric_step_gives_geometric_brownian_motion():
    step = EulerMaruyama(
        FunctionModule(lambda x: 0.3 * x), FunctionModule(lambda x: torch.full_like(x, 0.4)), DT, geometric=True
    )
    assert_moments(step, 2 * np.exp(0.3), 4 * np.exp(0.6) * (np.exp(0.4**2) - 1))


def test_step_without_noise_is_an_euler_step():
    step = EulerMaruyama(FunctionModule(torch.sin), FunctionModule(torch.ones_like), 0.25).eval()
    x = torch.linspace(0, 1, 6).view(1, 2, 3)
    torch.testing.assert_close(step(x)[0], x + 0.25 * x.sin())


@pytest.mark.parametrize("shape", [(5, 7), (1, 2), (4, 1, 3), (3, 5, 6)])
def test_time_convolution_equals_a_convolution_with_a_time_channel(shape):
    torch.manual_seed(0)
    # In float32 the summation order, which depends on the processor, exceeds the default tolerance.
    layer = TimeConvolution(len(shape), 2, 3, time=1.5, bias=True).double()
    x = torch.randn(2, 2, *shape, dtype=torch.float64)
    time_weight = layer.time_channel.weight
    weight = torch.cat([layer.convolution.weight, time_weight.T.reshape(3, 1, *[3] * len(shape))], 1)
    convolve = functional.conv2d if len(shape) == 2 else functional.conv3d
    expected = convolve(torch.cat([x, torch.full_like(x[:, :1], 1.5)], 1), weight, layer.convolution.bias, padding=1)
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(output.square().sum(), time_weight) for output in (layer(x), expected))
    )


def test_kl_divergence_equals_that_of_two_normals():
    layer = WeightPosterior(3)
    layer.log_ratio.data = torch.tensor([-0.4, 0.0, 0.1])
    posterior = torch.distributions.Normal(1.0, layer(torch.zeros(1, 3)))
    expected = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(1.0, PRIOR_STD)).sum()
    torch.testing.assert_close(layer.compute_kl_divergence(), expected)


def test_novelty_gain_is_one_in_distribution_and_maximal_for_smoothed_images():
    torch.manual_seed(0)
    novelty = NoveltyGain(8)
    training_features, new_features = torch.randn(2, 200, 8, 12, 12)
    smoothed_features = functional.avg_pool2d(new_features, 3, 1, 1)
    assert (novelty([smoothed_features]) == 1).all()
    novelty.fit([novelty.compute_feature_statistics([training_features])])
    low, high = stats.binom.interval(0.999, 200, [0.85, 0.95])
    assert low[0] <= (novelty([new_features]) == 1).sum() <= high[1]
    assert (novelty([smoothed_features]) == MAX_NOVELTY_GAIN).all()
