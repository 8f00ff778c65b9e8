"""Labels as one mask file per structure, with undrawn and overlapping structures."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays

from sigmadice.data.class_alignment import align_classes
from sigmadice.data.conversion import convert_dataset
from sigmadice.data.inspection import inspect_dataset
from sigmadice.data.label_layers import extract_class_mask, find_overlapping_pairs
from sigmadice.data.layouts import read_dataset
from sigmadice.data.samples import index_dataset, load_sample
from sigmadice.data.scans import load_scan
from sigmadice.data.structures import merge_masks
from sigmadice.errors import InputError
from sigmadice.measures.endpoints import compute_endpoints
from sigmadice.report.inspection import format_inspection_summary, write_inspection
from sigmadice.runs.saved.labels import read_labels
from sigmadice.runs.scoring import score_predictions

SHAPE = (16, 16)
EMPTY = np.zeros(SHAPE, bool)
LIVER = np.pad(np.ones((6, 6), bool), ((1, 9), (2, 8)))
SPLEEN = np.pad(np.ones((3, 4), bool), ((10, 3), (9, 3)))
TUMOUR = np.pad(np.ones((3, 3), bool), ((5, 8), (1, 12)))  # 4 of its pixels are in LIVER.
BOTH = {"liver": LIVER, "spleen": SPLEEN}


def write_png(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(array.T.astype(np.uint8)).save(path)


def write_cases(root, masks_by_case, image="{case}/ct.png", mask="{case}/structures/{name}.png"):
    for index, masks in enumerate(masks_by_case):
        write_png(root / image.format(case=f"p{index}"), np.random.default_rng(index).integers(1, 255, SHAPE))
        for name, array in masks.items():
            write_png(root / mask.format(case=f"p{index}", name=name), 255 * array)
    return root


def assert_liver_and_spleen(data_set):
    assert data_set.class_names == {1: "liver", 2: "spleen"}
    assert len(data_set.cases) == 2
    for case in data_set.cases:
        np.testing.assert_array_equal(load_scan(case).label, LIVER + 2 * SPLEEN)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{case}/ct.png", "{case}/structures/{name}.png"),
        ("train/{case}/{case}.png", "train/{case}/segmentations/{case}_{name}_mask.png"),
        ("images/{case}.png", "labels/{case}/{name}.png"),
        ("imagesTr/{case}_0000.png", "masks/{case}/mask_{name}.png"),
    ],
)
def test_structure_directories_are_detected(tmp_path, image, mask):
    assert_liver_and_spleen(read_dataset(write_cases(tmp_path, [BOTH, BOTH], image, mask)))


@pytest.mark.parametrize(
    ("header", "cells"),
    [("label", "#/structures"), ("label_Spleen,mask_liver", "#/structures/spleen.png,#/structures/liver.png")],
)
def test_table_lists_structure_files(tmp_path, header, cells):
    write_cases(tmp_path, [BOTH, BOTH])
    rows = [f"#/ct.png,{cells}".replace("#", case) for case in ("p0", "p1")]
    (tmp_path / "cases.csv").write_text("\n".join([f"image,{header}", *rows]))
    data_set = read_dataset(tmp_path)
    assert_liver_and_spleen(data_set)
    assert not data_set.cases[0].subgroups


def test_score_reads_structure_files_without_images(tmp_path):
    write_cases(tmp_path, [BOTH, BOTH], "scans/{case}.png", "truth/{case}/{name}.png")
    assert_liver_and_spleen(read_labels(tmp_path / "truth", []))


def test_scan_is_selected_only_by_an_unambiguous_name(tmp_path):
    write_cases(tmp_path, [BOTH, BOTH])
    write_png(tmp_path / "p0/dose.png", LIVER)
    data_set = read_dataset(tmp_path)
    assert_liver_and_spleen(data_set)
    assert "dose.png" in data_set.notes[0]
    write_png(tmp_path / "p0/pet.png", LIVER)
    with pytest.raises(InputError, match="structures: fits 2 images"):
        read_dataset(tmp_path)


def test_raters_are_not_taken_as_structures(tmp_path):
    with pytest.raises(InputError, match="cases.csv"):
        read_dataset(write_cases(tmp_path, [{"rater_1": LIVER, "rater_2": LIVER}] * 2, mask="{case}/masks/{name}.png"))


def test_invalid_structure_files_are_refused(tmp_path):
    write_cases(tmp_path, [BOTH, BOTH])
    write_png(tmp_path / "p1/structures/liver.png", LIVER + 2 * SPLEEN)
    with pytest.raises(InputError, match="liver.png: the mask of one structure needs 0 and one other value"):
        load_scan(read_dataset(tmp_path).cases[1])
    np.save(tmp_path / "p0/structures/kidney.npy", LIVER)
    with pytest.raises(InputError, match="kidney.npy: the format .npy is not supported"):
        read_dataset(tmp_path)


def index_cases(path, structures=()):
    return index_dataset(path, None, "include", structures)


def write_options(root, text):
    (root / "data.yaml").write_text(f"path: .\n{text}")
    return root / "data.yaml"


@pytest.fixture
def partial_directory(tmp_path):
    return write_cases(tmp_path / "data", [BOTH, BOTH, {"liver": LIVER, "spleen": EMPTY}, {"liver": LIVER}])


def test_undrawn_structure_differs_from_an_empty_one(partial_directory):
    index = index_cases(partial_directory)
    assert [(sample.classes, sample.undrawn_classes) for sample in index.samples[2:]] == [((1,), ()), ((1,), (2,))]
    assert "spleen in 1 of 4 images" in index.notes[-1]
    summary = format_inspection_summary([inspect_dataset(index.data_set)])
    assert "empty in 1 case; not drawn in 1 case" in summary
    optional_index = index_cases(partial_directory, ["liver", "spleen?"])
    assert optional_index.samples[3].undrawn_classes == ()
    assert optional_index.samples[3].content_digest != index.samples[3].content_digest


def test_undrawn_setting(partial_directory):
    index = index_cases(write_options(partial_directory, "undrawn: missing_or_empty"))
    assert [sample.undrawn_classes for sample in index.samples] == [(), (), (2,), (2,)]
    with pytest.raises(InputError, match="p3/structures: unknown structure 'spleen'"):
        index_cases(write_options(partial_directory, "undrawn: error"))


def test_image_without_any_drawn_structure_is_left_out(partial_directory):
    index = index_cases(partial_directory, ["spleen"])
    assert [sample.classes for sample in index.samples] == [(1,), (1,), ()]
    assert "none of the structures was drawn: 1" in index.notes[-1]
    with pytest.raises(InputError, match="unknown structure 'splen'"):
        index_cases(partial_directory, ["liver", "splen"])


@pytest.mark.parametrize("other_cases", [[{"liver": LIVER, "milz": SPLEEN}] * 2, [BOTH | {"smith": EMPTY}]])
def test_possible_synonyms_and_names_of_one_patient_need_a_selection(tmp_path, other_cases):
    write_cases(tmp_path, [BOTH, BOTH, *other_cases])
    with pytest.raises(InputError, match="no structures were chosen"):
        read_dataset(tmp_path)


def test_rater_needs_the_structures_of_the_label(partial_directory):
    table_path = partial_directory / "cases.csv"
    table_path.write_text("image,label,rater_1\np0/ct.png,p0/structures,p3/structures\n")
    with pytest.raises(InputError, match="this rater lacks the structure 'spleen'"):
        read_dataset(table_path, ["liver", "spleen"])


def test_conversion_keeps_undrawn_structures(partial_directory, tmp_path):
    index = index_cases(partial_directory, ["spleen", "liver"])
    convert_dataset(index.data_set, tmp_path / "converted")
    assert index_cases(tmp_path / "converted").digest == index.digest


def test_alignment_keeps_undrawn_structures(partial_directory):
    patient = index_cases(partial_directory)
    for structures, expected in ((["spleen", "liver"], [(), (), (), (2,)]), (["liver"], [(2,)] * 4)):
        samples = align_classes(patient, index_cases(partial_directory, structures)).samples
        assert [sample.undrawn_classes for sample in samples] == expected
        assert [load_sample(sample).undrawn_classes for sample in samples] == expected


def test_score_counts_no_false_alarm_for_an_undrawn_structure(partial_directory, tmp_path):
    for index in range(4):
        write_png(tmp_path / f"predictions/p{index}_ct.png", np.roll(LIVER + 2 * SPLEEN, 1, axis=0))
    (tmp_path / "predictions/dataset.json").write_text('{"labels": {"0": "background", "1": "liver", "2": "spleen"}}')
    score_predictions([tmp_path / "predictions"], "passes", partial_directory, tmp_path / "run")
    results = pd.read_csv(tmp_path / "run/results.csv").sort_values("case")
    np.testing.assert_allclose(results.loc[results["class"] == "spleen", "dice"], [2 / 3, 2 / 3, 0, np.nan])
    assert compute_endpoints(results).loc["spleen", ["n_positive", "n_negative"]].tolist() == [2, 1]


@pytest.fixture
def overlap_directory(tmp_path):
    return write_cases(tmp_path / "data", [BOTH | {"tumour": TUMOUR}, BOTH | {"tumour": EMPTY}])


@given(arrays(bool, (4, 3, 5)))
def test_every_mask_is_recovered_from_the_layers(masks):
    label = merge_masks(Path(), "abcd", iter(masks), "keep")
    np.testing.assert_array_equal([extract_class_mask(label, value, 2) for value in range(1, 5)], masks)
    pairs = itertools.combinations(range(1, 5), 2)
    expected_pairs = [(first, second) for first, second in pairs if (masks[first - 1] & masks[second - 1]).any()]
    assert find_overlapping_pairs(label, 2) == expected_pairs


def test_overlap_is_inspected_and_converted(overlap_directory, tmp_path):
    index = index_cases(overlap_directory)
    assert [(sample.classes, sample.layer_count) for sample in index.samples] == [((1, 2, 3), 2), ((1, 2), 1)]
    inspection = inspect_dataset(index.data_set)
    areas = np.pi * inspection.lesions["diameter_px"] ** 2 / 4
    assert areas.tolist() == pytest.approx([mask.sum() for mask in (LIVER, SPLEEN, TUMOUR, LIVER, SPLEEN)])
    assert "liver and tumour (1)" in write_inspection(tmp_path / "page.html", [inspection]).read_text()
    convert_dataset(index.data_set, tmp_path / "converted")
    assert index_cases(tmp_path / "converted").digest == index.digest


def test_overlap_setting(overlap_directory):
    label = load_sample(index_cases(write_options(overlap_directory, "overlap: last")).samples[0]).label
    np.testing.assert_array_equal(label, np.where(TUMOUR, 3, LIVER + 2 * SPLEEN))
    with pytest.raises(InputError, match="'liver' and 'tumour' share 4 voxels"):
        index_cases(write_options(overlap_directory, "overlap: error"))


def test_crop_contains_all_voxels_of_overlapping_structures(overlap_directory):
    sample = index_dataset(overlap_directory, 10, "include").samples[0]
    assert sample.classes == (1, 3)
    assert np.bincount(load_sample(sample).label.ravel())[[1, 3]].tolist() == [LIVER.sum(), TUMOUR.sum()]


def test_score_uses_the_shared_voxels_for_both_structures(overlap_directory, tmp_path):
    write_png(tmp_path / "predictions/p0_ct.png", np.where(TUMOUR, 2, LIVER))
    (tmp_path / "predictions/dataset.json").write_text('{"labels": {"0": "background", "1": "liver", "2": "tumour"}}')
    score_predictions([tmp_path / "predictions"], "passes", overlap_directory, tmp_path / "run")
    results = pd.read_csv(tmp_path / "run/results.csv").set_index("class")
    assert results["label_volume"].to_dict() == {"liver": 36, "tumour": 9}
    assert results["dice"].to_dict() == pytest.approx({"liver": 2 * 32 / (32 + 36), "tumour": 1})
