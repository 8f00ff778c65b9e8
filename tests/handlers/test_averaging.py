"""The mean of a network's weights over the last steps."""

import pytest
import torch
from ignite.engine import Engine

from sigmadice.handlers import WeightAveragingHandler


@pytest.mark.parametrize(("fraction", "expected"), [(0.25, 7.5), (1, 4.5), (0, 8)])
def test_weights_and_statistics_become_their_mean_over_the_last_steps(fraction, expected):
    network = torch.nn.BatchNorm1d(1)

    def set_state(engine, step):
        network.weight.data.fill_(step)
        network.running_mean.fill_(step)

    engine = Engine(set_state)
    WeightAveragingHandler(network, steps=8, fraction=fraction).attach(engine)
    engine.run(range(1, 9))
    assert (network.weight.item(), network.running_mean.item()) == pytest.approx((expected, expected))
