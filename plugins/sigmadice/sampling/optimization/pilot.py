"""Window skipping in the `fast` mode: a window that is confident in two pilot passes gets no further passes."""

from collections.abc import Callable, Sequence

import torch

from sigmadice.sampling.forward import DrawKey, Forward

PILOT_PASS_COUNT = 2
# A window is skipped if each of its probabilities, averaged over the pilot passes, is this near to 0 or 1.
SKIP_THRESHOLD = 0.05


class PilotForward:
    """Wraps `forward` for one case, and skips its confident windows.

    Args:
        forward: Runs the passes.
        pass_indices: All passes of the case, in the order in which they will be requested.
        compute_probabilities: Converts outputs, (pass, channel, *spatial), to probabilities, (draw, class, *spatial).
    """

    def __init__(
        self,
        forward: Forward,
        pass_indices: Sequence[int],
        compute_probabilities: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        self._forward = forward
        self._pilot_indices = list(pass_indices[:PILOT_PASS_COUNT])
        self._compute_probabilities = compute_probabilities
        # By window index: the mean output of the pilot passes for a skipped window, and None for a sampled one.
        self._pilot_means: dict[int, torch.Tensor | None] = {}

    def __call__(
        self, windows: torch.Tensor, key: DrawKey, pass_indices: Sequence[int], window_indices: Sequence[int]
    ) -> list[torch.Tensor]:
        """Return the outputs of `forward`, except that a skipped window has its pilot mean in every pass."""
        pilot_outputs = None
        if window_indices[0] not in self._pilot_means:
            pilot_outputs = self._run_pilot_passes(windows, key, window_indices)[: len(pass_indices)]
        pilot_means = [self._pilot_means[window_index] for window_index in window_indices]
        sampled_positions = [position for position, mean in enumerate(pilot_means) if mean is None]
        outputs = []
        remaining_indices = pass_indices
        if pilot_outputs is not None:
            outputs.append(pilot_outputs[:, sampled_positions])
            remaining_indices = pass_indices[len(pilot_outputs) :]
        if sampled_positions and remaining_indices:
            sampled_indices = [window_indices[position] for position in sampled_positions]
            outputs += self._forward(windows[sampled_positions], key, remaining_indices, sampled_indices)
        if len(sampled_positions) == len(pilot_means):
            return outputs
        sampled_outputs = iter(torch.cat(outputs).unbind(1) if sampled_positions else ())
        outputs_by_window = [
            next(sampled_outputs) if mean is None else mean.expand(len(pass_indices), *mean.shape)
            for mean in pilot_means
        ]
        if len(outputs_by_window) == 1:
            return [outputs_by_window[0][:, None]]  # Stacking would copy the expanded mean.
        return [torch.stack(outputs_by_window, 1)]

    def _run_pilot_passes(self, windows: torch.Tensor, key: DrawKey, window_indices: Sequence[int]) -> torch.Tensor:
        """Decide which of `windows` to skip, and return the outputs, (pass, window, channel, *spatial)."""
        outputs = torch.cat([*self._forward(windows, key, self._pilot_indices, window_indices)])
        for window_index, window_outputs in zip(window_indices, outputs.unbind(1), strict=True):
            probabilities = self._compute_probabilities(window_outputs.float()).mean(0)
            is_confident = torch.minimum(probabilities, 1 - probabilities).max() < SKIP_THRESHOLD
            self._pilot_means[window_index] = window_outputs.mean(0) if is_confident else None
        return outputs
