"""The largest-component filter, against scikit-image on one mask at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage import measure

from sigmadice.data.geometry.resampling import Grid
from sigmadice.sampling import accumulator, components, prediction
from sigmadice.sampling.decoder import OutputDecoder


def keep_largest_slowly(mask):
    numbers = measure.label(mask, connectivity=mask.ndim)
    regions = measure.regionprops(numbers)
    max_area = max((region.area for region in regions), default=0)
    return np.isin(numbers, [region.label for region in regions if region.area == max_area])


@given(
    shape=st.lists(st.integers(1, 14), min_size=2, max_size=3),
    density=st.sampled_from([0, 0.005, 0.03, 0.1, 0.3, 1]),
    group_voxel_count=st.sampled_from([1, 400, 2**19]),
    seed=st.integers(0, 1000),
)
def test_each_draw_keeps_its_own_largest_component(shape, density, group_voxel_count, seed):
    masks = np.random.default_rng(seed).random((7, *shape)) < density
    masks[2] = False
    expected = np.stack([keep_largest_slowly(mask) for mask in masks])
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(components, "MAX_GROUP_VOXEL_COUNT", group_voxel_count)
        components.keep_largest_component(masks)
    np.testing.assert_array_equal(masks, expected)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_passes_and_mean_are_filtered_across_slabs(activation, monkeypatch):
    monkeypatch.setattr(accumulator, "CPU_SLAB_ELEMENT_COUNT", 1)
    monkeypatch.setattr(prediction, "MAX_RESAMPLED_ELEMENT_COUNT", 1)
    logits = torch.randn(3, 2, 3, 12, 10, generator=torch.Generator().manual_seed(0)) - 0.5
    plain = OutputDecoder.from_channel_count(3, activation)
    decoder = OutputDecoder(activation, plain.classes, plain.threshold, largest_component_classes=plain.classes[1:2])
    statistics = prediction.accumulate_draws([logits.clone()], lambda _: decoder)
    grid = Grid((12, 10), np.eye(4))
    mean_mask = prediction.compute_mask(statistics.mean, decoder, grid, grid)
    probabilities = torch.cat([plain.compute_probabilities(logits.flatten(0, 1)), statistics.mean[None]]).numpy()
    for index, output_class in enumerate(decoder.classes):
        channel = output_class.channel
        expected = probabilities.argmax(1) == channel if activation == "softmax" else probabilities[:, channel] >= 0.5
        if index == 1:
            expected = np.stack([keep_largest_slowly(mask) for mask in expected])
        [draws] = statistics.masks[index].unpack_groups((slice(0, 12), slice(0, 10)))
        np.testing.assert_array_equal(draws, expected[:-1])
        np.testing.assert_array_equal(output_class.extract_from_masks(mean_mask[None])[0], expected[-1])
