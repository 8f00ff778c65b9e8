"""Classes are matched by name, and label values that nothing explains are refused."""

import json
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import SimpleITK
from scipy import ndimage

from sigmadice.data.class_alignment import align_classes
from sigmadice.data.class_matching import match_classes
from sigmadice.data.conversion import convert_dataset
from sigmadice.data.layouts import read_dataset
from sigmadice.data.samples import index_dataset, load_sample
from sigmadice.data.scans import load_scan
from sigmadice.errors import InputError
from sigmadice.handlers.host.labels import convert_scan_labels, match_labels, read_host_data_set
from sigmadice.nnunet.listing import list_cases
from sigmadice.runs.case_listing import CaseListing
from sigmadice.sampling.decoder import OutputDecoder

LARGE_MASK = np.zeros((24, 24), np.uint8)
LARGE_MASK[4:12, 4:12] = 1
SMALL_MASK = np.zeros((24, 24), np.uint8)
SMALL_MASK[16:20, 16:20] = 1
ORGANS = {"liver": (1,), "tumour": (2,)}
REGIONS = {"liver": (1, 2), "tumour": (2,)}


def write_data_set(root, labels, class_names=None, image_suffix=""):
    generator = np.random.default_rng(0)
    for directory in ("images", "labels"):
        (root / directory).mkdir(parents=True)
    for index, label in enumerate(labels):
        image = generator.integers(0, 255, label.shape, np.uint8)
        PIL.Image.fromarray(image).save(root / f"images/c{index}{image_suffix}.png")
        PIL.Image.fromarray(label).save(root / f"labels/c{index}.png")
    if class_names:
        (root / "dataset.json").write_text(json.dumps({"labels": class_names}))
    return root


def write_segment_data_set(root, names_per_case):
    """In each case the first name has the value 1 and 64 voxels, and the second the value 2 and 16."""
    for directory in ("images", "labels"):
        (root / directory).mkdir(parents=True)
    for index, names in enumerate(names_per_case):
        first_slice = LARGE_MASK + 2 * SMALL_MASK if len(names) > 1 else LARGE_MASK
        array = np.stack([first_slice, np.zeros_like(first_slice)])
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(array + index), root / f"images/c{index}.nrrd")
        label = SimpleITK.GetImageFromArray(array)
        for segment, name in enumerate(names):
            for key, value in {"ID": segment, "Name": name, "Layer": 0, "LabelValue": segment + 1}.items():
                label.SetMetaData(f"Segment{segment}_{key}", str(value))
        SimpleITK.WriteImage(label, root / f"labels/c{index}.seg.nrrd")
    return root


def count_voxels(data_set):
    return [np.bincount(load_scan(case).label.ravel())[1:].tolist() for case in data_set.cases]


@pytest.mark.parametrize(
    ("model_classes", "label_names", "origin", "expected"),
    [
        (ORGANS, {}, "stored", {1: 1, 2: 2}),
        (ORGANS, {1: "Tumour", 2: "cyst", 5: "LIVER"}, "stored", {1: 2, 2: 0, 5: 1}),
        ({"GTV": (1,)}, {1: "Cord", 2: "gtv"}, "alphabetical", {1: 0, 2: 1}),
        ({"GTV": (1,)}, {1: "GTV-1"}, "command", {1: 1}),
        ({"GTV_a|GTV_b": (1,)}, {1: "GTV_b"}, "configured", {1: 1}),
        ({"1": (1,)}, {1: "GTV"}, "alphabetical", {1: 1}),
        ({"1": (1,), "2": (2,)}, {1: "liver", 2: "tumour"}, "stored", {1: 1, 2: 2}),
        ({"spleen": (1,)}, {1: "foreground"}, "stored", {1: 1}),
        ({"core": (1, 4), "whole": (1, 2, 4)}, {1: "necrosis", 2: "oedema"}, "command", {1: 1, 2: 2, 4: 4}),
        ({"whole": (1, 2), "rim": (1,), "core": (2,)}, {1: "rim", 2: "core"}, "stored", {1: 1, 2: 2}),
        (REGIONS, {1: "Liver", 2: "Tumour"}, "stored", {1: 1, 2: 2}),
        (REGIONS, {1: "1", 2: "2"}, "stored", {1: 1, 2: 2}),
    ],
)
def test_classes_are_paired_by_name(model_classes, label_names, origin, expected):
    assert match_classes(model_classes, label_names, origin).values == expected


@pytest.mark.parametrize(
    ("model_classes", "label_names", "origin", "cause"),
    [
        ({"GTV": (1,)}, {1: "Cord"}, "alphabetical", "no class 'GTV'.*Cord"),
        ({"GTV": (1,)}, {1: "Cord"}, "stored", "no class 'GTV'"),
        ({"GTV": (1,)}, {1: "Cord", 2: "GTV-1"}, "command", "no class 'GTV'"),
        (ORGANS, {1: "Leber", 2: "Tumor"}, "command", "no class 'liver'"),
        (ORGANS, {1: "liver"}, "stored", "no class 'tumour'.*`classes`"),
        ({"1": (1,)}, {1: "Cord", 2: "GTV"}, "alphabetical", "no class '1'"),
        ({"#ff0000": (1,)}, {1: "#00ff00"}, "alphabetical", "no class '#ff0000'"),
        ({"GTV 1": (1,)}, {1: "GTV-1", 2: "gtv_1"}, "stored", "ambiguous"),
        (REGIONS, {1: "spleen", 2: "kidney"}, "stored", "no class 'tumour'.*value 2.*kidney"),
        ({"core": (1, 4), "whole": (1, 2, 4)}, {1: "spleen", 2: "kidney"}, "stored", "no class 'core'.*1 'spleen'"),
        (REGIONS, {1: "kidney", 2: "tumour"}, "stored", "no class 'liver'.*1 'kidney'"),
        (REGIONS, {1: "spleen"}, "stored", "no class 'tumour'"),
        (REGIONS, {1: "tumour", 2: "liver"}, "stored", "store 'tumour' as 1"),
    ],
)
def test_class_without_counterpart_is_refused(model_classes, label_names, origin, cause):
    with pytest.raises(InputError, match=cause):
        match_classes(model_classes, label_names, origin)


def test_model_takes_its_own_structures_from_named_files(tmp_path):
    write_segment_data_set(tmp_path, [("Cord", "GTV"), ("gtv", "Body")])
    assert count_voxels(read_dataset(tmp_path, model_class_names=["GTV"])) == [[16], [64]]
    with pytest.raises(InputError, match="no class 'spleen'"):
        read_dataset(tmp_path, model_class_names=["spleen"])
    assert [case.label for case in read_host_data_set(tmp_path, (), ["background", "spleen"]).cases] == [None, None]


def test_model_keeps_a_segment_with_a_default_name(tmp_path):
    write_segment_data_set(tmp_path, [("Segment_1", "GTV")])
    assert count_voxels(read_dataset(tmp_path, model_class_names=["GTV", "Segment_1"])) == [[16, 64]]


def test_names_that_start_alike_are_one_class_only_on_request(tmp_path):
    write_segment_data_set(tmp_path, [("Lung_L",), ("Lung_R",)])
    with pytest.raises(InputError, match="unknown structure 'Lung_R'"):
        read_dataset(tmp_path)
    data_set = read_dataset(tmp_path, ["lung=Lung*"])
    assert data_set.class_names == {1: "lung"}
    assert count_voxels(data_set) == [[64], [64]]


def test_synthetic_classes_are_renumbered_by_name(tmp_path):
    def index_data_set(name, label, class_names):
        return index_dataset(write_data_set(tmp_path / name, [label], class_names), None, "include")

    patient = index_data_set("patient", LARGE_MASK + 2 * SMALL_MASK, {1: "liver", 2: "tumour"})
    swapped = index_data_set("swapped", 3 * LARGE_MASK + SMALL_MASK, {1: "Tumour", 3: "liver"})
    (sample,) = align_classes(patient, swapped).samples
    np.testing.assert_array_equal(load_sample(sample).label.T, LARGE_MASK + 2 * SMALL_MASK)
    assert sample.classes == (1, 2)
    assert sample.content_digest != swapped.samples[0].content_digest
    (sample,) = align_classes(patient, index_data_set("subset", 255 * SMALL_MASK, {255: "tumour"})).samples
    np.testing.assert_array_equal(load_sample(sample).label.T, 2 * SMALL_MASK)
    with pytest.raises(InputError, match="spleen.*liver, tumour"):
        align_classes(patient, index_data_set("other", LARGE_MASK, {1: "spleen"}))
    with pytest.raises(InputError, match="c0.png: a mask of 0 and 255"):
        align_classes(patient, index_data_set("unnamed", 255 * LARGE_MASK, None))


@pytest.mark.parametrize(
    ("usual_label", "faulty_label", "class_names"),
    [
        (255 * LARGE_MASK, ndimage.gaussian_filter(255 * LARGE_MASK, 2), None),
        (LARGE_MASK, ndimage.gaussian_filter(200 * LARGE_MASK, 1), None),
        (255 * LARGE_MASK, 128 * LARGE_MASK + 64 * SMALL_MASK, None),
        (255 * LARGE_MASK, 2 * LARGE_MASK, None),
        (LARGE_MASK, 2 * LARGE_MASK, None),
        (LARGE_MASK + 2 * SMALL_MASK, 255 * LARGE_MASK, None),
        (LARGE_MASK + 2 * SMALL_MASK, 100 * LARGE_MASK + 200 * SMALL_MASK, None),
        (LARGE_MASK, LARGE_MASK + 2 * SMALL_MASK, {1: "liver"}),
        (LARGE_MASK, LARGE_MASK + 77 * SMALL_MASK, None),
        (1 + LARGE_MASK, 1 + LARGE_MASK, None),
    ],
)
def test_unexplained_values_are_refused_with_their_filename(tmp_path, usual_label, faulty_label, class_names):
    write_data_set(tmp_path, [faulty_label, *[usual_label] * 5], class_names)
    with pytest.raises(InputError, match=r"^\S+c0.png: [^\n]+$"):
        index_dataset(tmp_path, None, "include")
    with pytest.raises(InputError, match=r"^\S+c0.png: [^\n]+$"):
        convert_dataset(read_dataset(tmp_path), tmp_path / "converted")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([255 * LARGE_MASK, LARGE_MASK, 0 * LARGE_MASK], (1,)),
        ([*[LARGE_MASK] * 5, LARGE_MASK + 2 * SMALL_MASK], (1, 2)),
        ([LARGE_MASK, 2 * SMALL_MASK] * 4, (1, 2)),
        ([LARGE_MASK + 2 * SMALL_MASK, LARGE_MASK + 4 * SMALL_MASK], (1, 2, 4)),
        ([17 * LARGE_MASK + 53 * SMALL_MASK], (17, 53)),
        ([LARGE_MASK + 4 * SMALL_MASK, 4 * SMALL_MASK], (1, 4)),
        ([np.arange(36, dtype=np.uint8).reshape(6, 6).repeat(4, 0).repeat(4, 1)], tuple(range(1, 36))),
    ],
)
def test_ordinary_values_are_classes(tmp_path, labels, expected):
    assert index_dataset(write_data_set(tmp_path, labels), None, "include").classes == expected


@pytest.mark.parametrize("other_label_count", [0, 1, 2])
def test_stray_value_is_refused_in_a_small_data_set(tmp_path, other_label_count):
    write_data_set(tmp_path, [LARGE_MASK + 77 * SMALL_MASK, *[LARGE_MASK] * other_label_count])
    with pytest.raises(InputError, match="c0.png: holds the value 77"):
        convert_dataset(read_dataset(tmp_path), tmp_path / "converted")


def test_scored_label_holds_only_the_values_of_the_model(tmp_path):
    scans = [
        load_scan(case) for case in read_dataset(write_data_set(tmp_path, [2 * LARGE_MASK, 255 * LARGE_MASK])).cases
    ]
    one_class = OutputDecoder.from_channel_count(1)
    with pytest.raises(InputError, match="value 2, for which the model has no class"):
        convert_scan_labels(scans[0], match_labels(one_class, one_class, 1, CaseListing()))
    two_classes = OutputDecoder.from_channel_count(3)
    with pytest.raises(InputError, match="c1.png: a mask of 0 and 255"):
        convert_scan_labels(scans[1], match_labels(two_classes, two_classes, 3, CaseListing()))
    mapping = match_labels(two_classes, replace(two_classes, classes=two_classes.classes[1:]), 3, CaseListing())
    for scan in scans:
        np.testing.assert_array_equal(convert_scan_labels(scan, mapping).label.T, 2 * LARGE_MASK)


def test_nnunet_labels_are_renumbered_by_name(tmp_path):
    write_data_set(tmp_path, [2 * LARGE_MASK + SMALL_MASK], {"tumour": 1, "liver": 2}, "_0000")
    description = {"file_ending": ".png", "channel_names": {"0": "CT"}, "labels": {"liver": 1, "tumour": 2}}
    assert count_voxels(list_cases(tmp_path / "images", tmp_path / "labels", None, description)) == [[64, 16]]
    with pytest.raises(InputError, match="tumour, liver.*spleen"):
        list_cases(tmp_path / "images", tmp_path / "labels", None, description | {"labels": {"spleen": 1}})
