"""Small nnU-Net models with hand-set weights, and data sets for them."""

import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch

from sigmadice.cli import main
from sigmadice.data.loading import create_image_source, load_image, write_image


@pytest.fixture(scope="session")
def nnunet():
    return pytest.importorskip("nnunetv2", reason="nnU-Net has an environment of its own: run .ci/nnunet")


@pytest.fixture(scope="session")
def predict(nnunet):
    def run_predict(model, images, output_directory, *options):
        main(
            [
                "nnunet",
                "predict",
                *map(str, ["-m", model, "-i", images, "-o", output_directory, "-device", "cpu", *options]),
            ]
        )
        return pd.read_csv(output_directory / "results.csv").sort_values(["case", "class"], ignore_index=True)

    return run_predict


@pytest.fixture
def write_model(nnunet, tmp_path, monkeypatch):
    """Writes a model that thresholds intensity into two classes, slightly differently for each fold and mirroring."""
    monkeypatch.setenv("nnUNet_extTrainer", str(Path(__file__).with_name("trainers")))
    monkeypatch.delenv("nnUNet_preprocessed", raising=False)

    def write_model_directory(
        patch_size=(16, 16, 16),
        spacing=(1, 1, 1),
        reader="SimpleITKIO",
        transpose=(0, 1, 2),
        fold_count=2,
        previous_stage=None,
        **overrides,
    ):
        directory = tmp_path / "model"
        directory.mkdir()
        configuration = {
            "patch_size": patch_size,
            "spacing": spacing,
            "architecture": {},
            "previous_stage": previous_stage,
        }
        configuration |= {"preprocessor_name": "DefaultPreprocessor", "use_mask_for_norm": [False]}
        configuration["normalization_schemes"] = ["NoNormalization"]
        for kind in ("data", "seg", "probabilities"):
            configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
            configuration[f"resampling_fn_{kind}_kwargs"] = {"is_seg": kind == "seg", "order": 1}
        plans = {"dataset_name": "Dataset900_Boxes", "plans_name": "nnUNetPlans", "image_reader_writer": reader}
        plans |= {"transpose_forward": transpose, "transpose_backward": [transpose.index(axis) for axis in range(3)]}
        plans |= {"foreground_intensity_properties_per_channel": {"0": {}}, "label_manager": "LabelManager"}
        (directory / "plans.json").write_text(json.dumps(plans | {"configurations": {"only": configuration}}))
        labels = {"background": 0, "dim": 1, "bright": 2}
        description = {"channel_names": {"0": "any"}, "labels": labels, "file_ending": ".nii.gz"} | overrides
        (directory / "dataset.json").write_text(json.dumps(description))
        # The slope and the offset of each output channel, as a function of the intensity.
        coefficients = [(1, -90), (1, -150)] if "regions_class_order" in description else [(0, 0), (1, -90), (2, -240)]
        slopes, offsets = 0.1 * torch.tensor(coefficients).T
        for fold in range(fold_count):
            shape = (len(coefficients), 3 if previous_stage else 1, *[3] * len(patch_size))
            weight = 0.001 * torch.randn(shape, generator=torch.Generator().manual_seed(fold))
            weight[(slice(None), 0, *[1] * len(patch_size))] += slopes
            weight[1:, 1:] *= 100
            checkpoint = {"network_weights": {"0.weight": weight, "0.bias": offsets.clone()}}
            checkpoint |= {"trainer_name": "nnUNetTrainerBrightness", "init_args": {"configuration": "only"}}
            checkpoint["inference_allowed_mirroring_axes"] = tuple(range(len(patch_size)))
            (directory / f"fold_{fold}").mkdir()
            torch.save(checkpoint, directory / f"fold_{fold}/checkpoint_final.pth")
        return directory

    return write_model_directory


@pytest.fixture
def write_raw(tmp_path, write_blobs):
    """Writes simulated boxes in nnU-Net's layout, with a margin of zeros for it to crop."""

    def write_raw_directory(count, shape, affine):
        blobs = write_blobs(tmp_path / "blobs", count, shape, (1, 2), affine=affine)
        raw_directory = tmp_path / "raw"
        for path in sorted((blobs / "images").iterdir()):
            name, file_ending = path.name.split(".", 1)
            for source, target in ((path, f"imagesTr/{name}_0000"), (blobs / "labels" / path.name, f"labelsTr/{name}")):
                image = load_image(create_image_source(source))
                image.array[:, :2] = 0
                image.array[:, :, -3:] = 0
                write_image(
                    raw_directory / f"{target}.{file_ending}", replace(image, array=image.array.astype("uint8"))
                )
        return raw_directory

    return write_raw_directory
