"""Graph rewrites that are faster on any device.

A rewrite takes the traced `module`, the `node` to edit, and `random_nodes`, whose values depend on the draw.
"""

import copy
import operator

import torch
from torch import fx, nn
from torch.nn.utils import fuse_conv_bn_eval

from sigmadice.sampling.noise import KeyedDropout
from sigmadice.sampling.optimization.tracing import get_called_layer, remove_node, replace_called_layer

CONVOLUTIONS = (nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose2d, nn.ConvTranspose3d)
ALL_CONVOLUTIONS = (*CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS)
BATCH_NORMS = (nn.BatchNorm2d, nn.BatchNorm3d)
INSTANCE_NORMS = (nn.InstanceNorm2d, nn.InstanceNorm3d)
RECTIFIERS = (nn.ReLU, nn.LeakyReLU)
# Enabled dropout is a `KeyedDropout`, so torch's dropout layers are inactive.
IDENTITY_LAYERS = (nn.Identity, nn.Dropout, nn.Dropout2d, nn.Dropout3d)
CHANNEL_PRESERVING_LAYERS = (*BATCH_NORMS, nn.GroupNorm, *RECTIFIERS, nn.PReLU, KeyedDropout)
# Their output is memory that no earlier node uses, so the only user of it may overwrite it.
ALLOCATING_LAYERS = (*ALL_CONVOLUTIONS, *BATCH_NORMS, nn.GroupNorm, KeyedDropout)


def _simplify_node(module: fx.GraphModule, node: fx.Node, random_nodes: set[fx.Node]) -> None:
    """Remove an identity, and replace an instance norm or a scalar PReLU with a group norm or a leaky ReLU.

    The replacements need no copy of a channels-last input. Torch's instance norm copies it twice.
    """
    if (norm := get_called_layer(module, node, INSTANCE_NORMS)) and not norm.track_running_stats:
        group_norm = nn.GroupNorm(norm.num_features, norm.num_features, norm.eps, affine=False)
        group_norm.weight = norm.weight
        group_norm.bias = norm.bias
        replace_called_layer(module, node, group_norm)
    elif (prelu := get_called_layer(module, node, (nn.PReLU,))) and prelu.num_parameters == 1:
        replace_called_layer(module, node, nn.LeakyReLU(prelu.weight.item()))
    elif get_called_layer(module, node, IDENTITY_LAYERS):
        remove_node(node, node.all_input_nodes[0])


def _fold_batch_norm(module: fx.GraphModule, node: fx.Node, random_nodes: set[fx.Node]) -> None:
    """Merge a batch norm into the weights of the convolution before it."""
    norm = get_called_layer(module, node, BATCH_NORMS)
    if norm is None or not norm.track_running_stats:
        return
    source = node.all_input_nodes[0]
    conv = get_called_layer(module, source, ALL_CONVOLUTIONS)
    if conv is not None and len(source.users) == 1 and (conv.groups == 1 or not conv.transposed):
        replace_called_layer(module, source, fuse_conv_bn_eval(conv, norm, transpose=conv.transposed))
        remove_node(node, source)


def _split_convolution(module: fx.GraphModule, node: fx.Node, random_nodes: set[fx.Node]) -> None:
    """Replace conv(cat(a, b)) with conv_a(a) + conv_b(b), if exactly one of a and b is random.

    That saves the concatenation, and the deterministic input, a skip connection, is convolved once for all passes.
    """
    conv = get_called_layer(module, node, ALL_CONVOLUTIONS)
    if conv is None or conv.groups != 1 or len(node.args) > 1:
        return
    concatenation = node.all_input_nodes[0]
    inputs = get_concatenated_inputs(concatenation)
    if len(concatenation.users) > 1 or len(inputs) != 2 or (inputs[0] in random_nodes) == (inputs[1] in random_nodes):
        return
    split_index = _infer_channel_count(module, inputs[0])
    if split_index is None:
        second_channel_count = _infer_channel_count(module, inputs[1])
        if second_channel_count is None:
            return
        split_index = conv.in_channels - second_channel_count
    weights = conv.weight.tensor_split([split_index], dim=0 if conv.transposed else 1)
    with module.graph.inserting_before(node):
        terms = [module.graph.call_module(str(node.target), (source,)) for source in inputs]
        for term, weight, source in zip(terms, weights, inputs, strict=True):
            layer = copy.deepcopy(conv)
            layer.weight = nn.Parameter(weight.clone(), requires_grad=False)
            if source in random_nodes:
                layer.bias = None
            replace_called_layer(module, term, layer)
        # The sum overwrites the random term, because all passes read the other one.
        random_term, deterministic_term = terms if inputs[0] in random_nodes else reversed(terms)
        total = module.graph.call_function(operator.iadd, (random_term, deterministic_term))
    random_nodes.add(total)
    remove_node(node, total)
    module.graph.erase_node(concatenation)


def _infer_channel_count(module: fx.GraphModule, node: fx.Node) -> int | None:
    """Return the number of channels of `node`, if a convolution before it determines that."""
    while get_called_layer(module, node, CHANNEL_PRESERVING_LAYERS):
        node = node.all_input_nodes[0]
    conv = get_called_layer(module, node, ALL_CONVOLUTIONS)
    return conv.out_channels if conv else None


def _enable_inplace(module: fx.GraphModule, node: fx.Node, random_nodes: set[fx.Node]) -> None:
    layer = get_called_layer(module, node, (KeyedDropout, *RECTIFIERS))
    if layer is not None and may_overwrite_input(module, node, random_nodes):
        inplace_layer = copy.copy(layer)
        inplace_layer.inplace = True
        replace_called_layer(module, node, inplace_layer)


def get_concatenated_inputs(node: fx.Node) -> list[fx.Node]:
    """Match a `torch.cat` along the channel axis.

    Args:
        node: A node of the traced graph.

    Returns:
        Its inputs, or an empty list if `node` is anything else.
    """
    if node.target is not torch.cat:
        return []
    other_arguments = (*node.args[1:], *node.kwargs.values())
    if other_arguments != (1,) or not isinstance(node.args[0], list | tuple):
        return []
    return list(node.args[0])  # type: ignore[arg-type]


def has_single_consumer(source: fx.Node, consumer: fx.Node, random_nodes: set[fx.Node]) -> bool:
    """Test whether a value is read only once.

    Args:
        source: The node that computes the value.
        consumer: The node that reads it, directly or through in-place layers.
        random_nodes: The nodes whose value depends on the draw.

    Returns:
        Whether `source` has one user, and is not shared by the passes of a random `consumer`.
    """
    return len(source.users) == 1 and (source in random_nodes) == (consumer in random_nodes)


def may_overwrite_input(
    module: fx.GraphModule,
    node: fx.Node,
    random_nodes: set[fx.Node],
    allocating_layers: tuple[type, ...] = ALLOCATING_LAYERS,
) -> bool:
    """Test whether `node` can work in place.

    Args:
        module: The traced network.
        node: A node of the traced graph.
        random_nodes: The nodes whose value depends on the draw.
        allocating_layers: The layer types whose output is new memory.

    Returns:
        Whether its first input is memory that no other node and no other pass reads.
    """
    source = node.all_input_nodes[0]
    while has_single_consumer(source, node, random_nodes):
        if get_called_layer(module, source, allocating_layers) or source.target is operator.add:
            return True
        # These two can return the memory of their own input.
        if not get_called_layer(module, source, RECTIFIERS) and source.target is not operator.iadd:
            return False
        source = source.all_input_nodes[0]
    return False


# They produce only torch's own layers and operators, on which `lowering` builds.
STRUCTURAL_REWRITES = (_simplify_node, _fold_batch_norm, _split_convolution)
GRAPH_REWRITES = (*STRUCTURAL_REWRITES, _enable_inplace)
