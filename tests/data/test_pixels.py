"""Round trips of pixels and geometry through each file format, and corrupt or oversized files."""

import struct
import zlib

import nibabel
import numpy as np
import PIL.Image
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.spatial.transform import Rotation

from sigmadice.data.cases import ImageSource
from sigmadice.data.formats.nifti import read_nifti
from sigmadice.data.geometry.image import Image
from sigmadice.data.loading import load_image, load_label, write_image
from sigmadice.errors import InputError

NOISE = np.random.default_rng(0).integers(0, 255, (30, 20, 6), np.uint8)


def create_mask_strategy(axis_count):
    return arrays(
        np.uint8,
        array_shapes(min_dims=axis_count, max_dims=axis_count, min_side=2, max_side=7),
        elements=st.integers(0, 2),
    )


def create_triple_strategy(elements):
    return st.tuples(elements, elements, elements)


def save_with_itk(path, array, axis_vectors=None, origin=(0, 0, 0)):
    file = SimpleITK.GetImageFromArray(array.T)
    if axis_vectors is not None:
        file.SetSpacing(np.linalg.norm(axis_vectors, axis=0).tolist())
        file.SetDirection((axis_vectors / np.linalg.norm(axis_vectors, axis=0)).ravel().tolist())
        file.SetOrigin(origin)
    SimpleITK.WriteImage(file, str(path), useCompression=path.stem == "compressed")
    return ImageSource((path,))


def save_nifti(path, array, affine=None):
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4) if affine is None else affine), path)
    return ImageSource((path,))


@pytest.mark.parametrize(
    "name", ["a.nii", "a.nii.gz", "é a.nrrd", "compressed.nrrd", "a.nhdr", "compressed.mha", "é a.mhd"]
)
@given(
    create_mask_strategy(3),
    create_triple_strategy(st.integers(-180, 180)),
    create_triple_strategy(st.sampled_from([-2.5, -0.7, 0.4, 1, 3])),
)
def test_masks_round_trip_on_any_grid(tmp_path_factory, name, mask, angles, signed_spacing):
    directory = tmp_path_factory.mktemp("volume")
    axis_vectors = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * signed_spacing
    source = save_with_itk(directory / name, mask, axis_vectors, (10, -20, 30))
    image = load_image(source)
    np.testing.assert_allclose(image.affine[:3], np.c_[axis_vectors, (10, -20, 30)] * [[-1], [-1], [1]], atol=1e-5)
    write_image(directory / "written.nii.gz", Image(load_label(source, image)[None], image.affine))
    written_image = SimpleITK.ReadImage(str(directory / "written.nii.gz"))
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(written_image).T, mask)
    np.testing.assert_allclose(
        written_image.TransformIndexToPhysicalPoint((1, 1, 1)), axis_vectors.sum(axis=1) + (10, -20, 30), atol=1e-3
    )


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.nii.gz", "a.mha"])
@given(create_mask_strategy(2), st.sampled_from([1, 1000]))
def test_planar_images_round_trip_in_8_and_16_bits(tmp_path_factory, name, mask, scale):
    directory = tmp_path_factory.mktemp("planar")
    stored = mask if scale == 1 else mask.astype(np.uint16) * scale
    source = save_with_itk(directory / name, stored)
    image = load_image(source)
    np.testing.assert_array_equal(load_label(source, image), stored)
    write_image(directory / "written.png", Image(stored[None], image.affine))
    np.testing.assert_array_equal(np.asarray(PIL.Image.open(directory / "written.png")).T, image.array[0])


def test_tiff_stack_is_a_volume(tmp_path):
    np.testing.assert_array_equal(load_image(save_with_itk(tmp_path / "a.tiff", NOISE)).array[0], NOISE)


@pytest.mark.parametrize("mode", ["1", "L", "RGB", "RGBA", "LA", "P"])
def test_mask_of_0_and_255_is_binary_in_any_mode(tmp_path, mode):
    mask = NOISE[..., 0] > 128
    PIL.Image.fromarray(mask.T).convert("L").convert(mode).save(tmp_path / "a.png")
    source = ImageSource((tmp_path / "a.png",))
    np.testing.assert_array_equal(load_label(source, load_image(source)), mask)


def test_one_slice_is_2d_and_a_fourth_axis_is_channels(tmp_path):
    assert load_image(save_nifti(tmp_path / "a.nii", NOISE[..., :1])).shape == (30, 20)
    for array in (NOISE.T, np.stack([NOISE, 255 - NOISE])):
        write_image(tmp_path / "b.nii", Image(array, np.eye(4), in_mm=False))
        written_image = load_image(ImageSource((tmp_path / "b.nii",)))
        np.testing.assert_array_equal(written_image.array, array)
        assert not written_image.in_mm
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(array.T, isVector=True), str(tmp_path / "c.nrrd"))
    np.testing.assert_array_equal(load_image(ImageSource((tmp_path / "c.nrrd",))).array, array)


@given(st.permutations([0, 1, 2]), create_triple_strategy(st.sampled_from([-1, 1])))
def test_label_with_permuted_axes_is_reoriented_to_its_image(tmp_path_factory, order, signs):
    directory = tmp_path_factory.mktemp("reoriented")
    file = nibabel.Nifti1Image(NOISE % 3, np.diag([1, -2, 3, 1]))
    nibabel.save(file, directory / "a.nii")
    nibabel.save(file.as_reoriented(np.c_[order, signs]), directory / "b.nii")
    label = load_label(ImageSource((directory / "b.nii",)), load_image(ImageSource((directory / "a.nii",))))
    np.testing.assert_array_equal(label, NOISE % 3)


@pytest.mark.parametrize(
    ("array", "affine", "cause"),
    [
        (NOISE[1:] % 2, None, "size is 29 x 20 x 6"),
        (NOISE % 2, np.eye(4) + np.eye(4, k=3), "another grid.*origin"),
        (NOISE % 2, np.diag([1, 1, 1.1, 1]), "another grid.*spacing"),
        (NOISE % 2, np.diag([-1, 1, 1, 1]), "another grid.*directions"),
        (NOISE / 300, None, "fractions"),
        (np.where(NOISE > 9, 1, np.nan), None, "NaN"),
        (NOISE + 1, None, "beside 0 and 255"),
        (NOISE.astype(np.int16) - 9, None, "-9"),
    ],
    ids=range(8),
)
def test_invalid_label_is_refused(tmp_path, array, affine, cause):
    image = load_image(save_nifti(tmp_path / "image.nii", NOISE))
    with pytest.raises(InputError, match=f"label.nii: .*{cause}"):
        load_label(save_nifti(tmp_path / "label.nii", array, affine), image)


def test_nan_pixels_are_refused(tmp_path):
    with pytest.raises(InputError, match="a.nii: .* NaN"):
        load_image(save_nifti(tmp_path / "a.nii", np.where(NOISE > 9, 1, np.nan)))


@pytest.mark.parametrize(
    "name", ["a.png", "a.tif", "a.nii", "a.nii.gz", "a.nrrd", "compressed.nrrd", "a.mha", "compressed.mha"]
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_truncated_file_never_gives_wrong_pixels(tmp_path, name):
    array = NOISE[..., 0] if name == "a.png" else NOISE
    source = save_with_itk(tmp_path / name, array)
    content = source.paths[0].read_bytes()
    for size in range(0, len(content), 41):
        source.paths[0].write_bytes(content[:size])
        try:
            np.testing.assert_array_equal(load_image(source).array[0], array, err_msg=f"cut at {size}")
        except InputError as error:
            assert name in str(error) and "\n" not in str(error)


@pytest.mark.parametrize("name", ["a.png", "a.nii.gz"])
def test_corrupt_byte_is_detected(tmp_path, name):
    source = save_with_itk(tmp_path / name, NOISE[..., 0] if name == "a.png" else NOISE)
    content = bytearray(source.paths[0].read_bytes())
    content[-100] ^= 1
    source.paths[0].write_bytes(content)
    with pytest.raises(InputError, match="corrupt"):
        load_image(source)


@pytest.mark.parametrize("axis_length", [9000, 60000])
def test_size_past_the_limit_is_refused_from_the_header(tmp_path, axis_length):
    header = nibabel.Nifti2Header()
    header.set_data_shape((512, 512, axis_length))
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(4))
    chunks = [b"IHDR" + struct.pack(">2I5B", axis_length, axis_length, 8, 0, 0, 0, 0), b"IDAT"]
    encoded_chunks = [
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    ]
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encoded_chunks))
    (tmp_path / "a.mha").write_text(
        f"NDims = 3\nDimSize = 512 512 {axis_length}\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    )
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="past the limit"):
            load_image(ImageSource((path,)))


def test_qform_is_used_if_the_sform_is_empty(tmp_path):
    nifti_image = nibabel.Nifti1Image(np.zeros((4, 5, 6), np.int16), None)
    nifti_image.header.set_qform(np.diag([1, 2, 3, 1]), code=1)
    nifti_image.header["sform_code"] = 1
    nibabel.save(nifti_image, tmp_path / "a.nii")
    np.testing.assert_array_equal(read_nifti(tmp_path / "a.nii").affine, np.diag([1, 2, 3, 1]))
