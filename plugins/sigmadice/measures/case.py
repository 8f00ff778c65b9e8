"""All measures of one case, as rows of a run's tables. docs/results.md defines each column.

A *pass* is one sample of the model's randomness. It gives one or more *data draws*, and each of those is one *draw*: a
binary mask. The *delivered* mask is the one that the user receives.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from sigmadice.data.geometry.resampling import Grid, compute_covering_box, compute_voxel_transform, resample
from sigmadice.measures.lesions import label_components, measure_lesions
from sigmadice.measures.overlap import (
    DrawMatrix,
    compute_agreement,
    compute_dice,
    compute_dice_from_counts,
    compute_rater_measures,
)
from sigmadice.measures.reliability import compute_reliability
from sigmadice.measures.surface import compute_boundary_sd, compute_surface_area, compute_surface_distances
from sigmadice.measures.uncertainty_scores import UncertaintyScores
from sigmadice.sampling.decoder import OutputClass
from sigmadice.sampling.packed_masks import PackedMasks, compute_bounding_box, compute_enclosing_box
from sigmadice.sampling.prediction import Prediction

DEFAULT_SURFACE_TOLERANCE = 2.0  # mm, or pixels for an image with no spacing


@dataclass
class CaseTables:
    """One case's rows of a run's tables.

    Attributes:
        results: rows of results.csv, one per class.
        passes: one dictionary per class, whose arrays of shape (passes,) are columns of passes.csv.
        lesions: rows of lesions.csv.
        slices: rows of slices.csv; empty for a 2D image.
        reliability: the bin sums of `compute_reliability` by class name; empty for an unlabelled case.
    """

    results: list[dict] = field(default_factory=list)
    passes: list[dict] = field(default_factory=list)
    lesions: list[dict] = field(default_factory=list)
    slices: list[dict] = field(default_factory=list)
    reliability: dict[str, np.ndarray] = field(default_factory=dict)


def measure_case(prediction: Prediction, tolerance: float = DEFAULT_SURFACE_TOLERANCE) -> CaseTables:
    """Compute every measure of every class of one case.

    Args:
        prediction: the case's draws and masks. Measures that need a label or raters are omitted if it has none, and
            for a class that was not drawn.
        tolerance: the distance within which two boundaries match in `surface_dice`, in mm (or pixels).

    Returns:
        The case's rows.
    """
    scan = prediction.scan
    accumulator = prediction.accumulator
    tables = CaseTables()
    case_columns = {"sampler": prediction.sampler, "entropy": float(prediction.entropy.mean(dtype=float))}
    for output_class, masks in zip(accumulator.decoder.classes, accumulator.masks, strict=True):
        measurer = _ClassMeasurer(prediction, output_class, masks)
        key_columns = {"case": scan.name, "patient": scan.patient, "class": output_class.name}
        row = key_columns | case_columns | measurer.compute_label_free_measures()
        if measurer.label is not None:
            bin_sums, calibration_error = measurer.compute_reliability()
            tables.reliability[output_class.name] = bin_sums
            row |= measurer.compare_with_label(tolerance) | {"ece": calibration_error}
        tables.results.append(row | measurer.compare_with_raters() | dict(scan.subgroups))
        tables.passes.append(key_columns | measurer.compute_pass_columns())
        tables.lesions += [key_columns | lesion_row for lesion_row in measurer.iterate_lesion_rows()]
        tables.slices += [key_columns | slice_row for slice_row in measurer.iterate_slice_rows()]
    return tables


def _compute_sample_sd(values: np.ndarray) -> float | None:
    return float(values.std(ddof=1)) if len(values) > 1 else None


class _ClassMeasurer:
    """The measures of one class of one case. Arrays are cropped to boxes around the class, for speed.

    `mask`, `label` and `raters` are on `input_grid`, and `input_box` encloses them. The draws, `resampled_mask` and
    `resampled_label` cover only `network_box` of `network_grid`.
    """

    def __init__(self, prediction: Prediction, output_class: OutputClass, masks: PackedMasks) -> None:
        scan = prediction.scan
        accumulator = prediction.accumulator
        self.prediction = prediction
        self.output_class = output_class
        self.input_grid = Grid.from_image(scan.image)
        self.network_grid = prediction.grid

        self.mask = output_class.extract_from_masks(prediction.delivered_mask[None])[0]
        label = scan.get_drawn_label(output_class.label_values)
        raters = () if label is None and scan.label is not None else scan.raters
        self.label = None if label is None else output_class.extract_from_label(label, self.mask.ndim)
        self.raters = [output_class.extract_from_label(rater, self.mask.ndim) for rater in raters]
        boxes = [compute_bounding_box(array) for array in (self.mask, self.label, *self.raters) if array is not None]
        self.input_box = compute_enclosing_box(boxes, self.input_grid.shape)
        covering_box = None
        if any(boxes):
            covering_box = compute_covering_box(self.input_grid.crop(self.input_box), self.network_grid)
        self.network_box = compute_enclosing_box([*masks.boxes, covering_box], self.network_grid.shape)

        self.draws = DrawMatrix(masks, self.network_box)
        self.pair_overlaps = self.draws.count_pair_overlaps()
        # A measure over passes uses one data draw of each, so that every sampler is measured on as many draws.
        pass_indices = np.arange(accumulator.pass_count)
        self.pass_draw_indices = pass_indices * accumulator.data_draw_count + pass_indices % accumulator.data_draw_count
        self.resampled_mask = self._resample_to_network_box(self.mask)
        self.resampled_label = None if self.label is None else self._resample_to_network_box(self.label)
        self.uncertainty = UncertaintyScores(
            accumulator, output_class.channel, self.network_box, self.draws, prediction.varies_model
        )

    def compute_label_free_measures(self) -> dict:
        """Compute the columns of results.csv that need no label."""
        draws = self.draws
        mask = self.resampled_mask
        probability = self.uncertainty.probability
        cropped_mask = self.mask[self.input_box]
        voxel_size = self.network_grid.voxel_size
        has_mask = bool(mask.any())
        has_draws = bool(draws.sizes.any())
        surface_area = compute_surface_area(mask, self.network_grid.spacing) if has_mask else 0.0
        length_unit = "mm" if self.prediction.scan.image.in_mm else "px"
        entropy = self.prediction.entropy[self.network_box]
        return {
            "agreement": compute_agreement(self.pair_overlaps),
            "found": float(np.mean(draws.sizes > 0)),
            "volume": int(np.count_nonzero(cropped_mask)) * self.input_grid.voxel_size,
            "volume_sd": _compute_sample_sd(draws.sizes * voxel_size),
            "volume_unit": f"{length_unit}{mask.ndim}",
            "boundary_sd": compute_boundary_sd(draws.votes, draws.draw_count, surface_area, voxel_size),
            **self.uncertainty.compute_case_scores(self.pair_overlaps),
            "entropy_near": float(entropy[draws.votes > 0].mean()) if has_draws else None,
            "confidence": float(probability[mask].mean()) if has_mask else None,
            "soft_dice": float(2 * probability[mask].sum() / (probability.sum() + mask.sum())) if has_draws else None,
            "agreement_delivered": float(self._compute_draw_dice(mask).mean()) if has_draws or has_mask else None,
            "components": label_components(cropped_mask)[1],
            "surface": surface_area,
        }

    def compare_with_label(self, tolerance: float) -> dict:
        """Compute the columns of results.csv that need a label."""
        assert self.label is not None and self.resampled_label is not None
        mask = self.mask[self.input_box]
        label = self.label[self.input_box]
        deterministic_dice = None
        if self.prediction.deterministic_mask is not None:
            deterministic_mask = self.output_class.extract_from_masks(self.prediction.deterministic_mask[None])[0]
            deterministic_dice = compute_dice(deterministic_mask, self.label)
        return {
            "dice": compute_dice(mask, label),
            "dice_deterministic": deterministic_dice,
            "sigma_dice": _compute_sample_sd(self._compute_draw_dice(self.resampled_label)[self.pass_draw_indices]),
            "label_volume": int(np.count_nonzero(label)) * self.input_grid.voxel_size,
            "missed": int(not (mask & label).any()) if label.any() else None,
            **compute_surface_distances(mask, label, self.input_grid.spacing, tolerance),
        }

    def compute_reliability(self) -> tuple[np.ndarray, float | None]:
        """Compute the reliability bins and the calibration error of the mean probability, over the whole image."""
        label = np.zeros(self.network_grid.shape, bool)
        label[self.network_box] = self.resampled_label
        probability = self.prediction.accumulator.mean[self.output_class.channel].cpu().numpy()
        return compute_reliability(probability, label)

    def compare_with_raters(self) -> dict:
        """Compute the columns of results.csv that need raters' masks, if the case has any."""
        if not self.raters:
            return {}
        raters = [self._resample_to_network_box(rater) for rater in self.raters]
        return compute_rater_measures(self.draws, self.pair_overlaps, raters, self.pass_draw_indices)

    def compute_pass_columns(self) -> dict:
        """Compute the columns of passes.csv, each of shape (passes,)."""
        draw_indices = self.pass_draw_indices
        pass_indices, data_draw_indices = np.divmod(draw_indices, self.prediction.accumulator.data_draw_count)
        volumes = self.draws.sizes * self.network_grid.voxel_size
        if self.resampled_label is None:
            dice = np.full(self.draws.draw_count, np.nan)
        else:
            dice = self._compute_draw_dice(self.resampled_label)
        return {
            "pass": pass_indices,
            "draw": data_draw_indices,
            "volume": volumes[draw_indices],
            "dice": dice[draw_indices],
        }

    def iterate_lesion_rows(self) -> Iterator[dict]:
        """Yield the rows of lesions.csv. `x`, `y` and `z` are voxel indices of the uncropped input image."""
        full_grid = Grid.from_image(self.prediction.scan.full_image)
        matrix, offset = compute_voxel_transform(full_grid, self.network_grid.crop(self.network_box))
        for number, lesion in enumerate(measure_lesions(self.draws, self.resampled_mask, self.resampled_label), 1):
            centroid = (matrix @ lesion.centroid + offset).round(1).tolist()
            yield {
                "lesion": number,
                "volume": lesion.voxel_count * self.network_grid.voxel_size,
                "found": lesion.detection_rate,
                "in_mask": lesion.in_mask,
                "in_label": lesion.in_label,
                **dict(zip("xyz", centroid, strict=False)),
            }

    def iterate_slice_rows(self) -> Iterator[dict]:
        """Yield a row of slices.csv for each slice of a 3D input that intersects a draw, the mask or the label."""
        if len(self.input_grid.shape) < 3:
            return
        draws_box = compute_covering_box(self.network_grid.crop(self.network_box), self.input_grid)
        box = compute_enclosing_box([draws_box, self.input_box], self.input_grid.shape)
        box_grid = self.input_grid.crop(box)
        expected_sizes, uncertainty_scores = self.uncertainty.compute_slice_scores(self.network_grid, box_grid)

        mask = self.mask[box]
        label = np.zeros_like(mask) if self.label is None else self.label[box]
        mask_sizes = np.count_nonzero(mask, axis=(0, 1))
        label_sizes = np.count_nonzero(label, axis=(0, 1))
        dice = compute_dice_from_counts(np.count_nonzero(mask & label, axis=(0, 1)), mask_sizes, label_sizes)
        pixel_area = float(self.input_grid.spacing[:2].prod())
        _, offset = compute_voxel_transform(Grid.from_image(self.prediction.scan.full_image), box_grid)
        first_slice = round(offset[2])
        for index in np.flatnonzero(expected_sizes + mask_sizes + label_sizes).tolist():
            row = {"slice": first_slice + index, "area": mask_sizes[index] * pixel_area, **uncertainty_scores[index]}
            if self.label is not None:
                row |= {"dice": float(dice[index]), "label_area": label_sizes[index] * pixel_area}
            yield row

    def _resample_to_network_box(self, array: np.ndarray) -> np.ndarray:
        return resample(array, self.input_grid, self.network_grid.crop(self.network_box))

    def _compute_draw_dice(self, mask: np.ndarray) -> np.ndarray:
        """Compute the Dice of each draw with a mask of the shape of `network_box`, as (draws,)."""
        return compute_dice_from_counts(self.draws.count_overlaps(mask), self.draws.sizes, int(np.count_nonzero(mask)))
