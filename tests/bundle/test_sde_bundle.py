"""The `sde_unet` bundle, from training to export."""

import json

import monai.bundle
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image

from sigmadice.bundle.running import run_config
from sigmadice.bundle.sde import preset_batches, preset_data
from sigmadice.bundle.template import write_bundle
from sigmadice.cli import main
from sigmadice.networks.epistemic import WeightPosterior

QUIET_SETTINGS = {"progress": False, "threads": 1, "previews": False, "report": False}
SMALL_SETTINGS = {"steps": 80, "features": [4, 8, 8], "batch_size": 8, "learning_rate": 0.03, "passes": 3, "amp": False}


def train_bundle(directory, data_directory, **settings):
    write_bundle("sde_unet", directory, SMALL_SETTINGS | {"calibrate": False} | settings)
    run_config(directory, "train", dataset_dir=data_directory, **QUIET_SETTINGS)
    return directory


def run_bundle(bundle, name, data_directory, output_directory):
    run_config(bundle, name, dataset_dir=data_directory, output_dir=output_directory, passes=3, **QUIET_SETTINGS)
    return pd.read_csv(output_directory / "results.csv")


def load_network(bundle):
    return monai.bundle.load(bundle.name, bundle_dir=bundle.parent, source="local").eval()


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory, write_blobs):
    return write_blobs(tmp_path_factory.mktemp("data"), 24, (24, 32))


@pytest.fixture(scope="module")
def volume_directory(tmp_path_factory, write_blobs):
    return write_blobs(tmp_path_factory.mktemp("volumes"), 8, (16, 16, 12), values=(1, 2), affine=np.eye(4), empty=[2])


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, data_directory):
    return train_bundle(tmp_path_factory.mktemp("bundles") / "sde", data_directory)


def test_trained_bundle_is_accurate_and_reports_both_uncertainties(bundle, data_directory, tmp_path):
    results = run_bundle(bundle, "evaluate", data_directory, tmp_path / "scored")
    assert results["dice"].mean() > 0.8 and set(results["sampler"]) == {"sde"}
    assert (results[["epistemic", "aleatoric"]] > 0).all(axis=None)
    run_config(
        bundle,
        "inference",
        dataset_dir=data_directory,
        output_dir=tmp_path / "new",
        passes=3,
        limit=1,
        **QUIET_SETTINGS,
    )
    assert {"epistemic_1.nii.gz", "aleatoric_1.nii.gz"} <= {path.name for path in tmp_path.glob("new/maps/*/*")}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_monai_loads_and_exports_the_network(bundle, tmp_path):
    network = load_network(bundle)
    image = torch.randn(1, 1, 24, 32)
    assert network.novelty.whitening.any()
    script = tmp_path / "model.ts"
    config = str(bundle / "configs/inference.json")
    monai.bundle.ckpt_export(filepath=str(script), config_file=config, bundle_root=str(bundle))
    torch.testing.assert_close(torch.jit.load(script)(image), network(image))


def test_paper_preset_samples_only_slices_with_foreground(volume_directory):
    training_data = preset_data(
        "paper", dataset_dir=str(volume_directory), holdout=False, features=None, spatial_dims=None
    )
    plan = training_data.plan
    assert (plan.spatial_dims, plan.threshold, plan.activation, plan.features[-1]) == (2, 0.85, "sigmoid", 1024)
    batches = preset_batches("paper", True, data=training_data, steps=1, seed=0, foreground=0)
    _, labels = batches._sample_patches(batches.samples * 20, batches.foreground, 0, np.random.default_rng(0))
    assert len(batches.samples) == 7 and labels.flatten(1).any(1).all()


def test_default_preset_has_five_levels_for_small_images(volume_directory):
    plan = preset_data("default", dataset_dir=str(volume_directory)).plan
    assert plan.features == (16, 32, 32, 32, 32) and plan.strides == ((2, 2, 1), *[(1, 1, 1)] * 3)


@pytest.mark.parametrize(("name", "value"), [("preset", "papr"), ("draws", 1), ("threshold", 2), ("raters", "maybe")])
def test_invalid_setting_is_named_in_the_error(data_directory, tmp_path, name, value):
    with pytest.raises(SystemExit, match=name):
        train_bundle(tmp_path / "bundle", data_directory, **{name: value})
    assert not (tmp_path / "bundle/models").exists()


@pytest.mark.slow
def test_fewer_images_widen_the_weight_posterior(tmp_path, write_blobs):
    data_directory = write_blobs(tmp_path / "data", 130)

    def compute_mean_weight_std(p):
        network = load_network(train_bundle(tmp_path / f"p{p}", data_directory, p=p, steps=200))
        layers = [layer for layer in network.modules() if isinstance(layer, WeightPosterior)]
        return torch.cat([layer(torch.zeros(1, 1))[0] for layer in layers]).mean()

    assert compute_mean_weight_std(5) > 1.5 * compute_mean_weight_std(100)


@pytest.mark.slow
def test_aleatoric_matches_the_disagreement_of_raters(data_directory, bundle, tmp_path):
    """One of two raters has an empty label, so half of the pairs of draws have no overlap."""
    table = pd.read_csv(data_directory / "cases.csv").assign(rater_1=lambda table: table["label"], rater_2="empty.png")
    Image.new("L", Image.open(data_directory / table["label"][0]).size).save(data_directory / "empty.png")
    table.to_csv(data_directory / "rated.csv", index=False)
    rater_results = run_bundle(
        train_bundle(tmp_path / "rated", data_directory / "rated.csv"),
        "evaluate",
        data_directory / "rated.csv",
        tmp_path / "a",
    )
    assert rater_results["aleatoric"].mean() == pytest.approx(0.5, abs=0.1) and rater_results["dice"].mean() > 0.8
    assert run_bundle(bundle, "evaluate", data_directory, tmp_path / "b")["aleatoric"].mean() < 0.25


@pytest.mark.slow
def test_study_results_have_aleatoric(data_directory, tmp_path, write_blobs):
    study = {
        "patient": str(data_directory),
        "synthetic": str(write_blobs(tmp_path / "synthetic", 16, (24, 32), seed=1)),
    }
    study |= {"bundle": "sde_unet", "scenarios": ["addition"], "levels": [50], "splits": [0], "seeds": [0], "passes": 3}
    study |= {"workers": 1, "train": {name: value for name, value in SMALL_SETTINGS.items() if name != "passes"}}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    main(["study", str(tmp_path / "study.yaml"), "--out", str(tmp_path / "out")])
    results = pd.read_csv(tmp_path / "out/results.csv")
    assert set(results["q"]) == {0, 50} and (results["aleatoric"] > 0).all()
    metadata = json.loads((tmp_path / "out/bundles/sde_unet_p100_q50_split0_seed0/configs/metadata.json").read_text())
    assert metadata["sigmadice"]["preset"] == "default"
