"""Tracing of a network with torch.fx, and the queries and edits that graph rewrites use."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from sigmadice.sampling.noise import NoiseLayer
from sigmadice.sampling.optimization.torch_internals import copy_module_shallowly, get_children, has_hooks, set_child

logger = logging.getLogger(__name__)

# Edits the graph at one node. The set holds the nodes whose value depends on the draw.
GraphRewrite = Callable[[fx.GraphModule, fx.Node, set[fx.Node]], None]
# Inside an untraceable block, the children with these `forward` methods are traced separately.
TRACEABLE_FORWARDS = (nn.Sequential.forward, nn.Conv2d.forward, nn.Conv3d.forward)
TYPE_CHECK_NAMES = frozenset({"isinstance", "is_tensor"})


class _Tracer(fx.Tracer):
    """Keeps `untraceable_blocks` as leaves, and stores the innermost module that raises in `failed_module`."""

    def __init__(self, untraceable_blocks: set[nn.Module]) -> None:
        super().__init__()
        self.untraceable_blocks = untraceable_blocks
        self.failed_module: nn.Module | None = None

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        if isinstance(module, NoiseLayer) or has_hooks(module) or super().is_leaf_module(module, name):
            return True
        # A traced value is a proxy and not a tensor, so a type check would silently take the wrong branch.
        code = getattr(module.forward, "__code__", None)
        if code is not None and TYPE_CHECK_NAMES.intersection(code.co_names):
            self.untraceable_blocks.add(module)
        return module in self.untraceable_blocks

    def call_module(self, module: nn.Module, *args: Any) -> object:
        try:
            return super().call_module(module, *args)
        except Exception:
            if self.failed_module is None:
                self.failed_module = module
            raise


class _SingleInputWrapper(nn.Module):
    """Leaves a network's optional arguments at their defaults, and lets an untraceable network be a leaf."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images)


def rewrite_network(network: nn.Module, rewrites: Sequence[GraphRewrite]) -> fx.GraphModule:
    """Trace a copy of `network`, and rewrite its graph.

    Args:
        network: It is not modified, and shares its unchanged tensors with the result.
        rewrites: Each is applied to every node, in order.

    Returns:
        The rewritten graph, with one input.
    """
    return _trace_and_rewrite(_copy_module_tree(network, {}), rewrites)


def _copy_module_tree(module: nn.Module, copies: dict[nn.Module, nn.Module]) -> nn.Module:
    """Return a copy whose layers and parameters can be replaced. It shares the tensors, unlike a deep copy."""
    if module not in copies:
        copies[module] = copy_module_shallowly(module)
        for name, child in get_children(module).items():
            set_child(copies[module], name, _copy_module_tree(child, copies))
    return copies[module]


def _trace_and_rewrite(network: nn.Module, rewrites: Sequence[GraphRewrite]) -> fx.GraphModule:
    module, untraceable_blocks = _trace_network(network)
    for block in untraceable_blocks.intersection(module.modules()):
        _rewrite_children(block, rewrites)
    for rewrite in rewrites:
        random_nodes = find_random_nodes(module)
        for node in list(module.graph.nodes):
            rewrite(module, node, random_nodes)
    module.recompile()
    return module


def _trace_network(network: nn.Module) -> tuple[fx.GraphModule, set[nn.Module]]:
    """Return the graph, and the blocks that are leaves in it, such as those that branch on their input's size."""
    root = _SingleInputWrapper(network)
    untraceable_blocks: set[nn.Module] = set()
    while True:
        tracer = _Tracer(untraceable_blocks)
        try:
            return fx.GraphModule(root, tracer.trace(root)), untraceable_blocks
        except Exception as error:
            failed_module = tracer.failed_module
            # A `forward` that is bound to an instance calls layers outside this copy, which cannot be made leaves.
            if failed_module in untraceable_blocks or failed_module not in set(network.modules()):
                raise
            logger.debug("Not tracing into %s: %s", type(failed_module).__name__, error)
            untraceable_blocks.update(block for block in network.modules() if type(block) is type(failed_module))


def _rewrite_children(block: nn.Module, rewrites: Sequence[GraphRewrite]) -> None:
    for name, child in block.named_children():
        if type(child).forward in TRACEABLE_FORWARDS and not has_hooks(child):
            try:
                setattr(block, name, _trace_and_rewrite(child, rewrites))
            except Exception as error:
                logger.debug("Not rewriting %s.%s: %s", type(block).__name__, name, error)
        elif not isinstance(child, fx.GraphModule):
            _rewrite_children(child, rewrites)


def find_random_nodes(module: fx.GraphModule) -> set[fx.Node]:
    """Find the nodes whose value depends on the draw.

    Args:
        module: The traced network.

    Returns:
        The nodes that call a `NoiseLayer`, and all that depend on one.
    """
    random_nodes: set[fx.Node] = set()
    for node in module.graph.nodes:
        if random_nodes.intersection(node.all_input_nodes) or _calls_noise_layer(module, node):
            random_nodes.add(node)
    return random_nodes


def _calls_noise_layer(module: fx.GraphModule, node: fx.Node) -> bool:
    if node.op != "call_module":
        return False
    return any(isinstance(layer, NoiseLayer) for layer in module.get_submodule(str(node.target)).modules())


def get_called_layer(module: fx.GraphModule, node: object, layer_types: tuple[type, ...]) -> Any:
    """Match a call of a layer with positional arguments only.

    Args:
        module: The traced network.
        node: A node, or any other argument of one.
        layer_types: The exact types to accept.

    Returns:
        The layer, or None if it has hooks or `node` is anything else.
    """
    if not isinstance(node, fx.Node) or node.op != "call_module" or node.kwargs:
        return None
    layer = module.get_submodule(str(node.target))
    return layer if type(layer) in layer_types and not has_hooks(layer) else None


def replace_called_layer(module: fx.GraphModule, node: fx.Node, layer: nn.Module) -> None:
    """Make `node` call `layer`. Other nodes that call its previous layer are not affected.

    Args:
        module: The traced network.
        node: A `call_module` node.
        layer: The new layer.
    """
    node.target = f"{node.name}_rewritten"
    module.add_submodule(node.target, layer)


def remove_node(node: fx.Node, replacement: fx.Node) -> None:
    """Erase `node` from its graph.

    Args:
        node: A node of the traced graph.
        replacement: The node that its users read instead.
    """
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)
