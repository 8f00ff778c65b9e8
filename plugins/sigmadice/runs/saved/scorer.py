"""Combining the saved draws of one case into a `Prediction`, with classes matched across directories and labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from sigmadice.data.cases import Case, DataSet, ImageSource
from sigmadice.data.class_matching import LabelMapping, is_placeholder_name, match_classes
from sigmadice.data.formats.colours import are_colours
from sigmadice.data.formats.segments import read_segment_names
from sigmadice.data.geometry.resampling import Grid
from sigmadice.data.listing import is_raster_file
from sigmadice.data.loading import load_image
from sigmadice.data.scans import Scan, compute_pixel_digest, load_scan
from sigmadice.data.structures import format_name_list, normalize_structure_name
from sigmadice.errors import InputError
from sigmadice.runs.saved.arrays import is_array_file, read_array_as_image
from sigmadice.runs.saved.classes import (
    Classes,
    create_classes,
    find_named_classes,
    has_class_names,
    select_channels,
)
from sigmadice.runs.saved.directory import PredictionDirectory
from sigmadice.runs.saved.draws import Draw, DrawReader
from sigmadice.runs.saved.encoding import Encodings, find_encodings, find_structure_names
from sigmadice.runs.saved.labels import MASKS_LAYOUT, collect_label_values, index_labelled_cases, read_labels
from sigmadice.sampling.decoder import OutputDecoder
from sigmadice.sampling.prediction import Prediction, accumulate_draws, compute_mask


@dataclass(frozen=True)
class Scorer:
    """Reads each case from every directory of predictions, and accumulates the draws.

    Attributes:
        readers: One reader per directory, that is, per draw.
        label_data_set: The labels; it has no cases if none were given.
        labelled_cases: Its cases, by the names of their predictions.
        classes: The label values of each class, by name.
        has_named_classes: Whether a directory names `classes`. If not, they are the values in the masks and labels,
            and softmax probabilities may add to them.
        label_mapping: Renumbers the labels to `classes`, if those are named.
        sampler_name: The value of the `sampler` column.
    """

    readers: Sequence[DrawReader]
    label_data_set: DataSet
    labelled_cases: Mapping[str, Case]
    classes: Classes
    has_named_classes: bool
    label_mapping: LabelMapping | None
    sampler_name: str

    def load_prediction(self, case_name: str) -> Prediction:
        """Accumulate the draws of one case.

        Args:
            case_name: A case that every directory has.

        Returns:
            The statistics of the draws and the mask of their mean, on the grid of the case's image or label.

        Raises:
            InputError: If a file is invalid, or the draws differ in their classes or activation.
        """
        scan, grid_path = self._load_scan(case_name)
        is_row_major = is_raster_file(grid_path) or is_array_file(grid_path)
        # Masks fit any activation, so the first directory with probabilities decides it.
        first_reader = next((reader for reader in self.readers if reader.has_probabilities(case_name)), self.readers[0])
        first_draw = first_reader.read_draw(case_name, scan.image, is_row_major)
        classes = self._get_classes(first_draw)
        is_overlapping = first_draw.is_overlapping or first_reader.directory.is_overlapping
        is_softmax = len(classes) > 1 and not is_overlapping
        decoder = _create_decoder(classes, is_softmax)

        def generate_outputs() -> Iterator[torch.Tensor]:
            for reader in self.readers:
                draw = first_draw if reader is first_reader else reader.read_draw(case_name, scan.image, is_row_major)
                if not draw.is_mask and draw.is_overlapping != first_draw.is_overlapping:
                    raise InputError(
                        f"{draw.path}: has other channels than {first_draw.path}; only one of them sums to 1"
                    )
                yield _convert_to_network_output(select_channels(draw, reader.directory, classes), is_softmax)

        accumulator = accumulate_draws(generate_outputs(), lambda _: decoder)
        grid = Grid.from_image(scan.image)
        mask = compute_mask(accumulator.mean, decoder, grid, grid)
        return Prediction(scan, accumulator, grid, mask, None, self.sampler_name, len(self.readers) > 1)

    def _get_classes(self, draw: Draw) -> Classes:
        """Return `classes`, or one class per channel of `draw` if it has more channels than unnamed classes."""
        # The extra channel of independent channels may be a background, so with labels only a softmax adds classes.
        if self.has_named_classes or draw.is_mask or (draw.is_overlapping and self.labelled_cases):
            return self.classes
        channel_count = len(draw.values)
        max_label_value = max(map(max, self.classes.values()))
        if channel_count > len(self.classes) and max_label_value <= channel_count:
            return create_classes(range(1, channel_count + 1), self.label_data_set.class_names)
        return self.classes

    def _load_scan(self, case_name: str) -> tuple[Scan, Path]:
        """Return the scan, and the file that gives its grid. Without an image, its pixels are zero."""
        paths = [path for reader in self.readers for path in reader.directory.cases[case_name]]
        grid_path = next((path for path in paths if not is_array_file(path)), paths[0])
        if case := self.labelled_cases.get(case_name):
            has_image = self.label_data_set.layout != MASKS_LAYOUT
            # Slicer may store only the bounding box of its segments, so the prediction gives the grid.
            if not has_image and read_segment_names(case.image.paths[0]) and not is_array_file(grid_path):
                case = replace(case, image=ImageSource((grid_path,)))
            label_value_map = tuple(self.label_mapping.values.items()) if self.label_mapping else ()
            scan = load_scan(replace(case, label_value_map=label_value_map))
            grid_path = case.image.paths[0]
            if has_image:
                return scan, grid_path
        elif is_array_file(grid_path):
            image = read_array_as_image(grid_path)
            scan = Scan(case_name, case_name, compute_pixel_digest(image), image, image)
        else:
            source = ImageSource((grid_path,))
            image = load_image(source)
            scan = Scan(case_name, case_name, compute_pixel_digest(image), image, image, source=source)
        blank_image = replace(scan.image, array=np.zeros_like(scan.image.array[:1]))
        return replace(scan, full_image=blank_image, image=blank_image), grid_path


def create_scorer(directories: Sequence[PredictionDirectory], label_path: Path | None, sampler_name: str) -> Scorer:
    """Determine the encoding of each directory, and the classes that they and the labels have in common.

    Args:
        directories: The indexed predictions, one directory per draw.
        label_path: A directory of masks or a labelled data set, or None.
        sampler_name: The value of the `sampler` column.

    Returns:
        The scorer for all cases.

    Raises:
        InputError: If no label fits a prediction, or the classes cannot be matched.
    """
    stored_names = [find_structure_names(directory) for directory in directories]
    # A segment or colour that one directory never predicts is absent from its files.
    name_by_key = {normalize_structure_name(name): name for name in sorted(set().union(*stored_names))}
    structures = tuple(name_by_key.values())
    label_data_set = DataSet(Path(), "", ())
    labelled_cases: dict[str, Case] = {}
    if label_path:
        model_class_names = [name for directory in directories for name in directory.classes] + list(structures)
        label_data_set = read_labels(label_path, list(dict.fromkeys(model_class_names)))
        labelled_cases = index_labelled_cases(label_data_set)
        _check_labels_fit_predictions(label_path, labelled_cases, directories)
    label_names = label_data_set.class_names
    if are_colours(structures) and are_colours(list(label_names.values())):
        structures = tuple(sorted({*structures, *label_names.values()}))
    structure_classes = {name: (number,) for number, name in enumerate(structures, 1)}
    label_values = set(label_names) or collect_label_values(list(labelled_cases.values()))
    readers = []
    mask_values: set[int] = set()
    for directory, names in zip(directories, stored_names, strict=True):
        if names:
            reader = DrawReader(replace(directory, classes=structure_classes), {}, structures)
        else:
            explained_values = directory.class_values or label_values
            encodings = Encodings() if directory.is_run else find_encodings(directory, explained_values)
            reader = DrawReader(directory, encodings.probability_scales)
            mask_values |= encodings.mask_values
        readers.append(reader)
        mask_values |= reader.directory.class_values
    classes = find_named_classes([reader.directory for reader in readers])
    _check_numbering_is_known(readers, label_data_set, label_values)
    has_named_classes = bool(classes)
    label_mapping = None
    if has_named_classes:
        label_mapping = match_classes(classes, label_names, label_data_set.class_origin)
    else:
        _check_unnamed_mask_values(directories[0].path, mask_values, label_values)
        classes = create_classes(mask_values | label_values or {1}, label_names)
    return Scorer(readers, label_data_set, labelled_cases, classes, has_named_classes, label_mapping, sampler_name)


def _create_decoder(classes: Classes, is_softmax: bool) -> OutputDecoder:
    if is_softmax:
        decoder = OutputDecoder.from_channel_count(len(classes) + 1, "softmax", names=list(classes))
    else:
        decoder = OutputDecoder.from_channel_count(len(classes), "none", names=list(classes))
    output_classes = tuple(
        replace(output_class, label_values=classes[output_class.name]) for output_class in decoder.classes
    )
    return replace(decoder, classes=output_classes)


def _convert_to_network_output(channels: np.ndarray, is_softmax: bool) -> torch.Tensor:
    """Return (1, 1, channel, x, y[, z]): the probabilities, or for a softmax their logarithms with a background."""
    output = torch.from_numpy(np.array(channels, np.float32, order="C")).clamp_(0, 1)
    if is_softmax:
        background = (1 - output.sum(0, keepdim=True)).clamp_(min=0)
        output = torch.cat([background, output]).log_()
    return output[None, None]


def _check_labels_fit_predictions(
    label_path: Path, labelled_cases: Mapping[str, Case], directories: Sequence[PredictionDirectory]
) -> None:
    """Some case must have both a label and a prediction, and no file may be both."""
    case_names = {name for directory in directories for name in directory.cases}
    if case_names.isdisjoint(labelled_cases):
        raise InputError(f"{label_path}: no label is named like a prediction, such as '{min(case_names)}'")
    label_files = {case.label.paths[0].resolve() for case in labelled_cases.values() if case.label}
    for directory in directories:
        for path in directory.file_paths:
            if path.resolve() in label_files:
                raise InputError(f"{path}: is both a prediction and a label")


def _check_unnamed_mask_values(directory: Path, mask_values: set[int], label_values: set[int]) -> None:
    """A mask value that no label has is a class only if all values are 1, 2, ..., n; else it may be a vote count."""
    if not mask_values or not label_values or mask_values <= label_values:
        return
    all_values = mask_values | label_values
    if mask_values.isdisjoint(label_values) or max(all_values) != len(all_values):
        raise InputError(
            f"{directory}: its masks hold the values {sorted(mask_values)}, but the labels hold "
            f"{sorted(label_values)}; name the classes of both in a dataset.json, or save probabilities as floats"
        )


def _check_numbering_is_known(readers: Sequence[DrawReader], label_data_set: DataSet, label_values: set[int]) -> None:
    """Classes that are numbered only by the order of their names cannot be paired with unnamed class numbers."""
    named_readers = [reader for reader in readers if has_class_names(reader.directory)]
    label_names = list(label_data_set.class_names.values())
    if not named_readers and label_data_set.class_origin == "alphabetical" and len(label_names) > 1:
        raise InputError(
            f"{readers[0].directory.path}: holds class numbers, but the labels hold only names "
            f"({format_name_list(label_names)}); name the numbers in a dataset.json there, "
            "or list `structures` in their order"
        )
    are_labels_unnamed = bool(label_values) and all(map(is_placeholder_name, label_names))
    if not are_labels_unnamed and len(named_readers) == len(readers):
        return
    for reader in named_readers:
        directory = reader.directory
        has_only_names = bool(reader.structures) or (directory.is_run and directory.is_overlapping)
        if has_only_names and len(directory.classes) > 1:
            raise InputError(
                f"{directory.path}: holds only names ({format_name_list(directory.classes)}), but the labels or other "
                "predictions hold only class numbers; name those in a dataset.json"
            )
