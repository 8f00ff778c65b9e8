"""A case's masks and uncertainty maps on the grid of its input file."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from sigmadice.data.geometry.resampling import Grid, resample
from sigmadice.data.listing import get_suffix
from sigmadice.data.loading import write_image
from sigmadice.io.class_filenames import assign_class_filenames
from sigmadice.sampling.decoder import OutputClass
from sigmadice.sampling.packed_masks import compute_enclosing_box
from sigmadice.sampling.prediction import Prediction

# The fraction of the draws that must contain a voxel of each region.
INNER_REGION_FRACTION = 0.9
OUTER_REGION_FRACTION = 0.1
# With more classes than this, a class that is in no draw and not in the mask gets no files.
MAX_UNFILTERED_CLASS_COUNT = 8
MAX_WRITER_THREAD_COUNT = 4
# The last bits of a float are noise that no compression shrinks. After quantization most of a map is exactly zero.
QUANTIZATION_STEP = 2.0**-14
VARIANCE_QUANTIZATION_STEP = 2.0**-16
VARIANCE_MAP_PREFIXES = ("variance", "epistemic", "aleatoric")
PNG_FOREGROUND_VALUE = 255


class CaseMaps:
    """The maps of one case. Each has the shape (x, y[, z]) of the input file, and is 0 outside the network's input.

    Args:
        prediction: the case.
        rows: its rows of results.csv, one for each class.

    Attributes:
        mask: the delivered mask, as a label map.
        entropy: the entropy of the mean prediction.
        classes: the classes that get maps of their own.
    """

    def __init__(self, prediction: Prediction, rows: list[dict]) -> None:
        self.prediction = prediction
        self.accumulator = prediction.accumulator
        self.grid = Grid.from_image(prediction.scan.full_image)
        self._decoder = self.accumulator.decoder
        self._delivered = resample(prediction.delivered_mask, Grid.from_image(prediction.scan.image), self.grid)
        self.mask = self._decoder.create_label_map(self._delivered)
        self.entropy = self._resample_to_input(prediction.entropy)
        self.classes = [
            output_class
            for output_class, row in zip(self._decoder.classes, rows, strict=True)
            if len(rows) <= MAX_UNFILTERED_CLASS_COUNT or row["found"] or row["volume"]
        ]

    def get_class_mask(self, output_class: OutputClass) -> np.ndarray:
        """Get a class's delivered mask.

        Args:
            output_class: one of the decoder's classes.

        Returns:
            A boolean array that includes the voxels which other classes contain too.
        """
        return output_class.extract_from_masks(self._delivered[None])[0]

    def get_probability(self, output_class: OutputClass) -> np.ndarray:
        """Get a class's mean probability over the draws.

        Args:
            output_class: one of the decoder's classes.

        Returns:
            A float array from 0 to 1.
        """
        return self._resample_to_input(self.accumulator.mean[output_class.channel].cpu().numpy()).clip(0, 1)

    def get_variance(self, output_class: OutputClass) -> np.ndarray:
        """Get the variance of a class's probability over the draws.

        Args:
            output_class: one of the decoder's classes.

        Returns:
            A float array.
        """
        return self._resample_to_input(self.accumulator.compute_variance(output_class.channel).cpu().numpy())

    def get_epistemic(self, output_class: OutputClass) -> np.ndarray:
        """Get the part of a class's variance that is due to the model.

        Args:
            output_class: one of the decoder's classes.

        Returns:
            A float array.
        """
        return self._resample_to_input(self.accumulator.compute_model_variance(output_class.channel).cpu().numpy())

    def get_aleatoric(self, output_class: OutputClass) -> np.ndarray:
        """Get the part of a class's variance that is due to the data. The sampler must provide it.

        Args:
            output_class: one of the decoder's classes.

        Returns:
            A float array.
        """
        data_variance = self.accumulator.compute_data_variance(output_class.channel)
        assert data_variance is not None
        return self._resample_to_input(data_variance.cpu().numpy())

    def get_inner_region(self, output_class: OutputClass) -> np.ndarray:
        """Get the voxels that at least 90 % of the draws assign to a class.

        Args:
            output_class: one of the decoder's classes.

        Returns:
            A boolean array.
        """
        return self._compute_vote_region(output_class, INNER_REGION_FRACTION)

    def get_outer_region(self, output_class: OutputClass) -> np.ndarray:
        """Get the voxels that at least 10 % of the draws assign to a class.

        Args:
            output_class: one of the decoder's classes.

        Returns:
            A boolean array.
        """
        return self._compute_vote_region(output_class, OUTER_REGION_FRACTION)

    def write_files(self, directory: Path) -> None:
        """Write every map as NIfTI. The masks of a PNG image are PNG.

        Args:
            directory: an existing directory.
        """
        getters = self._list_map_getters()

        def write_map(stem: str) -> None:
            self._write_array(directory, stem, _quantize_map(stem, getters[stem]()))

        # Resampling and compression both release the GIL.
        with ThreadPoolExecutor(min(torch.get_num_threads(), MAX_WRITER_THREAD_COUNT)) as pool:
            list(pool.map(write_map, getters))

    def _list_map_getters(self) -> dict[str, Callable[[], np.ndarray]]:
        """Return a function for each file stem, so that only the maps that are being written are in memory."""
        getters: dict[str, Callable[[], np.ndarray]] = {
            "mask": lambda: self.mask,
            "entropy": lambda: self.entropy,
            "mutual_information": lambda: self._resample_to_input(self.prediction.mutual_information),
        }
        class_getters = {
            "probability": self.get_probability,
            "variance": self.get_variance,
            "inner": self.get_inner_region,
            "outer": self.get_outer_region,
        }
        if self.accumulator.within_sum_of_squares is not None:
            class_getters |= {"epistemic": self.get_epistemic, "aleatoric": self.get_aleatoric}
        if self._decoder.allows_overlap:
            class_getters["mask"] = self.get_class_mask
        filenames = assign_class_filenames(output_class.name for output_class in self._decoder.classes)
        for output_class in self.classes:
            for prefix, get_map in class_getters.items():
                getters[f"{prefix}_{filenames[output_class.name]}"] = partial(get_map, output_class)
        return getters

    def _write_array(self, directory: Path, stem: str, array: np.ndarray) -> None:
        scan = self.prediction.scan
        is_png = array.dtype.kind != "f" and scan.source is not None and get_suffix(scan.source.paths[0]) == ".png"
        if is_png and (array.dtype == bool or (len(self._decoder.classes) == 1 and array.max() <= 1)):
            array = array.astype(np.uint8) * PNG_FOREGROUND_VALUE
        suffix = ".png" if is_png else ".nii.gz"
        write_image(directory / f"{stem}{suffix}", replace(scan.full_image, array=array[None]), is_prediction=True)

    def _resample_to_input(self, array: np.ndarray) -> np.ndarray:
        return resample(array, self.prediction.grid, self.grid, linear=True)

    def _compute_vote_region(self, output_class: OutputClass, min_fraction: float) -> np.ndarray:
        masks = self.accumulator.masks[self._decoder.classes.index(output_class)]
        network_grid = self.prediction.grid
        box = compute_enclosing_box(masks.boxes, network_grid.shape)
        # The margin keeps rounding error in the product from adding a vote.
        min_vote_count = np.ceil(min_fraction * self.accumulator.draw_count - 1e-9)
        return resample(masks.count_votes(box) >= min_vote_count, network_grid.crop(box), self.grid)


def _quantize_map(stem: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "f":
        return array
    step = VARIANCE_QUANTIZATION_STEP if stem.startswith(VARIANCE_MAP_PREFIXES) else QUANTIZATION_STEP
    quantized = array / step
    np.rint(quantized, out=quantized)
    quantized *= step
    return quantized
