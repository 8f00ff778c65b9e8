"""Writing of a case's masks, maps and results as DICOM objects, for a case whose input is DICOM."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from sigmadice.dicom.write.outputs import update_report_statuses, write_dicom_outputs
from sigmadice.runs.maps import CaseMaps
from sigmadice.sampling.decoder import OutputClass


class _LazyClassArrays(Mapping[int, np.ndarray]):
    """Computes each class's array on access, since a hundred of them at full size would not fit in memory."""

    def __init__(self, classes: Mapping[int, OutputClass], compute_array: Callable[[OutputClass], np.ndarray]) -> None:
        self._classes = classes
        self._compute_array = compute_array

    def __getitem__(self, class_index: int) -> np.ndarray:
        return self._compute_array(self._classes[class_index])

    def __contains__(self, class_index: object) -> bool:
        return class_index in self._classes

    def __iter__(self) -> Iterator[int]:
        return iter(self._classes)

    def __len__(self) -> int:
        return len(self._classes)


def write_case_dicom(case_directory: Path, maps: CaseMaps, rows: list[dict]) -> None:
    """Write a case's SEG, RTSTRUCT, Parametric Map and structured report.

    Args:
        case_directory: The case's output directory.
        maps: The maps of a prediction whose scan was read from DICOM files.
        rows: The case's rows of results.csv, with their status columns.

    Raises:
        InputError: If an object cannot be built from the scan's headers.
    """
    scan = maps.prediction.scan
    assert scan.source is not None
    all_classes = dict(enumerate(maps.accumulator.decoder.classes))
    mapped_classes = {
        index: output_class for index, output_class in all_classes.items() if output_class in maps.classes
    }
    write_dicom_outputs(
        case_directory,
        scan.source,
        scan.full_image,
        masks=_LazyClassArrays(all_classes, maps.get_class_mask),
        class_names={index: output_class.name for index, output_class in all_classes.items()},
        probabilities=_LazyClassArrays(mapped_classes, maps.get_probability),
        inner_regions=_LazyClassArrays(mapped_classes, maps.get_inner_region),
        outer_regions=_LazyClassArrays(mapped_classes, maps.get_outer_region),
        uncertainty=maps.entropy,
        rows=rows,
    )


def update_dicom_report(case_directory: Path, rows: list[dict]) -> None:
    """Make a case's structured report state its final statuses.

    Args:
        case_directory: The directory that `write_case_dicom` wrote.
        rows: The case's final rows of results.csv.

    Raises:
        InputError: If the report cannot be parsed.
    """
    update_report_statuses(case_directory, rows)
