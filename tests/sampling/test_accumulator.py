"""Running statistics equal those of all draws at once, and packed masks are lossless."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special

from sigmadice.errors import InputError
from sigmadice.sampling.accumulator import Accumulator
from sigmadice.sampling.decoder import OutputDecoder
from sigmadice.sampling.packed_masks import PackedMasks, compute_enclosing_box

OUTPUT_SHAPE = (3, 7, 5)  # (channel, *spatial)
MASK_SHAPE = (5, 4, 3)


def compute_expected_entropy(probabilities, activation):
    terms = special.entr(probabilities)
    if activation == "sigmoid":
        terms += special.entr(1 - probabilities)
    return terms.sum(axis=-len(OUTPUT_SHAPE))


@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.integers(1, 3), st.sampled_from(["softmax", "sigmoid"]))
def test_running_maps_equal_those_of_all_draws_at_once(group_sizes, data_draw_count, activation):
    rng = np.random.default_rng(group_sizes)
    logits = rng.normal(0, 3, (sum(group_sizes), data_draw_count, *OUTPUT_SHAPE)).astype(np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sigmadice.sampling.accumulator.CPU_SLAB_ELEMENT_COUNT", 60)
        accumulator = Accumulator(OutputDecoder.from_channel_count(OUTPUT_SHAPE[0], activation))
        for group in torch.tensor(logits).split(group_sizes):
            accumulator.add(group)
        entropy = accumulator.compute_entropy()

    logits = logits.astype(float)
    probabilities = special.softmax(logits, axis=2) if activation == "softmax" else special.expit(logits)
    draws = probabilities.reshape(-1, *OUTPUT_SHAPE)
    pass_means = probabilities.mean(1)
    np.testing.assert_allclose(accumulator.mean, draws.mean(0), atol=1e-6)
    np.testing.assert_allclose(accumulator.compute_variance(), draws.var(0, ddof=1), atol=1e-6)
    np.testing.assert_allclose(accumulator.compute_model_variance(1), pass_means.var(0, ddof=1)[1], atol=1e-6)
    np.testing.assert_allclose(entropy, compute_expected_entropy(draws.mean(0), activation), atol=1e-5)
    mean_pass_entropy = compute_expected_entropy(pass_means, activation).mean(0)
    np.testing.assert_allclose(accumulator.compute_mean_pass_entropy(), mean_pass_entropy, atol=1e-5)
    if data_draw_count > 1:
        data_variance = probabilities.var(1, ddof=1).mean(0)[1]
        np.testing.assert_allclose(accumulator.compute_data_variance(1), data_variance, atol=1e-6)
    else:
        assert accumulator.compute_data_variance(1) is None


def test_nan_logits_raise_an_error():
    with pytest.raises(InputError, match="NaN"):
        Accumulator(OutputDecoder.from_channel_count(1)).add(torch.full((2, 1, 1, 4, 4), torch.nan))


@given(st.lists(arrays(bool, (2, *MASK_SHAPE)), min_size=1, max_size=3))
def test_packed_masks_round_trip(groups):
    packed_masks = PackedMasks()
    for group in groups:
        packed_masks.add(group)
    expected = np.concatenate(groups)
    box = compute_enclosing_box(packed_masks.boxes, MASK_SHAPE)
    actual = np.zeros_like(expected)
    actual[:, *box] = np.concatenate(list(packed_masks.unpack_groups(box)))
    assert np.array_equal(actual, expected)


def test_large_masks_are_compressed():
    masks = np.ones((2, 400, 400), bool)
    masks[1, 7, 9] = False
    packed_masks = PackedMasks()
    packed_masks.add(masks)
    assert len(packed_masks.groups[0].bits) < 1000
    assert np.array_equal(packed_masks.count_votes(packed_masks.boxes[0]), masks.sum(0))
