"""The fused layers equal the torch layers that they replace."""

import copy
import math
from typing import NamedTuple

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from sigmadice.sampling.optimization import fused_layers

IN_CHANNELS = 3
MIN_INPUT_SIDE = 5


class ConvolutionCase(NamedTuple):
    input_size: tuple
    out_channels: int
    settings: dict  # `stride`, `padding` and `kernel_size`, each with a value per axis.


@st.composite
def generate_convolution_cases(draw):
    spatial_dims = draw(st.sampled_from([2, 3]))

    def draw_integers(low, high, count=spatial_dims):
        return draw(st.tuples(*[st.integers(low, high)] * count))

    settings = {"stride": draw_integers(1, 3), "padding": draw_integers(0, 2), "kernel_size": draw_integers(1, 4)}
    # The size of the last axis and `out_channels` determine the fold factor.
    input_size = (*draw_integers(MIN_INPUT_SIDE, 7, spatial_dims - 1), draw(st.sampled_from([5, 8, 16, 32])))
    return ConvolutionCase(input_size, draw(st.sampled_from([1, 2, 5, 8, 20])), settings)


def assert_equals_convolution(actual, convolution, inputs, addend=0.0, slope=1.0):
    """Compare with float64. A float32 sum of n terms, in any order, errs by at most n eps times their absolute sum."""
    reference = copy.deepcopy(convolution).double()
    expected = functional.leaky_relu(reference(inputs.double()) + addend, slope)
    for parameter in reference.parameters():
        parameter.abs_()
    term_count = convolution.in_channels * math.prod(convolution.kernel_size) + 2
    tolerance = term_count * torch.finfo(torch.float32).eps * (reference(inputs.double().abs()) + abs(addend))
    assert actual.shape == expected.shape
    assert ((actual - expected).abs() <= tolerance).all()


@given(generate_convolution_cases(), st.sampled_from([1.0, 0.0, -0.2]), st.booleans(), st.sampled_from([1, 2]))
@torch.no_grad()
def test_packed_convolution_equals_torch(case, slope, has_addend, dilation):
    assume(dilation * (max(case.settings["kernel_size"]) - 1) < MIN_INPUT_SIDE)
    conv_type = nn.Conv2d if len(case.input_size) == 2 else nn.Conv3d
    conv = conv_type(IN_CHANNELS, case.out_channels, dilation=dilation, bias=has_addend, **case.settings)
    layer = fused_layers.PackedConvolution(conv)
    layer.slope = slope
    inputs = torch.randn(2, IN_CHANNELS, *case.input_size)
    addend = torch.randn_like(conv(inputs)) if has_addend else None
    assert_equals_convolution(layer(inputs, addend), conv, inputs, addend if has_addend else 0.0, slope)


@torch.no_grad()
def test_packed_convolution_with_preallocated_output_accepts_a_second_input_shape(monkeypatch):
    monkeypatch.setattr(fused_layers, "MIN_PREALLOCATED_BYTES", 0)
    layer = fused_layers.PackedConvolution(nn.Conv2d(4, 2, 3, groups=2))
    for inputs in (torch.randn(1, 4, 9, 18), torch.randn(3, 4, 7, 7)):
        assert_equals_convolution(layer(inputs), layer.conv, inputs)


@given(generate_convolution_cases(), st.booleans())
@torch.no_grad()
def test_transposed_convolutions_equal_torch(case, has_output_padding):
    settings = case.settings
    assume(min(settings["kernel_size"]) > 1 or max(settings["padding"]) < 2)
    axes = zip(settings["stride"], settings["padding"], strict=True)
    output_padding = [min(stride - 1, padding) for stride, padding in axes] if has_output_padding else 0
    conv_type = nn.ConvTranspose2d if len(case.input_size) == 2 else nn.ConvTranspose3d
    conv = conv_type(IN_CHANNELS, case.out_channels, output_padding=output_padding, **settings)
    inputs = torch.randn(2, IN_CHANNELS, *case.input_size)
    for layer_type in (fused_layers.PackedTransposedConvolution, fused_layers.SubPixelConvolution):
        assert_equals_convolution(layer_type(conv)(inputs), conv, inputs)


@pytest.mark.parametrize(("channel_count", "group_count"), [(1, 1), (6, 2), (7, 7), (600, 3)])
@torch.no_grad()
def test_fused_norm_and_activation_equal_torch_for_a_large_mean(channel_count, group_count):
    torch.manual_seed(0)
    inputs = 100 + torch.randn(2, channel_count, 13, 11, 5)
    original_inputs = inputs.clone()
    norm = nn.GroupNorm(group_count, channel_count)
    norm.weight.normal_()
    norm.bias.normal_()
    layer = fused_layers.FusedNormActivationDropout()
    layer.set_norm(norm)
    layer.slope = 0.1
    actual = layer(inputs)
    assert torch.equal(inputs, original_inputs)
    expected = functional.leaky_relu(norm.double()(inputs.double()), 0.1).float()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
