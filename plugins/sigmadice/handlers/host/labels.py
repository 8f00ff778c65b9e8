"""The labels of an evaluator's cases, in the numbering of its model."""

from collections.abc import Sequence
from pathlib import Path

from sigmadice.data import loading
from sigmadice.data.cases import DataSet
from sigmadice.data.class_matching import LabelMapping, match_classes
from sigmadice.data.layouts import read_dataset
from sigmadice.data.scans import Scan
from sigmadice.errors import InputError
from sigmadice.runs.case_listing import CaseListing
from sigmadice.sampling.decoder import OutputDecoder


def read_host_data_set(path: Path, structures: Sequence[str], class_names: Sequence[str]) -> DataSet:
    """List the cases of an overlay's `cases` setting.

    Args:
        path: The data set.
        structures: The `structures` setting.
        class_names: The names of the host's classes that are scored, if its metadata has any.

    Returns:
        The data set. Without `structures`, it is unlabelled if its structure sets lack one of `class_names`.
    """
    return read_dataset(path, structures, check=False, model_class_names=class_names, require_labels=False)


def match_labels(
    decoder: OutputDecoder, selected_decoder: OutputDecoder, channel_count: int, listing: CaseListing
) -> LabelMapping:
    """Match the classes of `listing`'s labels to those of a model.

    Args:
        decoder: All of the model's classes.
        selected_decoder: The classes that are scored.
        channel_count: The number of the network's output channels.
        listing: The run's cases.

    Returns:
        The conversion of the data set's label values to the model's.

    Raises:
        InputError: A class of `selected_decoder` has no counterpart in named labels.
    """
    mapping = match_classes(
        {output_class.name: output_class.label_values for output_class in decoder.classes},
        listing.class_names,
        listing.class_origin,
        [output_class.name for output_class in selected_decoder.classes],
    )
    if listing.class_names:
        return mapping
    # A host's postprocessing may drop a class that its labels hold.
    dropped_channels = set(range(channel_count)) - {output_class.channel for output_class in decoder.classes}
    first_channel_value = 0 if decoder.activation == "softmax" else 1
    dropped_values = {first_channel_value + channel for channel in dropped_channels} - {0}
    values = {**dict.fromkeys(dropped_values, 0), **mapping.values}
    selected_values = [output_class.label_values for output_class in selected_decoder.classes]
    return LabelMapping(values, selected_values[0][0] if len(selected_values) == 1 else None)


def convert_scan_labels(scan: Scan, mapping: LabelMapping) -> Scan:
    """Renumber the label and raters of `scan` to the model's label values. A label of several channels is kept.

    Args:
        scan: The case.
        mapping: The result of `match_labels`.

    Returns:
        The scan with converted labels.

    Raises:
        InputError: One of them holds a value for which the model has no class.
    """
    if scan.label is None or (scan.label.ndim > len(scan.image.shape) and scan.label.dtype == bool):
        return scan
    source = scan.label_source
    if mapping.mask_value != 1 and source and scan.label.max() == 1 and loading.is_binary_mask_file(source):
        if mapping.mask_value is None:
            raise InputError(
                f"{source.paths[0]}: a mask of 0 and 255 does not say which of the model's classes it shows; "
                "select that class with `classes`"
            )
        mapping = LabelMapping({1: mapping.mask_value})
    return scan.renumber_classes(mapping)
