"""Assembly of slices into volumes, and the errors for series that form no regular grid."""

import shutil

import nibabel
import numpy as np
import pytest
from pydicom import uid

from sigmadice.cli import main
from sigmadice.data.cases import ImageSource
from sigmadice.data.layouts import read_dataset
from sigmadice.data.loading import create_image_source, load_image, load_label
from sigmadice.errors import InputError


def load_single_image(path):
    (case,) = read_dataset(path).cases
    return load_image(case.image)


def test_shuffled_files_without_suffix_are_read_beside_unrelated_files(tmp_path, dicom_factory, volume):
    tilted_axes = np.array([[0.7, 0, 0], [0, 1.1, 0.5], [0, 0, 3]])
    series = dicom_factory.write_series(tmp_path / "Müller, Jo", volume, tilted_axes)
    directory = series.paths[0].parent
    for name in (".DS_Store", "._IM1.dcm", "DICOMDIR", "README"):
        (directory / name).write_bytes(b"other" * 50)
    shutil.copy(series.paths[0], directory / "copy.dcm")
    dicom_factory.save_dataset(
        dicom_factory.create_instance(uid.RTPlanStorage, Modality="RTPLAN"), directory / "plan.dcm"
    )
    dicom_factory.write_series(directory, volume[..., :1], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    image = load_single_image(tmp_path)
    np.testing.assert_array_equal(image.array[0], volume)
    np.testing.assert_allclose(image.affine[:3], np.c_[tilted_axes, series.origin] * [[-1], [-1], [1]])
    assert image.modality == "CT" and read_dataset(tmp_path).cases[0].name == "007_CT"
    np.testing.assert_array_equal(load_image(create_image_source(directory)).array, image.array)


def test_each_series_in_a_directory_is_a_case(tmp_path, dicom_factory, volume):
    for number, patient in enumerate(["007", "007", "8"]):
        dicom_factory.write_series(tmp_path, volume + number, patient=patient, SeriesNumber=number + 1)
    data_set = read_dataset(tmp_path)
    assert [(case.name, case.patient) for case in data_set.cases] == [
        ("007_CT_1", "007"),
        ("007_CT_2", "007"),
        ("8_CT", "8"),
    ]
    for number, case in enumerate(data_set.cases):
        np.testing.assert_array_equal(load_image(case.image).array[0], volume + number)
    with pytest.raises(InputError, match="holds 3"):
        load_image(create_image_source(tmp_path))


def test_cases_csv_without_patient_column_uses_the_headers(tmp_path, dicom_factory, volume):
    for name, attributes in {"a": {}, "b": {}, "c": {"patient": ""}}.items():
        dicom_factory.write_series(tmp_path / name, volume, **attributes)
    (tmp_path / "cases.csv").write_text("image\na\nb\nc\n")
    data_set = read_dataset(tmp_path)
    assert [case.patient[:8] for case in data_set.cases] == ["007", "007", "patient-"] and data_set.patients_known


def test_series_directory_is_paired_with_a_nifti_label(tmp_path, dicom_factory, volume):
    dicom_factory.write_series(tmp_path / "images/a.1/CT", volume)
    mask = (volume > 0).astype(np.uint8)
    (tmp_path / "labels").mkdir()
    nibabel.save(nibabel.Nifti1Image(mask, load_single_image(tmp_path).affine), tmp_path / "labels/a.1.nii.gz")
    (case,) = read_dataset(tmp_path).cases
    assert (case.name, case.patient) == ("a.1", "007")
    np.testing.assert_array_equal(load_label(case.label, load_image(case.image)), mask)


def test_series_without_patient_id_are_grouped_by_study(tmp_path, dicom_factory, volume):
    for _ in range(2):
        dicom_factory.write_series(tmp_path, volume, patient="", PatientName="")
    data_set = read_dataset(tmp_path)
    assert len({case.patient for case in data_set.cases}) == 1 and not data_set.patients_known


def test_files_without_preamble_are_read(tmp_path, dicom_factory, volume):
    series = dicom_factory.write_series(tmp_path, volume)
    for dataset, path in zip(series.datasets, series.paths, strict=True):
        del dataset.file_meta
        dataset.preamble = None
        dataset.save_as(path, implicit_vr=True, little_endian=True)
    np.testing.assert_array_equal(load_single_image(tmp_path).array[0], volume)


def test_enhanced_file_is_a_volume_whose_outputs_round_trip(tmp_path, dicom_factory, volume):
    frame_order = [3, 0, 4, 1, 2]
    create_item = dicom_factory.create_item
    dataset = dicom_factory.create_instance(
        uid.EnhancedCTImageStorage, Modality="CT", FrameOfReferenceUID=uid.generate_uid()
    )
    dataset.set_pixel_data(np.ascontiguousarray(volume.T[frame_order] + 1000, np.uint16), "MONOCHROME2", 16)
    dataset.SharedFunctionalGroupsSequence = [
        create_item(
            PlaneOrientationSequence=[create_item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
            PixelMeasuresSequence=[create_item(PixelSpacing=[2, 1], SliceThickness=3)],
            PixelValueTransformationSequence=[create_item(RescaleSlope=1, RescaleIntercept=-1000)],
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        create_item(PlanePositionSequence=[create_item(ImagePositionPatient=[0, 0, 3 * z])]) for z in frame_order
    ]
    dicom_factory.save_dataset(dataset, tmp_path / "in/ct.dcm")
    mask = (volume > 1000).astype(np.uint8)
    image = dicom_factory.write_prediction(tmp_path / "in", tmp_path, mask)
    np.testing.assert_array_equal(image.array[0], volume)
    assert image.spacing == (1, 2, 3)
    for name in ("seg.dcm", "rtstruct.dcm"):
        np.testing.assert_array_equal(load_label(ImageSource((tmp_path / name,), structures=("GTV",)), image), mask)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        (None, "a slice is missing"),
        ({"ImagePositionPatient": [-30, 12.5, 107]}, "unevenly spaced"),
        ({"ImagePositionPatient": [-30, 12.5, 103]}, "two images at one position"),
        ({"ImagePositionPatient": [-28, 12.5, 106]}, "shifted sideways"),
        ({"PixelSpacing": [1, 1]}, "spacing or orientation differs"),
        ({"Rows": 60000, "Columns": 60000}, "past the limit"),
    ],
)
def test_irregular_series_error_names_a_file_and_the_cause(tmp_path, dicom_factory, volume, attributes, cause):
    series = dicom_factory.write_series(tmp_path, volume)
    series.paths[2].unlink()
    if attributes:
        series.datasets[2].update(attributes)
        dicom_factory.save_dataset(series.datasets[2], series.paths[2])
    with pytest.raises(InputError, match=f"é\\d.*{cause}"):
        load_single_image(tmp_path)


def test_truncated_last_slice_fails_only_its_series(tmp_path, dicom_factory, volume):
    path = dicom_factory.write_series(tmp_path / "a", volume).paths[-1]
    dicom_factory.write_series(tmp_path / "b", volume[..., :2], patient="8")
    content = path.read_bytes()
    for size in range(132, len(content), 23):
        path.write_bytes(content[:size])
        failed_case, intact_case = read_dataset(tmp_path, check=False).cases
        assert load_image(intact_case.image).shape == (13, 11, 2)
        with pytest.raises(InputError, match=f"{path.name}.*truncated"):
            load_image(failed_case.image)


@pytest.mark.parametrize("series", ["STS_002/CT", "STS_002/MR_T1", "STS_002/PET", "STS_019/CT", "STS_025/MR_T1"])
def test_conversion_equals_the_published_nifti(real_data, tmp_path, series):
    directory = real_data / "sarcoma_dicom" / series
    main(["convert", str(directory), "--out", str(tmp_path)])
    image = nibabel.load(next((tmp_path / "images").iterdir()))
    label = nibabel.load(next((tmp_path / "labels").iterdir()))
    reference = nibabel.load(directory / "reference_image.nii.gz")
    np.testing.assert_allclose(image.get_fdata(), reference.get_fdata(), rtol=0, atol=1e-5)
    np.testing.assert_allclose(image.affine, reference.affine, rtol=0, atol=1e-5)
    mask = label.get_fdata() > 0
    reference_mask = nibabel.load(directory / "reference_mask.nii.gz").get_fdata() > 0
    assert 2 * (mask & reference_mask).sum() / (mask.sum() + reference_mask.sum()) >= 0.99
