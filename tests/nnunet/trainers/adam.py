import torch
from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler

from sigmadice.nnunet.trainers.fitted import nnUNetTrainerFitted


class nnUNetTrainerFittedAdam(nnUNetTrainerFitted):
    """nnU-Net's network and loss, with Adam and mirroring alone: its own recipe predicts nothing after 200 steps."""

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.network.parameters())
        return optimizer, PolyLRScheduler(optimizer, 0.01, self.num_epochs)

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self):
        self.inference_allowed_mirroring_axes = (0, 2)
        return 0, False, self.configuration_manager.patch_size, self.inference_allowed_mirroring_axes

    def get_training_transforms(self, patch_size, rotation, scales, mirror_axes, *_, **__):
        transforms = self.get_validation_transforms(scales)
        transforms.transforms.insert(0, MirrorTransform(mirror_axes))
        return transforms
