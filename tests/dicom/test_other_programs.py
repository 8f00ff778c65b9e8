"""Acceptance of the written objects by independent programs: Debian's dicom3tools, orthanc and plastimatch."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("foreground_fraction", [0, 0.5], ids=["empty", "holes and islands"])
def test_outputs_of_a_series_are_accepted_and_rasterized_exactly(
    tmp_path, dicom_factory, external_programs, foreground_fraction
):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(61, 47, 6)), (1, 1, 0))
    mask = ndimage.binary_erosion(np.ones(noise.shape)) & (noise < np.quantile(noise, foreground_fraction))
    series = dicom_factory.write_series(tmp_path / "in", mask.astype(int))
    dicom_factory.write_prediction(tmp_path / "in", tmp_path / "out", mask.astype(np.uint8))
    external_programs.assert_accepted(series.paths[0], tmp_path / "out", object_count=5)
    if foreground_fraction:
        np.testing.assert_array_equal(
            external_programs.rasterize_roi(tmp_path / "out/rtstruct.dcm", tmp_path / "in", "GTV"), mask
        )


def test_outputs_of_an_oblique_series_with_long_class_names_are_accepted(
    tmp_path, dicom_factory, external_programs, volume
):
    series = dicom_factory.write_series(tmp_path / "in", volume, Rotation.from_rotvec([0.3, 2, -1]).as_matrix() / 3)
    dicom_factory.write_prediction(
        tmp_path / "in", tmp_path / "out", (volume % 3).astype(np.uint8), ["脊髄" * 40, "a\\b" * 40]
    )
    external_programs.assert_accepted(series.paths[0], tmp_path / "out", object_count=6)


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize(
    "attributes",
    [
        {"SliceThickness": "", "FrameOfReferenceUID": ""},
        {"SpacingBetweenSlices": -3, "Laterality": "L", "BodyPartExamined": "BREAST"},
        {"PatientBirthDate": "00000000", "StudyTime": "ANON", "PatientSex": "U"},
        {"LossyImageCompression": "01"},
        {"axes": np.array([[1, 0, 0], [0, 1, 0.5], [0, 0, 3]])},
    ],
    ids=["incomplete", "paired organ", "anonymised", "lossy", "tilted"],
)
def test_outputs_of_irregular_sources_are_accepted(tmp_path, dicom_factory, external_programs, volume, attributes):
    series = dicom_factory.write_series(tmp_path / "in", volume, **attributes)
    dicom_factory.write_prediction(tmp_path / "in", tmp_path / "out", (volume > 0).astype(np.uint8))
    external_programs.assert_accepted(series.paths[0], tmp_path / "out", object_count=5)


def test_outputs_of_a_single_slice_are_accepted(tmp_path, dicom_factory, external_programs, volume):
    series = dicom_factory.write_series(tmp_path / "in", volume[..., :1])
    dicom_factory.write_prediction(tmp_path / "in", tmp_path / "out", (volume[..., 0] > 0).astype(np.uint8))
    external_programs.assert_accepted(series.paths[0], tmp_path / "out", object_count=5)


@pytest.mark.parametrize("series", ["STS_002/PET", "STS_025/MR_T1"])
def test_outputs_of_real_pet_and_mr_are_accepted(real_data, tmp_path, dicom_factory, external_programs, series):
    directory = real_data / "sarcoma_dicom" / series / "image"
    dicom_factory.write_prediction(
        directory, tmp_path, lambda image: (image.array[0] > image.array.max() / 2).astype(np.uint8)
    )
    external_programs.assert_accepted(min(directory.iterdir()), tmp_path, object_count=5)


@pytest.mark.parametrize("attributes", [{}, {"ImagerPixelSpacing": [0.07, 0.07]}, {"PixelSpacing": [0.1, 0.1]}])
def test_outputs_of_a_mammogram_are_accepted(tmp_path, dicom_factory, external_programs, volume, attributes):
    dicom_factory.write_mammogram(tmp_path / "a.dcm", volume[..., 0] + 1000, **attributes)
    dicom_factory.write_prediction(tmp_path / "a.dcm", tmp_path / "out", (volume[..., 0] > 0).astype(np.uint8))
    external_programs.assert_accepted(tmp_path / "a.dcm", tmp_path / "out", object_count=4)
