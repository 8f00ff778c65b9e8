from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import nn


class nnUNetTrainerBrightness(nnUNetTrainer):
    """One convolution, whose weights the tests set."""

    @staticmethod
    def build_network_architecture(
        plans_manager, configuration_manager, in_channels, out_channels, enable_deep_supervision=True
    ):
        convolution = nn.Conv3d if len(configuration_manager.patch_size) == 3 else nn.Conv2d
        return nn.Sequential(convolution(in_channels, out_channels, 3, padding=1))
