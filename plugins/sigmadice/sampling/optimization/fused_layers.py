"""Layers that replace several of torch's, for channels-last float32 tensors on a CPU."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from sigmadice.sampling.noise import KeyedDropout
from sigmadice.sampling.optimization import torch_internals

# By the number of axes of a batch.
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# oneDNN computes this many output channels at a time, even if the layer has fewer.
VECTOR_WIDTH = 16
FOLD_FACTORS = (16, 8, 4, 2)
# From this size, an output is allocated by `_allocate_channels_last` and not by oneDNN.
MIN_PREALLOCATED_BYTES = 2**23
# A 2D or 3D convolution. Torch's annotations allow a string as `padding`, which `lowering` has excluded.
AnyConvolution = Any


def _allocate_channels_last(shape: Sequence[int], allocate: Callable = np.empty) -> torch.Tensor:
    """Allocate through NumPy, which requests huge pages where torch takes a page fault per 4 kB.

    Args:
        shape: (batch, channel, *spatial).
        allocate: `np.empty` or `np.zeros`.

    Returns:
        A channels-last float32 tensor.
    """
    return torch.from_numpy(allocate((shape[0], *shape[2:], shape[1]), np.float32)).movedim(-1, 1)


def concatenate_channels(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Compute `torch.cat(tensors, 1)`.

    Args:
        tensors: Each (batch, channel, *spatial).

    Returns:
        The concatenation, in channels-last memory if `tensors` are float32.
    """
    first = tensors[0]
    layouts = {(tensor.dtype, tensor.shape[0], tensor.shape[2:]) for tensor in tensors}
    if len(layouts) > 1 or first.dtype != torch.float32:
        return torch.cat(list(tensors), 1)
    channel_counts = [tensor.shape[1] for tensor in tensors]
    output = _allocate_channels_last((first.shape[0], sum(channel_counts), *first.shape[2:]))
    for destination, tensor in zip(output.split(channel_counts, 1), tensors, strict=True):
        destination.copy_(tensor)
    return output


class FusedNormActivationDropout(nn.Module):
    """Computes dropout(leaky_relu(group_norm(x))) in one compiled loop. Each of the three is optional.

    Attributes:
        norm_parameters: (weight, bias, group count, epsilon) from `set_norm`, or None for no norm.
        slope: The negative slope of the leaky ReLU: 1 for none, and 0 for a ReLU.
        dropout: An element-wise dropout, or None.
        inplace: Whether the input may be overwritten.
    """

    def __init__(self) -> None:
        super().__init__()
        self.norm_parameters: tuple[np.ndarray, np.ndarray, int, float] | None = None
        self.slope = 1.0
        self.dropout: KeyedDropout | None = None
        self.inplace = False

    def set_norm(self, norm: nn.GroupNorm) -> None:
        """Apply a norm before the other steps.

        Args:
            norm: The layer whose parameters to use.
        """
        weight = np.ones(norm.num_channels, np.float32) if norm.weight is None else norm.weight.detach().numpy()
        bias = np.zeros(norm.num_channels, np.float32) if norm.bias is None else norm.bias.detach().numpy()
        self.norm_parameters = (weight, bias, norm.num_groups, float(norm.eps))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Apply the enabled steps.

        Args:
            features: (batch, channel, *spatial).

        Returns:
            A channels-last tensor of the same shape.

        Raises:
            TypeError: If `features` is not float32, or a norm and dropout are fused and its first axis is no batch.
        """
        from sigmadice.sampling.optimization import kernels  # Importing numba is slow.

        if features.dtype != torch.float32:
            raise TypeError(f"the compiled kernel requires torch.float32, but the dtype is {features.dtype}")
        source = features.movedim(1, -1).contiguous().numpy()
        target = source if self.inplace else np.empty_like(source)
        item_count = len(source)
        dropout_parameters = kernels.NO_DROPOUT
        if (dropout := self.dropout) is not None:
            hash_keys = dropout.create_hash_keys(len(source))
            dropout_parameters = (hash_keys, dropout.rate, dropout.scale)
            item_count = len(hash_keys)
            if self.norm_parameters and item_count != len(source):
                raise TypeError(f"the first axis has length {len(source)}, but the draws are for {item_count} items")
        kernels.apply_norm_activation_dropout(
            source.reshape(item_count, -1),
            target.reshape(item_count, -1),
            *(self.norm_parameters or kernels.NO_NORM),
            self.slope,
            *dropout_parameters,
        )
        return torch.from_numpy(target).movedim(-1, 1)


class _PackedParameters(NamedTuple):
    """The arguments of oneDNN's convolution for one `input_shape`. Both shapes are (channel, *spatial)."""

    input_shape: torch.Size
    output_shape: tuple[int, ...]
    fold_factor: int
    weight: torch.Tensor
    bias: torch.Tensor | None
    geometry: list


class PackedConvolution(nn.Module):
    """Computes leaky_relu(conv(x) + addend) in oneDNN, with weights that are packed once per input shape.

    Torch packs the weights at each call, and dispatches narrow 3D layers to a kernel that is twenty times as slow.

    Args:
        conv: A convolution with numeric zero padding.

    Attributes:
        slope: The negative slope of the leaky ReLU: 1 for none, and 0 for a ReLU.
    """

    def __init__(self, conv: AnyConvolution) -> None:
        super().__init__()
        self.conv = conv
        self.slope = 1.0
        self._packed: _PackedParameters | None = None

    def forward(self, features: torch.Tensor, addend: torch.Tensor | None = None) -> torch.Tensor:
        """Apply the convolution, the addition and the activation.

        Args:
            features: (batch, channel, *spatial).
            addend: A tensor of the output's shape, or None. It is not modified.

        Returns:
            A channels-last tensor.
        """
        packed = self._packed  # Read once, because another thread can replace it.
        if packed is None or packed.input_shape != features.shape[1:]:
            packed = self._pack_parameters(features.shape)
            self._packed = packed
        features = features.contiguous(memory_format=CHANNELS_LAST[features.ndim])
        shape = (features.shape[0], *packed.output_shape)
        if addend is not None:
            output = _allocate_channels_last(shape).copy_(addend)
        elif math.prod(shape) * torch.float32.itemsize >= MIN_PREALLOCATED_BYTES:
            output = _allocate_channels_last(shape, np.zeros)
        else:
            folded = torch_internals.apply_convolution(
                features, packed.weight, packed.bias, packed.geometry, self.slope
            )
            return _view_with_channel_count(folded, shape[1])
        folded = _view_with_channel_count(output, shape[1] * packed.fold_factor)
        torch_internals.add_convolution(folded, features, packed.weight, packed.bias, packed.geometry)
        return output if self.slope == 1 else functional.leaky_relu_(output, self.slope)

    def _pack_parameters(self, batch_shape: torch.Size) -> _PackedParameters:
        """A narrow layer fills the vector with `fold_factor` neighbours along the last axis, as further channels."""
        conv = self.conv
        axes = zip(batch_shape[2:], conv.kernel_size, conv.stride, conv.padding, conv.dilation, strict=True)
        output_size = [
            (size + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1
            for size, kernel_size, stride, padding, dilation in axes
        ]
        fold_factor = self._select_fold_factor(output_size[-1])
        weight = conv.weight
        bias = conv.bias
        strides = list(conv.stride)
        if fold_factor > 1:
            # The kernel of neighbour i is the layer's kernel, shifted by i strides.
            paddings = [(index * strides[-1], (fold_factor - 1 - index) * strides[-1]) for index in range(fold_factor)]
            weight = torch.cat([functional.pad(weight, padding) for padding in paddings])
            bias = None if bias is None else bias.repeat(fold_factor)
            strides[-1] *= fold_factor
        geometry = [list(conv.padding), strides, list(conv.dilation), conv.groups]
        weight = weight.contiguous(memory_format=CHANNELS_LAST[len(batch_shape)])
        weight = torch_internals.pack_convolution_weight(weight, geometry, batch_shape)
        return _PackedParameters(batch_shape[1:], (len(conv.weight), *output_size), fold_factor, weight, bias, geometry)

    def _select_fold_factor(self, output_width: int) -> int:
        if self.conv.groups == 1 and self.conv.dilation[-1] == 1:
            for factor in FOLD_FACTORS:
                if factor * len(self.conv.weight) <= VECTOR_WIDTH and output_width % factor == 0:
                    return factor
        return 1


class PackedTransposedConvolution(nn.Module):
    """Computes a transposed convolution in oneDNN, with weights that are packed once per input shape.

    Args:
        conv: A transposed convolution with one group.
    """

    def __init__(self, conv: AnyConvolution) -> None:
        super().__init__()
        self.conv = conv
        self._geometry = [*map(list, (conv.padding, conv.output_padding, conv.stride, conv.dilation)), conv.groups]
        self._packed = (torch.Size(), conv.weight)  # One attribute, so that threads replace both values together.

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Apply the transposed convolution.

        Args:
            features: (batch, channel, *spatial).

        Returns:
            A channels-last tensor.
        """
        input_shape, weight = self._packed
        if input_shape != features.shape[1:]:
            weight = torch_internals.pack_transposed_weight(self.conv.weight, self._geometry, features.shape)
            self._packed = (features.shape[1:], weight)
        features = features.contiguous(memory_format=CHANNELS_LAST[features.ndim])
        return torch_internals.apply_transposed_convolution(features, weight, self.conv.bias, self._geometry)


class SubPixelConvolution(nn.Module):
    """Computes a narrow transposed convolution as an ordinary one, followed by a pixel shuffle.

    The ordinary convolution has a set of output channels for each phase: each offset of an output voxel in a stride.

    Args:
        conv: A transposed convolution with one group, for which `is_applicable` is True.
    """

    def __init__(self, conv: AnyConvolution) -> None:
        super().__init__()
        self.conv = conv
        self.phase_conv = PackedConvolution(_create_phase_convolution(conv))

    @staticmethod
    def is_applicable(conv: AnyConvolution) -> bool:
        """Test whether this class can replace `conv`.

        Args:
            conv: A transposed convolution with one group.

        Returns:
            Whether it is narrow, undilated, and has no `output_padding` larger than its `padding`.
        """
        paddings = zip(conv.output_padding, conv.padding, strict=True)
        is_within_padding = all(output_padding <= padding for output_padding, padding in paddings)
        return is_within_padding and max(conv.dilation) == 1 and conv.weight.shape[1] < VECTOR_WIDTH

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Apply the transposed convolution.

        Args:
            features: (batch, channel, *spatial).

        Returns:
            A cropped view of channels-last memory.
        """
        conv = self.conv
        spatial_dims = features.ndim - 2
        # (batch, *spatial, *phase, channel)
        phases = self.phase_conv(features).movedim(1, -1).unflatten(-1, (*conv.stride, -1))
        spatial_axes = range(1, 1 + spatial_dims)
        # (batch, x, phase of x, y, phase of y, ..., channel)
        interleaved = phases.permute(0, *(index for axis in spatial_axes for index in (axis, axis + spatial_dims)), -1)
        output_size = [phases.shape[axis] * stride for axis, stride in zip(spatial_axes, conv.stride, strict=True)]
        output = _allocate_channels_last((len(features), phases.shape[-1], *output_size))
        output.movedim(1, -1).view(interleaved.shape).copy_(interleaved)
        axes = zip(features.shape[2:], conv.kernel_size, conv.stride, conv.padding, conv.output_padding, strict=True)
        crop = [
            slice(padding, (size - 1) * stride + kernel_size - padding + output_padding)
            for size, kernel_size, stride, padding, output_padding in axes
        ]
        return output[:, :, *crop]


def _create_phase_convolution(conv: AnyConvolution) -> AnyConvolution:
    """Return the convolution whose output channels are (*phase, channel) of the transposed convolution `conv`."""
    spatial_dims = len(conv.stride)
    kernel_and_stride = list(zip(conv.kernel_size, conv.stride, strict=True))
    tap_counts = [math.ceil(kernel_size / stride) for kernel_size, stride in kernel_and_stride]
    # The kernel is extended to a multiple of the stride. `pad` takes (before, after) per axis, the last axis first.
    padding = [length for kernel_size, stride in reversed(kernel_and_stride) for length in (0, -kernel_size % stride)]
    weight = functional.pad(conv.weight.transpose(0, 1), padding)
    slices_by_axis = [[slice(offset, None, stride) for offset in range(stride)] for stride in conv.stride]
    phases = list(itertools.product(*slices_by_axis))
    phase_weight = torch.cat([weight[:, :, *phase] for phase in phases]).flip(list(range(2, 2 + spatial_dims)))
    conv_type: AnyConvolution = nn.Conv2d if spatial_dims == 2 else nn.Conv3d
    phase_conv = conv_type(1, 1, tap_counts, padding=[count - 1 for count in tap_counts], bias=False, device="meta")
    phase_conv.weight = nn.Parameter(phase_weight, requires_grad=False)
    if conv.bias is not None:
        phase_conv.bias = nn.Parameter(conv.bias.repeat(len(phases)), requires_grad=False)
    return phase_conv


def _view_with_channel_count(features: torch.Tensor, channel_count: int) -> torch.Tensor:
    """Return a view of channels-last memory that counts more or fewer neighbours along the last axis as channels."""
    if features.shape[1] == channel_count:
        return features
    return features.movedim(1, -1).view(len(features), *features.shape[2:-1], -1, channel_count).movedim(-1, 1)
