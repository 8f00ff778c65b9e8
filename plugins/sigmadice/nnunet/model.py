"""Loading a trained nnU-Net model."""

import contextlib
import copy
import io
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from nnunetv2.configuration import default_num_processes
from nnunetv2.utilities.file_path_utilities import get_output_folder
from torch import nn

from sigmadice.errors import InputError, describe_root_cause, raise_problems
from sigmadice.nnunet import TRAINER_DIRECTORY
from sigmadice.nnunet.predictor import FoldPredictor
from sigmadice.runs.introspection import describe_network, describe_object
from sigmadice.sampling.decoder import OutputClass, OutputDecoder
from sigmadice.sampling.optimization.torch_internals import COMPILED_MODULE_ATTRIBUTE

# The keys of a configuration in plans.json that only training reads, or that name a directory or another stage.
TRAINING_KEYS = {
    "batch_size",
    "batch_dice",
    "data_identifier",
    "median_image_size_in_voxels",
    "inherits_from",
    "next_stage",
    "resampling_fn_seg",
    "resampling_fn_seg_kwargs",
}
# The top-level keys of plans.json that prediction reads.
PLANS_KEYS = ("transpose_forward", "transpose_backward", "image_reader_writer")
TRAINER_PATH_VARIABLE = "nnUNet_extTrainer"


@dataclass(frozen=True)
class TrainedModel:
    """Some folds of a trained configuration.

    Attributes:
        directory: contains plans.json, dataset.json and the folds' directories.
        checkpoint: the filename of each fold's checkpoint.
        predictor: nnU-Net's predictor, initialised from `directory`.
        weights: each fold's state dict, by the fold's name.
    """

    directory: Path
    checkpoint: str
    predictor: FoldPredictor
    weights: dict[str, dict]

    @property
    def file_ending(self) -> str:
        """The suffix of the model's images and masks, such as `.nii.gz`."""
        return self.predictor.dataset_json["file_ending"]

    @property
    def class_names(self) -> list[str]:
        """The names of the foreground classes or regions."""
        return [output_class.name for output_class in self.decoder.classes]

    @cached_property
    def decoder(self) -> OutputDecoder:
        """Converts logits to classes. A region is a class with its own sigmoid, and one or more label values."""
        label_manager = self.predictor.label_manager
        labels = {name: value for name, value in label_manager.label_dict.items() if name != "ignore"}
        if not label_manager.has_regions:
            _, *names = sorted(labels, key=lambda name: int(labels[name]))
            return OutputDecoder.from_channel_count(label_manager.num_segmentation_heads, "softmax", names=names)
        regions = {name: tuple(value) if isinstance(value, list) else (value,) for name, value in labels.items()}
        regions = {name: values for name, values in regions.items() if any(values)}
        classes = tuple(
            OutputClass(name, channel, 0, values, values) for channel, (name, values) in enumerate(regions.items())
        )

        def convert_to_label_map(probabilities: torch.Tensor) -> torch.Tensor:
            return label_manager.convert_probabilities_to_segmentation(probabilities)[None]

        return OutputDecoder("sigmoid", classes, None, convert_to_label_map)

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        """The options and plans that determine the masks, as in `runs.fingerprint`. The weights identify the folds."""
        predictor = self.predictor
        plans = predictor.plans_manager.plans
        configuration = predictor.configuration_manager.configuration
        settings = {
            "step_size": predictor.tile_step_size,
            "gaussian": predictor.use_gaussian,
            "mirroring": sorted(predictor.allowed_mirroring_axes or ()) if predictor.use_mirroring else [],
            "plans.intensities": plans.get("foreground_intensity_properties_per_channel"),
            **{f"plans.{name}": plans.get(name) for name in PLANS_KEYS},
            **{f"plans.{name}": value for name, value in configuration.items() if name not in TRAINING_KEYS},
            **{f"dataset.{name}": predictor.dataset_json.get(name) for name in ("labels", "regions_class_order")},
        }
        entries = [entry for name, value in settings.items() for entry in describe_object(name, value)]
        return dict([*entries, *describe_network("network", predictor.network)])

    @cached_property
    def networks(self) -> dict[str, nn.Module]:
        """An uncompiled copy of the network for each fold, with that fold's weights, on the predictor's device."""
        uncompiled: Any = getattr(self.predictor.network, COMPILED_MODULE_ATTRIBUTE, self.predictor.network)
        networks = {fold: copy.deepcopy(uncompiled).to(self.predictor.device) for fold in self.weights}
        for fold, network in networks.items():
            network.load_state_dict(self.weights[fold])
        return networks


def find_model_directory(dataset: str, trainer: str, plans: str, configuration: str) -> Path:
    """Locate a model in `nnUNet_results`.

    Args:
        dataset: the data set's number or name (`-d`).
        trainer: the trainer's class name (`-tr`).
        plans: the plans' name (`-p`).
        configuration: such as "3d_fullres" (`-c`).

    Returns:
        The model's directory, which may not exist.

    Raises:
        InputError: if nnU-Net cannot resolve `dataset`.
    """
    try:
        return Path(get_output_folder(dataset, trainer, plans, configuration))
    except (RuntimeError, ValueError) as error:
        raise InputError(f"-d {dataset}: {describe_root_cause(error)}") from None


def load_model(
    directory: Path, folds: Sequence[str], checkpoint: str, device: str | None, **options: Any
) -> TrainedModel:
    """Load a model. nnU-Net unpickles its checkpoints, so `directory` must be trusted like a program.

    Args:
        directory: contains plans.json, dataset.json and the folds' directories.
        folds: the folds' names. If empty, every numbered fold with a checkpoint, or else the fold `all`.
        checkpoint: the filename of each fold's checkpoint.
        device: "cuda", "cpu" or "mps". If None, the first of these that is available.
        options: arguments of `nnUNetPredictor`.

    Returns:
        The model.

    Raises:
        InputError: if a file is missing or cannot be loaded, a fold is repeated, or `device` is unavailable.
    """
    if not all((directory / name).is_file() for name in ("plans.json", "dataset.json")):
        raise InputError(
            f"{directory}: not a trained nnU-Net model, which has plans.json, dataset.json and fold directories"
        )
    folds = _select_folds(directory, folds, checkpoint)
    _register_trainer_directory()
    with contextlib.redirect_stdout(sys.stdout if options.get("verbose") else io.StringIO()):
        predictor = FoldPredictor(device=_configure_device(device), allow_tqdm=False, **options)
        try:
            predictor.initialize_from_trained_model_folder(str(directory), folds, checkpoint)
        except Exception as error:
            raise InputError(f"{directory}: nnU-Net cannot load it ({describe_root_cause(error)})") from None
    return TrainedModel(directory, checkpoint, predictor, dict(zip(folds, predictor.list_of_parameters, strict=True)))


def _select_folds(directory: Path, requested_folds: Sequence[str], checkpoint: str) -> list[str]:
    trained_folds = [path.parent.name.removeprefix("fold_") for path in sorted(directory.glob(f"fold_*/{checkpoint}"))]
    folds = list(requested_folds) or [fold for fold in trained_folds if fold.isdecimal()] or trained_folds
    if not folds:
        raise InputError(f"{directory}: no fold has a {checkpoint}")
    missing_paths = [directory / f"fold_{fold}" / checkpoint for fold in folds if fold not in trained_folds]
    raise_problems([f"{path}: no such file" for path in missing_paths])
    if len(set(folds)) < len(folds):
        raise InputError(f"-f {' '.join(folds)}: a fold is listed twice, which would understate the uncertainty")
    return folds


def _register_trainer_directory() -> None:
    """Append the plugin's trainers to nnU-Net's search path."""
    directories = [directory for directory in os.environ.get(TRAINER_PATH_VARIABLE, "").split(os.pathsep) if directory]
    os.environ[TRAINER_PATH_VARIABLE] = os.pathsep.join(dict.fromkeys([*directories, str(TRAINER_DIRECTORY)]))


def _configure_device(name: str | None) -> torch.device:
    is_available = {"cuda": torch.cuda.is_available(), "cpu": True, "mps": torch.backends.mps.is_available()}
    name = name or next(candidate for candidate in is_available if is_available[candidate])
    if not is_available[name]:
        raise InputError(f"the device '{name}' cannot be used here; try -device cpu")
    if name == "cpu":  # As many threads as nnUNetv2_predict takes, since their number changes the rounding.
        torch.set_num_threads(min(os.cpu_count() or 1, default_num_processes))
    return torch.device(name)
