"""Graph rewrites for float32 on a CPU, which replace sequences of torch's layers with those of `fused_layers`.

A rewrite takes the traced `module`, the `node` to edit, and `random_nodes`, whose values depend on the draw.
"""

import operator
from typing import Any

import torch
from torch import fx, nn

from sigmadice.sampling.noise import KeyedDropout
from sigmadice.sampling.optimization.fused_layers import (
    FusedNormActivationDropout,
    PackedConvolution,
    PackedTransposedConvolution,
    SubPixelConvolution,
    concatenate_channels,
)
from sigmadice.sampling.optimization.graph_rewrites import (
    ALLOCATING_LAYERS,
    CONVOLUTIONS,
    RECTIFIERS,
    STRUCTURAL_REWRITES,
    TRANSPOSED_CONVOLUTIONS,
    get_concatenated_inputs,
    has_single_consumer,
    may_overwrite_input,
)
from sigmadice.sampling.optimization.tracing import get_called_layer, remove_node, replace_called_layer

LOWERED_ALLOCATING_LAYERS = (
    *ALLOCATING_LAYERS,
    FusedNormActivationDropout,
    PackedConvolution,
    SubPixelConvolution,
    PackedTransposedConvolution,
)


def find_lowering_obstacle(windows: torch.Tensor) -> str | None:
    """Test whether `CPU_REWRITES` can run on `windows`.

    Args:
        windows: (window, channel, *spatial).

    Returns:
        The reason why not, or None if they can.
    """
    if not windows.is_cpu:
        return f"the device is {windows.device}, not a CPU"
    if windows.dtype != torch.float32:
        return f"the dtype is {windows.dtype}, not torch.float32"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is enabled"
    if not torch.backends.mkldnn.is_available():
        return "this build of torch has no oneDNN"
    return None


def _lower_convolution(module: fx.GraphModule, node: fx.Node, random_nodes: set[fx.Node]) -> None:
    if conv := get_called_layer(module, node, CONVOLUTIONS):
        if conv.padding_mode == "zeros" and not isinstance(conv.padding, str):
            replace_called_layer(module, node, PackedConvolution(conv))
    elif (conv := get_called_layer(module, node, TRANSPOSED_CONVOLUTIONS)) and len(node.args) == 1 and conv.groups == 1:
        layer_type = SubPixelConvolution if SubPixelConvolution.is_applicable(conv) else PackedTransposedConvolution
        replace_called_layer(module, node, layer_type(conv))
    elif inputs := get_concatenated_inputs(node):
        node.target = concatenate_channels
        node.args = (inputs,)
        node.kwargs = {}
    elif node.target is operator.iadd and get_called_layer(module, node.args[0], (PackedConvolution,)):
        # The convolution does the addition, so it must move to after its addend.
        convolution, addend = node.all_input_nodes
        node.prepend(convolution)
        convolution.args = (*convolution.args, addend)
        remove_node(node, convolution)


def _fuse_pointwise_layer(module: fx.GraphModule, node: fx.Node, random_nodes: set[fx.Node]) -> None:
    """Merge a group norm, rectifier or element-wise dropout into the layer before it, or into a new fused layer."""
    layer = get_called_layer(module, node, (nn.GroupNorm, KeyedDropout, *RECTIFIERS))
    if layer is None or (isinstance(layer, KeyedDropout) and (not layer.is_elementwise or layer.is_alpha)):
        return
    source = node.all_input_nodes[0]
    if isinstance(layer, RECTIFIERS) and layer.inplace and len(source.users) > 1:
        return  # The other users may depend on the modification.
    fused_layer = (
        _find_fusion_target(module, source, layer) if has_single_consumer(source, node, random_nodes) else None
    )
    if fused_layer is None:
        fused_layer = FusedNormActivationDropout()
        fused_layer.inplace = may_overwrite_input(module, node, random_nodes, LOWERED_ALLOCATING_LAYERS)
        replace_called_layer(module, node, fused_layer)
    else:
        remove_node(node, source)
    if isinstance(layer, nn.GroupNorm):
        fused_layer.set_norm(layer)
    elif isinstance(layer, RECTIFIERS):
        fused_layer.slope = float(getattr(layer, "negative_slope", 0))
    else:
        fused_layer.dropout = layer


def _find_fusion_target(module: fx.GraphModule, source: fx.Node, layer: nn.Module) -> Any:
    """Return the fused layer that `source` calls, if it can also do the work of `layer`, and otherwise None.

    Dropout multiplies by a non-negative number, so it commutes with a rectifier. A norm commutes with neither.
    """
    if isinstance(layer, RECTIFIERS):
        target = get_called_layer(module, source, (FusedNormActivationDropout, PackedConvolution))
        return target if target is not None and target.slope == 1 else None
    if isinstance(layer, KeyedDropout):
        target = get_called_layer(module, source, (FusedNormActivationDropout,))
        return target if target is not None and target.dropout is None else None
    return None


def _enable_inplace_sum(module: fx.GraphModule, node: fx.Node, random_nodes: set[fx.Node]) -> None:
    is_sum = node.target is operator.add and len(node.all_input_nodes) == 2
    if is_sum and may_overwrite_input(module, node, random_nodes, LOWERED_ALLOCATING_LAYERS):
        node.target = operator.iadd


CPU_REWRITES = (*STRUCTURAL_REWRITES, _lower_convolution, _fuse_pointwise_layer, _enable_inplace_sum)
