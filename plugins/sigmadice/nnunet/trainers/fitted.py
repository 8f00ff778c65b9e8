"""nnU-Net's own training, with a schedule that can be fitted to a number of steps or minutes."""

import contextlib
import math
import os
import time
from typing import Any

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from sigmadice.nnunet.mirroring import find_allowed_axes

__all__ = ["nnUNetTrainerFitted"]

EPOCH_MINUTES = 3
MIN_EPOCH_COUNT = 3  # Each epoch corrects the estimate of a step's duration.
TRAINING_STEPS_PER_VALIDATION_STEP = 50


class nnUNetTrainerFitted(nnUNetTrainer):
    """`nnUNetTrainer` with a budget, and with mirroring only along the axes that `find_allowed_axes` permits.

    The budget is the environment variable `sigmadice_steps` or `sigmadice_minutes`; without one, the schedule is
    nnU-Net's. A short schedule has few epochs, so its learning rate falls with every step, and it validates on fewer
    patches. The public methods override nnU-Net's.
    """

    num_epochs: int
    num_iterations_per_epoch: int

    def initialize(self) -> None:
        """Read the budget, and derive the number of epochs.

        Raises:
            SystemExit: if a budget is invalid, both are set, or `sigmadice_minutes` is set for several GPUs.
        """
        self._step_budget = _read_budget("sigmadice_steps")
        self._minute_budget = _read_budget("sigmadice_minutes")
        self._start_time = time.monotonic()
        if self._step_budget and self._minute_budget:
            raise SystemExit("sigmadice: set sigmadice_steps or sigmadice_minutes, not both")
        if self._minute_budget and self.is_ddp:
            raise SystemExit("sigmadice: several GPUs must all take the same number of steps; set sigmadice_steps")
        if self._step_budget:
            self.num_epochs = math.ceil(self._step_budget / self.num_iterations_per_epoch)
            self._set_epoch_length(self._step_budget / self.num_epochs)
        if self._minute_budget:
            self.num_epochs = max(round(self._minute_budget / EPOCH_MINUTES), MIN_EPOCH_COUNT)
        super().initialize()

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple:
        """Restrict the mirroring axes, which prediction uses too.

        Returns:
            nnU-Net's augmentation settings, with the allowed axes last.
        """
        *settings, default_axes = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        axes = find_allowed_axes(self.dataset_json, self.plans_manager.transpose_forward, len(default_axes)) or None
        self.inference_allowed_mirroring_axes = axes
        return *settings, axes

    def on_train_start(self) -> None:
        """Under a time budget, set the deadline and time one step."""
        super().on_train_start()
        if self._minute_budget:
            remaining_fraction = 1 - self.current_epoch / self.num_epochs
            self._deadline = self._start_time + 60 * self._minute_budget * remaining_fraction
            self.lr_scheduler.step(self.current_epoch)
            super().train_step(next(self.dataloader_train))  # The first step is slower than the rest.
            self._epoch_start_time = time.monotonic()
            super().train_step(next(self.dataloader_train))
            self._epoch_step_count = 1

    def on_train_epoch_start(self) -> None:
        """Under a time budget, divide the remaining time among the remaining epochs."""
        super().on_train_epoch_start()
        if self._minute_budget:
            now = time.monotonic()
            step_seconds = (now - self._epoch_start_time) / self._epoch_step_count
            epoch_seconds = (self._deadline - now) / (self.num_epochs - self.current_epoch)
            self._epoch_start_time = now
            self._set_epoch_length(epoch_seconds / step_seconds)
            self.print_to_log_file(f"Steps in this epoch: {self.num_iterations_per_epoch}")
        self._epoch_step_count = 0

    def train_step(self, batch: dict) -> Any:
        """Run nnU-Net's training step. Under a budget, the learning rate is updated first.

        Args:
            batch: a batch of nnU-Net's data loader.

        Returns:
            nnU-Net's result, which holds the loss.
        """
        if self._step_budget or self._minute_budget:
            self.lr_scheduler.step(self.current_epoch + self._epoch_step_count / self.num_iterations_per_epoch)
        self._epoch_step_count += 1
        return super().train_step(batch)

    def _set_epoch_length(self, step_count: float) -> None:
        self.num_iterations_per_epoch = max(round(step_count), 1)
        self.num_val_iterations_per_epoch = math.ceil(
            self.num_iterations_per_epoch / TRAINING_STEPS_PER_VALIDATION_STEP
        )


def _read_budget(variable_name: str) -> float | None:
    text = os.environ.get(variable_name)
    if not text:
        return None
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise SystemExit(f"sigmadice: {variable_name} must be a number above 0, not '{text}'")
