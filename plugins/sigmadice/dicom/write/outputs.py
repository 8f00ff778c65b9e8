"""Writing of all DICOM objects of one case, for a PACS or a treatment planning system."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import highdicom as hd
import numpy as np
from pydicom import Dataset, dcmread

from sigmadice.data.cases import ImageSource
from sigmadice.data.geometry.image import Image
from sigmadice.dicom.read.headers import suppress_dicom_warnings
from sigmadice.dicom.write.identity import create_label, get_class_colour
from sigmadice.dicom.write.maps import create_binary_seg, create_fractional_seg, create_parametric_map
from sigmadice.dicom.write.measurements import create_structured_report
from sigmadice.dicom.write.rtstruct import RegionOfInterest, create_structure_set
from sigmadice.dicom.write.source_series import read_source_series
from sigmadice.dicom.write.status import set_statuses
from sigmadice.errors import InputError
from sigmadice.io.class_filenames import assign_class_filenames
from sigmadice.io.files import write_atomically

REPORT_FILENAME = "measurements.dcm"
SPREAD_DESCRIPTION = (
    "Voxels in at least {percent} % of the model's draws. This is the model's spread, and not a treatment margin."
)


@suppress_dicom_warnings()
def write_dicom_outputs(
    case_directory: Path,
    source: ImageSource,
    image: Image,
    masks: Mapping[int, np.ndarray],
    class_names: Mapping[int, str],
    probabilities: Mapping[int, np.ndarray],
    inner_regions: Mapping[int, np.ndarray],
    outer_regions: Mapping[int, np.ndarray],
    uncertainty: np.ndarray,
    rows: Sequence[Mapping],
) -> None:
    """Write `seg.dcm`, `probability_<class>.dcm`, `rtstruct.dcm`, `uncertainty.dcm` and `measurements.dcm`.

    Arrays are (x, y[, z]) on the grid of `image`. The mappings have the keys of `class_names` and are read one class
    at a time; all but `masks` may lack a class.

    Args:
        case_directory: The case's output directory.
        source: The case's DICOM files.
        image: The result of `load_image(source)`.
        masks: The delivered boolean masks, which may overlap.
        class_names: The name of each class, in the order of the segments.
        probabilities: The mean probabilities.
        inner_regions: The voxels in at least 90 % of the draws.
        outer_regions: The voxels in at least 10 % of the draws.
        uncertainty: The values of the Parametric Map.
        rows: The case's rows of results.csv, one for each class, in any order.

    Raises:
        InputError: If two classes have one name, or an object cannot be built from the headers of `source`.
        ValueError: If `uncertainty` does not have the shape of `image`.
    """
    if uncertainty.shape != image.shape:
        raise ValueError(f"uncertainty has shape {uncertainty.shape}, expected {image.shape}")
    rows_by_class = {str(row["class"]): row for row in rows}
    if len(rows_by_class) < len(class_names):
        raise InputError(f"{source.paths[0]}: cannot write DICOM output, because two classes have the same name")
    filenames = assign_class_filenames(class_names.values())
    with _translate_write_errors(source.paths[0]):
        source_series = read_source_series(source, image)

        def save_object(filename: str, dataset: hd.SOPClass) -> None:
            dataset.copy_patient_and_study_information(source_series.header)
            _save_dataset(case_directory / filename, dataset)

        seg = create_binary_seg(source_series, masks, class_names)
        # The report is built before `seg` gets the source's patient attributes, which highdicom would validate.
        segment_rows = [rows_by_class[name] for name in class_names.values()]
        save_object(REPORT_FILENAME, create_structured_report(source_series, seg, segment_rows))
        save_object("seg.dcm", seg)
        for class_index, (class_key, name) in enumerate(class_names.items()):
            if class_key in probabilities:
                save_object(
                    f"probability_{filenames[name]}.dcm",
                    create_fractional_seg(source_series, probabilities[class_key], name, class_index),
                )
        save_object("uncertainty.dcm", create_parametric_map(source_series, uncertainty))
        # Contours are in patient coordinates, which a planar image such as a mammogram does not have.
        if source_series.slices:
            regions = _create_regions(masks, class_names, inner_regions, outer_regions)
            save_object("rtstruct.dcm", create_structure_set(source_series, regions))


@suppress_dicom_warnings()
def update_report_statuses(case_directory: Path, rows: Sequence[Mapping]) -> None:
    """Replace the structured report in `case_directory` by a new instance, if its statuses differ from `rows`.

    Args:
        case_directory: The directory that `write_dicom_outputs` wrote.
        rows: The case's final rows of results.csv.

    Raises:
        InputError: If the report cannot be parsed, or has a class that `rows` lack.
    """
    path = case_directory / REPORT_FILENAME
    with _translate_write_errors(path):
        report = dcmread(path)
        if set_statuses(report, rows):
            report.SOPInstanceUID = hd.UID()
            report.file_meta.MediaStorageSOPInstanceUID = report.SOPInstanceUID
            _save_dataset(path, report)


def _save_dataset(path: Path, dataset: Dataset) -> None:
    with write_atomically(path) as temporary_path:
        dataset.save_as(temporary_path, enforce_file_format=True)


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    """The message gives only the exception's type, because the libraries' messages quote patient attributes."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise InputError(f"{path}: cannot write DICOM output ({cause})") from error


def _create_regions(
    masks: Mapping[int, np.ndarray],
    class_names: Mapping[int, str],
    inner_regions: Mapping[int, np.ndarray],
    outer_regions: Mapping[int, np.ndarray],
) -> Iterator[RegionOfInterest]:
    """Yield the ROIs `<class>`, `<class>_inner` and `<class>_outer` of each class."""
    reserved_names = {name.casefold() for name in class_names.values()}
    for class_index, (class_key, name) in enumerate(class_names.items()):
        description = f"The delivered mask of {name}."
        yield RegionOfInterest(create_label(name), description, get_class_colour(class_index), masks[class_key])
        for suffix, regions, percent, saturation in (
            ("_inner", inner_regions, 90, 1.0),
            ("_outer", outer_regions, 10, 0.4),
        ):
            if class_key in regions:
                yield RegionOfInterest(
                    create_label(name, suffix, force_digest=(name + suffix).casefold() in reserved_names),
                    SPREAD_DESCRIPTION.format(percent=percent),
                    get_class_colour(class_index, saturation),
                    regions[class_key] > 0,
                )
