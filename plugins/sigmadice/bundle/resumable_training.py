"""Running a trainer from its checkpoint, and writing checkpoints periodically and on SIGTERM."""

import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, cast

import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer
from torch import distributed

from sigmadice.bundle.checkpoint import TrainingCheckpoint
from sigmadice.bundle.checkpoint_files import JOB_CHECKPOINTS, TrainingProgress
from sigmadice.bundle.error_reporting import exit_if_config_runs
from sigmadice.bundle.running import get_rank_and_world_size, reduce_maximum
from sigmadice.errors import EXIT_MESSAGE_PREFIX, exit_on_input_error

__all__ = ["run_trainer"]

SIGTERM_EXIT_CODE = 128 + signal.SIGTERM


@exit_on_input_error()
def run_trainer(
    trainer: SupervisedTrainer, handlers: Sequence[Any], checkpoint: TrainingCheckpoint, interval_minutes: float
) -> None:
    """Run a trainer, from its checkpoint if there is one.

    Args:
        trainer: its data loader is a `Batches`.
        handlers: its handlers. A checkpoint holds the state of each one, or of its `lr_scheduler`, that has a
            `state_dict`, with the network, the loss, the optimiser and each process's torch generators.
        checkpoint: the file to resume from, and to write.
        interval_minutes: the wall time between checkpoints. A shorter training writes none.

    Raises:
        SystemExit: if a checkpoint cannot be read or written, or with status 143 after the checkpoint for a SIGTERM.
    """
    with _defer_sigterm() as sigterm_event:
        _CheckpointedRun(trainer, handlers, checkpoint, 60 * interval_minutes, sigterm_event).run()
    if get_rank_and_world_size()[0] == 0:
        checkpoint.mark_unfinished()


@contextmanager
def _defer_sigterm() -> Iterator[threading.Event]:
    """Yield an event that SIGTERM sets. If the block ends without exiting, the signal is raised again."""
    event = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield event
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: event.set())
    try:
        yield event
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous_handler is None else previous_handler)
    if event.is_set():
        signal.raise_signal(signal.SIGTERM)


class _CheckpointedRun:
    """One call of `run_trainer`."""

    def __init__(
        self,
        trainer: SupervisedTrainer,
        handlers: Sequence[Any],
        checkpoint: TrainingCheckpoint,
        interval_seconds: float,
        sigterm_event: threading.Event,
    ) -> None:
        self.trainer = trainer
        self.checkpoint = checkpoint
        self.interval_seconds = interval_seconds
        self.sigterm_event = sigterm_event
        self.batches = cast(Any, trainer.data_loader)
        self.device = torch.device(self.batches.device)
        self.rank, self.world_size = get_rank_and_world_size()
        components = [trainer.network, trainer.loss_function, trainer.optimizer]
        components += [getattr(handler, "lr_scheduler", handler) for handler in handlers]
        self.components: list[Any] = [component for component in components if hasattr(component, "state_dict")]
        self.restored_progress = TrainingProgress()
        self.restored_generator_states: list[torch.Tensor] = []
        self.saved_step = 0

    def run(self) -> None:
        self._restore_components()
        self.trainer.add_event_handler(Events.STARTED, self._restore_position)
        # At these events every handler has completed the previous step, whatever their order.
        self.trainer.add_event_handler(Events.GET_BATCH_STARTED, self._save_if_due)
        self.trainer.add_event_handler(Events.EPOCH_COMPLETED, self._complete_epoch)
        with exit_if_config_runs([self.trainer.logger]):
            self.trainer.run()

    def _restore_components(self) -> None:
        state = self.checkpoint.read_state()
        if state is None:
            return
        for component, component_state in zip(self.components, state["components"], strict=True):
            component.load_state_dict(component_state)
        self.restored_generator_states = state["generators"][self.rank]
        self.restored_progress = TrainingProgress(**state["progress"])
        self.saved_step = self.restored_progress.step_count
        if job_checkpoints := JOB_CHECKPOINTS.get(None):
            job_checkpoints.restored.append(self.restored_progress)
        if self.rank == 0:
            print(f"Resuming after step {self.saved_step} from {self.checkpoint.path}", file=sys.stderr)

    def _restore_position(self) -> None:
        self.trainer.state.iteration = self.saved_step
        self.trainer.state.epoch, self.batches.start_step = divmod(self.saved_step, len(self.batches))
        if self.restored_generator_states:
            cpu_state, *device_states = self.restored_generator_states
            torch.set_rng_state(cpu_state)
            for device_state in device_states:
                torch.get_device_module(self.device).set_rng_state(device_state, self.device)
        self.start_time = time.monotonic()
        self.start_cpu_time = time.process_time()
        self.save_time = self.start_time

    def _complete_epoch(self) -> None:
        self.batches.start_step = 0
        # The last checkpoint of a long training protects it while the bundle is saved and validated.
        self._save_if_due(is_required=self.saved_step > 0)

    def _save_if_due(self, *, is_required: bool = False) -> None:
        is_due_here = is_required or time.monotonic() - self.save_time >= self.interval_seconds
        is_due, is_terminated = reduce_maximum([is_due_here, self.sigterm_event.is_set()], self.device)
        step = self.trainer.state.iteration
        if (is_due or is_terminated) and step > self.saved_step:
            self._save_state(step)
        if is_terminated:
            message = f"{EXIT_MESSAGE_PREFIX}stopped by SIGTERM after step {step}; the same command resumes there"
            if self.rank == 0:
                print(f"\n{message}", file=sys.stderr)
            exit_request = SystemExit(message)
            exit_request.code = SIGTERM_EXIT_CODE
            raise exit_request

    def _save_state(self, step: int) -> None:
        generator_states = [torch.get_rng_state()]
        if self.device.type != "cpu":
            generator_states.append(torch.get_device_module(self.device).get_rng_state(self.device))
        states_by_rank = [generator_states] * self.world_size
        if distributed.is_initialized():
            distributed.all_gather_object(states_by_rank, generator_states)
        if self.rank == 0:
            progress = TrainingProgress(
                step_count=step,
                seconds=self.restored_progress.seconds + time.monotonic() - self.start_time,
                cpu_seconds=self.restored_progress.cpu_seconds + time.process_time() - self.start_cpu_time,
            )
            state = {
                "components": [component.state_dict() for component in self.components],
                "generators": states_by_rank,
                "progress": asdict(progress),
                "planned_step_count": len(self.batches),
            }
            self.checkpoint.write_state(state)
        if distributed.is_initialized():
            distributed.barrier()  # torchrun kills all processes once one has exited.
        self.saved_step = step
        self.save_time = time.monotonic()
