"""`score` on the files that nnU-Net, NumPy scripts, Slicer and sigmadice's runs save."""

import json

import nibabel
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import scipy.ndimage
import SimpleITK

from sigmadice.data.geometry.image import Image
from sigmadice.data.loading import write_image
from sigmadice.errors import InputError
from sigmadice.runs import scoring

LABEL = np.zeros((8, 8, 8), np.uint8)
LABEL[1:3, 2:6, 5:8] = 1
LABEL[5:7, 0:2, 1:2] = 2
VOLUMES = {"liver": 24, "tumour": 4}


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    monkeypatch.setattr("sigmadice.report.worklist.writer.write_worklist", lambda directory: directory)


def save_nifti(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4) if affine is None else affine), path)


def save_png(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(array).save(path)


def save_class_names(directory, **values):
    (directory / "dataset.json").write_text(json.dumps({"labels": {"background": 0, **values}}))


def build_softmax(label, confidence):
    foreground = np.stack([label == 1, label == 2]) * np.float32(confidence)
    return np.concatenate([1 - foreground.sum(0, keepdims=True), foreground])


def run_score(root, *names, labels=None, output="output"):
    scoring.score_predictions([root / name for name in names], "models", labels and root / labels, root / output)
    return pd.read_csv(root / output / "results.csv", dtype={"class": str}).set_index("class")


def read_probability(root, class_name, output="output"):
    return nibabel.load(root / output / f"maps/a/probability_{class_name}.nii.gz").get_fdata()


SAVERS = {
    "nnunet": lambda path, softmax: np.savez(path / "a.npz", probabilities=softmax.transpose(0, 3, 2, 1)),
    "reoriented": lambda path, softmax: np.savez(path / "a.npz", probabilities=softmax[:, ::-1].transpose(0, 3, 2, 1)),
    "channel_first": lambda path, softmax: np.save(path / "a.npy", softmax[None].astype(np.float16)),
    "channel_last": lambda path, softmax: np.save(path / "a_prob.npy", softmax.T),
    "nifti": lambda path, softmax: save_nifti(path / "a_prob.nii", np.moveaxis(softmax, 0, -1), np.diag([-1, 1, 1, 1])),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_probabilities_beside_masks_are_averaged_in_the_right_axis_order(tmp_path, saver):
    for name, confidence in (("first", 0.6), ("second", 0.9)):
        save_nifti(tmp_path / name / "a.nii.gz", LABEL, np.diag([-1, 1, 1, 1]))
        (tmp_path / name / "a.pkl").write_bytes(b"not a pickle")
        SAVERS[saver](tmp_path / name, build_softmax(LABEL, confidence))
    run_score(tmp_path, "first", "second")
    np.testing.assert_allclose(read_probability(tmp_path, 2), 0.75 * (LABEL == 2), atol=1e-3)


def test_array_with_an_undecidable_axis_order_is_refused(tmp_path):
    save_nifti(tmp_path / "labels/a.nii", LABEL)
    (tmp_path / "first").mkdir()
    np.save(tmp_path / "first/a.npy", build_softmax(LABEL, 0.9))
    with pytest.raises(InputError, match="several axis orders"):
        run_score(tmp_path, "first", labels="labels")
    assert run_score(tmp_path, "first", output="unlabelled")["volume"].tolist() == [24, 4]


def test_classes_are_matched_by_name_across_models_labels_and_runs(tmp_path):
    swapped = np.choose(LABEL, np.array([0, 2, 1], np.uint8))
    for name, label, values in (("first", LABEL, (1, 2)), ("second", swapped, (2, 1)), ("labels", swapped, (2, 1))):
        save_nifti(tmp_path / name / "a.nii.gz", label)
        save_class_names(tmp_path / name, **dict(zip(VOLUMES, values, strict=True)))
    np.savez(tmp_path / "second/a.npz", probabilities=build_softmax(swapped, 0.8).transpose(0, 3, 2, 1))
    results = run_score(tmp_path, "first", "second", labels="labels")
    assert results["label_volume"].to_dict() == results["volume"].to_dict() == VOLUMES
    assert run_score(tmp_path, "output", "second", labels="labels", output="again")["dice"].tolist() == [1, 1]
    np.testing.assert_allclose(read_probability(tmp_path, "liver", "again"), 0.85 * (LABEL == 1), atol=1e-3)
    save_nifti(tmp_path / "copies/a.nii.gz", LABEL)
    (tmp_path / "output/maps/a/mask.nii.gz").replace(tmp_path / "copies/a.nii.gz")
    assert run_score(tmp_path, "copies", output="copied")["volume"].tolist() == [24, 4]
    with pytest.raises(InputError, match="prediction"):
        run_score(tmp_path, "first", labels="copies", output="circular")
    save_class_names(tmp_path / "second", spleen=2, tumour=1)
    with pytest.raises(InputError, match="spleen"):
        run_score(tmp_path, "first", "second")


def test_nnunet_regions_are_scored_against_their_label_values(tmp_path):
    save_nifti(tmp_path / "labels/a.nii", LABEL)
    save_nifti(tmp_path / "first/a.nii", LABEL)
    save_class_names(tmp_path / "first", whole=[1, 2], core=2)
    np.savez(tmp_path / "first/a.npz", probabilities=np.stack([LABEL.T > 0, LABEL.T == 2]) * 0.9)
    results = run_score(tmp_path, "first", labels="labels")
    assert results["label_volume"].to_dict() == results["volume"].to_dict() == {"whole": 28, "core": 4}


def test_cropped_slicer_labels_are_matched_by_name(tmp_path):
    save_nifti(tmp_path / "first/a.nii", LABEL, np.diag([-1, -1, 1, 1]))
    segmentation = SimpleITK.GetImageFromArray((LABEL * 3).T)[1:7, 0:6, 1:8]
    for index, name in enumerate(VOLUMES):
        segmentation.SetMetaData(f"Segment{index}_Name", name)
        segmentation.SetMetaData(f"Segment{index}_LabelValue", str(3 * index + 3))
    (tmp_path / "labels").mkdir()
    SimpleITK.WriteImage(segmentation, tmp_path / "labels/a.seg.nrrd")
    with pytest.raises(InputError, match="only names"):
        run_score(tmp_path, "first", labels="labels")
    save_class_names(tmp_path / "first", liver=1, tumour=2)
    assert run_score(tmp_path, "first", labels="labels")["dice"].tolist() == [1, 1]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("labels", ["labels", None])
def test_quantised_probability_images_are_scaled(tmp_path, dtype, labels):
    probabilities = np.linspace(0, 0.95, 63).reshape(7, 9)
    save_png(tmp_path / "labels/a.png", (probabilities > 0.4).astype(np.uint8) * 255)
    for name in ("first", "second"):
        save_png(tmp_path / name / "a.png", np.rint(probabilities * np.iinfo(dtype).max).astype(dtype))
    assert run_score(tmp_path, "first", "second", labels=labels).index.tolist() == ["1"]
    np.testing.assert_allclose(read_probability(tmp_path, 1).squeeze().T, probabilities, atol=1 / 255)


def test_no_file_is_skipped_silently(tmp_path):
    for path in ("labels/a.nii", "labels/unpredicted.nii", "first/a.nii", "first/unlabelled.nii"):
        save_nifti(tmp_path / path, LABEL)
    with pytest.raises(InputError, match=r"unlabelled\.nii: .* has no label"):
        run_score(tmp_path, "first", labels="labels")
    assert json.loads((tmp_path / "output/run.json").read_text())["unscored_cases"] == ["unpredicted"]
    with pytest.raises(InputError, match="both a prediction and a label"):
        run_score(tmp_path, "labels", labels="labels")
    (tmp_path / "first/b.h5").touch()
    with pytest.raises(InputError, match=r"b\.h5: not a format"):
        run_score(tmp_path, "first")


@pytest.mark.parametrize("encoding", ["percent", "votes"])
def test_integer_probabilities_are_not_taken_as_classes(tmp_path, encoding):
    percentages = scipy.ndimage.gaussian_filter((LABEL == 1) * 100.0, 1)
    vote_counts = np.choose(LABEL, [0, 5, 1])
    save_nifti(tmp_path / "first/a.nii", (percentages if encoding == "percent" else vote_counts).astype(np.uint8))
    save_nifti(tmp_path / "labels/a.nii", LABEL)
    with pytest.raises(InputError, match="probabilities"):
        run_score(tmp_path, "first", labels="labels")


@pytest.mark.parametrize("filename", ["seg.nii", "liver.nii"])
def test_subdirectories_name_cases_whose_files_have_one_name(tmp_path, filename):
    for case_name, value in (("p1", 1), ("p2", 2)):
        save_nifti(tmp_path / "first" / case_name / filename, np.uint8(value == LABEL))
        save_nifti(tmp_path / "labels" / case_name / "gt.nii", np.uint8(value == LABEL))
    results = run_score(tmp_path, "first", labels="labels").set_index("case")
    assert results["volume"].to_dict() == results["label_volume"].to_dict() == {"p1": 24, "p2": 4}


def test_ignored_voxels_are_not_scored_as_background(tmp_path):
    for name in ("first", "labels"):
        save_nifti(tmp_path / name / "a.nii", LABEL)
        save_class_names(tmp_path / name, liver=1, ignore=2)
    with pytest.raises(InputError, match="'ignore' label"):
        run_score(tmp_path, "first", labels="labels")


def test_data_set_without_real_labels_is_refused_with_the_cause(tmp_path):
    for path in ("first/a.nii", "data/images/a.nii"):
        save_nifti(tmp_path / path, LABEL)
    with pytest.raises(InputError, match="has no labels"):
        run_score(tmp_path, "first", labels="data")
    write_image(tmp_path / "data/labels/a.nii", Image(LABEL[None], np.eye(4)), is_prediction=True)
    with pytest.raises(InputError, match="unedited prediction"):
        run_score(tmp_path, "first", labels="data")
