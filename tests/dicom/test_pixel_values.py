"""Stored values, their transforms and the spacing of planar images, against values computed from the standard."""

import shutil
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
import SimpleITK
from pydicom import uid
from pydicom.data import get_testdata_file
from pydicom.encaps import encapsulate

from sigmadice.data.cases import ImageSource
from sigmadice.data.loading import load_image
from sigmadice.errors import InputError

PIXELS = np.random.default_rng(0).integers(1, 4095, (33, 35)).astype(np.uint16)
COLOURS = np.random.default_rng(1).integers(0, 256, (33, 35, 3)).astype(np.uint8)
GEOMETRY = {"ImagePositionPatient": [0, 0, 0], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "PixelSpacing": [1, 1]}
ENCODERS = {
    uid.JPEGLosslessSV1: lambda pixels, bits: imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=bits),
    uid.JPEGLossless: lambda pixels, bits: imagecodecs.jpeg8_encode(
        pixels, lossless=True, predictor=4, bitspersample=bits
    ),
    uid.JPEGLSLossless: lambda pixels, bits: imagecodecs.jpegls_encode(pixels),
    uid.JPEG2000Lossless: lambda pixels, bits: imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", reversible=True),
    uid.HTJ2KLossless: lambda pixels, bits: imagecodecs.htj2k_encode(pixels, reversible=True),
}


@pytest.fixture
def load_instance(tmp_path, dicom_factory):
    def load(pixels=PIXELS, photometric="MONOCHROME2", bits=12, syntax=None, codestream=None, **attributes):
        dataset = dicom_factory.create_instance(uid.MRImageStorage, Modality="MR")
        dataset.set_pixel_data(pixels, photometric, bits)
        dataset.update(attributes)
        if "FloatPixelData" in dataset:
            del dataset.PixelData, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation
        if codestream:
            dataset.PixelData = encapsulate([bytes(codestream)])
            dataset["PixelData"].VR = "OB"
        if syntax == uid.RLELossless:
            dataset.compress(syntax)
        elif syntax:
            dataset.file_meta.TransferSyntaxUID = syntax
        return load_image(ImageSource((dicom_factory.save_dataset(dataset, tmp_path / "a.dcm"),)))

    return load


def assert_values(image, expected):
    np.testing.assert_allclose(image.array.T.squeeze(), expected, rtol=1e-6)


@pytest.mark.parametrize("syntax", [*ENCODERS, uid.RLELossless, uid.DeflatedExplicitVRLittleEndian])
@pytest.mark.parametrize("is_signed", [False, True])
def test_lossless_syntaxes_restore_stored_values(load_instance, syntax, is_signed):
    pixels = PIXELS.astype(np.int16) - 2000 if is_signed else PIXELS
    samples = pixels if syntax in uid.JPEG2000TransferSyntaxes else pixels.view(np.uint16)
    codestream = ENCODERS[syntax](samples, 16) if syntax in ENCODERS else None
    assert_values(load_instance(pixels, bits=16, syntax=syntax, codestream=codestream, **GEOMETRY), pixels)


@pytest.mark.parametrize("name", ["JPGExtended.dcm", "SC_rgb_dcmtk_+eb+cy+s2.dcm", "SC_rgb_gdcm_KY.dcm"])
def test_lossy_syntaxes_match_itk(name, tmp_path):
    path = shutil.copy(get_testdata_file(name, download=False), tmp_path / "a.dcm")
    expected = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)).squeeze()
    # Conformant inverse DCTs and colour conversions each round by one level.
    np.testing.assert_allclose(load_image(ImageSource((path,))).array.T.squeeze(), expected, atol=3)


def test_missing_codec_is_distinguished_from_truncation(load_instance):
    with pytest.raises(InputError, match="no codec for transfer syntax 'MPEG2") as error:
        load_instance(syntax=uid.MPEG2MPML, codestream=b"1234")
    assert "corrupt" not in str(error.value)
    with pytest.raises(InputError, match="truncated"):
        load_instance(syntax=uid.JPEGLosslessSV1, codestream=ENCODERS[uid.JPEGLosslessSV1](PIXELS, 12)[:900])


def test_directory_named_dl_does_not_break_import(tmp_path):
    (tmp_path / "dl").mkdir()
    assert subprocess.run([sys.executable, "-m", "sigmadice.dicom.read.decoding"], cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("high_bit", [11, 13, 15])
@pytest.mark.parametrize("is_signed", [False, True])
def test_bits_outside_bits_stored_are_ignored(load_instance, high_bit, is_signed):
    expected = PIXELS.astype(int) - (2048 if is_signed else 0)
    offset = high_bit - 11
    unused_bits = 0xFFFF ^ (0xFFF << offset)
    words = ((expected & 0xFFF) << offset) | unused_bits
    attributes = {"PixelData": words.astype("<u2").tobytes(), "PixelRepresentation": int(is_signed)}
    assert_values(load_instance(HighBit=high_bit, **attributes), expected)


def test_1_bit_32_bit_and_float_pixels_are_decoded(load_instance):
    bits = np.packbits(PIXELS > 2000, bitorder="little").tobytes()
    assert_values(load_instance(BitsAllocated=1, BitsStored=1, HighBit=0, PixelData=bits), PIXELS > 2000)
    integers = PIXELS.astype("<u4") * 1000
    assert_values(load_instance(BitsAllocated=32, BitsStored=32, HighBit=31, PixelData=integers.tobytes()), integers)
    floats = PIXELS.astype("<f4") / 7
    assert_values(load_instance(BitsAllocated=32, FloatPixelData=floats.tobytes(), **GEOMETRY), floats)


@pytest.mark.parametrize("geometry", [{}, GEOMETRY])
@pytest.mark.parametrize("bit_count", [8, 12, 16])
def test_modality_lut_is_applied_and_clamped(load_instance, dicom_factory, geometry, bit_count):
    table = (np.sqrt(np.arange(3000)) * 4).astype("u1" if bit_count == 8 else "<u2")
    item = dicom_factory.create_item(LUTDescriptor=[3000, 100, bit_count])
    item.add_new("LUTData", "OW", table.tobytes())
    assert_values(load_instance(ModalityLUTSequence=[item], **geometry), table[PIXELS.clip(100, 3099) - 100])


def test_real_world_value_mappings_apply_to_their_ranges_unless_rescaled(load_instance, dicom_factory):
    def build_mapping(first, last, slope):
        item = dicom_factory.create_item(RealWorldValueSlope=slope, RealWorldValueIntercept=1)
        item.add_new("RealWorldValueFirstValueMapped", "US", first)
        item.add_new("RealWorldValueLastValueMapped", "US", last)
        return item

    mappings = [build_mapping(0, 999, 0.5), build_mapping(1000, 4095, 2)]
    image = load_instance(RealWorldValueMappingSequence=mappings, **GEOMETRY)
    assert_values(image, PIXELS * np.where(PIXELS < 1000, 0.5, 2) + 1)
    assert_values(load_instance(RealWorldValueMappingSequence=mappings, RescaleSlope=3, **GEOMETRY), PIXELS * 3)
    with pytest.raises(InputError, match="units are ambiguous"):
        load_instance(RealWorldValueMappingSequence=[*mappings, build_mapping(0, 4095, 3)])


@pytest.mark.parametrize("geometry", [{}, GEOMETRY])
def test_inversion_applies_once_and_not_to_physical_quantities(load_instance, geometry):
    for photometric, shape in (("MONOCHROME1", ""), ("MONOCHROME1", "INVERSE"), ("MONOCHROME2", "INVERSE")):
        assert_values(load_instance(4095 - PIXELS, photometric, PresentationLUTShape=shape, **geometry), PIXELS)
    assert_values(load_instance(PIXELS, "MONOCHROME1", Modality="PT", **geometry), PIXELS)


@pytest.mark.parametrize("geometry", [{}, GEOMETRY])
def test_palette_and_ybr_become_rgb(load_instance, geometry):
    palette = np.random.default_rng(2).integers(0, 2**16, (256, 3)).astype("<u2")
    attributes = {}
    for colour, table in zip(("Red", "Green", "Blue"), palette.T, strict=True):
        attributes[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        attributes[f"{colour}PaletteColorLookupTableData"] = table.tobytes()
    indices = COLOURS[..., 0].copy()
    assert_values(load_instance(indices, "PALETTE COLOR", 8, **attributes, **geometry), palette[indices])
    matrix = np.array([[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]])
    ybr = np.rint(COLOURS @ matrix.T + (0, 128, 128)).clip(0, 255).astype(np.uint8)
    np.testing.assert_allclose(load_instance(ybr, "YBR_FULL", 8, **geometry).array.T, COLOURS, atol=2)


def test_bright_padding_is_darkened_but_enclosed_tissue_is_not(load_instance):
    pixels = np.pad(PIXELS, 1, constant_values=4095)
    pixels[10, 10] = 4095
    expected = np.pad(pixels[1:-1, 1:-1], 1, constant_values=pixels.min())
    assert_values(load_instance(pixels, Modality="CT", PixelPaddingValue=4095, **GEOMETRY), expected)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"EstimatedRadiographicMagnificationFactor": 2}, (0.1, 0.05)),
        ({"DistanceSourceToDetector": 600, "DistanceSourceToPatient": 300}, (0.1, 0.05)),
        ({"EstimatedRadiographicMagnificationFactor": 2, "PixelSpacing": [0.1, 0.2]}, (0.1, 0.05)),
        ({"EstimatedRadiographicMagnificationFactor": 2, "PixelSpacing": [0.08, 0.16]}, (0.16, 0.08)),
        ({"DistanceSourceToDetector": 600, "DistanceSourceToPatient": 0}, (0.2, 0.1)),
    ],
)
def test_magnification_is_corrected_once(load_instance, attributes, expected):
    assert load_instance(Modality="MG", ImagerPixelSpacing=[0.1, 0.2], **attributes).spacing == pytest.approx(expected)


def test_ultrasound_spacing_comes_from_its_tissue_region(load_instance, dicom_factory):
    def build_region(x_units, delta_x):
        units = {"PhysicalUnitsXDirection": x_units, "PhysicalUnitsYDirection": 3}
        return dicom_factory.create_item(PhysicalDeltaX=delta_x, PhysicalDeltaY=0.03, **units)

    regions = [build_region(4, 0.5), build_region(3, 0.02)]
    assert load_instance(Modality="US", SequenceOfUltrasoundRegions=regions).spacing == pytest.approx((0.2, 0.3))
    assert not load_instance(Modality="US", SequenceOfUltrasoundRegions=[*regions, build_region(3, 0.01)]).in_mm
