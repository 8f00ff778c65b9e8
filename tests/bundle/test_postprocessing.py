"""The choice of the threshold and the component filter, the check for unlearnt classes, and their effect on runs."""

import json
import shutil
import zipfile

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from monai import transforms
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from PIL import Image
from skimage import measure
from torch import nn

from sigmadice.bundle.postprocessing import choose_postprocessing, choose_threshold_index
from sigmadice.bundle.record import read_plan, read_record
from sigmadice.bundle.running import run_config
from sigmadice.bundle.sample_prediction import SamplePredictor
from sigmadice.bundle.template import write_bundle
from sigmadice.bundle.training_data import TrainingData
from sigmadice.bundle.unlearnt_classes import find_unlearnt_classes, read_unlearnt_classes
from sigmadice.cli import main
from sigmadice.errors import InputError
from sigmadice.review.calibration import calibrate_bundle
from sigmadice.transforms import KeepLargestComponent

QUIET_SETTINGS = {"progress": False, "threads": 1, "previews": False, "report": False, "passes": 3}
SMALL_SETTINGS = {"steps": 60, "features": [4, 8], "batch_size": 8, "learning_rate": 0.03, "amp": False}
CASE_COUNT = 24
SHAPE = (24, 24)
LARGE_BOX = np.s_[2:8, 2:8]
SMALL_BOX = np.s_[14:18, 14:18]


def create_mask(*boxes):
    mask = np.zeros(SHAPE, np.uint8)
    for box in boxes:
        mask[box] = 1
    return mask


def write_dataset(directory, labels):
    """Write one patient for each label. Only class 1 is visible in the images."""
    rng = np.random.default_rng(0)
    for subdirectory in ("images", "labels"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    for index, label in enumerate(labels):
        pixels = (60 + 120 * (label == 1) + rng.normal(0, 10, SHAPE)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"images/case{index:02}.png")
        Image.fromarray(label).save(directory / f"labels/case{index:02}.png")
    return directory


def load_data(directory, labels, **settings):
    return TrainingData(str(write_dataset(directory, labels)), **settings)


def get_case_index(sample):
    return int(sample.name.removeprefix("case"))


class StubPredictor(SamplePredictor):
    """Returns `compute_probabilities(sample, labels)`, where `labels` is (class, *spatial), and records each sample."""

    def __init__(self, data, compute_probabilities):
        super().__init__(nn.Identity(), data)
        self.compute_probabilities = compute_probabilities
        self.predicted_samples = []

    def predict_probabilities(self, sample):
        self.predicted_samples.append(sample)
        preprocessed = self.data.sample_cache[sample]
        labels = np.stack([preprocessed.get_class_mask(index) for index in range(len(self.data.plan.classes))])
        return torch.tensor(self.compute_probabilities(sample, labels), dtype=torch.float32)


@pytest.fixture(scope="module")
def box_data(tmp_path_factory):
    return load_data(tmp_path_factory.mktemp("boxes"), [create_mask(LARGE_BOX)] * CASE_COUNT)


def add_false_component(_, labels):
    return np.maximum(labels, create_mask(np.s_[10:14, 10:14]))


def test_filter_is_chosen_on_training_patients_only(box_data):
    predictor = StubPredictor(box_data, add_false_component)
    plan, summary = choose_postprocessing(predictor)
    assert (plan.largest_component_classes, plan.threshold) == ((1,), 0.5)
    assert summary == {"cases": len(box_data.samples), "dice_before": round(72 / 88, 4), "dice_after": 1}
    assert set(predictor.predicted_samples) == set(box_data.parts.train)


@pytest.mark.parametrize(("part", "expected"), [("train", ()), ("validation", (1,)), ("test", (1,))])
def test_one_training_label_with_two_components_prevents_the_filter(box_data, tmp_path, part, expected):
    labels = [create_mask(LARGE_BOX)] * CASE_COUNT
    labels[get_case_index(getattr(box_data.parts, part)[0])] = create_mask(LARGE_BOX, np.s_[20, 20])
    plan, _ = choose_postprocessing(StubPredictor(load_data(tmp_path, labels), add_false_component))
    assert plan.largest_component_classes == expected


def test_labels_are_judged_before_resampling(tmp_path):
    diagonal = np.zeros((16, 16, 4), np.uint8)
    diagonal[np.arange(15), np.arange(15)] = 1
    for index in range(10):
        image = np.random.default_rng(index).normal(size=diagonal.shape).astype(np.float32)
        for subdirectory, array in (("images", image), ("labels", diagonal)):
            (tmp_path / subdirectory).mkdir(exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(array, np.diag([2, 2, 2, 1])), tmp_path / subdirectory / f"{index}.nii")
    data = TrainingData(str(tmp_path), holdout=False, spacing=[2, 6, 2])
    assert (
        measure.label(diagonal).max() == 1 < measure.label(data.sample_cache[data.samples[0]].get_class_mask(0)).max()
    )
    plan, _ = choose_postprocessing(StubPredictor(data, lambda _, labels: np.zeros(labels.shape)))
    assert plan.largest_component_classes == (1,)


def test_filter_that_lowers_dice_is_rejected(box_data):
    def split_label(_, labels):
        return labels & ~create_mask(np.s_[4, :], np.s_[-5, :]).astype(bool)

    assert choose_postprocessing(StubPredictor(box_data, split_label))[0].largest_component_classes == ()


def test_nothing_is_chosen_from_few_patients(box_data):
    data = TrainingData(box_data.dataset_dir, p=50)
    assert choose_postprocessing(StubPredictor(data, add_false_component)) == (data.plan, {})


@pytest.mark.parametrize(("is_threshold_fixed", "expected"), [(False, 0.3), (True, 0.5)])
def test_threshold_separates_the_label_from_the_background(box_data, is_threshold_fixed, expected):
    predictor = StubPredictor(box_data, lambda _, labels: np.where(labels, 0.35, 0.25))
    assert choose_postprocessing(predictor, is_threshold_fixed)[0].threshold == expected


@pytest.mark.parametrize(
    ("candidate_dice", "expected_index"),
    [
        pytest.param([0.7, 0.0, 1.0, np.nan], 1, id="better"),
        pytest.param([0.503, 0.0, 1.0, np.nan], 0, id="negligible gain"),
        pytest.param([0.7, 0.0, 0.0, np.nan], 0, id="more false alarms"),
        pytest.param([0.0, 1.0, 1.0, np.nan], 0, id="only empty masks"),
    ],
)
def test_threshold_must_help_positive_cases_without_harming_all(candidate_dice, expected_index):
    dice = np.array([[0.5, 0.0, 1.0, np.nan], candidate_dice])[..., None]
    assert choose_threshold_index(dice, np.array([[True], [False], [False], [False]])) == expected_index


@pytest.mark.parametrize("one_hot", [None, 3])
def test_transform_equals_monais_and_keeps_metadata(box_data, one_hot):
    plan = box_data.plan.model_copy(
        update={"classes": {"a": 4, "b": 9}, "activation": "softmax", "largest_component_classes": (9,)}
    )
    scores = MetaTensor(torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(0)), torch.eye(4) * 2)
    mask = transforms.AsDiscrete(argmax=True, to_onehot=one_hot)(scores)
    original_mask = mask.clone()
    filtered_mask = KeepLargestComponent(plan)(mask)
    expected = transforms.KeepLargestConnectedComponent([2], is_onehot=bool(one_hot))(mask.clone())
    assert torch.equal(filtered_mask, expected)
    assert not torch.equal(filtered_mask, mask)
    assert torch.equal(mask, original_mask)
    assert torch.equal(filtered_mask.affine, scores.affine)
    with pytest.raises(InputError, match="holds scores"):
        KeepLargestComponent(plan)(scores)
    with pytest.raises(InputError, match="mask of one case"):
        KeepLargestComponent(plan)(mask[None])


def describe_failures(predictor):
    return [(failure.name, failure.part, failure.cases, failure.dice) for failure in find_unlearnt_classes(predictor)]


def test_learnt_class_is_scored_on_few_samples(box_data):
    predictor = StubPredictor(box_data, lambda _, labels: labels)
    assert describe_failures(predictor) == []
    assert len(predictor.predicted_samples) == np.ceil(0.1 * len(box_data.samples))


def test_class_that_one_training_case_has_right_is_unlearnt(box_data):
    predictor = StubPredictor(box_data, lambda sample, labels: labels * (sample is box_data.samples[0]))
    case_count = len(box_data.samples)
    assert describe_failures(predictor) == [("1", "training", case_count, round(1 / case_count, 4))]


def test_memorised_class_is_unlearnt(tmp_path):
    data = load_data(tmp_path, [create_mask(LARGE_BOX)] * 35)
    predictor = StubPredictor(data, lambda sample, labels: labels * (sample in data.samples))
    assert describe_failures(predictor) == [("1", "validation", 5, 0)]
    assert not set(predictor.predicted_samples) & set(data.parts.test)


def test_class_without_a_training_label_is_unlearnt(box_data, tmp_path):
    labels = [create_mask(LARGE_BOX)] * CASE_COUNT
    labels[get_case_index(box_data.parts.test[0])] = create_mask(LARGE_BOX) + 2 * create_mask(SMALL_BOX)
    predictor = StubPredictor(
        load_data(tmp_path, labels), lambda _, labels: np.concatenate([~labels.any(0, keepdims=True), labels])
    )
    assert describe_failures(predictor) == [("2", "training", 0, None)]


def test_damaged_record_is_refused(tmp_path):
    assert read_unlearnt_classes(tmp_path) == []
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/metadata.json").write_text(json.dumps({"sigmadice": {"unlearnt_classes": ["a"]}}))
    with pytest.raises(InputError, match=r"metadata\.json: unlearnt_classes is damaged"):
        read_unlearnt_classes(tmp_path)


def write_random_dataset(directory, has_invisible_class):
    rng = np.random.default_rng(1)
    labels = [np.roll(create_mask(LARGE_BOX), rng.integers(0, 16, 2), (0, 1)) for _ in range(CASE_COUNT)]
    for label in labels if has_invisible_class else ():
        label.flat[rng.choice(np.flatnonzero(label == 0))] = 2
    return write_dataset(directory, labels)


def train_bundle(bundle_name, directory, data_directory, **settings):
    write_bundle(bundle_name, directory, SMALL_SETTINGS | {"calibrate": False} | settings)
    run_config(directory, "train", dataset_dir=data_directory, **QUIET_SETTINGS)
    return directory


def run_bundle(bundle, config_name, data_directory, output_directory, **settings):
    settings = QUIET_SETTINGS | settings
    run_config(bundle, config_name, dataset_dir=data_directory, output_dir=output_directory, **settings)
    return pd.read_csv(output_directory / "results.csv", dtype={"class": str})


def read_model_card(bundle, output_directory):
    main(["package", str(bundle), "--out", str(output_directory)])
    with zipfile.ZipFile(next(output_directory.glob("*.zip"))) as archive:
        return archive.read(f"{bundle.name}/docs/README.md").decode()


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_random_dataset(tmp_path_factory.mktemp("data"), has_invisible_class=False)


@pytest.fixture(scope="module", params=["unet", pytest.param("sde_unet", marks=pytest.mark.slow)])
def bundle(request, tmp_path_factory, data_directory):
    return train_bundle(request.param, tmp_path_factory.mktemp("bundles") / "boxes", data_directory)


@pytest.fixture(scope="module")
def two_box_directory(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("two_boxes"), [create_mask(LARGE_BOX, np.s_[14:19, 14:19])])


@pytest.fixture
def unfiltered_bundle(bundle, tmp_path):
    directory = shutil.copytree(bundle, tmp_path / "unfiltered")
    metadata = json.loads((directory / "configs/metadata.json").read_text())
    del metadata["sigmadice"]["plan"]["largest_component_classes"]
    (directory / "configs/metadata.json").write_text(json.dumps(metadata))
    return directory


def test_mask_and_every_pass_lose_the_second_component(bundle, unfiltered_bundle, two_box_directory, tmp_path):
    assert read_record(bundle)["unlearnt_classes"] == []
    for directory, component_count in ((bundle, 1), (unfiltered_bundle, 2)):
        run_directory = tmp_path / f"run{component_count}"
        row = run_bundle(directory, "evaluate", two_box_directory, run_directory, maps=True).iloc[0]
        mask = np.array(Image.open(run_directory / "maps/case00/mask.png")) > 0
        assert measure.label(mask).max() == component_count
        assert row["dice_deterministic"] == pytest.approx(row["dice"], abs=0.08)
        pass_volume = pd.read_csv(run_directory / "passes.csv")["volume"].median()
        assert pass_volume == pytest.approx(36 if component_count == 1 else 36 + 25, abs=10)


def test_plain_monai_applies_the_filter(bundle):
    parser = ConfigParser()
    parser.read_config(bundle / "configs/inference.json")
    parser["bundle_root"] = str(bundle)
    parser.read_meta(bundle / "configs/metadata.json")
    logits = torch.tensor(create_mask(LARGE_BOX, SMALL_BOX)[None] * 20.0 - 10)
    mask = parser.get_parsed_content("postprocessing")({"pred": logits})["pred"]
    np.testing.assert_array_equal(mask[0], create_mask(LARGE_BOX))


def test_calibration_is_bound_to_the_filter(bundle, unfiltered_bundle, data_directory, tmp_path):
    filtered_bundle = shutil.copytree(bundle, tmp_path / "filtered")
    run_bundle(filtered_bundle, "evaluate", data_directory, tmp_path / "labelled")
    for directory in (filtered_bundle, unfiltered_bundle):
        calibrate_bundle(tmp_path / "labelled", directory, level=0.6)
        results = run_bundle(directory, "inference", data_directory, tmp_path / "run", limit=1, maps=False)
        assert ("dice_lower" in results) == (directory == filtered_bundle)
    assert "another pipeline" in (tmp_path / "run/run.json").read_text()


@pytest.mark.slow
def test_setting_disables_the_choice_and_the_card_names_the_steps(data_directory, tmp_path):
    bundles = [
        train_bundle("unet", tmp_path / str(is_enabled), data_directory, postprocess=is_enabled)
        for is_enabled in (True, False)
    ]
    assert [read_plan(str(bundle)).largest_component_classes for bundle in bundles] == [(1,), ()]
    assert (bundles[0] / "models/model.pt").read_bytes() == (bundles[1] / "models/model.pt").read_bytes()
    assert ", then only the largest component of 1 |" in read_model_card(bundles[0], tmp_path / "package")


@pytest.mark.slow
@pytest.mark.parametrize(("bundle_name", "holdout"), [("unet", False), ("sde_unet", True)])
def test_unlearnt_class_is_reported_and_never_cleared(bundle_name, holdout, tmp_path, capsys):
    data_directory = write_random_dataset(tmp_path / "data", has_invisible_class=True)
    bundle = train_bundle(bundle_name, tmp_path / "bundle", data_directory, holdout=holdout)
    assert "class 2 was not learnt: its mean Dice on" in capsys.readouterr().err
    assert [entry["name"] for entry in read_record(bundle)["unlearnt_classes"]] == ["2"]
    if holdout:
        run_bundle(bundle, "evaluate", data_directory, tmp_path / "labelled")
        calibration = calibrate_bundle(tmp_path / "labelled", bundle, acceptable=0.01, level=0.6)
        assert all(trial.flagged for trial in calibration.trials)
    else:
        assert "**The class 2 was not learnt**" in read_model_card(bundle, tmp_path / "package")
    rows = run_bundle(bundle, "inference", data_directory, tmp_path / "run", limit=3, report=True)
    assert (rows["reason"].str.contains("class was not learnt", na=False) == (rows["class"] == "2")).all()
    assert (rows["case_status"] == "review").all()
    assert "The model did not learn the class 2" in (tmp_path / "run/report.html").read_text()
    rows = run_bundle(bundle, "inference", data_directory, tmp_path / "run", limit=1, classes=["1"])
    assert "not learnt" not in rows.to_csv()
