"""nnU-Net's own commands, from planning to prediction: on the hippocampus, or without it on simulated boxes."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch

from sigmadice.cli import main
from sigmadice.nnunet import TRAINER_DIRECTORY

pytestmark = pytest.mark.slow
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DATASET = "Dataset501_Small"
TRAINER_SEARCH_PATH = f"{TRAINER_DIRECTORY}{os.pathsep}{Path(__file__).with_name('trainers')}"
# (trainer, fold, step count)
TRAININGS = [("FittedAdam", 0, 80), ("FittedAdam", 1, 80), ("SDE", 0, 6), ("Dropout", 0, 4)]


def run_program(nnunet_root, program, *arguments, **variables):
    variables |= {f"nnUNet_{name}": nnunet_root / name for name in ("raw", "preprocessed", "results")}
    variables = {"nnUNet_extTrainer": TRAINER_SEARCH_PATH, "nnUNet_def_n_proc": 1, "nnUNet_n_proc_DA": 0} | variables
    variables |= {"nnUNet_compile": "false"}
    environment = os.environ | {name: str(value) for name, value in variables.items()} | {"OMP_WAIT_POLICY": "passive"}
    command = [Path(sys.executable).with_name(program), *map(str, arguments)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]


@pytest.fixture(scope="module")
def nnunet_root(nnunet, request, tmp_path_factory, write_blobs):
    """The parent of nnU-Net's `raw`, `preprocessed` and `results` directories, after the `TRAININGS`."""
    nnunet_root = tmp_path_factory.mktemp("nnunet")
    try:
        data_directory = request.getfixturevalue("real_data") / "msd_hippocampus"
        table = pd.read_csv(data_directory / "cases.csv").drop_duplicates("patient")[:32]
        table.assign(**{name: f"{data_directory}/" + table[name] for name in ("image", "label")}).to_csv(
            nnunet_root / "cases.csv", index=False
        )
    except pytest.skip.Exception:
        write_blobs(nnunet_root, 64, (20, 24, 16), (1, 2), affine=np.eye(4))
    main(
        [
            "nnunet",
            "export",
            str(nnunet_root / "cases.csv"),
            "--cross-validate",
            "--out",
            str(nnunet_root / "raw" / DATASET),
        ]
    )
    options = ["-c", "3d_fullres", "-np", 1, "-npfp", 1, "--verify_dataset_integrity"]
    run_program(nnunet_root, "nnUNetv2_plan_and_preprocess", "-d", 501, *options, nnUNet_n_proc_DA=1)
    path = nnunet_root / "preprocessed" / DATASET / "nnUNetPlans.json"
    plans = json.loads(path.read_text())
    configuration = plans["configurations"]["3d_fullres"]
    configuration["batch_size"] = 2
    network = configuration["architecture"]["arch_kwargs"]
    network["features_per_stage"] = [16] * network["n_stages"]
    path.write_text(json.dumps(plans))

    def train_fold(trainer, fold, steps):
        options = ["-tr", f"nnUNetTrainer{trainer}", "-device", DEVICE]
        run_program(nnunet_root, "nnUNetv2_train", 501, "3d_fullres", fold, *options, sigmadice_steps=steps)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train_fold, *zip(*TRAININGS, strict=True)))
    return nnunet_root


def get_model_directory(nnunet_root, trainer):
    return nnunet_root / "results" / DATASET / f"nnUNetTrainer{trainer}__nnUNetPlans__3d_fullres"


def test_masks_equal_those_of_nnunetv2_predict(nnunet_root):
    options = ["-d", 501, "-c", "3d_fullres", "-tr", "nnUNetTrainerFittedAdam", "-f", 0, 1, "-device", DEVICE]
    options += ["-i", nnunet_root / "raw" / DATASET / "imagesTs", "-npp", 0, "-nps", 0]
    run_program(nnunet_root, "nnUNetv2_predict", *options, "-o", nnunet_root / "expected")
    run_program(nnunet_root, "sigmadice", "nnunet", "predict", *options, "-o", nnunet_root / "actual")
    masks = list(nnunet_root.glob("expected/*.nii.gz"))
    assert len(masks) == pd.read_csv(nnunet_root / "actual/results.csv")["case"].nunique() >= 8
    assert any(np.any(nibabel.load(path).dataobj) for path in masks)
    for path in masks:
        assert path.read_bytes() == (nnunet_root / "actual" / path.name).read_bytes()


def test_calibration_dice_equals_nnunets_validation_dice(nnunet_root, monkeypatch):
    monkeypatch.setenv("nnUNet_extTrainer", TRAINER_SEARCH_PATH)
    model_directory = get_model_directory(nnunet_root, "FittedAdam")
    raw_directory = nnunet_root / "raw" / DATASET
    main(
        [
            "nnunet",
            "calibrate",
            *map(
                str,
                [
                    "-m",
                    model_directory,
                    "--raw",
                    raw_directory,
                    "--level",
                    0.6,
                    "--out",
                    nnunet_root / "cross_validation",
                ],
            ),
        ]
    )
    actual = pd.read_csv(nnunet_root / "cross_validation/results.csv", dtype={"class": str}).set_index(
        ["case", "class"]
    )["dice"]
    names = list(json.loads((raw_directory / "dataset.json").read_text())["labels"])
    expected = {
        (Path(case["prediction_file"]).name.removesuffix(".nii.gz"), names[int(value)]): metrics["Dice"]
        for path in model_directory.glob("fold_*/validation/summary.json")
        for case in json.loads(path.read_text())["metric_per_case"]
        for value, metrics in case["metrics"].items()
    }
    assert actual.to_dict() == pytest.approx(expected, abs=0.002)  # Its threads, and so its rounding, may differ.


@pytest.mark.parametrize("trainer", ["Dropout", "SDE"])
def test_trainers_run_and_their_networks_are_sampled(trainer, nnunet_root, predict, tmp_path):
    checkpoint = torch.load(
        get_model_directory(nnunet_root, trainer) / "fold_0/checkpoint_final.pth", weights_only=False
    )
    assert np.isfinite(checkpoint["logging"]["train_losses"] + checkpoint["logging"]["val_losses"]).all()
    assert trainer != "SDE" or checkpoint["network_weights"]["novelty.whitening"].any()
    options = ["-num_parts", 8, "--passes", 3, "-device", DEVICE]
    results = predict(
        get_model_directory(nnunet_root, trainer), nnunet_root / "raw" / DATASET / "imagesTs", tmp_path, *options
    )
    assert set(results["sampler"]) == {trainer.lower()}
    assert max(nibabel.load(path).get_fdata().max() for path in tmp_path.glob("maps/*/variance_*")) > 0
    draws = pd.read_csv(tmp_path / "passes.csv")
    assert draws["pass"].nunique() == 3 and (draws["draw"].nunique() > 1) == (trainer == "SDE")


@pytest.mark.parametrize("network", ["PlainConvUNet", "ResidualEncoderUNet"])
def test_dropout_is_on_the_two_deepest_levels_and_keeps_state_dict_keys(network, nnunet_root):
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    from sigmadice.nnunet.trainers.dropout import nnUNetTrainerDropout, nnUNetTrainerFitted

    plans = PlansManager(str(get_model_directory(nnunet_root, "Dropout") / "plans.json"))
    configuration = plans.get_configuration("3d_fullres")
    architecture = configuration.configuration["architecture"]
    architecture["network_class_name"] = architecture["network_class_name"].replace("PlainConvUNet", network)
    architecture["arch_kwargs"] |= {
        "n_stages": 4,
        "features_per_stage": [2] * 4,
        "kernel_sizes": 3,
        "strides": [1, 2, 2, 2],
    }
    architecture["arch_kwargs"] |= {"n_conv_per_stage_decoder": 1}
    del architecture["arch_kwargs"]["n_conv_per_stage"]
    architecture["arch_kwargs"]["n_conv_per_stage" if network == "PlainConvUNet" else "n_blocks_per_stage"] = 1
    dropout_network = nnUNetTrainerDropout.build_network_architecture(plans, configuration, 1, 3)
    stock_network = nnUNetTrainerFitted.build_network_architecture(plans, configuration, 1, 3)
    dropout_network.load_state_dict(stock_network.state_dict())
    sizes = []
    for layer in dropout_network.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.register_forward_hook(lambda _, __, output: sizes.append(output.shape[-1]))
    dropout_network(torch.ones(1, 1, 16, 16, 16))
    assert sizes == [4, 2, 4]
