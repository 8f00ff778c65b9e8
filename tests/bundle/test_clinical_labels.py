"""Both bundles, trained and evaluated on structures that are undrawn in most cases or that overlap."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sigmadice.bundle.batches import Batches
from sigmadice.bundle.running import run_config
from sigmadice.bundle.template import write_bundle
from sigmadice.bundle.training_data import TrainingData
from sigmadice.runs.scoring import score_predictions

QUIET_SETTINGS = {"progress": False, "threads": 1, "passes": 4, "amp": False}
TRAINING_SETTINGS = {"steps": 120, "features": [8, 8, 8], "batch_size": 8, "learning_rate": 0.03}
CASE_COUNT = 40


def write_structures(root, spot_offset):
    """Write a grey organ and a bright spot that every image shows. The spot is drawn in one case out of three."""
    rng = np.random.default_rng(0)
    for index in range(CASE_COUNT):
        organ, spot = np.zeros((2, 24, 24), bool)
        row, column = rng.integers(0, 6, 2)
        organ[row : row + 10, column : column + 10] = True
        spot[row + spot_offset : row + spot_offset + 6, column + 2 : column + 8] = True
        directory = root / f"p{index:02}" / "structures"
        directory.mkdir(parents=True)
        pixels = 40 + 70 * organ + 140 * spot + rng.normal(0, 3, organ.shape)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory.parent / "image.png")
        for name, mask in {"organ": organ, "spot": spot}.items():
            if name == "organ" or index % 3 == 0:
                Image.fromarray(255 * mask.astype(np.uint8)).save(directory / f"{name}.png")
    return root


def train_and_evaluate(name, data_directory, root):
    write_bundle(name, root / "bundle", TRAINING_SETTINGS)
    run_config(root / "bundle", "train", dataset_dir=data_directory, **QUIET_SETTINGS)
    paths = {"dataset_dir": data_directory, "output_dir": root / "run"}
    run_config(root / "bundle", "evaluate", part="untrained", maps=True, **paths, **QUIET_SETTINGS)
    return pd.read_csv(root / "run/results.csv")


def assert_undrawn_spots_are_found_and_unscored(results):
    spots = results[results["class"] == "spot"]
    is_drawn = spots["case"].str[1:3].astype(int) % 3 == 0
    assert spots["dice"].notna().tolist() == spots["label_volume"].notna().tolist() == is_drawn.tolist()
    assert 0 < is_drawn.sum() < len(spots)
    # If an undrawn spot were background, two labels out of three would teach the network to leave it out.
    assert spots["volume"].between(24, 48).all()
    assert (results.groupby("class")["dice"].mean() > 0.85).all()


def test_batches_mark_undrawn_classes(tmp_path):
    batches = Batches(TrainingData(str(write_structures(tmp_path, 12))), steps=1, seed=0)
    samples = batches.data.parts.train
    for sample in samples[:6]:
        masks = batches.create_lesion_batch([sample], 1)["label"][0, 0]
        is_drawn = int(sample.name[1:3]) % 3 == 0
        assert masks.flatten(1).sum(1).tolist() == [100, 36 if is_drawn else -masks[1].numel()]
        assert (batches.data.sample_cache[sample].get_class_mask(1) is not None) == is_drawn


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unet", "sde_unet"])
def test_structure_is_learnt_from_the_cases_that_have_it(name, tmp_path):
    results = train_and_evaluate(name, write_structures(tmp_path / "data", spot_offset=12), tmp_path)
    assert_undrawn_spots_are_found_and_unscored(results)


@pytest.mark.parametrize("has_raters", [False, True])
def test_batches_keep_shared_voxels(tmp_path, has_raters):
    write_structures(tmp_path, spot_offset=2)
    rows = [f"p{index:02}/image.png" + f",p{index:02}/structures" * 3 for index in range(0, CASE_COUNT, 3)]
    (tmp_path / "cases.csv").write_text("\n".join(["image,label,rater_1,rater_2", *rows]))
    data = TrainingData(str(tmp_path), batch_size=4)
    assert data.plan.activation == "sigmoid"
    (batch,) = Batches(data, steps=1, seed=0, raters=has_raters)
    organ, spot = batch["label"].unbind(2)
    assert organ.shape[:2] == (4, 2 if has_raters else 1)
    assert spot.flatten(2).any(2).all()
    assert (spot <= organ).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unet", "sde_unet"])
def test_overlapping_structures_are_learnt_scored_and_written_with_all_voxels(name, tmp_path):
    data_directory = write_structures(tmp_path / "data", spot_offset=2)
    results = train_and_evaluate(name, data_directory, tmp_path)
    assert_undrawn_spots_are_found_and_unscored(results)
    assert (results.loc[results["class"] == "organ", "label_volume"] == 100).all()
    for directory in (tmp_path / "run/maps").iterdir():
        organ, spot = (np.asarray(Image.open(directory / f"mask_{name}.png")) > 0 for name in ("organ", "spot"))
        assert (organ & spot).sum() >= 24
    score_predictions([tmp_path / "run"], "passes", data_directory, tmp_path / "scored")
    dice, scored_dice = (
        table.set_index(["case", "class"])["dice"].sort_index()
        for table in (results, pd.read_csv(tmp_path / "scored/results.csv"))
    )
    pd.testing.assert_series_equal(scored_dice, dice, atol=0.02)
