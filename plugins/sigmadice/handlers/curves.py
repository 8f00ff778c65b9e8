"""The progress bar and the learning curves of a training."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer
from torch import nn
from tqdm import tqdm

from sigmadice.bundle.batches import Batches
from sigmadice.bundle.checkpoint_files import TRAINING_DIGEST_KEY, is_overwrite_allowed
from sigmadice.bundle.error_reporting import exit_if_config_runs
from sigmadice.bundle.replacement import check_replaceable
from sigmadice.bundle.running import get_rank_and_world_size
from sigmadice.bundle.workflow import find_running_workflow
from sigmadice.errors import InputError
from sigmadice.io.tables import write_table
from sigmadice.measures.overlap import compute_dice
from sigmadice.networks.losses import get_class_masks
from sigmadice.sampling.decoder import OutputDecoder

VALIDATION_COUNT = 10


class CurvesHandler:
    """Writes docs/curves.csv: the loss at each step, and at ten steps the mean Dice on fixed validation patches.

    Args:
        bundle_root: the bundle's directory.
        network: the network that is being trained.
        batches: the training batches, which also provide the validation patches.
        progress: whether to show a progress bar, and to draw docs/curves.png.

    Raises:
        InputError: from the trainer's `run`, if the loss is not finite at a validation step.
    """

    def __init__(self, bundle_root: str, network: nn.Module, batches: Batches, progress: bool = True) -> None:
        self.bundle_root = Path(bundle_root)
        self.network = network
        self.batches = batches
        rank, _ = get_rank_and_world_size()
        self._is_first_process = rank == 0
        self.progress = progress and self._is_first_process
        self._restored_state: dict[str, Any] = {}

    def attach(self, engine: SupervisedTrainer) -> None:
        """Add the event handlers.

        Args:
            engine: the trainer.
        """
        engine.add_event_handler(Events.STARTED, self._start_training)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._record_step)
        engine.add_event_handler(Events.COMPLETED, self._write_curves)

    def state_dict(self) -> dict[str, Any]:
        """Return the curves so far, for a checkpoint."""
        return {"losses": torch.stack(self._losses), "dice_by_step": self._dice_by_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue the curves of a result of `state_dict` when the trainer starts."""
        self._restored_state = state | {"losses": state["losses"].to(self.batches.device)}

    def _start_training(self) -> None:
        step_count = len(self.batches)
        validation_steps = np.ceil(np.linspace(0, step_count, VALIDATION_COUNT + 1)[1:]).astype(int)
        self._losses: list[torch.Tensor] = list(self._restored_state.pop("losses", []))
        self._dice_by_step = dict.fromkeys(validation_steps.tolist(), np.nan)
        self._dice_by_step |= self._restored_state.pop("dice_by_step", {})
        self._validation_batch = self.batches.create_validation_batch() if self._is_first_process else None
        if self.progress:
            data = self.batches.data
            summary = f"Training on {len(data.mix.patient)} patient and {len(data.mix.synthetic)} synthetic images."
            print(*data.notes, summary, sep="\n", file=sys.stderr)
        self._progress_bar = tqdm(
            total=step_count,
            initial=len(self._losses),
            desc="Training",
            unit="step",
            disable=not self.progress,
            mininterval=1,
        )

    def _record_step(self, engine: SupervisedTrainer) -> None:
        loss = engine.state.output["loss"].detach()
        self._losses.append(loss)
        step = len(self._losses)
        if step in self._dice_by_step:
            if not loss.isfinite():
                with exit_if_config_runs():
                    raise InputError(f"training diverged by step {step}; lower the learning_rate")
            if self._validation_batch:
                self._dice_by_step[step] = self._compute_mean_dice(**self._validation_batch)
                engine.state.metrics["validation_dice"] = self._dice_by_step[step]
            self._progress_bar.set_postfix(loss=loss.item(), dice=self._dice_by_step[step], refresh=False)
        self._progress_bar.update()

    @torch.no_grad()
    def _compute_mean_dice(self, image: torch.Tensor, label: torch.Tensor) -> float:
        """Average over the classes in each label. `image` and `label` are a batch of `Batches`."""
        plan = self.batches.plan
        decoder = OutputDecoder.from_channel_count(plan.out_channels, plan.activation, plan.threshold)
        self.network.eval()
        logits = torch.cat([self.network(batch) for batch in image.split(plan.batch_size)])
        masks = decoder.compute_masks(decoder.compute_probabilities(logits))
        labels = (get_class_masks(label, len(plan.classes), plan.spatial_dims)[:, 0] > 0).cpu().numpy()
        scores = []
        for output_class, class_labels in zip(decoder.classes, labels.swapaxes(0, 1), strict=True):
            class_masks = output_class.extract_from_masks(masks)
            for class_mask, class_label in zip(class_masks, class_labels, strict=True):
                if class_label.any():
                    scores.append(compute_dice(class_mask, class_label))
        return float(np.mean(scores)) if scores else np.nan

    def _write_curves(self) -> None:
        self._progress_bar.close()
        if not self._is_first_process:
            return
        if find_running_workflow():  # Another training may have finished in this bundle meanwhile.
            training_digest = self.batches.data.training_metadata.get(TRAINING_DIGEST_KEY)
            with exit_if_config_runs():
                check_replaceable(self.bundle_root, is_overwrite_allowed(self.bundle_root, training_digest))
        curves = pd.DataFrame({"step": range(1, len(self._losses) + 1), "loss": torch.stack(self._losses).tolist()})
        curves["validation_dice"] = curves["step"].map(self._dice_by_step)
        write_table(self.bundle_root / "docs/curves.csv", curves)
        figure_path = self.bundle_root / "docs/curves.png"
        figure_path.unlink(missing_ok=True)
        if self.progress:
            from sigmadice.report.curves import draw_curves  # Matplotlib takes a second to import.

            draw_curves(curves, figure_path)
