"""Which cases each fold of a model trained on or held out, as far as nnU-Net's directories record it."""

from collections.abc import Collection
from pathlib import Path

from nnunetv2.paths import nnUNet_preprocessed

from sigmadice.data.cases import DataSet
from sigmadice.errors import InputError
from sigmadice.io.files import read_json
from sigmadice.nnunet.model import TrainedModel


def find_held_out_folds(model: TrainedModel, data_set: DataSet) -> dict[str, tuple[str, ...]]:
    """Find the folds that may predict each validation case.

    Args:
        model: the trained model.
        data_set: its training cases, with their patients.

    Returns:
        For each case that a fold was validated on, the folds that held out all images of its patient.

    Raises:
        InputError: if `data_set` lacks a validation case.
    """
    fold_cases = {fold: _read_validation_cases(model, fold) for fold in model.weights}
    validation_cases = set().union(*fold_cases.values())
    if missing_cases := validation_cases - {case.name for case in data_set.cases}:
        raise InputError(f"{data_set.path}: lacks '{min(missing_cases)}', which the model was validated on")
    training_patients = {
        fold: {case.patient for case in data_set.cases if case.name not in case_names}
        for fold, case_names in fold_cases.items()
    }
    return {
        case.name: tuple(fold for fold, patients in training_patients.items() if case.patient not in patients)
        for case in data_set.cases
        if case.name in validation_cases
    }


def find_training_cases(model: TrainedModel, case_names: Collection[str]) -> set[str]:
    """Find the cases that a fold trained on.

    Args:
        model: the trained model. Without splits_final.json, a fold is taken to have trained on the validation
            cases of the other folds.
        case_names: the candidates.

    Returns:
        A subset of `case_names`.
    """
    all_validated_cases = _list_validation_masks(model, "*")
    training_cases: set[str] = set()
    for fold in model.weights:
        listed_cases = _read_listed_training_cases(model, fold)
        training_cases |= listed_cases or all_validated_cases - _read_validation_cases(model, fold)
    return training_cases & set(case_names)


def _read_validation_cases(model: TrainedModel, fold: str) -> set[str]:
    """The cases that `fold` was validated on and did not train on. The fold `all` holds none out."""
    if fold == "all":
        return set()
    return _list_validation_masks(model, fold) - _read_listed_training_cases(model, fold)


def _list_validation_masks(model: TrainedModel, fold_pattern: str) -> set[str]:
    """The names of the cases with a mask in the `validation` directory of a matching fold."""
    paths = model.directory.glob(f"fold_{fold_pattern}/validation/*{model.file_ending}")
    return {path.name.removesuffix(model.file_ending) for path in paths}


def _read_listed_training_cases(model: TrainedModel, fold: str) -> set[str]:
    """The training cases of `fold` in splits_final.json, or none if that is unavailable."""
    if not (nnUNet_preprocessed and fold.isdecimal()):
        return set()
    path = Path(nnUNet_preprocessed, model.predictor.plans_manager.dataset_name, "splits_final.json")
    splits = read_json(path) if path.is_file() else []
    return set(splits[int(fold)]["train"]) if int(fold) < len(splits) else set()
