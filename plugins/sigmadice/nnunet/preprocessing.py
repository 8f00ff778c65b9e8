"""nnU-Net's preprocessing of one case, with the grids that map its arrays back to the input file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.utilities.label_handling.label_handling import convert_labelmap_to_one_hot

from sigmadice.data.cases import Case
from sigmadice.data.geometry.resampling import Grid, resample
from sigmadice.data.scans import Scan, load_scan
from sigmadice.errors import InputError
from sigmadice.io.read_errors import translate_read_errors
from sigmadice.nnunet.model import TrainedModel

# Relative and absolute, between the intensities from nnU-Net's reader and from `load_scan`.
READER_TOLERANCE = 1e-4


@dataclass(frozen=True)
class PreprocessedCase:
    """A case that is ready for the network.

    Attributes:
        scan: the case as `load_scan` reads it.
        image: the network's input, (channel, z, y, x).
        properties: what nnU-Net needs to invert its preprocessing.
        reader_grid: the grid of the arrays from nnU-Net's reader.
        grid: the grid of `image`. That of a planar image has no z axis.
    """

    scan: Scan
    image: torch.Tensor
    properties: dict
    reader_grid: Grid
    grid: Grid

    def resample_to_input(self, array: np.ndarray) -> np.ndarray:
        """Convert an array from nnU-Net's reader to the scan's grid.

        Args:
            array: (channel, z, y, x).

        Returns:
            (channel, *spatial).
        """
        array = array.reshape(len(array), *self.reader_grid.shape)
        return resample(array, self.reader_grid, Grid.from_image(self.scan.image))


def preprocess_case(case: Case, model: TrainedModel, previous_stage_directory: Path | None) -> PreprocessedCase:
    """Read a case, and run the model's preprocessor on it.

    Args:
        case: the case. A label with nnU-Net's `ignore` value gives no Dice, so it is dropped.
        model: the trained model.
        previous_stage_directory: the masks of the previous stage, if the model is a cascade.

    Returns:
        The preprocessed case.

    Raises:
        InputError: if a file is unreadable, or the case has other dimensions or classes than the model.
    """
    predictor = model.predictor
    plans = predictor.plans_manager
    configuration = predictor.configuration_manager
    image_path = case.image.paths[0]
    scan = _load_scan_for_model(case, predictor.label_manager)
    spatial_dims = len(scan.image.shape)

    reader = plans.image_reader_writer_class()
    with translate_read_errors(image_path):
        array, properties = reader.read_images([str(path) for path in case.image.paths])
    reader_grid = _find_reader_grid(scan, array, type(reader).__name__, image_path)
    if spatial_dims == 2 and len(configuration.patch_size) == 3:
        raise InputError(f"{image_path}: is 2D, but the model takes volumes")
    previous_mask = None
    if previous_stage_directory:
        mask_path = previous_stage_directory / (case.name + model.file_ending)
        with translate_read_errors(mask_path):
            previous_mask = reader.read_seg(str(mask_path))[0].reshape(1, *array.shape[1:])

    preprocessor = configuration.preprocessor_class(verbose=predictor.verbose)
    array, previous_mask, properties = preprocessor.run_case_npy(
        array, previous_mask, properties, plans, configuration, predictor.dataset_json
    )
    if previous_stage_directory:
        one_hot = convert_labelmap_to_one_hot(previous_mask[0], predictor.label_manager.foreground_labels, array.dtype)
        array = np.vstack([array, one_hot])

    # The preprocessor transposes, crops and resamples. A planar image's array has a z axis, which its grid lacks.
    first_axis = 3 - spatial_dims
    grid = _transpose_grid(reader_grid, [axis - first_axis for axis in plans.transpose_forward[first_axis:]])
    grid = grid.crop(tuple(slice(start, stop) for start, stop in properties["bbox_used_for_cropping"][first_axis:]))
    grid = grid.with_spacing(grid.spacing * grid.shape / array.shape[-spatial_dims:])
    image = torch.from_numpy(np.ascontiguousarray(array, np.float32))
    return PreprocessedCase(scan, image, properties, reader_grid, grid)


def _load_scan_for_model(case: Case, label_manager: Any) -> Scan:
    scan = load_scan(case)
    if not case.label or scan.label is None:
        return scan
    label_values = set(np.unique(scan.label).tolist())
    if unknown_values := label_values - {*label_manager.all_labels, label_manager.ignore_label}:
        raise InputError(f"{case.label.paths[0]}: holds class {min(unknown_values)}, which the model does not have")
    return replace(scan, label=None) if label_manager.ignore_label in label_values else scan


def _find_reader_grid(scan: Scan, array: np.ndarray, reader_name: str, path: Path) -> Grid:
    """Derive the grid of the `array` that nnU-Net read from `path`, and verify it against the scan's intensities."""
    input_grid = Grid.from_image(scan.image)
    spatial_dims = len(scan.image.shape)
    oriented_grid = input_grid.reorient_to_ras() if "Reorient" in reader_name else input_grid
    reader_grid = _transpose_grid(oriented_grid, list(reversed(range(spatial_dims))))
    expected = resample(scan.image.array[0], input_grid, reader_grid)
    has_same_shape = array.shape[-spatial_dims:] == expected.shape and array[0].size == expected.size
    if not (has_same_shape and np.allclose(array[0], expected, READER_TOLERANCE, READER_TOLERANCE)):
        raise InputError(f"{path}: {reader_name} reads other voxels than sigmadice, so the maps would be misaligned")
    return reader_grid


def _transpose_grid(grid: Grid, order: list[int]) -> Grid:
    """The grid of an array after `transpose(order)`."""
    return Grid(tuple(grid.shape[axis] for axis in order), grid.affine[:, [*order, *range(len(order), 4)]])
