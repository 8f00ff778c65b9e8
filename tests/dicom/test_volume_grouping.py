"""Grouping of files into cases, and the names of those cases."""

import numpy as np
import pydicom
import pytest
from pydicom import uid

from sigmadice.data.layouts import read_dataset
from sigmadice.data.loading import load_image
from sigmadice.errors import InputError

FRAMES = np.random.default_rng(0).integers(0, 4095, (6, 5, 7)).astype(np.uint16)
AXIAL_ORIENTATION = [1, 0, 0, 0, 1, 0]


def load_volumes(directory):
    return [load_image(case.image).array[0].T for case in read_dataset(directory).cases]


@pytest.fixture
def write_enhanced(tmp_path, dicom_factory):
    """Write frames at z = 2 * index with RescaleSlope index + 1."""

    def write(name, indices, time_indices=None, **attributes):
        create_item = dicom_factory.create_item
        dataset = dicom_factory.create_instance(
            uid.EnhancedMRImageStorage, SeriesInstanceUID="1.2", **{"Modality": "MR"} | attributes
        )
        dataset.set_pixel_data(FRAMES[indices].squeeze(), "MONOCHROME2", 12)
        dataset.SharedFunctionalGroupsSequence = [
            create_item(
                PlaneOrientationSequence=[create_item(ImageOrientationPatient=AXIAL_ORIENTATION)],
                PixelMeasuresSequence=[create_item(PixelSpacing=[1, 1])],
            )
        ]
        dataset.PerFrameFunctionalGroupsSequence = [
            create_item(
                PlanePositionSequence=[create_item(ImagePositionPatient=[0, 0, 2 * index])],
                PixelValueTransformationSequence=[create_item(RescaleSlope=index + 1, RescaleIntercept=0)],
                FrameContentSequence=[create_item(TemporalPositionIndex=time_index)],
            )
            for index, time_index in zip(indices, time_indices or [1] * len(indices), strict=True)
        ]
        return dicom_factory.save_dataset(dataset, tmp_path / name)

    return write


@pytest.mark.parametrize("indices_per_file", [[[index] for index in range(6)], [[4, 5], [1, 0], [2, 3]]])
def test_enhanced_files_of_one_series_form_a_volume(tmp_path, write_enhanced, indices_per_file):
    for number, indices in enumerate(indices_per_file):
        write_enhanced(f"{number}.dcm", indices)
    np.testing.assert_array_equal(load_volumes(tmp_path), [FRAMES * np.arange(1, 7)[:, None, None]])


def test_incomplete_concatenation_is_rejected(tmp_path, write_enhanced):
    for number, indices in enumerate([[0, 1], [2, 3]], 1):
        attributes = {"ConcatenationUID": "1.3", "InConcatenationNumber": number, "InConcatenationTotalNumber": 3}
        write_enhanced(f"{number}.dcm", indices, **attributes)
    with pytest.raises(InputError, match="concatenation has 3 files, but 1"):
        load_volumes(tmp_path)


def test_time_points_in_one_file_are_rejected(tmp_path, write_enhanced):
    write_enhanced("a.dcm", [0, 1, 0, 1], [1, 1, 2, 2])
    with pytest.raises(InputError, match="TemporalPositionIndex 1 and 2"):
        load_volumes(tmp_path)


@pytest.mark.parametrize(("modality", "second_indices"), [("MR", [0, 1, 2]), ("MG", [3, 4, 5])])
def test_complete_multiframe_files_are_separate_cases(tmp_path, write_enhanced, modality, second_indices):
    write_enhanced("a.dcm", [0, 1, 2], Modality=modality)
    write_enhanced("b.dcm", second_indices, Modality=modality)
    assert [volume.shape for volume in load_volumes(tmp_path)] == [(3, 5, 7)] * 2


def test_echoes_of_one_series_are_separate_cases(tmp_path, dicom_factory, volume):
    for echo in (1, 2):
        dicom_factory.write_series(
            tmp_path / str(echo), volume + echo, SeriesInstanceUID="1.2", EchoNumbers=echo, StudyDate=""
        )
    np.testing.assert_array_equal(sorted(load_volumes(tmp_path), key=np.sum), [volume.T + 1, volume.T + 2])


def test_mixed_pet_units_are_rejected(tmp_path, dicom_factory, volume):
    series = dicom_factory.write_series(tmp_path, volume, Modality="PT", Units="BQML")
    series.datasets[1].Units = "CNTS"
    dicom_factory.save_dataset(series.datasets[1], series.paths[1])
    with pytest.raises(InputError, match="Units is"):
        load_volumes(tmp_path)


@pytest.mark.parametrize("spacing", [4, -4])
def test_spect_slices_follow_spacing_between_slices(tmp_path, dicom_factory, spacing):
    detector = dicom_factory.create_item(ImagePositionPatient=[0, 0, 10], ImageOrientationPatient=AXIAL_ORIENTATION)
    for image_type in ("TOMO", "RECON TOMO"):
        dataset = dicom_factory.create_instance(
            uid.NuclearMedicineImageStorage, Modality="NM", DetectorInformationSequence=[detector]
        )
        dataset.update({"ImageType": ["ORIGINAL", "PRIMARY", image_type], "PixelSpacing": [3, 3]})
        dataset.SpacingBetweenSlices = spacing
        dataset.set_pixel_data(FRAMES, "MONOCHROME2", 12)
        dicom_factory.save_dataset(dataset, tmp_path / f"{image_type}.dcm")
    (case,) = read_dataset(tmp_path).cases
    image = load_image(case.image)
    for index, frame in enumerate(FRAMES):
        z = np.linalg.solve(image.affine, [0, 0, 10 + spacing * index, 1])[2]
        np.testing.assert_array_equal(image.array[0, ..., round(z)].T, frame)


def test_screenshots_beside_a_scan_are_excluded(tmp_path, dicom_factory, volume):
    dicom_factory.write_series(tmp_path, volume)
    geometry = {"ImagePositionPatient": [0, 0, 0], "ImageOrientationPatient": AXIAL_ORIENTATION, "PixelSpacing": [1, 1]}
    for number, attributes in enumerate([{}, geometry]):
        dataset = dicom_factory.create_instance(uid.SecondaryCaptureImageStorage, Modality="SC", **attributes)
        dataset.set_pixel_data(np.zeros((4, 4, 3), np.uint8), "RGB", 8)
        dicom_factory.save_dataset(dataset, tmp_path / f"{number}.dcm")
    np.testing.assert_array_equal(load_volumes(tmp_path), [volume.T])


@pytest.mark.parametrize("date", ["20200101", ""])
def test_studies_have_distinct_names_in_separate_runs(tmp_path, dicom_factory, volume, date):
    for study in ("1.1", "1.2"):
        attributes = {"StudyInstanceUID": study, "StudyDate": date}
        dicom_factory.write_series(tmp_path / study, volume[..., :2], **attributes)
        dicom_factory.write_mammogram(tmp_path / study / "1-1.dcm", FRAMES[0], **attributes)
    names = [case.name for study in ("1.1", "1.2") for case in read_dataset(tmp_path / study).cases]
    assert len(set(names)) == 4
    assert sorted(names) == [case.name for case in read_dataset(tmp_path).cases]


@pytest.mark.parametrize("patient", ["DOE_JANE", "500102-1234", "02.01.1950"])
def test_name_and_birth_date_do_not_reach_a_case(tmp_path, dicom_factory, volume, patient):
    attributes = {"patient": patient, "PatientName": "Doe^Jane", "StudyDate": "19500102"}
    dicom_factory.write_series(tmp_path, volume[..., :2], **attributes)
    dicom_factory.write_mammogram(tmp_path / "Doe_left.dcm", FRAMES[0], **attributes)
    cases = read_dataset(tmp_path).cases
    assert len(cases) == 2
    assert all(case.name.startswith(case.patient) and case.patient.startswith("patient-") for case in cases)


def test_patient_ids_that_differ_in_case_or_spacing_are_one_patient(tmp_path, dicom_factory, volume):
    series = dicom_factory.write_series(tmp_path, volume, patient="AB 12")
    series.datasets[1].PatientID = "ab12"
    dicom_factory.save_dataset(series.datasets[1], series.paths[1])
    dicom_factory.write_series(tmp_path, volume, patient="Ab12")
    assert [case.patient for case in read_dataset(tmp_path).cases] == ["AB 12"] * 2


def test_float_parametric_map_of_another_program_is_a_volume(tmp_path, dicom_factory, write_enhanced):
    path = write_enhanced("adc.dcm", list(range(6)))
    dataset = pydicom.dcmread(path)
    del dataset.PixelData, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation
    dataset.update({"SOPClassUID": uid.ParametricMapStorage, "BitsAllocated": 32})
    dataset.FloatPixelData = (FRAMES / 8).astype("<f4").tobytes()
    dicom_factory.save_dataset(dataset, path)
    np.testing.assert_array_equal(load_volumes(tmp_path), [FRAMES / 8 * np.arange(1, 7)[:, None, None]])
