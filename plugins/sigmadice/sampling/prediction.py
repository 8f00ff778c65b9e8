"""The prediction for one case: its accumulated draws, and its masks."""

import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from sigmadice.data.geometry.resampling import Grid, resample
from sigmadice.data.scans import Scan
from sigmadice.measures.overlap import DrawMatrix, compute_agreement_standard_error
from sigmadice.sampling.accumulator import Accumulator
from sigmadice.sampling.calls import Inferer
from sigmadice.sampling.decoder import OutputDecoder
from sigmadice.sampling.diffusion_output import DiffusionOutput
from sigmadice.sampling.forward import DrawKey
from sigmadice.sampling.packed_masks import PackedMasks, compute_enclosing_box
from sigmadice.sampling.passes import PassRunner

# The standard error of agreement at which the `fast` mode stops.
EARLY_STOP_STANDARD_ERROR = 0.08
# With many classes, the probabilities at the input's resolution do not fit the memory, so they are resampled in slabs.
MAX_RESAMPLED_ELEMENT_COUNT = 2**26


@dataclass(frozen=True)
class Prediction:
    """Everything from which a case's measures and maps are computed.

    Attributes:
        scan: The case's image and labels.
        accumulator: The draws, on `grid`.
        grid: The grid of the network's input and output.
        delivered_mask: The mask that is written and scored, (layer, *spatial), on the grid of `scan.image`.
        deterministic_mask: The mask with all randomness disabled, like `delivered`, or None if it was not computed.
        sampler: The name of the sampler.
        varies_model: Whether the variance between passes is epistemic.
    """

    scan: Scan
    accumulator: Accumulator
    grid: Grid
    delivered_mask: np.ndarray
    deterministic_mask: np.ndarray | None
    sampler: str
    varies_model: bool

    @cached_property
    def entropy(self) -> np.ndarray:
        """The entropy of the mean probabilities in nats, (*spatial), on `grid`."""
        return self.accumulator.compute_entropy().cpu().numpy()

    @cached_property
    def mutual_information(self) -> np.ndarray:
        """`entropy` minus the mean entropy of a pass, in nats, (*spatial), on `grid`."""
        return (self.entropy - self.accumulator.compute_mean_pass_entropy().cpu().numpy()).clip(min=0)


def sample_draws(
    runner: PassRunner,
    image: torch.Tensor,
    inferer: Inferer | None,
    key: DrawKey,
    create_decoder: Callable[[int], OutputDecoder],
) -> Accumulator:
    """Run and accumulate the passes of one case.

    Args:
        runner: The prepared sampler.
        image: (channel, *spatial).
        inferer: The host's inferer, or None to call the network directly.
        key: (seed, case digest).
        create_decoder: Returns the decoder for a number of output channels.

    Returns:
        The statistics of all passes, or in the `fast` mode of those until convergence.
    """
    # A network that calls `torch.randn` itself, such as a probabilistic U-Net, draws from the global generators.
    global_seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    with torch.random.fork_rng([image.device] if image.is_cuda else []):
        torch.default_generator.manual_seed(global_seed)
        if image.is_cuda:
            torch.cuda.default_generators[image.device.index].manual_seed(global_seed)
        return accumulate_draws(runner(image, inferer, key, create_decoder), create_decoder, runner.early_stop_counts)


def accumulate_draws(
    draws: Iterable[torch.Tensor | DiffusionOutput],
    create_decoder: Callable[[int], OutputDecoder],
    early_stop_counts: Container[int] = (),
) -> Accumulator:
    """Accumulate groups of passes.

    Args:
        draws: One or more groups of logits, (pass, data draw, channel, *spatial). They may be overwritten.
        create_decoder: Returns the decoder for a number of channels.
        early_stop_counts: The numbers of passes after which to stop if the standard error of every class's agreement
            is at most `EARLY_STOP_STANDARD_ERROR`.

    Returns:
        The statistics of the passes that were read.
    """
    accumulator = None
    for logits in draws:
        diffusion = None
        if isinstance(logits, DiffusionOutput):
            logits, diffusion = logits
        if accumulator is None:
            accumulator = Accumulator(create_decoder(logits.shape[2]))
        accumulator.add(logits, diffusion)
        del logits  # Frees the group before the next one is computed.
        may_stop = accumulator.pass_count in early_stop_counts
        if may_stop and all(_has_converged(accumulator, masks) for masks in accumulator.masks):
            break
    assert accumulator is not None
    return accumulator


def _has_converged(accumulator: Accumulator, masks: PackedMasks) -> bool:
    box = compute_enclosing_box(masks.boxes, accumulator.mean.shape[1:])
    overlaps = DrawMatrix(masks, box).count_pair_overlaps()
    first_draw_of_each_pass = slice(None, None, accumulator.data_draw_count)
    standard_error = compute_agreement_standard_error(overlaps[first_draw_of_each_pass, first_draw_of_each_pass])
    return standard_error <= EARLY_STOP_STANDARD_ERROR


def compute_mask(
    probabilities: torch.Tensor, decoder: OutputDecoder, source_grid: Grid, target_grid: Grid
) -> np.ndarray:
    """Resample probabilities, and then convert them to a mask. That order gives a smooth contour.

    Args:
        probabilities: (channel, *source_grid.shape).
        decoder: Converts probabilities to masks.
        source_grid: The grid of `probabilities`.
        target_grid: The grid of the mask.

    Returns:
        The mask, (layer, *target_grid.shape).
    """
    array = probabilities.cpu().numpy()
    row_count, *other_sizes = target_grid.shape
    rows_per_slab = row_count  # The host's postprocessing needs the whole image.
    if not decoder.postprocess:
        rows_per_slab = max(MAX_RESAMPLED_ELEMENT_COUNT // (len(array) * math.prod(other_sizes)), 1)
    mask_slabs = []
    for start in range(0, row_count, rows_per_slab):
        rows = slice(start, min(start + rows_per_slab, row_count))
        slab_grid = target_grid.crop((rows, *(slice(0, size) for size in other_sizes)))
        slab = np.ascontiguousarray(resample(array, source_grid, slab_grid, linear=True))
        mask_slabs.append(decoder.compute_masks(torch.from_numpy(slab)[None])[0])
    mask = np.concatenate(mask_slabs, axis=1)
    decoder.filter_components(mask[None])
    return mask
