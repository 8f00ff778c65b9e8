"""Grey values and spacing of mammograms, and the INbreast layout."""

import plistlib

import numpy as np
import pytest

from sigmadice.data.cases import ImageSource
from sigmadice.data.layouts import read_dataset
from sigmadice.data.loading import load_image, load_label
from sigmadice.errors import InputError

PIXELS = np.random.default_rng(0).integers(1, 4095, (20, 30))


@pytest.fixture
def load_mammogram(tmp_path, dicom_factory):
    def load(pixels, *arguments, **attributes):
        dicom_factory.write_mammogram(tmp_path / "a.dcm", pixels, *arguments, **attributes)
        return load_image(ImageSource((tmp_path / "a.dcm",)))

    return load


def test_monochrome1_is_inverted(load_mammogram):
    image = load_mammogram(4095 - PIXELS, "MONOCHROME1", ImagerPixelSpacing=[0.1, 0.05])
    np.testing.assert_array_equal(image.array[0], PIXELS)
    assert (image.spacing, image.modality) == ((0.05, 0.1), "MG") and not load_mammogram(PIXELS).in_mm


def test_windows_and_lookup_tables_are_applied_before_inversion(load_mammogram, dicom_factory):
    windowed = np.clip((PIXELS - 1000) / 1999, 0, 1) * 4095
    np.testing.assert_allclose(
        load_mammogram(PIXELS, WindowCenter=2000, WindowWidth=2000).array[0], windowed, atol=1e-3
    )
    table = (np.sqrt(np.arange(4096)) * 255).astype("<u2")
    lut = dicom_factory.create_item(LUTDescriptor=[4096, 0, 14])
    lut.add_new("LUTData", "OW", table.tobytes())
    image = load_mammogram(PIXELS, "MONOCHROME1", VOILUTSequence=[lut], RescaleSlope=1, RescaleIntercept=0)
    np.testing.assert_array_equal(image.array[0], 2**14 - 1 - table[PIXELS])


def test_raw_signal_becomes_attenuation(load_mammogram):
    raw_attributes = {"PresentationIntentType": "FOR PROCESSING", "PixelIntensityRelationship": "LIN"}
    np.testing.assert_allclose(
        load_mammogram(PIXELS, "MONOCHROME1", **raw_attributes).array[0], -np.log(PIXELS / 4095), atol=1e-5
    )


def test_padding_gets_the_minimum_value(load_mammogram):
    image = load_mammogram(np.pad(PIXELS, 1), "MONOCHROME1", PixelPaddingValue=0)
    assert image.array[0, 0, 0] == (4095 - PIXELS).min()


def test_truncated_mammogram_fails_only_its_case(tmp_path, dicom_factory):
    for name in "ab":
        dicom_factory.write_mammogram(tmp_path / f"{name}.dcm", PIXELS)
    (tmp_path / "b.dcm").write_bytes(b"")
    intact_case, failed_case = read_dataset(tmp_path, check=False).cases
    assert load_image(intact_case.image).shape == (20, 30) and "b.dcm" in failed_case.image.problem


def test_inbreast_release_gives_masks_patients_and_subgroups(tmp_path, dicom_factory):
    release_directory = tmp_path / "INbreast Release 1.0"
    for name in ("201_6c613a14b80a8591_MG_R_CC", "202_6c613a14b80a8591_MG_L_ML", "203_f4b2d377f43ba0bd_MG_L_FB"):
        dicom_factory.write_mammogram(release_directory / "AllDICOMs" / f"{name}_ANON.dcm", PIXELS, patient="")
    regions = [
        ("Mass", [(1.5, 2.5), (4.5, 2.5), (4.5, 9.5), (1.5, 9.5)]),
        ("mas ", [(2.5, 3.5), (6.5, 3.5), (6.5, 5.5), (2.5, 5.5)]),
        ("MASS", [(17.5, -9), (40, -9), (40, 1.5), (17.5, 1.5)]),
        ("Calcification", [(10.2, 20.1)]),
        ("Calcification", [(99, 99)]),
    ]
    rois = [{"Name": name, "Point_px": [str(point) for point in points]} for name, points in regions]
    (release_directory / "AllXML").mkdir()
    (release_directory / "AllXML/201.xml").write_bytes(plistlib.dumps({"Images": [{"ROIs": rois}]}))
    (release_directory / "INbreast.csv").write_text("Patient ID;Laterality;File Name;ACR;Bi-Rads\nremoved;R;201;2;4a\n")
    expected = np.zeros(PIXELS.shape)
    expected[2:5, 3:10] = 1
    expected[3:7, 4:6] = 1
    expected[18:, :2] = 1
    for directory in (tmp_path, release_directory, release_directory / "AllDICOMs"):
        first, second, third = read_dataset(directory).cases
        image = load_image(first.image)
        np.testing.assert_array_equal(load_label(first.label, image), expected)
    assert not load_label(second.label, image).any() and first.patient == second.patient != third.patient
    assert first.subgroups == {"laterality": "R", "view": "CC", "density": "2", "birads": "4a"}
    assert image.spacing == (0.07, 0.07)
    calcifications = load_label(read_dataset(release_directory, ["calcifications"]).cases[0].label, image)
    assert np.argwhere(calcifications).tolist() == [[10, 20]]
    with pytest.raises(InputError, match="unknown structure 'GTV'"):
        read_dataset(release_directory, ["GTV"])
