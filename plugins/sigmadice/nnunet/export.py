"""Exporting the training mix D(p,q) as an nnU-Net data set."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from sigmadice.bundle.mirroring import choose_mirror_axes
from sigmadice.bundle.training_data import TrainingData
from sigmadice.data.loading import write_image
from sigmadice.data.samples import Sample, load_sample
from sigmadice.data.splits import shuffle_patients
from sigmadice.errors import InputError, raise_problems
from sigmadice.io.files import create_output_directory, sanitize_filename, write_json
from sigmadice.io.tables import write_table
from sigmadice.io.versions import FORMAT_VERSIONS

FILE_ENDING = ".nii.gz"
PATIENTS_FILENAME = "patients.csv"
RESERVED_CLASS_NAMES = ("background", "ignore")
# For a fold that splits_final.json lacks, nnU-Net makes a random split, which would validate on synthetic images.
FOLD_COUNT = 5


def export_dataset(data: TrainingData, output_directory: Path, cross_validate: bool = False) -> None:
    """Write images, labels, dataset.json, splits_final.json and patients.csv.

    Args:
        data: the mix, with the validation and test patients of its split.
        output_directory: a new directory named like `Dataset501_Name`.
        cross_validate: if false, every fold trains on all of D(p,q) and validates on the split's validation patients.
            If true, each fold validates on a fifth of the patients in D(p,q), and trains on the rest.

    Raises:
        InputError: if the directory, a class or a case has a name that nnU-Net cannot use, patients are too few,
            or a label cannot be one class number per voxel.
    """
    if not re.fullmatch(r"Dataset\d{3}_.+", output_directory.resolve().name):
        raise InputError(f"{output_directory}: nnU-Net needs a directory named like Dataset501_Name, inside nnUNet_raw")
    raise_problems(
        [f"nnU-Net reserves the class name '{name}'" for name in data.plan.classes if name in RESERVED_CLASS_NAMES]
    )
    raise_problems(list(_find_label_problems([*data.samples, *data.parts.validation, *data.parts.test])))
    validation_folds = _split_into_folds(data) if cross_validate else [data.parts.validation] * FOLD_COUNT
    parts = {
        "train": data.mix.patient,
        "synthetic": data.mix.synthetic,
        "validation": () if cross_validate else data.parts.validation,
        "test": data.parts.test,
    }
    rows = {sample: _create_patient_row(sample, part) for part, samples in parts.items() for sample in samples}
    name_counts = Counter(row["case"].casefold() for row in rows.values())
    raise_problems([f"two cases would both be named '{name}'" for name, count in name_counts.items() if count > 1])
    splits = [
        {
            "train": [rows[sample]["case"] for sample in data.samples if sample not in validation_samples],
            "val": [rows[sample]["case"] for sample in validation_samples],
        }
        for validation_samples in validation_folds
    ]
    with create_output_directory(output_directory) as directory:
        for sample, row in tqdm(rows.items(), desc="Exporting", unit="case", leave=False, disable=None):
            _write_case(directory, row["case"], sample, data)
        write_json(directory / "dataset.json", _create_description(data, len(rows) - len(data.parts.test)))
        write_json(directory / "splits_final.json", splits)
        write_table(directory / PATIENTS_FILENAME, pd.DataFrame(rows.values()))


def _find_label_problems(samples: Sequence[Sample]) -> Iterator[str]:
    """Yield a message for each label that one class number per voxel cannot hold."""
    for sample in samples:
        path = sample.case.image.paths[0]
        if sample.undrawn_classes:
            yield f"{path}: a structure was not drawn, which nnU-Net would learn as background"
        if sample.layer_count > 1:
            yield f"{path}: its structures overlap; set 'overlap: first' or 'last' in a data set file"


def _split_into_folds(data: TrainingData) -> list[Sequence[Sample]]:
    """Divide the patient samples of the mix by patient."""
    patients = shuffle_patients(data.mix.patient, "folds")
    if len(patients) < FOLD_COUNT:
        raise InputError(f"cross-validation needs {FOLD_COUNT} patients in D(p,q), and there are {len(patients)}")
    return [[sample for samples in patients[fold::FOLD_COUNT] for sample in samples] for fold in range(FOLD_COUNT)]


def _create_patient_row(sample: Sample, part: str) -> dict[str, str]:
    prefix = "synthetic_" if part == "synthetic" else ""
    return {"case": prefix + sanitize_filename(sample.name), "patient": prefix + sample.patient, **sample.subgroups}


def _write_case(directory: Path, case_name: str, sample: Sample, data: TrainingData) -> None:
    scan = load_sample(sample, data.sample_cache.split)
    assert scan.label is not None
    suffix = "Ts" if sample in data.parts.test else "Tr"
    for index, channel in enumerate(scan.image.array):
        image_path = directory / f"images{suffix}" / f"{case_name}_{index:04}{FILE_ENDING}"
        write_image(image_path, replace(scan.image, array=channel[None]))
    label = np.zeros_like(scan.label)
    for number, value in enumerate(data.plan.classes.values(), 1):  # nnU-Net allows no gaps between class numbers.
        label[scan.label == value] = number
    write_image(directory / f"labels{suffix}" / f"{case_name}{FILE_ENDING}", replace(scan.image, array=label[None]))


def _create_description(data: TrainingData, training_case_count: int) -> dict[str, Any]:
    """The content of dataset.json."""
    plan = data.plan
    return {
        "channel_names": {index: "CT" if window else "zscore" for index, window in enumerate(plan.windows)},
        "labels": {name: number for number, name in enumerate(["background", *plan.classes])},
        "numTraining": training_case_count,
        "file_ending": FILE_ENDING,
        # Patient and synthetic volumes need not be stored with their axes in the same order.
        "overwrite_image_reader_writer": "NibabelIOWithReorient" if plan.image_dims == 3 else "SimpleITKIO",
        "sigmadice": {
            "format": FORMAT_VERSIONS["nnunet_export"],
            **data.training_metadata,
            "crop": plan.crop,
            "mirror_axes": choose_mirror_axes(data),
        },
    }
