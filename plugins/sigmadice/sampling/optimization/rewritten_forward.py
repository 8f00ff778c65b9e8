"""Passes on a rewritten graph, whose deterministic part runs once for all of them."""

import itertools
import logging
from collections.abc import Iterator, Sequence

import torch
from torch import fx, nn

from sigmadice.sampling.calls import is_close
from sigmadice.sampling.forward import PROBE_KEY, PROBE_PASS_INDEX, DrawKey, PlainForward
from sigmadice.sampling.noise import SeededAttention
from sigmadice.sampling.optimization.batching import balance_batch_size, get_max_batch_size, get_worker_count
from sigmadice.sampling.optimization.fused_layers import CHANNELS_LAST
from sigmadice.sampling.optimization.threads import create_thread_pool
from sigmadice.sampling.optimization.torch_internals import has_hooks
from sigmadice.sampling.optimization.tracing import GraphRewrite, find_random_nodes, rewrite_network
from sigmadice.sampling.outputs import select_logits

logger = logging.getLogger(__name__)

# The layers of these packages keep no state between calls, so threads can share them.
STATELESS_PACKAGES = ("torch.", "monai.", "sigmadice.")


class RewrittenForward:
    """Gives the draws of `plain_forward` from a rewritten copy of its network.

    Args:
        plain_forward: The reference. Its network is not modified.
        rewrites: The graph rewrites to apply, in order.
        ndim: The number of axes of the windows: 4 for 2D and 5 for 3D.
        allows_threads: Whether passes may run in parallel threads, if all layers are thread-safe.

    Attributes:
        batches_passes: Whether several passes share one call of the network. It starts as False.
        uses_threads: Whether passes run in parallel threads.
    """

    def __init__(
        self, plain_forward: PlainForward, rewrites: Sequence[GraphRewrite], ndim: int, allows_threads: bool
    ) -> None:
        self._draw_context = plain_forward.draw_context
        self._memory_format = CHANNELS_LAST[ndim]
        module = rewrite_network(plain_forward.network, rewrites)
        _convert_weights(module, self._memory_format)
        self._deterministic_part, self._random_part = _split_graph_at_noise(module)
        self.batches_passes = False
        self.uses_threads = allows_threads and _is_thread_safe(self._random_part)

    def __call__(
        self, windows: torch.Tensor, key: DrawKey, pass_indices: Sequence[int], window_indices: Sequence[int]
    ) -> Iterator[torch.Tensor]:
        """Yield what `PlainForward.__call__` does for the same arguments, up to rounding."""
        features = self._run_deterministic_part(windows)
        pass_count = len(pass_indices)
        voxel_count = windows[:, 0].numel()
        worker_count = get_worker_count(pass_count, voxel_count) if self.uses_threads else 1
        max_batch_size = get_max_batch_size(windows.device, voxel_count) if self.batches_passes else 1
        batch_size = balance_batch_size(pass_count, max_batch_size, worker_count)

        def run_batch(start: int) -> torch.Tensor:
            return self._run_random_part(features, key, pass_indices[start : start + batch_size], window_indices)

        starts = range(0, pass_count, batch_size)
        if worker_count > 1:
            return create_thread_pool(worker_count).map(run_batch, starts)
        return map(run_batch, starts)

    def reproduces_probe(self, windows: torch.Tensor, expected: torch.Tensor, batches_passes: bool) -> bool:
        """Run the probe's pass after another pass that shares its deterministic part.

        Args:
            windows: The probe's input, (window, channel, *spatial).
            expected: The plain output in pass `PROBE_PASS_INDEX`, (1, window, channel, *spatial).
            batches_passes: Whether to run both passes in one call of the network.

        Returns:
            Whether its output equals `expected` up to rounding.
        """
        features = self._run_deterministic_part(windows)
        batches = [[0, PROBE_PASS_INDEX]] if batches_passes else [[0], [PROBE_PASS_INDEX]]
        for pass_indices in batches:
            outputs = self._run_random_part(features, PROBE_KEY, pass_indices, range(len(windows)))
        return is_close(outputs[-1:], expected)

    def _run_deterministic_part(self, windows: torch.Tensor) -> tuple:
        return self._deterministic_part(torch.empty_like(windows, memory_format=self._memory_format).copy_(windows))

    def _run_random_part(
        self, features: tuple, key: DrawKey, pass_indices: Sequence[int], window_indices: Sequence[int]
    ) -> torch.Tensor:
        pass_count = len(pass_indices)
        window_count = len(window_indices)
        self._draw_context.start(key, list(itertools.product(pass_indices, window_indices)))
        output = self._random_part(*(_repeat_for_passes(value, pass_count, window_count) for value in features))
        return select_logits(output).unflatten(0, (pass_count, window_count))


def _convert_weights(module: nn.Module, memory_format: torch.memory_format) -> None:
    """Replace each `weight` that has the number of axes of `memory_format` with a copy in that format."""
    for layer in module.modules():
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        if weight is not None and CHANNELS_LAST.get(weight.ndim) == memory_format:
            layer.weight = nn.Parameter(weight.contiguous(memory_format=memory_format), requires_grad=False)


def _split_graph_at_noise(module: fx.GraphModule) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Return the part of `module` that no draw affects, and the rest, which takes the first part's outputs."""
    random_nodes = find_random_nodes(module) | set(module.graph.find_nodes(op="output"))
    boundary_nodes = [
        node for node in module.graph.nodes if node not in random_nodes and random_nodes.intersection(node.users)
    ]
    deterministic_graph = fx.Graph()
    random_graph = fx.Graph()
    deterministic_copies: dict[fx.Node, fx.Node] = {}
    random_copies = {node: random_graph.placeholder(node.name) for node in boundary_nodes}
    for node in module.graph.nodes:
        if node in random_nodes:
            random_copies[node] = random_graph.node_copy(node, random_copies.__getitem__)
        else:
            deterministic_copies[node] = deterministic_graph.node_copy(node, deterministic_copies.__getitem__)
    deterministic_graph.output(tuple(deterministic_copies[node] for node in boundary_nodes))
    return fx.GraphModule(module, deterministic_graph), fx.GraphModule(module, random_graph)


def _is_thread_safe(module: nn.Module) -> bool:
    for layer in module.modules():
        is_stateless = type(layer).__module__.startswith(STATELESS_PACKAGES) and not has_hooks(layer)
        # `SeededAttention` seeds torch's global generator.
        if not is_stateless or isinstance(layer, SeededAttention):
            logger.info("Not using worker threads: %s may not be thread-safe.", type(layer).__name__)
            return False
    return True


def _repeat_for_passes(value: object, pass_count: int, window_count: int) -> object:
    """Return `value` repeated along its first axis, if that is the window axis."""
    if pass_count > 1 and isinstance(value, torch.Tensor) and value.shape[:1] == (window_count,):
        return torch.cat([value] * pass_count)
    return value
