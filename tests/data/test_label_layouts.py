"""Layouts that nearly match a documented one, and a run's outputs among the data."""

import json

import nibabel
import numpy as np
import PIL.Image
import pytest

from sigmadice.data.layouts import read_dataset
from sigmadice.data.loading import load_image
from sigmadice.data.samples import index_dataset
from sigmadice.errors import InputError

IMAGE = np.random.default_rng(0).integers(1, 255, (16, 16), np.uint8)
MASK = np.pad(np.ones((4, 4), np.uint8), 6)


def write_files(root, names, array=IMAGE):
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix in (".png", ".jpg"):
            PIL.Image.fromarray(array).save(path)
        else:
            nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), path)


def list_pairs(root, check=True):
    return {
        case.image.paths[0].relative_to(root).as_posix(): case.label
        and case.label.paths[0].relative_to(root).as_posix()
        for case in read_dataset(root, check=check).cases
    }


@pytest.mark.parametrize(
    ("image_pattern", "label_pattern"),
    [
        ("image/a#.png", "label/a#.png"),
        ("img/a#.png", "gt/a#.png"),
        ("Images/a#.png", "Masks/a#_mask.png"),
        ("images/a#.jpg", "annotations/a#.png"),
        ("images/a#.png", "Ground Truth/a#.png"),
        ("images/a#.png", "targets/a#.png"),
        ("images/img_#.png", "masks/mask_#.png"),
        ("images/a#.png", "images/a#_mask.png"),
        ("images/train/a#.png", "labels/train/a#.png"),
        ("part#/images/a.png", "part#/masks/a.png"),
        ("train_images/a#.png", "train_masks/a#.png"),
        ("liver_seg_images/a#.png", "liver_seg_masks/a#.png"),
        ("JPEGImages/a#.jpg", "SegmentationClass/a#.png"),
        ("Task1-2_Input/ISIC_#.jpg", "Task1_GroundTruth/ISIC_#_segmentation.png"),
        ("a#.png", "a#_mask.png"),
        ("a#.png", "masks/a#.png"),
        ("benign (#).png", "benign (#)_mask.png"),
        ("volume-#.nii", "segmentation-#.nii"),
        ("img/img000#.nii.gz", "label/label000#.nii.gz"),
        ("p#/ct.nii.gz", "p#/seg.nii.gz"),
        ("p#/imaging.nii.gz", "p#/segmentation.nii.gz"),
        ("p#/T2.nii.gz", "p#/tumour_mask.nii.gz"),
        ("ct/#.nii.gz", "seg/#.nii.gz"),
        ("imagesTs/a#_0000.nii.gz", "labelsTs/a#.nii.gz"),
    ],
)
def test_labels_are_paired_with_their_images(tmp_path, image_pattern, label_pattern):
    expected = {image_pattern.replace("#", number): label_pattern.replace("#", number) for number in "123"}
    write_files(tmp_path, expected)
    write_files(tmp_path, expected.values(), MASK)
    assert list_pairs(tmp_path) == expected


@pytest.mark.parametrize(
    ("images", "labels", "cause"),
    [
        (["a.png", "b.png"], ["a_mask.png", "a_mask_1.png", "b_mask.png"], "a.png: several labels"),
        (["a.png", "b.png"], ["a_mask.png"], "b.png: no label"),
        (["a.png"], ["b_mask.png"], "b_mask.png: is named like a label"),
        (["images/a.png"], ["gt/a.png", "mask/a.png"], "several labels"),
        (["images/a.png"], ["labels/b.png"], "b.png: is named like a label"),
        (["p1/t1.nii", "p1/t2.nii"], ["p1/seg.nii"], "seg.nii fits 2 images"),
        (["p1/ct.nii"], ["p1/segmentations/1.nii", "p1/segmentations/2.nii"], "1.nii: is named like"),
        (["p1/ct.nii", "p2/ct.nii"], ["p1/liver_mask.nii", "p2/cord_mask.nii"], "liver_mask.nii: is named like"),
        (["ct/1.png", "ct/2.png"], ["liver/1.png", "liver/2.png"], "liver/..png: holds a mask"),
        (["p1/ct.nii.gz", "p2/ct.nii.gz"], ["p1/liver.nii.gz", "p2/liver.nii.gz"], "liver.nii.gz: holds a mask"),
        (["ab/ct.nii.gz", "cd/ct.nii.gz"], ["ab/liver.nii.gz", "cd/liver.nii.gz"], "liver.nii.gz: holds a mask"),
        (["scans/ab.png", "scans/cd.png"], ["lesions/ab.png", "lesions/cd.png"], "lesions/...png: holds a mask"),
        (["p1/ct.nii.gz"], ["p1/liver.nii.gz"], "liver.nii.gz: holds a mask"),
        (["images/1.png", "images/2.png"], ["lesions/1.png", "lesions/2.png"], "lesions/..png: holds a mask"),
        (["images/1.png"], ["mask/1.png", "1st_manual/1_manual1.png"], "both it and 1st_manual/"),
        (["scans/1.png"], ["mask/1.png", "manual/1.png"], "fits 2 images"),
        (["a/images/1.png"], ["a/mask/1.png", "a/manual/1.png"], "both it and manual/"),
    ],
)
def test_ambiguous_layout_is_refused(tmp_path, images, labels, cause):
    write_files(tmp_path, images)
    write_files(tmp_path, labels, MASK)
    with pytest.raises(InputError, match=cause):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ["Ann/a.png", "Bob/b.png", "lab/c.png"],
        ["source/1.png", "target/2.png"],
        ["GT01.png", "AB02.png", "CD03.png"],
        ["msk_001.nii", "chest_002.nii"],
        ["seg_study/a.png", "seg_study/b.png"],
        ["left/1.png", "left/2.png", "right/1.png", "right/2.png"],
    ],
)
def test_plain_images_stay_unlabelled_images(tmp_path, names):
    write_files(tmp_path, names)
    assert list_pairs(tmp_path) == dict.fromkeys(names)


def test_directory_that_may_hold_scans_is_not_skipped_in_inference(tmp_path):
    write_files(tmp_path, ["AB01/ct.nii", "CD02/ct.nii", "GT03/ct.nii"])
    assert list(list_pairs(tmp_path, check=False)) == ["AB01/ct.nii", "CD02/ct.nii", "GT03/ct.nii"]


def test_part_without_labels_is_unlabelled(tmp_path):
    write_files(tmp_path, ["train/images/1.png", "test/images/1.png", "train/masks/1.png", "figures/1.png"])
    assert list_pairs(tmp_path) == {"train/images/1.png": "train/masks/1.png", "test/images/1.png": None}


@pytest.mark.parametrize("prefix", ["killed/maps/a", "copy", "."])
def test_unmarked_maps_are_neither_images_nor_labels(tmp_path, prefix):
    write_files(tmp_path, ["a.nii.gz"])
    names = ("mask", "entropy", "mutual_information", "probability_1", "inner_1")
    write_files(tmp_path, [f"{prefix}/{name}.nii.gz" for name in names], MASK)
    if prefix.startswith("killed"):
        write_files(tmp_path, ["killed/previews/a.jpg"])
    assert list_pairs(tmp_path) == {"a.nii.gz": None}


def test_scan_in_a_run_directory_is_kept(tmp_path):
    write_files(tmp_path, ["p1/a.png", "p1/previews/a.jpg", "p1/maps/a/mask.png", "p1/a/a_trans.png", "p2/b.png"])
    (tmp_path / "p1/run.json").write_text('{"format": 1}')
    (tmp_path / "p2/study.json").write_text('{"description": "written by a scanner"}')
    assert list_pairs(tmp_path) == {"p1/a.png": None, "p2/b.png": None}


def test_nnunet_rgb_raster_image_gives_three_channels(tmp_path):
    expected = np.dstack([IMAGE, IMAGE.T, IMAGE[::-1]])
    write_files(tmp_path, ["imagesTr/a_0000.png"], expected)
    write_files(tmp_path, ["labelsTr/a.png"], MASK)
    content = {"channel_names": dict(enumerate("RGB")), "labels": {"background": 0, "road": 1}, "file_ending": ".png"}
    (tmp_path / "dataset.json").write_text(json.dumps(content))
    np.testing.assert_array_equal(load_image(read_dataset(tmp_path).cases[0].image).array.T, expected)


def test_each_channel_has_its_own_modality(tmp_path):
    write_files(tmp_path, ["imagesTr/a_0000.nii", "imagesTr/a_0001.nii", "imagesTr/a_0002.nii"])
    write_files(tmp_path, ["labelsTr/a.nii"], MASK)
    content = {"channel_names": {"1": "CT", "0": "PET", "2": "ADC"}, "file_ending": ".nii"}
    (tmp_path / "dataset.json").write_text(json.dumps(content))
    assert index_dataset(tmp_path, None, "include").samples[0].channel_modalities == ("PT", "CT", "")


def test_datalist_entries_that_contradict_each_other_are_refused(tmp_path):
    write_files(tmp_path, ["a.png", "first.png", "second.png"])
    entries = [{"image": "a.png", "label": name} for name in ("first.png", "second.png")]
    (tmp_path / "datalist.json").write_text(json.dumps({"training": entries}))
    with pytest.raises(InputError, match="a.png twice"):
        read_dataset(tmp_path)


def test_many_masks_with_alphabetic_names_are_detected(tmp_path):
    names = [f"{first}{second}.png" for first in "abcde" for second in "abcde"]
    write_files(tmp_path / "ct", names)
    write_files(tmp_path / "liver", names[1:], MASK)
    with pytest.raises(InputError, match="holds a mask"):
        read_dataset(tmp_path)


def test_predictions_and_overlays_are_not_candidate_labels(tmp_path):
    write_files(tmp_path, ["images/1.png"])
    write_files(tmp_path, ["predictions/1.png"], MASK)
    assert list_pairs(tmp_path) == {"images/1.png": None}
    write_files(tmp_path, ["masks/1.png", "mask_overlays/1.png"], MASK)
    assert list_pairs(tmp_path) == {"images/1.png": "masks/1.png"}


def test_labels_in_an_unsupported_format_are_refused_except_in_inference(tmp_path):
    write_files(tmp_path, ["images/a.png"])
    (tmp_path / "labels").mkdir()
    np.save(tmp_path / "labels/a.npy", MASK)
    with pytest.raises(InputError, match=r"a\.npy: the format \.npy is not supported"):
        read_dataset(tmp_path)
    assert load_image(read_dataset(tmp_path, check=False).cases[0].image).shape == IMAGE.shape


def read_described_data_set(root, labels):
    write_files(root, ["images/a.png"])
    write_files(root, ["labels/a.png"], MASK)
    (root / "dataset.json").write_text(json.dumps({"labels": labels}))
    return read_dataset(root)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"background": 0, "a": [1], "b": 2}, {1: "a", 2: "b"}),
        ({"background": 0, "liver": [1, 2], "tumour": 2}, {1: "1", 2: "tumour"}),
        ({"0": "no lesion", "1": "lesion"}, {1: "lesion"}),
        (["Background", "liver"], {1: "liver"}),
    ],
)
def test_class_names_are_parsed_from_dataset_json(tmp_path, labels, expected):
    assert read_described_data_set(tmp_path, labels).class_names == expected


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ({"background": 255, "lesion": 0}, "'background' the value 255"),
        ({"background": 1, "lesion": 2}, "'background' the value 1"),
        ({"0": "liver", "1": "tumour"}, "value 0 'liver'"),
        (["SpinalCord"], "must start with 'background'"),
        ({"background": 0, "lesion": 1, "ignore": 2}, "'ignore' label"),
    ],
)
def test_invalid_labels_in_dataset_json_are_refused(tmp_path, labels, cause):
    with pytest.raises(InputError, match=f"dataset.json: .*{cause}"):
        read_described_data_set(tmp_path, labels)
