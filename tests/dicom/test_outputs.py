"""The written DICOM objects: round trips of masks and values, references, and privacy."""

import logging

import highdicom as hd
import numpy as np
import pydicom
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from matplotlib.path import Path as Polygon
from scipy.spatial.transform import Rotation

from sigmadice.data.cases import ImageSource
from sigmadice.data.layouts import read_dataset
from sigmadice.data.loading import load_image, load_label
from sigmadice.dicom.write.contours import trace_polygons

# Each ring is a component in the hole of the next.
NESTED_RINGS = (np.abs(np.mgrid[-4:5, -4:5]).max(axis=0) % 2 == 0).astype(np.uint8)
ANGLES = st.tuples(*[st.sampled_from([0, 90, 180, 17, -48])] * 3)
STEPS = st.tuples(*[st.sampled_from([-2.5, -0.7, 0.4, 1, 3])] * 3)
MASKS = arrays(np.uint8, array_shapes(min_dims=3, max_dims=3, min_side=2, max_side=7), elements=st.integers(0, 2))


@settings(max_examples=200)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12), fill=st.nothing()))
@example(NESTED_RINGS > 0)
def test_polygons_enclose_exactly_their_pixels_without_hole_subtraction(mask):
    centres = np.indices(mask.shape).reshape(2, -1).T + (1e-4, 3e-4)
    enclosure_counts = sum(Polygon(polygon).contains_points(centres) for polygon in trace_polygons(mask))
    assert (enclosure_counts == mask.ravel()).all()


@given(MASKS, ANGLES, STEPS)
@example(np.dstack([NESTED_RINGS, 2 * (1 - NESTED_RINGS)]), (17, -48, 90), (0.4, -0.7, 3))
@example(np.arange(8, dtype=np.uint8).reshape(2, 2, 2) % 3, (0, 0, 0), (1, 1, 1))  # frames of less than a byte
@example(np.zeros((3, 3, 2), np.uint8), (0, 0, 0), (1, 1, 1))
@example(np.pad(np.ones((1, 1, 1), np.uint8), 1), (0, 180, 0), (1, 1, -2.5))
def test_masks_round_trip_through_every_object(tmp_path_factory, dicom_factory, mask, angles, steps):
    directory = tmp_path_factory.mktemp("round_trip")
    axes = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * steps
    dicom_factory.write_series(directory / "in", mask.astype(int), axes)
    image = dicom_factory.write_prediction(
        directory / "in", directory, lambda image: image.array[0].astype(np.uint8), ["A", "B"]
    )
    expected = mask if np.linalg.det(axes) > 0 else mask[..., ::-1]
    for names in (["seg"], ["rtstruct"], ["probability_A", "probability_B"]):
        source = ImageSource(tuple(directory / f"{name}.dcm" for name in names), structures=("A", "B"))
        np.testing.assert_array_equal(load_label(source, image), expected)


@pytest.fixture
def written_outputs(tmp_path, dicom_factory, volume):
    series = dicom_factory.write_series(tmp_path / "in", volume, PatientSex="UNKNOWN")
    mask = (volume > 1000).astype(np.uint8)
    dicom_factory.write_prediction(tmp_path / "in", tmp_path / "out", mask, ["Rückenmark 脊髄"])
    return series, mask, {path.stem.split("_")[0]: pydicom.dcmread(path) for path in (tmp_path / "out").iterdir()}


def test_each_object_refers_to_its_source_and_names_sigmadice(written_outputs):
    series, _, objects = written_outputs
    assert set(objects) == {"seg", "probability", "rtstruct", "uncertainty", "measurements"}
    first = series.datasets[0]
    for name, dataset in objects.items():
        assert (dataset.PatientID, dataset.PatientName, dataset.StudyInstanceUID) == (
            "007",
            "Müller",
            first.StudyInstanceUID,
        )
        referenced_uids = {
            element.value for element in dataset.iterall() if element.keyword == "ReferencedSOPInstanceUID"
        }
        assert (
            referenced_uids >= {source.SOPInstanceUID for source in series.datasets}
            and dataset.Manufacturer == "sigmadice"
        )
        assert name == "measurements" or dataset.FrameOfReferenceUID == first.FrameOfReferenceUID
    assert objects["seg"].SegmentSequence[0].SegmentAlgorithmType == "AUTOMATIC"
    rois = [(roi.ROIName, roi.ROIGenerationAlgorithm) for roi in objects["rtstruct"].StructureSetROISequence]
    assert rois == [(f"Rückenmark 脊髄{suffix}", "AUTOMATIC") for suffix in ("", "_inner", "_outer")]
    assert ["ContourSequence" in roi for roi in objects["rtstruct"].ROIContourSequence] == [True, False, True]


def test_highdicom_reads_the_values_back(written_outputs):
    series, mask, objects = written_outputs
    uids = [dataset.SOPInstanceUID for dataset in series.datasets]
    probability = hd.seg.Segmentation.from_dataset(objects["probability"]).get_pixels_by_source_instance(uids)
    np.testing.assert_allclose(probability[..., 0].T, np.where(mask, 0.8, 0.2), atol=1 / 255)
    uncertainty = hd.Image.from_dataset(objects["uncertainty"]).get_volume().to_patient_orientation("LPH")
    np.testing.assert_allclose(uncertainty.array, 0.3 * mask, atol=1e-5)
    (group,) = hd.sr.ComprehensiveSR.from_dataset(
        objects["measurements"]
    ).content.get_volumetric_roi_measurement_groups()
    values = {item.name.meaning: (item.value, item.unit.value) for item in group.get_measurements()}
    assert values == {"Volume": (12.5, "mm3"), "Mean Dice between draws": (0.75, "1")}
    assert group.referenced_segment.referenced_sop_instance_uid == objects["seg"].SOPInstanceUID
    assert [item.value.meaning for item in group.get_qualitative_evaluations()] == ["To review", "To review", "Yes"]


def test_patient_name_is_in_no_warning_or_log(tmp_path, dicom_factory, volume, caplog, recwarn):
    dicom_factory.write_series(tmp_path, volume)
    with caplog.at_level(logging.DEBUG):
        dicom_factory.write_prediction(tmp_path, tmp_path / "out", np.ones(volume.shape, np.uint8))
    assert "Müller" not in caplog.text + "".join(str(warning.message) for warning in recwarn)


def test_own_contours_never_replace_manual_contours(tmp_path, dicom_factory, volume):
    dicom_factory.write_series(tmp_path, volume).write_rtstruct(tmp_path / "rs", {"GTV": []})
    image = dicom_factory.write_prediction(tmp_path, tmp_path / "out", np.ones(volume.shape, np.uint8))
    (case,) = read_dataset(tmp_path).cases
    assert not load_label(case.label, image).any()


def test_mammogram_gets_every_object_but_rtstruct(tmp_path, dicom_factory, volume):
    for name in "ab":
        dicom_factory.write_mammogram(tmp_path / f"{name}.dcm", volume[..., 0] + 1000, SeriesInstanceUID="1.2.3")
    mask = (volume[..., 0] > 0).astype(np.uint8)
    dicom_factory.write_prediction(tmp_path / "b.dcm", tmp_path / "out", mask)
    assert sorted(path.stem for path in (tmp_path / "out").iterdir()) == [
        "measurements",
        "probability_GTV",
        "seg",
        "uncertainty",
    ]
    image = load_image(ImageSource((tmp_path / "b.dcm",)))
    np.testing.assert_array_equal(load_label(ImageSource((tmp_path / "out/seg.dcm",)), image), mask)
