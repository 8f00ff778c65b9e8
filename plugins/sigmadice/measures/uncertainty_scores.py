"""The epistemic and aleatoric uncertainty scores of a case, and of each of its slices."""

from itertools import islice

import numpy as np
import torch

from sigmadice.data.geometry.crop_windows import Box
from sigmadice.data.geometry.resampling import Grid, compute_voxel_transform, resample
from sigmadice.measures.overlap import DrawMatrix, compute_iou_distances
from sigmadice.sampling.accumulator import Accumulator


class UncertaintyScores:
    """One class's uncertainty scores. Neither `epistemic` nor `aleatoric` grows with the structure's size.

        epistemic = sum of the probability's standard deviation between passes / sum of the mean probability
        aleatoric = mean 1 - IoU between two data draws of the same pass, with two empty masks at 0

    The sums are over the voxels that any draw contains. A given displacement of a contour gives the same summed
    standard deviation however soft the edge is, which is not true of the variance. `aleatoric` estimates the
    disagreement between two raters.

    The SDE U-Net's `paper` preset also has the paper's scores, which are means over all voxels: `epistemic_paper` of
    the variance between passes, and `aleatoric_paper` of the last diffusion layer.

    Args:
        accumulator: the case's probability maps, on the network's grid.
        channel: the class's channel in those maps.
        box: the region of the network's grid that `draws` covers.
        draws: the class's draws, ordered by pass and then by data draw.
        varies_model: whether the passes sample model uncertainty. If not, `epistemic` is None.

    Attributes:
        probability: shape (*box), the mean probability where any draw contains the voxel, and 0 elsewhere.
    """

    def __init__(self, accumulator: Accumulator, channel: int, box: Box, draws: DrawMatrix, varies_model: bool) -> None:
        self._accumulator = accumulator
        self._channel = channel
        self._box = box
        self._draws = draws
        self._varies_model = varies_model
        is_in_any_draw = draws.votes > 0
        self.probability = accumulator.mean[channel][box].cpu().numpy() * is_in_any_draw
        self._model_sd = np.sqrt(accumulator.compute_model_variance(channel, box).cpu().numpy() * is_in_any_draw)

    def compute_case_scores(self, pair_overlaps: np.ndarray) -> dict:
        """Compute the scores over the whole image.

        Args:
            pair_overlaps: shape (draws, draws), from `DrawMatrix.count_pair_overlaps`.

        Returns:
            The scores by name. A score is None if every draw is empty, or if the sampler cannot give it.
        """
        pass_count = self._accumulator.pass_count
        data_draw_count = self._accumulator.data_draw_count
        disagreement = None
        if data_draw_count > 1:
            blocks = pair_overlaps.reshape(pass_count, data_draw_count, pass_count, data_draw_count)
            within_pass_overlaps = np.einsum("kikj->kij", blocks)
            disagreement = float(_compute_disagreement(within_pass_overlaps).mean())
        scores = self._create_scores(
            float(self.probability.sum(dtype=float)), float(self._model_sd.sum(dtype=float)), disagreement
        )
        return scores | {name: float(values.mean()) for name, values in self._compute_paper_maps().items()}

    def compute_slice_scores(self, network_grid: Grid, input_grid: Grid) -> tuple[np.ndarray, list[dict]]:
        """Compute the scores of each slice along the last axis of `input_grid`.

        Args:
            network_grid: the whole 3D grid of the probability maps.
            input_grid: the region of the input image's grid to score.

        Returns:
            Each slice's expected size in voxels, of shape (slices,), and each slice's scores by name.
        """
        box_grid = network_grid.crop(self._box)
        probability_sums = resample(self.probability, box_grid, input_grid).sum(axis=(0, 1), dtype=float)
        sd_sums = resample(self._model_sd, box_grid, input_grid).sum(axis=(0, 1), dtype=float)
        axis, network_slice_indices = _find_nearest_slices(network_grid, input_grid)
        paper_scores = {
            name: values.movedim(axis, 0).mean((1, 2)).cpu().numpy()[network_slice_indices].tolist()
            for name, values in self._compute_paper_maps().items()
        }
        disagreements = self._compute_slice_disagreements(axis)
        box_slice_indices = (network_slice_indices - self._box[axis].start).tolist()
        slice_scores = []
        for index, box_slice_index in enumerate(box_slice_indices):
            disagreement = disagreements.get(box_slice_index)
            scores = self._create_scores(float(probability_sums[index]), float(sd_sums[index]), disagreement)
            slice_scores.append(scores | {name: values[index] for name, values in paper_scores.items()})
        return probability_sums, slice_scores

    def _create_scores(
        self, probability_sum: float, sd_sum: float, disagreement: float | None
    ) -> dict[str, float | None]:
        return {
            "epistemic": sd_sum / probability_sum if probability_sum > 0 and self._varies_model else None,
            "aleatoric": disagreement if probability_sum > 0 else None,
        }

    def _compute_paper_maps(self) -> dict[str, torch.Tensor]:
        """Return the maps (*spatial) whose means are the paper's scores, if the passes gave a diffusion map."""
        diffusion = self._accumulator.diffusion
        if diffusion is None:
            return {}
        variance = self._accumulator.compute_model_variance(self._channel)
        return {"epistemic_paper": variance, "aleatoric_paper": diffusion}

    def _compute_slice_disagreements(self, axis: int) -> dict[int, float]:
        """Compute the mean 1 - IoU between data draws of the same pass, by slice index along `axis` of the box."""
        draws = self._draws
        pass_count = self._accumulator.pass_count
        data_draw_count = self._accumulator.data_draw_count
        if data_draw_count == 1:
            return {}
        unanimous_counts = np.moveaxis(draws.is_unanimous, axis, 0).sum(axis=(1, 2))
        slice_count = len(unanimous_counts)
        # Sorting the disputed voxels by slice makes each slice a contiguous range of columns.
        voxel_slice_indices = draws.is_disputed.nonzero()[axis]
        voxel_order = voxel_slice_indices.argsort()
        slice_ends = np.bincount(voxel_slice_indices, minlength=slice_count).cumsum()

        draw_iterator = draws.iterate_disputed_voxels()
        disagreement_sums = np.zeros(slice_count)
        for _ in range(pass_count):
            pass_draws = np.stack(list(islice(draw_iterator, data_draw_count)))[:, voxel_order].astype(np.float32)
            draws_by_slice = np.split(pass_draws, slice_ends[:-1], axis=1)
            disputed_overlaps = np.stack([slice_draws @ slice_draws.T for slice_draws in draws_by_slice])
            disagreement_sums += _compute_disagreement(disputed_overlaps + unanimous_counts[:, None, None])
        return dict(enumerate((disagreement_sums / pass_count).tolist()))


def _compute_disagreement(overlaps: np.ndarray) -> np.ndarray:
    """Compute each group's mean 1 - IoU between different draws, from overlaps of shape (groups, draws, draws)."""
    sizes = overlaps.diagonal(axis1=1, axis2=2)
    draw_count = overlaps.shape[1]
    return compute_iou_distances(overlaps, sizes, sizes).sum(axis=(1, 2)) / (draw_count * (draw_count - 1))


def _find_nearest_slices(network_grid: Grid, input_grid: Grid) -> tuple[int, np.ndarray]:
    """Return the axis of `network_grid` that is normal to the input's slices, and each slice's index along it."""
    matrix, offset = compute_voxel_transform(network_grid, input_grid)
    axis = int(np.abs(matrix[:, 2]).argmax())
    indices = np.rint(matrix[axis, 2] * np.arange(input_grid.shape[2]) + offset[axis]).astype(int)
    return axis, indices.clip(0, network_grid.shape[axis] - 1)
