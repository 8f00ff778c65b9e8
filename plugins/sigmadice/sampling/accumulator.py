"""Running statistics of the draws of one case. The maps take memory that does not grow with the number of passes."""

import numpy as np
import torch

from sigmadice.data.geometry.crop_windows import Box
from sigmadice.errors import InputError
from sigmadice.sampling.decoder import OutputDecoder
from sigmadice.sampling.packed_masks import PackedMasks

# Maps are updated in slabs along their first spatial axis, so that temporaries fit a CPU's cache or a GPU's memory.
CPU_SLAB_ELEMENT_COUNT = 2**18
GPU_SLAB_ELEMENT_COUNT = 2**26
MIN_LOG_ARGUMENT = 1e-30


class Accumulator:
    """Accumulates probabilities and masks. Below, p[k, d] is data draw d of pass k, and p[k] is its mean over d.

    Args:
        decoder: Converts logits to probabilities and masks.

    Attributes:
        pass_count: The number of passes so far.
        data_draw_count: The number of data draws per pass.
        mean: The mean of all p[k, d], (channel, *spatial).
        within_sum_of_squares: The sum over k and d of (p[k, d] - p[k])², (channel, *spatial), or None with one
            data draw.
        diffusion: The mean of `DiffusionOutput.diffusion` over the passes, (*spatial), or None without any.
        masks: The masks of all draws, for each of `decoder.classes`.
    """

    mean: torch.Tensor
    _between_sum_of_squares: torch.Tensor  # The sum over k of (p[k] - mean)².
    _entropy_sum: torch.Tensor  # The sum over k of the entropy of p[k].

    def __init__(self, decoder: OutputDecoder) -> None:
        self.decoder = decoder
        self.pass_count = 0
        self.data_draw_count = 1
        self.within_sum_of_squares: torch.Tensor | None = None
        self.diffusion: torch.Tensor | None = None
        self.masks = [PackedMasks() for _ in decoder.classes]

    @property
    def draw_count(self) -> int:
        """The number of passes times the number of data draws."""
        return self.pass_count * self.data_draw_count

    def add(self, logits: torch.Tensor, diffusion: torch.Tensor | None = None) -> None:
        """Accumulate some passes.

        Args:
            logits: (pass, data draw, channel, *spatial). It may be overwritten.
            diffusion: (pass, *spatial), if the network has a diffusion map.

        Raises:
            InputError: If the probabilities are not finite.
        """
        if not self.pass_count:
            self._allocate_maps(logits)
        logits = logits.float()
        mask_slabs = []
        for slab in self._split_into_slabs(logits.numel()):
            probabilities = self.decoder.compute_probabilities(logits[:, :, :, slab].flatten(0, 1).contiguous())
            probabilities_by_pass = probabilities.unflatten(0, logits.shape[:2])
            self._update_maps(probabilities_by_pass, slab)
            if self.decoder.postprocess:
                # The host's postprocessing needs whole images, so the probabilities are collected in `logits`.
                logits[:, :, :, slab] = probabilities_by_pass
            else:
                mask_slabs.append(self.decoder.compute_masks(probabilities))
        masks = np.concatenate(mask_slabs, axis=2) if mask_slabs else self.decoder.compute_masks(logits.flatten(0, 1))
        self.decoder.filter_components(masks)
        for output_class, packed_masks in zip(self.decoder.classes, self.masks, strict=True):
            packed_masks.add(output_class.extract_from_masks(masks))
        if diffusion is not None:
            previous_sum = 0 if self.diffusion is None else self.diffusion * self.pass_count
            self.diffusion = (previous_sum + diffusion.float().sum(0)) / (self.pass_count + len(logits))
        self.pass_count += len(logits)
        if not self._entropy_sum.sum().isfinite():
            raise InputError("the network's output holds NaN or infinite values")

    def compute_variance(self, channel: int | slice = slice(None)) -> torch.Tensor:
        """Compute the sample variance of all p[k, d].

        Args:
            channel: The index of an output channel, or a slice of them.

        Returns:
            (*spatial) for an index, and (channel, *spatial) for a slice.
        """
        sum_of_squares = self._between_sum_of_squares[channel] * self.data_draw_count
        if self.within_sum_of_squares is not None:
            sum_of_squares = sum_of_squares + self.within_sum_of_squares[channel]
        return sum_of_squares / (self.draw_count - 1)

    def compute_model_variance(self, channel: int, box: Box = ()) -> torch.Tensor:
        """Compute the sample variance of p[k] over the passes.

        Args:
            channel: The index of an output channel.
            box: One slice per spatial axis. The default is the whole grid.

        Returns:
            A map of the size of `box`.
        """
        return self._between_sum_of_squares[channel][box] / (self.pass_count - 1)

    def compute_data_variance(self, channel: int, box: Box = ()) -> torch.Tensor | None:
        """Compute the sample variance within a pass, averaged over the passes.

        Args:
            channel: The index of an output channel.
            box: One slice per spatial axis. The default is the whole grid.

        Returns:
            A map of the size of `box`, or None with one
            data draw.
        """
        return (
            None
            if self.within_sum_of_squares is None
            else self.within_sum_of_squares[channel][box] / (self.draw_count - self.pass_count)
        )

    def compute_entropy(self) -> torch.Tensor:
        """Compute the entropy of `mean`. The entropies of sigmoid channels are summed.

        Returns:
            Nats, (*spatial).
        """
        slabs = self._split_into_slabs(self.mean.numel())
        return torch.cat([self._sum_entropies(self.mean[None, :, slab]) for slab in slabs])

    def compute_mean_pass_entropy(self) -> torch.Tensor:
        """Compute the mean over k of the entropy of p[k].

        Returns:
            Nats, (*spatial).
        """
        return self._entropy_sum / self.pass_count

    def _allocate_maps(self, logits: torch.Tensor) -> None:
        self.data_draw_count = logits.shape[1]
        self.mean = torch.zeros(logits.shape[2:], device=logits.device)
        self._between_sum_of_squares = torch.zeros_like(self.mean)
        self._entropy_sum = torch.zeros_like(self.mean[0])
        self.within_sum_of_squares = torch.zeros_like(self.mean) if self.data_draw_count > 1 else None

    def _update_maps(self, probabilities: torch.Tensor, slab: slice) -> None:
        """Apply Chan's update of a mean and a sum of squares, which keeps its precision where the variance is tiny."""
        new_count = len(probabilities)
        total_count = self.pass_count + new_count
        pass_means = probabilities[:, 0]
        if self.within_sum_of_squares is not None:
            pass_means = probabilities.mean(1)
            self.within_sum_of_squares[:, slab] += (probabilities - pass_means[:, None]).square_().sum((0, 1))
        self._entropy_sum[slab] += self._sum_entropies(pass_means)
        group_mean = pass_means[0]
        if new_count > 1:
            group_mean = pass_means.mean(0)
            self._between_sum_of_squares[:, slab] += (pass_means - group_mean).square_().sum(0)
        delta = group_mean - self.mean[:, slab]
        self.mean[:, slab].add_(delta, alpha=new_count / total_count)
        self._between_sum_of_squares[:, slab].addcmul_(delta, delta, value=self.pass_count * new_count / total_count)

    def _sum_entropies(self, probabilities: torch.Tensor) -> torch.Tensor:
        """Return the sum over the passes of the entropy of `probabilities`, (pass, channel, *spatial)."""
        outcomes = [probabilities] if self.decoder.activation == "softmax" else [probabilities, 1 - probabilities]
        terms = [outcome.clamp(min=MIN_LOG_ARGUMENT).log_().mul_(outcome).flatten(0, 1).sum(0) for outcome in outcomes]
        return -torch.stack(terms).sum(0)

    def _split_into_slabs(self, element_count: int) -> list[slice]:
        """Return slices of the first spatial axis, for a tensor of `element_count` elements on the grid of `mean`."""
        row_count = self.mean.shape[1]
        slab_element_count = CPU_SLAB_ELEMENT_COUNT if self.mean.is_cpu else GPU_SLAB_ELEMENT_COUNT
        rows_per_slab = max(row_count * slab_element_count // element_count, 1)
        return [slice(start, start + rows_per_slab) for start in range(0, row_count, rows_per_slab)]
