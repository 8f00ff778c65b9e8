"""Keyed dropout has the distribution of torch's, with independent masks for different keys."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.networks.layers import DropPath
from scipy import stats
from torch import nn

from sigmadice.sampling.dropout import create_keyed_dropout
from sigmadice.sampling.forward import PlainForward
from sigmadice.sampling.noise import sample_bernoulli

CPU = torch.device("cpu")
HASH_KEYS = np.array([[1, 2]], np.uint32)
SIGNIFICANCE_LEVEL = 1e-3


def apply_keyed_dropout(layer, windows, pass_indices, key=(0, 0), first_window_index=0):
    """Return the outputs of the keyed equivalent of `layer`, (pass, window, ...)."""
    forward = PlainForward(nn.Sequential(create_keyed_dropout(layer)))
    window_indices = range(first_window_index, first_window_index + len(windows))
    return torch.cat(list(forward(windows, key, pass_indices, window_indices)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rate", [0.001, 0.1, 0.4, 0.5, 0.999])
def test_rate_is_exact_and_not_rounded_to_a_byte(rate, device):
    size = 2**23  # At 0.4, rounding to 102/256 would be nine standard errors off.
    dropped_count = size - int(sample_bernoulli(HASH_KEYS, size, rate, torch.device(device)).sum())
    assert stats.binomtest(dropped_count, size, rate).pvalue > SIGNIFICANCE_LEVEL


@given(st.integers(1, 100), st.sampled_from([0.0, 1.0]))
def test_rates_of_zero_and_one_give_constant_masks(size, rate):
    assert (sample_bernoulli(HASH_KEYS, size, rate, CPU) == 1 - rate).all()


@pytest.mark.parametrize("hash_keys", [[[0, 0], [0, 1]], [[0, 7], [1, 7]], [[2**32 - 9, 5], [3, 2**31]]])
def test_masks_of_adjacent_keys_are_independent_white_noise(hash_keys):
    first_mask, second_mask = sample_bernoulli(np.array(hash_keys, np.uint32), 2**20, 0.5, CPU).numpy()
    size = len(first_mask)
    assert stats.chisquare(np.bincount(np.packbits(first_mask > 0))).pvalue > SIGNIFICANCE_LEVEL
    power = np.abs(np.fft.rfft(first_mask - 0.5)[1:]) ** 2 / (size / 4)
    # The power of white noise is exponentially distributed at each frequency.
    assert power.max() < np.log(len(power) / SIGNIFICANCE_LEVEL)
    assert stats.binomtest(int((first_mask == second_mask).sum()), size).pvalue > SIGNIFICANCE_LEVEL


def test_masks_are_independent_between_neighbours_passes_windows_cases_and_seeds():
    windows = torch.ones(2, 4, 128, 128)
    masks = apply_keyed_dropout(nn.Dropout(0.4), windows, [0, 1]) > 0
    reference_mask = masks[0, 0]
    other_masks = [reference_mask.roll(1, axis) for axis in range(3)] + [masks[1, 0], masks[0, 1]]
    other_masks += [apply_keyed_dropout(nn.Dropout(0.4), windows, [0], key)[0, 0] > 0 for key in [(0, 1), (1, 0)]]
    for mask in other_masks:
        assert abs(np.corrcoef(reference_mask.flatten(), mask.flatten())[0, 1]) < 4 / mask.numel() ** 0.5


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Dropout(0.3), (3, 4, 4)),
        (nn.Dropout1d(0.3), (3, 4)),
        (nn.Dropout2d(0.3), (3, 4, 4)),
        (nn.Dropout3d(0.3), (3, 2, 2, 2)),
        (nn.AlphaDropout(0.3), (3, 4, 4)),
        (nn.FeatureAlphaDropout(0.3), (3, 4, 4)),
        (DropPath(0.3), (3, 4, 4)),
    ],
)
def test_keyed_layer_has_the_distribution_of_the_original(layer, shape):
    torch.manual_seed(0)
    pass_count = 1500
    window = torch.full((1, *shape), 2.0)
    actual = apply_keyed_dropout(layer, window, range(pass_count))[:, 0]
    expected = layer.train()(window.expand(pass_count, *shape))
    assert actual.unique().tolist() == pytest.approx(expected.unique().tolist(), abs=1e-5)
    # The number of kept elements has a different distribution if the mask is constant over the wrong axes.
    kept_counts = [(outputs == outputs.max()).flatten(1).sum(1) for outputs in (actual, expected)]
    assert stats.ks_2samp(*kept_counts, method="asymp").pvalue > SIGNIFICANCE_LEVEL


def test_channel_mask_is_equal_in_all_windows():
    (outputs,) = apply_keyed_dropout(nn.Dropout2d(0.5), torch.ones(3, 32, 4, 4), [0])
    assert torch.equal(outputs[0], outputs[2])


def test_element_mask_depends_on_the_window_index_and_not_on_the_batch():
    windows = torch.ones(3, 32, 4, 4)
    (batch_outputs,) = apply_keyed_dropout(nn.Dropout(0.5), windows, [0])
    (single_outputs,) = apply_keyed_dropout(nn.Dropout(0.5), windows[:1], [0], first_window_index=2)
    assert torch.equal(batch_outputs[2], single_outputs[0])


def test_layer_that_is_called_twice_draws_two_masks():
    layer = create_keyed_dropout(nn.Dropout(0.5))
    forward = PlainForward(nn.Sequential(layer, layer))
    (output,) = forward(torch.ones(1, 1, 200, 200), key=(0,), pass_indices=[0], window_indices=[0])
    assert (output > 0).float().mean() == pytest.approx(0.25, abs=0.01)
