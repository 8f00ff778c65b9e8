"""Training and evaluating the bundles on a GPU."""

import pandas as pd
import pytest
import torch

from sigmadice.bundle.running import run_config
from sigmadice.bundle.template import write_bundle

pytestmark = pytest.mark.gpu

QUIET_SETTINGS = {"progress": False, "previews": False, "report": False}
SMALL_SETTINGS = {"steps": 200, "features": [8, 8, 8], "batch_size": 8, "learning_rate": 0.02, "calibrate": False}
BUNDLES = [("unet", {}), ("sde_unet", {}), ("sde_unet", {"preset": "paper"})]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory, write_blobs):
    return write_blobs(tmp_path_factory.mktemp("data"), 24, (24, 32))


@pytest.mark.parametrize(("name", "settings"), BUNDLES)
def test_gpu_trained_bundle_has_the_same_dice_on_cpu_and_in_mixed_precision(name, settings, data_directory, tmp_path):
    bundle = tmp_path / "bundle"
    mean_scores = []
    write_bundle(name, bundle, SMALL_SETTINGS | settings)
    run_config(bundle, "train", dataset_dir=data_directory, device="cuda", **QUIET_SETTINGS)
    assert all(tensor.is_cpu for tensor in torch.load(bundle / "models/model.pt", weights_only=True).values())
    for index, device_settings in enumerate([{"device": "cpu"}, {"device": "cuda"}, {"device": "cuda", "amp": True}]):
        run_config(
            bundle,
            "evaluate",
            dataset_dir=data_directory,
            output_dir=tmp_path / str(index),
            passes=40,
            **QUIET_SETTINGS | device_settings,
        )
        mean_scores.append(pd.read_csv(tmp_path / str(index) / "results.csv")[["dice", "agreement"]].mean())
    assert mean_scores[0]["dice"] > 0.8
    for scores in mean_scores[1:]:
        assert scores.to_numpy() == pytest.approx(mean_scores[0].to_numpy(), abs=0.02)
