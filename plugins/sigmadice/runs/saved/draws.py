"""One directory's prediction for one case, as class numbers or a probability for each class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sigmadice.data.cases import ImageSource
from sigmadice.data.geometry.alignment import align_to_grid
from sigmadice.data.geometry.image import Image
from sigmadice.data.listing import is_raster_file
from sigmadice.data.loading import convert_to_class_numbers, load_image, load_label, load_stored_label
from sigmadice.errors import InputError
from sigmadice.runs.saved.arrays import align_array, is_array_file, is_softmax
from sigmadice.runs.saved.directory import PredictionDirectory

_PROBABILITY_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Draw:
    """One pass's or one model's prediction for a case.

    Attributes:
        path: The file that it came from.
        values: Probabilities without the background, (class, x, y[, z]), or class numbers, (x, y[, z]).
        is_mask: Whether `values` are class numbers.
        is_overlapping: Whether the probabilities of several classes are independent, as after a sigmoid.
    """

    path: Path
    values: np.ndarray
    is_mask: bool = False
    is_overlapping: bool = False


@dataclass(frozen=True)
class DrawReader:
    """Reads the cases of one directory of predictions.

    Attributes:
        directory: The directory's index.
        probability_scales: The stored value of probability 1 for each probability file. Any other file is a mask.
        structures: The segment names or colours of the masks, in class order; empty if they hold class numbers.
    """

    directory: PredictionDirectory
    probability_scales: Mapping[Path, int]
    structures: tuple[str, ...] = ()

    def has_probabilities(self, case_name: str) -> bool:
        """Test whether a case has probabilities, which are then used in place of its mask.

        Args:
            case_name: A key of `directory.cases`.

        Returns:
            True for a run directory, and for a case with a probability file.
        """
        paths = self.directory.cases[case_name]
        return self.directory.is_run or any(path in self.probability_scales for path in paths)

    def read_draw(self, case_name: str, image: Image, is_row_major: bool) -> Draw:
        """Read one case's prediction.

        Args:
            case_name: A key of `directory.cases`.
            image: The image whose grid the prediction is aligned to.
            is_row_major: Read a NumPy array as ([z,] y, x) if its shape fits both orders and no mask is beside it.

        Returns:
            The case's probabilities if it has any, and else its mask.

        Raises:
            InputError: If the case has two different masks or two probability files, or a file is invalid.
        """
        paths = self.directory.cases[case_name]
        if self.directory.is_run:
            return self._read_run_maps(paths, image)
        probability_paths = [path for path in paths if path in self.probability_scales]
        mask_paths = [path for path in paths if path not in self.probability_scales]
        if len(probability_paths) > 1:
            raise InputError(f"{probability_paths[1]}: names the same case as {probability_paths[0]}")
        reference_path = next((path for path in mask_paths if not is_array_file(path)), None)
        if probability_paths:
            path = probability_paths[0]
            if is_array_file(path):
                channels = self._read_array(path, reference_path, image, is_row_major)
            else:
                channels = align_to_grid(path, load_image(ImageSource((path,))), image)
            return self._create_probability_draw(path, channels / np.float32(self.probability_scales[path]))
        # A probability map of only 0 and 1 is classified as a mask, and must equal the mask beside it.
        first_draw, *other_draws = (self._read_mask(path, reference_path, image, is_row_major) for path in mask_paths)
        for draw in other_draws:
            if not np.array_equal(_compute_class_numbers(first_draw), _compute_class_numbers(draw)):
                raise InputError(f"{draw.path}: names the same case as {first_draw.path}")
        return first_draw

    def _read_array(self, path: Path, reference_path: Path | None, image: Image, is_row_major: bool) -> np.ndarray:
        """Read a NumPy file as (channel, x, y[, z]). The mask at `reference_path`, if any, gives its geometry."""
        reference = image
        if reference_path:
            reference = load_stored_label(ImageSource((reference_path,)))
            is_row_major = is_raster_file(reference_path)
        channels = align_array(
            path,
            reference,
            is_mask=reference_path is not None,
            is_row_major=is_row_major,
            is_reoriented=self.directory.is_reoriented,
        )
        return align_to_grid(reference_path or path, replace(reference, array=channels), image)

    def _read_mask(self, path: Path, reference_path: Path | None, image: Image, is_row_major: bool) -> Draw:
        if is_array_file(path):
            channels = self._read_array(path, reference_path, image, is_row_major)
        elif self.structures:
            source = ImageSource((path,), structures=tuple(f"{name}?" for name in self.structures))
            return Draw(path, load_label(source, image, allow_prediction=True), is_mask=True)
        else:
            channels = align_to_grid(path, load_stored_label(ImageSource((path,))), image)
        if len(channels) > 1:  # one-hot
            return self._create_probability_draw(path, channels / max(channels.max(), 1))
        class_numbers = convert_to_class_numbers(path, channels[0], sorted(self.directory.class_values))
        return Draw(path, class_numbers, is_mask=True)

    def _create_probability_draw(self, path: Path, channels: np.ndarray) -> Draw:
        if channels.min() < -_PROBABILITY_TOLERANCE or channels.max() > 1 + _PROBABILITY_TOLERANCE:
            raise InputError(f"{path}: holds neither class numbers nor probabilities from 0 to 1")
        if is_softmax(channels) and not self.directory.is_overlapping:
            return Draw(path, channels[1:])
        return Draw(path, channels, is_overlapping=len(channels) > 1)

    def _read_run_maps(self, paths: Sequence[Path], image: Image) -> Draw:
        mask_path, *probability_paths = paths
        channels = np.zeros((len(probability_paths), *image.shape), np.float32)
        for channel, path in zip(channels, probability_paths, strict=True):
            if path.exists():
                channel[:] = align_to_grid(path, load_image(ImageSource((path,))), image)[0]
        # A run with many classes writes no maps for those that no pass predicted.
        if not any(path.exists() for path in probability_paths) and load_image(ImageSource((mask_path,))).array.any():
            raise InputError(f"{probability_paths[0]}: no such file")
        return Draw(mask_path, channels, is_overlapping=self.directory.is_overlapping)


def _compute_class_numbers(draw: Draw) -> np.ndarray:
    if draw.is_mask:
        return draw.values
    return np.where(draw.values.any(axis=0), draw.values.argmax(axis=0) + 1, 0)
