"""Selection of the fastest forward pass that reproduces the plain one. The choice and its reasons are logged."""

import logging
from collections.abc import Sequence

import torch

from sigmadice.errors import describe_root_cause
from sigmadice.sampling.calls import NetworkCall
from sigmadice.sampling.dropout_calls import DropoutInterceptor
from sigmadice.sampling.forward import DrawKey, PlainForward
from sigmadice.sampling.optimization.graph_rewrites import GRAPH_REWRITES
from sigmadice.sampling.optimization.lowering import CPU_REWRITES, find_lowering_obstacle
from sigmadice.sampling.optimization.rewritten_forward import RewrittenForward
from sigmadice.sampling.outputs import select_logits
from sigmadice.sampling.wrappers import CallableNetwork

logger = logging.getLogger(__name__)

CPU_PATH = "oneDNN"
GRAPH_PATH = "graph"
# Fastest first.
REWRITES_BY_PATH = {CPU_PATH: CPU_REWRITES, GRAPH_PATH: GRAPH_REWRITES}
UNTRACEABLE_REASONS = {
    torch.jit.ScriptModule: "the network contains TorchScript",
    DropoutInterceptor: "the network calls dropout as a function",
    CallableNetwork: "the network is a callable and not a module",
}


def create_fast_forward(plain_forward: PlainForward) -> "FastForward | PlainForward":
    """Wrap `plain_forward`, if torch.fx can represent its network.

    Args:
        plain_forward: The reference forward pass.

    Returns:
        A `FastForward`, or otherwise `plain_forward`.
    """
    for layer_type, reason in UNTRACEABLE_REASONS.items():
        if any(isinstance(layer, layer_type) for layer in plain_forward.network.modules()):
            logger.info("Sampling on the plain path: %s.", reason)
            return plain_forward
    return FastForward(plain_forward)


class FastForward:
    """Runs the first of `REWRITES_BY_PATH` that equals the plain forward pass on a probe, or else the plain one.

    Args:
        plain_forward: The reference, and the fallback.

    Attributes:
        selected_forwards: The selection, by whether the input allows the oneDNN path. It is made at the first call.
    """

    def __init__(self, plain_forward: PlainForward) -> None:
        self.plain_forward = plain_forward
        self.selected_forwards: dict[bool, PlainForward | RewrittenForward] = {}
        self._failed_shapes: set[torch.Size] = set()

    def __call__(
        self, windows: torch.Tensor, key: DrawKey, pass_indices: Sequence[int], window_indices: Sequence[int]
    ) -> list[torch.Tensor]:
        """Return what `PlainForward.__call__` yields for the same arguments, up to rounding."""
        lowering_obstacle = find_lowering_obstacle(windows)
        allows_lowering = lowering_obstacle is None
        if allows_lowering not in self.selected_forwards:
            self.selected_forwards[allows_lowering] = self._select_forward(windows, lowering_obstacle)
        forward = self.selected_forwards[allows_lowering]
        try:
            return list(forward(windows, key, pass_indices, window_indices))
        except Exception as error:
            if forward is self.plain_forward:
                raise
            if windows.shape not in self._failed_shapes:
                self._failed_shapes.add(windows.shape)
                _log_failure(f"Sampling windows of shape {tuple(windows.shape)} on the plain path", error)
        # Outside the handler: if the input is invalid, the network's own error is raised without the rewritten one.
        return list(self.plain_forward(windows, key, pass_indices, window_indices))

    def _select_forward(self, windows: torch.Tensor, lowering_obstacle: str | None) -> PlainForward | RewrittenForward:
        probe, output = self.plain_forward.run_probe(NetworkCall(windows))
        expected = select_logits(output)[None]
        for path, rewrites in REWRITES_BY_PATH.items():
            if path == CPU_PATH and lowering_obstacle:
                logger.info("Not using the %s path: %s.", path, lowering_obstacle)
                continue
            try:
                forward = RewrittenForward(self.plain_forward, rewrites, windows.ndim, allows_threads=path == CPU_PATH)
                is_equal = forward.reproduces_probe(probe.windows, expected, batches_passes=False)
            except Exception as error:
                _log_failure(f"Not using the {path} path", error)
                continue
            if not is_equal:
                logger.info("Not using the %s path: its output differs from the plain path's on a probe.", path)
                continue
            forward.batches_passes = _supports_batching(forward, probe.windows, expected)
            logger.info(
                "Sampling on the %s path (batched passes: %s, worker threads: %s).",
                path,
                forward.batches_passes,
                forward.uses_threads,
            )
            return forward
        logger.info("Sampling on the plain path: no rewritten network reproduces it.")
        return self.plain_forward


def _supports_batching(forward: RewrittenForward, windows: torch.Tensor, expected: torch.Tensor) -> bool:
    try:
        if forward.reproduces_probe(windows, expected, batches_passes=True):
            return True
        logger.info("Not batching passes: the output differs from the plain path's on a probe.")
    except Exception as error:
        _log_failure("Not batching passes", error)
    return False


def _log_failure(consequence: str, error: Exception) -> None:
    logger.info("%s: the rewritten network fails (%s).", consequence, describe_root_cause(error, include_type=True))
    logger.debug("Traceback of the rewritten network:", exc_info=error)
