"""nnU-Net's planned network, trained with dropout."""

from typing import Any

from torch import nn

from sigmadice.nnunet.trainers.fitted import nnUNetTrainerFitted

__all__ = ["nnUNetTrainerDropout"]

DROPOUT_RATE = 0.4


class nnUNetTrainerDropout(nnUNetTrainerFitted):
    """Dropout follows the two deepest levels only, as in sigmadice's UNet. The weights keep nnU-Net's names."""

    @staticmethod
    def build_network_architecture(
        plans_manager: Any,
        configuration_manager: Any,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        """Build nnU-Net's network, and add dropout layers.

        Args:
            plans_manager: nnU-Net's plans.
            configuration_manager: the configuration to train.
            num_input_channels: the image's channel count.
            num_output_channels: the logits' channel count.
            enable_deep_supervision: whether the network also returns coarser logits.

        Returns:
            The network.
        """
        network = nnUNetTrainerFitted.build_network_architecture(
            plans_manager, configuration_manager, num_input_channels, num_output_channels, enable_deep_supervision
        )
        # The full-resolution level, which is the encoder's first stage and the decoder's last, never has dropout.
        encoder_stages = network.encoder.stages[1:]
        decoder_stages = network.decoder.stages[:-1]
        for stage in [*encoder_stages[-2:], *decoder_stages[:1]]:
            layers = next(module for module in stage.modules() if isinstance(module, nn.Sequential))
            layers.append(nn.Dropout(DROPOUT_RATE))
        return network
