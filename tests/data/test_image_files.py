"""Bit depths, data types, units, orientations and geometry of image files."""

from dataclasses import replace

import imagecodecs
import nibabel
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import SimpleITK
import tifffile

from sigmadice.data.cases import ImageSource
from sigmadice.data.geometry.image import RAS_TO_LPS, Image
from sigmadice.data.loading import load_image, load_label, write_image
from sigmadice.errors import InputError

NOISE_16_BIT = np.random.default_rng(0).integers(0, 2**16, (5, 7, 3), np.uint16)
NOISE_8_BIT = (NOISE_16_BIT >> 8).astype(np.uint8)


def read_image(path):
    return load_image(ImageSource((path,)))


def save_nrrd(path, fields, array=NOISE_8_BIT):
    sizes = " ".join(map(str, array.shape))
    header = f"NRRD0004\ntype: uchar\ndimension: {array.ndim}\nsizes: {sizes}\nencoding: raw\n{fields}\n\n"
    path.write_bytes(header.encode() + array.tobytes("F"))
    return path


def test_16_bit_colour_png_and_12_bit_jpeg_keep_their_depth(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(NOISE_16_BIT))
    np.testing.assert_array_equal(read_image(tmp_path / "a.png").array, NOISE_16_BIT.T)
    constant = np.full((8, 16), 3000, np.uint16)
    (tmp_path / "a.jpg").write_bytes(imagecodecs.jpeg8_encode(constant, level=100, bitspersample=12))
    np.testing.assert_array_equal(read_image(tmp_path / "a.jpg").array[0], constant.T)


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (NOISE_16_BIT, {"photometric": "rgb", "compression": "lzw"}, NOISE_16_BIT.T),
        (np.moveaxis(NOISE_16_BIT, 2, 0), {"photometric": "rgb", "planarconfig": "separate"}, NOISE_16_BIT.T),
        (NOISE_16_BIT[..., 0] / 7, {"compression": "zstd"}, NOISE_16_BIT.T[:1] / 7),
        (NOISE_16_BIT[..., 0].astype(np.int16), {"byteorder": ">"}, NOISE_16_BIT.T[:1].astype(np.int16)),
        (NOISE_8_BIT[..., 0].astype(np.int8), {}, NOISE_8_BIT.T[:1].astype(np.int8)),
        (NOISE_16_BIT[..., 0] * np.uint32(2**16), {"bigtiff": True}, NOISE_16_BIT.T[:1] * 2.0**16),
        (NOISE_16_BIT[..., 0] >> 4, {"bitspersample": 12}, NOISE_16_BIT.T[:1] >> 4),
        (NOISE_16_BIT[..., 0], {"photometric": "miniswhite"}, 65535 - NOISE_16_BIT.T[:1]),
        (NOISE_16_BIT, {"imagej": True, "metadata": {"axes": "CYX"}}, NOISE_16_BIT.transpose(0, 2, 1)),
        (NOISE_16_BIT, {"imagej": True, "metadata": {"axes": "ZYX"}}, NOISE_16_BIT.T[None]),
    ],
    ids=range(10),
)
def test_tiff_samples_keep_their_values_and_axes(tmp_path, stored, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    np.testing.assert_allclose(read_image(tmp_path / "a.tif").array, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"resolution": (300, 300), "resolutionunit": "inch"}, None),
        ({"resolution": (28.35, 28.35), "resolutionunit": "centimeter"}, None),
        ({"resolution": (100, 50), "resolutionunit": "centimeter"}, (0.1, 0.2)),
        ({"resolution": (2, 4), "imagej": True, "metadata": {"unit": "micron"}}, (0.0005, 0.00025)),
        ({"ome": True, "metadata": {"PhysicalSizeX": 30, "PhysicalSizeY": 40}}, (0.03, 0.04)),
    ],
)
def test_tiff_has_a_spacing_only_in_physical_units(tmp_path, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", NOISE_16_BIT[..., 0], **options)
    image = read_image(tmp_path / "a.tif")
    assert (image.spacing if image.in_mm else None) == pytest.approx(expected)


def test_missing_codec_is_not_called_corruption(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", NOISE_8_BIT)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        file.pages.first.tags["Compression"].overwrite(34661)
    (tmp_path / "a.nrrd").write_text("NRRD0004\ntype: uchar\ndimension: 2\nsizes: 2 2\nencoding: bzip2\n\n")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="no codec"):
            read_image(path)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, name, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    PIL.Image.fromarray(NOISE_8_BIT).save(tmp_path / name, exif=exif)
    with PIL.Image.open(tmp_path / name) as file:
        expected = np.asarray(PIL.ImageOps.exif_transpose(file))
    np.testing.assert_array_equal(read_image(tmp_path / name).array, expected.T)


def test_nifti_data_types_scaling_and_units_are_applied(tmp_path):
    path = tmp_path / "a.nii"
    nibabel.save(nibabel.Nifti1Image(NOISE_8_BIT.view([(name, "u1") for name in "RGB"]), np.eye(4)), path)
    np.testing.assert_array_equal(read_image(path).array, np.moveaxis(NOISE_8_BIT, 2, 0))
    file = nibabel.Nifti1Image(-NOISE_16_BIT.astype(np.int64), np.diag([0.002, 0.002, 0.003, 1]), dtype=np.int64)
    file.header.set_slope_inter(0.5, 10)
    file.header.set_xyzt_units("meter", "sec")
    nibabel.save(file, path)
    image = read_image(path)
    np.testing.assert_array_equal(image.array[0], 10 - NOISE_16_BIT / 2)
    write_image(path, image)
    assert SimpleITK.ReadImage(path).GetSpacing() == pytest.approx((2, 2, 3))


@pytest.mark.parametrize("name", ["a.nii", "a.nrrd"])
def test_complex_voxels_are_refused(tmp_path, name):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(NOISE_16_BIT.astype(np.complex64)), tmp_path / name)
    with pytest.raises(InputError, match="data type is complex"):
        read_image(tmp_path / name)


@pytest.mark.parametrize(
    ("space", "signs"), [("RAS", (1, 1, 1)), ("left-anterior-superior", (-1, 1, 1)), ("LPS", (-1, -1, 1))]
)
@pytest.mark.parametrize("channel_axis", [None, 0, 3])
def test_nrrd_is_converted_to_ras_millimetres_with_channels_first(tmp_path, space, signs, channel_axis):
    directions = ["(1,0,0)", "(0,2,0)", "(0,0,3)"]
    kinds = ["domain"] * 3
    array = NOISE_8_BIT
    if channel_axis is not None:
        directions.insert(channel_axis, "none")
        kinds.insert(channel_axis, "list")
        array = np.stack([NOISE_8_BIT, ~NOISE_8_BIT], channel_axis)
    fields = f"space: {space}\nspace directions: {' '.join(directions)}\nkinds: {' '.join(kinds)}\n"
    image = read_image(
        save_nrrd(tmp_path / "a.nrrd", f'{fields}space origin: (4,5,6)\nspace units: "cm" "cm" "cm"', array)
    )
    np.testing.assert_allclose(image.affine[:3], 10 * np.c_[np.diag([1, 2, 3]), (4, 5, 6)] * np.c_[list(signs)])
    np.testing.assert_array_equal(image.array, [NOISE_8_BIT] if channel_axis is None else [NOISE_8_BIT, ~NOISE_8_BIT])


def test_nrrd_space_with_time_is_converted(tmp_path):
    fields = "space: RAST\nspace directions: (1,0,0,0) (0,2,0,0) (0,0,3,0) (0,0,0,1)\nspace origin: (4,5,6,0)"
    image = read_image(save_nrrd(tmp_path / "a.nrrd", fields, np.stack([NOISE_8_BIT, ~NOISE_8_BIT], 3)))
    np.testing.assert_allclose(image.affine[:3], np.c_[np.diag([1, 2, 3]), (4, 5, 6)])


@pytest.mark.parametrize(("qform_code", "sform_code"), [(1, 2), (1, 1), (0, 2), (1, 0), (0, 0)])
def test_itk_labels_and_written_maps_lie_on_the_image_for_any_form_codes(tmp_path, qform_code, sform_code):
    file = nibabel.Nifti1Image(NOISE_8_BIT, None)
    # The forms differ by a flip over the same extent, so a label matched to the wrong one would be mirrored.
    file.header.set_qform(nibabel.affines.from_matvec(np.diag([-2, 2, 3]), (8, 0, 0)), code=qform_code)
    file.header.set_sform(np.diag([2, 2, 3, 1]), code=sform_code)
    nibabel.save(file, tmp_path / "image.nii")
    itk_image = SimpleITK.ReadImage(tmp_path / "image.nii")
    SimpleITK.WriteImage(itk_image > 127, tmp_path / "label.nii")
    image = read_image(tmp_path / "image.nii")
    label = load_label(ImageSource((tmp_path / "label.nii",)), image)
    np.testing.assert_array_equal(label, NOISE_8_BIT > 127)
    write_image(tmp_path / "map.nii", replace(image, array=label[None]))
    assert SimpleITK.ReadImage(tmp_path / "map.nii").IsSameImageGeometryAs(itk_image)
    np.testing.assert_allclose(nibabel.load(tmp_path / "map.nii").affine, nibabel.load(tmp_path / "image.nii").affine)


@pytest.mark.parametrize("degrees", [0.5, 15])
def test_sheared_volume_has_no_qform(tmp_path, degrees):
    affine = RAS_TO_LPS.copy()
    affine[1, 2] = np.tan(np.radians(degrees))
    write_image(tmp_path / "a.nii", Image(NOISE_8_BIT[None], affine))
    file = nibabel.load(tmp_path / "a.nii")
    np.testing.assert_allclose(file.affine, affine, atol=1e-6)
    assert file.header["qform_code"] == 0
    with pytest.raises(RuntimeError, match="orthonormal"):
        SimpleITK.ReadImage(tmp_path / "a.nii")


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2, 0), (0, 2, 1)])
def test_single_slice_keeps_its_position_in_itk(tmp_path, axes):
    affine = nibabel.affines.from_matvec(np.eye(3)[:, axes] * (1, 2, 5), (10, 20, 30))
    write_image(tmp_path / "a.nii", Image(NOISE_8_BIT[None, ..., 0], RAS_TO_LPS @ affine))
    write_image(tmp_path / "b.nii", read_image(tmp_path / "a.nii"))
    position = SimpleITK.ReadImage(tmp_path / "b.nii").TransformIndexToPhysicalPoint((3, 4, 0))
    assert position == pytest.approx(nibabel.affines.apply_affine(affine, (3, 4, 0)), abs=1e-4)
