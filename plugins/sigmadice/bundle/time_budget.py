"""The conversion of the `minutes` setting to a step count, on which the schedule and the sample order depend."""

import copy
import itertools
import math
import sys
import time
from collections.abc import Callable

import torch
from monai.inferers import Inferer
from torch import nn

from sigmadice.bundle.batches import Batches
from sigmadice.bundle.checkpoint import TrainingCheckpoint
from sigmadice.bundle.running import get_rank_and_world_size, reduce_maximum
from sigmadice.errors import InputError, exit_on_input_error

__all__ = ["resolve_step_count"]

WARM_UP_STEP_COUNT = 2
MIN_TRIAL_STEP_COUNT = 3
TRIAL_BUDGET_FRACTION = 0.03
MAX_TRIAL_SECONDS = 30


@exit_on_input_error()
def resolve_step_count(
    minutes: float | None,
    batches: Batches,
    network: nn.Module,
    inferer: Inferer,
    loss: Callable,
    optimizer: torch.optim.Optimizer,
    checkpoint: TrainingCheckpoint,
    progress: bool,
) -> int:
    """Find the number of training steps, and set `batches.steps` to it.

    The samples are preprocessed, some steps are timed, and the rest of `minutes` is divided by their mean duration.
    The timed steps are undone, so the weights are those that the setting `steps` gives with the same count.

    Args:
        minutes: the wall-time budget, or None to keep `batches.steps`.
        batches: the training batches.
        network: the network to train.
        inferer: calls the network on a batch.
        loss: computes a scalar from the network's output and the label.
        optimizer: the network's optimiser.
        checkpoint: a training that resumes from it keeps its step count.
        progress: whether to print the count.

    Returns:
        The step count.

    Raises:
        SystemExit: if `minutes` leaves no time for a step.
    """
    if minutes is None:
        return batches.steps
    if state := checkpoint.read_state():
        batches.steps = state["planned_step_count"]
        return batches.steps

    def run_step(batch: dict[str, torch.Tensor]) -> None:
        optimizer.zero_grad()
        loss(inferer(batch["image"], network.train()), batch["label"]).backward()
        optimizer.step()

    start_time = time.monotonic()
    for sample in batches.samples:
        batches.data.sample_cache[sample]
    device = torch.device(batches.device)
    network_state, optimizer_state = copy.deepcopy((network.state_dict(), optimizer.state_dict()))
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        step_seconds = _time_steps(run_step, batches, min(TRIAL_BUDGET_FRACTION * 60 * minutes, MAX_TRIAL_SECONDS))
    network.load_state_dict(network_state)
    optimizer.load_state_dict(optimizer_state)
    optimizer.zero_grad()
    (elapsed_seconds,) = reduce_maximum([time.monotonic() - start_time], device)
    batches.steps = math.floor((60 * minutes - elapsed_seconds) / step_seconds)
    if batches.steps < 1:
        raise InputError(
            f"minutes is {minutes:g}, but preprocessing and timing took {elapsed_seconds:.1f} s, "
            f"and a step takes {step_seconds:.2g} s; raise it"
        )
    if progress and get_rank_and_world_size()[0] == 0:
        print(f"{minutes:g} minutes allow {batches.steps} steps of {step_seconds:.2g} s.", file=sys.stderr)
    return batches.steps


def _time_steps(run_step: Callable[[dict[str, torch.Tensor]], None], batches: Batches, min_seconds: float) -> float:
    """Return the mean seconds of a step, with the creation of its batch, in the slowest process."""
    device = torch.device(batches.device)
    endless_batches = itertools.chain.from_iterable(itertools.repeat(batches))

    def run_steps(step_count: int) -> float:
        start_time = time.monotonic()
        for batch in itertools.islice(endless_batches, step_count):
            run_step(batch)
        torch.get_device_module(device).synchronize(device)
        return reduce_maximum([time.monotonic() - start_time], device)[0]

    run_steps(WARM_UP_STEP_COUNT)
    step_count = 0
    seconds = 0.0
    while seconds < min_seconds or not step_count:
        seconds += run_steps(MIN_TRIAL_STEP_COUNT)
        step_count += MIN_TRIAL_STEP_COUNT
    return seconds / step_count
