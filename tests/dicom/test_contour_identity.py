"""Structures that are stored twice, share a name, or are sigmadice's own predictions."""

import highdicom as hd
import matplotlib.path
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.sr.codedict import codes

from sigmadice.data.layouts import read_dataset
from sigmadice.data.loading import load_image, load_label
from sigmadice.dicom.read.headers import suppress_dicom_warnings
from sigmadice.dicom.write.contours import trace_polygons
from sigmadice.errors import InputError


def build_square(low, high):
    """Return a contour around the voxels low:high on both axes of slice 2."""
    return np.array([(x - 0.5, y - 0.5, 2) for x, y in ((low, low), (high, low), (high, high), (low, high))])


def count_voxels(path, *structures):
    (case,) = read_dataset(path, structures).cases
    return np.bincount(load_label(case.label, load_image(case.image)).ravel())[1:].tolist()


@pytest.fixture
def series(tmp_path, dicom_factory, volume):
    empty_attributes = dict.fromkeys(["PatientSex", "AccessionNumber", "StudyID", "StudyDate", "StudyTime"], "")
    return dicom_factory.write_series(tmp_path / "ct", volume, PatientName="Müller^Jo", **empty_attributes)


SQUARE = build_square(1, 5)
EQUIVALENT_CONTOURS = [
    SQUARE[::-1],
    np.roll(SQUARE, 1, axis=0),
    np.vstack([SQUARE, SQUARE[:1]]),
    np.insert(SQUARE, 1, SQUARE[:2].mean(axis=0), axis=0),
    SQUARE + 0.004,
]


@pytest.mark.parametrize("duplicate", EQUIVALENT_CONTOURS)
def test_duplicate_contours_count_once(tmp_path, series, duplicate):
    series.write_rtstruct(tmp_path / "rs1", {"GTV": [SQUARE, duplicate, build_square(2, 3)]})
    series.write_rtstruct(tmp_path / "rs2", {"gtv": [build_square(2, 3), duplicate]})
    assert count_voxels(tmp_path) == count_voxels(tmp_path, "GTV*") == [15]


@pytest.mark.parametrize(
    ("contour", "is_equal"), [(SQUARE, True), (build_square(1, 4.45), True), (SQUARE + (1, 0, 0), False)]
)
def test_seg_and_rtstruct_are_compared_by_geometry(tmp_path, series, contour, is_equal):
    mask = np.zeros((5, 11, 13), np.uint8)
    mask[2, 1:5, 1:5] = 1
    segment = hd.seg.SegmentDescription(1, "GTV", codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
    seg = hd.seg.Segmentation(series.datasets, mask, "BINARY", [segment], hd.UID(), 2, hd.UID(), 1, *"abcd")
    seg.save_as(tmp_path / "a_seg")
    series.write_rtstruct(tmp_path / "rs", {"GTV": [contour]})
    assert count_voxels(tmp_path, "GTV@a_seg") == [16]
    if is_equal:
        assert count_voxels(tmp_path, "GTV") == count_voxels(tmp_path, "GTV@rs")
    else:
        with pytest.raises(InputError, match="ambiguous.*rs.*a_seg.*differ in 8 voxels"):
            count_voxels(tmp_path, "GTV")


def test_repeated_roi_name_is_selected_by_number(tmp_path, dicom_factory, series):
    path = series.write_rtstruct(tmp_path / "rs", {"Lung": [SQUARE], "other": [build_square(6, 9)]})
    dataset = pydicom.dcmread(path)
    dataset.StructureSetROISequence[1].ROIName = "Lung"
    dicom_factory.save_dataset(dataset, path)
    with pytest.raises(InputError, match="ambiguous.*'Lung@5'"):
        count_voxels(tmp_path)
    assert count_voxels(tmp_path, "Lung@6") == count_voxels(tmp_path, "Node|Lung@rs@6") == [9]
    assert count_voxels(tmp_path, "left=Lung@6", "right=Lung@5") == [9, 16]


@pytest.mark.filterwarnings("ignore:.*exceeds the size of 64 kByte")
def test_contour_data_with_vr_un(tmp_path, series):
    angles = np.linspace(0, 2 * np.pi, 4000, endpoint=False)
    path = series.write_rtstruct(
        tmp_path / "rs", {"Body": [np.c_[5 + 3.5 * np.cos(angles), 5 + 3.5 * np.sin(angles), [2] * 4000]]}
    )
    assert pydicom.dcmread(path).ROIContourSequence[0].ContourSequence[0]["ContourData"].VR == "UN"
    assert count_voxels(tmp_path) == [np.count_nonzero(np.hypot(*np.mgrid[-5:6, -5:6]) < 3.5)]


def test_own_output_beside_the_scan_is_never_a_label_or_an_image(tmp_path, dicom_factory, series, volume):
    dicom_factory.write_prediction(tmp_path, tmp_path / "ct", (volume > 1500).astype(np.uint8))
    (case,) = read_dataset(tmp_path, ["GTV"]).cases
    assert case.label is None
    assert set(case.image.paths) == set(series.paths)
    exported = pydicom.dcmread(tmp_path / "ct/rtstruct.dcm")
    exported.update({"Manufacturer": "TPS", "ManufacturerModelName": "TPS", "SOPInstanceUID": uid.generate_uid()})
    exported.save_as(tmp_path / "exported.dcm")
    assert read_dataset(tmp_path, ["GTV"]).cases[0].label is None
    series.write_rtstruct(tmp_path / "rs", {"GTV": [SQUARE]})
    assert count_voxels(tmp_path) == [16]


@pytest.mark.parametrize("name", ["seg.dcm", "rtstruct.dcm"])
def test_own_output_in_a_table_is_rejected(tmp_path, dicom_factory, series, volume, name):
    dicom_factory.write_prediction(tmp_path, tmp_path, (volume > 1500).astype(np.uint8))
    (tmp_path / "cases.csv").write_text(f"image,label\nct,{name}\n")
    with pytest.raises(InputError, match=f"{name}.*sigmadice"):
        read_dataset(tmp_path)


def test_interpolated_contour_is_filled_and_empty_contour_is_ignored(tmp_path, dicom_factory, series):
    path = series.write_rtstruct(tmp_path / "rs", {"GTV": [SQUARE, build_square(6, 9), SQUARE]})
    dataset = pydicom.dcmread(path)
    _, interpolated_contour, empty_contour = dataset.ROIContourSequence[0].ContourSequence
    empty_contour.update({"NumberOfContourPoints": 0, "ContourData": None})
    with suppress_dicom_warnings():
        interpolated_contour.ContourGeometricType = "INTERPOLATED_PLANAR"
        dicom_factory.save_dataset(dataset, path)
    assert count_voxels(tmp_path) == [16 + 9]


def test_repeated_roi_number_is_refused(tmp_path, dicom_factory, series):
    path = series.write_rtstruct(tmp_path / "rs", {"GTV": [SQUARE], "cord": [build_square(6, 9)]})
    dataset = pydicom.dcmread(path)
    dataset.StructureSetROISequence[1].ROINumber = 5
    dataset.ROIContourSequence[1].ReferencedROINumber = 5
    dicom_factory.save_dataset(dataset, path)
    with pytest.raises(InputError, match="several ROIs have ROINumber 5"):
        count_voxels(tmp_path, "cord")


def test_keyhole_contours_are_filled_alike_by_another_rasterizer():
    centres = np.argwhere(np.ones((20, 20)))
    for mask in np.random.default_rng(0).random((20, 20, 20)) < 0.8:
        filled = np.zeros(len(centres), bool)
        for polygon in trace_polygons(mask):
            filled |= matplotlib.path.Path(polygon).contains_points(centres)
        np.testing.assert_array_equal(filled, mask.ravel())
