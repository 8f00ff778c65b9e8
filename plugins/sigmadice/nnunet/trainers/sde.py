"""The SDE U-Net at the size that nnU-Net planned, trained on nnU-Net's data pipeline."""

import math
from typing import Any

import torch
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from torch import nn

from sigmadice.networks import SDELoss, SDEUNet
from sigmadice.nnunet.trainers.fitted import nnUNetTrainerFitted

__all__ = ["nnUNetTrainerSDE"]

# AdamW as in the sde_unet bundle. SGD would hardly move the weights' standard deviations, whose gradients are tiny.
LEARNING_RATE = 0.005
WEIGHT_DECAY = 0.01
NOVELTY_PATCH_COUNT = 256


class nnUNetTrainerSDE(nnUNetTrainerFitted):
    """Trains an `SDEUNet` with its own loss and optimiser, and no deep supervision.

    `_do_i_compile` and `_build_loss` override private hooks of nnU-Net, as its own trainer variants do.
    tests/nnunet/test_private_api.py pins them.
    """

    def initialize(self) -> None:
        """Set the optimiser's settings.

        Raises:
            SystemExit: if the data set has regions or an ignore label.
        """
        if self.label_manager.has_regions or self.label_manager.has_ignore_label:
            raise SystemExit("sigmadice: nnUNetTrainerSDE takes no regions or ignore label; use nnUNetTrainerDropout")
        self.enable_deep_supervision = False
        self.initial_lr = LEARNING_RATE
        self.weight_decay = WEIGHT_DECAY
        super().initialize()

    @staticmethod
    def build_network_architecture(
        plans_manager: Any,
        configuration_manager: Any,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = False,
    ) -> nn.Module:
        """Build an `SDEUNet` with the planned channels and strides.

        Args:
            plans_manager: nnU-Net's plans.
            configuration_manager: the configuration to train.
            num_input_channels: the image's channel count.
            num_output_channels: the logits' channel count.
            enable_deep_supervision: ignored.

        Returns:
            The network.
        """
        architecture = configuration_manager.network_arch_init_kwargs
        return SDEUNet(
            len(configuration_manager.patch_size),
            num_input_channels,
            num_output_channels,
            features=architecture["features_per_stage"],
            strides=architecture["strides"][1:],
        )

    def configure_optimizers(self) -> tuple[Any, Any]:
        """Create the optimiser and its schedule.

        Returns:
            AdamW, and nnU-Net's polynomial schedule.
        """
        optimizer = torch.optim.AdamW(self.network.parameters(), self.initial_lr, weight_decay=self.weight_decay)
        return optimizer, PolyLRScheduler(optimizer, self.initial_lr, self.num_epochs)

    def on_train_end(self) -> None:
        """Fit the novelty detector, which therefore only the final checkpoint has."""
        step_count = self.num_epochs * self.num_iterations_per_epoch
        batch_count = min(math.ceil(NOVELTY_PATCH_COUNT / self.batch_size), step_count)
        images = (next(self.dataloader_train)["data"].to(self.device) for _ in range(batch_count))
        self._get_unwrapped_network().fit_novelty_detector(images)
        super().on_train_end()

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        """Do nothing: the network has one output.

        Args:
            enabled: ignored.
        """

    def _get_unwrapped_network(self) -> SDEUNet:
        return self.network.module if self.is_ddp else self.network

    def _do_i_compile(self) -> bool:
        return False

    def _build_loss(self) -> Any:
        network = self._get_unwrapped_network()
        training_cases, _ = self.do_split()
        loss = SDELoss(network, "softmax", len(training_cases))

        def compute_float32_loss(output: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
            # The loss takes sums over whole patches, which overflow in half precision.
            with torch.autocast("cuda", enabled=False):
                return loss(output, label) if network.training else loss.segmentation(output, label)

        return compute_float32_loss
