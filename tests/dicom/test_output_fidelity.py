"""The written objects equal the mask and results.csv, for every kind of source that the reader accepts.

The objects are decoded here with pydicom and Matplotlib alone.
"""

import copy

import highdicom as hd
import numpy as np
import pandas as pd
import pydicom
import pytest
import torch
from matplotlib.path import Path as Polygon
from pydicom import uid
from pydicom.config import disable_value_validation
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from sigmadice.data.cases import Case, ImageSource
from sigmadice.data.geometry.resampling import Grid
from sigmadice.data.scans import load_scan
from sigmadice.errors import InputError
from sigmadice.runs.case_listing import CaseListing
from sigmadice.runs.dicom_outputs import update_dicom_report
from sigmadice.runs.recorder import RunRecorder
from sigmadice.sampling.decoder import OutputDecoder
from sigmadice.sampling.prediction import Prediction, accumulate_draws

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")

SHAPE = (11, 9, 4)
VOLUME = np.random.default_rng(0).integers(0, 100, SHAPE)
AXES = np.diag([0.7, 1.1, 3.0])
ORIGIN = np.array([-30, 12.5, 100])
VOLUME_CODE = "118565006"
AREA_CODE = "42798000"


def create_prediction(paths, class_names=("lesion",), thresholds=(50,), case_name="case"):
    """Class `index` is every voxel above `thresholds[index]`: noise, with holes, islands and single voxels."""
    scan = load_scan(Case(case_name, case_name, ImageSource(tuple(paths))))
    masks = np.stack([scan.image.array[0] > threshold for threshold in thresholds])
    logits = torch.from_numpy(np.where(masks, 4, -4).astype(np.float32)).expand(3, 1, *masks.shape).clone()
    accumulator = accumulate_draws(
        [logits], lambda count: OutputDecoder.from_channel_count(count, "sigmoid", names=class_names)
    )
    return Prediction(scan, accumulator, Grid.from_image(scan.image), masks, None, "dropout", True)


def record_run(output_directory, predictions):
    with RunRecorder(output_directory, previews=False, report=False) as recorder:
        class_names = [output_class.name for output_class in predictions[0].accumulator.decoder.classes]
        recorder.start_run(class_names, weights="none", sampler="dropout", passes=3, seed=0)
        for prediction in predictions:
            recorder.add_case(prediction)
        recorder.finish_run(CaseListing())
    return pd.read_csv(output_directory / "results.csv")


def get_group(dataset, frame_groups, keyword):
    return (frame_groups.get(keyword) or dataset.SharedFunctionalGroupsSequence[0].get(keyword))[0]


def decode_seg(path):
    """Return masks (segment, x, y, z), indexed by each frame's position, and the source reference of each z."""
    dataset = pydicom.dcmread(path)
    masks = np.zeros((len(dataset.SegmentSequence), *SHAPE), bool)
    references = {}
    frames = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
    for frame, groups in zip(frames, dataset.PerFrameFunctionalGroupsSequence, strict=True):
        z = round((groups.PlanePositionSequence[0].ImagePositionPatient[2] - ORIGIN[2]) / AXES[2, 2])
        number = get_group(dataset, groups, "SegmentIdentificationSequence").ReferencedSegmentNumber
        masks[number - 1, ..., z] = frame.T
        item = groups.DerivationImageSequence[0].SourceImageSequence[0]
        references[z] = (item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID, item.get("ReferencedFrameNumber"))
    return masks, [references[z] for z in sorted(references)]


def decode_rtstruct(path, axes=AXES):
    """Return the mask (x, y, z) of each ROIName."""
    dataset = pydicom.dcmread(path)
    # The offset keeps the centres off the zero-width channels of keyhole contours.
    centres = np.indices(SHAPE[:2]).reshape(2, -1).T + (0.011, 0.023)
    masks = {}
    for roi, item in zip(dataset.StructureSetROISequence, dataset.ROIContourSequence, strict=True):
        assert roi.ROIName not in masks
        masks[roi.ROIName] = np.zeros(SHAPE, bool)
        for contour in item.get("ContourSequence", []):
            points = np.linalg.solve(axes, (np.reshape(contour.ContourData, (-1, 3)) - ORIGIN).T).T
            is_inside = Polygon(points[:, :2]).contains_points(centres)
            masks[roi.ROIName][..., round(points[0, 2])] ^= is_inside.reshape(SHAPE[:2])
    return masks


def decode_report(path):
    """Return a dictionary per measurement group, from each item's code value to its number, code value or text."""
    groups = []
    for group in pydicom.dcmread(path).ContentSequence[-1].ContentSequence:
        values = {}
        for item in group.ContentSequence:
            name = item.ConceptNameCodeSequence[0].get("CodeValue")
            if item.ValueType == "NUM":
                values[name] = float(item.MeasuredValueSequence[0].NumericValue)
            elif item.ValueType == "CODE":
                code = item.ConceptCodeSequence[0]
                values[name] = code.CodeMeaning if name == "review" else code.CodeValue
            elif item.ValueType == "TEXT":
                values[name] = item.TextValue
        groups.append(values)
    return groups


def set_attributes(**attributes):
    def edit(datasets, _):
        for dataset in datasets:
            dataset.update(attributes)
        return datasets

    return edit


def delete_attributes(*keywords):
    def edit(datasets, _):
        for dataset in datasets:
            for keyword in keywords:
                dataset.pop(keyword, None)
        return datasets

    return edit


def round_geometry_differently(datasets, _):
    datasets[1].ImageOrientationPatient = [1, 1e-6, 0, 0, 0.999999, 1e-9]
    datasets[2].PixelSpacing = [1.100001, 0.699999]
    datasets[2].FrameOfReferenceUID = "1.2.3"
    return datasets


def use_invalid_uids(datasets, _):
    for index, dataset in enumerate(datasets):
        dataset.update({"SOPInstanceUID": f"01.{'9' * 70}.{index}", "StudyInstanceUID": "anonymous"})
    return datasets


def add_unparsable_values(datasets, _):
    for dataset in datasets:
        for tag, value_representation in ((Tag("PregnancyStatus"), "US"), (Tag(0x0009, 0x1001), "FD")):
            dataset[tag] = RawDataElement(tag, value_representation, 3, b"abc", 0, False, True)
        dataset.set_original_encoding(False, True, dataset._character_set)
    return datasets


def merge_frames(datasets, dicom_factory):
    """Return one instance that has every geometric attribute in its per-frame groups."""
    merged = copy.deepcopy(datasets[0])
    merged.SOPClassUID = uid.EnhancedCTImageStorage
    merged.set_pixel_data(np.stack([dataset.pixel_array for dataset in datasets]).squeeze(), "MONOCHROME2", 16)
    merged.NumberOfFrames = len(datasets)
    groups = {
        "PlanePositionSequence": ["ImagePositionPatient"],
        "PlaneOrientationSequence": ["ImageOrientationPatient"],
        "PixelMeasuresSequence": ["PixelSpacing"],
        "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
    }
    merged.PerFrameFunctionalGroupsSequence = [
        dicom_factory.create_item(
            **{
                group: [dicom_factory.create_item(**{keyword: dataset.get(keyword) for keyword in keywords})]
                for group, keywords in groups.items()
            }
        )
        for dataset in datasets
    ]
    for keywords in groups.values():
        delete_attributes(*keywords)([merged], dicom_factory)
    return merged


def convert_to_nuclear_medicine(datasets, dicom_factory):
    """The frames run from head to foot, so SpacingBetweenSlices is negative."""
    dataset = dicom_factory.create_instance(
        uid.NuclearMedicineImageStorage,
        Modality="NM",
        ImageType=["ORIGINAL", "PRIMARY", "RECON TOMO", "EMISSION"],
        PixelSpacing=[1.1, 0.7],
        SpacingBetweenSlices=-3,
        NumberOfSlices=len(datasets),
        SliceVector=list(range(1, len(datasets) + 1)),
        FrameIncrementPointer=Tag("SliceVector"),
        DetectorInformationSequence=[
            dicom_factory.create_item(
                ImagePositionPatient=datasets[-1].ImagePositionPatient, ImageOrientationPatient=[1, 0, 0, 0, 1, 0]
            )
        ],
    )
    dataset.set_pixel_data(VOLUME.T[::-1].astype(np.uint16), "MONOCHROME2", 16)
    return [dataset]


def convert_to_colour(datasets, dicom_factory):
    for dataset, plane in zip(
        delete_attributes("RescaleSlope", "RescaleIntercept")(datasets, dicom_factory), VOLUME.T, strict=True
    ):
        dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
        dataset.set_pixel_data(np.dstack([plane, plane + 1, plane + 2]).astype(np.uint8), "RGB", 8)
    return datasets


SINGLE_FRAMES = [(index, None) for index in range(4)]
# For each kind of source: how it is made from a CT series, and the (instance index, frame number) of each z.
SOURCE_VARIANTS = {
    "rounded geometry": (round_geometry_differently, SINGLE_FRAMES),
    "private SOP class": (set_attributes(SOPClassUID="2.25.99"), SINGLE_FRAMES),
    "invalid UIDs": (use_invalid_uids, SINGLE_FRAMES),
    "missing attributes": (
        delete_attributes("PatientName", "Modality", "SliceThickness", "FrameOfReferenceUID", "StudyInstanceUID"),
        SINGLE_FRAMES,
    ),
    "invalid values": (
        set_attributes(
            PatientID="7" * 99,
            PatientName="A\\B^C^D^E^F^G^H",
            PatientSex="female",
            StudyDate="20201399",
            StudyTime=["10", "11"],
            Manufacturer="x" * 99,
            SpacingBetweenSlices=0,
            SliceThickness=0,
        ),
        SINGLE_FRAMES,
    ),
    "unparsable values": (add_unparsable_values, SINGLE_FRAMES),
    "Japanese": (
        set_attributes(SpecificCharacterSet=["", "ISO 2022 IR 87"], PatientName="Yamada^Tarou=山田^太郎"),
        SINGLE_FRAMES,
    ),
    "colour": (convert_to_colour, SINGLE_FRAMES),
    "shuffled enhanced frames": (
        lambda datasets, dicom_factory: [merge_frames([datasets[z] for z in (2, 0, 3, 1)], dicom_factory)],
        [(0, 2), (0, 4), (0, 1), (0, 3)],
    ),
    "one enhanced frame per file": (
        lambda datasets, dicom_factory: [merge_frames([dataset], dicom_factory) for dataset in datasets],
        SINGLE_FRAMES,
    ),
    "two multi-frame files": (
        lambda datasets, dicom_factory: [merge_frames(datasets[start::2], dicom_factory) for start in (0, 1)],
        [(0, 1), (1, 1), (0, 2), (1, 2)],
    ),
    "nuclear medicine": (convert_to_nuclear_medicine, [(0, 4), (0, 3), (0, 2), (0, 1)]),
}


@pytest.mark.parametrize("source_kind", SOURCE_VARIANTS)
def test_every_readable_source_gets_objects_that_equal_the_table(tmp_path, dicom_factory, source_kind):
    edit, expected_frames = SOURCE_VARIANTS[source_kind]
    with disable_value_validation():
        datasets = edit(dicom_factory.write_series(tmp_path / "plain", VOLUME).datasets, dicom_factory)
        paths = [
            dicom_factory.save_dataset(dataset, tmp_path / f"in/{index}.dcm") for index, dataset in enumerate(datasets)
        ]
    results = record_run(tmp_path / "out", [create_prediction(paths)])
    directory = tmp_path / "out/maps/case"
    masks, references = decode_seg(directory / "seg.dcm")
    np.testing.assert_array_equal(masks[0], VOLUME > 50)
    np.testing.assert_array_equal(decode_rtstruct(directory / "rtstruct.dcm")["lesion"], VOLUME > 50)
    assert references == [
        (datasets[index].SOPClassUID, datasets[index].SOPInstanceUID, frame) for index, frame in expected_frames
    ]
    (group,) = decode_report(directory / "measurements.dcm")
    assert group[VOLUME_CODE] == results["volume"][0] == pytest.approx((VOLUME > 50).sum() * 0.7 * 1.1 * 3, rel=1e-5)

    objects = [pydicom.dcmread(path) for path in directory.glob("*.dcm")]
    assert len(objects) == 5
    assert len({dataset.StudyInstanceUID for dataset in objects}) == 1
    assert len({dataset.FrameOfReferenceUID for dataset in objects if dataset.Modality != "SR"}) == 1
    for dataset in objects:
        for keyword in {"PatientID", "PatientName", "StudyInstanceUID"} & set(datasets[0].dir()):
            assert str(dataset.get(keyword)) == str(datasets[0].get(keyword))
        referenced = {element.value for element in dataset.iterall() if element.keyword == "ReferencedSOPInstanceUID"}
        own_uids = {dataset.StudyInstanceUID, *(written.SOPInstanceUID for written in objects)}
        assert referenced - own_uids == {source.SOPInstanceUID for source in datasets}


def test_tilted_series_has_the_volume_of_the_table_in_its_seg(tmp_path, dicom_factory):
    axes = AXES + [[0, 0, 0], [0, 0, 1], [0, 0, 0]]
    results = record_run(
        tmp_path / "out", [create_prediction(dicom_factory.write_series(tmp_path / "in", VOLUME, axes).paths)]
    )
    seg = pydicom.dcmread(tmp_path / "out/maps/case/seg.dcm")
    measures = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    voxel_volume = np.prod(measures.PixelSpacing) * measures.SliceThickness
    assert seg.pixel_array.sum() * voxel_volume == pytest.approx(results["volume"][0])
    contours = decode_rtstruct(tmp_path / "out/maps/case/rtstruct.dcm", axes)
    np.testing.assert_array_equal(contours["lesion"], VOLUME > 50)


@pytest.mark.parametrize("source_kind", ["slice", "planar", "colour planar"])
def test_2d_image_has_the_area_of_the_table(tmp_path, dicom_factory, source_kind):
    plane = VOLUME[..., 0]
    if source_kind == "slice":
        paths = dicom_factory.write_series(tmp_path / "in", VOLUME[..., :1]).paths
    else:
        dataset = dicom_factory.create_instance(
            "2.25.99", Modality="OT", PixelSpacing=[1.1, 0.7], FrameOfReferenceUID="1.2"
        )
        pixels = plane.T if source_kind == "planar" else np.dstack([plane.T, plane.T + 1, plane.T + 2])
        dataset.set_pixel_data(pixels.astype(np.uint8), "MONOCHROME2" if source_kind == "planar" else "RGB", 8)
        paths = [dicom_factory.save_dataset(dataset, tmp_path / "in/planar.dcm")]
    results = record_run(tmp_path / "out", [create_prediction(paths)])
    seg = pydicom.dcmread(tmp_path / "out/maps/case/seg.dcm")
    np.testing.assert_array_equal(seg.pixel_array.T, plane > 50)
    assert seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing == [1.1, 0.7]
    (group,) = decode_report(tmp_path / "out/maps/case/measurements.dcm")
    assert group[AREA_CODE] == results["volume"][0] == pytest.approx((plane > 50).sum() * 0.7 * 1.1)
    assert (tmp_path / "out/maps/case/rtstruct.dcm").exists() == (source_kind == "slice")


def test_overlapping_classes_with_similar_names_keep_their_voxels_and_files(tmp_path, dicom_factory):
    class_names = ("GTV", "gtv", "GTV_inner", "脊髄" * 40 + " left", "脊髄" * 40 + " right")
    thresholds = (80, 20, 60, 40, 200)
    expected = np.stack([threshold < VOLUME for threshold in thresholds])
    prediction = create_prediction(dicom_factory.write_series(tmp_path / "in", VOLUME).paths, class_names, thresholds)
    results = record_run(tmp_path / "out", [prediction]).set_index("class").loc[list(class_names)]
    directory = tmp_path / "out/maps/case"
    np.testing.assert_array_equal(decode_seg(directory / "seg.dcm")[0], expected)
    seg = pydicom.dcmread(directory / "seg.dcm")
    assert seg.SegmentsOverlap == "YES"
    labels = [segment.SegmentLabel for segment in seg.SegmentSequence]
    assert [segment.get("SegmentDescription", segment.SegmentLabel) for segment in seg.SegmentSequence] == [
        *class_names
    ]
    contours = decode_rtstruct(directory / "rtstruct.dcm")
    assert len(contours) == 15 and max(map(len, contours)) <= 64
    np.testing.assert_array_equal([contours[label] for label in labels], expected)
    assert [group[VOLUME_CODE] for group in decode_report(directory / "measurements.dcm")] == results["volume"].tolist()
    filenames = {path.name.casefold() for path in directory.iterdir()}
    assert sum(name.startswith("mask_") for name in filenames) == 5
    assert sum(name.startswith("probability_") for name in filenames) == 10


def test_report_gets_the_final_status_at_the_end_of_the_run(tmp_path, dicom_factory):
    """The only MR among CTs is out of distribution, which is not yet known when its files are written."""
    predictions = [
        create_prediction(
            dicom_factory.write_series(tmp_path / name, VOLUME[..., :2] + index, Modality=name[:2]).paths,
            case_name=name,
        )
        for index, name in enumerate(["MR", "CT1", "CT2", "CT3", "CT4", "CT5"])
    ]
    results = record_run(tmp_path / "out", predictions)
    assert results["status"].tolist() == ["review"] + ["unassessed"] * 5
    for row in results.itertuples():
        (group,) = decode_report(tmp_path / "out/maps" / row.case / "measurements.dcm")
        assert (group["status"], group["case_status"]) == (row.status, row.case_status)
        assert (group.get("review"), group.get("reason")) == (("Yes", row.reason) if row.review else (None, None))


def test_only_a_cleared_case_is_reported_as_not_flagged(tmp_path, dicom_factory):
    paths = dicom_factory.write_series(tmp_path / "in", VOLUME).paths
    record_run(tmp_path / "out", [create_prediction(paths, ("a", "b"), (20, 80))])
    path = tmp_path / "out/maps/case/measurements.dcm"
    instance_uids = {pydicom.dcmread(path).SOPInstanceUID}
    for statuses, case_status, expected in (
        (("cleared", "review"), "review", [None, "Yes"]),
        (("cleared", "cleared"), "cleared", ["No", "No"]),
        (("cleared", "cleared"), "cleared", ["No", "No"]),
    ):
        rows = [
            {"class": name, "status": status, "case_status": case_status, "reason": "größer"}
            for name, status in zip("ab", statuses, strict=True)
        ]
        update_dicom_report(path.parent, rows[::-1])
        assert [group.get("review") for group in decode_report(path)] == expected
        instance_uids.add(pydicom.dcmread(path).SOPInstanceUID)
    assert len(instance_uids) == 3


def test_library_error_becomes_an_input_error_without_patient_data(tmp_path, dicom_factory, monkeypatch):
    def raise_error(*_, **__):
        raise KeyError("Müller")

    monkeypatch.setattr(hd.pm, "ParametricMap", raise_error)
    with pytest.raises(InputError, match=r"cannot write DICOM output \(KeyError\)$"):
        record_run(tmp_path / "out", [create_prediction(dicom_factory.write_series(tmp_path / "in", VOLUME).paths)])
    assert not list((tmp_path / "out").rglob("*.dcm"))
