"""Labels from RTSTRUCT and SEG: rasterization, selection of structures, and assignment to series."""

import highdicom as hd
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.sr.codedict import codes

from sigmadice.data.layouts import read_dataset
from sigmadice.data.loading import load_image, load_label
from sigmadice.data.scans import load_scan
from sigmadice.errors import InputError


def build_square(low, high, z=2):
    """Return a contour around the voxels low:high on both axes of slice `z`."""
    return [(x - 0.5, y - 0.5, z) for x, y in ((low, low), (high, low), (high, high), (low, high))]


def load_single_label(path, *structures):
    (case,) = read_dataset(path, structures).cases
    return load_label(case.label, load_image(case.image))


@pytest.fixture
def series(tmp_path, dicom_factory, volume):
    return dicom_factory.write_series(tmp_path / "ct", volume)


def test_holes_and_keyholes_are_subtracted_and_points_and_duplicates_ignored(tmp_path, series):
    outer = build_square(1, 8, z=3)
    hole = build_square(3, 5, z=3)
    keyhole = [*outer, outer[0], *hole[:1], *hole[::-1]]
    contours = [build_square(1, 8), build_square(3, 5), build_square(1, 8), keyhole, [(10, 10, 0)]]
    series.write_rtstruct(tmp_path / "rs", {"Iso": [[(1, 1, 1)]], "GTV-1": contours})
    expected = np.zeros((13, 11, 5))
    expected[1:8, 1:8, 2:4] = 1
    expected[3:5, 3:5] = 0
    assert read_dataset(tmp_path).class_names == {1: "GTV-1"}
    np.testing.assert_array_equal(load_single_label(tmp_path), expected)


def test_contour_through_voxel_centres_keeps_its_area(tmp_path, series):
    series.write_rtstruct(tmp_path / "rs", {"GTV": [build_square(1.5, 6.5)]})
    assert load_single_label(tmp_path).sum() == 25


@pytest.mark.parametrize(
    ("patterns", "voxel_counts"),
    [
        (["gtv_2", "GTV-1"], [9, 4]),
        (["gtv 1"], None),
        (["GTVp|GTV-2"], [9]),
        (["Node?", "*2"], [0, 9]),
        (["GTV*"], None),
    ],
)
def test_structures_are_selected_by_pattern(tmp_path, series, patterns, voxel_counts):
    series.write_rtstruct(
        tmp_path / "rs", {"GTV-1": [build_square(0, 2)], "gtv_1": [build_square(2, 3)], "GTV-2": [build_square(4, 7)]}
    )
    if voxel_counts:
        assert np.bincount(load_single_label(tmp_path, *patterns).ravel())[1:].tolist() == voxel_counts
    else:
        with pytest.raises(InputError, match="rs: .*ambiguous.*'GTV-1'.*'gtv_1'"):
            load_single_label(tmp_path, *patterns)


def test_missing_structure_is_undrawn_and_not_an_empty_label(tmp_path, dicom_factory, series, volume):
    series.write_rtstruct(tmp_path / "rs1", {"Liver": [build_square(0, 2)]})
    dicom_factory.write_series(tmp_path, volume, patient="8").write_rtstruct(
        tmp_path / "rs2", {"Kidney": [build_square(0, 2)]}
    )
    with pytest.raises(InputError, match="rs2: unknown structure 'Liver'.*It has: Kidney"):
        read_dataset(tmp_path)
    cases = read_dataset(tmp_path, ["Liver", "Kidney"]).cases
    assert {case.patient: load_scan(case).undrawn_classes for case in cases} == {"007": (2,), "8": (1,)}


@pytest.mark.parametrize(("policy", "expected"), [("missing", ()), ("missing_or_empty", (2,))])
def test_roi_without_contours_is_empty_or_undrawn(tmp_path, series, policy, expected):
    series.write_rtstruct(tmp_path / "rs", {"Cord": [build_square(0, 2)], "Larynx": []})
    (tmp_path / "data.yaml").write_text(f"path: .\nundrawn: {policy}\n")
    (case,) = read_dataset(tmp_path / "data.yaml").cases
    assert load_scan(case).undrawn_classes == expected


def test_two_structure_sets_with_one_name_are_ambiguous(tmp_path, series):
    for name, size in (("rs1", 2), ("rs2", 3)):
        series.write_rtstruct(tmp_path / name, {"GTV": [build_square(0, size)]})
    with pytest.raises(InputError, match="ambiguous.*rs1.*rs2"):
        load_single_label(tmp_path, "GTV")


def test_overlapping_structures_follow_the_overlap_rule(tmp_path, series):
    series.write_rtstruct(tmp_path / "rs", {"Lung": [build_square(0, 8)], "GTV": [build_square(6, 9)]})
    assert np.bincount(load_single_label(tmp_path, "Lung", "GTV").ravel())[1:].tolist() == [64, 9]
    for rule, voxel_counts in (("first", [64, 5]), ("last", [60, 9])):
        (tmp_path / "data.yaml").write_text(f"path: .\nstructures: [Lung, GTV]\noverlap: {rule}\n")
        assert np.bincount(load_single_label(tmp_path / "data.yaml").ravel())[1:].tolist() == voxel_counts


@pytest.mark.parametrize(("z", "attributes"), [(2.5, {}), (5, {}), (-1, {}), (2, {"frame_of_reference_uid": "1.2.3"})])
def test_contours_on_another_grid_are_rejected(tmp_path, series, z, attributes):
    series.write_rtstruct(tmp_path / "rs", {"GTV": [build_square(0, 2, z)]}, **attributes)
    with pytest.raises(InputError, match="rs: .*another grid"):
        load_single_label(tmp_path)


def test_rtstruct_is_assigned_to_the_series_with_aligned_slices(tmp_path, dicom_factory, series, volume):
    frame_of_reference_uid = series.datasets[0].FrameOfReferenceUID
    dicom_factory.write_series(
        tmp_path / "ct", volume, np.diag([2, 2, 3.7]), Modality="PT", FrameOfReferenceUID=frame_of_reference_uid
    )
    series.write_rtstruct(tmp_path / "rs", {"GTV": [build_square(0, 2)]})
    assert [case.name for case in read_dataset(tmp_path, ["GTV"]).cases] == ["007_CT"]
    dicom_factory.write_series(tmp_path / "ct", volume, Modality="MR", FrameOfReferenceUID=frame_of_reference_uid)
    with pytest.raises(InputError, match="rs: .*cases.csv"):
        read_dataset(tmp_path, ["GTV"])


@pytest.mark.parametrize("undefined_lengths", [False, True])
def test_truncated_rtstruct_never_gives_a_partial_label(tmp_path, dicom_factory, volume, undefined_lengths):
    series = dicom_factory.write_series(tmp_path, volume[..., :2])
    path = series.write_rtstruct(tmp_path / "rs", {"GTV": [build_square(0, 2, z) for z in (0, 1)]})
    dataset = pydicom.dcmread(path)
    for element in dataset.iterall():
        element.is_undefined_length = undefined_lengths and element.VR == "SQ"
    content = dicom_factory.save_dataset(dataset, path).read_bytes()
    for size in range(132, len(content), 14):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match="rs: "):
            load_single_label(tmp_path, "GTV")


def test_overlapping_segments_keep_their_voxels(tmp_path, series, volume):
    masks = np.stack([volume % 2 == 0, volume % 3 == 0])
    for dataset in series.datasets:
        dataset.update(dict.fromkeys(["PatientSex", "AccessionNumber", "StudyID", "StudyDate", "StudyTime"], ""))
        dataset.PatientName = "Müller^Jo"
    segments = [
        hd.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in ((1, "A"), (2, "B"))
    ]
    identifiers = (uid.generate_uid(), 2, uid.generate_uid(), 1)
    hd.seg.Segmentation(series.datasets, masks.T, "BINARY", segments, *identifiers, *"abcd").save_as(tmp_path / "seg")
    np.testing.assert_array_equal(load_single_label(tmp_path), [masks[0], 2 * masks[1]])


@pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_seg_may_be_cropped_and_mirrored_but_not_resampled(tmp_path, series, volume, segmentation_type):
    label = np.zeros(volume.shape, np.uint8)
    label[2:9, 3:8, 1:4] = volume[2:9, 3:8, 1:4] % 3
    affine = np.eye(4)
    affine[:3] = np.c_[series.axes[:, ::-1], series.origin]
    label_volume = hd.Volume(label.T, affine, "PATIENT", series.datasets[0].FrameOfReferenceUID)
    for dataset in series.datasets:
        dataset.update(dict.fromkeys(["PatientSex", "AccessionNumber", "StudyID", "StudyDate", "StudyTime"], ""))
        dataset.PatientName = "Müller^Jo"
    segments = [
        hd.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in ((1, "A"), (2, "B"))
    ]
    cropped_and_mirrored = label_volume[1:4, 7:2:-1, 2:9]
    downsampled = label_volume[:, ::2, ::2]
    for seg_volume, is_on_grid in ((cropped_and_mirrored, True), (downsampled, False)):
        seg = hd.seg.Segmentation(
            series.datasets,
            seg_volume,
            segmentation_type,
            segments,
            uid.generate_uid(),
            2,
            uid.generate_uid(),
            1,
            *"abcd",
        )
        seg.save_as(tmp_path / "seg")
        if is_on_grid:
            np.testing.assert_array_equal(load_single_label(tmp_path, "b", "a"), (3 - label) % 3)
        else:
            with pytest.raises(InputError, match="seg: 'A' is on another grid"):
                load_single_label(tmp_path)
