"""The `score` command, against Dice and variances that are computed directly."""

import itertools

import nibabel
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sigmadice.cli import main


def compute_dice(first_mask, second_mask):
    return 2 * (first_mask & second_mask).sum() / (first_mask.sum() + second_mask.sum())


def save_masks(directory, masks, postfix=""):
    directory.mkdir()
    for index, mask in enumerate(masks):
        Image.fromarray(mask.astype(np.uint8) * 255).save(directory / f"case{index}{postfix}.png")
    return str(directory)


@pytest.fixture
def labels():
    masks = np.zeros((4, 20, 24), bool)
    masks[:2, 5:12, 6:15] = True
    return masks


def test_saved_masks_give_dice_sigma_and_agreement(tmp_path, labels):
    draws = np.stack([np.roll(labels, shift, 2) for shift in (0, 1, 3)])
    directories = [save_masks(tmp_path / f"pass{index}", masks, "_seg") for index, masks in enumerate(draws)]
    main(["score", *directories, "--labels", save_masks(tmp_path / "labels", labels), "--out", str(tmp_path / "out")])
    row = pd.read_csv(tmp_path / "out/results.csv").set_index("case").loc["case0"]
    assert row["dice"] == pytest.approx(compute_dice(draws[:, 0].mean(0) >= 0.5, labels[0]))
    assert row["sigma_dice"] == pytest.approx(np.std([compute_dice(mask, labels[0]) for mask in draws[:, 0]], ddof=1))
    assert row["agreement"] == pytest.approx(
        np.mean([compute_dice(*pair) for pair in itertools.combinations(draws[:, 0], 2)])
    )
    assert "case0" in (tmp_path / "out/report.html").read_text()


def test_empty_labels_do_not_raise_the_dice_of_an_empty_prediction(tmp_path, labels):
    directories = [save_masks(tmp_path / "empty", labels & False), save_masks(tmp_path / "full", labels | True)]
    label_directory = save_masks(tmp_path / "labels", labels)
    main(["score", *directories, "--as", "models", "--labels", label_directory, "--out", str(tmp_path / "out")])
    models = pd.read_csv(tmp_path / "out/models.csv")[["dice_mean", "miss_rate", "false_alarm_rate", "n_negative"]]
    np.testing.assert_allclose(models, [[0, 1, 0, 2], [compute_dice(labels[0], labels[0] | True), 0, 1, 2]], atol=1e-6)


def test_probabilities_without_labels_give_variance_and_volumes(tmp_path):
    draws = np.random.default_rng(0).dirichlet([1, 1, 1], (3, 6, 7, 5)).astype(np.float32)
    for index, draw in enumerate(draws):
        (tmp_path / str(index)).mkdir()
        nibabel.save(nibabel.Nifti1Image(draw, np.diag([2.0, 1, 1, 1])), tmp_path / f"{index}/scan.nii.gz")
    main(["score", *(str(tmp_path / name) for name in "012"), "--out", str(tmp_path / "out")])
    variance = nibabel.load(tmp_path / "out/maps/scan/variance_2.nii.gz").get_fdata()
    np.testing.assert_allclose(variance, draws[..., 2].var(0, ddof=1), atol=2**-16)
    volumes = pd.read_csv(tmp_path / "out/results.csv").sort_values("class")["volume"]
    assert volumes.tolist() == pytest.approx(2 * np.bincount(draws.mean(0).argmax(-1).ravel())[1:])


def test_missing_prediction_fails_its_case_and_repeated_directory_is_refused(tmp_path, labels):
    directories = [save_masks(tmp_path / "a", labels), save_masks(tmp_path / "b", labels[:3])]
    output_arguments = ["--out", str(tmp_path / "out")]
    with pytest.raises(SystemExit, match="b has no prediction"):
        main(["score", *directories, *output_arguments])
    assert len(pd.read_csv(tmp_path / "out/results.csv")) == 3
    with pytest.raises(SystemExit, match="listed twice"):
        main(["score", directories[0], directories[0], *output_arguments])
