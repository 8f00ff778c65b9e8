"""Less common encodings of lookup tables, spacing and volumes, against values computed from PS3.3."""

import numpy as np
import pytest
from pydicom import uid

from sigmadice.data.layouts import read_dataset
from sigmadice.data.loading import load_image
from sigmadice.errors import InputError

PIXELS = np.random.default_rng(0).integers(0, 4096, (6, 8)).astype(np.uint16)
AXIAL_ORIENTATION = [1, 0, 0, 0, 1, 0]


@pytest.fixture
def write_image(tmp_path, dicom_factory):
    def write(sop_class, name="a.dcm", pixels=PIXELS, photometric="MONOCHROME2", implicit_vr=False, **attributes):
        dataset = dicom_factory.create_instance(sop_class, SeriesInstanceUID="1.2")
        dataset.set_pixel_data(pixels, photometric, 12)
        dataset.update(attributes)
        if implicit_vr:
            dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
        dicom_factory.save_dataset(dataset, tmp_path / name)

    return write


@pytest.fixture
def create_lut(dicom_factory):
    def create(descriptor, data):
        lut = dicom_factory.create_item()
        lut.add_new("LUTDescriptor", "US", descriptor)
        lut.add_new("LUTData", "OW" if isinstance(data, bytes) else "US", data)
        return lut

    return create


def load_single_image(directory):
    (case,) = read_dataset(directory).cases
    return load_image(case.image)


def assert_values(directory, expected):
    np.testing.assert_allclose(load_single_image(directory).array.T.squeeze(), expected, atol=1e-3)


def create_slice_geometry(z):
    return {"ImagePositionPatient": [0, 0, z], "ImageOrientationPatient": AXIAL_ORIENTATION, "PixelSpacing": [1, 1]}


def test_inverted_slices_with_different_rescales_keep_equal_values_equal(tmp_path, write_image):
    for slope in (1, 2):
        attributes = {"Modality": "MR", "RescaleSlope": slope, **create_slice_geometry(slope)}
        write_image(uid.MRImageStorage, f"{slope}.dcm", PIXELS // 2 * (2 // slope), "MONOCHROME1", **attributes)
    assert_values(tmp_path, [2 * 4095 - PIXELS // 2 * 2] * 2)


def test_first_mapped_value_is_signed_where_the_lut_input_is(tmp_path, write_image, create_lut):
    table = np.arange(4096, dtype="<u2")[::-1]
    lut = create_lut([4096, 2**16 - 1024, 12], table.tobytes())
    attributes = {"Modality": "CR", "RescaleSlope": 1, "RescaleIntercept": -1024, "VOILUTSequence": [lut]}
    write_image(uid.ComputedRadiographyImageStorage, implicit_vr=True, **attributes)
    assert_values(tmp_path, table[PIXELS])


def test_8_bit_lut_entries_are_unpacked_from_words(tmp_path, write_image, create_lut):
    table = (np.arange(4096) % 251).astype(np.uint8)
    lut = create_lut([4096, 0, 8], table.view("<u2").tolist())
    write_image(uid.ComputedRadiographyImageStorage, Modality="CR", ModalityLUTSequence=[lut])
    assert_values(tmp_path, table[PIXELS])


def test_8_bit_palette_has_more_than_256_entries(tmp_path, write_image):
    palette = np.random.default_rng(1).integers(0, 256, (4096, 3)).astype(np.uint8)
    attributes = {}
    for colour, table in zip(("Red", "Green", "Blue"), palette.T, strict=True):
        attributes[f"{colour}PaletteColorLookupTableDescriptor"] = [4096, 0, 8]
        attributes[f"{colour}PaletteColorLookupTableData"] = table.tobytes()
    write_image(uid.UltrasoundImageStorage, photometric="PALETTE COLOR", Modality="US", **attributes)
    assert_values(tmp_path, palette[PIXELS])


def test_angiogram_window_applies_to_stored_values(tmp_path, write_image, create_lut):
    to_beam_intensity = create_lut([4096, 0, 16], np.exp(np.arange(4096) / 400).astype("<u2").tobytes())
    attributes = {"Modality": "XA", "PixelIntensityRelationship": "LOG", "WindowCenter": 2048, "WindowWidth": 4096}
    write_image(uid.XRayAngiographicImageStorage, ModalityLUTSequence=[to_beam_intensity], **attributes)
    assert_values(tmp_path, PIXELS)


def test_enhanced_projection_has_its_window_and_spacing_in_functional_groups(tmp_path, dicom_factory, write_image):
    groups = dicom_factory.create_item(
        FrameVOILUTSequence=[dicom_factory.create_item(WindowCenter=2000, WindowWidth=2000)],
        FramePixelDataPropertiesSequence=[dicom_factory.create_item(ImagerPixelSpacing=[0.4, 0.4])],
        ProjectionPixelCalibrationSequence=[dicom_factory.create_item(ObjectPixelSpacingInCenterOfBeam=[0.25, 0.25])],
    )
    write_image(uid.EnhancedXAImageStorage, Modality="XA", SharedFunctionalGroupsSequence=[groups])
    assert_values(tmp_path, np.clip((PIXELS - 1000.0) / 1999, 0, 1) * 4095)
    assert load_single_image(tmp_path).spacing == (0.25, 0.25)


def test_rounded_detector_spacing_is_corrected_for_magnification(tmp_path, write_image):
    spacings = {"ImagerPixelSpacing": [0.094091, 0.094091], "PixelSpacing": [0.0941, 0.0941]}
    sop_class = uid.DigitalMammographyXRayImageStorageForPresentation
    write_image(sop_class, Modality="MG", EstimatedRadiographicMagnificationFactor=1.8, **spacings)
    assert load_single_image(tmp_path).spacing == pytest.approx((0.094091 / 1.8,) * 2)


def test_uncalibrated_ultrasound_region_gives_no_spacing(tmp_path, dicom_factory, write_image):
    region = dicom_factory.create_item(
        PhysicalUnitsXDirection=3, PhysicalUnitsYDirection=3, PhysicalDeltaX=0, PhysicalDeltaY=0
    )
    write_image(uid.UltrasoundImageStorage, Modality="US", SequenceOfUltrasoundRegions=[region])
    assert not load_single_image(tmp_path).in_mm


@pytest.mark.parametrize("modality", ["MG", "XA"])
def test_reconstructed_slices_of_a_projection_modality_form_a_volume(tmp_path, write_image, modality):
    for z in range(3):
        write_image(uid.CTImageStorage, f"{z}.dcm", Modality=modality, **create_slice_geometry(z))
    assert_values(tmp_path, [PIXELS] * 3)


@pytest.mark.parametrize(
    ("part_numbers", "first_positions", "message"),
    [((2, 3), (2, 4), "concatenation has 3 files, but 1"), ((1, 2), (0, 0), "two images at one position")],
)
def test_concatenation_is_checked_as_one_object(
    tmp_path, dicom_factory, write_image, part_numbers, first_positions, message
):
    for part_number, first_z in zip(part_numbers, first_positions, strict=True):
        frame_groups = [
            dicom_factory.create_item(PlanePositionSequence=[dicom_factory.create_item(ImagePositionPatient=[0, 0, z])])
            for z in (first_z, first_z + 1)
        ]
        write_image(
            uid.EnhancedMRImageStorage,
            f"{part_number}.dcm",
            np.stack([PIXELS, PIXELS]),
            ConcatenationUID="1.3",
            InConcatenationNumber=part_number,
            PerFrameFunctionalGroupsSequence=frame_groups,
            **create_slice_geometry(first_z),
        )
    with pytest.raises(InputError, match=message):
        load_single_image(tmp_path)


@pytest.mark.parametrize(
    ("sop_class", "image_type"),
    [(uid.NuclearMedicineImageStorage, "RECON TOMO"), (uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage, "")],
)
def test_frames_follow_a_top_level_position(tmp_path, write_image, sop_class, image_type):
    frames = np.stack([PIXELS, PIXELS // 2, PIXELS // 3])
    attributes = {"ImageType": ["ORIGINAL", "PRIMARY", image_type], "SpacingBetweenSlices": 4}
    write_image(sop_class, pixels=frames, **attributes, **create_slice_geometry(10))
    assert_values(tmp_path, frames)
    assert load_single_image(tmp_path).affine[2].tolist() == [0, 0, 4, 10]


def test_rounded_direction_cosines_do_not_scale_the_spacing(tmp_path, write_image):
    geometry = create_slice_geometry(0) | {"ImageOrientationPatient": [1, 0, 0, 0, 0.7, 0.7]}
    write_image(uid.CTImageStorage, **geometry)
    np.testing.assert_allclose(np.linalg.norm(load_single_image(tmp_path).affine[:3, :2], axis=0), 1)


def test_studies_without_study_elements_have_distinct_names(tmp_path, write_image):
    names = set()
    for study_uid in ("1.1", "1.2"):
        write_image(uid.CTImageStorage, StudyInstanceUID=study_uid, SeriesDate="", **create_slice_geometry(0))
        names.add(read_dataset(tmp_path).cases[0].name)
    assert len(names) == 2
