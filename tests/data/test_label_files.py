"""Names, layers, colours, alpha channels and marks in label files."""

from dataclasses import replace

import nibabel
import numpy as np
import PIL.Image
import pytest
import SimpleITK
import tifffile

from sigmadice.data.cases import ImageSource
from sigmadice.data.formats.provenance import is_prediction_file
from sigmadice.data.formats.segments import read_segment_names
from sigmadice.data.geometry.image import RAS_TO_LPS, Image
from sigmadice.data.layouts import read_dataset
from sigmadice.data.loading import load_label, write_image
from sigmadice.data.scans import load_scan
from sigmadice.errors import InputError

MASK = np.zeros((6, 9), bool)
MASK[1:3, 2:7] = True
PLANAR_IMAGE = Image(np.zeros((1, 9, 6), np.float32), np.eye(4), in_mm=False)
VOLUME = Image(np.zeros((1, 6, 7, 8), np.float32), RAS_TO_LPS)
LAYERS = np.zeros((6, 7, 8, 2), np.uint8)
LAYERS[1:5, 2:6, 3:7, 0] = 4
LAYERS[2:4, 3:5, 4:5, 1] = 1
SEGMENTS = [{"Name": "liver", "Layer": 0, "LabelValue": 4}, {"Name": "Läsion", "Layer": 1, "LabelValue": 1}]
RED = (255, 0, 0)
GREEN = (0, 255, 0)
BLACK = (0, 0, 0)
WHITE = (255, 255, 255)


def save_segmentation(path, segments, crop=np.s_[:, :, :], layers=LAYERS):
    file = SimpleITK.GetImageFromArray(layers.transpose(2, 1, 0, 3), isVector=True)[crop]
    for index, fields in enumerate(segments):
        for key, value in fields.items():
            file.SetMetaData(f"Segment{index}_{key}", str(value))
    SimpleITK.WriteImage(file, path)
    return ImageSource((path,))


def load_labels(directory, label_images):
    for name in ("images", "labels"):
        (directory / name).mkdir()
    for index, label_image in enumerate(label_images):
        noise = np.random.default_rng(index).integers(0, 255, MASK.shape, np.uint8)
        PIL.Image.fromarray(noise).save(directory / f"images/case{index}.png")
        label_image.save(directory / f"labels/case{index}.png")
    data_set = read_dataset(directory)
    return list(data_set.class_names.values()), [load_scan(case).label.T for case in data_set.cases]


def build_palette_image(indices, colours):
    label_image = PIL.Image.fromarray(indices.astype(np.uint8))
    label_image.putpalette([value for colour in colours for value in colour])
    return label_image


@pytest.mark.parametrize("crop", [np.s_[:, :, :], np.s_[1:5, 2:6, 3:7], np.s_[4:0:-1, 2:6, 3:7]])
@pytest.mark.parametrize("segments", [SEGMENTS, [{"Name": "liver"}, {"Name": "Läsion"}]])
def test_slicer_layers_are_selected_by_name_on_the_image_grid(tmp_path, crop, segments):
    source = save_segmentation(tmp_path / "a.seg.nrrd", segments, crop)
    assert read_segment_names(source.paths[0]) == ("liver", "Läsion")
    label = load_label(replace(source, structures=("Läsion", "spleen?", "Liver"), overlap="first"), VOLUME)
    np.testing.assert_array_equal(label, np.where(LAYERS[..., 1], 1, 3 * (LAYERS[..., 0] > 0)))
    with pytest.raises(InputError, match="share 4 voxels"):
        load_label(source, VOLUME)


def test_slicer_segment_on_one_slice_keeps_its_position(tmp_path):
    source = save_segmentation(tmp_path / "a.seg.nrrd", SEGMENTS, np.s_[:, :, 4:5])
    np.testing.assert_array_equal(load_label(replace(source, structures=("Läsion",)), VOLUME), LAYERS[..., 1])


def test_slicer_voxels_without_a_segment_or_outside_the_image_are_refused(tmp_path):
    with pytest.raises(InputError, match="stored value 1"):
        load_label(save_segmentation(tmp_path / "a.seg.nrrd", SEGMENTS[:1]), VOLUME)
    with pytest.raises(InputError, match="outside"):
        load_label(save_segmentation(tmp_path / "a.seg.nrrd", SEGMENTS), Image(VOLUME.array[:, :3], RAS_TO_LPS))


def test_nifti_label_table_names_its_values(tmp_path):
    file = nibabel.Nifti1Image(LAYERS[..., 0], RAS_TO_LPS)
    table = '<LabelTable><Label Key="1"><![CDATA[spleen]]></Label><Label Key="4">liver</Label></LabelTable>'
    file.header.extensions.append(nibabel.nifti1.Nifti1Extension(0, f"<CaretExtension>{table}".encode()))
    nibabel.save(file, tmp_path / "a.nii.gz")
    label = load_label(ImageSource((tmp_path / "a.nii.gz",), structures=("spleen", "liver")), VOLUME)
    np.testing.assert_array_equal(label, LAYERS[..., 0] // 2)


@pytest.mark.parametrize("mode", ["RGB", "P"])
def test_one_colour_is_one_class_in_every_file(tmp_path, mode):
    palettes = [(MASK, [BLACK, RED]), (~MASK, [GREEN, BLACK]), (MASK * 0, [BLACK])]
    names, labels = load_labels(tmp_path, [build_palette_image(*palette).convert(mode) for palette in palettes])
    assert names == ["#00ff00", "#ff0000"]
    np.testing.assert_array_equal(labels, [MASK * 2, MASK, MASK * 0])


@pytest.mark.parametrize(
    ("palettes", "expected"),
    [
        ([(MASK * 2, [BLACK, RED, GREEN]), (MASK, [BLACK, RED, GREEN])], [2, 1]),
        ([(~MASK, [WHITE, BLACK]), (MASK, [BLACK, WHITE])], [1, 1]),
        ([(MASK, [WHITE, BLACK]), (MASK * 0, [WHITE, BLACK])], [1, 0]),
        ([(~MASK, [(2,) * 3, BLACK]), (MASK, [BLACK, (1,) * 3])], [2, 1]),
    ],
    ids=["shared palette", "optimised mask", "white background", "optimised class numbers"],
)
def test_palette_gives_class_numbers(tmp_path, palettes, expected):
    names, labels = load_labels(tmp_path, [build_palette_image(*palette) for palette in palettes])
    assert not names
    np.testing.assert_array_equal(labels, [MASK * value for value in expected])


def test_white_border_is_the_background_of_a_black_class(tmp_path):
    indices = MASK + 2 * np.roll(MASK, 2, axis=0)
    names, labels = load_labels(tmp_path, [build_palette_image(indices, [WHITE, BLACK, RED]).convert("RGB")])
    assert names == ["#000000", "#ff0000"]
    np.testing.assert_array_equal(labels, [indices])


@pytest.mark.parametrize(("mode", "colour_key"), [("L", 255), ("RGB", WHITE)])
def test_png_colour_key_is_background_or_is_refused(tmp_path, mode, colour_key):
    source = ImageSource((tmp_path / "a.png",))
    PIL.Image.fromarray(~MASK).convert(mode).save(source.paths[0], transparency=colour_key)
    np.testing.assert_array_equal(load_label(source, PLANAR_IMAGE).T, MASK)
    PIL.Image.fromarray(MASK).convert(mode).save(source.paths[0], transparency=colour_key)
    with pytest.raises(InputError, match="opposite pixels"):
        load_label(source, PLANAR_IMAGE)


def test_smoothed_colours_are_refused(tmp_path):
    label_image = build_palette_image(MASK + np.roll(MASK, 1) * 1, [BLACK, (250, 0, 0), RED]).convert("RGB")
    with pytest.raises(InputError, match=r"case0\.png: .*smoothed"):
        load_labels(tmp_path, [label_image])


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("colour", [(0,), (255,), (0, 0, 0), (255, 255, 255)])
@pytest.mark.parametrize("mask", [MASK, MASK & False])
def test_alpha_channel_is_the_mask_where_the_colour_is_uniform(tmp_path, name, colour, mask):
    samples = np.dstack([np.full((*mask.shape, len(colour)), colour), mask * 128])
    PIL.Image.fromarray(samples.astype(np.uint8)).save(tmp_path / name)
    np.testing.assert_array_equal(load_label(ImageSource((tmp_path / name,)), PLANAR_IMAGE).T, mask)


@pytest.mark.parametrize("stored", [MASK, MASK.astype(np.uint8) * 255])
def test_min_is_white_mask_keeps_its_foreground_or_is_refused(tmp_path, stored):
    source = ImageSource((tmp_path / "a.tif",))
    tifffile.imwrite(source.paths[0], stored, photometric="miniswhite")
    np.testing.assert_array_equal(load_label(source, PLANAR_IMAGE).T, MASK)
    tifffile.imwrite(source.paths[0], ~stored, photometric="miniswhite")
    with pytest.raises(InputError, match="polarity"):
        load_label(source, PLANAR_IMAGE)


@pytest.mark.parametrize("name", ["a.png", "a.nii.gz"])
def test_unedited_prediction_is_refused_as_a_label(tmp_path, name):
    path = tmp_path / name
    mask = replace(PLANAR_IMAGE, array=MASK.T[None])
    write_image(path, mask)
    assert not is_prediction_file(path)
    write_image(path, mask, is_prediction=True)
    assert is_prediction_file(path)
    with pytest.raises(InputError, match="unedited prediction"):
        load_label(ImageSource((path,)), PLANAR_IMAGE)
    np.testing.assert_array_equal(load_label(ImageSource((path,)), PLANAR_IMAGE, allow_prediction=True).T, MASK)


def test_corrected_prediction_is_a_label_although_it_keeps_the_header(tmp_path):
    write_image(tmp_path / "a.nii.gz", replace(VOLUME, array=LAYERS[None, ..., 1]), is_prediction=True)
    file = nibabel.load(tmp_path / "a.nii.gz")
    array = file.get_fdata()
    nibabel.save(nibabel.Nifti1Image(array, file.affine, file.header, dtype=np.int16), tmp_path / "resaved.nii")
    array[0, 0, 0] = 1
    nibabel.save(nibabel.Nifti1Image(array, file.affine, file.header, dtype=np.int16), tmp_path / "edited.nii")
    assert is_prediction_file(tmp_path / "resaved.nii")
    assert not is_prediction_file(tmp_path / "edited.nii")
    assert load_label(ImageSource((tmp_path / "edited.nii",)), VOLUME).sum() == 5
