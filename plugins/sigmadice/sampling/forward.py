"""The reference way to run several passes on a batch of windows. `optimization.fast_forward` has the fast one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from sigmadice.sampling.calls import NetworkCall
from sigmadice.sampling.noise import DrawContext, NoiseLayer
from sigmadice.sampling.outputs import select_logits

# (seed, case digest). With the pass, layer and window, it determines a draw.
DrawKey = tuple[int, ...]
# The signature of `PlainForward.__call__`.
Forward = Callable[[torch.Tensor, DrawKey, Sequence[int], Sequence[int]], Iterable[torch.Tensor]]

# The draw of a probe, which is a forward pass that tests the network and is not part of any result.
PROBE_KEY = (0,)
PROBE_PASS_INDEX = 1


class PlainForward:
    """Calls a network once per pass.

    Args:
        network: A copy of the host's network. Its noise layers are connected to `draw_context`.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self.draw_context = DrawContext()
        noise_layers = (layer for layer in network.modules() if isinstance(layer, NoiseLayer))
        for layer_index, layer in enumerate(noise_layers):
            layer.connect_context(self.draw_context, layer_index)

    def __call__(
        self, windows: torch.Tensor, key: DrawKey, pass_indices: Sequence[int], window_indices: Sequence[int]
    ) -> Iterator[torch.Tensor]:
        """Run the passes on `windows`.

        Args:
            windows: (window, channel, *spatial).
            key: (seed, case digest).
            pass_indices: The passes to run.
            window_indices: The index of each window among all windows of its case.

        Yields:
            Class scores, (pass, window, channel, *spatial), for consecutive parts of `pass_indices`.
        """
        for pass_index in pass_indices:
            yield select_logits(self.run_pass(NetworkCall(windows), key, pass_index, window_indices))[None]

    def run_pass(
        self, call: NetworkCall, key: DrawKey, pass_index: int, window_indices: Sequence[int] | None = None
    ) -> Any:
        """Run one pass.

        Args:
            call: The network's arguments.
            key: (seed, case digest).
            pass_index: The pass to run.
            window_indices: The index of each window in its case. The default counts from 0.

        Returns:
            The network's output, before `select_logits`.
        """
        if window_indices is None:
            window_indices = range(len(call.windows))
        self.draw_context.start(key, [(pass_index, window_index) for window_index in window_indices])
        return call.apply(self.network)

    def run_probe(self, example: NetworkCall) -> tuple[NetworkCall, Any]:
        """Run the network on the smallest windows of noise that it accepts.

        Args:
            example: A call that the network accepts.

        Returns:
            The probe's call, and its output in pass `PROBE_PASS_INDEX`.
        """
        return example.run_probe(lambda call: self.run_pass(call, PROBE_KEY, PROBE_PASS_INDEX))
