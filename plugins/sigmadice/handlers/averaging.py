"""Averaging a network's weights over the end of its training."""

from typing import Any

from ignite.engine import Engine, Events
from torch import nn
from torch.optim.swa_utils import AveragedModel


class WeightAveragingHandler:
    """Replaces the last weights by their mean over the last steps, which depends less on the last few batches.

    Args:
        network: the network that is being trained. Its buffers, such as batch norm's statistics, are averaged too.
        steps: the number of training steps.
        fraction: the fraction of `steps` to average over. 0 keeps the last weights.
    """

    def __init__(self, network: nn.Module, steps: int, fraction: float) -> None:
        self.network = network
        self.last_unaveraged_step = steps - round(fraction * steps)
        self.average = AveragedModel(network, use_buffers=True)

    def attach(self, engine: Engine) -> None:
        """Add the event handlers.

        Args:
            engine: the trainer.
        """
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._update_average)
        engine.add_event_handler(Events.COMPLETED, self._load_average)

    def state_dict(self) -> dict[str, Any]:
        """Return the running mean and its step count, for a checkpoint."""
        return self.average.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a result of `state_dict`."""
        self.average.load_state_dict(state)

    def _update_average(self, engine: Engine) -> None:
        if engine.state.iteration > self.last_unaveraged_step:
            self.average.update_parameters(self.network)

    def _load_average(self) -> None:
        if self.average.n_averaged:
            self.network.load_state_dict(self.average.module.state_dict())
