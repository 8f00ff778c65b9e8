"""nnU-Net's predictor, extended to report the logits that it averages.

nnU-Net has no public hook between its forward passes and their mean, so this module, and no other, overrides two
private methods of `nnUNetPredictor`. tests/nnunet/test_private_api.py pins them, and setup.cfg limits the version.
"""

import itertools
from collections.abc import Callable

import torch
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from sigmadice.nnunet.windows import WindowBlender, list_window_slicers

FIRST_SPATIAL_AXIS = 2  # In a batch.


class FoldPredictor(nnUNetPredictor):
    """A predictor with a callback after each fold. Its result equals that of `nnUNetPredictor` bit for bit.

    Attributes:
        on_fold: if set, it is called with each fold's logits under every mirroring, as (mirroring, class, z, y, x).
            They come from the forward passes that nnU-Net makes anyway.
    """

    on_fold: Callable[[torch.Tensor], None] | None = None

    @property
    def mirrorings(self) -> list[tuple[int, ...]]:
        """The axes of a batch that each mirroring flips, in nnU-Net's order. The first flips none."""
        spatial_axes = self.allowed_mirroring_axes if self.use_mirroring else None
        axes = [FIRST_SPATIAL_AXIS + axis for axis in spatial_axes or ()]
        return [flipped for count in range(len(axes) + 1) for flipped in itertools.combinations(axes, count)]

    def infer_sliding_windows(self, images: torch.Tensor, network: Callable) -> torch.Tensor:
        """Apply any network in nnU-Net's windows, without mirroring.

        Args:
            images: (1, channel, z, y, x).
            network: maps a window to any number of channels.

        Returns:
            The blended outputs, (1, channel, z, y, x).
        """
        padded, unpad_slicer = self._pad_to_patch_size(images[0])
        blender = None
        for slicer in list_window_slicers(padded.shape[1:], self.configuration_manager.patch_size, self.tile_step_size):
            output = network(padded[slicer][None].to(self.device))[0]
            if blender is None:
                blender = WindowBlender(len(output), padded.shape[1:], output.shape[1:], padded.device)
            blender.add_window(slicer, output)
        assert blender is not None
        return blender.compute_mean()[unpad_slicer][None]

    def predict_sliding_window_return_logits(self, input_image: torch.Tensor) -> torch.Tensor:
        """Predict with the current fold, and call `on_fold`. nnU-Net calls this once for each fold.

        Args:
            input_image: (channel, z, y, x).

        Returns:
            The logits averaged over the mirrorings, (class, z, y, x).
        """
        padded, unpad_slicer = self._pad_to_patch_size(input_image)
        logits = super().predict_sliding_window_return_logits(padded)
        if self.on_fold:
            self.on_fold(self._blender.compute_mean()[unpad_slicer].unflatten(0, (len(self.mirrorings), -1)))
            del self._blender
        return logits[unpad_slicer]

    def _pad_to_patch_size(self, image: torch.Tensor) -> tuple[torch.Tensor, tuple]:
        """Return the padded image, and the index that removes the padding from any number of channels."""
        padded, slicer = pad_nd_image(image, self.configuration_manager.patch_size, "constant", {"value": 0}, True)
        return padded, (slice(None), *slicer[1:])

    def _internal_predict_sliding_window_return_logits(
        self, data: torch.Tensor, slicers: list[tuple], do_on_device: bool = True
    ) -> torch.Tensor:
        """nnU-Net's loop over the windows. It is called again, on the CPU, if the device's memory runs out."""
        if self.on_fold:
            channel_count = len(self.mirrorings) * self.label_manager.num_segmentation_heads
            device = self.device if do_on_device else torch.device("cpu")
            self._remaining_slicers = iter(slicers)
            self._blender = WindowBlender(channel_count, data.shape[1:], self.configuration_manager.patch_size, device)
        return super()._internal_predict_sliding_window_return_logits(data, slicers, do_on_device)

    def _internal_maybe_mirror_and_predict(self, x: torch.Tensor) -> torch.Tensor:
        """nnU-Net's mean over the mirrorings of the window `x`. It is called for each slicer in turn."""
        if not self.on_fold:
            return super()._internal_maybe_mirror_and_predict(x)
        outputs = [self.network(x.flip(axes)).flip(axes) for axes in self.mirrorings]
        self._blender.add_window(next(self._remaining_slicers), torch.cat(outputs, 1)[0])
        return sum(outputs[1:], outputs[0]) / len(outputs)  # In nnU-Net's order, since sums round.
